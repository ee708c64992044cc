//! Shared receive queues.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::Arc;

use crate::domain::{PdCore, ProtectionDomain};
use crate::error::{ErrorKind, Result};
use crate::handle::{Handle, ObjectId, sole_owner};
use crate::qp::{Excess, PostError, PostRecv, RecvCall, RecvWr, amended_post_srq_recv, post_list};
use crate::sys;

/// The options of a shared receive queue.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { pd, mut worker, .. } = rig("mlx5");
/// let srq = worker.create_srq(&SrqOptions::new(256))?;
/// for tag in 0..256 {
///     worker.recv(srq, pd.alloc_buf(4096)?, tag)?;
/// }
/// // Every client's queue pair takes its receives from there.
/// let qp = worker.create_qp(Rc::new().srq(srq))?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_srq_init_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct SrqOptions {
    pub(crate) depth: u32,
    pub(crate) sge: u32,
    pub(crate) for_ud: bool,
}

impl SrqOptions {
    /// A queue of `depth` receives, of one SGE each.
    pub fn new(depth: u32) -> Self {
        Self { depth, sge: 1, for_ud: false }
    }

    /// Lets a receive scatter over up to `sge` SGEs.
    pub fn sge(self, sge: u32) -> Self {
        Self { sge, ..self }
    }

    /// Makes it for UD queue pairs, and no others: each receive gets one more SGE, for the 40
    /// bytes of the GRH. A [`Worker`](crate::Worker) supplies that SGE itself.
    pub fn for_ud(self) -> Self {
        Self { for_ud: true, ..self }
    }
}

/// The state of a shared receive queue.
#[doc(alias = "ibv_srq_attr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqAttr {
    /// How many receives it holds.
    pub depth: u32,
    /// SGEs in one receive.
    pub sge: u32,
    /// The armed limit, or 0.
    pub limit: u32,
}

/// A shared receive queue (SRQ), which many QPs draw on, for the raw tier.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, pd, .. } = rig("mlx5");
/// use rdma_verbs::Qp;
/// use rdma_verbs::raw::RecvWr;
///
/// let inbox = pd.alloc_region(4096, Access::LOCAL_WRITE)?;
/// let (srq, cq) = (pd.create_srq(&SrqOptions::new(16))?, ctx.create_cq(16)?);
/// let qp = Qp::builder(&pd, Rc::new(), &cq).srq(&srq).build()?;
/// // SAFETY: `inbox` is registered host memory, and is dropped after the SRQ and its queue pair.
/// unsafe { srq.post_recv(&mut [RecvWr::new(1, &[inbox.slice(..)?.sge()?])]) }?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_srq")]
pub struct Srq(pub(crate) Arc<SrqCore>);

/// What a queue's QPs keep alive.
pub(crate) struct SrqCore {
    handle: Handle<sys::ibv_srq, Arc<PdCore>>,
    id: ObjectId,
    sge: u32,
    post: Post,
}

type Post = unsafe extern "C" fn(
    *mut sys::ibv_srq,
    *mut sys::ibv_recv_wr,
    *mut *mut sys::ibv_recv_wr,
) -> c_int;

impl SrqCore {
    pub(crate) fn raw(&self) -> *mut sys::ibv_srq {
        self.handle.raw()
    }

    pub(crate) fn pd(&self) -> &PdCore {
        self.handle.parents()
    }
}

