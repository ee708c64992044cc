//! `docs/coverage.md`: which rows have run which features.

use super::report::Outcome;
use crate::protocol::{Record, Verdict};
use crate::shell::root;
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

const PAGE: &str = "docs/coverage.md";

const INTRODUCTION: &str = "\
# What has run where

`cargo xtask test --coverage` writes this page from the results of the matrix, and CI checks that each mark still holds.
A mark means that at least one such test passed on the row and none failed. [Testing](testing.md) says what is real on each row.
A topic's test may be that the row refuses the feature; the second table has only what the row can do.
Only a row from a [hosts file](hardware.md), or `local`, has a NIC.
";

const MARK: &str = "✓";

/// A table's heading, and the labels under which it counts a test.
type Kind = (&'static str, fn(&Record) -> Vec<String>);

const KINDS: [Kind; 2] = [
    ("Topic", |record| {
        let module = record.name.rsplit_once("::").map(|(module, _)| module.to_owned());
        module.into_iter().filter(|module| module != "row").collect()
    }),
    ("Capability", |record| record.needs.iter().map(ToString::to_string).collect()),
];

/// The rows in the page's order, and its marks as (table, label, row).
#[derive(Debug, Default, PartialEq)]
struct Coverage {
    rows: Vec<String>,
    marks: BTreeSet<(String, String, String)>,
}

impl Coverage {
    fn parse(page: &str) -> Self {
        let (mut coverage, mut table) = (Self::default(), "");
        for line in page.lines().filter_map(|line| line.strip_prefix("| ")?.strip_suffix('|')) {
            let mut cells = line.split('|').map(|cell| cell.trim().trim_matches('`'));
            let label = cells.next().unwrap_or_default();
            if line.starts_with('`') {
                let marked = cells.zip(&coverage.rows).filter(|(cell, _)| *cell == MARK);
                let marks = marked.map(|(_, row)| (table.into(), label.into(), row.clone()));
                coverage.marks.extend(marks);
            } else {
                (table, coverage.rows) = (label, cells.map(str::to_owned).collect());
            }
        }
        coverage
    }

    /// Replaces the column of each row that ran tests. One that was left out or could not be
    /// reached disproves nothing, and keeps its marks.
    fn update(&mut self, outcomes: &[&Outcome]) {
        let ran =
            |outcome: &&&Outcome| outcome.records.iter().any(|r| !r.name.starts_with("row::"));
        for Outcome { row, records, .. } in outcomes.iter().filter(ran) {
            if !self.rows.contains(row) {
                self.rows.push(row.clone());
            }
            self.marks.retain(|(_, _, marked)| marked != row);
            for (table, labels) in KINDS {
                let mut holds = BTreeMap::new();
                for record in records.iter().filter(|r| !matches!(r.verdict, Verdict::Skipped(_))) {
                    for label in labels(record) {
                        *holds.entry(label).or_insert(true) &= record.verdict == Verdict::Passed;
                    }
                }
                let marked = holds.into_iter().filter(|(_, holds)| *holds);
                self.marks.extend(marked.map(|(label, _)| (table.into(), label, row.clone())));
            }
        }
    }

    fn render(&self) -> String {
        let mut page = INTRODUCTION.to_owned();
        for (table, _) in KINDS {
            page += &format!("\n## By {}\n\n", table.to_lowercase());
            page += &format!("| {table} | {} |\n", self.rows.join(" | "));
            page += &format!("|---|{}\n", ":-:|".repeat(self.rows.len()));
            let marks = self.marks.iter().filter(|mark| mark.0 == table);
            for label in marks.map(|mark| &mark.1).collect::<BTreeSet<_>>() {
                page += &format!("| `{label}` |");
                for row in &self.rows {
                    let marked = self.marks.contains(&(table.into(), label.clone(), row.clone()));
                    page += &if marked { format!(" {MARK} |") } else { " |".into() };
                }
                page += "\n";
            }
        }
        page
    }
}

fn read() -> Coverage {
    Coverage::parse(&fs::read_to_string(root().join(PAGE)).unwrap_or_default())
}

pub fn write(outcomes: &[&Outcome]) -> Result<()> {
    let mut coverage = read();
    coverage.update(outcomes);
    fs::write(root().join(PAGE), coverage.render())?;
    eprintln!("xtask: wrote {PAGE}");
    Ok(())
}

/// Fails if the page has a mark that `outcomes` do not bear out.
pub fn check(outcomes: &[&Outcome]) -> Result<()> {
    let (claimed, mut shown) = (read(), read());
    shown.update(outcomes);
    let unfounded = claimed.marks.difference(&shown.marks);
    let unfounded: Vec<_> = unfounded.map(|(_, label, row)| format!("{label} on {row}")).collect();
    ensure!(
        unfounded.is_empty(),
        "{PAGE} claims {}: run `cargo xtask test --coverage`",
        unfounded.join(", ")
    );
    if claimed != shown {
        eprintln!("xtask: more has run than {PAGE} says: run `cargo xtask test --coverage`");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_passes_are_marked_and_rows_that_did_not_run_keep_their_marks() {
        let outcome = |row: &str, results: &[(&str, Verdict)]| Outcome {
            row: row.into(),
            records: results.iter().map(|(name, v)| Record::new(name, v.clone())).collect(),
            not_run: results.is_empty().then(String::new),
            seconds: 0.0,
        };
        let (failed, skipped) = (Verdict::Failed(String::new()), Verdict::Skipped(String::new()));
        let passes = [("cq::a", Verdict::Passed), ("qp::a", Verdict::Passed)];
        let mut coverage = Coverage::default();
        coverage.update(&[&outcome("one", &passes), &outcome("two", &passes)]);

        let mut coverage = Coverage::parse(&coverage.render());
        let later = [("cq::a", skipped), ("qp::a", Verdict::Passed), ("qp::b", failed)];
        let unreachable = outcome("two", &[("row::runs", Verdict::Failed(String::new()))]);
        coverage.update(&[&outcome("one", &later), &outcome("two", &[]), &unreachable]);
        assert!(coverage.render().contains("| `cq` | | ✓ |\n| `qp` | | ✓ |\n"), "{coverage:?}");
        assert_eq!(Coverage::parse(&coverage.render()), coverage);
    }
}
