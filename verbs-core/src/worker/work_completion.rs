//! A work completion, however a back end reads it.

use crate::cq::{CqExtra, Poll, Wc, WcFlags, WcOpcode, WcStatus};

/// One work completion. After a failure only the first four readers are called.
pub trait WorkCompletion {
    /// The request's id, or 0 if it has none.
    fn wr_id(&self) -> u64;
    /// How the request ended.
    fn status(&self) -> WcStatus;
    /// The vendor's code for a failure.
    fn vendor_err(&self) -> u32;
    /// The local QP's number.
    fn qp_num(&self) -> u32;
    /// The bytes that a receive brought.
    fn byte_len(&self) -> u32;
    /// Whether a receive has an immediate value or a GRH.
    fn flags(&self) -> WcFlags;
    /// The immediate value, in host byte order.
    fn imm(&self) -> u32;
    /// Whether a write with an immediate value consumed the receive.
    fn is_write(&self) -> bool;
    /// The sender's QP number and LID.
    fn source(&self) -> (u32, u16);

    /// The message, if the device put it in the CQE instead of the receive's buffers.
    fn message(&self) -> Option<&[u8]> {
        None
    }

    /// The vendor's fields.
    fn extra(&self) -> CqExtra {
        CqExtra::default()
    }

    /// The device's clock, and the time of day in nanoseconds.
    fn stamps(&self) -> (Option<u64>, Option<u64>) {
        (None, None)
    }
}

/// Both kinds of completion have these readers under the same names.
macro_rules! common_readers {
    ($type:ty) => {
        #[inline]
        fn wr_id(&self) -> u64 {
            <$type>::wr_id(self)
        }

        #[inline]
        fn status(&self) -> WcStatus {
            <$type>::status(self)
        }

        fn vendor_err(&self) -> u32 {
            <$type>::vendor_err(self)
        }

        #[inline]
        fn qp_num(&self) -> u32 {
            <$type>::qp_num(self)
        }

        #[inline]
        fn byte_len(&self) -> u32 {
            <$type>::byte_len(self).unwrap_or(0)
        }

        #[inline]
        fn flags(&self) -> WcFlags {
            <$type>::flags(self).unwrap_or(WcFlags::empty())
        }

        #[inline]
        fn imm(&self) -> u32 {
            self.imm_unchecked()
        }

        #[inline]
        fn is_write(&self) -> bool {
            self.opcode() == Some(WcOpcode::RECV_RDMA_WITH_IMM)
        }

        #[inline]
        fn source(&self) -> (u32, u16) {
            (self.src_qp().unwrap_or(0), self.slid().unwrap_or(0))
        }
    };
}

impl WorkCompletion for Wc {
    common_readers!(Wc);
}

impl WorkCompletion for Poll<'_> {
    common_readers!(Poll<'_>);

    #[inline]
    fn extra(&self) -> CqExtra {
        Poll::extra(self)
    }

    fn stamps(&self) -> (Option<u64>, Option<u64>) {
        (self.timestamp(), self.wall_clock_nanos())
    }
}
