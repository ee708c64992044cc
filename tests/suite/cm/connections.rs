//! Connections that succeed, and how they end.

use super::{Side, assert_padded, await_end, link, listen};
use crate::fixture::{PATIENCE, READ_WRITE, Reports, pattern, region_of, worker};
use crate::harness::{Env, Launch, Link, Result, eventually, peer, test};
use crate::qp::late_receiver::{LONG, SHORT};
use rdma_verbs::cm::{ConnectionEvent, Connector};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr};
use rdma_verbs::{Qp, QpState};

test!(every_address_connects_with_private_data, IpAddress);
fn every_address_connects_with_private_data(env: &Env) -> Result {
    for &ip in env.addresses() {
        let (request, answer) = (pattern(1, 56), pattern(2, 196));
        let [(mut client, near), (mut server, mut far)] = link(env, ip, [&request, &answer])?;
        assert_padded(far.private_data(), &request);
        assert_padded(near.private_data(), &answer);
        assert_eq!((near.peer_addr().ip(), far.local_addr().ip()), (ip, ip));
        assert_eq!(far.peer_addr().port(), near.local_addr().port());
        assert_eq!(far.wait_event(PATIENCE)?, ConnectionEvent::Established);
        client.reach(&mut server)?;
        server.reach(&mut client)?;
    }
    Ok(())
}

test!(a_connection_carries_reads_and_writes_both_ways, IpAddress);
fn a_connection_carries_reads_and_writes_both_ways(env: &Env) -> Result {
    let [(mut client, _near), (mut server, _far)] = link(env, env.addresses()[0], [b"", b""])?;
    client.reach(&mut server)?;
    let round_trip = |from: &mut Side, to: &Side, bytes: Vec<u8>| -> Result {
        let far = region_of(to.worker.pd(), &vec![0; bytes.len()], READ_WRITE)?;
        let (pd, qp) = (from.worker.pd().clone(), from.qp);
        from.worker.post(qp, Op::write(pd.buf_from(&bytes)?, far.remote()), 0)?;
        from.worker.post(qp, Op::read(pd.alloc_buf(bytes.len())?, far.remote()), 1)?;
        let [_, read] = from.worker.successes()?;
        assert!(read.data() == bytes && far.to_vec(..)? == bytes);
        Ok(())
    };
    round_trip(&mut client, &server, pattern(3, 20_000))?;
    round_trip(&mut server, &client, pattern(4, 20_000))
}

test!(a_read_into_no_memory_leaves_that_of_earlier_reads_alone, IpAddress);
fn a_read_into_no_memory_leaves_that_of_earlier_reads_alone(env: &Env) -> Result {
    let [(mut client, _connected), (server, _accepted)] = link(env, env.addresses()[0], [&[]; 2])?;
    let far = region_of(server.worker.pd(), &pattern(0, 8), READ_WRITE)?;
    let mut buf = client.worker.pd().alloc_buf(8)?;
    client.worker.post(client.qp, Op::read(buf, far.remote()), 0)?;
    buf = client.worker.report()?.into_buf().unwrap();
    assert_eq!(*buf, pattern(0, 8));
    buf.fill(0);
    // One of these takes the first read's place in the ring.
    for _ in 0..2 * client.worker.qp_caps(client.qp)?.send_depth {
        client.worker.post(client.qp, Op::read(rdma_verbs::Bufs::new(), far.remote()), 0)?;
        client.worker.successes::<1>()?;
    }
    assert_eq!(*buf, [0; 8]);
    Ok(())
}

test!(a_raw_queue_pair_connects, IpAddress);
fn a_raw_queue_pair_connects(env: &Env) -> Result {
    let (mut listener, address) = listen(env)?;
    let connector = Connector::resolve_from(address.ip(), address, PATIENCE)?;
    let ctx = Context::open(connector.device_name())?;
    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(16)?);
    let [a, b] = [(); 2].map(|()| Qp::builder(&pd, Rc::new(), &cq).build());
    let (a, b) = (a?, b?);
    let region = region_of(&pd, b"ping....", Access::LOCAL_WRITE)?;
    let (from, into) = ([region.slice(..4)?.sge()?], [region.slice(4..)?.sge()?]);

    let connecting = connector.start(&a, &[])?;
    let _far = listener.wait_request(PATIENCE)?.accept(&b, &[])?;
    let _near = connecting.finish(&a, PATIENCE)?;
    assert_eq!(a.state()?, QpState::RTS);
    // SAFETY: the region outlives both completions, and is not read before them.
    unsafe {
        b.post_recv(&mut [RecvWr::new(0, &into)])?;
        a.post_send(&mut [SendWr::send(1, &from).flags(SendFlags::SIGNALED)])?;
    }
    let mut seen = 0;
    eventually("both requests complete", || {
        for wc in cq.poll(&mut [Default::default(); 2]).expect("the CQ can be read") {
            assert!(wc.status().is_success(), "{wc:?}");
            seen += 1;
        }
        seen == 2
    });
    assert_eq!(region.to_vec(..)?, b"pingping");
    Ok(())
}

