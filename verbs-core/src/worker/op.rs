//! Operations: what a request does, and with which memory.

use super::id::PeerId;
use super::lane::needs;
use super::slot::opcode;
use crate::memory::{Buf, Bufs, Region, RegionSlice, RemoteRegion};
use sealed::{Local, Piece, Shape};

/// Local memory that a send or a write can take its bytes from: any [`Sink`], or [`Inline`] bytes.
pub trait Source: Local {}

/// Local memory that a read or an atomic can put its result in.
///
/// That is a [`Buf`], a [`RegionSlice`] or a whole `&`[`Region`]; or, to gather or scatter, a
/// [`Bufs`], an array or slice of `RegionSlice`s, or a pair or triple of any of these.
pub trait Sink: Source {}

/// Bytes that are copied into the request itself, from [`Op::send_inline`] or [`Op::write_inline`].
/// A `Region` cannot be inlined, since the CPU may be unable to read it.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(&'a [u8]);

pub(super) mod sealed {
    use super::{Buf, Bufs, RegionSlice};

    #[derive(Clone, Copy, Debug)]
    pub enum Piece<'a> {
        Buf(&'a Buf),
        Slice(RegionSlice<'a>),
    }

    /// Known at compile time for each type, so that only one arm of a match on it is built.
    #[derive(Debug)]
    pub enum Shape<'a> {
        One(Piece<'a>),
        Inline(&'a [u8]),
        List,
    }

    pub trait Local {
        fn shape(&self) -> Shape<'_> {
            Shape::List
        }

        /// Visits the pieces in order. It gives the same ones every time.
        fn each(&self, visit: &mut dyn FnMut(Piece<'_>)) {
            if let Shape::One(piece) = self.shape() {
                visit(piece);
            }
        }

        /// Gives up the buffers among the pieces, or `None` for a type that never has any.
        #[inline]
        fn into_bufs(self) -> Option<Bufs>
        where
            Self: Sized,
        {
            None
        }
    }
}

impl Source for Inline<'_> {}
impl Local for Inline<'_> {
    #[inline]
    fn shape(&self) -> Shape<'_> {
        Shape::Inline(self.0)
    }
}

macro_rules! sink {
    ([$($generics:tt)*] $type:ty { $($body:tt)* }) => {
        impl<$($generics)*> Source for $type {}
        impl<$($generics)*> Sink for $type {}
        impl<$($generics)*> Local for $type { $($body)* }
    };
}

sink!([] Buf {
    #[inline]
    fn shape(&self) -> Shape<'_> {
        Shape::One(Piece::Buf(self))
    }

    #[inline]
    fn into_bufs(self) -> Option<Bufs> {
        Some(self.into())
    }
});

sink!([] RegionSlice<'_> {
    #[inline]
    fn shape(&self) -> Shape<'_> {
        Shape::One(Piece::Slice(*self))
    }
});

sink!([] &Region {
    #[inline]
    fn shape(&self) -> Shape<'_> {
        Shape::One(Piece::Slice((*self).into()))
    }
});

