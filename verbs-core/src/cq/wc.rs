//! Completions, as classic polling copies them out.

use std::fmt;

use crate::sys;

crate::__open_enum! {
    /// How a request ended.
    #[doc(alias = "ibv_wc_status")]
    pub struct WcStatus(u32) {
        SUCCESS = sys::IBV_WC_SUCCESS => "success",
        /// The message did not fit the receive, or exceeds the port's limit.
        LOC_LEN_ERR = sys::IBV_WC_LOC_LEN_ERR => "local length error",
        LOC_QP_OP_ERR = sys::IBV_WC_LOC_QP_OP_ERR => "local QP operation error",
        /// A local key or range is wrong.
        LOC_PROT_ERR = sys::IBV_WC_LOC_PROT_ERR => "local protection error",
        /// The QP failed or was closed first. The request may still have taken effect.
        WR_FLUSH_ERR = sys::IBV_WC_WR_FLUSH_ERR => "flushed",
        MW_BIND_ERR = sys::IBV_WC_MW_BIND_ERR => "memory window bind error",
        BAD_RESP_ERR = sys::IBV_WC_BAD_RESP_ERR => "bad response",
        LOC_ACCESS_ERR = sys::IBV_WC_LOC_ACCESS_ERR => "local access error",
        /// The peer's receive is too small, or its QP does not allow the operation.
        REM_INV_REQ_ERR = sys::IBV_WC_REM_INV_REQ_ERR => "remote invalid request",
        /// The remote key, range or rights are wrong.
        REM_ACCESS_ERR = sys::IBV_WC_REM_ACCESS_ERR => "remote access error",
        REM_OP_ERR = sys::IBV_WC_REM_OP_ERR => "remote operation error",
        /// The peer is gone, not connected yet, or out of reach.
        RETRY_EXC_ERR = sys::IBV_WC_RETRY_EXC_ERR => "retries exceeded",
        /// The peer posted no receive in time.
        RNR_RETRY_EXC_ERR = sys::IBV_WC_RNR_RETRY_EXC_ERR => "receiver not ready",
        /// On EFA, the peer has no such QP.
        REM_INV_RD_REQ_ERR = sys::IBV_WC_REM_INV_RD_REQ_ERR => "remote invalid datagram request",
        REM_ABORT_ERR = sys::IBV_WC_REM_ABORT_ERR => "remote abort",
        FATAL_ERR = sys::IBV_WC_FATAL_ERR => "fatal error",
        RESP_TIMEOUT_ERR = sys::IBV_WC_RESP_TIMEOUT_ERR => "response timeout",
        GENERAL_ERR = sys::IBV_WC_GENERAL_ERR => "general error",
    }
}

impl WcStatus {
    /// Whether this is `SUCCESS`.
    #[inline]
    pub fn is_success(self) -> bool {
        self == Self::SUCCESS
    }

    /// Whether the peer, or the way to it, made the request fail.
    pub(crate) fn is_the_peers_fault(self) -> bool {
        (Self::REM_INV_REQ_ERR..=Self::REM_ABORT_ERR).contains(&self)
            || matches!(self, Self::BAD_RESP_ERR | Self::RESP_TIMEOUT_ERR)
    }

    /// The usual reason for the status.
    pub(crate) fn hint(self, vendor_err: u32) -> Option<&'static str> {
        /// libefa gives it as `GENERAL_ERR` before release 55.
        const EFA_UNREACH_REMOTE: u32 = 15;
        Some(match self {
            Self::RESP_TIMEOUT_ERR | Self::GENERAL_ERR if vendor_err == EFA_UNREACH_REMOTE => {
                "on EFA, the peer has never answered: both instances need one subnet, and a \
                 security group that allows all traffic to and from itself"
            }
            Self::LOC_LEN_ERR => "the message did not fit the receive",
            Self::LOC_PROT_ERR => "a local key or range is wrong",
            Self::REM_INV_REQ_ERR => "the peer's receive is too small, or it forbids the operation",
            Self::REM_ACCESS_ERR => "the remote key, range or rights are wrong",
            Self::RETRY_EXC_ERR | Self::RESP_TIMEOUT_ERR => {
                "the peer is gone, not connected, or out of reach"
            }
            Self::RNR_RETRY_EXC_ERR => {
                "the peer posted no receive in time; a spec's `wait_for_receives` waits for one"
            }
            Self::REM_OP_ERR => {
                "the peer's receive is faulty or, on EFA, it has no address handle for this side"
            }
            Self::REM_INV_RD_REQ_ERR => "the peer has no such QP",
            _ => return None,
        })
    }
}

