//! The connection manager.

mod abandoned;
#[cfg(feature = "tokio")]
mod awaiting;
mod classes;
mod connections;
mod descriptors;
mod failures;
mod faults;
mod options;
mod races;
mod stock;
mod sweep;

use crate::fixture::{PATIENCE, Reports, pattern, worker, worker_on};
use crate::harness::{Env, Result};
use rdma_verbs::cm::{Connection, ConnectionEvent, Connector, Listener};
use rdma_verbs::prelude::*;
use std::net::{IpAddr, SocketAddr};

/// A worker with one queue pair that is not connected yet.
struct Side {
    worker: Worker,
    qp: QpId,
}

impl Side {
    fn new(env: &Env) -> Result<Self> {
        Self::of(worker(env)?, Rc::new())
    }

    fn of(mut worker: Worker, spec: Rc) -> Result<Self> {
        Ok(Self { qp: worker.create_qp(spec)?, worker })
    }

    fn on(env: &Env, device: &str) -> Result<Self> {
        let mut worker = worker_on(env, &Context::open(device)?.alloc_pd()?, 64)?;
        Ok(Self { qp: worker.create_qp(Rc::new().send_depth(4).recv_depth(4))?, worker })
    }

    fn target(&mut self) -> (&mut Worker, QpId) {
        (&mut self.worker, self.qp)
    }

    fn post_recv(&mut self) -> Result {
        Ok(self.worker.recv(self.qp, self.worker.pd().alloc_buf(256)?, 0)?)
    }

    fn post_send(&mut self, bytes: &[u8]) -> Result {
        Ok(self.worker.post(self.qp, Op::send(self.worker.pd().buf_from(bytes)?), 1)?)
    }

    /// Sends a message to `other`, and checks what arrives.
    fn reach(&mut self, other: &mut Self) -> Result {
        let message = pattern(5, 200);
        other.post_recv()?;
        self.post_send(&message)?;
        self.worker.successes::<1>()?;
        let [received] = other.worker.successes()?;
        assert_eq!(received.data(), message);
        Ok(())
    }
}

fn listen_on(ip: IpAddr) -> Result<(Listener, SocketAddr)> {
    let listener = Listener::bind((ip, 0).into())?;
    let address = listener.local_addr();
    Ok((listener, address))
}

fn listen(env: &Env) -> Result<(Listener, SocketAddr)> {
    listen_on(env.addresses()[0])
}

/// Connects a new client and a new server, each with its private data.
fn link(env: &Env, ip: IpAddr, data: [&[u8]; 2]) -> Result<[(Side, Connection); 2]> {
    let (mut listener, address) = listen_on(ip)?;
    let (mut client, mut server) = (Side::new(env)?, Side::new(env)?);
    let connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), data[0])?;
    let accepted = listener.wait_request(PATIENCE)?.accept(server.target(), data[1])?;
    let connected = connecting.finish(client.target(), PATIENCE)?;
    Ok([(client, connected), (server, accepted)])
}

/// Connects `client` through `connector` to `server`, which accepts from `listener`.
fn join(
    (client, connector): (&mut Side, Connector),
    (server, listener): (&mut Side, &mut Listener),
) -> Result<[Connection; 2]> {
    let connecting = connector.start(client.target(), &[])?;
    let accepted = listener.wait_request(PATIENCE)?.accept(server.target(), &[])?;
    Ok([connecting.finish(client.target(), PATIENCE)?, accepted])
}

fn await_end(connection: &mut Connection) -> Result {
    while connection.wait_event(PATIENCE)? != ConnectionEvent::Disconnected {}
    Ok(())
}

/// Asserts that `found` is `sent`, with any padding.
#[track_caller]
fn assert_padded(found: &[u8], sent: &[u8]) {
    assert!(found.starts_with(sent) && found[sent.len()..].iter().all(|&b| b == 0), "{found:?}");
}
