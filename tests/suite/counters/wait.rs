//! Waiting for a count.

use super::*;
use crate::harness::{Link, peer};
use std::time::Duration;

test!(a_wait_ends_at_its_target_or_says_how_far_it_got, Counters);
fn a_wait_ends_at_its_target_or_says_how_far_it_got(env: &Env) -> Result {
    let counter = counter(&env.open()?)?;
    counter.set(3)?;
    assert_eq!((counter.wait(3, Duration::ZERO)?, counter.wait(1, Duration::MAX)?), (3, 3));
    assert!(counter.has_reached(3)? && !counter.has_reached(4)?);
    for timeout in [Duration::ZERO, MOMENT] {
        refused(counter.wait(4, timeout), ErrorKind::TimedOut, &["3 of 4"]);
    }
    Ok(())
}

test!(a_wait_is_right_across_the_wrap, Counters, Reliable, Sim);
fn a_wait_is_right_across_the_wrap(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.counter_max(9))?;
    let worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 16)?;
    let received = counter(worker.context())?;
    let Pair { mut worker, a, b, .. } = counted_at_b(env, worker, &received, Ops::RECV)?;
    for total in (3..40).step_by(3) {
        refused(received.wait(total, Duration::ZERO), ErrorKind::TimedOut, &[]);
        (0..3).try_for_each(|_| ping(&mut worker, a, b))?;
        assert_eq!(received.wait(total, PATIENCE)?, total % 10);
        assert!(received.has_reached(total - 3)?);
    }
    Ok(())
}

test!(a_failure_before_the_wait_ends_it_once, Counters, Rdma);
fn a_failure_before_the_wait_ends_it_once(env: &Env) -> Result {
    let worker = worker(env)?;
    let written = counter(worker.context())?;
    let Pair { mut worker, pd, b, .. } = counted_at_b(env, worker, &written, Ops::WRITE)?;
    let private = pd.alloc_region(8, Access::empty())?;
    worker.post(b, Op::write(&private, private.remote()), 0)?;
    assert!(!worker.report()?.is_ok());
    settles_at(&written, (0, 1));

    assert_eq!(written.wait(0, PATIENCE)?, 0, "a target that is reached comes first");
    refused(written.wait(1, PATIENCE), ErrorKind::RequestFailed, &["from 0 to 1", "0 of 1"]);
    refused(written.wait(1, MOMENT), ErrorKind::TimedOut, &[]);
    written.set_err(7)?;
    refused(written.wait(1, MOMENT), ErrorKind::TimedOut, &[]);
    Ok(())
}

test!(another_thread_ends_a_wait_through_either_count, Counters);
fn another_thread_ends_a_wait_through_either_count(env: &Env) -> Result {
    let counter = counter(&env.open()?)?;
    let wait_during = |target, change: fn(&CompCntr, u64) -> rdma_verbs::Result<()>| {
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| counter.wait(target, PATIENCE));
            std::thread::sleep(MOMENT);
            change(&counter, 1).and(waiter.join().unwrap())
        })
    };
    assert_eq!(wait_during(1, CompCntr::inc)?, 1);
    refused(wait_during(2, CompCntr::inc_err), ErrorKind::RequestFailed, &["error count"]);
    Ok(())
}

const PAGES: usize = 8;
const PAGE: usize = 24 << 10;

test!(what_a_peer_wrote_is_all_there_when_its_count_is, Counters, Rdma);
fn what_a_peer_wrote_is_all_there_when_its_count_is(env: &Env) -> Result {
    let (mut worker, mut writer) = (worker(env)?, env.peer(write_rounds)?);
    let written = counter(worker.context())?;
    let spec = reliable(env).comp_cntr(&written, Ops::REMOTE_WRITE);
    connect_over(&mut writer, &mut worker, spec)?;
    let region = worker.pd().alloc_region(PAGES * PAGE, Access::REMOTE_WRITE)?;
    writer.send(region.remote().to_bytes())?;
    for round in 1..=env.size(40u8, 3) {
        let expected = pattern(round.into(), PAGES * PAGE);
        writer.send([round])?;
        written.wait(u64::from(round) * PAGES as u64, PATIENCE)?;
        assert_same(&region.to_vec(..)?, &expected);
    }
    writer.send([])?;
    writer.finish()
}

peer!(write_rounds);
fn write_rounds(env: &Env, link: &mut Link) -> Result {
    let mut worker = worker(env)?;
    let qp = connect_over(link, &mut worker, reliable(env))?;
    let target = RemoteRegion::from_bytes(&link.recv()?)?;
    while let [round] = link.recv()?[..] {
        let source = region_of(worker.pd(), &pattern(round.into(), PAGES * PAGE), Access::empty())?;
        for at in (0..PAGES * PAGE).step_by(PAGE) {
            worker.post(qp, Op::write(source.slice(at..at + PAGE)?, target.slice(at..)?), 0)?;
        }
        worker.success_list(PAGES)?;
    }
    Ok(())
}
