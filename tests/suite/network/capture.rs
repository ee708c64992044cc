//! A capture of the RoCE v2 packets on an interface.

use crate::harness::Result;
use anyhow::ensure;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::FromRawFd;

const ROCE_PORT: u16 = 4791;

/// A packet socket. It keeps the first packets, and drops those for which it has no room.
pub struct Capture(File);

/// What the headers of a RoCE v2 packet say.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub source: IpAddr,
    pub dscp: u8,
    opcode: u8,
}

impl Capture {
    pub(super) fn on(interface: &str) -> Result<Self> {
        let name = CString::new(interface)?;
        let kind = libc::SOCK_DGRAM | libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        // SAFETY: socket takes no pointers.
        let fd = unsafe { libc::socket(libc::AF_PACKET, kind, 0) };
        ensure!(fd >= 0, "no packet socket: {}", io::Error::last_os_error());
        // SAFETY: the descriptor is new.
        let socket = unsafe { File::from_raw_fd(fd) };
        // SAFETY: all zeroes is a valid address, and the pointers are to locals.
        let status = unsafe {
            let link = libc::sockaddr_ll {
                sll_family: libc::AF_PACKET as u16,
                sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
                sll_ifindex: libc::if_nametoindex(name.as_ptr()) as i32,
                ..std::mem::zeroed()
            };
            libc::bind(fd, (&raw const link).cast(), size_of_val(&link) as u32)
        };
        ensure!(status == 0, "cannot listen on {interface}: {}", io::Error::last_os_error());
        Ok(Self(socket))
    }

    /// Takes the packets that have passed since the last call.
    pub fn packets(&mut self) -> Vec<Packet> {
        let mut bytes = [0; 128];
        let next = || self.0.read(&mut bytes).ok().map(|len| Packet::parse(&bytes[..len]));
        std::iter::from_fn(next).flatten().collect()
    }

    /// Takes those packets, and returns the distinct DSCP values of RC's, in order. The connection
    /// manager's own messages are datagrams.
    pub fn dscps(&mut self) -> Vec<u8> {
        let values = self.packets().into_iter().filter(Packet::is_rc).map(|packet| packet.dscp);
        values.collect::<BTreeSet<_>>().into_iter().collect()
    }
}

impl Packet {
    pub fn is_rc(&self) -> bool {
        self.opcode < 0x20
    }

    /// Reads an IP packet, unless it is not RoCE.
    fn parse(ip: &[u8]) -> Option<Self> {
        let (class, protocol, source, udp): (_, _, IpAddr, _) = match *ip.first_chunk()? {
            [0x45, class] => {
                (class, ip.get(9)?, (*ip.get(12..)?.first_chunk::<4>()?).into(), ip.get(20..)?)
            }
            [high @ 0x60..=0x6f, low] => {
                let source = *ip.get(8..)?.first_chunk::<16>()?;
                (high << 4 | low >> 4, ip.get(6)?, source.into(), ip.get(40..)?)
            }
            _ => return None,
        };
        let is_udp = i32::from(*protocol) == libc::IPPROTO_UDP;
        let is_roce = is_udp && udp.get(2..4)? == ROCE_PORT.to_be_bytes();
        is_roce.then_some(Self { source, dscp: class >> 2, opcode: *udp.get(8)? })
    }
}
