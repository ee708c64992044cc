//! Operations: what a request does, and with which memory.

use super::id::PeerId;
use super::limits::Needs;
use super::opcode::Opcode;
use crate::memory::{Buf, Bufs, FrozenBuf, OwnedSlice, Region, RegionSlice, RemoteRegion};
use sealed::{Entry, Local, Registered, Shape};

/// Local memory that a send or a write can take its bytes from: any [`Sink`]; a [`FrozenBuf`], by value
/// or by reference; a pair or triple of these; or [`Inline`] bytes.
pub trait Source: Local {}

/// Local memory that a read or an atomic can put its result in.
///
/// That is a [`Buf`], a [`RegionSlice`], an [`OwnedSlice`] by value or by reference, or a whole
/// `&`[`Region`]; or, to gather or scatter, a [`Bufs`], an array or slice of `RegionSlice`s, or a pair
/// or triple of any of these.
pub trait Sink: Source + Registered {}

/// Bytes that are copied into the request itself, from [`Op::send_inline`] or [`Op::write_inline`].
/// A `Region` cannot be inlined, since the CPU may be unable to read it.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(&'a [u8]);

pub(super) mod sealed {
    use super::{Buf, Bufs, RegionSlice};

    /// The memory of one scatter/gather entry.
    #[derive(Clone, Copy, Debug)]
    pub enum Entry<'a> {
        Buf(&'a Buf),
        Slice(RegionSlice<'a>),
    }

    /// Known at compile time for each type, so that only one arm of a match on it is built.
    #[derive(Debug)]
    pub enum Shape<'a> {
        One(Entry<'a>),
        Inline(&'a [u8]),
        List,
    }

    /// The request table relies on these methods to describe memory that the value owns or borrows,
    /// so only this file can implement them.
    pub trait Local: super::only_here::Implemented {
        fn shape(&self) -> Shape<'_> {
            Shape::List
        }

        /// Visits the scatter/gather entries in order. It gives the same ones every time. Handing
        /// `visit` back, in place of borrowing it, lets it be inlined.
        #[inline(always)]
        fn each<F: FnMut(Entry<'_>)>(&self, mut visit: F) -> F
        where
            Self: Sized,
        {
            if let Shape::One(sge) = self.shape() {
                visit(sge);
            }
            visit
        }

        /// Gives up the buffers among the entries, or `None` for a type that never has any, and
        /// drops nothing. The rest may have a region's last handle, whose drop runs a user's code and can
        /// panic, so the request table drops it only once it is consistent.
        #[inline]
        fn into_parts(self) -> (Option<Bufs>, impl Sized)
        where
            Self: Sized,
        {
            (None, self)
        }

        /// The buffers of a request that was refused.
        #[inline]
        fn into_bufs(self) -> Option<Bufs>
        where
            Self: Sized,
        {
            let (bufs, rest) = self.into_parts();
            // A value that is being returned is leaked if a later drop panics.
            drop(rest);
            bufs
        }
    }

    /// Memory that is all in scatter/gather entries, as inline bytes are not.
    pub trait Registered: Local {}
}

mod only_here {
    pub trait Implemented {}
}

impl only_here::Implemented for Inline<'_> {}
impl Source for Inline<'_> {}
impl Local for Inline<'_> {
    #[inline]
    fn shape(&self) -> Shape<'_> {
        Shape::Inline(self.0)
    }
}

macro_rules! source {
    ([$($generics:tt)*] $type:ty { $($body:tt)* }) => {
        impl<$($generics)*> only_here::Implemented for $type {}
        impl<$($generics)*> Source for $type {}
        impl<$($generics)*> Registered for $type {}
        impl<$($generics)*> Local for $type { $($body)* }
    };
}

macro_rules! sink {
    ([$($generics:tt)*] $type:ty { $($body:tt)* }) => {
        source!([$($generics)*] $type { $($body)* });
        impl<$($generics)*> Sink for $type {}
    };
}

/// Gives `$kind` a handle to one range of a region, and a reference to that.
macro_rules! handle {
    ($kind:ident, $type:ty, $as_slice:ident) => {
        handle!(@one $kind, $type, $as_slice);
        handle!(@one $kind, &$type, $as_slice);
    };
    (@one $kind:ident, $type:ty, $as_slice:ident) => {
        $kind!([] $type {
            #[inline]
            fn shape(&self) -> Shape<'_> {
                Shape::One(Entry::Slice(self.$as_slice()))
            }
        });
    };
}

