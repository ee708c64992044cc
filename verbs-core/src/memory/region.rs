//! Shared registered memory.

use std::ffi::c_void;
use std::fmt;
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::Arc;

use super::backing::{Backing, Registration};
use super::indirect::IndirectKey;
use super::use_count::{DeferredDrops, Shared, StillUsed, UseCount};
use super::{Access, RemoteKey, RemoteRegion, resolve};
use crate::domain::PdCore;
use crate::error::{Error, ErrorKind, Result};
use crate::fork::Origin;
use crate::handle::ObjectId;
use crate::qp::Sge;

/// A memory region (MR): registered memory that any number of requests, threads and peers may use at once.
///
/// Its bytes can change at any time, so it never lends them out: it gives [copies](Self::read) and
/// [atomics](Self::load_u64). Clones share the one registration. When the last is dropped the
/// memory is deregistered at once, or if a [`Worker`](crate::Worker) has requests in it, when the
/// last of them is reported.
///
/// [`ProtectionDomain::alloc_region`](crate::ProtectionDomain::alloc_region) makes one of fresh host memory.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, .. } = pair();
/// // The owner fills a region, and tells a peer how to reach it.
/// let table = pd.alloc_region(4096, Access::REMOTE_READ)?;
/// table.write(64, b"value")?;
/// let remote = table.remote();
///
/// // The peer reads it, with no help from the owner's CPU.
/// worker.post(a, Op::read(pd.alloc_buf(5)?, remote.slice(64..)?), 0)?;
/// let done = worker.wait(Duration::from_secs(5))?.into_done().unwrap();
/// assert_eq!(done.data(), b"value");
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_mr", alias = "MemoryRegion")]
#[derive(Clone)]
pub struct Region(Shared<Core>);

struct Core {
    /// The address of the first byte, in requests.
    iova: u64,
    len: usize,
    lkey: u32,
    rkey: u32,
    access: Access,
    keys: ObjectId,
    /// The memory, if the CPU can access it.
    host: Option<NonNull<u8>>,
    holds: Holds,
}

/// What makes a region's keys valid.
enum Holds {
    Own(Registration),
    /// The region is a view of what something else has registered.
    View(#[expect(dead_code, reason = "it is only held")] Box<dyn Send + Sync>),
    /// Its bytes lie in other regions.
    Key(Box<dyn IndirectKey>),
}

pub(super) const LEAKED: &str =
    "the region is leaked: a queue that could not be destroyed may still use it";

// SAFETY: `host` is accessed only by the copies and atomics of `copy.rs`, which allow races.
unsafe impl Send for Core {}
// SAFETY: as for `Send`.
unsafe impl Sync for Core {}

impl Region {
    pub(super) fn new(pd: &PdCore, own: Registration, access: Access, is_host: bool) -> Self {
        let (Backing { iova, len, .. }, (lkey, rkey)) = (&**own.backing(), own.mr().keys());
        let (iova, len, keys) = (*iova, *len, pd.keys);
        let host = NonNull::new(std::ptr::with_exposed_provenance_mut(iova as usize));
        let (host, holds) = (host.filter(|_| is_host), Holds::Own(own));
        Self(Shared::new(Core { iova, len, lkey, rkey, access, keys, host, holds }))
    }

    /// A range under the local key of a registration that `holder` keeps alive. Neither the CPU nor a
    /// peer gets at it through the result.
    pub(super) fn view(
        holder: Box<dyn Send + Sync>,
        keys: ObjectId,
        (iova, len): (u64, usize),
        lkey: u32,
        access: Access,
    ) -> Self {
        let holds = Holds::View(holder);
        Self(Shared::new(Core { iova, len, lkey, rkey: 0, access, keys, host: None, holds }))
    }

    /// The `len` bytes from address 0 of the indirect key with this `number`.
    pub(super) fn indirect(key: Box<dyn IndirectKey>, number: u32, len: usize) -> Self {
        let (keys, access, holds) = (key.parts().keys(), key.parts().access(), Holds::Key(key));
        let (lkey, rkey) = (number, number);
        Self(Shared::new(Core { iova: 0, len, lkey, rkey, access, keys, host: None, holds }))
    }

    /// How many indirect keys lie between a request and the memory, if the region is of the domain
    /// `keys`. A view, which no key may name, is of none.
    pub(super) fn levels_in(&self, keys: ObjectId) -> Option<u8> {
        match &self.0.holds {
            Holds::Own(_) => Some(0),
            Holds::Key(key) => Some(key.parts().levels()),
            Holds::View(_) => None,
        }
        .filter(|_| self.0.keys == keys)
    }

    /// The size in bytes, which is never 0.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// How the region was registered, implied rights included.
    #[inline]
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// A range of the region, for a request.
    ///
    /// # Errors
    /// `OutOfBounds` if it is not within the region.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<RegionSlice<'_>> {
        RegionSlice::from(self).slice(range)
    }

