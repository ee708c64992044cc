//! What libhbl tells about a device.

use verbs_core::provider::display_flags;

use crate::{Abi, sys};

bitflags::bitflags! {
    /// What a device can do.
    #[doc(alias = "hbldv_device_attr_caps")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct HblFlags: u64 {
        /// It has CQs and FIFOs for congestion control.
        const CONGESTION_CONTROL = 1;
        /// It has collective operations. Only Intel's library reports this.
        const COLLECTIVES = 2;
    }
}

display_flags!(HblFlags);

/// A device's capabilities and ports, in the same terms for every [`Abi`].
#[doc(alias = "hbldv_device_attr")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HblCaps {
    /// What the device can do.
    pub flags: HblFlags,
    /// The ports that this context may use, counted from 1.
    pub ports: Vec<u8>,
    /// The ports that leave the box. Empty before Intel's 1.17, and in the public ABI.
    pub external_ports: Vec<u8>,
    /// The hardware's own indexes of the ports, counted from 0. Empty before Intel's 1.18, and in
    /// the public ABI.
    pub hardware_ports: Vec<u8>,
}

impl HblCaps {
    /// `asked` is the mask that the context was opened with, where 0 is every port.
    pub(crate) fn from_c(attr: &sys::DeviceAttr, abi: Abi, asked: u64) -> Self {
        let mut ports = match abi {
            Abi::Public | Abi::Shipped1_16 | Abi::Shipped1_19 => {
                bits(u64::from_ne_bytes(attr.ports) & !1)
            }
            Abi::Shipped1_20 => (1..=attr.ports[0]).collect(),
        };
        if asked != 0 {
            let asked = bits(asked);
            ports.retain(|port| asked.contains(port));
        }
        Self {
            flags: HblFlags::from_bits_retain(attr.caps),
            ports,
            external_ports: bits(attr.ext_ports_mask),
            hardware_ports: bits(attr.hw_ports_mask),
        }
    }
}

fn bits(mask: u64) -> Vec<u8> {
    (0..64).filter(|bit| mask >> bit & 1 != 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_bytes_are_a_mask_or_a_count() {
        let ports = |bytes, abi, asked| {
            HblCaps::from_c(&sys::DeviceAttr { ports: bytes, ..Default::default() }, abi, asked)
                .ports
        };
        assert_eq!(ports(6u64.to_ne_bytes(), Abi::Shipped1_19, 0), [1, 2]);
        // The padding behind a count may hold anything.
        let count = [6, 0xff, 0xff, 0, 0, 0, 0, 1];
        assert_eq!(ports(count, Abi::Shipped1_20, 0), [1, 2, 3, 4, 5, 6]);
        assert_eq!(ports(count, Abi::Shipped1_20, 1 << 2 | 1 << 7), [2]);
    }
}
