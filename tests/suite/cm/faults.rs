//! The simulator's connection manager: its ports' own addresses, and its faults.

use super::{Side, await_end, listen_on};
use crate::fixture::{PATIENCE, refused};
use crate::harness::{Env, Result, test};
use rdma_verbs::cm::{Connection, ConnectionEvent, Connector, Listener};
use rdma_verbs::prelude::*;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;
use verbs_sim::{Builder, Device};

/// A device that soon gives up on an answer, but not on one that a busy machine delays.
fn hasty(nic: Builder) -> Builder {
    nic.cm_timeout(Duration::from_secs(2))
}

/// Connects a client on `near` to a listener on `far`, by the addresses at `index` of their ports.
fn link(env: &Env, near: &Device, far: &Device, index: usize) -> Result<[(Side, Connection); 2]> {
    let (from, to) = (near.ip_addresses(1)[index], far.ip_addresses(1)[index]);
    let (mut listener, address) = listen_on(to)?;
    let (mut client, mut server) = (Side::on(env, near.name())?, Side::on(env, far.name())?);
    let connector = Connector::resolve_from(from, address, PATIENCE)?;
    assert_eq!(connector.device_name(), near.name());
    let connecting = connector.start(client.target(), &[])?;
    let request = listener.wait_request(PATIENCE)?;
    assert_eq!((request.device_name(), request.peer_addr().ip()), (far.name(), from));
    let mut accepted = request.accept(server.target(), &[])?;
    let connected = connecting.finish(client.target(), PATIENCE)?;
    assert_eq!(accepted.wait_event(PATIENCE)?, ConnectionEvent::Established);
    Ok([(client, connected), (server, accepted)])
}

test!(two_devices_connect_by_each_of_their_own_addresses, Sim, Mlx5);
fn two_devices_connect_by_each_of_their_own_addresses(env: &Env) -> Result {
    let other = env.another_sim(|nic| nic.mtu(1024))?;
    assert!(matches!(other.ip_addresses(1)[..], [IpAddr::V4(_), IpAddr::V6(_)]));
    for index in 0..2 {
        let [(mut client, _near), (mut server, _far)] = link(env, env.sim(), &other, index)?;
        assert_eq!(client.worker.query_qp(client.qp)?.mtu, rdma_verbs::Mtu::from_bytes(1024));
        client.reach(&mut server)?;
        server.reach(&mut client)?;
    }
    assert_eq!((env.sim().cm_ids(), other.cm_ids()), (0, 0));
    Ok(())
}

test!(a_wildcard_takes_requests_for_every_device_and_all_of_loopback, Sim, Mlx5);
fn a_wildcard_takes_requests_for_every_device_and_all_of_loopback(env: &Env) -> Result {
    let other = env.another_sim(|nic| nic)?;
    let (mut listener, address) = listen_on("::".parse()?)?;
    refused(Listener::bind((Ipv4Addr::LOCALHOST, address.port()).into()), ErrorKind::Busy, &[]);
    let loopback = ["127.0.0.1", "127.9.8.7", "::1"].map(|ip| (ip.parse().unwrap(), env.sim()));
    for (ip, nic) in loopback.into_iter().chain([(other.ip_addresses(1)[0], &other)]) {
        let (address, mut client) =
            (SocketAddr::new(ip, address.port()), Side::on(env, nic.name())?);
        let _waiting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
        let request = listener.wait_request(PATIENCE)?;
        assert_eq!((request.local_addr(), request.device_name()), (address, nic.name()));
    }
    Ok(())
}

test!(threads_find_their_own_devices_at_the_same_address, Sim, Mlx5);
fn threads_find_their_own_devices_at_the_same_address(env: &Env) -> Result {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 7471));
    let (_ours, kind) = (Listener::bind(address)?, env.plan().simulate.clone().unwrap_or_default());
    let other_test = move || -> Result {
        let nic = kind.parse::<Builder>()?.build()?;
        let _theirs = Listener::bind(address)?;
        assert_eq!(Connector::resolve(address, PATIENCE)?.device_name(), nic.name());
        Ok(())
    };
    std::thread::spawn(other_test).join().expect("the thread ends")
}

