//! Queue pairs.

mod amend;
mod attr;
mod batch;
mod builder;
mod classic_batch;
mod connect;
mod create;
mod diagnose;
mod ece;
mod partition;
mod post;
mod qkey;
mod rnr;
mod route;
mod spec;
mod vendor;
mod wr;

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::{Arc, Mutex};

pub(crate) use amend::post_srq_recv as amended_post_srq_recv;
pub use attr::{QpAttr, QpState};
pub use batch::Batch;
pub(crate) use batch::Builder;
pub use builder::QpBuilder;
pub(crate) use diagnose::{PeerName, unresolved};
pub use ece::{Ece, EceTerms};
pub use post::PostError;
pub(crate) use post::{Excess, PostRecv, RecvCall, post_list};
pub(crate) use qkey::DEFAULT_QKEY;
pub use rnr::FOR_EVER;
pub use route::Route;
#[cfg(feature = "cm")]
pub(crate) use spec::timeout_code;
pub use spec::{QpSpec, Rc, Settings, Transport, Uc, Ud};
pub use vendor::{Abilities, Destination, QpVendor, SetAddress};
pub use wr::{RecvWr, SendFlags, SendOps, SendWr, Sge};

use crate::cq::CqCore;
use crate::device::{Context, LinkLayer};
use crate::domain::PdCore;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::handle::{Handle, ObjectId, lock};
use crate::srq::SrqCore;
use crate::sys;

/// What a queue pair was granted, which can be more than was asked for.
#[doc(alias = "ibv_qp_cap")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpCaps {
    /// The transport.
    pub transport: Transport,
    /// The operations that it can post.
    pub ops: SendOps,
    /// How many sends, writes, reads and atomics can be outstanding.
    pub send_depth: u32,
    /// How many receives can be outstanding; 0 on an SRQ.
    pub recv_depth: u32,
    /// SGEs in one send.
    pub send_sge: u32,
    /// SGEs in one write.
    pub write_sge: u32,
    /// SGEs in one read.
    pub read_sge: u32,
    /// SGEs in one receive.
    pub recv_sge: u32,
    /// Bytes of inline data.
    pub max_inline: u32,
    /// Whether writes can be inline, as sends can.
    pub inline_write: bool,
    /// Bytes in one send.
    pub max_send_len: u32,
    /// Bytes in one write or read.
    pub max_rdma_len: u32,
}

/// A queue pair (QP), for the raw tier. Creating, connecting and querying it is safe; posting is not.
/// The safe data path is [`Worker`](crate::Worker).
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, pd, .. } = rig("mlx5");
/// use rdma_verbs::Qp;
/// use rdma_verbs::raw::{RecvWr, SendFlags, SendWr, Sge, Wc};
///
/// let (inbox, cq) = (pd.alloc_region(64, Access::LOCAL_WRITE)?, ctx.create_cq(16)?);
/// let a = Qp::builder(&pd, Rc::new(), &cq).build()?;
/// let b = Qp::builder(&pd, Rc::new(), &cq).build()?;
/// a.connect(&b.endpoint()?)?;
/// b.connect(&a.endpoint()?)?;
///
/// // SAFETY: `inbox` outlives the queue pairs, and inline data is copied during the call.
/// unsafe {
///     b.post_recv(&mut [RecvWr::new(1, &[inbox.slice(..)?.sge()?])])?;
///     a.post_send(&mut [SendWr::send(2, &[Sge::inline(b"hello")]).flags(SendFlags::INLINE)])?;
/// }
/// let mut completions = [Wc::default()];
/// while cq.poll(&mut completions)?.is_empty() {}
/// assert_eq!((completions[0].wr_id(), completions[0].byte_len()), (1, Some(5)));
/// assert_eq!(inbox.to_vec(..5)?, b"hello");
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_qp", alias = "ibv_qp_ex")]
pub struct Qp {
    handle: Handle<sys::ibv_qp, Parents>,
    posting: post::Functions,
    caps: QpCaps,
    id: ObjectId,
    spec: QpSpec,
    pub(crate) port: u8,
    pub(crate) link_layer: LinkLayer,
    /// libibverbs writes fields of the C struct during a modify or a query, without a lock.
    control: Mutex<Control>,
    /// Held across the steps of connecting, which take `control` one by one.
    route: Mutex<Option<Route>>,
}

// SAFETY: the pointers in `posting` are the handle's own, and only `unsafe` methods use them.
unsafe impl Send for Qp {}
// SAFETY: as for `Send`.
unsafe impl Sync for Qp {}

