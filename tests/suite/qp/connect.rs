//! Connecting in one call: the defaults, each override, and peers that cannot be reached.

use super::lone;
use crate::capability::Capability::{Infiniband, Roce};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Gid, Mtu, QpAttr, QpSpec, QpState, Transport};
use std::time::Duration;

/// Connects two specs, checks that they carry a message, and returns what the device has for each.
fn connected(env: &Env, a: impl Into<QpSpec>, b: impl Into<QpSpec>) -> Result<[QpAttr; 2]> {
    let mut worker = worker(env)?;
    let (a, b) = connect(&mut worker, on_port(env, a), on_port(env, b))?;
    ping(&mut worker, a, b)?;
    Ok([worker.query_qp(a)?, worker.query_qp(b)?])
}

test!(the_defaults_are_an_active_port_its_mtu_a_routable_gid_and_finite_retries, Rc);
fn the_defaults_are_an_active_port_its_mtu_a_routable_gid_and_finite_retries(env: &Env) -> Result {
    let Pair { worker, pd, a, b } = Pair::within(worker(env)?, Rc::new().into())?;
    let (port, attr) = (pd.context().default_port()?, worker.query_qp(a)?);
    let (mine, theirs) = (worker.endpoint(a)?, worker.endpoint(b)?);
    assert_eq!(
        (attr.state, attr.port, attr.mtu),
        (Some(QpState::RTS), Some(port.port), Some(port.active_mtu))
    );
    assert_eq!((attr.timeout, attr.retry_cnt), (Some(16), Some(6)));
    assert_eq!((attr.min_rnr_timer, attr.rnr_retry), (Some(26), Some(6)));
    assert_eq!((attr.max_rd_atomic, attr.max_dest_rd_atomic), (Some(16), Some(16)));
    assert_eq!((attr.dest_qp_num, attr.pkey_index), (Some(theirs.qp_num()), Some(0)));
    assert_eq!((attr.sq_psn, attr.rq_psn), (Some(mine.psn()), Some(theirs.psn())));
    assert!(attr.access.unwrap().contains(READ_WRITE));

    let (gid, path) = (pd.context().default_gid(port.port)?, attr.path.unwrap());
    assert_eq!((mine.gid(), mine.lid(), mine.needs_gid()), (gid.gid, port.lid, env.has(Roce)));
    let route = path.grh.map(|route| (route.dgid, route.sgid_index.into(), route.hop_limit));
    assert_eq!(route, env.has(Roce).then_some((gid.gid, gid.index, 64)));
    assert!(!env.has(Infiniband) || path.dlid == port.lid);
    Ok(())
}

test!(two_sides_with_different_mtus_both_take_the_smaller, Rc, Uc);
fn two_sides_with_different_mtus_both_take_the_smaller(env: &Env) -> Result {
    for spec in [on_port(env, Rc::new()), on_port(env, Uc::new())] {
        let mut worker = worker(env)?;
        let (a, b) = connect(&mut worker, spec.clone().mtu(Mtu::B8192), spec.mtu(Mtu::B512))?;
        for (from, to) in [(a, b), (b, a)] {
            assert_eq!(worker.query_qp(from)?.mtu, Some(Mtu::B512));
            worker.recv(to, worker.pd().alloc_buf(5000)?, 0)?;
            worker.post(from, Op::send(worker.pd().buf_from(&pattern(0, 5000))?), 1)?;
            assert_same(worker.successes::<2>()?[0].data(), &pattern(0, 5000));
        }
    }
    Ok(())
}

test!(timers_and_retries_can_be_overridden, Rc);
fn timers_and_retries_can_be_overridden(env: &Env) -> Result {
    let brief = Rc::new().ack_timeout(Duration::from_secs(1)).rnr_delay(Duration::from_micros(640));
    let endless = Rc::new().ack_timeout(Duration::MAX).rnr_delay(Duration::MAX);
    let attrs = connected(env, brief.retries(2).rnr_retries(0), endless.retries(7).rnr_retries(7))?;
    let timers =
        attrs.map(|a| [a.timeout, a.min_rnr_timer, a.retry_cnt, a.rnr_retry].map(Option::unwrap));
    assert_eq!(timers, [[18, 12, 2, 0], [0, 0, 7, 7]]);
    Ok(())
}

