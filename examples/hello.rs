//! One message and one RDMA write, between two queue pairs of the first device.

#![forbid(unsafe_code)]

use std::time::Duration;

use rdma_verbs::prelude::*;

const RECEIVED: u64 = 1;
const WRITTEN: u64 = 2;
const SENT: u64 = 3;

fn main() -> rdma_verbs::Result<()> {
    let ctx = Context::open_first()?;
    let pd = ctx.alloc_pd()?;
    let mut worker = Worker::new(&pd, ctx.create_cq(512)?)?;
    let (a, b) = (worker.create_qp(Rc::new())?, worker.create_qp(Rc::new())?);
    worker.connect(a, &worker.endpoint(b)?)?;
    worker.connect(b, &worker.endpoint(a)?)?;

    let inbox = pd.alloc_region(4096, Access::REMOTE_WRITE)?;
    worker.recv(b, pd.alloc_buf(64)?, RECEIVED)?;
    worker.post(a, Op::write(pd.buf_from(b"world")?, inbox.remote()), WRITTEN)?;
    worker.post(a, Op::send(pd.buf_from(b"hello")?), SENT)?;

    for _ in 0..3 {
        let Event::Done(done) = worker.wait(Duration::from_secs(5))? else { continue };
        done.result()?;
        if done.tag() == RECEIVED {
            // RC is ordered, so the write has landed.
            let (message, written) = (done.data(), inbox.to_vec(..5)?);
            println!("{}: {} {}", ctx.name(), message.escape_ascii(), written.escape_ascii());
        }
    }
    Ok(())
}
