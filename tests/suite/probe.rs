//! Finds out what a row can do. This runs once for each row, in a process of its own.

use crate::capability::Capability::{self, *};
use crate::harness::{Env, Result};

/// Each capability, and whether the row has it.
pub fn probe(env: &Env) -> Result<Vec<(Capability, bool)>> {
    let plan = env.plan();
    Ok(vec![
        (Sim, plan.simulate.is_some()),
        (Guest, plan.guest),
        (Memcheck, plan.memcheck),
        (Direct, plan.direct),
        (HblStandin, plan.hbl_standin),
        (StockPrograms, env.stock("ibv_devices").output().is_ok()),
        (IpAddress, !plan.addresses.is_empty()),
    ])
}
