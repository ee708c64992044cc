//! Each fault raises its asynchronous event, which names the right port or object.

use super::worker_at;
use crate::fixture::{PATIENCE, Pair, Reports, connect, on_port, reliable, worker};
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::RecvWr;
use rdma_verbs::{AsyncEvent, PortState, Qp, QpAttr, QpState};

/// The events that are waiting. A fault has raised its own by the time that it returns, apart from
/// those that follow a flush.
fn events(ctx: &Context) -> Result<Vec<AsyncEvent>> {
    Ok(std::iter::from_fn(|| ctx.poll_event().transpose()).collect::<Result<_, _>>()?)
}

test!(every_context_hears_of_its_port, Sim, Ud);
fn every_context_hears_of_its_port(env: &Env) -> Result {
    let contexts = [env.open()?, env.open()?];
    env.sim().set_port_up(1, false);
    assert_eq!(contexts[0].query_port(1)?.state, PortState::DOWN);
    env.sim().set_port_up(1, true);
    env.sim().set_gid(1, 0, None);
    for ctx in &contexts {
        use AsyncEvent::{GidChanged, PortActive, PortDown};
        assert_eq!(events(ctx)?, [PortDown(1), PortActive(1), GidChanged(1)]);
        assert!(ctx.query_gid(1, 0)?.is_none());
    }
    Ok(())
}

test!(an_event_of_the_second_port_names_it_and_spares_the_first, Sim, Mlx5);
fn an_event_of_the_second_port_names_it_and_spares_the_first(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.ports(2))?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker_at(env, &nic)?, reliable(env).port(1))?;
    nic.set_gid(2, 0, None);
    nic.set_port_up(2, false);
    assert_eq!(events(worker.context())?, [AsyncEvent::GidChanged(2), AsyncEvent::PortDown(2)]);
    crate::fixture::ping(&mut worker, a, b)
}

test!(a_fatal_queue_pair_is_found_by_its_own_worker_alone, Sim, Reliable);
fn a_fatal_queue_pair_is_found_by_its_own_worker_alone(env: &Env) -> Result {
    let (Pair { worker, b, .. }, other) = (Pair::new(env)?, Pair::new(env)?.worker);
    env.sim().fail_qp(worker.endpoint(b)?.qp_num());
    let [AsyncEvent::QpFatal(object)] = events(worker.context())?[..] else { panic!("no event") };
    assert_eq!((worker.find_qp(object), other.find_qp(object)), (Some(b), None));
    assert_eq!(events(other.context())?, []);
    Ok(())
}

test!(a_refused_request_is_an_event_at_the_responder, Sim, Rc);
fn a_refused_request_is_an_event_at_the_responder(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let region = worker.pd().alloc_region(8, Access::REMOTE_READ)?;
    // First the region forbids the write, and then the queue pair does.
    for allowed in [Access::REMOTE_WRITE, Access::REMOTE_READ] {
        let (a, b) = connect(&mut worker, reliable(env), reliable(env).access(allowed))?;
        worker.post(a, Op::write_inline(b"x", region.remote()), 1)?;
        assert!(!worker.report()?.is_ok());
        let object = match worker.context().wait_event(PATIENCE)? {
            AsyncEvent::QpAccessError(object) if allowed == Access::REMOTE_WRITE => object,
            AsyncEvent::QpRequestError(object) if allowed == Access::REMOTE_READ => object,
            other => panic!("{other:?}"),
        };
        assert_eq!(worker.find_qp(object), Some(b));
    }
    Ok(())
}

test!(a_failed_queue_pair_leaves_its_srq_to_the_others, Sim, Rc, Srq);
fn a_failed_queue_pair_leaves_its_srq_to_the_others(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let srq = worker.create_srq(&SrqOptions::new(4))?;
    let (_, failing) = connect(&mut worker, reliable(env), reliable(env).srq(srq))?;
    let (a, b) = connect(&mut worker, reliable(env), reliable(env).srq(srq))?;
    worker.recv(srq, worker.pd().alloc_buf(8)?, 0)?;
    env.sim().fail_qp(worker.endpoint(failing)?.qp_num());
    let mut raised =
        vec![worker.context().wait_event(PATIENCE)?, worker.context().wait_event(PATIENCE)?];
    raised.extend(events(worker.context())?);
    let [AsyncEvent::QpFatal(first), AsyncEvent::LastWqeReached(second)] = raised[..] else {
        panic!("{raised:?}")
    };
    assert_eq!([first, second].map(|object| worker.find_qp(object)), [Some(failing); 2]);

    worker.post(a, Op::send_inline(b"x"), 1)?;
    assert_eq!(worker.successes::<2>()?[0].qp(), Some(b));
    Ok(())
}

test!(an_overrun_names_the_cq, Sim, Mlx5);
fn an_overrun_names_the_cq(env: &Env) -> Result {
    let ctx = env.open()?;
    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(2)?);
    let region = pd.alloc_region(64, Access::LOCAL_WRITE)?;
    let qp = Qp::builder(&pd, on_port(env, Ud::new()), &cq).build()?;
    qp.start()?;
    for id in 0..cq.capacity() + 2 {
        // SAFETY: the region outlives the queue pair.
        unsafe { qp.post_recv(&mut [RecvWr::new(id.into(), &[region.slice(..)?.sge()?])]) }?;
    }
    qp.modify(&QpAttr::to(QpState::ERROR))?;
    assert_eq!(ctx.wait_event(PATIENCE)?, AsyncEvent::CqError(cq.id()));
    assert_eq!(events(&ctx)?, []);
    Ok(())
}

test!(a_removal_wakes_a_thread_that_waits_for_events, Sim, Ud);
fn a_removal_wakes_a_thread_that_waits_for_events(env: &Env) -> Result {
    let ctx = env.open()?;
    let event = std::thread::scope(|scope| {
        let waiter = scope.spawn(|| ctx.wait_event(PATIENCE));
        env.sim().remove();
        waiter.join().expect("it does not panic")
    })?;
    assert_eq!(event, AsyncEvent::DeviceFatal);
    // Nothing more will come, and a loop that waits must learn so.
    crate::fixture::refused(ctx.wait_event(PATIENCE), ErrorKind::DeviceGone, &[]);
    Ok(())
}

test!(events_that_are_unread_or_kept_delay_no_drop, Sim, Reliable);
fn events_that_are_unread_or_kept_delay_no_drop(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    worker.recv(a, pd.alloc_buf(8)?, 0)?;
    assert!(worker.arm()?);
    env.sim().step();
    for qp in [a, b] {
        env.sim().fail_qp(worker.endpoint(qp)?.qp_num());
    }
    let kept = pd.context().wait_event(PATIENCE)?;
    drop(worker);
    assert!(matches!(kept, AsyncEvent::QpFatal(_)));
    // The other went with its queue pair.
    assert_eq!(events(pd.context())?, []);
    drop(pd);
    assert_eq!(env.sim().live_objects(), []);
    Ok(())
}
