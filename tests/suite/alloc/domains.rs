//! What a parent domain does with its allocator.

use super::{BLOCKS, domain, traffic};
use crate::capability::Capability;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::alloc::*;
use rdma_verbs::mlx5::*;
use rdma_verbs::prelude::*;
use rdma_verbs::{AllocRequest, Allocation, Allocator, Qp};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};

test!(a_parent_domain_works_with_any_of_its_parts, Mlx5);
fn a_parent_domain_works_with_any_of_its_parts(env: &Env) -> Result {
    let plain = env.open()?.alloc_pd()?;
    for (with_threads, with_allocator) in
        [(false, false), (true, false), (false, true), (true, true)]
    {
        let (mut builder, counting) = (ParentDomain::builder(&plain), Counting::new(Pages::new()));
        if with_threads {
            builder = builder.thread_domain(plain.context().alloc_td()?);
        }
        if with_allocator {
            builder = builder.allocator(counting.clone());
        }
        let domain = builder.build()?;
        let worker = traffic(env, &domain)?;
        assert_eq!(counting.counts().blocks, if with_allocator { BLOCKS } else { 0 });
        worker.close()?;
        domain.close()?;
        assert_eq!(counting.counts().blocks, 0);
    }
    Ok(plain.close()?)
}

test!(a_parent_domain_goes_wherever_a_plain_one_goes, ParentDomains, Ud);
fn a_parent_domain_goes_wherever_a_plain_one_goes(env: &Env) -> Result {
    let plain = env.open()?.alloc_pd()?;
    let parent = ParentDomain::builder(&plain).build()?;
    let nested = ParentDomain::builder(&parent).build()?;
    for domain in [&parent as &dyn ProtectionDomain, &nested] {
        // Datagrams take an address handle, and the buffers are those of other domains.
        let Pair { mut worker, a, b, .. } =
            Pair::within(worker_on(env, domain, 15)?, on_port(env, Ud::new()))?;
        let region = parent.alloc_region(5, Access::LOCAL_WRITE)?;
        region.write(0, b"hello")?;
        worker.recv(b, plain.alloc_buf(8)?, 0)?;
        worker.post(a, Op::send(region.slice(..)?), 1)?;
        assert_eq!(worker.successes::<2>()?[0].data(), b"hello");
    }
    Ok(())
}

test!(an_allocator_can_always_choose_the_default, Mlx5);
fn an_allocator_can_always_choose_the_default(env: &Env) -> Result {
    let counting = Counting::new(UseDefault);
    traffic(env, &domain(env, counting.clone())?)?.close()?;
    assert_eq!((counting.counts().defaulted, counting.counts().allocated), (BLOCKS as u64, 0));
    Ok(())
}

test!(an_allocator_can_change_its_answer_at_each_call, Mlx5);
fn an_allocator_can_change_its_answer_at_each_call(env: &Env) -> Result {
    // Each queue asks twice, so this gives every mix of our ring or record with the provider's.
    let calls = AtomicUsize::new(0);
    let counting = Counting::new(from_fn(move |request| {
        match 0b1110_0100 >> calls.fetch_add(1, Ordering::Relaxed) & 1 {
            0 => Ok(Allocation::UseDefault),
            _ => Pages::new().allocate(request),
        }
    }));
    let worker = traffic(env, &domain(env, counting.clone())?)?;
    assert_eq!((counting.counts().blocks, counting.counts().defaulted), (4, 4));
    drop(worker);
    assert_eq!(counting.counts().blocks, 0);
    Ok(())
}

test!(each_ring_is_the_block_that_was_given_for_its_type, Mlx5);
fn each_ring_is_the_block_that_was_given_for_its_type(env: &Env) -> Result {
    let given = Arc::new(Mutex::new(Vec::<(AllocRequest, usize)>::new()));
    let log = Arc::clone(&given);
    let counting = Counting::new(from_fn(move |request| {
        let block = posix_memalign(request.size, request.align)?.into_block()?;
        log.lock().unwrap().push((request, block.as_ptr().addr()));
        Ok(block.into())
    }));
    let domain = domain(env, counting.clone())?;
    let options = Mlx5CqOptions::new(CqOptions::new(100).parent_domain(&domain)).cqe_size(128);
    let mut cq = Mlx5Cq::new(domain.context(), options)?;
    let srq = domain.create_srq(&SrqOptions::new(16))?;
    let qp = Qp::builder(&domain, Rc::new(), &cq).build()?;

    let (of_cq, of_srq, of_qp) = (cq.ring()?, SrqRing::of(&srq)?, QpRings::of(&qp)?);
    let given = given.lock().unwrap().clone();
    let found: Vec<_> = given.iter().map(|(request, at)| (request.resource_type, *at)).collect();
    let expected = [
        (0x1_0000_0005, of_cq.ring.start.addr()),
        (0x1_0000_0003, of_cq.doorbell_record.addr()),
        (0x1_0000_0004, of_srq.start.addr()),
        (0x1_0000_0003, of_srq.doorbell_record.addr()),
        (0x1_0000_0001, of_qp.recv.start.addr()),
        (0x1_0000_0003, of_qp.doorbell_record.addr()),
    ];
    assert_eq!(found, expected);
    let constants = [RES_TYPE_QP, RES_TYPE_RWQ, RES_TYPE_DBR, RES_TYPE_SRQ, RES_TYPE_CQ];
    assert_eq!(constants, [1, 2, 3, 4, 5].map(|low| 0x1_0000_0000 + low));
    let cq_bytes = (128 * 128_usize).next_multiple_of(page_size());
    assert_eq!([given[0].0.size, given[1].0.size, given[1].0.align], [cq_bytes, 8, 8]);

    // Each queue frees its own two blocks, when it is destroyed and not before.
    let live = || {
        [RES_TYPE_QP, RES_TYPE_SRQ, RES_TYPE_CQ, RES_TYPE_DBR]
            .map(|of| counting.counts_of(of).blocks)
    };
    drop((cq, domain));
    assert_eq!(live(), [1, 1, 1, 3]);
    drop(srq);
    assert_eq!(live(), [1, 0, 1, 2]);
    drop(qp);
    assert_eq!((live(), counting.counts().allocated), ([0; 4], 6));
    Ok(())
}

