//! Memory comes back, or is freed, only when the device is done with it.

use super::{live, status, watched};
use crate::fixture::{MOMENT, Pair, READ_WRITE, Reports, on_port, pattern, ping, refused};
use crate::fixture::{connect, region_of, reliable, worker, worker_on};
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{AllocRequest, Allocation, Block, WcStatus};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;
use verbs_sim::ObjectKind;

/// A read that the device has been given and has not started, into the only buffer of a pool.
pub(super) fn stalled_read(env: &Env) -> Result<(Pair, BufPool, Region)> {
    let mut pair = Pair::new(env)?;
    let (pool, far) = (pair.pd.alloc_pool(1, 256)?, region_of(&pair.pd, &[7; 256], READ_WRITE)?);
    env.sim().pause();
    pair.worker.post(pair.a, Op::read(pool.get().expect("a new pool"), far.remote()), 1)?;
    pair.worker.flush();
    Ok((pair, pool, far))
}

/// Takes the pool's buffer as its next owner would, and lets the device do whatever it still can.
fn assert_no_late_write(env: &Env, pool: &BufPool) {
    let mut buf = pool.get().expect("the buffer is back");
    buf.fill(1);
    env.sim().step();
    assert_eq!(*buf, [1; 256]);
}

test!(a_read_that_times_out_keeps_its_buffer_until_it_completes, Sim, Rdma);
fn a_read_that_times_out_keeps_its_buffer_until_it_completes(env: &Env) -> Result {
    let (Pair { mut worker, .. }, pool, _far) = stalled_read(env)?;
    refused(worker.wait(MOMENT), ErrorKind::TimedOut, &[]);
    assert_eq!(pool.available(), 0);

    env.sim().resume();
    let [done] = worker.successes()?;
    assert_eq!(done.data(), [7; 256]);
    drop(done);
    assert_eq!(pool.available(), 1);
    Ok(())
}

test!(closing_a_stalled_queue_pair_stops_its_read_for_good, Sim, Rdma);
fn closing_a_stalled_queue_pair_stops_its_read_for_good(env: &Env) -> Result {
    let (Pair { mut worker, a, .. }, pool, _far) = stalled_read(env)?;
    worker.close_qp(a)?;
    assert_eq!(status(&worker.report()?), WcStatus::WR_FLUSH_ERR);
    assert_no_late_write(env, &pool);
    worker.stays_quiet()
}

test!(a_panic_stops_the_device_before_it_frees_a_buffer, Sim, Rdma);
fn a_panic_stops_the_device_before_it_frees_a_buffer(env: &Env) -> Result {
    let (Pair { worker, .. }, pool, _far) = stalled_read(env)?;
    let unwound = catch_unwind(AssertUnwindSafe(move || {
        let _worker = worker;
        std::panic::resume_unwind(Box::new(()))
    }));
    assert!(unwound.is_err());
    assert_eq!(live(env.sim(), ObjectKind::QueuePair), 0);
    assert_no_late_write(env, &pool);
    Ok(())
}

test!(a_forgotten_worker_keeps_its_memory_for_ever, Sim, Rdma; leaks());
fn a_forgotten_worker_keeps_its_memory_for_ever(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, .. }, pool, far) = stalled_read(env)?;
    let (region, witness) = watched(&pd, &[0; 256])?;
    worker.post(a, Op::read(&region, far.remote()), 2)?;
    worker.flush();
    std::mem::forget(worker);
    drop((region, pd));
    assert_eq!(pool.available(), 0);
    refused(pool.close(), ErrorKind::Busy, &[]);
    assert!(env.sim().step(), "the reads were still to be done");
    assert!(!witness.is_freed());
    Ok(())
}

test!(data_that_has_moved_releases_nothing_without_its_completion, Sim, Rdma);
fn data_that_has_moved_releases_nothing_without_its_completion(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let ((near, witness), far) = (watched(&pd, &[9; 8])?, pd.alloc_region(8, READ_WRITE)?);
    env.sim().hold_completions();
    worker.post(a, Op::write(&near, far.remote()), 1)?;
    worker.flush();
    drop(near);
    eventually("the write lands", || far.to_vec(..).is_ok_and(|bytes| bytes == [9; 8]));
    worker.stays_quiet()?;
    assert!(!witness.is_freed());

    env.sim().release_completions();
    worker.successes::<1>()?;
    assert!(witness.is_freed());
    Ok(())
}

test!(a_region_and_a_peer_outlive_their_handles_under_a_request, Sim, Ud, !Infiniband);
fn a_region_and_a_peer_outlive_their_handles_under_a_request(env: &Env) -> Result {
    let (nic, mut worker, message) = (env.sim(), worker(env)?, pattern(1, 200));
    let qp = worker.create_qp(on_port(env, Ud::new()))?;
    let peer = worker.add_peer(qp, &worker.endpoint(qp)?)?;
    let (region, witness) = watched(worker.pd(), &message)?;
    worker.recv(qp, worker.pd().alloc_buf(200)?, 0)?;
    nic.pause();
    worker.post(qp, Op::send(&region).to(peer), 1)?;
    worker.flush();
    refused(region.close(), ErrorKind::Busy, &[]);
    worker.remove_peer(peer)?;
    assert_eq!((witness.is_freed(), live(nic, ObjectKind::AddressHandle)), (false, 1));

    nic.resume();
    assert_eq!(worker.successes::<2>()?[0].data(), message);
    assert_eq!((witness.is_freed(), live(nic, ObjectKind::AddressHandle)), (true, 0));
    Ok(())
}

