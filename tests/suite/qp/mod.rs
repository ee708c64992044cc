//! Creating, connecting, modifying and querying queue pairs.

mod connect;
mod create;
mod ece;
pub mod late_receiver;
mod modify;
mod qkeys;

use crate::fixture::on_port;
use crate::harness::Env;
use rdma_verbs::{Qp, QpSpec, Result};

/// A new queue pair, with a context, a domain and a CQ of its own.
fn lone(env: &Env, spec: impl Into<QpSpec>) -> Result<Qp> {
    let ctx = env.open()?;
    Qp::builder(&ctx.alloc_pd()?, on_port(env, spec), &ctx.create_cq(8)?).build()
}
