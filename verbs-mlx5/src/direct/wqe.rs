//! The 16-byte segments that work queue entries are made of. Every field is big-endian.

use verbs_core::provider::Opcode;
use verbs_core::raw::Sge;

/// A segment's bytes, as two words in the CPU's order.
pub(super) type Segment = [u64; 2];

pub(super) const SEGMENT: usize = size_of::<Segment>();
/// A send WQE takes whole blocks of this many bytes.
pub(super) const BLOCK: usize = 64;

/// Where a control segment has the count of the blocks before it, in 16 bits.
pub(super) const COUNTER: usize = 1;

// The flags of a control segment.
pub(super) const SIGNALLED: u8 = 2 << 2;
pub(super) const FENCE: u8 = 4 << 5;

/// In a data segment's length: the bytes follow.
const INLINE: u32 = 1 << 31;
/// In an address vector's QP number: the vector has its full 48 bytes.
pub(super) const LONG_ADDRESS: u32 = 1 << 31;
/// Ends a receive's list before its WQE does.
pub(super) const END_OF_LIST: Sge = Sge::new(0, 0, 0x100);

/// The device's code for an operation: `MLX5_OPCODE_*`.
#[inline(always)]
const fn code(opcode: Opcode) -> u8 {
    match opcode {
        Opcode::Write => 0x08,
        Opcode::WriteImm => 0x09,
        Opcode::Send => 0x0a,
        Opcode::SendImm => 0x0b,
        Opcode::Read => 0x10,
        Opcode::CompareSwap => 0x11,
        Opcode::FetchAdd => 0x12,
    }
}

/// A QP number, where the first word of a control segment has it.
#[derive(Clone, Copy, Default)]
pub(super) struct QpNumber(u64);

impl QpNumber {
    pub(super) fn new(qp_num: u32) -> Self {
        Self(u64::from(qp_num << 8).to_be())
    }
}

/// What starts a send WQE, but for its counter.
#[inline(always)]
pub(super) fn control(qp: QpNumber, opcode: Opcode, segments: u8, flags: u8, imm: u32) -> Segment {
    let first = u64::from(code(opcode)) << 32 | u64::from(segments);
    [first.to_be() | qp.0, (u64::from(flags) << 32 | u64::from(imm)).to_be()]
}

/// The peer's memory.
#[inline(always)]
pub(super) fn remote((address, key): (u64, u32)) -> Segment {
    [address.to_be(), (u64::from(key) << 32).to_be()]
}

/// The operands of an atomic.
#[inline(always)]
pub(super) fn atomic(swap_or_add: u64, compare: u64) -> Segment {
    [swap_or_add.to_be(), compare.to_be()]
}

/// One SGE of local memory. The device takes a length of 0 as 2 GiB.
#[inline(always)]
pub(super) fn data(sge: &Sge) -> Segment {
    // SAFETY: the type is a transparent `ibv_sge`: the address, then the length and the key.
    let [address, len_and_key]: [u64; 2] = unsafe { std::mem::transmute(*sge) };
    // Swapping all the bytes also swaps the two fields, and the rotation puts them back.
    [len_and_key.swap_bytes().rotate_left(32), address.to_be()]
}

/// The four bytes that come before inline data.
#[inline(always)]
pub(super) fn inline(bytes: &[u8]) -> u32 {
    (bytes.len() as u32 | INLINE).to_be()
}

/// How many segments those and the data take.
#[inline(always)]
pub(super) fn inline_segments(bytes: &[u8]) -> u8 {
    (4 + bytes.len()).div_ceil(SEGMENT) as u8
}
