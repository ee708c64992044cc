//! libefa: its types, and its function table.

mod bindings;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::OnceLock;

pub(crate) use bindings::*;
use verbs_core::provider::{self, ContextExt, ErrorExt};
use verbs_core::{Context, Error, ErrorKind, Result};

provider::symbols! {
    pub(crate) struct Efadv {
        efadv_create_driver_qp: PFN_efadv_create_driver_qp = "EFA_1.0" since 24,
        efadv_create_qp_ex: PFN_efadv_create_qp_ex = "EFA_1.1" since 26,
        efadv_query_ah: PFN_efadv_query_ah = "EFA_1.1" since 26,
        efadv_query_device: PFN_efadv_query_device = "EFA_1.1" since 26,
        efadv_create_cq: PFN_efadv_create_cq = "EFA_1.2" since 43,
        efadv_cq_from_ibv_cq_ex: PFN_efadv_cq_from_ibv_cq_ex = "EFA_1.2" since 43,
        efadv_query_mr: PFN_efadv_query_mr = "EFA_1.3" since 50,
        efadv_query_qp_wqs: PFN_efadv_query_qp_wqs = "EFA_1.4" since 59,
        efadv_query_cq: PFN_efadv_query_cq = "EFA_1.4" since 59,
        efadv_get_max_sq_depth: PFN_efadv_get_max_sq_depth = "EFA_1.5" since 63,
        efadv_get_max_rq_depth: PFN_efadv_get_max_rq_depth = "EFA_1.5" since 63,
        efadv_create_comp_cntr: PFN_efadv_create_comp_cntr = "EFA_1.7" since 65,
    }
}

fn open() -> Result<provider::SharedObject> {
    // SAFETY: it is one of rdma-core's libraries.
    unsafe { provider::load_sibling("libefa.so.1", "ibverbs-providers") }
}

/// The address of anything that libefa exports, for a function that this crate does not wrap. It loads
/// the library if need be. See [`Library::symbol`](verbs_core::Library::symbol).
///
/// # Errors
/// `NoLibrary`; `Unsupported` if the loaded release lacks the symbol.
#[doc(alias = "dlsym", alias = "dlvsym")]
pub fn symbol(name: &str, version: Option<&str>) -> Result<NonNull<c_void>> {
    open()?.symbol("libefa", name, version)
}

static EFADV: OnceLock<Efadv> = OnceLock::new();

/// libefa's functions, for `what` on an EFA device. Another vendor's never loads the library.
pub(crate) fn efadv(context: &Context, what: &str) -> Result<&'static Efadv> {
    if !provider::is_efa(context.device()) {
        // The vendor is read from sysfs.
        let error = context.error(ErrorKind::Unsupported, format!("{what} needs an EFA device"));
        return Err(verbs_core::sys::descriptors::blame(error));
    }
    let load = || {
        // SAFETY: libefa's versioned symbols have their header's types.
        unsafe {
            let object = open()?;
            Ok(Efadv::load(|name, version| object.address(name, Some(version))))
        }
    };
    provider::load_once(&EFADV, load).map_err(|error| error.with_device(context.name()))
}

/// The functions, if [`efadv`] has given them before.
#[inline]
pub(crate) fn loaded() -> Option<&'static Efadv> {
    EFADV.get()
}

/// The `inlen` of a struct, by which libefa tells its versions apart. It is always the whole size:
/// up to rdma-core 60, a CQ's attributes that are shorter than the library's are read out of bounds.
pub(crate) const fn inlen<T>(_: &T) -> u32 {
    size_of::<T>() as u32
}

/// Refuses `what` on a release of rdma-core that is known to be older than `since`.
pub(crate) fn require_release(context: &Context, what: &str, since: u32) -> Result<(), Error> {
    match context.device().library().release() {
        Some(release) if release < since => Err(context
            .error(ErrorKind::Unsupported, format!("libefa {release} has no {what}"))
            .with_remedy(format!("it needs rdma-core {since} or later"))),
        _ => Ok(()),
    }
}
