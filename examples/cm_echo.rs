//! One echo over a connection that is made by IP address, on InfiniBand, RoCE or iWARP.
//!
//! `cm_echo server|client ADDRESS:PORT`

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use rdma_verbs::cm::{ConnectionEvent, Connector, Listener};
use rdma_verbs::prelude::*;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A queue pair on the device that the manager chose, ready to receive.
fn queue_on(device: &str) -> Result<(Worker, QpId)> {
    let ctx = Context::open(device)?;
    let mut worker = Worker::new(&ctx.alloc_pd()?, ctx.create_cq(16)?)?;
    let qp = worker.create_qp(Rc::new().wait_for_receives())?;
    worker.recv(qp, worker.pd().alloc_buf(256)?, 0)?;
    Ok((worker, qp))
}

fn receive(worker: &mut Worker) -> Result<Buf> {
    loop {
        let Event::Done(done) = worker.wait(TIMEOUT)? else { continue };
        done.result()?;
        if done.kind() == OpKind::Recv {
            return done.into_buf().context("a receive has a buffer");
        }
    }
}

fn server(address: SocketAddr) -> Result<()> {
    let mut listener = Listener::bind(address)?;
    println!("listening on {}", listener.local_addr());
    let request = listener.wait_request(TIMEOUT)?;
    let (mut worker, qp) = queue_on(request.device_name())?;
    let mut connection = request.accept((&mut worker, qp), &[])?;

    let message = receive(&mut worker)?;
    println!("{} says {}", connection.peer_addr(), message.escape_ascii());
    worker.post(qp, Op::send(message), 0)?;
    worker.flush();
    while connection.wait_event(TIMEOUT)? != ConnectionEvent::Disconnected {}
    Ok(())
}

fn client(address: SocketAddr) -> Result<()> {
    let connector = Connector::resolve(address, TIMEOUT)?;
    let (mut worker, qp) = queue_on(connector.device_name())?;
    let mut connection = connector.connect((&mut worker, qp), &[], TIMEOUT)?;

    worker.post(qp, Op::send(worker.pd().buf_from(b"hello")?), 0)?;
    println!("the echo is {}", receive(&mut worker)?.escape_ascii());
    Ok(connection.disconnect()?)
}

fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "server" => server(address.parse()?),
        [role, address] if role == "client" => client(address.parse()?),
        _ => bail!("usage: cm_echo server|client ADDRESS:PORT"),
    }
}
