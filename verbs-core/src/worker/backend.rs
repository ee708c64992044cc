//! The choice between the provider's library and a provider crate's own data path.
//!
//! A worker has no type parameters, so it calls its back end through function pointers: once for a
//! doorbell, and once for a visit to the CQ. The functions here are generic, and so are compiled in the
//! provider's crate, with its code and the worker's bookkeeping inlined into each other.

use std::ptr::NonNull;

use super::Worker;
use super::complete::Entry;
use super::doorbell::Doorbell;
use super::lanes::LaneRef;
use super::ledger::{Ledger, POLL_BATCH};
use super::slot::SlotRef;
use crate::cq::Cq;
use crate::error::{Error, Result};
use crate::qp::{PostError, Qp, Sge};
use crate::srq::Srq;

/// Names a queue to its back end, which may use the address as it likes.
#[derive(Clone, Copy, Debug)]
pub struct QueueRef(pub NonNull<()>);

// SAFETY: only the back end follows it, and that moves between threads with it.
unsafe impl Send for QueueRef {}

impl Default for QueueRef {
    fn default() -> Self {
        Self(NonNull::dangling())
    }
}

/// A provider crate's own way to post and poll, for all the queues of one worker's CQ. Its queue
/// pairs are on a thread domain that nothing else uses, and their sends complete in order.
///
/// A method that takes a [`QueueRef`] needs one that this data path gave, and has not detached.
/// Unless it says otherwise, the queue must not be destroyed.
///
/// # Safety
/// It gives the device exactly the requests that it is given, and reports only what the device has
/// completed, under the request's `wr_id`. It runs no user code, and its `Drop` touches no queue.
#[allow(clippy::missing_safety_doc, reason = "the trait says it once")]
pub unsafe trait DataPath: Send + 'static {
    /// Takes over a queue pair of this CQ that has had no request, and is on `srq`, if any.
    unsafe fn attach_qp(&mut self, qp: &Qp, srq: Option<QueueRef>) -> Result<QueueRef>;

    /// Takes over an SRQ that has had no request.
    unsafe fn attach_srq(&mut self, srq: &Srq) -> Result<QueueRef>;

    /// Forgets a queue that is destroyed, and that no attached queue pair is on.
    unsafe fn detach(&mut self, queue: QueueRef);

    /// Posts a receive, for whose pieces the queue has room.
    unsafe fn recv(&mut self, queue: QueueRef, wr_id: u64, pieces: &[Sge]);

    /// Asks for an event at the next completion. The CQ has a channel.
    fn arm(&mut self);

    /// Posts sends to a queue pair, signals the last, and rings its doorbell. `CONNECTED` is
    /// what its transport is.
    unsafe fn send<const CONNECTED: bool>(&mut self, queue: QueueRef, requests: Doorbell<'_>)
    where
        Self: Sized;

    /// Takes the next completion if that is a successful send's, and returns its `wr_id`. It may
    /// always return `None`.
    fn take_sent(&mut self) -> Option<u64>
    where
        Self: Sized;

    /// Takes the next completion if that is a successful receive's, without an immediate value. It
    /// may always return `None`.
    fn take_received(&mut self) -> Option<impl Entry>
    where
        Self: Sized;

    /// Takes the next completion, if there is one. Its queue pair may be destroyed.
    fn take(&mut self) -> Option<impl Entry>
    where
        Self: Sized;
}

/// Makes the data path of a CQ, when a worker takes that over.
///
/// # Safety
/// The CQ has never had a queue pair, outlives the data path, and is not polled in any other way again.
pub type OpenDataPath = unsafe fn(&Cq) -> Result<Direct>;

/// A [`DataPath`], with its type forgotten.
pub struct Direct {
    pub(super) path: Box<dyn DataPath>,
    pub(super) backend: Backend,
}

impl Direct {
    /// Compiles the worker's loops for `P`.
    pub fn new<P: DataPath>(path: P) -> Self {
        let backend = Backend {
            ring_connected: Ring(ring::<P, true>),
            ring_addressed: Ring(ring::<P, false>),
            recv_one: recv_one::<P>,
            refill: refill::<P>,
            take: take::<P>,
        };
        Self { path: Box::new(path), backend }
    }
}

impl std::fmt::Debug for Direct {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Direct").finish_non_exhaustive()
    }
}

/// Hands a lane's staged sends over. The lane is the next to have any, and this is its function.
#[derive(Clone, Copy)]
pub(super) struct Ring(pub(super) unsafe fn(&mut Worker, LaneRef));

