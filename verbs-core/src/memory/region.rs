//! Shared registered memory.

use std::ffi::c_void;
use std::fmt;
use std::ops::RangeBounds;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use super::use_count::{DeferredDrops, Shared, StillUsed, UseCount};
use super::{Access, Block, Mr, RemoteKey, RemoteRegion, resolve};
use crate::domain::ProtectionDomain;
use crate::error::{Error, ErrorKind, Result};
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
    /// `None` only in tests that have no device.
    mr: Option<Mr>,
}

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
}

impl<'fd> DmaBuf<'fd> {
    /// The `len` bytes at `offset` in the dma-buf `fd`.
    pub fn new(fd: BorrowedFd<'fd>, offset: u64, len: usize) -> Self {
        Self { fd, offset, len, iova: offset }
    }

    /// The address that requests use for the first byte, by default the offset. It must lie as far
    /// into a page as the offset does.
    #[must_use]
    pub fn iova(self, iova: u64) -> Self {
        Self { iova, ..self }
    }
}

impl Region {
    /// Zeroes and registers a block, such as one of huge pages. `LOCAL_WRITE` is implied.
    pub fn from_block(
        pd: &(impl ProtectionDomain + ?Sized),
        mut block: Block,
        access: Access,
    ) -> Result<Self> {
        block.zero(block.len())?;
        let (start, len) = (block.as_ptr(), block.len());
        // SAFETY: a block is the only user of its memory, and it moves into the region.
        unsafe { Self::from_raw(pd, start, len, access | Access::LOCAL_WRITE, block) }
    }

    /// Registers host memory that something else owns. `owner` is dropped once the memory is
    /// deregistered, which is never if that fails, and never in a forked child.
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
        unsafe { Self::by_address(pd, start, len, access, Box::new(owner), NonNull::new(start)) }
    }

    /// Registers memory by an address that the CPU cannot use, such as a GPU's under a peer-memory
    /// driver. The region's copies and atomics give `Unsupported`.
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
        unsafe { Self::by_address(pd, start, len, access, Box::new(owner), None) }
    }

    /// Registers part of a dma-buf, whose descriptor may be closed afterwards. The region's copies
    /// and atomics give `Unsupported`.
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
        Ok(Self::new(Some(Mr::dma_buf(pd, &part, access)?), pd.keys, iova, len, access, None))
    }

    /// The process's limit on registered memory in bytes (`ulimit -l`), or `None` if unlimited.
    pub fn locked_memory_limit() -> Option<u64> {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the pointer is to a live local.
        unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
        (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
    }

    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    unsafe fn by_address(
        pd: &(impl ProtectionDomain + ?Sized),
        start: *mut u8,
        len: usize,
        access: Access,
        owner: Box<dyn Send + Sync>,
        host: Option<NonNull<u8>>,
    ) -> Result<Self> {
        let (pd, access) = (pd.as_pd().core(), access.with_implied());
        // SAFETY: the caller's promise.
        let mr = unsafe { Mr::by_address(pd, start, len, access, owner) }?;
        Ok(Self::new(Some(mr), pd.keys, start.addr() as u64, len, access, host))
    }

    pub(super) fn new(
        mr: Option<Mr>,
        keys: ObjectId,
        iova: u64,
        len: usize,
        access: Access,
        host: Option<NonNull<u8>>,
    ) -> Self {
        let (lkey, rkey) = mr.as_ref().map_or((0, 0), Mr::keys);
        Self(Shared::new(Core { iova, len, lkey, rkey, access, keys, host, mr }))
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

    /// The `struct ibv_mr *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.mr.as_ref().map_or(std::ptr::null_mut(), |mr| mr.raw().cast())
    }

    /// Deregisters now and reports a failure, which dropping does not. After `Ok`, no peer can
    /// reach the memory. It is `Busy` while a clone or a request uses the region; the last of them
    /// then deregisters it.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn close(self) -> Result<()> {
        let cause = match self.0.into_inner() {
            Ok(core) => return core.mr.map_or(Ok(()), Mr::close),
            Err(StillUsed::ForNow) => {
                "the region is still in use; it is destroyed with its last user"
            }
            Err(StillUsed::ForEver) => {
                "the region is leaked: a queue that could not be destroyed may still use it"
            }
        };
        Err(Error::new(ErrorKind::Busy, cause))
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
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (start, len) = resolve(range, self.len)?;
        Ok(Self { address: self.address + start as u64, len, ..self })
    }

    /// What a peer needs to reach this range. See [`Region::remote`].
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::of_region(self.address, self.len, RemoteKey::from_raw(self.region.0.rkey))
    }

    /// The range as the raw tier takes it. That is `MessageTooLong` from 4 GiB on.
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
