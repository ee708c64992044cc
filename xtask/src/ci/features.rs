//! A user builds only what they ask for, and whatever they ask for builds.

use super::tally;
use crate::matrix::report::Totals;
use crate::published::{self, FACADE, Package};
use crate::shell::{Run, cargo, root};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::process::Command;

/// The crates `verbs-NAME` that come only when asked for. The facade's features have their names.
const OPTIONAL: [&str; 5] = ["alloc", "efa", "hbl", "mlx5", "sim"];

/// The names of the crates that a build compiles. `tree` is `cargo tree` with its selection.
pub fn crates_in(tree: &mut Command) -> Result<BTreeSet<String>> {
    let tree = tree.args(["--quiet", "--edges=normal,build", "--prefix=none"]).read()?;
    Ok(tree.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect())
}

pub fn run(totals: &mut Totals) -> Result<()> {
    for Package { name, features, .. } in published::in_workspace(&root())? {
        let features: Vec<&str> =
            features.keys().map(|f| &**f).filter(|f| *f != "default").collect();
        let mut choices = vec![&features[..0]];
        choices.extend(features.chunks(1));
        choices.extend((features.len() > 1).then_some(&features[..]));
        for choice in choices {
            tally(totals, &format!("{name} with [{}]", choice.join(", ")), check(&name, choice));
        }
    }
    Ok(())
}

fn check(package: &str, features: &[&str]) -> Result<()> {
    let selection =
        format!("--package {package} --no-default-features --features={}", features.join(","));
    cargo(&format!("clippy --quiet {selection} -- -D warnings")).run()?;
    if package == "verbs-cli" {
        return Ok(()); // It shows every vendor's devices.
    }
    let built = crates_in(&mut cargo(&format!("tree {selection}")))?;
    for short in OPTIONAL {
        let name = format!("verbs-{short}");
        let asked = match package {
            FACADE => features.contains(&short),
            "verbs-sim-preload" => short == "sim",
            _ => package == name,
        };
        ensure!(
            built.contains(&name) == asked,
            "{name} is {}built",
            if asked { "not " } else { "" }
        );
    }
    Ok(())
}
