//! Shared receive queues: a linked list of WQEs, and a count of those posted.

use super::{DoorbellRecord, pin_ring, wqe};
use crate::devices::SrqRing;
use crate::dma::Dma;
use crate::nic::locked::Locked;
use crate::sys::{Fields, Reply, require};
use crate::transport::RecvWork;
use crate::uverbs::Call;

/// The segment in front of each WQE, which links it to the next.
const LINK: usize = 16;

struct Ring {
    memory: Dma,
    record: DoorbellRecord,
    stride: usize,
    head: usize,
    taken: u16,
}

pub(super) fn create(
    locked: &mut Locked,
    call: &Call,
    handle: u32,
    max_wr: u32,
    max_sge: u32,
) -> Reply<Box<dyn SrqRing>> {
    let request = call.driver_input(20)?;
    // The only flag asks for WQE signatures.
    require(request.u32(16) == 0, libc::EOPNOTSUPP)?;
    let stride = (LINK + max_sge.max(1) as usize * 16).next_power_of_two();
    let memory = pin_ring(
        locked,
        handle,
        request.u64(0),
        (max_wr as usize + 1).next_power_of_two() * stride,
    )?;
    let record = DoorbellRecord::pin(locked, call, handle, request.u64(8))?;
    call.driver_output(&(handle & 0xff_ffff).to_ne_bytes())?;
    Ok(Box::new(Ring { memory, record, stride, head: 0, taken: 0 }))
}

impl SrqRing for Ring {
    fn next_recv(&mut self) -> Option<RecvWork> {
        if self.available() == 0 {
            return None;
        }
        let mut bytes = Vec::new();
        self.memory.append_to(self.head * self.stride, self.stride, &mut bytes);
        let work = RecvWork { id: self.head as u64, list: wqe::scatter_list(&bytes[LINK..]) };
        self.head = usize::from(bytes.be16(2)) % (self.memory.len() / self.stride);
        self.taken = self.taken.wrapping_add(1);
        Some(work)
    }

    fn available(&self) -> u32 {
        (self.record.word(0) as u16).wrapping_sub(self.taken).into()
    }
}
