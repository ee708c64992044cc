//! What the driver asks of a workload's contender. `c/workload.h` has the same declarations in C.
//!
//! A contender has one queue pair, whose peer is the driver's. Before each round the driver writes
//! new page numbers into the contender's two lists. Request `i` has the id `i + 1`, which is also
//! its immediate value if it has one, and moves the local page `local[i]` to or from the remote
//! page `remote[i]`. A receiver returns the sum of each message's length and first word.

use std::ffi::{c_char, c_void};

use crate::rounds::Run;

/// The bytes of a page or a message.
pub const PAYLOAD: usize = 256;
/// The first of two SGEs, which is in an area of its own. The second has the rest of the payload.
pub const HEADER: usize = 16;
/// The bytes of an inline write, which fits one block of an mlx5 WQE, and of an inline send.
pub const SHORT_INLINE: usize = 8;
pub const LONG_INLINE: usize = 64;
/// The pages of each side's memory.
pub const AREA_PAGES: usize = 1024;
/// How many receives a receiver keeps posted.
pub const RECV_DEPTH: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum Work {
    Pages,
    PageReads,
    Ring,
    SrqRing,
    RegionWrite,
    WriteImm,
    PeerWrite,
    TwoSge,
    Recv,
    EmptyPoll,
    SendImm,
    RegionRead,
    InlineWrite,
    InlineSend,
    SecondWorker,
    SrqRecv,
}

impl Work {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pages" => Self::Pages,
            "page-reads" => Self::PageReads,
            "ring" => Self::Ring,
            "srq-ring" => Self::SrqRing,
            "region-write" | super::tasks::NAME => Self::RegionWrite,
            "write-imm" => Self::WriteImm,
            "peer-write" => Self::PeerWrite,
            "two-sge" => Self::TwoSge,
            "recv" => Self::Recv,
            "empty-poll" => Self::EmptyPoll,
            "send-imm" => Self::SendImm,
            "region-read" => Self::RegionRead,
            "inline-write" => Self::InlineWrite,
            "inline-send" => Self::InlineSend,
            "second-worker" => Self::SecondWorker,
            "srq-recv" => Self::SrqRecv,
            _ => return None,
        })
    }

    /// Whether the contender receives, and the driver sends.
    pub fn receives(self) -> bool {
        matches!(self, Self::Ring | Self::SrqRing | Self::Recv | Self::SrqRecv)
    }

    pub fn reads(self) -> bool {
        matches!(self, Self::PageReads | Self::RegionRead)
    }

    pub fn sends(self) -> bool {
        matches!(self, Self::SendImm | Self::InlineSend)
    }

    pub fn has_imm(self) -> bool {
        matches!(self, Self::SendImm | Self::WriteImm)
    }

    /// The bytes of a request that has them inline.
    pub fn inline_len(self) -> Option<usize> {
        match self {
            Self::InlineWrite => Some(SHORT_INLINE),
            Self::InlineSend => Some(LONG_INLINE),
            _ => None,
        }
    }
}

#[derive(Debug)]
#[repr(C)]
pub struct Task {
    pub device: *const c_char,
    pub work: Work,
    pub batch: u32,
    pub send_depth: u32,
    pub cq_entries: u32,
    pub efa: bool,
    pub classic_post: bool,
    pub classic_poll: bool,
    pub peer_qp_num: u32,
    pub peer_psn: u32,
    pub rkey: u32,
    /// A DC target's access key.
    pub peer_key: u64,
    /// The address of the remote pages.
    pub far: u64,
}

/// A contender that is ready. Its memory is never freed.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Offer {
    pub run: Option<Run>,
    pub rig: *mut c_void,
    /// [`AREA_PAGES`] pages, and as many headers.
    pub near: *mut u8,
    pub headers: *mut u8,
    /// The lists, which have room for a batch.
    pub local: *mut u32,
    pub remote: *mut u32,
    pub qp_num: u32,
    /// A sender's poll returns the sum of all the ids. Otherwise it returns the last.
    pub reports_each: bool,
}

/// A C contender's `workload_open`. False if it fails.
pub type Open = unsafe extern "C" fn(task: &Task, offer: &mut Offer) -> bool;
