//! Random safe operations, faults and drop orders, through two workers that share their memory.
//!
//! `world.rs` acts, and `books.rs` checks every report. A seed decides a whole run, except for
//! when a stopped queue pair is destroyed, and on every fourth, where the device has its thread.
//! `VERBS_SUITE_SEEDS=7..8` runs other seeds.

mod books;
mod bulk;
mod requests;
#[cfg(feature = "tokio")]
mod tasks;
mod world;

use crate::capability::Capability;
use crate::harness::{Env, Result, test};
use anyhow::Context as _;
use books::Totals;
use std::ops::Range;
use world::World;

/// What may go wrong in a run. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Trouble {
    /// Only what the program does itself: closing, dropping, and sending with no receive posted.
    Own,
    /// Failed requests and queue pairs, held completions, lost peers and ports.
    Traffic,
    /// Failed commands, destroys among them, and the device's removal.
    Commands,
}

test!(random_operations_report_each_request_once, Sim, Reliable);
fn random_operations_report_each_request_once(env: &Env) -> Result {
    run(env, Trouble::Own)
}

test!(random_traffic_faults_lose_no_request_and_no_buffer, Sim, Reliable);
fn random_traffic_faults_lose_no_request_and_no_buffer(env: &Env) -> Result {
    run(env, Trouble::Traffic)
}

test!(random_command_faults_leak_only_after_a_failed_destroy, Sim, Reliable; leaks());
fn random_command_faults_leak_only_after_a_failed_destroy(env: &Env) -> Result {
    run(env, Trouble::Commands)
}

fn run(env: &Env, trouble: Trouble) -> Result {
    let mut totals = Totals::default();
    for seed in seeds(env)? {
        // A panic names no seed, so the output ends with it.
        eprint!("{seed} ");
        let world = World::new(env, seed, trouble, &mut totals);
        world.and_then(World::run).with_context(|| format!("with seed {seed}"))?;
    }
    eprintln!("\n{totals:?}");
    let Totals { succeeded, received, failed, refused, pages, in_rings, .. } = totals;
    let pages = if env.has(Capability::Rdma) { pages } else { 1 };
    let counts = [succeeded, received, failed, refused, pages, in_rings];
    assert!(!counts.contains(&0), "the runs tested too little");
    Ok(())
}

fn seeds(env: &Env) -> Result<Range<u64>> {
    // A stepped device gives no late flush during a close, so each busy close takes its full 100 ms.
    let is_late = env.plan().simulate.as_ref().is_some_and(|device| device.contains("late-flush"));
    let usual = 0..if is_late { 8 } else { env.size(40, 4) };
    let Ok(range) = std::env::var("VERBS_SUITE_SEEDS") else { return Ok(usual) };
    let (first, end) = range.split_once("..").context("VERBS_SUITE_SEEDS is FIRST..END")?;
    Ok(first.parse()?..end.parse()?)
}
