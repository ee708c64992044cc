//! The fields of a CQE.

use verbs_core::WcStatus;
use verbs_core::provider::{WorkCompletion, cold};
use verbs_core::raw::WcFlags;

use super::queues::Key;

/// The bytes of a CQE that hold its fields: all of it, or the second half of one of 128.
pub(super) const FIELDS: usize = 64;

// Where its fields are. All are big-endian.
const SOURCE_LID: usize = 22;
const FLAGS_AND_SOURCE_QP: usize = 24;
const IMMEDIATE: usize = 36;
const BYTE_COUNT: usize = 44;
const TIMESTAMP: usize = 48;
const VENDOR_SYNDROME: usize = 54;
const SYNDROME: usize = 55;
pub(super) const QP_NUMBER: usize = 56;
pub(super) const WQE_COUNTER: usize = 60;
/// The device writes this byte last. It has the opcode in its upper half, and these bits.
pub(super) const LAST: usize = 63;
pub(super) const OWNER: u8 = 1;
pub(super) const SOLICITED: u8 = 2;
pub(super) const MESSAGE_IN_FIELDS: u8 = 4;
pub(super) const MESSAGE_IN_FIRST_HALF: u8 = 8;

// Its opcodes.
pub(super) const SENT: u8 = 0;
pub(super) const WRITE_WITH_IMM: u8 = 1;
pub(super) const SEND: u8 = 2;
pub(super) const SEND_WITH_IMM: u8 = 3;
pub(super) const SEND_WITH_INVALIDATE: u8 = 4;
pub(super) const SEND_FAILED: u8 = 13;
pub(super) const RECEIVE_FAILED: u8 = 14;
/// What libmlx5 fills a new ring with.
pub(super) const UNWRITTEN: u8 = 15;

/// QP numbers and the consumer's counter have 24 bits.
pub(super) const LOW_24: u32 = 0xff_ffff;

/// What a CQ's entries are like.
pub(super) struct Format {
    pub(super) stride: usize,
    pub(super) timestamps: bool,
}

/// The fields of a CQE that the device has finished, and has not been given back.
#[derive(Clone, Copy)]
pub(super) struct Cqe(pub(super) *const u8);

impl Cqe {
    #[inline(always)]
    fn bytes<const N: usize>(self, at: usize) -> [u8; N] {
        assert!(at + N <= FIELDS);
        // SAFETY: the bytes are within the CQE, and the device leaves it alone.
        unsafe { self.0.add(at).cast::<[u8; N]>().read() }
    }

    #[inline(always)]
    fn u16(self, at: usize) -> u16 {
        u16::from_be_bytes(self.bytes(at))
    }

    #[inline(always)]
    pub(super) fn u32(self, at: usize) -> u32 {
        u32::from_be_bytes(self.bytes(at))
    }

    /// The WQE's counter, which has 16 bits.
    #[inline(always)]
    pub(super) fn counter(self) -> usize {
        (self.u32(WQE_COUNTER) >> 16) as usize
    }

    /// The QP number, in the form that finds its queue.
    #[inline(always)]
    pub(super) fn key(self) -> Key {
        Key::in_cqe(self.bytes(QP_NUMBER))
    }

    #[inline(always)]
    fn qp_num(self) -> u32 {
        self.u32(QP_NUMBER) & LOW_24
    }
}

// What is known of a completion at compile time: nothing, that it is a successful receive's, that its
// opcode is `SEND`, or also that its message is not in it.
pub(super) const ANY: u8 = 0;
pub(super) const A_RECEIVE: u8 = 1;
pub(super) const A_SEND: u8 = 2;
pub(super) const A_SEND_IN_BUFFER: u8 = 3;

/// A CQE of a visit to the CQ, which it borrows.
#[derive(Clone, Copy)]
pub(super) struct Completion<'a, const KIND: u8> {
    pub(super) format: &'a Format,
    pub(super) cqe: Cqe,
    pub(super) last: u8,
    pub(super) wr_id: u64,
}

impl<const KIND: u8> Completion<'_, KIND> {
    #[inline(always)]
    fn opcode(&self) -> u8 {
        if KIND >= A_SEND { SEND } else { self.last >> 4 }
    }
}

