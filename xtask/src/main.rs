//! The project's tasks: `cargo xtask --help` lists them.

mod bench;
mod bindgen;
mod ci;
mod demo;
mod guest;
mod manual;
mod matrix;
mod programs;
mod published;
mod rdma_core;
mod semver;
mod setup;
mod shell;
mod sim;

// Links to files of the test suite.
mod capability;
mod ports;
mod preload;
mod protocol;

use anyhow::Result;
use clap::Parser;
use matrix::report::Totals;
use std::process::ExitCode;

/// The project's tasks. Each installs what it needs, and says so.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Move and verify data between two processes, on a real device or else on the simulator
    Demo,
    /// Run the test suite on each row of the matrix
    Test(matrix::Args),
    /// Measure what a request costs the CPU, against C
    Bench(bench::Args),
    /// Run a command with simulated RDMA devices
    Sim(sim::Args),
    /// Run a command in a Linux guest that has a software RDMA device
    Guest(guest::Args),
    /// Install everything that the test matrix needs, ahead of time
    Setup,
    /// Regenerate the bindings from the headers of rdma-core 65
    Bindgen {
        /// Change nothing, and fail if a file is out of date
        #[arg(long)]
        check: bool,
    },
    /// Make the links of docs/*.md work both on a git host and in rustdoc
    Manual {
        /// Change nothing, and fail if a file is out of date
        #[arg(long)]
        check: bool,
    },
    /// Check the public API against each release, or against a commit
    Semver(semver::Args),
    /// Run the checks of CI
    Ci(ci::Args),
}

fn run(task: Task) -> Result<ExitCode> {
    let done = |()| ExitCode::SUCCESS;
    if matches!(task, Task::Test(_) | Task::Bench(_) | Task::Ci(_)) {
        forget_the_operators_defaults();
    }
    match task {
        Task::Demo => demo::run(),
        Task::Test(args) if args.list => matrix::list(&args).map(done),
        Task::Test(args) => Ok(conclude(matrix::run(&args)?.totals())),
        Task::Bench(args) => bench::run(&args).map(done),
        Task::Sim(args) => sim::run(&args),
        Task::Guest(args) => guest::run(&args),
        Task::Setup => setup::everything().map(done),
        Task::Bindgen { check } => bindgen::run(check).map(done),
        Task::Manual { check } => manual::run(check).map(done),
        Task::Semver(args) => semver::run(&args).map(done),
        Task::Ci(args) => Ok(conclude(ci::run(&args))),
    }
}

/// Doc tests, benchmarks and a release's own suite all expect the library's own defaults.
fn forget_the_operators_defaults() {
    for name in ["DEVICE", "GID_SUBNET", "TRAFFIC_CLASS", "SERVICE_LEVEL", "PKEY"] {
        // SAFETY: no task has begun, so the process has one thread.
        unsafe { std::env::remove_var(format!("VERBS_{name}")) };
    }
}

fn conclude(totals: Totals) -> ExitCode {
    println!("{totals}");
    if totals.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: error: {error:#}");
        ExitCode::FAILURE
    })
}
