//! TCP ports for programs that exchange their endpoints over one. xtask compiles this file too.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};

/// A port that nothing listens on.
pub fn free_port() -> u16 {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|s| s.local_addr());
    address.expect("loopback has a free port").port()
}

/// A port of loopback that refuses connections, and that nothing else can take while this lives.
pub struct ClosedPort(
    TcpStream,
    #[expect(dead_code, reason = "it holds the other end")] TcpListener,
);

impl ClosedPort {
    /// The client's end of a connection has a port, and does not listen on it.
    pub fn reserve() -> std::io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        Ok(Self(TcpStream::connect(listener.local_addr()?)?, listener))
    }

    pub fn number(&self) -> u16 {
        self.0.local_addr().expect("a connected socket has an address").port()
    }
}

/// Whether something listens on `port`. Connecting to find out would use up a one-shot server.
pub fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&suffix))
    })
}