test!(one_worker_accepts_many_clients_on_an_srq, IpAddress, Srq);
fn one_worker_accepts_many_clients_on_an_srq(env: &Env) -> Result {
    let (mut listener, address) = listen(env)?;
    let (mut near, mut far) = (Side::new(env)?.worker, Side::new(env)?.worker);
    let srq = far.create_srq(&SrqOptions::new(16))?;
    let (mut connections, mut accepted) = (Vec::new(), Vec::new());
    for client in 0..10u8 {
        far.recv(srq, far.pd().alloc_buf(8)?, 0)?;
        let (a, b) = (near.create_qp(Rc::new())?, far.create_qp(Rc::new().srq(srq))?);
        let connecting = Connector::resolve(address, PATIENCE)?.start((&mut near, a), &[])?;
        connections.push(listener.wait_request(PATIENCE)?.accept((&mut far, b), &[])?);
        connections.push(connecting.finish((&mut near, a), PATIENCE)?);
        near.post(a, Op::send(near.pd().buf_from(&[client])?), 0)?;
        accepted.push(b);
    }
    near.success_list(10)?;
    for done in far.success_list(10)? {
        assert_eq!(done.qp(), Some(accepted[usize::from(done.data()[0])]));
    }
    Ok(())
}

test!(a_disconnect_reaches_both_sides_and_loses_no_request, IpAddress);
fn a_disconnect_reaches_both_sides_and_loses_no_request(env: &Env) -> Result {
    for first in 0..2 {
        let mut sides = link(env, env.addresses()[0], [b"", b""])?;
        let [(client, _), (server, _)] = &mut sides;
        client.reach(server)?;
        client.post_recv()?;
        server.post_recv()?;
        sides[first].1.disconnect()?;
        sides[first].1.disconnect()?;
        for index in [1 - first, first] {
            let (side, connection) = &mut sides[index];
            await_end(connection)?;
            assert_eq!(connection.poll_event()?, None);
            side.worker.close_qp(side.qp)?;
            let mut done = side.worker.report()?;
            assert!(done.result().is_err_and(|failure| failure.is_flushed()), "{done:?}");
            assert!(done.take_buf().is_some());
        }
    }
    Ok(())
}

test!(a_connection_and_its_queue_pair_drop_in_either_order, IpAddress);
fn a_connection_and_its_queue_pair_drop_in_either_order(env: &Env) -> Result {
    for connection_first in [true, false] {
        let [(mut client, near), (mut server, mut far)] =
            link(env, env.addresses()[0], [b"", b""])?;
        client.reach(&mut server)?;
        if connection_first {
            drop((near, client))
        } else {
            drop((client, near))
        }
        await_end(&mut far)?;
    }
    Ok(())
}

test!(a_killed_peer_is_a_disconnect, IpAddress);
fn a_killed_peer_is_a_disconnect(env: &Env) -> Result {
    let (mut listener, address) = listen(env)?;
    let (mut server, mut client) = (Side::new(env)?, env.peer(connect_and_stay)?);
    client.send(address.to_string())?;
    let mut connection = listener.wait_request(PATIENCE)?.accept(server.target(), &[])?;
    assert_eq!(connection.wait_event(PATIENCE)?, ConnectionEvent::Established);
    client.kill();
    assert_eq!(connection.wait_event(PATIENCE)?, ConnectionEvent::Disconnected);
    Ok(())
}

peer!(connect_and_stay);
fn connect_and_stay(env: &Env, link: &mut Link) -> Result {
    let (address, mut side) = (String::from_utf8(link.recv()?)?.parse()?, Side::new(env)?);
    let _kept = Connector::resolve(address, PATIENCE)?.connect(side.target(), &[], PATIENCE)?;
    link.recv().map(drop)
}

test!(the_example_echoes, IpAddress);
fn the_example_echoes(env: &Env) {
    let any_port = std::net::SocketAddr::from((env.addresses()[0], 0)).to_string();
    let server = env.example("cm_echo").args(["server", &any_port]).start();
    server.wait_for_output("\n");
    let address = server.stdout().trim().replace("listening on ", "");
    assert_eq!(env.example("cm_echo").args(["client", &address]).succeed(), "the echo is hello\n");
    assert!(server.succeed().contains("says hello"));
}

test!(the_rnr_delay_is_short_only_if_both_sides_wait_for_receives, IpAddress, Rc);
fn the_rnr_delay_is_short_only_if_both_sides_wait_for_receives(env: &Env) -> Result {
    for (waits, delay) in [([true, true], SHORT), ([true, false], LONG), ([false, true], LONG)] {
        let [client, server] = waits.map(|waits| {
            let mut worker = worker(env)?;
            let spec = if waits { Rc::new().wait_for_receives() } else { Rc::new() };
            anyhow::Ok(Side { qp: worker.create_qp(spec)?, worker })
        });
        let (mut client, mut server) = (client?, server?);
        let (mut listener, address) = listen(env)?;
        let connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), b"")?;
        let _accepted = listener.wait_request(PATIENCE)?.accept(server.target(), b"")?;
        let _connected = connecting.finish(client.target(), PATIENCE)?;
        for (side, waits) in [client, server].iter().zip(waits) {
            let attr = side.worker.query_qp(side.qp)?;
            assert_eq!((attr.min_rnr_timer, attr.rnr_retry), (delay, Some(6 + u8::from(waits))));
        }
    }
    Ok(())
}

test!(a_connection_of_the_default_spec_carries_inline_data, IpAddress);
fn a_connection_of_the_default_spec_carries_inline_data(env: &Env) -> Result {
    let [(mut client, _near), (mut server, _far)] = link(env, env.addresses()[0], [b"", b""])?;
    let message = pattern(5, client.worker.qp_caps(client.qp)?.max_inline as usize);
    server.worker.recv(server.qp, server.worker.pd().alloc_buf(message.len())?, 0)?;
    client.worker.post(client.qp, Op::send_inline(&message), 0)?;
    client.worker.successes::<1>()?;
    assert_eq!(server.worker.successes::<1>()?[0].data(), message);
    Ok(())
}
