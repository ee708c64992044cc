//! Requests and queue pairs that fail.

use super::{live, status};
use crate::capability::Capability;
use crate::fixture::{Pair, READ_WRITE, Reports, connect, on_port, pattern, ping, refused};
use crate::fixture::{reliable, tags, worker, worker_on};
use crate::harness::{Env, Result, test};
use rdma_verbs::WcStatus;
use rdma_verbs::prelude::*;
use std::ffi::c_int;
use std::sync::OnceLock;
use verbs_core::sys::ibv_qp_ex;
use verbs_sim::{ObjectKind, Status};

test!(each_place_in_a_batch_can_fail_and_the_rest_are_flushed, Sim, Rc);
fn each_place_in_a_batch_can_fail_and_the_rest_are_flushed(env: &Env) -> Result {
    let mut worker = worker(env)?;
    for bad in 0..5 {
        let (a, _) = connect(&mut worker, reliable(env), reliable(env))?;
        let far = worker.pd().alloc_region(5, READ_WRITE)?;
        env.sim().fail_request(bad as u64 + 1, Status::RemoteAccess);
        for tag in 0..5 {
            let to = far.remote().slice(tag..)?;
            worker.post(a, Op::write(worker.pd().buf_from(&[1])?, to), tag as u64)?;
        }
        for tag in 0..5 {
            let done = worker.report()?;
            assert_eq!((done.tag(), done.is_ok()), (tag as u64, tag < bad), "{done:?}");
            assert_eq!(far.to_vec(tag..=tag)?, [u8::from(tag < bad)]);
            if let Err(failure) = done.result() {
                assert_eq!(failure.is_flushed(), tag > bad);
                assert_eq!(failure.cause().unwrap_or(failure.status()), WcStatus::REM_ACCESS_ERR);
            }
            assert_eq!(done.into_buf().as_deref(), Some(&[1][..]));
        }
        let first = "remote access error";
        assert!(worker.qp_error(a).is_some_and(|error| error.to_string().contains(first)));
        refused(worker.post(a, Op::send_inline(b""), 9), ErrorKind::QpFailed, &[first]);
    }
    worker.stays_quiet()
}

test!(each_status_reaches_the_report, Sim, Reliable);
fn each_status_reaches_the_report(env: &Env) -> Result {
    let mut worker = worker(env)?;
    // libefa 44 has no names for these.
    let old_efa = env.has(Capability::Efa) && !env.has(Capability::RdmaCore65);
    let if_named = |status| if old_efa { WcStatus::GENERAL_ERR } else { status };
    for (injected, expected) in [
        (Status::LocalLength, WcStatus::LOC_LEN_ERR),
        (Status::LocalQpOperation, WcStatus::LOC_QP_OP_ERR),
        (Status::LocalProtection, WcStatus::LOC_PROT_ERR),
        (Status::Flushed, WcStatus::WR_FLUSH_ERR),
        (Status::BadResponse, WcStatus::BAD_RESP_ERR),
        (Status::RemoteInvalidRequest, WcStatus::REM_INV_REQ_ERR),
        (Status::RemoteAccess, if_named(WcStatus::REM_ACCESS_ERR)),
        (Status::RemoteOperation, if_named(WcStatus::REM_OP_ERR)),
        (Status::RnrRetryExceeded, WcStatus::RNR_RETRY_EXC_ERR),
        (Status::RemoteAborted, WcStatus::REM_ABORT_ERR),
    ] {
        let (a, _) = connect(&mut worker, reliable(env), reliable(env))?;
        env.sim().fail_request(1, injected);
        worker.post(a, Op::send(worker.pd().buf_from(b"kept")?).with_imm(5), 1)?;
        let done = worker.report()?;
        assert_eq!((status(&done), done.kind(), done.qp()), (expected, OpKind::Send, Some(a)));
        assert_eq!((done.len(), done.imm(), done.data()), (0, None, &[][..]));
        assert_eq!(done.into_buf().as_deref(), Some(&b"kept"[..]));
    }
    Ok(())
}

test!(a_failed_queue_pair_reports_all_it_had_and_spares_the_others, Sim, Reliable);
fn a_failed_queue_pair_reports_all_it_had_and_spares_the_others(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let (c, d) = connect(&mut worker, reliable(env), reliable(env))?;
    let number = worker.endpoint(a)?.qp_num();
    env.sim().pause();
    worker.recv(a, pd.alloc_buf(8)?, 0)?;
    worker.post(a, Op::send(pd.alloc_buf(8)?), 1)?;
    worker.flush();
    worker.post(a, Op::send(pd.alloc_buf(8)?), 2)?;
    assert!(env.sim().fail_qp(number));
    // The worker does not know yet.
    worker.recv(a, pd.alloc_buf(8)?, 3)?;
    worker.post(a, Op::send(pd.alloc_buf(8)?), 4)?;
    env.sim().resume();

    let reports = worker.report_list(5)?;
    assert_eq!(tags(&reports), [0, 1, 2, 3, 4]);
    for done in reports {
        assert_eq!((status(&done), done.sender()), (WcStatus::WR_FLUSH_ERR, None));
        assert!(done.into_buf().is_some());
    }
    refused(worker.recv(a, pd.alloc_buf(8)?, 5), ErrorKind::QpFailed, &[]);
    ping(&mut worker, c, d)
}

