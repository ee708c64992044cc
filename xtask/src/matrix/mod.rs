//! `cargo xtask test`: the one suite on each row of a matrix.

mod cargo_test;
mod coverage;
mod emulation;
mod launch;
mod remote;
pub mod report;
mod rows;

use crate::programs::{PRODUCT, Programs, target_dir};
use crate::protocol::{Record, Verdict};
use crate::setup::Unavailable;
use crate::shell::{in_ci, root};
use anyhow::{Context, Result, bail, ensure};
use report::{Outcome, Totals};
use rows::Row;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Instant;
use std::{env, fs};

#[derive(Default, clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain one of these
    #[arg(value_name = "FILTER")]
    pub filters: Vec<String>,
    /// Run only this row, or those that start with PREFIX*. `local` is this machine's own devices,
    /// `unit` is plain `cargo test`, and `aarch64` runs only if it is named
    #[arg(long = "row", value_name = "NAME", value_delimiter = ',')]
    pub rows: Vec<String>,
    /// Take the rows from this file (see docs/hardware.md)
    #[arg(long, value_name = "FILE")]
    pub hosts: Option<PathBuf>,
    /// List the rows, and run nothing
    #[arg(long)]
    pub list: bool,
    /// Run each test under valgrind's memcheck, by default on the rows marked for it
    #[arg(long)]
    pub memcheck: bool,
    /// Do not build the examples and `verbs`. The tests that run them fail
    #[arg(long)]
    pub suite_only: bool,
    /// The time limit of an ordinary test [default: the row's, or 120]
    #[arg(long, value_name = "SECONDS")]
    pub timeout: Option<NonZeroU32>,
    /// Where to write the results [default: target/junit.xml]
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Update docs/coverage.md for the rows that run
    #[arg(long, conflicts_with_all = ["filters", "memcheck", "suite_only"])]
    pub coverage: bool,
    /// Print every result with its output, not only the failures
    #[arg(long, short)]
    pub verbose: bool,
}

/// Where a row comes from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// `tests/matrix.toml`: xtask installs what the row needs.
    Matrix,
    /// The user's machines, which xtask leaves as they are.
    User,
    /// Plain `cargo test`, not the suite.
    Unit,
}

/// The results of a run.
pub struct Results(pub Vec<Outcome>);

impl Results {
    pub fn totals(&self) -> Totals {
        Totals::of(self.0.iter().flat_map(|outcome| &outcome.records))
    }

    /// The rows that run the suite.
    pub fn suite_rows(&self) -> Vec<&Outcome> {
        self.0.iter().filter(|outcome| outcome.row != cargo_test::NAME).collect()
    }
}

/// Prints the names of the rows that would run.
pub fn list(args: &Args) -> Result<()> {
    select(args)?.iter().for_each(|(row, _)| println!("{}", row.name));
    Ok(())
}

/// Runs the rows and reports on them. A failed test is a result, not an error.
pub fn run(args: &Args) -> Result<Results> {
    let rows = select(args)?;
    let junit = args.junit.clone().unwrap_or(target_dir()?.join("junit.xml"));
    // Now, so that a bad path costs no run, and a failed build leaves no old results.
    fs::write(&junit, report::junit(&[])?).with_context(|| format!("cannot write {junit:?}"))?;
    let others = if args.suite_only { "" } else { "--bins --examples" };
    let selection = format!("{PRODUCT} --lib --test suite {others}");
    let has_rows = |aarch64| rows.iter().any(|(row, _)| row.aarch64 == aarch64);
    let native = has_rows(false).then(|| Programs::build(&selection)).transpose()?;
    let emulated = has_rows(true).then(|| emulation::build(&selection)).transpose()?;

    let run = |(row, source): &(Row, Source)| {
        let programs = if row.aarch64 { &emulated } else { &native };
        run_row(row, *source, args, programs.as_ref().expect("they were built for this row"))
    };
    let results = Results(rows.iter().map(run).collect());
    report::print_table(&results.0);
    fs::write(&junit, report::junit(&results.0)?)?;
    if args.coverage {
        coverage::write(&results.suite_rows())?;
    }
    // A failed test takes its mark away too, and says more than that would.
    let is_whole = args.hosts.is_none() && args.filters.is_empty() && !args.memcheck;
    if in_ci() && is_whole && results.totals().failed == 0 {
        coverage::check(&results.suite_rows())?;
    }
    let mut records = results.0.iter().flat_map(|outcome| &outcome.records);
    ensure!(
        args.filters.is_empty()
            || results.totals().failed > 0
            || records.any(|record| !record.name.starts_with("row::")),
        "no test on these rows has {} in its name",
        args.filters.join(" or ")
    );
    Ok(results)
}

