//! Closing and dropping, with requests outstanding.

use crate::capability::Capability::Sim;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;

test!(closing_a_queue_reports_each_of_its_requests_as_flushed, Reliable);
fn closing_a_queue_reports_each_of_its_requests_as_flushed(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, patient(env))?;
    let pool = pd.alloc_pool(12, 64)?;
    for tag in 0..12 {
        let mut buf = pool.get().unwrap();
        buf.set(&pattern(tag, 64))?;
        match tag {
            0..4 => worker.recv(a, buf, tag)?,
            _ => worker.post(a, Op::send(buf), tag)?,
        }
        // The last four are still staged at the close.
        if tag == 7 {
            worker.stays_quiet()?;
        }
    }
    worker.close_qp(a)?;
    assert_eq!(pool.available(), 0);

    for (tag, done) in (0..).zip(worker.report_list(12)?) {
        let kind = if tag < 4 { OpKind::Recv } else { OpKind::Send };
        assert_eq!((done.tag(), done.kind(), done.qp()), (tag, kind, Some(a)));
        let failure = done.result().unwrap_err();
        assert_eq!((failure.is_flushed(), failure.cause()), (true, None), "{failure}");
        assert_eq!(*done.into_buf().unwrap(), pattern(tag, 64));
    }
    assert_eq!(pool.available(), 12);
    worker.stays_quiet()
}

test!(closing_keeps_the_successes_that_were_not_polled_yet, Rc);
fn closing_keeps_the_successes_that_were_not_polled_yet(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, reliable(env))?;
    for tag in 0..5 {
        far.recv(b, far.pd().alloc_buf(8)?, tag)?;
        near.post(a, Op::send(near.pd().buf_from(&pattern(tag, 8))?), tag)?;
    }
    // rxe acknowledges a send before it completes the receive, but not a later request.
    let marker = far.pd().alloc_region(8, READ_WRITE)?;
    near.post(a, Op::read(near.pd().alloc_buf(8)?, marker.remote()), 5)?;
    near.success_list(6)?;

    far.close_qp(b)?;
    for done in far.success_list(5)? {
        assert_eq!(done.data(), pattern(done.tag(), 8));
    }
    far.stays_quiet()
}

test!(closing_one_queue_leaves_the_others_at_work, Reliable);
fn closing_one_queue_leaves_the_others_at_work(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env))?;
    let (c, d) = connect(&mut worker, patient(env), patient(env))?;
    worker.post(a, Op::send(pd.buf_from(b"cut off")?), 0)?;
    worker.post(c, Op::send(pd.buf_from(b"kept")?), 1)?;
    worker.close_qp(a)?;
    worker.close_qp(b)?;
    worker.recv(d, pd.alloc_buf(8)?, 2)?;

    let [cut_off, sent, received] = worker.reports()?;
    assert_eq!((cut_off.is_ok(), sent.is_ok(), received.data()), (false, true, &b"kept"[..]));
    Ok(())
}

test!(a_queue_can_be_closed_and_replaced_inside_the_poll_loop, Reliable);
fn a_queue_can_be_closed_and_replaced_inside_the_poll_loop(env: &Env) -> Result {
    const BATCH: u64 = 8;
    let mut worker = worker(env)?;
    let (pd, rounds) = (worker.pd().clone(), env.size(20, 4));
    let (mut seen, mut open, mut round) = (Vec::new(), None, 0);
    loop {
        if let Some((a, b)) = open.take() {
            worker.close_qp(a)?;
            worker.close_qp(b)?;
        }
        if round == rounds {
            break;
        }
        // The new queue pairs may get the numbers of the old, whose reports are still to come.
        let (a, b) = connect(&mut worker, reliable(env), reliable(env))?;
        for tag in (round * 2 * BATCH..).step_by(2).take(BATCH as usize) {
            worker.recv(b, pd.alloc_buf(8)?, tag)?;
            worker.post(a, Op::send(pd.buf_from(b"busy")?), tag + 1)?;
        }
        (open, round) = (Some((a, b)), round + 1);
        loop {
            let done = worker.report()?;
            seen.push(done.tag());
            if [Some(a), Some(b)].contains(&done.qp()) {
                break;
            }
        }
    }
    seen.extend(tags(&worker.report_list((rounds * 2 * BATCH) as usize - seen.len())?));
    seen.sort();
    assert_eq!(seen, Vec::from_iter(0..rounds * 2 * BATCH));
    worker.stays_quiet()
}

test!(a_closed_id_is_unknown_even_when_its_place_is_reused, Ud);
fn a_closed_id_is_unknown_even_when_its_place_is_reused(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let old = worker.create_qp(on_port(env, Ud::new()))?;
    worker.close_qp(old)?;
    let new = worker.create_qp(on_port(env, Ud::new()))?;
    assert_ne!(old, new);
    assert_unknown(&mut worker, old, new)
}

