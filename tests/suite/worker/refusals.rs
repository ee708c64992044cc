//! Requests that a worker does not accept. Each comes back at once, and has had no effect.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Bufs, DmaBuf, RemoteKey};
use std::os::fd::AsFd;

test!(a_refusal_gives_the_buffers_back_untouched, Reliable);
fn a_refusal_gives_the_buffers_back_untouched(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    worker.close_qp(a)?;
    let refusal = worker.post(a, Op::send(pd.buf_from(b"one")?), 0).unwrap_err();
    assert_eq!(
        (refusal.kind(), refusal.error().kind()),
        (ErrorKind::UnknownId, ErrorKind::UnknownId)
    );
    assert_eq!(refusal.to_string(), refusal.error().to_string());
    assert_eq!(*refusal.into_buf().unwrap(), *b"one");

    let pieces = (pd.buf_from(b"a")?, pd.buf_from(b"b")?, pd.buf_from(b"c")?);
    let back = worker.post(a, Op::send(pieces), 0).unwrap_err().into_bufs();
    assert_eq!(back.iter().map(|buf| buf[0]).collect::<Vec<_>>(), b"abc");
    let back = worker.recv(b, back, 0).unwrap_err().into_bufs();
    assert_eq!(back.map(|buf| buf[0]).collect::<Vec<_>>(), b"abc");

    let refusal = worker.post(a, Op::send_inline(b"none"), 0).unwrap_err();
    assert_eq!(std::io::Error::from(refusal).kind(), std::io::ErrorKind::InvalidInput);
    worker.stays_quiet()
}

test!(a_full_queue_too_many_pieces_and_too_much_inline_are_three_errors, Reliable);
fn a_full_queue_too_many_pieces_and_too_much_inline_are_three_errors(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).send_depth(3).recv_depth(3))?;
    let (caps, region) = (worker.qp_caps(a)?, pd.alloc_region(64, Access::empty())?);
    assert_eq!((caps.send_depth, caps.recv_depth), (3, 3));
    let final_refusal = |result, kind, limit: u32| {
        let error = refused(result, kind, &[&limit.to_string()]);
        assert!(!error.to_string().contains("retry"), "{error}");
    };

    let bytes = vec![0; caps.max_inline as usize + 1];
    final_refusal(
        worker.post(a, Op::send_inline(&bytes), 9),
        ErrorKind::InlineTooLong,
        caps.max_inline,
    );
    let pieces = vec![region.slice(..1)?; caps.send_sge as usize + 1];
    final_refusal(worker.post(a, Op::send(&pieces[..]), 9), ErrorKind::TooManySges, caps.send_sge);
    let bufs = (0..=caps.recv_sge).map(|_| pd.alloc_buf(1)).collect::<Result<Bufs, _>>()?;
    final_refusal(worker.recv(b, bufs, 9), ErrorKind::TooManySges, caps.recv_sge);
    refused(worker.recv(b, Bufs::new(), 9), ErrorKind::InvalidInput, &["needs a buffer"]);

    // At each limit exactly, the request is taken. The second round shows that room comes back.
    for _ in 0..2 {
        (0..3).try_for_each(|tag| Result::<()>::Ok(worker.recv(b, pd.alloc_buf(1024)?, tag)?))?;
        worker.post(a, Op::send_inline(&bytes[1..]), 3)?;
        worker.post(a, Op::send(&pieces[1..]), 4)?;
        assert!(worker.has_room(a));
        worker.post(a, Op::send(&region), 5)?;
        assert!(!worker.has_room(a));
        refused(
            worker.post(a, Op::send(&region), 9),
            ErrorKind::QueueFull,
            &["send queue", "retry"],
        );
        refused(
            worker.recv(b, pd.alloc_buf(1)?, 9),
            ErrorKind::QueueFull,
            &["receive queue", "retry"],
        );
        assert_eq!(tags(&worker.success_list(6)?), [0, 1, 2, 3, 4, 5]);
    }
    worker.stays_quiet()
}

