//! Send entries, as the 64-bit words that are stored, and receive descriptors. The fields are those
//! of `efa_io_defs.h`, and are little-endian, as the CPU is.

use verbs_core::provider::{Opcode, PeerWords};
use verbs_core::raw::Sge;

/// The bytes of an `efa_io_tx_wqe`, of an `efa_io_tx_wqe_128`, and of an `efa_io_rx_desc`.
pub(super) const NARROW: usize = 64;
pub(super) const WIDE: usize = 128;
pub(super) const RX_DESC: usize = size_of::<RxDesc>();

/// The words of the longest inline data.
pub(super) const INLINE_WORDS: usize = 10;

// Where the fields of an `efa_io_tx_meta_desc` start, in bits. `req_id` starts the first word,
// `immediate_data` the second and `qkey` the third. `req_id_ex` ends the fourth.
const CTRL1: u32 = 16;
const CTRL2: u32 = 24;
const DEST_QP_NUM: u32 = 32;
const LENGTH: u32 = 48;
const AH: u32 = 32;

// The bits of `ctrl1`.
const SEND: u64 = 0;
const RDMA_READ: u64 = 1;
const RDMA_WRITE: u64 = 2;
const UNSUPPORTED_OP: u64 = 0xf;
const HAS_IMM: u64 = 1 << 4;
const INLINE_MSG: u64 = 1 << 5;
const META_DESC: u64 = 1 << 7;

// The bits of `ctrl2`.
const FIRST: u64 = 1 << 2;
const LAST: u64 = 1 << 3;
const COMP_REQ: u64 = 1 << 4;
/// The phase bit, at its place in the first word.
pub(super) const PHASE: u64 = 1 << CTRL2;

const LKEY: u32 = 0xff_ffff;
// The flags in the `lkey_ctrl` of an `efa_io_rx_desc`.
const RX_FIRST: u32 = 1 << 30;
const RX_LAST: u32 = 1 << 31;

/// The first three words of an `efa_io_tx_meta_desc`: all but the id and the phase.
#[derive(Clone, Copy)]
pub(super) struct Meta([u64; 3]);

impl Meta {
    /// What all requests to one peer have in common, for the worker to keep with that.
    pub(super) fn peer_words(ah: u16, dest_qp_num: u16, qkey: u32) -> PeerWords {
        let fixed = META_DESC << CTRL1 | (FIRST | LAST | COMP_REQ) << CTRL2;
        let first = fixed | u64::from(dest_qp_num) << DEST_QP_NUM;
        let mut words = PeerWords::default();
        words[..3].copy_from_slice(&[first, u64::from(ah) << AH, qkey.into()]);
        words
    }

    #[inline(always)]
    pub(super) fn of_peer(&[first, second, third, ..]: &PeerWords) -> Self {
        Self([first, second, third])
    }

    /// Adds the operation, and `imm` if that has an immediate value.
    #[inline(always)]
    pub(super) fn operation(mut self, opcode: Opcode, imm: u32) -> Self {
        let ctrl1 = match opcode {
            Opcode::Send => SEND,
            Opcode::SendImm => SEND | HAS_IMM,
            Opcode::Read => RDMA_READ,
            Opcode::Write => RDMA_WRITE,
            Opcode::WriteImm => RDMA_WRITE | HAS_IMM,
            // No EFA queue pair accepts these, and the device would fail them.
            Opcode::CompareSwap | Opcode::FetchAdd => UNSUPPORTED_OP,
        };
        self.0[0] |= ctrl1 << CTRL1;
        if ctrl1 & HAS_IMM != 0 {
            self.0[1] |= u64::from(imm);
        }
        self
    }

    /// Adds the count of SGEs.
    #[inline(always)]
    pub(super) fn sges(mut self, count: usize) -> Self {
        self.0[0] |= (count as u64) << LENGTH;
        self
    }

    /// Adds the count of inline bytes.
    #[inline(always)]
    pub(super) fn inline(mut self, len: usize) -> Self {
        self.0[0] |= INLINE_MSG << CTRL1 | (len as u64) << LENGTH;
        self
    }

    /// The whole descriptor. `phase` is 0 or [`PHASE`].
    #[inline(always)]
    pub(super) fn finish(self, id: u64, phase: u64) -> [u64; 4] {
        let [first, second, third] = self.0;
        let req_id = u64::from(id as u16);
        [first | phase | req_id, second, third, id ^ req_id]
    }
}

/// An `efa_io_tx_buf_desc`.
#[inline(always)]
pub(super) fn buf_desc(sge: &Sge) -> [u64; 2] {
    remote_mem(sge.len(), (sge.address(), sge.lkey() & LKEY))
}

/// An `efa_io_remote_mem_addr`.
#[inline(always)]
pub(super) fn remote_mem(length: u32, (address, rkey): (u64, u32)) -> [u64; 2] {
    [u64::from(length) | u64::from(rkey) << 32, address]
}

/// Inline data, and zeroes after it. The queue pair's limit keeps it within the room.
#[inline(always)]
pub(super) fn inline_data(bytes: &[u8]) -> [u64; INLINE_WORDS] {
    let mut words = [0; INLINE_WORDS];
    let len = bytes.len().min(size_of_val(&words));
    // SAFETY: both have that many bytes, and any bytes make up a `u64`.
    unsafe { words.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), len) };
    words
}

/// An `efa_io_rx_desc`.
#[repr(C)]
pub(super) struct RxDesc {
    buf_addr: u64,
    req_id: u16,
    length: u16,
    lkey_ctrl: u32,
}

impl RxDesc {
    /// Only a receive's first descriptor has its id. The longest length holds any message.
    #[inline(always)]
    pub(super) fn new(sge: &Sge, req_id: u16, first: bool, last: bool) -> Self {
        let flags = if first { RX_FIRST } else { 0 } | if last { RX_LAST } else { 0 };
        Self {
            buf_addr: sge.address(),
            req_id: if first { req_id } else { 0 },
            length: sge.len().min(u16::MAX.into()) as u16,
            lkey_ctrl: sge.lkey() & LKEY | flags,
        }
    }
}
