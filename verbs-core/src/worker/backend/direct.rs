//! The back end that a provider crate supplies, to write the rings and read the CQ itself.
//!
//! **Invariant.** The device gets exactly the staged requests, and only its completions are reported.
//! That is the contract of [`DataPath`], and the functions here are only ever paired with their own.
//!
//! They are generic, and so are compiled in the provider's crate, with its code and the table's
//! inlined into each other.

use std::any::Any;
use std::ffi::c_int;
use std::hint::assert_unchecked;
use std::mem;

use super::data_path::{CqCursor, DataPath, QueueHandle};
use super::queues::Attached;
use super::send::{Posting, QueueOf, SendQueue};
use super::sinks::{CompletionSink, RecvSink, Source, TrackerSink};
use super::tracker::Tracker;
use super::{Engine, Functions, Handler, POLL_BATCH, Refills};
use crate::cq::Cq;
use crate::error::{Error, Result};
use crate::worker::requests::{NewRecv, QueueRef, ReadyRef, Reposts, Requests, is_of_ring};
use crate::worker::requests::{SendRequest, SendRun};
use crate::worker::work_completion::WorkCompletion;

/// Makes the data path of a CQ, when a worker takes that over.
///
/// # Safety
/// The CQ has never had a queue pair, outlives the data path, and is not polled in any other way again.
pub type OpenDataPath = unsafe fn(&Cq) -> Result<Direct>;

/// A [`DataPath`] and the functions that were compiled for it, with their types forgotten.
pub struct Direct {
    path: Box<dyn DataPath>,
    functions: Box<dyn Any>,
}

impl Direct {
    pub(in crate::worker) fn new<P: DataPath, H: Handler>(path: P) -> Self {
        let functions = match path.completes_in_order() {
            true => functions::<P, H, true>(),
            false => functions::<P, H, false>(),
        };
        Self { path: Box::new(path), functions: Box::new(functions) }
    }

    pub(super) fn into_parts<H: Handler>(self) -> (Box<dyn DataPath>, Functions<H>) {
        (self.path, *self.functions.downcast().expect("workers have one kind of handler"))
    }
}

impl std::fmt::Debug for Direct {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Direct").finish_non_exhaustive()
    }
}

fn functions<P: DataPath, H: Handler, const ORDERED: bool>() -> Functions<H> {
    let addressed = Posting::through::<DirectQueue<P, false>, ORDERED>();
    Functions {
        connected: Posting::through::<DirectQueue<P, true>, ORDERED>(),
        addressed,
        vendor_addressed: addressed,
        // Only an SRQ gets this, and it has no sends.
        classic: addressed,
        post_ring: post_ring::<P, H>,
        post_simple_recv: post_simple_recv::<P, H>,
        refills: Refills::new(refill::<P, H, ORDERED>),
        take: take::<P, H, ORDERED>,
        take_each: take::<P, H, ORDERED>,
    }
}

/// # Safety
/// The engine's data path is a `P`.
#[inline(always)]
unsafe fn parts<P, H: Handler>(engine: &mut Engine<H>) -> (&mut P, &mut Tracker<H>) {
    // SAFETY: the caller's promise.
    let path = unsafe { &mut *(&raw mut **engine.direct.as_mut().unwrap_unchecked()).cast::<P>() };
    (path, &mut engine.tracker)
}

/// A queue pair of an engine whose data path is a `P`.
#[repr(C)]
struct DirectQueue<P, const CONNECTED: bool> {
    path: *mut P,
    handle: QueueHandle,
}

impl<P, const CONNECTED: bool> Clone for DirectQueue<P, CONNECTED> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P, const CONNECTED: bool> Copy for DirectQueue<P, CONNECTED> {}

impl<P: DataPath, H: Handler, const CONNECTED: bool> QueueOf<H> for DirectQueue<P, CONNECTED> {
    const COUNTS_COMPLETIONS: bool = false;

    #[inline(always)]
    unsafe fn new(engine: &mut Engine<H>, at: QueueRef) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self { path: parts(engine).0, handle: Requests::<Attached<H>>::at(at).1.handle } }
    }
}

impl<P: DataPath, const CONNECTED: bool> SendQueue for DirectQueue<P, CONNECTED> {
    #[inline(always)]
    unsafe fn start(self) {
        // SAFETY: the caller's promise.
        unsafe { (*self.path).start(self.handle) }
    }

    #[inline(always)]
    unsafe fn write(self, run: &mut impl SendRun) {
        // SAFETY: the caller's promise.
        unsafe { (*self.path).write::<CONNECTED>(self.handle, run) }
    }

    #[inline(always)]
    unsafe fn ring(self, last: &impl SendRequest, alone: bool) {
        // SAFETY: the caller's promise.
        unsafe { (*self.path).ring::<CONNECTED>(self.handle, last, alone) }
    }
}

// Each of these has the contract of its field of `Functions`, so the engine's data path is a `P`.

unsafe fn post_ring<P: DataPath, H: Handler>(
    engine: &mut Engine<H>,
    at: QueueRef,
    reposts: Reposts,
) -> Option<Error> {
    // SAFETY: the caller's promise, and a ring has no more receives than its queue has room for.
    unsafe {
        let handle = Requests::<Attached<H>>::at(at).1.handle;
        parts::<P, H>(engine).0.recv_all(handle, reposts.iter());
    }
    None
}

unsafe fn post_simple_recv<P: DataPath, H: Handler>(engine: &mut Engine<H>, new: NewRecv) -> c_int {
    // SAFETY: the caller's promise, so the buffer is not empty, and its queue has room.
    unsafe {
        let ((wr_id, sge), (_, attached)) =
            (new.simple(), Requests::<Attached<H>>::at(new.queue()));
        assert_unchecked(!sge.is_empty());
        parts::<P, H>(engine).0.recv(attached.handle, wr_id, &[sge]);
    }
    0
}

