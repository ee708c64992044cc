//! Memory that commands name by number.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use verbs_core::provider::{ContextExt, Handle, sole_owner, unregistered, zero_block};
use verbs_core::{Access, Block, Context, ErrorKind, Result};

use super::command;
use crate::sys;

/// Pinned memory for the rings and doorbell records of DEVX objects. The device may write to all of it.
/// Clones share the one registration.
///
/// ```
/// # use verbs_doctest::*;
/// use rdma_verbs::Block;
/// use rdma_verbs::mlx5::devx::Umem;
///
/// # let Rig { ctx, .. } = rig("mlx5:devx=on");
/// let ring = Umem::new(&ctx, Block::pages(4096)?)?;
/// println!("commands name the {} bytes at {:p} as {}", ring.size(), ring.as_ptr(), ring.id());
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "mlx5dv_devx_umem")]
#[derive(Clone)]
pub struct Umem(Arc<Handle<sys::mlx5dv_devx_umem, Parents>>);

struct Parents {
    start: *mut u8,
    size: usize,
    _owner: Box<dyn Send + Sync>,
    context: Context,
}

// SAFETY: the pointer is only handed out, never followed.
unsafe impl Send for Parents {}
// SAFETY: as for `Send`.
unsafe impl Sync for Parents {}

impl Umem {
    /// Zeroes `block` and registers it.
    ///
    /// # Errors
    /// `MemoryLimit` beyond the locked-memory limit, `InvalidInput` for an empty block or a context
    /// without DEVX, `Unsupported` on a device without it, and `InvalidState` for a block that a
    /// forked child has inherited.
    #[doc(alias = "mlx5dv_devx_umem_reg")]
    pub fn new(context: &Context, mut block: Block) -> Result<Self> {
        zero_block(&mut block)?;
        // SAFETY: the block is the only user of its bytes, which stay until it is dropped.
        unsafe { Self::from_raw(context, block.as_ptr(), block.len(), block) }
    }

    /// Registers memory from anywhere, such as a GPU's under a peer-memory driver, and leaves its bytes
    /// as they are. `owner` is dropped once it is deregistered, which is never if that fails.
    ///
    /// # Safety
    /// Until `owner` is dropped, the `size` bytes at `start` stay where they are, and are never copied
    /// on write. While an object uses them, nothing holds a reference to them.
    ///
    /// # Errors
    /// As for [`new`](Self::new). It is `InvalidInput` if the memory is not mapped for writing.
    pub unsafe fn from_raw(
        context: &Context,
        start: *mut u8,
        size: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let functions = sys::functions_for(context.device())?;
        let (verb, register) = functions.mlx5dv_devx_umem_reg.named()?;
        let deregister = functions.mlx5dv_devx_umem_dereg.named()?;
        if size == 0 {
            return Err(context.error(ErrorKind::InvalidInput, "cannot register 0 bytes"));
        }
        let access = Access::LOCAL_WRITE;
        // SAFETY: the context is live and is libmlx5's. The rest is the caller's promise.
        let raw = context.pointer(verb, || unsafe {
            register(context.as_raw().cast(), start.cast(), size, access.bits())
        });
        let raw = raw.map_err(|error| match error.errno() {
            Some(libc::EINVAL | libc::EPROTONOSUPPORT) => {
                command::explain(error, "the range is valid")
            }
            _ => unregistered(context, error, start.addr(), size, access),
        })?;
        let parents = Parents { start, size, _owner: Box::new(owner), context: context.clone() };
        // SAFETY: the registration is new, and this is its library's destructor.
        Ok(Self(Arc::new(unsafe { context.own(raw, deregister, parents) })))
    }

    /// The number by which commands name it.
    #[doc(alias = "umem_id")]
    pub fn id(&self) -> u32 {
        // SAFETY: the registration is live, and the field never changes.
        unsafe { (*self.0.raw()).umem_id }
    }

    /// Where the memory starts. The device shares it, so use volatile accesses and barriers.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.parents().start
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.parents().size
    }

    /// The device that it is registered with.
    pub fn context(&self) -> &Context {
        &self.0.parents().context
    }

    /// The `struct mlx5dv_devx_umem *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw().cast()
    }

    /// Deregisters and frees the memory now, and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a clone or an object that uses it is alive; the last of them then frees it. After
    /// any other error, the memory is leaked.
    #[doc(alias = "mlx5dv_devx_umem_dereg")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "UMEM")?.close()
    }
}

impl fmt::Debug for Umem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Umem")
            .field("device", &self.context().name())
            .field("id", &self.id())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
