//! Completion counters.

mod attach;
#[cfg(feature = "efa")]
mod external;
mod traffic;
mod values;
mod wait;

use crate::fixture::*;
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{CompCntr, CompCntrOps as Ops, CompCntrType};

fn counter(ctx: &Context) -> rdma_verbs::Result<CompCntr> {
    ctx.create_comp_cntr(CompCntrType::REQUESTS)
}

/// The successes and the failures.
fn counts(counter: &CompCntr) -> (u64, u64) {
    (counter.read().unwrap(), counter.read_err().unwrap())
}

/// Waits until the successes and the failures are exactly these.
#[track_caller]
fn settles_at(counter: &CompCntr, expected: (u64, u64)) {
    eventually(&format!("the counts are {expected:?}"), || {
        let found = counts(counter);
        assert!(found.0 <= expected.0 && found.1 <= expected.1, "{found:?} is past {expected:?}");
        found == expected
    });
}

/// A pair in `worker` whose second queue pair has `counter` on `ops`.
fn counted_at_b(env: &Env, mut worker: Worker, counter: &CompCntr, ops: Ops) -> Result<Pair> {
    let (a, b) = connect(&mut worker, reliable(env), reliable(env).comp_cntr(counter, ops))?;
    Ok(Pair { pd: worker.pd().clone(), worker, a, b })
}

fn live_counters(env: &Env) -> usize {
    let kind = verbs_sim::ObjectKind::Vendor("completion counter");
    env.sim().live_objects().iter().filter(|object| object.kind == kind).count()
}
