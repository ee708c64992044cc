//! mlx5's direct path, against libmlx5. On the row `sim-mlx5-direct` every other topic tests it too.

mod differential;
mod trace;
mod unknown_driver;

use crate::fixture::{connect, ping, refused, reliable};
use crate::harness::{Env, Result, test};
use rdma_verbs::mlx5::{Compression, Mlx5Cq, Mlx5CqOptions, RES_TYPE_QP};
use rdma_verbs::prelude::*;
use rdma_verbs::{AllocRequest, Allocation};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

fn direct(cq: impl Into<CqOptions>) -> Mlx5CqOptions {
    Mlx5CqOptions::new(cq).direct()
}

test!(what_the_direct_path_lacks_is_refused, Mlx5, Timestamps);
fn what_the_direct_path_lacks_is_refused(env: &Env) -> Result {
    let ctx = env.open()?;
    let compressed = direct(16).compression(Compression::HASH);
    refused(Mlx5Cq::new(&ctx, compressed), ErrorKind::Unsupported, &["direct", "compressed"]);
    let wall_clock = direct(CqOptions::new(16).wall_clock());
    refused(Mlx5Cq::new(&ctx, wall_clock), ErrorKind::Unsupported, &["wall clock"]);

    let mut handed_over = Mlx5Cq::new(&ctx, direct(16))?;
    handed_over.ring()?;
    refused(Worker::new(&ctx.alloc_pd()?, handed_over), ErrorKind::Unsupported, &["handed over"]);
    Ok(())
}

test!(the_workers_own_thread_domain_keeps_the_allocator, Mlx5, Rc, ThreadDomains);
fn the_workers_own_thread_domain_keeps_the_allocator(env: &Env) -> Result {
    let (ctx, rings) = (env.open()?, Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&rings);
    let allocator = move |request: AllocRequest| {
        counted.fetch_add((request.resource_type == RES_TYPE_QP).into(), Ordering::Relaxed);
        Ok(Allocation::UseDefault)
    };
    let pd = ParentDomain::builder(&ctx.alloc_pd()?).allocator(allocator).build()?;
    let mut worker = Worker::new(&pd, Mlx5Cq::new(&ctx, direct(16))?)?;
    let (a, b) = connect(&mut worker, reliable(env), reliable(env))?;
    assert_eq!(rings.load(Ordering::Relaxed), 2);
    ping(&mut worker, a, b)?;
    worker.close()?;
    Ok(pd.close()?)
}

test!(wqe_signatures_are_refused, Mlx5, Rc);
fn wqe_signatures_are_refused(env: &Env) -> Result {
    let ctx = env.open()?;
    // SAFETY: the test has its process to itself, and the device's thread reads no variables.
    unsafe { std::env::set_var("MLX5_QP_SIGNATURE", "1") };
    let worker = Worker::new(&ctx.alloc_pd()?, Mlx5Cq::new(&ctx, direct(16))?);
    refused(worker, ErrorKind::Unsupported, &["MLX5_QP_SIGNATURE"]);
    Ok(())
}
