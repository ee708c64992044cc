//! The safe data path.
//!
//! A request's life: `post` checks it and puts it in a slot (`post.rs`, `recv.rs`), `flush` hands
//! it to the back end (`backend.rs`), a completion moves the slot to the ready list
//! (`complete.rs`), and `poll` gives it back (`event.rs`). `docs/safety.md` argues why that is sound.

mod backend;
mod close;
mod complete;
mod doorbell;
mod event;
mod id;
mod lane;
mod lanes;
mod ledger;
mod library;
mod op;
mod peer;
mod post;
mod queues;
mod recv;
mod refusal;
mod slot;
mod wait;

use std::fmt;
use std::sync::Arc;

pub use backend::{DataPath, Direct, OpenDataPath, QueueRef};
pub use complete::Entry;
pub use doorbell::{Doorbell, Payload, Staged};
pub use event::{Done, Event, Failure, OpKind, Sender, Unsolicited};
pub use id::{PeerId, QpId, RecvQueue, SrqId};
pub use op::{Inline, Op, Sink, Source};
pub use refusal::Refused;

use crate::cq::{CompletionQueue, Cq};
use crate::device::Context;
use crate::domain::{Pd, ProtectionDomain};
use crate::error::{ErrorExt, ErrorKind, Result};
use ledger::Ledger;

/// The safe data path: one completion queue, with its queue pairs, SRQs, peers, and the buffers of
/// their requests.
///
/// [`post`](Self::post) checks a request and stages it, [`flush`](Self::flush) rings one doorbell
/// for each queue pair, and [`poll`](Self::poll) or [`wait`](Self::wait) returns what has happened.
/// **Every accepted request yields exactly one [`Done`]**, with your tag and the request's
/// buffers, whether it succeeds, fails, or its queue pair is closed.
///
/// A request neither allocates, nor takes a lock of ours, nor uses an atomic read-modify-write.
///
/// ```no_run
/// # use verbs_core as rdma_verbs;
/// use rdma_verbs::prelude::*;
/// use std::time::Duration;
///
/// let ctx = Context::open_first()?;
/// let pd = ctx.alloc_pd()?;
/// let mut worker = Worker::new(&pd, ctx.create_cq(512)?)?;
/// let (a, b) = (worker.create_qp(Rc::new())?, worker.create_qp(Rc::new())?);
/// worker.connect(a, &worker.endpoint(b)?)?;
/// worker.connect(b, &worker.endpoint(a)?)?;
///
/// worker.recv(b, pd.alloc_buf(64)?, 1)?;
/// worker.post(a, Op::send(pd.buf_from(b"hello")?), 2)?;
/// for _ in 0..2 {
///     if let Event::Done(done) = worker.wait(Duration::from_secs(1))? {
///         done.result()?;
///         assert_eq!(done.data(), b"hello");
///     }
/// }
/// # Ok::<(), verbs_core::Error>(())
/// ```
///
/// A worker moves between threads whole, and cannot be shared:
///
/// ```compile_fail,E0277
/// fn share(worker: &verbs_core::Worker) {
///     std::thread::scope(|scope| drop(scope.spawn(|| worker.context().name())));
/// }
/// ```
pub struct Worker {
    /// First, so that the queue pairs are destroyed before their CQ.
    ledger: Ledger,
    peers: peer::Peers,
    cq: Cq,
    pd: Pd,
    /// Where queue pairs are created: `pd`, with a thread domain if the direct path needs one.
    qp_domain: Pd,
    /// An EFA queue pair could not be destroyed, so the CQ may give an error for its completions.
    has_orphans: bool,
    /// Why a new queue pair could be given the completions of an old one.
    no_more_qps: Option<crate::Error>,
    #[cfg(feature = "tokio")]
    pub(crate) registration: Option<crate::reactor::Registration>,
    _not_sync: std::marker::PhantomData<std::cell::Cell<()>>,
}

