//! The error counters of this end's port that rise during a run.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::report::Report;
use crate::nic::Nic;
use crate::output;

/// A little more than the kernel keeps a reading of `hw_counters` for.
const LIFESPAN: Duration = Duration::from_millis(15);

/// Does `run`, and adds the counters to its report. If it fails they go to the standard error.
pub fn watch(nic: &Nic, run: impl FnOnce() -> Result<Report>) -> Result<Report> {
    let (before, outcome) = (nic.counters(), run());
    thread::sleep(LIFESPAN);
    let risen = match before.and_then(|before| Ok(nic.counters()?.since(&before))) {
        Ok(rise) => rise.errors().map(|(name, count)| (name.to_owned(), count)).collect(),
        Err(error) => {
            output::note(format_args!("The port's counters cannot be read: {error}"));
            BTreeMap::new()
        }
    };
    if outcome.is_err() {
        describe(&risen).into_iter().for_each(output::note);
    }
    outcome.map(|report| Report { error_counters: risen, ..report })
}

/// A line about the counters, if there are any.
pub fn describe(risen: &BTreeMap<String, u64>) -> Option<String> {
    let counts: Vec<_> = risen.iter().map(|(name, count)| format!("{name} +{count}")).collect();
    let counts = Some(counts.join(", ")).filter(|counts| !counts.is_empty())?;
    Some(format!("Error counters that rose on this end's port: {counts}"))
}
