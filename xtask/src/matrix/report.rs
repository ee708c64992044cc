//! The results of a run: a table for people, and JUnit XML for CI servers.

use crate::protocol::{Record, Verdict};
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};
use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::{fmt, io};

/// What became of one row.
pub struct Outcome {
    pub row: String,
    pub records: Vec<Record>,
    /// Why the row did not run, if it did not.
    pub not_run: Option<String>,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
}

impl Totals {
    pub fn of<'a>(records: impl IntoIterator<Item = &'a Record>) -> Self {
        let mut totals = Self::default();
        for record in records {
            match record.verdict {
                Verdict::Passed => totals.passed += 1,
                Verdict::Failed(_) => totals.failed += 1,
                Verdict::Skipped(_) => totals.skipped += 1,
            }
        }
        totals
    }

    /// Reads what `Display` writes.
    pub fn parse(line: &str) -> Option<Self> {
        let (passed, rest) = line.split_once(" passed, ")?;
        let (failed, skipped) = rest.strip_suffix(" skipped")?.split_once(" failed, ")?;
        Some(Self {
            passed: passed.parse().ok()?,
            failed: failed.parse().ok()?,
            skipped: skipped.parse().ok()?,
        })
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
        self.skipped += other.skipped;
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

/// Prints one result as it arrives: a failure always, and the others if `verbose`.
pub fn print_record(row: &str, record: &Record, verbose: bool) {
    let Record { name, seconds, output, .. } = record;
    match &record.verdict {
        Verdict::Failed(reason) => println!("FAILED  {row} {name}: {reason}"),
        _ if !verbose => return,
        Verdict::Passed => println!("passed  {row} {name} ({seconds:.1} s)"),
        Verdict::Skipped(reason) => println!("skipped {row} {name}: {reason}"),
    }
    output.lines().for_each(|line| println!("        {line}"));
}

/// Prints a finished row's counts, and the reasons for its skips.
pub fn print_row(outcome: &Outcome) {
    if let Some(reason) = &outcome.not_run {
        return println!("{}: not run: {reason}", outcome.row);
    }
    let mut reasons = BTreeMap::<&str, usize>::new();
    for record in &outcome.records {
        if let Verdict::Skipped(reason) = &record.verdict {
            *reasons.entry(reason).or_default() += 1;
        }
    }
    let reasons: Vec<_> =
        reasons.iter().map(|(reason, count)| format!("{reason}: {count}")).collect();
    let reasons =
        if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) };
    println!("{}: {}{reasons}", outcome.row, Totals::of(&outcome.records));
}

pub fn print_table(outcomes: &[Outcome]) {
    let width = outcomes.iter().map(|outcome| outcome.row.chars().count()).fold(3, usize::max);
    println!("\n{:width$}  passed  failed  skipped  seconds", "row");
    for Outcome { row, records, not_run, seconds } in outcomes {
        let Totals { passed, failed, skipped } = Totals::of(records);
        match not_run {
            Some(reason) => println!("{row:width$}  not run: {reason}"),
            None => println!("{row:width$}  {passed:6}  {failed:6}  {skipped:7}  {seconds:7.0}"),
        }
    }
    println!();
    for Outcome { row, records, .. } in outcomes {
        for record in records.iter().filter(|record| matches!(record.verdict, Verdict::Failed(_))) {
            println!("FAILED  {row} {}", record.name);
        }
    }
}

/// The results as JUnit XML, with one test suite a row.
pub fn junit(outcomes: &[Outcome]) -> io::Result<Vec<u8>> {
    let mut xml = Writer::new_with_indent(Vec::new(), b' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    xml.create_element("testsuites").write_inner_content(|xml| {
        outcomes.iter().try_for_each(|outcome| write_suite(xml, outcome))
    })?;
    Ok(xml.into_inner())
}

