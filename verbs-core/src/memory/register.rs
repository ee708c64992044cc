//! Making a [`Region`] of memory that exists: a block, an address, a dma-buf, or another region's.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::backing::{Backing, Owner, Place};
use super::{Access, Block, Region};
use crate::domain::{PdCore, ProtectionDomain};
use crate::error::{Error, ErrorExt, ErrorKind, Result};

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
        Self::of_backing(pd.as_pd().core(), backing, access, self.as_ptr().is_some())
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
}
