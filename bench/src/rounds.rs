//! Running a contender's loop, with the device's work and the checks in its pauses.

use std::cell::RefCell;
use std::ffi::c_void;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use crate::Case;
use crate::rig::{Pause, Run, TURNS};

struct Running {
    /// `None` for empty rounds.
    case: Option<Case>,
    outcome: Result<()>,
    /// When the contender last went on, and how long each of its posts and polls took.
    resumed: Instant,
    halves: Vec<Duration>,
}

thread_local! {
    static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) };
}

/// Returns the time of each round. Unless they are `real` the rounds are empty, which shows what
/// the measuring itself costs.
pub fn run(case: &mut Case, count: usize, real: bool) -> Result<Vec<Duration>> {
    let run: Run = if real { case.plan.run.context("the job has no plan")? } else { empty };
    case.fill();
    let (resumed, halves) = (Instant::now(), Vec::with_capacity(2 * count));
    RUNNING.set(Some(Running { case: real.then_some(*case), outcome: Ok(()), resumed, halves }));
    let (mut left, mut turn) = (count, case.turn);
    while left > 0 {
        let now = left.min(TURNS - turn);
        bench_measured(black_box(run), case.rig.state, turn, now);
        (left, turn) = (left - now, (turn + now) % TURNS);
    }
    let finished = RUNNING.take().context("the run has vanished")?;
    finished.outcome?;
    anyhow::ensure!(finished.halves.len() == 2 * count, "rounds are missing");
    if let Some(after) = finished.case {
        *case = Case { turn, ..after };
    }
    Ok(finished.halves.chunks(2).map(|round| round.iter().sum()).collect())
}

/// Callgrind counts inside this function, except in [`bench_pause`].
#[unsafe(no_mangle)]
#[inline(never)]
fn bench_measured(run: Run, state: *mut c_void, first: usize, count: usize) {
    // SAFETY: the function and the state are of one contender, or the function ignores the state.
    unsafe { run(state, first, count, bench_pause) };
    black_box(());
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn bench_pause(outcome: u64) {
    let paused = Instant::now();
    RUNNING.with_borrow_mut(|running| {
        let Some(running) = running else { return };
        running.halves.push(paused - running.resumed);
        if let (Some(case), Ok(())) = (&mut running.case, &running.outcome) {
            if running.halves.len() % 2 == 0 {
                running.outcome = case.check(outcome);
                case.fill();
            } else if outcome == 0 {
                case.rig.device.step();
            } else {
                running.outcome = Err(anyhow!("a post failed"));
            }
        }
        // The first reading only brings the clock's own code back into the caches.
        black_box(Instant::now());
        running.resumed = Instant::now();
    });
}

unsafe extern "C" fn empty(_: *mut c_void, _: usize, count: usize, pause: Pause) {
    for _ in 0..count {
        pause(0);
        pause(0);
    }
}
