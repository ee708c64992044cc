//! Naming a local GID by what people know of it: its address, its subnet or its interface.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use super::Gid;
use crate::error::{Error, ErrorKind, Result};

/// Which of a port's GIDs may be used. Unlike a slot, it means the same on every host, and after
/// the table has changed.
///
/// It parses from an address, an interface's name, or subnets with commas between them, of which
/// the earlier are preferred.
///
/// ```
/// use rdma_verbs::{GidSelector, Rc};
///
/// let by_address = Rc::new().gid("192.0.2.7".parse()?);
/// let by_subnet = Rc::new().gid("192.0.2.0/24,2001:db8::/32".parse()?);
/// let by_interface = Rc::new().gid(GidSelector::interface("eth0.100"));
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GidSelector(Rule);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Rule {
    Address(Gid),
    Subnets(Vec<Subnet>),
    Interface(String),
}

impl GidSelector {
    /// The GID with this address, even if another network namespace has it.
    pub fn address(address: impl Into<Gid>) -> Self {
        Self(Rule::Address(address.into()))
    }

    /// A GID that shares its first `prefix_len` bits with `network`.
    ///
    /// # Errors
    /// `InvalidInput` if the address has fewer bits than that.
    pub fn subnet(network: IpAddr, prefix_len: u8) -> Result<Self> {
        let subnet = Subnet::new(network, prefix_len).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format!("{network} has no {prefix_len} bits"))
        })?;
        Ok(Self(Rule::Subnets(vec![subnet])))
    }

    /// A GID of the network interface called `name`, on RoCE.
    pub fn interface(name: impl Into<String>) -> Self {
        Self(Rule::Interface(name.into()))
    }

    /// Reads a list of subnets. An address without a length is a subnet of one.
    pub(crate) fn parse_subnets(text: &str) -> Result<Self, &'static str> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        let subnets = items.map(Subnet::parse).collect::<Option<Vec<_>>>();
        let subnets = subnets.filter(|subnets| !subnets.is_empty());
        let expected = "give subnets with commas between them, as in 192.0.2.0/24,2001:db8::/32";
        Ok(Self(Rule::Subnets(subnets.ok_or(expected)?)))
    }

    pub(crate) fn is_address(&self) -> bool {
        matches!(self.0, Rule::Address(_))
    }

    /// `None` unless it selects `gid`, whose interface `netdev` names. Lower ranks are preferred.
    pub(crate) fn rank(&self, gid: Gid, netdev: impl FnOnce() -> Option<String>) -> Option<usize> {
        match &self.0 {
            Rule::Address(address) => (*address == gid).then_some(0),
            Rule::Subnets(subnets) => subnets.iter().position(|subnet| subnet.contains(gid)),
            Rule::Interface(name) => (netdev()? == *name).then_some(0),
        }
    }

    /// What follows "a GID" in a sentence.
    pub(crate) fn phrase(&self) -> String {
        match self.0 {
            Rule::Address(_) => format!("with the address {self}"),
            Rule::Subnets(_) => format!("in {self}"),
            Rule::Interface(_) => format!("on the interface {self}"),
        }
    }
}

impl FromStr for GidSelector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        // The kernel's names have at most 15 bytes. One of digits and dots is a mistyped address.
        let is_name = text.len() < 16
            && !text.contains(|c: char| "/:,".contains(c) || c.is_whitespace() || c.is_control())
            && text.contains(|c: char| !c.is_ascii_digit() && c != '.');
        match text.parse::<IpAddr>() {
            Ok(address) => Ok(Self::address(address)),
            Err(_) if is_name => Ok(Self::interface(text)),
            Err(_) => Self::parse_subnets(text).map_err(|_| {
                let expected = "give an address, a subnet as in 192.0.2.0/24, or an interface";
                Error::new(ErrorKind::InvalidData, format!("{text:?} selects no GID: {expected}"))
            }),
        }
    }
}

impl fmt::Display for GidSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Rule::Address(gid) => gid.to_ip().fmt(f),
            Rule::Subnets(subnets) => {
                f.write_str(&subnets.iter().map(Subnet::to_string).collect::<Vec<_>>().join(","))
            }
            Rule::Interface(name) => name.escape_debug().fmt(f),
        }
    }
}

/// The GIDs of one IP version that start alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Subnet {
    network: Gid,
    /// Counted in the GID, where 96 bits stand before an IPv4 address.
    pub(crate) bits: u32,
}

impl Subnet {
    pub(crate) fn new(network: IpAddr, prefix_len: u8) -> Option<Self> {
        let bits = u32::from(prefix_len) + if network.is_ipv4() { 96 } else { 0 };
        let host_bits = u128::MAX.checked_shr(bits).unwrap_or(0);
        let network = Ipv6Addr::from(Gid::from(network)).to_bits() & !host_bits;
        (bits <= 128).then(|| Self { network: Ipv6Addr::from_bits(network).into(), bits })
    }

    fn parse(text: &str) -> Option<Self> {
        match text.split_once('/') {
            Some((network, len)) => Self::new(network.parse().ok()?, len.parse().ok()?),
            None => Some(Self { network: text.parse().ok()?, bits: 128 }),
        }
    }

    pub(crate) fn contains(self, gid: Gid) -> bool {
        gid.is_ipv4() == self.network.is_ipv4() && gid.bits_shared_with(self.network) >= self.bits
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix_len = self.bits - if self.network.is_ipv4() { 96 } else { 0 };
        write!(f, "{}/{prefix_len}", self.network.to_ip())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(selector: &str, gid: &str) -> Option<usize> {
        let selector: GidSelector = selector.parse().unwrap();
        selector.rank(gid.parse().unwrap(), || Some("eth0.7".into()))
    }

    #[test]
    fn a_subnet_holds_only_addresses_of_its_ip_version() {
        for (subnet, inside, outside) in [
            ("192.0.2.16/28", "192.0.2.31", "192.0.2.32"),
            ("192.0.2.21/28", "192.0.2.16", "192.0.2.15"),
            ("192.0.2.1/32", "192.0.2.1", "192.0.2.0"),
            ("0.0.0.0/0", "203.0.113.1", "2001:db8::1"),
            ("::/0", "2001:db8::1", "203.0.113.1"),
            ("2001:db8:2::/47", "2001:db8:3::1", "2001:db8:4::1"),
            ("::ffff:192.0.2.0/120", "192.0.2.9", "192.0.3.9"),
        ] {
            assert_eq!((rank(subnet, inside), rank(subnet, outside)), (Some(0), None), "{subnet}");
        }
        assert_eq!(rank("2001:db8::/32, 192.0.2.0/24 ,", "192.0.2.1"), Some(1));
    }

    #[test]
    fn text_is_an_address_subnets_or_an_interface() {
        for text in ["192.0.2.1", "fe80::1", "192.0.2.0/24,2001:db8::/32", "eth0.7"] {
            assert_eq!(text.parse::<GidSelector>().unwrap().to_string(), text);
        }
        assert_eq!((rank("eth0.7", "192.0.2.1"), rank("eth0", "192.0.2.1")), (Some(0), None));
        for wrong in ["", ",", "3", "192.0.2.256", "192.0.2.0/33", "::/129", "::1/", "a b", "\x1b"]
        {
            assert!(wrong.parse::<GidSelector>().is_err(), "{wrong:?}");
        }
    }
}
