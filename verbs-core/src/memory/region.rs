//! Shared registered memory.

use std::ffi::c_void;
use std::fmt;
use std::ops::RangeBounds;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::backing::{Backing, Owner, Place, Registration};
use super::indirect::IndirectKey;
use super::use_count::{DeferredDrops, Shared, StillUsed, UseCount};
use super::{Access, Block, RemoteKey, RemoteRegion, resolve};
use crate::domain::{PdCore, ProtectionDomain};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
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
/// [`ProtectionDomain::alloc_region`] makes one of fresh host memory.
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

/// Part of a dma-buf, such as GPU memory, for [`Region::from_dma_buf`].
#[derive(Clone, Copy, Debug)]
pub struct DmaBuf<'fd> {
    pub(super) fd: BorrowedFd<'fd>,
    pub(super) offset: u64,
    pub(super) len: usize,
    pub(super) iova: u64,
    keeps_descriptor: bool,
}

impl<'fd> DmaBuf<'fd> {
    /// The `len` bytes at `offset` in the dma-buf `fd`.
    pub fn new(fd: BorrowedFd<'fd>, offset: u64, len: usize) -> Self {
        Self { fd, offset, len, iova: offset, keeps_descriptor: false }
    }

    /// The address that requests use for the first byte, by default the offset. It must lie as far
    /// into a page as the offset does.
    #[must_use]
    pub fn iova(self, iova: u64) -> Self {
        Self { iova, ..self }
    }

    /// Has the region keep a duplicate of the descriptor, which [`Region::register_on`] needs. It is
    /// closed when the last registration ends.
    #[must_use]
    pub fn keep_descriptor(self) -> Self {
        Self { keeps_descriptor: true, ..self }
    }
}

impl Region {
    /// Zeroes and registers a block, such as one of huge pages. `LOCAL_WRITE` is implied.
    ///
    /// # Errors
    /// `MemoryLimit` beyond the locked-memory limit, and `OutOfMemory` if the device has no room for it.
    /// `Unsupported` or `InvalidInput` for an `access` that the device lacks.
    pub fn from_block(
        pd: &(impl ProtectionDomain + ?Sized),
        mut block: Block,
        access: Access,
    ) -> Result<Self> {
        block.zero(block.len())?;
        let (start, len) = (block.as_ptr(), block.len());
        // SAFETY: a block is the only user of its memory, and it moves into the region.
        let backing = unsafe { Self::backing_at(start, len, Backing::ANY_ACCESS, Box::new(block)) };
        Self::of_backing(pd.as_pd().core(), &backing, access | Access::LOCAL_WRITE, true)
    }

