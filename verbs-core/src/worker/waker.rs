//! Ending a wait from another thread.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crate::error::Result;
use crate::sys::bell::EventFd;

/// Ends a wait from any thread: that of a [`Worker`](crate::Worker::waker) or of a
/// [`WaitSet`](crate::WaitSet::waker). Clones wake the same one.
///
/// No wake is lost. If nobody is waiting, the next wait returns it. Several may be reported as one, so
/// take everything from your queue after each.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Signal>);

#[derive(Debug)]
struct Signal {
    is_raised: AtomicBool,
    /// Rung after the flag is raised, and silenced before a sleeper looks at that.
    eventfd: EventFd,
}

impl Waker {
    /// Ends the wait that is under way, or else the next one. It never blocks, and only the first call
    /// before each report is a system call. The waiter sees what this thread did before the call.
    pub fn wake(&self) {
        if !self.0.is_raised.swap(true, AcqRel) {
            self.0.eventfd.ring();
        }
    }
}

/// The waiter's end of a [`Waker`].
#[derive(Debug)]
pub(super) struct Alarm {
    waker: Waker,
    /// The latest look found a wake.
    has_just_rung: bool,
}

impl Alarm {
    /// A waker for the alarm in `place`, which is made if there is none.
    pub(super) fn waker(place: &mut Option<Self>) -> Result<Waker> {
        if let Some(alarm) = place {
            return Ok(alarm.waker.clone());
        }
        let waker = Waker(Arc::new(Signal { is_raised: false.into(), eventfd: EventFd::new()? }));
        Ok(place.insert(Self { waker, has_just_rung: false }).waker.clone())
    }

    /// Takes a wake, if there has been one.
    pub(super) fn take(&mut self) -> bool {
        let is_raised = &self.waker.0.is_raised;
        self.has_just_rung = is_raised.load(Relaxed) && is_raised.swap(false, AcqRel);
        self.has_just_rung
    }

    /// [`Self::take`], except right after a wake. So wakes and other events cannot starve each other.
    pub(super) fn take_in_turn(&mut self) -> bool {
        !std::mem::take(&mut self.has_just_rung) && self.take()
    }

    /// It is readable when there may be a wake.
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.waker.0.eventfd.as_fd()
    }

    /// Makes the descriptor unreadable. A [`take`](Self::take) must follow before the next sleep.
    pub(super) fn silence(&self) {
        self.waker.0.eventfd.silence();
    }
}
