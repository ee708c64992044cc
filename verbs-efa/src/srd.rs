//! SRD queue pairs.

use std::ptr::NonNull;

use verbs_core::provider::{
    self, Abilities, ContextExt, ErrorExt, FOR_EVER, QpVendor, Route, Settings,
};
use verbs_core::sys::{IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, ibv_qp, ibv_qp_init_attr_ex};
use verbs_core::{
    Ah, Context, ErrorKind, Qp, QpAttr, QpSpec, QpState, Rc, Result, SendOps, Transport,
};

use crate::{EfaContext, EfaFlags, cq, query, sys};

/// The reliable transport that the device has: [`Srd`] on EFA, and [`Rc`] on any other.
///
/// A program that is to run on both relies on no order unless
/// [`is_ordered`](Transport::is_ordered), and keeps to the limits in
/// [`QpCaps`](verbs_core::QpCaps).
pub fn reliable(context: &Context) -> QpSpec {
    if EfaContext::is_supported(context.device()) { Srd::new().into() } else { Rc::new().into() }
}

/// Scalable reliable datagrams: delivered once, in any order, to any peer.
///
/// A queue pair gets the operations that the device has: sends of up to one packet, and on later
/// devices reads and writes. A read or a write works only if its target has an address handle for
/// this side too, so both sides connect, or add each other as peers.
///
/// A request that a peer refuses or never answers fails alone, and the queue pair goes on.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { pd, mut worker, .. } = rig("efa");
/// use rdma_verbs::efa::Srd;
///
/// let (qp, other) = (worker.create_qp(Srd::new())?, worker.create_qp(Srd::new())?);
/// # worker.recv(other, pd.alloc_buf(64)?, 0)?;
/// let peer = worker.add_peer(qp, &worker.endpoint(other)?)?;
/// worker.post(qp, Op::send(pd.buf_from(b"hello")?).to(peer), 1)?;
/// # for _ in 0..2 { next_done(&mut worker).result()?; }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "efadv_qp_init_attr", alias = "efadv_create_qp_ex", alias = "efadv_create_driver_qp")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Srd {
    pub(crate) spec: QpSpec,
    pub(crate) options: Options,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) inline_writes: bool,
    unsolicited_writes: bool,
}

impl Srd {
    /// The defaults. A send waits for ever for the peer to post a receive, unless
    /// [`rnr_retries`](Self::rnr_retries) is set.
    pub fn new() -> Self {
        let spec = provider::new_spec(Transport::Srd).rnr_retries(FOR_EVER);
        Self { spec, options: Options::default() }
    }

    /// Lets writes be inline too. That takes wide entries, which halve the greatest `send_depth`.
    #[doc(alias = "EFADV_QP_FLAGS_INLINE_WRITE")]
    pub fn inline_writes(mut self) -> Self {
        self.options.inline_writes = true;
        self
    }

    /// Lets peers' writes with an immediate value arrive without using up a receive. The writer's
    /// queue pair needs this option too, and the CQ must
    /// [mark them](crate::EfaCqOptions::unsolicited_writes).
    ///
    /// Nothing then limits how many completions peers cause. Give the CQ room for all that your
    /// protocol allows between two polls, beyond your own requests.
    #[doc(alias = "EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV")]
    pub fn unsolicited_writes(mut self) -> Self {
        self.options.unsolicited_writes = true;
        self
    }
}

verbs_core::__forward_spec!(Srd);

impl Default for Srd {
    fn default() -> Self {
        Self::new()
    }
}

impl From<Srd> for QpSpec {
    fn from(srd: Srd) -> Self {
        provider::with_vendor(srd.spec, srd.options)
    }
}

impl Options {
    /// Checks what decides the size of an entry in either queue.
    pub(crate) fn check_entries(self, efa: &EfaContext, settings: &Settings) -> Result<()> {
        let limits = efa.caps();
        if self.inline_writes {
            sys::require_release(efa, "inline writes", 63)?;
            efa.require(EfaFlags::RDMA_WRITE, "inline writes", 63)?;
            if limits.inline_buf_size_ex == limits.inline_buf_size {
                let cause = "the device has no inline writes: it lacks wide send queue entries";
                return Err(efa.error(ErrorKind::Unsupported, cause));
            }
        }
        let inline = settings.max_inline.unwrap_or(0);
        efa.require_within("max_inline", inline, 0, limits.inline_buf_size_ex)?;
        efa.require_within("send_sge", settings.send_sge.unwrap_or(1), 1, limits.max_sq_sge)?;
        efa.require_within("recv_sge", settings.recv_sge, 1, limits.max_rq_sge)
    }

