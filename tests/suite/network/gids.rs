//! Which GID is chosen on a port with several VLANs, subnets and containers.

use super::{Network, Place, TABLE, ip};
use crate::fixture::{Reports, worker_on};
use crate::harness::{Env, Launch, Link, Result, free_port, peer, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{AhAttr, Gid, GidEntry, GidSelector, QpSpec};
use serde_json::Value;
use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddrV6};

fn gid(address: &str) -> Gid {
    address.parse().expect("an address")
}

fn worker_of(env: &Env, device: &str) -> Result<Worker> {
    Ok(worker_on(env, &Context::open(device)?.alloc_pd()?, 64)?)
}

/// The local entry of the path that `ctx` would take to `peer`.
fn source_for(ctx: &Context, from: Option<&GidSelector>, peer: &str) -> Result<GidEntry> {
    let slot = AhAttr::resolve(ctx, 1, from, gid(peer))?.grh.expect("a global route").sgid_index;
    Ok(ctx.query_gid(1, slot.into())?.expect("a used slot"))
}

/// The server has the client's endpoint first, and sends to it. Returns the GID that it announces.
fn serve(server: &mut Worker, client: &mut Worker, spec: QpSpec, from: &str) -> Result<Gid> {
    let (s, c) = (server.create_qp(spec.clone())?, client.create_qp(spec.gid(from.parse()?))?);
    server.connect(s, &client.endpoint(c)?)?;
    let own = server.endpoint(s)?;
    if own.transport().is_connected() {
        client.connect(c, &own)?;
    }
    client.recv(c, client.pd().alloc_buf(8)?, 0)?;
    server.post(s, Op::send_inline(b"hello"), 1)?;
    server.successes::<1>()?;
    let [received] = client.successes()?;
    Ok(received.sender().and_then(|sender| sender.gid()).unwrap_or(own.gid()))
}

test!(the_gid_is_the_one_that_the_route_to_the_peer_uses, Guest, Rxe, !RdmaCore65; alone());
fn the_gid_is_the_one_that_the_route_to_the_peer_uses(env: &Env) -> Result {
    let network = Network::new(env)?;
    let (storage, compute) = (network.cable.vlan(100), network.cable.vlan(200));
    // These take the first slots, and start most like the routed peers' addresses.
    let first = storage.near.add_address("198.51.100.1/28");
    storage.near.add_address("2001:db8:8::1/64");
    compute.near.add_address("203.0.113.33/28");
    compute.subnet("203.0.113.1/28", "203.0.113.2/28");
    compute.subnet("2001:db8:2::1/64", "2001:db8:2::2/64");
    compute.far.add_address("198.51.100.130/28");
    ip(&format!(
        "route add 198.51.100.128/28 via 203.0.113.2 dev near0.200 src 203.0.113.1 table {TABLE}; \
         route add 2001:db8:9::/64 via 2001:db8:2::3 dev near0.200; \
         route add 192.0.2.0/24 via 203.0.113.3 dev near0.200 metric 500"
    ));
    let (mut near, mut far) = (worker_of(env, "near")?, worker_of(env, "far")?);
    let ctx = near.context().clone();
    assert_eq!(ctx.default_gid(1)?.gid, first);

    for (peer, own) in [
        ("203.0.113.2", "203.0.113.1"),
        ("2001:db8:2::2", "2001:db8:2::1"),
        ("198.51.100.130", "203.0.113.1"),
    ] {
        for spec in [QpSpec::from(Rc::new()), Ud::new().into()] {
            assert_eq!(serve(&mut near, &mut far, spec, peer)?, gid(own), "towards {peer}");
        }
    }
    for (peer, own) in [
        ("203.0.113.34", "203.0.113.33"),
        ("2001:db8:9::9", "2001:db8:2::1"),
        // The host's best route leaves by another NIC, and this port has the second best.
        ("192.0.2.200", "203.0.113.1"),
    ] {
        assert_eq!(source_for(&ctx, None, peer)?.gid, gid(own), "towards {peer}");
    }

    // All VLANs have the same link-local address, so only an interface or a scope tells them apart.
    let on_vlan = source_for(&ctx, Some(&"near0.200".parse()?), "fe80::9")?;
    assert!(on_vlan.gid.is_link_local() && source_for(&ctx, None, "fe80::9")?.gid.is_link_local());
    assert_eq!(ctx.gid_netdev(&on_vlan).as_deref(), Some("near0.200"));
    let scoped = SocketAddrV6::new(Ipv6Addr::from(on_vlan.gid), 1, 0, on_vlan.ifindex.unwrap());
    let cq = ctx.create_cq(8)?;
    let qp = rdma_verbs::Qp::builder(near.pd(), Rc::new().gid_hint(scoped.into()), &cq).build()?;
    let path = qp.path_to(&qp.endpoint()?)?;
    assert_eq!(u32::from(path.grh.unwrap().sgid_index), on_vlan.index);

    // An interface that is down keeps its GIDs.
    let waiting = near.create_qp(Rc::new())?;
    assert_eq!(near.endpoint(waiting)?.gid(), first);
    ip("link set near0.100 down");
    assert!(ctx.gids(1)?.iter().any(|entry| entry.gid == first));
    assert!(ctx.usable_gids(1)?.iter().all(|entry| entry.gid != first));
    let next = ctx.default_gid(1)?;
    assert_eq!(ctx.gid_netdev(&next).as_deref(), Some("near0.200"));
    assert_eq!(near.endpoint(waiting)?.gid(), next.gid);
    Ok(())
}

