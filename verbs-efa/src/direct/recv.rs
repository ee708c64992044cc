//! Posting to a receive queue.

use verbs_core::raw::Sge;

use super::barrier;
use super::ids::Ids;
use super::layout::Layout;
use super::wqe::{RX_DESC, RxDesc};

/// A receive queue. It has a descriptor for each SGE of as many receives as the worker posts, and the
/// device takes them in order, so none that it has yet to take is overwritten.
pub(super) struct RecvRing {
    start: *mut RxDesc,
    /// One less than the descriptors in the ring.
    mask: u16,
    /// The descriptors that have been written.
    posted: u16,
    doorbell: *mut u32,
    pub(super) ids: Ids,
}

impl RecvRing {
    pub(super) fn new(layout: Layout, ids: Ids) -> Self {
        let mask = ((layout.end.addr() - layout.start.addr()) / RX_DESC).saturating_sub(1) as u16;
        Self { start: layout.start.cast(), mask, posted: 0, doorbell: layout.doorbell, ids }
    }

    /// Writes receives, each a `wr_id` and its SGEs, and rings the doorbell once.
    ///
    /// # Safety
    /// The queue pair is alive, and has room for the receives. There is at least one, and each has at
    /// least one SGE.
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, receives: impl Iterator<Item = (u64, impl AsRef<[Sge]>)>) {
        let Self { start, mask, mut posted, doorbell, .. } = *self;
        for (wr_id, sges) in receives {
            let (req_id, sges) = (self.ids.take(wr_id), sges.as_ref());
            debug_assert!(!sges.is_empty(), "the device would never complete it");
            for (index, sge) in sges.iter().enumerate() {
                let descriptor = RxDesc::new(sge, req_id, index == 0, index + 1 == sges.len());
                // SAFETY: the mask keeps the place within the ring, which is alive and has room.
                unsafe { start.add((posted & mask).into()).write(descriptor) };
                posted = posted.wrapping_add(1);
            }
        }
        self.posted = posted;
        barrier::to_device();
        // SAFETY: the doorbell is that of the live queue pair.
        unsafe { doorbell.write_volatile(posted.into()) };
    }
}