test!(a_send_error_on_ud_flushes_the_receives_too, Sim, Ud);
fn a_send_error_on_ud_flushes_the_receives_too(env: &Env) -> Result {
    let mut worker = worker(env)?;
    // Whether or not the worker can ask for the queue pair's state, and change it.
    for command in [None, Some("query_qp"), Some("modify_qp")] {
        let spec = on_port(env, Ud::new());
        let (a, _) = connect(&mut worker, spec.clone(), spec)?;
        worker.recv(a, worker.pd().alloc_buf(8)?, 0)?;
        env.sim().fail_request(1, Status::LocalLength);
        command.into_iter().for_each(|command| env.sim().fail_next(command, libc::ENOMEM));
        worker.post(a, Op::send_inline(b"x"), 1)?;
        let [receive, send] = worker.reports()?;
        assert_eq!(status(&send), WcStatus::LOC_LEN_ERR);
        assert_eq!(receive.result().unwrap_err().cause(), Some(WcStatus::LOC_LEN_ERR));
        assert!(receive.into_buf().is_some());
        worker.close_qp(a)?;
    }
    Ok(())
}

test!(a_flush_of_every_queue_at_once_fits_the_cq, Sim, Reliable);
fn a_flush_of_every_queue_at_once_fits_the_cq(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker_on(env, &pd, 16)?, reliable(env))?;
    env.sim().pause();
    worker.recv(b, pd.alloc_buf(8)?, 0)?;
    let mut posted = 1;
    // Most of these are unsignalled, and each gets an entry when it is flushed.
    while worker.post([a, b][posted % 2], Op::send_inline(b"x"), posted as u64).is_ok() {
        posted += 1;
    }
    assert!((16..128).contains(&posted), "the CQ is the limit, and it took {posted}");
    worker.flush();
    for qp in [a, b] {
        env.sim().fail_qp(worker.endpoint(qp)?.qp_num());
    }
    env.sim().resume();
    assert!(tags(&worker.report_list(posted)?).into_iter().eq(0..posted as u64));
    while let Some(event) = worker.context().poll_event()? {
        assert!(matches!(event, rdma_verbs::AsyncEvent::QpFatal(_)), "{event:?}");
    }
    Ok(())
}

// libefa 44 crashes on a completion of a destroyed queue pair whose number is in use again.
test!(a_busy_queue_pairs_completions_do_not_reach_its_successor, Sim, Reliable);
fn a_busy_queue_pairs_completions_do_not_reach_its_successor(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let pd = worker.pd().clone();
    // With the flush in time, too late, and refused.
    for (hold, refuse) in [(false, false), (true, false), (false, true)] {
        let (a, b) = connect(&mut worker, reliable(env), reliable(env))?;
        for tag in 0..20 {
            worker.recv(b, pd.alloc_buf(64)?, tag)?;
        }
        for tag in 20..30 {
            worker.post(a, Op::send(pd.buf_from(&pattern(0, 64))?), tag)?;
        }
        worker.flush();
        env.sim().step();
        if hold {
            env.sim().hold_completions();
        }
        if refuse {
            env.sim().fail_next("modify_qp", libc::ENOMEM);
        }
        worker.close_qp(b)?;
        worker.close_qp(a)?;
        env.sim().release_completions();

        let (c, d) =
            connect(&mut worker, reliable(env).recv_depth(1), reliable(env).recv_depth(1))?;
        let reports = worker.report_list(30)?;
        assert!(tags(&reports).into_iter().eq(0..30));
        let arrived = reports[..20].iter().filter(|done| done.data() == pattern(0, 64));
        assert_eq!(arrived.count(), 10);
        assert_eq!(reports.iter().filter(|done| done.is_ok()).count(), 20);
        ping(&mut worker, c, d)?;
    }
    worker.stays_quiet()
}

// libefa 44 does not read a CQ that has no queue pair, and finds its entries later.
test!(the_last_queue_pairs_late_completions_do_not_reach_the_next, Sim, Reliable);
fn the_last_queue_pairs_late_completions_do_not_reach_the_next(env: &Env) -> Result {
    let mut worker = worker(env)?;
    for _ in 0..3 {
        let qp = worker.create_qp(reliable(env))?;
        worker.connect(qp, &worker.endpoint(qp)?)?;
        ping(&mut worker, qp, qp)?;
        // The device dozes off, so that these mostly start with the destroy.
        worker.stays_quiet()?;
        for tag in 0..4 {
            worker.recv(qp, worker.pd().alloc_buf(8)?, tag)?;
            worker.post(qp, Op::send_inline(b"late"), 4 + tag)?;
        }
        env.sim().fail_next("modify_qp", libc::ENOMEM);
        worker.close_qp(qp)?;
        assert!(tags(&worker.report_list(8)?).into_iter().eq(0..8));
    }
    assert_eq!(live(env.sim(), ObjectKind::QueuePair), 0);
    Ok(())
}

