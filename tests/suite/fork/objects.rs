//! Workers and the raw tier's objects.

use super::{dropped_in_child, in_child, left_to_the_parent, own_device};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Qp, QpState, RingOptions};

// Memcheck would report all that a child leaks, here and below.
test!(a_childs_drops_and_closes_leave_a_busy_worker_alone, Reliable, !Memcheck);
fn a_childs_drops_and_closes_leave_a_busy_worker_alone(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env))?;
    let (source, released) = watched_region(&pd, 8, Access::empty())?;
    source.write(0, b"inherits")?;
    let ring = worker.create_ring(a, RingOptions::new(8).depth(2))?;
    ping(&mut worker, a, b)?;
    // It stays outstanding, for want of a receive.
    worker.post(a, Op::send(&source), 1)?;
    worker.flush();

    let all = (worker, source, ring, pd.alloc_buf(8)?, pd);
    let all = in_child(all, |all| {
        drop(all);
        assert!(!released.get(), "the child has dropped the memory's owner");
        Ok(())
    });
    let (mut worker, _source, mut ring, buf, pd) = in_child(all, |(mut worker, source, .., pd)| {
        left_to_the_parent(worker.close_qp(a));
        assert!(source.close().is_err());
        left_to_the_parent(worker.close());
        assert_eq!(pd.release_idle_pools()?, 0);
        assert!(pd.close().is_err());
        Ok(())
    });

    worker.recv(b, buf, 0)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"inherits");
    worker.post(b, Op::send(pd.buf_from(b"ring")?), 0)?;
    let read = |_: &mut Worker, got: rdma_verbs::Message<'_>| got.data().to_vec();
    assert_eq!(crate::worker::rings::with_message(&mut worker, &mut ring, read)?, b"ring");
    Ok(worker.close()?)
}

test!(a_child_ends_none_of_the_raw_objects, Ud, !Memcheck);
fn a_child_ends_none_of_the_raw_objects(env: &Env) -> Result {
    // Each has a context of its own, so that no other holds it.
    let pd = || env.open()?.alloc_pd();
    let qp = pd().and_then(|pd| {
        Qp::builder(&pd, on_port(env, Ud::new()), &pd.context().create_cq(4)?).build()
    })?;
    let memory = (pd()?.alloc_region(8, Access::LOCAL_WRITE)?, pd()?.alloc_pool(2, 8)?);
    let queues = (qp, env.open()?.create_cq(4)?, env.open()?.create_comp_channel()?);
    let all = dropped_in_child((env.open()?, pd()?, memory, queues));
    let all = in_child(all, |(context, pd, (region, pool), (qp, cq, channel))| {
        left_to_the_parent(qp.close());
        let others = [context.close(), pd.close(), region.close(), pool.close(), cq.close()];
        others.into_iter().chain([channel.close()]).for_each(left_to_the_parent);
        Ok(())
    });

    let (context, pd, (region, pool), (qp, cq, channel)) = all;
    assert_ne!(qp.state()?, QpState::ERROR);
    let closed =
        [qp.close(), context.close(), pd.close(), region.close(), pool.close(), cq.close()];
    Ok(closed.into_iter().chain([channel.close()]).collect::<Result<(), _>>()?)
}

test!(a_child_leaves_an_srq_alone, Rc, Srq, !Memcheck);
fn a_child_leaves_an_srq_alone(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let srq = worker.create_srq(&SrqOptions::new(2))?;
    let (a, b) = connect(&mut worker, reliable(env), reliable(env).srq(srq))?;
    worker.recv(srq, worker.pd().alloc_buf(8)?, 0)?;
    let mut worker = in_child(worker, |mut worker| {
        [worker.close_qp(b), worker.close_srq(srq)].into_iter().for_each(left_to_the_parent);
        Ok(())
    });
    worker.post(a, Op::send_inline(b"shared"), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"shared");
    Ok(())
}

test!(a_child_and_its_child_use_devices_of_their_own, Reliable, !Memcheck);
fn a_child_and_its_child_use_devices_of_their_own(env: &Env) -> Result {
    fn family(env: &Env, context: &Context, descendants: u32) -> Result {
        let pair = Pair::within(worker_on(env, &context.alloc_pd()?, 64)?, reliable(env))?;
        let Pair { mut worker, a, b, .. } = match descendants.checked_sub(1) {
            None => pair,
            Some(descendants) => in_child(pair, |inherited| {
                let (context, _sim) = own_device(env)?;
                family(env, &context, descendants)?;
                drop(inherited);
                Ok(context.close()?)
            }),
        };
        ping(&mut worker, a, b)?;
        Ok(worker.close()?)
    }
    family(env, &env.open()?, 2)
}

#[cfg(feature = "tokio")]
test!(a_childs_drop_leaves_a_worker_in_its_parents_runtime, Reliable, !Memcheck);
#[cfg(feature = "tokio")]
fn a_childs_drop_leaves_a_worker_in_its_parents_runtime(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, reliable(env))?;
    far.recv(b, far.pd().alloc_buf(8)?, 0)?;
    crate::tokio::run(async {
        assert!(tokio::time::timeout(MOMENT, far.next_event()).await.is_err());
        let mut far = dropped_in_child(far);
        // A task of its own, which only the worker's descriptor can wake.
        let woken = tokio::spawn(async move { far.next_event().await.map(Event::into_done) });
        tokio::task::yield_now().await;
        near.post(a, Op::send_inline(b"wake"), 0)?;
        near.successes::<1>()?;
        assert_eq!(woken.await??.unwrap().data(), b"wake");
        Ok(())
    })
}