test!(an_allocators_state_lives_as_long_as_the_last_queue, Mlx5);
fn an_allocators_state_lives_as_long_as_the_last_queue(env: &Env) -> Result {
    let released = Released::default();
    let state = released.on_drop();
    let domain = domain(
        env,
        from_fn(move |request| {
            let _ = &state;
            Pages::new().allocate(request)
        }),
    )?;
    let srq = domain.create_srq(&SrqOptions::new(1))?;
    // libmlx5 would let the domain go: it does not count SRQs.
    refused(domain.close(), ErrorKind::Busy, &["in use"]);
    assert!(!released.get());
    srq.close()?;
    assert!(released.get());
    Ok(())
}

test!(dc_runs_on_an_allocator, Mlx5);
fn dc_runs_on_an_allocator(env: &Env) -> Result {
    let counting = Counting::new(HugePages::new());
    let domain = domain(env, counting.clone())?;
    let options = Mlx5CqOptions::new(CqOptions::new(15).parent_domain(&domain)).padded();
    let mut worker = Worker::new(&domain, Mlx5Cq::new(domain.context(), options)?)?;
    let (srq, dci) = (worker.create_srq(&SrqOptions::new(1))?, worker.create_qp(Dci::new())?);
    // libmlx5 lowers the domain's count for each target, without having raised it.
    for key in 0..5 {
        let dct = worker.create_qp(Dct::new(key).srq(srq))?;
        let peer = worker.add_peer(dci, &worker.endpoint(dct)?)?;
        worker.recv(srq, domain.alloc_buf(50)?, 0)?;
        worker.post(dci, Op::send_inline(&pattern(key, 50)).to(peer), 1)?;
        assert_same(worker.successes::<2>()?[0].data(), &pattern(key, 50));
        worker.close_qp(dct)?;
    }
    assert_eq!(counting.counts().blocks, 6);
    worker.close()?;
    domain.close()?;
    assert_eq!((counting.counts().blocks, counting.counts().allocated), (0, 6));
    Ok(())
}

test!(several_threads_are_in_the_allocator_at_once, Mlx5);
fn several_threads_are_in_the_allocator_at_once(env: &Env) -> Result {
    const THREADS: usize = 4;
    let (huge, gate) = (HugePages::new(), (Mutex::new(0), Condvar::new()));
    let inner = huge.clone();
    // No call returns until every thread has made one.
    let counting = Counting::new(from_fn(move |request| {
        let mut calls = gate.0.lock().unwrap();
        *calls += 1;
        gate.1.notify_all();
        let waited =
            gate.1.wait_timeout_while(calls, PATIENCE, |calls| *calls < THREADS).unwrap().1;
        assert!(!waited.timed_out(), "the calls are serialised");
        inner.allocate(request)
    }));
    let (domain, rounds) = (domain(env, counting.clone())?, env.size(3, 1));
    std::thread::scope(|scope| {
        let work = || (0..rounds).try_for_each(|_| traffic(env, &domain).map(drop));
        let threads = [(); THREADS].map(|()| scope.spawn(work));
        threads.into_iter().try_for_each(|thread| thread.join().expect("the thread panicked"))
    })?;
    assert_eq!(counting.counts().allocated as usize, THREADS * rounds * BLOCKS);
    assert_eq!((counting.counts().blocks, huge.usage().mapped()), (0, 0));
    Ok(())
}

test!(a_provider_that_takes_no_allocators_says_so, !Mlx5, !Hbl);
fn a_provider_that_takes_no_allocators_says_so(env: &Env) -> Result {
    let (counting, efa) = (Counting::new(Pages::new()), env.has(Capability::Efa));
    let reason = if efa { "takes no allocators" } else { "no parent domains" };
    refused(domain(env, counting.clone()), ErrorKind::Unsupported, &[reason]);
    assert_eq!(counting.counts(), Counts::default());
    if !env.has(Capability::ParentDomains) {
        let bare = ParentDomain::builder(&env.open()?.alloc_pd()?).build();
        refused(bare, ErrorKind::Unsupported, &["no parent domains"]);
    }
    Ok(())
}
