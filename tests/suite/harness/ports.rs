//! TCP ports for programs that exchange their endpoints over one. xtask compiles this file too.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};

/// A port that nothing listens on.
pub fn free_port() -> u16 {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|s| s.local_addr());
    address.expect("loopback has a free port").port()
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