crate::__open_enum! {
    /// What kind of request completed.
    #[doc(alias = "ibv_wc_opcode")]
    pub struct WcOpcode(u32) {
        SEND = sys::IBV_WC_SEND => "send",
        RDMA_WRITE = sys::IBV_WC_RDMA_WRITE => "write",
        RDMA_READ = sys::IBV_WC_RDMA_READ => "read",
        COMP_SWAP = sys::IBV_WC_COMP_SWAP => "compare-and-swap",
        FETCH_ADD = sys::IBV_WC_FETCH_ADD => "fetch-and-add",
        BIND_MW = sys::IBV_WC_BIND_MW => "bind window",
        LOCAL_INV = sys::IBV_WC_LOCAL_INV => "local invalidate",
        RECV = sys::IBV_WC_RECV => "receive",
        RECV_RDMA_WITH_IMM = sys::IBV_WC_RECV_RDMA_WITH_IMM => "write with immediate received",
    }
}

bitflags::bitflags! {
    /// What else a completion has.
    #[doc(alias = "ibv_wc_flags")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct WcFlags: u32 {
        /// The first 40 bytes of a UD receive hold a global route header.
        const GRH = sys::IBV_WC_GRH;
        /// There is an immediate value.
        const WITH_IMM = sys::IBV_WC_WITH_IMM;
        /// The device verified the IP checksums.
        const IP_CSUM_OK = sys::IBV_WC_IP_CSUM_OK;
        /// The message invalidated a key.
        const WITH_INV = sys::IBV_WC_WITH_INV;
    }
}

crate::__display_flags!(WcFlags);

/// One completion. Fields that a failed completion lacks are `None`.
#[doc(alias = "ibv_wc")]
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Wc(sys::ibv_wc);

impl Wc {
    /// The request's id.
    #[inline]
    pub fn wr_id(&self) -> u64 {
        self.0.wr_id
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> WcStatus {
        WcStatus(self.0.status)
    }

    /// The local QP's number.
    #[inline]
    pub fn qp_num(&self) -> u32 {
        self.0.qp_num
    }

    /// The vendor's code for a failure.
    #[inline]
    pub fn vendor_err(&self) -> u32 {
        self.0.vendor_err
    }

    /// What completed. On EFA an RDMA read reports `SEND`.
    #[inline]
    pub fn opcode(&self) -> Option<WcOpcode> {
        self.when_ok(WcOpcode(self.0.opcode))
    }

    /// The bytes that a receive or a read brought. On UD that includes 40 for the GRH.
    #[inline]
    pub fn byte_len(&self) -> Option<u32> {
        self.when_ok(self.0.byte_len)
    }

    /// What else the completion has.
    #[inline]
    pub fn flags(&self) -> Option<WcFlags> {
        self.when_ok(WcFlags::from_bits_retain(self.0.wc_flags))
    }

    /// The immediate value, in host byte order.
    #[inline]
    pub fn imm(&self) -> Option<u32> {
        self.flags()?.contains(WcFlags::WITH_IMM).then(|| self.imm_unchecked())
    }

    /// The number of the QP that sent a datagram.
    #[inline]
    pub fn src_qp(&self) -> Option<u32> {
        self.when_ok(self.0.src_qp)
    }

    /// The LID that a datagram came from. On EFA it is the number of the sender's address handle.
    #[inline]
    pub fn slid(&self) -> Option<u16> {
        self.when_ok(self.0.slid)
    }

    /// The service level that a datagram came with, on InfiniBand. On Ethernet mlx5 puts the
    /// packet's type here, so a reply must not copy it.
    #[inline]
    pub fn service_level(&self) -> Option<u8> {
        self.when_ok(self.0.sl)
    }

    /// The immediate field, which means something only if the flags say so.
    #[inline]
    pub(crate) fn imm_unchecked(&self) -> u32 {
        // SAFETY: both members of the union are plain 32-bit words.
        u32::from_be(unsafe { self.0.__bindgen_anon_1.imm_data })
    }

    #[inline]
    fn when_ok<T>(&self, field: T) -> Option<T> {
        self.status().is_success().then_some(field)
    }
}

impl fmt::Debug for Wc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wc")
            .field("wr_id", &self.wr_id())
            .field("status", &self.status())
            .field("qp_num", &self.qp_num())
            .field("opcode", &self.opcode())
            .field("byte_len", &self.byte_len())
            .finish_non_exhaustive()
    }
}