handle!(sink, OwnedSlice, as_slice);
handle!(source, FrozenBuf, as_region_slice);

sink!([] Buf {
    #[inline]
    fn shape(&self) -> Shape<'_> {
        Shape::One(Entry::Buf(self))
    }

    #[inline]
    fn into_parts(self) -> (Option<Bufs>, impl Sized) {
        (Some(self.into()), ())
    }
});

sink!([] RegionSlice<'_> {
    #[inline]
    fn shape(&self) -> Shape<'_> {
        Shape::One(Entry::Slice(*self))
    }
});

sink!([] &Region {
    #[inline]
    fn shape(&self) -> Shape<'_> {
        Shape::One(Entry::Slice((*self).into()))
    }
});

sink!([] Bufs {
    #[inline(always)]
    fn each<F: FnMut(Entry<'_>)>(&self, mut visit: F) -> F {
        for buf in self.iter() {
            visit(Entry::Buf(buf));
        }
        visit
    }

    #[inline]
    fn into_parts(self) -> (Option<Bufs>, impl Sized) {
        (Some(self), ())
    }
});

sink!([] &[RegionSlice<'_>] {
    #[inline(always)]
    fn each<F: FnMut(Entry<'_>)>(&self, mut visit: F) -> F {
        for &slice in *self {
            visit(Entry::Slice(slice));
        }
        visit
    }
});

sink!([const N: usize] [RegionSlice<'_>; N] {
    #[inline(always)]
    fn each<F: FnMut(Entry<'_>)>(&self, visit: F) -> F {
        self.as_slice().each(visit)
    }
});

impl<A: Sink, B: Sink> Sink for (A, B) {}
source!([A: Registered, B: Registered] (A, B) {
    #[inline(always)]
    fn each<F: FnMut(Entry<'_>)>(&self, visit: F) -> F {
        self.1.each(self.0.each(visit))
    }

    #[inline]
    fn into_parts(self) -> (Option<Bufs>, impl Sized) {
        let (first, second) = (self.0.into_parts(), self.1.into_parts());
        let bufs = match (first.0, second.0) {
            (Some(mut first), Some(second)) => {
                first.append(second);
                Some(first)
            }
            (first, second) => first.or(second),
        };
        (bufs, (first.1, second.1))
    }
});

impl<A: Sink, B: Sink, C: Sink> Sink for (A, B, C) {}
source!([A: Registered, B: Registered, C: Registered] (A, B, C) {
    #[inline(always)]
    fn each<F: FnMut(Entry<'_>)>(&self, visit: F) -> F {
        self.2.each(self.1.each(self.0.each(visit)))
    }

    #[inline]
    fn into_parts(self) -> (Option<Bufs>, impl Sized) {
        (self.0, (self.1, self.2)).into_parts()
    }
});

/// The entries of a [`Sink`] without its buffers, for which `None` stands. With the buffers that a
/// refusal gives back, it can be posted again.
#[cfg(feature = "tokio")]
pub(super) struct Outline(Vec<Option<OwnedSlice>>);

#[cfg(feature = "tokio")]
impl Outline {
    pub(super) fn of(sink: impl Sink) -> (Self, Bufs) {
        let mut entries = Vec::new();
        _ = sink.each(|entry| match entry {
            Entry::Buf(_) => entries.push(None),
            Entry::Slice(slice) => entries.push(Some(slice.into())),
        });
        (Self(entries), sink.into_bufs().unwrap_or_default())
    }

    /// The sink again. `bufs` are those that came out of it.
    pub(super) fn with(&self, bufs: Bufs) -> impl Sink {
        Filled(self, bufs)
    }
}

#[cfg(feature = "tokio")]
struct Filled<'a>(&'a Outline, Bufs);

#[cfg(feature = "tokio")]
sink!([] Filled<'_> {
    fn each<F: FnMut(Entry<'_>)>(&self, mut visit: F) -> F {
        let mut bufs = self.1.iter().map(Entry::Buf);
        for entry in &self.0.0 {
            let slice = entry.as_ref().map(|slice| Entry::Slice(slice.as_slice()));
            slice.or_else(|| bufs.next()).into_iter().for_each(&mut visit);
        }
        visit
    }

    fn into_parts(self) -> (Option<Bufs>, impl Sized) {
        (Some(self.1), ())
    }
});

/// A work request for [`Worker::post`](crate::Worker::post), on the local memory `L`.
///
/// A [`Buf`] moves into the request and comes back with its [`Done`](crate::Done). A [`Region`] is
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