/// What a new queue pair on `near` announces: by default, in the shared subnet, and on `interface`.
fn announcements(env: &Env, interface: &str) -> Result<String> {
    let mut worker = worker_of(env, "near")?;
    let mut found = Vec::new();
    for selector in [None, Some("198.51.100.0/28".parse()?), Some(interface.parse()?)] {
        let qp = worker.create_qp(selector.into_iter().fold(Rc::new(), Rc::gid))?;
        let gid = worker.endpoint(qp).map(|endpoint| endpoint.gid());
        found.push(match gid {
            Ok(gid) if gid.is_link_local() => "link-local".into(),
            Ok(gid) => Ipv6Addr::from(gid).to_canonical().to_string(),
            Err(error) => format!("{:?}", error.kind()),
        });
    }
    Ok(found.join(" "))
}

peer!(announce);
fn announce(env: &Env, link: &mut Link) -> Result {
    link.send(announcements(env, "pod0")?)
}

/// The warnings of `verbs info` in `place`, and the reason for its default GID.
fn info_in(env: &Env, place: &Place) -> Result<(String, String)> {
    let report = place.enter(env.verbs()).args(["info", "--json"]).succeed();
    let report: Value = serde_json::from_str(&report)?;
    let reason = &report["devices"][0]["ports"][0]["default_gid"]["reason"];
    Ok((report["warnings"].to_string(), reason.to_string()))
}

test!(a_process_announces_an_address_of_its_own_namespace, Guest, Rxe, !RdmaCore65; alone());
fn a_process_announces_an_address_of_its_own_namespace(env: &Env) -> Result {
    let network = Network::new(env)?;
    let in_place = |place: &Place| -> Result<String> {
        let mut peer = env.peer_with(announce, |suite| place.enter(suite))?;
        let found = String::from_utf8(peer.recv()?)?;
        peer.finish().map(|()| found)
    };
    let near0 = &network.cable.near;
    near0.add_address("198.51.100.1/28");
    let pod = near0.container("pod", "198.51.100.2/28");
    assert_eq!(in_place(&pod)?, "198.51.100.2 198.51.100.2 198.51.100.2");
    assert_eq!(Context::open_first()?.name(), "near", "`far` is listed first, and has no address");

    // The host renews its address, while a second container starts and takes the free slot.
    near0.delete_address("198.51.100.1/28");
    near0.container("second", "198.51.100.3/28");
    assert_eq!(announcements(env, "near0")?, "link-local Unreachable link-local");
    assert!(!["near", "far"].contains(&Context::open_first()?.name()));
    let (warnings, _) = info_in(env, &network.near)?;
    assert!(warnings.contains("near: port 1 has no address in this network namespace but link-"));
    near0.add_address("198.51.100.1/28");
    assert_eq!(announcements(env, "near0")?, "198.51.100.1 198.51.100.1 198.51.100.1");
    let named = Context::open("near")?.find_gid(1, &"198.51.100.2".parse()?)?;
    assert_eq!(named.gid, gid("198.51.100.2"), "an address that is named may be anybody's");

    // A container with no interface on the port can only borrow.
    ip("netns exec pod ip link delete pod0");
    let (warnings, reason) = info_in(env, &pod)?;
    assert!(warnings.contains("port 1 has no address in this network namespace;"), "{warnings}");
    assert!(reason.contains("this network namespace has none"), "{reason}");
    Ok(())
}

test!(the_commands_need_only_the_peers_address, Guest, Rxe, !RdmaCore65; alone());
fn the_commands_need_only_the_peers_address(env: &Env) -> Result {
    let network = Network::new(env)?;
    let [dead_end, shared] = [100, 200].map(|id| network.cable.vlan(id));
    network.cable.near.add_address("198.51.100.1/28");
    network.cable.far.add_address("198.51.100.17/28");
    dead_end.near.add_address("198.51.100.33/28");
    dead_end.far.add_address("198.51.100.49/28");
    let four = shared.subnet("203.0.113.1/28", "203.0.113.2/28");
    let six = shared.subnet("2001:db8:2::1/64", "2001:db8:2::2/64");

    // In the last run each end sees all devices, and must find its own.
    for (words, ends, has_own_host, dscp) in [
        ("pingpong -n 5 -s 64", four, true, 26),
        ("bench write -n 5 -s 64", six, true, 26),
        ("pingpong -n 5 -s 64 --tclass 40", six, false, 10),
    ] {
        let (port, mut capture) = (free_port(), shared.far.capture()?);
        let end = |place: &Place| {
            let mut verbs = if has_own_host { place.enter(env.verbs()) } else { env.verbs() };
            verbs.args(words.split(' ')).args(["--timeout=60", &format!("--port={port}")]);
            verbs.env("VERBS_TRAFFIC_CLASS", "104");
            verbs
        };
        let server = end(&network.far).start();
        server.wait_for_output("waiting for a client");
        let client = end(&network.near).arg(ends[1].to_string()).succeed();
        assert!(client.contains("near") && server.succeed().contains("far"), "{words}");
        let seen: BTreeSet<_> = capture.packets().iter().map(|it| (it.source, it.dscp)).collect();
        assert_eq!(seen, ends.map(|end| (end, dscp)).into(), "{words}");
    }
    Ok(())
}
