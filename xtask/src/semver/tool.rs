//! Installing and running cargo-semver-checks.

use crate::programs::target_dir;
use crate::published::Package;
use crate::setup::cached;
use crate::shell::{Run, cargo, root, which};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::process::Command;

const TOOL: &str = "cargo-semver-checks";

/// Compares the libraries among `released` as they are now with what they were at `commit`.
pub fn compare(released: &[Package], commit: &str, more: &[String]) -> Result<()> {
    let mut tool = Command::new(which(TOOL).map_or_else(install, Ok)?);
    tool.args(["semver-checks", "--all-features", "--baseline-rev", commit]);
    // The API is frozen, so a higher version number excuses nothing.
    tool.args(["--release-type", "minor"]);
    for package in released.iter().filter(|package| package.is_library()) {
        tool.args(["--package", &package.name]);
    }
    // The tool gives each crate two target directories. This has them build their dependencies once.
    tool.env("CARGO_BUILD_BUILD_DIR", target_dir()?.join("semver-build"));
    tool.args(more).current_dir(root()).run()
}

fn install() -> Result<PathBuf> {
    // The tool reads rustdoc's JSON, whose format changes, so each compiler gets its own.
    let cargo_version = cargo("--version").read()?;
    let release = cargo_version.split_whitespace().nth(1).context("cargo has no version")?;
    let prefix = cached(&format!("{TOOL}-for-{release}"), |prefix| {
        let tool = format!("{TOOL}@{}", newest_for_this_compiler()?);
        eprintln!("xtask: compiling {tool} into {}, which takes minutes", prefix.display());
        // Optimising it would take longer than all the runs that it will have.
        let mut install = cargo(&format!("install --quiet --locked {tool} --root"));
        for (key, value) in [("OPT_LEVEL", "0"), ("LTO", "off"), ("CODEGEN_UNITS", "16")] {
            install.env(format!("CARGO_PROFILE_RELEASE_{key}"), value);
        }
        install.arg(prefix).run()
    })?;
    Ok(prefix.join("bin").join(TOOL))
}

/// `cargo install` takes the newest version even if that needs a newer compiler. Outside a
/// workspace, `cargo info` shows the newest that does not.
fn newest_for_this_compiler() -> Result<String> {
    let info = cargo(&format!("info --quiet --color=never {TOOL}")).current_dir("/").read()?;
    let version = info.lines().find_map(|line| line.strip_prefix("version: ")?.split(' ').next());
    Ok(version.with_context(|| format!("`cargo info` shows no version of {TOOL}"))?.to_owned())
}
