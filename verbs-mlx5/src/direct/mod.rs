//! The direct path: a `Worker` back end that writes the rings and reads the CQ itself.
//!
//! libmlx5 still creates, connects and destroys every queue. It never learns of a request, so its
//! own counters stay at zero, and the worker never lets it post, poll or arm.

mod address;
mod barrier;
mod cq;
mod cursor;
mod queues;
mod recv;
mod register;
mod send;
mod wqe;

use std::ptr::NonNull;

use verbs_core::provider::{
    ContextExt, DataPath, Direct, Doorbell, ErrorExt, QueueHandle, WorkCompletion, direct,
    stamps_of,
};
use verbs_core::raw::Sge;
use verbs_core::{CompletionQueue, Context, Cq, ErrorKind, Qp, Result, Srq, Transport};

use crate::{CqRing, QpRings, SrqRing, sys};
use cq::CqReader;
use queues::{Queue, Queues};
use recv::RecvRing;
use register::Register;
use send::SendRing;

#[repr(C)]
struct Path {
    /// The doorbell register of the worker's thread domain, and so of all its queue pairs.
    register: Register,
    cq: CqReader,
    queues: Queues,
    init_obj: sys::PFN_mlx5dv_init_obj,
}

// SAFETY: the pointers are to the rings of one worker's queues, and move with that worker.
unsafe impl Send for Path {}

/// # Safety
/// As for [`OpenDataPath`](verbs_core::provider::OpenDataPath), and the CQ is not compressed.
pub(crate) unsafe fn open(cq: &Cq) -> Result<Direct> {
    refuse_signatures(cq.context())?;
    let init_obj = sys::functions_for(cq.context().device())?.mlx5dv_init_obj.get()?;
    // SAFETY: the caller's promise.
    let reader = unsafe { CqReader::new(cq, CqRing::take(cq)?, stamps_of(cq).0) };
    let (queues, register) = (Queues::default(), Register::default());
    Ok(direct(Path { cq: reader, queues, register, init_obj }))
}

/// With one of these variables set, libmlx5 asks the device to check a signature in every WQE of the
/// queues that it creates.
fn refuse_signatures(context: &Context) -> Result<()> {
    let variables = ["MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE"];
    let Some(set) = variables.into_iter().find(|name| std::env::var_os(name).is_some()) else {
        return Ok(());
    };
    let cause = format!("{set} is set, and the direct path writes no WQE signatures");
    Err(context.error(ErrorKind::Unsupported, cause).with_remedy("unset it"))
}

// SAFETY: `send.rs` and `recv.rs` write each request as it is given, and keep its id at its place in
// the ring, where `cq.rs` finds it by the counter that the device reports.
unsafe impl DataPath for Path {
    fn completes_in_order(&self) -> bool {
        true
    }

    unsafe fn attach_qp(&mut self, qp: &Qp, srq: Option<QueueHandle>) -> Result<QueueHandle> {
        refuse_signatures(qp.context())?;
        let (transport, srq) = (qp.caps().transport, srq.map(|srq| srq.0.cast()));
        let mut queue = Queue::new(qp.qp_num(), srq);
        if transport != Transport::Dct {
            let rings = QpRings::of(qp)?;
            if !self.register.adopt(&rings) {
                let cause = "the queue pairs of one thread domain have different doorbells";
                return Err(qp.context().error(ErrorKind::Unsupported, cause));
            }
            let own_peer = !transport.is_connected();
            queue.send = SendRing::new(&rings, own_peer.then_some((transport, self.init_obj)));
            queue.recv = RecvRing::of_qp(&rings);
        }
        Ok(QueueHandle(self.queues.insert(queue).cast()))
    }

    unsafe fn attach_srq(&mut self, srq: &Srq) -> Result<QueueHandle> {
        refuse_signatures(srq.context())?;
        let mut queue = Queue::new(self.queues.srq_number(), None);
        queue.recv = RecvRing::of_srq(&SrqRing::of(srq)?);
        Ok(QueueHandle(self.queues.insert(queue).cast()))
    }

    unsafe fn detach(&mut self, queue: QueueHandle) {
        self.queues.remove(queue.0.cast());
    }

    #[inline(always)]
    unsafe fn recv(&mut self, queue: QueueHandle, wr_id: u64, sges: &[Sge]) {
        // SAFETY: the caller's promise.
        unsafe { as_queue(queue).as_mut().recv.post(wr_id, sges) }
    }

    fn arm(&mut self) {
        self.cq.arm();
    }

    #[inline(always)]
    unsafe fn send<const CONNECTED: bool>(&mut self, queue: QueueHandle, requests: Doorbell<'_>) {
        // SAFETY: the caller's promise, and `attach_qp` found the register to be this queue's.
        unsafe { as_queue(queue).as_mut().send.post::<CONNECTED>(requests, &mut self.register) }
    }

    #[inline(always)]
    fn take_sent(&mut self) -> Option<u64> {
        self.cq.take_sent(&mut self.queues)
    }

    #[inline(always)]
    fn take_received(&mut self) -> Option<impl WorkCompletion> {
        self.cq.take_received(&mut self.queues)
    }

    #[inline(always)]
    fn take(&mut self) -> Option<impl WorkCompletion> {
        self.cq.take(&mut self.queues)
    }
}

#[inline(always)]
fn as_queue(queue: QueueHandle) -> NonNull<Queue> {
    queue.0.cast()
}
