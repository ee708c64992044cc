//! The options of a queue pair, and checking them against the device.

use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::{Abilities, Control, Parents, Qp, QpSpec, SendOps, Transport, post};
use crate::cq::{CompletionQueue, CqCore};
use crate::device::{AtomicCap, PortAttr};
use crate::domain::{PdCore, ProtectionDomain};
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::srq::{Srq, SrqCore};

/// The raw tier's options of a [`Qp`], on top of its spec.
#[doc(alias = "ibv_qp_init_attr", alias = "ibv_qp_init_attr_ex")]
#[must_use]
pub struct QpBuilder {
    pub(super) pd: Arc<PdCore>,
    pub(super) spec: QpSpec,
    pub(super) send_cq: Arc<CqCore>,
    pub(super) recv_cq: Arc<CqCore>,
    pub(super) srq: Option<Arc<SrqCore>>,
    pub(super) send_ops: Option<SendOps>,
    pub(super) classic: bool,
    pub(super) signal_all: bool,
    pub(super) in_worker: bool,
}

impl Qp {
    /// Starts a queue pair whose sends and receives complete on `cq`.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { ctx, pd, .. } = rig("mlx5");
    /// use rdma_verbs::Qp;
    ///
    /// let (sends, receives) = (ctx.create_cq(64)?, ctx.create_cq(128)?);
    /// let qp = Qp::builder(&pd, Rc::new().send_depth(64), &sends).recv_cq(&receives).build()?;
    /// assert!(qp.caps().send_depth >= 64);
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    pub fn builder(
        pd: &(impl ProtectionDomain + ?Sized),
        spec: impl Into<QpSpec>,
        cq: &(impl CompletionQueue + ?Sized),
    ) -> QpBuilder {
        let cq = &cq.as_cq().core;
        QpBuilder {
            pd: Arc::clone(pd.as_pd().core()),
            spec: spec.into(),
            send_cq: Arc::clone(cq),
            recv_cq: Arc::clone(cq),
            srq: None,
            send_ops: None,
            classic: false,
            signal_all: false,
            in_worker: false,
        }
    }
}

impl QpBuilder {
    /// Completes receives on another queue.
    pub fn recv_cq(self, cq: &(impl CompletionQueue + ?Sized)) -> Self {
        Self { recv_cq: Arc::clone(&cq.as_cq().core), ..self }
    }

    /// Takes its receives from `srq`.
    pub fn srq(self, srq: &Srq) -> Self {
        Self { srq: Some(Arc::clone(&srq.0)), ..self }
    }

    /// Asks for exactly these operations in [batches](Qp::batch). The default is all that the
    /// transport has on this device, or a classic queue pair where the provider has no batches.
    pub fn send_ops(self, ops: SendOps) -> Self {
        Self { send_ops: Some(ops), ..self }
    }

    /// Creates it with `ibv_create_qp`, without batches.
    pub fn classic(self) -> Self {
        Self { classic: true, ..self }
    }

    /// Gives every request a completion, whatever its flags. libmlx5 then copies the results of
    /// small reads and atomics with the CPU, so they must not go to device memory.
    #[doc(alias = "sq_sig_all")]
    pub fn signal_all(self) -> Self {
        Self { signal_all: true, ..self }
    }

    pub(crate) fn in_worker(self) -> Self {
        Self { in_worker: true, ..self }
    }

    /// Creates the queue pair, in RESET.
    ///
    /// # Errors
    /// - `Unsupported` if the device lacks the transport, an operation or an option.
    /// - `InvalidInput` for a value of the spec that is beyond the device's limits, a malformed
    ///   variable of the operator's, a thread domain or a single-threaded CQ.
    /// - `WrongDomain` if a CQ, the SRQ or a counter is another context's, or the SRQ another
    ///   domain's.
    #[doc(alias = "ibv_create_qp", alias = "ibv_create_qp_ex")]
    pub fn build(self) -> Result<Qp> {
        const INSTEAD: &str = "QpBuilder::build_unchecked";
        self.pd.require_locks("a QP", INSTEAD)?;
        if let Some(srq) = &self.srq {
            srq.pd().require_locks("the QP's SRQ", INSTEAD)?;
        }
        if self.send_cq.lock_free || self.recv_cq.lock_free {
            let cause =
                format!("a single-threaded CQ has no lock; use it in a Worker, or with {INSTEAD}");
            return Err(self.pd.context().error(ErrorKind::InvalidInput, cause));
        }
        // SAFETY: everything that the queue pair uses has its locks.
        unsafe { self.build_unchecked() }
    }

