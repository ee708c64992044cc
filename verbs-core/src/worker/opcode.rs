//! The operations of a send queue. Everything that depends on one matches on it exhaustively, so
//! the compiler lists the places that a new one needs.

use crate::qp::SendOps;
use crate::sys;

/// What a work request of the send queue does. Its discriminant is only an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    /// An RDMA write.
    Write,
    /// An RDMA write with an immediate value.
    WriteImm,
    /// A send.
    Send,
    /// A send with an immediate value.
    SendImm,
    /// An RDMA read.
    Read,
    /// An atomic compare-and-swap.
    CompareSwap,
    /// An atomic fetch-and-add.
    FetchAdd,
}

impl Opcode {
    /// Every opcode, in the order of the discriminants.
    pub const ALL: [Self; 7] = [
        Self::Write,
        Self::WriteImm,
        Self::Send,
        Self::SendImm,
        Self::Read,
        Self::CompareSwap,
        Self::FetchAdd,
    ];

    /// Its `enum ibv_wr_opcode`.
    #[inline]
    pub const fn verb(self) -> u32 {
        match self {
            Self::Write => sys::IBV_WR_RDMA_WRITE,
            Self::WriteImm => sys::IBV_WR_RDMA_WRITE_WITH_IMM,
            Self::Send => sys::IBV_WR_SEND,
            Self::SendImm => sys::IBV_WR_SEND_WITH_IMM,
            Self::Read => sys::IBV_WR_RDMA_READ,
            Self::CompareSwap => sys::IBV_WR_ATOMIC_CMP_AND_SWP,
            Self::FetchAdd => sys::IBV_WR_ATOMIC_FETCH_AND_ADD,
        }
    }

    /// What a queue pair must have been created with to post it.
    #[inline]
    pub(super) const fn send_op(self) -> SendOps {
        match self {
            Self::Write => SendOps::WRITE,
            Self::WriteImm => SendOps::WRITE_WITH_IMM,
            Self::Send => SendOps::SEND,
            Self::SendImm => SendOps::SEND_WITH_IMM,
            Self::Read => SendOps::READ,
            Self::CompareSwap => SendOps::COMPARE_SWAP,
            Self::FetchAdd => SendOps::FETCH_ADD,
        }
    }

    /// The same operation with an immediate value, if it can carry one.
    #[inline]
    pub(super) const fn with_imm(self) -> Option<Self> {
        match self {
            Self::Write | Self::WriteImm => Some(Self::WriteImm),
            Self::Send | Self::SendImm => Some(Self::SendImm),
            Self::Read | Self::CompareSwap | Self::FetchAdd => None,
        }
    }

    /// Whether the device writes to the request's local memory.
    #[inline]
    pub(super) const fn fills_local(self) -> bool {
        match self {
            Self::Write | Self::WriteImm | Self::Send | Self::SendImm => false,
            Self::Read | Self::CompareSwap | Self::FetchAdd => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Opcode;

    #[test]
    fn each_opcode_is_listed_at_its_index() {
        assert!(Opcode::ALL.iter().enumerate().all(|(index, &opcode)| opcode as usize == index));
    }
}