test!(a_failed_destroy_reports_its_requests_and_keeps_their_memory, Sim, Rdma; leaks());
fn a_failed_destroy_reports_its_requests_and_keeps_their_memory(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, .. }, pool, far) = stalled_read(env)?;
    let (region, witness) = watched(&pd, &[0; 256])?;
    worker.post(a, Op::read(&region, far.remote()), 2)?;
    drop(region);
    env.sim().hold_completions();
    env.sim().fail_next("destroy_qp", libc::EBUSY);
    refused(worker.close_qp(a), ErrorKind::Busy, &["ibv_destroy_qp", "leaked"]);
    for mut done in worker.reports::<2>()? {
        assert_eq!(status(&done), WcStatus::WR_FLUSH_ERR);
        assert!(done.take_buf().is_none());
    }

    // The queue pair lives on, and its completions arrive when its slots have new requests.
    let (c, d) = connect(&mut worker, reliable(env), reliable(env))?;
    for tag in 10..14 {
        worker.recv(c, pd.alloc_buf(8)?, tag)?;
    }
    env.sim().release_completions();
    env.sim().resume();
    worker.stays_quiet()?;
    ping(&mut worker, c, d)?;
    drop(worker);
    assert_eq!((pool.available(), witness.is_freed()), (0, false));
    Ok(())
}

test!(a_dropped_worker_leaks_only_what_a_surviving_queue_can_reach, Sim, Reliable; leaks());
fn a_dropped_worker_leaks_only_what_a_surviving_queue_can_reach(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let pool = pd.alloc_pool(2, 64)?;
    for qp in [a, b] {
        worker.recv(qp, pool.get().expect("one for each"), 0)?;
    }
    env.sim().fail_next("destroy_qp", libc::EIO);
    drop(worker);
    assert_eq!((live(env.sim(), ObjectKind::QueuePair), pool.available()), (1, 1));
    Ok(())
}

test!(an_srq_that_cannot_be_destroyed_keeps_its_receives, Sim, Srq; leaks());
fn an_srq_that_cannot_be_destroyed_keeps_its_receives(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (srq, pool) = (worker.create_srq(&SrqOptions::new(4))?, worker.pd().alloc_pool(1, 64)?);
    worker.recv(srq, pool.get().expect("a new pool"), 1)?;
    env.sim().fail_next("destroy_srq", libc::EIO);
    refused(worker.close_srq(srq), ErrorKind::DeviceGone, &["ibv_destroy_srq"]);
    assert!(worker.report()?.into_buf().is_none());
    drop(worker);
    assert_eq!(pool.available(), 0);
    Ok(())
}

test!(memory_that_cannot_be_deregistered_is_not_freed, Sim; leaks());
fn memory_that_cannot_be_deregistered_is_not_freed(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let ((closed, first), (dropped, second)) = (watched(&pd, &[0; 8])?, watched(&pd, &[0; 8])?);
    env.sim().fail_next("dereg_mr", libc::EBUSY);
    refused(closed.close(), ErrorKind::Busy, &["ibv_dereg_mr", "leaked"]);
    env.sim().fail_next("dereg_mr", libc::EBUSY);
    drop(dropped);
    drop(pd);
    assert!(!first.is_freed() && !second.is_freed());
    Ok(())
}

test!(the_rings_of_a_queue_that_cannot_be_destroyed_are_not_freed, Sim, Mlx5; leaks());
fn the_rings_of_a_queue_that_cannot_be_destroyed_are_not_freed(env: &Env) -> Result {
    for fails in [false, true] {
        let token = Arc::new(());
        let blocks = Arc::downgrade(&token);
        let allocator = move |request: AllocRequest| {
            let pages = Block::pages(request.size)?;
            let start = NonNull::new(pages.as_ptr()).expect("a mapping");
            // SAFETY: the owner holds the pages, which are a block's and nobody else's.
            let block = unsafe { Block::from_raw(start, pages.len(), (pages, token.clone())) };
            Ok(Allocation::Block(block))
        };
        let domain =
            ParentDomain::builder(&env.open()?.alloc_pd()?).allocator(allocator).build()?;
        let mut worker = worker_on(env, &domain, 8)?;
        worker.create_qp(reliable(env))?;
        let held = blocks.strong_count();
        assert!(held > 1);
        if fails {
            env.sim().fail_next("destroy_qp", libc::EIO);
        }
        drop((worker, domain));
        assert_eq!(blocks.strong_count(), if fails { held } else { 0 });
    }
    Ok(())
}
