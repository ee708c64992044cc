//! Sends and receives.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::Bufs;
use rdma_verbs::prelude::*;

test!(both_sides_report_a_send, Reliable);
fn both_sides_report_a_send(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    worker.recv(b, pd.alloc_buf(64)?, 0)?;
    worker.post(a, Op::send(pd.buf_from(b"hello")?), u64::MAX)?;
    assert_eq!((worker.sends_outstanding(a), worker.recvs_outstanding(b)), (1, 1));

    let [received, sent] = worker.successes()?;
    assert_eq!((received.tag(), received.kind(), received.qp()), (0, OpKind::Recv, Some(b)));
    assert_eq!((received.data(), received.len(), received.imm()), (&b"hello"[..], 5, None));
    assert_eq!((sent.tag(), sent.kind(), sent.qp()), (u64::MAX, OpKind::Send, Some(a)));
    assert_eq!((sent.data(), sent.len(), sent.timestamp()), (&b"hello"[..], 5, None));
    assert_eq!(received.into_buf().map(|buf| buf.capacity()), Some(64));
    assert_eq!((worker.sends_outstanding(a), worker.recvs_outstanding(b)), (0, 0));
    worker.stays_quiet()
}

test!(messages_of_every_size_arrive_whole, Reliable);
fn messages_of_every_size_arrive_whole(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let longest = (worker.qp_caps(a)?.max_send_len as usize).min(1 << 20);
    // Either side of what fits a completion, a packet and a cached buffer.
    let sizes = [0, 1, 31, 32, 33, 64, 65, 1023, 1025, 4095, 4096, 4097, 65_536, 65_537, longest];
    for len in sizes.into_iter().filter(|&len| len <= longest) {
        let message = pattern(len as u64, len);
        worker.recv(b, pd.alloc_buf(len)?, 0)?;
        worker.post(a, Op::send(pd.buf_from(&message)?), 1)?;
        let [received, sent] = worker.successes()?;
        assert_same(received.data(), &message);
        assert_eq!((received.len(), sent.len()), (len, len));
    }
    Ok(())
}

test!(an_immediate_value_keeps_its_byte_order, Reliable);
fn an_immediate_value_keeps_its_byte_order(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    for (imm, message) in [(0x0102_0304, &b"text"[..]), (0, b"zero"), (u32::MAX, b"")] {
        worker.recv(b, pd.alloc_buf(8)?, 0)?;
        worker.post(a, Op::send(pd.buf_from(message)?).with_imm(imm), 1)?;
        let [received, sent] = worker.successes()?;
        assert_eq!((received.imm(), received.data(), sent.imm()), (Some(imm), message, None));
    }
    Ok(())
}

test!(inline_bytes_are_copied_at_the_post, Reliable);
fn inline_bytes_are_copied_at_the_post(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    for len in 0..=worker.qp_caps(a)?.max_inline as usize {
        let mut message = pattern(len as u64, len);
        worker.recv(b, pd.alloc_buf(1024)?, 0)?;
        worker.post(a, Op::send_inline(&message).with_imm(len as u32), 1)?;
        message.fill(0);
        let [received, sent] = worker.successes()?;
        assert_eq!(received.data(), pattern(len as u64, len));
        assert_eq!((received.imm(), sent.len()), (Some(len as u32), len));
        assert!(sent.into_buf().is_none());
    }
    Ok(())
}

test!(a_long_run_of_inline_sends_keeps_each_message, Reliable);
fn a_long_run_of_inline_sends_keeps_each_message(env: &Env) -> Result {
    // More bytes than the worker stages between two doorbells.
    const COUNT: u64 = 700;
    let spec = reliable(env).send_depth(COUNT as u32).recv_depth(COUNT as u32);
    let worker = worker_on(env, &env.open()?.alloc_pd()?, 2048)?;
    let Pair { mut worker, pd, a, b } = Pair::within(worker, spec.max_inline(32))?;
    for index in 0..COUNT {
        worker.recv(b, pd.alloc_buf(32)?, index)?;
    }
    for index in 0..COUNT {
        worker.post(a, Op::send_inline(&pattern(index, 32)).with_imm(index as u32), COUNT)?;
    }
    let all = worker.success_list(2 * COUNT as usize)?;
    let mut seen: Vec<_> = all.iter().filter_map(|done| Some((done.imm()?, done.data()))).collect();
    seen.sort();
    assert_eq!(seen.len(), COUNT as usize);
    for (index, (imm, data)) in (0..).zip(seen) {
        assert_eq!((imm, data), (index, &pattern(index.into(), 32)[..]));
    }
    Ok(())
}

test!(a_send_gathers_buffers_and_regions, Reliable);
fn a_send_gathers_buffers_and_regions(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let bytes = pattern(1, 3000);
    let region = region_of(&pd, &bytes, Access::empty())?;
    for tag in 0..4 {
        worker.recv(b, pd.alloc_buf(4096)?, tag)?;
    }
    let head = || pd.buf_from(&bytes[..7]);
    let (front, back) = (region.slice(..2000)?, region.slice(2000..)?);
    worker.post(a, Op::send((head()?, region.slice(7..)?)), 4)?;
    worker.post(a, Op::send(Bufs::from([head()?, pd.buf_from(&bytes[7..])?])), 5)?;
    worker.post(a, Op::send(&[front, back][..]), 6)?;
    // An empty piece counts for nothing, not even against the limit on pieces.
    worker.post(a, Op::send((front, pd.alloc_buf(0)?, back)), 7)?;

    let mut all = worker.success_list(8)?;
    all[..4].iter().for_each(|received| assert_same(received.data(), &bytes));
    assert!(all.iter().all(|done| done.len() == 3000));
    let lengths = |done: Done| done.into_bufs().map(|buf| buf.len()).collect::<Vec<_>>();
    let returned: Vec<_> = all.drain(4..).map(lengths).collect();
    assert_eq!(returned, [vec![7], vec![7, 2993], vec![], vec![0]]);
    Ok(())
}