    /// What a peer needs to reach the whole region, as far as its [`Access`] allows.
    ///
    /// Narrowing the descriptor does not narrow the key: a peer that has it can reach all of the
    /// region, through any QP of the domain, until the region is deregistered.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::of_region(self.0.iova, self.0.len, RemoteKey::from_raw(self.0.rkey))
    }

    /// The memory, if the CPU can access it. Its bytes can change at any time.
    pub fn as_ptr(&self) -> Option<NonNull<u8>> {
        self.0.host
    }

    /// The `struct ibv_mr *`, valid as long as `self` is. An indirect key has none, and gives null.
    pub fn as_raw(&self) -> *mut c_void {
        match &self.0.holds {
            Holds::Own(own) => own.mr().raw().cast(),
            Holds::View(_) | Holds::Key(_) => std::ptr::null_mut(),
        }
    }

    /// Deregisters now and reports a failure, which dropping does not. After `Ok`, no peer can reach the
    /// memory with its key.
    ///
    /// # Errors
    /// `Busy` while a clone or a request uses the region; the last of them then deregisters it.
    /// [`try_close`](Self::try_close) hands it back instead.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn close(self) -> Result<()> {
        self.deregister().map(drop)
    }

    /// [`Self::close`], which also returns the memory of a region that has a registration.
    pub(super) fn deregister(self) -> Result<Option<Arc<Backing>>> {
        let cause = match self.0.into_inner() {
            Ok(Core { holds: Holds::Own(own), .. }) => return own.deregister().map(Some),
            Ok(Core { holds: Holds::View(_), .. }) => return Ok(None),
            Ok(Core { holds: Holds::Key(key), .. }) => return key.close().map(|()| None),
            Err(StillUsed::ForNow) => {
                "the region is still in use; it is destroyed with its last user"
            }
            Err(StillUsed::ForEver) => LEAKED,
        };
        Err(Error::new(ErrorKind::Busy, cause))
    }

    pub(super) fn require_unshared(&mut self) -> Result<(), StillUsed> {
        self.0.require_unshared()
    }

    pub(super) fn origin(&self) -> Origin {
        self.0.origin()
    }

    /// Its own registration, which `what` needs.
    pub(super) fn registration(&self, what: &str) -> Result<&Registration> {
        let Holds::Own(own) = &self.0.holds else {
            let cause =
                format!("{what} is refused: an indirect key has no registration of its own");
            return Err(Error::new(ErrorKind::Unsupported, cause));
        };
        Ok(own)
    }

    /// A range that the caller has checked.
    #[inline]
    pub(super) fn within(&self, offset: usize, len: usize) -> RegionSlice<'_> {
        debug_assert!(offset <= self.len() && len <= self.len() - offset);
        RegionSlice { region: self, address: self.0.iova + offset as u64, len }
    }

    /// The count of one worker's requests in this region, or `None` if the region is not of the
    /// protection domain `keys`. That must be the same whenever `worker` is.
    #[inline]
    pub(crate) fn use_count(&self, worker: &DeferredDrops, keys: &ObjectId) -> Option<&UseCount> {
        self.known_use_count(worker).or_else(|| self.other_use_count(worker, keys))
    }

    /// [`Self::use_count`], if that was asked lately, or the worker is the region's first.
    #[inline]
    pub(crate) fn known_use_count(&self, worker: &DeferredDrops) -> Option<&UseCount> {
        self.0.known_use_count(worker)
    }

    #[cfg(test)]
    pub(crate) fn is_in_use(&self) -> bool {
        self.0.is_in_use()
    }

    #[inline(never)]
    fn other_use_count(&self, worker: &DeferredDrops, keys: &ObjectId) -> Option<&UseCount> {
        (self.0.keys == *keys).then(|| self.0.use_count(worker))
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes at {:#x}, {})", self.0.len, self.0.iova, self.0.access)
    }
}

/// A range of a [`Region`] that is known to be within it.
#[derive(Clone, Copy, Debug)]
pub struct RegionSlice<'a> {
    pub(crate) region: &'a Region,
    pub(crate) address: u64,
    len: usize,
}

impl<'a> From<&'a Region> for RegionSlice<'a> {
    #[inline]
    fn from(region: &'a Region) -> Self {
        Self { region, address: region.0.iova, len: region.0.len }
    }
}

impl RegionSlice<'_> {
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
    /// `OutOfBounds` if it is not within this one.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (start, len) = resolve(range, self.len)?;
        Ok(Self { address: self.address + start as u64, len, ..self })
    }

    /// What a peer needs to reach this range. See [`Region::remote`].
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::of_region(self.address, self.len, RemoteKey::from_raw(self.region.0.rkey))
    }

    /// The range as the raw tier takes it.
    ///
    /// # Errors
    /// `MessageTooLong` from 4 GiB on.
    #[inline]
    pub fn sge(&self) -> Result<Sge> {
        let too_long = |_| Error::new(ErrorKind::MessageTooLong, "one SGE must be under 4 GiB");
        Ok(Sge::new(self.address, self.len.try_into().map_err(too_long)?, self.lkey()))
    }

    #[inline]
    pub(crate) fn lkey(&self) -> u32 {
        self.region.0.lkey
    }
}