test!(a_side_has_no_more_reads_under_way_than_its_peer_serves, Rc);
fn a_side_has_no_more_reads_under_way_than_its_peer_serves(env: &Env) -> Result {
    let attrs = connected(env, Rc::new().max_reads(8), Rc::new().max_reads(2))?;
    let reads = attrs.map(|attr| (attr.max_rd_atomic.unwrap(), attr.max_dest_rd_atomic.unwrap()));
    assert_eq!(reads, [(2, 8), (2, 2)]);
    // More than the device has is cut down, not refused.
    connected(env, Rc::new().max_reads(u8::MAX), Rc::new().max_reads(u8::MAX)).map(drop)
}

test!(a_read_from_a_peer_that_serves_none_is_refused, Rc);
fn a_read_from_a_peer_that_serves_none_is_refused(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (a, b) = connect(&mut worker, reliable(env), reliable(env).max_reads(0))?;
    let region = worker.pd().alloc_region(8, READ_WRITE)?;
    // A device would keep it waiting for ever, and all that comes after it.
    for qp in [a, b] {
        refused(
            worker.post(qp, Op::read(&region, region.remote()), 0),
            ErrorKind::Unsupported,
            &["READ"],
        );
    }
    ping(&mut worker, a, b)
}

test!(the_path_can_be_overridden, Rc);
fn the_path_can_be_overridden(env: &Env) -> Result {
    let ctx = env.open()?;
    let port = env.port().map_or_else(|| ctx.default_port().map(|port| port.port), Ok)?;
    // The last is not the default on RoCE, or is the only one.
    let entry = ctx.gids(port)?.into_iter().rfind(|entry| !entry.gid.is_link_local());
    let entry = entry.map_or_else(|| ctx.default_gid(port), Ok)?;
    let spec = Rc::new().gid_index(entry.index as u8).pkey_index(0).service_level(1);
    let spec = spec.traffic_class(32).hop_limit(9).flow_label(0x5_4321);

    let [attr, _] = connected(env, spec.clone(), spec)?;
    let (path, route) = (attr.path.unwrap(), attr.path.unwrap().grh.unwrap());
    assert_eq!((route.dgid, route.sgid_index.into()), (entry.gid, entry.index));
    assert_eq!((route.traffic_class, route.flow_label), (32, 0x5_4321));
    // On RoCE the kernel takes these two from the network's configuration.
    assert!(env.has(Roce) || (route.hop_limit, path.service_level) == (9, 1));
    Ok(())
}

test!(a_second_port_can_be_chosen, Sim, Mlx5);
fn a_second_port_can_be_chosen(env: &Env) -> Result {
    let device = env.another_sim(|builder| builder.ports(2))?;
    let mut worker = worker_on(env, &Context::open(device.name())?.alloc_pd()?, 16)?;
    let (a, b) = connect(&mut worker, Rc::new().into(), Rc::new().port(2).into())?;
    assert_eq!((worker.query_qp(a)?.port, worker.query_qp(b)?.port), (Some(1), Some(2)));
    assert!(worker.context().gids(2)?.iter().all(|entry| entry.port == 2));
    ping(&mut worker, a, b)
}

test!(a_queue_pair_can_forbid_what_a_region_allows, Rc);
fn a_queue_pair_can_forbid_what_a_region_allows(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, Rc::new().access(Access::REMOTE_READ))?;
    let region = region_of(&pd, b"kept", READ_WRITE)?;
    worker.post(a, Op::read(pd.alloc_buf(4)?, region.remote()), 0)?;
    worker.successes::<1>()?;
    worker.post(a, Op::write_inline(b"lost", region.remote()), 1)?;
    refused(worker.report()?.result(), ErrorKind::RequestFailed, &["remote"]);
    assert_eq!(region.to_vec(..)?, b"kept");
    Ok(())
}

