//! How our provider crates extend the core. This is not public API, and changes without notice.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

pub use crate::arena::Arena;
pub use crate::counter::create_comp_cntr_with;
pub use crate::cq::{CqExtra, CqVendor, create_cq_with, refuse_polling};
pub use crate::defaults::for_providers::{choose_device, operators_device};
pub use crate::device::{list_devices, open_with};
pub use crate::error::ErrorExt;
pub use crate::fork::Origin;
pub use crate::handle::{Destructor, Handle, lock, sole_owner};
pub use crate::memory::indirect::{KeyParts, region_of_key};
pub use crate::qp::{Abilities, Destination, FOR_EVER, QpVendor, Route, SetAddress, Settings};
pub use crate::sys::library::{library_from, load_sibling};
pub use crate::sys::loader::{SharedObject, Symbol, file_of, library_variable, load_once};
pub use crate::worker::{
    CompletionSink, CqCursor, DataPath, Direct, Hot, Opcode, OpenDataPath, Payload, PeerAddress,
    PeerWords, QueueHandle, SendRequest, SendRun, SidePart, WorkCompletion, direct,
};
pub use crate::{__display_flags as display_flags, __open_enum as open_enum, __symbols as symbols};
use crate::{Context, Error, ErrorKind, Qp, QpAttr, QpSpec, Result, Transport, sys};

/// The barriers of the direct paths.
#[cfg(target_arch = "x86_64")]
pub mod barrier {
    pub use crate::barrier::{around_register_write, from_device, to_device, write_combining};
}

/// The helpers that the core's own verbs are written with.
pub trait ContextExt {
    /// An error about this device.
    fn error(&self, kind: ErrorKind, cause: impl Into<String>) -> Error;

    /// Runs a function that returns 0 on success.
    fn status(&self, verb: &'static str, function: impl FnOnce() -> c_int) -> Result<()>;

    /// Runs a function that returns null on failure.
    fn pointer<T>(
        &self,
        verb: &'static str,
        function: impl FnOnce() -> *mut T,
    ) -> Result<NonNull<T>>;

    /// Takes ownership of a C object of this device.
    ///
    /// # Safety
    /// As for [`Handle::new`].
    unsafe fn own<T, P>(
        &self,
        raw: NonNull<T>,
        destructor: Destructor<T>,
        parents: P,
    ) -> Handle<T, P>;

    /// Refuses `what` unless `other`, its context, is this one.
    fn require_same(&self, other: &Context, what: &str) -> Result<()>;

    /// Refuses `asked` unless it lies in `least..=most`.
    fn require_within(&self, what: &str, asked: u32, least: u32, most: u32) -> Result<()>;
}

impl ContextExt for Context {
    fn error(&self, kind: ErrorKind, cause: impl Into<String>) -> Error {
        Self::error(self, kind, cause)
    }

    fn status(&self, verb: &'static str, function: impl FnOnce() -> c_int) -> Result<()> {
        Self::status(self, verb, function)
    }

    fn pointer<T>(
        &self,
        verb: &'static str,
        function: impl FnOnce() -> *mut T,
    ) -> Result<NonNull<T>> {
        Self::pointer(self, verb, function)
    }

    unsafe fn own<T, P>(
        &self,
        raw: NonNull<T>,
        destructor: Destructor<T>,
        parents: P,
    ) -> Handle<T, P> {
        // SAFETY: the caller's promise.
        unsafe { Self::own(self, raw, destructor, parents) }
    }

    fn require_same(&self, other: &Context, what: &str) -> Result<()> {
        Self::require_same(self, other, what)
    }

    fn require_within(&self, what: &str, asked: u32, least: u32, most: u32) -> Result<()> {
        Self::require_within(self, what, asked, least, most)
    }
}

/// The process that has the memory of `block`.
pub fn origin_of(block: &crate::Block) -> Origin {
    block.origin()
}

/// Zeroes a block that is about to be put to use, without touching pages that are fresh.
pub fn zero_block(block: &mut crate::Block) -> Result<()> {
    block.zero(block.len())
}

/// Marks a branch as rare, so that the usual case runs straight through, with no conditional move.
#[cold]
#[inline(always)]
pub fn cold() {}

/// Starts to bring `address`, which may be any, into the cache.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: every x86-64 has the instruction, which accesses nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
}

