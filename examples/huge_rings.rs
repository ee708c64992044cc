//! A hundred queue pairs and a buffer pool in huge pages on the device's NUMA node, under a cap.
//! It needs a provider that takes allocators, such as mlx5.

#![forbid(unsafe_code)]

use std::time::Duration;

use rdma_verbs::alloc::{Counting, Counts, HugePages};
use rdma_verbs::prelude::*;

const RECEIVED: u64 = 1;
const SENT: u64 = 2;

fn main() -> rdma_verbs::Result<()> {
    let ctx = Context::open_first()?;
    let huge = HugePages::builder().near(ctx.device()).build()?;
    let counting = Counting::new(huge.clone()).max_bytes(64 << 20);
    let pd = ParentDomain::builder(&ctx.alloc_pd()?).allocator(counting.clone()).build()?;

    let mut worker = Worker::new(&pd, ctx.create_cq(CqOptions::new(512).parent_domain(&pd))?)?;
    let qps = (0..100).map(|_| worker.create_qp(Rc::new())).collect::<Result<Vec<_>, _>>()?;
    let (a, b) = (qps[0], qps[99]);
    worker.connect(a, &worker.endpoint(b)?)?;
    worker.connect(b, &worker.endpoint(a)?)?;

    let pool = BufPool::from_block(&pd, huge.block(2 << 20)?, 4096)?;
    worker.recv(b, pool.get().expect("the pool is new"), RECEIVED)?;
    worker.post(a, Op::send_inline(b"hello"), SENT)?;
    for _ in 0..2 {
        let Event::Done(done) = worker.wait(Duration::from_secs(5))? else { continue };
        done.result()?;
        if done.tag() == RECEIVED {
            println!("received \"{}\"", done.data().escape_ascii());
        }
    }

    let Counts { blocks, bytes, .. } = counting.counts();
    println!("the queues have {blocks} blocks, of {bytes} bytes in all");
    println!("with the pool: {:?}", huge.usage());
    Ok(())
}
