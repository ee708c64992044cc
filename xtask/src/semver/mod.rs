//! `cargo xtask semver`: has the public API broken since a release?

mod callers;
mod tool;

use crate::published::{self, Package};
use crate::setup::packages;
use crate::shell::{Run, command, root};
use anyhow::{Context, Result, bail, ensure};
use std::process::{Command, Stdio};
use tempfile::{NamedTempFile, TempDir};

/// The commit of each release, oldest first. The API must still hold what each of them had.
const RELEASES: [&str; 1] = ["6f3d4d9018095ecd7785f994a6fefd93dcc5d329"];

#[derive(Default, clap::Args)]
pub struct Args {
    /// The commit, tag or branch to compare with [default: each release]
    rev: Option<String>,
    /// More arguments for cargo-semver-checks
    #[arg(last = true)]
    more: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    packages::ensure(packages::GIT)?;
    let revs = args.rev.as_deref().map_or(RELEASES.to_vec(), |rev| vec![rev]);
    for rev in revs {
        let commit = resolve(rev)?;
        let tree = extract(&commit)?;
        let released = published::in_workspace(tree.path())?;
        still_published(&released, &commit)?;
        let compared = tool::compare(&released, &commit, &args.more);
        let compiled = callers::compile(tree.path())
            .with_context(|| format!("the examples and tests of {commit} no longer compile"));
        compared.and(compiled)?;
    }
    Ok(())
}

fn git(words: &str) -> Command {
    let mut git = command(&format!("git {words}"));
    git.current_dir(root());
    git
}

fn resolve(rev: &str) -> Result<String> {
    let shallow = git("rev-parse --is-shallow-repository").read();
    let shallow = shallow.context("comparing with a commit takes a git clone")?.trim() == "true";
    let mut resolve = git("rev-parse --verify --quiet --end-of-options");
    match resolve.arg(format!("{rev}^{{commit}}")).stderr(Stdio::null()).read() {
        Ok(commit) => Ok(commit.trim().to_owned()),
        Err(_) if shallow => bail!(
            "this clone is shallow and lacks {rev:?}: run `git fetch --unshallow`, or check out \
             with the full history"
        ),
        Err(_) => bail!("{rev:?} is not a commit"),
    }
}

/// The files of `commit`.
fn extract(commit: &str) -> Result<TempDir> {
    let tree = tempfile::Builder::new().prefix("verbs-semver").tempdir()?;
    let archive = NamedTempFile::new()?;
    git("archive --format=tar --output").arg(archive.path()).arg(commit).run()?;
    command("tar --extract --touch --file").arg(archive.path()).current_dir(&tree).run()?;
    Ok(tree)
}

/// cargo-semver-checks looks only at the crates that the workspace has now.
fn still_published(released: &[Package], commit: &str) -> Result<()> {
    let current = published::in_workspace(&root())?;
    for Package { name, .. } in released {
        let kept = current.iter().any(|package| package.name == *name);
        ensure!(kept, "{commit} published {name}, and this workspace does not");
    }
    Ok(())
}
