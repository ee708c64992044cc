//! Closing a queue pair without waiting for the device.

use crate::capability::Capability::Sim;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use std::time::Instant;
use verbs_sim::{Device, ObjectKind};

pub fn live_qps(nic: &Device) -> usize {
    nic.live_objects().iter().filter(|object| object.kind == ObjectKind::QueuePair).count()
}

/// Polls until `qp` is destroyed, and allows no report meanwhile.
fn await_end(worker: &mut Worker, qp: QpId) -> Result {
    let started = Instant::now();
    while worker.qp_caps(qp).is_ok() {
        anyhow::ensure!(worker.poll()?.is_none() && started.elapsed() < PATIENCE);
    }
    Ok(())
}

test!(a_stopped_queue_pair_refuses_requests_and_reports_those_that_it_had, Reliable);
fn a_stopped_queue_pair_refuses_requests_and_reports_those_that_it_had(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env))?;
    worker.recv(a, pd.buf_from(b"in")?, 0)?;
    worker.post(a, Op::send(pd.buf_from(b"out")?), 1)?;
    worker.stop_qp(a)?;
    let late = worker.post(a, Op::send_inline(b"late"), 2).unwrap_err();
    assert!(matches!(late.kind(), ErrorKind::QpFailed | ErrorKind::UnknownId), "{late}");
    for (done, bytes) in worker.reports::<2>()?.into_iter().zip([&b"in"[..], b"out"]) {
        assert!(done.result().unwrap_err().is_flushed());
        assert_eq!(*done.into_buf().unwrap(), *bytes);
    }
    await_end(&mut worker, a)?;
    refused(worker.stop_qp(a), ErrorKind::UnknownId, &[]);
    // An idle one has nothing to wait for.
    worker.stop_qp(b)?;
    refused(worker.qp_caps(b), ErrorKind::UnknownId, &[]);
    Ok(worker.close()?)
}

test!(ten_stops_on_a_silent_nic_wait_for_nothing, Sim, Reliable);
fn ten_stops_on_a_silent_nic_wait_for_nothing(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (pool, qps) = (
        worker.pd().alloc_pool(10, 64)?,
        [(); 10].map(|()| worker.create_qp(reliable(env)).unwrap()),
    );
    env.sim().hold_completions();
    for qp in qps {
        worker.recv(qp, pool.get().unwrap(), 0)?;
        worker.stop_qp(qp)?;
        worker.stop_qp(qp)?;
    }
    assert_eq!((live_qps(env.sim()), pool.available()), (10, 0));
    assert!(!worker.arm()?, "an event loop would sleep for ever");
    // No completion ends this sleep.
    assert!(worker.report_list(10)?.iter().all(|done| done.result().unwrap_err().is_flushed()));
    assert_eq!((live_qps(env.sim()), pool.available()), (0, 10));
    assert!(worker.arm()?);
    Ok(())
}

test!(a_stop_ends_although_the_worker_is_never_idle, Sim, Reliable);
fn a_stop_ends_although_the_worker_is_never_idle(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.stepped().late_flush(PATIENCE * 2))?;
    let worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 64)?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker, reliable(env))?;
    let (stuck, started) = (worker.create_qp(reliable(env))?, Instant::now());
    worker.recv_empty(stuck, 7)?;
    worker.stop_qp(stuck)?;
    loop {
        assert!(started.elapsed() < PATIENCE);
        worker.recv_empty(b, 0)?;
        worker.post(a, Op::send_inline(&[]), 1)?;
        worker.flush();
        nic.step();
        // Exactly as many polls as there are reports.
        if [worker.poll()?, worker.poll()?]
            .into_iter()
            .any(|it| it.unwrap().into_done().unwrap().tag() == 7)
        {
            return Ok(());
        }
    }
}

test!(a_stop_on_an_srq_loses_no_message_and_the_srq_can_be_closed_at_once, Rc, Srq);
fn a_stop_on_an_srq_loses_no_message_and_the_srq_can_be_closed_at_once(env: &Env) -> Result {
    let (mut server, mut client) = (worker(env)?, worker(env)?);
    let (srq, marker) =
        (server.create_srq(&SrqOptions::new(4))?, server.pd().alloc_region(8, READ_WRITE)?);
    let (near, far) = (server.create_qp(reliable(env).srq(srq))?, client.create_qp(reliable(env))?);
    server.connect(near, &client.endpoint(far)?)?;
    client.connect(far, &server.endpoint(near)?)?;
    (0..2).try_for_each(|tag| server.recv(srq, server.pd().alloc_buf(64).unwrap(), tag))?;
    client.post(far, Op::send_inline(b"acknowledged"), 0)?;
    // rxe acknowledges a send before it completes the receive, but not a later request.
    client.post(far, Op::read(client.pd().alloc_buf(8)?, marker.remote()), 1)?;
    client.successes::<2>()?;
    server.stop_qp(near)?;
    server.close_srq(srq)?;
    let [message, unused] = server.reports()?;
    assert_eq!((message.data(), unused.is_ok()), (&b"acknowledged"[..], false));
    Ok(())
}

test!(a_close_finishes_a_stop, Reliable);
fn a_close_finishes_a_stop(env: &Env) -> Result {
    let Pair { mut worker, a, .. } = Pair::new(env)?;
    worker.recv_empty(a, 0)?;
    if env.has(Sim) {
        env.sim().hold_completions();
    }
    worker.stop_qp(a)?;
    assert!(worker.close_qp(a).is_ok() || !env.has(Sim));
    assert!(worker.poll()?.and_then(Event::into_done).is_some_and(|done| !done.is_ok()));
    worker.stays_quiet()
}

test!(a_destroy_that_fails_later_leaks_and_is_reported_by_close, Sim, Reliable; leaks());
fn a_destroy_that_fails_later_leaks_and_is_reported_by_close(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let (region, released) = watched_region(&pd, 64, Access::empty())?;
    worker.recv_into(a, rdma_verbs::OwnedSlice::from(region), 0)?;
    env.sim().hold_completions();
    worker.stop_qp(a)?;
    env.sim().fail_next("destroy_qp", libc::EBUSY);
    assert!(!worker.report()?.is_ok());
    refused(worker.close(), ErrorKind::Busy, &["leaked"]);
    assert!(!released.get());
    Ok(())
}
