//! Queue pairs: one buffer with the receive ring, then the send ring.

use std::mem::offset_of;

use super::capabilities::{MAX_QUEUE, MAX_RECV_WQE};
use super::wqe::{self, BLOCK, Owner, SEGMENT};
use super::{DoorbellRecord, Mlx5, pin_ring};
use crate::Trace;
use crate::abi::Plain;
use crate::abi::ioctl::UVERBS_ATTR_CREATE_QP_RESP_QP_NUM;
use crate::abi::mlx5::*;
use crate::abi::verbs::{IBV_QPT_DRIVER, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
use crate::devices::{NewQp, QpRings};
use crate::dma::Dma;
use crate::nic::locked::Locked;
use crate::nic::qp::Service;
use crate::sys::{Reply, require};
use crate::transport::{RecvWork, SendWork};
use crate::uverbs::Call;

/// The one `ibv_qp_create_flags` bit that is accepted. There is no multicast to block.
const BLOCK_MULTICAST_LOOPBACK: u32 = 1 << 1;

/// What the QP's completions carry. A DC target has no rings, and so nothing else.
pub(super) struct Entries {
    pub user_index: u32,
    pub receive_room: u32,
    pub send_room: u32,
}

/// The sizes of a QP's rings.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub receives: usize,
    pub receive_stride: usize,
    pub blocks: usize,
}

impl Shape {
    pub fn bytes(self) -> usize {
        self.receives * self.receive_stride + self.blocks * BLOCK
    }
}

struct Rings {
    entries: Entries,
    owner: Owner,
    memory: Dma,
    record: DoorbellRecord,
    receives: usize,
    receive_stride: usize,
    received: u16,
    blocks: usize,
    fetched: u16,
    /// The send counter at the latest doorbell.
    rung: u16,
}

fn service(qp_type: u32, flags: u32) -> Reply<Service> {
    match (qp_type, flags & (MLX5_QP_FLAG_TYPE_DCT | MLX5_QP_FLAG_TYPE_DCI)) {
        (IBV_QPT_RC, 0) => Ok(Service::Rc),
        (IBV_QPT_UC, 0) => Ok(Service::Uc),
        (IBV_QPT_UD, 0) => Ok(Service::Ud),
        (IBV_QPT_DRIVER, MLX5_QP_FLAG_TYPE_DCI) => Ok(Service::Dci),
        (IBV_QPT_DRIVER, MLX5_QP_FLAG_TYPE_DCT) => Ok(Service::Dct),
        (IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_UD | IBV_QPT_DRIVER, _) => Err(libc::EINVAL),
        _ => Err(libc::EOPNOTSUPP),
    }
}

impl Mlx5 {
    pub(super) fn new_qp(
        &mut self,
        locked: &mut Locked,
        call: &Call,
        qp: &mut NewQp,
        roce: bool,
    ) -> Reply<(Service, Box<dyn QpRings>)> {
        call.understood_up_to(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM)?;
        let request: mlx5_ib_create_qp =
            call.driver_request(offset_of!(mlx5_ib_create_qp, ece_options))?;
        let flags = request.flags;
        let service = service(qp.qp_type, flags)?;
        let known = MLX5_QP_FLAG_SCATTER_CQE
            | MLX5_QP_FLAG_TYPE_DCT
            | MLX5_QP_FLAG_TYPE_DCI
            | MLX5_QP_FLAG_ALLOW_SCATTER_CQE
            | MLX5_QP_FLAG_UAR_PAGE_INDEX;
        require(
            flags & !known == 0 && qp.flags & !BLOCK_MULTICAST_LOOPBACK == 0,
            libc::EOPNOTSUPP,
        )?;
        // libmlx5 asks with any options, and is told all that the device has.
        let ece_options = if request.ece_options == 0 { 0 } else { self.paths.ece };
        call.driver_output(mlx5_ib_create_qp_resp { bfreg_index: 0, ece_options }.bytes())?;

        let room = |cq, used: bool| match self.entry_sizes.get(&cq) {
            Some(size) if used && flags & MLX5_QP_FLAG_SCATTER_CQE != 0 => size / 2,
            _ => 0,
        };
        let all_signalled = qp.signal_all || flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE != 0;
        let entries = Entries {
            user_index: request.uidx & 0xff_ffff,
            receive_room: room(qp.recv_cq, service != Service::Ud),
            send_room: room(qp.send_cq, service == Service::Rc && all_signalled),
        };
        if service == Service::Dct {
            require(qp.has_srq, libc::EINVAL)?;
            self.dc_keys.insert(qp.handle, request.access_key);
            return Ok((service, Box::new(entries)));
        }

        let (blocks, receives, shift) =
            (request.sq_wqe_count, request.rq_wqe_count, request.rq_wqe_shift);
        let valid = |count: u32| count == 0 || (count.is_power_of_two() && count <= MAX_QUEUE);
        require(
            valid(blocks) && valid(receives) && flags & MLX5_QP_FLAG_UAR_PAGE_INDEX != 0,
            libc::EINVAL,
        )?;
        require(receives == 0 || (4..=MAX_RECV_WQE.ilog2()).contains(&shift), libc::EINVAL)?;
        require(receives == 0 || !(qp.has_srq || service == Service::Dci), libc::EINVAL)?;
        let (blocks, receives) = (blocks as usize, receives as usize);
        let receive_stride = if receives == 0 { 0 } else { 1 << shift };
        let shape = Shape { receives, receive_stride, blocks };
        let memory = (
            pin_ring(locked, qp.handle, request.buf_addr, shape.bytes())?,
            DoorbellRecord::pin(locked, call, qp.handle, request.db_addr)?,
        );
        let owner = Owner { number: qp.number, service, roce };
        let page = (call.context, request.bfreg_index);
        let rings = self.qp_in(page, qp.handle, (owner, entries), shape, memory)?;
        (qp.capacity.recv_wr, qp.capacity.recv_sge) =
            (receives as u32, (receive_stride / SEGMENT) as u32);
        Ok((service, rings))
    }