    /// Creates the queue pair even on a thread domain or a single-threaded CQ.
    ///
    /// # Errors
    /// Those of [`build`](Self::build), except for the thread domain and the CQ's lock.
    ///
    /// # Safety
    /// One thread at a time uses or drops the queues of that thread domain, those CQs and all their
    /// QPs, and no [`Worker`](crate::Worker) is on the thread domain meanwhile.
    pub unsafe fn build_unchecked(mut self) -> Result<Qp> {
        if self.spec.0.random_qkey {
            self.spec.0.qkey = super::qkey::draw();
        }
        let port = crate::defaults::settle(self.pd.context(), &mut self.spec.0)?;
        let (context, settings) = (self.pd.context(), &self.spec.0);
        let abilities = self.abilities(&port)?;
        self.check(&abilities)?;
        let destroy = context.verbs().ibv_destroy_qp.named()?;
        let id = ObjectId::next();
        let (raw, attr) = self.create(id, &abilities)?;

        for cq in [&self.send_cq, &self.recv_cq] {
            cq.used.store(true, Ordering::Relaxed);
        }
        // SAFETY: the queue pair is new, and this is its library's destructor.
        let handle = unsafe { context.own(raw, destroy, self.parents()) };
        // SAFETY: the queue pair is live, and was made from these settings. It is in RESET, so no
        // event can have made another thread read its user context.
        let posting = unsafe {
            (*raw.as_ptr()).qp_context = id.as_context();
            post::Functions::of(context, raw.as_ptr(), &attr, settings)
        };
        let caps = self.granted(&attr.cap, &abilities);
        let control = Mutex::new(Control { in_worker: self.in_worker, ..Control::default() });
        let route = Mutex::default();
        let PortAttr { port, link_layer, .. } = port;
        let qp =
            Qp { handle, posting, caps, id, port, link_layer, control, route, spec: self.spec };
        self.recv_cq.orphans.as_ref().inspect(|orphans| orphans.add_qp(qp.qp_num()));
        for (counter, ops) in &qp.spec.0.comp_cntrs {
            qp.attach_comp_cntr(counter, *ops)?;
        }
        Ok(qp)
    }

    pub(super) fn parents(&self) -> Parents {
        Parents {
            attached: Mutex::default(),
            _srq: self.srq.clone(),
            cqs: [Arc::clone(&self.send_cq), Arc::clone(&self.recv_cq)],
            pd: Arc::clone(&self.pd),
        }
    }

    fn abilities(&self, port: &PortAttr) -> Result<Abilities> {
        let (context, settings) = (self.pd.context(), &self.spec.0);
        let quirks = context.quirks();
        if !quirks.has_connected_transports && settings.transport.is_connected() {
            let cause = format!("EFA has no {} transport", settings.transport);
            let error = context.error(ErrorKind::Unsupported, cause);
            return Err(error.with_remedy("use Srd from the `efa` feature, or Ud"));
        }
        // A vendor's spec has a better reason of its own.
        let plain = settings.vendor.is_none();
        if plain && context.device().is_iwarp() && settings.transport != Transport::Rc {
            let cause = format!("iWARP has no {} transport", settings.transport);
            return Err(context.error(ErrorKind::Unsupported, cause));
        }
        if quirks.missing_transports.contains(&settings.transport) {
            let cause = format!("this provider has no {} transport", settings.transport);
            return Err(context.error(ErrorKind::Unsupported, cause).with_remedy("use Rc"));
        }
        let sends = SendOps::SEND | SendOps::SEND_WITH_IMM;
        let writes = SendOps::WRITE | SendOps::WRITE_WITH_IMM;
        let mut ops = match settings.transport {
            Transport::Rc | Transport::Dci => SendOps::all(),
            Transport::Uc => sends | writes,
            Transport::Ud | Transport::Srd => sends,
            Transport::Dct => SendOps::empty(),
        };
        ops -= quirks.missing_ops;
        if context.attr().atomic_cap == AtomicCap::NONE {
            ops -= SendOps::COMPARE_SWAP | SendOps::FETCH_ADD;
        }
        if context.device().is_iwarp() {
            ops -= SendOps::SEND_WITH_IMM | SendOps::WRITE_WITH_IMM;
        }
        // No transport carries more than 2 GiB, whatever a driver reports, and mana's reports nothing.
        let longest = if port.max_msg_sz == 0 { 1 << 31 } else { port.max_msg_sz.min(1 << 31) };
        let mtu = settings.mtu.map_or(port.active_mtu, |mtu| mtu.min(port.active_mtu));
        let mut abilities = Abilities {
            ops,
            max_send_len: match settings.transport {
                Transport::Ud => longest.min(mtu.bytes() as u32),
                _ => longest,
            },
            max_rdma_len: longest,
            write_sge: u32::MAX,
            inline_write: true,
            extended: quirks.has_data_path && !ops.is_empty(),
            receives: true,
            reads_in_cqe: self.signal_all && settings.transport == Transport::Rc,
            not_in_worker: None,
        };
        if let Some(vendor) = &settings.vendor {
            vendor.describe(context, settings, &mut abilities)?;
        }
        if quirks.classic_post_only_sends && self.classic {
            abilities.ops &= sends;
        }
        if let Some(ops) = self.send_ops {
            // Bits that we have no name for are the provider's to judge.
            let lacking = (ops - abilities.ops) & SendOps::all();
            if !lacking.is_empty() {
                let why = quirks.why_lacking(lacking);
                let cause = format!("{} on this device has no {lacking}{why}", settings.transport);
                return Err(context.error(ErrorKind::Unsupported, cause));
            }
            abilities.ops = ops;
        }
        Ok(abilities)
    }

