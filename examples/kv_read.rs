//! A key-value store that clients search with RDMA reads, so a look-up costs the server's CPU
//! nothing. It runs on RC and on EFA's SRD.
//!
//! ```sh
//! kv_read serve 127.0.0.1:7471 apple=red lime=green &
//! kv_read get 127.0.0.1:7471 lime pear
//! ```
#![forbid(unsafe_code)]

use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rdma_verbs::{efa, prelude::*};

/// A slot holds `KEY=VALUE` and then zeroes. The table never changes once it is served: a read is
/// not atomic, so slots that did would need a checksum.
const SLOT: usize = 128;
const PATIENCE: Duration = Duration::from_secs(30);

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result {
    let args: Vec<_> = std::env::args().skip(1).collect();
    match &args[..] {
        [role, address, entries @ ..] if role == "serve" => serve(address, entries),
        [role, address, keys @ ..] if role == "get" => get(address, keys),
        _ => Err("usage: kv_read serve HOST:PORT KEY=VALUE... | get HOST:PORT KEY...".into()),
    }
}

fn serve(address: &str, entries: &[String]) -> Result {
    let mut worker = open()?;
    let slots = 2 * entries.len() + 1;
    let table = worker.pd().alloc_region(slots * SLOT, Access::REMOTE_READ)?;
    for entry in entries {
        let Some((key, _)) = entry.split_once('=').filter(|_| entry.len() <= SLOT) else {
            return Err(format!("{entry} is not KEY=VALUE in at most {SLOT} bytes").into());
        };
        let free = places(key, slots).find(|&at| table.load_u64(at).is_ok_and(|word| word == 0));
        table.write(free.ok_or("the table is full")?, entry.as_bytes())?;
    }
    for socket in TcpListener::bind(address)?.incoming() {
        let qp = worker.create_qp(efa::reliable(worker.context()).random_qkey())?;
        if let Err(error) = host(&mut worker, qp, &table, &socket?) {
            eprintln!("a client failed: {error}");
        }
        worker.close_qp(qp)?;
    }
    Ok(())
}

/// Lets one client read until it hangs up. Its reads raise no event here.
fn host(worker: &mut Worker, qp: QpId, table: &Region, mut socket: &TcpStream) -> io::Result<()> {
    socket.set_read_timeout(Some(PATIENCE))?;
    // Connecting before answering means that the client cannot read too early.
    worker.connect(qp, &Endpoint::read_from(socket)?)?;
    worker.endpoint(qp)?.write_to(socket)?;
    table.remote().write_to(socket)?;
    socket.read(&mut [0]).map(drop)
}

fn get(address: &str, keys: &[String]) -> Result {
    let mut worker = open()?;
    let socket = TcpStream::connect(address)?;
    let spec = efa::reliable(worker.context()).random_qkey().gid_hint(socket.local_addr()?);
    let qp = worker.create_qp(spec)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    worker.endpoint(qp)?.write_to(&socket)?;
    worker.connect(qp, &Endpoint::read_from(&socket)?)?;
    let table = RemoteRegion::read_from(&socket)?;
    for key in keys {
        match look_up(&mut worker, qp, table, key)? {
            Some(value) => println!("{key} is {value}"),
            None => println!("{key} is absent"),
        }
    }
    Ok(())
}

fn look_up(w: &mut Worker, qp: QpId, table: RemoteRegion, key: &str) -> Result<Option<String>> {
    for at in places(key, table.len() / SLOT) {
        w.post(qp, Op::read(w.pd().alloc_buf(SLOT)?, table.slice(at..)?), 0)?;
        let done = w.wait(PATIENCE)?.into_done().ok_or("an event of no request")?;
        done.result()?;
        match str::from_utf8(done.data())?.trim_end_matches('\0').split_once('=') {
            Some((found, value)) if found == key => return Ok(Some(value.into())),
            Some(_) => {}
            None => break,
        }
    }
    Ok(None)
}

/// The offsets at which `key` may be, in the order to try them.
fn places(key: &str, slots: usize) -> impl Iterator<Item = usize> {
    let hash = key.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31) ^ u32::from(byte));
    (hash as usize..).take(slots).map(move |slot| slot % slots * SLOT)
}

fn open() -> rdma_verbs::Result<Worker> {
    let ctx = Context::open_first()?;
    Worker::new(&ctx.alloc_pd()?, ctx.create_cq(16)?)
}
