//! What an EFA device saw, less what may differ between two correct drivers.

use std::collections::HashMap;
use verbs_sim::Trace;

const ARM: u32 = 1 << 31;
const INLINE_MSG: u8 = 1 << 5;
const KEY: u32 = 0xff_ffff;

#[derive(Debug, PartialEq)]
pub enum Seen {
    Wqe { qp: u32, index: u16, bytes: Vec<u8> },
    SendDoorbell { qp: u32, value: u32 },
    RecvDescriptor { qp: u32, index: u16, bytes: Vec<u8> },
    RecvDoorbell { qp: u32, value: u32 },
    Arm(u32),
}

/// Reads the trace of one device.
#[derive(Default)]
pub struct View {
    /// By key, the page of the first address in that region. Others are counted from there.
    origins: HashMap<u32, u64>,
    /// The latest write to the CQ's doorbell. libefa leaves out many of those that do not arm.
    pub cq_doorbell: u32,
}

impl View {
    pub fn of(&mut self, trace: Trace) -> Option<Seen> {
        Some(match trace {
            Trace::Wqe { qp, index, mut bytes, .. } => {
                let (is_rdma, is_inline) = (bytes[2] & 0xf != 0, bytes[2] & INLINE_MSG != 0);
                let ranges = usize::from(is_rdma) + if is_inline { 0 } else { bytes[6].into() };
                (0..ranges).for_each(|n| self.relocate(&mut bytes[32 + 16 * n..], 4, 8));
                Seen::Wqe { qp, index, bytes }
            }
            Trace::RecvDescriptor { qp, index, mut bytes, .. } => {
                self.relocate(&mut bytes, 12, 0);
                Seen::RecvDescriptor { qp, index, bytes }
            }
            Trace::SendDoorbell { qp, value, .. } => Seen::SendDoorbell { qp, value },
            Trace::RecvDoorbell { qp, value, .. } => Seen::RecvDoorbell { qp, value },
            Trace::CqDoorbell { value, .. } => {
                self.cq_doorbell = value;
                (value & ARM != 0).then_some(Seen::Arm(value))?
            }
            other => panic!("the device saw {other:?}"),
        })
    }

    fn relocate(&mut self, descriptor: &mut [u8], key_at: usize, address_at: usize) {
        let key = u32::from_le_bytes(*descriptor[key_at..].first_chunk().unwrap()) & KEY;
        let bytes = descriptor[address_at..].first_chunk_mut().unwrap();
        let address = u64::from_le_bytes(*bytes);
        let origin = *self.origins.entry(key).or_insert(address & !0xfff);
        *bytes = address.wrapping_sub(origin).to_le_bytes();
    }
}
