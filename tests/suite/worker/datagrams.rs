//! UD, and the peers that its requests name.

use crate::capability::Capability::{Efa, Infiniband, Roce};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Mtu, SendOps};
use verbs_sim::ObjectKind;

fn ud(env: &Env, worker: &mut Worker) -> Result<(QpId, Endpoint)> {
    let qp = worker.create_qp(on_port(env, Ud::new()))?;
    Ok((qp, worker.endpoint(qp)?))
}

test!(a_datagram_arrives_without_its_header_and_names_its_sender, Ud);
fn a_datagram_arrives_without_its_header_and_names_its_sender(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Ud::new())?;
    let (from, longest) = (worker.endpoint(a)?, worker.qp_caps(a)?.max_send_len as usize);
    for len in [0, 1, 23, 24, 25, 40, 41, longest] {
        let message = pattern(len as u64, len);
        worker.recv(b, pd.alloc_buf(len)?, 0)?;
        worker.post(a, Op::send(pd.buf_from(&message)?).with_imm(len as u32), 1)?;
        let [received, sent] = worker.successes()?;
        assert_same(received.data(), &message);
        assert_eq!((received.len(), received.imm(), sent.sender()), (len, Some(len as u32), None));

        let sender = received.sender().unwrap();
        assert_eq!(sender.qp_num(), from.qp_num());
        assert_eq!(sender.gid(), env.has(Roce).then(|| from.gid()));
        assert!(!env.has(Infiniband) || sender.lid() == from.lid());
    }
    Ok(())
}

test!(each_datagram_goes_to_the_peer_that_it_names, Ud);
fn each_datagram_goes_to_the_peer_that_it_names(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (pd, (hub, _)) = (worker.pd().clone(), ud(env, &mut worker)?);
    let mut targets = Vec::new();
    for tag in 0..5 {
        let (qp, endpoint) = ud(env, &mut worker)?;
        worker.recv(qp, pd.alloc_buf(8)?, tag)?;
        // The first is the queue pair's own peer, in the same doorbell as the named ones.
        let op = Op::send(pd.buf_from(&[tag as u8])?);
        let op = match tag {
            0 => worker.connect(hub, &endpoint).map(|()| op)?,
            _ => op.to(worker.add_peer(hub, &endpoint)?),
        };
        worker.post(hub, op, 10 + tag)?;
        targets.push(qp);
    }
    for (done, qp) in worker.success_list(10)?.iter().zip(targets) {
        assert_eq!((done.qp(), done.data()), (Some(qp), &[done.tag() as u8][..]));
    }
    Ok(())
}

test!(a_datagram_gathers_scatters_and_inlines, Ud);
fn a_datagram_gathers_scatters_and_inlines(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Ud::new().recv_sge(2))?;
    let tail = region_of(&pd, b"defghij", Access::empty())?;
    for inline in [false, true] {
        worker.recv(b, [pd.alloc_buf(4)?, pd.alloc_buf(64)?], 0)?;
        match inline {
            true => worker.post(a, Op::send_inline(b"abcdefghij"), 1)?,
            false => worker.post(a, Op::send((pd.buf_from(b"abc")?, &tail)), 1)?,
        }
        let [received, _] = worker.successes()?;
        let pieces: Vec<_> = received.into_bufs().map(|buf| buf.to_vec()).collect();
        assert_eq!(pieces, [&b"abcd"[..], b"efghij"]);
    }
    Ok(())
}

test!(a_server_replies_to_a_client_that_it_never_heard_of, Ud, !Efa);
fn a_server_replies_to_a_client_that_it_never_heard_of(env: &Env) -> Result {
    let (mut client, mut server) = (worker(env)?, worker(env)?);
    let ((near, _), (far, address)) = (ud(env, &mut client)?, ud(env, &mut server)?);
    client.connect(near, &address)?;
    let mut peers = Vec::new();
    for _ in 0..2 {
        server.recv(far, server.pd().alloc_buf(8)?, 0)?;
        client.recv(near, client.pd().alloc_buf(8)?, 0)?;
        client.post(near, Op::send_inline(b"ask"), 1)?;
        client.flush();
        let peer = server.successes::<1>().map(|[asked]| asked.sender().unwrap())?;
        let peer = server.reply_to(&peer)?;
        server.post(far, Op::send_inline(b"answer").to(peer), 1)?;
        server.successes::<1>()?;
        assert_eq!(client.successes::<2>()?[0].data(), b"answer");
        peers.push(peer);
    }
    assert_eq!(peers[0], peers[1], "a known sender needs no second address handle");
    Ok(())
}

test!(a_sender_means_nothing_to_another_worker, Ud, !Efa);
fn a_sender_means_nothing_to_another_worker(env: &Env) -> Result {
    let Pair { worker: mut first, pd, a, b } = Pair::of(env, Ud::new())?;
    first.recv(b, pd.alloc_buf(8)?, 0)?;
    first.post(a, Op::send_inline(b"x"), 1)?;
    let sender = first.successes::<2>()?[0].sender().unwrap();
    refused(worker(env)?.reply_to(&sender), ErrorKind::UnknownId, &[]);
    Ok(())
}

