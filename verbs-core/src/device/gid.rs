//! GIDs: the addresses in a port's table, and which of them to use.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use super::{Context, PortAttr};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::sys;

/// A 128-bit port address. On RoCE it is an IPv6 address or a mapped IPv4 one, and it is printed
/// and parsed as such.
#[doc(alias = "ibv_gid")]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid([u8; 16]);

impl Gid {
    /// The bytes, in network order.
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// Whether all bytes are zero, which stands for no GID.
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    /// Whether this is a mapped IPv4 address.
    pub fn is_ipv4(self) -> bool {
        Ipv6Addr::from(self).to_ipv4_mapped().is_some()
    }

    /// Whether no router forwards to this address: `fe80::/10` or `169.254.0.0/16`.
    pub fn is_link_local(self) -> bool {
        let address = Ipv6Addr::from(self);
        address.to_ipv4_mapped().map_or(address.is_unicast_link_local(), |v4| v4.is_link_local())
    }

    pub(crate) fn to_c(self) -> sys::ibv_gid {
        sys::ibv_gid { raw: self.0 }
    }

    pub(crate) fn from_c(gid: sys::ibv_gid) -> Self {
        // SAFETY: both members of the union are 16 plain bytes.
        Self(unsafe { gid.raw })
    }
}

impl From<[u8; 16]> for Gid {
    fn from(octets: [u8; 16]) -> Self {
        Self(octets)
    }
}

impl From<Ipv6Addr> for Gid {
    fn from(address: Ipv6Addr) -> Self {
        Self(address.octets())
    }
}

impl From<Gid> for Ipv6Addr {
    fn from(gid: Gid) -> Self {
        gid.0.into()
    }
}

impl FromStr for Gid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.parse() {
            Ok(std::net::IpAddr::V4(address)) => Ok(address.to_ipv6_mapped().into()),
            Ok(std::net::IpAddr::V6(address)) => Ok(address.into()),
            Err(_) => {
                let cause = format!("{text:?} is no GID: write it as an IPv6 or IPv4 address");
                Err(Error::new(ErrorKind::InvalidData, cause))
            }
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Ipv6Addr::from(*self), f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

crate::__open_enum! {
    /// The protocol that a GID speaks.
    #[doc(alias = "ibv_gid_type")]
    pub struct GidType(u32) {
        /// InfiniBand. EFA and iWARP devices report it too.
        IB = sys::IBV_GID_TYPE_IB => "IB",
        /// Directly over Ethernet; no router forwards it.
        ROCE_V1 = sys::IBV_GID_TYPE_ROCE_V1 => "RoCE v1",
        /// Over UDP.
        ROCE_V2 = sys::IBV_GID_TYPE_ROCE_V2 => "RoCE v2",
    }
}

/// A used slot of a port's GID table. Slots move when addresses come and go.
#[doc(alias = "ibv_gid_entry")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// The port.
    pub port: u8,
    /// The slot.
    pub index: u32,
    /// The protocol.
    pub gid_type: GidType,
    /// The index of the network interface that has this address.
    pub ifindex: Option<u32>,
}

impl GidEntry {
    fn from_c(entry: &sys::ibv_gid_entry) -> Self {
        Self {
            gid: Gid::from_c(entry.gid),
            port: entry.port_num as u8,
            index: entry.gid_index,
            gid_type: GidType(entry.gid_type),
            ifindex: (entry.ndev_ifindex != 0).then_some(entry.ndev_ifindex),
        }
    }
}

/// The entry most likely to reach a peer: RoCE v2 before v1, routable before link-local, IPv4
/// before IPv6, then the lowest slot. If the peer's GID is known, its kind of address comes first.
pub(crate) fn best_gid(table: &[GidEntry], peer: Option<Gid>) -> Option<&GidEntry> {
    // An address handle has eight bits for the slot.
    table.iter().filter(|entry| entry.index <= u8::MAX.into()).min_by_key(|entry| {
        let (gid, roce) = (entry.gid, entry.gid_type != GidType::IB);
        let unlike = |peer: Gid| {
            (peer.is_ipv4() != gid.is_ipv4(), peer.is_link_local() != gid.is_link_local())
        };
        let rank = (entry.gid_type != GidType::ROCE_V2, gid.is_link_local(), !gid.is_ipv4());
        (roce.then(|| (peer.map(unlike), rank)), entry.index)
    })
}

