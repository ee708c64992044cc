//! Completion queues: their entries, their overrun, and their arming.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::doorbells::UNARMED;
use super::{DoorbellRecord, Mlx5, pin_ring, wqe};
use crate::Status;
use crate::devices::{CqRing, NewCq, Overrun};
use crate::dma::Dma;
use crate::nic::locked::Locked;
use crate::sys::{Fields, Record, Reply, require};
use crate::transport::{Completion, Network, Op};
use crate::uverbs::Call;

// The flags of `mlx5_ib_create_cq`.
const PAD: u16 = 1;
const UAR_PAGE_INDEX: u16 = 2;

/// `MLX5_IB_CQE_RES_FORMAT_CSUM_STRIDX`.
const LAST_FORMAT: u8 = 4;

// The opcodes of entries.
const REQUESTER: u8 = 0;
const WRITE_WITH_IMMEDIATE: u8 = 1;
const SEND: u8 = 2;
const SEND_WITH_IMMEDIATE: u8 = 3;
const RESIZED: u8 = 5;
const REQUESTER_ERROR: u8 = 13;
const RESPONDER_ERROR: u8 = 14;

const DATA_IN_THIS_HALF: u8 = 4;
const DATA_IN_FIRST_HALF: u8 = 8;

/// Consumer counters have 24 bits.
const COUNTER: u32 = 0xff_ffff;
const ARM_SOLICITED_ONLY: u32 = 1 << 24;

struct Ring {
    handle: u32,
    memory: Dma,
    record: Arc<DoorbellRecord>,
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
        call.understood_up_to(7)?;
        let request = call.driver_input(26)?;
        let (entry_size, compressed, format, flags) =
            (request.u32(16), request.u8(20) != 0, request.u8(21), request.u16(22));
        let wide = entry_size == 128 && self.profile.wide_entries;
        require([64, 128].contains(&entry_size) && flags & !PAD == UAR_PAGE_INDEX, libc::EINVAL)?;
        require(flags & PAD == 0 || wide, libc::EOPNOTSUPP)?;
        // Compression is granted but never used, which a device is free to do.
        if compressed {
            let formats = self.profile.compression;
            require(formats != 0 && (entry_size == 64 || wide), libc::EOPNOTSUPP)?;
            require(format.is_power_of_two() && format <= LAST_FORMAT, libc::EINVAL)?;
            require(format & formats != 0, libc::EOPNOTSUPP)?;
        }

        let entries = (cq.entries + 1).next_power_of_two();
        let ring = Ring {
            handle: cq.handle,
            memory: pin_ring(
                locked,
                cq.handle,
                request.u64(0),
                entries as usize * entry_size as usize,
            )?,
            record: Arc::new(DoorbellRecord::pin(locked, call, cq.handle, request.u64(8))?),
            entries,
            entry_size: entry_size as usize,
            padded: flags & PAD != 0,
            ignore_overrun: cq.ignore_overrun,
            produced: 0,
            solicited: None,
            arming: Arc::new(AtomicU32::new(UNARMED)),
            answered: None,
        };
        let page = request.u16(24).into();
        self.doorbells.watch_cq(
            call.context,
            page,
            cq.handle,
            ring.arming.clone(),
            ring.record.clone(),
        )?;
        self.entry_sizes.insert(cq.handle, entry_size);
        cq.entries = entries - 1;
        call.driver_output(&cq.handle.to_ne_bytes())?;
        Ok(Box::new(ring))
    }
}

fn syndrome(status: Status) -> u8 {
    match status {
        Status::LocalLength => 0x01,
        Status::LocalQpOperation => 0x02,
        Status::LocalProtection => 0x04,
        Status::Flushed => 0x05,
        Status::BadResponse => 0x10,
        Status::RemoteInvalidRequest => 0x12,
        Status::RemoteAccess => 0x13,
        Status::RemoteOperation => 0x14,
        Status::RetryExceeded | Status::BadDestination => 0x15,
        Status::RnrRetryExceeded => 0x16,
        Status::RemoteAborted => 0x22,
    }
}

/// An `mlx5_cqe64` or `mlx5_err_cqe`, less its owner bit.
fn encode(completion: &Completion, clock: u64) -> [u8; 64] {
    let Completion { qp, id, send_queue, source, immediate, .. } = *completion;
    let (counter, wqe_opcode) = wqe::split_id(id);
    let mut entry = Record::new();
    entry.be32(32, completion.owner).be32(56, u32::from(wqe_opcode) << 24 | qp).be16(60, counter);
    let opcode = match completion.result {
        Err(status) => {
            entry.u8(55, syndrome(status));
            return entry.u8(63, if send_queue { REQUESTER_ERROR } else { RESPONDER_ERROR } << 4).0;
        }
        Ok(()) if send_queue => REQUESTER,
        Ok(()) => {
            // On Ethernet the service level's bits describe a datagram's headers.
            const UDP: u8 = 8;
            let level = match source.datagram_network {
                None => source.service_level & 0xf,
                Some(Network::Grh) => 0,
                Some(Network::Ipv6) => UDP | 1,
                Some(Network::Ipv4) => UDP | 2,
            };
            let flags = u32::from(source.gid.is_some()) << 28 | u32::from(level) << 24;
            entry
                .be16(22, source.lid)
                .be32(24, flags | source.qp)
                .bytes(36, &immediate.unwrap_or_default());
            match (completion.op, immediate) {
                (Op::Write, _) => WRITE_WITH_IMMEDIATE,
                (_, Some(_)) => SEND_WITH_IMMEDIATE,
                (_, None) => SEND,
            }
        }
    };
    entry
        .be32(44, completion.len)
        .be64(48, clock)
        .u8(63, opcode << 4 | u8::from(completion.solicited) << 1)
        .0
}

impl Ring {
    fn unread(&self) -> u32 {
        self.produced.wrapping_sub(self.record.word(0)) & COUNTER
    }

    /// Writes the next entry. Its fields are in its last 64 bytes, and the last of those hands it over.
    fn write(&mut self, mut fields: [u8; 64], data: &[u8]) {
        let start = (self.produced & (self.entries - 1)) as usize * self.entry_size;
        let at = start + self.entry_size - 64;
        if self.padded {
            self.memory.write(start, &[0; 64]);
        }
        if data.len() > 32 {
            self.memory.write(start, data);
            fields[63] |= DATA_IN_FIRST_HALF;
        } else if !data.is_empty() {
            fields[..data.len()].copy_from_slice(data);
            fields[63] |= DATA_IN_THIS_HALF;
        }
        self.memory.write(at, &fields[..63]);
        let owner = u8::from(self.produced & self.entries != 0);
        self.memory.atomic_u8(at + 63).store(fields[63] | owner, Ordering::Release);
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
        let (request, entries) = (call.driver_input(16)?, (entries + 1).next_power_of_two());
        require(usize::from(request.u16(8)) == self.entry_size, libc::EINVAL)?;
        require(self.unread() < entries.min(self.entries), libc::EINVAL)?;
        let memory =
            pin_ring(locked, self.handle, request.u64(0), entries as usize * self.entry_size)?;
        self.write(Record::new().u8(63, RESIZED << 4).0, &[]);
        (self.memory, self.entries) = (memory, entries);
        Ok(entries - 1)
    }
}
