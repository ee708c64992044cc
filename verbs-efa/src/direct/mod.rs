//! The direct path: a `Worker` back end that writes the rings and reads the CQ itself.
//!
//! libefa still creates, starts and destroys every queue. It never learns of a request, so its own
//! counters stay at zero, and the worker never lets it post, poll or arm.

mod barrier;
mod cq;
mod cqe;
mod ids;
mod layout;
mod queues;
mod recv;
mod send;
mod wqe;

use verbs_core::provider::{
    ContextExt, DataPath, Direct, Doorbell, QueueHandle, WorkCompletion, direct,
};
use verbs_core::raw::Sge;
use verbs_core::{CompletionQueue, Cq, ErrorKind, Qp, Result, Srq};

use crate::{EfaContext, sys};
use cq::CqReader;
use cqe::Completion;
use queues::{Queue, Queues};
use wqe::Meta;

struct Path {
    cq: CqReader,
    queues: Queues,
    source_gids: bool,
    query_ah: sys::PFN_efadv_query_ah,
}

// SAFETY: the pointers are to the rings of one worker's queues, and move with that worker.
unsafe impl Send for Path {}

/// # Safety
/// As for [`OpenDataPath`](verbs_core::provider::OpenDataPath). The CQ has no sub-CQs, and has a
/// doorbell if it has a channel. `SOURCE_GIDS` says whether it was made with those.
pub(crate) unsafe fn open<const SOURCE_GIDS: bool>(cq: &Cq) -> Result<Direct> {
    let efa = EfaContext::for_use(cq.context(), "the direct path")?;
    let (ring, query_ah) = (efa.cq_ring(cq)?, efa.efadv.efadv_query_ah.get()?);
    // SAFETY: the caller's promise.
    let Some(cq) = (unsafe { CqReader::new(cq, &ring) }) else {
        let cause = format!("the direct path does not know this libefa's CQ: {ring:?}");
        return Err(efa.error(ErrorKind::Unsupported, cause));
    };
    Ok(direct(Path { cq, queues: Queues::default(), source_gids: SOURCE_GIDS, query_ah }))
}

// SAFETY: `send.rs` and `recv.rs` write each request as it is given, with its `wr_id` or an id that
// stands for that until its completion, and `cq.rs` reads only what the device has written.
unsafe impl DataPath for Path {
    fn completes_in_order(&self) -> bool {
        false
    }

    unsafe fn attach_qp(&mut self, qp: &Qp, _srq: Option<QueueHandle>) -> Result<QueueHandle> {
        let rings = EfaContext::for_use(qp.context(), "the direct path")?.qp_rings(qp)?;
        Ok(QueueHandle(self.queues.insert(qp, &rings)?.cast()))
    }

    unsafe fn attach_srq(&mut self, srq: &Srq) -> Result<QueueHandle> {
        Err(srq.context().error(ErrorKind::Unsupported, "EFA has no SRQs"))
    }

    unsafe fn detach(&mut self, queue: QueueHandle) {
        // SAFETY: the caller's promise.
        unsafe { self.queues.remove(queue.0.cast()) }
    }

    #[inline(always)]
    unsafe fn recv(&mut self, queue: QueueHandle, wr_id: u64, sges: &[Sge]) {
        // SAFETY: the caller's promise.
        unsafe {
            let ring = &mut queue.0.cast::<Queue>().as_mut().recv;
            ring.push(wr_id, sges);
            ring.ring_doorbell();
        }
    }

    fn arm(&mut self) {
        self.cq.arm();
    }

    unsafe fn send<const CONNECTED: bool>(&mut self, queue: QueueHandle, requests: Doorbell<'_>) {
        // SAFETY: the caller's promise.
        let mut batch = unsafe { queue.0.cast::<Queue>().as_mut().send.batch() };
        for request in
            std::iter::successors(Some(requests), |rest| rest.rest()).map(Doorbell::first)
        {
            let (to, mut ah) = (request.destination(), sys::efadv_ah_attr::default());
            let inlen = sys::inlen(&ah);
            // SAFETY: the request holds the handle, and `ah` is a local of that length.
            unsafe { (self.query_ah)(to.ah, &mut ah, inlen) };
            let to = Meta::to_peer(ah.ahn, to.qp_num as u16, to.key as u32);
            let operation = (request.opcode(), request.imm());
            batch.push(to, operation, request.wr_id(), request.payload(), request.remote());
        }
        batch.finish();
    }

    fn take_sent(&mut self) -> Option<u64> {
        None
    }

    fn take_received(&mut self) -> Option<impl WorkCompletion> {
        None::<Completion<'_, true>>
    }

    fn take(&mut self) -> Option<impl WorkCompletion> {
        let cqe = self.cq.peek(0, 0)?;
        self.cq.advance();
        self.cq.report_progress();
        let wr_id = self.queues.completed(cqe).unwrap_or(0);
        Some(Completion::<false> { cqe, wr_id, source_gids: &self.source_gids })
    }
}
