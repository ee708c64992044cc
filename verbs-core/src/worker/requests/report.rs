//! From finished to free: a request's one report.

use std::mem::{self, ManuallyDrop};

use super::slab::SlotRef;
use super::{ReadyRef, Requests};
use crate::worker::event::Done;
use crate::worker::outcome::Flags;

/// Requests whose reports have more to do than to give back buffers.
const UNUSUAL: Flags = Flags::IN_REGION
    .union(Flags::LIST)
    .union(Flags::ADDRESSED)
    .union(Flags::FAILED)
    .union(Flags::PARKED);

impl<A> Requests<A> {
    /// Reports the oldest finished request.
    pub(in crate::worker) fn report(&mut self) -> Option<Done> {
        // SAFETY: the reference is fresh.
        self.ready().map(|ready| unsafe { self.report_ready(ready) })
    }

    /// [`Self::report`], for a caller that has found the request already.
    ///
    /// # Safety
    /// The reference is still good.
    #[inline(always)]
    pub(in crate::worker) unsafe fn report_ready(&mut self, ReadyRef(at): ReadyRef) -> Done {
        // SAFETY: the caller's promise. A request is on the ready list once, and leaves it here.
        unsafe {
            self.ready.remove_first(at);
            let slot = at.get();
            let (tag, qp, head, len, outcome) =
                (slot.tag, slot.owner, slot.head, slot.sge.len(), slot.outcome);
            let bufs = self.slab.release(at);
            // With this last, the compiler sees that a usual request has succeeded, and drops the
            // caller's test for that. It saves 4 instructions.
            let failed = head.flags.intersects(UNUSUAL) && self.release_uses(at);
            Done { tag, qp, head, failed, len, outcome, bufs: ManuallyDrop::into_inner(bufs) }
        }
    }

    /// Lets go of a request's regions and peer, and returns whether it failed.
    ///
    /// That can run a user's `Drop`. If it panics the request becomes the oldest finished one again.
    /// Each reference leaves the slot before it is released, so the next report goes on from there.
    ///
    /// # Safety
    /// The slot has just been taken off the ready list and released, and its buffers are not used if
    /// this panics.
    #[inline(never)]
    unsafe fn release_uses(&mut self, at: SlotRef) -> bool {
        let unreport = Unreport(self, at);
        let table = &mut *unreport.0;
        // SAFETY: the caller's promise. The slot's references are to this worker's counts.
        unsafe {
            let slot = at.get_mut();
            let flags = slot.head.flags;
            if let Some(region) = slot.region.take() {
                table.deferred.release(region);
            }
            if flags.intersects(Flags::LIST | Flags::ADDRESSED | Flags::PARKED) {
                if let Some(peer) = slot.peer.take() {
                    table.peers.release(peer);
                }
                while let Some(region) = table.use_lists.pop(&mut slot.more_regions) {
                    table.deferred.release(region);
                }
                if flags.contains(Flags::PARKED) {
                    table.slab.discard_parked(at);
                }
            }
            mem::forget(unreport);
            flags.contains(Flags::FAILED)
        }
    }
}

/// Undoes the start of a report when it is dropped.
struct Unreport<'t, A>(&'t mut Requests<A>, SlotRef);

impl<A> Drop for Unreport<'_, A> {
    fn drop(&mut self) {
        // SAFETY: `release_uses` changes neither the slab nor the ready list before its last step.
        unsafe {
            self.0.slab.restore(self.1);
            self.0.ready.restore_first(self.1);
        }
    }
}
