//! The safe data path.
//!
//! It has four layers, and each imports only from those below it. `docs/safety.md` argues why that is
//! sound, and the test `layers` of this crate checks the imports.
//!
//! | Layer | Modules | `unsafe` |
//! |---|---|---|
//! | the public methods | this one, `send`, `recv`, `ring`, `room`, `setup`, `peer`, `destination`, the waits, `handle` | no |
//! | reading completions, and recovery | `completion`, `grh`, `recovery`, `closing` | no |
//! | the only code that calls a provider | `backend` | yes |
//! | the request table | `requests` | yes |
//!
//! The other modules are values, which any layer may use.

#![deny(unsafe_code)]

mod addresses;
mod backend;
mod closing;
mod completion;
mod destination;
mod event;
mod form;
mod grh;
#[cfg(feature = "tokio")]
mod handle;
mod id;
mod limits;
mod message;
mod op;
mod opcode;
mod outcome;
mod page_list;
mod pages;
mod peer;
mod queue;
mod recovery;
mod recv;
mod recv_marker;
mod refusal;
mod requests;
mod ring;
mod room;
mod send;
mod setup;
mod source;
mod wait;
mod wait_set;
mod waker;
mod work_completion;

use std::fmt;

pub use backend::{CompletionSink, CqCursor, DataPath, Direct, OpenDataPath, QueueHandle};
#[cfg(feature = "tokio")]
pub(crate) use closing::LOOK_INTERVAL;
pub use destination::{Destination, Received};
pub use event::{Done, Event, Failure, OpKind, Sender, Unsolicited};
#[cfg(feature = "tokio")]
pub use handle::WorkerHandle;
pub use id::{PeerId, QpId, QueueId, RecvQueue, RingId, SrqId};
pub use message::{Message, RingOptions};
pub use op::Op;
pub use opcode::Opcode;
pub use page_list::{PageList, SidePart};
pub use pages::Pages;
pub use refusal::Refused;
pub use requests::{Hot, Payload, PeerAddress, PeerWords, SendRequest, SendRun};
pub use ring::RecvRing;
pub use source::{Inline, Sink, Source};
#[cfg(feature = "tokio")]
pub(crate) use wait::Sleep;
pub use wait_set::{WaitSet, Wakeup};
pub use waker::Waker;
pub use work_completion::WorkCompletion;

use crate::cq::CompletionQueue;
use crate::device::Context;
use crate::domain::{Pd, ProtectionDomain};
use crate::error::{Error, Result};
use crate::fork::LeakInChild;
use completion::Completions;
use id::Id;
use recovery::Engine;
use refusal::{RefusedBy, Why};

/// Compiles a worker's loops for a provider crate's data path.
pub fn direct(path: impl DataPath) -> Direct {
    Direct::new::<_, Completions>(path)
}

/// The safe data path: one completion queue, with its queue pairs, SRQs, peers, and the buffers of
/// their requests.
///
/// [`post`](Self::post) checks a work request and stages it, [`flush`](Self::flush) rings one doorbell
/// for each queue pair, and [`poll`](Self::poll) or [`wait`](Self::wait) returns what has happened.
/// **Every accepted request yields exactly one [`Done`]**, with your tag and the request's
/// buffers, whether it succeeds, fails, or its queue pair is closed.
///
/// A request neither allocates, nor takes a lock of ours, nor uses an atomic read-modify-write.
///
/// ```
/// # verbs_doctest::plug("mlx5");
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
///     if let Event::Done(done) = worker.wait(Duration::from_secs(5))? {
///         done.result()?;
///         assert_eq!(done.data(), b"hello");
///     }
/// }
/// # Ok::<(), rdma_verbs::Error>(())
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
    engine: LeakInChild<Engine>,
    peers: addresses::Addresses,
    alarm: Option<waker::Alarm>,
    #[cfg(feature = "tokio")]
    pub(crate) sleeper: crate::reactor::Sleeper,
    _not_sync: std::marker::PhantomData<std::cell::Cell<()>>,
}