// libefa 44 forgets it all the same, and its completions then corrupt those that they follow.
test!(a_queue_pair_that_outlives_its_destroy_disturbs_no_other, Sim, Reliable; leaks());
fn a_queue_pair_that_outlives_its_destroy_disturbs_no_other(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.stepped())?;
    let Pair { mut worker, pd, a, b } = Pair::within(super::worker_at(env, &nic)?, reliable(env))?;
    let exchange = |worker: &mut Worker| -> Result {
        for tag in 0..2 {
            worker.recv(b, pd.alloc_buf(8)?, tag)?;
            worker.post(a, Op::send_inline(b"live"), 2 + tag)?;
        }
        worker.flush();
        nic.step();
        Ok(())
    };
    let survivor = worker.create_qp(reliable(env))?;
    for tag in 10..14 {
        worker.recv(survivor, pd.alloc_buf(8)?, tag)?;
    }
    nic.hold_completions();
    worker.recv(a, pd.alloc_buf(8)?, 9)?;
    exchange(&mut worker)?;
    nic.fail_next("destroy_qp", libc::EBUSY);
    refused(worker.close_qp(survivor), ErrorKind::Busy, &[]);
    assert_eq!(tags(&worker.report_list(4)?), [10, 11, 12, 13]);
    exchange(&mut worker)?;
    nic.release_completions();

    assert_eq!(tags(&worker.success_list(8)?), [0, 0, 1, 1, 2, 2, 3, 3]);
    exchange(&mut worker)?;
    assert_eq!(tags(&worker.success_list(4)?), [0, 1, 2, 3]);
    Ok(())
}

// No device makes a library refuse a request that the worker has checked, so these tests put a
// function of their own in the queue pair's table. The direct path does not use that table.
test!(a_doorbell_that_fails_unrung_returns_buffers_after_the_destroy, Sim, Rdma, !Direct);
fn a_doorbell_that_fails_unrung_returns_buffers_after_the_destroy(env: &Env) -> Result {
    unsafe extern "C" fn abandon(qp: *mut ibv_qp_ex) -> c_int {
        // SAFETY: the caller has a batch open on this queue pair.
        unsafe { (*qp).wr_abort.expect("every provider has it")(qp) };
        libc::EINVAL
    }
    fail_the_doorbell(env, abandon)
}

test!(a_doorbell_that_rings_and_then_fails_does_the_same, Sim, Rdma, !Direct);
fn a_doorbell_that_rings_and_then_fails_does_the_same(env: &Env) -> Result {
    unsafe extern "C" fn ring(qp: *mut ibv_qp_ex) -> c_int {
        // SAFETY: this is the function that the caller meant.
        unsafe { PROVIDERS_OWN.wait()(qp) };
        libc::EINVAL
    }
    fail_the_doorbell(env, ring)
}

type Complete = unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int;

static PROVIDERS_OWN: OnceLock<Complete> = OnceLock::new();

fn fail_the_doorbell(env: &Env, complete: Complete) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let (pool, far) = (pd.alloc_pool(3, 64)?, pd.alloc_region(64, READ_WRITE)?);
    let read = || Op::read(pool.get().expect("one for each"), far.remote());
    env.sim().pause();
    worker.post(a, read(), 0)?;
    worker.flush();
    let raw = worker.qp_as_raw(a)?.cast::<ibv_qp_ex>();
    // SAFETY: the queue pair is live and extended, and no other thread reads its table.
    let replaced = unsafe { (*raw).wr_complete.replace(complete) };
    PROVIDERS_OWN.get_or_init(|| replaced.expect("every provider has it"));
    worker.post(a, read(), 1)?;
    worker.post(a, read(), 2)?;

    let reports = worker.reports::<3>()?;
    assert_eq!(live(env.sim(), ObjectKind::QueuePair), 1);
    assert!(tags(&reports) == [0, 1, 2] && !reports.iter().any(Done::is_ok));
    let mut bufs: Vec<_> = reports.into_iter().flat_map(Done::into_bufs).collect();
    bufs.iter_mut().for_each(|buf| buf.fill(1));
    env.sim().step();
    assert!(bufs.len() == 3 && bufs.iter().all(|buf| **buf == [1; 64]));
    assert_eq!(worker.qp_error(a).and_then(|error| error.errno()), Some(libc::EINVAL));
    Ok(worker.close_qp(a)?)
}