fn write_suite(xml: &mut Writer<Vec<u8>>, outcome: &Outcome) -> io::Result<()> {
    let not_run =
        outcome.not_run.clone().map(|why| Record::new("row::runs", Verdict::Skipped(why)));
    let records: Vec<&Record> = outcome.records.iter().chain(&not_run).collect();
    let totals = Totals::of(records.iter().copied());
    xml.create_element("testsuite")
        .with_attribute(("name", &*clean(&outcome.row)))
        .with_attribute(("tests", &*records.len().to_string()))
        .with_attribute(("failures", &*totals.failed.to_string()))
        .with_attribute(("errors", "0"))
        .with_attribute(("skipped", &*totals.skipped.to_string()))
        .with_attribute(("time", &*format!("{:.3}", outcome.seconds)))
        .write_inner_content(|xml| {
            records.iter().try_for_each(|r| write_case(xml, &outcome.row, r))
        })
        .map(drop)
}

fn write_case(xml: &mut Writer<Vec<u8>>, row: &str, record: &Record) -> io::Result<()> {
    xml.create_element("testcase")
        .with_attribute(("classname", &*clean(row)))
        .with_attribute(("name", &*clean(&record.name)))
        .with_attribute(("time", &*format!("{:.3}", record.seconds)))
        .write_inner_content(|xml| {
            let (element, message) = match &record.verdict {
                Verdict::Passed => return Ok(()),
                Verdict::Failed(reason) => ("failure", reason),
                Verdict::Skipped(reason) => ("skipped", reason),
            };
            let element = xml.create_element(element).with_attribute(("message", &*clean(message)));
            element.write_text_content(BytesText::new(&clean(&record.output))).map(drop)
        })
        .map(drop)
}

/// Replaces what XML 1.0 has no way to write: most control characters, and two non-characters.
fn clean(text: &str) -> String {
    let illegal =
        |c| matches!(c, '\0'..'\t' | '\x0b' | '\x0c' | '\x0e'..' ' | '\u{fffe}' | '\u{ffff}');
    text.replace(illegal, "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_read_back() {
        let totals = Totals { passed: 30, failed: 2, skipped: 1 };
        assert_eq!(Totals::parse(&totals.to_string()), Some(totals));
        assert_eq!(Totals::parse(&format!("rxe: {totals}")), None);
    }

    #[test]
    fn junit_has_only_the_characters_of_xml_whatever_the_text() {
        let text: String = ('\0'..='\u{ff}').chain('\u{fff0}'..='\u{10000}').collect();
        let mut record = Record::new(&text, Verdict::Failed(text.clone()));
        record.output = text.clone();
        let (row, records) = (text.clone(), vec![record]);
        let xml = junit(&[Outcome { row, records, not_run: Some(text), seconds: 0.0 }]).unwrap();
        // The production `Char` of XML 1.0.
        let is_char = |c: &char| matches!(c, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..);
        let xml = String::from_utf8(xml).unwrap();
        assert_eq!(xml.chars().find(|c| !is_char(c)), None);
        assert_eq!(xml.matches(":;&lt;=&gt;?").count(), 7);
    }

    #[test]
    fn junit_counts_each_verdict_and_survives_any_output() {
        let mut failed = Record::new("cq::polls", Verdict::Failed("a < \"b\"".into()));
        failed.output = "\x1b[31m]]>&\0".into();
        let records = vec![Record::new("cq::arms", Verdict::Passed), failed];
        let outcomes = [
            Outcome { row: "a&b".into(), records, not_run: None, seconds: 1.0 },
            Outcome { row: "c".into(), records: vec![], not_run: Some("why".into()), seconds: 0.0 },
        ];
        let xml = String::from_utf8(junit(&outcomes).unwrap()).unwrap();
        for part in [
            r#"<testsuite name="a&amp;b" tests="2" failures="1" errors="0" skipped="0""#,
            "<failure message=\"a &lt; &quot;b&quot;\">\u{fffd}[31m]]&gt;&amp;\u{fffd}</failure>",
            r#"<testsuite name="c" tests="1" failures="0" errors="0" skipped="1""#,
        ] {
            assert!(xml.contains(part), "{xml}");
        }
    }
}
