//! Connections that are not made. Each gives an error that says why, and in time.

use super::{Side, assert_padded, link, listen};
use crate::capability::Capability;
use crate::fixture::{MOMENT, PATIENCE, Reports, pattern, refused};
use crate::harness::{Env, Result, test};
use rdma_verbs::cm::{Connector, Listener};
use rdma_verbs::prelude::*;
use std::time::{Duration, Instant};

test!(a_rejection_carries_its_private_data, IpAddress);
fn a_rejection_carries_its_private_data(env: &Env) -> Result {
    let ((mut listener, address), mut client) = (listen(env)?, Side::new(env)?);
    let connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), b"who")?;
    let request = listener.wait_request(PATIENCE)?;
    assert_padded(request.private_data(), b"who");
    assert_eq!((request.local_addr(), request.device_name()), (address, env.open()?.name()));
    request.reject(&pattern(9, 148))?;
    let error = connecting.finish(client.target(), PATIENCE).unwrap_err();
    assert_padded(error.private_data(), &pattern(9, 148));
    refused(Err::<(), _>(error), ErrorKind::ConnectionRefused, &[&address.to_string()]);
    Ok(())
}

test!(a_dropped_request_is_refused, IpAddress);
fn a_dropped_request_is_refused(env: &Env) -> Result {
    let ((mut listener, address), mut client) = (listen(env)?, Side::new(env)?);
    let connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
    drop(listener.wait_request(PATIENCE)?);
    refused(connecting.finish(client.target(), PATIENCE), ErrorKind::ConnectionRefused, &[]);
    Ok(())
}

test!(a_port_with_no_listener_refuses, IpAddress);
fn a_port_with_no_listener_refuses(env: &Env) -> Result {
    let ((listener, address), mut client) = (listen(env)?, Side::new(env)?);
    drop(listener);
    let connected = Connector::resolve(address, PATIENCE)?.connect(client.target(), &[], PATIENCE);
    refused(connected, ErrorKind::ConnectionRefused, &[&address.to_string()]);
    Ok(())
}

test!(a_silent_peer_times_out_and_the_receives_come_back, IpAddress);
fn a_silent_peer_times_out_and_the_receives_come_back(env: &Env) -> Result {
    let ((_never_polled, address), mut client) = (listen(env)?, Side::new(env)?);
    client.post_recv()?;
    let (connector, started) = (Connector::resolve(address, PATIENCE)?, Instant::now());
    let connected = connector.connect(client.target(), &[], 4 * MOMENT);
    refused(connected, ErrorKind::TimedOut, &[&address.to_string(), "did not answer"]);
    // The kernel's own timeouts are 10 s on siw, and longer on RoCE.
    let in_time = || started.elapsed() < Duration::from_secs(8);
    assert!(in_time(), "{:?}", started.elapsed());
    client.worker.close_qp(client.qp)?;
    assert!(in_time() || env.has(Capability::Iwarp), "{:?}", started.elapsed());
    assert!(client.worker.report()?.into_buf().is_some());
    Ok(())
}

test!(a_client_that_gave_up_does_not_stop_the_listener, IpAddress);
fn a_client_that_gave_up_does_not_stop_the_listener(env: &Env) -> Result {
    let (mut listener, address) = listen(env)?;
    let [mut first, mut second] = [Side::new(env)?, Side::new(env)?];
    let connecting = Connector::resolve(address, PATIENCE)?.start(first.target(), &[])?;
    let request = listener.wait_request(PATIENCE)?;
    drop(connecting);
    // Whether the acceptance learns of it in time or not, no connection stays.
    let mut server = Side::new(env)?;
    if let Ok(mut connection) = request.accept(server.target(), &[]) {
        while connection.wait_event(PATIENCE)? != rdma_verbs::cm::ConnectionEvent::Disconnected {}
    }

    let mut server = Side::new(env)?;
    let connecting = Connector::resolve(address, PATIENCE)?.start(second.target(), &[])?;
    let _far = listener.wait_request(PATIENCE)?.accept(server.target(), &[])?;
    let _near = connecting.finish(second.target(), PATIENCE)?;
    second.reach(&mut server)
}

