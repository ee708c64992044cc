//! That a scene is what the other tests take it for.

use super::Network;
use crate::fixture::{Reports, worker_on};
use crate::harness::{Env, Link, Result, peer, test};
use rdma_verbs::Device;
use rdma_verbs::prelude::*;
use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, TcpListener, TcpStream};

fn devices() -> Result<Vec<String>> {
    Ok(Device::list()?.iter().map(|device| device.name().into()).collect())
}

peer!(look_around);
fn look_around(_: &Env, link: &mut Link) -> Result {
    link.send(devices()?.join(" "))?;
    link.send([fs::exists("/sys/class/net/pod0")?.into()])
}

/// Sends one message between the hosts' devices, from and to these addresses.
fn send_across(env: &Env, [from, to]: [IpAddr; 2]) -> Result {
    let side = |device, address: IpAddr| -> Result<_> {
        let (ctx, gid) = (Context::open(device)?, address.to_string().parse()?);
        let slot = ctx.gids(1)?.iter().find(|entry| entry.gid == gid).expect("its GID").index;
        let mut worker = worker_on(env, &ctx.alloc_pd()?, 64)?;
        Ok((worker.create_qp(Rc::new().gid_index(slot as u8).traffic_class(10 << 2))?, worker))
    };
    let ((a, mut near), (b, mut far)) = (side("near", from)?, side("far", to)?);
    near.connect(a, &far.endpoint(b)?)?;
    far.connect(b, &near.endpoint(a)?)?;
    far.recv(b, far.pd().alloc_buf(8)?, 0)?;
    near.post(a, Op::send(near.pd().buf_from(b"across")?), 0)?;
    near.successes::<1>().map(drop)
}

test!(hosts_talk_across_their_cable_and_leave_nothing_behind, Guest, Rxe; alone());
fn hosts_talk_across_their_cable_and_leave_nothing_behind(env: &Env) -> Result {
    let before = devices()?;
    let network = Network::new(env)?;
    let vlan = network.cable.vlan(100);
    for (segment, near, far) in [
        (&network.cable, "198.51.100.1/28", "198.51.100.2/28"),
        (&vlan, "203.0.113.1/28", "203.0.113.2/28"),
        (&vlan, "2001:db8:1::1/64", "2001:db8:1::2/64"),
    ] {
        let (ends, mut capture) = (segment.subnet(near, far), segment.far.capture()?);
        let listener = TcpListener::bind((ends[1], 0))?;
        assert_eq!(TcpStream::connect(listener.local_addr()?)?.local_addr()?.ip(), ends[0]);
        send_across(env, ends)?;
        let seen: BTreeSet<_> = capture.packets().iter().map(|p| (p.source, p.dscp)).collect();
        assert_eq!(seen, ends.map(|end| (end, 10)).into());
    }

    let pod = network.cable.near.container("pod", "198.51.100.3/28");
    for (place, device, is_pod) in [(&network.far, "far", 0), (&pod, "near", 1)] {
        let mut peer = env.peer_with(look_around, |suite| place.enter(suite))?;
        assert_eq!((peer.recv()?, peer.recv()?), (device.into(), vec![is_pod]));
        peer.finish()?;
    }

    drop(network);
    assert_eq!(devices()?, before);
    assert!(!fs::exists("/sys/class/net/near0")? && !fs::exists("/run/netns/pod")?);
    Ok(())
}
