//! Keeping every queue away from an offset that its library
//! [cannot map](crate::quirks::Quirks::cannot_map_offset).
//!
//! The kernel gives each new ring the lowest free offset in the context's descriptor. So once that is the
//! bad one, every further queue fails. An unused CQ whose ring spans it prevents that.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::{Device, Presence};
use crate::error::Result;
use crate::handle::Handle;
use crate::sys::{self, call};

/// The bytes of a `struct siw_cqe`.
const CQE_LEN: u32 = 32;

/// The unused CQ. It must be dropped before its context is closed.
pub(super) type Filler = Handle<sys::ibv_cq, ()>;

/// # Safety
/// The context is an open one of `device`, and has no queue yet.
pub(super) unsafe fn cover(
    offset: u32,
    device: &Device,
    context: NonNull<sys::ibv_context>,
    presence: &Arc<Presence>,
) -> Result<Filler> {
    let verbs = &device.library().verbs;
    let (create, destroy) = (verbs.ibv_create_cq.get()?, verbs.ibv_destroy_cq.named()?);
    let entries = (offset / CQE_LEN + 1) as c_int;
    // SAFETY: the caller's promise. The CQ is new, and this is its library's destructor.
    unsafe {
        let new = || create(context.as_ptr(), entries, ptr::null_mut(), ptr::null_mut(), 0);
        let cq = Handle::new(
            call::pointer("ibv_create_cq", new)?,
            destroy,
            Arc::clone(&device.name),
            (),
        );
        Ok(cq.on_device(Arc::clone(presence)))
    }
}