test!(a_datagram_needs_a_live_destination, Ud);
fn a_datagram_needs_a_live_destination(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (qp, endpoint) = ud(env, &mut worker)?;
    refused(worker.post(qp, Op::send_inline(b"x"), 0), ErrorKind::NoDestination, &["`to`"]);

    let removed = worker.add_peer(qp, &endpoint)?;
    worker.remove_peer(removed)?;
    assert_ne!(worker.add_peer(qp, &endpoint)?, removed);
    refused(worker.post(qp, Op::send_inline(b"x").to(removed), 0), ErrorKind::UnknownId, &["peer"]);
    refused(worker.remove_peer(removed), ErrorKind::UnknownId, &["peer"]);

    worker.connect(qp, &endpoint)?;
    refused(worker.connect(qp, &endpoint), ErrorKind::InvalidState, &["already"]);
    worker.stays_quiet()
}

test!(a_removed_peer_keeps_its_address_handle_for_its_requests, Ud);
fn a_removed_peer_keeps_its_address_handle_for_its_requests(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let ((a, _), (b, endpoint)) = (ud(env, &mut worker)?, ud(env, &mut worker)?);
    let peer = worker.add_peer(a, &endpoint)?;
    worker.recv(b, worker.pd().alloc_buf(8)?, 0)?;
    worker.post(a, Op::send_inline(b"staged").to(peer), 1)?;
    worker.remove_peer(peer)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"staged");
    // An address handle that outlived its request would keep the domain busy.
    let pd = worker.pd().clone();
    worker.close()?;
    Ok(pd.close()?)
}

test!(an_address_handle_goes_with_its_last_request_or_its_queue, Sim, Efa);
fn an_address_handle_goes_with_its_last_request_or_its_queue(env: &Env) -> Result {
    let handles =
        || env.sim().live_objects().iter().filter(|o| o.kind == ObjectKind::AddressHandle).count();
    let mut worker = worker(env)?;
    let (qp, endpoint) = ud(env, &mut worker)?;
    let peer = worker.add_peer(qp, &endpoint)?;
    worker.post(qp, Op::send_inline(b"x").to(peer), 0)?;
    worker.remove_peer(peer)?;
    assert_eq!(handles(), 1);
    worker.report()?;
    assert_eq!(handles(), 0);

    worker.connect(qp, &endpoint)?;
    assert_eq!(handles(), 1);
    worker.close_qp(qp)?;
    assert_eq!(handles(), 0);
    Ok(())
}

test!(a_datagram_is_one_send_of_at_most_the_mtu, Ud);
fn a_datagram_is_one_send_of_at_most_the_mtu(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, Ud::new().mtu(Mtu::B512))?;
    assert_eq!(worker.qp_caps(a)?.ops, SendOps::SEND | SendOps::SEND_WITH_IMM);
    refused(worker.post(a, Op::send(pd.alloc_buf(513)?), 0), ErrorKind::MessageTooLong, &["512"]);
    let region = pd.alloc_region(8, Access::REMOTE_WRITE)?;
    let write = Op::write(&region, region.remote());
    refused(worker.post(a, write, 0), ErrorKind::Unsupported, &["UD", "WRITE"]);
    Ok(())
}

test!(a_datagram_with_the_wrong_key_is_not_delivered, Ud);
fn a_datagram_with_the_wrong_key_is_not_delivered(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Ud::new().qkey(0x1234))?;
    let endpoint = worker.endpoint(b)?;
    assert_eq!((endpoint.key(), worker.query_qp(b)?.qkey), (0x1234, Some(0x1234)));
    let stranger = worker.add_peer(a, &endpoint.with_key(0x4321))?;
    worker.recv(b, pd.alloc_buf(8)?, 0)?;
    worker.post(a, Op::send_inline(b"wrong").to(stranger), 1)?;
    let sent = worker.report()?;
    assert!(sent.tag() == 1 && (sent.is_ok() || env.has(Efa)), "{sent:?}");
    worker.stays_quiet()?;

    worker.post(a, Op::send_inline(b"right"), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"right");
    Ok(())
}

test!(closing_a_datagram_queue_flushes_its_receives, Ud);
fn closing_a_datagram_queue_flushes_its_receives(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (qp, _) = ud(env, &mut worker)?;
    for tag in 0..10 {
        worker.recv(qp, worker.pd().alloc_buf(8)?, tag)?;
    }
    worker.close_qp(qp)?;
    for (tag, done) in (0..).zip(worker.report_list(10)?) {
        assert!(done.result().is_err_and(|failure| failure.is_flushed()));
        assert_eq!((done.tag(), done.sender(), done.into_buf().is_some()), (tag, None, true));
    }
    Ok(())
}
