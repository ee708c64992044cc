//! Receive rings: creating one, and reading its messages.

use std::fmt;

use super::Worker;
use super::backend::RingFault;
use super::id::{Id, RecvQueue, RingId};
use super::message::{Message, RingOptions};
use super::requests::RingReader;
use crate::error::{Error, ErrorKind, Result};

/// The receives of one queue pair or SRQ, as a ring of equal buffers that are posted again once they
/// are read. There is no [`Buf`](crate::Buf) and no [`Done`](crate::Done) for each message.
///
/// The worker takes the completions as it polls or waits, and then gives
/// [`Event::Messages`](crate::Event::Messages). A message borrows the ring and not the worker, so it
/// can be answered from where it is read:
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, b, .. } = pair();
/// use rdma_verbs::RingOptions;
///
/// let mut ring = worker.create_ring(b, RingOptions::new(64))?;
/// # worker.recv(a, pd.alloc_buf(64)?, 1)?;
/// # worker.post(a, Op::send_inline(b"hello"), 2)?;
/// loop {
///     let event = worker.wait(Duration::from_secs(5))?;
/// #   if let Event::Done(echo) = event && echo.tag() == 1 { assert_eq!(echo.data(), b"hello"); break; }
///     while worker.has_room(b) && let Some(message) = ring.next(&mut worker)? {
///         message.result()?;
///         worker.post(b, Op::send_inline(message.data()), 0)?;
///     }
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
///
/// A message that is not read holds its receive. So a slow reader makes an RC or SRD sender wait, and
/// loses nothing. Dropping the ring is like never reading it again.
///
/// The next message ends the loan of the last:
///
/// ```compile_fail,E0499
/// # use verbs_core::{RecvRing, Worker};
/// fn keep(worker: &mut Worker, ring: &mut RecvRing) -> verbs_core::Result<u8> {
///     let first = ring.next(worker)?.unwrap().data();
///     ring.next(worker)?; // this may give the buffer to the device
///     Ok(first[0])
/// }
/// ```
pub struct RecvRing(RingReader);

impl Worker {
    /// Gives a queue pair or an SRQ a ring, and posts all its receives. The queue must have none, and
    /// takes no others from then on.
    ///
    /// The ring holds one entry of the CQ for each receive until the queue is closed, so no other
    /// request can take its room.
    ///
    /// # Errors
    /// `OutOfMemory` if the CQ has too few free entries, and `MemoryLimit` if the buffers cannot be
    /// registered. `Busy` if the queue has receives, and `InvalidState` if it has a ring. `InvalidInput`
    /// for a depth beyond the queue's, buffers of over 1 GiB, or a queue pair without a receive queue of
    /// its own. `QpFailed` and `UnknownId`.
    pub fn create_ring(&mut self, queue: impl RecvQueue, options: RingOptions) -> Result<RecvRing> {
        let made = self.engine.create_ring(queue.id(), &options);
        made.map(RecvRing).map_err(|fault| self.explain_ring(queue.id(), fault))
    }

    #[cold]
    fn explain_ring(&self, queue: Id, fault: RingFault) -> Error {
        match fault {
            RingFault::Foreign => {
                Error::new(ErrorKind::UnknownId, "the ring belongs to another Worker")
            }
            RingFault::Checked(why) => self.explain(queue, why),
            RingFault::Other(error) => error,
            RingFault::Ended => {
                let why = self.queue_error(queue).map_or("it was closed".into(), Error::to_string);
                self.context()
                    .error(ErrorKind::QpFailed, format!("the ring's queue has ended: {why}"))
            }
        }
    }
}

impl RecvRing {
    /// What its events carry.
    pub fn id(&self) -> RingId {
        RingId(self.0.queue())
    }

    /// The oldest message that `worker` has taken from the CQ, or `None` if there is none yet. It
    /// neither polls nor blocks.
    ///
    /// The receives of earlier messages are posted again, many with one doorbell: whenever half of the
    /// ring has been read, and by the call that returns `None`. So read until then.
    ///
    /// # Errors
    /// `QpFailed` once the queue has failed or is closed, and the messages that had arrived have been
    /// given. `UnknownId` for another worker.
    #[inline(always)]
    pub fn next(&mut self, worker: &mut Worker) -> Result<Option<Message<'_>>> {
        if self.0.is_exhausted() {
            self.exchange(worker)?;
        }
        Ok(self.0.next())
    }

    #[inline(never)]
    fn exchange(&mut self, worker: &mut Worker) -> Result<()> {
        let exchanged = worker.engine.exchange(&mut self.0);
        exchanged.map_err(|fault| worker.explain_ring(self.0.queue(), fault))
    }
}

impl fmt::Debug for RecvRing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvRing")
            .field("id", &self.id())
            .field("depth", &self.0.layout().depth)
            .field("buf_len", &self.0.layout().buf_len)
            .finish_non_exhaustive()
    }
}
