//! Staged sends, as a back end reads them.
//!
//! **Invariant.** The staging area neither moves nor changes while a staged slot points into it. It
//! is only appended to, within its capacity, and is emptied only when nothing is staged.

use std::{fmt, ptr, slice};

use super::lists::{SlotList, WorkQueue};
use super::slab::Slot;
use crate::qp::{Destination, Sge};
use crate::worker::limits::{MAX_INLINE, MAX_SGES};
use crate::worker::opcode::Opcode;
use crate::worker::outcome::{FastPath, Flags};

/// Holds inline bytes or lists of SGEs from a post until the flush.
pub(super) struct StagingArea<T>(Vec<T>);

pub(super) struct Staging {
    pub(super) bytes: StagingArea<u8>,
    pub(super) sges: StagingArea<Sge>,
}

impl Staging {
    pub(super) fn new() -> Self {
        Self {
            bytes: StagingArea(Vec::with_capacity(MAX_INLINE)),
            sges: StagingArea(Vec::with_capacity(16 * MAX_SGES)),
        }
    }

    /// # Safety
    /// Nothing is staged.
    #[inline]
    pub(super) unsafe fn clear(&mut self) {
        self.bytes.0.clear();
        self.sges.0.clear();
    }
}

impl<T: Copy> StagingArea<T> {
    #[inline]
    pub(super) fn has_room(&self, count: usize) -> bool {
        self.0.capacity() - self.0.len() >= count
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The address of the next value that is appended.
    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.0.as_ptr().wrapping_add(self.0.len()).expose_provenance() as u64
    }

    /// # Safety
    /// There is room.
    #[inline(always)]
    pub(super) unsafe fn append(&mut self, values: &[T]) {
        debug_assert!(self.has_room(values.len()));
        let len = self.0.len();
        // SAFETY: the caller's promise.
        unsafe {
            self.0.as_mut_ptr().add(len).copy_from_nonoverlapping(values.as_ptr(), values.len());
            self.0.set_len(len + values.len());
        }
    }
}

/// The sends of one queue pair for one doorbell: one or more. The table has checked each against the
/// queue pair's operations and limits, and has counted its place in the queue.
#[derive(Clone, Copy, Debug)]
pub struct Doorbell<'a> {
    first: Staged<'a>,
    last: Staged<'a>,
}

impl<'a> Doorbell<'a> {
    /// # Safety
    /// The slots have just been committed, and their table is borrowed for `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(slots: SlotList) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self { first: Staged(slots.first.get()), last: Staged(slots.last.get()) } }
    }

    /// Whether there is exactly one request.
    #[inline]
    pub fn is_single(self) -> bool {
        ptr::eq(self.first.0, self.last.0)
    }

    /// How many requests there are.
    #[inline]
    pub fn count(self) -> u64 {
        self.first.queue().sends_since(self.first.0.sequence)
    }

    /// The first request.
    #[inline]
    pub fn first(self) -> Staged<'a> {
        self.first
    }

    /// The requests after the first, if there are any.
    #[inline]
    pub fn rest(self) -> Option<Self> {
        // SAFETY: each slot but the last is linked to the next, in the same table.
        let next = || Staged(unsafe { &*self.first.0.links.next.cast::<Slot>() });
        (!self.is_single()).then(|| Self { first: next(), ..self })
    }

    /// Visits the requests before the last, in order.
    #[inline(always)]
    pub(in crate::worker) fn each_but_last(mut self, mut visit: impl FnMut(Staged<'a>)) {
        while !self.is_single() {
            visit(self.first);
            self = self.rest().unwrap_or(self);
        }
    }

    /// The last request, which must be signalled.
    #[inline]
    pub fn last(self) -> Staged<'a> {
        self.last
    }
}

/// One staged send, write, read or atomic. A field that its opcode lacks holds leftovers.
///
/// It borrows the whole request table, with the slot's queue and the staging area.
#[derive(Clone, Copy)]
pub struct Staged<'a>(&'a Slot);

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// One SGE, which may be empty.
    One(&'a Sge),
    /// Bytes for the WQE itself to carry. There is at least one.
    Inline(&'a [u8]),
    /// Any number of SGEs, none of them empty.
    List(&'a [Sge]),
}

impl<'a> Staged<'a> {
    /// What its completion must carry.
    #[inline]
    pub fn wr_id(self) -> u64 {
        self.0.wr_id()
    }

    /// What it does.
    #[inline]
    pub fn opcode(self) -> Opcode {
        self.0.head.opcode
    }

    /// Its one SGE, if it is of one of these kinds.
    #[inline]
    pub fn fast_sge(self, kinds: FastPath) -> Option<&'a Sge> {
        self.0.head.fast_path.intersects(kinds - FastPath::INLINE_SEND).then_some(&self.0.sge)
    }

    /// Its bytes, if it is a [`FastPath::INLINE_SEND`].
    #[inline]
    pub fn fast_inline_send(self) -> Option<&'a [u8]> {
        if !self.0.head.fast_path.contains(FastPath::INLINE_SEND) {
            return None;
        }
        // SAFETY: such a request's bytes are in the staging area.
        Some(unsafe { self.staged(self.0.sge.len()) })
    }

    /// Its local side.
    #[inline]
    pub fn payload(self) -> Payload<'a> {
        let (flags, sge) = (self.0.head.flags, &self.0.sge);
        // SAFETY: the flags say what the request has in the staging area.
        unsafe {
            if flags.contains(Flags::INLINE) {
                Payload::Inline(self.staged(sge.len()))
            } else if flags.contains(Flags::LIST) {
                Payload::List(self.staged(sge.lkey()))
            } else {
                Payload::One(sge)
            }
        }
    }

    /// # Safety
    /// The post put `count` values in the staging area.
    #[inline]
    unsafe fn staged<T>(self, count: u32) -> &'a [T] {
        let start = ptr::with_exposed_provenance::<T>(self.0.sge.address() as usize);
        // SAFETY: the caller's promise, and the area is borrowed with the table.
        unsafe {
            // This saves 6 instructions for each inline send on the direct path of mlx5.
            std::hint::assert_unchecked(!start.is_null());
            slice::from_raw_parts(start, count as usize)
        }
    }

    /// The remote address and rkey.
    #[inline]
    pub fn remote(self) -> (u64, u32) {
        (self.0.remote_address, self.0.rkey)
    }

    /// The immediate value, in host byte order.
    #[inline]
    pub fn imm(self) -> u32 {
        self.0.outcome.imm
    }

    /// What an atomic compares with or adds, and what it swaps in.
    #[inline]
    pub fn operands(self) -> [u64; 2] {
        self.0.operands
    }

    /// Whether it waits for earlier reads and atomics.
    #[inline]
    pub fn is_fenced(self) -> bool {
        self.0.head.flags.contains(Flags::FENCE)
    }

    /// The peer that it names, or else its queue pair's. A connected transport has neither.
    #[inline]
    pub fn destination(self) -> &'a Destination {
        if self.0.head.flags.contains(Flags::ADDRESSED) {
            &self.0.to
        } else {
            self.queue().own_peer()
        }
    }

    #[inline]
    fn queue(self) -> &'a WorkQueue {
        // SAFETY: the post set the pointer, and the table is borrowed.
        unsafe { self.0.queue.cast().as_ref() }
    }
}

impl fmt::Debug for Staged<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.head.fmt(f)
    }
}
