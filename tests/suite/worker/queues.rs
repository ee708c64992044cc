//! What a worker can be built on.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Qp, QpSpec};
use std::time::{Duration, SystemTime};

/// Keeps a window of sends going, for several turns of every ring.
fn stream(env: &Env, worker: Worker, spec: QpSpec) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::within(worker, spec.send_depth(8).recv_depth(8))?;
    for round in 0..env.size(40, 12) {
        let count = round % 8 + 1;
        for tag in 0..count {
            worker.recv(b, pd.alloc_buf(100)?, tag)?;
        }
        for tag in 0..count {
            worker.post(a, Op::send(pd.buf_from(&pattern(round, 100))?), count + tag)?;
        }
        let reports = worker.success_list(2 * count as usize)?;
        assert_eq!(tags(&reports), Vec::from_iter(0..2 * count));
        assert!(reports.iter().all(|done| done.data() == pattern(round, 100)));
    }
    worker.stays_quiet()
}

test!(no_phantom_completion_follows_an_emptied_cq, Reliable);
fn no_phantom_completion_follows_an_emptied_cq(env: &Env) -> Result {
    stream(env, worker_on(env, &env.open()?.alloc_pd()?, 16)?, reliable(env))
}

test!(datagrams_stream_through_small_rings, Ud);
fn datagrams_stream_through_small_rings(env: &Env) -> Result {
    stream(env, worker_on(env, &env.open()?.alloc_pd()?, 16)?, on_port(env, Ud::new()))
}

test!(a_worker_runs_on_a_classic_cq, Reliable, Ud, !Direct);
fn a_worker_runs_on_a_classic_cq(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    stream(env, worker_on(env, &pd, CqOptions::new(16).classic())?, reliable(env))?;
    stream(env, worker_on(env, &pd, CqOptions::new(16).classic())?, on_port(env, Ud::new()))
}

test!(a_worker_runs_on_a_cq_without_a_lock, Reliable, !Efa);
fn a_worker_runs_on_a_cq_without_a_lock(env: &Env) -> Result {
    let options = CqOptions::new(16).single_threaded();
    stream(env, worker_on(env, &env.open()?.alloc_pd()?, options)?, reliable(env))
}

test!(a_worker_on_a_thread_domain_moves_to_another_thread, Reliable, ThreadDomains);
fn a_worker_on_a_thread_domain_moves_to_another_thread(env: &Env) -> Result {
    let ctx = env.open()?;
    let pd = ParentDomain::builder(&ctx.alloc_pd()?).thread_domain(ctx.alloc_td()?).build()?;
    let worker = worker_on(env, &pd, CqOptions::new(16).parent_domain(&pd))?;
    std::thread::scope(|scope| scope.spawn(|| stream(env, worker, reliable(env))).join().unwrap())
}

test!(a_thread_domain_serves_one_worker_at_a_time, ThreadDomains);
fn a_thread_domain_serves_one_worker_at_a_time(env: &Env) -> Result {
    let ctx = env.open()?;
    let pd = ParentDomain::builder(&ctx.alloc_pd()?).thread_domain(ctx.alloc_td()?).build()?;
    let first = worker_on(env, &pd, 16)?;
    for _ in 0..2 {
        refused(worker_on(env, &pd.clone(), 16), ErrorKind::Busy, &["thread domain"]);
    }
    refused(worker_on(env, first.pd(), 16), ErrorKind::Busy, &["thread domain"]);
    drop(first);
    Ok(worker_on(env, &pd, 16)?.close()?)
}

