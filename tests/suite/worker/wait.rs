//! Sleeping until something happens.

use crate::fixture::*;
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::prelude::*;
use std::thread;
use std::time::{Duration, Instant};

/// What this thread has used so far: processor time, and how often it has gone to sleep.
fn usage() -> (Duration, i64) {
    // SAFETY: zeroes are a valid `rusage`, and the call fills that local.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage
    };
    let span = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    (span(usage.ru_utime) + span(usage.ru_stime), usage.ru_nvcsw)
}

/// Waits in vain for `span`, and returns what that used.
fn idle(worker: &mut Worker, span: Duration) -> Result<(Duration, i64)> {
    // The first wait pays for page faults, and for valgrind's translation.
    worker.stays_quiet()?;
    let (started, before) = (Instant::now(), usage());
    refused(worker.wait(span), ErrorKind::TimedOut, &[]);
    let after = usage();
    assert!(started.elapsed() >= span);
    Ok((after.0 - before.0, after.1 - before.1))
}

test!(an_idle_wait_sleeps_through_its_timeout);
fn an_idle_wait_sleeps_through_its_timeout(env: &Env) -> Result {
    let (busy, sleeps) = idle(&mut worker(env)?, 8 * MOMENT)?;
    assert!((1..10).contains(&sleeps) && busy < 2 * MOMENT, "{sleeps} sleeps, and {busy:?} busy");
    Ok(())
}

test!(a_wait_after_traffic_still_sleeps, Ud);
fn a_wait_after_traffic_still_sleeps(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::of(env, Ud::new())?;
    (0..10).try_for_each(|_| ping(&mut worker, a, b))?;
    let (busy, sleeps) = idle(&mut worker, 8 * MOMENT)?;
    assert!((1..10).contains(&sleeps) && busy < 2 * MOMENT, "{sleeps} sleeps, and {busy:?} busy");
    Ok(())
}

test!(a_wait_without_a_channel_naps, Ud);
fn a_wait_without_a_channel_naps(env: &Env) -> Result {
    let worker = worker_on(env, &env.open()?.alloc_pd()?, CqOptions::new(64).no_channel())?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker, on_port(env, Ud::new()))?;
    assert!(worker.channel().is_none());
    refused(worker.arm(), ErrorKind::InvalidState, &["without a channel"]);
    let (_, sleeps) = idle(&mut worker, 2 * MOMENT)?;
    assert!(sleeps > 0);
    ping(&mut worker, a, b)
}

test!(a_timeout_of_zero_only_looks);
fn a_timeout_of_zero_only_looks(env: &Env) -> Result {
    let mut worker = worker(env)?;
    refused(worker.wait(Duration::ZERO), ErrorKind::TimedOut, &[]);
    assert!(worker.poll()?.is_none());
    Ok(())
}

test!(a_timeout_leaves_a_buffer_with_its_request, Rc);
fn a_timeout_leaves_a_buffer_with_its_request(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env))?;
    let (pool, source) = (pd.alloc_pool(1, 64)?, region_of(&pd, &pattern(0, 64), READ_WRITE)?);
    // The read cannot finish before the send has found a receive.
    worker.post(a, Op::send_inline(b"first"), 0)?;
    worker.post(a, Op::read(pool.get().unwrap(), source.remote()), 1)?;
    refused(worker.wait(MOMENT), ErrorKind::TimedOut, &[]);
    assert!(pool.get().is_none());

    worker.recv(b, pd.alloc_buf(8)?, 2)?;
    assert_eq!(worker.successes::<3>()?[1].data(), pattern(0, 64));
    assert_eq!(pool.available(), 1);
    Ok(())
}

test!(two_threads_that_sleep_in_turn_miss_no_wakeup, Reliable);
fn two_threads_that_sleep_in_turn_miss_no_wakeup(env: &Env) -> Result {
    rally(env, worker(env)?, worker(env)?)
}

test!(workers_that_share_a_channel_miss_no_wakeup, Reliable);
fn workers_that_share_a_channel_miss_no_wakeup(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let options = CqOptions::new(64).channel(&pd.context().create_comp_channel()?);
    rally(env, worker_on(env, &pd, options.clone())?, worker_on(env, &pd, options)?)
}

test!(a_worker_misses_no_wakeup_that_another_holder_of_its_channel_takes, Reliable);
fn a_worker_misses_no_wakeup_that_another_holder_of_its_channel_takes(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let channel = pd.context().create_comp_channel()?;
    let options = CqOptions::new(64).channel(&channel);
    let (gone, near) = (pd.context().create_cq(options.clone())?, worker_on(env, &pd, options)?);
    drop(gone);
    while_stealing_events(&channel, || rally(env, near, worker(env)?))
}

/// Passes a message back and forth between two threads.
fn rally(env: &Env, mut near: Worker, mut far: Worker) -> Result {
    let (a, b) = connect_across(&mut near, &mut far, patient(env))?;
    let rounds = env.size(100, 20);
    let play = move |mut worker: Worker, qp: QpId| -> Result {
        for round in 0..rounds {
            worker.recv(qp, worker.pd().alloc_buf(0)?, 0)?;
            worker.post(qp, Op::send_inline(b"").with_imm(round), 1)?;
            // No timeout comes to the rescue of a lost wakeup.
            for _ in 0..2 {
                let done = worker.wait(Duration::MAX)?.into_done().unwrap();
                assert_eq!((done.result(), done.imm().is_some()), (Ok(()), done.tag() == 0));
            }
        }
        Ok(())
    };
    let other = thread::spawn(move || play(far, b));
    play(near, a)?;
    other.join().unwrap()
}

test!(an_armed_worker_makes_its_channel_readable, Ud);
fn an_armed_worker_makes_its_channel_readable(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, on_port(env, Ud::new()))?;
    for _ in 0..3 {
        far.recv(b, far.pd().alloc_buf(8)?, 0)?;
        // The last round's event may still be on its way.
        eventually("the channel is quiet", || {
            far.arm().unwrap() && !readable(far.channel().unwrap(), MOMENT)
        });
        near.post(a, Op::send_inline(b"wake"), 1)?;
        near.successes::<1>()?;
        assert!(readable(far.channel().unwrap(), PATIENCE));
        assert!(!far.arm()?, "there is an event to poll for");
        assert_eq!(far.poll()?.and_then(Event::into_done).unwrap().data(), b"wake");
    }
    Ok(())
}

test!(a_signal_does_not_cut_a_wait_short);
fn a_signal_does_not_cut_a_wait_short(env: &Env) -> Result {
    extern "C" fn ignore(_: libc::c_int) {}
    let mut worker = worker(env)?;
    // SAFETY: the handler does nothing.
    let waiter = unsafe {
        libc::signal(libc::SIGUSR1, ignore as *const () as libc::sighandler_t);
        libc::pthread_self()
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..4 {
                thread::sleep(MOMENT);
                // SAFETY: the waiter outlives the scope.
                unsafe { libc::pthread_kill(waiter, libc::SIGUSR1) };
            }
        });
        idle(&mut worker, 4 * MOMENT).map(drop)
    })
}
