//! How a port is to be set up.

use verbs_core::provider::{ContextExt, display_flags, open_enum};
use verbs_core::{ErrorKind, Result};

use crate::{Abi, HblContext, sys};

const GAUDI2: u32 = 0x1020;

open_enum! {
    /// Where a port's work queues live.
    #[doc(alias = "hbldv_mem_id")]
    pub struct QueueMemory(u32) {
        /// The queues are mapped into the process.
        HOST = 1 => "host",
        /// The accelerator's memory. The queues are not mapped.
        DEVICE = 2 => "device",
    }
}

open_enum! {
    /// The size of a send queue's entries.
    #[doc(alias = "hbldv_swq_granularity")]
    pub struct Granularity(u32) {
        /// Enough for a linear write.
        B32 = 0 => "32",
        /// Enough for a write with strides.
        B64 = 1 => "64",
    }
}

impl Granularity {
    pub(crate) fn check(self, context: &HblContext) -> Result<()> {
        match self {
            Self::B32 | Self::B64 => Ok(()),
            other => Err(context.invalid(format!("the granularity is {other}"))),
        }
    }
}

bitflags::bitflags! {
    /// What to turn on for a port.
    #[doc(alias = "hbldv_port_ex_caps")]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct PortCaps: u64 {
        /// Rendezvous and the other advanced operations.
        const ADVANCED = 1;
        /// Timeouts that adapt to the path. Intel removed this in 1.18.
        const ADAPTIVE_TIMEOUT = 2;
    }
}

display_flags!(PortCaps);

/// The options of a port: mainly the array from which its QPs get their work queues.
#[doc(alias = "hbldv_port_ex_attr", alias = "hbldv_wq_array_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct PortOptions {
    pub(crate) queues: u32,
    pub(crate) entries: u32,
    pub(crate) memory: QueueMemory,
    pub(crate) granularity: Granularity,
    caps: PortCaps,
    back_pressure_offsets: Vec<u32>,
}

impl PortOptions {
    /// An array of `queues` work queues, each of `entries` entries, a power of two. The driver
    /// keeps one queue for Ethernet, so `queues - 1` QPs can be out of RESET at once.
    pub fn new(queues: u32, entries: u32) -> Self {
        Self {
            queues,
            entries,
            memory: QueueMemory::HOST,
            granularity: Granularity::B32,
            caps: PortCaps::empty(),
            back_pressure_offsets: Vec::new(),
        }
    }

    /// Where the queues live. The default is the host.
    pub fn memory(self, memory: QueueMemory) -> Self {
        Self { memory, ..self }
    }

    /// The size of a send entry. The default is 32 bytes.
    pub fn granularity(self, granularity: Granularity) -> Self {
        Self { granularity, ..self }
    }

    /// What to turn on. The default is nothing.
    pub fn caps(self, caps: PortCaps) -> Self {
        Self { caps, ..self }
    }

    /// Up to 16 offsets in the NIC's memory at which it signals back pressure.
    #[doc(alias = "qp_wq_bp_offs")]
    pub fn back_pressure_offsets(self, offsets: &[u32]) -> Self {
        Self { back_pressure_offsets: offsets.to_vec(), ..self }
    }

    /// The C struct, unless the port or the library would refuse it or ignore a part of it.
    pub(super) fn to_c(&self, context: &HblContext, port: u8, qps: u32) -> Result<sys::PortExAttr> {
        // libhbl takes a count of 0 as "no array", and the port is then of no use.
        context.require_within("the number of queues", self.queues, 2, qps)?;
        // No query gives the least number, and Gaudi3 takes fewer than Gaudi2.
        let least = if context.attr().vendor_part_id == GAUDI2 { 16 } else { 4 };
        context.require_within("the number of entries", self.entries, least, 32768)?;
        if !self.entries.is_power_of_two() {
            let cause = format!("the number of entries is {}, not a power of two", self.entries);
            return Err(context.invalid(cause));
        }
        if ![QueueMemory::HOST, QueueMemory::DEVICE].contains(&self.memory) {
            return Err(context.invalid(format!("the queues' memory is {}", self.memory)));
        }
        self.granularity.check(context)?;
        let lacking = self.caps.difference(known_caps(context));
        if !lacking.is_empty() {
            let cause = format!("this libhbl has no port capability {lacking}");
            return Err(context.error(ErrorKind::Unsupported, cause));
        }

        let mut attr =
            sys::PortExAttr { caps: self.caps.bits(), port_num: port.into(), ..Default::default() };
        attr.wq_arr_attr[0] = sys::WqArrayAttr {
            max_num_of_wqs: self.queues,
            max_num_of_wqes_in_wq: self.entries,
            mem_id: self.memory.raw(),
            swq_granularity: self.granularity.raw(),
        };
        let (offsets, room) = (&self.back_pressure_offsets, attr.qp_wq_bp_offs.len());
        let Some(slots) = attr.qp_wq_bp_offs.get_mut(..offsets.len()) else {
            let given = offsets.len();
            let cause = format!("{given} back-pressure offsets are given, but a port takes {room}");
            return Err(context.invalid(cause));
        };
        slots.copy_from_slice(offsets);
        Ok(attr)
    }
}

fn known_caps(context: &HblContext) -> PortCaps {
    match context.library().abi() {
        Abi::Public => PortCaps::all(),
        // 1.18 has the symbols of 1.16, and is the first to report the hardware's ports.
        Abi::Shipped1_16 if context.caps().hardware_ports.is_empty() => PortCaps::all(),
        Abi::Shipped1_16 | Abi::Shipped1_19 | Abi::Shipped1_20 => PortCaps::ADVANCED,
    }
}
