//! `cargo xtask semver REV`: has the public API broken since a commit?

use crate::setup::{cached, packages};
use crate::shell::{Run, cargo, command, root, which};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::process::{Command, Stdio};

const TOOL: &str = "cargo-semver-checks";

#[derive(clap::Args)]
pub struct Args {
    /// The commit, tag or branch to compare with
    rev: String,
    /// More arguments for cargo-semver-checks, such as `--exclude CRATE` for one that REV lacks
    #[arg(last = true)]
    more: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    packages::ensure(packages::GIT)?;
    let mut resolve = command("git rev-parse --verify --quiet --end-of-options");
    resolve.arg(format!("{}^{{commit}}", args.rev)).current_dir(root()).stderr(Stdio::null());
    let commit = resolve.read().ok().with_context(|| format!("{:?} is not a commit", args.rev))?;
    Command::new(which(TOOL).map_or_else(install, Ok)?)
        .args(["semver-checks", "--workspace", "--all-features", "--baseline-rev", commit.trim()])
        // The API is frozen, so a higher version number excuses nothing.
        .args(["--release-type", "minor"])
        .args(&args.more)
        .current_dir(root())
        .run()
}

fn install() -> Result<PathBuf> {
    // The tool reads rustdoc's JSON, whose format changes, so each compiler gets the newest one.
    let cargo_version = cargo("--version").read()?;
    let release = cargo_version.split_whitespace().nth(1).context("cargo has no version")?;
    let prefix = cached(&format!("{TOOL}-for-{release}"), |prefix| {
        eprintln!("xtask: compiling {TOOL} into {}, which takes minutes", prefix.display());
        // Optimising it would take longer than all the runs that it will have.
        let mut install = cargo(&format!("install --quiet --locked {TOOL} --root"));
        for (key, value) in [("OPT_LEVEL", "0"), ("LTO", "off"), ("CODEGEN_UNITS", "16")] {
            install.env(format!("CARGO_PROFILE_RELEASE_{key}"), value);
        }
        install.arg(prefix).run()
    })?;
    Ok(prefix.join("bin").join(TOOL))
}
