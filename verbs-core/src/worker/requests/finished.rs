//! Writing down what a completion has said of a request.

use std::marker::PhantomData;

use super::receipt::Receipt;
use super::slab::{Slot, SlotRef};
use super::work_queue::QueueRef;
use crate::device::Gid;
use crate::memory::{Bufs, Region};
use crate::qp::PeerName;
use crate::worker::event::Failure;
use crate::worker::id::Id;
use crate::worker::limits::{GRH_LEN, Limits};
use crate::worker::outcome::{Flags, Notes, Outcome};
use crate::worker::recv_marker::RecvMarker;
use crate::worker::work_completion::WorkCompletion;

/// # Safety
/// The slot is finished, or has no buffers.
pub(super) unsafe fn fail(slot: &mut Slot, Failure { status, vendor_err, cause }: Failure) {
    // SAFETY: the caller's promise.
    unsafe { slot.unmark() };
    slot.head.flags |= Flags::FAILED;
    slot.head.notes &= Notes::WRITTEN;
    slot.set_len(0);
    slot.outcome = Outcome { status, vendor_err, cause, ..Outcome::default() };
    if let Some(PeerName { qp_num, lid, gid }) = slot.peer_name() {
        slot.head.notes |= Notes::NAMED_PEER;
        (slot.outcome.src_qp, slot.outcome.slid, slot.outcome.sgid) = (qp_num, lid, gid);
    }
}

/// A request that the device is done with, while its report is written. It borrows the table.
pub(in crate::worker) struct Finished<'t>(pub(super) SlotRef, pub(super) PhantomData<&'t mut Slot>);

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
    fn limits(&self) -> &Limits {
        // SAFETY: the slot has a request, and the table is borrowed.
        unsafe { QueueRef::of(self.0).get() }.limits()
    }

    #[inline]
    fn bufs(&mut self) -> &mut Bufs {
        // SAFETY: the request is finished.
        unsafe { self.slot_mut().bufs() }
    }

    /// [`Receipt::fill_to`] for any receive but that of one buffer.
    #[cold]
    #[inline(never)]
    fn fill_list_to(at: SlotRef, len: u32) -> bool {
        // SAFETY: a `Finished` has the slot, so the table is borrowed exclusively and the request is finished.
        unsafe {
            let slot = at.get_mut();
            let Some(list) = slot.scatter() else { return slot.bufs().fill_to(len) };
            if slot.head.notes.contains(Notes::MARKED) {
                // A region's bytes beyond a short message are the user's.
                let replaced = slot.operands[0].to_ne_bytes();
                list.write(len as usize, replaced.get(len as usize..).unwrap_or_default());
            }
            list.in_bufs(len).is_some_and(|len| slot.bufs().fill_to(len))
        }
    }

    /// [`Receipt::fill_with`] for the same.
    #[cold]
    #[inline(never)]
    fn fill_list_with(at: SlotRef, payload: &[u8]) -> bool {
        // SAFETY: as in `fill_list_to`.
        unsafe {
            let Some(list) = at.get().scatter() else {
                return at.get_mut().bufs().fill_with(payload);
            };
            list.write(0, payload) && Self::fill_list_to(at, payload.len() as u32)
        }
    }

    /// The queue that its report names.
    #[inline]
    pub(in crate::worker) fn owner(&self) -> Id {
        self.slot().owner
    }

    pub(in crate::worker) fn peer_name(&self) -> Option<PeerName> {
        self.slot().peer_name()
    }

    /// Notes the completion's stamps, unless the request has failed.
    #[inline(never)]
    pub(in crate::worker) fn set_stamps(&mut self, wc: impl WorkCompletion) {
        let slot = self.slot_mut();
        let failed = slot.head.flags.contains(Flags::FAILED);
        let (clock, time) = if failed { (None, None) } else { wc.stamps() };
        slot.head.notes.set(Notes::TIMESTAMP, clock.is_some());
        slot.head.notes.set(Notes::WALL_CLOCK, time.is_some());
        (slot.outcome.timestamp, slot.outcome.wall_clock) = (clock.unwrap_or(0), time.unwrap_or(0));
    }

    pub(in crate::worker) fn fail(&mut self, failure: Failure) {
        // SAFETY: the request is finished.
        unsafe { fail(self.slot_mut(), failure) }
    }
}

impl Receipt for Finished<'_> {
    #[inline]
    fn has_origin(&self) -> bool {
        self.limits().has_origin
    }

    #[inline]
    fn is_of_srq(&self) -> bool {
        self.limits().caps.is_none()
    }

    #[inline]
    fn has_grh(&self) -> bool {
        self.limits().has_grh
    }

    #[inline]
    fn wants_sender(&self) -> bool {
        true
    }

    #[inline]
    fn set_owner(&mut self, owner: Id) {
        self.slot_mut().owner = owner;
    }

    #[inline]
    fn set_len(&mut self, len: u32) {
        self.slot_mut().set_len(len);
    }

    #[inline]
    fn set_imm(&mut self, imm: u32) {
        let slot = self.slot_mut();
        (slot.head.notes, slot.outcome.imm) = (slot.head.notes | Notes::IMM, imm);
    }

    #[inline]
    fn set_written(&mut self) {
        let slot = self.slot_mut();
        // SAFETY: the request is finished.
        unsafe { slot.unmark() };
        slot.head.notes |= Notes::WRITTEN;
    }

    #[inline]
    fn set_sender(&mut self, source: (u32, u16)) {
        let Slot { head, outcome, .. } = self.slot_mut();
        (head.notes, (outcome.src_qp, outcome.slid)) = (head.notes | Notes::SENDER, source);
    }

    #[inline]
    fn set_sender_gid(&mut self, sgid: Gid) {
        let Slot { head, outcome, .. } = self.slot_mut();
        (head.notes, outcome.sgid) = (head.notes | Notes::SENDER_GID, sgid);
    }

    #[inline]
    fn fill_to(&mut self, len: u32) -> bool {
        if !self.slot().head.flags.contains(Flags::ONE_BUF) {
            return Self::fill_list_to(self.0, len);
        }
        // SAFETY: the flag says that there is a buffer.
        unsafe { self.bufs().first_mut().unwrap_unchecked() }.try_fill_to(len)
    }

    #[inline]
    fn fill_with(&mut self, payload: &[u8]) -> bool {
        if !self.slot().head.flags.contains(Flags::ONE_BUF) {
            return Self::fill_list_with(self.0, payload);
        }
        // SAFETY: the flag says that there is a buffer.
        let buf = unsafe { self.bufs().first_mut().unwrap_unchecked() };
        buf.try_fill_to(payload.len() as u32).then(|| buf.copy_from_slice(payload)).is_some()
    }

    fn shows_write(&mut self, marker: RecvMarker, wr_id: u64, len: u32) -> bool {
        // SAFETY: the table is borrowed exclusively, and the request is finished.
        let scattered = unsafe { self.slot().scatter().map(|it| (it.start(), it.capacity())) };
        if let Some((start, capacity)) = scattered {
            return marker.shows_write(wr_id, (start.into_iter(), capacity), len);
        }
        let capacity = self.bufs().iter().map(|buf| buf.capacity()).sum();
        let start = self.bufs().capacities_mut().flatten().map(|byte| *byte);
        marker.shows_write(wr_id, (start, capacity), len)
    }

    fn grh(&mut self, grhs: Option<&Region>) -> Option<[u8; GRH_LEN]> {
        let mut grh = [0; GRH_LEN];
        grhs?.read(self.slot().index() * GRH_LEN, &mut grh).ok().map(|()| grh)
    }
}
