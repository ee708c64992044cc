//! Wakers, and one sleep for several workers.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{AsyncEvent, WaitSet, Wakeup};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// Has another thread pass numbers one at a time, each with a wake. A lost one stops both for good.
fn relay(
    env: &Env,
    waker: rdma_verbs::Waker,
    mut is_woken: impl FnMut() -> Result<bool>,
) -> Result {
    let ((work, inbox), (answer, answers), rounds) =
        (mpsc::channel(), mpsc::channel(), env.size(200, 10));
    let other = thread::spawn(move || {
        (0..rounds).all(|number| {
            let _ = work.send(number);
            waker.wake();
            answers.recv_timeout(PATIENCE) == Ok(number)
        })
    });
    let mut answered = 0;
    while answered < rounds {
        assert!(is_woken()?);
        answered += inbox.try_iter().filter(|&number| answer.send(number).is_ok()).count();
    }
    assert!(other.join().unwrap());
    Ok(())
}

test!(no_wake_is_lost_with_a_channel_or_without);
fn no_wake_is_lost_with_a_channel_or_without(env: &Env) -> Result {
    for cq in [CqOptions::new(8), CqOptions::new(8).no_channel()] {
        let mut worker = worker_on(env, &env.open()?.alloc_pd()?, cq)?;
        relay(env, worker.waker()?, || Ok(matches!(worker.wait(PATIENCE)?, Event::Woken)))?;
        let (mut set, workers) = (WaitSet::new().without_device_events(), &mut [worker]);
        let _stale = workers[0].wait(Duration::ZERO);
        relay(env, set.waker()?, || Ok(matches!(set.wait(workers, PATIENCE)?, Wakeup::Woken)))?;
        let _stale = set.wait(workers, Duration::ZERO);
        let own = workers[0].waker()?;
        relay(env, own, || {
            Ok(matches!(set.wait(workers, PATIENCE)?, Wakeup::Event(0, Event::Woken)))
        })?;
    }
    Ok(())
}

test!(wakes_merge_wait_for_a_wait_and_hide_no_report, Reliable);
fn wakes_merge_wait_for_a_wait_and_hide_no_report(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::new(env)?;
    let waker = worker.waker()?;
    (0..3).for_each(|_| waker.clone().wake());
    assert!(worker.poll()?.is_none());
    assert!(matches!(worker.wait(Duration::ZERO)?, Event::Woken));
    worker.stays_quiet()?;

    worker.recv_empty(b, 0)?;
    worker.post(a, Op::send_inline(&[]), 1)?;
    let (mut reports, started) = (0, std::time::Instant::now());
    while reports < 2 {
        assert!(started.elapsed() < PATIENCE);
        waker.wake();
        reports += worker.wait(PATIENCE)?.into_done().into_iter().count();
    }
    drop(worker);
    waker.wake();
    Ok(())
}

test!(one_thread_sleeps_on_several_workers, Reliable);
fn one_thread_sleeps_on_several_workers(env: &Env) -> Result {
    let without_channel = worker_on(env, &env.open()?.alloc_pd()?, CqOptions::new(8).no_channel())?;
    let (mut workers, mut far) = (vec![worker(env)?, worker(env)?, without_channel], worker(env)?);
    let mut set = WaitSet::new().without_device_events();
    while !workers.is_empty() {
        refused(set.wait(&mut workers, MOMENT / 5), ErrorKind::TimedOut, &[]);
        let last = workers.len() - 1;
        let (near, qp) = connect_across(&mut workers[last], &mut far, reliable(env))?;
        workers[last].recv_empty(near, 5)?;
        let wakeup = thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(MOMENT / 5);
                far.post(qp, Op::send_inline(&[]), 0).unwrap();
                far.successes::<1>().unwrap();
            });
            set.wait(&mut workers, PATIENCE)
        })?;
        assert!(
            matches!(&wakeup, Wakeup::Event(at, Event::Done(done)) if (*at, done.tag()) == (last, 5)),
            "{wakeup:?}"
        );
        workers.pop();
    }
    refused(set.wait(&mut workers, Duration::ZERO), ErrorKind::TimedOut, &[]);
    Ok(())
}

