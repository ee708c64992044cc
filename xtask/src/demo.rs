//! `cargo xtask demo`: a checked transfer between two processes.

use crate::matrix::real_devices;
use crate::preload::{LIBRARY, simulate};
use crate::programs::libraries_and;
use crate::setup::packages;
use crate::shell::{Run, exit_code};
use crate::sim;
use anyhow::Result;
use std::process::{Command, ExitCode};

pub const EXAMPLE: &str = "bulk_write";

pub fn run() -> Result<ExitCode> {
    let mut devices = real_devices();
    devices.retain(|name| !name.starts_with("hbl")); // Gaudi has no data path through verbs.
    // A host with a device may have its rdma-core from the vendor, under other package names.
    if devices.is_empty() {
        packages::ensure(packages::RDMA)?;
    }
    let programs = libraries_and(EXAMPLE)?;
    let mut example = Command::new(programs.file(&format!("examples/{EXAMPLE}"))?);

    if devices.is_empty() {
        println!("This machine has no RDMA device with an active port, so the demo runs the real");
        println!("libibverbs and libmlx5 on a simulated ConnectX. Its speed is not a NIC's.\n");
        simulate(&mut example, &programs.file(LIBRARY)?, "mlx5", &sim::new_fabric());
    } else {
        println!("Running on this machine's own RDMA devices: {}.\n", devices.join(", "));
    }
    Ok(exit_code(example.start()?.wait()?))
}
