//! `cargo xtask bench`: the CPU's cost of a request, against C's. `docs/speed.md` has the method.

mod chart;
mod driver;
mod manual;
mod plan;
mod profile;
mod report;
mod works;

use crate::shell::root;
use anyhow::{Context, Result, ensure};
use driver::Driver;
use plan::{Case, Name};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::{env, fs};

/// The figures that CI compares with, and that `docs/speed.md` shows.
const RECORDED: &str = "bench/recorded.json";
/// How much worse than its recorded value a ratio may get.
const TOLERANCE: f64 = 1.05;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Only rows with one of these in their DEVICE/PATH/WORK/BATCH/QPS, such as mlx5/direct/pages
    #[arg(conflicts_with = "record")]
    filters: Vec<String>,
    /// Print the rows as JSON
    #[arg(long)]
    json: bool,
    /// Count instructions only, and leave sideway out
    #[arg(long, conflicts_with = "record")]
    quick: bool,
    /// As --quick, and list each row's machine instructions, with how often a request runs them
    #[arg(long, requires = "filters", conflicts_with_all = ["json", "record"])]
    profile: bool,
    /// Rewrite the recorded figures, the tables of README.md and docs/speed.md, and the chart
    #[arg(long)]
    record: bool,
}

/// What one request costs on one path, and in C that signals the same requests.
#[derive(Serialize, Deserialize)]
struct Row {
    #[serde(flatten)]
    name: Name,
    instructions: f64,
    c_instructions: f64,
    ns: Option<f64>,
    c_ns: Option<f64>,
}

impl Row {
    fn ratio(&self) -> f64 {
        self.instructions / self.c_instructions
    }
}

/// The row that prints as `name`.
fn find<'a>(rows: &'a [Row], name: &str) -> Option<&'a Row> {
    rows.iter().find(|row| row.name.to_string() == name)
}

fn workload<'a>(rows: &'a [Row], device: &str, path: &str, work: &works::Work) -> Option<&'a Row> {
    find(rows, &format!("{device}/{path}/{}/{}/1", work.name, work.batch))
}

pub fn run(args: &Args) -> Result<()> {
    let rows = measure(args)?;
    if args.record {
        let lines: Vec<_> = rows.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
        fs::write(root().join(RECORDED), format!("[\n{}\n]\n", lines.join(",\n")))?;
        manual::rewrite(&rows)?;
    }
    match args.json {
        true => println!("{}", serde_json::to_string_pretty(&rows)?),
        false => print!("{}", report::table(&rows)),
    }
    Ok(())
}

/// Fails if a ratio of instructions is worse than its recorded value by more than the tolerance.
pub fn check() -> Result<()> {
    let rows = measure(&Args { quick: true, ..Args::default() })?;
    print!("{}", report::table(&rows));
    if env::consts::ARCH != "x86_64" {
        println!("not compared: the recorded figures are x86-64's");
        return Ok(());
    }
    let recorded: Vec<Row> = serde_json::from_str(&fs::read_to_string(root().join(RECORDED))?)?;
    let worse = regressions(&rows, &recorded);
    ensure!(
        worse.is_empty(),
        "{}\nif that is meant, run `cargo xtask bench --record`",
        worse.join("\n")
    );
    Ok(())
}

fn regressions(rows: &[Row], recorded: &[Row]) -> Vec<String> {
    let complaint = |row: &Row| match recorded.iter().find(|old| old.name == row.name) {
        None => Some(format!("{} has no recorded figure", row.name)),
        Some(old) => (row.ratio() > old.ratio() * TOLERANCE).then(|| {
            format!("{} went from {:.3} to {:.3} x C", row.name, old.ratio(), row.ratio())
        }),
    };
    rows.iter().filter_map(complaint).collect()
}

fn measure(args: &Args) -> Result<Vec<Row>> {
    let (mut names, quick) = (plan::rows(), args.quick || args.profile);
    names.retain(|name| !quick || name.path != "sideway");
    for filter in &args.filters {
        let known = names.iter().any(|name| name.to_string().contains(filter));
        ensure!(known, "no row has {filter:?} in its DEVICE/PATH/WORK/BATCH/QPS");
    }
    let chosen = |name: &Name| args.filters.iter().any(|part| name.to_string().contains(part));
    names.retain(|name| args.filters.is_empty() || chosen(name));
    let driver = Driver::build(&names)?;

    // Where there is a choice of API, the one with the fewest instructions stands for the row.
    let counts =
        driver.count(names.iter().flat_map(|name| [name.ours(), name.in_c()]).flatten())?;
    let each = |case: &Case| counts[case].each();
    let best = |cases: Vec<Case>| cases.into_iter().min_by(|a, b| each(a).total_cmp(&each(b)));
    let pair = |name: &Name| best(name.ours()).zip(best(name.in_c())).context("a row has no case");
    let pairs = names.iter().map(pair).collect::<Result<Vec<_>>>()?;
    let times = match quick {
        true => BTreeMap::new(),
        false => driver.time(pairs.iter().flat_map(|(ours, c)| [c.clone(), ours.clone()]))?,
    };
    for (ours, _) in pairs.iter().filter(|_| args.profile) {
        println!("{}\n{}", ours.name, profile::listing(&counts[ours])?);
    }

    let tenths = |value: &f64| (value * 10.0).round() / 10.0;
    let row = |(name, (ours, c))| Row {
        name,
        instructions: tenths(&each(&ours)),
        c_instructions: tenths(&each(&c)),
        ns: times.get(&ours).map(tenths),
        c_ns: times.get(&c).map(tenths),
    };
    Ok(names.into_iter().zip(pairs).map(row).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_ratio_that_is_over_five_percent_worse_or_unrecorded_is_a_regression() {
        let row = |instructions, c_instructions| {
            [Row {
                name: plan::rows().remove(0),
                instructions,
                c_instructions,
                ns: None,
                c_ns: None,
            }]
        };
        let recorded = row(50.0, 100.0);
        assert!(regressions(&row(104.0, 200.0), &recorded).is_empty());
        assert_eq!(regressions(&row(53.0, 100.0), &recorded).len(), 1);
        assert_eq!(regressions(&row(50.0, 100.0), &[]).len(), 1);
    }
}
