//! Slots: one for each request that a worker has accepted and not yet reported.
//!
//! There are at most as many as the CQ has entries, which is why it cannot overrun. A slot is
//! always on one list: the free list, a queue's, or the ready list. (A pending request of an
//! unordered queue is on none.)

use std::mem::MaybeUninit;
use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use super::id::Id;
use super::lanes::LaneRef;
use crate::cq::WcStatus;
use crate::device::Gid;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Bufs;
use crate::memory::tally::Pin;
use crate::qp::{Destination, Sge};

/// The opcodes of slots. Those of the send queue are the values of `enum ibv_wr_opcode`, and also
/// the positions of their bits in `SendOps`.
pub(super) mod opcode {
    pub const WRITE: u8 = 0;
    pub const WRITE_IMM: u8 = 1;
    pub const SEND: u8 = 2;
    pub const SEND_IMM: u8 = 3;
    pub const READ: u8 = 4;
    pub const COMPARE_SWAP: u8 = 5;
    pub const FETCH_ADD: u8 = 6;
    pub const RECV: u8 = 7;
    /// A receive that a write with an immediate value consumed.
    pub const RECV_WRITE: u8 = 8;
}

/// The kinds of request that a back end has a short way for. None has a fence or names a peer.
pub(super) mod plain {
    /// With one piece that is not empty, the bit at the position of the opcode is set.
    pub const fn of(opcode: u8) -> u8 {
        1 << opcode
    }

    pub const INLINE_SEND: u8 = 1 << 7;
}

bitflags::bitflags! {
    /// What a slot's fields hold. Fields without their flag hold leftovers.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Flags: u16 {
        /// It is a send, and no completion has come. Ordered queues count instead, and leave this set.
        const SENDING = 1;
        /// It is a receive, and no completion has come.
        const RECEIVING = 1 << 12;
        /// The data is in the staging area, at `sge.address`.
        const INLINE = 1 << 1;
        /// `sge.lkey` pieces are in the staging area, from `sge.address`, and their pins from
        /// `more_pins`.
        const LIST = 1 << 2;
        /// It names its own peer, in `to` and `peer_pin`.
        const ADDRESSED = 1 << 3;
        const FENCE = 1 << 4;
        const FAILED = 1 << 5;
        const IMM = 1 << 6;
        const SENDER = 1 << 7;
        const SENDER_GID = 1 << 8;
        const TIMESTAMP = 1 << 9;
        const WALL_CLOCK = 1 << 10;
        /// Its one piece is of a region, which `pin` holds.
        const PINNED = 1 << 11;
    }
}

/// What kind of request a slot holds. It is one word, so that a post sets it with one store.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(4))]
pub(super) struct Head {
    pub(super) opcode: u8,
    /// One of [`plain`], or 0.
    pub(super) plain: u8,
    pub(super) flags: Flags,
}

/// What a completion said, as far as the [`Flags`] vouch for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outcome {
    pub(super) imm: u32,
    pub(super) status: WcStatus,
    pub(super) vendor_err: u32,
    /// The first error of the request's queue pair, or `SUCCESS`.
    pub(super) cause: WcStatus,
    pub(super) src_qp: u32,
    pub(super) slid: u16,
    pub(super) sgid: Gid,
    pub(super) timestamp: u64,
    pub(super) wall_clock: u64,
}

impl Default for Outcome {
    fn default() -> Self {
        Self {
            imm: 0,
            status: WcStatus::SUCCESS,
            vendor_err: 0,
            cause: WcStatus::SUCCESS,
            src_qp: 0,
            slid: 0,
            sgid: Gid::default(),
            timestamp: 0,
            wall_clock: 0,
        }
    }
}

/// Which of two `u32`s is the low half of the `u64` that they make up.
const INDEX: usize = cfg!(target_endian = "big") as usize;

#[repr(C, align(64))]
pub(super) struct Slot {
    pub(super) next: Option<SlotRef>,
    /// The halves of its `wr_id`: its index, and a count of its uses, so that an old completion
    /// matches nothing.
    id: [u32; 2],
    pub(super) tag: u64,
    /// The queue that it was posted to. For a finished receive of an SRQ, the QP that took it.
    pub(super) owner: Id,
    pub(super) head: Head,
    pub(super) rkey: u32,
    /// The owner's lane. Every post sets it.
    pub(super) lane: Option<LaneRef>,
    /// The lane's `head` just after it was posted.
    pub(super) sequence: u64,
    /// Every post writes them, and only the report takes them out. After that they are leftovers.
    bufs: MaybeUninit<Bufs>,
    /// The one piece, or else the total length and an address in the staging area.
    pub(super) sge: Sge,
    pub(super) remote_address: u64,
    pub(super) pin: Option<Pin>,
    pub(super) more_pins: u32,
    pub(super) operands: [u64; 2],
    pub(super) peer_pin: Option<Pin>,
    pub(super) to: Destination,
    pub(super) outcome: Outcome,
}

impl Slot {
    #[inline]
    pub(super) fn index(&self) -> usize {
        self.id[INDEX] as usize
    }

    #[inline(always)]
    pub(super) fn wr_id(&self) -> u64 {
        // SAFETY: both types are 8 plain bytes.
        unsafe { std::mem::transmute(self.id) }
    }

    #[inline]
    pub(super) fn set_len(&mut self, len: u32) {
        self.sge = Sge::new(self.sge.address(), len, self.sge.lkey());
    }

