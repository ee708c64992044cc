//! Runs the suite's tests on one row, each in a process of its own.
//!
//! The one binary plays every part. xtask starts it as the row's runner, the runner starts it for
//! the probe and for each test, and a test starts it for each peer. Started by plain `cargo test`,
//! it has no row: it lists the tests as ignored, and checks only the harness itself.

mod allocations;
mod checks;
mod env;
mod instructions;
mod peer;
mod ports;
mod preload;
mod process;
mod protocol;
mod registry;
mod runner;

pub use allocations::{allocations, heap_bytes};
pub use env::Env;
pub use instructions::{count_instructions, counted};
pub use peer::{Link, Peer};
pub use ports::{ClosedPort, free_port, is_listening};
pub use process::{Finished, Launch, Process, eventually};
pub use registry::{Need, Outcome, PeerEntry, Test};
pub(crate) use registry::{declare_peer as peer, declare_test as test};
pub use runner::MEMCHECK_FOUND_ERRORS;

use anyhow::Context;
use libtest_mimic::{Arguments, Trial};
use std::process::ExitCode;

/// What a test returns if it uses `?`.
pub type Result<T = (), E = anyhow::Error> = std::result::Result<T, E>;

const PROBE: &str = "--probe-row";
const TEST: &str = "--run-test";
const PEER: &str = "--run-peer";

pub fn main() -> ExitCode {
    // Tests expect the library's own defaults, whatever the shell of this host has set.
    for variable in rdma_verbs::defaults::variables() {
        // SAFETY: the process has no other thread yet.
        unsafe { std::env::remove_var(variable.name) };
    }
    let args: Vec<String> = std::env::args().skip(1).collect();
    let result = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [protocol::RUN] => env::plan().and_then(runner::run_row),
        [PROBE, answer] => Env::enter().and_then(|env| runner::probe(&env, answer.as_ref())),
        [TEST, name] => run_test(name),
        [PEER, name] => peer::serve(name),
        _ => return without_a_row(),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:?}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run_test(name: &str) -> Result {
    let mut tests = Test::all().into_iter().chain(checks::SPECIMENS);
    let test = tests.find(|test| test.name() == name).context("no such test")?;
    (test.run)(&Env::enter()?)
}

fn without_a_row() -> ExitCode {
    let needs_a_row = Test::all().into_iter().map(|test| {
        let refuse = || Err("this test needs a device: run `cargo xtask test`".into());
        Trial::test(test.name(), refuse).with_ignored_flag(true)
    });
    let trials = checks::trials().chain(needs_a_row).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
