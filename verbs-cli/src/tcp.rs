//! The TCP connection over which two ends find each other.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::flags::Peer;
use crate::output;

/// Connects to the server, or waits for one client. Read and write through [`Timed`].
pub fn meet(peer: &Peer) -> Result<TcpStream> {
    let stream = match &peer.host {
        Some(host) => connect(host, peer.port, peer.timeout)?,
        None => accept(peer.bind, peer.port)?,
    };
    stream.set_nodelay(true)?;
    // A host that loses power closes nothing. Linux counts these in whole seconds.
    let idle = peer.timeout.clamp(Duration::from_secs(1), Duration::from_secs(3600));
    let probes = TcpKeepalive::new().with_time(idle).with_interval(Duration::from_secs(1));
    SockRef::from(&stream).set_tcp_keepalive(&probes)?;
    Ok(stream)
}

/// A socket for one message. Its timeout is for all of that, so a peer that gives or takes a byte
/// now and then cannot stretch it.
pub struct Timed<'a> {
    socket: SockRef<'a>,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    pub fn new(socket: &'a impl AsFd, timeout: Duration) -> Self {
        Self { socket: socket.into(), deadline: Instant::now() + timeout }
    }

    fn time_left(&self) -> io::Result<Duration> {
        let left = self.deadline.checked_duration_since(Instant::now());
        // The kernel takes a timeout that rounds to zero for none.
        Ok(left.ok_or(io::ErrorKind::TimedOut)?.max(Duration::from_millis(1)))
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.socket.set_read_timeout(Some(self.time_left()?))?;
        (&*self.socket).read(into)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.set_write_timeout(Some(self.time_left()?))?;
        (&*self.socket).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Says what a failed read or write tells about the peer.
pub fn explain(error: io::Error) -> anyhow::Error {
    use io::ErrorKind::*;
    match error.kind() {
        UnexpectedEof | ConnectionReset | BrokenPipe => anyhow!("the peer closed the connection"),
        WouldBlock | TimedOut => anyhow!("the peer does not answer (see --timeout)"),
        _ => anyhow!(error).context("the connection to the peer failed"),
    }
}

fn connect(host: &str, port: u16, timeout: Duration) -> Result<TcpStream> {
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
    let mut addresses: Vec<_> =
        addresses.with_context(|| format!("cannot find the host {host:?}"))?.collect();
    // The connection's address suggests the GID, and a server that takes no such hint prefers IPv4.
    addresses.sort_by_key(SocketAddr::is_ipv6);
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        match TcpStream::connect_timeout(&address, timeout) {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    let refused = failure.kind() == io::ErrorKind::ConnectionRefused;
    let hint = if refused { "; start the server first" } else { "" };
    Err(anyhow!("cannot connect to {host}, port {port}: {failure}{hint}"))
}

fn accept(bind: Option<IpAddr>, port: u16) -> Result<TcpStream> {
    let listener = match bind {
        Some(address) => listen((address, port).into()),
        // The second is for a host without IPv6.
        None => listen((Ipv6Addr::UNSPECIFIED, port).into())
            .or_else(|_| listen((Ipv4Addr::UNSPECIFIED, port).into())),
    };
    let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
    output::note(format_args!("waiting for a client on port {port}"));
    Ok(listener.accept().context("cannot accept a client")?.0)
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(1)?;
    Ok(socket.into())
}
