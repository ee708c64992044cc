//! Queue pairs.

mod attr;
mod states;

use std::ffi::c_void;
use std::fmt;

pub use attr::{HblQpAttr, HblQpCaps, WqType};
use states::Progress;
use verbs_core::provider::{self, ContextExt, ErrorExt};
use verbs_core::{
    Endpoint, ErrorKind, ObjectId, ProtectionDomain, Qp, QpAttr, QpBuilder, QpState, Rc, Result,
};

use crate::sys::{self, Roomy};
use crate::{CqType, HblCq, HblPort, Mapping, QueueMemory};

/// A reliable connection on one port. It cannot post: its [queues](Self::send_queue) are for the
/// accelerator's own software.
///
/// Whatever changes its state takes `&mut self`, so no mapping survives a reset:
///
/// ```compile_fail,E0502
/// fn stale(qp: &mut verbs_hbl::HblQp) -> verbs_core::Result<*mut u8> {
///     let queue = qp.send_queue()?;
///     qp.reset()?;
///     Ok(queue.as_ptr())
/// }
/// ```
pub struct HblQp {
    // This is destroyed before its queue counts as free.
    qp: Qp,
    progress: Progress,
}

/// The options of an [`HblQp`], on top of its spec.
#[derive(Debug)]
#[must_use]
pub struct HblQpBuilder {
    builder: QpBuilder,
    /// The send CQ's and the receive CQ's.
    cqs: [(HblPort, CqType); 2],
}

impl HblQpBuilder {
    /// Completes receives on another queue of the same port.
    pub fn recv_cq(self, cq: &HblCq) -> Self {
        let [send, _] = self.cqs;
        Self { builder: self.builder.recv_cq(cq), cqs: [send, (cq.port().clone(), cq.cq_type())] }
    }

    /// Creates the queue pair, in RESET.
    ///
    /// # Errors
    /// `InvalidInput` if the CQs are of different ports or of the wrong type, or `send_depth` exceeds
    /// the port's queues. Otherwise those of [`QpBuilder::build`](verbs_core::QpBuilder::build).
    pub fn build(self) -> Result<HblQp> {
        let [(port, send), (recv_port, recv)] = self.cqs;
        let context = port.context();
        port.require_same(&recv_port, "receive CQ")?;
        if let Some(other) = [send, recv].into_iter().find(|&cq_type| cq_type != CqType::QP) {
            return Err(context.invalid(format!("a QP cannot complete on a {other} CQ")));
        }
        let qp = self.builder.build()?;
        // The driver would notice only at RTS, and reset the QP.
        let (depth, entries) = (qp.caps().send_depth, port.options().entries);
        if depth > entries {
            let cause = format!("send_depth is {depth}, but the port's queues hold {entries}");
            return Err(context.invalid(cause).with_remedy("lower it in the spec"));
        }
        Ok(HblQp { qp, progress: Progress::new(port) })
    }
}

impl HblQp {
    /// Starts a queue pair whose sends and receives complete on `cq`. It is on the port of `cq`,
    /// whichever `spec` names.
    pub fn builder(pd: &(impl ProtectionDomain + ?Sized), spec: Rc, cq: &HblCq) -> HblQpBuilder {
        let (port, cq_type) = (cq.port(), cq.cq_type());
        HblQpBuilder {
            builder: Qp::builder(pd, spec.port(port.number()), cq).classic(),
            cqs: [(port.clone(), cq_type), (port.clone(), cq_type)],
        }
    }

    /// The port that it is on.
    pub fn port(&self) -> &HblPort {
        &self.progress.port
    }

    /// What names this queue pair in events.
    pub fn id(&self) -> ObjectId {
        self.qp.id()
    }

    /// Takes it from RESET to INIT, where it gets its [number](Self::qp_num).
    ///
    /// # Errors
    /// Those of [`modify`](Self::modify).
    pub fn start(&mut self, attr: &HblQpAttr) -> Result<()> {
        self.modify(&provider::init_attr(&self.qp)?, attr)
    }

    /// What a peer needs to reach it, once it is [started](Self::start).
    ///
    /// # Errors
    /// `InvalidState` in RESET, and `Unreachable` if the port is down or has no address.
    pub fn endpoint(&self) -> Result<Endpoint> {
        provider::endpoint_as(&self.qp, self.qp_num()?)
    }

