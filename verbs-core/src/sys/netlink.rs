//! Asking the kernel about the calling thread's network namespace: its addresses, interfaces and
//! routes. No packet is sent, and no privilege is needed.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::fd::FromRawFd;

/// The size of `struct nlmsghdr`.
const HEADER_LEN: usize = 16;
/// The kernel puts no more than this into one datagram.
const LONGEST_DATAGRAM: usize = 32 << 10;
/// How often a list is asked for, if it changes each time while it is read.
const ATTEMPTS: usize = 4;
/// Asks for the entry of the routing table, not for the route that the kernel would make of it.
const RTM_F_FIB_MATCH: u32 = 0x2000;

/// An address of an interface.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub(crate) ip: IpAddr,
    pub(crate) prefix_len: u8,
    pub(crate) ifindex: u32,
    /// Another host was found to have it, so the kernel does not use it.
    pub(crate) is_duplicate: bool,
}

/// A network interface.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    /// It is enabled, and has a carrier.
    pub(crate) is_up: bool,
    pub(crate) mac: Option<[u8; 6]>,
}

/// A way to a destination.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) prefix_len: u8,
    /// A table's entry with several next hops has none.
    pub(crate) ifindex: Option<u32>,
    pub(crate) source: Option<IpAddr>,
    pub(crate) gateway: Option<IpAddr>,
}