    fn check(&self, abilities: &Abilities) -> Result<()> {
        let (context, settings) = (self.pd.context(), &self.spec.0);
        context.require_same(self.send_cq.context(), "send CQ")?;
        context.require_same(self.recv_cq.context(), "receive CQ")?;
        match (&self.srq, settings.srq) {
            (Some(srq), _) => self.pd.require_same_keys(srq.pd(), "SRQ")?,
            (None, Some(_)) => {
                let cause = "the spec names a Worker's SRQ; outside a Worker, use QpBuilder::srq";
                return Err(context.error(ErrorKind::InvalidInput, cause));
            }
            (None, None) => {}
        }
        if let Some(why) = abilities.not_in_worker.filter(|_| self.in_worker) {
            return Err(context.error(ErrorKind::Unsupported, why));
        }
        if abilities.reads_in_cqe && self.send_cq.garbles_reads {
            let cause = "libmlx5 before rdma-core 64 garbles small reads and atomics that come in \
                         128-byte CQEs, as they do with `signal_all` or ALLOW_SCATTER_TO_CQE";
            let error = context.error(ErrorKind::Unsupported, cause);
            return Err(error.with_remedy("use 64-byte CQEs, or DISABLE_SCATTER_TO_CQE"));
        }
        let (limits, cap) = (context.attr(), self.to_c(ObjectId(0), abilities, false).cap);
        // An hbl port's queue array sets its limits, not the device.
        if context.quirks().has_data_path {
            let own_limits = settings.vendor.is_some() && context.quirks().specs_check_own_limits;
            let (depth, sge) =
                if own_limits { (u32::MAX, u32::MAX) } else { (limits.max_qp_wr, limits.max_sge) };
            context.require_within("send_depth", cap.max_send_wr, 0, depth)?;
            context.require_within("recv_depth", cap.max_recv_wr, 0, depth)?;
            context.require_within("send_sge", cap.max_send_sge, 1, sge)?;
            // libefa divides by this.
            context.require_within("recv_sge", settings.recv_sge, 1, sge)?;
        }
        // Verbs has no query for the limit, and libmlx5's arithmetic wraps on a huge value.
        if cap.max_inline_data > u16::MAX.into() {
            let cause = format!("max_inline is {}, beyond any device's", cap.max_inline_data);
            return Err(context.error(ErrorKind::InvalidInput, cause));
        }
        context.require_within("service_level", settings.service_level().into(), 0, 15)?;
        context.require_within("flow_label", settings.flow_label.unwrap_or(0), 0, 0xf_ffff)?;
        context.require_within("retries", settings.retries.into(), 0, 7)?;
        context.require_within("rnr_retries", settings.rnr_retries.into(), 0, 7)?;
        match settings.mtu.filter(|mtu| mtu.bytes() == 0) {
            Some(mtu) => Err(context.error(ErrorKind::InvalidInput, format!("the MTU is {mtu}"))),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for QpBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QpBuilder").field("spec", &self.spec).finish_non_exhaustive()
    }
}