impl Worker {
    /// A worker on `pd` that takes over `cq`, which must never have had a queue pair.
    ///
    /// The CQ's capacity bounds the requests that are outstanding on all queues together, so it
    /// cannot overrun. A [`ParentDomain`](crate::ParentDomain) with a thread domain and a
    /// [single-threaded](crate::CqOptions::single_threaded) CQ remove the provider's locks.
    pub fn new(pd: &(impl ProtectionDomain + ?Sized), cq: impl CompletionQueue) -> Result<Self> {
        let (pd, mut cq) = (pd.as_pd().clone(), Box::new(cq).into_cq());
        let context = pd.context();
        context.require_data_path("a Worker")?;
        context.require_same(cq.context(), "completion queue")?;
        cq.require_pollable()?;
        // What an earlier queue pair has left in it could pass for completions of the worker's.
        if Arc::get_mut(&mut cq.core).is_none_or(|core| *core.used.get_mut()) {
            let error = context.error(ErrorKind::Busy, "another QP uses or has used the CQ");
            return Err(error.with_remedy("give the Worker a CQ of its own"));
        }
        let mut ledger = Ledger::new(pd.core(), &cq)?;
        let mut qp_domain = pd.clone();
        if let Some(open) = cq.vendor.data_path {
            // Other queue pairs share their doorbell registers, under a lock of the library's.
            qp_domain = pd.with_thread_domain()?;
            // SAFETY: the CQ is the worker's alone, and has no queue pair.
            let direct = unsafe { open(&cq) }?;
            (ledger.backend, ledger.direct) = (direct.backend, Some(direct.path));
        }
        if ledger.stamped {
            ledger.backend = ledger.backend.without_shortcut();
        }
        Ok(Self {
            ledger,
            qp_domain,
            has_orphans: false,
            no_more_qps: None,
            peers: peer::Peers::default(),
            cq,
            pd,
            #[cfg(feature = "tokio")]
            registration: None,
            _not_sync: Default::default(),
        })
    }

    /// The device.
    pub fn context(&self) -> &Context {
        self.pd.context()
    }

    /// The protection domain, for allocating buffers and regions.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// Hands all staged requests to the device, with one doorbell for each queue pair. Polling
    /// does this too whenever it has run out of events.
    ///
    /// If the provider fails, so does that queue pair, and its requests are reported as failed.
    #[inline]
    pub fn flush(&mut self) {
        self.ring_next();
        if self.ledger.has_staged() {
            self.ring_rest();
        }
    }

    #[inline(always)]
    fn ring_next(&mut self) {
        if let Some(at) = self.ledger.lanes.next_staged() {
            // SAFETY: this is that lane's function.
            unsafe { (self.ledger.lanes[at].ring.0)(self, at) };
        }
    }

    #[inline(never)]
    fn ring_rest(&mut self) {
        while self.ledger.has_staged() {
            self.ring_next();
        }
    }

    /// The next event, or `None` if nothing has happened. It never blocks.
    ///
    /// A failed request is an event. An error means that the completion queue could not be read.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Event>> {
        // SAFETY: the back end is this worker's, and is called when nothing is ready. Either way
        // the slot is that of the oldest finished request.
        unsafe {
            match self.ledger.ready().or_else(|| (self.ledger.backend.refill)(self)) {
                Some(at) => Ok(Some(Event::Done(self.ledger.report(at)))),
                None => Ok(self.idle()?.map(Event::Unsolicited)),
            }
        }
    }

    /// What a poll does when it has no request to report.
    #[inline(never)]
    fn idle(&mut self) -> Result<Option<Unsolicited>> {
        self.ledger.keeper.check_mail();
        self.ledger.unreadable.take().map_or_else(|| Ok(self.ledger.unsolicited.pop_front()), Err)
    }

    /// The `struct ibv_cq *`, valid as long as `self` is. Polling it would lose requests.
    pub fn cq_as_raw(&self) -> *mut std::ffi::c_void {
        self.cq.as_raw()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("cq", &self.cq)
            .field("direct", &self.ledger.direct.is_some())
            .field("queues", &self.ledger.lanes.iter().count())
            .finish_non_exhaustive()
    }
}
