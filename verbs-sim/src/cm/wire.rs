//! The sockets of the manager, and the messages on them.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};

use crate::Fabric;
use crate::abi::cm::{rdma_ucm_conn_param, sockaddr_in6};
use crate::abi::{Plain, plain};
use crate::fabric::{PREFIX, PROTOCOL, same_user};
use crate::fork::keep_from_children;
use crate::sys::user_id;

// The kinds of message. All but the last are InfiniBand's.
pub(super) const REQUEST: u8 = 1;
pub(super) const REPLY: u8 = 2;
pub(super) const READY: u8 = 3;
pub(super) const REJECT: u8 = 4;
pub(super) const DISCONNECT: u8 = 5;
pub(super) const DISCONNECT_REPLY: u8 = 6;
/// The sender is cut off from the network, so the end of its stream must go unnoticed.
pub(super) const SILENCE: u8 = 7;

plain! {
    /// Every message describes its sender's end of the connection.
    struct Message {
        kind: u8,
        layer: u8,
        /// An `ibv_mtu`.
        mtu: u8,
        traffic_class: u8,
        /// The port's address on the fabric.
        address: u16,
        pkey: u16,
        /// The first PSN that the sender expects.
        psn: u32,
        /// Why a request is rejected.
        reason: u32,
        gid: [u8; 16],
        source: sockaddr_in6,
        destination: sockaddr_in6,
        offer: rdma_ucm_conn_param,
    }
}

pub(super) fn wildcard(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// A socket's name has no room for both a fabric's and an IPv6 address, so it has the FNV-1a hash.
fn name(fabric: &Fabric, address: SocketAddr) -> io::Result<net::SocketAddr> {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let fabric = fabric.name().bytes().fold(0xcbf2_9ce4_8422_2325, mix);
    let (user, ip, port) = (user_id(), address.ip(), address.port());
    net::SocketAddr::from_abstract_name(format!(
        "{PREFIX}cm{PROTOCOL}/{user}/{fabric:x}/{ip}/{port}"
    ))
}

/// An address and a port number that an id holds on a fabric.
pub(super) struct Door {
    pub fabric: Fabric,
    pub address: SocketAddr,
    socket: UnixListener,
}

impl Door {
    pub fn open(fabric: &Fabric, address: SocketAddr) -> io::Result<Self> {
        Self::with(fabric, address, UnixListener::bind_addr(&name(fabric, address)?)?)
    }

    fn with(fabric: &Fabric, address: SocketAddr, socket: UnixListener) -> io::Result<Self> {
        keep_from_children(&socket);
        socket.set_nonblocking(true)?;
        Ok(Self { fabric: fabric.clone(), address, socket })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Self::with(&self.fabric, self.address, self.socket.try_clone()?)
    }

    pub fn is_open(fabric: &Fabric, address: SocketAddr) -> bool {
        name(fabric, address).and_then(|name| UnixStream::connect_addr(&name)).is_ok()
    }

    /// The peers that have come since the last time.
    pub fn visitors(&self) -> impl Iterator<Item = Link> {
        let sockets = std::iter::from_fn(|| self.socket.accept().ok());
        sockets.filter_map(|(socket, _)| Link::new(socket, &self.fabric).ok())
    }
}

/// The stream of one connection. Its end tells the peer that the id was destroyed.
pub(super) struct Link {
    pub fabric: Fabric,
    socket: UnixStream,
    inbox: Vec<u8>,
}

impl Link {
    fn new(socket: UnixStream, fabric: &Fabric) -> io::Result<Self> {
        keep_from_children(&socket);
        socket.set_nonblocking(true)?;
        if !same_user(&socket) {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Ok(Self { fabric: fabric.clone(), socket, inbox: Vec::new() })
    }

    /// A link to the id that holds `address`, or its wildcard. `None` if no id does.
    pub fn to(fabric: &Fabric, address: SocketAddr) -> io::Result<Option<Self>> {
        for ip in [address.ip(), wildcard(address.ip())] {
            let socket = UnixStream::connect_addr(&name(fabric, (ip, address.port()).into())?);
            match socket.and_then(|socket| Self::new(socket, fabric)) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
                link => return link.map(Some),
            }
        }
        Ok(None)
    }

    /// A connection has so few messages that they all fit. If the peer has gone, reading tells.
    pub fn send(&self, message: &Message) {
        let bytes = message.bytes();
        // SAFETY: the pointer and the length describe `bytes`.
        unsafe {
            libc::send(self.as_raw_fd(), bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL)
        };
    }

    /// The messages that have arrived, and whether the stream has ended after them.
    pub fn receive(&mut self) -> (Vec<Message>, bool) {
        let read = self.socket.read_to_end(&mut self.inbox);
        let has_ended = !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let messages: Vec<_> =
            self.inbox.chunks_exact(size_of::<Message>()).map(Message::read).collect();
        self.inbox.drain(..size_of_val(&*messages));
        (messages, has_ended)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // A child that is being started may hold the descriptor for a moment.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl AsRawFd for Door {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl AsRawFd for Link {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