test!(a_worker_refuses_a_cq_that_another_queue_uses, Ud);
fn a_worker_refuses_a_cq_that_another_queue_uses(env: &Env) -> Result {
    let ctx = env.open()?;
    let (pd, spec) = (ctx.alloc_pd()?, Ud::new().send_depth(4).recv_depth(4));
    let (sends, receives) = (ctx.create_cq(16)?, ctx.create_cq(16)?);
    let _qp = Qp::builder(&pd, spec.clone(), &sends).recv_cq(&receives).build()?;
    refused(Worker::new(&pd, sends), ErrorKind::Busy, &["another QP"]);
    refused(Worker::new(&pd, receives), ErrorKind::Busy, &["another QP"]);

    // Its completions may outlive it.
    let cq = ctx.create_cq(16)?;
    Qp::builder(&pd, spec.clone(), &cq).build()?.close()?;
    refused(Worker::new(&pd, cq), ErrorKind::Busy, &["another QP", "has used"]);

    // A builder could make its queue pair later.
    let cq = ctx.create_cq(16)?;
    let _builder = Qp::builder(&pd, spec, &cq);
    refused(Worker::new(&pd, cq), ErrorKind::Busy, &["another QP"]);
    Ok(())
}

test!(a_worker_shows_what_it_is_built_on);
fn a_worker_shows_what_it_is_built_on(env: &Env) -> Result {
    let ctx = env.open()?;
    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(16)?);
    let raw = cq.as_raw();
    let worker = Worker::new(&pd, Box::new(cq) as Box<dyn CompletionQueue>)?;
    assert_eq!(
        (worker.context(), worker.pd().as_raw(), worker.cq_as_raw()),
        (&ctx, pd.as_raw(), raw)
    );
    assert!(format!("{worker:?}").contains(ctx.name()));
    Ok(())
}

test!(reports_carry_the_devices_clock, Reliable, Timestamps);
fn reports_carry_the_devices_clock(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let worker = worker_on(env, &pd, CqOptions::new(16).timestamps())?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker, reliable(env))?;
    let before = pd.context().read_clock()?;
    worker.recv(b, pd.alloc_buf(8)?, 0)?;
    worker.post(a, Op::send_inline(b"when"), 1)?;
    for done in worker.successes::<2>()? {
        assert!((before..=pd.context().read_clock()?).contains(&done.timestamp().unwrap()));
        assert_eq!(done.wall_clock(), None);
    }
    Ok(())
}

test!(a_wall_clock_that_would_lose_completions_is_refused, Mlx5, Timestamps, !RdmaCore65);
fn a_wall_clock_that_would_lose_completions_is_refused(env: &Env) -> Result {
    let created = env.open()?.create_cq(CqOptions::new(16).wall_clock());
    refused(created, ErrorKind::Unsupported, &["rdma-core 65", "wall clock", "timestamps"]);
    Ok(())
}

test!(reports_carry_the_time_of_day, Reliable, Timestamps, RdmaCore65, !Direct);
fn reports_carry_the_time_of_day(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let worker = worker_on(env, &pd, CqOptions::new(16).wall_clock())?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker, reliable(env))?;
    worker.recv(b, pd.alloc_buf(8)?, 0)?;
    worker.post(a, Op::send_inline(b"when"), 1)?;
    let (now, slack) = (SystemTime::now(), Duration::from_secs(60));
    for done in worker.successes::<2>()? {
        assert!(
            (now - slack..now + slack).contains(&done.wall_clock().unwrap()),
            "{:?}",
            done.wall_clock()
        );
        assert_eq!(done.timestamp(), None);
    }
    Ok(())
}

// libefa tells the device nothing of a poll that ran until the queue was empty.
test!(a_cq_that_is_always_polled_dry_goes_round_many_times, Reliable);
fn a_cq_that_is_always_polled_dry_goes_round_many_times(env: &Env) -> Result {
    let worker = worker_on(env, &env.open()?.alloc_pd()?, CqOptions::new(8).no_channel())?;
    let Pair { mut worker, pd, a, b } = Pair::within(worker, reliable(env))?;
    worker.recv(a, pd.alloc_buf(1)?, 9)?; // never completes, so there is always more to look for
    (0..env.size(100, 20)).try_for_each(|_| ping(&mut worker, a, b))
}
