//! Registration: the C object under regions and pools.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::diagnose::{Asked, unregistered};
use super::{Block, DmaBuf, WhenFull};
use crate::domain::PdCore;
use crate::error::{ErrorKind, Result};
use crate::handle::Handle;
use crate::sys;

bitflags::bitflags! {
    /// What the device and peers may do with a region, and how it is registered. The device can
    /// always read it, and remote writes and atomics imply `LOCAL_WRITE`.
    #[doc(alias = "ibv_access_flags")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// Your own reads and atomics may land in it.
        const LOCAL_WRITE = sys::IBV_ACCESS_LOCAL_WRITE;
        /// Peers may write it.
        const REMOTE_WRITE = sys::IBV_ACCESS_REMOTE_WRITE;
        /// Peers may read it.
        const REMOTE_READ = sys::IBV_ACCESS_REMOTE_READ;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = sys::IBV_ACCESS_REMOTE_ATOMIC;
        /// Memory windows may be bound to it.
        const MW_BIND = sys::IBV_ACCESS_MW_BIND;
        /// Pages are faulted in as the device touches them, instead of being pinned.
        const ON_DEMAND = sys::IBV_ACCESS_ON_DEMAND;
        /// With `ON_DEMAND`, promises that the memory is in explicit huge pages.
        const HUGETLB = sys::IBV_ACCESS_HUGETLB;
        /// Writes may land in any order until their completion, which can be much faster.
        /// Devices without it ignore it.
        const RELAXED_ORDERING = sys::IBV_ACCESS_RELAXED_ORDERING;
    }
}

crate::__display_flags!(Access);

impl Access {
    pub(super) fn with_implied(self) -> Self {
        let writes = self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC);
        if writes { self | Self::LOCAL_WRITE } else { self }
    }
}

/// A registration, which keeps its memory's owner alive until the device has let go.
pub(crate) struct Mr {
    handle: Handle<sys::ibv_mr, (Arc<PdCore>, Box<dyn Send + Sync>)>,
}

impl Mr {
    /// Registers memory by address. Requests use the same addresses.
    ///
    /// # Safety
    /// The device may access the range, as `access` says, until `owner` is dropped.
    pub(crate) unsafe fn by_address(
        pd: &Arc<PdCore>,
        start: *mut u8,
        len: usize,
        access: Access,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::reg_mr(pd, start, len, access, owner, WhenFull::ReleaseIdle) }
    }

    /// Registers a pool's block. No peer can reach it, so the device touches only the buffers that
    /// work requests name. Those are read only after their completions, so ordering can be relaxed.
    pub(super) fn of_pool(pd: &Arc<PdCore>, block: Block, when_full: WhenFull) -> Result<Self> {
        let (start, len) = (block.as_ptr(), block.len());
        let access = Access::LOCAL_WRITE | Access::RELAXED_ORDERING;
        // SAFETY: the block is the only user of its memory, and it moves into the registration.
        unsafe { Self::reg_mr(pd, start, len, access, Box::new(block), when_full) }
    }

    /// # Safety
    /// As for [`by_address`](Self::by_address).
    unsafe fn reg_mr(
        pd: &Arc<PdCore>,
        start: *mut u8,
        len: usize,
        access: Access,
        owner: Box<dyn Send + Sync>,
        when_full: WhenFull,
    ) -> Result<Self> {
        let asked = Asked { start: Some(start.addr()), len, access };
        Self::register(pd, "ibv_reg_mr", asked, owner, when_full, || {
            let register = pd.context().verbs().ibv_reg_mr_iova2.get()?;
            let iova = start.expose_provenance() as u64;
            // SAFETY: the domain is live, and the caller vouches for the memory.
            Ok(move |access| unsafe { register(pd.raw(), start.cast(), len, iova, access) })
        })
    }

    /// Registers part of a dma-buf. The kernel takes its own reference to it.
    pub(super) fn dma_buf(
        pd: &Arc<PdCore>,
        part: &DmaBuf<'_>,
        access: Access,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        let DmaBuf { fd, offset, len, iova, .. } = *part;
        Self::register(
            pd,
            "ibv_reg_dmabuf_mr",
            Asked { start: None, len, access },
            owner,
            WhenFull::ReleaseIdle,
            || {
                let register = pd.context().verbs().ibv_reg_dmabuf_mr.get()?;
                let fd = fd.as_raw_fd();
                // SAFETY: the domain is live and the descriptor is open. No Rust object is involved.
                Ok(move |access| unsafe {
                    register(pd.raw(), offset, len, iova, fd, access as c_int)
                })
            },
        )
    }

    fn register<F: Fn(u32) -> *mut sys::ibv_mr>(
        pd: &Arc<PdCore>,
        verb: &'static str,
        asked: Asked,
        owner: Box<dyn Send + Sync>,
        when_full: WhenFull,
        prepare: impl FnOnce() -> Result<F>,
    ) -> Result<Self> {
        let (context, Asked { len, access, .. }) = (pd.context(), asked);
        context.require_data_path("registering memory")?;
        if len == 0 {
            return Err(context.error(ErrorKind::InvalidInput, "cannot register 0 bytes"));
        }
        if access.contains(Access::ON_DEMAND) && !context.attr().on_demand_paging {
            return Err(context.error(ErrorKind::Unsupported, "the device has no on-demand paging"));
        }
        let deregister = context.verbs().ibv_dereg_mr.named()?;
        let register = prepare()?;
        let attempt = |access: Access| context.pointer(verb, || register(access.bits()));
        // mana's first drivers refuse the flag, where they should ignore it.
        let may_refuse = access.contains(Access::RELAXED_ORDERING) && !context.quirks().is_proven;
        let raw = when_full.run(|| {
            attempt(access)
                .or_else(|error| match error.errno() {
                    Some(libc::EINVAL | libc::EOPNOTSUPP) if may_refuse => {
                        attempt(access - Access::RELAXED_ORDERING)
                    }
                    _ => Err(error),
                })
                .map_err(|error| unregistered(context, error, asked))
        })?;
        // SAFETY: the registration is new, and this is its library's destructor.
        Ok(Self { handle: unsafe { context.own(raw, deregister, (Arc::clone(pd), owner)) } })
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_mr {
        self.handle.raw()
    }

    pub(super) fn pd(&self) -> &PdCore {
        &self.handle.parents().0
    }

    pub(super) fn origin(&self) -> crate::fork::Origin {
        self.handle.origin()
    }

    /// The local key and the remote one.
    pub(crate) fn keys(&self) -> (u32, u32) {
        // SAFETY: the registration is live, and its keys never change.
        unsafe { ((*self.raw()).lkey, (*self.raw()).rkey) }
    }

    pub(crate) fn close(self) -> Result<()> {
        self.handle.close()
    }
}