    /// The rings in `memory`, whose doorbell is on that UAR page of that context.
    pub(super) fn qp_in(
        &mut self,
        (context, page): (u32, u32),
        handle: u32,
        (owner, entries): (Owner, Entries),
        Shape { receives, receive_stride, blocks }: Shape,
        (memory, record): (Dma, DoorbellRecord),
    ) -> Reply<Box<dyn QpRings>> {
        self.doorbells.watch_qp(context, page, handle, owner.number, record.clone())?;
        Ok(Box::new(Rings {
            entries,
            owner,
            memory,
            record,
            receives,
            receive_stride,
            received: 0,
            blocks,
            fetched: 0,
            rung: 0,
        }))
    }
}

impl QpRings for Entries {
    fn owner(&self) -> u32 {
        self.user_index
    }

    fn completion_room(&self, send_queue: bool) -> u32 {
        if send_queue { self.send_room } else { self.receive_room }
    }
}

impl Rings {
    fn append_block(&self, counter: u16, out: &mut Vec<u8>) {
        let start = self.receives * self.receive_stride;
        self.memory.append_to(
            start + (usize::from(counter) & (self.blocks - 1)) * BLOCK,
            BLOCK,
            out,
        );
    }
}

impl QpRings for Rings {
    fn ring(&mut self) {
        self.rung = self.record.word(MLX5_SND_DBR) as u16;
    }

    fn next_send(&mut self, trace: Option<&mut Vec<Trace>>) -> Option<SendWork> {
        let (index, posted) = (self.fetched, self.rung.wrapping_sub(self.fetched));
        if posted == 0 || self.blocks == 0 {
            return None;
        }
        let mut bytes = Vec::new();
        self.append_block(index, &mut bytes);
        let len = wqe::len(&bytes).max(SEGMENT);
        let mut blocks = len.div_ceil(BLOCK) as u16;
        if blocks > posted || usize::from(posted) > self.blocks {
            // The counter cannot be right. Keeping less than a segment makes the request fail.
            bytes.truncate(8);
            blocks = posted;
        } else {
            (1..blocks).for_each(|block| self.append_block(index.wrapping_add(block), &mut bytes));
            bytes.truncate(len);
        }
        self.fetched = index.wrapping_add(blocks);
        let work = wqe::send(&bytes, index, self.owner);
        if let Some(trace) = trace {
            trace.push(Trace::Wqe { qp: self.owner.number, index, bytes });
        }
        Some(work)
    }

    fn next_recv(&mut self) -> Option<RecvWork> {
        let index = self.received;
        if self.receives == 0 || self.record.word(MLX5_RCV_DBR) as u16 == index {
            return None;
        }
        self.received = index.wrapping_add(1);
        let (mut bytes, slot) = (Vec::new(), usize::from(index) & (self.receives - 1));
        self.memory.append_to(slot * self.receive_stride, self.receive_stride, &mut bytes);
        Some(RecvWork { id: index.into(), list: wqe::scatter_list(&bytes) })
    }

    fn owner(&self) -> u32 {
        self.entries.owner()
    }

    fn reset(&mut self) {
        (self.received, self.fetched, self.rung) = (0, 0, 0);
    }

    fn completion_room(&self, send_queue: bool) -> u32 {
        self.entries.completion_room(send_queue)
    }
}
