//! Shared receive queues in a worker.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::AsyncEvent;
use rdma_verbs::prelude::*;

/// A sender, and a receiver that draws on the SRQ.
type Connection = (QpId, QpId);

/// A worker with an SRQ, and `count` connections.
fn fed(env: &Env, options: SrqOptions, count: usize) -> Result<(Worker, SrqId, Vec<Connection>)> {
    let mut worker = worker(env)?;
    let srq = worker.create_srq(&options)?;
    let pair = |_| connect(&mut worker, patient(env), patient(env).srq(srq));
    let pairs = (0..count).map(pair).collect::<Result<_, _>>()?;
    Ok((worker, srq, pairs))
}

test!(an_srq_that_feeds_several_queues_gives_each_message_its_own_buffer, Rc, Srq);
fn an_srq_that_feeds_several_queues_gives_each_message_its_own_buffer(env: &Env) -> Result {
    let (mut worker, srq, pairs) = fed(env, SrqOptions::new(16), 4)?;
    let pd = worker.pd().clone();
    // Long and short messages on different connections overtake each other.
    let message = |number: u32| pattern(number.into(), [40_000, 3, 9000][number as usize % 3]);
    for _ in 0..env.size(4, 2) {
        let mut addresses = Vec::new();
        for tag in 0..16 {
            let buf = pd.alloc_buf(40_000)?;
            addresses.push(buf.as_ptr());
            worker.recv(srq, buf, tag)?;
        }
        assert_eq!(worker.recvs_outstanding(srq), 16);
        refused(worker.recv(srq, pd.alloc_buf(1)?, 0), ErrorKind::QueueFull, &["retry"]);
        for (number, &(a, _)) in (0..16).zip(pairs.iter().cycle()) {
            worker.post(a, Op::send(pd.buf_from(&message(number))?).with_imm(number), 100)?;
        }
        for (done, address) in worker.success_list(32)?.iter().zip(addresses) {
            let number = done.imm().unwrap();
            assert_eq!(
                (done.data().as_ptr(), done.qp()),
                (address, Some(pairs[number as usize % 4].1))
            );
            assert_same(done.data(), &message(number));
        }
    }
    Ok(())
}

test!(a_buffer_of_no_bytes_takes_none_and_spares_its_neighbours, Rc, Srq);
fn a_buffer_of_no_bytes_takes_none_and_spares_its_neighbours(env: &Env) -> Result {
    let (mut worker, srq, pairs) = fed(env, SrqOptions::new(2).sge(2), 1)?;
    let (pd, sender, message) = (worker.pd().clone(), pairs[0].0, pattern(0, 200));
    // In a new domain, the two follow each other in one pool.
    let (empty, neighbour) = (pd.alloc_buf(0)?, pd.alloc_buf(64)?);
    worker.recv(srq, [empty, pd.alloc_buf(200)?], 0)?;
    worker.post(sender, Op::send(pd.buf_from(&message)?), 1)?;
    let [received, _] = worker.successes()?;
    assert_eq!(*neighbour, [0; 64]);
    let mut bufs = received.into_bufs();
    let empty = bufs.next().unwrap();
    assert_eq!((empty.len(), &*bufs.next().unwrap()), (0, &*message));

    // Alone, it is right for a message of no bytes, and too short for any other.
    worker.recv(srq, empty, 0)?;
    worker.post(sender, Op::send_inline(b""), 1)?;
    let [received, _] = worker.successes()?;
    worker.recv(srq, received.into_bufs(), 0)?;
    worker.post(sender, Op::send(pd.buf_from(&message)?), 1)?;
    assert!(worker.reports::<2>()?.iter().all(|done| !done.is_ok()));
    assert_eq!(*neighbour, [0; 64]);
    Ok(())
}

test!(an_srq_scatters, Rc, Srq);
fn an_srq_scatters(env: &Env) -> Result {
    let (mut worker, srq, pairs) = fed(env, SrqOptions::new(2).sge(2), 1)?;
    let pd = worker.pd().clone();
    let three = [pd.alloc_buf(1)?, pd.alloc_buf(1)?, pd.alloc_buf(1)?];
    refused(worker.recv(srq, three, 0), ErrorKind::TooManySges, &["3", "2"]);
    worker.recv(srq, [pd.alloc_buf(2)?, pd.alloc_buf(9)?], 0)?;
    worker.post(pairs[0].0, Op::send_inline(b"hello"), 1)?;
    let [received, _] = worker.successes()?;
    assert_eq!(
        received.into_bufs().map(|buf| buf.to_vec()).collect::<Vec<_>>(),
        [&b"he"[..], b"llo"]
    );
    Ok(())
}

