//! From free to posted: checking a receive, and giving it a slot. Receives are never staged.

use std::mem::ManuallyDrop;

use super::Requests;
use super::lists::SlotList;
use super::scatter::Scatter;
use super::slab::{SlotRef, State};
use super::work_queue::{QueueRef, WorkQueue};
use crate::memory::Bufs;
use crate::qp::Sge;
use crate::sys::ibv_recv_wr;
use crate::worker::id::Id;
use crate::worker::limits::Needs;
use crate::worker::opcode::Opcode;
use crate::worker::outcome::{Awaits, Flags, Head, Notes};
use crate::worker::recv_marker::RecvMarker;
use crate::worker::refusal::Why;

/// A receive that counts as posted, and that the back end has yet to give to the device.
///
/// It is good only for the table that returned it, and only until that is next changed.
#[derive(Clone, Copy)]
pub(in crate::worker) struct NewRecv {
    queue: QueueRef,
    pub(super) slot: SlotRef,
}

impl NewRecv {
    #[inline(always)]
    pub(in crate::worker) fn queue(self) -> QueueRef {
        self.queue
    }

    /// Its id, and the whole of its first buffer.
    ///
    /// # Safety
    /// The receive is still good.
    #[inline(always)]
    pub(in crate::worker) unsafe fn simple(self) -> (u64, Sge) {
        // SAFETY: the caller's promise, and a receive has a buffer.
        unsafe {
            let slot = self.slot.get_mut();
            (slot.wr_id(), slot.bufs().iter().next().unwrap_unchecked().whole())
        }
    }

    /// [`Self::simple`], as a library takes it.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(in crate::worker) unsafe fn simple_as_raw(self) -> *mut ibv_recv_wr {
        // SAFETY: the caller's promise.
        unsafe {
            let slot = self.slot.get_mut();
            let buf = slot.bufs().first_mut().unwrap_unchecked();
            let (sge, capacity) = (buf.sge(), buf.capacity() as u32);
            (slot.recv_wr.wr_id, slot.sge) = (slot.wr_id(), sge);
            slot.set_len(capacity);
            &raw mut slot.recv_wr
        }
    }
}

/// What a back end needs to post a [`NewRecv`].
pub(in crate::worker) struct RecvToPost<'t, A> {
    pub(in crate::worker) queue: &'t WorkQueue,
    pub(in crate::worker) attached: &'t A,
    pub(in crate::worker) wr_id: u64,
    /// A number that no other outstanding request has, from 1 up to the table's capacity.
    pub(in crate::worker) slot_index: usize,
    pub(in crate::worker) bufs: &'t Bufs,
    /// All its memory, unless that is only the buffers.
    pub(in crate::worker) scatter: Option<&'t Scatter>,
}

impl<A> Requests<A> {
    /// Accepts a receive that is one buffer as it is, on a queue that has room. Any other is given
    /// back, for [`Self::accept_recv`].
    #[inline(always)]
    pub(in crate::worker) fn accept_simple_recv(
        &mut self,
        id: Id,
        bufs: Bufs,
        tag: u64,
    ) -> Result<NewRecv, Bufs> {
        if let Some(buf) = bufs.only()
            && let Some(queue) = self.queues.find_for_request(id)
            // SAFETY: the table is borrowed.
            && let work_queue = unsafe { queue.get() }
            && work_queue.limits().takes_simple_recv(buf)
            && buf.keys() == self.keys
            && work_queue.has_recv_room()
            && let Some(slot) = self.slab.take(State::Posted)
        {
            // SAFETY: the queue has room, and the slot has just been taken.
            return Ok(unsafe {
                self.enter_recv(NewRecv { queue, slot }, (id, Flags::ONE_BUF), bufs, tag)
            });
        }
        Err(bufs)
    }

    /// Checks a receive against the queue's limits and room, and accepts it.
    #[inline]
    pub(in crate::worker) fn accept_recv(
        &mut self,
        id: Id,
        bufs: Bufs,
        tag: u64,
    ) -> Result<NewRecv, (Why, Bufs)> {
        let (new, flags) =
            match self.check_bufs(id, &bufs).and_then(|sges| self.take_recv_slot(id, sges)) {
                Ok(taken) => taken,
                Err(why) => return Err((why, bufs)),
            };
        let known = if bufs.only().is_some() { Flags::ONE_BUF } else { Flags::empty() };
        // SAFETY: the queue has room, and the slot has just been taken.
        Ok(unsafe { self.enter_recv(new, (id, flags | known), bufs, tag) })
    }

    /// The queue, if it takes receives.
    #[inline]
    pub(super) fn recv_queue(&self, id: Id) -> Result<&WorkQueue, Why> {
        let queue = self.queue(id).ok_or(Why::UnknownQueue)?;
        match queue.limits().denied().contains(Needs::RECV) {
            true => Err(Why::Denied(Needs::RECV)),
            false => Ok(queue),
        }
    }

    /// Returns how many buffers there are.
    #[inline]
    fn check_bufs(&self, id: Id, bufs: &Bufs) -> Result<usize, Why> {
        self.recv_queue(id)?;
        match bufs.iter().try_fold(0, |count, buf| (buf.keys() == self.keys).then_some(count + 1)) {
            None => Err(Why::WrongDomain),
            Some(0) => Err(Why::NoBuffer),
            Some(count) => Ok(count),
        }
    }

