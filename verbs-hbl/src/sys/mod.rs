//! libhbl's functions. No package has its header, so their types are written out here.

mod structs;

use std::ffi::c_int;

pub use structs::*;
use verbs_core::provider::symbols;
use verbs_core::sys::{ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_qp, ibv_qp_attr};

type OnContext<Attr, Out> = unsafe extern "C" fn(*mut ibv_context, *mut Attr) -> Out;

symbols! {
    /// The functions that every ABI has. Only the public library is known to version them.
    pub struct Functions {
        hbldv_is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool = "HBL_1.0" since 0,
        hbldv_open_device:
            unsafe extern "C" fn(*mut ibv_device, *mut UcontextAttr) -> *mut ibv_context
            = "HBL_1.0" since 0,
        hbldv_query_device: OnContext<DeviceAttr, c_int> = "HBL_1.0" since 0,
        hbldv_set_port_ex: OnContext<PortExAttr, c_int> = "HBL_1.0" since 0,
        hbldv_query_port:
            unsafe extern "C" fn(*mut ibv_context, u32, *mut QueryPortAttr) -> c_int
            = "HBL_1.0" since 0,
        hbldv_create_cq:
            unsafe extern "C" fn(
                *mut ibv_context, c_int, *mut ibv_comp_channel, c_int, *mut CqAttr,
            ) -> *mut ibv_cq
            = "HBL_1.0" since 0,
        hbldv_query_cq:
            unsafe extern "C" fn(*mut ibv_cq, *mut QueryCqAttr) -> c_int = "HBL_1.0" since 0,
        hbldv_modify_qp:
            unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut QpAttr) -> c_int
            = "HBL_1.0" since 0,
        hbldv_query_qp:
            unsafe extern "C" fn(*mut ibv_qp, *mut QueryQpAttr) -> c_int = "HBL_1.0" since 0,
        hbldv_create_usr_fifo: OnContext<UsrFifoAttr, *mut UsrFifo> = "HBL_1.0" since 0,
        hbldv_destroy_usr_fifo: unsafe extern "C" fn(*mut UsrFifo) -> c_int = "HBL_1.0" since 0,
        hbldv_create_encap: OnContext<EncapAttr, *mut Encap> = "HBL_1.0" since 0,
        hbldv_destroy_encap: unsafe extern "C" fn(*mut Encap) -> c_int = "HBL_1.0" since 0,
    }
}

/// A struct with zeroes behind it. None carries its size, and Intel has appended fields without a
/// new symbol, so a release that we have not seen may read or write more than we know of.
#[repr(C)]
pub struct Roomy<T> {
    pub value: T,
    spare: [u8; 256],
}

impl<T> Roomy<T> {
    pub fn new(value: T) -> Self {
        Self { value, spare: [0; 256] }
    }

    /// A pointer through which the spare bytes may be reached too.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        std::ptr::from_mut(self).cast()
    }
}

impl<T: Default> Default for Roomy<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}
