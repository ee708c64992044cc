//! Protection domains: what queues and memory must share to be used together.

mod allocator;
mod parent;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

pub use allocator::{AllocRequest, Allocation, Allocator};
pub(crate) use allocator::{blaming_allocator, dropping_blocks_after};
pub(crate) use parent::ThreadClaim;
pub use parent::{ParentDomain, ParentDomainBuilder, ThreadDomain};

use crate::ah::{Ah, AhAttr};
use crate::device::Context;
use crate::error::{ErrorKind, Result};
use crate::handle::{Handle, ObjectId, sole_owner};
use crate::memory::{Access, Block, Buf, BufCache, BufPool, Region, WhenFull};
use crate::srq::{Srq, SrqOptions};
use crate::sys;

/// Anything that stands for a protection domain: a [`Pd`], a [`ParentDomain`], or your own wrapper.
///
/// Only [`as_pd`](Self::as_pd) is required. The library calls it once for each operation and
/// trusts only the handle that it got, so no implementation can cause unsoundness.
pub trait ProtectionDomain {
    /// The core handle.
    fn as_pd(&self) -> &Pd;

    /// The device that the domain is on.
    fn context(&self) -> &Context {
        self.as_pd().0.core.context()
    }

    /// A zeroed [`Buf`] of `len` bytes, from pools that the domain grows as needed and keeps.
    /// Above 64 KiB each buffer is a registration of its own, so keep those or use a [`BufPool`].
    ///
    /// A pool with no buffer out is idle. The idle pools of every domain in the process are
    /// released before a registration fails for lack of memory, and this domain's by
    /// [`release_idle_pools`](Self::release_idle_pools).
    ///
    /// # Errors
    /// `MemoryLimit` if a new pool would exceed the locked-memory limit, and `OutOfMemory` if the host
    /// or the device has no room for it. `MessageTooLong` from 4 GiB on.
    fn alloc_buf(&self, len: usize) -> Result<Buf> {
        let pd = self.as_pd();
        pd.0.bufs.get(&pd.0.core, len)
    }

    /// A [`Buf`] that holds a copy of `bytes`.
    ///
    /// # Errors
    /// Those of [`alloc_buf`](Self::alloc_buf).
    fn buf_from(&self, bytes: &[u8]) -> Result<Buf> {
        let mut buf = self.as_pd().alloc_buf(bytes.len())?;
        buf.copy_from_slice(bytes);
        Ok(buf)
    }

    /// Deregisters and frees the pools behind [`alloc_buf`](Self::alloc_buf) that have no buffer
    /// out, and returns their size in bytes. Later buffers come from new pools. A [`BufPool`] of
    /// your own is never released. [`BufPool::release_all_idle`] covers every domain.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { pd, .. } = rig("mlx5");
    /// let buf = pd.alloc_buf(4096)?;
    /// assert_eq!(pd.release_idle_pools()?, 0);
    /// drop(buf);
    /// assert!(pd.release_idle_pools()? >= 4096);
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// The first failure to deregister. That pool is leaked, and the others are still released.
    fn release_idle_pools(&self) -> Result<usize> {
        self.as_pd().0.bufs.release_idle()
    }

    /// A pool of `count` buffers of `size` bytes, in one registration. Each buffer also takes 72 bytes
    /// of the heap.
    ///
    /// # Errors
    /// `MemoryLimit` beyond the locked-memory limit, and `OutOfMemory` if the host or the device has no
    /// room for it. `InvalidInput` if `count` is 0 or the total overflows, and `MessageTooLong` for a
    /// `size` of 4 GiB or more.
    fn alloc_pool(&self, count: usize, size: usize) -> Result<BufPool> {
        BufPool::allocate(self.as_pd().core(), count, size, WhenFull::ReleaseIdle)
    }

    /// A zeroed [`Region`] of `len` bytes of host memory. See `Region` for other kinds of memory.
    ///
    /// # Errors
    /// `MemoryLimit` beyond the locked-memory limit, and `OutOfMemory` if the host or the device has no
    /// room for it. `InvalidInput` if `len` is 0. `Unsupported` or `InvalidInput` for an `access` that
    /// the device lacks.
    #[doc(alias = "ibv_reg_mr")]
    fn alloc_region(&self, len: usize, access: Access) -> Result<Region> {
        Region::from_block(self.as_pd(), WhenFull::ReleaseIdle.run(|| Block::pages(len))?, access)
    }

    /// A shared receive queue for the raw tier.
    ///
    /// # Errors
    /// `Unsupported` if the device has no SRQs, as on EFA. `InvalidInput` if the depth or the SGE count
    /// is 0 or beyond the device's limit, and on a thread domain.
    #[doc(alias = "ibv_create_srq")]
    fn create_srq(&self, options: &SrqOptions) -> Result<Srq> {
        let pd = self.as_pd();
        pd.core().require_locks("an SRQ", "Srq::new_unchecked")?;
        // SAFETY: the domain has no thread domain.
        unsafe { Srq::new_unchecked(pd, options) }
    }

    /// An address handle for the raw tier.
    ///
    /// # Errors
    /// `Unreachable` if a RoCE peer's Ethernet address cannot be resolved. `InvalidInput` if the device
    /// has no such port, or refuses the path.
    #[doc(alias = "ibv_create_ah")]
    fn create_ah(&self, attr: &AhAttr) -> Result<Ah> {
        Ah::new(self.as_pd().core(), attr)
    }
}

