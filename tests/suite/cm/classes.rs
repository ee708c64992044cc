//! The traffic class on the wire between two hosts.

use super::{Side, join};
use crate::device::environment::set;
use crate::fixture::{PATIENCE, connect_across, refused, worker_on};
use crate::harness::{Env, Link, Result, peer, test};
use crate::network::Network;
use rdma_verbs::cm::{CmOptions, Connector, Listener};
use rdma_verbs::prelude::*;
use std::time::Duration;

const VARIABLE: &str = "VERBS_TRAFFIC_CLASS";

/// Has the hosts talk both ways with each choice of a class, and waits for the test after each.
fn talk(env: &Env, link: &mut Link) -> Result {
    // The kernel's wait ends twice in this time, and it is asked again.
    let nobody = Connector::resolve("203.0.113.9:1".parse()?, Duration::from_millis(700));
    refused(nobody, ErrorKind::TimedOut, &["203.0.113.9", "ARP"]);
    set(VARIABLE, "40");
    let side = |device, spec: &Rc| {
        Side::of(worker_on(env, &Context::open(device)?.alloc_pd()?, 64)?, spec.clone())
    };
    let (plain, marked) = (Rc::new(), Rc::new().traffic_class(26 << 2));
    let (usual, typed) = (CmOptions::new(), CmOptions::new().type_of_service(18 << 2));
    for (spec, options) in [(&plain, &usual), (&plain, &typed), (&marked, &usual)] {
        let (mut client, mut server) = (side("near", spec)?, side("far", spec)?);
        let mut listener = Listener::bind_with("203.0.113.2:0".parse()?, options)?;
        let connector = Connector::resolve_with(None, listener.local_addr(), options, PATIENCE)?;
        let _ends = join((&mut client, connector), (&mut server, &mut listener))?;
        client.reach(&mut server).and_then(|()| server.reach(&mut client))?;
        link.exchange([])?;
    }
    let (mut client, mut server) = (side("near", &marked)?, side("far", &marked)?);
    (client.qp, server.qp) = connect_across(&mut client.worker, &mut server.worker, marked.into())?;
    client.reach(&mut server).and_then(|()| server.reach(&mut client))?;
    link.exchange([]).map(drop)
}
peer!(talk);

test!(the_chosen_class_is_on_the_wire_in_both_directions, Guest, Rxe; alone());
fn the_chosen_class_is_on_the_wire_in_both_directions(env: &Env) -> Result {
    let network = Network::new(env)?;
    let vlan = network.cable.vlan(100);
    let ends = vlan.subnet("203.0.113.1/28", "203.0.113.2/28");
    let mut capture = vlan.far.capture()?;
    let mut peer = env.peer(talk)?;
    for (chooser, dscp) in [("operator", 10), ("options", 18), ("spec", 26), ("endpoints", 26)] {
        peer.recv()?;
        let (data, managers): (Vec<_>, Vec<_>) =
            capture.packets().into_iter().partition(|p| p.is_rc());
        assert!(ends.iter().all(|&end| data.iter().any(|packet| packet.source == end)));
        assert!(data.iter().all(|packet| packet.dscp == dscp), "{chooser}: {data:?}");
        if chooser == "operator" {
            assert!(!managers.is_empty() && managers.iter().all(|packet| packet.dscp == dscp));
        }
        peer.send([])?;
    }
    peer.finish()
}

test!(a_bad_class_in_the_environment_is_named, Sim, Mlx5);
fn a_bad_class_in_the_environment_is_named(env: &Env) {
    set(VARIABLE, "gold");
    let address = (env.addresses()[0], 7471).into();
    refused(Listener::bind(address), ErrorKind::InvalidInput, &[VARIABLE]);
    refused(Connector::resolve(address, PATIENCE), ErrorKind::InvalidInput, &[VARIABLE]);
}
