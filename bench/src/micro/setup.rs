//! What the rigs on this library have in common: the same queues as C's.

use std::ffi::{CStr, c_char, c_void};

use anyhow::Result;
use rdma_verbs::prelude::*;
use rdma_verbs::{QpSpec, efa};

use super::rig::{ENTRIES, MOST, PAGE, SMALL};

pub struct Setup {
    pub pd: ParentDomain,
    pub cq: CqOptions,
    pub spec: QpSpec,
}

impl Setup {
    /// A region of [`MOST`] pages.
    pub fn area(&self) -> Result<Region> {
        Ok(self.pd.alloc_region(MOST * PAGE, Access::REMOTE_READ | Access::REMOTE_WRITE)?)
    }
}

/// Implements [`Open`](super::rig::Open).
///
/// # Safety
/// `device` is a C string.
pub unsafe fn open<R>(device: *const c_char, rig: impl FnOnce(Setup) -> Result<R>) -> *mut c_void {
    let make = || {
        // SAFETY: the caller's promise.
        let ctx = Context::open(unsafe { CStr::from_ptr(device) }.to_str()?)?;
        let pd = ParentDomain::builder(&ctx.alloc_pd()?).thread_domain(ctx.alloc_td()?).build()?;
        let cq = CqOptions::new(ENTRIES).no_channel().single_threaded().parent_domain(&pd);
        let spec = efa::reliable(&ctx).send_depth(MOST as u32).recv_depth(MOST as u32);
        rig(Setup { pd, cq, spec: spec.send_sge(1).max_inline(SMALL as u32) })
    };
    match make() {
        Ok(rig) => Box::into_raw(Box::new(rig)).cast(),
        Err(error) => {
            eprintln!("verbs-bench: {error:#}");
            std::ptr::null_mut()
        }
    }
}
