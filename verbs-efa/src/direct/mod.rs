//! The direct path: a `Worker` back end that writes the rings and reads the CQ itself.
//!
//! libefa still creates, starts and destroys every queue. It never learns of a request, so its own
//! counters stay at zero, and the worker never lets it post, poll or arm.

mod counter;
mod cq;
mod cqe;
mod ids;
mod layout;
mod queues;
mod recv;
mod send;
mod visit;
mod wqe;

use std::iter;

use verbs_core::provider::{
    ContextExt, CqCursor, DataPath, Destination, Direct, PeerWords, QueueHandle, SendRequest,
    SendRun, barrier, direct,
};
use verbs_core::raw::Sge;
use verbs_core::{CompletionQueue, Cq, Error, ErrorKind, Qp, Result, Srq};

use crate::{EfaContext, sys};
use cq::CqReader;
use queues::{Queue, Queues};
use visit::Visit;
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
    Ok(direct(Path { cq, queues: Queues::new(), source_gids: SOURCE_GIDS, query_ah }))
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

    /// libefa too keeps only the low bits of the QP number and the Q_Key.
    unsafe fn address(&self, peer: &Destination) -> Result<PeerWords> {
        let mut attr = sys::efadv_ah_attr::default();
        let inlen = sys::inlen(&attr);
        // SAFETY: the handle is live, and `attr` is a local of that length.
        match unsafe { (self.query_ah)(peer.ah, &mut attr, inlen) } {
            0 => Ok(Meta::peer_words(attr.ahn, peer.qp_num as u16, peer.key as u32)),
            _ => Err(Error::new(ErrorKind::Other, "libefa gives no number for an address handle")),
        }
    }

    #[inline(always)]
    unsafe fn recv(&mut self, queue: QueueHandle, wr_id: u64, sges: &[Sge]) {
        // SAFETY: the caller's promise, and a worker gives every receive of EFA an SGE.
        unsafe { self.queue(queue).recv.post(iter::once((wr_id, sges))) }
    }

    #[inline(always)]
    unsafe fn recv_all(&mut self, queue: QueueHandle, receives: impl Iterator<Item = (u64, Sge)>) {
        // SAFETY: the caller's promise.
        unsafe { self.queue(queue).recv.post(receives.map(|(wr_id, sge)| (wr_id, [sge]))) }
    }

    #[inline(always)]
    unsafe fn start(&mut self, queue: QueueHandle) {
        // SAFETY: the caller's promise.
        unsafe { self.queue(queue).send.start() }
    }

    #[inline(always)]
    unsafe fn write<const CONNECTED: bool>(&mut self, queue: QueueHandle, run: &mut impl SendRun) {
        assert!(!CONNECTED, "EFA has no connected transport");
        // SAFETY: the caller's promise.
        unsafe { self.queue(queue).send.write(run) }
    }

    #[inline(always)]
    unsafe fn ring<const CONNECTED: bool>(
        &mut self,
        queue: QueueHandle,
        last: &impl SendRequest,
        alone: bool,
    ) {
        assert!(!CONNECTED, "EFA has no connected transport");
        // SAFETY: the caller's promise.
        unsafe { self.queue(queue).send.finish(last, alone) }
    }

    fn arm(&mut self) {
        self.cq.arm();
    }

    #[inline(always)]
    fn cursor(&mut self) -> impl CqCursor {
        Visit::new(&mut self.cq, &mut self.queues, &self.source_gids)
    }
}

impl Path {
    /// # Safety
    /// `attach_qp` gave the handle, and it has not been detached.
    #[inline(always)]
    unsafe fn queue(&mut self, queue: QueueHandle) -> &mut Queue {
        // SAFETY: the caller's promise, and every way to a queue borrows the data path.
        unsafe { queue.0.cast().as_mut() }
    }
}
