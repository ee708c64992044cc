//! Orders of events that a busy machine brings about, made on purpose.

use super::{Side, await_end, listen};
use crate::fixture::{PATIENCE, Reports, pattern};
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::cm::{Connecting, Connection, Connector};
use std::io::{Read, Write};
use std::net::TcpStream;

/// A server that has accepted, and a client that has the answer and has not confirmed it.
pub(super) fn unconfirmed(env: &Env) -> Result<((Side, Connecting), (Side, Connection))> {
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

// A client's first message can reach siw's socket while `accept` is still in the kernel. This
// client is a plain TCP socket, which gets it there every time by not waiting for the MPA reply.
test!(the_guests_siw_delivers_a_message_that_arrives_during_accept, Guest, Iwarp);
fn the_guests_siw_delivers_a_message_that_arrives_during_accept(env: &Env) -> Result {
    let ((mut listener, address), mut server) = (listen(env)?, Side::new(env)?);
    let (mut client, message) = (TcpStream::connect(address)?, pattern(6, 16));
    client.set_nodelay(true)?;
    client.set_read_timeout(Some(PATIENCE))?;
    client.write_all(MPA_REQUEST)?;
    let request = listener.wait_request(PATIENCE)?;
    client.write_all(&first_send(&message))?;

    server.post_recv()?;
    let _far = request.accept(server.target(), &[])?;
    let mut reply = [0; MPA_REQUEST.len()];
    client.read_exact(&mut reply)?;
    assert!(reply.starts_with(b"MPA ID Rep Frame"), "{reply:?}");
    let [received] = server.worker.successes()?;
    assert_eq!(received.data(), message);
    Ok(())
}

/// The key, no markers and no CRC, revision 1, and no private data.
pub(super) const MPA_REQUEST: &[u8] = b"MPA ID Req Frame\x00\x01\x00\x00";

/// The FPDU of a connection's first send. A multiple of four bytes needs no padding.
fn first_send(message: &[u8]) -> Vec<u8> {
    const DDP_LAST_UNTAGGED: u8 = 0x41;
    const RDMAP_SEND: u8 = 0x43;
    let [stag, queue, msn, offset, unused_crc] = [0, 0, 1, 0, 0].map(u32::to_be_bytes);
    let control = [DDP_LAST_UNTAGGED, RDMAP_SEND];
    let segment = [&control[..], &stag, &queue, &msn, &offset, message].concat();
    [&(segment.len() as u16).to_be_bytes()[..], &segment, &unused_crc].concat()
}
