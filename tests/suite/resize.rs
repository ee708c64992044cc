//! Resizing completion queues.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use crate::raw::{Rig, Way};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{SendFlags, SendWr, Wc};
use std::ops::Range;

/// Adds completions with these ids to the CQ, and returns when all are in it.
fn complete(rig: &Rig, ids: Range<u64>) -> Result {
    let (sge, far) = ([rig.from(0, 8)], rig.target.remote());
    let (to, key) = (far.address(), far.key());
    for id in ids {
        rig.post(Way::Classic, &mut [SendWr::write(id, &sge, to, key).flags(SendFlags::SIGNALED)])?;
    }
    // A fenced write starts after the read has completed, and so after all that came before that.
    let sink = [rig.to(8, 8)];
    rig.target.store_u64(16, 0)?;
    let read = SendWr::read(0, &sink, to, key).flags(SendFlags::empty());
    rig.post(
        Way::Classic,
        &mut [read, SendWr::write(0, &sge, to + 16, key).flags(SendFlags::FENCE)],
    )?;
    crate::harness::eventually("the last write lands", || rig.target.load_u64(16).unwrap() != 0);
    Ok(())
}

fn entries_survive(env: &Env) -> Result {
    for way in Way::BOTH {
        let mut rig = Rig::on(env, Rc::new(), CqOptions::new(7))?;
        // In turn it grows with its ring wrapped, shrinks, and stays.
        for entries in [100, 7, 7, 2000] {
            complete(&rig, 0..5)?;
            let before = rig.cq.capacity();
            refused(rig.cq.resize(2), ErrorKind::InvalidInput, &["more than 2 completions"]);
            assert_eq!(rig.cq.capacity(), before);
            rig.cq.resize(entries)?;
            assert!((entries..2 * entries + 2).contains(&rig.cq.capacity()));
            complete(&rig, 5..7)?;
            assert_eq!(rig.successes::<7>(way)?.map(|seen| seen.id), [0, 1, 2, 3, 4, 5, 6]);
        }
        let most = rig.pd.context().attr().max_cqe;
        for entries in [0, most + 1, u32::MAX] {
            refused(rig.cq.resize(entries), ErrorKind::InvalidInput, &[&format!("1 to {most}")]);
        }
    }
    Ok(())
}

test!(entries_survive_a_resize_on_mlx5, Mlx5);
fn entries_survive_a_resize_on_mlx5(env: &Env) -> Result {
    entries_survive(env)
}

test!(entries_survive_a_resize_on_rxe, Rxe);
fn entries_survive_a_resize_on_rxe(env: &Env) -> Result {
    entries_survive(env)
}

test!(resizes_without_a_poll_between_them_cost_no_room, Mlx5);
fn resizes_without_a_poll_between_them_cost_no_room(env: &Env) -> Result {
    let mut rig = Rig::on(env, Rc::new(), CqOptions::new(7))?;
    complete(&rig, 0..2)?;
    [15, 7, 15, 7].into_iter().try_for_each(|entries| rig.cq.resize(entries))?;
    complete(&rig, 2..7)?;
    rig.successes::<7>(Way::Classic).map(drop)
}

#[cfg(feature = "mlx5")]
test!(a_resize_under_traffic_keeps_the_messages_that_are_in_the_entries, Mlx5);
#[cfg(feature = "mlx5")]
fn a_resize_under_traffic_keeps_the_messages_that_are_in_the_entries(env: &Env) -> Result {
    use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
    let pd = env.open()?.alloc_pd()?;
    for (size, way) in [(64, Way::BOTH[0]), (128, Way::BOTH[0]), (128, Way::BOTH[1])] {
        let cq =
            Box::new(Mlx5Cq::new(pd.context(), Mlx5CqOptions::new(7).cqe_size(size))?).into_cq();
        let qp = || rdma_verbs::Qp::builder(&pd, on_port(env, Rc::new()), &cq).build();
        let (a, b, len) = (qp()?, qp()?, size as usize / 2);
        let mut rig = Rig::join(&pd, cq, a, b)?;
        for (round, entries) in [63, 7].repeat(5).into_iter().enumerate() {
            for id in 0..3 {
                let at = (3 * round + id as usize) * len;
                rig.receive(id, &[rig.to(at, len)])?;
                let from = [rig.from(at, len)];
                rig.post(
                    Way::Classic,
                    &mut [SendWr::send(3 + id, &from).flags(SendFlags::SIGNALED)],
                )?;
            }
            rig.cq.resize(entries)?;
            assert_eq!(rig.successes::<6>(way)?.map(|seen| seen.id), [0, 1, 2, 3, 4, 5]);
        }
        assert_same(&rig.target.to_vec(..30 * len)?, &rig.source.to_vec(..30 * len)?);
    }
    Ok(())
}

