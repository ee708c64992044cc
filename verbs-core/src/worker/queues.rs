//! Creating a worker's queues, connecting them, and asking about them.

use std::ffi::c_void;

use super::Worker;
use super::id::{Id, QpId, RecvQueue, SrqId, unknown};
use super::lane::{Lane, Queue, needs};
use super::recv::HEADER;
use crate::domain::ProtectionDomain;
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::memory::Access;
use crate::qp::{Qp, QpAttr, QpCaps, QpSpec, SendOps, Transport};
use crate::srq::{Srq, SrqOptions};

impl Worker {
    /// Creates a queue pair from [`Rc`](crate::Rc), [`Uc`](crate::Uc), [`Ud`](crate::Ud) or a
    /// provider's spec. It takes receives at once. RC and UC send once they are
    /// [connected](Self::connect); the others can send to any [peer](Self::add_peer).
    pub fn create_qp(&mut self, spec: impl Into<QpSpec>) -> Result<QpId> {
        if let Some(error) = &self.no_more_qps {
            return Err(error.clone());
        }
        let spec = spec.into();
        let (is_ud, srq) = (spec.transport() == Transport::Ud, spec.0.srq.map(|srq| srq.0));
        if is_ud {
            self.prepare_headers()?;
        }
        let mut builder = Qp::builder(&self.qp_domain, spec, &self.cq).in_worker();
        if let Some(srq) = srq {
            if self.lane(srq, "SRQ")?.recv_header != is_ud {
                let cause = "UD queue pairs, and only they, need an SRQ made with `for_ud`";
                return Err(self.context().error(ErrorKind::InvalidInput, cause));
            }
            builder = builder.srq(self.srq(SrqId(srq))?);
        }
        // SAFETY: the worker has the CQ and the claim on the thread domain, lends out neither them
        // nor the queue pair, and is used by one thread at a time.
        let qp = unsafe { builder.build_unchecked() }?;
        qp.start()?;
        let number = qp.qp_num();
        let id = self.ledger.add(Lane::for_qp(qp, srq))?;
        self.ledger.by_number.insert(number, id);
        Ok(QpId(id))
    }

    /// Creates a shared receive queue, for specs to name with their `srq`.
    pub fn create_srq(&mut self, options: &SrqOptions) -> Result<SrqId> {
        if options.for_ud {
            self.prepare_headers()?;
        }
        // SAFETY: as in `create_qp`.
        let srq = unsafe { Srq::new_unchecked(&self.pd, options) }?;
        self.ledger.add(Lane::for_srq(srq, options)).map(SrqId)
    }

    /// What a peer needs to reach `qp`.
    pub fn endpoint(&self, qp: QpId) -> Result<Endpoint> {
        self.qp(qp)?.endpoint()
    }

    /// Connects `qp` to `peer`, who does the same with this side's [`endpoint`](Self::endpoint).
    ///
    /// On UD, SRD and DC this only sets where requests go that name no peer, so that one program
    /// can serve every transport. A queue pair is connected once; to start over, create another.
    pub fn connect(&mut self, qp: QpId, peer: &Endpoint) -> Result<()> {
        let queue = self.qp(qp)?;
        if !queue.caps().transport.is_connected() {
            return self.set_own_peer(qp, peer);
        }
        self.connect_with(qp, |queue| queue.connect(peer))
    }

    /// Lets `connect` take the queue pair to RTS, and then lets it send. It must not reset it.
    pub(crate) fn connect_with(
        &mut self,
        qp: QpId,
        connect: impl FnOnce(&Qp) -> Result<()>,
    ) -> Result<()> {
        connect(self.qp(qp)?)?;
        let no_reads = self.qp(qp)?.has_no_reads();
        if let Some(lane) = self.ledger.lanes.get_mut(qp.0) {
            if let Some(caps) = lane.details.caps.as_mut().filter(|_| no_reads) {
                caps.ops -= SendOps::READ | SendOps::COMPARE_SWAP | SendOps::FETCH_ADD;
            }
            lane.allow_sends(needs::OWN_PEER);
        }
        Ok(())
    }

