//! Builds the workspace's programs.

use crate::shell::{Run, cargo};
use anyhow::{Context, Result};
use serde::Deserialize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};
use tempfile::TempDir;

/// Every task builds the same packages with the same features, so that they share their work.
pub const PRODUCT: &str =
    "--workspace --exclude verbs-bench --exclude xtask --exclude xtask-bindgen --all-features";

/// The least of [`PRODUCT`] that is built as for the tests. Without an example, cargo would leave
/// out the features that dev-dependencies turn on, and compile the shared crates a second time.
pub fn libraries_and(example: &str) -> Result<Programs> {
    Programs::build(&format!("{PRODUCT} --lib --example {example}"))
}

/// Cargo's target directory.
pub fn target_dir() -> Result<PathBuf> {
    let xtask = env::current_exe()?;
    Ok(xtask.ancestors().nth(2).context("xtask is not in a target directory")?.to_owned())
}

/// A directory of links to what one build made, and to nothing older: binaries, test binaries and
/// shared libraries by their names, and examples in `examples/`.
pub struct Programs(TempDir);

#[derive(Deserialize)]
struct Artifact {
    target: Target,
    filenames: Vec<PathBuf>,
    executable: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

impl Programs {
    /// Runs `cargo build SELECTION`.
    pub fn build(selection: &str) -> Result<Self> {
        Self::built_by(cargo(&format!("build {selection}")))
    }

    /// Runs `build`, which is a `cargo build`.
    pub fn built_by(mut build: Command) -> Result<Self> {
        let messages = build.arg("--message-format=json-render-diagnostics").read()?;
        let programs = Self::empty()?;
        for line in messages.lines() {
            let Ok(Artifact { target, filenames, executable }) = serde_json::from_str(line) else {
                continue;
            };
            let is = |kind: &str| target.kind.iter().any(|k| k == kind);
            let shared = filenames.into_iter().find(|file| file.extension() == Some("so".as_ref()));
            let (file, name) = match (executable, shared) {
                (Some(file), _) if is("example") => (file, format!("examples/{}", target.name)),
                (Some(file), _) => (file, target.name.clone()),
                (_, Some(file)) if is("cdylib") => (file, format!("lib{}.so", target.name)),
                _ => continue,
            };
            let link = programs.directory().join(&name);
            if !link.exists() {
                std::os::unix::fs::symlink(file, link)?;
            }
        }
        Ok(programs)
    }

    pub fn empty() -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("verbs-programs").tempdir()?;
        fs::create_dir(directory.path().join("examples"))?;
        Ok(Self(directory))
    }

    pub fn directory(&self) -> &Path {
        self.0.path()
    }

    /// The file behind the link `name`, which outlives this.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        fs::read_link(self.0.path().join(name)).with_context(|| format!("the build made no {name}"))
    }
}
