//! Memory that has several users, or is lent, lives exactly as long as they need it. Memcheck runs these.

use super::{Owner, raw_region};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::ReleaseQueue;
use rdma_verbs::prelude::*;
use std::panic::{AssertUnwindSafe, catch_unwind};

test!(either_of_two_registrations_is_revoked_alone_and_the_last_frees_the_memory, Rdma);
fn either_of_two_registrations_is_revoked_alone_and_the_last_frees_the_memory(env: &Env) -> Result {
    let nic = env.has(crate::capability::Capability::Sim).then(|| env.another_sim(|nic| nic));
    let nic = nic.transpose()?;
    for closed in 0..2 {
        let other = nic.as_ref().map_or_else(|| env.open(), |nic| Context::open(nic.name()))?;
        let other = Pair::within(worker_on(env, &other.alloc_pd()?, 64)?, reliable(env))?;
        let mut pairs = [Pair::new(env)?, other];
        let (first, released) = watched_region(&pairs[0].pd, 64, READ_WRITE)?;
        let mut regions = vec![first.register_on(&pairs[1].pd, READ_WRITE)?];
        regions.insert(0, first);
        let remotes = [regions[0].remote(), regions[1].remote()];
        let mut write = |side: usize, byte: u8| {
            let Pair { worker, pd, a, .. } = &mut pairs[side];
            worker.post(*a, Op::write(pd.buf_from(&[byte])?, remotes[side]), 0)?;
            Result::<_>::Ok(worker.report()?.result())
        };
        write(closed, 1)??;
        assert_eq!(regions[1 - closed].to_vec(..1)?, [1]);

        regions.remove(closed).try_close()?;
        write(1 - closed, 2)??;
        refused(write(closed, 3)?, ErrorKind::RequestFailed, &["remote access"]);
        assert_eq!((regions[0].to_vec(..1)?, released.get()), (vec![2], false));
        drop(regions);
        assert!(released.get());
    }
    Ok(())
}

test!(a_lent_vector_comes_back_only_when_nothing_uses_it, Rdma);
fn a_lent_vector_comes_back_only_when_nothing_uses_it(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let mut bytes = pattern(1, 300);
    bytes.reserve(100);
    let (start, capacity) = (bytes.as_ptr(), bytes.capacity());
    let region = Region::from_vec(&pd, bytes, READ_WRITE)?;
    assert_eq!((region.as_ptr().unwrap().as_ptr().cast_const(), region.len()), (start, 300));
    let remote = region.remote();
    let busy = |region: Region, words| {
        let error = region.into_vec().unwrap_err();
        refused(Err::<(), _>(error.error().clone()), ErrorKind::Busy, &[words]);
        error.into_region().unwrap()
    };

    let slice = region.owned_slice(..10)?;
    let region = busy(region, "owned slice");
    worker.post(a, Op::write(slice, remote.slice(100..)?), 0)?;
    let region = busy(region, "request");
    worker.successes::<1>()?;
    let other = region.register_on(&pd, Access::empty())?;
    let region = busy(region, "another registration");
    assert_eq!(region.remote(), remote);

    // Any registration can be the last.
    drop(region);
    let (bytes, mut expected) = (other.into_vec()?, pattern(1, 300));
    expected.copy_within(..10, 100);
    assert_eq!((bytes.as_ptr(), bytes.capacity()), (start, capacity));
    worker.post(a, Op::write(pd.buf_from(b"late")?, remote), 0)?;
    refused(worker.report()?.result(), ErrorKind::RequestFailed, &["remote access"]);
    assert_eq!(bytes, expected);
    Ok(())
}

test!(a_split_and_frozen_buffer_returns_after_the_last_request_of_any_worker, Reliable);
fn a_split_and_frozen_buffer_returns_after_the_last_request_of_any_worker(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (pool, bytes) = (pd.alloc_pool(1, 200)?, pattern(2, 200));
    let pair = || Pair::within(worker_on(env, &pd, 16)?, patient(env));
    let (mut first, mut second) = (pair()?, pair()?);
    let mut head = pool.get().unwrap();
    head.set(&bytes)?;
    let body = head.split_off(13)?.freeze();
    first.worker.post(first.a, Op::send((head, &body)), 1)?;
    second.worker.post(second.a, Op::send(body.slice(7..100)?), 1)?;
    assert_eq!(*body, bytes[13..]);
    drop(body);

    for (mut pair, sent) in [(first, &bytes[..]), (second, &bytes[20..113])] {
        assert_eq!(pool.available(), 0);
        pair.worker.recv(pair.b, pd.alloc_buf(200)?, 0)?;
        assert_eq!(pair.worker.successes::<2>()?[0].data(), sent);
    }
    assert_eq!(pool.get().unwrap()[..], bytes);
    Ok(pool.close()?)
}

test!(a_post_that_drops_the_last_handle_survives_its_owners_panic, Reliable);
fn a_post_that_drops_the_last_handle_survives_its_owners_panic(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let (pool, foreign) = (pd.alloc_pool(1, 8)?, pd.context().alloc_pd()?);
    // An empty entry of a list is no use of its region, and the other request is refused.
    for (domain, accepted) in [(&pd, true), (&foreign, false)] {
        let last = raw_region(domain, Owner::that_panics())?.owned_slice(..0)?;
        let op = Op::send((last, pool.get().unwrap()));
        assert!(catch_unwind(AssertUnwindSafe(|| worker.post(a, op, 1))).is_err());
        if accepted {
            worker.recv(b, pd.alloc_buf(8)?, 0)?;
            assert_eq!(worker.successes::<2>()?[1].data().len(), 8);
        }
        assert_eq!(pool.available(), 1);
    }
    ping(&mut worker, a, b)
}

test!(a_tied_region_ends_on_its_queues_thread_whoever_lets_go_last, Reliable);
fn a_tied_region_ends_on_its_queues_thread_whoever_lets_go_last(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, b }, queue) = (Pair::new(env)?, ReleaseQueue::new());
    let (owner, dropped_on) = Owner::new();
    let tied = || {
        let region = raw_region(&pd, owner.clone())?;
        Result::<_>::Ok(region.release_on(&queue).map(|()| region)?)
    };

    // A poll, a refused post, a handle's drop, the drop of a worker, and an earlier registration.
    worker.recv(b, pd.alloc_buf(64)?, 0)?;
    worker.post(a, Op::send(tied()?.owned_slice(..)?), 1)?;
    worker.successes::<2>()?;
    let op = Op::write(tied()?.owned_slice(..)?, pd.alloc_region(1, READ_WRITE)?.remote());
    assert!(worker.post(a, op, 2).is_err());
    drop(tied()?);
    worker.post(a, Op::send(&tied()?), 3)?;
    drop(worker);
    let earlier = raw_region(&pd, owner.clone())?;
    earlier.register_on(&pd, Access::empty())?.release_on(&queue)?;
    drop(earlier);
    // This one is revoked here, and only its owner waits.
    tied()?.try_close()?;
    assert_eq!(dropped_on.try_iter().count(), 0);

    let clone = queue.clone();
    let reaper = std::thread::spawn(move || clone.wait(PATIENCE));
    let id = reaper.thread().id();
    assert_eq!(reaper.join().unwrap()?, 6);
    assert_eq!(dropped_on.try_iter().collect::<Vec<_>>(), [id; 6]);
    Ok(pd.close()?)
}
