//! Packages of conda-forge, which has what Debian lacks: a new rdma-core, any Rust, cargo-deny.

use super::Unavailable;
use crate::shell::{Run, which};
use anyhow::Result;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const RDMA_CORE_65: &str = "rdma-core=65.0";

/// The prefix of rdma-core 65, with `bin`, `include` and `lib` below it.
pub fn rdma_core_65() -> Result<PathBuf> {
    super::cached("rdma-core-65", |prefix| install(RDMA_CORE_65, prefix))
}

/// The prefix of the package `name`, with its programs in `bin`. `version` may leave out the patch.
pub fn tool(name: &str, version: &str) -> Result<PathBuf> {
    super::cached(&format!("{name}-{version}"), |prefix| {
        install(&format!("{name}={version}"), prefix)
    })
}

/// Creates `prefix` with `package` in it, or several that spaces separate.
/// The libraries record the prefix, so it cannot be moved.
pub fn install(package: &str, prefix: &Path) -> Result<()> {
    let client = ["micromamba", "mamba", "conda"].into_iter().find_map(which);
    let activated = || ["MAMBA_EXE", "CONDA_EXE"].into_iter().find_map(env::var_os);
    let client = client.or_else(|| activated().map(PathBuf::from)).ok_or_else(|| {
        Unavailable(format!("{package} comes from conda-forge: install micromamba, mamba or conda"))
    })?;
    eprintln!("xtask: installing {package} from conda-forge in {}", prefix.display());
    Command::new(client)
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"])
        .arg("--prefix")
        .arg(prefix)
        .args(package.split_whitespace())
        .stdout(std::io::stderr())
        .run()
}
