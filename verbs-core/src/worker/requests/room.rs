//! Room in the CQ: counting it, and keeping some for the receives of one queue.
//!
//! **Invariant.** The slab has reserved one entry for each that a queue keeps and has no receive in.

use super::Requests;
use super::lists::SlotList;
use super::slab::SlotRef;
use super::work_queue::QueueRef;
use crate::worker::id::Id;
use crate::worker::outcome::Flags;
use crate::worker::refusal::Why;

/// The entries of the CQ that only one queue's receives can have.
#[derive(Clone, Copy, Default)]
pub(super) struct Reservation {
    total: u32,
    unused: u32,
}

impl<A> Requests<A> {
    /// How many requests could get a slot now, counted up to `most`.
    pub(in crate::worker) fn free_slots(&self, most: usize) -> usize {
        self.slab.count_free(most)
    }

    /// How many entries of the CQ are neither in use nor reserved.
    pub(in crate::worker) fn cq_room(&self) -> usize {
        self.free_slots(usize::MAX) + (self.slab.limit() - self.slab.len())
    }

    /// How many receives a queue has places and slots for, counted up to `most`.
    pub(in crate::worker) fn recv_room(&self, id: Id, most: usize) -> usize {
        let Ok(queue) = self.recv_queue(id) else { return 0 };
        let most = most.min(queue.recv_places());
        let own = most.min(queue.reservation.unused as usize);
        own + self.free_slots(most - own)
    }

    /// Reserves `count` entries for receives, or else returns how many there are.
    fn reserve_entries(&mut self, count: usize) -> Result<(), usize> {
        let mut granted = self.slab.reserve(count);
        // The unreported requests of closed queues may have the slots that were made for this one.
        self.slab.grow_to(self.slab.len() + count - granted);
        granted += self.slab.reserve(count - granted);
        if granted < count {
            self.slab.unreserve(granted);
            return Err(granted);
        }
        self.receives += count;
        Ok(())
    }

    /// Keeps `count` entries for a queue's receives, those that are posted included, in place of any that
    /// it had. Nothing changes if there are too few.
    pub(in crate::worker) fn reserve_receives(&mut self, id: Id, count: u32) -> Result<(), Why> {
        let queue = self.recv_queue(id)?;
        if count > queue.limits().recv_depth {
            return Err(Why::BeyondRecvDepth(count));
        }
        let (had, posted) = (queue.reservation.unused, queue.recvs_outstanding() as u32);
        let unused = count.saturating_sub(posted);
        let more = unused.saturating_sub(had) as usize;
        self.reserve_entries(more).map_err(|free| Why::CannotReserve(more, free))?;
        self.unreserve_entries(had.saturating_sub(unused));
        let at = self.queues.find(id).ok_or(Why::UnknownQueue)?;
        // SAFETY: the table is borrowed exclusively, and a queue that is found is not vacant.
        unsafe {
            for (nth, slot) in SlotList::iter(at.all_recvs()).enumerate() {
                slot.get_mut().head.flags.set(Flags::RESERVED, nth < count as usize);
            }
            let queue = at.get_mut();
            queue.reservation = Reservation { total: count, unused };
            queue.limits.simple_recvs_from(u32::MAX);
        }
        self.watch.note_change(id);
        Ok(())
    }

    fn unreserve_entries(&mut self, count: u32) {
        self.slab.unreserve(count as usize);
        self.receives -= count as usize;
    }

    /// Frees one of the entries that a queue keeps, if it has one, for a receive that takes a slot next.
    /// Returns that receive's flag.
    ///
    /// # Safety
    /// The queue is this table's.
    pub(super) unsafe fn use_reserved_entry(&mut self, at: QueueRef) -> Flags {
        // SAFETY: the caller's promise, and the table is borrowed exclusively.
        let kept = &mut unsafe { at.get_mut() }.reservation;
        if kept.unused == 0 {
            return Flags::empty();
        }
        kept.unused -= 1;
        self.unreserve_entries(1);
        Flags::RESERVED
    }

    /// Gives a receive's entry back to its queue, if it came from there. A queue that has taken the place
    /// of that one gets no more than it keeps.
    ///
    /// # Safety
    /// The slot is this table's, and has had a request.
    pub(super) unsafe fn restore_reserved_entry(&mut self, at: SlotRef) {
        // SAFETY: the caller's promise, and the table is borrowed exclusively.
        let (queue, flags) = unsafe { (QueueRef::of(at), &mut at.get_mut().head.flags) };
        if !flags.contains(Flags::RESERVED) {
            return;
        }
        *flags -= Flags::RESERVED;
        // SAFETY: as above.
        let kept = &mut unsafe { queue.get_mut() }.reservation;
        if kept.unused < kept.total && self.slab.reserve(1) == 1 {
            kept.unused += 1;
            self.receives += 1;
        }
    }

    /// Reserves `count` entries for a queue's ring, in place of those that the queue keeps, or else returns
    /// how many there are.
    ///
    /// # Safety
    /// The queue is this table's.
    pub(super) unsafe fn reserve_for_ring(
        &mut self,
        at: QueueRef,
        count: usize,
    ) -> Result<(), usize> {
        // SAFETY: the caller's promise, and the table is borrowed exclusively.
        unsafe {
            let reused = count.min(at.get().reservation.unused as usize);
            self.reserve_entries(count - reused).map_err(|free| free + reused)?;
            at.get_mut().reservation.unused -= reused as u32;
            self.end_reservation(at);
        }
        Ok(())
    }

    /// Frees the entries that a queue keeps.
    ///
    /// # Safety
    /// The queue is this table's.
    pub(super) unsafe fn end_reservation(&mut self, at: QueueRef) {
        // SAFETY: the caller's promise, and the table is borrowed exclusively.
        let kept = std::mem::take(&mut unsafe { at.get_mut() }.reservation);
        self.unreserve_entries(kept.unused);
    }
}
