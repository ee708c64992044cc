//! Closing a queue pair that is on an SRQ.

use crate::fixture::*;
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::AsyncEvent;
use rdma_verbs::prelude::*;
use std::time::{Duration, Instant};

/// A queue pair of `server` on `srq`, and one of `client` that is connected to it.
fn connection(
    env: &Env,
    server: &mut Worker,
    srq: SrqId,
    client: &mut Worker,
) -> Result<[QpId; 2]> {
    let (near, far) = (server.create_qp(reliable(env).srq(srq))?, client.create_qp(reliable(env))?);
    server.connect(near, &client.endpoint(far)?)?;
    client.connect(far, &server.endpoint(near)?)?;
    Ok([near, far])
}

test!(a_message_that_was_acknowledged_survives_the_close, Sim, Rc, Srq, !Memcheck);
fn a_message_that_was_acknowledged_survives_the_close(env: &Env) -> Result {
    let (nic, far_nic) = (env.sim(), env.another_sim(|nic| nic)?);
    let mut server = worker(env)?;
    let mut client = worker_on(env, &Context::open(far_nic.name())?.alloc_pd()?, 64)?;
    let srq = server.create_srq(&SrqOptions::new(64))?;
    // A close waits for 100 ms, so a round counts only if a busy machine has not taken that long.
    for _ in 0..64 {
        let [near, far] = connection(env, &mut server, srq, &mut client)?;
        server.recv(srq, server.pd().alloc_buf(256)?, 0)?;
        nic.hold_completions();
        client.post(far, Op::send(client.pd().buf_from(&pattern(1, 100))?), 0)?;
        client.successes::<1>()?;

        let started = Instant::now();
        let late_by = std::thread::scope(|scope| {
            let release = scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(10));
                nic.release_completions();
                started.elapsed()
            });
            server.close_qp(near).map(|()| release.join().unwrap())
        })?;
        let report = server.poll()?.and_then(Event::into_done);
        if late_by < Duration::from_millis(80) {
            let done = report.expect("the message was lost");
            assert_eq!((done.data(), done.qp()), (&pattern(1, 100)[..], Some(near)));
            return Ok(());
        }
    }
    anyhow::bail!("the machine is too busy to release a completion within 80 ms")
}

test!(a_close_leaves_the_other_events_to_the_program, Sim, Rc, Srq);
fn a_close_leaves_the_other_events_to_the_program(env: &Env) -> Result {
    let (nic, mut server, mut client) = (env.sim(), worker(env)?, worker(env)?);
    let (ctx, srq) = (server.context().clone(), server.create_srq(&SrqOptions::new(4))?);
    let [closed, _] = connection(env, &mut server, srq, &mut client)?;
    let failed = server.create_qp(reliable(env))?;
    let number = server.endpoint(failed)?.qp_num();
    nic.set_port_up(1, false);
    nic.fail_qp(number);
    nic.set_port_up(1, true);
    server.close_qp(closed)?;
    nic.set_gid(1, 0, None);

    let mut events = Vec::new();
    while readable(&ctx, Duration::ZERO) {
        events.push(ctx.poll_event()?.expect("the descriptor is readable"));
    }
    use AsyncEvent::{GidChanged, PortActive, PortDown, QpFatal};
    let [PortDown(1), QpFatal(object), PortActive(1), GidChanged(1)] = events[..] else {
        panic!("{events:?}")
    };
    assert_eq!((server.find_qp(object), ctx.poll_event()?), (Some(failed), None));
    Ok(())
}

test!(a_close_wakes_a_thread_that_waits_for_the_event_that_it_read, Sim, Rc, Srq);
fn a_close_wakes_a_thread_that_waits_for_the_event_that_it_read(env: &Env) -> Result {
    let (mut server, mut client) = (worker(env)?, worker(env)?);
    let (ctx, srq) = (server.context().clone(), server.create_srq(&SrqOptions::new(4))?);
    for round in 0..env.size(20, 4) {
        let [qp, _] = connection(env, &mut server, srq, &mut client)?;
        let is_of_port =
            |event: &_| matches!(event, AsyncEvent::PortDown(1) | AsyncEvent::PortActive(1));
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| {
                let events = std::iter::repeat_with(|| ctx.wait_event(PATIENCE).unwrap());
                events.filter(is_of_port).take(2).collect::<Vec<_>>()
            });
            [false, true].into_iter().for_each(|up| env.sim().set_port_up(1, up));
            server.close_qp(qp).unwrap();
            let expected = [AsyncEvent::PortDown(1), AsyncEvent::PortActive(1)];
            assert_eq!(waiter.join().unwrap(), expected, "round {round}");
        });
    }
    Ok(())
}

