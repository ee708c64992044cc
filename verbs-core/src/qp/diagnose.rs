//! Putting a path into words, and finding out why it does not lead to its peer.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::{Qp, QpAttr};
use crate::ah::AhAttr;
use crate::device::{Context, Gid, GidEntry, GidType, LinkLayer, Mtu, PORT_REMEDY, PortState};
use crate::error::{Error, ErrorExt, ErrorKind};
use crate::handle::lock;

/// A peer's queue pair and the address of its port, as errors name them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PeerName {
    pub(crate) qp_num: u32,
    pub(crate) lid: u16,
    /// Zero on a path without a global route.
    pub(crate) gid: Gid,
}

impl PeerName {
    pub(crate) fn new(path: &AhAttr, qp_num: u32) -> Self {
        Self { qp_num, lid: path.dlid, gid: path.grh.map(|route| route.dgid).unwrap_or_default() }
    }

    fn address(self) -> String {
        match (self.gid.is_zero(), self.lid) {
            (true, lid) => format!("LID {lid:#x}"),
            (false, 0) => ip(self.gid).to_string(),
            (false, lid) => format!("{} (LID {lid:#x})", self.gid),
        }
    }
}

impl fmt::Display for PeerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QP {:#x} at {}", self.qp_num, self.address())
    }
}