    /// Gives the slot its request's buffers. Any that it had are leaked.
    #[inline]
    pub(super) fn hold(&mut self, bufs: Bufs) {
        self.bufs.write(bufs);
    }

    /// # Safety
    /// The slot has a request that has not been reported.
    #[inline]
    pub(super) unsafe fn bufs(&mut self) -> &mut Bufs {
        // SAFETY: the request's post wrote them.
        unsafe { self.bufs.assume_init_mut() }
    }

    /// # Safety
    /// As for [`Self::bufs`], and this is the report.
    #[inline]
    pub(super) unsafe fn take_bufs(&mut self) -> Bufs {
        // SAFETY: the request's post wrote them, and the next use of the field is the next post.
        unsafe { self.bufs.assume_init_read() }
    }
}

/// Points to a slot of one [`Slots`]. It never leaves the worker that has those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SlotRef(NonNull<Slot>);

// SAFETY: it is an index in all but form: only the `Slots` that it came from follows it.
unsafe impl Send for SlotRef {}

impl SlotRef {
    /// Points to the slot's `next`.
    #[inline(always)]
    pub(super) fn link(self) -> *mut Option<Self> {
        self.0.as_ptr().cast()
    }

    /// # Safety
    /// `link` came from [`Self::link`].
    #[inline(always)]
    pub(super) unsafe fn of_link(link: *mut Option<Self>) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(link.cast()) })
    }

    /// # Safety
    /// Its [`Slots`] are borrowed for `'a`.
    #[inline(always)]
    pub(super) unsafe fn get<'a>(self) -> &'a Slot {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_ref() }
    }
}

/// The slots of one worker. They never move, and no slice of them is ever formed.
pub(super) struct Slots {
    /// Its capacity is set once. Slot 0 is unused, so that the `wr_id` 0 matches nothing.
    all: Vec<Slot>,
    limit: usize,
    free: Option<SlotRef>,
}

impl Slots {
    /// Reserves address space for `limit` slots. Memory is touched only by [`Self::grow_to`].
    pub(super) fn new(limit: usize) -> Result<Self> {
        let mut all = Vec::new();
        all.try_reserve_exact(limit + 1).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("no memory to track {limit} requests"))
        })?;
        Ok(Self { all, limit, free: None })
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    /// Makes sure that there are `count` slots, or the limit.
    pub(super) fn grow_to(&mut self, count: usize) {
        for index in self.all.len()..=count.min(self.limit) {
            self.all.push(Slot {
                next: None,
                // Slot 0 gets an id that does not lead to it.
                id: std::array::from_fn(|half| if half == INDEX { index.max(1) as u32 } else { 0 }),
                tag: 0,
                owner: Id::NONE,
                head: Head::default(),
                lane: None,
                sequence: 0,
                bufs: MaybeUninit::uninit(),
                sge: Sge::default(),
                pin: None,
                remote_address: 0,
                rkey: 0,
                more_pins: 0,
                operands: [0; 2],
                peer_pin: None,
                to: Destination::NONE,
                outcome: Outcome::default(),
            });
            if let Some(slot) = self.at(index).filter(|_| index > 0) {
                self.release(slot);
            }
        }
    }

    #[inline]
    pub(super) fn at(&mut self, index: usize) -> Option<SlotRef> {
        // SAFETY: the index is within the vector, whose pointer is not null.
        (index < self.all.len())
            .then(|| SlotRef(unsafe { NonNull::new_unchecked(self.all.as_mut_ptr().add(index)) }))
    }

    /// The slot whose latest request has this id.
    #[inline]
    pub(super) fn find(&mut self, wr_id: u64) -> Option<SlotRef> {
        self.at(wr_id as u32 as usize).filter(|&slot| self[slot].wr_id() == wr_id)
    }

    /// The slot that [`Self::take`] takes next.
    #[inline]
    pub(super) fn next_free(&self) -> Option<SlotRef> {
        self.free
    }

    /// Takes `slot`, which [`Self::next_free`] returned, for a new request.
    #[inline]
    pub(super) fn take(&mut self, slot: SlotRef) -> &mut Slot {
        self.free = self[slot].next;
        let slot = &mut self[slot];
        slot.id[1 - INDEX] = slot.id[1 - INDEX].wrapping_add(1);
        slot
    }

    #[inline]
    pub(super) fn release(&mut self, slot: SlotRef) {
        self[slot].next = self.free.replace(slot);
    }
}

impl Index<SlotRef> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, slot: SlotRef) -> &Slot {
        // SAFETY: the reference came from `at`, slots never move, and `self` is borrowed.
        unsafe { slot.0.as_ref() }
    }
}

impl IndexMut<SlotRef> for Slots {
    #[inline]
    fn index_mut(&mut self, mut slot: SlotRef) -> &mut Slot {
        // SAFETY: as for `index`, and the borrow is exclusive.
        unsafe { slot.0.as_mut() }
    }
}

/// A list of slots, oldest first. The last one's `next` is a leftover.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) first: SlotRef,
    pub(super) last: SlotRef,
}

impl Run {
    #[inline]
    pub(super) fn of(slot: SlotRef) -> Self {
        Self { first: slot, last: slot }
    }

    /// What follows `slot`, which is in the list.
    #[inline]
    pub(super) fn after(self, slot: SlotRef, slots: &Slots) -> Option<Run> {
        if slot == self.last {
            return None;
        }
        // SAFETY: each slot of a run but its last is linked to the next.
        Some(Run { first: unsafe { slots[slot].next.unwrap_unchecked() }, ..self })
    }
}