    /// Takes a slot for a receive of that many SGEs, if its queue has room, and returns the flags that
    /// this gives it. [`Self::enter_recv`] must follow.
    #[inline]
    pub(super) fn take_recv_slot(&mut self, id: Id, sges: usize) -> Result<(NewRecv, Flags), Why> {
        let at = self.queues.find_for_request(id).ok_or(Why::UnknownQueue)?;
        // SAFETY: the table is borrowed.
        let queue = unsafe { at.get() };
        if sges > queue.limits().recv_sge as usize {
            return Err(Why::TooManySges(sges, queue.limits().recv_sge));
        }
        if !queue.has_recv_room() {
            return Err(Why::RecvQueueFull);
        }
        // SAFETY: the queue was found. If this frees an entry, there is a slot.
        let flags = unsafe { self.use_reserved_entry(at) } | self.watch.mark();
        self.slab.recall();
        let slot = self.slab.take(State::Posted).ok_or_else(|| self.why_no_slot())?;
        Ok((NewRecv { queue: at, slot }, flags))
    }

    /// # Safety
    /// The queue is `id`'s and has room, the slot has just been taken, and the flags are true of the buffers.
    #[inline(always)]
    pub(super) unsafe fn enter_recv(
        &mut self,
        new: NewRecv,
        (id, flags): (Id, Flags),
        bufs: Bufs,
        tag: u64,
    ) -> NewRecv {
        self.receives += 1;
        // SAFETY: the caller's promise.
        unsafe {
            let slot = new.slot.get_mut();
            (slot.tag, slot.owner) = (tag, id);
            slot.set_head(Head::new(Awaits::Recv, Opcode::Write, Flags::RECV | flags));
            slot.hold(bufs);
            new.queue.add_recv(new.slot);
        }
        new
    }

    /// Describes a new receive, after putting `marker` at its start.
    ///
    /// # Safety
    /// The receive is still good, and the device has not been given it.
    #[inline(always)]
    pub(in crate::worker) unsafe fn recv_to_post(
        &mut self,
        new: NewRecv,
        marker: Option<RecvMarker>,
    ) -> RecvToPost<'_, A> {
        // SAFETY: the caller's promise.
        unsafe {
            let slot = new.slot.get_mut();
            if let Some(marker) = marker.map(|marker| marker.bytes(slot.wr_id())) {
                slot.operands[0] = u64::from_ne_bytes(slot.swap_start(marker));
                slot.head.notes |= Notes::MARKED;
            }
            RecvToPost {
                queue: new.queue.get(),
                attached: self.queues.attached(new.queue),
                wr_id: slot.wr_id(),
                slot_index: slot.index(),
                scatter: slot.scatter().map(|list| &*list),
                bufs: slot.bufs(),
            }
        }
    }

    /// From posted to free: takes back a receive that was not posted after all.
    ///
    /// # Safety
    /// The receive is still good, and the device has not got it.
    pub(in crate::worker) unsafe fn cancel_recv(&mut self, new: NewRecv) -> Bufs {
        // SAFETY: the caller's promise.
        unsafe {
            self.finish_recv(new.slot);
            new.slot.get_mut().unmark();
            let bufs = ManuallyDrop::into_inner(self.slab.release(new.slot));
            self.restore_reserved_entry(new.slot);
            self.release_scatter(new.slot.get_mut());
            bufs
        }
    }

    /// # Safety
    /// The slot is a posted receive of the slab.
    #[inline(always)]
    pub(super) unsafe fn finish_recv(&mut self, at: SlotRef) {
        self.receives -= 1;
        // SAFETY: the caller's promise.
        unsafe {
            let slot = at.get_mut();
            slot.transition(State::Posted, State::Finished);
            slot.head.awaits = Awaits::Nothing;
            QueueRef::of(at).remove_recv(at);
        }
    }

    /// Whether `wr_id` is that of a posted receive that is not parked.
    pub(in crate::worker) fn awaits_recv(&mut self, wr_id: u64) -> bool {
        // SAFETY: the table is borrowed.
        self.slab.find(wr_id).is_some_and(|at| unsafe { at.get() }.head.awaits == Awaits::Recv)
    }

    /// The `wr_id`s of a queue's receives, oldest first.
    pub(in crate::worker) fn oldest_recvs(&self, id: Id) -> impl Iterator<Item = u64> {
        // SAFETY: a queue that is found is not vacant, and the table is borrowed for the iterator's life.
        unsafe {
            let all = self.queues.find(id).and_then(|queue| queue.all_recvs());
            SlotList::iter(all).map(|slot| slot.get().wr_id())
        }
    }

    /// Changes how many receives a queue accepts.
    ///
    /// # Safety
    /// The queue has room for that many, or refuses those that it has no room for.
    pub(in crate::worker) unsafe fn set_recv_depth(&mut self, id: Id, depth: u32) {
        let Some(at) = self.queues.find(id) else { return };
        // SAFETY: the table is borrowed exclusively.
        let queue = unsafe { at.get_mut() };
        self.depth -= queue.depth();
        queue.set_recv_depth(depth);
        self.depth += queue.depth();
        self.slab.grow_to(self.depth);
    }

    /// Parks a queue's oldest receive: it stays posted, but gives up its slot and its room. That is
    /// for a queue that is known to have lost a receive, though not which.
    ///
    /// # Safety
    /// At least as many of the table's receives will never complete as are parked, this one included.
    /// Otherwise the CQ could overrun.
    pub(in crate::worker) unsafe fn park_oldest_recv(&mut self, id: Id) {
        let Some(queue) = self.queues.find(id) else { return };
        // SAFETY: the table is borrowed exclusively, and a queue that is found is not vacant. The
        // receive is on that queue's list.
        unsafe {
            let Some(oldest) = queue.all_recvs().map(|all| all.first) else { return };
            queue.remove_recv(oldest);
            self.receives -= 1;
            let parked = self.slab.park(oldest);
            self.restore_reserved_entry(parked);
            self.ever_parked += 1;
            parked.get_mut().sequence = self.ever_parked;
            self.parked.insert(parked.get().wr_id(), parked);
        }
    }
}
