//! The part of an engine that completions change, which is borrowed beside the CQ.

use std::mem::ManuallyDrop;

use super::queues::Attached;
use super::{Handler, Verdict};
use crate::cq::WcStatus;
use crate::memory::Region;
use crate::worker::event::Failure;
use crate::worker::recv_marker::RecvMarker;
use crate::worker::requests::{Batch, Matched, Requests};
use crate::worker::work_completion::WorkCompletion;

pub(super) struct Tracker<H: Handler> {
    pub(super) table: Requests<Attached<H>>,
    pub(super) handler: H,
    /// About how many completions are to come. Only how many to ask the library for depends on it.
    pub(super) expected: u64,
    /// Whether completions have timestamps to read.
    pub(super) stamped: bool,
    pub(super) aids: RecvAids,
}

/// What the engine adds to receives, for reading their completions.
pub(in crate::worker) struct RecvAids {
    /// Room for a GRH for each slot. It is dropped only once every queue is known to be destroyed.
    pub(super) grhs: ManuallyDrop<Option<Region>>,
    pub(in crate::worker) marker: Option<RecvMarker>,
}

impl RecvAids {
    #[inline]
    pub(in crate::worker) fn grhs(&self) -> Option<&Region> {
        self.grhs.as_ref()
    }
}

impl<H: Handler> Tracker<H> {
    #[inline]
    pub(super) fn has_events(&self) -> bool {
        self.table.ready().is_some() || self.handler.has_events()
    }

    /// Makes the requests that `wc` finishes ready for their reports.
    ///
    /// # Safety
    /// As for [`Requests::complete`].
    #[inline(always)]
    pub(super) unsafe fn complete<const ORDERED: bool>(&mut self, wc: &impl WorkCompletion) {
        // SAFETY: the caller's promise, and the batch is this table's.
        unsafe {
            let (batch, status) = match self.table.complete::<ORDERED>(wc.wr_id()) {
                Matched::Recv(batch) => {
                    let status = self.handler.received(self.table.finished(&batch), wc, &self.aids);
                    (batch, status)
                }
                Matched::Sends(batch) => (batch, wc.status()),
                Matched::Repeat => return,
                Matched::Nothing => return self.complete_unmatched(wc),
            };
            self.make_ready(batch, status, wc);
        }
    }

    /// # Safety
    /// The device has given the completion.
    #[inline(never)]
    unsafe fn complete_unmatched(&mut self, wc: &impl WorkCompletion) {
        // SAFETY: the caller's promise, and the batch is this table's.
        unsafe {
            let Some(batch) = self.table.complete_parked(wc.wr_id()) else {
                return self.handler.unmatched(wc);
            };
            let status = self.handler.received(self.table.finished(&batch), wc, &self.aids);
            self.make_ready(batch, status, wc);
        }
    }

    /// # Safety
    /// The batch is this table's.
    #[inline(always)]
    unsafe fn make_ready(&mut self, mut batch: Batch, status: WcStatus, wc: &impl WorkCompletion) {
        // SAFETY: the caller's promise.
        unsafe {
            if !status.is_success() {
                batch = self.fail(batch, status, wc.vendor_err());
            } else if self.stamped {
                self.table.finished(&batch).set_stamps(wc.stamps());
            }
            self.table.make_ready(batch);
        }
    }

    /// # Safety
    /// The batch is this table's.
    #[cold]
    unsafe fn fail(&mut self, batch: Batch, status: WcStatus, vendor_err: u32) -> Batch {
        // SAFETY: the caller's promise.
        let mut request = unsafe { self.table.finished(&batch) };
        let (queue, failure) =
            (request.owner(), Failure { status, vendor_err, cause: WcStatus::SUCCESS });
        let Verdict { is_fatal, cause } = self.handler.failed(queue, failure);
        request.fail(Failure { cause, ..failure });
        if is_fatal {
            self.table.stop(queue);
        }
        batch
    }
}
