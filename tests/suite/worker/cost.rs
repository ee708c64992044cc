//! A request does not allocate, not even a worker's first.

use crate::capability::Capability::{Atomics, Rc as HasRc};
use crate::fixture::*;
use crate::harness::{Env, Result, allocations, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Pages, RingOptions};
use std::sync::Arc;
use std::time::Duration;

/// Runs `round`, which returns how many requests it posted, again and again. Its requests succeed,
/// and neither it nor their reports allocate.
fn assert_no_allocation(
    env: &Env,
    worker: &mut Worker,
    mut round: impl FnMut(&mut Worker) -> Result<usize>,
) -> Result {
    let before = allocations();
    drop(std::hint::black_box(Box::new(0)));
    assert_eq!(allocations(), before + 1, "the counter counts");
    for _ in 0..env.size(100, 10) {
        for _ in 0..round(worker)? {
            worker.report()?.result()?;
        }
        assert!(worker.poll()?.is_none() && worker.wait(Duration::from_micros(1)).is_err());
    }
    assert_eq!(allocations() - before - 1, 0);
    Ok(())
}

test!(sends_and_receives_do_not_allocate, Reliable);
fn sends_and_receives_do_not_allocate(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).recv_sge(2))?;
    let (pool, region) = (pd.alloc_pool(8, 64)?, pd.alloc_region(64, Access::empty())?);
    let buf = || pool.get().unwrap();
    assert_no_allocation(env, &mut worker, |worker| {
        (0..3).try_for_each(|_| worker.recv(b, [buf(), buf()], 0))?;
        worker.post(a, Op::send(buf()).with_imm(1), 1)?;
        worker.post(a, Op::send((buf(), &region)), 2)?;
        worker.post(a, Op::send_inline(b"inline"), 3)?;
        Ok(6)
    })
}

test!(one_sided_requests_do_not_allocate, Rdma);
fn one_sided_requests_do_not_allocate(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let mut access = READ_WRITE;
    access.set(Access::REMOTE_ATOMIC, env.has(Atomics));
    let (near, far) = (pd.alloc_region(8, Access::LOCAL_WRITE)?, pd.alloc_region(8, access)?);
    assert_no_allocation(env, &mut worker, |worker| {
        worker.post(a, Op::write(&near, far.remote()), 0)?;
        worker.post(a, Op::read(&near, far.remote()), 1)?;
        if env.has(HasRc) && env.has(Atomics) {
            worker.post(a, Op::fetch_add(&near, far.remote(), 1), 2)?;
            worker.post(a, Op::compare_swap(&near, far.remote(), 1, 2), 3)?;
        }
        Ok(worker.sends_outstanding(a))
    })
}

test!(datagrams_do_not_allocate, Ud);
fn datagrams_do_not_allocate(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Ud::new())?;
    let (pool, peer) = (pd.alloc_pool(4, 64)?, worker.add_peer(a, &worker.endpoint(b)?)?);
    assert_no_allocation(env, &mut worker, |worker| {
        (0..2).try_for_each(|_| worker.recv(b, pool.get().unwrap(), 0))?;
        worker.post(a, Op::send(pool.get().unwrap()), 1)?;
        worker.post(a, Op::send(pool.get().unwrap()).to(peer), 2)?;
        Ok(4)
    })
}

test!(an_srq_and_a_full_queue_do_not_allocate, Rc, Srq);
fn an_srq_and_a_full_queue_do_not_allocate(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (pool, srq) = (worker.pd().alloc_pool(3, 64)?, worker.create_srq(&SrqOptions::new(2))?);
    let (a, _) = connect(&mut worker, reliable(env).send_depth(2), reliable(env).srq(srq))?;
    assert_no_allocation(env, &mut worker, |worker| {
        while worker.recv(srq, pool.get().unwrap(), 0).is_ok() {}
        while worker.post(a, Op::send_inline(b"x"), 1).is_ok() {}
        Ok(4)
    })
}

test!(pages_and_rings_do_not_allocate, Rdma, !Iwarp);
fn pages_and_rings_do_not_allocate(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).send_depth(8))?;
    let (region, list) = (pd.alloc_region(80, READ_WRITE)?, Arc::<[u32]>::from_iter(0..20));
    let mut ring = worker.create_ring(b, RingOptions::new(0))?;
    assert_no_allocation(env, &mut worker, |worker| {
        let pages = Pages::write(&region, region.remote(), 2, list.clone(), 20..40);
        worker.post_pages(a, pages.with_imm(1), 0)?;
        for _ in 0..2 {
            worker.wait(PATIENCE)?;
        }
        assert!(ring.next(worker)?.is_some() && ring.next(worker)?.is_none());
        Ok(0)
    })
}
