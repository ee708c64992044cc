//! One visit to the CQ: its completions, matched with their requests.

use verbs_core::provider::{CompletionSink, CqCursor, WorkCompletion};

use super::cq::CqReader;
use super::cqe::{
    ANY, Completion, Cqe, HAS_IMM, PLAIN_MESSAGE, Q_TYPE, RECEIVED, RECV_QUEUE, SEND_QUEUE,
    UNSOLICITED,
};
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

    /// Gives `sink` up to `most` successful receives that come next, have the flags and the queue pair of
    /// `first`, and are therefore of `KIND`. Returns how many there were.
    ///
    /// # Safety
    /// As for [`CqCursor::take_receives`], and `first` is the next completion, a successful receive's.
    #[inline(always)]
    unsafe fn take_alike<const KIND: u8>(
        &mut self,
        first: &Cqe,
        most: usize,
        sink: &mut impl CompletionSink,
    ) -> usize {
        let Some(queue) = self.queues.of(first) else { return 0 };
        let (mut ids, heading, source_gids) =
            (queue.recv.ids.open(), first.heading(), self.source_gids);
        // SAFETY: the caller's promise, and no request is posted during the visit.
        let count = unsafe {
            self.cq.take_run(first.flags, most, |cqe| {
                (cqe.heading() == heading).then_some(())?;
                let wr_id = ids.give_back(cqe.req_id)?;
                Some(sink.complete(Completion::<KIND> { cqe, wr_id, source_gids }))
            })
        };
        self.has_taken |= count > 0;
        count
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
        Some(Completion::<RECEIVED> { cqe, wr_id, source_gids: self.source_gids })
    }

    #[inline(always)]
    unsafe fn take_receives(&mut self, most: usize, sink: &mut impl CompletionSink) -> usize {
        // SAFETY: the caller's promise, and the data path is borrowed while `first` is in use.
        unsafe {
            match self.cq.peek((Q_TYPE | UNSOLICITED, RECV_QUEUE)) {
                Some(first) if first.status != 0 => 0,
                Some(first) if first.flags & HAS_IMM == 0 => {
                    self.take_alike::<PLAIN_MESSAGE>(first, most, sink)
                }
                Some(first) => self.take_alike::<RECEIVED>(first, most, sink),
                None => 0,
            }
        }
    }

    #[inline(always)]
    fn take(&mut self) -> Option<impl WorkCompletion> {
        let cqe = self.take_if(0, 0, |_| true)?;
        let wr_id = self.queues.completed(cqe).unwrap_or(NO_REQUEST);
        Some(Completion::<ANY> { cqe, wr_id, source_gids: self.source_gids })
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