test!(an_srq_can_be_topped_up_however_many_messages_are_cut, Rxe, Rc, Srq; slow());
fn an_srq_can_be_topped_up_however_many_messages_are_cut(env: &Env) -> Result {
    const DEPTH: u32 = 2;
    const LEN: usize = 1 << 20;
    // The receives that rxe keeps come to outnumber the entries of this CQ.
    const ENTRIES: u32 = 15;
    let pd = env.open()?.alloc_pd()?;
    let (mut server, mut client) = (worker_on(env, &pd, ENTRIES)?, worker(env)?);
    let (srq, pool) = (server.create_srq(&SrqOptions::new(DEPTH))?, pd.alloc_pool(32, LEN)?);
    let [_, bystander] = connection(env, &mut server, srq, &mut client)?;
    let message = region_of(client.pd(), &pattern(1, LEN), Access::empty())?;

    let (mut posted, mut reported, mut cut) = (0, 0, 0);
    let mut starts = std::collections::VecDeque::new();
    let mut top_up = |server: &mut Worker, starts: &mut std::collections::VecDeque<_>| loop {
        let mut buf = pool.get().expect("rxe keeps one receive for each cut message");
        buf[0] = 0;
        let start = buf.as_ptr();
        match server.recv(srq, buf, posted) {
            Ok(()) => starts.push_back(start),
            Err(refusal) => return refusal.kind(),
        }
        posted += 1;
    };
    for _ in 0..100 {
        assert_eq!(top_up(&mut server, &mut starts), ErrorKind::QueueFull, "after {cut} cuts");
        let [near, far] = connection(env, &mut server, srq, &mut client)?;
        client.post(far, Op::send(&message), 0)?;
        client.flush();
        let start = starts.pop_front().expect("the SRQ has run dry");
        // SAFETY: the pool keeps the byte mapped, and no reference to it exists.
        eventually("the message starts to arrive", || unsafe { start.read_volatile() } != 0);
        server.close_qp(near)?;
        client.close_qp(far)?;
        client.report()?;
        match server.poll()? {
            Some(_) => reported += 1,
            None => cut += 1,
        }
        if cut == ENTRIES + 3 {
            break;
        }
    }
    assert_eq!(cut, ENTRIES + 3, "too few messages were cut short");

    top_up(&mut server, &mut starts);
    for _ in 0..DEPTH {
        client.post(bystander, Op::send_inline(b"anyone there?"), 0)?;
        client.successes::<1>()?;
        assert_eq!(server.report()?.data(), b"anyone there?");
    }
    let left = posted as usize - reported - DEPTH as usize;
    assert_eq!(pool.available(), pool.count() - left);
    drop(server);
    assert_eq!(pool.available(), pool.count());
    Ok(())
}

test!(closes_that_cut_no_message_do_not_make_an_srq_grow, Rc, Srq);
fn closes_that_cut_no_message_do_not_make_an_srq_grow(env: &Env) -> Result {
    const DEPTH: usize = 16;
    let (mut server, mut client) = (worker(env)?, worker(env)?);
    let srq = server.create_srq(&SrqOptions::new(DEPTH as u32))?;
    let allowance = usize::from(env.has(crate::capability::Capability::Rxe));
    for _ in 0..env.size(20, 3) {
        while server.recv(srq, server.pd().alloc_buf(8)?, 0).is_ok() {}
        assert!((DEPTH..=DEPTH + allowance).contains(&server.recvs_outstanding(srq)));
        let [near, far] = connection(env, &mut server, srq, &mut client)?;
        client.post(far, Op::send_inline(b"x"), 0)?;
        client.successes::<1>()?;
        server.successes::<1>()?;
        server.close_qp(near)?;
    }
    Ok(())
}
