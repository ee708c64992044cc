//! The part of an engine that completions change, which is borrowed beside the CQ.

use std::mem::ManuallyDrop;

use super::queues::Attached;
use super::{Handler, Verdict};
use crate::cq::WcStatus;
use crate::memory::Region;
use crate::qp::PeerName;
use crate::worker::event::Failure;
use crate::worker::id::Id;
use crate::worker::recv_marker::RecvMarker;
use crate::worker::requests::{Arrival, Batch, Doorbell, Matched, Receipt, Requests, Transfer};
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
        self.table.ready().is_some() || self.has_notices()
    }

    /// Whether there is an event that is not a request's report.
    #[inline]
    pub(super) fn has_notices(&self) -> bool {
        self.table.has_announcements() || self.handler.has_events()
    }

    /// Counts the completions that a doorbell is sure to have.
    ///
    /// # Safety
    /// It has just been committed.
    #[inline(always)]
    pub(super) unsafe fn expect<const ORDERED: bool>(&mut self, doorbell: Doorbell) {
        // SAFETY: the caller's promise.
        self.expected += if ORDERED { 1 } else { unsafe { doorbell.count() } };
    }

    /// Makes the requests that `wc` finishes ready for their reports, or gives its message to its ring.
    ///
    /// # Safety
    /// As for [`Requests::complete`].
    #[inline(never)]
    pub(super) unsafe fn complete<const ORDERED: bool>(&mut self, wc: impl WorkCompletion) {
        // SAFETY: the caller's promise, and what the table returns is fresh.
        unsafe {
            match self.table.complete::<ORDERED>(wc.wr_id()) {
                Matched::Recv(batch) => self.received(batch, wc),
                Matched::Sends(batch) => self.make_ready(batch, wc.status(), wc),
                Matched::Page(transfer) => {
                    if !wc.status().is_success() {
                        self.page_failed(transfer, wc);
                    }
                    if let Some(batch) = self.table.complete_page::<ORDERED>(transfer) {
                        self.make_ready(batch, WcStatus::SUCCESS, wc);
                    }
                }
                Matched::Repeat => {}
                Matched::Nothing => self.complete_unmatched(wc),
            }
        }
    }

    /// # Safety
    /// The device has given the completion.
    unsafe fn complete_unmatched(&mut self, wc: impl WorkCompletion) {
        let mut ring = self.table.choose_ring(wc.wr_id());
        // SAFETY: the caller's promise, and what the table returns is fresh. A ring that has been delivered
        // nothing needs no closing.
        unsafe {
            if let Some(mut arrival) = ring.complete(wc.wr_id()) {
                match self.handler.received(&mut arrival, wc, &self.aids) {
                    WcStatus::SUCCESS => self.table.deliver(arrival),
                    status => self.arrival_failed(arrival, status, wc.vendor_err()),
                }
            } else if let Some(batch) = self.table.complete_parked(wc.wr_id()) {
                self.received(batch, wc);
            } else if let Some(transfer) = self.table.find_unsignalled(wc.wr_id()) {
                if !wc.status().is_success() {
                    self.page_failed(transfer, wc);
                }
            } else {
                self.handler.unmatched(wc);
                self.table.needs_attention |= self.handler.has_events();
            }
        }
    }

    // The methods below need a batch, an arrival or a transfer that is still good.

    /// [`Self::received`] for a successful completion without stamps.
    #[inline(always)]
    pub(super) unsafe fn received_well(&mut self, mut batch: Batch, wc: impl WorkCompletion) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut recv = self.table.finished(&batch);
            let status = match recv.has_origin() {
                true => self.handler.received(&mut recv, wc, &self.aids),
                false => H::received_plainly(&mut recv, wc),
            };
            if !status.is_success() {
                batch = self.fail(batch, status, 0);
            }
            self.table.make_ready(batch);
        }
    }

    unsafe fn received(&mut self, batch: Batch, wc: impl WorkCompletion) {
        // SAFETY: the caller's promise.
        unsafe {
            let status = self.handler.received(&mut self.table.finished(&batch), wc, &self.aids);
            self.make_ready(batch, status, wc);
        }
    }

    #[inline(always)]
    unsafe fn make_ready(&mut self, mut batch: Batch, status: WcStatus, wc: impl WorkCompletion) {
        // SAFETY: the caller's promise.
        unsafe {
            if !status.is_success() {
                batch = self.fail(batch, status, wc.vendor_err());
            } else if self.stamped {
                self.table.finished(&batch).set_stamps(wc);
            }
            self.table.make_ready(batch);
        }
    }

    #[cold]
    unsafe fn fail(&mut self, batch: Batch, status: WcStatus, vendor_err: u32) -> Batch {
        // SAFETY: the caller's promise.
        unsafe {
            let request = self.table.finished(&batch);
            let (queue, peer) = (request.owner(), request.peer_name());
            let failure = self.judge(queue, peer, status, vendor_err);
            self.table.finished(&batch).fail(failure);
        }
        batch
    }

    #[cold]
    unsafe fn page_failed(&mut self, transfer: Transfer, wc: impl WorkCompletion) {
        // SAFETY: the caller's promise.
        unsafe {
            let (queue, peer) = (self.table.owner_of(transfer), self.table.peer_of(transfer));
            let failure = self.judge(queue, peer, wc.status(), wc.vendor_err());
            self.table.fail_pages(transfer, failure);
        }
    }

    /// An SRQ outlives the queue pair that flushed one of its receives, so that one goes round again.
    #[cold]
    unsafe fn arrival_failed(&mut self, mut arrival: Arrival, status: WcStatus, vendor_err: u32) {
        let failure = self.judge(arrival.owner(), None, status, vendor_err);
        // SAFETY: the caller's promise.
        unsafe {
            if failure.is_flushed() && !arrival.is_of_srq() {
                return self.table.retire(arrival);
            }
            arrival.fail(failure);
            self.table.deliver(arrival);
        }
    }

    /// Tells the handler of a failed completion of `queue`, and stops that if the handler says so.
    fn judge(
        &mut self,
        queue: Id,
        peer: Option<PeerName>,
        status: WcStatus,
        vendor_err: u32,
    ) -> Failure {
        let failure = Failure { status, vendor_err, cause: WcStatus::SUCCESS };
        let Verdict { is_fatal, cause } = self.handler.failed(queue, peer, failure);
        if is_fatal {
            self.table.stop(queue);
        }
        Failure { cause, ..failure }
    }
}
