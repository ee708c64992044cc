//! `cargo xtask sim`: any program on simulated devices.

use crate::preload::{LIBRARY, simulate};
use crate::programs::{Programs, libraries_and};
use crate::rdma_core::Choice;
use crate::setup::packages;
use crate::shell::{in_ci, which};
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

#[derive(clap::Args)]
pub struct Args {
    /// mlx5, efa or hbl, with any options, as in mlx5:link=roce (see docs/simulator.md)
    #[arg(long, default_value = "mlx5")]
    device: String,
    #[command(flatten)]
    rdma_core: Choice,
    /// The command. It and its children share one fabric, each process as a host of its own
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Becomes the command, so that signals and the exit status are its own.
pub fn run(args: &Args) -> Result<ExitCode> {
    let release = args.rdma_core.variables()?;
    let (program, arguments) = args.command.split_first().context("no command")?;
    let name = program.to_string_lossy();
    if (name.starts_with("ib_") || name.starts_with("ibv_")) && which(&name).is_none() {
        packages::ensure(packages::STOCK)?;
    }
    let mut command = Command::new(program);
    simulate(command.args(arguments).envs(release), &library()?, &args.device, &new_fabric());
    let error = command.exec();
    eprintln!("xtask: error: cannot run {}: {error}", program.display());
    Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }))
}

/// Builds the library that puts the simulator into a process.
pub fn library() -> Result<PathBuf> {
    // Alone it is the quickest to build, but CI has it already, as part of the whole.
    let alone = || Programs::build("--quiet --package verbs-sim-preload");
    if in_ci() { libraries_and(crate::demo::EXAMPLE) } else { alone() }?.file(LIBRARY)
}

/// A name for a fabric that no other process is on.
pub fn new_fabric() -> String {
    format!("xtask-{:016x}", RandomState::new().hash_one(()))
}