test!(a_small_cq_bounds_the_requests_of_all_queues_together, Rdma);
fn a_small_cq_bounds_the_requests_of_all_queues_together(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker_on(env, &pd, 16)?, reliable(env))?;
    let (from, to) = (pd.alloc_region(8, Access::empty())?, pd.alloc_region(8, READ_WRITE)?);
    for _ in 0..10 {
        let mut posted = 0;
        let refusal = loop {
            // A doorbell for each, so that each has a completion.
            match worker.post([a, b][posted % 2], Op::write(&from, to.remote()), posted as u64) {
                Ok(()) => worker.flush(),
                refusal => break refusal,
            }
            posted += 1;
        };
        refused(refusal, ErrorKind::QueueFull, &["completion queue", "retry"]);
        assert!(posted >= 16 && !worker.has_room(a));
        assert_eq!(tags(&worker.success_list(posted)?), Vec::from_iter(0..posted as u64));
    }
    assert_eq!(pd.context().poll_event()?, None, "the CQ did not overrun");
    Ok(())
}

test!(a_cq_that_receives_have_filled_does_not_say_retry, Reliable);
fn a_cq_that_receives_have_filled_does_not_say_retry(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker_on(env, &pd, 8)?, reliable(env))?;
    while worker.recv(b, pd.alloc_buf(8)?, 0).is_ok() {}
    refused(worker.post(a, Op::send_inline(b""), 1), ErrorKind::OutOfMemory, &["larger CQ"]);
    assert!(worker.has_room(a), "a loop that waits for room would never end");
    Ok(())
}

test!(memory_of_another_domain_is_refused, Reliable);
fn memory_of_another_domain_is_refused(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    for other in [pd.context().alloc_pd()?, env.open()?.alloc_pd()?] {
        let region = other.alloc_region(8, Access::LOCAL_WRITE)?;
        // Another worker's use of the region must not vouch for it here.
        let mut theirs = Pair::within(worker_on(env, &other, 16)?, patient(env))?;
        theirs.worker.post(theirs.a, Op::send(&region), 0)?;
        for result in [
            worker.post(a, Op::send(other.alloc_buf(8)?), 0),
            worker.post(a, Op::send(&region), 0),
            worker.post(a, Op::send((pd.alloc_buf(8)?, &region)), 0),
            worker.post(a, Op::send((other.alloc_buf(8)?, pd.alloc_buf(8)?)), 0),
            worker.recv(b, other.alloc_buf(8)?, 0),
        ] {
            refused(result, ErrorKind::WrongDomain, &["protection domain"]);
        }
    }
    ping(&mut worker, a, b)
}

test!(a_remote_range_shorter_than_the_local_one_is_refused, Rdma);
fn a_remote_range_shorter_than_the_local_one_is_refused(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let region = pd.alloc_region(64, READ_WRITE)?;
    let short = region.remote().slice(..63)?;
    refused(worker.post(a, Op::write(&region, short), 0), ErrorKind::OutOfBounds, &["64", "63"]);
    refused(worker.post(a, Op::read(pd.alloc_buf(64)?, short), 0), ErrorKind::OutOfBounds, &["63"]);
    worker.stays_quiet()
}

test!(a_message_beyond_the_devices_limit_or_32_bits_is_refused_with_the_limit, Rdma, DmaBuf);
fn a_message_beyond_the_devices_limit_or_32_bits_is_refused_with_the_limit(env: &Env) -> Result {
    const GIB: usize = 1 << 30;
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    // A sparse file, so that no memory is spent on it.
    let file = tempfile::tempfile()?;
    file.set_len(5 * GIB as u64)?;
    let huge = Region::from_dma_buf(&pd, DmaBuf::new(file.as_fd(), 0, 5 * GIB), READ_WRITE)?;
    let caps = worker.qp_caps(a)?;
    let (send_limit, rdma_limit) = (caps.max_send_len.to_string(), caps.max_rdma_len.to_string());

    // Cut to 32 bits, the last two would be 0 and 8 bytes.
    for len in [caps.max_rdma_len as usize + 1, 4 * GIB, 4 * GIB + 8] {
        let (near, too_long) = (huge.slice(..len)?, ErrorKind::MessageTooLong);
        refused(worker.post(a, Op::write(near, huge.remote()), 0), too_long, &[&rdma_limit]);
        refused(worker.post(a, Op::read(near, huge.remote()), 0), too_long, &[&rdma_limit]);
        refused(worker.post(a, Op::send(near), 0), too_long, &[&send_limit]);
        let halves = [near.slice(..len / 2)?, near.slice(len / 2..)?];
        refused(worker.post(a, Op::send(halves), 0), too_long, &[&len.to_string()]);
    }
    refused(huge.slice(..4 * GIB)?.sge(), ErrorKind::MessageTooLong, &["4 GiB"]);
    worker.stays_quiet()
}

