//! The back end that a provider crate supplies, to write the rings and read the CQ itself.
//!
//! **Invariant.** The device gets exactly the staged requests, and only its completions are reported.
//! That is the contract of [`DataPath`], and the functions here are only ever paired with their own.
//!
//! They are generic, and so are compiled in the provider's crate, with its code and the table's
//! inlined into each other.

use std::any::Any;
use std::ptr::NonNull;

use super::tracker::Tracker;
use super::{Engine, Functions, Handler, POLL_BATCH};
use crate::cq::Cq;
use crate::error::Result;
use crate::qp::{PostError, Qp, Sge};
use crate::srq::Srq;
use crate::worker::requests::{Doorbell, NewRecv, QueueRef, ReadyRef};
use crate::worker::work_completion::WorkCompletion;

/// Names a queue to its back end, which may use the address as it likes.
#[derive(Clone, Copy, Debug)]
pub struct QueueHandle(pub NonNull<()>);

// SAFETY: only the back end follows it, and that moves between threads with it.
unsafe impl Send for QueueHandle {}

impl Default for QueueHandle {
    fn default() -> Self {
        Self(NonNull::dangling())
    }
}

/// A provider crate's own way to post and poll, for all the queues of one worker's CQ. Its queue
/// pairs are on a thread domain that nothing else uses.
///
/// A method that takes a [`QueueHandle`] needs one that this data path gave, and has not detached.
/// Unless it says otherwise, the queue must not be destroyed.
///
/// # Safety
/// It gives the device exactly the requests that it is given, and reports only what the device has
/// completed, under the request's `wr_id`. It runs no user code, and its `Drop` touches no queue.
#[allow(clippy::missing_safety_doc, reason = "the trait says it once")]
pub unsafe trait DataPath: Send + 'static {
    /// Whether a send's completion proves that all earlier sends of its queue pair are finished, and a
    /// flush completes unsignalled sends too.
    fn completes_in_order(&self) -> bool;

    /// Takes over a queue pair of this CQ that has had no request, and is on `srq`, if any.
    unsafe fn attach_qp(&mut self, qp: &Qp, srq: Option<QueueHandle>) -> Result<QueueHandle>;

    /// Takes over an SRQ that has had no request.
    unsafe fn attach_srq(&mut self, srq: &Srq) -> Result<QueueHandle>;

    /// Forgets a queue that is destroyed, and that no attached queue pair is on.
    unsafe fn detach(&mut self, queue: QueueHandle);

    /// Posts a receive, for whose SGEs the queue has room.
    unsafe fn recv(&mut self, queue: QueueHandle, wr_id: u64, sges: &[Sge]);

    /// Asks for an event at the next completion. The CQ has a channel.
    fn arm(&mut self);

    /// Posts sends to a queue pair and rings its doorbell. It signals the last, or all of them if they
    /// do not complete in order. `CONNECTED` is what the transport is.
    unsafe fn send<const CONNECTED: bool>(&mut self, queue: QueueHandle, requests: Doorbell<'_>)
    where
        Self: Sized;

    /// Takes the next completion if that is a successful send's, and returns its `wr_id`. It may
    /// always return `None`.
    fn take_sent(&mut self) -> Option<u64>
    where
        Self: Sized;

    /// Takes the next completion if that is a successful receive's, without an immediate value. It
    /// may always return `None`.
    fn take_received(&mut self) -> Option<impl WorkCompletion>
    where
        Self: Sized;

    /// Takes the next completion, if there is one. Its queue pair may be destroyed.
    fn take(&mut self) -> Option<impl WorkCompletion>
    where
        Self: Sized;
}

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
    Functions {
        post_connected: post::<P, H, true>,
        post_addressed: post::<P, H, false>,
        // Only an SRQ gets this, and it has no sends.
        post_any: post::<P, H, false>,
        post_simple_recv: post_simple_recv::<P, H>,
        refill: refill::<P, H, ORDERED>,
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

// Each of these has the contract of its field of `Functions`, so the engine's data path is a `P`.

unsafe fn post<P: DataPath, H: Handler, const CONNECTED: bool>(
    engine: &mut Engine<H>,
    at: QueueRef,
) {
    // SAFETY: the caller's promise, and a destroyed queue pair has nothing staged.
    unsafe {
        let (path, tracker) = parts::<P, H>(engine);
        let (_, attached, requests) = tracker.table.commit(at);
        path.send::<CONNECTED>(attached.handle, requests);
    }
}

unsafe fn post_simple_recv<P: DataPath, H: Handler>(
    engine: &mut Engine<H>,
    new: NewRecv,
) -> Option<Box<PostError>> {
    // SAFETY: the caller's promise, so the receive has one buffer, and its queue has room.
    unsafe {
        let (path, tracker) = parts::<P, H>(engine);
        let recv = tracker.table.recv_to_post(new, None);
        let sge = recv.bufs.iter().next().unwrap_unchecked().whole();
        path.recv(recv.attached.handle, recv.wr_id, &[sge]);
    }
    None
}

unsafe fn refill<P: DataPath, H: Handler, const ORDERED: bool>(
    engine: &mut Engine<H>,
) -> Option<ReadyRef> {
    // What is staged waits until these have run out, as it does behind a batch from the library.
    // SAFETY: the caller's promise, and the data path's.
    unsafe {
        let (path, tracker) = parts::<P, H>(engine);
        if let Some(wr_id) = path.take_sent()
            && let Some(batch) = tracker.table.complete_send::<ORDERED>(wr_id)
        {
            return Some(tracker.table.make_first_ready(batch));
        }
    }
    engine.refill()
}

unsafe fn take<P: DataPath, H: Handler, const ORDERED: bool>(
    engine: &mut Engine<H>,
) -> Result<bool> {
    // SAFETY: the caller's promise, and the data path's.
    unsafe {
        let ((path, tracker), mut taken) = (parts::<P, H>(engine), 0);
        while taken < POLL_BATCH || !tracker.has_events() {
            taken += 1;
            if let Some(wc) = path.take_received() {
                tracker.complete::<ORDERED>(&wc);
            } else if !tracker.stamped
                && let Some(wr_id) = path.take_sent()
            {
                if let Some(batch) = tracker.table.complete_send::<ORDERED>(wr_id) {
                    tracker.table.make_ready(batch);
                }
            } else if let Some(wc) = path.take() {
                complete::<H, ORDERED>(tracker, &wc);
            } else {
                return Ok(taken > 1);
            }
        }
    }
    Ok(true)
}

/// # Safety
/// As for [`Tracker::complete`].
#[inline(never)]
unsafe fn complete<H: Handler, const ORDERED: bool>(
    tracker: &mut Tracker<H>,
    wc: &impl WorkCompletion,
) {
    // SAFETY: the caller's promise.
    unsafe { tracker.complete::<ORDERED>(wc) }
}
