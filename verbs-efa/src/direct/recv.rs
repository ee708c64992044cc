//! Posting to a receive queue.

use verbs_core::provider::cold;
use verbs_core::raw::Sge;

use super::barrier;
use super::counter::Counter;
use super::ids::Ids;
use super::layout::Layout;
use super::wqe::RxDesc;

/// A receive queue. It has a descriptor for each SGE of as many receives as the worker posts, and the
/// device takes them in order, so none that it has yet to take is overwritten.
pub(super) struct RecvRing {
    next: *mut RxDesc,
    posted: Counter<RxDesc>,
    pub(super) ids: Ids,
    layout: Layout,
}

impl RecvRing {
    pub(super) fn new(layout: Layout, ids: Ids) -> Self {
        let next = layout.start.cast();
        Self { next, posted: Counter::new(next), ids, layout }
    }

    /// Writes receives, each a `wr_id` and its SGEs, and rings the doorbell once.
    ///
    /// # Safety
    /// The queue pair is alive, and has room for the receives. There is at least one, and each has at
    /// least one SGE.
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, receives: impl Iterator<Item = (u64, impl AsRef<[Sge]>)>) {
        let (mut next, end) = (self.next, self.layout.end.cast());
        let mut ids = self.ids.open();
        for (wr_id, sges) in receives {
            let (req_id, sges) = (ids.take(wr_id), sges.as_ref());
            debug_assert!(!sges.is_empty(), "the device would never complete it");
            for (index, sge) in sges.iter().enumerate() {
                // SAFETY: the place is within the ring, which is alive and has room.
                unsafe {
                    next.write(RxDesc::new(sge, req_id, index == 0, index + 1 == sges.len()))
                };
                next = next.wrapping_add(1);
                if next == end {
                    cold();
                    next = self.layout.start.cast();
                    self.posted.wrap(next, end);
                }
            }
        }
        drop(ids);
        self.next = next;
        let count = self.posted.at(next);
        barrier::to_device();
        // SAFETY: the doorbell is that of the live queue pair.
        unsafe { self.layout.doorbell.write_volatile(count.into()) };
    }
}
