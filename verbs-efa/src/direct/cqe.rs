//! A completion's fields, which are those of `efa_io_defs.h`.

use verbs_core::provider::{CqExtra, WorkCompletion};
use verbs_core::raw::WcFlags;
use verbs_core::{Gid, WcStatus};

// The bits of `flags`.
pub(super) const PHASE: u8 = 1;
pub(super) const Q_TYPE: u8 = 3 << 1;
pub(super) const SEND_QUEUE: u8 = 1 << 1;
pub(super) const RECV_QUEUE: u8 = 2 << 1;
pub(super) const HAS_IMM: u8 = 1 << 3;
const OP_TYPE: u8 = 7 << 4;
const RDMA_WRITE: u8 = 2 << 4;
pub(super) const UNSOLICITED: u8 = 1 << 7;

/// The `ah` of a sender that the protection domain has no address handle for.
const UNKNOWN_AH: u16 = 0xffff;

/// An `efa_io_rx_cdesc_ex`. An `efa_io_tx_cdesc` has the fields up to `qp_num`, and then `req_id_ex`.
#[repr(C)]
pub(super) struct Cqe {
    pub(super) req_id: u16,
    pub(super) status: u8,
    pub(super) flags: u8,
    pub(super) qp_num: u16,
    length: u16,
    ah: u16,
    src_qp_num: u16,
    imm: u32,
    /// For a write, its first two bytes are `length_hi`.
    src_addr: [u8; 16],
}

impl Cqe {
    /// `status`, `flags` and `qp_num`, for one comparison of all three.
    #[inline(always)]
    pub(super) fn heading(&self) -> u32 {
        u32::from(self.status) | u32::from(self.flags) << 8 | u32::from(self.qp_num) << 16
    }

    /// The id of a send, on a device with 64-bit ids.
    #[inline(always)]
    pub(super) fn wide_id(&self) -> u64 {
        // SAFETY: the 8 bytes from `qp_num` on are within `self`.
        let qp_num_and_req_id_ex = unsafe {
            let qp_num = std::ptr::from_ref(self).byte_add(std::mem::offset_of!(Self, qp_num));
            qp_num.cast::<u64>().read_unaligned()
        };
        qp_num_and_req_id_ex & !0xffff | u64::from(self.req_id)
    }
}

// What is known of a completion at compile time: nothing, that it is a successful receive's, or also
// that it has no immediate value, and so is a message's.
pub(super) const ANY: u8 = 0;
pub(super) const RECEIVED: u8 = 1;
pub(super) const PLAIN_MESSAGE: u8 = 2;

/// A completion, and the request that it belongs to.
#[derive(Clone, Copy)]
pub(super) struct Completion<'a, const KIND: u8> {
    pub(super) cqe: &'a Cqe,
    pub(super) wr_id: u64,
    /// Whether the CQ was made to name unknown senders.
    pub(super) source_gids: &'a bool,
}

impl<const KIND: u8> WorkCompletion for Completion<'_, KIND> {
    const ONLY_DATAGRAMS: bool = true;

    #[inline(always)]
    fn wr_id(&self) -> u64 {
        self.wr_id
    }

    #[inline(always)]
    fn status(&self) -> WcStatus {
        if KIND != ANY || self.cqe.status == 0 {
            WcStatus::SUCCESS
        } else {
            failure(self.cqe.status)
        }
    }

    fn vendor_err(&self) -> u32 {
        self.cqe.status.into()
    }

    #[inline(always)]
    fn qp_num(&self) -> u32 {
        self.cqe.qp_num.into()
    }

    #[inline(always)]
    fn byte_len(&self) -> u32 {
        let length = u32::from(self.cqe.length);
        // Only a completion with an immediate value can be a write's.
        if self.flags().is_empty() || !self.is_write() {
            return length;
        }
        // SAFETY: the bytes are within the entry, and aligned. A plain read would be made for every message, which
        // takes 6 more instructions.
        let length_hi = unsafe { self.cqe.src_addr.as_ptr().cast::<u16>().read_volatile() };
        u32::from(length_hi) << 16 | length
    }

    #[inline(always)]
    fn flags(&self) -> WcFlags {
        if KIND != PLAIN_MESSAGE && self.cqe.flags & HAS_IMM != 0 {
            WcFlags::WITH_IMM
        } else {
            WcFlags::empty()
        }
    }

    #[inline(always)]
    fn imm(&self) -> u32 {
        self.cqe.imm
    }

    #[inline(always)]
    fn is_write(&self) -> bool {
        self.cqe.flags & OP_TYPE == RDMA_WRITE
    }

    #[inline(always)]
    fn source(&self) -> (u32, u16) {
        (self.cqe.src_qp_num.into(), self.cqe.ah)
    }

    #[inline(always)]
    fn extra(&self) -> CqExtra {
        let Cqe { status, flags, ah, src_addr, .. } = self.cqe;
        let has_gid = *ah == UNKNOWN_AH
            && *self.source_gids
            && *status == 0
            && flags & (Q_TYPE | OP_TYPE) == RECV_QUEUE;
        CqExtra {
            sgid: has_gid.then(|| Gid::from(*src_addr)),
            unsolicited: flags & UNSOLICITED != 0,
        }
    }
}

/// What libefa makes of an `efa_io_comp_status` other than 0.
#[cold]
fn failure(status: u8) -> WcStatus {
    match status {
        1 => WcStatus::WR_FLUSH_ERR,
        2..=4 => WcStatus::LOC_QP_OP_ERR,
        5 => WcStatus::LOC_PROT_ERR,
        6 => WcStatus::LOC_LEN_ERR,
        7 => WcStatus::REM_ACCESS_ERR,
        8 => WcStatus::REM_ABORT_ERR,
        9 => WcStatus::REM_INV_RD_REQ_ERR,
        10 => WcStatus::RNR_RETRY_EXC_ERR,
        11 | 18 => WcStatus::REM_INV_REQ_ERR,
        12 => WcStatus::BAD_RESP_ERR,
        13 | 15 => WcStatus::RESP_TIMEOUT_ERR,
        14 => WcStatus::REM_OP_ERR,
        _ => WcStatus::GENERAL_ERR,
    }
}
