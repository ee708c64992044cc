//! The project's tasks: `cargo xtask --help` lists them.

mod bindgen;
mod guest;
mod matrix;
mod programs;
mod rdma_core;
mod setup;
mod semver;
mod shell;

// Links to files of the test suite.
mod capability;
mod protocol;

use anyhow::Result;
use clap::Parser;
use std::process::ExitCode;

/// Each task installs what it needs, and says so.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the test suite on each row of the matrix
    Test(matrix::Args),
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
    /// Check the public API against a commit, with cargo-semver-checks
    Semver(semver::Args),
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Test(args) if args.list => matrix::list(&args)?,
        Task::Test(args) => return Ok(conclude(matrix::run(&args)?.totals())),
        Task::Guest(args) => return guest::run(&args),
        Task::Semver(args) => semver::run(&args)?,
        Task::Setup => setup::everything()?,
        Task::Bindgen { check } => bindgen::run(check)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn conclude(totals: matrix::report::Totals) -> ExitCode {
    println!("{totals}");
    if totals.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: error: {error:#}");
        ExitCode::FAILURE
    })
}
