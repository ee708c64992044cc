//! Posting a send, write, read or atomic, or pages.

use super::Worker;
use super::id::QpId;
use super::op::Op;
use super::pages::Pages;
use super::refusal::{Refused, Why};
use super::source::Source;

impl Worker {
    /// Checks the work request `op` and stages it on `qp`. It starts at the next
    /// [`flush`](Self::flush) at the latest, and is reported by exactly one [`Done`](crate::Done) that
    /// carries `tag`.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, .. } = pair();
    /// # let inbox = pd.alloc_region(4096, Access::REMOTE_WRITE)?;
    /// for tag in 0..1000 {
    ///     while !worker.has_room(a) {
    ///         if let Event::Done(done) = worker.wait(Duration::from_secs(5))? {
    ///             done.result()?;
    ///         }
    ///     }
    ///     worker.post(a, Op::write(pd.buf_from(b"data")?, inbox.remote()), tag)?;
    /// }
    /// worker.flush();
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// A refused request has had no effect, and its buffers are in the error. Only the first kind is
    /// worth retrying, after a poll.
    /// - `QueueFull` if the send queue or the CQ has no room. It is `OutOfMemory` if receives hold all
    ///   of the CQ.
    /// - `QpFailed`, `InvalidState` before the queue pair is connected, `NoDestination` if it needs a
    ///   peer, and `UnknownId` for a queue pair or a peer that is closed or another worker's.
    /// - `TooManySges`, `InlineTooLong` or `MessageTooLong` beyond
    ///   [the queue pair's limits](Self::qp_caps), and `OutOfBounds` if the remote range is too short.
    /// - `WrongDomain` for another domain's memory, and `PermissionDenied` for a read into memory that
    ///   the device may not write.
    /// - `Unsupported` for an operation or an option that the queue pair lacks, and `InvalidInput` for
    ///   one that makes no sense, such as an atomic that is not 8 aligned bytes.
    #[doc(alias = "ibv_post_send")]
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
    /// [`Pages`] has an example.
    ///
    /// # Errors
    /// A refused request has moved no page. `OutOfBounds` if a page is not within its range, and
    /// `InvalidInput` if the lists differ in length or a page has no bytes. Otherwise those of
    /// [`post`](Self::post).
    pub fn post_pages(&mut self, qp: QpId, mut pages: Pages<'_>, tag: u64) -> Result<(), Refused> {
        if let Some(empty) = pages.as_empty() {
            return self.post_any(qp, empty, tag).inspect(|()| self.flush());
        }
        let posted = self.engine.post_pages(qp.0, &mut pages, tag);
        posted.map_err(|why| Refused { error: self.explain(qp.0, why), bufs: Default::default() })
    }

    /// Hands all staged requests to the device, with one doorbell for each queue pair. Polling
    /// does this too whenever it has run out of events.
    ///
    /// If the provider fails, so does that queue pair, and its requests are reported as failed.
    #[doc(alias = "ibv_wr_complete")]
    #[inline]
    pub fn flush(&mut self) {
        self.engine.flush();
    }
}
