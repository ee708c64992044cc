//! The completion ring, and its entries.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::Efa;
use super::capabilities::{EXTERNAL_CQ_MEMORY, WIDE_IDS};
use super::cq_doorbell::CqDoorbell;
use super::peers::Peers;
use super::qp::UNSOLICITED;
use crate::Status;
use crate::abi::Plain;
use crate::abi::efa::*;
use crate::abi::ioctl::*;
use crate::devices::{CqRing, NewCq, Overrun};
use crate::dma::Dma;
use crate::nic::Core;
use crate::sys::{Reply, lock, page_size, require};
use crate::transport::{Completion, Op};
use crate::uverbs::Call;

// The bits of `flags` in an `efa_io_cdesc_common`, beside the phase.
const QUEUE_TYPE_SHIFT: u8 = 1;
const HAS_IMM: u8 = 1 << 3;
const OP_TYPE_SHIFT: u8 = 4;
const IS_UNSOLICITED: u8 = 1 << 7;

struct Ring {
    memory: Dma,
    entries: u32,
    entry_size: usize,
    /// By sub-CQ, each of which has `entries` of its own.
    produced: Vec<u32>,
    source_gid: bool,
    doorbell: Option<Arc<CqDoorbell>>,
    peers: Arc<Mutex<Peers>>,
}

pub(super) fn create(
    efa: &mut Efa,
    core: &mut Core,
    call: &Call,
    cq: &NewCq,
) -> Reply<Box<dyn CqRing>> {
    require(call.flags(UVERBS_ATTR_CREATE_CQ_FLAGS)? == 0, libc::EOPNOTSUPP)?;
    let request: efa_ibv_create_cq =
        call.driver_request(std::mem::offset_of!(efa_ibv_create_cq, flags))?;
    let (entry_size, flags) = (request.cq_entry_size, request.flags);
    let (source_gid, sub_cqs) = (flags & EFA_CREATE_CQ_WITH_SGID != 0, efa.profile.sub_cqs);
    require(request.comp_mask == 0 && u32::from(request.num_sub_cqs) == sub_cqs, libc::EINVAL)?;
    require(entry_size == 32 || (entry_size == 16 && !source_gid), libc::EINVAL)?;
    require(cq.entries.is_power_of_two(), libc::EINVAL)?;
    require(
        flags & EFA_CREATE_CQ_WITH_SQ_COMP_64_BIT_REQ_ID == 0 || efa.profile.has(WIDE_IDS),
        libc::EOPNOTSUPP,
    )?;

    let size = u64::from(sub_cqs * cq.entries * entry_size).next_multiple_of(page_size() as u64);
    let context = core.context(call.context)?;
    let mut response = efa_ibv_create_cq_resp { cq_idx: cq.handle as u16, ..Default::default() };
    let (memory, doorbell) = if call.has(UVERBS_ATTR_CREATE_CQ_BUFFER_FD) {
        // The kernel driver maps nothing for such a CQ, not even a doorbell.
        require(efa.profile.has(EXTERNAL_CQ_MEMORY), libc::EOPNOTSUPP)?;
        let (offset, len) = (
            call.number(UVERBS_ATTR_CREATE_CQ_BUFFER_OFFSET)?,
            call.number(UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH)?,
        );
        require(len >= size && offset.is_multiple_of(entry_size.into()), libc::EINVAL)?;
        (Dma::map(call.handle(UVERBS_ATTR_CREATE_CQ_BUFFER_FD)? as i32, offset, len)?, None)
    } else {
        let (key, memory) = context.share(size)?;
        (response.q_mmap_key, response.q_mmap_size) = (key, size);
        let rings = efa.profile.all_cqs_ring || flags & EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL != 0;
        let doorbell = rings.then(|| context.share(4)).transpose()?.map(|(key, page)| {
            (response.comp_mask, response.db_mmap_key) = (EFA_CREATE_CQ_RESP_DB_OFF, key);
            CqDoorbell::new(page, sub_cqs * cq.entries)
        });
        (memory, doorbell)
    };
    if let Some(doorbell) = &doorbell {
        if flags & EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL != 0 {
            doorbell.watch(call.number(UVERBS_ATTR_CREATE_CQ_USER_HANDLE)?);
        }
        efa.cq_doorbells.insert(cq.handle, doorbell.clone());
    }
    call.driver_output(response.bytes())?;
    Ok(Box::new(Ring {
        memory,
        entries: cq.entries,
        entry_size: entry_size as usize,
        produced: vec![0; sub_cqs as usize],
        source_gid,
        doorbell,
        peers: efa.peers.clone(),
    }))
}

