//! Completion queues: their entries, their overrun, and their arming.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::doorbells::UNARMED;
use super::{DoorbellRecord, Mlx5, pin_ring, wqe};
use crate::Status;
use crate::abi::Plain;
use crate::abi::ioctl::UVERBS_ATTR_CREATE_CQ_EVENT_FD;
use crate::abi::mlx5::*;
use crate::devices::{CqRing, NewCq, Overrun};
use crate::dma::Dma;
use crate::nic::locked::Locked;
use crate::sys::{Reply, require};
use crate::transport::{Completion, Network, Op, Source};
use crate::uverbs::Call;

const CQE: usize = size_of::<mlx5_cqe64>();
const OP_OWN: usize = offset_of!(mlx5_cqe64, op_own);

/// Consumer counters have 24 bits.
const COUNTER: u32 = 0xff_ffff;
const ARM_SOLICITED_ONLY: u32 = 1 << 24;

/// What a CQ is asked to be.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub entries: u32,
    pub entry_size: usize,
    pub padded: bool,
    pub ignore_overrun: bool,
}

impl Shape {
    pub fn bytes(self) -> usize {
        self.entries as usize * self.entry_size
    }
}

struct Ring {
    handle: u32,
    memory: Dma,
    record: DoorbellRecord,
    entries: u32,
    entry_size: usize,
    padded: bool,
    ignore_overrun: bool,
    produced: u32,
    /// `produced` just after the latest solicited or failed completion.
    solicited: Option<u32>,
    /// The arming word that the latest doorbell announced.
    arming: Arc<AtomicU32>,
    /// The sequence number of the arming that caused the latest event.
    answered: Option<u32>,
}

impl Mlx5 {
    pub(super) fn new_cq(
        &mut self,
        locked: &mut Locked,
        call: &Call,
        cq: &mut NewCq,
    ) -> Reply<Box<dyn CqRing>> {
        call.understood_up_to(UVERBS_ATTR_CREATE_CQ_EVENT_FD)?;
        let request: mlx5_ib_create_cq =
            call.driver_request(offset_of!(mlx5_ib_create_cq, _reserved0))?;
        let mlx5_ib_create_cq { cqe_size: entry_size, cqe_comp_res_format: format, flags, .. } =
            request;
        let padded = flags & MLX5_IB_CREATE_CQ_FLAGS_CQE_128B_PAD != 0;
        let other_flags = flags & !MLX5_IB_CREATE_CQ_FLAGS_CQE_128B_PAD;
        let wide = entry_size == 128 && self.profile.wide_entries;
        require([64, 128].contains(&entry_size), libc::EINVAL)?;
        require(other_flags == MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX, libc::EINVAL)?;
        require(!padded || wide, libc::EOPNOTSUPP)?;
        // Compression is granted but never used, which a device is free to do.
        if request.cqe_comp_en != 0 {
            let formats = self.profile.compression;
            require(formats != 0 && (entry_size == 64 || wide), libc::EOPNOTSUPP)?;
            require(
                format.is_power_of_two() && format <= MLX5_IB_CQE_RES_FORMAT_CSUM_STRIDX,
                libc::EINVAL,
            )?;
            require(format & formats != 0, libc::EOPNOTSUPP)?;
        }

        let entries = (cq.entries + 1).next_power_of_two();
        let (entry_size, ignore_overrun) = (entry_size as usize, cq.ignore_overrun);
        let shape = Shape { entries, entry_size, padded, ignore_overrun };
        let memory = (
            pin_ring(locked, cq.handle, request.buf_addr, shape.bytes())?,
            DoorbellRecord::pin(locked, call, cq.handle, request.db_addr)?,
        );
        let ring =
            self.cq_in(call.context, cq.handle, request.uar_page_index.into(), shape, memory)?;
        cq.entries = entries - 1;
        call.driver_output(&cq.handle.to_ne_bytes())?;
        Ok(ring)
    }

    /// The ring in `memory`, which is armed through that UAR page.
    pub(super) fn cq_in(
        &mut self,
        context: u32,
        handle: u32,
        page: u32,
        Shape { entries, entry_size, padded, ignore_overrun }: Shape,
        (memory, record): (Dma, DoorbellRecord),
    ) -> Reply<Box<dyn CqRing>> {
        let arming = Arc::new(AtomicU32::new(UNARMED));
        self.doorbells.watch_cq(context, page, handle, arming.clone(), record.clone())?;
        self.entry_sizes.insert(handle, entry_size as u32);
        Ok(Box::new(Ring {
            handle,
            memory,
            record,
            entries,
            entry_size,
            padded,
            ignore_overrun,
            produced: 0,
            solicited: None,
            arming,
            answered: None,
        }))
    }
}

fn syndrome(status: Status) -> u8 {
    match status {
        Status::LocalLength => MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
        Status::LocalQpOperation => MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR,
        Status::LocalProtection => MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
        Status::Flushed => MLX5_CQE_SYNDROME_WR_FLUSH_ERR,
        Status::BadResponse => MLX5_CQE_SYNDROME_BAD_RESP_ERR,
        Status::RemoteInvalidRequest => MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
        Status::RemoteAccess => MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR,
        Status::RemoteOperation => MLX5_CQE_SYNDROME_REMOTE_OP_ERR,
        Status::RetryExceeded | Status::BadDestination | Status::Unreachable => {
            MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR
        }
        Status::RnrRetryExceeded => MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR,
        Status::RemoteAborted => MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR,
    }
}

