//! A sender that survives its receiver's restart. Each number is printed at least once, however
//! often the receiver is killed and started again. It runs on RC and on EFA's SRD.
//!
//! ```sh
//! reconnect receive 127.0.0.1:7471 &
//! reconnect send 127.0.0.1:7471 1000000
//! ```
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::time::Duration;

use rdma_verbs::{efa, prelude::*};

/// How many numbers may await their confirmation.
const WINDOW: usize = 16;
/// A side that is only waiting gets no error when its peer dies, so silence has to count as one.
const SILENCE: Duration = Duration::from_secs(2);

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result {
    let args: Vec<_> = std::env::args().skip(1).collect();
    match &args[..] {
        [role, address, count] if role == "send" => send(address, 0..count.parse()?),
        [role, address] if role == "receive" => receive(address),
        _ => Err("usage: reconnect send HOST:PORT COUNT | receive HOST:PORT".into()),
    }
}

fn send(address: &str, mut unsent: Range<u64>) -> Result {
    let mut worker = open()?;
    // A send's `Done` says that the message is in the peer's memory, which dies with the peer.
    // Only the peer's answer says that it was used.
    let mut unconfirmed = BTreeSet::new();
    while !(unsent.is_empty() && unconfirmed.is_empty()) {
        let Ok(socket) = TcpStream::connect(address).map_err(start_over) else { continue };
        with_new_qp(&mut worker, socket, |worker, qp| {
            unconfirmed.iter().try_for_each(|&number| post(worker, qp, number))?;
            while !(unsent.is_empty() && unconfirmed.is_empty()) {
                for number in unsent.by_ref().take(WINDOW - unconfirmed.len()) {
                    unconfirmed.insert(number);
                    post(worker, qp, number)?;
                }
                unconfirmed.remove(&next_number(worker, qp)?);
            }
            Ok(())
        })?;
    }
    println!("Every number is confirmed.");
    Ok(())
}

fn receive(address: &str) -> Result {
    let mut worker = open()?;
    for socket in TcpListener::bind(address)?.incoming() {
        let Ok(socket) = socket.map_err(start_over) else { continue };
        with_new_qp(&mut worker, socket, |worker, qp| {
            loop {
                let number = next_number(worker, qp)?;
                println!("{number}");
                post(worker, qp, number)?;
            }
        })?;
    }
    Ok(())
}

/// Runs one connection. A queue pair is connected once, so each attempt gets its own.
fn with_new_qp(
    worker: &mut Worker,
    socket: TcpStream,
    run: impl FnOnce(&mut Worker, QpId) -> Result,
) -> Result {
    // On EFA it gets the number of the last one, so only its Q_Key keeps old messages out.
    let spec = efa::reliable(worker.context()).wait_for_receives().random_qkey();
    let qp = worker.create_qp(spec.gid_hint(socket.local_addr()?))?;
    // A dead peer shows as a failed `Done`, a refused post or a timeout, whichever comes first.
    connect(worker, qp, &socket).and_then(|()| run(worker, qp)).unwrap_or_else(start_over);
    worker.close_qp(qp)?;
    while worker.poll()?.is_some() {} // The reports of the requests that were cut off.
    Ok(())
}

fn start_over(error: impl Display) {
    eprintln!("starting over: {error}");
    std::thread::sleep(Duration::from_millis(200));
}

fn connect(worker: &mut Worker, qp: QpId, mut socket: &TcpStream) -> Result {
    for _ in 0..WINDOW {
        worker.recv(qp, worker.pd().alloc_buf(8)?, 0)?;
    }
    socket.set_read_timeout(Some(5 * SILENCE))?;
    worker.endpoint(qp)?.write_to(socket)?;
    worker.connect(qp, &Endpoint::read_from(socket)?)?;
    socket.write_all(b"!")?; // Once each side has read this, both are connected.
    Ok(socket.read_exact(&mut [0])?)
}

fn post(worker: &mut Worker, qp: QpId, number: u64) -> Result {
    Ok(worker.post(qp, Op::send(worker.pd().buf_from(&number.to_be_bytes())?), 0)?)
}

/// Waits for the peer's next message, and replaces the receive that it used.
fn next_number(worker: &mut Worker, qp: QpId) -> Result<u64> {
    loop {
        let Event::Done(done) = worker.wait(SILENCE)? else { continue };
        done.result()?;
        if done.kind() == OpKind::Recv {
            let number = u64::from_be_bytes(done.data().try_into()?);
            worker.recv(qp, done.into_bufs(), 0)?;
            return Ok(number);
        }
    }
}

fn open() -> rdma_verbs::Result<Worker> {
    let ctx = Context::open_first()?;
    Worker::new(&ctx.alloc_pd()?, ctx.create_cq(256)?)
}
