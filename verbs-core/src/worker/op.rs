//! Operations: what a request does.

use super::id::PeerId;
use super::limits::Needs;
use super::opcode::Opcode;
use super::source::{Inline, Sink, Source};
use crate::memory::RemoteRegion;

/// A work request for [`Worker::post`](crate::Worker::post), on the local memory `L`.
///
/// A [`Buf`](crate::Buf) moves into the request and comes back with its [`Done`](crate::Done). A [`Region`](crate::Region) is
/// borrowed only for the post, and stays registered until the request is reported.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, b, .. } = pair();
/// # let (header, pages) = (pd.buf_from(b"head")?, pd.alloc_region(8192, Access::empty())?);
/// # let theirs = pd.alloc_region(16384, Access::REMOTE_WRITE)?;
/// # let far = theirs.remote();
/// # for _ in 0..2 { worker.recv(b, pd.alloc_buf(4096)?, 0)?; }
/// worker.post(a, Op::write(pages.slice(..4096)?, far.slice(8192..)?), 1)?;
/// worker.post(a, Op::send((header, pages.slice(4096..5000)?)), 2)?; // gathered
/// worker.post(a, Op::send_inline(b"done").with_imm(7), 3)?;
/// # for _ in 0..5 { next_done(&mut worker).result()?; }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_send_wr")]
#[derive(Debug)]
#[must_use = "an operation does nothing until it is posted"]
pub struct Op<L> {
    local: L,
    request: Request,
}

/// An operation without its local memory. Only [`Op`] makes one, so its fields suit its opcode.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    opcode: Opcode,
    remote: Option<Remote>,
    imm: Option<u32>,
    operands: Option<[u64; 2]>,
    peer: Option<PeerId>,
    fence: bool,
    signaled: bool,
}

/// The remote side of a request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remote {
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) rkey: u32,
}

impl Request {
    #[inline]
    pub(super) fn opcode(&self) -> Opcode {
        self.opcode
    }

    /// `None` for a send.
    #[inline]
    pub(super) fn remote(&self) -> Option<Remote> {
        self.remote
    }

    #[inline]
    pub(super) fn imm(&self) -> Option<u32> {
        self.imm
    }

    /// What an atomic compares with or adds, and what it swaps in.
    #[inline]
    pub(super) fn operands(&self) -> Option<[u64; 2]> {
        self.operands
    }

    #[inline]
    pub(super) fn peer(&self) -> Option<PeerId> {
        self.peer
    }

    #[inline]
    pub(super) fn is_fenced(&self) -> bool {
        self.fence
    }

    #[inline]
    pub(super) fn is_signaled(&self) -> bool {
        self.signaled
    }

    /// What it needs of its queue. `inline` is whether its bytes are.
    #[inline(always)]
    pub(super) fn needs(&self, inline: bool) -> Needs {
        let when = |wanted: bool, need: Needs| if wanted { need } else { Needs::empty() };
        Needs::of(self.opcode.send_op())
            | if self.peer.is_some() { Needs::NAMED_PEER } else { Needs::OWN_PEER }
            | when(self.fence, Needs::FENCE)
            | when(self.fence && self.remote.is_some(), Needs::RDMA_FENCE)
            | when(inline && self.remote.is_some(), Needs::INLINE_WRITE)
            | when(self.imm.is_some() && self.opcode.with_imm().is_none(), Needs::STRAY_IMM)
    }
}

impl<L> Op<L> {
    #[inline(always)]
    fn new(
        opcode: Opcode,
        local: L,
        remote: Option<RemoteRegion>,
        operands: Option<[u64; 2]>,
    ) -> Self {
        let remote = remote.map(|far| Remote {
            address: far.address(),
            len: far.len(),
            rkey: far.key().raw(),
        });
        let (imm, peer, fence, signaled) = (None, None, false, false);
        Self { local, request: Request { opcode, remote, imm, operands, peer, fence, signaled } }
    }

    #[inline(always)]
    pub(super) fn parts(&self) -> (&L, Request) {
        (&self.local, self.request)
    }

    #[inline(always)]
    pub(super) fn into_local(self) -> L {
        self.local
    }