    fn check(self, efa: &EfaContext, settings: &Settings) -> Result<()> {
        let limits = efa.caps();
        self.check_entries(efa, settings)?;
        let wide = self.inline_writes || settings.max_inline > Some(limits.inline_buf_size);
        let deepest = limits.max_sq_wr >> u32::from(wide);
        efa.require_within("send_depth", settings.send_depth, 0, deepest)?;
        // libefa 44 does not check the product, and cuts it to 16 bits.
        let deepest = limits.max_rq_wr / settings.recv_sge;
        efa.require_within("recv_depth", settings.recv_depth, 0, deepest)?;
        if self.unsolicited_writes {
            efa.require(EfaFlags::UNSOLICITED_WRITE_RECV, "unsolicited writes", 52)?;
        }
        if settings.service_level() != 0 {
            sys::require_release(efa, "service levels", 55)?;
        }
        if settings.rnr_retries != FOR_EVER {
            efa.require(EfaFlags::RNR_RETRY, "limit on RNR retries", 0)?;
        }
        Ok(())
    }

    fn to_c(self, settings: &Settings) -> sys::efadv_qp_init_attr {
        let when = |wanted: bool, bit: u32| if wanted { bit as u16 } else { 0 };
        sys::efadv_qp_init_attr {
            driver_qp_type: sys::EFADV_QP_DRIVER_TYPE_SRD,
            flags: when(self.inline_writes, sys::EFADV_QP_FLAGS_INLINE_WRITE)
                | when(self.unsolicited_writes, sys::EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV),
            sl: settings.service_level(),
            ..Default::default()
        }
    }
}

// SAFETY: `create` returns what libefa made of the attributes, and the abilities are those that
// libefa reports for the device and checks again at creation.
unsafe impl QpVendor for Options {
    fn describe(
        &self,
        context: &Context,
        settings: &Settings,
        abilities: &mut Abilities,
    ) -> Result<()> {
        let efa = EfaContext::for_use(context, "SRD")?;
        self.check(&efa, settings)?;
        let (caps, writes) = (efa.caps().flags, SendOps::WRITE | SendOps::WRITE_WITH_IMM);
        abilities.ops.set(SendOps::READ, caps.contains(EfaFlags::RDMA_READ));
        abilities.ops.set(writes, caps.contains(EfaFlags::RDMA_WRITE));
        abilities.max_rdma_len = efa.caps().max_rdma_size;
        // An entry has room for one local SGE beside the remote one.
        abilities.write_sge = 1;
        abilities.inline_write = self.inline_writes;
        Ok(())
    }

    unsafe fn create(
        &self,
        context: &Context,
        settings: &Settings,
        attr: &mut ibv_qp_init_attr_ex,
    ) -> Result<NonNull<ibv_qp>> {
        let efadv = sys::efadv(context, "SRD")?;
        // SAFETY: the caller vouches for the CQ, and `describe` has found the capability.
        if self.unsolicited_writes && !unsafe { cq::marks_unsolicited(attr.recv_cq.cast()) } {
            let cause = "the CQ could not tell unsolicited writes from receives";
            let error = context.error(ErrorKind::InvalidInput, cause);
            return Err(error.with_remedy("use an EfaCq made with `unsolicited_writes`"));
        }
        let mut own = self.to_c(settings);
        let batches = attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
        if !batches && own.flags == 0 && own.sl == 0 {
            let (create, pd) = (efadv.efadv_create_driver_qp.get()?, attr.pd);
            // SAFETY: the caller's promise. The classic attributes are the start of the extended.
            return context.pointer("efadv_create_driver_qp", || unsafe {
                create(pd, std::ptr::from_mut(attr).cast(), own.driver_qp_type)
            });
        }
        let (create, inlen) = (efadv.efadv_create_qp_ex.get()?, sys::inlen(&own));
        // SAFETY: the caller's promise, and `own` is a local of that length.
        context.pointer("efadv_create_qp_ex", || unsafe {
            create(context.as_raw().cast(), attr, &mut own, inlen)
        })
    }

    fn start(&self, qp: &Qp, settings: &Settings, _: &Route, init: QpAttr) -> Option<Result<()>> {
        let mut rts = QpAttr::to(QpState::RTS).sq_psn(0);
        // Unless it is told otherwise, a device never gives up.
        if settings.rnr_retries != FOR_EVER {
            rts = rts.rnr_retry(settings.rnr_retries);
        }
        let steps = [init.qkey(settings.qkey), QpAttr::to(QpState::RTR), rts];
        Some(steps.iter().try_for_each(|step| qp.modify(step)))
    }

    fn address_number(&self, ah: &Ah) -> Option<u16> {
        query::address_number(ah).ok()
    }
}
