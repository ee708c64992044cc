//! Reading completions.

use super::{Rig, Seen, Way};
use crate::capability::Capability::{Infiniband, RdmaCore65};
use crate::fixture::*;
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{Poll, SendWr, Wc};
use rdma_verbs::{Qp, QpAttr, QpState, WcStatus};
use std::time::{Duration, SystemTime};

/// What `read` finds in the next completion. The poll is ended there.
fn peek<T>(rig: &Rig, read: impl Fn(&Poll<'_>) -> T) -> T {
    let mut found = None;
    eventually("a completion arrives", || {
        // SAFETY: `read` calls only readers, and the poll ends with this statement.
        found = unsafe { rig.cq.start_poll() }.unwrap().map(|poll| read(&poll));
        found.is_some()
    });
    found.unwrap()
}

test!(both_ways_read_the_same_fields, Ud, ExtendedCq);
fn both_ways_read_the_same_fields(env: &Env) -> Result {
    let rig = Rig::new(env, Ud::new().service_level(if env.has(Infiniband) { 3 } else { 0 }))?;
    let received = |way| -> Result<Seen> {
        rig.post(Way::Classic, &mut [SendWr::send(1, &[rig.receive_one()?]).with_imm(5)])?;
        Ok(Seen { vendor_err: 0, ..rig.successes::<2>(way)?[0] })
    };
    let classic = received(Way::Classic)?;
    assert_eq!(classic, received(Way::Extended)?);
    if env.has(Infiniband) {
        assert_eq!((classic.slid, classic.service_level), (Some(rig.a.endpoint()?.lid()), Some(3)));
    }
    Ok(())
}

test!(a_failed_completion_has_only_its_id_status_and_queue, Ud, ExtendedCq);
fn a_failed_completion_has_only_its_id_status_and_queue(env: &Env) -> Result {
    for way in Way::BOTH {
        let rig = Rig::new(env, Ud::new())?;
        rig.receive(7, &[rig.to(0, 100)])?;
        rig.b.modify(&QpAttr::to(QpState::ERROR))?;
        let [seen] = rig.take(way)?;
        assert_eq!(
            (seen.id, seen.status, seen.qp_num),
            (7, WcStatus::WR_FLUSH_ERR, rig.b.qp_num())
        );
        assert_eq!((seen.opcode, seen.len, seen.flags, seen.imm), (None, None, None, None));
        assert_eq!((seen.src_qp, seen.slid, seen.service_level), (None, None, None));
    }
    Ok(())
}

test!(a_poll_that_runs_dry_leaves_no_phantoms, Ud, ExtendedCq);
fn a_poll_that_runs_dry_leaves_no_phantoms(env: &Env) -> Result {
    let rig = Rig::on(env, Ud::new(), CqOptions::new(4))?;
    for id in 1..env.size(50, 20) {
        rig.post(Way::Classic, &mut [SendWr::send(id, &[rig.receive_one()?])])?;
        assert_eq!(rig.successes(Way::Extended)?.map(|entry| entry.id), [0, id]);
    }
    rig.take::<0>(Way::Classic).map(drop)
}

test!(a_poll_that_ends_early_loses_nothing_and_has_no_unasked_stamps, Ud, ExtendedCq);
fn a_poll_that_ends_early_loses_nothing_and_has_no_unasked_stamps(env: &Env) -> Result {
    let rig = Rig::new(env, Ud::new())?;
    rig.post(Way::Classic, &mut [SendWr::send(1, &[rig.receive_one()?])])?;
    let (first, raw, stamps) =
        peek(&rig, |poll| (poll.wr_id(), poll.as_raw(), (poll.timestamp(), poll.wall_clock())));
    assert_eq!((raw, stamps), (rig.cq.as_raw(), (None, None)));
    assert_eq!(rig.successes::<1>(Way::Classic)?[0].id, 1 - first);
    Ok(())
}

test!(completions_are_stamped_on_both_clocks, Ud, Timestamps);
fn completions_are_stamped_on_both_clocks(env: &Env) -> Result {
    let (options, has_wall_clock) = (CqOptions::new(16).timestamps(), env.has(RdmaCore65));
    let rig = Rig::on(env, Ud::new(), if has_wall_clock { options.wall_clock() } else { options })?;
    let (before, now, slack) =
        (rig.pd.context().read_clock()?, SystemTime::now(), Duration::from_secs(60));
    rig.post(Way::Classic, &mut [SendWr::send(1, &[rig.receive_one()?])])?;
    for _ in 0..2 {
        let (ticks, time) = peek(&rig, |poll| (poll.timestamp(), poll.wall_clock()));
        assert!((before..=rig.pd.context().read_clock()?).contains(&ticks.unwrap()));
        let is_now = time.map(|time| (now - slack..now + slack).contains(&time));
        assert_eq!(is_now, has_wall_clock.then_some(true), "{time:?}");
    }
    Ok(())
}

test!(threads_that_poll_a_cq_without_a_lock_get_each_completion_once, Rc, ExtendedCq);
fn threads_that_poll_a_cq_without_a_lock_get_each_completion_once(env: &Env) -> Result {
    const COUNT: u64 = 1000;
    let pd = env.open()?.alloc_pd()?;
    let cq = pd.context().create_cq(CqOptions::new(1024).single_threaded())?;
    let builder = || Qp::builder(&pd, reliable(env).recv_depth(COUNT as u32), &cq);
    refused(builder().build(), ErrorKind::InvalidInput, &["single-threaded"]);
    // SAFETY: the queue pairs are used by this thread alone, and not while the others poll.
    let (a, b) = unsafe { (builder().build_unchecked()?, builder().build_unchecked()?) };
    let rig = Rig::join(&pd, cq, a, b)?;
    (0..COUNT).try_for_each(|id| rig.receive(id, &[rig.to(0, 8)]))?;
    rig.b.modify(&QpAttr::to(QpState::ERROR))?;

    let ids = std::sync::Mutex::new(Vec::new());
    let poll = || {
        eventually("all receives are flushed", || {
            while let [wc] = rig.cq.poll(&mut [Wc::default()]).unwrap() {
                ids.lock().unwrap().push(wc.wr_id());
            }
            ids.lock().unwrap().len() >= COUNT as usize
        })
    };
    std::thread::scope(|scope| drop([scope.spawn(poll), scope.spawn(poll)]));
    let mut ids = ids.into_inner()?;
    ids.sort();
    assert_eq!(ids, Vec::from_iter(0..COUNT));
    Ok(())
}
