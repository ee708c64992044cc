//! Buffers that nothing writes any more, and that many requests can therefore share.
//!
//! **Invariant.** The [`Buf`] belongs to a private view, a [`Region`] with no right to write, no remote
//! key and no access for the CPU. Requests count their uses in it as in any region. Neither the view
//! nor a slice of it reaches the user.

use std::fmt;
use std::ops::{Deref, RangeBounds};

use super::{Access, Buf, OwnedSlice, Region, RegionSlice};
use crate::error::Result;

/// The read-only bytes of a [`Buf`], from [`Buf::freeze`]. Clones and slices share them, and any number
/// of sends and writes, of any workers of the domain, can have them at once.
///
/// It is a [`Source`](crate::Source), by value or by reference, alone or in a pair or triple. No peer
/// can reach it. The buffer returns to its pool when the last handle is dropped and the last request is
/// reported. `bytes::Bytes::from_owner` takes it.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, b, .. } = pair();
/// # for _ in 0..2 { worker.recv(b, pd.alloc_buf(64)?, 0)?; }
/// let body = pd.buf_from(b"one body for all")?.freeze();
/// worker.post(a, Op::send(&body), 1)?;
/// worker.post(a, Op::send((pd.buf_from(b"header, ")?, body.slice(4..)?)), 2)?;
/// assert_eq!(&body[..3], b"one"); // it can be read meanwhile
/// # for _ in 0..4 { next_done(&mut worker).result()?; }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
pub struct FrozenBuf(OwnedSlice);

impl Buf {
    /// Makes the first `len` bytes read-only and shareable. It copies and registers nothing, and
    /// allocates a little on the heap.
    pub fn freeze(self) -> FrozenBuf {
        let (sge, keys) = (self.sge(), self.keys());
        let range = (sge.address(), sge.len() as usize);
        FrozenBuf(Region::view(Box::new(self), keys, range, sge.lkey(), Access::empty()).into())
    }
}

impl FrozenBuf {
    /// A range of the bytes, which shares them.
    ///
    /// # Errors
    /// `OutOfBounds`.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// For the request table alone.
    #[inline]
    pub(crate) fn as_region_slice(&self) -> RegionSlice<'_> {
        self.0.as_slice()
    }
}

impl Deref for FrozenBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let start = std::ptr::with_exposed_provenance(self.0.as_slice().address as usize);
        // SAFETY: the range is within the buffer, which the view keeps and nothing writes.
        unsafe { std::slice::from_raw_parts(start, self.0.len()) }
    }
}

impl AsRef<[u8]> for FrozenBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for FrozenBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FrozenBuf({} bytes)", self.len())
    }
}