/// The defaults, for a provider's spec to start from. It must get a vendor before it is used.
pub fn new_spec(transport: Transport) -> QpSpec {
    QpSpec::new(transport)
}

/// Whether libefa is the provider of `device`.
pub fn is_efa(device: &crate::Device) -> bool {
    device.guess_quirks().is_efa()
}

/// What the setters of `spec` have set.
pub fn settings_of(spec: &QpSpec) -> &Settings {
    &spec.0
}

/// Has `vendor` create the queue pairs of `spec`.
pub fn with_vendor(mut spec: QpSpec, vendor: impl QpVendor + 'static) -> QpSpec {
    spec.0.vendor = Some(Arc::new(vendor));
    spec
}

/// [`Qp::modify`] through a vendor's function, which gets the attributes and their mask.
pub fn modify_qp_with(
    qp: &Qp,
    verb: &'static str,
    attr: &QpAttr,
    modify: impl FnOnce(*mut sys::ibv_qp, &mut sys::ibv_qp_attr, c_int) -> c_int,
) -> Result<()> {
    qp.modify_with(verb, attr, modify)
}

/// What [`Qp::start`] would pass to move `qp` from RESET to INIT.
pub fn init_attr(qp: &Qp) -> Result<QpAttr> {
    Ok(qp.init_attr(qp.entering_partition()?))
}

/// [`Qp::endpoint`] for a queue pair that peers know by another number than libibverbs does.
pub fn endpoint_as(qp: &Qp, qp_num: u32) -> Result<crate::Endpoint> {
    qp.endpoint_as(qp_num)
}

/// [`Qp::connect`], with `modify` making the moves to RTR and RTS. It must not connect or start `qp`.
pub fn connect_with(
    qp: &Qp,
    peer: &crate::Endpoint,
    modify: impl FnMut(&QpAttr) -> Result<()>,
) -> Result<()> {
    qp.connect_with(peer, modify)
}

/// The domain that `pd` is over, or else `pd` itself, with no buffers of its own yet.
pub fn plain_domain(pd: &crate::Pd) -> crate::Pd {
    pd.plain()
}

/// Whether `qp` is on a thread domain.
pub fn has_thread_domain(qp: &Qp) -> bool {
    qp.pd().has_thread_domain()
}

/// Keeps `object` alive until `qp` is destroyed, which is for ever if that fails.
pub fn keep_with_qp(qp: &Qp, object: impl Send + Sync + 'static) {
    qp.keep(Box::new(object));
}

/// Whether the completions of `cq` have the device's clock, and whether they have the time of day.
pub fn stamps_of(cq: &crate::Cq) -> (bool, bool) {
    (cq.timestamps, cq.wall_clock)
}

/// Calls a vendor's function on `qp` while no modify or query runs. `call` must not use `qp`.
pub fn with_qp_locked<T>(qp: &Qp, call: impl FnOnce(*mut sys::ibv_qp) -> T) -> T {
    qp.locked(call)
}

/// What the port of `qp` is plugged into.
pub fn link_layer_of(qp: &Qp) -> crate::LinkLayer {
    qp.link_layer
}

/// A worker's queue pair.
///
/// # Safety
/// Nothing posts to it or changes its state, or the worker's accounts would be wrong.
pub unsafe fn qp_of(worker: &crate::Worker, qp: crate::QpId) -> Result<&Qp> {
    worker.qp(qp)
}

/// Keeps `cq` from being destroyed for as long as the result lives.
pub fn keep_cq(cq: &crate::Cq) -> impl Send + Sync + use<> {
    Arc::clone(&cq.core)
}

/// Explains the failure to pin the `len` bytes at `start`.
pub fn unregistered(
    context: &Context,
    error: Error,
    start: usize,
    len: usize,
    access: crate::Access,
) -> Error {
    use crate::memory::diagnose::{Asked, unregistered};
    unregistered(context, error, Asked { start: Some(start), len, access })
}
