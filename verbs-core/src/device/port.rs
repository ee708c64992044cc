//! Ports.

use super::Context;
use crate::error::Result;
use crate::sys;

pub(crate) const PORT_REMEDY: &str =
    "check the cable, the interface, and on InfiniBand the subnet manager";

crate::__open_enum! {
    /// The logical state of a port.
    #[doc(alias = "ibv_port_state")]
    pub struct PortState(u32) {
        DOWN = sys::IBV_PORT_DOWN => "down",
        /// The link is up, but no subnet manager has configured it.
        INIT = sys::IBV_PORT_INIT => "initializing",
        ARMED = sys::IBV_PORT_ARMED => "armed",
        /// The port carries traffic.
        ACTIVE = sys::IBV_PORT_ACTIVE => "active",
        ACTIVE_DEFER = sys::IBV_PORT_ACTIVE_DEFER => "active, deferred",
    }
}

crate::__open_enum! {
    /// What a port is plugged into.
    pub struct LinkLayer(u8) {
        /// EFA reports this.
        UNSPECIFIED = sys::IBV_LINK_LAYER_UNSPECIFIED => "unspecified",
        INFINIBAND = sys::IBV_LINK_LAYER_INFINIBAND => "InfiniBand",
        /// RoCE or iWARP.
        ETHERNET = sys::IBV_LINK_LAYER_ETHERNET => "Ethernet",
    }
}

crate::__open_enum! {
    /// The largest payload of one packet. A smaller MTU compares as less.
    #[doc(alias = "ibv_mtu")]
    pub struct Mtu(u32) {
        B256 = sys::IBV_MTU_256 => "256",
        B512 = sys::IBV_MTU_512 => "512",
        B1024 = sys::IBV_MTU_1024 => "1024",
        B2048 = sys::IBV_MTU_2048 => "2048",
        B4096 = sys::IBV_MTU_4096 => "4096",
        /// Gaudi only.
        B8192 = 6 => "8192",
    }
}

impl Mtu {
    /// The MTU of exactly `bytes`, if there is one.
    pub fn from_bytes(bytes: usize) -> Option<Self> {
        (Self::B256.0..=Self::B8192.0).map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    /// The size in bytes, or 0 for a value that is not known.
    pub fn bytes(self) -> usize {
        if (Self::B256..=Self::B8192).contains(&self) { 128 << self.0 } else { 0 }
    }
}

/// The state of a port when it was queried.
#[doc(alias = "ibv_port_attr")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAttr {
    /// The port's number, from 1.
    pub port: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// InfiniBand or Ethernet.
    pub link_layer: LinkLayer,
    /// The MTU in use.
    pub active_mtu: Mtu,
    /// The largest MTU that the port could use.
    pub max_mtu: Mtu,
    /// The longest message in bytes.
    pub max_msg_sz: u32,
    /// The InfiniBand local identifier.
    pub lid: u16,
    /// The subnet manager's local identifier.
    pub sm_lid: u16,
    /// How many low bits of the LID choose a path.
    pub lmc: u8,
    /// Slots in the GID table, used or not.
    pub gid_tbl_len: u32,
    /// Slots in the partition table.
    pub pkey_tbl_len: u16,
    /// Whether every address on this port needs a GID.
    pub grh_required: bool,
    /// The link's nominal rate in megabits a second; 0 if unknown.
    pub rate_mbps: u32,
    /// The physical state, as InfiniBand numbers it: 5 is "link up".
    pub phys_state: u8,
    /// `enum ibv_port_cap_flags`.
    pub port_cap_flags: u32,
}

fn rate_mbps(attr: &sys::ibv_port_attr) -> u32 {
    let lanes = match attr.active_width {
        1 => 1,
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 0,
    };
    let speed = attr.active_speed_ex.max(attr.active_speed.into());
    // One bit each for SDR, DDR, QDR, FDR10, FDR, EDR, HDR, NDR and XDR.
    let rates = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    lanes * rates.get(speed.trailing_zeros() as usize).unwrap_or(&0)
}

impl Context {
    /// The port numbers, for [`query_port`](Self::query_port).
    pub fn ports(&self) -> impl Iterator<Item = u8> + use<> {
        1..=self.attr().ports
    }

    /// The state of a port now.
    ///
    /// # Errors
    /// `InvalidInput` if the device has no such port. Ports count from 1.
    #[doc(alias = "ibv_query_port")]
    pub fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.require_port(port)?;
        let mut attr = sys::ibv_port_attr::default();
        // SAFETY: the context is live and `attr` is a local.
        self.status("ibv_query_port", || unsafe {
            sys::inline::ibv_query_port(self.verbs(), self.raw(), port, &mut attr)
        })?;
        Ok(PortAttr {
            port,
            state: PortState(attr.state),
            link_layer: LinkLayer(attr.link_layer),
            active_mtu: Mtu(attr.active_mtu),
            max_mtu: Mtu(attr.max_mtu),
            max_msg_sz: attr.max_msg_sz,
            lid: attr.lid,
            sm_lid: attr.sm_lid,
            lmc: attr.lmc,
            gid_tbl_len: attr.gid_tbl_len.max(0) as u32,
            pkey_tbl_len: attr.pkey_tbl_len,
            grh_required: u32::from(attr.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            rate_mbps: rate_mbps(&attr),
            phys_state: attr.phys_state,
            port_cap_flags: attr.port_cap_flags,
        })
    }

    /// The port that queue pairs use unless told otherwise: the one that `VERBS_DEVICE` names, or
    /// else the first active one. One with a routable address in this network namespace, or with a
    /// full membership of a partition, comes before one without.
    ///
    /// # Errors
    /// `Unreachable` if no port is active. `InvalidInput` if `VERBS_DEVICE` is malformed, or names a
    /// port that the device lacks.
    pub fn default_port(&self) -> Result<PortAttr> {
        Ok(crate::defaults::port(self)?.value)
    }

    /// Whether the port's GIDs are the IP addresses of network interfaces.
    pub(crate) fn is_roce(&self, port: &PortAttr) -> bool {
        port.link_layer == LinkLayer::ETHERNET && !self.device().is_iwarp()
    }

    pub(crate) fn require_port(&self, port: u8) -> Result<()> {
        self.require_within("the port number", port.into(), 1, self.attr().ports.into())
    }
}