    /// What `qp` can do, and its limits.
    pub fn qp_caps(&self, qp: QpId) -> Result<QpCaps> {
        self.lane(qp.0, "QP")?.details.caps.ok_or_else(|| unknown("QP"))
    }

    /// The attributes of `qp`, as the device has them now.
    pub fn query_qp(&self, qp: QpId) -> Result<QpAttr> {
        self.qp(qp)?.query()
    }

    /// Why `qp` has failed: its first error, not the flushes that followed. `None` while no
    /// completion has shown a failure, and for an id that is not this worker's.
    ///
    /// A failed queue pair refuses requests. [Close](Self::close_qp) it and create another.
    pub fn qp_error(&self, qp: QpId) -> Option<&Error> {
        self.ledger.lanes.get(qp.0)?.details.error.as_ref()
    }

    /// How many sends, writes, reads and atomics of `qp` have had no completion yet.
    pub fn sends_outstanding(&self, qp: QpId) -> usize {
        self.ledger.lanes.get(qp.0).map_or(0, |lane| lane.sends_outstanding() as usize)
    }

    /// How many receives of a queue pair or an SRQ have had no completion yet.
    pub fn recvs_outstanding(&self, queue: impl RecvQueue) -> usize {
        self.ledger.lanes.get(queue.id()).map_or(0, |lane| lane.recvs_outstanding() as usize)
    }

    /// As [`Srq::arm_limit`].
    pub fn arm_srq_limit(&self, srq: SrqId, limit: u32) -> Result<()> {
        self.srq(srq)?.arm_limit(limit)
    }

    /// The queue pair that an [`AsyncEvent`](crate::AsyncEvent) names, if it is this worker's.
    pub fn find_qp(&self, object: ObjectId) -> Option<QpId> {
        self.find(|queue| matches!(queue, Queue::Qp(qp) if qp.id() == object)).map(QpId)
    }

    /// The SRQ that an [`AsyncEvent`](crate::AsyncEvent) names, if it is this worker's.
    pub fn find_srq(&self, object: ObjectId) -> Option<SrqId> {
        self.find(|queue| matches!(queue, Queue::Srq(srq) if srq.id() == object)).map(SrqId)
    }

    /// The `struct ibv_qp *`, valid until the queue pair fails or is closed. Posting to it or
    /// resetting it would break the worker's accounts.
    pub fn qp_as_raw(&self, qp: QpId) -> Result<*mut c_void> {
        self.qp(qp).map(Qp::as_raw)
    }

    /// The `struct ibv_srq *`, valid until the SRQ is closed. Posting to it would break the
    /// worker's accounts.
    pub fn srq_as_raw(&self, srq: SrqId) -> Result<*mut c_void> {
        self.srq(srq).map(Srq::as_raw)
    }

    pub(super) fn lane(&self, id: Id, what: &str) -> Result<&Lane> {
        self.ledger.lanes.get(id).ok_or_else(|| unknown(what))
    }

    pub(crate) fn qp(&self, qp: QpId) -> Result<&Qp> {
        let lane = self.lane(qp.0, "QP")?;
        lane.qp().ok_or_else(|| self.destroyed(lane))
    }

    fn srq(&self, srq: SrqId) -> Result<&Srq> {
        let lane = self.lane(srq.0, "SRQ")?;
        match &lane.queue {
            Queue::Srq(srq) => Ok(srq),
            _ => Err(self.destroyed(lane)),
        }
    }

    fn destroyed(&self, lane: &Lane) -> Error {
        let why = lane.details.error.as_ref().map(Error::to_string).unwrap_or_default();
        self.context().error(ErrorKind::QpFailed, format!("the queue has failed: {why}"))
    }

    fn find(&self, wanted: impl Fn(&Queue) -> bool) -> Option<Id> {
        self.ledger.lanes.iter().find(|(_, lane)| wanted(&lane.queue)).map(|(id, _)| id)
    }

    fn prepare_headers(&mut self) -> Result<()> {
        if self.ledger.headers.is_none() {
            let len = (self.ledger.slots.limit() + 1) * HEADER;
            self.ledger.headers = Some(self.pd.alloc_region(len, Access::LOCAL_WRITE)?);
        }
        Ok(())
    }
}
