//! Room for requests: asking for it, and keeping some of the CQ for receives.

use super::Worker;
use super::id::{QpId, RecvQueue};
use super::limits::Needs;
use super::refusal::Why;
use crate::error::Result;

impl Worker {
    /// Whether [`post`](Self::post) or [`post_pages`](Self::post_pages) has room on `qp` now. If this is
    /// true and a post is refused, the reason is not `QueueFull`.
    #[inline]
    pub fn has_room(&self, qp: QpId) -> bool {
        self.engine.queue(qp.0).is_none_or(|queue| {
            // Where polling cannot make room, the post gets to say why.
            let takes_nothing = || queue.limits().denied() == Needs::all();
            match queue.has_send_room() {
                true => !matches!(self.engine.lacks_slot(), Some(Why::CqFull)) || takes_nothing(),
                false => takes_nothing() || queue.limits().send_depth() == 0,
            }
        })
    }

    /// For how many requests both the send queue of `qp` and the CQ have room now. That is 0 once the
    /// queue pair has failed or is closed. The time that it takes grows with the answer.
    pub fn send_room(&self, qp: QpId) -> usize {
        let queue = self.engine.queue(qp.0);
        let open = queue.filter(|queue| queue.has_send_room() && !queue.limits().is_stopped());
        open.map_or(0, |queue| self.engine.free_slots(queue.send_room()))
    }

    /// As [`send_room`](Self::send_room), for receives. It counts the entries that are
    /// [reserved](Self::reserve_receives) for `queue`. On rxe and bnxt_re it can be too high for an SRQ
    /// that has had a queue pair closed, since only a post shows whether that took a receive with it.
    pub fn recv_room(&self, queue: impl RecvQueue) -> usize {
        self.engine.recv_room(queue.id(), usize::MAX)
    }

    /// How many entries of the CQ are free: no request holds them, and no ring or
    /// [reservation](Self::reserve_receives). A request holds its entry until its [`Done`](crate::Done) is
    /// taken. The time that this takes grows with the answer.
    pub fn cq_room(&self) -> usize {
        self.engine.cq_room()
    }

    /// Keeps `count` entries of the CQ for the receives of `queue`, until that is closed.
    ///
    /// Sends and receives otherwise draw on the same entries. So in a CQ that is smaller than its queues
    /// together, sends to a few stuck peers can leave no room to receive from the others. With this, the
    /// entry of a reported receive waits for the queue's next. A [ring](Self::create_ring) does that by itself.
    ///
    /// Receives that are posted count towards it, and those beyond it share the free entries. Another call
    /// replaces the count. The queue's receives leave the fast path.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { mut worker, b, .. } = pair();
    /// let free = worker.cq_room();
    /// worker.reserve_receives(b, 100)?;
    /// assert_eq!(worker.cq_room(), free - 100);
    /// assert!(worker.recv_room(b) >= 100);
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// - `OutOfMemory` if the CQ has too few free entries. Nothing has changed then.
    /// - `InvalidInput` if `count` exceeds the receive depth, or the queue has no receives of its own.
    /// - `InvalidState` if it has a ring, `QpFailed` if it has failed, and `UnknownId`.
    pub fn reserve_receives(&mut self, queue: impl RecvQueue, count: u32) -> Result<()> {
        self.engine.reserve_receives(queue.id(), count).map_err(|why| self.explain(queue.id(), why))
    }
}
