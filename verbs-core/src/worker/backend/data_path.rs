//! What a provider crate implements, to write the rings and read the CQ itself.

use std::ptr::NonNull;

use super::sinks::CompletionSink;
use crate::error::Result;
use crate::qp::{Destination, Qp, Sge};
use crate::srq::Srq;
use crate::worker::requests::{Hot, PeerWords, SendRequest, SendRun};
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
    ///
    /// # Errors
    /// `Unsupported` if the path cannot drive it.
    unsafe fn attach_qp(&mut self, qp: &Qp, srq: Option<QueueHandle>) -> Result<QueueHandle>;

    /// Takes over an SRQ that has had no request.
    ///
    /// # Errors
    /// `Unsupported` if the path cannot drive it.
    unsafe fn attach_srq(&mut self, srq: &Srq) -> Result<QueueHandle>;

    /// Forgets a queue that is destroyed, and that no attached queue pair is on.
    unsafe fn detach(&mut self, queue: QueueHandle);

    /// What every send of a queue touches.
    unsafe fn hot(&self, queue: QueueHandle) -> Hot {
        [queue.0.as_ptr(); 4]
    }

    /// What requests to a new peer will need. Its address handle is a live one of this device.
    ///
    /// # Errors
    /// If the provider cannot describe the address handle.
    unsafe fn address(&self, peer: &Destination) -> Result<PeerWords>;

    /// Posts a receive, for whose SGEs the queue has room.
    unsafe fn recv(&mut self, queue: QueueHandle, wr_id: u64, sges: &[Sge]);

    /// Posts one or more receives, each an id and an SGE that is not empty, with one doorbell. The queue
    /// has room for them.
    unsafe fn recv_all(&mut self, queue: QueueHandle, receives: impl Iterator<Item = (u64, Sge)>)
    where
        Self: Sized;

    /// Starts a doorbell of several requests. One or more calls of [`write`](Self::write) follow, and
    /// then [`ring`](Self::ring), all for this queue pair and with no other call in between.
    unsafe fn start(&mut self, _queue: QueueHandle) {}

    /// Writes every request of `run` to a queue pair. `CONNECTED` is what its transport is.
    ///
    /// This and `ring` are compiled once for each kind of request, and for pages, so they should be
    /// `#[inline(always)]`, with one function under both that writes any request. Many pages that are in
    /// flight can have the same `wr_id`.
    unsafe fn write<const CONNECTED: bool>(&mut self, queue: QueueHandle, run: &mut impl SendRun)
    where
        Self: Sized;

    /// Writes the last request of a doorbell, which is signalled, and rings. If it is `alone`, there has
    /// been no [`start`](Self::start).
    unsafe fn ring<const CONNECTED: bool>(
        &mut self,
        queue: QueueHandle,
        last: &impl SendRequest,
        alone: bool,
    ) where
        Self: Sized;

    /// Asks for an event at the next completion. The CQ has a channel.
    fn arm(&mut self);

    /// Starts a visit to the CQ.
    fn cursor(&mut self) -> impl CqCursor
    where
        Self: Sized;
}

/// One visit of a [`DataPath`] to its CQ. It may keep its place to itself, and need not tell the device
/// what it has taken, until it is dropped.
pub trait CqCursor {
    /// Whether there is no completion now.
    fn is_empty(&self) -> bool;

    /// Takes the next completion if that is a successful send's, and returns its `wr_id`. It may
    /// always return `None`.
    fn take_sent(&mut self) -> Option<u64>;

    /// Takes the next completion if that is a successful receive's, without an immediate value. It
    /// may always return `None`.
    fn take_received(&mut self) -> Option<impl WorkCompletion>;

    /// Takes up to `most` completions for as long as they are of successful receives, gives each to
    /// `sink`, and returns how many there were. It may stop at any of them, or before the first. This is
    /// the inner loop of a busy receiver.
    ///
    /// # Safety
    /// The sink is that of this CQ's worker.
    #[inline(always)]
    unsafe fn take_receives(&mut self, most: usize, sink: &mut impl CompletionSink) -> usize {
        for taken in 0..most {
            let Some(wc) = self.take_received() else { return taken };
            // SAFETY: the caller's promise, and the device has given the completion.
            unsafe { sink.complete(wc) };
        }
        most
    }

    /// Takes the next completion, if there is one. Its queue pair may be destroyed.
    fn take(&mut self) -> Option<impl WorkCompletion>;
}
