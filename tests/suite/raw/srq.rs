//! Shared receive queues outside a worker.

use super::{Rig, Way};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendWr};
use rdma_verbs::{AsyncEvent, Qp};

test!(an_srq_is_at_least_as_large_as_asked, Srq, !Iwarp);
fn an_srq_is_at_least_as_large_as_asked(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let srq = pd.create_srq(&SrqOptions::new(10).sge(2).for_ud())?;
    let attr = srq.query()?;
    assert!(attr.depth >= 10 && attr.sge >= 3 && attr.limit == 0, "{attr:?}");
    assert!(srq.context() == pd.context() && !srq.as_raw().is_null());
    srq.close()?;
    Ok(pd.close()?)
}

test!(an_impossible_srq_is_refused_with_the_limits, Srq);
fn an_impossible_srq_is_refused_with_the_limits(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (depth, sge) = (pd.context().attr().max_srq_wr, pd.context().attr().max_srq_sge);
    for (options, most) in [
        (SrqOptions::new(0), depth),
        (SrqOptions::new(depth + 1), depth),
        (SrqOptions::new(1).sge(0), sge),
        (SrqOptions::new(1).sge(u32::MAX), sge),
        (SrqOptions::new(1).sge(sge).for_ud(), sge - 1),
    ] {
        refused(pd.create_srq(&options), ErrorKind::InvalidInput, &[&format!("1 to {most}")]);
    }
    Ok(())
}

test!(a_full_srq_and_too_many_pieces_are_two_errors, Srq);
fn a_full_srq_and_too_many_pieces_are_two_errors(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let region = pd.alloc_region(8, Access::LOCAL_WRITE)?;
    let (srq, pieces) = (pd.create_srq(&SrqOptions::new(4))?, [region.slice(..)?.sge()?; 64]);
    // SAFETY: the region outlives the queue, which no queue pair draws on.
    unsafe {
        refused(srq.post_recv(&mut [RecvWr::new(0, &pieces)]), ErrorKind::TooManySges, &["64"]);
        let failure = srq.post_recv(&mut [RecvWr::new(0, &pieces[..1]); 100]).unwrap_err();
        assert!(
            failure.posted() >= Some(4) && failure.error().kind() == ErrorKind::QueueFull,
            "{failure:?}"
        );
    }
    Ok(())
}

test!(a_queue_pair_draws_on_an_srq_until_its_limit_is_reached, Rc, Srq);
fn a_queue_pair_draws_on_an_srq_until_its_limit_is_reached(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (cq, srq) = (pd.context().create_cq(16)?, pd.create_srq(&SrqOptions::new(8))?);
    let builder = || Qp::builder(&pd, reliable(env), &cq);
    let (a, b) = (builder().build()?, builder().srq(&srq).build()?);
    let rig = Rig::join(&pd, cq, a, b)?;
    assert_eq!(rig.b.caps().recv_depth, 0);
    refused(rig.receive(0, &[rig.to(0, 8)]), ErrorKind::InvalidInput, &["SRQ"]);

    for id in 0..3 {
        // SAFETY: the rig's queue pair is the only one that draws on it, and goes before the region.
        unsafe { srq.post_recv(&mut [RecvWr::new(id, &[rig.to(8 * id as usize, 8)])]) }?;
    }
    srq.arm_limit(2)?;
    assert_eq!(srq.query()?.limit, 2);
    rig.post(
        Way::Classic,
        &mut [SendWr::send(8, &[rig.from(0, 8)]), SendWr::send(9, &[rig.from(8, 8)])],
    )?;
    assert_eq!(rig.successes(Way::Classic)?.map(|entry| entry.id), [0, 1, 8, 9]);
    assert_eq!(rig.target.to_vec(..16)?, pattern(0, 16));
    assert_eq!(pd.context().wait_event(PATIENCE)?, AsyncEvent::SrqLimitReached(srq.id()));
    assert_eq!(srq.query()?.limit, 0);
    refused(srq.close(), ErrorKind::Busy, &["shared receive queue"]);
    Ok(())
}