/// The `efa_io_comp_status`, which programs see as the vendor's error.
fn status_code(completion: &Completion) -> u8 {
    let Err(status) = completion.result else { return EFA_IO_COMP_STATUS_OK };
    match status {
        Status::Flushed => EFA_IO_COMP_STATUS_FLUSHED,
        // An invalid address handle, the only such mistake that libefa lets through.
        Status::LocalQpOperation => EFA_IO_COMP_STATUS_LOCAL_ERROR_INVALID_AH,
        Status::LocalProtection => EFA_IO_COMP_STATUS_LOCAL_ERROR_INVALID_LKEY,
        Status::LocalLength => EFA_IO_COMP_STATUS_LOCAL_ERROR_BAD_LENGTH,
        Status::RemoteAccess => EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_ADDRESS,
        Status::RemoteAborted => EFA_IO_COMP_STATUS_REMOTE_ERROR_ABORT,
        Status::BadDestination => EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_DEST_QPN,
        Status::RnrRetryExceeded => EFA_IO_COMP_STATUS_REMOTE_ERROR_RNR,
        // A receive that is too short; for a write, a mismatch of features.
        Status::RemoteInvalidRequest if completion.op == Op::Send => {
            EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_LENGTH
        }
        Status::RemoteInvalidRequest => EFA_IO_COMP_STATUS_REMOTE_ERROR_FEATURE_MISMATCH,
        Status::BadResponse => EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_STATUS,
        Status::RetryExceeded => EFA_IO_COMP_STATUS_LOCAL_ERROR_UNRESP_REMOTE,
        Status::Unreachable => EFA_IO_COMP_STATUS_LOCAL_ERROR_UNREACH_REMOTE,
        Status::RemoteOperation => EFA_IO_COMP_STATUS_REMOTE_ERROR_UNKNOWN_PEER,
    }
}

impl Ring {
    /// The entry for a completion, of which a narrow ring takes the first half.
    fn encode(&self, completion: &Completion, phase: u8) -> [u8; size_of::<efa_io_rx_cdesc_ex>()] {
        let op = match completion.op {
            Op::Read => EFA_IO_RDMA_READ,
            Op::Write => EFA_IO_RDMA_WRITE,
            _ => EFA_IO_SEND,
        };
        let queue = if completion.send_queue { EFA_IO_SEND_QUEUE } else { EFA_IO_RECV_QUEUE };
        let mut common = efa_io_cdesc_common {
            req_id: completion.id as u16,
            status: status_code(completion),
            flags: phase | queue << QUEUE_TYPE_SHIFT | op << OP_TYPE_SHIFT,
            qp_num: completion.qp as u16,
        };
        if completion.send_queue {
            let [_, _, req_id_ex @ ..] = completion.id.to_le_bytes();
            return Plain::read(efa_io_tx_cdesc { common, req_id_ex, _reserved: [0; 4] }.bytes());
        }
        common.flags |= if completion.immediate.is_some() { HAS_IMM } else { 0 };
        common.flags |= if completion.id == UNSOLICITED { IS_UNSOLICITED } else { 0 };
        let gid = completion.source.gid.unwrap_or_default();
        let sender = lock(&self.peers).number(completion.owner, gid);
        let base = efa_io_rx_cdesc {
            common,
            length: completion.len as u16,
            ah: sender.unwrap_or(Peers::UNKNOWN),
            src_qp_num: completion.source.qp as u16,
            imm: u32::from_ne_bytes(completion.immediate.unwrap_or_default()),
        };
        // The union has the upper half of a write's length, or an unknown sender's GID.
        let u = match completion.op {
            Op::Write => Plain::read(((completion.len >> 16) as u16).bytes()),
            _ if self.source_gid && sender.is_none() => gid,
            _ => [0; 16],
        };
        Plain::read(efa_io_rx_cdesc_ex { base, u }.bytes())
    }
}

impl CqRing for Ring {
    /// The device cannot tell here that the ring is full. Not every CQ has a doorbell, and libefa does
    /// not ring it after a poll whose `ibv_next_poll` found nothing, so its count may be laps behind.
    /// An overrun comes to light when the doorbell is next written.
    fn push(&mut self, completion: &Completion, _clock: u64) -> Result<(), Overrun> {
        let sub_cq = completion.qp as usize % self.produced.len();
        let produced = self.produced[sub_cq];
        let entry = self.encode(completion, u8::from(produced & self.entries == 0));

        // The first word has the phase bit, which hands the entry over.
        let index = sub_cq * self.entries as usize + (produced & (self.entries - 1)) as usize;
        let at = index * self.entry_size;
        self.memory.write(at + 4, &entry[4..self.entry_size]);
        let hand_over = || self.memory.atomic_u32(at).store(u32::read(&entry), Ordering::Release);
        match &self.doorbell {
            Some(doorbell) => doorbell.produce(hand_over),
            None => hand_over(),
        }
        self.produced[sub_cq] = produced.wrapping_add(1);
        Ok(())
    }

    fn take_event(&mut self) -> bool {
        self.doorbell.as_ref().is_some_and(|bell| bell.take_event())
    }
}
