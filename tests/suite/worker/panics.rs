//! A user's `Drop` that panics inside a worker costs no report and no other memory.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Allocation, Block};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        resume_unwind(Box::new(()));
    }
}

/// A region whose owner panics when it is dropped.
fn booby_trapped(pd: &Pd) -> Result<(Region, Released)> {
    let (block, released) = (Block::pages(8)?, Released::default());
    let (start, owner) = (block.as_ptr(), (Bomb, block, released.on_drop()));
    // SAFETY: the block's fresh pages go with the region, and nothing else points into them.
    Ok((unsafe { Region::from_raw(pd, start, 8, Access::empty(), owner) }?, released))
}

test!(each_report_survives_the_panics_of_its_regions, Reliable; leaks());
fn each_report_survives_the_panics_of_its_regions(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let pool = pd.alloc_pool(1, 8)?;
    let (regions, released): (Vec<_>, Vec<_>) =
        (0..3).map(|_| booby_trapped(&pd)).collect::<Result<_>>()?;
    (10..13)
        .try_for_each(|tag| Ok::<_, anyhow::Error>(worker.recv(b, pd.alloc_buf(64)?, tag)?))?;
    worker.post(a, Op::send(&regions[0]), 0)?;
    worker.post(a, Op::send((&regions[1], &regions[2])), 1)?;
    worker.post(a, Op::send(pool.get().unwrap()), 2)?;
    drop(regions);

    let (mut reports, mut panics) = (Vec::new(), 0);
    while reports.len() < 6 {
        match catch_unwind(AssertUnwindSafe(|| worker.report())) {
            Ok(done) => reports.push(done?),
            Err(_) => panics += 1,
        }
    }
    reports.sort_by_key(Done::tag);
    assert_eq!((tags(&reports), panics), (vec![0, 1, 2, 10, 11, 12], 3));
    assert!(reports.iter().all(Done::is_ok) && released.iter().all(Released::get));
    drop(reports);
    assert_eq!(pool.available(), 1);
    ping(&mut worker, a, b)
}

test!(a_workers_drop_releases_everything_past_any_number_of_panics, Reliable; leaks());
fn a_workers_drop_releases_everything_past_any_number_of_panics(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let pool = pd.alloc_pool(2, 8)?;
    let (regions, released): (Vec<_>, Vec<_>) =
        (0..3).map(|_| booby_trapped(&pd)).collect::<Result<_>>()?;
    regions.iter().try_for_each(|region| worker.post(a, Op::send(region), 0))?;
    worker.post(a, Op::send(pool.get().unwrap()), 1)?;
    worker.recv(b, pool.get().unwrap(), 2)?;
    drop(regions);
    assert!(catch_unwind(AssertUnwindSafe(|| drop(worker))).is_err());
    assert_eq!((released.iter().all(Released::get), pool.available()), (true, 2));
    Ok(())
}

/// A domain whose allocator panics when it is dropped.
fn booby_trapped_domain(pd: &Pd) -> Result<(ParentDomain, Released)> {
    let released = Released::default();
    let owned = (Bomb, released.on_drop());
    let allocator = move |_| {
        let _ = &owned;
        Ok(Allocation::UseDefault)
    };
    Ok((ParentDomain::builder(pd).allocator(allocator).build()?, released))
}

test!(the_panics_of_regions_and_allocators_do_not_add_up_to_an_abort, Mlx5; leaks());
fn the_panics_of_regions_and_allocators_do_not_add_up_to_an_abort(env: &Env) -> Result {
    for end in [drop, |worker: Worker| _ = worker.close()] {
        let pd = env.open()?.alloc_pd()?;
        let (for_qps, first) = booby_trapped_domain(&pd)?;
        let (for_cq, second) = booby_trapped_domain(&pd)?;
        let (region, third) = booby_trapped(&pd)?;
        let mut worker = worker_on(env, &for_qps, CqOptions::new(8).parent_domain(&for_cq))?;
        let (a, _) = connect(&mut worker, reliable(env), reliable(env))?;
        worker.post(a, Op::send(&region), 0)?;
        drop((region, for_qps, for_cq));
        assert!(catch_unwind(AssertUnwindSafe(|| end(worker))).is_err());
        assert!([first, second, third].iter().all(Released::get));
    }
    Ok(())
}
