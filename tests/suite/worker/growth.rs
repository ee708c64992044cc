//! What one call costs does not depend on how much else a worker or a region has.

use crate::fixture::*;
use crate::harness::{Env, Link, Result, count_instructions, counted, peer, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{AsyncEvent, ObjectId};
use verbs_sim::Device;

/// Asserts that each of the `calls` that `function` counts, first at one size and then at ten times
/// that, costs at most a tenth more.
fn assert_no_growth<F: Fn(&Env, &mut Link) -> R, R>(
    env: &Env,
    function: F,
    calls: &[&str],
) -> Result {
    let counts = count_instructions(env, function)?;
    assert_eq!(counts.len(), 2 * calls.len());
    for ((call, small), large) in calls.iter().zip(&counts).zip(&counts[calls.len()..]) {
        assert!(*small > 100 && 10 * large <= 11 * small, "{call}: {small}, then {large}");
    }
    Ok(())
}

/// A device without a thread, so that it adds nothing to a count.
fn still_device(env: &Env) -> Result<(Device, Pd)> {
    let nic = env.another_sim(verbs_sim::Builder::stepped)?;
    let pd = Context::open(nic.name())?.alloc_pd()?;
    Ok((nic, pd))
}

test!(finding_and_closing_queues_costs_the_same_among_many, Sim, Mlx5, !Memcheck, !Emulated; slow(), counts_instructions());
fn finding_and_closing_queues_costs_the_same_among_many(env: &Env) -> Result {
    assert_no_growth(env, find_and_close, &["find_qp", "close_qp after a removal", "close_srq"])
}

peer!(find_and_close);
fn find_and_close(env: &Env, _: &mut Link) -> Result {
    const DEPTH: u32 = 32;
    for size in [40, 400] {
        let (nic, pd) = still_device(env)?;
        let (mut worker, pool) = (worker_on(env, &pd, 16 << 10)?, pd.alloc_pool(16 << 10, 8)?);
        let (mut qps, mut srqs) = (Vec::new(), Vec::new());
        for _ in 0..size {
            let qp = worker.create_qp(Rc::new().send_depth(1).recv_depth(DEPTH))?;
            let srq = worker.create_srq(&SrqOptions::new(1))?;
            (0..DEPTH).try_for_each(|_| worker.recv(qp, pool.get().unwrap(), 0))?;
            worker.recv(srq, pool.get().unwrap(), 0)?;
            qps.push(qp);
            srqs.push(srq);
        }
        let newest = qps.pop().unwrap();
        nic.fail_qp(worker.endpoint(newest)?.qp_num());
        let object: ObjectId = match pd.context().poll_event()? {
            Some(AsyncEvent::QpFatal(object)) => object,
            other => panic!("{other:?}"),
        };
        counted(|| {
            (0..100).for_each(|_| assert_eq!(worker.find_qp(object), Some(newest)));
            Ok(())
        })?;

        nic.remove();
        // The first close finds out about the removal.
        worker.close_qp(newest)?;
        counted(|| Ok(qps.drain(..10).try_for_each(|qp| worker.close_qp(qp))?))?;
        counted(|| Ok(srqs.drain(..10).try_for_each(|srq| worker.close_srq(srq))?))?;
        assert_eq!(worker.report_list(11 * DEPTH as usize + 10)?.len(), 362);
    }
    Ok(())
}

test!(a_post_costs_the_same_however_many_workers_share_its_region, Sim, Mlx5, !Memcheck, !Emulated; slow(), counts_instructions());
fn a_post_costs_the_same_however_many_workers_share_its_region(env: &Env) -> Result {
    assert_no_growth(env, post_from_a_shared_region, &["post"])
}

peer!(post_from_a_shared_region);
fn post_from_a_shared_region(env: &Env, _: &mut Link) -> Result {
    for size in [8, 80] {
        let (_nic, pd) = still_device(env)?;
        let (region, mut pairs) = (pd.alloc_region(8, READ_WRITE)?, Vec::new());
        for _ in 0..size {
            let cq = CqOptions::new(128).no_channel();
            let mut pair = Pair::within(worker_on(env, &pd, cq)?, reliable(env))?;
            pair.worker.post(pair.a, Op::write(&region, region.remote()), 0)?;
            pairs.push(pair);
        }
        let Pair { worker, a, .. } = pairs.last_mut().unwrap();
        let mut post = |tag| worker.post(*a, Op::write(&region, region.remote()), tag);
        counted(|| Ok((0..50).try_for_each(&mut post)?))?;
    }
    Ok(())
}