unsafe fn refill<P: DataPath, H: Handler, const ORDERED: bool>(
    engine: &mut Engine<H>,
) -> Option<ReadyRef> {
    // SAFETY: the caller's promise, and the data path's.
    unsafe {
        let (path, tracker) = parts::<P, H>(engine);
        let mut cq = path.cursor();
        // What is staged waits until these have run out, as it does behind a batch from the library.
        if let Some(wr_id) = cq.take_sent() {
            drop(cq);
            return match tracker.table.complete_send::<ORDERED>(wr_id) {
                Some(batch) => Some(tracker.table.make_first_ready(batch)),
                None => refill_after_page::<P, H, ORDERED>(engine, wr_id),
            };
        }
        if cq.is_empty() && !tracker.table.has_staged() {
            return None;
        }
        drop(cq);
        refill_fully::<P, H, ORDERED>(engine)
    }
}

/// # Safety
/// As for [`refill`], and `wr_id` is that of a successful completion of a send queue.
#[inline(never)]
unsafe fn refill_after_page<P: DataPath, H: Handler, const ORDERED: bool>(
    engine: &mut Engine<H>,
    wr_id: u64,
) -> Option<ReadyRef> {
    // SAFETY: the caller's promise.
    unsafe {
        engine.tracker.table.complete_sent::<ORDERED>(wr_id);
        engine.tracker.table.ready().or_else(|| refill_fully::<P, H, ORDERED>(engine))
    }
}

/// # Safety
/// As for [`refill`].
#[inline(never)]
unsafe fn refill_fully<P: DataPath, H: Handler, const ORDERED: bool>(
    engine: &mut Engine<H>,
) -> Option<ReadyRef> {
    // SAFETY: the caller's promise.
    engine.refill_with(|engine| unsafe { take::<P, H, ORDERED>(engine) })
}

#[inline(always)]
unsafe fn take<P: DataPath, H: Handler, const ORDERED: bool>(
    engine: &mut Engine<H>,
) -> Result<bool> {
    // SAFETY: the caller's promise, and the data path's.
    unsafe {
        let ((path, tracker), mut taken) = (parts::<P, H>(engine), 0);
        loop {
            if tracker.table.recent_ring().is_some() {
                let messages = tracker.with_ring_sink::<ORDERED, _>(Receives(&mut *path));
                taken += messages;
                if taken >= POLL_BATCH && tracker.has_events() || path.cursor().is_empty() {
                    return Ok(taken > 0);
                }
                if messages > 0 {
                    continue;
                }
            }
            let (count, stop) = take_into_slots::<P, H, ORDERED>(path, tracker);
            taken += count;
            match stop {
                Stop::Empty => return Ok(taken > 0),
                Stop::Receives => taken += take_receives::<P, H, ORDERED>(path, tracker),
                Stop::Other => {}
            }
            if taken >= POLL_BATCH && tracker.has_events() {
                return Ok(true);
            }
        }
    }
}

/// The successful receives that come next in a data path's CQ.
struct Receives<'a, P>(&'a mut P);

impl<P: DataPath, H: Handler> Source<H> for Receives<'_, P> {
    type Output = usize;

    #[inline(always)]
    unsafe fn feed(self, sink: &mut impl TrackerSink<H>) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.0.cursor().take_receives(POLL_BATCH, sink) }
    }
}

/// Why [`take_into_slots`] has returned.
enum Stop {
    Empty,
    /// It has had two receives in a row, so more may follow.
    Receives,
    /// It has had a whole batch, or a ring's message.
    Other,
}

/// Takes up to a batch of completions of any kind, and returns how many.
///
/// # Safety
/// The tracker is the data path's, and `ORDERED` is what that says.
#[inline(never)]
unsafe fn take_into_slots<P: DataPath, H: Handler, const ORDERED: bool>(
    path: &mut P,
    tracker: &mut Tracker<H>,
) -> (usize, Stop) {
    let (mut cq, is_plain, mut latest_receive) = (path.cursor(), !tracker.stamped, usize::MAX);
    for taken in 1..POLL_BATCH + 1 {
        // SAFETY: the caller's promise, and the data path's.
        unsafe {
            if is_plain && let Some(wr_id) = cq.take_sent() {
                tracker.table.complete_sent::<ORDERED>(wr_id);
            } else if is_plain && let Some(wc) = cq.take_received() {
                RecvSink::<H, ORDERED>(tracker).complete(wc);
                if mem::replace(&mut latest_receive, taken) == taken - 1 {
                    return (taken, Stop::Receives);
                } else if is_of_ring(wc.wr_id()) {
                    return (taken, Stop::Other);
                }
            } else if let Some(wc) = cq.take() {
                tracker.complete::<ORDERED>(wc);
                if is_of_ring(wc.wr_id()) {
                    return (taken, Stop::Other);
                }
            } else {
                return (taken - 1, Stop::Empty);
            }
        }
    }
    (POLL_BATCH, Stop::Other)
}

/// Takes the successful receives that come next, and returns how many.
///
/// # Safety
/// As for [`take_into_slots`], and completions have no stamps.
#[inline(never)]
unsafe fn take_receives<P: DataPath, H: Handler, const ORDERED: bool>(
    path: &mut P,
    tracker: &mut Tracker<H>,
) -> usize {
    // SAFETY: the caller's promise.
    unsafe { path.cursor().take_receives(POLL_BATCH, &mut RecvSink::<H, ORDERED>(tracker)) }
}
