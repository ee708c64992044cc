//! Limits that a driver leaves unset, or reports larger than may be used.

use super::standin::{self, test_on};
use super::{connected, new_worker, raw_qp};
use crate::fixture::{READ_WRITE, refused};
use crate::harness::Result;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr, Sge};

test_on!(every_library_is_held_to_limits_that_are_safe, standin::ALL);
fn every_library_is_held_to_limits_that_are_safe(context: &Context) -> Result {
    let mut worker = new_worker(context, 300)?;
    let mut accepted = 0;
    for _ in 0..9 {
        let qp = worker.create_qp(Rc::new())?;
        for _ in 0..128 {
            accepted += u32::from(worker.recv(qp, worker.pd().alloc_buf(64)?, 0).is_ok());
        }
    }
    assert_eq!((accepted, context.create_cq(300)?.capacity()), (300, 300));

    let mut worker = new_worker(context, 1024)?;
    let region = worker.pd().alloc_region(4096, READ_WRITE)?;
    for depth in [1, 100, 500] {
        let (qp, _) = connected(&mut worker, Rc::new().send_depth(depth).recv_depth(0))?;
        let caps = worker.qp_caps(qp)?;
        assert!(
            caps.send_sge <= context.attr().max_sge && caps.max_rdma_len >= 1 << 30,
            "{caps:?}"
        );
        let sink = vec![region.slice(..8)?; caps.read_sge as usize];
        while worker.has_room(qp) {
            worker.post(qp, Op::read(sink.as_slice(), region.remote()), 0)?;
        }
        worker.flush();
        assert_eq!(worker.qp_error(qp).map(ToString::to_string), None);
        assert_eq!(worker.sends_outstanding(qp), caps.send_depth as usize);
    }
    worker.create_qp(Rc::new().send_depth(0))?;

    if !matches!(context.name(), "mlx4" | "cxgb4") {
        refused(worker.create_qp(Uc::new()), ErrorKind::Unsupported, &["no UC"]);
    }
    Ok(())
}

test_on!(mana_is_granted_no_inline_data, [standin::MANA], RdmaCore65);
fn mana_is_granted_no_inline_data(context: &Context) -> Result {
    let mut worker = new_worker(context, 64)?;
    let (qp, _) = connected(&mut worker, Rc::new().max_inline(64))?;
    assert_eq!(worker.qp_caps(qp)?.max_inline, 0);

    let raw = raw_qp(worker.pd(), |builder| builder)?;
    let text = [Sge::inline(b"done")];
    let mut requests = [SendWr::send(0, &[]), SendWr::send(1, &text).flags(SendFlags::INLINE)];
    // SAFETY: the queue has room, and the text is readable.
    let posted = unsafe { raw.post_send(&mut requests) };
    assert_eq!(posted.as_ref().err().map(|error| error.posted()), Some(Some(1)));
    refused(posted, ErrorKind::InlineTooLong, &["max_inline of 0"]);
    Ok(())
}

test_on!(a_full_srq_is_reported_as_full, [standin::BNXT_RE, standin::MLX4]);
fn a_full_srq_is_reported_as_full(context: &Context) -> Result {
    let srq = context.alloc_pd()?.create_srq(&SrqOptions::new(7))?;
    // SAFETY: the receives have no memory.
    let posted = unsafe { srq.post_recv(&mut [RecvWr::new(0, &[]); 8]) };
    assert_eq!(posted.as_ref().err().map(|error| error.posted()), Some(Some(7)));
    refused(posted, ErrorKind::QueueFull, &[]);
    Ok(())
}
