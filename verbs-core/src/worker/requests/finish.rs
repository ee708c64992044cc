//! From posted to finished: by a completion, or with proof that the queue is gone.
//!
//! A completion counts only if its `wr_id` is that of a request that is posted now. Anything else
//! (unsolicited, stale, repeated or invented) finishes nothing.

use std::marker::PhantomData;

use super::lists::{QueueRef, SlotList};
use super::slab::{Slot, SlotRef, State};
use super::{ReadyRef, Requests};
use crate::cq::WcStatus;
use crate::device::Gid;
use crate::memory::Bufs;
use crate::worker::event::Failure;
use crate::worker::id::Id;
use crate::worker::limits::Limits;
use crate::worker::outcome::{Awaits, Flags, Notes, Outcome};

/// Requests that one completion has finished, and that are on no list yet. The last is the one that
/// the completion names. It is good only for the table that returned it.
#[must_use = "the requests are lost unless they are made ready"]
pub(in crate::worker) struct Batch(SlotList);

/// What a completion matched.
pub(in crate::worker) enum Matched {
    Recv(Batch),
    Sends(Batch),
    /// The latest request of a slot, which is finished already.
    Repeat,
    Nothing,
}

/// Proof that the device will never again touch the memory of a queue's requests.
pub(in crate::worker) struct Destroyed(Id);

impl Destroyed {
    /// # Safety
    /// The queue has been destroyed, and the destroy succeeded.
    pub(in crate::worker) unsafe fn new(queue: Id) -> Self {
        Self(queue)
    }
}

impl<A> Requests<A> {
    /// Finishes the send that `wr_id` names, if it does, and with `ORDERED` all before it on its queue.
    ///
    /// # Safety
    /// The device has given a completion with this id, which is not that of a staged send, and is done
    /// with those requests. `ORDERED` is the same in all calls on one table.
    #[inline(always)]
    pub(in crate::worker) unsafe fn complete_send<const ORDERED: bool>(
        &mut self,
        wr_id: u64,
    ) -> Option<Batch> {
        let at = self.slab.find(wr_id)?;
        // SAFETY: the caller's promise.
        unsafe { self.finish_sends::<ORDERED>(at) }
    }

    /// # Safety
    /// As for [`Self::complete_send`], of the slot's `wr_id`.
    #[inline(always)]
    unsafe fn finish_sends<const ORDERED: bool>(&mut self, at: SlotRef) -> Option<Batch> {
        // SAFETY: the caller's promise. A slot that awaits a completion has its queue set.
        unsafe {
            if at.get().head.awaits != Awaits::Send {
                return None;
            }
            if ORDERED {
                // The requests before it had no completion of their own, so they succeeded.
                return QueueRef::of(at).finish_sends_up_to(at).map(Batch);
            }
            at.get_mut().head.awaits = Awaits::Nothing;
            QueueRef::of(at).finish_send(at);
            Some(Batch(SlotList::of(at)))
        }
    }

    /// [`Self::complete_send`] for a completion that may be a receive's.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(in crate::worker) unsafe fn complete<const ORDERED: bool>(
        &mut self,
        wr_id: u64,
    ) -> Matched {
        let Some(at) = self.slab.find(wr_id) else { return Matched::Nothing };
        // SAFETY: the caller's promise.
        unsafe {
            if at.get().head.awaits == Awaits::Recv {
                self.finish_recv(at);
                return Matched::Recv(Batch(SlotList::of(at)));
            }
            self.finish_sends::<ORDERED>(at).map_or(Matched::Repeat, Matched::Sends)
        }
    }

    /// Finishes the [parked](Self::park_oldest_recv) receive that `wr_id` names, if it does.
    ///
    /// # Safety
    /// The device has given a completion with this id.
    pub(in crate::worker) unsafe fn complete_parked(&mut self, wr_id: u64) -> Option<Batch> {
        let at = self.parked.remove(&wr_id)?;
        // SAFETY: the table is borrowed exclusively.
        unsafe { at.get_mut() }.transition(State::Posted, State::Finished);
        Some(Batch(SlotList::of(at)))
    }

    /// The request that a batch's completion names.
    ///
    /// # Safety
    /// The batch is this table's.
    #[inline(always)]
    pub(in crate::worker) unsafe fn finished(&mut self, batch: &Batch) -> Finished<'_> {
        Finished(batch.0.last, PhantomData)
    }

    /// Queues a batch for its reports.
    ///
    /// # Safety
    /// The batch is this table's.
    #[inline(always)]
    pub(in crate::worker) unsafe fn make_ready(&mut self, batch: Batch) {
        // SAFETY: the caller's promise.
        unsafe { self.ready.append(batch.0) }
    }

    /// [`Self::make_ready`], which returns the oldest finished request.
    ///
    /// # Safety
    /// As for that. Nothing is ready, and the result is reported at once.
    #[inline(always)]
    pub(in crate::worker) unsafe fn make_first_ready(&mut self, batch: Batch) -> ReadyRef {
        // SAFETY: the caller's promise.
        ReadyRef(unsafe { self.ready.start_with(batch.0) })
    }

    /// Stops a queue, finishes all its requests as flushed, and returns how many there were. Without
    /// proof that it is destroyed their buffers, regions and peers are leaked, since the device may use
    /// them for ever. `cause` is the status that made the queue fail.
    ///
    /// Sends that are staged, on any queue, count as posted from here on, though no back end has seen them.
    pub(in crate::worker) fn reclaim(
        &mut self,
        id: Id,
        proof: Option<Destroyed>,
        cause: WcStatus,
    ) -> usize {
        let Some(queue) = self.queues.find(id) else { return 0 };
        let proof = proof.filter(|proof| proof.0 == id);
        self.stop(id);
        // SAFETY: the table is borrowed exclusively. With proof the device is done with the requests,
        // and without it they keep nothing that a report could release.
        unsafe {
            while let Some(staged) = self.queues.next_staged() {
                self.queues.commit(staged);
            }
            let (is_srq, mut count) = (queue.get().limits().caps.is_none(), 0);
            self.receives -= queue.get().recvs_outstanding();
            let mut parked = Vec::new();
            if is_srq && !self.parked.is_empty() {
                parked.extend(self.parked.extract_if(|_, at| at.get().owner == id));
            }
            parked.sort_by_key(|(_, at)| at.get().sequence);
            let parked = parked.into_iter().map(|(_, at)| Some(SlotList::of(at)));
            for mut left in parked.chain(queue.take_all()) {
                while let Some(list) = left {
                    (left, count) = (list.rest(), count + 1);
                    let slot = list.first.get_mut();
                    slot.transition(State::Posted, State::Finished);
                    slot.head.awaits = Awaits::Nothing;
                    if is_srq {
                        slot.owner = Id::NONE;
                    }
                    if proof.is_none() {
                        self.abandon(slot);
                    }
                    fail(slot, Failure { status: WcStatus::WR_FLUSH_ERR, vendor_err: 0, cause });
                    self.ready.append(SlotList::of(list.first));
                }
            }
            if let (Some(peer), Some(_)) = (queue.get_mut().own_peer_ref.take(), proof) {
                self.peers.release(peer);
            }
            count
        }
    }

    /// Leaks what a request holds.
    fn abandon(&mut self, slot: &mut Slot) {
        slot.hold(Bufs::new());
        (slot.region, slot.peer) = (None, None);
        while self.use_lists.pop(&mut slot.more_regions).is_some() {}
    }
}

