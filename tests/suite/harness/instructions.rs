//! Counting instructions with callgrind, for tests of how a cost grows. No clock is involved.

use super::protocol::PLAN;
use super::{Env, Link, Peer, Result};
use anyhow::Context;
use std::process::Command;

/// Runs `work`, whose instructions on this thread are one result of [`count_instructions`].
pub fn counted(mut work: impl FnMut() -> Result) -> Result {
    suite_counted(&mut work)
}

#[unsafe(no_mangle)]
#[inline(never)]
fn suite_counted(work: &mut dyn FnMut() -> Result) -> Result {
    // This keeps the call from being a jump, which callgrind would take for the return.
    std::hint::black_box(work())
}

/// Runs `function`, declared with `peer!`, and returns what each of its [`counted`] calls took.
pub fn count_instructions<F: Fn(&Env, &mut Link) -> R, R>(
    env: &Env,
    function: F,
) -> Result<Vec<u64>> {
    let directory = tempfile::tempdir()?;
    let mut suite = Command::new("valgrind");
    suite.args(["--quiet", "--tool=callgrind", "--fair-sched=yes", "--callgrind-out-file=counts"]);
    suite.args(["--toggle-collect=suite_counted", "--dump-after=suite_counted"]);
    suite.arg(std::env::current_exe()?).current_dir(&directory);
    suite.env(PLAN, serde_json::to_string(env.plan())?);
    Peer::start_here(env, std::any::type_name_of_val(&function), suite)?.finish()?;

    let read = |part| std::fs::read_to_string(directory.path().join(format!("counts.{part}"))).ok();
    let total = |text: String| {
        let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
        Ok(total.context("callgrind wrote no total")?.trim().parse()?)
    };
    (1..).map_while(read).map(total).collect()
}
