//! Creating a worker's queues, connecting them, asking about them, and closing them.

use std::ffi::c_void;

use super::backend::SrqView;
use super::id::{Id, QpId, RecvQueue, SrqId, unknown};
use super::queue::QueueState;
use super::requests::WorkQueue;
use super::{Done, Worker, closing};
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::qp::{Ece, Qp, QpAttr, QpCaps, QpSpec};
use crate::srq::SrqOptions;

impl Worker {
    /// Creates a queue pair from [`Rc`](crate::Rc), [`Uc`](crate::Uc), [`Ud`](crate::Ud) or a
    /// provider's spec. It takes receives at once. RC and UC send once they are
    /// [connected](Self::connect); the others can send to any [peer](Self::add_peer).
    ///
    /// # Errors
    /// `UnknownId` if the spec's SRQ is not this worker's. `InvalidInput` unless that SRQ is
    /// [for UD](SrqOptions::for_ud) exactly if the spec is. Otherwise those of
    /// [`QpBuilder::build_unchecked`](crate::QpBuilder::build_unchecked) and [`Qp::start`]: above all
    /// `Unsupported` for a transport that the device lacks, and `InvalidInput` for a value beyond its
    /// limits.
    #[doc(alias = "ibv_create_qp", alias = "ibv_create_qp_ex")]
    pub fn create_qp(&mut self, spec: impl Into<QpSpec>) -> Result<QpId> {
        let id = self.engine.create_qp(spec.into())?;
        let qp = self.qp(QpId(id))?;
        let mut state = QueueState::new(
            qp.id(),
            Some((qp.caps().transport, qp.qp_num())),
            self.context().name(),
        );
        state.last_wqe =
            self.engine.srq_of(id).and_then(|_| self.context().watch_last_wqe(qp.id()));
        self.engine.handler_mut().add_queue(id, state);
        Ok(QpId(id))
    }