impl Srq {
    /// Creates a queue even on a thread domain, which [`ProtectionDomain::create_srq`] refuses.
    ///
    /// # Errors
    /// Those of [`ProtectionDomain::create_srq`], except for the thread domain.
    ///
    /// # Safety
    /// On a thread domain, one thread at a time uses or drops the domain's queues, the QPs on this
    /// queue and their CQs, and no [`Worker`](crate::Worker) is on the domain meanwhile.
    pub unsafe fn new_unchecked(
        pd: &(impl ProtectionDomain + ?Sized),
        options: &SrqOptions,
    ) -> Result<Self> {
        let pd = pd.as_pd().core();
        let (context, limits) = (pd.context(), pd.context().attr());
        context.require_data_path("creating an SRQ")?;
        // SAFETY: the context is live, and its table never changes.
        let post = unsafe { (*context.raw()).ops.post_srq_recv }.filter(|_| limits.max_srq > 0);
        let Some(post) = post else {
            return Err(
                context.error(ErrorKind::Unsupported, "the device has no shared receive queues")
            );
        };
        let post = if context.quirks().is_proven { post } else { amended_post_srq_recv };
        let grh = u32::from(options.for_ud);
        let most = limits.max_srq_sge.saturating_sub(grh);
        context.require_within("the SRQ's depth", options.depth, 1, limits.max_srq_wr)?;
        context.require_within("the SRQ's SGE count", options.sge, 1, most)?;

        let create = context.verbs().ibv_create_srq.get()?;
        let destroy = context.verbs().ibv_destroy_srq.named()?;
        let id = ObjectId::next();
        let attr =
            sys::ibv_srq_attr { max_wr: options.depth, max_sge: options.sge + grh, srq_limit: 0 };
        // libibverbs copies this struct over a longer one, and reads its padding as a mask.
        let mut padded = std::mem::MaybeUninit::<sys::ibv_srq_init_attr>::zeroed();
        // SAFETY: all zeroes is a valid value of the struct.
        let init = unsafe { padded.assume_init_mut() };
        (init.srq_context, init.attr) = (id.as_context(), attr);
        // SAFETY: the domain is live and `init` is a local.
        let raw = context.pointer("ibv_create_srq", || unsafe { create(pd.raw(), init) })?;
        // SAFETY: the queue is new, and this is its library's destructor.
        let handle = unsafe { context.own(raw, destroy, Arc::clone(pd)) };
        Ok(Self(Arc::new(SrqCore { handle, id, sge: init.attr.max_sge, post })))
    }

    /// The device that the queue is on.
    pub fn context(&self) -> &crate::Context {
        self.0.pd().context()
    }

    /// What names this queue in events.
    pub fn id(&self) -> ObjectId {
        self.0.id
    }

    /// Its granted sizes and its limit.
    ///
    /// # Errors
    /// Those [of any verb](crate::Error#errors-of-any-verb).
    #[doc(alias = "ibv_query_srq")]
    pub fn query(&self) -> Result<SrqAttr> {
        let query = self.context().verbs().ibv_query_srq.get()?;
        let mut attr = sys::ibv_srq_attr::default();
        // SAFETY: the queue is live and `attr` is a local.
        self.context().status("ibv_query_srq", || unsafe { query(self.0.raw(), &mut attr) })?;
        Ok(SrqAttr { depth: attr.max_wr, sge: attr.max_sge, limit: attr.srq_limit })
    }

    /// Asks for one [`SrqLimitReached`](crate::AsyncEvent::SrqLimitReached) event when fewer than
    /// `limit` receives are left.
    ///
    /// # Errors
    /// `InvalidInput` if the limit exceeds the queue's depth.
    #[doc(alias = "ibv_modify_srq")]
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        let modify = self.context().verbs().ibv_modify_srq.get()?;
        let mut attr = sys::ibv_srq_attr { srq_limit: limit, ..Default::default() };
        // SAFETY: the queue is live and `attr` is a local.
        self.context().status("ibv_modify_srq", || unsafe {
            modify(self.0.raw(), &mut attr, sys::IBV_SRQ_LIMIT as c_int)
        })
    }

    /// Posts receives.
    ///
    /// # Errors
    /// `QueueFull` or `TooManySges`. [`PostError::posted`] says how many were posted all the same.
    ///
    /// # Safety
    /// As for [`Qp::post_recv`](crate::Qp::post_recv). A receive that never completes holds its
    /// memory until this queue is destroyed. No SGE is empty: mlx5 would take that for 2 GiB.
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline]
    pub unsafe fn post_recv(&self, requests: &mut [RecvWr<'_>]) -> Result<(), PostError> {
        let excess = |wr: &RecvWr<'_>| Excess::of_sges(wr.sges(), self.0.sge);
        // SAFETY: the queue is live, and the caller vouches for the requests.
        post_list("ibv_post_srq_recv", self.context(), requests, excess, |first, bad| unsafe {
            (self.0.post)(self.0.raw(), first, bad)
        })
    }

    pub(crate) fn recv_call(&self) -> RecvCall {
        // SAFETY: the two types differ only in what a pointer points to.
        let function = unsafe { std::mem::transmute::<Post, PostRecv>(self.0.post) };
        RecvCall { function, queue: self.0.raw().cast(), verb: "ibv_post_srq_recv" }
    }

    /// The `struct ibv_srq *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw().cast()
    }

    /// Destroys the queue now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a QP uses it; the last of them then destroys it.
    #[doc(alias = "ibv_destroy_srq")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "shared receive queue")?.handle.close()
    }
}

impl fmt::Debug for Srq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Srq").field(&self.0.handle).finish()
    }
}
