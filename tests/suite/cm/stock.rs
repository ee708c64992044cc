//! Against rdma-core's `rdma_server` and `rdma_client`. The client sends 16 bytes, and gets 16.

use super::{Side, listen};
use crate::fixture::{PATIENCE, Reports};
use crate::harness::{Env, Launch, Result, eventually, free_port, test};
use rdma_verbs::ErrorKind;
use rdma_verbs::cm::{ConnectionEvent, Connector};
use std::net::SocketAddr;

fn flags(address: SocketAddr) -> [String; 4] {
    ["-s".into(), address.ip().to_string(), "-p".into(), address.port().to_string()]
}

test!(we_serve_rdma_client, IpAddress, StockPrograms);
fn we_serve_rdma_client(env: &Env) -> Result {
    let ((mut listener, address), mut server) = (listen(env)?, Side::new(env)?);
    let client = env.stock("rdma_client").args(flags(address)).start();
    server.post_recv()?;
    let mut connection = listener.wait_request(PATIENCE)?.accept(server.target(), &[])?;
    let [received] = server.worker.successes()?;
    assert_eq!(received.len(), 16);
    server.post_send(&[7; 16])?;
    server.worker.successes::<1>()?;
    assert_eq!(connection.wait_event(PATIENCE)?, ConnectionEvent::Established);
    assert_eq!(connection.wait_event(PATIENCE)?, ConnectionEvent::Disconnected);
    assert!(client.succeed().contains("rdma_client: end 0"));
    Ok(())
}

test!(we_connect_to_rdma_server, IpAddress, StockPrograms);
fn we_connect_to_rdma_server(env: &Env) -> Result {
    let address = SocketAddr::from((env.addresses()[0], free_port()));
    let server = env.stock("rdma_server").args(flags(address)).start();
    let attempt = || -> Result<_> {
        let mut side = Side::new(env)?;
        side.post_recv()?;
        match Connector::resolve(address, PATIENCE)?.connect(side.target(), &[], PATIENCE) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            connected => Ok(Some((side, connected?))),
        }
    };
    let mut made = None;
    eventually("rdma_server listens", || {
        made = attempt().transpose();
        made.is_some()
    });
    let (mut client, mut connection) = made.expect("the wait ended")?;
    client.post_send(&[7; 16])?;
    let [received, _] = client.worker.successes()?;
    assert_eq!(received.len(), 16);
    assert_eq!(connection.wait_event(PATIENCE)?, ConnectionEvent::Disconnected);
    assert!(server.succeed().contains("rdma_server: end 0"));
    Ok(())
}
