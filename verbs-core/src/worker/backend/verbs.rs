//! The back end that posts and polls through the provider's library.
//!
//! **Invariant.** The library gets exactly the staged requests, and only its completions are
//! reported. No user code runs in here, so none runs while the provider holds a lock.
//!
//! Every post is sound for the same reasons. The engine is the queue's only user, and posts nothing to it
//! once it is destroyed. The table has checked each request's operation, destination and memory and
//! has counted its place in the queue, and its slot holds the memory and the address handle until the
//! completion or the queue's destruction.

use std::ffi::c_int;
use std::{mem, ptr};

use super::extended::{CONNECTED, DATAGRAM, Extended, VENDOR};
use super::queues::{Attached, Object};
use super::send::Posting;
use super::sinks::{CompletionSink, SlotSink, Source, TrackerSink};
use super::tracker::Tracker;
use super::{Engine, Functions, Handler, POLL_BATCH, Refills};
use crate::cq::{CompletionQueue, Cq, Current, Poll, Wc};
use crate::error::{Error, Result};
use crate::qp::{PostError, RecvWr, Sge};
use crate::worker::requests::{NewRecv, QueueRef, ReadyRef, Reposts, Requests};

impl<H: Handler> Functions<H> {
    pub(super) fn of_library(cq: &Cq) -> Self {
        match cq.context().quirks().completes_in_order {
            true => Self::of_library_with::<true>(cq),
            false => Self::of_library_with::<false>(cq),
        }
    }

    fn of_library_with<const ORDERED: bool>(cq: &Cq) -> Self {
        let mut functions = Self {
            connected: Posting::through::<Extended<H, CONNECTED>, ORDERED>(),
            addressed: Posting::through::<Extended<H, DATAGRAM>, ORDERED>(),
            vendor_addressed: Posting::through::<Extended<H, VENDOR>, ORDERED>(),
            classic: Posting::classic::<ORDERED>(),
            post_ring: post_ring::<H>,
            post_simple_recv: post_simple_recv::<H>,
            refills: Refills::new(refill::<H, ORDERED>),
            take: take::<H, ORDERED>,
            take_each: take::<H, ORDERED>,
        };
        // Copies are read in full, so they show the marker of a connection's receive too.
        let needs_in_place = cq.context().quirks().is_proven || cq.timestamps || cq.wall_clock;
        if !cq.is_extended() || !needs_in_place {
            functions.take = take_copies::<H, ORDERED, 16>;
            functions.take_each = take_copies::<H, ORDERED, 1>;
            functions.refills.drop_fast_path();
        }
        functions
    }
}

// A function that is named as a field of `Functions` has that field's contract.

unsafe fn post_ring<H: Handler>(
    engine: &mut Engine<H>,
    at: QueueRef,
    reposts: Reposts,
) -> Option<Error> {
    engine.tracker.expected += u64::from(reposts.count());
    // SAFETY: the caller's promise, and the ring's queue holds its memory.
    let (call, result) = unsafe {
        let call = &Requests::<Attached<H>>::at(at).1.post_recv;
        (call, call.post(reposts.as_raw(), &mut ptr::null_mut()))
    };
    (result != 0).then(|| call.failure(engine.context(), result, false).into())
}

/// # Safety
/// The receive has just been accepted for that queue, with that id and those SGEs.
#[inline(always)]
pub(super) unsafe fn post_recv(queue: &Object, wr_id: u64, sges: &[Sge]) -> Result<(), PostError> {
    let request = &mut [RecvWr::new(wr_id, sges)];
    // SAFETY: the caller's promise, and see the top of the file.
    unsafe {
        match queue {
            Object::Qp(qp) => qp.post_recv(request),
            Object::Srq(srq) => srq.post_recv(request),
            Object::Gone | Object::Leaked(_) => Ok(()),
        }
    }
}

unsafe fn post_simple_recv<H: Handler>(engine: &mut Engine<H>, new: NewRecv) -> c_int {
    engine.tracker.expected += 1;
    // SAFETY: the caller's promise, and see the top of the file.
    unsafe {
        let call = &Requests::<Attached<H>>::at(new.queue()).1.post_recv;
        call.post(new.simple_as_raw(), &mut engine.bad_recv.0)
    }
}

