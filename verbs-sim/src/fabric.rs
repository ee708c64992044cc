//! The wires between devices: ordered, lossless byte streams.
//!
//! A device claims a node number by listening on an abstract Unix socket, which leaves no file and
//! vanishes with its process. It sends its requests down a link that it opened, and the answers
//! come back on the same link. Traffic to itself takes a link with no socket.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use crate::fork::keep_from_children;
use crate::sys::{Map, lock, nonce, user_id};

/// Addresses that each node has, one for each possible port.
pub(crate) const PORTS_PER_NODE: u16 = 4;
/// Node numbers stay below this, so that addresses are unicast LIDs.
pub(crate) const NODES: u16 = 0xc000 / PORTS_PER_NODE;
/// From one node of a process to its next. It shares no factor with [`NODES`].
const STRIDE: u16 = 7591;
/// How the name of every socket starts.
pub(crate) const PREFIX: &str = "verbs-sim/";
/// Raised when the packets change, so that different releases never meet.
pub(crate) const PROTOCOL: u32 = 1;
/// Unsent bytes beyond which a link takes no new requests.
const BACKLOG: usize = 512 << 10;
const READ_SIZE: usize = 256 << 10;

pub(crate) type LinkId = u32;
pub(crate) const LOOPBACK: LinkId = 0;

#[derive(Default)]
struct Link {
    socket: Option<UnixStream>,
    outbox: Vec<u8>,
    written: usize,
    inbox: Vec<u8>,
}

pub(crate) struct Wires {
    name: String,
    pub node: u16,
    listener: Option<UnixListener>,
    links: Map<Link>,
    /// The link that this device opened to each node.
    routes: Map<LinkId>,
    next_link: LinkId,
}

fn address(name: &str, node: u16) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("{PREFIX}{PROTOCOL}/{}/{name}/{node}", user_id()))
}

/// Whether any device has this node of the fabric.
pub(crate) fn has_node(name: &str, node: u16) -> bool {
    address(name, node).and_then(|address| UnixStream::connect_addr(&address)).is_ok()
}

/// Abstract sockets have no permissions, and a peer can write registered memory.
pub(crate) fn same_user(socket: &UnixStream) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
    let (fd, mut len) = (socket.as_raw_fd(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `peer` is `len` writable bytes.
    unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    peer.uid == user_id()
}

pub(crate) fn watch(fd: RawFd, events: i16) -> libc::pollfd {
    libc::pollfd { fd, events, revents: 0 }
}

/// Sleeps until one of `fds` is ready, or for `timeout`.
pub(crate) fn wait(fds: &mut [libc::pollfd], timeout: Duration) {
    let timeout =
        libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: the pointer and the count describe `fds`.
    unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, &timeout, std::ptr::null()) };
}

