//! The completion ring, and its entries.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::Efa;
use super::capabilities::{EXTERNAL_CQ_MEMORY, WIDE_IDS};
use super::cq_doorbell::CqDoorbell;
use super::peers::Peers;
use super::qp::UNSOLICITED;
use crate::Status;
use crate::devices::{CqRing, NewCq, Overrun};
use crate::dma::Dma;
use crate::nic::Core;
use crate::sys::{Fields, Record, Reply, lock, page_size, require};
use crate::transport::{Completion, Op};
use crate::uverbs::Call;

// The flags of `efa_ibv_create_cq`.
const WITH_CHANNEL: u8 = 1;
const WITH_SOURCE_GID: u8 = 2;
const WITH_WIDE_IDS: u8 = 4;

// Attributes of the method that creates a CQ.
const USER_HANDLE: u16 = 2;
const FLAGS: u16 = 5;
const BUFFER_LENGTH: u16 = 9;
const BUFFER_FD: u16 = 10;
const BUFFER_OFFSET: u16 = 11;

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
    require(call.flags(FLAGS)? == 0, libc::EOPNOTSUPP)?;
    let request = call.driver_input(10)?;
    let (entry_size, flags) = (request.u32(4), request.u8(10));
    let (source_gid, sub_cqs) = (flags & WITH_SOURCE_GID != 0, efa.profile.sub_cqs);
    require(request.u32(0) == 0 && u32::from(request.u16(8)) == sub_cqs, libc::EINVAL)?;
    require(entry_size == 32 || (entry_size == 16 && !source_gid), libc::EINVAL)?;
    require(cq.entries.is_power_of_two(), libc::EINVAL)?;
    require(flags & WITH_WIDE_IDS == 0 || efa.profile.has(WIDE_IDS), libc::EOPNOTSUPP)?;

    let size = u64::from(sub_cqs * cq.entries * entry_size).next_multiple_of(page_size() as u64);
    let context = core.context(call.context)?;
    let mut response = Record::<40>::new();
    response.u16(24, cq.handle as u16);
    let (memory, doorbell) = if call.has(BUFFER_FD) {
        // The kernel driver maps nothing for such a CQ, not even a doorbell.
        require(efa.profile.has(EXTERNAL_CQ_MEMORY), libc::EOPNOTSUPP)?;
        let (offset, len) = (call.number(BUFFER_OFFSET)?, call.number(BUFFER_LENGTH)?);
        require(len >= size && offset.is_multiple_of(entry_size.into()), libc::EINVAL)?;
        (Dma::map(call.handle(BUFFER_FD)? as i32, offset, len)?, None)
    } else {
        let (key, memory) = context.share(size)?;
        response.u64(8, key).u64(16, size);
        let rings = efa.profile.all_cqs_ring || flags & WITH_CHANNEL != 0;
        let doorbell = rings.then(|| context.share(4)).transpose()?.map(|(key, page)| {
            response.u32(0, 1).u64(32, key);
            CqDoorbell::new(page, sub_cqs * cq.entries)
        });
        (memory, doorbell)
    };
    if let Some(doorbell) = &doorbell {
        if flags & WITH_CHANNEL != 0 {
            doorbell.watch(call.number(USER_HANDLE)?);
        }
        efa.cq_doorbells.insert(cq.handle, doorbell.clone());
    }
    call.driver_output(&response.0)?;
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
    let Err(status) = completion.result else { return 0 };
    match status {
        Status::Flushed => 1,
        // An invalid address handle, the only such mistake that libefa lets through.
        Status::LocalQpOperation => 4,
        Status::LocalProtection => 5,
        Status::LocalLength => 6,
        Status::RemoteAccess => 7,
        Status::RemoteAborted => 8,
        Status::BadDestination => 9,
        Status::RnrRetryExceeded => 10,
        // A receive that is too short; for a write, a mismatch of features.
        Status::RemoteInvalidRequest if completion.op == Op::Send => 11,
        Status::RemoteInvalidRequest => 18,
        Status::BadResponse => 12,
        Status::RetryExceeded => 13,
        // An unknown peer.
        Status::RemoteOperation => 14,
    }
}

impl Ring {
    fn describe_receive(&self, completion: &Completion, entry: &mut Record<32>) {
        let gid = completion.source.gid.unwrap_or_default();
        let sender = lock(&self.peers).number(completion.owner, gid);
        entry.u16(6, completion.len as u16).u16(8, sender.unwrap_or(Peers::UNKNOWN));
        entry.u16(10, completion.source.qp as u16);
        entry.bytes(12, &completion.immediate.unwrap_or_default());
        if completion.op == Op::Write {
            entry.u16(16, (completion.len >> 16) as u16);
        } else if self.source_gid && sender.is_none() {
            entry.bytes(16, &gid);
        }
    }
}

impl CqRing for Ring {
    /// The device cannot tell here that the ring is full. Not every CQ has a doorbell, and libefa does
    /// not ring it after a poll whose `ibv_next_poll` found nothing, so its count may be laps behind.
    /// An overrun comes to light when the doorbell is next written.
    fn push(&mut self, completion: &Completion, _clock: u64) -> Result<(), Overrun> {
        let op = match completion.op {
            Op::Read => 1,
            Op::Write => 2,
            _ => 0,
        };
        let sub_cq = completion.qp as usize % self.produced.len();
        let produced = self.produced[sub_cq];
        let phase = u8::from(produced & self.entries == 0);
        let mut flags = phase | op << 4;
        let mut entry = Record::<32>::new();
        if completion.send_queue {
            flags |= 1 << 1;
            entry.bytes(6, &completion.id.to_le_bytes()[2..]);
        } else {
            flags |= 2 << 1 | u8::from(completion.immediate.is_some()) << 3;
            flags |= u8::from(completion.id == UNSOLICITED) << 7;
            self.describe_receive(completion, &mut entry);
        }
        entry.u16(0, completion.id as u16).u8(2, status_code(completion)).u8(3, flags);
        entry.u16(4, completion.qp as u16);

        // The first word has the phase bit, which hands the entry over.
        let index = sub_cq * self.entries as usize + (produced & (self.entries - 1)) as usize;
        let at = index * self.entry_size;
        self.memory.write(at + 4, &entry.0[4..self.entry_size]);
        let hand_over = || self.memory.atomic_u32(at).store(entry.0.u32(0), Ordering::Release);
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