sink!([] Bufs {
    fn each(&self, visit: &mut dyn FnMut(Piece<'_>)) {
        self.iter().map(Piece::Buf).for_each(visit);
    }

    fn into_bufs(self) -> Option<Bufs> {
        Some(self)
    }
});

sink!([] &[RegionSlice<'_>] {
    fn each(&self, visit: &mut dyn FnMut(Piece<'_>)) {
        self.iter().copied().map(Piece::Slice).for_each(visit);
    }
});

sink!([const N: usize] [RegionSlice<'_>; N] {
    fn each(&self, visit: &mut dyn FnMut(Piece<'_>)) {
        self.as_slice().each(visit);
    }
});

sink!([A: Sink, B: Sink] (A, B) {
    fn each(&self, visit: &mut dyn FnMut(Piece<'_>)) {
        self.0.each(visit);
        self.1.each(visit);
    }

    fn into_bufs(self) -> Option<Bufs> {
        let mut bufs = self.0.into_bufs().unwrap_or_default();
        bufs.append(self.1.into_bufs().unwrap_or_default());
        Some(bufs)
    }
});

sink!([A: Sink, B: Sink, C: Sink] (A, B, C) {
    fn each(&self, visit: &mut dyn FnMut(Piece<'_>)) {
        self.0.each(visit);
        self.1.each(visit);
        self.2.each(visit);
    }

    fn into_bufs(self) -> Option<Bufs> {
        (self.0, (self.1, self.2)).into_bufs()
    }
});

/// A request for [`Worker::post`](crate::Worker::post), on the local memory `L`.
///
/// A [`Buf`] moves into the request and comes back with its [`Done`](crate::Done). A [`Region`] is
/// borrowed only for the post, and stays registered until the request is reported.
///
/// ```no_run
/// # use verbs_core::prelude::*;
/// # fn example(worker: &mut Worker, qp: QpId, header: Buf, pages: &Region, far: RemoteRegion)
/// # -> verbs_core::Result<()> {
/// worker.post(qp, Op::write(pages.slice(..4096)?, far.slice(8192..)?), 1)?;
/// worker.post(qp, Op::send((header, pages.slice(4096..5000)?)), 2)?; // gathered
/// worker.post(qp, Op::send_inline(b"done").with_imm(7), 3)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is posted"]
pub struct Op<L> {
    pub(super) local: L,
    pub(super) request: Request,
}

/// An operation without its memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) opcode: u8,
    /// `None` for a send.
    pub(super) remote: Option<Remote>,
    pub(super) imm: Option<u32>,
    pub(super) operands: Option<[u64; 2]>,
    pub(super) peer: Option<PeerId>,
    pub(super) fence: bool,
}

/// A [`RemoteRegion`] without padding, which the compiler would copy about.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remote {
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) key: u64,
}

impl Request {
    /// A copy that is made field by field. Passing the original to a function that is not inlined
    /// would keep it in memory, even where that call is not reached.
    #[inline(always)]
    #[allow(clippy::map_identity, reason = "the copy is the point")]
    pub(super) fn rebuilt(self) -> Self {
        let remote = self.remote.map(|Remote { address, len, key }| Remote { address, len, key });
        Self { remote, ..self }
    }

    #[inline(always)]
    pub(super) fn fills_local(&self) -> bool {
        self.opcode >= opcode::READ
    }

    #[inline(always)]
    pub(super) fn needs(&self, inline: bool) -> u32 {
        let when = |wanted: bool, bit: u32| if wanted { bit } else { 0 };
        1 << self.opcode
            | if self.peer.is_some() { needs::NAMED_PEER } else { needs::OWN_PEER }
            | when(self.fence, needs::FENCE)
            | when(inline && self.remote.is_some(), needs::INLINE_WRITE)
            | when(self.imm.is_some() && self.fills_local(), needs::STRAY_IMM)
    }
}

impl<L> Op<L> {
    #[inline(always)]
    fn new(opcode: u8, local: L, remote: Option<RemoteRegion>, operands: Option<[u64; 2]>) -> Self {
        let remote = remote.map(|far| Remote {
            address: far.address(),
            len: far.len(),
            key: far.key().raw().into(),
        });
        Self {
            local,
            request: Request { opcode, remote, imm: None, operands, peer: None, fence: false },
        }
    }

    /// Adds an immediate value to a send or a write, which the peer gets with a receive. So such a
    /// write uses up a receive, though not its buffer. A read or an atomic with one is refused.
    #[inline(always)]
    pub fn with_imm(mut self, imm: u32) -> Self {
        self.request.opcode = match self.request.opcode {
            opcode::SEND => opcode::SEND_IMM,
            opcode::WRITE => opcode::WRITE_IMM,
            other => other,
        };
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
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        self.request.fence = true;
        self
    }
}

impl<L: Source> Op<L> {
    /// Sends `from` to the peer's next receive.
    #[inline(always)]
    pub fn send(from: L) -> Self {
        Self::new(opcode::SEND, from, None, None)
    }

    /// Writes `from` to the start of `to`, which must be at least as long.
    #[inline(always)]
    pub fn write(from: L, to: RemoteRegion) -> Self {
        Self::new(opcode::WRITE, from, Some(to), None)
    }
}

impl<'a> Op<Inline<'a>> {
    /// Sends a copy of `bytes`, up to the queue pair's [`max_inline`](crate::QpCaps::max_inline).
    /// No bytes at all work on any queue pair.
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
    #[inline(always)]
    pub fn read(into: L, from: RemoteRegion) -> Self {
        Self::new(opcode::READ, into, Some(from), None)
    }

    /// Stores `swap` in the aligned word at the start of `word` if that holds `compare`. `old` is
    /// one piece of 8 bytes, and gets what the word held.
    #[inline(always)]
    pub fn compare_swap(old: L, word: RemoteRegion, compare: u64, swap: u64) -> Self {
        Self::new(opcode::COMPARE_SWAP, old, Some(word), Some([compare, swap]))
    }

    /// Adds `amount` to the aligned word at the start of `word`. `old` is one piece of 8 bytes, and
    /// gets what the word held.
    #[inline(always)]
    pub fn fetch_add(old: L, word: RemoteRegion, amount: u64) -> Self {
        Self::new(opcode::FETCH_ADD, old, Some(word), Some([amount, 0]))
    }
}
