//! What the caller's network namespace makes of a RoCE port's GIDs.
//!
//! The kernel lists the addresses of every namespace in one table. Each comes with the index of its
//! interface, but another namespace may use the same index for an interface of its own.

use std::collections::HashMap;
use std::io;
use std::net::Ipv6Addr;

use crate::device::{Gid, GidEntry, Subnet};
use crate::sys::netlink::{Address, Link, Netlink};

/// The index of `lo` in every namespace. Only software devices and simulated ones have GIDs there.
const LOOPBACK: u32 = 1;

/// Whether this process can use a GID. The better compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    /// Its interface is in this namespace and is up, or nothing says otherwise.
    Usable,
    /// Its interface is in this namespace, and cannot send from that address now.
    Down,
    /// It belongs to another namespace.
    Foreign,
}

/// An entry of the table, with what the namespace knows of it.
#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub(super) entry: GidEntry,
    pub(super) standing: Standing,
    /// The addresses that it reaches without a router.
    subnet: Option<Subnet>,
}

impl From<GidEntry> for Candidate {
    fn from(entry: GidEntry) -> Self {
        Self { entry, standing: Standing::Usable, subnet: None }
    }
}

impl Candidate {
    /// The length of its subnet's prefix, if `gid` is in that subnet.
    pub(super) fn neighbours(&self, gid: Gid) -> Option<u32> {
        self.subnet.filter(|subnet| subnet.contains(gid)).map(|subnet| subnet.bits)
    }
}

/// The namespace of the calling thread, for one choice.
pub(super) struct Namespace {
    netlink: Netlink,
    addresses: Vec<Address>,
    links: HashMap<u32, Option<Link>>,
}

impl Namespace {
    /// `None` if it has nothing to say about `table`, or a sandbox forbids the question.
    pub(super) fn read(table: &[GidEntry]) -> io::Result<Option<Self>> {
        if table.iter().all(|entry| entry.ifindex == Some(LOOPBACK)) {
            return Ok(None);
        }
        let has_several_interfaces = table.iter().any(|entry| entry.ifindex != table[0].ifindex);
        let is_shortage =
            |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
        let netlink = match Netlink::open() {
            Ok(netlink) => netlink,
            // A guess could be another container's address, and would differ from the last choice.
            Err(error) if is_shortage(&error) && has_several_interfaces => return Err(error),
            Err(_) => return Ok(None),
        };
        let Ok(addresses) = netlink.addresses() else { return Ok(None) };
        Ok(Some(Self { netlink, addresses, links: HashMap::new() }))
    }

    pub(super) fn judge(&mut self, entry: GidEntry) -> Candidate {
        let is_same = |address: &&Address| {
            Gid::from(address.ip) == entry.gid
                && entry.ifindex.is_none_or(|index| index == address.ifindex)
        };
        let address = self.addresses.iter().find(is_same).copied();
        let standing = match (address, entry.ifindex) {
            (Some(address), _) if address.is_duplicate => Standing::Down,
            (Some(address), _) => standing_of(self.link(address.ifindex)),
            // The port's first GIDs come from its MAC address, whether or not IPv6 is enabled.
            (None, Some(index)) if entry.gid.is_link_local() => standing_of(
                self.link(index).filter(|link| link.mac.map(gid_of_mac) == Some(entry.gid)),
            ),
            (None, _) => Standing::Foreign,
        };
        let subnet = address.and_then(|address| Subnet::new(address.ip, address.prefix_len));
        Candidate { entry, standing, subnet }
    }

    /// Tells whether an entry is the source of the route that a socket would take to `peer`.
    pub(super) fn is_source_for(&self, peer: Gid) -> impl Fn(&GidEntry) -> bool {
        let route = self.netlink.route(peer.to_ip());
        move |entry| {
            route.is_some_and(|route| {
                route.source.map(Gid::from) == Some(entry.gid)
                    && (entry.ifindex == route.ifindex || entry.ifindex.is_none())
            })
        }
    }

    /// How well the routes of the candidate's own interface lead to `peer`, if they do: the length
    /// of the prefix, and whether the router is in the candidate's subnet.
    pub(super) fn route_from(&self, candidate: &Candidate, peer: Gid) -> Option<(u8, bool)> {
        let GidEntry { gid, ifindex, .. } = candidate.entry;
        let route = self.netlink.route_from(gid.to_ip(), ifindex?, peer.to_ip())?;
        let router = route.gateway.and_then(|router| candidate.neighbours(router.into()));
        Some((route.prefix_len, router.is_some()))
    }

    fn link(&mut self, ifindex: u32) -> Option<Link> {
        *self.links.entry(ifindex).or_insert_with(|| self.netlink.link(ifindex))
    }
}

fn standing_of(link: Option<Link>) -> Standing {
    link.map_or(
        Standing::Foreign,
        |link| if link.is_up { Standing::Usable } else { Standing::Down },
    )
}

/// The link-local address in the modified EUI-64 format.
fn gid_of_mac([a, b, c, d, e, f]: [u8; 6]) -> Gid {
    let id = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(id)).into()
}
