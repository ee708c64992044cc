//! Waiting for a count.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::CompCntr;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::fd::{Deadline, Naps};

/// The reads before the first nap: some tens of microseconds, which is a round trip.
const SPINS: u32 = 1000;

impl CompCntr {
    /// Whether the count of successes has reached `target`. It never blocks.
    ///
    /// `target` is a running total, which may exceed [`max_value`](Self::max_value). The two are
    /// compared around the wrap, so they must lie less than half the counter's range apart.
    ///
    /// # Errors
    /// Those of [`read`](Self::read).
    #[inline]
    pub fn has_reached(&self, target: u64) -> Result<bool> {
        Ok(reached(self.read()?, target, self.max_value()))
    }

    /// Waits until the count [has reached](Self::has_reached) `target`, and returns the count. The
    /// data of the operations that it includes is visible afterwards.
    ///
    /// Counters raise no events, so it spins briefly and then polls between naps of up to a
    /// millisecond. It drives no worker: [flush](crate::Worker::flush) your own requests first.
    ///
    /// # Errors
    /// `RequestFailed` as soon as the count of failures has moved since it was last set, or since a wait
    /// last said so. `TimedOut` after `timeout`, and those of [`read`](Self::read).
    pub fn wait(&self, target: u64, timeout: Duration) -> Result<u64> {
        let errors_seen = self.0.errors_seen.load(Ordering::Relaxed);
        let (deadline, mut naps) = (Deadline::after(timeout), Naps::default());
        let mut spins = if timeout.is_zero() { 0 } else { SPINS };
        let mut in_time = true;
        loop {
            // In this order, so that a failure that follows the last success does not hide it.
            let (errors, count) = (self.read_err()?, self.read()?);
            if reached(count, target, self.max_value()) {
                return Ok(count);
            }
            if errors != errors_seen {
                self.0.errors_seen.store(errors, Ordering::Relaxed);
                let what = format!("the error count moved from {errors_seen} to {errors}");
                return Err(self.fell_short(ErrorKind::RequestFailed, &what, count, target));
            }
            if !in_time {
                return Err(self.fell_short(
                    ErrorKind::TimedOut,
                    "the time ran out",
                    count,
                    target,
                ));
            }
            if spins > 0 {
                spins -= 1;
                std::hint::spin_loop();
            } else {
                in_time = naps.take(deadline);
            }
        }
    }

    #[cold]
    fn fell_short(&self, kind: ErrorKind, what: &str, count: u64, target: u64) -> Error {
        let target = wrapped(target, self.max_value());
        self.context().error(kind, format!("{what}, with the counter at {count} of {target}"))
    }
}

#[inline]
fn wrapped(total: u64, max: u64) -> u64 {
    if total <= max { total } else { total % (max + 1) }
}

/// Whether `count` is at `target`, or past it by less than half the range.
#[inline]
fn reached(count: u64, target: u64, max: u64) -> bool {
    let (count, target) = (wrapped(count, max), wrapped(target, max));
    let past = count.checked_sub(target).unwrap_or_else(|| max - (target - count) + 1);
    past <= max / 2
}

#[cfg(test)]
mod tests {
    use super::reached;

    #[test]
    fn a_count_is_compared_as_the_total_that_it_wrapped_from() {
        for max in [1, 2, 9, 10, 255] {
            for total in 0..4 * max {
                let near = |target: &u64| target.abs_diff(total) <= max / 2;
                for target in (0..5 * max).filter(near) {
                    let found = reached(total % (max + 1), target, max);
                    assert_eq!(found, total >= target, "{total} against {target}, up to {max}");
                }
            }
        }
    }

    #[test]
    fn a_count_of_all_64_bits_wraps_too() {
        assert!(reached(2, u64::MAX - 1, u64::MAX) && reached(u64::MAX, u64::MAX, u64::MAX));
        assert!(!reached(u64::MAX - 1, 2, u64::MAX) && !reached(0, 1, u64::MAX));
    }
}
