//! The manager under tokio.

use super::{Side, assert_padded, listen};
use crate::fixture::{MOMENT, PATIENCE};
use crate::harness::{Env, Result, test};
use crate::tokio::run;
use rdma_verbs::cm::{ConnectionEvent, Connector};
use std::time::Duration;
use tokio::time::timeout;

test!(one_thread_awaits_both_sides_of_a_connection, IpAddress);
fn one_thread_awaits_both_sides_of_a_connection(env: &Env) -> Result {
    let (mut listener, address) = listen(env)?;
    let [mut client, mut server] = [Side::new(env)?, Side::new(env)?];
    run(async {
        assert!(timeout(MOMENT, listener.next_request()).await.is_err());
        let serving = async {
            server.post_recv()?;
            let mut connection = listener.next_request().await?.accept(server.target(), b"yes")?;
            assert_eq!(connection.next_event().await?, ConnectionEvent::Established);
            let done = server.worker.next_event().await?.into_done().expect("a receive");
            assert_eq!(done.data(), b"hello");
            connection.disconnect()?;
            assert_eq!(connection.next_event().await?, ConnectionEvent::Disconnected);
            anyhow::Ok(())
        };
        let connecting = async {
            let connector = Connector::resolve_async(None, address, PATIENCE).await?;
            let mut connecting = connector.start(client.target(), &[])?;
            connecting.answered().await?;
            let mut connection = connecting.finish(client.target(), Duration::ZERO)?;
            assert_padded(connection.private_data(), b"yes");
            client.post_send(b"hello")?;
            client.worker.flush();
            assert_eq!(connection.next_event().await?, ConnectionEvent::Disconnected);
            anyhow::Ok(())
        };
        tokio::try_join!(serving, connecting).map(drop)
    })
}

test!(a_cancelled_wait_for_an_answer_can_be_taken_up_again, IpAddress);
fn a_cancelled_wait_for_an_answer_can_be_taken_up_again(env: &Env) -> Result {
    let (mut listener, address) = listen(env)?;
    let [mut client, mut server] = [Side::new(env)?, Side::new(env)?];
    run(async {
        let mut connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
        assert!(timeout(MOMENT, connecting.answered()).await.is_err());
        let _far = listener.next_request().await?.accept(server.target(), &[])?;
        connecting.answered().await?;
        let _near = connecting.finish(client.target(), Duration::ZERO)?;
        client.reach(&mut server)
    })
}