/// The flags and the sender's QP. On Ethernet the service level's bits describe a datagram's headers.
fn flags_rqpn(source: Source) -> u32 {
    const UDP: u8 = 8;
    let level = match source.datagram_network {
        None => source.service_level & 0xf,
        Some(Network::Grh) => 0,
        Some(Network::Ipv6) => UDP | 1,
        Some(Network::Ipv4) => UDP | 2,
    };
    u32::from(source.gid.is_some()) << 28 | u32::from(level) << 24 | source.qp
}

/// An entry, less its owner bit.
fn encode(completion: &Completion, clock: u64) -> [u8; CQE] {
    let Completion { qp, id, send_queue, source, immediate, .. } = *completion;
    let (counter, wqe_opcode) = wqe::split_id(id);
    let (owner, opcode_and_qp) =
        (completion.owner.into(), (u32::from(wqe_opcode) << 24 | qp).into());
    if let Err(status) = completion.result {
        let entry = mlx5_err_cqe {
            srqn: owner,
            syndrome: syndrome(status),
            s_wqe_opcode_qpn: opcode_and_qp,
            wqe_counter: counter.into(),
            op_own: if send_queue { MLX5_CQE_REQ_ERR } else { MLX5_CQE_RESP_ERR } << 4,
            ..Default::default()
        };
        return Plain::read(entry.bytes());
    }
    let opcode = match (completion.op, immediate) {
        _ if send_queue => MLX5_CQE_REQ,
        (Op::Write, _) => MLX5_CQE_RESP_WR_IMM,
        (_, Some(_)) => MLX5_CQE_RESP_SEND_IMM,
        (_, None) => MLX5_CQE_RESP_SEND,
    };
    let mut entry = mlx5_cqe64 {
        srqn_uidx: owner,
        byte_cnt: completion.len.into(),
        timestamp: clock.into(),
        sop_drop_qpn: opcode_and_qp,
        wqe_counter: counter.into(),
        op_own: opcode << 4 | u8::from(completion.solicited) << 1,
        ..Default::default()
    };
    if !send_queue {
        (entry.slid, entry.flags_rqpn) = (source.lid.into(), flags_rqpn(source).into());
        entry.imm_inval_pkey = immediate.unwrap_or_default();
    }
    Plain::read(entry.bytes())
}

impl Ring {
    fn unread(&self) -> u32 {
        self.produced.wrapping_sub(self.record.word(0)) & COUNTER
    }

    /// Writes the next entry. Its fields are in its last 64 bytes, and the last of those hands it over.
    fn write(&mut self, mut fields: [u8; CQE], data: &[u8]) {
        let start = (self.produced & (self.entries - 1)) as usize * self.entry_size;
        let at = start + self.entry_size - CQE;
        if self.padded {
            self.memory.write(start, &[0; 64]);
        }
        if data.len() > 32 {
            self.memory.write(start, data);
            fields[OP_OWN] |= MLX5_INLINE_SCATTER_64;
        } else if !data.is_empty() {
            fields[..data.len()].copy_from_slice(data);
            fields[OP_OWN] |= MLX5_INLINE_SCATTER_32;
        }
        self.memory.write(at, &fields[..OP_OWN]);
        let owner = u8::from(self.produced & self.entries != 0);
        self.memory.atomic_u8(at + OP_OWN).store(fields[OP_OWN] | owner, Ordering::Release);
        self.produced = self.produced.wrapping_add(1);
    }
}

impl CqRing for Ring {
    fn push(&mut self, completion: &Completion, clock: u64) -> Result<(), Overrun> {
        if !self.ignore_overrun && self.unread() >= self.entries {
            return Err(Overrun);
        }
        self.write(encode(completion, clock), &completion.data);
        if completion.solicited || completion.result.is_err() {
            self.solicited = Some(self.produced);
        }
        Ok(())
    }

    /// An arming carries the consumer's counter, so entries that were already there count. It also
    /// carries the number of events that the program has read, and a stale one is a repeat.
    fn take_event(&mut self) -> bool {
        let arming = self.arming.load(Ordering::Relaxed);
        let sequence = Some(arming >> 28 & 3);
        let newest =
            if arming & ARM_SOLICITED_ONLY == 0 { Some(self.produced) } else { self.solicited };
        let ahead =
            |newest: u32| (1..COUNTER / 2).contains(&(newest.wrapping_sub(arming) & COUNTER));
        let due = arming != UNARMED && sequence != self.answered && newest.is_some_and(ahead);
        if due {
            self.answered = sequence;
        }
        due
    }

    /// A last entry in the old ring tells the library where to stop copying.
    fn resize(&mut self, locked: &mut Locked, call: &Call, entries: u32) -> Reply<u32> {
        let request: mlx5_ib_resize_cq = call.whole_driver_request()?;
        let entries = (entries + 1).next_power_of_two();
        require(usize::from(request.cqe_size) == self.entry_size, libc::EINVAL)?;
        require(self.unread() < entries.min(self.entries), libc::EINVAL)?;
        let memory =
            pin_ring(locked, self.handle, request.buf_addr, entries as usize * self.entry_size)?;
        let last = mlx5_cqe64 { op_own: MLX5_CQE_RESIZE_CQ << 4, ..Default::default() };
        self.write(Plain::read(last.bytes()), &[]);
        (self.memory, self.entries) = (memory, entries);
        Ok(entries - 1)
    }
}
