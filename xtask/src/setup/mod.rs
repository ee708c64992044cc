//! Installs what a task needs, when it first needs it.
//!
//! Whatever is not a Debian package goes below `$XDG_CACHE_HOME/rdma-verbs`, where every clone
//! finds it. Deleting that directory is always safe.

pub mod aarch64;
pub mod conda;
pub mod kernel;
pub mod packages;

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, flock};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, fmt};

/// This machine cannot provide something, through no fault of the project.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}

/// Installs everything that the test matrix needs.
pub fn everything() -> Result<()> {
    packages::ensure(&[packages::RDMA, packages::STOCK, packages::HEADERS].concat())?;
    conda::rdma_core_65()?;
    kernel::prepare(crate::guest::Driver::Rxe)?;
    kernel::prepare(crate::guest::Driver::Siw)?;
    eprintln!("xtask: set up; the downloads are in {}", cache()?.display());
    Ok(())
}

fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|base| base.is_absolute());
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("rdma-verbs");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    Ok(cache)
}

/// Keeps other runs of xtask away from `name` until the file is dropped.
fn lock(name: &str) -> Result<File> {
    let file = File::create(cache()?.join(format!("{name}.lock")))?;
    if flock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
        eprintln!("xtask: waiting for another run to set up {name}");
        flock(&file, FlockOperation::LockExclusive)?;
    }
    Ok(file)
}

/// The cache's directory `name`, which `fill` creates unless an earlier run finished doing so.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let directory = cache()?.join(name);
    let finished = directory.join(".finished");
    if !finished.exists() {
        let _lock = lock(name)?;
        if !finished.exists() {
            if directory.exists() {
                fs::remove_dir_all(&directory)?;
            }
            fill(&directory)?;
            fs::write(finished, "")?;
        }
    }
    Ok(directory)
}
