//! The local memory that a request can use.

use crate::memory::{Buf, Bufs, FrozenBuf, OwnedSlice, Region, RegionSlice};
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

/// Bytes that are copied into the request itself, from [`Op::send_inline`](crate::Op::send_inline) or [`Op::write_inline`](crate::Op::write_inline).
/// A `Region` cannot be inlined, since the CPU may be unable to read it.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub(super) &'a [u8]);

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
