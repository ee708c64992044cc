//! The address of a PCI function.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, ErrorKind, Result};

/// The address of a PCI function, such as a GPU or a NIC: domain, bus, device and function (BDF).
///
/// It parses from what sysfs, `lspci`, CUDA and `nvidia-smi` print, and prints as sysfs does.
///
/// ```
/// use rdma_verbs::topology::PciAddress;
///
/// let gpu: PciAddress = "00000000:3B:00.0".parse()?;
/// assert_eq!(gpu, "3b:00.0".parse()?);
/// assert_eq!(gpu, PciAddress::new(0, 0x3b, 0, 0)?);
/// assert_eq!(gpu.to_string(), "0000:3b:00.0");
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "BDF", alias = "pciBusId")]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    /// The address with these numbers.
    ///
    /// # Errors
    /// `InvalidInput` if `device` is above 31 or `function` is above 7.
    pub fn new(domain: u32, bus: u8, device: u8, function: u8) -> Result<Self> {
        if device > 31 || function > 7 {
            let cause = format!(
                "a PCI bus has devices 0 to 0x1f with functions 0 to 7, \
                 so there is no {device:02x}.{function:x}"
            );
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        Ok(Self { domain, bus, device, function })
    }

    /// The domain, or segment. Those that Linux makes up, as for Intel's VMD, need more than 16 bits.
    pub fn domain(self) -> u32 {
        self.domain
    }

    /// The bus.
    pub fn bus(self) -> u8 {
        self.bus
    }

    /// The device on the bus, or slot.
    pub fn device(self) -> u8 {
        self.device
    }

    /// The function of the device.
    pub fn function(self) -> u8 {
        self.function
    }
}

/// Reads up to `most` hexadecimal digits, and neither a sign nor a prefix.
fn hexadecimal<T: TryFrom<u32>>(digits: &str, most: usize) -> Option<T> {
    let is_plain = digits.len() <= most && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    u32::from_str_radix(digits, 16).ok().filter(|_| is_plain)?.try_into().ok()
}

fn numbers(text: &str) -> Option<(u32, u8, u8, u8)> {
    let (rest, function) = text.split_once('.')?;
    let (rest, device) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let domain = hexadecimal(domain, 8)?;
    Some((domain, hexadecimal(bus, 2)?, hexadecimal(device, 2)?, hexadecimal(function, 1)?))
}

/// Without a domain, the domain is 0. Spaces and NULs around the address do not count, so a line of a
/// program's output or a C buffer can be given as it is. Anything else is `InvalidInput`.
impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
        let (domain, bus, device, function) = numbers(text).ok_or_else(|| {
            let cause = format!("{text:?} is no PCI address, such as 0000:3b:00.0 or 3b:00.0");
            Error::new(ErrorKind::InvalidInput, cause)
        })?;
        Self::new(domain, bus, device, function)
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
    }
}

impl fmt::Debug for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