impl Worker {
    /// A worker on `pd` that takes over `cq`, which must never have had a queue pair.
    ///
    /// The CQ's capacity bounds the requests that are outstanding on all queues together, so it
    /// cannot overrun. A [`ParentDomain`](crate::ParentDomain) with a thread domain and a
    /// [single-threaded](crate::CqOptions::single_threaded) CQ remove the provider's locks.
    ///
    /// # Errors
    /// `Busy` if the CQ has had a queue pair, or another worker has the thread domain. `WrongDomain` if
    /// the two are of different contexts. `Unsupported` if the library cannot poll the CQ, as on Gaudi.
    pub fn new(pd: &(impl ProtectionDomain + ?Sized), cq: impl CompletionQueue) -> Result<Self> {
        let (pd, cq) = (pd.as_pd().clone(), Box::new(cq).into_cq());
        let completions = Completions::new(cq.vendor.unsolicited);
        Ok(Self {
            engine: LeakInChild::new(Engine::new(pd, cq, completions)?),
            peers: addresses::Addresses::default(),
            alarm: None,
            #[cfg(feature = "tokio")]
            sleeper: Default::default(),
            _not_sync: Default::default(),
        })
    }

    /// The device.
    pub fn context(&self) -> &Context {
        self.engine.context()
    }

    /// The protection domain, for allocating buffers and regions.
    pub fn pd(&self) -> &Pd {
        self.engine.pd()
    }

    /// The next event, or `None` if nothing has happened. It never blocks.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, .. } = pair();
    /// # let inbox = pd.alloc_region(8, Access::REMOTE_WRITE)?;
    /// worker.post(a, Op::write_inline(b"ping", inbox.remote()), 0)?;
    /// let done = loop {
    ///     // A poll that finds nothing also flushes.
    ///     if let Some(Event::Done(done)) = worker.poll()? {
    ///         break done;
    ///     }
    /// };
    /// done.result()?;
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Other`, or the kind of the provider's errno, if the completion queue could not be read. A failed
    /// request is an event, and no error.
    #[doc(alias = "ibv_poll_cq")]
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Event>> {
        match self.engine.poll() {
            Some(done) => Ok(Some(Event::Done(done))),
            None if self.engine.is_quiet() => Ok(None),
            None => match self.engine.next_announcement() {
                Some(queue) => Ok(Some(Event::Messages(RingId(queue)))),
                None => Ok(self.idle()?.map(Event::Unsolicited)),
            },
        }
    }

    /// What a poll does when it has nothing else to report.
    #[inline(never)]
    fn idle(&mut self) -> Result<Option<Unsolicited>> {
        self.engine.idle()?;
        let write = self.engine.handler_mut().unsolicited.pop_front();
        self.engine.review_attention();
        Ok(write)
    }

    /// The `struct ibv_cq *`, valid as long as `self` is. Polling it would lose requests.
    pub fn cq_as_raw(&self) -> *mut std::ffi::c_void {
        self.engine.cq_as_raw()
    }

    /// Destroys everything now and reports the first failure, which dropping does not. Outstanding
    /// requests are not reported, and their buffers return to their pools.
    ///
    /// # Errors
    /// Those [of any verb](crate::Error#errors-of-any-verb). What the device may still use is leaked
    /// then.
    pub fn close(self) -> Result<()> {
        let mut engine = self.engine.take_for("closing a Worker")?;
        let earlier = engine.handler_mut().late_failure.take();
        earlier.map_or(Ok(()), Err).and(engine.close())
    }

    /// Tells it from every other worker.
    #[cfg(feature = "tokio")]
    pub(crate) fn id(&self) -> crate::ObjectId {
        self.engine.table_id()
    }

    /// Puts the reason for a refusal into words.
    #[cold]
    fn explain(&self, id: Id, why: Why) -> Error {
        let Some(queue) = self.engine.queue(id) else { return id::unknown("queue") };
        why.explain(RefusedBy {
            context: self.context(),
            limits: queue.limits(),
            error: self.queue_error(id),
            has_srq: self.engine.srq_of(id).is_some(),
        })
    }

    fn queue_error(&self, id: Id) -> Option<&Error> {
        self.engine.handler().queue(id)?.error()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.engine.fmt(f)
    }
}