test!(a_busy_worker_hides_neither_another_nor_its_device_nor_the_waker, Sim, Reliable);
fn a_busy_worker_hides_neither_another_nor_its_device_nor_the_waker(env: &Env) -> Result {
    let mut workers = [worker(env)?, worker(env)?];
    for (worker, count) in workers.iter_mut().zip([200, 1]) {
        let qp = worker.create_qp(reliable(env).recv_depth(200))?;
        (0..count).try_for_each(|_| worker.recv_empty(qp, 0))?;
        worker.close_qp(qp)?;
    }
    let mut set = WaitSet::new();
    assert!(matches!(set.wait(&mut workers, PATIENCE)?, Wakeup::Event(0, _)));
    set.waker()?.wake();
    env.sim().set_port_up(1, false);
    let seen: Vec<_> =
        (0..100).map(|_| set.wait(&mut workers, PATIENCE)).collect::<Result<_, _>>()?;
    let count = |is: fn(&Wakeup) -> bool| seen.iter().filter(|it| is(it)).count();
    assert_eq!(count(|it| matches!(it, Wakeup::Event(1, _))), 1);
    assert_eq!(count(|it| matches!(it, Wakeup::Woken)), 1);
    assert_eq!(count(|it| matches!(it, Wakeup::Device(_, AsyncEvent::PortDown(1)))), 2);
    Ok(())
}

test!(a_removed_nic_is_reported_and_the_others_go_on, Sim, Reliable);
fn a_removed_nic_is_reported_and_the_others_go_on(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic)?;
    let mut doomed = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 8)?;
    let (Pair { mut worker, a, b, .. }, mut set) = (Pair::new(env)?, WaitSet::new());
    let first = thread::scope(|scope| {
        scope.spawn(|| (thread::sleep(MOMENT), nic.remove()));
        set.wait(&mut [&mut worker, &mut doomed], PATIENCE)
    })?;
    // The channel can close a moment before the event is there.
    let (mut seen, mut reports) = (vec![first], 0);
    worker.recv_empty(b, 0)?;
    worker.post(a, Op::send_inline(&[]), 1)?;
    while reports < 2 || !matches!(seen.last(), Some(Wakeup::Failed(..))) {
        match set.wait(&mut [&mut worker, &mut doomed], PATIENCE)? {
            Wakeup::Event(0, Event::Done(done)) if done.is_ok() => reports += 1,
            other => seen.push(other),
        }
    }
    let is_fatal = |it: &Wakeup| matches!(it, Wakeup::Device(1, AsyncEvent::DeviceFatal));
    let is_gone = |it: &Wakeup| matches!(it, Wakeup::Failed(1, error) if error.kind() == ErrorKind::DeviceGone);
    assert!(
        seen.iter().any(is_fatal) && seen.iter().all(|it| is_fatal(it) || is_gone(it)),
        "{seen:?}"
    );
    refused(set.wait(&mut [&mut worker], MOMENT / 5), ErrorKind::TimedOut, &[]);
    Ok(())
}

test!(a_set_waits_for_as_many_workers_as_the_process_has_descriptors_for, Sim, !Memcheck);
fn a_set_waits_for_as_many_workers_as_the_process_has_descriptors_for(env: &Env) -> Result {
    let (pd, mut set) = (env.open()?.alloc_pd()?, WaitSet::new());
    let mut workers = (0..40)
        .map(|_| worker_on(env, &pd, CqOptions::new(8).no_channel()))
        .collect::<Result<Vec<_>, _>>()?;
    let waker = set.waker()?;
    crate::errors::descriptors::with_descriptors(0, || {
        refused(set.wait(&mut workers, MOMENT / 5), ErrorKind::TimedOut, &[]);
        waker.wake();
        assert!(matches!(set.wait(&mut workers, PATIENCE)?, Wakeup::Woken));
        Ok(())
    })
}
