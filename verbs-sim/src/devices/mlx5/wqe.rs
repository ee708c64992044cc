//! Decodes work queue entries. Nothing in one is trusted.

use super::umr;
use crate::Status;
use crate::abi::Plain;
use crate::abi::mlx5::*;
use crate::nic::port::Address;
use crate::nic::qp::Service;
use crate::transport::{Destination, Op, SendWork, Sge};

/// A WQE is made of 16-byte segments, and takes whole 64-byte blocks of the send queue.
pub(super) const SEGMENT: usize = 16;
pub(super) const BLOCK: usize = 64;

/// Any of the control segment's kinds of fence.
const FENCE: u8 = 7 << 5;

/// A request's id holds what its completion repeats: the WQE's counter and opcode.
pub(super) fn split_id(id: u64) -> (u16, u8) {
    (id as u16, (id >> 16) as u8)
}

/// The length in bytes that a control segment claims for its WQE.
pub(super) fn len(control: &[u8]) -> usize {
    (mlx5_wqe_ctrl_seg::read(control).qpn_ds.get() & 0x3f) as usize * SEGMENT
}

/// Takes the next segment, if all of it is there.
pub(super) fn take<T: Plain>(rest: &mut &[u8]) -> Option<T> {
    rest.split_off(..size_of::<T>()).map(T::read)
}

pub(super) fn data_segment(segment: mlx5_wqe_data_seg) -> Sge {
    // A count of zero means 2 GiB.
    let len = Some(segment.byte_count.get() & !MLX5_INLINE_SEG)
        .filter(|&len| len != 0)
        .unwrap_or(1 << 31);
    Sge { len, key: segment.lkey.get(), address: segment.addr.get() }
}

pub(super) fn scatter_list(wqe: &[u8]) -> Vec<Sge> {
    wqe.chunks_exact(SEGMENT)
        .map(|segment| data_segment(Plain::read(segment)))
        .take_while(|entry| entry.key != MLX5_INVALID_LKEY)
        .collect()
}

/// A RoCE port ignores the LID, and always uses the GID.
fn destination(vector: mlx5_wqe_av, service: Service, roce: bool) -> Destination {
    let route = vector.grh_gid_fl.get();
    let address = Address {
        port: 0,
        lid: vector.rlid.get(),
        service_level: (vector.stat_rate_sl & 0xf) >> u8::from(roce),
        global: route >> 30 & 1 != 0,
        gid: vector.rgid,
        source_gid_index: (route >> 20) as u8,
        hop_limit: vector.hop_limit,
        traffic_class: vector.tclass,
        flow_label: route & 0xf_ffff,
    };
    // A Q_Key takes the first half of the DC key's place.
    let key = vector.key.get() >> if service == Service::Ud { 32 } else { 0 };
    Destination { address, qp: vector.dqp_dct.get() & 0xff_ffff, key }
}

/// The QP that a send WQE was found on.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub number: u32,
    pub service: Service,
    pub roce: bool,
}

/// Decodes the WQE at `counter`. A malformed one becomes a request that fails.
pub(super) fn send(wqe: &[u8], counter: u16, owner: Owner) -> SendWork {
    let control = mlx5_wqe_ctrl_seg::read(wqe);
    let (index, opcode) =
        (control.opmod_idx_opcode.get() >> 8, control.opmod_idx_opcode.get() as u8);
    let id = u64::from(counter) | u64::from(opcode) << 16;
    let in_place = index as u16 == counter
        && control.qpn_ds.get() >> 8 == owner.number
        && wqe.len() == len(wqe);
    match in_place.then(|| decode(wqe, owner)).flatten() {
        Some(work) => SendWork { id, ..work },
        None => SendWork { id, error: Some(Status::LocalQpOperation), ..SendWork::default() },
    }
}

fn decode(wqe: &[u8], owner: Owner) -> Option<SendWork> {
    let mut rest = wqe;
    let control: mlx5_wqe_ctrl_seg = take(&mut rest)?;
    let opcode = control.opmod_idx_opcode.get() as u8;
    let (op, has_immediate) = match opcode {
        MLX5_OPCODE_NOP => (Op::Nop, false),
        MLX5_OPCODE_UMR if owner.service.is_connected() => (Op::Nop, false),
        MLX5_OPCODE_RDMA_WRITE => (Op::Write, false),
        MLX5_OPCODE_RDMA_WRITE_IMM => (Op::Write, true),
        MLX5_OPCODE_SEND => (Op::Send, false),
        MLX5_OPCODE_SEND_IMM => (Op::Send, true),
        MLX5_OPCODE_RDMA_READ => (Op::Read, false),
        MLX5_OPCODE_ATOMIC_CS => (Op::CompareSwap, false),
        MLX5_OPCODE_ATOMIC_FA => (Op::FetchAdd, false),
        _ => return None,
    };
    let mut work = SendWork {
        op,
        signalled: control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE != 0,
        solicited: control.fm_ce_se & MLX5_WQE_CTRL_SOLICITED != 0,
        fence: control.fm_ce_se & FENCE != 0,
        immediate: has_immediate.then_some(control.imm),
        ..SendWork::default()
    };
    if opcode == MLX5_OPCODE_UMR {
        work.key_change = Some(Box::new(umr::decode(u32::from_be_bytes(control.imm), rest)?));
    }
    if op == Op::Nop {
        return Some(work);
    }
    if !owner.service.is_connected() {
        work.destination = Some(destination(take(&mut rest)?, owner.service, owner.roce));
    }
    if op != Op::Send {
        let remote: mlx5_wqe_raddr_seg = take(&mut rest)?;
        (work.remote_address, work.remote_key) = (remote.raddr.get(), remote.rkey.get());
    }
    if op.is_atomic() {
        let operands: mlx5_wqe_atomic_seg = take(&mut rest)?;
        (work.operand, work.compare) = (operands.swap_add.get(), operands.compare.get());
    }
    while !rest.is_empty() {
        let count = mlx5_wqe_inl_data_seg::read(rest).byte_count.get();
        if count & MLX5_INLINE_SEG == 0 {
            work.list.push(data_segment(take(&mut rest)?));
        } else if work.list.is_empty() {
            let start = size_of::<mlx5_wqe_inl_data_seg>();
            let end = start + (count & !MLX5_INLINE_SEG) as usize;
            work.inline
                .extend_from_slice(&rest.split_off(..end.next_multiple_of(SEGMENT))?[start..end]);
        } else {
            return None;
        }
    }
    Some(work)
}
