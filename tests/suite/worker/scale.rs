//! Many queue pairs, regions and requests at once.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;

test!(two_thousand_queues_and_ten_thousand_regions_lose_no_request, Rdma; slow());
fn two_thousand_queues_and_ten_thousand_regions_lose_no_request(env: &Env) -> Result {
    let (queues, regions) = env.size((2_000, 10_000), (40, 200));
    let pd = env.open()?.alloc_pd()?;
    let queues = (pd.context().attr().max_qp as usize).min(queues);
    // Fewer entries than the queues could use together, so that the CQ's bound is at work too.
    let mut worker = worker_on(env, &pd, queues as u32 / 2)?;
    let spec = reliable(env).send_depth(4).recv_depth(1).send_sge(1);
    let mut qps = Vec::new();
    while qps.len() < queues {
        qps.extend(<[_; 2]>::from(connect(&mut worker, spec.clone(), spec.clone())?));
    }
    let source = |tag| region_of(&pd, &pattern(tag, 8), Access::empty());
    let sources = (0..regions as u64).map(source).collect::<Result<Vec<_>, _>>()?;
    let target = pd.alloc_region(8 * regions, Access::REMOTE_WRITE)?;

    let mut reports = Vec::new();
    // Each region is dropped as soon as it is posted.
    for (tag, source) in sources.into_iter().enumerate() {
        let qp = qps[tag % queues];
        while !worker.has_room(qp) {
            reports.push(worker.report()?);
        }
        worker.post(qp, Op::write(&source, target.remote().slice(8 * tag..)?), tag as u64)?;
    }
    reports.extend(worker.report_list(regions - reports.len())?);
    worker.stays_quiet()?;

    reports.sort_by_key(Done::tag);
    for (tag, done) in reports.iter().enumerate() {
        assert_eq!(
            (done.tag(), done.qp(), done.result()),
            (tag as u64, Some(qps[tag % queues]), Ok(()))
        );
    }
    assert_same(
        &target.to_vec(..)?,
        &Vec::from_iter((0..regions as u64).flat_map(|tag| pattern(tag, 8))),
    );
    worker.close()?;
    target.close()?;
    // This is `Busy` if any region was not deregistered.
    Ok(pd.close()?)
}

test!(a_deep_queue_takes_one_doorbell_of_mixed_requests, Rc);
fn a_deep_queue_takes_one_doorbell_of_mixed_requests(env: &Env) -> Result {
    let depth = env.size(1500, 300);
    let pd = env.open()?.alloc_pd()?;
    let spec = reliable(env).send_depth(depth as u32);
    let Pair { mut worker, a, .. } = Pair::within(worker_on(env, &pd, 2048)?, spec)?;
    let bytes = pattern(0, 48 * depth);
    let from = region_of(&pd, &bytes, Access::empty())?;
    let to = pd.alloc_region(bytes.len(), READ_WRITE)?;
    for index in 0..depth {
        let (range, tag) = (48 * index..48 * (index + 1), index as u64);
        let (near, far) = (from.slice(range.clone())?, to.remote().slice(range.clone())?);
        match index % 3 {
            0 => worker.post(a, Op::write(near, far), tag)?,
            1 => worker.post(a, Op::write_inline(&bytes[range], far), tag)?,
            _ => {
                let pieces = [near.slice(..5)?, near.slice(5..6)?, near.slice(6..)?];
                worker.post(a, Op::write(pieces, far), tag)?;
            }
        }
    }
    assert_eq!(tags(&worker.success_list(depth)?), Vec::from_iter(0..depth as u64));
    assert_same(&to.to_vec(..)?, &bytes);
    Ok(())
}

test!(a_queues_counters_wrap_without_harm, Rdma, Sim, !Memcheck);
fn a_queues_counters_wrap_without_harm(env: &Env) -> Result {
    // Devices count entries in 16 bits.
    const COUNT: u64 = 70_000;
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let (from, to) = (pd.alloc_region(8, Access::empty())?, pd.alloc_region(8, READ_WRITE)?);
    let (mut posted, mut sum) = (0, 0);
    for _ in 0..COUNT {
        while posted < COUNT && worker.has_room(a) {
            worker.post(a, Op::write(&from, to.remote()), posted)?;
            posted += 1;
        }
        let done = worker.report()?;
        done.result()?;
        sum += done.tag();
    }
    assert_eq!(sum, (0..COUNT).sum::<u64>());
    worker.stays_quiet()
}

test!(a_context_on_iwarp_takes_hundreds_of_queue_pairs, Iwarp);
fn a_context_on_iwarp_takes_hundreds_of_queue_pairs(env: &Env) -> Result {
    // Rings of one page each meet every offset, so also the one that libsiw cannot map.
    let mut worker = worker(env)?;
    let qps = (0..200).map(|_| worker.create_qp(Rc::new().send_depth(1).recv_depth(1)));
    assert_eq!(qps.collect::<Result<Vec<_>, _>>()?.len(), 200);
    Ok(worker.close()?)
}
