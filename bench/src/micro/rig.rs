//! What the driver asks of each contender. `c/micro.c` has the same declarations in C.
//!
//! A rig is one CQ, with queue pairs that are each connected to themselves. In a round it posts one
//! batch to the next queue pair, the device is stepped, and it polls until the batch is finished.

use std::ffi::{c_char, c_void};

/// The most requests in a batch, and the depth of every queue.
pub const MOST: usize = 32;
/// The bytes of a read, and the distance from one request's memory to the next's.
pub const PAGE: usize = 4096;
/// The bytes of a write or a send.
pub const SMALL: usize = 8;
/// The entries of the CQ.
pub const ENTRIES: u32 = 128;
/// How many [turns] there are: no fewer than queue pairs.
pub const TURNS: usize = 2048;

// The kinds of work. The n-th send of a batch has the id n + 1, and its receive `MOST + n + 1`.
pub const WRITE: u32 = 0;
pub const SEND: u32 = 1;
pub const READ: u32 = 2;
/// Nothing is posted, and in place of a poll it reads a counter that was set to [`COUNT`].
pub const COUNTER: u32 = 3;

pub const COUNT: u64 = 0x1234_5678;
pub const FAILED: u64 = u64::MAX;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Job {
    pub work: u32,
    /// 1 or [`MOST`].
    pub batch: u32,
    /// Only the last send of a batch is signalled.
    pub signal_last: bool,
    /// `ibv_post_send`, not `ibv_wr_*`.
    pub classic_post: bool,
    /// `ibv_poll_cq`, not `ibv_start_poll`.
    pub classic_poll: bool,
}

/// Stops the clock while the driver does its part. It is given 0 after a post, the sum of the ids
/// after a poll, or else [`FAILED`].
pub type Pause = extern "C" fn(outcome: u64);

/// Does a round for each of `count` [turns] from `first` on, pausing after each post and each poll.
pub type Run = unsafe extern "C" fn(rig: *mut c_void, first: usize, count: usize, pause: Pause);

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Plan {
    pub run: Option<Run>,
    /// The addresses that each request moves its bytes from and to.
    pub from: [usize; MOST],
    pub to: [usize; MOST],
}

/// Makes a rig on the device of that name, which is an EFA one or an mlx5 one. Null if it fails.
pub type Open = unsafe extern "C" fn(device: *const c_char, efa: bool, qps: u32) -> *mut c_void;
/// Fills in the plan for a job. False if it fails.
pub type Select = unsafe extern "C" fn(rig: *mut c_void, job: &Job, plan: &mut Plan) -> bool;

/// Chooses among the instances of a function that is generic over the work and the batch, so that,
/// as in C, neither is decided while the clock runs.
macro_rules! specialise {
    ($job:expr, $function:ident $(, $more:tt)*) => {{
        use self::rig::{MOST, READ, Run, SEND, WRITE};
        Some(match ($job.work, $job.batch) {
            (WRITE, 1) => $function::<WRITE, 1 $(, $more)*> as Run,
            (WRITE, _) => $function::<WRITE, MOST $(, $more)*>,
            (SEND, 1) => $function::<SEND, 1 $(, $more)*>,
            (SEND, _) => $function::<SEND, MOST $(, $more)*>,
            (_, 1) => $function::<READ, 1 $(, $more)*>,
            (_, _) => $function::<READ, MOST $(, $more)*>,
        })
    }};
}

pub(crate) use specialise;

impl Plan {
    /// Sets the addresses of a rig that has two areas of [`MOST`] pages.
    pub fn between(&mut self, job: &Job, near: u64, far: u64) {
        let pages = |start: u64| std::array::from_fn(|index| start as usize + index * PAGE);
        let (from, to) = if job.work == READ { (far, near) } else { (near, far) };
        (self.from, self.to) = (pages(from), pages(to));
    }
}

/// The queue pair of each round.
pub fn turns<T: Copy>(qps: &[T]) -> &'static [T] {
    qps.iter().copied().cycle().take(TURNS).collect::<Vec<_>>().leak()
}
