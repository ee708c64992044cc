//! The direct path: a `Worker` back end that writes the rings and reads the CQ itself.
//!
//! libmlx5 still creates, connects and destroys every queue. It never learns of a request, so its
//! own counters stay at zero, and the worker never lets it post, poll or arm.

mod address;
mod cq;
mod cqe;
mod cursor;
mod queues;
mod recv;
mod register;
mod send;
mod wide;
mod wqe;

use std::ptr::NonNull;

use verbs_core::provider::{
    ContextExt, CqCursor, DataPath, Destination, Direct, ErrorExt, Hot, PeerWords, QueueHandle,
    SendRequest, SendRun, barrier, direct, has_thread_domain, stamps_of,
};
use verbs_core::raw::Sge;
use verbs_core::{CompletionQueue, Context, Cq, Error, ErrorKind, Qp, Result, Srq, Transport};

use crate::{CqRing, QpRings, SrqRing, sys};
use address::Addressing;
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
            // Without BlueFlame a doorbell is one store, so threads can share the register.
            if rings.blueflame_size > 0 && !has_thread_domain(qp) {
                let cause = "the direct path needs a thread domain, and none could be allocated";
                return Err(qp.context().error(ErrorKind::Unsupported, cause));
            }
            if !self.register.adopt(&rings) {
                let cause = "the queue pairs of one thread domain have different doorbells";
                return Err(qp.context().error(ErrorKind::Unsupported, cause));
            }
            (queue.send, queue.addressing) = (SendRing::new(&rings), Addressing::of(transport));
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

    unsafe fn hot(&self, queue: QueueHandle) -> Hot {
        // SAFETY: the caller's promise.
        let [record, ring, ids] = unsafe { as_queue(queue).as_ref() }.send.hot();
        [queue.0.as_ptr(), record, ring, ids]
    }

    unsafe fn address(&self, peer: &Destination) -> Result<PeerWords> {
        let failed =
            || Error::new(ErrorKind::Other, "libmlx5 gives no vector for an address handle");
        // SAFETY: the caller's promise.
        unsafe { address::words(self.init_obj, peer) }.ok_or_else(failed)
    }

    #[inline(always)]
    unsafe fn recv(&mut self, queue: QueueHandle, wr_id: u64, sges: &[Sge]) {
        // SAFETY: the caller's promise.
        unsafe {
            let ring = &mut as_queue(queue).as_mut().recv;
            ring.look_ahead();
            ring.post(std::iter::once((wr_id, sges)));
        }
    }

    #[inline(always)]
    unsafe fn recv_all(&mut self, queue: QueueHandle, receives: impl Iterator<Item = (u64, Sge)>) {
        // SAFETY: the caller's promise.
        unsafe { as_queue(queue).as_mut().recv.post(receives.map(|(wr_id, sge)| (wr_id, [sge]))) }
    }

    #[inline(always)]
    unsafe fn start(&mut self, queue: QueueHandle) {
        // SAFETY: the caller's promise.
        unsafe { as_queue(queue).as_ref() }.send.start();
    }

    #[inline(always)]
    unsafe fn write<const CONNECTED: bool>(&mut self, queue: QueueHandle, run: &mut impl SendRun) {
        // SAFETY: the caller's promise.
        unsafe {
            let queue = as_queue(queue).as_mut();
            queue.send.write::<CONNECTED>(run, queue.addressing);
        }
    }

    #[inline(always)]
    unsafe fn ring<const CONNECTED: bool>(
        &mut self,
        queue: QueueHandle,
        last: &impl SendRequest,
        alone: bool,
    ) {
        // SAFETY: the caller's promise, and `attach_qp` found the register to be this queue's.
        unsafe {
            self.queues.expect(as_queue(queue));
            let queue = as_queue(queue).as_mut();
            queue.send.ring::<CONNECTED>(last, (alone, queue.addressing), &mut self.register);
        }
    }

    fn arm(&mut self) {
        self.cq.arm();
    }

    #[inline(always)]
    fn cursor(&mut self) -> impl CqCursor {
        self.cq.visit(&mut self.queues)
    }
}

#[inline(always)]
fn as_queue(queue: QueueHandle) -> NonNull<Queue> {
    queue.0.cast()
}
