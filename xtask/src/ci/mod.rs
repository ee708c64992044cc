//! `cargo xtask ci`: every check, in one run that goes on after a failure.

mod background;
mod clients;
mod features;
mod msrv;
mod release;
mod ssh;
mod stock;

use crate::matrix;
use crate::matrix::report::Totals;
use crate::programs::{PRODUCT, target_dir};
use crate::setup::conda;
use crate::shell::{Run, cargo, root, xtask};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Args {
    /// The steps to run [default: all]
    steps: Vec<Step>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Step {
    /// rustfmt
    Format,
    /// `cargo check`, then clippy on all targets and features with warnings denied
    Lint,
    /// `cargo xtask manual --check`, then rustdoc with warnings denied, with all features and with none
    Docs,
    /// Every dependency has a licence that deny.toml allows
    Licences,
    /// The published crates build with all features on their rust-version
    Msrv,
    /// `cargo xtask semver`: the public API still holds that of each release
    Semver,
    /// The committed bindings are what the headers give
    Bindgen,
    /// `cargo xtask test`, and docs/coverage.md against its results
    Test,
    /// Under valgrind, the tests that are about who owns memory
    Memcheck,
    /// Instructions per request, as a ratio to C's, are within 5% of the recorded ones
    Bench,
    /// `cargo xtask demo`
    Demo,
    /// rdma-core's and perftest's programs on the simulator, also without root
    Stock,
    /// UCX, libfabric, Open MPI and librdmacm's programs on the simulator
    Clients,
    /// A hosts file, through an sshd on loopback
    Ssh,
    /// Each feature alone, none and all, and no provider that was not asked for
    Features,
    /// A new crate that depends on the last commit, `cargo package`, and both ways to install
    Release,
}

impl Step {
    fn name(self) -> String {
        self.to_possible_value().expect("no step is hidden").get_name().to_owned()
    }

    /// Whether it mostly compiles, in a directory of its own, and so does not mind being slowed.
    fn can_wait(self) -> bool {
        matches!(self, Self::Msrv | Self::Semver | Self::Release)
    }

    /// Runs the step, adding any tests that it counts to `totals`.
    fn run(self, totals: &mut Totals) -> Result<()> {
        match self {
            Self::Format => cargo("fmt --all --check").run(),
            Self::Lint => {
                cargo("check --quiet --workspace --locked").run()?;
                cargo("clippy --quiet --workspace --all-targets --all-features -- -D warnings")
                    .run()
            }
            Self::Docs => docs(),
            Self::Licences => licences(),
            Self::Msrv => msrv::run(),
            Self::Semver => crate::semver::run(&Default::default()),
            Self::Bindgen => crate::bindgen::run(true),
            Self::Test => test(totals),
            Self::Memcheck => memcheck(totals),
            Self::Bench => crate::bench::check(),
            Self::Demo => xtask("demo")?.run(),
            Self::Stock => stock::run(totals),
            Self::Clients => clients::run(totals),
            Self::Ssh => ssh::run(totals),
            Self::Features => features::run(totals),
            Self::Release => release::run(totals),
        }
    }
}

pub fn run(args: &Args) -> Totals {
    let steps = if args.steps.is_empty() { Step::value_variants() } else { &args.steps };
    let (background, foreground): (Vec<Step>, Vec<Step>) =
        steps.iter().partition(|step| step.can_wait() && steps.len() > 1);
    let mut summary = Summary::default();
    thread::scope(|scope| {
        let run_all = || background.iter().map(|step| background::run(&step.name())).collect();
        let running = scope.spawn(run_all);
        for step in foreground {
            println!("\n==== {}", step.name());
            let (started, mut totals) = (Instant::now(), Totals::default());
            let result = step.run(&mut totals);
            summary.add(step, result, totals, started.elapsed());
        }
        let finished: Vec<background::Finished> =
            running.join().expect("running a command does not panic");
        for (&step, done) in background.iter().zip(finished) {
            println!("\n==== {}, in the background\n{}", step.name(), done.output);
            let totals = done.output.lines().last().and_then(Totals::parse).unwrap_or_default();
            summary.add(step, done.result, totals, done.took);
        }
    });
    println!("\n==== summary\n{}", summary.lines);
    summary.totals
}

#[derive(Default)]
struct Summary {
    lines: String,
    totals: Totals,
}

impl Summary {
    fn add(&mut self, step: Step, result: Result<()>, mut totals: Totals, took: Duration) {
        let name = step.name();
        // A step that counts nothing of its own counts as one check.
        if result.is_err() || totals == Totals::default() {
            tally(&mut totals, &name, result);
        }
        let verdict = if totals.failed == 0 { "ok" } else { "FAILED" };
        self.lines += &format!("{name:9} {verdict:7} {:4} s  ({totals})\n", took.as_secs());
        self.totals += totals;
    }
}

fn docs() -> Result<()> {
    crate::manual::run(true)?;
    // All features come last, so that they are what `target/doc` shows afterwards.
    ["--package rdma-verbs", PRODUCT].iter().try_for_each(|selection| {
        let mut doc = cargo(&format!("doc --quiet --no-deps {selection}"));
        doc.env("RUSTDOCFLAGS", "-D warnings").run()
    })
}

/// Checks licences only: advisories would need their database, and so the network.
fn licences() -> Result<()> {
    let mut deny = Command::new(conda::tool("cargo-deny", "0.19")?.join("bin/cargo-deny"));
    deny.args(["--workspace", "--locked", "check", "licenses"]).current_dir(root()).run()
}

/// Runs the README's command as it is written, and takes the totals from its last line.
fn test(totals: &mut Totals) -> Result<()> {
    let mut test = cargo("xtask test").env("CI", "true").stdout(Stdio::piped()).start()?;
    let last = test.lines().into_iter().inspect(|line| println!("{line}")).last();
    *totals += last.as_deref().and_then(Totals::parse).unwrap_or_default();
    let status = test.wait()?;
    ensure!(status.success() || totals.failed > 0, "`cargo xtask test` failed ({status})");
    Ok(())
}

/// Valgrind takes over a second to start each test, so the whole suite would double CI's time.
fn memcheck(totals: &mut Totals) -> Result<()> {
    let words = |list: &str| list.split(' ').map(str::to_owned).collect();
    let args = matrix::Args {
        memcheck: true,
        rows: words("sim-mlx5-65 sim-efa-65 hbl-standin:1.21"),
        filters: words(
            "faults::memcheck faults::random faults::buffers faults::keys worker::lifetimes memory::lifetimes devx::lifetimes hbl::",
        ),
        junit: Some(target_dir()?.join("junit-memcheck.xml")),
        ..Default::default()
    };
    *totals += matrix::run(&args)?.totals();
    Ok(())
}

/// Counts and prints the result of one check.
fn tally(totals: &mut Totals, name: &str, result: Result<()>) {
    match result {
        Ok(()) => {
            totals.passed += 1;
            println!("passed  {name}");
        }
        Err(error) => {
            totals.failed += 1;
            println!("FAILED  {name}: {error:#}");
        }
    }
}
