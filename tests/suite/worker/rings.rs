//! Receive rings.

use crate::capability::Capability;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Message, RecvRing, RingId, RingOptions};

/// Waits for the ring's next message, and gives it to `read`. Requests that end meanwhile must succeed.
pub fn with_message<T>(
    worker: &mut Worker,
    ring: &mut RecvRing,
    read: impl FnOnce(&mut Worker, Message<'_>) -> T,
) -> Result<T> {
    loop {
        if let Some(message) = ring.next(worker)? {
            return Ok(read(worker, message));
        }
        if let Event::Done(done) = worker.wait(PATIENCE)? {
            done.result()?;
        }
    }
}

fn next_bytes(worker: &mut Worker, ring: &mut RecvRing) -> Result<Vec<u8>> {
    Ok(with_message(worker, ring, |_, got| got.result().map(|()| got.data().to_vec()))??)
}

/// Waits until the ring has ended, and returns how its messages did.
fn read_to_end(worker: &mut Worker, ring: &mut RecvRing) -> Result<Vec<bool>> {
    let mut results = Vec::new();
    loop {
        match ring.next(worker) {
            Ok(Some(message)) => results.push(message.is_ok()),
            Ok(None) => drop(worker.wait(PATIENCE)?),
            ended => return Ok(refused(ended, ErrorKind::QpFailed, &["ended"])).map(|_| results),
        }
    }
}

test!(messages_of_every_length_go_round_a_ring_many_times, Reliable);
fn messages_of_every_length_go_round_a_ring_many_times(env: &Env) -> Result {
    for (depth, buf_len) in [(1, 20), (5, 200), (16, 64)] {
        let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env).recv_depth(16))?;
        let mut ring = worker.create_ring(b, RingOptions::new(buf_len).depth(depth))?;
        assert_eq!((ring.id(), worker.recvs_outstanding(b)), (RingId::from(b), depth as usize));
        for round in 0..env.size(100, 20) {
            let (bytes, imm) = (pattern(round, round as usize * 7 % (buf_len + 1)), round as u32);
            let (send, has_imm) = (Op::send(pd.buf_from(&bytes)?), round % 3 == 0);
            worker.post(a, if has_imm { send.with_imm(imm) } else { send }, 0)?;
            with_message(&mut worker, &mut ring, |_, got| {
                assert_eq!(
                    (got.data(), got.len(), got.result()),
                    (&bytes[..], bytes.len(), Ok(()))
                );
                assert_eq!((got.kind(), got.imm()), (OpKind::Recv, has_imm.then_some(imm)));
                assert_eq!((got.qp(), got.sender()), (Some(b), None));
            })?;
            assert!(ring.next(&mut worker)?.is_none());
            assert_eq!(worker.recvs_outstanding(b), depth as usize);
        }
    }
    Ok(())
}

test!(a_message_is_answered_from_where_it_is_read, Reliable);
fn a_message_is_answered_from_where_it_is_read(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::of(env, reliable(env).max_inline(16))?;
    let mut asked = worker.create_ring(b, RingOptions::new(16).depth(4))?;
    let mut answered = worker.create_ring(a, RingOptions::new(16).depth(4))?;
    for round in 0..20 {
        worker.post(a, Op::send_inline(&pattern(round, 16)), 0)?;
        with_message(&mut worker, &mut asked, |worker, question| {
            worker.post(question.qp().unwrap(), Op::send_inline(question.data()), 0)
        })??;
        assert_eq!(next_bytes(&mut worker, &mut answered)?, pattern(round, 16));
    }
    Ok(())
}

test!(a_slow_reader_holds_the_sender_up_and_loses_nothing, Reliable, !Iwarp);
fn a_slow_reader_holds_the_sender_up_and_loses_nothing(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env))?;
    let mut ring = worker.create_ring(b, RingOptions::new(100).depth(4))?;
    worker.post(a, Op::send(pd.buf_from(&[0; 100])?), 0)?;
    let mut all = with_message(&mut worker, &mut ring, |worker, held| -> Result<_> {
        (1..40).try_for_each(|n| {
            worker.post(a, Op::send(pd.buf_from(&[n; 100])?), 0).map_err(rdma_verbs::Error::from)
        })?;
        while worker.recvs_outstanding(b) > 0 {
            worker.wait(PATIENCE)?;
        }
        while worker.wait(MOMENT).is_ok() {}
        assert!(worker.sends_outstanding(a) >= 36);
        Ok(vec![held.data().to_vec()])
    })??;
    for _ in 1..40 {
        all.push(next_bytes(&mut worker, &mut ring)?);
    }
    if reliable(env).transport() != rdma_verbs::Transport::Rc {
        all.sort();
    }
    assert_eq!(all, Vec::from_iter((0..40).map(|n| vec![n; 100])));
    Ok(())
}

