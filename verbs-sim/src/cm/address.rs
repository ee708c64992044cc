//! Which IP address leads to which port.
//!
//! A port has addresses of its own, which end in its address on the fabric. The machine's, such as
//! 127.0.0.1, belong to no port, and each process takes them for its first device.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::Arc;
use std::time::Duration;

use super::Manager;
use crate::Fabric;
use crate::abi::Plain;
use crate::abi::cm::{sockaddr_in, sockaddr_in6};
use crate::nic::Shared;
use crate::nic::faults::Faults;
use crate::nic::port::{Port, is_link_local};
use crate::sys::{Reply, thread_id};

/// A device that the manager serves.
pub(super) struct Nic {
    pub device: Arc<Shared>,
    pub fabric: Fabric,
    pub timeout: Duration,
    /// The thread that made it.
    maker: libc::pid_t,
}

/// A port of one of this process's devices.
#[derive(Clone)]
pub(super) struct Local {
    pub nic: Arc<Nic>,
    pub port: u8,
}

impl Nic {
    pub fn new(device: &Arc<Shared>, fabric: &Fabric, timeout: Duration) -> Self {
        Self { device: device.clone(), fabric: fabric.clone(), timeout, maker: thread_id() }
    }

    /// Its ports, those that are up first.
    pub fn ports(self: &Arc<Self>) -> Vec<Local> {
        let count = self.device.lock().core.ports.len() as u8;
        let mut ports: Vec<_> = (1..=count).map(|port| Local { nic: self.clone(), port }).collect();
        ports.sort_by_key(|local| local.with(|port, _| !port.up));
        ports
    }
}

impl Local {
    pub fn with<T>(&self, action: impl FnOnce(&Port, &mut Faults) -> T) -> T {
        let core = &mut self.nic.device.lock().core;
        action(&core.ports[usize::from(self.port) - 1], &mut core.faults)
    }

    pub fn owns(&self, ip: IpAddr) -> bool {
        self.with(|port, _| port.ip_addresses().contains(&ip))
    }

    /// The port's own address in the subnet of `ip`, whose hosts differ in their last two bytes.
    pub fn neighbour_of(&self, ip: IpAddr) -> Option<IpAddr> {
        let subnet = |ip| gid_of(ip).to_bits() >> 16;
        self.with(|port, _| port.ip_addresses()).into_iter().find(|&own| subnet(own) == subnet(ip))
    }

    /// Whether messages pass between this port and the one at `address` on the fabric, known as `ip`.
    pub fn reaches(&self, address: u16, ip: IpAddr) -> bool {
        // No program has QP 1, which carries the manager's messages.
        self.with(|port, faults| {
            port.up
                && !faults.separates(1, address)
                && !(faults.link_local_unreachable && is_link_local(ip))
        })
    }
}

impl Manager {
    /// The devices that this thread has made, or if there are none, all. Tests that run side by side
    /// therefore each find their own at 127.0.0.1.
    pub(super) fn callers_nics(&self) -> Vec<Arc<Nic>> {
        let caller = thread_id();
        let own: Vec<_> = self.nics.iter().filter(|nic| nic.maker == caller).cloned().collect();
        if own.is_empty() { self.nics.clone() } else { own }
    }

    /// The port that has `ip`, or that stands in for the machine's address.
    pub(super) fn port_for(&self, ip: IpAddr) -> Option<Local> {
        port_among(&self.nics, self.callers_nics().first(), ip)
    }
}

pub(super) fn port_among(nics: &[Arc<Nic>], first: Option<&Arc<Nic>>, ip: IpAddr) -> Option<Local> {
    let owner = nics.iter().flat_map(Nic::ports).find(|local| local.owns(ip));
    owner.or_else(|| first.filter(|_| is_the_machines(ip))?.ports().into_iter().next())
}

/// Whether `ip` is a loopback address, or that of one of the machine's interfaces.
pub(super) fn is_the_machines(ip: IpAddr) -> bool {
    let mut list = std::ptr::null_mut();
    // SAFETY: the list is read only between its allocation and its release, and each address has
    // the size that its family says.
    ip.is_loopback()
        || unsafe {
            if libc::getifaddrs(&mut list) != 0 {
                return false;
            }
            let entries = std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
            let found = entries.filter(|entry| !entry.ifa_addr.is_null()).any(|entry| {
                let len = match i32::from((*entry.ifa_addr).sa_family) {
                    libc::AF_INET => size_of::<sockaddr_in>(),
                    libc::AF_INET6 => size_of::<sockaddr_in6>(),
                    _ => return false,
                };
                let bytes = std::slice::from_raw_parts(entry.ifa_addr.cast(), len);
                decode(&Plain::read(bytes)).is_ok_and(|own| own.ip() == ip)
            });
            libc::freeifaddrs(list);
            found
        }
}

pub(super) fn gid_of(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// The address on the fabric of the port that has `ip`.
pub(super) fn fabric_address(ip: IpAddr) -> u16 {
    gid_of(ip).segments()[7]
}

/// The commands have room for an IPv6 address, and put one of IPv4 in its place.
pub(super) fn decode(address: &sockaddr_in6) -> Reply<SocketAddr> {
    let port = address.sin6_port.get();
    match i32::from(address.sin6_family) {
        libc::AF_INET => Ok((sockaddr_in::read(address.bytes()).sin_addr, port).into()),
        libc::AF_INET6 => {
            Ok(SocketAddrV6::new(address.sin6_addr.into(), port, 0, address.sin6_scope_id).into())
        }
        _ => Err(libc::EAFNOSUPPORT),
    }
}

pub(super) fn encode(address: Option<SocketAddr>) -> sockaddr_in6 {
    match address {
        None => sockaddr_in6::default(),
        Some(SocketAddr::V4(address)) => {
            let short = sockaddr_in {
                sin_family: libc::AF_INET as u16,
                sin_port: address.port().into(),
                sin_addr: address.ip().octets(),
                ..Default::default()
            };
            sockaddr_in6::read(short.bytes())
        }
        Some(SocketAddr::V6(address)) => sockaddr_in6 {
            sin6_family: libc::AF_INET6 as u16,
            sin6_port: address.port().into(),
            sin6_addr: address.ip().octets(),
            sin6_scope_id: address.scope_id(),
            ..Default::default()
        },
    }
}
