//! One DC initiator greets four targets, through 128-byte CQEs, on the first mlx5 device.

#![forbid(unsafe_code)]

use std::time::Duration;

use rdma_verbs::mlx5::{Dci, Dct, Mlx5Context, Mlx5Cq, Mlx5CqOptions};
use rdma_verbs::prelude::*;

const TARGETS: u32 = 4;
const ACCESS_KEY: u64 = 0x5eed;
const RECEIVED: u64 = 1;
const SENT: u64 = 2;

fn main() -> rdma_verbs::Result<()> {
    let ctx = Mlx5Context::open_first()?;
    let pd = ctx.alloc_pd()?;
    let cq = Mlx5Cq::new(&ctx, Mlx5CqOptions::new(64).cqe_size(128))?;
    println!("{cq}");
    let mut worker = Worker::new(&pd, cq)?;

    let srq = worker.create_srq(&SrqOptions::new(TARGETS))?;
    let initiator = worker.create_qp(Dci::new())?;
    let mut targets = Vec::new();
    for index in 0..TARGETS {
        let target = worker.create_qp(Dct::new(ACCESS_KEY).srq(srq))?;
        worker.recv(srq, pd.alloc_buf(64)?, RECEIVED)?;
        targets.push(target);

        // Between hosts, the endpoint would travel as bytes. The target learns nothing of us.
        let peer = worker.add_peer(initiator, &worker.endpoint(target)?)?;
        let greeting = format!("hello, {index}");
        worker.post(initiator, Op::send_inline(greeting.as_bytes()).to(peer), SENT)?;
    }

    for _ in 0..2 * TARGETS {
        let Event::Done(done) = worker.wait(Duration::from_secs(5))? else { continue };
        done.result()?;
        if let Some(index) = targets.iter().position(|&target| Some(target) == done.qp()) {
            println!("target {index} got \"{}\"", done.data().escape_ascii());
        }
    }
    Ok(())
}
