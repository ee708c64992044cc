//! The flags that `pingpong` and `bench` share, and the syntax of their values.

use std::net::IpAddr;
use std::time::Duration;

use clap::value_parser;
use rdma_verbs::{GidSelector, Mtu};

/// Where the other end is.
#[derive(clap::Args)]
pub struct Peer {
    /// The server to connect to. Without it, be the server, for one client
    pub host: Option<String>,

    /// Run both ends in this process
    #[arg(long, conflicts_with_all = ["host", "port", "bind"])]
    pub loopback: bool,

    /// The TCP port on which the two ends meet
    #[arg(short, long, default_value_t = 18515, value_parser = value_parser!(u16).range(1..))]
    pub port: u16,

    /// As the server, listen on this address only
    #[arg(long, value_name = "ADDRESS", conflicts_with = "host")]
    pub bind: Option<IpAddr>,

    /// Give up on a peer that is silent for this long
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub timeout: Duration,

    /// Sleep until a completion comes, in place of polling
    #[arg(short, long)]
    pub events: bool,
}

/// Which port of which device, and which of its networks.
#[derive(Clone, clap::Args)]
pub struct Device {
    /// The device [default: VERBS_DEVICE, or the one that `verbs info` names]
    #[arg(short = 'd', long, value_name = "NAME")]
    pub ib_dev: Option<String>,

    /// The device's port [default: the one that `verbs info` names]
    #[arg(short, long, value_name = "PORT", value_parser = value_parser!(u8).range(1..))]
    pub ib_port: Option<u8>,

    /// The local GID, by address, subnet or interface [default: that of the TCP connection, within
    /// VERBS_GID_SUBNET]
    #[arg(long, value_name = "ADDRESS|SUBNET|INTERFACE")]
    pub gid: Option<GidSelector>,

    /// The partition, as in 0x8001 [default: VERBS_PKEY, or the first full membership]
    #[arg(long, value_name = "KEY", value_parser = pkey)]
    pub pkey: Option<u16>,

    /// The traffic class: on RoCE v2, the DSCP value times four [default: VERBS_TRAFFIC_CLASS, or 0]
    #[arg(long, value_name = "CLASS", value_parser = traffic_class)]
    pub tclass: Option<u8>,
}

fn pkey(text: &str) -> Result<u16, &'static str> {
    let pkey = integer(text).filter(|pkey: &u16| pkey & 0x7fff != 0);
    pkey.ok_or("give a partition's key of 16 bits, as in 0x8001")
}

fn traffic_class(text: &str) -> Result<u8, &'static str> {
    integer(text).ok_or("give 0 to 255")
}

/// A decimal number, or a hexadecimal one after `0x`.
fn integer<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let value = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    value.ok()?.try_into().ok()
}

/// A number of bytes, with K, M or G for a power of 1024.
pub fn size(text: &str) -> Result<u32, String> {
    let units = [(['K', 'k'], 10), (['M', 'm'], 20), (['G', 'g'], 30)];
    let scaled = units.iter().find_map(|&(unit, shift)| Some((text.strip_suffix(unit)?, shift)));
    let (digits, shift) = scaled.unwrap_or((text, 0));
    let count: u64 = digits.parse().map_err(|_| "give bytes, as in 4096, 64K or 1M")?;
    let bytes = count.checked_mul(1 << shift).filter(|&bytes| bytes <= 1 << 31);
    Ok(bytes.ok_or("no message is longer than 2G")? as u32)
}

pub fn mtu(text: &str) -> Result<Mtu, &'static str> {
    let mtu = text.parse().ok().filter(|&bytes| bytes <= 4096).and_then(Mtu::from_bytes);
    mtu.ok_or("an MTU is 256, 512, 1024, 2048 or 4096")
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give seconds, from 0.001 to 1000000")
}

#[test]
fn sizes_take_binary_suffixes_and_never_wrap() {
    assert_eq!(["0", "17", "64k", "1M", "2G"].map(size), [0, 17, 65536, 1 << 20, 1 << 31].map(Ok));
    for wrong in ["", "K", "-1", "1.5M", "4KB", "3G", "4294967297", "17179869184G"] {
        assert!(size(wrong).is_err(), "{wrong}");
    }
}
