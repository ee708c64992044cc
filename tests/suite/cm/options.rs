//! The options of listeners and connectors, and the parts of a spec that the manager honours.

use super::{Side, join, listen};
use crate::fixture::{PATIENCE, readable, refused, worker};
use crate::harness::{Env, Result, test};
use rdma_verbs::QpAttr;
use rdma_verbs::cm::{CmOptions, Connector, Listener};
use rdma_verbs::prelude::*;
use std::time::Duration;

/// The attributes of a client's queue pair and a server's, once they have talked.
fn connected(env: &Env, ends: [(Rc, CmOptions); 2]) -> Result<[QpAttr; 2]> {
    let [(near, connecting), (far, listening)] = ends;
    let mut listener = Listener::bind_with((env.addresses()[0], 0).into(), &listening)?;
    let connector = Connector::resolve_with(None, listener.local_addr(), &connecting, PATIENCE)?;
    let [mut client, mut server] = [Side::of(worker(env)?, near)?, Side::of(worker(env)?, far)?];
    let _ends = join((&mut client, connector), (&mut server, &mut listener))?;
    client.reach(&mut server)?;
    Ok([client.worker.query_qp(client.qp)?, server.worker.query_qp(server.qp)?])
}

test!(the_class_is_the_specs_then_the_options_then_the_clients, IpAddress, Roce);
fn the_class_is_the_specs_then_the_options_then_the_clients(env: &Env) -> Result {
    let end = |class: Option<u8>, tos: Option<u8>| {
        let spec = class.into_iter().fold(Rc::new(), Rc::traffic_class);
        (spec, tos.into_iter().fold(CmOptions::new(), CmOptions::type_of_service))
    };
    for (client, server, expected) in [
        (end(None, Some(40)), end(None, None), [40, 40]),
        (end(None, Some(40)), end(None, Some(80)), [40, 80]),
        (end(Some(104), Some(40)), end(Some(0), Some(80)), [104, 0]),
    ] {
        let paths = connected(env, [client, server])?.map(|attr| attr.path.unwrap());
        assert_eq!(paths.map(|path| path.grh.unwrap().traffic_class), expected);
    }
    Ok(())
}

test!(each_end_has_its_own_timers_and_retries, IpAddress, !Iwarp);
fn each_end_has_its_own_timers_and_retries(env: &Env) -> Result {
    let timeout = |timeout| CmOptions::new().ack_timeout(timeout);
    let spec = Rc::new().ack_timeout(Duration::from_secs(1));
    let odd = spec.clone().retries(3).rnr_retries(2).rnr_delay(Duration::from_micros(640));
    let [near, far] =
        connected(env, [(odd, CmOptions::new()), (spec.clone(), timeout(Duration::from_secs(2)))])?;
    let timers =
        |a: QpAttr| [a.timeout, a.retry_cnt, a.rnr_retry, a.min_rnr_timer].map(Option::unwrap);
    assert_eq!([timers(near), timers(far)], [[18, 3, 2, 12], [19, 6, 6, 26]]);
    for (asked, code) in [(Duration::from_secs(4), 20), (Duration::MAX, 0)] {
        let ends =
            connected(env, [(spec.clone(), timeout(asked)), (spec.clone(), CmOptions::new())])?;
        assert_eq!(ends.map(|attr| attr.timeout), [Some(code), Some(18)]);
    }
    Ok(())
}

test!(a_spec_sets_the_rest_of_its_own_path, Sim, Mlx5);
fn a_spec_sets_the_rest_of_its_own_path(env: &Env) -> Result {
    let spec = Rc::new().service_level(3).hop_limit(9).flow_label(0xabcde);
    let ends = connected(env, [(spec, CmOptions::new()), (Rc::new(), CmOptions::new())])?;
    let [near, far] = ends.map(|attr| attr.path.unwrap());
    // On InfiniBand the level is the subnet manager's.
    let level = if env.has(crate::capability::Capability::Roce) { 3 } else { 0 };
    assert_eq!((near.service_level, far.service_level), (level, 0));
    assert!(near.grh.is_none_or(|route| (route.hop_limit, route.flow_label) == (9, 0xabcde)));
    Ok(())
}

