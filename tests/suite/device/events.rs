//! Asynchronous events that any device can be made to raise.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use crate::raw::{Rig, Way};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::SendWr;
use rdma_verbs::{AsyncEvent, QpAttr, QpState};
use std::time::Duration;

test!(a_quiet_device_has_no_event);
fn a_quiet_device_has_no_event(env: &Env) -> Result {
    let ctx = env.open()?;
    assert_eq!(ctx.poll_event()?, None);
    refused(ctx.wait_event(MOMENT), ErrorKind::TimedOut, &[]);
    assert!(!readable(&ctx, Duration::ZERO));
    Ok(())
}

test!(an_overrun_names_its_cq, Rc);
fn an_overrun_names_its_cq(env: &Env) -> Result {
    let rig = Rig::on(env, Rc::new(), CqOptions::new(2))?;
    let region = rig.pd.alloc_region(8, READ_WRITE)?;
    let (piece, far) = ([region.slice(..)?.sge()?], region.remote());
    let write = SendWr::write(0, &piece, far.address(), far.key());
    rig.post(Way::Classic, &mut vec![write; rig.cq.capacity() as usize + 2])?;

    let ctx = rig.pd.context();
    assert!(readable(ctx, PATIENCE));
    assert_eq!(ctx.poll_event()?, Some(AsyncEvent::CqError(rig.cq.id())));
    // Before the memory that its requests use.
    drop(rig);
    Ok(())
}

test!(a_forbidden_write_names_the_queue_that_refused_it, Rc, !Rxe);
fn a_forbidden_write_names_the_queue_that_refused_it(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let region = pd.alloc_region(8, Access::REMOTE_READ)?;
    worker.post(a, Op::write(&region, region.remote()), 0)?;
    worker.report()?;
    let event = pd.context().wait_event(PATIENCE)?;
    let AsyncEvent::QpAccessError(object) = event else { panic!("{event:?}") };
    assert_eq!(worker.find_qp(object), Some(b));
    Ok(())
}

test!(an_event_that_was_taken_or_left_delays_no_close, Rc, Srq);
fn an_event_that_was_taken_or_left_delays_no_close(env: &Env) -> Result {
    let ctx = env.open()?;
    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(16)?);
    let srq = pd.create_srq(&SrqOptions::new(4))?;
    for take in [true, false] {
        let qp = rdma_verbs::Qp::builder(&pd, reliable(env), &cq).srq(&srq).build()?;
        qp.connect(&qp.endpoint()?)?;
        qp.modify(&QpAttr::to(QpState::ERROR))?;
        assert!(readable(&ctx, PATIENCE));
        if take {
            assert_eq!(ctx.wait_event(PATIENCE)?, AsyncEvent::LastWqeReached(qp.id()));
        }
        qp.close()?;
        assert_eq!(ctx.poll_event()?, None, "an event would point to a freed QP");
    }
    Ok(())
}
