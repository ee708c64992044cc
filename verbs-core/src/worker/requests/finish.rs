//! From posted to finished: by a completion, or with proof that the queue is gone.
//!
//! A completion counts only if its `wr_id` is that of a request that is posted now. Anything else
//! (unsolicited, stale, repeated or invented) finishes nothing. The pages of a request share its id
//! and are counted, so for those the device is trusted to give each completion once.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use super::finished::{Finished, fail};
use super::lists::SlotList;
use super::report::REGIONS;
use super::send_request::PeerAddress;
use super::slab::{Slot, SlotRef, State};
use super::transfers::Transfer;
use super::work_queue::QueueRef;
use super::{ReadyRef, Requests};
use crate::cq::WcStatus;
use crate::memory::Bufs;
use crate::worker::event::Failure;
use crate::worker::id::Id;
use crate::worker::outcome::{Awaits, Flags};

/// Requests that one completion has finished, and that are on no list yet. The last is the one that
/// the completion names. It is good only for the table that returned it.
#[must_use = "the requests are lost unless they are made ready"]
pub(in crate::worker) struct Batch(SlotList);

impl Batch {
    #[inline]
    pub(super) fn of(slot: SlotRef) -> Self {
        Self(SlotList::of(slot))
    }
}

/// What a completion matched.
pub(in crate::worker) enum Matched {
    Recv(Batch),
    Sends(Batch),
    /// A signalled page, which is not counted yet.
    Page(Transfer),
    /// The latest request of a slot, which is finished already.
    Repeat,
    Nothing,
}

/// What is left to do about a successful completion.
pub(in crate::worker) enum Left {
    Nothing,
    /// This receive is finished, and its completion must be read.
    Recv(Batch),
    /// Its id is not that of a slot.
    Unknown,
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

    /// [`Self::complete`] for a successful completion, which makes sends and pages ready itself.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(in crate::worker) unsafe fn complete_well<const ORDERED: bool>(
        &mut self,
        wr_id: u64,
    ) -> Left {
        let Some(at) = self.slab.find(wr_id) else { return Left::Unknown };
        // SAFETY: the caller's promise.
        unsafe {
            if at.get().head.awaits == Awaits::Recv {
                self.finish_recv(at);
                return Left::Recv(Batch::of(at));
            }
            self.count_sent::<ORDERED>(at);
        }
        Left::Nothing
    }

    /// [`Self::complete_well`] for a completion of a send queue.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(in crate::worker) unsafe fn complete_sent<const ORDERED: bool>(&mut self, wr_id: u64) {
        if let Some(at) = self.slab.find(wr_id) {
            // SAFETY: the caller's promise.
            unsafe { self.count_sent::<ORDERED>(at) };
        }
    }

    /// # Safety
    /// As for [`Self::complete_well`], of the slot's `wr_id`.
    #[inline(always)]
    unsafe fn count_sent<const ORDERED: bool>(&mut self, at: SlotRef) {
        // SAFETY: the caller's promise, and the batch is fresh.
        unsafe {
            let awaits = at.get().head.awaits;
            if awaits.is(Awaits::Send) {
                if let Some(batch) = self.finish_sends::<ORDERED>(at) {
                    self.make_ready(batch);
                }
            } else if awaits.is(Awaits::Pages) && self.count_page(Transfer(at)) {
                self.complete_step_well(Transfer(at), ORDERED);
            }
        }
    }

    /// Finishes the receive that `wr_id` names, if it does and that is not parked.
    ///
    /// # Safety
    /// The device has given a completion with this id.
    #[inline(always)]
    pub(in crate::worker) unsafe fn complete_recv(&mut self, wr_id: u64) -> Option<Batch> {
        let at = self.slab.find(wr_id)?;
        // SAFETY: the caller's promise.
        unsafe {
            if at.get().head.awaits != Awaits::Recv {
                return None;
            }
            self.finish_recv(at);
        }
        Some(Batch::of(at))
    }

    /// # Safety
    /// As for [`Self::complete_send`], of the slot's `wr_id`.
    #[inline(always)]
    unsafe fn finish_sends<const ORDERED: bool>(&mut self, at: SlotRef) -> Option<Batch> {
        // SAFETY: the caller's promise. A slot that awaits a completion has its queue set.
        unsafe {
            if !at.get().head.awaits.is(Awaits::Send) {
                return None;
            }
            if ORDERED {
                // The requests before it had no completion of their own, so they succeeded.
                return QueueRef::of(at).finish_sends_up_to(at).map(Batch);
            }
            at.get_mut().head.awaits = Awaits::Nothing;
            QueueRef::of(at).finish_send(at);
            Some(Batch::of(at))
        }
    }

    /// [`Self::complete_send`] for a completion that may be a receive's or a page's.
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
            match at.get().head.awaits {
                Awaits::Recv => {
                    self.finish_recv(at);
                    Matched::Recv(Batch::of(at))
                }
                Awaits::Pages => Matched::Page(Transfer(at)),
                _ => self.finish_sends::<ORDERED>(at).map_or(Matched::Repeat, Matched::Sends),
            }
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
        Some(Batch::of(at))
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

    /// Stops a queue, finishes all its requests as flushed, and returns how many those and its ring's
    /// receives were. Without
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
            let is_srq = queue.get().limits().caps.is_none();
            let in_ring = self.end_ring(queue, proof.is_some());
            self.end_reservation(queue);
            self.receives -= queue.get().recvs_outstanding();
            let [sends, transfers, receives] = queue.take_all().map(|list| SlotList::iter(list));
            let mut oldest: Vec<_> = transfers.chain(sends).collect();
            if is_srq && !self.parked.is_empty() {
                oldest.extend(self.parked.extract_if(|_, at| at.get().owner == id).map(|it| it.1));
            }
            // Pages have the number of the send before them.
            oldest.sort_by_key(|at| (at.get().sequence, at.get().head.awaits == Awaits::Pages));
            let mut count = in_ring;
            for at in oldest.into_iter().chain(receives) {
                let slot = at.get_mut();
                slot.transition(State::Posted, State::Finished);
                if std::mem::replace(&mut slot.head.awaits, Awaits::Nothing) == Awaits::Pages {
                    self.slab.unreserve(slot.progress.reserved());
                    self.transfers -= 1;
                }
                if is_srq {
                    slot.owner = Id::NONE;
                }
                if proof.is_none() {
                    self.abandon(slot);
                }
                if !slot.head.flags.contains(Flags::FAILED) {
                    fail(slot, Failure { status: WcStatus::WR_FLUSH_ERR, vendor_err: 0, cause });
                }
                self.ready.append(SlotList::of(at));
                count += 1;
            }
            queue.get_mut().own_address = const { &PeerAddress::NONE };
            if proof.is_some() {
                drop(queue.get_mut().own_peer.take());
            }
            count
        }
    }

    /// Leaks what a request holds.
    fn abandon(&mut self, slot: &mut Slot) {
        slot.hold(Bufs::new());
        // SAFETY: the table is borrowed exclusively.
        unsafe { slot.scatter() }.into_iter().for_each(|list| list.abandon());
        slot.head.flags -= REGIONS[0] | REGIONS[1] | Flags::ADDRESSED | Flags::ONE_BUF;
        slot.peer = ManuallyDrop::new(None);
        while self.use_lists.pop(&mut slot.more_regions).is_some() {}
    }
}
