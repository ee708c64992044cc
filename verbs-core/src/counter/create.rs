//! What a device can count, and creating a counter.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::{CompCntr, CompCntrOps, Core};
use crate::device::Context;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::sys;

crate::__open_enum! {
    /// What a counter adds up.
    #[doc(alias = "ibv_comp_cntr_type")]
    pub struct CompCntrType(u32) {
        /// Each operation adds one.
        REQUESTS = sys::IBV_COMP_CNTR_TYPE_WRS => "requests",
        /// Each operation adds its length. EFA does not have this.
        BYTES = sys::IBV_COMP_CNTR_TYPE_BYTES => "bytes",
    }
}

/// The limits of a device's completion counters.
#[doc(alias = "ibv_comp_cntr_caps")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompCntrCaps {
    /// How many counters there can be.
    pub max_counters: u32,
    /// The greatest count. One more wraps to 0.
    pub max_value: u64,
    /// What a counter can be attached to.
    #[doc(alias = "supported_qp_attach_ops")]
    pub ops: CompCntrOps,
}

impl Context {
    /// The limits of the device's counters.
    ///
    /// # Errors
    /// `Unsupported` if it has none, and before rdma-core 65; the error says which.
    #[doc(alias = "ibv_query_comp_cntr_caps")]
    pub fn comp_cntr_caps(&self) -> Result<CompCntrCaps> {
        const VERB: &str = "ibv_query_comp_cntr_caps";
        const NONE: &str = "the device has no completion counters";
        let query = self.verbs()._ibv_query_comp_cntr_caps.get();
        let query = query.map_err(|error| error.with_verb(VERB).with_device(self.name()))?;
        let mut raw = sys::ibv_comp_cntr_caps::default();
        // SAFETY: the context is live, and `raw` is a local of that size.
        match self.status(VERB, || unsafe { query(self.raw(), &mut raw, size_of_val(&raw)) }) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Err(error.because(NONE)),
            Err(error) => Err(error),
            Ok(()) if raw.max_counters == 0 => Err(self.error(ErrorKind::Unsupported, NONE)),
            Ok(()) => Ok(CompCntrCaps {
                max_counters: raw.max_counters,
                max_value: raw.max_value,
                ops: CompCntrOps::from_bits_retain(raw.supported_qp_attach_ops),
            }),
        }
    }

    /// Creates a counter, with both counts at 0.
    ///
    /// # Errors
    /// `Unsupported` if the device has no counters of that kind, and before rdma-core 65. `OutOfMemory`
    /// if all are in use.
    #[doc(alias = "ibv_create_comp_cntr", alias = "ibv_comp_cntr_init_attr")]
    pub fn create_comp_cntr(&self, kind: CompCntrType) -> Result<CompCntr> {
        let create = self.verbs().ibv_create_comp_cntr.named();
        let (verb, create) = create.map_err(|error| error.with_device(self.name()))?;
        // SAFETY: this is the context's own function, given the attributes as they are.
        unsafe { create_comp_cntr_with(self, kind, verb, Box::new(()), |a| create(self.raw(), a)) }
    }
}

/// Creates a counter with a vendor's function. `memory` is dropped once the counter is destroyed.
///
/// # Errors
/// Those of [`Context::create_comp_cntr`].
///
/// # Safety
/// `create` returns null or a new counter of `context`, for `ibv_destroy_comp_cntr`. Any memory that
/// it gives the device lasts as long as `memory`.
pub unsafe fn create_comp_cntr_with(
    context: &Context,
    kind: CompCntrType,
    verb: &'static str,
    memory: Box<dyn Send + Sync>,
    create: impl FnOnce(&mut sys::ibv_comp_cntr_init_attr) -> *mut sys::ibv_comp_cntr,
) -> Result<CompCntr> {
    let (caps, verbs) = (context.comp_cntr_caps()?, context.verbs());
    let destroy = verbs.ibv_destroy_comp_cntr.named()?;
    let (read, read_err) = (verbs.ibv_read_comp_cntr.get()?, verbs.ibv_read_err_comp_cntr.get()?);
    let mut attr = sys::ibv_comp_cntr_init_attr { type_: kind.raw(), ..Default::default() };
    let raw = context.pointer(verb, || create(&mut attr)).map_err(|error| match error.kind() {
        ErrorKind::Unsupported => error.because(format_args!("asked for a counter of {kind}")),
        ErrorKind::OutOfMemory => {
            error.because(format_args!("the device has {} counters in all", caps.max_counters))
        }
        _ => error,
    })?;
    // SAFETY: the caller's promise.
    let handle = unsafe { context.own(raw, destroy, (context.clone(), memory)) };
    Ok(CompCntr(Arc::new(Core { handle, read, read_err, caps, errors_seen: AtomicU64::new(0) })))
}
