//! Compiles a release's own examples and tests against the crates as they are now.
//!
//! cargo-semver-checks sees neither a changed type in a signature, nor what one crate re-exports
//! from another, which is all of `rdma-verbs`. Code that calls the API sees both.

use crate::programs::target_dir;
use crate::published::FACADE;
use crate::shell::{Run, cargo, root};
use anyhow::{Context, Result};
use std::fs;
use std::path::Path;
use toml::{Table, Value, toml};

/// `tree` holds the release's files, and is changed.
pub fn compile(tree: &Path) -> Result<()> {
    let path = tree.join("Cargo.toml");
    let manifest = as_a_user(&fs::read_to_string(&path)?.parse()?);
    fs::write(path, manifest.context("the release's manifest has an unknown shape")?.to_string())?;
    fs::remove_dir_all(tree.join("src"))?;
    fs::copy(root().join("Cargo.lock"), tree.join("Cargo.lock"))?;
    // The test `abi` is left out, since it is about hidden modules.
    cargo("check --quiet --all-features --examples --test api --test suite --target-dir")
        .arg(target_dir()?.join("semver-callers"))
        .current_dir(tree)
        .run()
}

/// Turns the release's root package into one that depends on this workspace's crates.
fn as_a_user(release: &Table) -> Option<Table> {
    let mut manifest = toml! {
        [package]
        name = "released-callers"

        [workspace]
    };
    let workspace = release.get("workspace")?;
    let edition = workspace.get("package")?.get("edition")?.clone();
    manifest["package"].as_table_mut()?.insert("edition".into(), edition);

    let mut shared = workspace.get("dependencies")?.as_table()?.clone();
    let mut dependencies = release.get("dev-dependencies")?.as_table()?.clone();
    for (name, dependency) in shared.iter_mut() {
        if let Some(path) = dependency.get("path").and_then(Value::as_str) {
            let path = root().join(path).display().to_string();
            *dependency = toml! { path = path }.into();
            dependencies.insert(name.clone(), dependency.clone());
        }
    }
    manifest.insert("dependencies".into(), dependencies.into());
    manifest["workspace"].as_table_mut()?.insert("dependencies".into(), shared.into());

    let forward = |name: &String| (name.clone(), Value::from(vec![format!("{FACADE}/{name}")]));
    let features: Table = release.get("features")?.as_table()?.keys().map(forward).collect();
    manifest.insert("features".into(), features.into());
    manifest.insert("test".into(), release.get("test")?.clone());
    Some(manifest)
}
