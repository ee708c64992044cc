//! Keeping an SRQ from running dry on a device that
//! [loses receives](crate::quirks::Quirks::loses_partial_receives).
//!
//! Nothing says whether a destroyed queue pair took a receive with it, or which. So the SRQ accepts
//! one more, and the provider refuses that if its ring has no room after all. Receives that neither
//! the ring nor the other queue pairs can hold are certainly lost, and that many are parked.

use super::{Engine, Handler};
use crate::worker::id::Id;

/// What an SRQ may have lost.
#[derive(Default)]
pub(super) struct LostReceives {
    /// How many of its outstanding receives, at most.
    most: usize,
    /// The `wr_id`s that those are among. Each that completes was not lost.
    candidates: Vec<u64>,
}

impl<H: Handler> Engine<H> {
    /// Allows for a receive that a queue pair on `id` may have lost. That is destroyed, and the CQ
    /// has been emptied since.
    pub(super) fn allow_for_lost_receive(&mut self, id: Id) {
        // A direct path does not check for room in the ring.
        if !self.context().quirks().loses_partial_receives || self.direct.is_some() {
            return;
        }
        // A receive ring has no buffer to spare.
        if self.queue(id).is_none_or(|srq| srq.limits().has_ring) {
            return;
        }
        let ring = self.srq(id).and_then(|srq| srq.query().ok()).map(|attr| attr.depth as usize);
        let table = &mut self.tracker.table;
        let Some(srq) = table.attached_mut(id) else { return };
        let (before, other_qps) = (std::mem::take(&mut srq.lost), srq.users.saturating_sub(1));
        let Some(queue) = table.queue(id) else { return };
        let (outstanding, asked) = (queue.recvs_outstanding(), queue.limits().recv_depth as usize);
        let kept = ring.map_or(outstanding, |ring| outstanding.min(ring + other_qps));
        let uncleared = before.candidates.iter().filter(|&&wr_id| table.awaits_recv(wr_id));
        let most = kept.min(before.most.min(uncleared.count()) + 1);
        // A quarter of the CQ's other entries is always left to the other queues.
        let extra = most.min(table.capacity().saturating_sub(asked) * 3 / 4);
        // SAFETY: no more receives than are kept can complete, and the provider checks for room.
        unsafe {
            (kept..outstanding).for_each(|_| table.park_oldest_recv(id));
            table.set_recv_depth(id, (asked + extra) as u32);
        }
        // The device takes receives in order, and each other queue pair holds at most one.
        let candidates = table.oldest_recvs(id).take(most + other_qps).collect();
        if let Some(srq) = table.attached_mut(id) {
            srq.lost = LostReceives { most, candidates };
        }
    }
}
