//! A region stays registered exactly as long as a handle or a request uses it.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use std::thread;

test!(a_dropped_region_lives_until_its_last_request_is_reported, Reliable);
fn a_dropped_region_lives_until_its_last_request_is_reported(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env))?;
    let (region, released) = watched_region(&pd, 64, Access::empty())?;
    region.write(0, &pattern(0, 64))?;
    worker.post(a, Op::send(&region), 1)?;
    worker.flush();
    worker.post(a, Op::send([region.slice(..9)?, region.slice(9..)?]), 1)?;
    drop(region);

    for _ in 0..2 {
        worker.stays_quiet()?;
        assert!(!released.get());
        worker.recv(b, pd.alloc_buf(64)?, 0)?;
        assert_eq!(worker.successes::<2>()?[0].data(), pattern(0, 64));
    }
    assert!(released.get());
    Ok(())
}

test!(a_region_under_a_request_cannot_be_closed, Reliable);
fn a_region_under_a_request_cannot_be_closed(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, patient(env))?;
    let (region, released) = watched_region(&pd, 64, Access::empty())?;
    worker.post(a, Op::send(&region), 0)?;
    refused(region.close(), ErrorKind::Busy, &["in use"]);
    worker.close_qp(a)?;
    assert!(!worker.report()?.is_ok() && released.get());
    Ok(())
}

test!(a_region_whose_requests_are_over_goes_at_once, Reliable);
fn a_region_whose_requests_are_over_goes_at_once(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let (region, released) = watched_region(&pd, 64, Access::empty())?;
    worker.recv(b, pd.alloc_buf(64)?, 0)?;
    worker.post(a, Op::send(&region), 1)?;
    // A refused request holds nothing, even when only its last piece is at fault.
    let foreign = pd.context().alloc_pd()?.alloc_buf(1)?;
    refused(worker.post(a, Op::send((&region, foreign)), 2), ErrorKind::WrongDomain, &[]);
    worker.successes::<2>()?;
    region.close()?;
    assert!(released.get());
    Ok(())
}

test!(a_region_lives_until_the_last_of_several_workers_lets_go, Reliable);
fn a_region_lives_until_the_last_of_several_workers_lets_go(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (region, released) = watched_region(&pd, 64, Access::empty())?;
    let mut workers = Vec::new();
    for _ in 0..12 {
        let mut pair = Pair::within(worker_on(env, &pd, 8)?, patient(env))?;
        pair.worker.post(pair.a, Op::send(&region), 0)?;
        workers.push(pair.worker);
    }
    drop(region);
    for worker in workers {
        assert!(!released.get());
        drop(worker);
    }
    assert!(released.get());
    Ok(())
}

test!(a_region_dropped_by_another_thread_is_released_and_never_early, Rdma);
fn a_region_dropped_by_another_thread_is_released_and_never_early(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let target = pd.alloc_region(4096, READ_WRITE)?;
    for round in 0..env.size(100, 10) {
        let (region, released) = watched_region(&pd, 4096, Access::empty())?;
        region.store_u64(4088, round)?;
        worker.post(a, Op::write(&region, target.remote()), round)?;
        let dropper = thread::spawn(|| drop(region));
        worker.successes::<1>()?;
        dropper.join().unwrap();
        assert!(worker.poll()?.is_none() && released.get());
        assert_eq!(target.load_u64(4088)?, round);
    }
    Ok(())
}

test!(a_closed_region_is_out_of_its_peers_reach, Rdma);
fn a_closed_region_is_out_of_its_peers_reach(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let (buf, region) = (pd.alloc_buf(8)?, pd.alloc_region(8, READ_WRITE)?);
    let remote = region.remote();
    region.close()?;
    worker.post(a, Op::write(buf, remote), 0)?;
    refused(worker.report()?.result(), ErrorKind::RequestFailed, &["remote access"]);
    Ok(())
}

test!(the_local_key_of_a_buffer_gives_a_peer_nothing, Rdma);
fn the_local_key_of_a_buffer_gives_a_peer_nothing(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let private = pd.buf_from(b"private")?;
    // On most devices the two keys of a registration are the same number.
    let key = rdma_verbs::RemoteKey::from_raw(private.sge().lkey());
    let guess = RemoteRegion::new(private.sge().address(), 7, key)?;
    worker.post(a, Op::write(pd.buf_from(b"changed")?, guess), 0)?;
    refused(worker.report()?.result(), ErrorKind::RequestFailed, &["remote access"]);
    assert_eq!(*private, *b"private");
    Ok(())
}

test!(an_owner_that_panics_in_its_drop_leaves_the_worker_usable, Reliable);
fn an_owner_that_panics_in_its_drop_leaves_the_worker_usable(env: &Env) -> Result {
    struct Panics(#[expect(dead_code, reason = "it is only held")] rdma_verbs::Block);
    impl Drop for Panics {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new("on purpose"));
        }
    }
    let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env))?;
    let (c, _) = connect(&mut worker, patient(env), patient(env))?;
    let block = rdma_verbs::Block::pages(8)?;
    // SAFETY: the block's fresh pages go with the region.
    let region =
        unsafe { Region::from_raw(&pd, block.as_ptr(), 8, Access::empty(), Panics(block)) }?;
    worker.post(c, Op::send(&region), 9)?;
    drop(region);

    let closing = std::panic::AssertUnwindSafe(|| worker.close_qp(c).map(|()| worker.report()));
    assert!(std::panic::catch_unwind(closing).is_err());
    while worker.poll()?.is_some() {}
    ping(&mut worker, a, b)
}
