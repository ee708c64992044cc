//! Ports, and how addresses lead to them.
//!
//! Every port has a 16-bit address on its fabric. That is its LID, and the last two bytes of each
//! of its GIDs, so any address can be routed without a directory.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::Core;
use crate::devices::Spec;
use crate::sys::{Reply, require};
use crate::{Builder, Gid, GidKind};

/// A link layer, numbered as in `ibv_port_attr`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Layer {
    /// EFA's: one GID and no LID.
    #[default]
    Unspecified = 0,
    InfiniBand = 1,
    Ethernet = 2,
}

#[derive(Clone)]
pub(crate) struct Port {
    pub layer: Layer,
    pub address: u16,
    pub up: bool,
    pub mtu: u32,
    pub gids: Vec<Option<Gid>>,
    pub pkeys: Vec<u16>,
    /// The network interface that sysfs names.
    pub interface: Option<String>,
    pub counters: Counters,
}

/// What a port has carried: the data of requests and of their answers, without headers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    pub sent: Traffic,
    pub received: Traffic,
    /// Messages that found no receive.
    pub out_of_buffer: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub bytes: u64,
    pub packets: u64,
}

impl Traffic {
    pub fn add(&mut self, bytes: u32, packets: u32) {
        self.bytes += u64::from(bytes);
        self.packets += u64::from(packets);
    }
}

/// The default partition, as a full member.
pub(crate) const DEFAULT_PKEY: u16 = 0xffff;

/// Whether two P_Keys are of one partition, and at least one is a full member's.
pub(crate) fn pkeys_match(ours: u16, theirs: u16) -> bool {
    const FULL: u16 = 0x8000;
    ours & !FULL != 0 && (ours ^ theirs) & !FULL == 0 && (ours | theirs) & FULL != 0
}

/// A destination, as an address handle or a QP's path gives it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Address {
    pub port: u8,
    pub lid: u16,
    pub service_level: u8,
    /// Whether the fields below count.
    pub global: bool,
    pub gid: [u8; 16],
    pub source_gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

pub(crate) fn guid(address: u16) -> u64 {
    0x0200_5eff_fe00_0000 | u64::from(address)
}

fn link_local(address: u16) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(guid(address)))
}

fn ipv4(address: u16) -> Ipv4Addr {
    let [high, low] = address.to_be_bytes();
    Ipv4Addr::new(198, 18, high, low)
}

pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Port {
    pub fn new(spec: &Spec, address: u16, options: &Builder) -> Self {
        let layer = spec.layer;
        let (local, routable) = (link_local(address), ipv4(address).to_ipv6_mapped());
        let roce = [local, routable]
            .map(|a| [GidKind::RoceV1, GidKind::RoceV2].map(|k| Some(Gid::new(a, k))));
        let native = vec![Some(Gid::new(local, GidKind::InfiniBand))];
        let (mut gids, len) = match layer {
            Layer::Unspecified => (native, 1),
            Layer::InfiniBand => (native, 8),
            Layer::Ethernet => (roce.concat(), 255),
        };
        gids.resize(len, None);
        // Programs that read sysfs expect an interface, and only the loopback one is sure to exist.
        let usual = (spec.has_cm && crate::interpose::is_preloaded()).then(|| "lo".into());
        Self {
            layer,
            address,
            up: true,
            mtu: options.mtu,
            gids,
            pkeys: options.pkeys.clone().unwrap_or_else(|| vec![DEFAULT_PKEY]),
            interface: options.interface.clone().or(usual),
            counters: Counters::default(),
        }
    }

    pub fn gid(&self, index: usize) -> Option<Gid> {
        self.gids.get(index).copied().flatten()
    }

    /// The addresses by which the connection manager knows the port. InfiniBand's are those that
    /// IPoIB would have.
    pub fn ip_addresses(&self) -> Vec<IpAddr> {
        let routed = self.gids.iter().flatten().filter(|gid| gid.kind == GidKind::RoceV2);
        let mut addresses = match self.layer {
            Layer::Unspecified => Vec::new(),
            Layer::InfiniBand => vec![ipv4(self.address).into(), link_local(self.address).into()],
            Layer::Ethernet => routed.map(|gid| gid.address.to_canonical()).collect(),
        };
        addresses.sort_by_key(|ip| (ip.is_ipv6(), is_link_local(*ip)));
        addresses
    }

    pub fn pkey(&self, index: u16) -> u16 {
        self.pkeys.get(usize::from(index)).copied().unwrap_or(0)
    }

    pub fn has_gid(&self, gid: [u8; 16], kind: u8) -> bool {
        self.gids.iter().flatten().any(|own| own.address.octets() == gid && own.kind as u8 == kind)
    }
}

impl Core {
    /// The port with this number, from 1.
    pub fn port(&self, number: u8) -> Reply<&Port> {
        self.ports.get(usize::from(number).wrapping_sub(1)).ok_or(libc::EINVAL)
    }

    /// Counts something on the port that has this address on the fabric.
    pub fn count(&mut self, address: u16, count: impl FnOnce(&mut Counters)) {
        if let Some(port) = self.ports.iter_mut().find(|port| port.address == address) {
            count(&mut port.counters);
        }
    }

    /// The kernel's checks of an address handle or a path.
    pub fn check_address(&self, to: &Address) -> Reply {
        let port = self.port(to.port)?;
        require(to.global || port.layer != Layer::Ethernet, libc::EINVAL)?;
        if to.global {
            port.gids
                .get(usize::from(to.source_gid_index))
                .ok_or(libc::EINVAL)?
                .ok_or(libc::ENODATA)?;
        }
        Ok(())
    }
}
