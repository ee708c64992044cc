//! librdmacm: its types and its function table.

mod bindings;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::OnceLock;

pub(super) use bindings::*;

use crate::error::Result;
use crate::sys::library::load_sibling;
use crate::sys::loader::{SharedObject, load_once};

crate::__symbols! {
    pub(super) struct Functions {
        rdma_create_event_channel: PFN_rdma_create_event_channel = "RDMACM_1.0" since 0,
        rdma_destroy_event_channel: PFN_rdma_destroy_event_channel = "RDMACM_1.0" since 0,
        rdma_create_id: PFN_rdma_create_id = "RDMACM_1.0" since 0,
        rdma_destroy_id: PFN_rdma_destroy_id = "RDMACM_1.0" since 0,
        rdma_migrate_id: PFN_rdma_migrate_id = "RDMACM_1.0" since 0,
        rdma_get_cm_event: PFN_rdma_get_cm_event = "RDMACM_1.0" since 0,
        rdma_ack_cm_event: PFN_rdma_ack_cm_event = "RDMACM_1.0" since 0,
        rdma_set_option: PFN_rdma_set_option = "RDMACM_1.0" since 0,
        rdma_bind_addr: PFN_rdma_bind_addr = "RDMACM_1.0" since 0,
        rdma_listen: PFN_rdma_listen = "RDMACM_1.0" since 0,
        rdma_resolve_addr: PFN_rdma_resolve_addr = "RDMACM_1.0" since 0,
        rdma_resolve_route: PFN_rdma_resolve_route = "RDMACM_1.0" since 0,
        rdma_connect: PFN_rdma_connect = "RDMACM_1.0" since 0,
        rdma_accept: PFN_rdma_accept = "RDMACM_1.0" since 0,
        rdma_reject: PFN_rdma_reject = "RDMACM_1.0" since 0,
        rdma_disconnect: PFN_rdma_disconnect = "RDMACM_1.0" since 0,
        rdma_establish: PFN_rdma_establish = "RDMACM_1.2" since 23,
        rdma_init_qp_attr: PFN_rdma_init_qp_attr = "RDMACM_1.2" since 23,
    }
}

fn open() -> Result<SharedObject> {
    // SAFETY: it is one of rdma-core's libraries.
    unsafe { load_sibling("librdmacm.so.1", "librdmacm1") }
}

/// The address of anything that librdmacm exports, for a function that this crate does not wrap. It loads
/// the library if need be. See [`Library::symbol`](crate::Library::symbol).
///
/// # Errors
/// `NoLibrary`; `Unsupported` if the loaded release lacks the symbol.
#[doc(alias = "dlsym", alias = "dlvsym")]
pub fn symbol(name: &str, version: Option<&str>) -> Result<NonNull<c_void>> {
    open()?.symbol("librdmacm", name, version)
}

/// Loads the library, once.
pub(super) fn functions() -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Functions> = OnceLock::new();
    // SAFETY: librdmacm's versioned symbols have the types in its header.
    let load = || unsafe {
        let library = open()?;
        Ok(Functions::load(|name, version| library.address(name, Some(version))))
    };
    load_once(&FUNCTIONS, load)
}
