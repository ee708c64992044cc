//! Decodes work queue entries. Nothing in one is trusted.

use crate::Status;
use crate::nic::port::Address;
use crate::nic::qp::Service;
use crate::sys::Fields;
use crate::transport::{Destination, Op, SendWork, Sge};

/// A WQE is made of 16-byte segments, and takes whole 64-byte blocks of the send queue.
pub(super) const SEGMENT: usize = 16;
pub(super) const BLOCK: usize = 64;

const ADDRESS_VECTOR: usize = 48;
const INLINE: u32 = 1 << 31;
const END_OF_LIST: u32 = 0x100;

// The flags of the control segment.
const SOLICITED: u8 = 1 << 1;
const SIGNALLED: u8 = 2 << 2;
const FENCE: u8 = 7 << 5;

/// A request's id holds what its completion repeats: the WQE's counter and opcode.
pub(super) fn split_id(id: u64) -> (u16, u8) {
    (id as u16, (id >> 16) as u8)
}

/// The length in bytes that a control segment claims for its WQE.
pub(super) fn len(control: &[u8]) -> usize {
    usize::from(control.u8(7) & 0x3f) * SEGMENT
}

fn data_segment(segment: &[u8]) -> Sge {
    // A count of zero means 2 GiB.
    let len = Some(segment.be32(0) & !INLINE).filter(|&len| len != 0).unwrap_or(1 << 31);
    Sge { len, key: segment.be32(4), address: segment.be64(8) }
}

pub(super) fn scatter_list(wqe: &[u8]) -> Vec<Sge> {
    wqe.chunks_exact(SEGMENT)
        .map(data_segment)
        .take_while(|entry| entry.key != END_OF_LIST)
        .collect()
}

/// An `mlx5_wqe_av`. A RoCE port ignores the LID, and always uses the GID.
fn destination(vector: &[u8], service: Service, roce: bool) -> Destination {
    let route = vector.be32(28);
    let address = Address {
        port: 0,
        lid: vector.be16(14),
        service_level: (vector.u8(12) & 0xf) >> u8::from(roce),
        global: route >> 30 & 1 != 0,
        gid: vector.array(32),
        source_gid_index: (route >> 20) as u8,
        hop_limit: vector.u8(27),
        traffic_class: vector.u8(26),
        flow_label: route & 0xf_ffff,
    };
    let key = if service == Service::Ud { vector.be32(0).into() } else { vector.be64(0) };
    Destination { address, qp: vector.be32(8) & 0xff_ffff, key }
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
    let id = u64::from(counter) | u64::from(wqe.u8(3)) << 16;
    let in_place =
        wqe.be16(1) == counter && wqe.be32(4) >> 8 == owner.number && wqe.len() == len(wqe);
    match in_place.then(|| decode(wqe, owner)).flatten() {
        Some(work) => SendWork { id, ..work },
        None => SendWork { id, error: Some(Status::LocalQpOperation), ..SendWork::default() },
    }
}

fn decode(wqe: &[u8], owner: Owner) -> Option<SendWork> {
    let mut rest = wqe;
    let control = rest.split_off(..SEGMENT)?;
    let (op, has_immediate) = match control[3] {
        0x00 => (Op::Nop, false),
        0x08 => (Op::Write, false),
        0x09 => (Op::Write, true),
        0x0a => (Op::Send, false),
        0x0b => (Op::Send, true),
        0x10 => (Op::Read, false),
        0x11 => (Op::CompareSwap, false),
        0x12 => (Op::FetchAdd, false),
        _ => return None,
    };
    let mut work = SendWork {
        op,
        signalled: control[11] & SIGNALLED != 0,
        solicited: control[11] & SOLICITED != 0,
        fence: control[11] & FENCE != 0,
        immediate: has_immediate.then(|| control.array(12)),
        ..SendWork::default()
    };
    if op == Op::Nop {
        return Some(work);
    }
    if !owner.service.is_connected() {
        work.destination =
            Some(destination(rest.split_off(..ADDRESS_VECTOR)?, owner.service, owner.roce));
    }
    if op != Op::Send {
        let remote = rest.split_off(..SEGMENT)?;
        (work.remote_address, work.remote_key) = (remote.be64(0), remote.be32(8));
    }
    if op.is_atomic() {
        let operands = rest.split_off(..SEGMENT)?;
        (work.operand, work.compare) = (operands.be64(0), operands.be64(8));
    }
    while !rest.is_empty() {
        let count = rest.be32(0);
        if count & INLINE == 0 {
            work.list.push(data_segment(rest.split_off(..SEGMENT)?));
        } else if work.list.is_empty() {
            let end = 4 + (count & !INLINE) as usize;
            work.inline
                .extend_from_slice(&rest.split_off(..end.next_multiple_of(SEGMENT))?[4..end]);
        } else {
            return None;
        }
    }
    Some(work)
}
