//! Timing a case with criterion, without the simulator's step or the checks.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use criterion::{Criterion, SamplingMode};

use crate::{Case, rounds};

/// A round that takes this much longer than the median was interrupted, and is left out.
const INTERRUPTED: Duration = Duration::from_micros(5);

/// The mean time of a round in nanoseconds. The clock may tick more slowly than a round takes.
fn mean(case: &mut Case, count: u64, real: bool) -> Result<f64> {
    let mut times = rounds::run(case, count as usize, real)?;
    times.sort_unstable();
    let limit = times[times.len() / 2] + INTERRUPTED;
    times.retain(|&time| time < limit);
    Ok(times.iter().sum::<Duration>().as_nanos() as f64 / times.len() as f64)
}

/// Leaves the time of a round in `DIRECTORY/time/NAME`.
pub fn time(case: &mut Case, name: &str, directory: &Path) -> Result<()> {
    let mut criterion = Criterion::default()
        .output_directory(directory)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(600))
        .sample_size(30)
        .nresamples(2000);
    let mut outcome = Ok(());
    let mut rounds = |count| {
        let net = mean(case, count, true).and_then(|real| Ok(real - mean(case, count, false)?));
        let nanos = net.unwrap_or_else(|error| {
            outcome = Err(error);
            0.0
        });
        Duration::from_nanos(((nanos * count as f64) as u64).max(1))
    };
    let mut group = criterion.benchmark_group("time");
    group.sampling_mode(SamplingMode::Flat).bench_function(name, |b| b.iter_custom(&mut rounds));
    group.finish();
    outcome
}