test!(an_id_is_unknown_in_another_worker, Ud);
fn an_id_is_unknown_in_another_worker(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (mut one, mut other) = (worker_on(env, &pd, 64)?, worker_on(env, &pd, 64)?);
    let foreign = one.create_qp(on_port(env, Ud::new()))?;
    let own = other.create_qp(on_port(env, Ud::new()))?;
    assert_unknown(&mut other, foreign, own)?;

    let endpoint = one.endpoint(foreign)?;
    let (peer, _) = (one.add_peer(foreign, &endpoint)?, other.add_peer(own, &endpoint)?);
    refused(other.post(own, Op::send_inline(b"").to(peer), 0), ErrorKind::UnknownId, &["peer"]);
    refused(other.remove_peer(peer), ErrorKind::UnknownId, &["peer"]);
    Ok(())
}

/// Tries `id` in every method that takes one.
fn assert_unknown(worker: &mut Worker, id: QpId, known: QpId) -> Result {
    let (pd, endpoint) = (worker.pd().clone(), worker.endpoint(known)?);
    let results = [
        worker.post(id, Op::send(pd.alloc_buf(1)?), 0).map_err(Into::into),
        worker.recv(id, pd.alloc_buf(1)?, 0).map_err(Into::into),
        worker.endpoint(id).map(drop),
        worker.connect(id, &endpoint),
        worker.add_peer(id, &endpoint).map(drop),
        worker.qp_caps(id).map(drop),
        worker.query_qp(id).map(drop),
        worker.qp_as_raw(id).map(drop),
        worker.close_qp(id),
    ];
    for result in results {
        refused(result, ErrorKind::UnknownId, &["closed", "another Worker"]);
    }
    assert_eq!((worker.sends_outstanding(id), worker.recvs_outstanding(id)), (0, 0));
    assert!(worker.qp_error(id).is_none());
    assert!(worker.has_room(id), "a loop that waits for room would never end");
    worker.stays_quiet()
}

test!(closing_a_busy_worker_returns_its_buffers_and_frees_everything, Reliable);
fn closing_a_busy_worker_returns_its_buffers_and_frees_everything(env: &Env) -> Result {
    let (worker, pool, region) = busy(env)?;
    let (pd, ctx) = (worker.pd().clone(), worker.context().clone());
    worker.close()?;
    assert_eq!(pool.available(), pool.count());
    pool.close()?;
    region.close()?;
    pd.close()?;
    Ok(ctx.close()?)
}

test!(a_busy_worker_and_its_parts_drop_in_any_order, Reliable);
fn a_busy_worker_and_its_parts_drop_in_any_order(env: &Env) -> Result {
    let descriptors = || std::fs::read_dir("/proc/self/fd").map(Iterator::count);
    drop(busy(env)?);
    let before = descriptors()?;
    for mut order in (0..24).step_by(env.size(1, 5)) {
        let (worker, pool, region) = busy(env)?;
        let roots = (worker.context().clone(), worker.pd().clone());
        let mut parts: Vec<Box<dyn Send>> =
            vec![Box::new(worker), Box::new(pool), Box::new(region), Box::new(roots)];
        for left in (1..=parts.len()).rev() {
            drop(parts.remove(order % left));
            order /= left;
        }
        // The context is closed last, so one that is still open shows any leak.
        if env.has(Sim) {
            assert_eq!(env.sim().live_objects(), []);
        } else {
            assert_eq!(descriptors()?, before);
        }
    }
    Ok(())
}

test!(a_panic_that_drops_a_busy_worker_returns_its_buffers, Reliable);
fn a_panic_that_drops_a_busy_worker_returns_its_buffers(env: &Env) -> Result {
    let (worker, pool, region) = busy(env)?;
    let thread = std::thread::spawn(move || {
        let _held = worker;
        std::panic::resume_unwind(Box::new("on purpose"));
    });
    assert!(thread.join().is_err());
    assert_eq!(pool.available(), pool.count());
    Ok(region.close()?)
}

test!(a_forgotten_worker_keeps_its_buffers_and_regions_for_ever, Reliable; leaks());
fn a_forgotten_worker_keeps_its_buffers_and_regions_for_ever(env: &Env) -> Result {
    let (worker, pool, region) = busy(env)?;
    std::mem::forget(worker);
    assert!(pool.get().is_none());
    refused(pool.close(), ErrorKind::Busy, &["pool"]);
    refused(region.close(), ErrorKind::Busy, &["region"]);
    Ok(())
}

/// A worker whose requests, posted and staged, hold all of a pool and a region.
fn busy(env: &Env) -> Result<(Worker, BufPool, Region)> {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, patient(env))?;
    let (pool, region) = (pd.alloc_pool(3, 64)?, pd.alloc_region(64, Access::empty())?);
    worker.recv(a, pool.get().unwrap(), 0)?;
    worker.post(a, Op::send(pool.get().unwrap()), 1)?;
    worker.post(a, Op::send(&region), 2)?;
    worker.flush();
    worker.post(a, Op::send((pool.get().unwrap(), &region)), 3)?;
    Ok((worker, pool, region))
}