test!(pieces_that_add_up_to_more_than_the_limit_are_refused, Rxe);
fn pieces_that_add_up_to_more_than_the_limit_are_refused(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, Rc::new().send_sge(32))?;
    let limit = worker.qp_caps(a)?.max_rdma_len as usize;
    let region = pd.alloc_region(limit / 32 + 1, Access::empty())?;
    let far = RemoteRegion::new(0, 1 << 40, RemoteKey::from_raw(0))?;
    let result = worker.post(a, Op::write([region.slice(..)?; 32], far), 0);
    refused(result, ErrorKind::MessageTooLong, &[&limit.to_string()]);
    Ok(())
}

test!(a_read_into_a_read_only_region_is_refused, Rdma);
fn a_read_into_a_read_only_region_is_refused(env: &Env) -> Result {
    static TEXT: [u8; 8] = *b"constant";
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    // SAFETY: the bytes are static, and nobody may write them.
    let text = unsafe { Region::from_raw(&pd, TEXT.as_ptr().cast_mut(), 8, Access::empty(), ()) }?;
    let far = pd.alloc_region(16, READ_WRITE)?;
    for result in [
        worker.post(a, Op::read(&text, far.remote()), 0),
        worker.post(a, Op::read((pd.alloc_buf(8)?, &text), far.remote()), 0),
    ] {
        refused(result, ErrorKind::PermissionDenied, &["LOCAL_WRITE"]);
    }
    worker.post(a, Op::write(&text, far.remote()), 1)?;
    worker.successes::<1>()?;
    assert_eq!(far.to_vec(..8)?, TEXT);
    Ok(())
}

test!(a_connection_sends_only_once_it_is_connected, Rc);
fn a_connection_sends_only_once_it_is_connected(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (a, b) = (worker.create_qp(reliable(env))?, worker.create_qp(reliable(env))?);
    refused(worker.post(a, Op::send_inline(b"x"), 0), ErrorKind::InvalidState, &["not connected"]);
    worker.recv(b, worker.pd().alloc_buf(8)?, 0)?;

    worker.connect(a, &worker.endpoint(b)?)?;
    worker.connect(b, &worker.endpoint(a)?)?;
    refused(worker.connect(a, &worker.endpoint(b)?), ErrorKind::InvalidState, &["RTS"]);
    worker.post(a, Op::send_inline(b"now"), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"now");
    Ok(())
}

test!(an_option_that_the_transport_lacks_is_named, Rc, Uc, Ud);
fn an_option_that_the_transport_lacks_is_named(env: &Env) -> Result {
    let Pair { mut worker, pd, a: rc, .. } = Pair::new(env)?;
    let (uc, _) = connect(&mut worker, on_port(env, Uc::new()), on_port(env, Uc::new()))?;
    let ud = worker.create_qp(on_port(env, Ud::new()))?;
    let peer = worker.add_peer(ud, &worker.endpoint(ud)?)?;
    let region = pd.alloc_region(8, READ_WRITE)?;
    let (read, send) = (|| Op::read(&region, region.remote()), || Op::send(&region));

    refused(worker.post(uc, read(), 0), ErrorKind::Unsupported, &["UC", "READ"]);
    refused(worker.post(uc, send().fenced(), 0), ErrorKind::Unsupported, &["fence"]);
    refused(worker.post(rc, read().with_imm(1), 0), ErrorKind::InvalidInput, &["immediate"]);
    refused(worker.post(rc, send().to(peer), 0), ErrorKind::InvalidInput, &["one peer"]);
    refused(worker.add_peer(rc, &worker.endpoint(rc)?), ErrorKind::InvalidInput, &["connect"]);
    worker.stays_quiet()
}

test!(a_queue_of_depth_zero_takes_no_requests, Rc);
fn a_queue_of_depth_zero_takes_no_requests(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (a, b) = connect(&mut worker, reliable(env).recv_depth(0), reliable(env).send_depth(0))?;
    let buf = worker.pd().alloc_buf(1)?;
    refused(worker.recv(a, buf, 0), ErrorKind::InvalidInput, &["no receive queue"]);
    refused(worker.post(b, Op::send_inline(b""), 0), ErrorKind::InvalidInput, &["no send queue"]);
    assert!(worker.has_room(b), "a loop that waits for room would never end");
    ping(&mut worker, a, b)
}
