//! Extended CQs, on the drivers whose stand-ins can write a completion.

use super::standin::{self, receive_write, test_on};
use super::{connected, new_worker};
use crate::harness::Result;
use crate::worker::rings::with_message;
use anyhow::Context as _;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, WcOpcode};
use rdma_verbs::{Library, Qp, RingOptions};

/// A write that passed for a message would show the buffer's old contents.
fn a_worker_reports_a_write(context: &Context, options: CqOptions) -> Result<Done> {
    let mut worker = new_worker(context, options)?;
    let (qp, number) = connected(&mut worker, Rc::new())?;
    worker.recv(qp, worker.pd().buf_from(b"an earlier message")?, 5)?;
    // SAFETY: the receive is posted, and the CQ is new.
    unsafe { receive_write(number, 0, 10, 77) };
    let done = worker.poll()?.and_then(Event::into_done).context("a report")?;
    assert_eq!((done.tag(), done.imm(), done.kind()), (5, Some(77), OpKind::RecvWrite));
    assert!(done.data().is_empty() && done.sender().is_none());
    Ok(done)
}

fn a_ring_reports_a_write(context: &Context) -> Result {
    let mut worker = new_worker(context, 64)?;
    let (qp, number) = connected(&mut worker, Rc::new())?;
    let mut ring = worker.create_ring(qp, RingOptions::new(64).depth(8))?;
    assert!(ring.next(&mut worker)?.is_none());
    // SAFETY: the ring's receives are posted, and the CQ is new.
    unsafe { receive_write(number, 0, 10, 77) };
    with_message(&mut worker, &mut ring, |_, message| {
        assert_eq!((message.kind(), message.imm()), (OpKind::RecvWrite, Some(77)));
        assert!(message.data().is_empty());
    })
}

test_on!(a_cq_is_extended_and_tells_a_write_from_a_message, [standin::IRDMA, standin::MLX4]);
fn a_cq_is_extended_and_tells_a_write_from_a_message(context: &Context) -> Result {
    a_worker_reports_a_write(context, CqOptions::new(64))?;
    a_worker_reports_a_write(context, CqOptions::new(64).single_threaded())?;
    a_ring_reports_a_write(context)?;

    let cq = context.create_cq(64)?;
    let qp = Qp::builder(&context.alloc_pd()?, Rc::new(), &cq).build()?;
    qp.start()?;
    // SAFETY: the receives have no memory, the CQ is new, and only this thread uses it.
    unsafe {
        assert!(cq.start_poll()?.is_none());
        qp.post_recv(&mut [RecvWr::new(8, &[]), RecvWr::new(9, &[])])?;
        (0..2).for_each(|index| receive_write(qp.qp_num(), index, 10, 70 + index));
        let first = cq.start_poll()?.context("a completion")?;
        assert_eq!((first.wr_id(), first.imm(), first.byte_len()), (8, Some(70), Some(10)));
        // Before 52, libirdma gives every receive one opcode, which only a worker can mend.
        let may_be_wrong = context.name() == "irdma" && Library::system()?.release() < Some(52);
        let opcode = first.opcode().context("an opcode")?;
        assert!(opcode == WcOpcode::RECV_RDMA_WITH_IMM || may_be_wrong && opcode == WcOpcode::RECV);
        let second = first.next()?.context("another")?;
        assert_eq!((second.wr_id(), second.imm(), second.qp_num()), (9, Some(71), qp.qp_num()));
        assert!(second.next()?.is_none() && cq.start_poll()?.is_none());
    }
    Ok(())
}

test_on!(a_cq_can_have_timestamps, [standin::IRDMA_GEN_3, standin::MLX4]);
fn a_cq_can_have_timestamps(context: &Context) -> Result {
    let options = CqOptions::new(64).timestamps();
    assert!(a_worker_reports_a_write(context, options.clone())?.timestamp().is_some());

    let cq = context.create_cq(options)?;
    let qp = Qp::builder(&context.alloc_pd()?, Rc::new(), &cq).build()?;
    qp.start()?;
    // SAFETY: the receive has no memory, the CQ is new, and only this thread uses it.
    unsafe {
        qp.post_recv(&mut [RecvWr::new(0, &[])])?;
        receive_write(qp.qp_num(), 0, 10, 70);
        let poll = cq.start_poll()?.context("a completion")?;
        assert_eq!(poll.slid().is_none(), context.name() == "mlx4");
    }
    Ok(())
}
