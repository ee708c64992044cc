//! Posting a send, write, read or atomic.

use super::Worker;
use super::id::QpId;
use super::limits::Needs;
use super::op::{Op, Source};
use super::refusal::{Refused, Why};

impl Worker {
    /// Checks the work request `op` and stages it on `qp`. It starts at the next
    /// [`flush`](Self::flush) at the latest, and is reported by exactly one [`Done`](crate::Done) that
    /// carries `tag`.
    ///
    /// A refused request has had no effect, and its buffers are in the error. Only
    /// [`QueueFull`](crate::ErrorKind::QueueFull) is worth retrying, after a poll.
    #[inline(always)]
    pub fn post<L: Source>(&mut self, qp: QpId, op: Op<L>, tag: u64) -> Result<(), Refused> {
        match self.engine.stage::<true, L>(qp.0, op, tag) {
            Ok(()) => Ok(()),
            Err((_, op)) => self.post_any(qp, op, tag),
        }
    }

    /// Takes lists and empty requests too, and finds the reason for a refusal.
    #[cold]
    #[inline(never)]
    fn post_any<L: Source>(&mut self, qp: QpId, mut op: Op<L>, tag: u64) -> Result<(), Refused> {
        loop {
            match self.engine.stage::<false, L>(qp.0, op, tag) {
                Ok(()) => return Ok(()),
                // Any one request fits the staging area once that is empty.
                Err((Why::StagingFull, unstaged)) => op = unstaged,
                Err((why, op)) => {
                    let bufs = op.into_local().into_bufs().unwrap_or_default();
                    return Err(Refused { error: self.explain(qp.0, why), bufs });
                }
            }
            self.flush();
        }
    }

    /// Whether [`post`](Self::post) has room on `qp` now. If this is true and a post is refused,
    /// the reason is not `QueueFull`.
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

    /// Hands all staged requests to the device, with one doorbell for each queue pair. Polling
    /// does this too whenever it has run out of events.
    ///
    /// If the provider fails, so does that queue pair, and its requests are reported as failed.
    #[inline]
    pub fn flush(&mut self) {
        self.engine.flush();
    }
}
