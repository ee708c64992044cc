//! Posting a send, write, read or atomic, or pages.

use super::Worker;
use super::id::QpId;
use super::op::{Op, Source};
use super::pages::Pages;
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

    /// Takes empty requests too, and finds the reason for a refusal.
    #[cold]
    #[inline(never)]
    pub(super) fn post_any<L: Source>(
        &mut self,
        qp: QpId,
        mut op: Op<L>,
        tag: u64,
    ) -> Result<(), Refused> {
        if let Err(error) = self.engine.provide_empty_sge(&op) {
            return Err(Refused { error, bufs: op.into_local().into_bufs().unwrap_or_default() });
        }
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

    /// Checks every page of `pages`, flushes, and starts to move them on `qp`. One
    /// [`Done`](crate::Done) with `tag` reports them all, when no page can still run. It has the first
    /// failure, after which no more pages are started, or else the length of all the pages.
    ///
    /// There may be more pages than the send queue or the CQ holds. Polling and waiting then post the
    /// rest as room comes, and until they have, `qp` has no [room](Self::has_room) for other requests.
    /// Other queue pairs go on meanwhile.
    ///
    /// A refused request has moved no page.
    pub fn post_pages(&mut self, qp: QpId, pages: Pages<'_>, tag: u64) -> Result<(), Refused> {
        if let Some(empty) = pages.as_empty() {
            return self.post_any(qp, empty, tag).inspect(|()| self.flush());
        }
        let posted = self.engine.post_pages(qp.0, pages, tag);
        posted.map_err(|why| Refused { error: self.explain(qp.0, why), bufs: Default::default() })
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