/// A back end's functions. Each may be called only on the worker that it was chosen for.
#[derive(Clone, Copy)]
pub(super) struct Backend {
    /// For lanes that it has a `handle` for, by their transport.
    pub(super) ring_connected: Ring,
    pub(super) ring_addressed: Ring,
    /// Posts the receive that has just been opened in a slot, whose `sge` is its one piece.
    pub(super) recv_one: unsafe fn(&mut Ledger, LaneRef, SlotRef) -> Option<Box<PostError>>,
    /// [`Worker::refill`], with a shorter way for a successful send. Nothing is ready, and the result
    /// must be reported at once.
    pub(super) refill: unsafe fn(&mut Worker) -> Option<SlotRef>,
    /// Takes completions from the CQ. False if it had none. It may stop early, but never with
    /// nothing to report: a caller may then sleep.
    pub(super) take: unsafe fn(&mut Worker) -> Result<bool>,
}

impl Backend {
    /// Has every completion read in full, as those with stamps must be.
    pub(super) fn without_shortcut(self) -> Self {
        Self { refill: Worker::refill, ..self }
    }
}

impl Worker {
    /// Flushes, takes completions from the CQ, and returns the oldest finished request.
    #[inline(never)]
    pub(super) fn refill(&mut self) -> Option<SlotRef> {
        self.flush();
        if !self.ledger.unsolicited.is_empty() {
            return self.ledger.ready();
        }
        let taken = self.take_completions();
        self.after_taking(taken.map(drop))
    }

    /// Acts on the failures among the completions, and keeps an error for [`Worker::poll`].
    #[inline(always)]
    pub(super) fn after_taking(&mut self, mut taken: Result<()>) -> Option<SlotRef> {
        if taken.is_err() && self.has_orphans {
            self.empty_cq();
            taken = Ok(());
        }
        if !self.ledger.suspects.is_empty() {
            self.examine_suspects();
        }
        match taken {
            Ok(()) => self.ledger.ready(),
            Err(error) => self.unreadable(error),
        }
    }

    #[cold]
    pub(super) fn unreadable(&mut self, error: Error) -> Option<SlotRef> {
        self.ledger.unreadable = Some(error);
        None
    }

    /// See [`Backend::take`].
    #[inline]
    pub(super) fn take_completions(&mut self) -> Result<bool> {
        // SAFETY: the back end is this worker's.
        unsafe { (self.ledger.backend.take)(self) }
    }
}

/// # Safety
/// The ledger's data path is a `P`, and nothing else reaches it while the result is in use.
#[inline(always)]
unsafe fn path<'a, P>(ledger: &mut Ledger) -> &'a mut P {
    // SAFETY: the caller's promise. The path is in a box, apart from the rest of the ledger.
    unsafe { &mut *(&raw mut **ledger.direct.as_mut().unwrap_unchecked()).cast::<P>() }
}

unsafe fn ring<P: DataPath, const CONNECTED: bool>(worker: &mut Worker, at: LaneRef) {
    let ledger = &mut worker.ledger;
    // SAFETY: `Direct::new` paired this function with a `P`. The lane is the next to have staged
    // sends, and a queue pair is destroyed only when nothing is staged.
    unsafe {
        let run = ledger.lanes.commit(at, true);
        path::<P>(ledger).send::<CONNECTED>(ledger.lanes[at].handle, ledger.doorbell(run));
    }
}

unsafe fn recv_one<P: DataPath>(
    ledger: &mut Ledger,
    owner: LaneRef,
    at: SlotRef,
) -> Option<Box<PostError>> {
    // SAFETY: `Direct::new` paired this function with a `P`, and the receive has just been opened.
    unsafe {
        let (path, slot) = (path::<P>(ledger), &ledger.slots[at]);
        path.recv(ledger.lanes[owner].handle, slot.wr_id(), std::slice::from_ref(&slot.sge));
    }
    None
}

unsafe fn refill<P: DataPath>(worker: &mut Worker) -> Option<SlotRef> {
    let ledger = &mut worker.ledger;
    // What is staged waits until these have run out, as it does behind a batch from the library.
    // SAFETY: `Direct::new` paired this function with a `P`.
    if let Some(wr_id) = unsafe { path::<P>(ledger) }.take_sent()
        && let Some(run) = ledger.sent(wr_id, true)
    {
        return Some(ledger.finish_for_report(run));
    }
    worker.refill()
}

unsafe fn take<P: DataPath>(worker: &mut Worker) -> Result<bool> {
    let (ledger, mut taken) = (&mut worker.ledger, 0);
    // SAFETY: `Direct::new` paired this function with a `P`, and completing leaves the path alone.
    let path = unsafe { path::<P>(ledger) };
    while taken < POLL_BATCH || !ledger.has_events() {
        taken += 1;
        if let Some(entry) = path.take_received() {
            ledger.complete(&entry, true);
        } else if !ledger.stamped
            && let Some(wr_id) = path.take_sent()
        {
            if let Some(run) = ledger.sent(wr_id, true) {
                ledger.finish(run);
            }
        } else if let Some(entry) = path.take() {
            complete(ledger, &entry);
        } else {
            return Ok(taken > 1);
        }
    }
    Ok(true)
}

#[inline(never)]
fn complete(ledger: &mut Ledger, entry: &impl Entry) {
    ledger.complete(entry, true);
}
