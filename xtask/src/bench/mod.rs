//! `cargo xtask bench`: the CPU's cost of a request, against C's. `docs/speed.md` has the method.

mod chart;
mod driver;
mod plan;
mod report;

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
    /// Only rows with this in their DEVICE/PATH/WORK/BATCH/QPS, such as mlx5/direct/write
    #[arg(conflicts_with = "record")]
    filter: Option<String>,
    /// Print the rows as JSON
    #[arg(long)]
    json: bool,
    /// Count instructions only, and leave sideway out
    #[arg(long, conflicts_with = "record")]
    quick: bool,
    /// Rewrite the recorded figures, and the tables and the chart of docs/speed.md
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

pub fn run(args: &Args) -> Result<()> {
    let rows = measure(args)?;
    if args.record {
        let lines: Vec<_> = rows.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
        fs::write(root().join(RECORDED), format!("[\n{}\n]\n", lines.join(",\n")))?;
        report::rewrite_page(&rows)?;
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
    let mut names = plan::rows();
    names.retain(|name| !args.quick || name.path != "sideway");
    names.retain(|name| args.filter.as_ref().is_none_or(|part| name.to_string().contains(part)));
    ensure!(!names.is_empty(), "no row has that in its name");
    let driver = Driver::build(!args.quick, names.iter().any(|name| name.path == "sideway"))?;

    // Where there is a choice of API, the one with the fewest instructions stands for the row.
    let counts =
        driver.count(names.iter().flat_map(|name| [name.ours(), name.in_c()]).flatten())?;
    let best = |cases: Vec<Case>| cases.into_iter().min_by(|a, b| counts[a].total_cmp(&counts[b]));
    let pair = |name: &Name| best(name.ours()).zip(best(name.in_c())).context("a row has no case");
    let pairs = names.iter().map(pair).collect::<Result<Vec<_>>>()?;
    let times = match args.quick {
        true => BTreeMap::new(),
        false => driver.time(pairs.iter().flat_map(|(ours, c)| [c.clone(), ours.clone()]))?,
    };

    let tenths = |value: &f64| (value * 10.0).round() / 10.0;
    let row = |(name, (ours, c))| Row {
        name,
        instructions: tenths(&counts[&ours]),
        c_instructions: tenths(&counts[&c]),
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
