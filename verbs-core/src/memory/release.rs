//! Ending regions on a thread of the program's choice.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, mem};

use super::Region;
use super::backing::{Live, Owner};
use crate::error::{Error, ErrorKind, Result};
use crate::fork::Origin;
use crate::handle::lock;

/// Keeps deregistrations, and the `Drop` of their memory's owners, off the threads that move data.
///
/// A region ends on whichever thread lets go of it last: in a poll, a post or a handle's drop. One
/// that is [tied to a queue](Region::release_on) goes into that instead, and ends when some thread
/// calls [`drain`](Self::drain) or [`wait`](Self::wait). Until then it stays registered, so **its rkey
/// still works**. The library starts no thread.
///
/// Clones share the one queue. Dropping the last ends what is in it, on that thread. Its regions that
/// are still in use then end as if they had never been tied.
///
/// ```
/// # use verbs_doctest::*;
/// # use rdma_verbs::ReleaseQueue;
/// # let Rig { pd, .. } = rig("mlx5");
/// let queue = ReleaseQueue::new();
/// let region = pd.alloc_region(1 << 20, Access::REMOTE_READ)?;
/// region.release_on(&queue)?;
///
/// let reaper = std::thread::spawn(move || queue.wait(Duration::from_secs(30)));
/// drop(region); // no system call is made for it here
/// assert_eq!(reaper.join().unwrap()?, 1);
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
pub struct ReleaseQueue(Arc<Receiver>);

/// The program's side, which closes the inbox when it goes.
struct Receiver(Arc<Inbox>);

/// The regions' side.
pub(super) struct Inbox {
    /// `None` once the queue is gone.
    jobs: Mutex<Option<VecDeque<Job>>>,
    arrived: Condvar,
    origin: Origin,
}

pub(super) enum Job {
    Deregister(Live),
    Drop(Owner),
}

impl Job {
    /// Returns how many registrations it ended.
    fn run(self) -> Result<usize> {
        match self {
            Self::Deregister(live) => live.deregister().map(|_| 1),
            Self::Drop(owner) => {
                drop(owner);
                Ok(0)
            }
        }
    }
}

impl Inbox {
    /// Queues the job, or runs it if the queue is gone.
    pub(super) fn hand_over(&self, job: Job) {
        if self.origin.is_inherited() {
            // The lock's holder may be a thread that is gone, and a child ends nothing of its parent's.
            return mem::forget(job);
        }
        let mut jobs = lock(&self.jobs);
        if let Some(jobs) = &mut *jobs {
            jobs.push_back(job);
            return self.arrived.notify_one();
        }
        drop(jobs);
        _ = job.run();
    }

    fn pop(&self) -> Option<Job> {
        lock(&self.jobs).as_mut()?.pop_front()
    }
}

impl ReleaseQueue {
    /// An empty queue. It takes no descriptor.
    pub fn new() -> Self {
        let (jobs, origin) = (Mutex::new(Some(VecDeque::new())), Origin::here());
        Self(Arc::new(Receiver(Arc::new(Inbox { jobs, arrived: Condvar::new(), origin }))))
    }

    /// Deregisters the regions that are in the queue, drops the owners of memory that has no
    /// registration left, and returns how many regions it deregistered. It does not wait for more.
    ///
    /// If an owner's `Drop` panics, the rest stays for the next call.
    ///
    /// # Errors
    /// The first failure to deregister. That memory is leaked, and the others are still released.
    /// `InvalidState` in a forked child.
    pub fn drain(&self) -> Result<usize> {
        self.drain_after(None)
    }

    /// Sleeps until the queue is not empty, and then [drains](Self::drain) it.
    ///
    /// # Errors
    /// `TimedOut` if it stays empty for `timeout`, and those of `drain`.
    pub fn wait(&self, timeout: Duration) -> Result<usize> {
        let inbox = self.inbox("waiting for a release queue")?;
        let is_empty = |jobs: &mut Option<VecDeque<_>>| jobs.iter().all(VecDeque::is_empty);
        let waited = inbox.arrived.wait_timeout_while(lock(&inbox.jobs), timeout, is_empty);
        let first =
            waited.unwrap_or_else(PoisonError::into_inner).0.as_mut().and_then(VecDeque::pop_front);
        if first.is_none() {
            let cause = format!("no region was released within {timeout:?}");
            return Err(Error::new(ErrorKind::TimedOut, cause));
        }
        self.drain_after(first)
    }

    fn drain_after(&self, first: Option<Job>) -> Result<usize> {
        let inbox = self.inbox("draining a release queue")?;
        let results = first.into_iter().chain(std::iter::from_fn(|| inbox.pop())).map(Job::run);
        let mut total = Ok(0);
        for ended in results {
            total = total.and_then(|total| Ok(total + ended?));
        }
        total
    }

    fn inbox(&self, what: &str) -> Result<&Arc<Inbox>> {
        self.0.0.origin.require_here(what).map(|()| &self.0.0)
    }
}

impl Default for ReleaseQueue {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if self.0.origin.is_inherited() {
            return mem::forget(Arc::clone(&self.0));
        }
        let left = lock(&self.0.jobs).take();
        left.into_iter().flatten().for_each(|job| _ = job.run());
    }
}

impl fmt::Debug for ReleaseQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReleaseQueue").finish_non_exhaustive()
    }
}

impl Region {
    /// Ties the memory to `queue`, for good: this registration and all
    /// [others of the same memory](Self::register_on), earlier or later.
    ///
    /// [`close`](Self::close) and [`try_close`](Self::try_close) still deregister on the caller's
    /// thread, since they revoke, and leave only the owner's `Drop` to the queue.
    ///
    /// # Errors
    /// `InvalidState` if the memory is tied to another queue, or in a forked child. `Unsupported` for an
    /// indirect key: tie the regions below it.
    pub fn release_on(&self, queue: &ReleaseQueue) -> Result<()> {
        const WHAT: &str = "tying a region to a release queue";
        let (backing, inbox) = (self.registration(WHAT)?.backing(), queue.inbox(WHAT)?);
        backing.origin.require_here(WHAT)?;
        if Arc::ptr_eq(backing.inbox.get_or_init(|| Arc::clone(inbox)), inbox) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InvalidState, "the memory is tied to another release queue"))
    }
}