    /// Adds an immediate value to a send or a write, which the peer gets with a receive. So such a
    /// write uses up a receive, though not its buffer. A read or an atomic with one is refused.
    #[doc(alias = "IBV_WR_SEND_WITH_IMM", alias = "IBV_WR_RDMA_WRITE_WITH_IMM")]
    #[inline(always)]
    pub fn with_imm(mut self, imm: u32) -> Self {
        self.request.opcode = self.request.opcode.with_imm().unwrap_or(self.request.opcode);
        self.request.imm = Some(imm);
        self
    }

    /// Sends it to `peer`, on UD, SRD or DC. Without this it goes to the peer that the queue pair
    /// was [connected](crate::Worker::connect) to.
    #[inline(always)]
    pub fn to(mut self, peer: PeerId) -> Self {
        self.request.peer = Some(peer);
        self
    }

    /// Starts it only when the queue pair's earlier reads and atomics have finished. RC and DC only.
    #[doc(alias = "IBV_SEND_FENCE")]
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        self.request.fence = true;
        self
    }

    /// Has it reported as soon as it is finished.
    ///
    /// On an ordered queue a request otherwise shares the completion of a later one: the last of its
    /// doorbell, or one in every 32 or every quarter of the send depth, whichever is more. Ask for
    /// this when what follows may be slow, such as a send that waits for the peer's receive.
    #[doc(alias = "IBV_SEND_SIGNALED")]
    #[inline(always)]
    pub fn signaled(mut self) -> Self {
        self.request.signaled = true;
        self
    }
}

impl<L: Source> Op<L> {
    /// Sends `from` to the peer's next receive.
    #[doc(alias = "IBV_WR_SEND")]
    #[inline(always)]
    pub fn send(from: L) -> Self {
        Self::new(Opcode::Send, from, None, None)
    }

    /// Writes `from` to the start of `to`, which must be at least as long.
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    #[inline(always)]
    pub fn write(from: L, to: RemoteRegion) -> Self {
        Self::new(Opcode::Write, from, Some(to), None)
    }
}

impl<'a> Op<Inline<'a>> {
    /// Sends a copy of `bytes`, up to the queue pair's [`max_inline`](crate::QpCaps::max_inline).
    /// No bytes at all work on any queue pair.
    #[doc(alias = "IBV_SEND_INLINE")]
    #[inline(always)]
    pub fn send_inline(bytes: &'a [u8]) -> Self {
        Self::send(Inline(bytes))
    }

    /// Writes a copy of `bytes` to the start of `to`, within the same limit.
    #[inline(always)]
    pub fn write_inline(bytes: &'a [u8], to: RemoteRegion) -> Self {
        Self::write(Inline(bytes), to)
    }
}

impl<L: Sink> Op<L> {
    /// Fills `into` from the start of `from`, which must be at least as long.
    ///
    /// On an iWARP NIC `into` must be in regions with `REMOTE_WRITE`, so it cannot be a `Buf`.
    #[doc(alias = "IBV_WR_RDMA_READ")]
    #[inline(always)]
    pub fn read(into: L, from: RemoteRegion) -> Self {
        Self::new(Opcode::Read, into, Some(from), None)
    }

    /// Stores `swap` in the aligned word at the start of `word` if that holds `compare`. `old` is
    /// one SGE of 8 bytes, and gets what the word held.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    #[inline(always)]
    pub fn compare_swap(old: L, word: RemoteRegion, compare: u64, swap: u64) -> Self {
        Self::new(Opcode::CompareSwap, old, Some(word), Some([compare, swap]))
    }

    /// Adds `amount` to the aligned word at the start of `word`. `old` is one SGE of 8 bytes, and
    /// gets what the word held.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, .. } = pair();
    /// let counter = pd.alloc_region(8, Access::REMOTE_ATOMIC)?;
    /// counter.store_u64(0, 40)?;
    /// worker.post(a, Op::fetch_add(pd.alloc_buf(8)?, counter.remote(), 2), 0)?;
    ///
    /// let done = worker.wait(Duration::from_secs(5))?.into_done().unwrap();
    /// assert_eq!((done.data(), counter.load_u64(0)?), (&40u64.to_ne_bytes()[..], 42));
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    #[inline(always)]
    pub fn fetch_add(old: L, word: RemoteRegion, amount: u64) -> Self {
        Self::new(Opcode::FetchAdd, old, Some(word), Some([amount, 0]))
    }
}