fn ip(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// What a queue pair has been told of its connection.
#[derive(Clone, Copy, Default)]
pub(super) struct Remote {
    path: Option<AhAttr>,
    qp_num: Option<u32>,
    mtu: Option<Mtu>,
    /// The peer's address, if the connection manager made the connection.
    socket: Option<std::net::SocketAddr>,
}

impl Remote {
    /// Takes account of a modify that has succeeded.
    pub(super) fn note(&mut self, attr: &QpAttr) {
        self.path = attr.path.or(self.path);
        self.qp_num = attr.dest_qp_num.or(self.qp_num);
        self.mtu = attr.mtu.or(self.mtu);
    }
}

impl Qp {
    #[cfg(feature = "cm")]
    pub(crate) fn note_peer_socket(&self, address: std::net::SocketAddr) {
        lock(&self.control).remote.socket = Some(address);
    }

    /// The peer that it is connected to, in words.
    pub(crate) fn peer_name(&self) -> Option<String> {
        let Remote { path, qp_num, socket, .. } = lock(&self.control).remote;
        match (path.zip(qp_num).map(|(path, qp_num)| PeerName::new(&path, qp_num)), socket) {
            (Some(peer), Some(socket)) => Some(format!("{peer}, connected as {socket}")),
            (Some(peer), None) => Some(peer.to_string()),
            (None, socket) => socket.map(|socket| socket.to_string()),
        }
    }

    /// Adds what this side knows to the error for a peer that has not answered.
    pub(crate) fn explain_silence(&self, error: Error) -> Error {
        let Remote { path, mtu, .. } = lock(&self.control).remote;
        if let Some(down) = port_is_down(self.context(), self.port) {
            return error.because(down).with_remedy(PORT_REMEDY);
        }
        let Some((path, mtu)) = path.zip(mtu) else { return error };
        let source = Source::of(self.context(), &path);
        let error = error.because(format_args!("the path is from {source}, with MTU {mtu}"));
        let alike = match source.gid.map(|entry| entry.gid_type) {
            Some(GidType::ROCE_V1) => "uses RoCE v1 too, with no router in between",
            Some(GidType::ROCE_V2) => "uses RoCE v2 too",
            _ => "is in the same partition",
        };
        error.with_remedy(format!(
            "if the peer is running, check that it {alike}, and that every link carries this MTU"
        ))
    }
}

/// The local end of a path.
struct Source {
    port: u8,
    gid: Option<GidEntry>,
    interface: Option<String>,
}

impl Source {
    fn of(context: &Context, path: &AhAttr) -> Self {
        let query = |slot: u8| context.query_gid(path.port, slot.into()).ok().flatten();
        let gid = path.grh.and_then(|route| query(route.sgid_index));
        let interface = gid.as_ref().and_then(|entry| context.gid_netdev(entry));
        Self { port: path.port, gid, interface }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(entry) = &self.gid else { return write!(f, "port {}", self.port) };
        write!(f, "{} ({}", ip(entry.gid), entry.gid_type)?;
        self.interface.iter().try_for_each(|name| write!(f, " on {}", name.escape_debug()))?;
        write!(f, ", port {}, GID slot {})", self.port, entry.index)
    }
}

fn port_is_down(context: &Context, port: u8) -> Option<String> {
    let state = context.query_port(port).ok()?.state;
    (state != PortState::ACTIVE).then(|| format!("port {port} is {state}"))
}

/// Explains why a queue pair did not take `attr`, which has a path.
pub(super) fn unconnected(context: &Context, error: Error, path: &AhAttr, attr: &QpAttr) -> Error {
    let error = unresolved(context, error, path, attr.mtu);
    match (error.remedy(), error.kind()) {
        (None, ErrorKind::InvalidInput) => {
            error.because(format_args!("also given {}", QpAttr { path: None, ..*attr }))
        }
        _ => error,
    }
}

/// Explains why the kernel did not take `path`, for a queue pair or an address handle.
pub(crate) fn unresolved(
    context: &Context,
    error: Error,
    path: &AhAttr,
    mtu: Option<Mtu>,
) -> Error {
    let (source, to) = (Source::of(context, path), PeerName::new(path, 0).address());
    let error = error.because(format_args!("the path is from {source} to {to}"));
    let error = match error.kind() {
        ErrorKind::TimedOut => error.with_kind(ErrorKind::Unreachable),
        ErrorKind::Unreachable | ErrorKind::InvalidInput | ErrorKind::Other => error,
        // The kernel says ENODEV of an address that is on no interface.
        ErrorKind::DeviceGone if error.errno() == Some(libc::ENODEV) => error,
        _ => return error,
    };
    match flaw(context, path, &source, mtu).or_else(|| unreached(&error, &source)) {
        Some((cause, remedy)) => error.because(cause).with_remedy(remedy),
        None => error,
    }
}

/// What is wrong with a path on the face of it, and the remedy.
fn flaw(
    context: &Context,
    path: &AhAttr,
    source: &Source,
    mtu: Option<Mtu>,
) -> Option<(String, &'static str)> {
    const CHOOSE: &str = "choose another local GID; `verbs info` lists them";
    if let Some(down) = port_is_down(context, path.port) {
        return Some((down, PORT_REMEDY));
    }
    let port = context.query_port(path.port).ok()?;
    let is_roce = port.link_layer == LinkLayer::ETHERNET;
    match (path.grh, &source.gid, mtu) {
        (None, ..) if is_roce => {
            Some(("this port is on Ethernet, which has no LIDs".into(), "give the peer's GID"))
        }
        (Some(route), None, _) => Some((format!("GID slot {} is empty", route.sgid_index), CHOOSE)),
        (Some(route), Some(own), _) if is_roce && own.gid.is_ipv4() != route.dgid.is_ipv4() => {
            Some(("IPv4 and IPv6 do not mix".into(), CHOOSE))
        }
        (.., Some(mtu)) if mtu > port.active_mtu => Some((
            format!("its MTU is {mtu}, and the port's is {}", port.active_mtu),
            "give both hosts' interfaces the same MTU",
        )),
        _ => None,
    }
}

/// On RoCE the kernel looks for the route to the peer, and then for the next hop's MAC address.
fn unreached(error: &Error, source: &Source) -> Option<(String, &'static str)> {
    let own = source.gid.as_ref()?;
    let protocol = if own.gid.is_ipv4() { "ARP" } else { "neighbour discovery" };
    let cause = match error.errno()? {
        libc::ENETUNREACH | libc::EINVAL if own.gid_type == GidType::ROCE_V1 => {
            let cause = "the peer may be behind a router, which RoCE v1 does not cross";
            return Some((cause.into(), "choose a RoCE v2 GID"));
        }
        libc::ENETUNREACH => "there is no route to the peer from that address".into(),
        libc::ETIMEDOUT | libc::EHOSTUNREACH => {
            format!("neither the peer nor a router to it answered {protocol}")
        }
        _ => return None,
    };
    Some((cause, "check that the two GIDs' IP addresses can ping each other"))
}
