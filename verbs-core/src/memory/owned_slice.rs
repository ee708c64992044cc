//! A range of a region that borrows nothing.

use std::ops::{Range, RangeBounds};

use super::{Region, RegionSlice, RemoteRegion, resolve};
use crate::error::Result;

/// A [`RegionSlice`] that holds a clone of its [`Region`], so that it can go through a channel or into
/// a task. It works wherever a `RegionSlice` does, by value or by reference.
///
/// Cloning and dropping it are two atomic operations each, which posting by reference avoids. A
/// request does not give it back, and keeps the region registered by itself.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, .. } = pair();
/// # let target = pd.alloc_region(4096, Access::REMOTE_WRITE)?;
/// # let far = target.remote();
/// let (requests, inbox) = std::sync::mpsc::channel();
/// let region = pd.alloc_region(8192, Access::empty())?;
/// requests.send(Op::write(region.owned_slice(4096..)?, far)).unwrap();
/// drop(region);
///
/// worker.post(a, inbox.recv().unwrap(), 0)?;
/// # next_done(&mut worker).result()?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct OwnedSlice {
    region: Region,
    /// `offset + len` is within the region.
    offset: usize,
    len: usize,
}

impl Region {
    /// A range of the region that can outlive this handle.
    ///
    /// # Errors
    /// `OutOfBounds`.
    #[inline]
    pub fn owned_slice(&self, range: impl RangeBounds<usize>) -> Result<OwnedSlice> {
        self.slice(range).map(OwnedSlice::from)
    }
}

impl OwnedSlice {
    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A range of this range.
    ///
    /// # Errors
    /// `OutOfBounds`.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (start, len) = resolve(range, self.len)?;
        Ok(Self { region: self.region.clone(), offset: self.offset + start, len })
    }

    /// The same range, borrowed.
    #[inline]
    pub fn as_slice(&self) -> RegionSlice<'_> {
        self.region.within(self.offset, self.len)
    }

    /// What a peer needs to reach this range. See [`Region::remote`].
    pub fn remote(&self) -> RemoteRegion {
        self.as_slice().remote()
    }

    /// The whole region, for its copies and atomics.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Where the slice lies in its [`region`](Self::region).
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

impl From<Region> for OwnedSlice {
    #[inline]
    fn from(region: Region) -> Self {
        Self { offset: 0, len: region.len(), region }
    }
}

impl From<RegionSlice<'_>> for OwnedSlice {
    #[inline]
    fn from(slice: RegionSlice<'_>) -> Self {
        let offset = (slice.address - RegionSlice::from(slice.region).address) as usize;
        Self { region: slice.region.clone(), offset, len: slice.len() }
    }
}

impl<'a> From<&'a OwnedSlice> for RegionSlice<'a> {
    #[inline]
    fn from(slice: &'a OwnedSlice) -> Self {
        slice.as_slice()
    }
}
