//! A work completion, however a back end reads it.

use crate::cq::{CqExtra, Current, Poll, Wc, WcFlags, WcOpcode, WcStatus};

/// One work completion. After a failure only the first four readers are called.
pub trait WorkCompletion: Copy {
    /// Whether every receive without a GRH is a queue pair's own, gets a datagram, and needs no marker.
    /// Those are then read in line, which saves 11 instructions each on the direct path of EFA.
    const ONLY_DATAGRAMS: bool = false;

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
    ($type:ty, $this:ident => $inner:expr) => {
        #[inline]
        fn wr_id(&$this) -> u64 {
            <$type>::wr_id($inner)
        }

        #[inline]
        fn status(&$this) -> WcStatus {
            <$type>::status($inner)
        }

        fn vendor_err(&$this) -> u32 {
            <$type>::vendor_err($inner)
        }

        #[inline]
        fn qp_num(&$this) -> u32 {
            <$type>::qp_num($inner)
        }

        #[inline]
        fn imm(&$this) -> u32 {
            $inner.imm_unchecked()
        }
    };
}

impl WorkCompletion for &Wc {
    common_readers!(Wc, self => self);

    #[inline]
    fn byte_len(&self) -> u32 {
        Wc::byte_len(self).unwrap_or(0)
    }

    #[inline]
    fn flags(&self) -> WcFlags {
        Wc::flags(self).unwrap_or(WcFlags::empty())
    }

    #[inline]
    fn is_write(&self) -> bool {
        self.opcode() == Some(WcOpcode::RECV_RDMA_WITH_IMM)
    }

    #[inline]
    fn source(&self) -> (u32, u16) {
        (self.src_qp().unwrap_or(0), self.slid().unwrap_or(0))
    }
}

impl WorkCompletion for Current<'_> {
    common_readers!(Poll<'_>, self => &self.poll());

    #[inline]
    fn byte_len(&self) -> u32 {
        Current::byte_len(*self)
    }

    #[inline]
    fn flags(&self) -> WcFlags {
        Current::flags(*self)
    }

    #[inline]
    fn is_write(&self) -> bool {
        // libirdma says `RDMA_WRITE` for `RECV_RDMA_WITH_IMM`. They share a bit that no message has.
        self.opcode().raw() & WcOpcode::RDMA_WRITE.raw() != 0
    }

    #[inline]
    fn source(&self) -> (u32, u16) {
        Current::source(*self)
    }

    #[inline]
    fn extra(&self) -> CqExtra {
        self.poll().extra()
    }

    fn stamps(&self) -> (Option<u64>, Option<u64>) {
        (self.poll().timestamp(), self.poll().wall_clock_nanos())
    }
}
