//! Ports, and how much of each is taken.

mod attr;
mod options;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

pub use attr::HblPortAttr;
pub use options::{Granularity, PortCaps, PortOptions, QueueMemory};
use verbs_core::provider::{ContextExt, ErrorExt, lock};
use verbs_core::{Error, ErrorKind, Result};

use crate::HblContext;
use crate::sys::Roomy;

/// A port that has been set up, and so can have CQs, FIFOs and encapsulations. It stays set up until
/// its context closes, whatever becomes of this handle.
#[derive(Clone)]
pub struct HblPort {
    context: HblContext,
    state: Arc<PortState>,
}

pub(crate) struct PortState {
    options: PortOptions,
    limits: HblPortAttr,
    /// By `Resource`.
    taken: [AtomicU32; 5],
}

/// What a port has only so many of.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource {
    Queue,
    Cq,
    CongestionCq,
    Fifo,
    Encap,
}

/// One of a port's resources. It is leaked with an object whose destroy fails, as the driver's is.
#[derive(Debug)]
pub(crate) struct Share {
    port: HblPort,
    resource: Resource,
}

impl HblContext {
    /// Sets up a port, counted from 1. That is possible once, and comes before any other use of it.
    ///
    /// # Errors
    /// `InvalidState` if it is set up already. `InvalidInput` for options beyond the port's limits, and
    /// `Unsupported` for one that the device lacks. Otherwise those of
    /// [`query_hbl_port`](Self::query_hbl_port).
    #[doc(alias = "hbldv_set_port_ex")]
    pub fn set_up_port(&self, port: u8, options: &PortOptions) -> Result<HblPort> {
        let set = self.functions().hbldv_set_port_ex.get()?;
        let mut states = lock(self.port_states());
        if states.contains_key(&port) {
            let error =
                self.error(ErrorKind::InvalidState, format!("port {port} is already set up"));
            return Err(error.with_remedy("get it with HblContext::port"));
        }
        let limits = self.query_hbl_port(port)?;
        let mut attr = Roomy::new(options.to_c(self, port, limits.max_qps)?);
        // SAFETY: the context is live, and `attr` is larger than any release's struct.
        self.status("hbldv_set_port_ex", || unsafe { set(self.raw(), attr.as_mut_ptr()) })
            .map_err(on_port(port))?;
        let state =
            Arc::new(PortState { options: options.clone(), limits, taken: Default::default() });
        states.insert(port, Arc::clone(&state));
        Ok(HblPort { context: self.clone(), state })
    }

    /// A port that has been [set up](Self::set_up_port).
    ///
    /// # Errors
    /// `InvalidState` if it has not, and `InvalidInput` if the context has no such port.
    pub fn port(&self, port: u8) -> Result<HblPort> {
        self.require_port(port)?;
        let state = lock(self.port_states()).get(&port).cloned().ok_or_else(|| {
            self.error(ErrorKind::InvalidState, format!("port {port} is not set up"))
                .with_remedy("call HblContext::set_up_port first")
        })?;
        Ok(HblPort { context: self.clone(), state })
    }
}

impl HblPort {
    /// The device that the port is on.
    pub fn context(&self) -> &HblContext {
        &self.context
    }

    /// Its number, from 1.
    pub fn number(&self) -> u8 {
        self.state.limits.port
    }

    pub(crate) fn options(&self) -> &PortOptions {
        &self.state.options
    }

    /// Refuses `what` unless `other`, its port, is this one.
    pub(crate) fn require_same(&self, other: &Self, what: &str) -> Result<()> {
        self.context.require_same(&other.context, what)?;
        let (ours, theirs) = (self.number(), other.number());
        if ours == theirs {
            return Ok(());
        }
        Err(self.context.invalid(format!("the {what} is on port {theirs}, not on port {ours}")))
    }

    /// Counts one more of `resource`, unless the port has none left.
    pub(crate) fn take(&self, resource: Resource) -> Result<Share> {
        let PortState { options, limits, taken } = &*self.state;
        let (most, what) = match resource {
            Resource::Queue => (options.queues - 1, "work queues for QPs"),
            Resource::Cq => (limits.max_cqs.into(), "CQs"),
            Resource::CongestionCq => (1, "congestion control CQs"),
            Resource::Fifo => (limits.max_fifos.into(), "user FIFOs"),
            Resource::Encap => (limits.max_encaps.into(), "encapsulations"),
        };
        let count = &taken[resource as usize];
        let mut now = count.load(Ordering::Acquire);
        while now < most {
            match count.compare_exchange(now, now + 1, Ordering::AcqRel, Ordering::Acquire) {
                Ok(_) => return Ok(Share { port: self.clone(), resource }),
                Err(changed) => now = changed,
            }
        }
        let cause = format!("port {} has no more {what}: its limit is {most}", self.number());
        Err(self.context.error(ErrorKind::OutOfMemory, cause))
    }
}

impl fmt::Debug for HblPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HblPort").field(&self.context.name()).field(&self.number()).finish()
    }
}

impl Share {
    pub(crate) fn port(&self) -> &HblPort {
        &self.port
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.port.state.taken[self.resource as usize].fetch_sub(1, Ordering::AcqRel);
    }
}

/// Names the port in an error of the library's.
pub(crate) fn on_port(port: u8) -> impl Fn(Error) -> Error {
    move |error| error.because(format_args!("on port {port}"))
}
