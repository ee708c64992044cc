//! The network interfaces of a scene, and their addresses.

use super::{Capture, Place, TABLE, batch, ip};
use crate::harness::{Result, eventually};
use rdma_verbs::{Context, Gid};
use std::fs;
use std::net::IpAddr;

/// The two hosts' interfaces on the cable, or on one of its VLANs.
pub struct Segment {
    pub near: Interface,
    pub far: Interface,
}

/// An interface of one host.
pub struct Interface {
    device: &'static str,
    name: String,
}

impl Segment {
    /// Brings up two new interfaces. Each takes packets from this machine's own addresses, and
    /// answers only neighbours in its own subnets, as a host of its own would.
    pub(super) fn start(near: &str, far: &str) -> Self {
        for name in [near, far] {
            for (family, setting, value) in [
                ("ipv4", "accept_local", "1"),
                ("ipv4", "arp_ignore", "2"),
                ("ipv6", "accept_dad", "0"),
            ] {
                let path = format!("/proc/sys/net/{family}/conf/{name}/{setting}");
                fs::write(path, value).expect("the interface has its settings");
            }
        }
        ip(&format!("link set {near} up; link set {far} up"));
        let end = |device, name: &str| Interface { device, name: name.into() };
        Self { near: end("near", near), far: end("far", far) }
    }

    /// A VLAN on both ends, such as `near0.100` and `far0.100`.
    pub fn vlan(&self, id: u16) -> Self {
        let (near, far) = (&self.near.name, &self.far.name);
        let add = |parent| format!("link add {parent}.{id} link {parent} type vlan id {id}");
        ip(&format!("{}; {}", add(near), add(far)));
        Self::start(&format!("{near}.{id}"), &format!("{far}.{id}"))
    }

    /// Gives each end an address of one subnet, such as `203.0.113.1/28`. The route to either then
    /// leaves from the other, for TCP too.
    pub fn subnet(&self, near: &str, far: &str) -> [IpAddr; 2] {
        let ends = [(&self.near, near, far), (&self.far, far, near)];
        ip(&ends.map(|(end, own, _)| format!("address add {own} dev {}", end.name)).join(";"));
        for (end, own, _) in ends {
            await_gid(end.device, own, true);
        }
        let routes = ends.map(|(end, own, other)| {
            let (own, other) = (address_in(own), address_in(other));
            format!("route add {other} dev {} src {own} table {TABLE}", end.name)
        });
        ip(&routes.join(";"));
        [near, far].map(address_in)
    }
}

impl Interface {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Adds an address, such as `198.51.100.1/28`, and waits for its GID.
    pub fn add_address(&self, address: &str) -> Gid {
        ip(&format!("address add {address} dev {}", self.name));
        await_gid(self.device, address, true)
    }

    /// Deletes an address, and waits until its GID has gone.
    pub fn delete_address(&self, address: &str) {
        ip(&format!("address delete {address} dev {}", self.name));
        await_gid(self.device, address, false);
    }

    /// A network namespace whose interface `{name}0` is a macvlan on this one, with `address`.
    pub fn container(&self, name: &str, address: &str) -> Place {
        let link = format!("link add {name}0 link {} netns {name} type macvlan", self.name);
        ip(&format!("netns add {name}; {link}"));
        let start = format!("link set lo up; link set {name}0 up");
        batch(&format!("ip -netns {name}"), &format!("{start}; address add {address} dev {name}0"));
        await_gid(self.device, address, true);
        Place::container(self.device, name)
    }

    /// Records the RoCE packets that pass this interface from now on, in both directions.
    pub fn capture(&self) -> Result<Capture> {
        Capture::on(&self.name)
    }
}

fn address_in(with_prefix: &str) -> IpAddr {
    with_prefix.split('/').next().and_then(|ip| ip.parse().ok()).expect("an IP address")
}

fn await_gid(device: &str, address: &str, is_wanted: bool) -> Gid {
    let gid = address_in(address).to_string().parse().expect("an IP address is a GID");
    let ctx = Context::open(device).expect("the host has its device");
    // A query fails if the table changes under it.
    let listed = || ctx.gids(1).ok().map(|table| table.iter().any(|entry| entry.gid == gid));
    eventually("the GID table follows the address", || listed() == Some(is_wanted));
    gid
}