    /// Creates a shared receive queue, for specs to name with their `srq`. [`SrqOptions`] has an
    /// example.
    ///
    /// # Errors
    /// `Unsupported` if the device has no SRQs, as on EFA. `InvalidInput` if the depth or the SGE count
    /// is 0 or beyond the device's limit.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq(&mut self, options: &SrqOptions) -> Result<SrqId> {
        let id = self.engine.create_srq(options)?;
        let state = QueueState::new(self.srq(SrqId(id))?.id(), None, self.context().name());
        self.engine.handler_mut().add_queue(id, state);
        Ok(SrqId(id))
    }

    /// Closes `qp`: stops it, collects its completions, and destroys it. Its requests are reported
    /// by the next polls, those that were cut off as [flushed](crate::Failure::is_flushed).
    ///
    /// It blocks while the device flushes, on an SRQ until the last-WQE event, and gives up on that
    /// after 100 ms without progress. If the destroy fails, the id is closed and the requests are
    /// reported all the same, but their buffers and regions are leaked.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, b, .. } = pair();
    /// worker.recv(b, pd.alloc_buf(64)?, 7)?;
    /// worker.close_qp(b)?;
    ///
    /// let done = worker.wait(Duration::from_secs(5))?.into_done().unwrap();
    /// assert!(done.tag() == 7 && done.result().is_err_and(|failure| failure.is_flushed()));
    /// assert!(done.into_buf().is_some()); // the buffer is yours again
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `UnknownId` if it is closed already, or is another worker's. Any other error is the destroy's.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn close_qp(&mut self, qp: QpId) -> Result<()> {
        self.engine.origin().require_here("closing a QP")?;
        self.queue(qp.0, "QP")?;
        closing::close_qp(&mut self.engine, qp.0)
    }

    /// Closes `qp` without waiting for the device, so that a stuck peer or NIC holds up no other.
    ///
    /// It refuses requests at once, and moves to the error state. Its requests come back through polls and
    /// waits, as after [`close_qp`](Self::close_qp). One of those destroys it, when the flush is over or has
    /// made no progress for 100 ms, and then its id is closed. If the destroy fails, its requests' memory is
    /// leaked, and the worker's [`close`](Self::close) says so.
    ///
    /// On iWARP the kernel can hold up the destroy of a queue pair whose connect has timed out. That blocks
    /// this call or a later poll, for up to 10 seconds on siw.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, .. } = pair();
    /// worker.recv(a, pd.alloc_buf(64)?, 1)?;
    /// worker.stop_qp(a)?;
    /// let done = worker.wait(Duration::from_secs(5))?.into_done().unwrap();
    /// assert!(done.result().is_err_and(|failure| failure.is_flushed()));
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `UnknownId` if it is closed already, and `InvalidState` in a forked child.
    #[doc(alias = "IBV_QPS_ERR")]
    pub fn stop_qp(&mut self, qp: QpId) -> Result<()> {
        self.engine.origin().require_here("stopping a QP")?;
        self.queue(qp.0, "QP")?;
        closing::stop_qp(&mut self.engine, qp.0);
        Ok(())
    }

    /// Closes `srq`. It waits for those that are [stopped](Self::stop_qp). Its receives are reported by
    /// the next polls, as flushed.
    ///
    /// # Errors
    /// `Busy` while a queue pair uses it, and `UnknownId` if it is closed already or is another
    /// worker's.
    #[doc(alias = "ibv_destroy_srq")]
    pub fn close_srq(&mut self, srq: SrqId) -> Result<()> {
        self.engine.origin().require_here("closing an SRQ")?;
        self.queue(srq.0, "SRQ")?;
        closing::close_srq(&mut self.engine, srq.0)
    }

    /// What a peer needs to reach `qp`.
    ///
    /// # Errors
    /// `UnknownId`, `QpFailed` if a failure has destroyed the queue pair, and those of [`Qp::endpoint`].
    pub fn endpoint(&self, qp: QpId) -> Result<Endpoint> {
        self.qp(qp)?.endpoint()
    }

    /// Connects `qp` to `peer`, who does the same with this side's [`endpoint`](Self::endpoint).
    ///
    /// On UD, SRD and DC this only sets where requests go that name no peer, so that one program can
    /// serve every transport. A queue pair is connected once; to start over, create another.
    /// [`Endpoint`] has an example.
    ///
    /// # Errors
    /// `InvalidState` if it has been connected before, and `UnknownId`. `InvalidInput` for an endpoint
    /// of another transport, `Unreachable` if there is no way to it, and the others of [`Qp::connect`].
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(&mut self, qp: QpId, peer: &Endpoint) -> Result<()> {
        let queue = self.qp(qp)?;
        if !queue.caps().transport.is_connected() {
            return self.set_own_peer(qp, peer);
        }
        self.connect_with(qp, |queue| queue.connect(peer))
    }

    /// Lets `connect` take the queue pair to RTS, and then lets it send.
    pub(crate) fn connect_with(
        &mut self,
        qp: QpId,
        connect: impl FnOnce(&Qp) -> Result<()>,
    ) -> Result<()> {
        connect(self.qp(qp)?)?;
        self.engine.set_connected(qp.0);
        self.name_peer(qp, self.qp(qp)?.peer_name());
        Ok(())
    }

    /// Has the errors of `qp` name `peer`.
    pub(super) fn name_peer(&mut self, qp: QpId, peer: Option<String>) {
        if let Some(state) = self.engine.handler_mut().queue_mut(qp.0) {
            state.peer = peer;
        }
    }

    /// What `qp` can do, and its limits.
    ///
    /// # Errors
    /// `UnknownId` if it is closed, or is another worker's.
    pub fn qp_caps(&self, qp: QpId) -> Result<QpCaps> {
        self.queue(qp.0, "QP")?.limits().caps.ok_or_else(|| unknown("QP"))
    }

    /// The attributes of `qp`, as the device has them now.
    ///
    /// # Errors
    /// `UnknownId`, and `QpFailed` if a failure has destroyed the queue pair.
    #[doc(alias = "ibv_query_qp")]
    pub fn query_qp(&self, qp: QpId) -> Result<QpAttr> {
        self.qp(qp)?.query()
    }

    /// The ECE options that `qp` has [agreed on](QpSpec::negotiate_ece) with its peer, if any.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { mut worker, .. } = rig("mlx5:link=roce:ece=20000001");
    /// let qp = worker.create_qp(Rc::new().negotiate_ece(true))?;
    /// # let peer = worker.endpoint(qp)?;
    /// worker.connect(qp, &peer)?;
    /// assert_eq!(worker.negotiated_ece(qp)?.map(|ece| ece.options), Some(0x2000_0001));
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `UnknownId` unless it is this worker's, and `QpFailed` if the worker has had to destroy it.
    pub fn negotiated_ece(&self, qp: QpId) -> Result<Option<Ece>> {
        self.qp(qp).map(Qp::negotiated_ece)
    }

    /// Why `qp` has failed: its first error, not the flushes that followed. `None` while no
    /// completion has shown a failure, and for an id that is not this worker's.
    ///
    /// The error names the device, the queue pair and its peer's address.
    ///
    /// A failed queue pair refuses requests. [Close](Self::close_qp) it and create another.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, .. } = pair();
    /// let read_only = pd.alloc_region(64, Access::REMOTE_READ)?;
    /// worker.post(a, Op::write_inline(b"refused", read_only.remote()), 0)?;
    /// assert!(worker.wait(Duration::from_secs(5))?.into_done().unwrap().result().is_err());
    ///
    /// println!("{}", worker.qp_error(a).unwrap());
    /// assert_eq!(worker.post(a, Op::send_inline(b"more"), 1).unwrap_err().kind(), ErrorKind::QpFailed);
    /// worker.close_qp(a)?;
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    pub fn qp_error(&self, qp: QpId) -> Option<&Error> {
        self.queue_error(qp.0)
    }

    /// The failure of a request, if it failed, as an error for a log. Unlike [`Done::result`], it
    /// names the device and, until that is closed, the queue pair and the request's peer. That suits
    /// SRD, whose queue pairs outlive their peers and so have no [`qp_error`](Self::qp_error).
    pub fn error_of(&self, done: &Done) -> Option<Error> {
        let error = Error::from(done.result().err()?);
        Some(match self.engine.handler().queue(done.qp) {
            Some(state) => state.locate(error, done.named_peer()),
            None => error.with_device(self.context().name()),
        })
    }

    /// How many sends, writes, reads and atomics of `qp` have had no completion yet. Each page
    /// that is in the send queue counts as one.
    pub fn sends_outstanding(&self, qp: QpId) -> usize {
        self.engine.queue(qp.0).map_or(0, WorkQueue::sends_outstanding)
    }

    /// How many receives of a queue pair or an SRQ have had no completion yet.
    pub fn recvs_outstanding(&self, queue: impl RecvQueue) -> usize {
        self.engine.queue(queue.id()).map_or(0, WorkQueue::recvs_outstanding)
    }

    /// As [`Srq::arm_limit`](crate::Srq::arm_limit).
    ///
    /// # Errors
    /// `UnknownId`, and `InvalidInput` if the limit exceeds the queue's depth.
    #[doc(alias = "ibv_modify_srq")]
    pub fn arm_srq_limit(&self, srq: SrqId, limit: u32) -> Result<()> {
        self.srq(srq)?.arm_limit(limit)
    }

    /// The queue pair that an [`AsyncEvent`](crate::AsyncEvent) names, if it is this worker's.
    pub fn find_qp(&self, object: ObjectId) -> Option<QpId> {
        self.engine.handler().find(object).filter(|&id| self.engine.qp(id).is_some()).map(QpId)
    }

    /// The SRQ that an [`AsyncEvent`](crate::AsyncEvent) names, if it is this worker's.
    pub fn find_srq(&self, object: ObjectId) -> Option<SrqId> {
        self.engine
            .handler()
            .find(object)
            .filter(|&id| self.engine.srq_view(id).is_some())
            .map(SrqId)
    }

    /// The `struct ibv_qp *`, valid until the queue pair fails or is closed. Posting to it or
    /// resetting it would break the worker's accounts.
    ///
    /// # Errors
    /// `UnknownId`, and `QpFailed` if a failure has destroyed the queue pair.
    pub fn qp_as_raw(&self, qp: QpId) -> Result<*mut c_void> {
        self.qp(qp).map(Qp::as_raw)
    }

    /// The `struct ibv_srq *`, valid until the SRQ is closed. Posting to it would break the
    /// worker's accounts.
    ///
    /// # Errors
    /// `UnknownId`, and `QpFailed` if a failure has destroyed the SRQ.
    pub fn srq_as_raw(&self, srq: SrqId) -> Result<*mut c_void> {
        self.srq(srq).map(|srq| srq.as_raw())
    }

    pub(super) fn queue(&self, id: Id, what: &str) -> Result<&WorkQueue> {
        self.engine.queue(id).ok_or_else(|| unknown(what))
    }

    pub(crate) fn qp(&self, qp: QpId) -> Result<&Qp> {
        self.queue(qp.0, "QP")?;
        self.engine.qp(qp.0).ok_or_else(|| self.destroyed(qp.0))
    }

    fn srq(&self, srq: SrqId) -> Result<SrqView<'_>> {
        self.queue(srq.0, "SRQ")?;
        self.engine.srq_view(srq.0).ok_or_else(|| self.destroyed(srq.0))
    }

    fn destroyed(&self, id: Id) -> Error {
        let why = self.queue_error(id).map(Error::to_string).unwrap_or_default();
        self.context().error(ErrorKind::QpFailed, format!("the queue has failed: {why}"))
    }
}