#[derive(Default)]
struct Control {
    /// It has been in a state that takes requests.
    used: bool,
    /// It may have no read or atomic under way, so a device would never start one.
    no_reads: bool,
    /// The connection manager has it. Its state does not show that while a request awaits its
    /// answer, nor at all on iWARP, where the kernel makes the transitions.
    managed: bool,
    /// A worker has it, and would not know that a reset had rewound its queues.
    in_worker: bool,
    /// The slot of its P_Key, if [`Qp::start`] looked that up and no modify has set another.
    chosen_pkey: Option<u16>,
    remote: diagnose::Remote,
    ece: ece::Negotiation,
}

struct Parents {
    /// Whatever else must outlive the queue pair, such as counters.
    attached: Mutex<Vec<Box<dyn Send + Sync>>>,
    _srq: Option<Arc<SrqCore>>,
    /// For sends, and for receives.
    cqs: [Arc<CqCore>; 2],
    pd: Arc<PdCore>,
}

impl Qp {
    /// The device that the queue pair is on.
    #[inline]
    pub fn context(&self) -> &Context {
        self.pd().context()
    }

    /// What names this queue pair in events.
    pub fn id(&self) -> ObjectId {
        self.id
    }

    /// The number that peers and completions know it by.
    pub fn qp_num(&self) -> u32 {
        let _control = lock(&self.control);
        // SAFETY: the queue pair is live, and the lock keeps out the modify that numbers a DCT.
        unsafe { (*self.raw()).qp_num }
    }

    /// What it was granted.
    pub fn caps(&self) -> &QpCaps {
        &self.caps
    }

    /// Whether it has [`batch`](Self::batch). siw's queue pairs do not.
    pub fn is_extended(&self) -> bool {
        !self.posting.extended.is_null()
    }