test!(the_manager_connects_without_ece, IpAddress, Mlx5);
fn the_manager_connects_without_ece(env: &Env) -> Result {
    let side = || Side::of(worker(env)?, Rc::new().negotiate_ece(true));
    let (mut client, mut server, (mut listener, address)) = (side()?, side()?, listen(env)?);
    let connector = Connector::resolve(address, PATIENCE)?;
    let _ends = join((&mut client, connector), (&mut server, &mut listener))?;
    for Side { worker, qp } in [&client, &server] {
        assert_eq!((worker.negotiated_ece(*qp)?, worker.endpoint(*qp)?.ece()), (None, None));
    }
    client.reach(&mut server)
}

#[cfg(feature = "mlx5")]
test!(a_managed_connection_takes_another_udp_source_port, Sim, Mlx5, Roce);
#[cfg(feature = "mlx5")]
fn a_managed_connection_takes_another_udp_source_port(env: &Env) -> Result {
    let [(mut client, _near), (mut server, _far)] =
        super::link(env, env.addresses()[0], [&[], &[]])?;
    let path = rdma_verbs::mlx5::QpPath::in_worker(&client.worker, client.qp)?;
    path.set_udp_source_port(50_000)?;
    assert_eq!(path.udp_source_port()?, 50_000);
    client.reach(&mut server)
}

test!(connectors_share_a_port_only_if_they_reuse_it, IpAddress);
fn connectors_share_a_port_only_if_they_reuse_it(env: &Env) -> Result {
    let ((_listener, peer), reuse) = (listen(env)?, CmOptions::new().reuse_address(true));
    let from = |local, options| Connector::resolve_with(Some(local), peer, options, PATIENCE);
    let first = from((peer.ip(), 0).into(), &reuse)?;
    let (local, plain) = (first.local_addr(), CmOptions::new());
    assert_eq!(from(local, &reuse)?.local_addr(), local);
    refused(from(local, &plain), ErrorKind::Busy, &[&local.to_string()]);
    refused(Listener::bind_with(local, &reuse), ErrorKind::Busy, &[]);
    refused(from("[::1]:0".parse()?, &plain), ErrorKind::InvalidInput, &["IPv4 and IPv6"]);
    let none = CmOptions::new().backlog(0);
    refused(Listener::bind_with(local, &none), ErrorKind::InvalidInput, &["backlog"]);
    Ok(())
}

// InfiniBand and RoCE drop such a request without a word, and the client repeats it.
test!(a_request_beyond_the_backlog_is_refused_on_iwarp, Iwarp);
fn a_request_beyond_the_backlog_is_refused_on_iwarp(env: &Env) -> Result {
    let listener =
        Listener::bind_with((env.addresses()[0], 0).into(), &CmOptions::new().backlog(1))?;
    let resolve = || Connector::resolve(listener.local_addr(), PATIENCE);
    let [mut first, mut second] = [Side::new(env)?, Side::new(env)?];
    let mut waiting = resolve()?.start(first.target(), &[])?;
    assert!(readable(&listener, PATIENCE));
    refused(resolve()?.connect(second.target(), &[], PATIENCE), ErrorKind::ConnectionRefused, &[]);
    assert!(!waiting.is_answered()?);
    drop(listener);
    Ok(())
}

#[cfg(feature = "tokio")]
test!(an_awaited_resolve_takes_options_too, Sim, Mlx5, Roce);
#[cfg(feature = "tokio")]
fn an_awaited_resolve_takes_options_too(env: &Env) -> Result {
    let ((mut listener, peer), options) = (listen(env)?, CmOptions::new().type_of_service(40));
    let [mut client, mut server] = [Side::new(env)?, Side::new(env)?];
    crate::tokio::run(async {
        let connector = Connector::resolve_with_async(None, peer, &options, PATIENCE).await?;
        let _ends = join((&mut client, connector), (&mut server, &mut listener))?;
        let path = server.worker.query_qp(server.qp)?.path.unwrap();
        assert_eq!(path.grh.unwrap().traffic_class, 40);
        Ok(())
    })
}
