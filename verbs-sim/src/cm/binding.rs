//! Giving an id its addresses: binding, listening and resolving.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use super::address::{Local, Nic, fabric_address, is_the_machines};
use super::wire::{Door, wildcard};
use super::{Id, Manager, Stage};
use crate::abi::cm::*;
use crate::fabric::{PORTS_PER_NODE, has_node};
use crate::sys::{Reply, errno_of, nonce, require};

/// Linux's default `ip_local_port_range`.
const FREE_PORTS: Range<u16> = 32768..61000;

/// The addresses at which an id that is bound to `ip` takes requests.
fn covered(ip: IpAddr, only_its_family: bool) -> Vec<IpAddr> {
    let is_both = ip == Ipv6Addr::UNSPECIFIED && !only_its_family;
    [ip].into_iter().chain(is_both.then_some(Ipv4Addr::UNSPECIFIED.into())).collect()
}

/// Whether two addresses of a port number cannot both be bound.
fn overlap(a: IpAddr, b: IpAddr) -> bool {
    a == b || a == wildcard(b) || b == wildcard(a)
}

impl Manager {
    /// The ids of this process, other than `number`, that hold a port that `address` needs.
    fn rivals(&self, number: u32, nics: &[&Nic], address: SocketAddr) -> Vec<&Id> {
        let wanted = covered(address.ip(), self.ids[&number].options.only_its_family);
        let is_in_the_way = |door: &Door| {
            door.address.port() == address.port()
                && nics.iter().any(|nic| nic.fabric == door.fabric)
                && wanted.iter().any(|&ip| overlap(ip, door.address.ip()))
        };
        let others = self.ids.iter().filter(|(other, _)| **other != number).map(|(_, id)| id);
        others.filter(|id| id.doors.iter().any(is_in_the_way)).collect()
    }

    /// Takes the port on the fabric of each device. Ids that reuse addresses may share it.
    fn claim(&self, number: u32, nics: &[&Nic], address: SocketAddr) -> Reply<Vec<Door>> {
        let (options, rivals) = (self.ids[&number].options, self.rivals(number, nics, address));
        let shares = |id: &&Id| id.options.reuses_address && id.stage != Stage::Listening;
        let is_free = rivals.is_empty() || (options.reuses_address && rivals.iter().all(shares));
        require(is_free, libc::EADDRINUSE)?;
        let mut doors: Vec<Door> = Vec::new();
        for nic in nics {
            for ip in covered(address.ip(), options.only_its_family) {
                let address = SocketAddr::new(ip, address.port());
                let is_it = |door: &&Door| door.fabric == nic.fabric && door.address == address;
                if doors.iter().any(|door| is_it(&door)) {
                    continue;
                }
                let door = match rivals.iter().flat_map(|id| &id.doors).find(is_it) {
                    Some(shared) => shared.try_clone(),
                    None if rivals.is_empty() && self.is_held_elsewhere(nic, address) => {
                        return Err(libc::EADDRINUSE);
                    }
                    None => Door::open(&nic.fabric, address),
                };
                doors.push(door.map_err(errno_of)?);
            }
        }
        Ok(doors)
    }

    /// The processes of a fabric share the machine's addresses, so another's wildcard is in the way
    /// of a loopback address, and the other way round.
    fn is_held_elsewhere(&self, nic: &Nic, address: SocketAddr) -> bool {
        let other = match address.ip() {
            ip if ip.is_loopback() => wildcard(ip),
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            _ => return false,
        };
        Door::is_open(&nic.fabric, SocketAddr::new(other, address.port()))
    }

    /// Binds an id to an address of the port `local`, or without one to a wildcard.
    pub(super) fn bind(
        &mut self,
        number: u32,
        mut address: SocketAddr,
        local: Option<Local>,
    ) -> Reply {
        require(self.id(number)?.stage == Stage::Idle, libc::EINVAL)?;
        require(local.is_some() || address.ip().is_unspecified(), libc::EADDRNOTAVAIL)?;
        let nics = local.as_ref().map_or_else(|| self.callers_nics(), |l| vec![l.nic.clone()]);
        let nics: Vec<_> = nics.iter().map(|nic| &**nic).collect();
        let doors = if address.port() != 0 {
            self.claim(number, &nics, address)?
        } else {
            let first = FREE_PORTS.start + (nonce() % FREE_PORTS.len() as u64) as u16;
            let ports = (first..FREE_PORTS.end).chain(FREE_PORTS.start..first);
            let mut attempts = ports.filter_map(|port| {
                address.set_port(port);
                let is_unused = self.rivals(number, &nics, address).is_empty();
                is_unused.then(|| self.claim(number, &nics, address))
            });
            let found = attempts.find(|attempt| !matches!(attempt, Err(libc::EADDRINUSE)));
            found.unwrap_or(Err(libc::EADDRNOTAVAIL))?
        };
        doors.iter().try_for_each(|door| self.watch(number, door))?;
        let id = self.id(number)?;
        (id.stage, id.source, id.local, id.doors) = (Stage::Bound, Some(address), local, doors);
        Ok(())
    }