test!(a_write_with_an_immediate_value_needs_no_buffer_and_shows_no_old_bytes, Rdma, !Iwarp);
fn a_write_with_an_immediate_value_needs_no_buffer_and_shows_no_old_bytes(env: &Env) -> Result {
    for buf_len in [0, 200] {
        let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env))?;
        let mut ring = worker.create_ring(b, RingOptions::new(buf_len).depth(2))?;
        let far = pd.alloc_region(5000, READ_WRITE)?;
        for len in [0, 8, 100, 5000, 30] {
            worker.post(a, Op::send(pd.buf_from(&pattern(1, buf_len))?), 0)?;
            assert_eq!(next_bytes(&mut worker, &mut ring)?, pattern(1, buf_len));
            worker.post(
                a,
                Op::write(pd.buf_from(&pattern(2, len))?, far.remote()).with_imm(9),
                0,
            )?;
            with_message(&mut worker, &mut ring, |_, got| {
                assert_eq!((got.kind(), got.imm()), (OpKind::RecvWrite, Some(9)));
                assert_eq!((got.len(), got.data()), (len, &[][..]));
            })?;
            assert_same(&far.to_vec(..len)?, &pattern(2, len));
        }
    }
    Ok(())
}

test!(a_ring_on_an_srq_names_each_queue_pair_and_outlives_them, Rc, Srq);
fn a_ring_on_an_srq_names_each_queue_pair_and_outlives_them(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let srq = worker.create_srq(&SrqOptions::new(3))?;
    let mut ring = worker.create_ring(srq, RingOptions::new(40))?;
    let (kept, kept_on) = connect(&mut worker, patient(env), patient(env).srq(srq))?;
    for round in 0..10 {
        let (a, b) = connect(&mut worker, patient(env), patient(env).srq(srq))?;
        for (from, on) in [(a, b), (kept, kept_on), (a, b)] {
            worker.post(from, Op::send_inline(&pattern(round, 40)), 0)?;
            let got =
                with_message(&mut worker, &mut ring, |_, got| (got.qp(), got.data().to_vec()));
            assert_eq!(got?, (Some(on), pattern(round, 40)));
        }
        while worker.sends_outstanding(a) > 0 {
            worker.wait(PATIENCE)?;
        }
        [a, b].into_iter().try_for_each(|qp| worker.close_qp(qp))?;
    }
    worker.close_qp(kept_on)?;
    worker.close_srq(srq)?;
    assert!(read_to_end(&mut worker, &mut ring)?.is_empty());
    Ok(())
}

test!(a_datagram_has_its_sender_if_the_ring_asks, Ud);
fn a_datagram_has_its_sender_if_the_ring_asks(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Ud::new())?;
    let mut asking = worker.create_ring(b, RingOptions::new(100).depth(2).senders())?;
    let mut plain = worker.create_ring(a, RingOptions::new(100).depth(2))?;
    for len in [0, 1, 24, 25, 100] {
        worker.post(a, Op::send(pd.buf_from(&pattern(1, len))?), 0)?;
        with_message(&mut worker, &mut asking, |worker, got| -> Result {
            let sender = got.sender().unwrap();
            assert_eq!(sender.qp_num(), worker.endpoint(a)?.qp_num());
            // On a plain CQ, EFA does not say where a sender is.
            let peer = match env.has(Capability::Efa) {
                true => worker.add_peer(b, &worker.endpoint(a)?)?,
                false => worker.reply_to(&sender)?,
            };
            Ok(worker.post(b, Op::send(pd.buf_from(got.data())?).to(peer), 0)?)
        })??;
        let got =
            with_message(&mut worker, &mut plain, |_, got| (got.sender(), got.data().to_vec()));
        assert_eq!(got?, (None, pattern(1, len)));
    }
    Ok(())
}

test!(a_ring_keeps_its_room_in_the_cq_until_its_queue_is_closed, Rdma);
fn a_ring_keeps_its_room_in_the_cq_until_its_queue_is_closed(env: &Env) -> Result {
    let worker = worker_on(env, &env.open()?.alloc_pd()?, 64)?;
    let Pair { mut worker, pd, a, b } = Pair::within(worker, reliable(env))?;
    let (c, d) = connect(&mut worker, reliable(env), reliable(env))?;
    let region = pd.alloc_region(8, READ_WRITE)?;
    let room = |worker: &mut Worker| -> Result<usize> {
        while worker.post(c, Op::write(&region, region.remote()), 0).is_ok() {}
        let count = worker.sends_outstanding(c);
        worker.success_list(count).map(|_| count)
    };
    let whole = room(&mut worker)?;
    let ring = worker.create_ring(b, RingOptions::new(8).depth(40))?;
    assert_eq!(room(&mut worker)?, whole - 40);
    let too_deep = RingOptions::new(8).depth(whole as u32 - 39);
    refused(worker.create_ring(d, too_deep), ErrorKind::OutOfMemory, &["CQ entries"]);
    drop(ring);
    assert_eq!(room(&mut worker)?, whole - 40);
    [a, b].into_iter().try_for_each(|qp| worker.close_qp(qp))?;
    assert!(matches!(worker.poll()?, Some(Event::Messages(id)) if id == b.into()));
    assert_eq!(room(&mut worker)?, whole);
    Ok(())
}

