//! mlx5's direct verbs, on the real libmlx5.

mod context;
mod cq;
mod dc;
pub mod devx;
mod keys;
mod path;
mod programs;
mod qp;
mod rings;
mod short_receives;

use crate::fixture::{PATIENCE, on_port};
use crate::harness::{Env, Result};
use rdma_verbs::mlx5::Mlx5CqOptions;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::Wc;
use rdma_verbs::{Qp, QpSpec};
use std::time::Instant;

/// Calls a function of libmlx5, or of the libibverbs that it has loaded.
macro_rules! c {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let function = rdma_verbs::mlx5::symbol(stringify!($name), None).unwrap().as_ptr();
        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C" fn($($type),*) -> $result>(function)($($argument),*)
    }};
}
use c;

/// Options for a worker's CQ, on the row's data path.
fn row_options(env: &Env, common: impl Into<CqOptions>) -> Mlx5CqOptions {
    let options = Mlx5CqOptions::new(common);
    if env.plan().direct { options.direct() } else { options }
}

/// Two raw queue pairs on `cq` that are connected to each other.
fn raw_pair(
    env: &Env,
    pd: &Pd,
    cq: &impl CompletionQueue,
    spec: impl Into<QpSpec>,
) -> Result<(Qp, Qp)> {
    let spec = on_port(env, spec);
    let (a, b) = (Qp::builder(pd, spec.clone(), cq).build()?, Qp::builder(pd, spec, cq).build()?);
    a.connect(&b.endpoint()?)?;
    b.connect(&a.endpoint()?)?;
    Ok((a, b))
}

/// The next `N` completions, sorted by id. Each must be a success.
fn completions<const N: usize>(cq: &impl CompletionQueue) -> Result<[Wc; N]> {
    let (mut all, mut count, started) = ([Wc::default(); N], 0, Instant::now());
    while count < N {
        anyhow::ensure!(started.elapsed() < PATIENCE, "only {count} of {N} completions came");
        count += cq.poll(&mut all[count..])?.len();
        std::thread::yield_now();
    }
    anyhow::ensure!(all.iter().all(|wc| wc.status().is_success()), "{all:?}");
    all.sort_by_key(Wc::wr_id);
    Ok(all)
}
