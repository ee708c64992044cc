//! Staged sends, as a back end reads them.

use std::{fmt, ptr, slice};

use super::ledger::Ledger;
use super::slot::{Flags, Run, Slot, plain};
use crate::qp::{Destination, Sge};

/// The staged sends of one queue pair: one or more, for one doorbell. The worker has checked each
/// against the queue pair's operations and limits, and has counted its place in the queue.
#[derive(Clone, Copy, Debug)]
pub struct Doorbell<'a> {
    first: Staged<'a>,
    last: Staged<'a>,
}

impl Ledger {
    /// # Safety
    /// `run` has just been committed, and nothing has been posted since.
    #[inline(always)]
    pub(super) unsafe fn doorbell(&self, run: Run) -> Doorbell<'_> {
        Doorbell { first: Staged(&self.slots[run.first]), last: Staged(&self.slots[run.last]) }
    }
}

impl<'a> Doorbell<'a> {
    /// Whether there is exactly one request.
    #[inline(always)]
    pub fn is_single(self) -> bool {
        ptr::eq(self.first.0, self.last.0)
    }

    /// The first request.
    #[inline(always)]
    pub fn first(self) -> Staged<'a> {
        self.first
    }

    /// The requests after the first, if there are any.
    #[inline(always)]
    pub fn rest(self) -> Option<Self> {
        // SAFETY: each slot of a run but its last is linked to the next, in the same ledger.
        let next = || Staged(unsafe { self.first.0.next.unwrap_unchecked().get() });
        (!self.is_single()).then(|| Self { first: next(), ..self })
    }

    /// Visits the requests before the last, in order.
    #[inline(always)]
    pub(super) fn each_but_last(mut self, mut visit: impl FnMut(Staged<'a>)) {
        while !self.is_single() {
            visit(self.first);
            self = self.rest().unwrap_or(self);
        }
    }

    /// The last request, which must be signalled.
    #[inline(always)]
    pub fn last(self) -> Staged<'a> {
        self.last
    }
}

/// One staged send, write, read or atomic. A field that its opcode lacks holds leftovers.
///
/// It borrows the whole ledger, with the slot's lane and the staging area.
#[derive(Clone, Copy)]
pub struct Staged<'a>(&'a Slot);

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// One piece, which may be empty.
    One(&'a Sge),
    /// Bytes for the request itself to carry. There is at least one.
    Inline(&'a [u8]),
    /// Any number of pieces, none of them empty.
    List(&'a [Sge]),
}

impl<'a> Staged<'a> {
    /// What its completion must carry.
    #[inline(always)]
    pub fn wr_id(self) -> u64 {
        self.0.wr_id()
    }

    /// Its `enum ibv_wr_opcode`, from a write to a fetch-and-add.
    #[inline(always)]
    pub fn opcode(self) -> u32 {
        self.0.head.opcode.into()
    }

    /// Its piece, if it has one of these opcodes, one piece that is not empty, no fence, and names no
    /// peer.
    #[inline(always)]
    pub fn plain<const N: usize>(self, opcodes: &[u32; N]) -> Option<&'a Sge> {
        let any = opcodes.iter().fold(0, |any, &opcode| any | plain::of(opcode as u8));
        (self.0.head.plain & any != 0).then_some(&self.0.sge)
    }

    /// Its bytes, if it is an inline send that has no immediate value or fence, and names no peer.
    #[inline(always)]
    pub fn plain_inline_send(self) -> Option<&'a [u8]> {
        if self.0.head.plain & plain::INLINE_SEND == 0 {
            return None;
        }
        // SAFETY: such a request's bytes are in the staging area.
        Some(unsafe { self.staged(self.0.sge.len()) })
    }

    /// Its local side.
    #[inline(always)]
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
    /// The post put `count` values in the staging area, which neither moves nor changes before the
    /// next post.
    #[inline(always)]
    unsafe fn staged<T>(self, count: u32) -> &'a [T] {
        let start = ptr::with_exposed_provenance::<T>(self.0.sge.address() as usize);
        // SAFETY: the caller's promise.
        unsafe {
            std::hint::assert_unchecked(!start.is_null());
            slice::from_raw_parts(start, count as usize)
        }
    }

    /// The remote address and key.
    #[inline(always)]
    pub fn remote(self) -> (u64, u32) {
        (self.0.remote_address, self.0.rkey)
    }

    /// The immediate value, in host byte order.
    #[inline(always)]
    pub fn imm(self) -> u32 {
        self.0.outcome.imm
    }

    /// What an atomic compares with or adds, and what it swaps in.
    #[inline(always)]
    pub fn operands(self) -> [u64; 2] {
        self.0.operands
    }

    /// Whether it waits for earlier reads and atomics.
    #[inline(always)]
    pub fn is_fenced(self) -> bool {
        self.0.head.flags.contains(Flags::FENCE)
    }

    /// The peer that it names, or else its queue pair's. A connected transport has neither.
    #[inline(always)]
    pub fn destination(self) -> &'a Destination {
        match self.0.lane.filter(|_| !self.0.head.flags.contains(Flags::ADDRESSED)) {
            // SAFETY: the ledger is borrowed.
            Some(lane) => unsafe { &lane.get().own_peer },
            None => &self.0.to,
        }
    }
}

impl fmt::Debug for Staged<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.head.fmt(f)
    }
}
