//! PCI addresses, and what a function at one says of itself.

use std::fmt;

use crate::Error;

/// A bus, such as `0000:3b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bus {
    pub domain: u16,
    pub number: u8,
}

/// A function's address, such as `0000:3b:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub bus: Bus,
    pub slot: u8,
    pub function: u8,
}

/// A function, as sysfs describes it.
#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub vendor: u16,
    pub device: u16,
    /// The base class, subclass and programming interface.
    pub class: u32,
    pub driver: Option<String>,
    pub numa_node: u32,
}

impl fmt::Display for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}", self.domain, self.number)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{:02x}.{}", self.bus, self.slot, self.function)
    }
}

/// A number of hexadecimal digits alone, with or without `0x`.
pub(crate) fn hexadecimal<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let digits = text.strip_prefix("0x").unwrap_or(text);
    let number = u32::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))?;
    number.try_into().ok()
}

impl Address {
    /// A colon separates a device's options, so a hyphen may take its place.
    fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.split_once('.')?;
        let (domain, bus, slot) = match rest.split([':', '-']).collect::<Vec<_>>()[..] {
            [bus, slot] => ("0", bus, slot),
            [domain, bus, slot] => (domain, bus, slot),
            _ => return None,
        };
        Some(Self {
            bus: Bus { domain: hexadecimal(domain)?, number: hexadecimal(bus)? },
            slot: hexadecimal(slot).filter(|&slot| slot < 32)?,
            function: hexadecimal(function).filter(|&function| function < 8)?,
        })
    }
}

/// The addresses on the way to a function: its bridges from the root port down, then its own.
pub(crate) fn parse_path(text: &str) -> Result<Vec<Address>, Error> {
    let parse = |part| {
        Address::parse(part).ok_or_else(|| {
            Error::Options(format!(
                "`{part}` is no PCI address, such as 0000:3b:00.0 or, among options, 0000-3b-00.0"
            ))
        })
    };
    let path: Vec<_> = text.split('/').map(parse).collect::<Result<_, _>>()?;
    for pair in path.windows(2) {
        let (bridge, below) = (pair[0], pair[1]);
        if below.bus.domain != bridge.bus.domain || below.bus.number <= bridge.bus.number {
            return Err(Error::Options(format!(
                "{below} cannot be below {bridge}: it needs the same domain and a higher bus"
            )));
        }
    }
    Ok(path)
}

#[test]
fn a_path_is_read_in_either_spelling_and_a_wrong_one_is_named() {
    let path = parse_path("10:01.0/0000-11-1f.7").unwrap();
    assert_eq!([path[0].to_string(), path[1].to_string()], ["0000:10:01.0", "0000:11:1f.7"]);
    for (text, cause) in [
        ("", "`` is no PCI address"),
        ("10:20.0", "`10:20.0` is no"),
        ("10:00.8", "`10:00.8` is no"),
        ("100:00.0", "`100:00.0` is no"),
        ("10:01.0/../11:00.0", "`..` is no"),
        ("10:01.0/10:02.0", "a higher bus"),
        ("10:01.0/0001:11:00.0", "the same domain"),
    ] {
        let error = parse_path(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}
