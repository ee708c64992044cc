//! Writes 64 MiB into a second process's memory, 32 requests a doorbell, and has that process
//! check every byte. It uses the first device, or the one that its argument names.

#![forbid(unsafe_code)]

use std::io::{self, Read};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use rdma_verbs::prelude::*;

const TOTAL: usize = 64 << 20;
const CHUNK: usize = 64 << 10;
const BATCH: usize = 32;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let result = match &args[..] {
        [role, device] if role == "--receive" => receive(device),
        _ => write(args.first()),
    };
    result.inspect_err(|error| eprintln!("error: {error}")).map_or(1, |()| 0).into()
}

fn write(device: Option<&String>) -> Result {
    let ctx = device.map_or_else(Context::open_first, |name| Context::open(name))?;
    let (mut worker, qp) = open(&ctx)?;
    let pool = worker.pd().alloc_pool(BATCH, CHUNK)?;

    // Endpoints and descriptors travel by any means. Here that is the receiver's pipes.
    let mut receiver = Command::new(std::env::current_exe()?);
    receiver.args(["--receive", ctx.name()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut receiver = receiver.spawn()?;
    let (to, mut from) = receiver.stdin.take().zip(receiver.stdout.take()).ok_or("no pipes")?;
    worker.endpoint(qp)?.write_to(&to)?;
    worker.connect(qp, &Endpoint::read_from(&mut from)?)?;
    let target = RemoteRegion::read_from(&mut from)?;

    let started = Instant::now();
    for batch in (0..TOTAL).step_by(BATCH * CHUNK) {
        for offset in (batch..).step_by(CHUNK).take(BATCH) {
            let mut buf = pool.get().ok_or("the pool is empty")?;
            fill(&mut buf, offset);
            worker.post(qp, Op::write(buf, target.slice(offset..)?), offset as u64)?;
        }
        worker.flush(); // One doorbell for all 32.
        (0..BATCH).try_for_each(|_| complete(&mut worker))?;
    }
    worker.post(qp, Op::send_inline(&[]), 0)?; // Tells the receiver that all has landed.
    complete(&mut worker)?;
    let (elapsed, name, pid) = (started.elapsed(), ctx.name(), receiver.id());

    drop(to);
    if !receiver.wait()?.success() {
        return Err("the receiver failed".into());
    }
    let kind = if ctx.device().is_simulated() { " (simulated)" } else { "" };
    println!("Wrote {} MiB to process {pid} over {name}{kind} in {elapsed:.2?},", TOTAL >> 20);
    println!("in batches of {BATCH} writes of {} KiB. It verified every byte.", CHUNK >> 10);
    Ok(())
}

fn receive(device: &str) -> Result {
    let (mut worker, qp) = open(&Context::open(device)?)?;
    let region = worker.pd().alloc_region(TOTAL, Access::REMOTE_WRITE)?;
    worker.recv(qp, worker.pd().alloc_buf(1)?, 0)?;
    worker.connect(qp, &Endpoint::read_from(io::stdin())?)?;
    worker.endpoint(qp)?.write_to(io::stdout())?;
    region.remote().write_to(io::stdout())?;

    io::stdin().read_to_end(&mut Vec::new())?; // Sleeps until the writer is done, or dead.
    complete(&mut worker)?;
    let mut expected = vec![0; CHUNK];
    for offset in (0..TOTAL).step_by(CHUNK) {
        fill(&mut expected, offset);
        if region.to_vec(offset..offset + CHUNK)? != expected {
            return Err(format!("the chunk at offset {offset} is wrong").into());
        }
    }
    Ok(())
}

/// A worker with one queue pair. It uses `ibv_wr_*` and an extended CQ where the provider has them.
fn open(ctx: &Context) -> Result<(Worker, QpId)> {
    if ctx.device().is_iwarp() {
        return Err("iWARP needs the connection manager: see the `cm` feature".into());
    }
    let mut worker = Worker::new(&ctx.alloc_pd()?, ctx.create_cq(2 * BATCH as u32)?)?;
    #[cfg(feature = "efa")]
    let spec = rdma_verbs::efa::reliable(ctx); // SRD on EFA, otherwise RC
    #[cfg(not(feature = "efa"))]
    let spec = Rc::new();
    let qp = worker.create_qp(spec.wait_for_receives().random_qkey())?;
    Ok((worker, qp))
}

/// Waits for one request to succeed. Its buffer goes back to the pool.
fn complete(worker: &mut Worker) -> Result {
    let done = worker.wait(Duration::from_secs(30))?.into_done().ok_or("an unexpected event")?;
    Ok(done.result()?)
}

/// Gives each word a value of its own, so that a misplaced one is noticed.
fn fill(chunk: &mut [u8], offset: usize) {
    for (word, position) in chunk.chunks_exact_mut(8).zip(offset as u64 + 1..) {
        word.copy_from_slice(&position.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
    }
}