    /// Changes the attributes that are set in `attr`. [`connect`](Self::connect) does the usual
    /// sequence in one call.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { ctx, pd, .. } = rig("mlx5");
    /// use rdma_verbs::{Qp, QpAttr, QpState};
    ///
    /// let qp = Qp::builder(&pd, Rc::new(), &ctx.create_cq(16)?).build()?;
    /// qp.modify(&QpAttr::to(QpState::INIT).port(1).pkey_index(0).access(Access::REMOTE_WRITE))?;
    /// qp.modify(&QpAttr::to(QpState::ERROR))?; // which flushes its work requests
    /// assert_eq!(qp.state()?, QpState::ERROR);
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the move is not allowed, lacks an attribute or has one too many. `Unreachable`
    /// if a RoCE peer's Ethernet address cannot be resolved. `Unsupported` for a reset on EFA.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attr: &QpAttr) -> Result<()> {
        let modify = self.context().verbs().ibv_modify_qp.get()?;
        // SAFETY: this is the queue pair's own library's function, given the arguments as they are.
        self.modify_with("ibv_modify_qp", attr, |qp, attr, mask| unsafe { modify(qp, attr, mask) })
    }

    pub(crate) fn modify_with(
        &self,
        verb: &'static str,
        attr: &QpAttr,
        modify: impl FnOnce(*mut sys::ibv_qp, &mut sys::ibv_qp_attr, c_int) -> c_int,
    ) -> Result<()> {
        let context = self.context();
        for port in [attr.port, attr.path.map(|path| path.port)].into_iter().flatten() {
            context.require_port(port)?;
        }
        let mut control = lock(&self.control);
        if attr.state == Some(QpState::RESET) && control.used && !context.quirks().can_reset_qps {
            let error =
                context.error(ErrorKind::Unsupported, "an EFA QP cannot be reset and reused");
            return Err(error.with_remedy("destroy it and create another"));
        }
        if attr.state == Some(QpState::RESET) && control.in_worker {
            return Err(context.error(ErrorKind::InvalidState, "a Worker's QP cannot be reset"));
        }
        // The kernel refuses it too, but with a warning in its log.
        if attr.state == Some(QpState::ERROR) && self.caps.transport == Transport::Dct {
            let error = context.error(ErrorKind::InvalidInput, "a DC target has no error state");
            return Err(error.with_remedy("destroy it instead"));
        }
        let (mut raw, mask) = attr.to_c();
        let from = self.last_state(&control);
        context.status(verb, || modify(self.raw(), &mut raw, mask)).map_err(|error| {
            let queue = format!("{} QP in {from}", self.caps.transport);
            match &attr.path {
                Some(path) => diagnose::unconnected(context, error.because(queue), path, attr),
                None => error.because(format_args!("{queue}, given {attr}")),
            }
        })?;
        control.remote.note(attr);
        if attr.state == Some(QpState::RESET) {
            control.ece.restart();
        }
        control.managed &= attr.state != Some(QpState::RESET);
        control.chosen_pkey = control.chosen_pkey.filter(|_| attr.pkey_index.is_none());
        control.no_reads = attr.max_rd_atomic.map_or(control.no_reads, |most| most == 0);
        control.used |= attr.state.is_some_and(|state| state != QpState::RESET);
        Ok(())
    }

    /// The attributes that its transport has, as they are now.
    ///
    /// # Errors
    /// Those [of any verb](crate::Error#errors-of-any-verb).
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpAttr> {
        self.query_mask(attr::query_mask(self.caps.transport))
    }

    /// The state as it is now. A queue pair can move to `ERROR` by itself.
    ///
    /// # Errors
    /// Those [of any verb](crate::Error#errors-of-any-verb).
    pub fn state(&self) -> Result<QpState> {
        Ok(self.query_mask(sys::IBV_QP_STATE)?.state.unwrap_or(QpState::UNKNOWN))
    }

    /// The `struct ibv_qp *`, valid as long as `self` is. If the queue pair
    /// [is extended](Self::is_extended), it is a `struct ibv_qp_ex *` too.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    /// Destroys the queue pair now and reports a failure, which dropping does not. Its outstanding
    /// requests get no completions.
    ///
    /// # Errors
    /// Those [of any verb](crate::Error#errors-of-any-verb).
    #[doc(alias = "ibv_destroy_qp")]
    pub fn close(self) -> Result<()> {
        self.destroy().0
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ibv_qp {
        self.handle.raw()
    }

    #[inline]
    pub(crate) fn pd(&self) -> &Arc<PdCore> {
        &self.handle.parents().pd
    }

    pub(crate) fn spec(&self) -> &QpSpec {
        &self.spec
    }

    #[cfg(feature = "cm")]
    pub(crate) fn has_srq(&self) -> bool {
        self.handle.parents()._srq.is_some()
    }

    /// Calls a function of the provider's while no modify or query runs.
    pub(crate) fn locked<T>(&self, call: impl FnOnce(*mut sys::ibv_qp) -> T) -> T {
        let _control = lock(&self.control);
        call(self.raw())
    }

    /// Keeps `object` alive until the queue pair is destroyed.
    pub(crate) fn keep(&self, object: Box<dyn Send + Sync>) {
        lock(&self.handle.parents().attached).push(object);
    }

    /// Destroys the queue pair, and returns what keeps its parents alive.
    pub(crate) fn destroy(mut self) -> (Result<()>, impl Send) {
        (self.destroy_in_place(), self)
    }

    fn destroy_in_place(&mut self) -> Result<()> {
        if !self.handle.is_alive() {
            return Ok(());
        }
        // Before the locks and the held events, which a forked child must not touch either.
        self.handle.origin().require_here("ibv_destroy_qp")?;
        let (context, recv_cq) =
            (self.context().clone(), Arc::clone(&self.handle.parents().cqs[1]));
        let _no_polls = recv_cq.orphans.as_ref().map(|orphans| orphans.remove_qp(self.qp_num()));
        let _table = context.lock_qp_table();
        let result = self.handle.destroy();
        context.discard_held_events(self.id);
        result
    }

    /// Whether its connection allows no reads or atomics.
    pub(crate) fn has_no_reads(&self) -> bool {
        lock(&self.control).no_reads
    }

    /// The state that the last modify or query left, without a system call.
    pub(crate) fn known_state(&self) -> QpState {
        self.last_state(&lock(&self.control))
    }

    fn last_state(&self, _locked: &Control) -> QpState {
        // SAFETY: the queue pair is live, and the lock keeps writers out.
        QpState::from_raw(unsafe { (*self.raw()).state })
    }

    fn query_mask(&self, mask: u32) -> Result<QpAttr> {
        let query = self.context().verbs().ibv_query_qp.get()?;
        let (mut attr, mut init) = Default::default();
        let _control = lock(&self.control);
        // SAFETY: the queue pair is live, and both structs are locals.
        self.context().status("ibv_query_qp", || unsafe {
            query(self.raw(), &mut attr, mask as c_int, &mut init)
        })?;
        let hidden =
            if self.context().quirks().hides_access_flags { sys::IBV_QP_ACCESS_FLAGS } else { 0 };
        Ok(QpAttr::from_c(&attr, mask & !hidden))
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // `close` is how a caller learns of a failure.
        let _ = self.destroy_in_place();
    }
}

impl fmt::Debug for Qp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Qp")
            .field("device", &self.context().name())
            .field("qp_num", &self.qp_num())
            .field("caps", &self.caps)
            .finish_non_exhaustive()
    }
}