test!(an_address_that_no_port_has_is_named, Sim, Mlx5);
fn an_address_that_no_port_has_is_named(env: &Env) -> Result {
    let gone = env.another_sim(|nic| nic)?.ip_addresses(1);
    for ip in gone.into_iter().chain(["198.51.100.1".parse()?]) {
        let (address, name) = (SocketAddr::new(ip, 7471), ip.to_string());
        refused(Listener::bind(address), ErrorKind::NoDevice, &[&name]);
        refused(Connector::resolve(address, PATIENCE), ErrorKind::Unreachable, &[&name]);
    }
    Ok(())
}

test!(an_address_follows_its_gid, Sim, Mlx5, Roce);
fn an_address_follows_its_gid(env: &Env) -> Result {
    let (nic, old) = (env.sim(), env.sim().ip_addresses(1)[0]);
    let mut new = nic.gid(1, 3).expect("the IPv4 GID");
    new.address = [0x2001, 0xdb8, 0, 0, 0, 0, 0, new.address.segments()[7]].into();
    nic.set_gid(1, 3, None);
    nic.set_gid(1, 7, Some(new));
    refused(Listener::bind((old, 0).into()), ErrorKind::NoDevice, &[]);
    assert_eq!(nic.ip_addresses(1)[0], new.address);
    let [(mut client, _near), (mut server, _far)] = link(env, nic, nic, 0)?;
    client.reach(&mut server)
}

test!(a_connection_outlasts_an_announced_change_of_address, Sim, Mlx5);
fn a_connection_outlasts_an_announced_change_of_address(env: &Env) -> Result {
    let [(mut client, mut near), (mut server, _far)] = link(env, env.sim(), env.sim(), 0)?;
    env.sim().announce_address_change(1);
    assert!(crate::fixture::readable(&near, Duration::ZERO));
    assert_eq!(near.poll_event()?, None);
    client.reach(&mut server)
}

test!(a_lost_request_times_out_in_the_manager, Sim, Mlx5);
fn a_lost_request_times_out_in_the_manager(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.cm_timeout(Duration::from_millis(20)))?;
    let (mut listener, address) = listen_on(nic.ip_addresses(1)[0])?;
    let mut client = Side::on(env, nic.name())?;
    nic.lose_next_connect();
    let connected = Connector::resolve(address, PATIENCE)?.connect(client.target(), &[], PATIENCE);
    let error = connected.map_err(rdma_verbs::Error::from).unwrap_err();
    assert_eq!((error.kind(), error.errno()), (ErrorKind::TimedOut, Some(libc::ETIMEDOUT)));
    assert!(listener.poll_request()?.is_none());
    Ok(())
}

test!(
    a_peer_that_is_cut_off_ends_unnoticed_and_a_disconnect_times_out,
    Sim,
    Mlx5,
    !Memcheck,
    !Direct
);
fn a_peer_that_is_cut_off_ends_unnoticed_and_a_disconnect_times_out(env: &Env) -> Result {
    let (nic, other) = (env.another_sim(hasty)?, env.another_sim(|nic| nic)?);
    let [(_client, mut near), far] = link(env, &nic, &other, 0)?;
    other.lose_all_peers();
    drop(far);
    refused(near.wait_event(crate::fixture::MOMENT), ErrorKind::TimedOut, &[]);
    near.disconnect()?;
    await_end(&mut near)
}

// librdmacm leaks its own domain on a device that has gone.
test!(a_removal_ends_listeners_and_both_sides_of_connections, Sim, Mlx5; leaks());
fn a_removal_ends_listeners_and_both_sides_of_connections(env: &Env) -> Result {
    let other = env.another_sim(|nic| nic)?;
    let [(_client, mut near), (_server, mut far)] = link(env, env.sim(), &other, 0)?;
    let (mut listener, address) = listen_on(other.ip_addresses(1)[0])?;
    let mut late = Side::new(env)?;
    let unread = Connector::resolve_from(env.sim().ip_addresses(1)[0], address, PATIENCE)?;
    let unread = unread.start(late.target(), &[])?;
    assert!(crate::fixture::readable(&listener, PATIENCE));
    other.remove();
    await_end(&mut far)?;
    await_end(&mut near)?;
    refused(listener.wait_request(PATIENCE), ErrorKind::DeviceGone, &[]);
    refused(unread.finish(late.target(), PATIENCE), ErrorKind::ConnectionRefused, &[]);
    Ok(())
}