test!(a_worker_takes_a_lock_free_queue_that_was_resized, Mlx5);
fn a_worker_takes_a_lock_free_queue_that_was_resized(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let mut cq = pd.context().create_cq(CqOptions::new(1).single_threaded())?;
    cq.resize(3)?;
    let Pair { mut worker, a, b, .. } = Pair::within(Worker::new(&pd, cq)?, reliable(env))?;
    (0..5).try_for_each(|_| ping(&mut worker, a, b))
}

test!(a_failed_resize_leaves_the_queue_as_it_was, Sim, Mlx5);
fn a_failed_resize_leaves_the_queue_as_it_was(env: &Env) -> Result {
    let mut rig = Rig::on(env, Rc::new(), CqOptions::new(7))?;
    complete(&rig, 0..3)?;
    env.sim().fail_next("resize_cq", libc::ENOMEM);
    refused(rig.cq.resize(100), ErrorKind::OutOfMemory, &["ibv_resize_cq", "100 entries"]);
    assert_eq!(rig.cq.capacity(), 7);
    rig.successes::<3>(Way::Classic).map(drop)
}

test!(a_queue_whose_new_ring_cannot_be_mapped_refuses_to_be_polled, Rxe);
fn a_queue_whose_new_ring_cannot_be_mapped_refuses_to_be_polled(env: &Env) -> Result {
    let mut cq = env.open()?.create_cq(1)?;
    crate::memory::cap_address_space(512 << 10)?;
    refused(cq.resize(32767), ErrorKind::OutOfMemory, &["lost"]);
    refused(cq.poll(&mut [Wc::default()]), ErrorKind::Unsupported, &["lost"]);
    Ok(cq.close()?)
}

test!(an_allocator_gives_the_new_ring_unless_there_is_a_queue_pair, Mlx5, ParentDomains);
fn an_allocator_gives_the_new_ring_unless_there_is_a_queue_pair(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let allocator = |request: rdma_verbs::AllocRequest| match request.size {
        ..1_000_000 => Ok(rdma_verbs::Block::pages(request.size)?.into()),
        _ => Err(rdma_verbs::Error::new(ErrorKind::OutOfMemory, "too large for me")),
    };
    let parent = ParentDomain::builder(&pd).allocator(allocator).build()?;
    let mut cq = pd.context().create_cq(CqOptions::new(1).parent_domain(&parent))?;
    refused(cq.resize(100_000), ErrorKind::OutOfMemory, &["too large for me"]);
    cq.resize(1000)?;
    let qp = || rdma_verbs::Qp::builder(&pd, on_port(env, Rc::new()), &cq).build();
    let (a, b) = (qp()?, qp()?);
    let mut rig = Rig::join(&pd, cq, a, b)?;
    refused(rig.cq.resize(10), ErrorKind::Busy, &["allocator", "queue pair"]);
    rig.ping()
}

#[cfg(all(feature = "mlx5", target_arch = "x86_64"))]
test!(a_ring_that_the_library_does_not_poll_stays_in_place, Mlx5);
#[cfg(all(feature = "mlx5", target_arch = "x86_64"))]
fn a_ring_that_the_library_does_not_poll_stays_in_place(env: &Env) -> Result {
    use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
    let ctx = env.open()?;
    let mut direct = Mlx5Cq::new(&ctx, Mlx5CqOptions::new(8).direct())?;
    refused(direct.resize(100), ErrorKind::Unsupported, &["direct path"]);
    let mut cq = Mlx5Cq::new(&ctx, 8)?;
    cq.resize(100)?;
    cq.ring()?;
    refused(cq.resize(1000), ErrorKind::Unsupported, &["your own code"]);
    Ok(())
}

test!(another_provider_refuses_a_resize, !Mlx5, !Rxe);
fn another_provider_refuses_a_resize(env: &Env) -> Result {
    let mut cq = env.open()?.create_cq(8)?;
    refused(cq.resize(1000), ErrorKind::Unsupported, &["ibv_resize_cq", "provider"]);
    Ok(())
}
