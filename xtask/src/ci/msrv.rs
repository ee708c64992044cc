//! The published crates build with the oldest Rust that they promise.

use crate::programs::target_dir;
use crate::published;
use crate::setup::conda;
use crate::shell::{Run, root};
use anyhow::{Context, Result, ensure};
use std::env;
use std::process::Command;

pub fn run() -> Result<()> {
    let packages = published::in_workspace(&root())?;
    let promised = &packages.first().context("no crate is published")?.rust_version;
    let same = packages.iter().all(|package| package.rust_version == *promised);
    ensure!(same, "the published crates differ in their rust-version");
    let version = promised.as_deref().context("the published crates have no rust-version")?;

    let bin = conda::tool("rust", version)?.join("bin");
    Command::new(bin.join("rustc")).arg("--version").run()?;
    // conda-forge's rustc looks for its linker on the path.
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([bin.clone()].into_iter().chain(env::split_paths(&path)))?;

    let mut build = Command::new(bin.join("cargo"));
    build.args(["build", "--quiet", "--locked", "--all-features"]);
    for package in &packages {
        build.args(["--package", &package.name]);
    }
    build.args(["--config=profile.dev.opt-level=0", "--config=profile.dev.debug=false"]);
    build.arg("--config=profile.dev.package.verbs-sim.opt-level=0");
    build.arg("--target-dir").arg(target_dir()?.join("msrv"));
    build.env("RUSTC", bin.join("rustc")).env("PATH", path).current_dir(root()).run()
}
