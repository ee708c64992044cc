//! Shared receive queues: a linked list of WQEs, and a count of those posted.

use super::{DoorbellRecord, pin_ring, wqe};
use crate::abi::Plain;
use crate::abi::mlx5::*;
use crate::devices::SrqRing;
use crate::dma::Dma;
use crate::nic::locked::Locked;
use crate::sys::{Reply, require};
use crate::transport::RecvWork;
use crate::uverbs::Call;

/// The segment in front of each WQE, which links it to the next.
const LINK: usize = size_of::<mlx5_wqe_srq_next_seg>();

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
    let request: mlx5_ib_create_srq =
        call.driver_request(std::mem::offset_of!(mlx5_ib_create_srq, _reserved0))?;
    // The only flag asks for WQE signatures.
    require(request.flags == 0, libc::EOPNOTSUPP)?;
    let stride = (LINK + max_sge.max(1) as usize * wqe::SEGMENT).next_power_of_two();
    let memory = pin_ring(
        locked,
        handle,
        request.buf_addr,
        (max_wr as usize + 1).next_power_of_two() * stride,
    )?;
    let record = DoorbellRecord::pin(locked, call, handle, request.db_addr)?;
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
        self.head = usize::from(mlx5_wqe_srq_next_seg::read(&bytes).next_wqe_index.get())
            % (self.memory.len() / self.stride);
        self.taken = self.taken.wrapping_add(1);
        Some(work)
    }

    fn available(&self) -> u32 {
        (self.record.word(MLX5_RCV_DBR) as u16).wrapping_sub(self.taken).into()
    }
}
