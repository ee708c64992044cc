//! What is known of a request besides its memory: its kind, and what its completion said.

use super::form::{Form, Layout};
use super::opcode::Opcode;
use crate::cq::WcStatus;
use crate::device::Gid;

/// What kind of request a slot holds. A post sets it with one store.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub(super) struct Head {
    pub(super) awaits: Awaits,
    /// A receive has neither of these, and leaves them as it likes.
    pub(super) opcode: Opcode,
    pub(super) form: Form,
    pub(super) flags: Flags,
    pub(super) notes: Notes,
}

impl Head {
    /// That of a slot that has had no request.
    pub(super) const UNUSED: Self = Self::new(Awaits::Nothing, Opcode::Write, Flags::empty());

    /// That of a request that is never staged.
    #[inline]
    pub(super) const fn new(awaits: Awaits, opcode: Opcode, flags: Flags) -> Self {
        let form = Form::new(opcode, Layout::One, false, false);
        Self { awaits, opcode, form, flags, notes: Notes::empty() }
    }
}

/// The completion that a request is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaits {
    Nothing = 0,
    /// An ordered queue counts its completions instead, and leaves this in finished sends.
    Send = 1,
    Recv = 2,
    /// Any number of them, one for each signalled page.
    Pages = 4,
}

impl Awaits {
    /// Whether it is `other`, which is not `Nothing`. Unlike comparisons, several of these keep their
    /// order, and become no jump table, which saves up to 5 instructions.
    #[inline(always)]
    pub(super) fn is(self, other: Self) -> bool {
        self as u8 & other as u8 != 0
    }
}

bitflags::bitflags! {
    /// What a request is, and which of its slot's optional fields it has set.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u16 {
        const RECV = 1;
        /// It moves pages.
        const PAGES = 1 << 1;
        /// It holds the first of its slot's references to regions, the second, or a list of more.
        const IN_REGION = 1 << 2;
        const IN_SECOND_REGION = 1 << 3;
        const IN_MORE_REGIONS = 1 << 8;
        /// It is a receive that is known to have exactly one buffer.
        const ONE_BUF = 1 << 9;
        /// It names its own peer.
        const ADDRESSED = 1 << 4;
        const FENCE = 1 << 5;
        /// Its slot is not one of the slab's.
        const PARKED = 1 << 6;
        const FAILED = 1 << 7;
        /// It is a receive with a scatter list of its own.
        const SCATTERED = 1 << 10;
        /// It is a receive in an entry of the CQ that its queue keeps.
        const RESERVED = 1 << 11;
        /// A task awaits its report.
        const AWAITED = 1 << 12;
    }

    /// What else is known of a request. A field of the [`Outcome`] without its note holds leftovers.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Notes: u16 {
        /// A write with an immediate value used up the receive.
        const WRITTEN = 1;
        const IMM = 1 << 1;
        const SENDER = 1 << 2;
        const SENDER_GID = 1 << 3;
        const TIMESTAMP = 1 << 4;
        const WALL_CLOCK = 1 << 5;
        /// A receive starts with a marker, and its slot has the bytes that were there.
        const MARKED = 1 << 6;
        /// A ring's receive has failed. A slot has [`Flags::FAILED`] for that.
        const FAILED = 1 << 7;
        /// A request has failed, and the sender's fields have the peer that it named.
        const NAMED_PEER = 1 << 15;
    }
}

/// What a completion said, as far as the [`Notes`] and [`Flags::FAILED`] vouch for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outcome {
    /// Until then, the immediate value to send.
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