macro_rules! forward_as_pd {
    ($($pointer:ty),*) => {$(
        impl<T: ProtectionDomain + ?Sized> ProtectionDomain for $pointer {
            fn as_pd(&self) -> &Pd {
                T::as_pd(self)
            }
        }
    )*};
}

forward_as_pd!(&T, Box<T>, Arc<T>, std::rc::Rc<T>);

/// A protection domain (PD): the queue pairs and memory regions that may be used together. Clones share
/// the one C object. Its verbs are those of [`ProtectionDomain`].
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, .. } = rig("mlx5");
/// let pd = ctx.alloc_pd()?;
/// let message = pd.buf_from(b"hello")?; // for one request at a time
/// let pool = pd.alloc_pool(64, 4096)?; // many such, in one registration
/// let table = pd.alloc_region(1 << 20, Access::REMOTE_READ)?; // for peers to read
/// let worker = Worker::new(&pd, ctx.create_cq(256)?)?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_pd")]
#[derive(Clone)]
pub struct Pd(Arc<Shared>);

/// The cached pools point to the core, so they cannot live in it. They are dropped first, so that
/// a thread that is releasing one never holds the last reference to the core.
struct Shared {
    bufs: BufCache,
    core: Arc<PdCore>,
}

/// What a domain's children keep alive.
pub(crate) struct PdCore {
    handle: Handle<sys::ibv_pd, Parents>,
    /// The same for a domain and all parent domains over it, which share their keys.
    pub(crate) keys: ObjectId,
}

struct Parents {
    context: Context,
    parent: Option<parent::Parts>,
}

impl PdCore {
    pub(crate) fn raw(&self) -> *mut sys::ibv_pd {
        self.handle.raw()
    }

    pub(crate) fn context(&self) -> &Context {
        &self.handle.parents().context
    }

    fn parts(&self) -> Option<&parent::Parts> {
        self.handle.parents().parent.as_ref()
    }

    /// The domain that this one is over, or else itself.
    pub(crate) fn plain(self: &Arc<Self>) -> &Arc<Self> {
        self.parts().map_or(self, |parts| &parts.plain)
    }

    pub(crate) fn is_parent(&self) -> bool {
        self.parts().is_some()
    }

    pub(crate) fn has_allocator(&self) -> bool {
        self.parts().is_some_and(|parts| parts.callbacks.is_some())
    }

    pub(crate) fn has_thread_domain(&self) -> bool {
        self.parts().is_some_and(|parts| parts.thread_domain.is_some())
    }

    /// Refuses to make `what` safely on a thread domain, where it would have no locks.
    pub(crate) fn require_locks(&self, what: &str, instead: &str) -> Result<()> {
        if !self.has_thread_domain() {
            return Ok(());
        }
        let cause = format!(
            "{what} on a thread domain has no locks; create it in a Worker, or with {instead}"
        );
        Err(self.context().error(ErrorKind::InvalidInput, cause))
    }

    pub(crate) fn require_same_keys(&self, other: &Self, what: &str) -> Result<()> {
        self.context().require_same(other.context(), what)?;
        if self.keys == other.keys {
            return Ok(());
        }
        let cause = format!("the {what} belongs to another protection domain");
        Err(self.context().error(ErrorKind::WrongDomain, cause))
    }
}

impl Pd {
    fn new(core: PdCore) -> Self {
        Self(Arc::new(Shared { bufs: BufCache::new(), core: Arc::new(core) }))
    }

    pub(crate) fn plain(&self) -> Self {
        Self(Arc::new(Shared { bufs: BufCache::new(), core: Arc::clone(self.core().plain()) }))
    }

    /// The `struct ibv_pd *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.core().raw().cast()
    }

    /// Frees the domain now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a clone or a child is alive; the last of them then frees it.
    #[doc(alias = "ibv_dealloc_pd")]
    pub fn close(self) -> Result<()> {
        let Shared { bufs, core } = sole_owner(self.0, "protection domain")?;
        bufs.close()?;
        sole_owner(core, "protection domain")?.handle.close()
    }

    pub(crate) fn core(&self) -> &Arc<PdCore> {
        &self.0.core
    }
}

impl ProtectionDomain for Pd {
    fn as_pd(&self) -> &Pd {
        self
    }
}

impl fmt::Debug for Pd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pd").field(&self.core().handle).finish()
    }
}

impl Context {
    /// Allocates a protection domain.
    ///
    /// # Errors
    /// `OutOfMemory` if the device has no more. `Busy` for a Gaudi context's second.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn alloc_pd(&self) -> Result<Pd> {
        let alloc = self.verbs().ibv_alloc_pd.get()?;
        let free = self.verbs().ibv_dealloc_pd.named()?;
        // SAFETY: the context is live.
        let raw = self.pointer("ibv_alloc_pd", || unsafe { alloc(self.raw()) })?;
        // SAFETY: the domain is new, and this is its library's destructor.
        let handle =
            unsafe { self.own(raw, free, Parents { context: self.clone(), parent: None }) };
        Ok(Pd::new(PdCore { handle, keys: ObjectId::next() }))
    }
}