    /// Registers host memory that something else owns. `owner` is dropped once the memory is
    /// deregistered [everywhere](Self::register_on), which is never if that fails, and never in a forked child.
    ///
    /// # Errors
    /// `InvalidInput` if the range is empty or cannot be pinned, as when it is not mapped, and those of
    /// [`from_block`](Self::from_block).
    ///
    /// # Safety
    /// Until `owner` is dropped, the `len` bytes at `start` stay mapped and initialised, and are
    /// writable if `access` lets anyone write. No Rust reference to bytes exists while the device,
    /// a peer or this region's methods write them, and no `&mut` while they read them.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn from_raw(
        pd: &(impl ProtectionDomain + ?Sized),
        start: *mut u8,
        len: usize,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let backing = unsafe { Self::backing_at(start, len, access, Box::new(owner)) };
        Self::of_backing(pd.as_pd().core(), &backing, access, true)
    }

    /// Registers memory by an address that the CPU cannot use, such as a GPU's under a peer-memory
    /// driver. The region's copies and atomics give `Unsupported`.
    ///
    /// # Errors
    /// Those of [`from_raw`](Self::from_raw). Without a peer-memory driver, a GPU's memory cannot be
    /// pinned.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn from_device_address(
        pd: &(impl ProtectionDomain + ?Sized),
        start: *mut u8,
        len: usize,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let backing = unsafe { Self::backing_at(start, len, access, Box::new(owner)) };
        Self::of_backing(pd.as_pd().core(), &backing, access, false)
    }

    /// Registers part of a dma-buf, whose descriptor may be closed afterwards. The region's copies
    /// and atomics give `Unsupported`.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { pd, .. } = rig("mlx5");
    /// # // On the simulator, a file stands in for the GPU's dma-buf.
    /// # let gpu_memory = tempfile::tempfile()?;
    /// # gpu_memory.set_len(1 << 20)?;
    /// use rdma_verbs::DmaBuf;
    /// use std::os::fd::AsFd;
    ///
    /// // The descriptor is from the GPU's driver, such as CUDA's cuMemGetHandleForAddressRange.
    /// let cache = Region::from_dma_buf(&pd, DmaBuf::new(gpu_memory.as_fd(), 0, 1 << 20), Access::REMOTE_WRITE)?;
    /// assert_eq!(cache.to_vec(..8).unwrap_err().kind(), ErrorKind::Unsupported);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Unsupported` if the provider or the kernel takes no dma-bufs. `InvalidInput` if the range is
    /// empty, the kernel refuses the descriptor, or the offset and the iova lie differently in a page.
    /// `OutOfBounds` if either overflows.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn from_dma_buf(
        pd: &(impl ProtectionDomain + ?Sized),
        part: DmaBuf<'_>,
        access: Access,
    ) -> Result<Self> {
        let (pd, access) = (pd.as_pd().core(), access.with_implied());
        let DmaBuf { offset, len, iova, .. } = part;
        let page = super::page_size() as u64;
        if offset.max(iova).checked_add(len as u64).is_none() {
            let cause = format!("{len} bytes at offset {offset:#x} and iova {iova:#x} overflow");
            return Err(pd.context().error(ErrorKind::OutOfBounds, cause));
        }
        if offset % page != iova % page {
            let cause = format!("offset {offset:#x} and iova {iova:#x} lie differently in a page");
            return Err(pd.context().error(ErrorKind::InvalidInput, cause));
        }
        let fd = part.keeps_descriptor.then(|| part.fd.try_clone_to_owned()).transpose();
        let fd = fd.map_err(|error| Error::from_io("fcntl", &error))?;
        let place = Place::DmaBuf { fd, offset };
        // SAFETY: the kernel keeps a dma-buf alive for each registration, and no Rust object is in it.
        let backing = unsafe { Backing::new(place, (iova, len), access, Box::new(())) };
        Ok(Self::new(pd, backing.register_dma_buf(pd, &part, access)?, access, false))
    }

    /// Registers the same memory once more: on another NIC, in another domain, or with other rights.
    ///
    /// The result is a region of its own, with its own keys and the same addresses. Each registration
    /// can be closed or dropped alone, in any order, and the memory lives until the last has ended.
    /// Each pins the memory, and counts against the locked-memory limit.
    ///
    /// Memory that the library allocated, a block and a vector can get any `access`. Any other gets no
    /// right beyond those of its first registration; only `RELAXED_ORDERING` and `ON_DEMAND` can be added.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let _nics = plug("mlx5,mlx5");
    /// # let pds = rdma_verbs::Device::list()?.iter().map(|it| it.open()?.alloc_pd()).collect::<Result<Vec<_>, _>>()?;
    /// let first = pds[0].alloc_region(1 << 20, Access::REMOTE_WRITE)?;
    /// let second = first.register_on(&pds[1], first.access())?;
    /// first.write(0, b"shared")?;
    /// first.close()?;
    /// assert_eq!(second.to_vec(..6)?, b"shared");
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// - `PermissionDenied` for a right that the memory's owner did not give.
    /// - `InvalidState` for a dma-buf without [`DmaBuf::keep_descriptor`], or in a forked child.
    /// - `Unsupported` for an indirect key.
    /// - `MemoryLimit`, or another failure to register. This region is unchanged.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register_on(
        &self,
        pd: &(impl ProtectionDomain + ?Sized),
        access: Access,
    ) -> Result<Self> {
        let backing = self.registration("registering it again")?.backing();
        Self::of_backing(pd.as_pd().core(), backing, access, self.0.host.is_some())
    }

    /// The process's limit on registered memory in bytes (`ulimit -l`), or `None` if unlimited.
    pub fn locked_memory_limit() -> Option<u64> {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the pointer is to a live local.
        unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
        (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
    }

    /// # Safety
    /// As for [`from_raw`](Self::from_raw), with `granted` as its `access`.
    pub(super) unsafe fn backing_at(
        start: *mut u8,
        len: usize,
        granted: Access,
        owner: Owner,
    ) -> Arc<Backing> {
        let range = (start.expose_provenance() as u64, len);
        // SAFETY: the caller's promise.
        unsafe { Backing::new(Place::Address, range, granted.with_implied(), owner) }
    }

    /// Registers `backing`. `is_host` says that the CPU can access it at its address.
    pub(super) fn of_backing(
        pd: &Arc<PdCore>,
        backing: &Arc<Backing>,
        access: Access,
        is_host: bool,
    ) -> Result<Self> {
        let access = backing.complete(access);
        Ok(Self::new(pd, backing.register(pd, access)?, access, is_host))
    }

    fn new(pd: &PdCore, own: Registration, access: Access, is_host: bool) -> Self {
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
