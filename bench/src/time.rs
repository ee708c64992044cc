//! Timing contenders in turns, so that a busy machine slows them all alike.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::rounds::Trial;

/// The rounds of one turn that are timed, and those before them that refill the caches.
const ROUNDS: usize = 12;
const SETTLING: usize = 3;
/// A group gets this long for each contender, the device's steps included, and at least so many turns.
const TIME_EACH: Duration = Duration::from_millis(300);
const MIN_TURNS: usize = 24;

/// Each trial's nanoseconds per request.
pub fn in_turns(trials: &mut [Trial]) -> Result<Vec<f64>> {
    for trial in &mut *trials {
        // Every queue's first use takes page faults.
        trial.run(trial.qps.max(32), true)?;
    }
    let (count, start) = (trials.len(), Instant::now());
    let mut samples = vec![Vec::new(); count];
    let mut order: Vec<_> = (0..count).collect();
    let mut random = fastrand::Rng::with_seed(0);
    while samples[0].len() < MIN_TURNS || start.elapsed() < TIME_EACH * count as u32 {
        // None always follows the same other.
        random.shuffle(&mut order);
        for &index in &order {
            let trial = &mut trials[index];
            let net = turn(trial, true)? - turn(trial, false)?;
            samples[index].push(net / trial.batch as f64);
        }
    }
    Ok(samples.into_iter().map(middle_mean).collect())
}

/// The nanoseconds of a round.
fn turn(trial: &mut Trial, real: bool) -> Result<f64> {
    let times = trial.run(SETTLING + ROUNDS, real)?;
    Ok(middle_mean(times[SETTLING..].iter().map(|time| time.as_nanos() as f64).collect()))
}

/// The mean of the middle half. Interruptions do not move it, and unlike a median it is finer than
/// the clock's ticks.
fn middle_mean(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    let middle = &values[values.len() / 4..values.len() - values.len() / 4];
    middle.iter().sum::<f64>() / middle.len() as f64
}

#[cfg(test)]
mod tests {
    #[test]
    fn outliers_do_not_move_the_middle_mean() {
        assert_eq!(super::middle_mean(vec![9e9, 10.0, 20.0, -9e9]), 15.0);
    }
}