/// A `NETLINK_ROUTE` socket. The kernel answers within the call that asks, so nothing waits.
pub(crate) struct Netlink(File);

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_ROUTE) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    /// The addresses of all interfaces.
    pub(crate) fn addresses(&self) -> io::Result<Vec<Address>> {
        let any_ifaddrmsg = [0; 8];
        let list = || self.ask(libc::RTM_GETADDR, libc::NLM_F_DUMP, &any_ifaddrmsg);
        let mut answer = list()?;
        for _ in 1..ATTEMPTS {
            if answer.was_interrupted {
                answer = list()?;
            }
        }
        Ok(answer.messages.iter().filter_map(|message| parse_address(message)).collect())
    }

    /// The interface with this index, if the namespace has one.
    pub(crate) fn link(&self, ifi_index: u32) -> Option<Link> {
        let (family_and_type, flags_and_change) = ([0; 4], [0; 8]);
        let ifinfomsg =
            [&family_and_type[..], &ifi_index.to_ne_bytes(), &flags_and_change].concat();
        parse_link(self.ask(libc::RTM_GETLINK, 0, &ifinfomsg).ok()?.messages.first()?)
    }

    /// The route that a socket would take to `to`, as `ip route get` shows it.
    pub(crate) fn route(&self, to: IpAddr) -> Option<Route> {
        self.look_up(to, 0, &[])
    }

    /// The table's entry that leads to `to` from this address and interface. RoCE asks the same when
    /// it resolves a path, so rules that choose a table by the source count.
    pub(crate) fn route_from(&self, from: IpAddr, ifindex: u32, to: IpAddr) -> Option<Route> {
        let source = attribute(libc::RTA_SRC, &octets(from));
        let interface = attribute(libc::RTA_OIF, &ifindex.to_ne_bytes());
        let route = self.look_up(to, RTM_F_FIB_MATCH, &[source, interface].concat())?;
        // IPv6 takes the interface for a preference only.
        route.ifindex.is_none_or(|found| found == ifindex).then_some(route)
    }

    fn look_up(&self, to: IpAddr, rtm_flags: u32, origin: &[u8]) -> Option<Route> {
        let (family, bits) = if to.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let (rtm_dst_len, rtm_src_len) = (bits, if origin.is_empty() { 0 } else { bits });
        let mut request = vec![family as u8, rtm_dst_len, rtm_src_len, 0, 0, 0, 0, 0];
        request.extend(rtm_flags.to_ne_bytes());
        request.extend(attribute(libc::RTA_DST, &octets(to)));
        request.extend(origin);
        parse_route(self.ask(libc::RTM_GETROUTE, 0, &request).ok()?.messages.first()?)
    }

    fn ask(&self, nlmsg_type: u16, flags: i32, body: &[u8]) -> io::Result<Answer> {
        let mut request = ((HEADER_LEN + body.len()) as u32).to_ne_bytes().to_vec();
        request.extend(nlmsg_type.to_ne_bytes());
        request.extend(((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes());
        request.resize(HEADER_LEN, 0);
        request.extend(body);
        (&self.0).write_all(&request)?;

        let (mut answer, mut datagram) = (Answer::default(), vec![0; LONGEST_DATAGRAM]);
        while !answer.is_complete {
            let len = (&self.0).read(&mut datagram)?;
            answer.add(&datagram[..len]).ok_or(io::ErrorKind::InvalidData)?;
        }
        if answer.errno == 0 { Ok(answer) } else { Err(io::Error::from_raw_os_error(answer.errno)) }
    }
}

#[derive(Default)]
struct Answer {
    /// Each without its `nlmsghdr`.
    messages: Vec<Vec<u8>>,
    errno: i32,
    is_complete: bool,
    /// The list changed while it was read, and may lack entries.
    was_interrupted: bool,
}

impl Answer {
    /// Takes the messages of a datagram. `None` if that is empty or cut short.
    fn add(&mut self, mut datagram: &[u8]) -> Option<()> {
        loop {
            let mut header = datagram;
            let nlmsg_len = u32::from_ne_bytes(take(&mut header)?) as usize;
            let nlmsg_type = i32::from(u16::from_ne_bytes(take(&mut header)?));
            let nlmsg_flags = i32::from(u16::from_ne_bytes(take(&mut header)?));
            let mut body = datagram.get(HEADER_LEN..nlmsg_len)?;
            self.was_interrupted |= nlmsg_flags & libc::NLM_F_DUMP_INTR != 0;
            if matches!(nlmsg_type, libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                self.errno = take(&mut body).map_or(0, i32::from_ne_bytes).wrapping_neg();
                self.is_complete = true;
            } else {
                self.messages.push(body.to_vec());
                self.is_complete = nlmsg_flags & libc::NLM_F_MULTI == 0;
            }
            datagram = datagram.get(nlmsg_len.next_multiple_of(4)..).unwrap_or_default();
            if datagram.is_empty() {
                return Some(());
            }
        }
    }
}

fn parse_address(mut message: &[u8]) -> Option<Address> {
    let [_ifa_family, ifa_prefixlen, ifa_flags, _ifa_scope] = take(&mut message)?;
    let ifa_index = u32::from_ne_bytes(take(&mut message)?);
    let own = find(message, libc::IFA_LOCAL).or_else(|| find(message, libc::IFA_ADDRESS));
    Some(Address {
        ip: own.and_then(ip)?,
        prefix_len: ifa_prefixlen,
        ifindex: ifa_index,
        is_duplicate: u32::from(ifa_flags) & libc::IFA_F_DADFAILED != 0,
    })
}

fn parse_link(mut message: &[u8]) -> Option<Link> {
    const UP: u32 = (libc::IFF_UP | libc::IFF_LOWER_UP) as u32;
    let _family_type_and_index: [u8; 8] = take(&mut message)?;
    let ifi_flags = u32::from_ne_bytes(take(&mut message)?);
    let _ifi_change: [u8; 4] = take(&mut message)?;
    let mac = find(message, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok());
    Some(Link { is_up: ifi_flags & UP == UP, mac })
}

fn parse_route(mut message: &[u8]) -> Option<Route> {
    let [_rtm_family, rtm_dst_len, _rtm_src_len, _rtm_tos] = take(&mut message)?;
    let [_rtm_table, _rtm_protocol, _rtm_scope, rtm_type] = take(&mut message)?;
    let _rtm_flags: [u8; 4] = take(&mut message)?;
    let ifindex = find(message, libc::RTA_OIF).and_then(|index| index.try_into().ok());
    matches!(rtm_type, libc::RTN_UNICAST | libc::RTN_LOCAL).then(|| Route {
        prefix_len: rtm_dst_len,
        ifindex: ifindex.map(u32::from_ne_bytes),
        source: find(message, libc::RTA_PREFSRC).and_then(ip),
        gateway: find(message, libc::RTA_GATEWAY).and_then(ip),
    })
}

/// A `struct rtattr` with its value, whose length is a multiple of four.
fn attribute(rta_type: u16, value: &[u8]) -> Vec<u8> {
    let rta_len = 4 + value.len() as u16;
    [&rta_len.to_ne_bytes()[..], &rta_type.to_ne_bytes(), value].concat()
}

/// The value of the first attribute of type `wanted`.
fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let rta_len = usize::from(u16::from_ne_bytes(take(&mut attributes)?));
        let rta_type = u16::from_ne_bytes(take(&mut attributes)?);
        let value = attributes.get(..rta_len.checked_sub(4)?)?;
        if rta_type == wanted {
            return Some(value);
        }
        attributes = attributes.get(value.len().next_multiple_of(4)..)?;
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}
