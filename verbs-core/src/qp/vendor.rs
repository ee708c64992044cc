//! How a provider crate adds a kind of queue pair.

use std::fmt;
use std::ptr::NonNull;

use super::{Qp, QpAttr, Route, SendOps, Settings};
use crate::ah::Ah;
use crate::device::Context;
use crate::error::Result;
use crate::sys;

/// Where a request on an unconnected transport goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// The address handle; null for none.
    pub ah: *mut sys::ibv_ah,
    /// The peer's QP number.
    pub qp_num: u32,
    /// The Q_Key, or a DC access key.
    pub key: u64,
}

// SAFETY: the pointer is only handed to C, by `unsafe` code that knows the handle to be alive.
unsafe impl Send for Destination {}
// SAFETY: as for `Send`.
unsafe impl Sync for Destination {}

impl Default for Destination {
    fn default() -> Self {
        Self::NONE
    }
}

impl Destination {
    pub(crate) const NONE: Self = Self { ah: std::ptr::null_mut(), qp_num: 0, key: 0 };
}

/// Addresses the request that is being built, in place of `ibv_wr_set_ud_addr`. The first argument
/// is what [`QpVendor::address_setter`] returned with it.
pub type SetAddress = unsafe fn(*mut std::ffi::c_void, &Destination);

/// What a kind of queue pair can do on a device. The core fills in what it knows.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// The operations to ask for.
    pub ops: SendOps,
    /// Bytes in one send.
    pub max_send_len: u32,
    /// Bytes in one write or read.
    pub max_rdma_len: u32,
    /// SGEs in one write.
    pub write_sge: u32,
    /// Whether writes can be inline.
    pub inline_write: bool,
    /// Whether to create it for `ibv_wr_*`.
    pub extended: bool,
    /// Whether it has a receive queue, unless it is on an SRQ.
    pub receives: bool,
    /// Whether the results of small reads and atomics come in the CQE, for the CPU to copy.
    pub reads_in_cqe: bool,
    /// Why a `Worker` must refuse it.
    pub not_in_worker: Option<&'static str>,
}

/// A provider's own way to create a queue pair and make it ready.
///
/// # Safety
/// [`create`](Self::create) keeps its promise, the [`Abilities`] and
/// [`disables_scatter_to_cqe`](Self::disables_scatter_to_cqe) are true, and the address setter is right for
/// the queue pair. The safe data path relies on all of that.
pub unsafe trait QpVendor: fmt::Debug + Send + Sync {
    /// Checks the spec against the device, and corrects `abilities`.
    ///
    /// # Errors
    /// `Unsupported` for what the device lacks, and `InvalidInput` for what is beyond its limits.
    fn describe(
        &self,
        context: &Context,
        settings: &Settings,
        abilities: &mut Abilities,
    ) -> Result<()>;

    /// Returns a new queue pair of `context`, for `ibv_destroy_qp`, and leaves what was granted in
    /// `attr.cap`.
    ///
    /// # Errors
    /// The provider's.
    ///
    /// # Safety
    /// `attr` points to live objects of `context`.
    unsafe fn create(
        &self,
        context: &Context,
        settings: &Settings,
        attr: &mut sys::ibv_qp_init_attr_ex,
    ) -> Result<NonNull<sys::ibv_qp>>;

    /// Takes the queue pair out of RESET, as [`Qp::start`] does. `None` leaves that to the core,
    /// which treats a transport that is not connected as UD. `init` is the move to INIT, with the
    /// port and the P_Key's slot.
    fn start(
        &self,
        _qp: &Qp,
        _settings: &Settings,
        _route: &Route,
        _init: QpAttr,
    ) -> Option<Result<()>> {
        None
    }

    /// Whether the device always puts a message in its receive's memory, and never in the CQE.
    fn disables_scatter_to_cqe(&self) -> bool {
        false
    }

    /// The key that peers must present, if it is not the Q_Key.
    fn key(&self) -> Option<u64> {
        None
    }

    /// The function that addresses a request, if it is not `ibv_wr_set_ud_addr`, and its argument.
    ///
    /// # Safety
    /// `qp` came from [`create`](Self::create), and is live.
    unsafe fn address_setter(
        &self,
        _qp: *mut sys::ibv_qp_ex,
    ) -> Option<(SetAddress, *mut std::ffi::c_void)> {
        None
    }

    /// The number by which completions name senders that have this address handle.
    fn address_number(&self, _ah: &Ah) -> Option<u16> {
        None
    }
}
