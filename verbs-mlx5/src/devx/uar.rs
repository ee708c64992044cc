//! Doorbell registers for the queues that commands create.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::Arc;

use verbs_core::provider::{ContextExt, ErrorExt, Handle, sole_owner};
use verbs_core::{Context, ErrorKind, Result};

use crate::sys;

/// How the CPU maps a [`Uar`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum UarKind {
    /// With write combining, so that the register can take a whole request. It is yours alone. Some
    /// virtual machines have none.
    #[doc(alias = "MLX5DV_UAR_ALLOC_TYPE_BF")]
    BlueFlame,
    /// Uncached, for doorbells of 8 bytes. The whole context shares one.
    #[doc(alias = "MLX5DV_UAR_ALLOC_TYPE_NC")]
    NonCached,
}

/// A doorbell register, in a page of the device's: a user access region. Clones share the one register.
///
/// ```
/// # use verbs_doctest::*;
/// use rdma_verbs::mlx5::devx::{Uar, UarKind};
///
/// # let Rig { ctx, .. } = rig("mlx5:devx=on");
/// let uar = Uar::new(&ctx, UarKind::BlueFlame).or_else(|_| Uar::new(&ctx, UarKind::NonCached))?;
/// println!("queues on page {} ring at {:p}", uar.page_id(), uar.doorbell());
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "mlx5dv_devx_uar")]
#[derive(Clone)]
pub struct Uar(Arc<Handle<sys::mlx5dv_devx_uar, Parents>>);

struct Parents {
    page_id: u32,
    page: *mut c_void,
    doorbell: *mut c_void,
    context: Context,
}

// SAFETY: the pointers are only handed out, never followed.
unsafe impl Send for Parents {}
// SAFETY: as for `Send`.
unsafe impl Sync for Parents {}

/// `mlx5dv_devx_free_uar`, with the result that a destructor has.
unsafe extern "C" fn free(uar: *mut sys::mlx5dv_devx_uar) -> c_int {
    match sys::functions().and_then(|functions| functions.mlx5dv_devx_free_uar.get()) {
        // SAFETY: the handle calls this once, with its live register.
        Ok(free) => unsafe { free(uar) },
        Err(_) => return libc::EOPNOTSUPP,
    }
    0
}

impl Uar {
    /// Allocates a register. libmlx5 keeps its page until the context is closed.
    ///
    /// # Errors
    /// `Unsupported` if the machine lacks that kind, or on another vendor's device. `OutOfMemory` if the
    /// device has no page left.
    #[doc(alias = "mlx5dv_devx_alloc_uar")]
    pub fn new(context: &Context, kind: UarKind) -> Result<Self> {
        let (verb, alloc) = sys::functions_for(context.device())?.mlx5dv_devx_alloc_uar.named()?;
        let flags = match kind {
            UarKind::BlueFlame => sys::MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF,
            UarKind::NonCached => sys::MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC,
        };
        // SAFETY: the context is live and is libmlx5's.
        let raw = context.pointer(verb, || unsafe { alloc(context.as_raw().cast(), flags) });
        let raw = raw.map_err(|error| match (kind, error.kind()) {
            (UarKind::BlueFlame, ErrorKind::Unsupported) => error
                .because("the machine has no write combining")
                .with_remedy("use `UarKind::NonCached`"),
            _ => error,
        })?;
        // SAFETY: the register is live, and nothing writes these fields while it is allocated.
        let sys::mlx5dv_devx_uar { reg_addr, base_addr, page_id, .. } = unsafe { raw.read() };
        let parents =
            Parents { page_id, page: base_addr, doorbell: reg_addr, context: context.clone() };
        // SAFETY: each allocation is freed once. For the register that a context shares, that does nothing.
        Ok(Self(Arc::new(unsafe { context.own(raw, ("mlx5dv_devx_free_uar", free), parents) })))
    }

    /// The number by which commands name its page, in their field `uar_page`.
    pub fn page_id(&self) -> u32 {
        self.0.parents().page_id
    }

    /// The register, which takes the first 8 bytes of a queue pair's last request.
    #[doc(alias = "reg_addr")]
    pub fn doorbell(&self) -> *mut c_void {
        self.0.parents().doorbell
    }

    /// The start of its page, through which a CQ is armed.
    #[doc(alias = "base_addr")]
    pub fn page(&self) -> *mut c_void {
        self.0.parents().page
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.parents().context
    }

    /// The `struct mlx5dv_devx_uar *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw().cast()
    }

    /// Gives the register back now.
    ///
    /// # Errors
    /// `Busy` while a clone or an object that uses it is alive; the last of them then gives it back.
    #[doc(alias = "mlx5dv_devx_free_uar")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "UAR")?.close()
    }
}

impl fmt::Debug for Uar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Uar")
            .field("device", &self.context().name())
            .field("page_id", &self.page_id())
            .finish_non_exhaustive()
    }
}
