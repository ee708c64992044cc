//! One visit to the CQ: its completions, matched with their requests.

use verbs_core::provider::{CqCursor, WorkCompletion};

use super::cq::CqReader;
use super::cqe::{Completion, Cqe, Q_TYPE, RECV_QUEUE, SEND_QUEUE, UNSOLICITED};
use super::queues::Queues;

/// It borrows the data path, so no request is posted while it lives.
pub(super) struct Visit<'a> {
    cq: &'a mut CqReader,
    queues: &'a mut Queues,
    source_gids: &'a bool,
    has_taken: bool,
}

impl<'a> Visit<'a> {
    #[inline(always)]
    pub(super) fn new(cq: &'a mut CqReader, queues: &'a mut Queues, source_gids: &'a bool) -> Self {
        Self { cq, queues, source_gids, has_taken: false }
    }

    /// Takes the next completion if its flags under `mask` are `flags`, and it is `wanted`.
    #[inline(always)]
    fn take_if(&mut self, mask: u8, flags: u8, wanted: fn(&Cqe) -> bool) -> Option<&'a Cqe> {
        // SAFETY: the data path is borrowed for `'a`.
        let cqe = unsafe { self.cq.take_if((mask, flags), wanted) }?;
        self.has_taken = true;
        Some(cqe)
    }
}

/// The `wr_id` of a completion whose queue pair is gone, or that has no request.
const NO_REQUEST: u64 = 0;

impl CqCursor for Visit<'_> {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.cq.is_empty()
    }

    #[inline(always)]
    fn take_sent(&mut self) -> Option<u64> {
        let cqe = self.take_if(Q_TYPE, SEND_QUEUE, |cqe| cqe.status == 0)?;
        Some(self.queues.sent(cqe).unwrap_or(NO_REQUEST))
    }

    #[inline(always)]
    fn take_received(&mut self) -> Option<impl WorkCompletion> {
        let cqe = self.take_if(Q_TYPE | UNSOLICITED, RECV_QUEUE, |cqe| cqe.status == 0)?;
        let wr_id = self.queues.received(cqe).unwrap_or(NO_REQUEST);
        Some(Completion::<true> { cqe, wr_id, source_gids: self.source_gids })
    }

    #[inline(always)]
    fn take(&mut self) -> Option<impl WorkCompletion> {
        let cqe = self.take_if(0, 0, |_| true)?;
        let wr_id = self.queues.completed(cqe).unwrap_or(NO_REQUEST);
        Some(Completion::<false> { cqe, wr_id, source_gids: self.source_gids })
    }
}

impl Drop for Visit<'_> {
    /// A write to the device is slow, so one that would be followed by another at once is left out.
    #[inline(always)]
    fn drop(&mut self) {
        if self.has_taken && self.cq.is_empty() {
            self.cq.report_progress();
        }
    }
}