impl Context {
    /// The used slots of a port's GID table, as it is now.
    #[doc(alias = "ibv_query_gid_table")]
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.gids_of(&self.query_port(port)?)
    }

    pub(crate) fn gids_of(&self, port: &PortAttr) -> Result<Vec<GidEntry>> {
        let Ok(query) = self.verbs()._ibv_query_gid_table.get() else {
            let slots = (0..port.gid_tbl_len).map(|index| self.query_gid(port.port, index));
            return slots.filter_map(Result::transpose).collect();
        };
        // The call returns all ports' entries, and fails unless they all fit.
        let mut room = port.gid_tbl_len as usize;
        for other in self.ports().filter(|&other| other != port.port) {
            room += self.query_port(other)?.gid_tbl_len as usize;
        }
        // The kernel takes a buffer of under 64 KiB.
        let size = size_of::<sys::ibv_gid_entry>();
        let mut table = vec![sys::ibv_gid_entry::default(); room.clamp(1, 0xffff / size)];
        let mut count = 0;
        self.status("ibv_query_gid_table", || {
            // SAFETY: the context is live, and the table has the stated length and entry size.
            count = unsafe { query(self.raw(), table.as_mut_ptr(), table.len(), 0, size) };
            count.min(0) as i32
        })?;
        let entries = table.iter().take(count as usize).map(GidEntry::from_c);
        Ok(entries.filter(|entry| entry.port == port.port && !entry.gid.is_zero()).collect())
    }

    /// One slot of a port's GID table, or `None` if it is empty.
    #[doc(alias = "ibv_query_gid", alias = "ibv_query_gid_ex")]
    pub fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        self.require_port(port)?;
        let mut entry = sys::ibv_gid_entry::default();
        let result = match self.verbs()._ibv_query_gid_ex.get() {
            // SAFETY: the context is live, and `entry` is a local of the stated size.
            Ok(query) => self.status("ibv_query_gid_ex", || unsafe {
                query(
                    self.raw(),
                    port.into(),
                    index,
                    &mut entry,
                    0,
                    size_of::<sys::ibv_gid_entry>(),
                )
            }),
            Err(_) => {
                let query = self.verbs().ibv_query_gid.get()?;
                (entry.port_num, entry.gid_index) = (port.into(), index);
                // SAFETY: the context is live and `entry` is a local.
                self.status("ibv_query_gid", || unsafe {
                    query(self.raw(), port, index.min(i32::MAX as u32) as i32, &mut entry.gid)
                })
            }
        };
        match result {
            Ok(()) => Ok(Some(GidEntry::from_c(&entry)).filter(|entry| !entry.gid.is_zero())),
            Err(error) if error.errno() == Some(libc::ENODATA) => Ok(None),
            Err(error) => Err(error.because(format_args!("slot {index} of port {port}"))),
        }
    }

    /// The GID that queue pairs on `port` use unless told otherwise: RoCE v2 before v1, routable
    /// before link-local, IPv4 before IPv6, then the lowest slot.
    pub fn default_gid(&self, port: u8) -> Result<GidEntry> {
        best_gid(&self.gids(port)?, None).cloned().ok_or_else(|| self.no_gid(port))
    }

    /// The name of the network interface behind a RoCE GID, such as `eth0`.
    pub fn gid_netdev(&self, entry: &GidEntry) -> Option<String> {
        self.device().attribute(&format!("ports/{}/gid_attrs/ndevs/{}", entry.port, entry.index))
    }

    pub(crate) fn no_gid(&self, port: u8) -> Error {
        self.error(ErrorKind::Unreachable, format!("port {port} has no GID"))
            .with_remedy("give its network interface an IP address")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(gids: &[(&str, GidType)]) -> Vec<GidEntry> {
        let entry = |(index, &(gid, gid_type)): (u32, &(&str, GidType))| GidEntry {
            gid: gid.parse().unwrap(),
            port: 1,
            index,
            gid_type,
            ifindex: None,
        };
        (0..).zip(gids).map(entry).collect()
    }

    #[test]
    fn the_default_is_routable_roce_v2_of_the_peers_kind() {
        let (v1, v2) = (GidType::ROCE_V1, GidType::ROCE_V2);
        let table = table(&[
            ("fe80::1", v1),
            ("fe80::1", v2),
            ("169.254.0.1", v2),
            ("2001:db8::1", v2),
            ("192.0.2.1", v1),
            ("192.0.2.1", v2),
        ]);
        let best = |peer: Option<&str>| best_gid(&table, peer.map(|p| p.parse().unwrap()));
        assert_eq!(best(None).unwrap().index, 5);
        assert_eq!(best(Some("2001:db8::2")).unwrap().index, 3);
        assert_eq!(best(Some("fe80::2")).unwrap().index, 1);
    }

    #[test]
    fn infiniband_keeps_its_first_gid() {
        let table = table(&[("fe80::1", GidType::IB), ("2001:db8::1", GidType::IB)]);
        assert_eq!(best_gid(&table, None).unwrap().index, 0);
    }
}