test!(a_ring_finds_room_while_a_closed_queues_reports_are_unread, Reliable);
fn a_ring_finds_room_while_a_closed_queues_reports_are_unread(env: &Env) -> Result {
    let (mut worker, spec) = (worker(env)?, reliable(env).send_depth(1).recv_depth(16));
    let old = worker.create_qp(spec.clone())?;
    for _ in 0..16 {
        worker.recv(old, worker.pd().alloc_buf(8)?, 0)?;
    }
    worker.close_qp(old)?;
    let new = worker.create_qp(spec)?;
    worker.create_ring(new, RingOptions::new(8))?;
    assert_eq!((worker.recvs_outstanding(new), worker.report_list(16)?.len()), (16, 16));
    Ok(())
}

test!(a_ring_is_refused_with_the_reason, Reliable);
fn a_ring_is_refused_with_the_reason(env: &Env) -> Result {
    use ErrorKind::*;
    let Pair { worker: mut own, pd, a, b } = Pair::of(env, reliable(env).recv_depth(8))?;
    own.recv(a, pd.alloc_buf(8)?, 0)?;
    refused(own.create_ring(a, RingOptions::new(8)), Busy, &["no receives"]);
    for depth in [0, 9] {
        refused(own.create_ring(b, RingOptions::new(8).depth(depth)), InvalidInput, &["depth"]);
    }
    refused(own.create_ring(b, RingOptions::new(usize::MAX)), InvalidInput, &["1 GiB"]);
    let mut ring = own.create_ring(b, RingOptions::new(8))?;
    refused(own.create_ring(b, RingOptions::new(8)), InvalidState, &["its ring"]);
    refused(own.recv(b, pd.alloc_buf(8)?, 0), InvalidState, &["its ring"]);
    let mut other = worker(env)?;
    refused(ring.next(&mut other), UnknownId, &["another Worker"]);
    refused(other.create_ring(b, RingOptions::new(8)), UnknownId, &[]);
    Ok(())
}

test!(messages_that_arrived_before_a_close_are_still_read, Reliable);
fn messages_that_arrived_before_a_close_are_still_read(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, reliable(env))?;
    let mut ring = far.create_ring(b, RingOptions::new(8).depth(8))?;
    (0..5).try_for_each(|_| near.post(a, Op::send_inline(b"late"), 0))?;
    near.success_list(5)?;
    far.close_qp(b)?;
    assert_eq!(read_to_end(&mut far, &mut ring)?, [true; 5]);
    Ok(())
}

test!(a_message_outlives_its_worker, Reliable);
fn a_message_outlives_its_worker(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::new(env)?;
    let mut ring = worker.create_ring(b, RingOptions::new(8))?;
    worker.post(a, Op::send_inline(b"kept"), 0)?;
    while !matches!(worker.wait(PATIENCE)?, Event::Messages(_)) {}
    let message = ring.next(&mut worker)?.unwrap();
    worker.close()?;
    std::thread::scope(|scope| drop(scope.spawn(|| assert_eq!(message.data(), b"kept"))));
    Ok(())
}

test!(a_message_that_is_too_long_fails_and_ends_the_ring, Rc);
fn a_message_that_is_too_long_fails_and_ends_the_ring(env: &Env) -> Result {
    for (buf_len, len) in [(0, 1), (10, 11), (10, 65), (100, 101)] {
        let Pair { mut worker, pd, a, b } = Pair::new(env)?;
        let mut ring = worker.create_ring(b, RingOptions::new(buf_len).depth(4))?;
        worker.post(a, Op::send(pd.buf_from(&pattern(1, len))?), 0)?;
        // Soft-RoCE flushes the receive that it could not fill.
        let results = read_to_end(&mut worker, &mut ring)?;
        assert!(results == [false] || results.is_empty() && !env.has(Capability::Sim));
        assert!(worker.qp_error(b).is_some());
    }
    Ok(())
}

test!(a_stream_of_reports_does_not_hide_a_rings_event, Sim, Rdma);
fn a_stream_of_reports_does_not_hide_a_rings_event(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.stepped())?;
    let worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 1024)?;
    let Pair { mut worker, pd, a, b } = Pair::within(worker, reliable(env))?;
    let (_ring, region) =
        (worker.create_ring(b, RingOptions::new(8))?, pd.alloc_region(8, READ_WRITE)?);
    let (closed, _) = connect(&mut worker, reliable(env), reliable(env))?;
    let _ended = worker.create_ring(closed, RingOptions::new(8))?;
    let hears_of = |worker: &mut Worker, queue: QpId| {
        (0..10).any(|_| {
            worker.post(a, Op::write(&region, region.remote()), 0).unwrap();
            worker.flush();
            nic.step();
            matches!(worker.poll().unwrap(), Some(Event::Messages(id)) if id == queue.into())
        })
    };
    worker.close_qp(closed)?;
    assert!(hears_of(&mut worker, closed));
    worker.post(a, Op::send_inline(b"x"), 0)?;
    assert!(hears_of(&mut worker, b));
    Ok(())
}
