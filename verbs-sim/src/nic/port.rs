//! Ports, and how addresses lead to them.
//!
//! Every port has a 16-bit address on its fabric. That is its LID, and the last two bytes of each
//! of its GIDs, so any address can be routed without a directory.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::Core;
use crate::sys::{Reply, require};
use crate::{Gid, GidKind};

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

impl Port {
    pub fn new(layer: Layer, address: u16, mtu: u32) -> Self {
        let local = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(guid(address)));
        let [high, low] = address.to_be_bytes();
        let routable = Ipv4Addr::new(198, 18, high, low).to_ipv6_mapped();
        let roce = [local, routable]
            .map(|a| [GidKind::RoceV1, GidKind::RoceV2].map(|k| Some(Gid::new(a, k))));
        let native = vec![Some(Gid::new(local, GidKind::InfiniBand))];
        let (mut gids, len) = match layer {
            Layer::Unspecified => (native, 1),
            Layer::InfiniBand => (native, 8),
            Layer::Ethernet => (roce.concat(), 255),
        };
        gids.resize(len, None);
        Self { layer, address, up: true, mtu, gids }
    }

    pub fn gid(&self, index: usize) -> Option<Gid> {
        self.gids.get(index).copied().flatten()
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
