//! verbs-efa, on the real libefa.

mod by_hand;
mod device;
#[cfg(target_arch = "x86_64")]
mod direct;
mod generations;
mod hazards;
mod kv_transfer;
mod old_library;
mod raw;
mod reordering;
mod senders;
mod srd;
mod unsolicited;

use crate::fixture::*;
use crate::harness::{Env, Result};
use rdma_verbs::efa::{EfaContext, EfaCq, EfaCqOptions, Srd};
use rdma_verbs::prelude::*;
use rdma_verbs::{QpSpec, WcStatus};

fn open(env: &Env) -> rdma_verbs::Result<EfaContext> {
    env.open()?.try_into()
}

/// A worker on a context and a domain of its own, with an `EfaCq`.
fn efa_worker(env: &Env, options: EfaCqOptions) -> rdma_verbs::Result<Worker> {
    let ctx = env.open()?;
    Worker::new(&ctx.alloc_pd()?, EfaCq::new(&ctx, on_path(env, options))?)
}

/// `options`, with the row's data path.
fn on_path(env: &Env, options: EfaCqOptions) -> EfaCqOptions {
    if env.plan().direct { options.direct() } else { options }
}

/// A new queue pair of `worker`, and its endpoint.
fn listening(worker: &mut Worker, spec: impl Into<QpSpec>) -> Result<(QpId, Endpoint)> {
    let qp = worker.create_qp(spec)?;
    Ok((qp, worker.endpoint(qp)?))
}

/// The status of the next report, which must be a failure.
fn next_failure(worker: &mut Worker) -> Result<WcStatus> {
    Ok(worker.report()?.result().expect_err("the request should have failed").status())
}
