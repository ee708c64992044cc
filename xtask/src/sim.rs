//! `cargo xtask sim`: any program on simulated devices.

use crate::programs::Programs;
use crate::rdma_core::{Choice, Variables, prepend};
use crate::setup::packages;
use anyhow::{Context, Result, ensure};
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

pub use crate::protocol::SIM_LIBRARY as LIBRARY;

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
    if packages::is_debian() && crate::shell::which(&args.command[0].to_string_lossy()).is_none() {
        packages::ensure(packages::STOCK)?;
    }
    let simulator = variables(&library()?, &args.device)?;
    let (program, arguments) = args.command.split_first().context("no command")?;
    let error = Command::new(program).args(arguments).envs(release).envs(simulator).exec();
    eprintln!("xtask: error: cannot run {}: {error}", program.display());
    Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }))
}

/// Builds the library that puts the simulator into a process.
pub fn library() -> Result<PathBuf> {
    Programs::build("--quiet --package verbs-sim-preload")?.file(LIBRARY)
}

/// The variables that give each process a `device`, all on one new fabric.
pub fn variables(library: &Path, device: &str) -> Result<Variables> {
    ensure!(
        !library.to_string_lossy().contains([' ', ':']),
        "LD_PRELOAD cannot name {library:?}: set CARGO_TARGET_DIR to a path without spaces and colons"
    );
    let fabric = format!("xtask-{:016x}", RandomState::new().hash_one(()));
    let own = [("VERBS_SIM".into(), device.into()), ("VERBS_SIM_FABRIC".into(), fabric)];
    Ok(own.into_iter().chain([prepend("LD_PRELOAD", library)]).collect())
}