test!(an_srq_outlives_its_queues_and_then_flushes_its_receives, Rc, Srq);
fn an_srq_outlives_its_queues_and_then_flushes_its_receives(env: &Env) -> Result {
    let (mut worker, srq, pairs) = fed(env, SrqOptions::new(4), 2)?;
    let pd = worker.pd().clone();
    for tag in 0..4 {
        worker.recv(srq, pd.alloc_buf(8)?, tag)?;
    }
    refused(worker.recv(pairs[0].1, pd.alloc_buf(8)?, 9), ErrorKind::InvalidInput, &["SRQ"]);
    refused(worker.close_srq(srq), ErrorKind::Busy, &["2 queue pairs"]);

    worker.close_qp(pairs[0].1)?;
    worker.stays_quiet()?;
    worker.post(pairs[1].0, Op::send_inline(b"still"), 9)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"still");

    worker.close_qp(pairs[1].1)?;
    worker.close_srq(srq)?;
    for (tag, done) in (1..).zip(worker.report_list(3)?) {
        assert!(done.result().is_err_and(|failure| failure.is_flushed()));
        assert_eq!((done.tag(), done.qp(), done.into_buf().is_some()), (tag, None, true));
    }
    for result in [
        worker.recv(srq, pd.alloc_buf(8)?, 0).map_err(Into::into),
        worker.create_qp(reliable(env).srq(srq)).map(drop),
        worker.arm_srq_limit(srq, 1),
        worker.srq_as_raw(srq).map(drop),
        worker.close_srq(srq),
    ] {
        refused(result, ErrorKind::UnknownId, &[]);
    }
    Ok(())
}

test!(a_failed_queue_does_not_take_its_srq_down, Rc, Srq);
fn a_failed_queue_does_not_take_its_srq_down(env: &Env) -> Result {
    let (mut worker, srq, pairs) = fed(env, SrqOptions::new(4), 2)?;
    let pd = worker.pd().clone();
    worker.recv(srq, pd.alloc_buf(8)?, 0)?;
    worker.post(pairs[0].0, Op::send(pd.alloc_buf(100)?), 1)?;
    let [received, sent] = worker.reports()?;
    assert_eq!((received.is_ok(), sent.is_ok(), received.qp()), (false, false, Some(pairs[0].1)));
    assert!(worker.qp_error(pairs[0].1).is_some() && worker.qp_error(pairs[1].1).is_none());

    worker.recv(srq, pd.alloc_buf(8)?, 0)?;
    worker.post(pairs[1].0, Op::send_inline(b"fine"), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"fine");
    Ok(())
}

test!(events_lead_back_to_the_workers_ids, Rc, Srq);
fn events_lead_back_to_the_workers_ids(env: &Env) -> Result {
    let (mut worker, srq, pairs) = fed(env, SrqOptions::new(8), 1)?;
    let (pd, (a, b)) = (worker.pd().clone(), pairs[0]);
    assert!(!worker.srq_as_raw(srq)?.is_null());
    for tag in 0..4 {
        worker.recv(srq, pd.alloc_buf(8)?, tag)?;
    }
    worker.arm_srq_limit(srq, 3)?;
    for tag in 4..6 {
        worker.post(a, Op::send_inline(b"x"), tag)?;
    }
    worker.success_list(4)?;
    let event = pd.context().wait_event(PATIENCE)?;
    let AsyncEvent::SrqLimitReached(object) = event else { panic!("{event:?}") };
    assert_eq!((worker.find_srq(object), worker.find_qp(object)), (Some(srq), None));

    worker.post(a, Op::send(pd.alloc_buf(100)?), 6)?;
    worker.reports::<2>()?;
    let object = loop {
        if let AsyncEvent::LastWqeReached(object) = pd.context().wait_event(PATIENCE)? {
            break object;
        }
    };
    assert_eq!((worker.find_qp(object), worker.find_srq(object)), (Some(b), None));
    Ok(())
}

test!(datagram_queues_share_an_srq_that_is_made_for_them, Ud, Rc, Srq);
fn datagram_queues_share_an_srq_that_is_made_for_them(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (pd, ud) = (worker.pd().clone(), on_port(env, Ud::new()));
    let plain = worker.create_srq(&SrqOptions::new(2))?;
    let srq = worker.create_srq(&SrqOptions::new(2).for_ud())?;
    refused(worker.create_qp(ud.clone().srq(plain)), ErrorKind::InvalidInput, &["for_ud"]);
    refused(worker.create_qp(reliable(env).srq(srq)), ErrorKind::InvalidInput, &["for_ud"]);

    for _ in 0..2 {
        let (a, b) = connect(&mut worker, ud.clone(), ud.clone().srq(srq))?;
        worker.recv(srq, pd.alloc_buf(5)?, 0)?;
        worker.post(a, Op::send_inline(b"hello"), 1)?;
        let [received, _] = worker.successes()?;
        assert_eq!((received.data(), received.qp()), (&b"hello"[..], Some(b)));
        assert_eq!(received.sender().unwrap().qp_num(), worker.endpoint(a)?.qp_num());
    }
    Ok(())
}

test!(closing_a_worker_returns_the_buffers_of_its_srq, Rc, Srq);
fn closing_a_worker_returns_the_buffers_of_its_srq(env: &Env) -> Result {
    let (mut worker, srq, _) = fed(env, SrqOptions::new(4), 2)?;
    let pool = worker.pd().alloc_pool(4, 8)?;
    while let Some(buf) = pool.get() {
        worker.recv(srq, buf, 0)?;
    }
    worker.close()?;
    assert_eq!(pool.available(), 4);
    Ok(())
}

test!(a_device_without_srqs_says_so, !Srq);
fn a_device_without_srqs_says_so(env: &Env) -> Result {
    let result = worker(env)?.create_srq(&SrqOptions::new(4));
    refused(result, ErrorKind::Unsupported, &["shared receive queues"]);
    Ok(())
}