test!(an_endpoint_is_the_same_each_time_it_is_asked_for, Rc);
fn an_endpoint_is_the_same_each_time_it_is_asked_for(env: &Env) -> Result {
    let qp = lone(env, Rc::new())?;
    let first = qp.endpoint()?;
    assert_eq!(qp.endpoint()?, first);
    qp.connect(&first)?;
    assert_eq!(
        (qp.endpoint()?, first.transport(), first.qp_num()),
        (first, Transport::Rc, qp.qp_num())
    );
    Ok(())
}

test!(a_peer_with_a_format_of_its_own_is_described_field_by_field, Rc);
fn a_peer_with_a_format_of_its_own_is_described_field_by_field(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (a, b) = (worker.create_qp(reliable(env))?, worker.create_qp(reliable(env))?);
    for (qp, peer) in [(a, worker.endpoint(b)?), (b, worker.endpoint(a)?)] {
        let gid = if peer.needs_gid() { peer.gid() } else { Gid::default() };
        let described = Endpoint::new(Transport::Rc, peer.qp_num()).with_psn(peer.psn());
        worker.connect(qp, &described.with_lid(peer.lid()).with_gid(gid))?;
        assert_eq!(worker.query_qp(qp)?.max_rd_atomic, Some(1));
    }
    ping(&mut worker, a, b)
}

test!(a_peer_that_cannot_be_reached_is_refused_and_the_queue_pair_stays_new, Rc, Ud);
fn a_peer_that_cannot_be_reached_is_refused_and_the_queue_pair_stays_new(env: &Env) -> Result {
    let (qp, ud) = (lone(env, Rc::new())?, lone(env, Ud::new())?);
    let good = qp.endpoint()?;
    refused(qp.connect(&ud.endpoint()?), ErrorKind::InvalidInput, &["UD", "this QP is RC"]);
    refused(ud.connect(&ud.endpoint()?), ErrorKind::InvalidInput, &["no connection"]);
    refused(qp.connect(&good.with_psn(1 << 24)), ErrorKind::InvalidInput, &["24 bits"]);
    refused(qp.connect(&good.with_mtu(Mtu::from_raw(0))), ErrorKind::InvalidInput, &["MTU"]);
    let missing = if env.has(Roce) { "GID" } else { "LID" };
    refused(qp.connect(&Endpoint::new(Transport::Rc, 5)), ErrorKind::Unreachable, &[missing]);
    if env.has(Roce) {
        let six = good.with_gid("2001:db8::1".parse()?);
        refused(qp.connect(&six), ErrorKind::Unreachable, &["IPv4 and IPv6", "gid_index"]);
    }
    let empty_slot = lone(env, Rc::new().gid_index(200))?;
    refused(empty_slot.endpoint(), ErrorKind::InvalidInput, &["slot 200"]);
    Ok(qp.connect(&good)?)
}

test!(infiniband_and_ethernet_do_not_connect, Sim, Mlx5);
fn infiniband_and_ethernet_do_not_connect(env: &Env) -> Result {
    let link = if env.has(Roce) { verbs_sim::Link::InfiniBand } else { verbs_sim::Link::Roce };
    let device = env.another_sim(|builder| builder.link(link))?;
    let mut other = worker_on(env, &Context::open(device.name())?.alloc_pd()?, 16)?;
    let result = connect_across(&mut worker(env)?, &mut other, Rc::new().into());
    refused(result, ErrorKind::Unreachable, &["InfiniBand", "Ethernet"]);
    Ok(())
}

test!(a_datagram_key_that_does_not_fit_is_refused_not_cut, Ud);
fn a_datagram_key_that_does_not_fit_is_refused_not_cut(env: &Env) -> Result {
    let qp = lone(env, Ud::new())?;
    refused(qp.path_to(&qp.endpoint()?.with_key(1 << 32)), ErrorKind::InvalidInput, &["32 bits"]);
    Ok(())
}