    pub(super) fn listen(&mut self, number: u32) -> Reply {
        if self.id(number)?.stage == Stage::Idle {
            self.bind(number, (Ipv4Addr::UNSPECIFIED, 0).into(), None)?;
        }
        let id = &self.ids[&number];
        let source = id.source.filter(|_| id.stage == Stage::Bound).ok_or(libc::EINVAL)?;
        // A listener shares its port with nobody.
        let on_its_fabrics = |nic: &&Nic| id.doors.iter().any(|door| door.fabric == nic.fabric);
        let nics: Vec<_> = self.nics.iter().map(|nic| &**nic).filter(on_its_fabrics).collect();
        require(self.rivals(number, &nics, source).is_empty(), libc::EADDRINUSE)?;
        self.id(number)?.stage = Stage::Listening;
        Ok(())
    }

    /// The port from which `ip` is reached, and its address there: the one that the id is bound to,
    /// or else the first that will do.
    pub(super) fn way_to(&self, bound: Option<&Local>, ip: IpAddr) -> Option<(Local, IpAddr)> {
        let candidates: Vec<_> = match bound.cloned().or_else(|| self.port_for(ip)) {
            Some(local) => vec![local],
            None => self.callers_nics().iter().chain(&self.nics).flat_map(Nic::ports).collect(),
        };
        candidates.into_iter().find_map(|local| {
            let address = fabric_address(ip);
            let is_there = || has_node(local.nic.fabric.name(), address / PORTS_PER_NODE);
            let own = match local.neighbour_of(ip) {
                Some(own) if own == ip || is_there() => own,
                _ => return is_the_machines(ip).then_some((local, ip)),
            };
            local.reaches(address, ip).then_some((local, own))
        })
    }

    pub(super) fn resolve_address(&mut self, number: u32, mut to: SocketAddr) -> Reply {
        if to.ip().is_unspecified() {
            to.set_ip(if to.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        let id = self.ids.get(&number).ok_or(libc::ENOENT)?;
        require(matches!(id.stage, Stage::Idle | Stage::Bound), libc::EINVAL)?;
        require(id.source.is_none_or(|source| source.is_ipv4() == to.is_ipv4()), libc::EINVAL)?;
        let Some((local, own)) = self.way_to(id.local.as_ref(), to.ip()) else {
            self.report(number, RDMA_CM_EVENT_ADDR_ERROR, -libc::EHOSTUNREACH);
            return Ok(());
        };
        if id.stage == Stage::Idle {
            // An IPv6 address keeps the destination's scope.
            let mut source = to;
            source.set_port(0);
            source.set_ip(own);
            self.bind(number, source, Some(local.clone()))?;
        }
        let id = self.id(number)?;
        if let Some(source) = id.source.as_mut().filter(|source| source.ip().is_unspecified()) {
            source.set_ip(own);
        }
        (id.stage, id.destination, id.local) = (Stage::AddressResolved, Some(to), Some(local));
        id.sketch_path();
        self.report(number, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, number: u32) -> Reply {
        let id = self.id(number)?;
        require(id.stage == Stage::AddressResolved, libc::EINVAL)?;
        if !id.local.as_ref().is_some_and(|local| local.with(|port, _| port.up)) {
            self.report(number, RDMA_CM_EVENT_ROUTE_ERROR, -libc::ETIMEDOUT);
            return Ok(());
        }
        // The type of service counts only if it has been set by now.
        (id.stage, id.ours.traffic_class) = (Stage::RouteResolved, id.options.type_of_service);
        self.report(number, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
        Ok(())
    }
}
