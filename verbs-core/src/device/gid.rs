//! GIDs: the addresses in a port's table.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use super::{Context, GidSelector, PortAttr};
use crate::defaults::{self, GidTable, Inherited, Wanted};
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

    /// The address as people write it, with a mapped IPv4 one unmapped.
    pub(crate) fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self).to_canonical()
    }

    /// How many leading bits the two have in common.
    pub(crate) fn bits_shared_with(self, other: Self) -> u32 {
        (u128::from_be_bytes(self.0) ^ u128::from_be_bytes(other.0)).leading_zeros()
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

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().into(),
            IpAddr::V6(address) => address.into(),
        }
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
        text.parse::<IpAddr>().map(Self::from).map_err(|_| {
            let cause = format!("{text:?} is no GID: write it as an IPv6 or IPv4 address");
            Error::new(ErrorKind::InvalidData, cause)
        })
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
    /// Whether a socket with this local address sends from the entry's address and interface.
    #[doc(hidden)] // For the `verbs` command.
    pub fn has_address(&self, local: SocketAddr) -> bool {
        let scope = match local {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => Some(v6.scope_id()),
            _ => None,
        };
        self.gid == local.ip().into() && scope.is_none_or(|scope| self.ifindex == Some(scope))
    }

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

impl Context {
    /// The used slots of a port's GID table, as it is now. On RoCE it has the addresses of every
    /// network namespace.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { ctx, .. } = rig("mlx5:link=roce");
    /// for entry in ctx.gids(1)? {
    ///     println!("slot {} has {}, for {}", entry.index, entry.gid, entry.gid_type);
    /// }
    /// assert_eq!(ctx.default_gid(1)?.gid_type, rdma_verbs::GidType::ROCE_V2);
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the device has no such port.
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
    ///
    /// # Errors
    /// `InvalidInput` if the device has no such port, or its table no such slot.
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

    /// Those of [`gids`](Self::gids) that can carry this process's traffic: on RoCE, the addresses
    /// of the calling thread's network namespace whose interfaces are up.
    ///
    /// # Errors
    /// `InvalidInput` if the device has no such port.
    pub fn usable_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        Ok(GidTable::read(self, &self.query_port(port)?)?.usable().cloned().collect())
    }

    /// The GID that queue pairs on `port` announce unless told otherwise, before they know their
    /// peer. On RoCE it lies in `VERBS_GID_SUBNET`, and is [usable](Self::usable_gids) if any is.
    /// Of those it takes RoCE v2 before v1, routable before link-local, IPv4 before IPv6, then the
    /// lowest slot.
    ///
    /// # Errors
    /// `Unreachable` if the port has no GID, or none in `VERBS_GID_SUBNET`. `InvalidInput` if the device
    /// has no such port, or the variable is malformed.
    pub fn default_gid(&self, port: u8) -> Result<GidEntry> {
        Ok(defaults::gid(self, port)?.value)
    }

    /// As [`default_gid`](Self::default_gid), among the GIDs that `selector` allows.
    ///
    /// # Errors
    /// `Unreachable` if the port has no such GID, and `InvalidInput` if the device has no such port.
    pub fn find_gid(&self, port: u8, selector: &GidSelector) -> Result<GidEntry> {
        let table = GidTable::read(self, &self.query_port(port)?)?;
        table.require(Wanted::new(Some(selector), &Inherited::default()))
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
