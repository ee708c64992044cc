//! Runs the cases that `cargo xtask bench` names, for callgrind to count or against the clock.
//!
//! ```text
//! verbs-bench count DIRECTORY CASE...           prints how many requests were counted in each
//! verbs-bench time DIRECTORY CASE,CASE... ...   prints each one's nanoseconds per request
//! ```
//!
//! The directory has the contenders that are not in this program. A [`Case`] is
//! `DEVICE/PATH/WORK/BATCH/QPS/all|last/wr|classic/ex|classic`. Those of one argument take turns.

mod case;
mod micro;
mod path;
mod rounds;
mod time;
mod workload;

use std::hint::black_box;
use std::path::Path;

use anyhow::{Context, Result, bail};
use case::Case;
use rounds::Trial;

/// Has callgrind write three counts: of the first rounds, which bind symbols; of the rounds that
/// matter; and of as many empty ones. Returns the requests in the second.
fn count(trial: &mut Trial) -> Result<usize> {
    let (warm_up, counted) = trial.counted_rounds;
    for (count, real) in [(warm_up, true), (counted, true), (counted, false)] {
        trial.run(count, real)?;
        bench_counted();
    }
    Ok(counted * trial.batch)
}

/// Callgrind writes its counts out, and starts again from zero, at this function.
#[unsafe(no_mangle)]
#[inline(never)]
fn bench_counted() {
    black_box(());
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [mode, directory, groups @ ..] = &arguments[..] else {
        bail!("run this through `cargo xtask bench`");
    };
    let mut rigs = micro::Rigs::new(mode == "time");
    let mut open = |name: &str| {
        let case = Case::parse(name, Path::new(directory))?;
        match workload::Work::named(case.work) {
            Some(work) => workload::open(&case, work),
            None => rigs.open(&case),
        }
    };
    for group in groups {
        let trials = group.split(',').map(|name| open(name).with_context(|| name.to_owned()));
        let mut trials = trials.collect::<Result<Vec<_>>>()?;
        match mode.as_str() {
            "count" => println!("{}", count(&mut trials[0])?),
            "time" => time::in_turns(&mut trials)?.iter().for_each(|nanos| println!("{nanos}")),
            _ => bail!("there is no mode {mode}"),
        }
    }
    Ok(())
}
