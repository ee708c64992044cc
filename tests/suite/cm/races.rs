//! Orders of events that a busy machine brings about, made on purpose.

use super::{Side, await_end, listen};
use crate::fixture::PATIENCE;
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::cm::{Connecting, Connection, Connector};

/// A server that has accepted, and a client that has the answer and has not confirmed it.
fn unconfirmed(env: &Env) -> Result<((Side, Connecting), (Side, Connection))> {
    let (mut listener, address) = listen(env)?;
    let (mut client, mut server) = (Side::new(env)?, Side::new(env)?);
    let mut connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
    let accepted = listener.wait_request(PATIENCE)?.accept(server.target(), &[])?;
    eventually("the answer comes", || connecting.is_answered().expect("events can be read"));
    Ok(((client, connecting), (server, accepted)))
}

test!(a_disconnect_before_the_confirmation_reaches_both_sides, IpAddress);
fn a_disconnect_before_the_confirmation_reaches_both_sides(env: &Env) -> Result {
    let ((mut client, connecting), (_server, mut far)) = unconfirmed(env)?;
    far.disconnect()?;
    let mut near = connecting.finish(client.target(), PATIENCE)?;
    // The server makes no further call until the client knows.
    await_end(&mut near)?;
    await_end(&mut far)?;
    assert_eq!((near.poll_event()?, far.poll_event()?), (None, None));
    Ok(())
}

test!(a_disconnect_before_the_confirmation_may_cross_the_clients, IpAddress);
fn a_disconnect_before_the_confirmation_may_cross_the_clients(env: &Env) -> Result {
    let ((mut client, connecting), (_server, mut far)) = unconfirmed(env)?;
    far.disconnect()?;
    let mut near = connecting.finish(client.target(), PATIENCE)?;
    near.disconnect()?;
    await_end(&mut far)?;
    await_end(&mut near)
}

test!(a_disconnect_ends_a_connection_that_the_client_gives_up, IpAddress);
fn a_disconnect_ends_a_connection_that_the_client_gives_up(env: &Env) -> Result {
    let ((_client, connecting), (_server, mut far)) = unconfirmed(env)?;
    far.disconnect()?;
    drop(connecting);
    await_end(&mut far)
}

test!(a_disconnect_before_the_confirmation_leaves_no_thread, IpAddress);
fn a_disconnect_before_the_confirmation_leaves_no_thread(env: &Env) -> Result {
    let threads = || std::fs::read_dir("/proc/self/task").expect("/proc is mounted").count();
    let (_never_confirms, (_server, mut far)) = unconfirmed(env)?;
    let before = threads();
    far.disconnect()?;
    drop(far);
    eventually("the connection's threads end", || threads() <= before);
    Ok(())
}
