//! Staged sends, as a back end reads them.

use std::fmt;

use super::ledger::Ledger;
use super::slot::{Flags, Run, Slot};
use crate::qp::{Destination, Sge};

/// The staged sends of one queue pair: one or more, for one doorbell. The worker has checked each
/// against the queue pair's operations and limits, and has counted its place in the queue.
#[derive(Clone, Copy)]
pub struct Doorbell<'a> {
    pub(super) run: Run,
    pub(super) ledger: &'a Ledger,
}

impl<'a> Doorbell<'a> {
    /// Whether there is exactly one request.
    #[inline(always)]
    pub fn is_single(&self) -> bool {
        self.run.first == self.run.last
    }

    /// Visits the requests before the last, in order.
    #[inline(always)]
    pub fn each_but_last(&self, mut visit: impl FnMut(Staged<'a>)) {
        let mut at = self.run.first;
        while at != self.run.last {
            let slot = &self.ledger.slots[at];
            visit(Staged { slot, ledger: self.ledger });
            // SAFETY: each slot of a run but its last is linked to the next.
            at = unsafe { slot.next.unwrap_unchecked() };
        }
    }

    /// The last request, which must be signalled.
    #[inline(always)]
    pub fn last(&self) -> Staged<'a> {
        Staged { slot: &self.ledger.slots[self.run.last], ledger: self.ledger }
    }
}

/// One staged send, write, read or atomic. A field that its opcode lacks holds leftovers.
#[derive(Clone, Copy)]
pub struct Staged<'a> {
    slot: &'a Slot,
    ledger: &'a Ledger,
}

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
        self.slot.wr_id
    }

    /// Its `enum ibv_wr_opcode`, from a write to a fetch-and-add.
    #[inline(always)]
    pub fn opcode(self) -> u32 {
        self.slot.head.opcode.into()
    }

    /// Its one piece, if it has that opcode, no fence, and names no peer.
    #[inline(always)]
    pub fn plain(self, opcode: u32) -> Option<&'a Sge> {
        (u32::from(self.slot.head.plain) == opcode).then_some(&self.slot.sge)
    }

    /// Its local side.
    #[inline(always)]
    pub fn payload(self) -> Payload<'a> {
        let (flags, sge) = (self.slot.head.flags, &self.slot.sge);
        let start = sge.address() as usize;
        if flags.contains(Flags::INLINE) {
            Payload::Inline(&self.ledger.staging.bytes[start..][..sge.len() as usize])
        } else if flags.contains(Flags::LIST) {
            Payload::List(&self.ledger.staging.pieces[start..][..sge.lkey() as usize])
        } else {
            Payload::One(sge)
        }
    }

    /// The remote address and key.
    #[inline(always)]
    pub fn remote(self) -> (u64, u32) {
        (self.slot.remote_address, self.slot.rkey)
    }

    /// The immediate value, in host byte order.
    #[inline(always)]
    pub fn imm(self) -> u32 {
        self.slot.outcome.imm
    }

    /// What an atomic compares with or adds, and what it swaps in.
    #[inline(always)]
    pub fn operands(self) -> [u64; 2] {
        self.slot.operands
    }

    /// Whether it waits for earlier reads and atomics.
    #[inline(always)]
    pub fn is_fenced(self) -> bool {
        self.slot.head.flags.contains(Flags::FENCE)
    }

    /// The peer that it names, or else its queue pair's. A connected transport has neither.
    #[inline(always)]
    pub fn destination(self) -> &'a Destination {
        match self.slot.lane.filter(|_| !self.slot.head.flags.contains(Flags::ADDRESSED)) {
            Some(lane) => &self.ledger.lanes[lane].own_peer,
            None => &self.slot.to,
        }
    }
}

impl fmt::Debug for Doorbell<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.run.fmt(f)
    }
}

impl fmt::Debug for Staged<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.slot.head.fmt(f)
    }
}