unsafe fn refill<H: Handler, const ORDERED: bool>(engine: &mut Engine<H>) -> Option<ReadyRef> {
    let (cq, tracker) = engine.cq_and_tracker();
    if tracker.table.has_staged() {
        return engine.refill();
    }
    // SAFETY: as in `take`, and nothing is ready.
    unsafe {
        let started = match Poll::start(cq) {
            Ok(None) => return None,
            Ok(Some(poll)) => {
                if tracker.expected == 1
                    && poll.status().is_success()
                    && let Some(batch) = tracker.table.complete_send::<ORDERED>(poll.wr_id())
                {
                    tracker.expected = 0;
                    return Some(tracker.table.make_first_ready(batch));
                }
                mem::forget(poll);
                Ok(())
            }
            Err(error) => Err(error),
        };
        match started {
            Ok(()) => finish_refill::<H, ORDERED>(engine),
            Err(error) => engine.after_error(error),
        }
    }
}

/// # Safety
/// As for [`refill`], and a poll of the engine's CQ has been started and forgotten.
#[inline(never)]
unsafe fn finish_refill<H: Handler, const ORDERED: bool>(
    engine: &mut Engine<H>,
) -> Option<ReadyRef> {
    let (cq, tracker) = engine.cq_and_tracker();
    // SAFETY: the caller's promise.
    let taken = unsafe { take_from::<H, ORDERED>(tracker, Poll::resume(cq)) };
    engine.after_taking(taken)
}

unsafe fn take<H: Handler, const ORDERED: bool>(engine: &mut Engine<H>) -> Result<bool> {
    let (cq, tracker) = engine.cq_and_tracker();
    // SAFETY: the engine is the only user of the CQ and its QPs, and completing a request calls
    // neither the provider nor user code.
    unsafe {
        let Some(poll) = Poll::start(cq)? else { return Ok(false) };
        take_from::<H, ORDERED>(tracker, poll).map(|()| true)
    }
}

/// # Safety
/// The poll is of the tracker's CQ, and `ORDERED` is its back end's.
#[inline(always)]
unsafe fn take_from<H: Handler, const ORDERED: bool>(
    tracker: &mut Tracker<H>,
    poll: Poll<'_>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if tracker.table.recent_ring().is_some() {
            return tracker.with_ring_sink::<ORDERED, _>(poll);
        }
        match tracker.stamped {
            false => take_into_slots::<H, ORDERED, false>(tracker, poll),
            true => take_into_slots::<H, ORDERED, true>(tracker, poll),
        }
    }
}

/// # Safety
/// As for [`take_from`].
#[inline(never)]
unsafe fn take_into_slots<H: Handler, const ORDERED: bool, const STAMPED: bool>(
    tracker: &mut Tracker<H>,
    poll: Poll<'_>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { poll.feed(&mut SlotSink::<H, ORDERED, STAMPED>(tracker)) }
}

impl<H: Handler> Source<H> for Poll<'_> {
    type Output = Result<()>;

    /// Stops early when no more completions are expected, which saves the cost of finding the CQ empty.
    #[inline(always)]
    unsafe fn feed(mut self, sink: &mut impl TrackerSink<H>) -> Result<()> {
        let (expected, next_poll) = (sink.expected(), self.next_function());
        let due = (*expected).min(POLL_BATCH as u64);
        *expected -= due;
        let mut left = due.max(1);
        loop {
            // SAFETY: the caller's promise.
            unsafe {
                if !sink.try_complete(self.current()) {
                    complete_slowly(sink, self.current());
                }
            }
            left -= 1;
            if left == 0 {
                if sink.has_events() {
                    return Ok(());
                }
                left = 1;
            }
            // SAFETY: the function is this poll's.
            match unsafe { self.next_by(next_poll) } {
                Ok(Some(next)) => self = next,
                ended => {
                    *sink.expected() += left;
                    return ended.map(drop);
                }
            }
        }
    }
}

/// The library's calls leave a loop few registers. This keeps the sink in memory, where it needs none,
/// which saves 4 instructions for each message of a ring.
///
/// # Safety
/// As for [`CompletionSink::complete_slowly`].
#[cold]
#[inline(never)]
unsafe fn complete_slowly(sink: &mut impl CompletionSink, wc: Current<'_>) {
    // SAFETY: the caller's promise.
    unsafe { sink.complete_slowly(wc) }
}

/// `take` with `ibv_poll_cq`, by `ROOM` completions at a time.
unsafe fn take_copies<H: Handler, const ORDERED: bool, const ROOM: usize>(
    engine: &mut Engine<H>,
) -> Result<bool> {
    let ((cq, tracker), mut room, mut found) =
        (engine.cq_and_tracker(), [Wc::default(); ROOM], false);
    loop {
        // SAFETY: the engine is the CQ's only user, and these are its completions.
        let completions = unsafe {
            let completions = cq.poll_unlocked(&mut room)?;
            completions.iter().for_each(|wc| tracker.complete::<ORDERED>(wc));
            completions
        };
        found |= !completions.is_empty();
        if completions.is_empty() || tracker.has_events() {
            return Ok(found);
        }
    }
}
