//! Posting to a receive queue.

use verbs_core::provider::cold;
use verbs_core::raw::Sge;

use super::barrier;
use super::ids::Ids;
use super::layout::Layout;
use super::wqe::RxDesc;

/// A receive queue. It has a descriptor for each SGE of as many receives as the worker posts, and the
/// device takes them in order, so none that it has yet to take is overwritten.
pub(super) struct RecvRing {
    next: *mut RxDesc,
    /// The descriptors before it, which is what a doorbell announces.
    count: u16,
    pub(super) ids: Ids,
    layout: Layout,
}

impl RecvRing {
    pub(super) fn new(layout: Layout, ids: Ids) -> Self {
        Self { next: layout.start.cast(), count: 0, ids, layout }
    }

    /// Writes receives, each a `wr_id` and its SGEs, and rings the doorbell once.
    ///
    /// # Safety
    /// The queue pair is alive, and has room for the receives. There is at least one, and each has at
    /// least one SGE.
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, receives: impl Iterator<Item = (u64, impl AsRef<[Sge]>)>) {
        let Self { mut next, mut count, layout, .. } = *self;
        let mut ids = self.ids.open();
        for (wr_id, sges) in receives {
            let (req_id, sges) = (ids.take(wr_id), sges.as_ref());
            debug_assert!(!sges.is_empty(), "the device would never complete it");
            for (index, sge) in sges.iter().enumerate() {
                // SAFETY: the place is within the ring, which is alive and has room.
                unsafe {
                    next.write(RxDesc::new(sge, req_id, index == 0, index + 1 == sges.len()))
                };
                (next, count) = (next.wrapping_add(1), count.wrapping_add(1));
                if next == layout.end.cast() {
                    cold();
                    next = self.layout.start.cast();
                }
            }
        }
        drop(ids);
        (self.next, self.count) = (next, count);
        barrier::to_device();
        // SAFETY: the doorbell is that of the live queue pair.
        unsafe { self.layout.doorbell.write_volatile(count.into()) };
    }
}
