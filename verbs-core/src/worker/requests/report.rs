//! From finished to free: a request's one report.

use std::hint::assert_unchecked;
use std::mem::{self, ManuallyDrop};
use std::rc::Rc;

use super::slab::SlotRef;
use super::{ReadyRef, Requests};
use crate::provider::cold;
use crate::worker::event::Done;
use crate::worker::outcome::Flags;

/// Requests whose reports have more to do than to give back buffers, and those that have more than to
/// let go of two regions and a peer.
const UNUSUAL: Flags = RARE.union(REGIONS[0]).union(REGIONS[1]).union(Flags::ADDRESSED);
const RARE: Flags = Flags::IN_MORE_REGIONS
    .union(Flags::PAGES)
    .union(Flags::FAILED)
    .union(Flags::PARKED)
    .union(ASKED_FOR);
/// What only a program that asks for it has.
const ASKED_FOR: Flags = Flags::SCATTERED.union(Flags::RESERVED).union(Flags::AWAITED);
/// The flags of a slot's two places for references to regions.
pub(super) const REGIONS: [Flags; 2] = [Flags::IN_REGION, Flags::IN_SECOND_REGION];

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
            let (tag, qp, head, outcome) = (slot.tag, slot.owner, slot.head, slot.outcome);
            let (mut len, mut failed) = (slot.sge.len() as usize, false);
            let bufs = self.slab.release(at);
            // With this last, the compiler sees that a usual request has succeeded, and drops the
            // caller's test for that. It saves 4 instructions.
            if head.flags.intersects(UNUSUAL) && !self.release_shared_uses(at, head.flags) {
                (len, failed) = self.release_uses(at);
            }
            Done { tag, qp, head, failed, len, outcome, bufs: ManuallyDrop::into_inner(bufs) }
        }
    }

    /// Lets go of a request's regions and peer, if that is all there is to do and drops none of them.
    /// Otherwise it changes nothing, and returns false.
    ///
    /// # Safety
    /// The slot has just been released, and has these flags.
    #[inline(always)]
    unsafe fn release_shared_uses(&mut self, at: SlotRef, flags: Flags) -> bool {
        // SAFETY: the caller's promise. The flags say which references the slot holds, and those are to
        // this worker's counts. They are leftovers once the slot is free.
        unsafe {
            let slot = at.get_mut();
            let is_shared = |index: usize| !slot.regions[index].assume_init_ref().is_orphaned();
            let mut release = |index: usize| {
                self.deferred.release_shared(slot.regions[index].assume_init_read());
            };
            if flags == REGIONS[0] && is_shared(0) {
                release(0);
                return true;
            }
            cold();
            let mut release_peer = || {
                let is_shared = Rc::strong_count(slot.peer.as_ref().unwrap_unchecked()) > 1;
                if is_shared {
                    let peer = slot.peer.take().unwrap_unchecked();
                    assert_unchecked(Rc::strong_count(&peer) > 1);
                }
                is_shared
            };
            if !flags.contains(Flags::ADDRESSED) {
                let both = flags == REGIONS[0] | REGIONS[1] && is_shared(0) && is_shared(1);
                return both.then(|| (0..2).for_each(release)).is_some();
            }
            if flags == Flags::ADDRESSED | REGIONS[0] && is_shared(0) {
                return release_peer().then(|| release(0)).is_some();
            }
            flags == Flags::ADDRESSED && release_peer()
        }
    }

    /// Lets go of a request's regions and peer, and returns its length and whether it failed.
    ///
    /// That can run a user's `Drop`. If it panics the request becomes the oldest finished one again.
    /// Each reference leaves the slot before it is released, so the next report goes on from there.
    ///
    /// # Safety
    /// The slot has just been taken off the ready list and released, and its buffers are not used if
    /// this panics.
    #[inline(never)]
    unsafe fn release_uses(&mut self, at: SlotRef) -> (usize, bool) {
        let unreport = Unreport(self, at);
        let table = &mut *unreport.0;
        // SAFETY: the caller's promise. The slot's references are to this worker's counts.
        unsafe {
            let slot = at.get_mut();
            let (flags, mut len) = (slot.head.flags, slot.sge.len() as usize);
            for (flag, region) in REGIONS.into_iter().zip(&slot.regions) {
                if flags.contains(flag) {
                    slot.head.flags -= flag;
                    table.deferred.release(region.assume_init_read());
                }
            }
            slot.head.flags -= Flags::ADDRESSED;
            drop(slot.peer.take());
            while let Some(region) = table.use_lists.pop(&mut slot.more_regions) {
                table.deferred.release(region);
            }
            if flags & (Flags::PAGES | Flags::FAILED) == Flags::PAGES {
                len = slot.operands[0] as usize;
            }
            if flags.intersects(ASKED_FOR) {
                table.release_scatter(slot);
                table.watch.note_report(slot.owner, slot.tag, flags);
                table.restore_reserved_entry(at);
            }
            if flags.contains(Flags::PARKED) {
                table.slab.discard_parked(at);
            }
            mem::forget(unreport);
            (len, flags.contains(Flags::FAILED))
        }
    }
}

/// Undoes the start of a report when it is dropped.
struct Unreport<'t, A>(&'t mut Requests<A>, SlotRef);

impl<A> Drop for Unreport<'_, A> {
    fn drop(&mut self) {
        // SAFETY: `release_uses` changes neither the slab nor the ready list before its last steps, which run no user code.
        unsafe {
            self.0.slab.restore(self.1);
            self.0.ready.restore_first(self.1);
        }
    }
}
