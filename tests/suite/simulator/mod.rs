//! What the simulator offers beyond verbs: its files, a machine's shape, and its treatment of memory.

mod files;
mod machine;
mod memory;

use crate::fixture::worker_on;
use crate::harness::{Env, Result};
use rdma_verbs::prelude::*;

fn worker_at(env: &Env, nic: &verbs_sim::Device) -> Result<Worker> {
    Ok(worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 64)?)
}