test!(an_idle_listener_times_out, IpAddress);
fn an_idle_listener_times_out(env: &Env) -> Result {
    let (mut listener, _) = listen(env)?;
    assert!(listener.poll_request()?.is_none());
    refused(listener.wait_request(MOMENT), ErrorKind::TimedOut, &[]);
    Ok(())
}

test!(a_port_in_use_is_busy, IpAddress);
fn a_port_in_use_is_busy(env: &Env) -> Result {
    let (_listener, address) = listen(env)?;
    refused(Listener::bind(address), ErrorKind::Busy, &[&address.to_string()]);
    Ok(())
}

test!(an_address_of_no_device_is_named, Guest);
fn an_address_of_no_device_is_named(_: &Env) -> Result {
    // The guest has no network card, and no route to this.
    let nowhere = "198.51.100.1:7471".parse()?;
    refused(Listener::bind(nowhere), ErrorKind::NoDevice, &["198.51.100.1"]);
    refused(Connector::resolve(nowhere, PATIENCE), ErrorKind::Unreachable, &["198.51.100.1"]);
    Ok(())
}

test!(too_much_private_data_is_refused, IpAddress);
fn too_much_private_data_is_refused(env: &Env) -> Result {
    let over = |limit| vec![1; 1 + if env.has(Capability::Iwarp) { 255 } else { limit }];
    let ((mut listener, address), mut client) = (listen(env)?, Side::new(env)?);
    let started = Connector::resolve(address, PATIENCE)?.start(client.target(), &over(56));
    refused(started, ErrorKind::MessageTooLong, &["private data"]);

    let _waiting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
    let accepted = listener.wait_request(PATIENCE)?.accept(Side::new(env)?.target(), &over(196));
    refused(accepted, ErrorKind::MessageTooLong, &["private data"]);

    let mut client = Side::new(env)?;
    let _waiting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
    refused(listener.wait_request(PATIENCE)?.reject(&over(148)), ErrorKind::MessageTooLong, &[]);
    Ok(())
}

test!(a_queue_pair_is_connected_once, IpAddress);
fn a_queue_pair_is_connected_once(env: &Env) -> Result {
    let [(mut client, _near), (mut server, _far)] = link(env, env.addresses()[0], [b"", b""])?;
    let (listener, address) = listen(env)?;
    let again = Connector::resolve(address, PATIENCE)?.start(client.target(), &[]);
    refused(again, ErrorKind::InvalidState, &[]);

    let mut waiting = Side::new(env)?;
    let _first = Connector::resolve(address, PATIENCE)?.start(waiting.target(), &[])?;
    let second = Connector::resolve(address, PATIENCE)?.start(waiting.target(), &[]);
    refused(second, ErrorKind::InvalidState, &["connection manager"]);
    drop(listener);
    client.reach(&mut server)
}

test!(a_request_is_finished_with_its_own_queue_pair, IpAddress);
fn a_request_is_finished_with_its_own_queue_pair(env: &Env) -> Result {
    let [mut one, mut other] = [Side::new(env)?, Side::new(env)?];
    let (_listener, address) = listen(env)?;
    let connecting = Connector::resolve(address, PATIENCE)?.start(one.target(), &[])?;
    refused(connecting.finish(other.target(), PATIENCE), ErrorKind::InvalidInput, &["QP"]);
    Ok(())
}

test!(only_rc_is_connected, IpAddress, Ud);
fn only_rc_is_connected(env: &Env) -> Result {
    let ((_listener, address), mut worker) = (listen(env)?, Side::new(env)?.worker);
    let qp = worker.create_qp(Ud::new())?;
    let started = Connector::resolve(address, PATIENCE)?.start((&mut worker, qp), &[]);
    refused(started, ErrorKind::InvalidInput, &["RC", "UD"]);
    Ok(())
}

test!(endpoints_on_iwarp_point_to_the_manager, Iwarp);
fn endpoints_on_iwarp_point_to_the_manager(env: &Env) -> Result {
    let side = Side::new(env)?;
    refused(side.worker.endpoint(side.qp), ErrorKind::Unsupported, &["connection manager"]);
    Ok(())
}