fn select(args: &Args) -> Result<Vec<(Row, Source)>> {
    let mut rows: Vec<(Row, Source)> = Vec::new();
    if let Some(hosts) = &args.hosts {
        rows.extend(rows::load(hosts)?.into_iter().map(|row| (row, Source::User)));
    } else {
        let mut unit = Row::default();
        unit.name = cargo_test::NAME.into();
        rows.push((unit, Source::Unit));
        let matrix = rows::load(&root().join("tests/matrix.toml"))?;
        rows.extend(matrix.into_iter().map(|row| (row, Source::Matrix)));
    }
    if args.rows.is_empty() {
        rows.retain(|(row, _)| !row.aarch64);
        rows.retain(|(row, _)| !args.memcheck || row.memcheck || args.hosts.is_some());
        return Ok(rows);
    }

    if args.hosts.is_none() {
        let devices = real_devices();
        let none = devices.is_empty().then_some(None);
        let local = devices.into_iter().map(Some).chain(none).map(Row::local);
        rows.extend(local.map(|row| (row, Source::User)));
    }
    if let Some(name) = args.rows.iter().find(|name| !rows.iter().any(|(row, _)| row.matches(name)))
    {
        let names: Vec<_> = rows.iter().map(|(row, _)| row.name.as_str()).collect();
        bail!("there is no row {name:?}; the rows are {}", names.join(", "));
    }
    rows.retain(|(row, _)| args.rows.iter().any(|name| row.matches(name)));
    Ok(rows)
}

/// The kernel's RDMA devices that have an active port.
pub fn real_devices() -> Vec<String> {
    let entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
    let is_active = |port: fs::DirEntry| {
        fs::read_to_string(port.path().join("state")).is_ok_and(|state| state.contains("ACTIVE"))
    };
    let mut names: Vec<String> = entries("/sys/class/infiniband".into())
        .filter(|device| entries(device.path().join("ports")).any(is_active))
        .map(|device| device.file_name().to_string_lossy().into_owned())
        .collect();
    names.sort();
    names
}

/// A failure for a misspelt topic, with which the row would pass on no tests.
fn empty_topic(row: &Row, records: &[Record]) -> Option<Record> {
    let has_tests =
        |topic: &&String| records.iter().any(|r| r.name.starts_with(&format!("{topic}::")));
    let topic = row.topics.iter().find(|topic| !has_tests(topic))?;
    Some(Record::new(
        "row::runs",
        Verdict::Failed(format!("`topics`: the suite has no module {topic:?}")),
    ))
}

fn run_row(row: &Row, source: Source, args: &Args, programs: &Programs) -> Outcome {
    let (started, mut records) = (Instant::now(), Vec::new());
    let mut report = |record: Record| {
        report::print_record(&row.name, &record, args.verbose);
        records.push(record);
    };
    let unset =
        row.only_with.as_ref().filter(|name| env::var_os(name).is_none_or(|v| v.is_empty()));
    let result = match (unset, source) {
        (Some(name), _) => Err(Unavailable(format!("{name} is not set")).into()),
        (_, Source::Unit) => cargo_test::run(&args.filters, &mut report),
        _ if args.hosts.is_none() && row.name == "local" => {
            Err(Unavailable("this machine has no RDMA device with an active port".into()).into())
        }
        _ => launch::run(row, source, args, programs, &mut report),
    };

    // A row may be left out, unless the user named it or CI relies on it.
    let named = args.rows.iter().any(|name| !name.ends_with('*') && row.matches(name));
    let optional = !named && (unset.is_some() || !in_ci());
    let (ran, mut not_run) = (result.is_ok(), None);
    match result {
        Ok(()) => {}
        Err(error) if optional && error.is::<Unavailable>() => not_run = Some(format!("{error:#}")),
        Err(error) => report(Record::new("row::runs", Verdict::Failed(format!("{error:#}")))),
    }
    if ran && args.filters.is_empty() {
        records.extend(
            empty_topic(row, &records)
                .inspect(|record| report::print_record(&row.name, record, false)),
        );
    }
    let seconds = started.elapsed().as_secs_f64();
    let outcome = Outcome { row: row.name.clone(), records, not_run, seconds };
    report::print_row(&outcome);
    outcome
}