    /// Takes it from INIT to RTS, connected to `peer`, with the path and the timers of its spec.
    /// After a failure it may be back in RESET; the error then says so.
    ///
    /// # Errors
    /// `InvalidState` unless it is in INIT, and those of [`Qp::path_to`] and [`modify`](Self::modify).
    pub fn connect(&mut self, peer: &Endpoint, attr: &HblQpAttr) -> Result<()> {
        let Self { qp, progress } = self;
        progress.require("connecting", &[QpState::INIT])?;
        provider::connect_with(qp, peer, |step| progress.modify(qp, step, attr))
    }

    /// Makes one move by hand: from RESET to INIT, on to RTR, on to RTS, or back to RESET. After a
    /// failure it may be back in RESET; the error then says so.
    ///
    /// # Errors
    /// `InvalidState` if the move does not follow from its state, and `OutOfMemory` if the port has no
    /// more queues. `Unsupported` for a state or an attribute that the device lacks, and `InvalidInput`
    /// for a value that it refuses.
    #[doc(alias = "hbldv_modify_qp")]
    pub fn modify(&mut self, attr: &QpAttr, hbl: &HblQpAttr) -> Result<()> {
        self.progress.modify(&self.qp, attr, hbl)
    }

    /// Takes it back to RESET, which frees its number and its queues.
    ///
    /// # Errors
    /// Those [of any verb](verbs_core::Error#errors-of-any-verb).
    pub fn reset(&mut self) -> Result<()> {
        self.modify(&QpAttr::to(QpState::RESET), &HblQpAttr::new())
    }

    /// The hardware's number for it, which peers know it by. It has one from INIT on.
    ///
    /// # Errors
    /// `InvalidState` in RESET.
    #[doc(alias = "hbldv_query_qp")]
    pub fn qp_num(&self) -> Result<u32> {
        self.progress.require("a QP number", &[QpState::INIT, QpState::RTR, QpState::RTS])?;
        Ok(self.query_hardware()?.qp_num)
    }

    /// Its send queue, which is mapped in RTS if the port's queues are in host memory.
    ///
    /// # Errors
    /// `InvalidState` before RTS, and `Unsupported` if the queue is not in host memory.
    #[doc(alias = "swq_cpu_addr")]
    pub fn send_queue(&self) -> Result<Mapping<'_>> {
        self.queue(|attr| attr.swq_cpu_addr)
    }

    /// Its receive queue, which is mapped when the send queue is.
    ///
    /// # Errors
    /// Those of [`send_queue`](Self::send_queue).
    #[doc(alias = "rwq_cpu_addr")]
    pub fn recv_queue(&self) -> Result<Mapping<'_>> {
        self.queue(|attr| attr.rwq_cpu_addr)
    }

    /// The state as the driver has it now.
    ///
    /// # Errors
    /// Those [of any verb](verbs_core::Error#errors-of-any-verb).
    pub fn state(&self) -> Result<QpState> {
        self.qp.state()
    }

    /// The common attributes as they are now. The driver does not tell `access`.
    ///
    /// # Errors
    /// Those [of any verb](verbs_core::Error#errors-of-any-verb).
    pub fn query(&self) -> Result<QpAttr> {
        self.qp.query()
    }

    /// The `struct ibv_qp *`, valid as long as `self` is. Do not change its state through that.
    pub fn as_raw(&self) -> *mut c_void {
        self.qp.as_raw()
    }

    /// Destroys the queue pair now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// Those [of any verb](verbs_core::Error#errors-of-any-verb).
    pub fn close(self) -> Result<()> {
        self.qp.close().inspect_err(|_| std::mem::forget(self.progress.queue))
    }

    fn queue(&self, address: fn(sys::QueryQpAttr) -> *mut c_void) -> Result<Mapping<'_>> {
        let absent = |cause| self.port().context().error(ErrorKind::Unsupported, cause);
        if self.port().options().memory != QueueMemory::HOST {
            return Err(absent("the port's queues are in device memory, and are not mapped"));
        }
        self.progress.require("a mapped queue", &[QpState::RTS])?;
        Mapping::new(address(self.query_hardware()?), None)
            .ok_or_else(|| absent("the driver did not map this queue"))
    }

    fn query_hardware(&self) -> Result<sys::QueryQpAttr> {
        let context = self.port().context();
        let (query, mut attr) = (context.functions().hbldv_query_qp.get()?, Roomy::default());
        // SAFETY: the queue pair is live, a modify needs `&mut self`, and `attr` is larger than any
        // release's struct.
        context.status("hbldv_query_qp", || unsafe {
            query(self.as_raw().cast(), attr.as_mut_ptr())
        })?;
        Ok(attr.value)
    }
}

impl fmt::Debug for HblQp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HblQp")
            .field("port", self.port())
            .field("qp_num", &self.qp_num().ok())
            .finish_non_exhaustive()
    }
}
