//! Running a contender's loop, with the device's work and the checks in its pauses.

use std::cell::RefCell;
use std::ffi::c_void;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

pub use crate::micro::rig::{FAILED, Pause, Run, TURNS};

/// The part of a round that is not measured.
pub trait Referee {
    /// Gives the next round new data to move.
    fn prepare(&mut self) -> Result<()>;
    /// Lets the device work, between the contender's post and its poll.
    fn step(&mut self) -> Result<()>;
    /// Checks what the poll returned, and the data.
    fn check(&mut self, sum: u64) -> Result<()>;
}

/// A case that is ready to run.
pub struct Trial {
    pub name: String,
    /// The contender's loop, and the state that belongs to it.
    pub contender: (Run, *mut c_void),
    /// It is away while rounds run.
    pub referee: Option<Box<dyn Referee>>,
    pub batch: usize,
    pub qps: usize,
    /// How many rounds callgrind lets pass, and how many it then counts.
    pub counted_rounds: (usize, usize),
    /// The next of the contender's turns.
    pub turn: usize,
}

struct Running {
    /// `None` for empty rounds.
    referee: Option<Box<dyn Referee>>,
    outcome: Result<()>,
    rounds: usize,
    /// When the contender last went on, and how long each of its posts and polls took.
    resumed: Instant,
    halves: Vec<Duration>,
}

thread_local! {
    static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) };
}

impl Trial {
    /// Returns the time of each round. Unless they are `real` the rounds are empty, which shows
    /// what the measuring itself costs.
    pub fn run(&mut self, rounds: usize, real: bool) -> Result<Vec<Duration>> {
        self.try_run(rounds, real).with_context(|| self.name.clone())
    }

    fn try_run(&mut self, rounds: usize, real: bool) -> Result<Vec<Duration>> {
        let run: Run = if real { self.contender.0 } else { empty };
        let mut referee = self.referee.take_if(|_| real);
        referee.as_mut().map_or(Ok(()), |referee| referee.prepare())?;
        let (halves, resumed) = (Vec::with_capacity(2 * rounds), Instant::now());
        RUNNING.set(Some(Running { referee, outcome: Ok(()), rounds, resumed, halves }));
        let (mut left, mut turn) = (rounds, self.turn);
        while left > 0 {
            let now = left.min(TURNS - turn);
            bench_measured(black_box(run), self.contender.1, turn, now);
            (left, turn) = (left - now, (turn + now) % TURNS);
        }
        let finished = RUNNING.take().context("the run has vanished")?;
        if real {
            (self.referee, self.turn) = (finished.referee, turn);
        }
        finished.outcome?;
        ensure!(finished.halves.len() == 2 * rounds, "rounds are missing");
        Ok(finished.halves.chunks(2).map(|round| round.iter().sum()).collect())
    }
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
        if let (Some(referee), Ok(())) = (&mut running.referee, &running.outcome) {
            running.outcome = match (running.halves.len(), outcome) {
                (halves, 0) if halves % 2 == 1 => referee.step(),
                (halves, _) if halves % 2 == 1 => Err(anyhow!("a post failed")),
                (_, FAILED) => Err(anyhow!("a poll failed, or did not find what was due")),
                (halves, sum) if halves == 2 * running.rounds => referee.check(sum),
                (_, sum) => referee.check(sum).and_then(|()| referee.prepare()),
            };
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