test!(a_receive_scatters_and_sets_each_length, Reliable);
fn a_receive_scatters_and_sets_each_length(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).recv_sge(3))?;
    for (len, lengths) in [(4, [4, 0, 0]), (30, [10, 20, 0]), (1110, [10, 100, 1000])] {
        worker.recv(b, [pd.alloc_buf(10)?, pd.alloc_buf(100)?, pd.alloc_buf(1000)?], 0)?;
        worker.post(a, Op::send(pd.buf_from(&pattern(2, len))?), 1)?;
        let [received, _] = worker.successes()?;
        assert_eq!(received.len(), len);
        let parts: Vec<_> = received.into_bufs().map(|buf| buf.to_vec()).collect();
        assert_eq!(parts.iter().map(Vec::len).collect::<Vec<_>>(), lengths);
        assert_same(&parts.concat(), &pattern(2, len));
    }
    Ok(())
}

test!(an_empty_buffer_in_a_receive_takes_no_bytes, Reliable);
fn an_empty_buffer_in_a_receive_takes_no_bytes(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).recv_sge(2))?;
    worker.recv(b, [pd.alloc_buf(0)?, pd.alloc_buf(200)?], 0)?;
    worker.post(a, Op::send(pd.buf_from(&pattern(3, 200))?), 1)?;
    let [received, _] = worker.successes()?;
    let parts: Vec<_> = received.into_bufs().map(|buf| buf.to_vec()).collect();
    assert_eq!(parts, [vec![], pattern(3, 200)]);
    Ok(())
}

test!(a_receive_fills_the_capacity_whatever_the_length, Reliable);
fn a_receive_fills_the_capacity_whatever_the_length(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let mut buf = pd.alloc_buf(500)?;
    for len in [3, 500, 0, 200] {
        worker.recv(b, buf, 0)?;
        worker.post(a, Op::send(pd.buf_from(&pattern(4, len))?), 1)?;
        let [received, _] = worker.successes()?;
        buf = received.into_buf().expect("the receive had a buffer");
        assert_same(&buf, &pattern(4, len));
    }
    Ok(())
}

test!(a_connection_delivers_and_reports_in_order, Rc);
fn a_connection_delivers_and_reports_in_order(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Rc::new())?;
    for index in 0..100 {
        worker.recv(b, pd.alloc_buf(8)?, index)?;
        worker.post(a, Op::send(pd.buf_from(&index.to_le_bytes())?), index)?;
        if index % 7 == 0 {
            worker.flush();
        }
    }
    let mut next = [0u64; 2];
    for _ in 0..200 {
        let done = worker.report()?;
        let next = &mut next[usize::from(done.kind() == OpKind::Recv)];
        assert_eq!((done.tag(), done.data()), (*next, &next.to_le_bytes()[..]));
        *next += 1;
    }
    Ok(())
}

test!(the_last_requests_of_any_batch_are_reported, Reliable);
fn the_last_requests_of_any_batch_are_reported(env: &Env) -> Result {
    // Odd batches on a short queue, so that its ring wraps at every position.
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).send_depth(37))?;
    for count in [1, 2, 3, 5, 31, 32, 33, 37, 1, 37] {
        for index in 0..count {
            worker.recv(b, pd.alloc_buf(8)?, count + index)?;
            worker.post(a, Op::send(pd.buf_from(b"trailing")?), index)?;
        }
        assert_eq!(tags(&worker.success_list(2 * count as usize)?), Vec::from_iter(0..2 * count));
    }
    worker.stays_quiet()
}

test!(a_flush_starts_requests_without_a_poll, Reliable);
fn a_flush_starts_requests_without_a_poll(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, reliable(env))?;
    far.recv(b, far.pd().alloc_buf(8)?, 0)?;
    near.post(a, Op::send_inline(b"now"), 0)?;
    near.flush();
    assert_eq!(far.report()?.data(), b"now");
    Ok(near.report()?.result()?)
}

test!(an_unreliable_connection_sends_and_writes, Uc);
fn an_unreliable_connection_sends_and_writes(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Uc::new())?;
    ping(&mut worker, a, b)?;
    let target = pd.alloc_region(10_000, READ_WRITE)?;
    worker.recv(b, pd.alloc_buf(1)?, 0)?;
    worker.post(a, Op::write(pd.buf_from(&pattern(5, 10_000))?, target.remote()).with_imm(9), 1)?;
    let [notice, _] = worker.successes()?;
    assert_eq!((notice.imm(), notice.len()), (Some(9), 10_000));
    assert_same(&target.to_vec(..)?, &pattern(5, 10_000));
    let read = worker.post(a, Op::read(pd.alloc_buf(8)?, target.remote()), 2);
    refused(read, ErrorKind::Unsupported, &["UC", "READ"]);
    Ok(())
}

test!(a_receive_may_be_longer_than_31_bits_can_say, Mlx5, Sim, !Memcheck);
fn a_receive_may_be_longer_than_31_bits_can_say(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    // Only its first page is ever touched.
    worker.recv(b, pd.alloc_pool(1, (1 << 31) + 16)?.get().unwrap(), 0)?;
    worker.post(a, Op::send(pd.buf_from(&pattern(0, 200))?), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), pattern(0, 200));
    Ok(())
}