impl<const KIND: u8> WorkCompletion for Completion<'_, KIND> {
    #[inline(always)]
    fn wr_id(&self) -> u64 {
        self.wr_id
    }

    #[inline(always)]
    fn status(&self) -> WcStatus {
        match self.opcode() {
            _ if KIND != ANY => WcStatus::SUCCESS,
            SEND_FAILED | RECEIVE_FAILED => status(self.cqe.bytes::<1>(SYNDROME)[0]),
            // A worker's queue pairs do not ask for the results of reads in their CQEs, because the
            // CPU may be unable to reach the memory that they are for.
            SENT if self.last & (MESSAGE_IN_FIELDS | MESSAGE_IN_FIRST_HALF) != 0 => {
                WcStatus::GENERAL_ERR
            }
            _ => WcStatus::SUCCESS,
        }
    }

    fn vendor_err(&self) -> u32 {
        let failed = matches!(self.opcode(), SEND_FAILED | RECEIVE_FAILED);
        if failed { self.cqe.bytes::<1>(VENDOR_SYNDROME)[0].into() } else { 0 }
    }

    #[inline(always)]
    fn qp_num(&self) -> u32 {
        self.cqe.qp_num()
    }

    #[inline(always)]
    fn byte_len(&self) -> u32 {
        self.cqe.u32(BYTE_COUNT)
    }

    #[inline(always)]
    fn flags(&self) -> WcFlags {
        let mut flags = WcFlags::empty();
        flags.set(WcFlags::WITH_IMM, matches!(self.opcode(), WRITE_WITH_IMM | SEND_WITH_IMM));
        // A message lies over the field.
        let has_route = self.cqe.u32(FLAGS_AND_SOURCE_QP) >> 28 & 3 != 0;
        flags.set(WcFlags::GRH, has_route && self.last & MESSAGE_IN_FIELDS == 0);
        flags
    }

    #[inline(always)]
    fn imm(&self) -> u32 {
        self.cqe.u32(IMMEDIATE)
    }

    #[inline(always)]
    fn is_write(&self) -> bool {
        self.opcode() == WRITE_WITH_IMM
    }

    #[inline(always)]
    fn source(&self) -> (u32, u16) {
        (self.cqe.u32(FLAGS_AND_SOURCE_QP) & LOW_24, self.cqe.u16(SOURCE_LID))
    }

    #[inline(always)]
    fn message(&self) -> Option<&[u8]> {
        if KIND == A_SEND_IN_BUFFER || self.last & (MESSAGE_IN_FIELDS | MESSAGE_IN_FIRST_HALF) == 0
        {
            return None;
        }
        let (mut start, mut room) = (self.cqe.0, FIELDS / 2);
        if self.last & MESSAGE_IN_FIELDS == 0 {
            cold();
            room = self.format.stride - FIELDS;
            start = start.wrapping_sub(room);
        }
        // SAFETY: the bytes are within the CQE, which is not given back while its visit is borrowed.
        Some(unsafe { std::slice::from_raw_parts(start, room.min(self.byte_len() as usize)) })
    }

    fn stamps(&self) -> (Option<u64>, Option<u64>) {
        (self.format.timestamps.then(|| u64::from_be_bytes(self.cqe.bytes(TIMESTAMP))), None)
    }
}

#[cold]
fn status(syndrome: u8) -> WcStatus {
    match syndrome {
        0x01 => WcStatus::LOC_LEN_ERR,
        0x02 => WcStatus::LOC_QP_OP_ERR,
        0x04 => WcStatus::LOC_PROT_ERR,
        0x05 => WcStatus::WR_FLUSH_ERR,
        0x06 => WcStatus::MW_BIND_ERR,
        0x10 => WcStatus::BAD_RESP_ERR,
        0x11 => WcStatus::LOC_ACCESS_ERR,
        0x12 => WcStatus::REM_INV_REQ_ERR,
        0x13 => WcStatus::REM_ACCESS_ERR,
        0x14 => WcStatus::REM_OP_ERR,
        0x15 => WcStatus::RETRY_EXC_ERR,
        0x16 => WcStatus::RNR_RETRY_EXC_ERR,
        0x22 => WcStatus::REM_ABORT_ERR,
        _ => WcStatus::GENERAL_ERR,
    }
}
