//! Regenerates each `bindings.rs` from the `bindings.txt` beside it.
//!
//! The generator is the crate in `xtask/bindgen`, which also describes the lists.

use crate::setup::{conda, packages};
use crate::shell::{Run, cargo, command, root};
use anyhow::{Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};

const CORE: &str = "verbs-core/src/sys";

/// Rewrites the files that are out of date or, with `check`, fails if there are any.
pub fn run(check: bool) -> Result<()> {
    packages::ensure(packages::CLANG)?;
    let include = conda::rdma_core_65()?.join("include");
    let (root, mut lists, mut stale) = (root(), Vec::new(), Vec::new());
    for entry in fs::read_dir(&root)? {
        find_lists(&entry?.path().join("src"), &mut lists)?;
    }
    // The others leave out what the core's bindings define, so those come first.
    lists.sort_by_key(|list| (!list.starts_with(root.join(CORE)), list.clone()));

    for list in lists {
        let unformatted = tempfile::NamedTempFile::new()?;
        cargo("run --quiet --package xtask-bindgen --")
            .args([&include, &list, &root.join(CORE).join("bindings.rs")])
            .stdout(unformatted.reopen()?)
            .run()?;
        let mut rustfmt = command("rustfmt --edition 2024");
        let fresh = rustfmt.current_dir(&root).stdin(unformatted.reopen()?).read()?;
        let output = list.with_extension("rs");
        if fs::read_to_string(&output).is_ok_and(|old| old == fresh) {
            continue;
        }
        let name = output.strip_prefix(&root)?.display().to_string();
        if check {
            stale.push(name);
        } else {
            fs::write(&output, fresh)?;
            eprintln!("xtask: wrote {name}");
        }
    }
    ensure!(stale.is_empty(), "run `cargo xtask bindgen`: {} out of date", stale.join(", "));
    Ok(())
}

fn find_lists(path: &Path, lists: &mut Vec<PathBuf>) -> Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            find_lists(&entry?.path(), lists)?;
        }
    } else if path.ends_with("bindings.txt") {
        lists.push(path.to_owned());
    }
    Ok(())
}