impl Wires {
    /// Claims a free node, from a random start so that a dead peer's address is not soon reused.
    /// The devices of a process get different nodes even on different fabrics: librdmacm tells them
    /// apart by their GUIDs.
    pub fn join(name: &str) -> io::Result<Self> {
        let mut latest = lock(crate::interpose::latest_node());
        let first = latest
            .map_or_else(|| (nonce() % u64::from(NODES)) as u16, |node| (node + STRIDE) % NODES);
        for node in (first..NODES).chain(0..first).filter(|&node| node != 0) {
            match UnixListener::bind_addr(&address(name, node)?) {
                Ok(listener) => {
                    *latest = Some(node);
                    keep_from_children(&listener);
                    listener.set_nonblocking(true)?;
                    return Ok(Self {
                        name: name.into(),
                        node,
                        listener: Some(listener),
                        links: Map::from_iter([(LOOPBACK, Link::default())]),
                        routes: Map::from_iter([(node.into(), LOOPBACK)]),
                        next_link: LOOPBACK + 1,
                    });
                }
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other("every address of the fabric is taken"))
    }

    pub fn leave(&mut self) {
        self.listener = None;
        self.links.clear();
        self.routes.clear();
    }

    fn add(&mut self, socket: UnixStream) -> Option<LinkId> {
        keep_from_children(&socket);
        socket.set_nonblocking(true).ok().filter(|()| same_user(&socket))?;
        let size = BACKLOG as libc::c_int;
        // SAFETY: the option is an int. A refusal only costs speed.
        unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_SNDBUF,
                (&raw const size).cast(),
                4,
            )
        };
        let id = self.next_link;
        self.next_link += 1;
        self.links.insert(id, Link { socket: Some(socket), ..Link::default() });
        Some(id)
    }

    /// The link to `node`, if anything is there.
    pub fn route(&mut self, node: u16) -> Option<LinkId> {
        if let Some(&link) = self.routes.get(&node.into()) {
            return Some(link);
        }
        let link = self.add(UnixStream::connect_addr(&address(&self.name, node).ok()?).ok()?)?;
        self.routes.insert(node.into(), link);
        Some(link)
    }

    /// Where to append bytes for a link that [`route`](Self::route) or a packet has just named.
    pub fn outbox(&mut self, link: LinkId) -> &mut Vec<u8> {
        &mut self.links.entry(link).or_default().outbox
    }

    pub fn is_congested(&self, link: LinkId) -> bool {
        self.links.get(&link).is_some_and(|link| link.outbox.len() - link.written >= BACKLOG)
    }

    fn sockets(&self) -> impl Iterator<Item = (LinkId, &Link, RawFd)> {
        self.links
            .iter()
            .filter_map(|(&id, link)| Some((id, link, link.socket.as_ref()?.as_raw_fd())))
    }

    /// What to sleep on.
    pub fn interests(&self) -> Vec<libc::pollfd> {
        let links = self.sockets().map(|(_, link, fd)| {
            watch(fd, libc::POLLIN | if link.outbox.is_empty() { 0 } else { libc::POLLOUT })
        });
        links.chain(self.listener.iter().map(|l| watch(l.as_raw_fd(), libc::POLLIN))).collect()
    }

    /// Accepts new peers, and names the links that have something to read.
    pub fn readable(&mut self) -> Vec<LinkId> {
        let mut fds = self.interests();
        wait(&mut fds, Duration::ZERO);
        let links = self.sockets().zip(&fds).filter(|(_, fd)| fd.revents & !libc::POLLOUT != 0);
        let mut ready: Vec<_> = links.map(|((id, ..), _)| id).collect();
        if fds.last().is_some_and(|listener| listener.revents != 0) {
            while let Some(Ok((socket, _))) = self.listener.as_ref().map(UnixListener::accept) {
                ready.extend(self.add(socket));
            }
        }
        ready
    }

    /// The bytes that have arrived, or `None` once the peer has gone and the link is closed.
    pub fn receive(&mut self, id: LinkId) -> Option<Vec<u8>> {
        let link = self.links.get_mut(&id)?;
        let mut bytes = std::mem::take(&mut link.inbox);
        let Some(socket) = &link.socket else {
            std::mem::swap(&mut bytes, &mut link.outbox);
            return Some(bytes);
        };
        bytes.reserve(READ_SIZE);
        let spare = bytes.spare_capacity_mut();
        // SAFETY: the pointer and the length describe the spare capacity.
        let count =
            unsafe { libc::recv(socket.as_raw_fd(), spare.as_mut_ptr().cast(), spare.len(), 0) };
        if count > 0 {
            // SAFETY: recv filled that many bytes.
            unsafe { bytes.set_len(bytes.len() + count as usize) };
        } else if count == 0 || !would_block() {
            self.links.remove(&id);
            self.routes.retain(|_, link| *link != id);
            return None;
        }
        Some(bytes)
    }

    /// Takes back the buffer from [`receive`](Self::receive), less the bytes that were used.
    pub fn consumed(&mut self, id: LinkId, mut bytes: Vec<u8>, used: usize) {
        bytes.drain(..used);
        if let Some(link) = self.links.get_mut(&id) {
            link.inbox = bytes;
        }
    }

    /// Writes what the sockets will take, and says whether that was anything.
    pub fn flush(&mut self) -> bool {
        let mut moved = false;
        for link in self.links.values_mut().filter(|link| !link.outbox.is_empty()) {
            let Some(socket) = &link.socket else { continue };
            let rest = &link.outbox[link.written..];
            // SAFETY: the pointer and the length describe `rest`.
            let count = unsafe {
                libc::send(socket.as_raw_fd(), rest.as_ptr().cast(), rest.len(), libc::MSG_NOSIGNAL)
            };
            moved |= count > 0;
            link.written += match usize::try_from(count) {
                Ok(count) => count,
                Err(_) if would_block() => 0,
                // The link closes once the peer's last words have been read.
                Err(_) => rest.len(),
            };
            if link.written >= link.outbox.len() / 2 {
                link.outbox.drain(..std::mem::take(&mut link.written));
            }
        }
        moved
    }

    /// Gives slow peers a moment to take the last bytes, as the program may be about to exit.
    pub fn linger(&mut self) {
        let start = Instant::now();
        while self.sockets().any(|(_, link, _)| !link.outbox.is_empty())
            && start.elapsed() < Duration::from_millis(500)
        {
            std::thread::sleep(Duration::from_millis(1));
            self.flush();
        }
    }
}

fn would_block() -> bool {
    matches!(io::Error::last_os_error().kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
