//! One server for many peers, with the same code on every transport.

use crate::capability::Capability;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use crate::worker::rings::with_message;
use rdma_verbs::prelude::*;
use rdma_verbs::{Pages, QpSpec, RingOptions};

fn serve_three(env: &Env, spec: QpSpec) -> Result {
    let (mut server, mut clients) = (worker(env)?, worker(env)?);
    let queue = server.create_shared_queue(spec.clone())?;
    let mut peers = Vec::new();
    for _ in 0..3 {
        let (near, far) =
            (server.qp_for_peer(queue, spec.clone())?, clients.create_qp(spec.clone())?);
        clients.connect(far, &server.endpoint(near)?)?;
        peers.push((server.open_destination(near, &clients.endpoint(far)?)?, far));
    }
    server.close_destination(peers.remove(1).0)?;
    for (index, &(to, far)) in (0..).zip(&peers) {
        server.recv(queue, server.pd().alloc_buf(64)?, 0)?;
        clients.recv(far, clients.pd().alloc_buf(64)?, 0)?;
        clients.post(far, Op::send_inline(&[index]), 1)?;
        clients.flush();
        let [request] = server.successes()?;
        assert_eq!((request.data(), server.destination_of(&request)?), (&[index][..], to));
        server.post_to(to, Op::send_inline(&[index + 10]), 0)?;
        server.successes::<1>()?;
        let [reply, _] = clients.successes()?;
        assert_eq!((reply.data(), reply.qp()), (&[index + 10][..], Some(far)));
    }

    let (mut ring, (to, far)) =
        (server.create_ring(queue, RingOptions::new(8).senders())?, peers[0]);
    clients.post(far, Op::send_inline(b"ring"), 0)?;
    clients.successes::<1>()?;
    assert_eq!(with_message(&mut server, &mut ring, |server, it| server.destination_of(&it))??, to);
    if server.qp_caps(to.qp())?.ops.contains(rdma_verbs::SendOps::WRITE) {
        let from = region_of(server.pd(), &pattern(1, 64), Access::empty())?;
        let into = clients.pd().alloc_region(64, Access::REMOTE_WRITE)?;
        server.post_pages_to(to, Pages::write_all(&from, into.remote(), 8), 0)?;
        while !matches!(server.wait(PATIENCE)?, Event::Done(done) if done.is_ok()) {}
        assert_eq!(into.to_vec(..)?, pattern(1, 64));
    }
    server.close_destination(to)?;
    let late = server.post_to(to, Op::send_inline(b"late"), 0).unwrap_err();
    assert!(matches!(late.kind(), ErrorKind::UnknownId | ErrorKind::QpFailed), "{late}");
    Ok(())
}

test!(the_same_server_runs_on_rc_or_srd_and_on_ud, Reliable);
fn the_same_server_runs_on_rc_or_srd_and_on_ud(env: &Env) -> Result {
    serve_three(env, reliable(env))?;
    // A plain CQ of EFA cannot name the senders of UD.
    if !env.has(Capability::Efa) { serve_three(env, on_port(env, Ud::new())) } else { Ok(()) }
}

test!(a_connected_queue_pair_is_no_shared_queue, Rc);
fn a_connected_queue_pair_is_no_shared_queue(env: &Env) -> Result {
    let Pair { mut worker, a, .. } = Pair::new(env)?;
    refused(
        worker.qp_for_peer(a.into(), Rc::new()),
        ErrorKind::InvalidInput,
        &["create_shared_queue"],
    );
    Ok(())
}

test!(a_datagram_without_its_sender_cannot_be_answered_and_its_queue_pair_stays, Ud);
fn a_datagram_without_its_sender_cannot_be_answered_and_its_queue_pair_stays(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::of(env, Ud::new())?;
    let mut ring = worker.create_ring(b, RingOptions::new(8))?;
    worker.close_destination(b)?;
    worker.post_to(a.into(), Op::send_inline(b"who"), 0)?;
    let answer = with_message(&mut worker, &mut ring, |worker, it| worker.destination_of(&it))?;
    refused(answer, ErrorKind::NoDestination, &["senders()"]);
    Ok(())
}