/// # Safety
/// The slot is finished.
unsafe fn fail(slot: &mut Slot, Failure { status, vendor_err, cause }: Failure) {
    // SAFETY: the caller's promise.
    unsafe { slot.unmark() };
    slot.head.flags |= Flags::FAILED;
    slot.head.notes &= Notes::WRITTEN;
    slot.set_len(0);
    slot.outcome = Outcome { status, vendor_err, cause, ..Outcome::default() };
}

/// A request that the device is done with, while its report is written. It borrows the table.
pub(in crate::worker) struct Finished<'t>(SlotRef, PhantomData<&'t mut Slot>);

impl Finished<'_> {
    #[inline]
    fn slot(&self) -> &Slot {
        // SAFETY: the table is borrowed.
        unsafe { self.0.get() }
    }

    #[inline]
    fn slot_mut(&mut self) -> &mut Slot {
        // SAFETY: the table is borrowed exclusively, and so is `self`.
        unsafe { self.0.get_mut() }
    }

    /// The limits of the queue that it was posted to.
    #[inline]
    pub(in crate::worker) fn limits(&self) -> &Limits {
        // SAFETY: the slot has a request, and the table is borrowed.
        unsafe { QueueRef::of(self.0).get() }.limits()
    }

    /// The number that [`RecvToPost`](super::RecvToPost) had.
    #[inline]
    pub(in crate::worker) fn slot_index(&self) -> usize {
        self.slot().index()
    }

    /// The queue that its report names.
    #[inline]
    pub(in crate::worker) fn owner(&self) -> Id {
        self.slot().owner
    }

    #[inline]
    pub(in crate::worker) fn set_owner(&mut self, owner: Id) {
        self.slot_mut().owner = owner;
    }

    #[inline]
    pub(in crate::worker) fn bufs(&mut self) -> &mut Bufs {
        // SAFETY: the request is finished.
        unsafe { self.slot_mut().bufs() }
    }

    #[inline]
    pub(in crate::worker) fn set_len(&mut self, len: u32) {
        self.slot_mut().set_len(len);
    }

    #[inline]
    pub(in crate::worker) fn set_imm(&mut self, imm: u32) {
        let slot = self.slot_mut();
        (slot.head.notes, slot.outcome.imm) = (slot.head.notes | Notes::IMM, imm);
    }

    /// Notes that a write with an immediate value used up the receive.
    #[inline]
    pub(in crate::worker) fn set_written(&mut self) {
        let slot = self.slot_mut();
        // SAFETY: the request is finished.
        unsafe { slot.unmark() };
        slot.head.notes |= Notes::WRITTEN;
    }

    #[inline]
    pub(in crate::worker) fn set_sender(&mut self, source: (u32, u16)) {
        let Slot { head, outcome, .. } = self.slot_mut();
        (head.notes, (outcome.src_qp, outcome.slid)) = (head.notes | Notes::SENDER, source);
    }

    #[inline]
    pub(in crate::worker) fn set_sender_gid(&mut self, sgid: Gid) {
        let Slot { head, outcome, .. } = self.slot_mut();
        (head.notes, outcome.sgid) = (head.notes | Notes::SENDER_GID, sgid);
    }

    /// Notes the device's clock, and the time of day in nanoseconds.
    pub(in crate::worker) fn set_stamps(&mut self, (clock, time): (Option<u64>, Option<u64>)) {
        let slot = self.slot_mut();
        slot.head.notes.set(Notes::TIMESTAMP, clock.is_some());
        slot.head.notes.set(Notes::WALL_CLOCK, time.is_some());
        (slot.outcome.timestamp, slot.outcome.wall_clock) = (clock.unwrap_or(0), time.unwrap_or(0));
    }

    pub(in crate::worker) fn fail(&mut self, failure: Failure) {
        // SAFETY: the request is finished.
        unsafe { fail(self.slot_mut(), failure) }
    }
}
