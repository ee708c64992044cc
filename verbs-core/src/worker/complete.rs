//! Matching a completion to its requests.
//!
//! A completion counts only if its `wr_id` is that of a request that is outstanding now. Anything
//! else (unsolicited, stale, repeated or invented) releases nothing.

use std::net::Ipv4Addr;

use super::Worker;
use super::event::{Failure, Unsolicited};
use super::id::Id;
use super::ledger::Ledger;
use super::recv::HEADER;
use super::slot::{Flags, Outcome, Run, Slot, SlotRef, opcode};
use crate::cq::{CqExtra, WcFlags, WcStatus};
use crate::device::Gid;
use crate::memory::Region;
use crate::qp::{QpAttr, QpState, Transport};

/// One completion, however it is read. After a failure only the first four readers are called.
pub trait Entry {
    /// The request's id, or 0 if it has none.
    fn wr_id(&self) -> u64;
    /// How the request ended.
    fn status(&self) -> WcStatus;
    /// The vendor's code for a failure.
    fn vendor_err(&self) -> u32;
    /// The local QP's number.
    fn qp_num(&self) -> u32;
    /// The bytes that a receive brought.
    fn byte_len(&self) -> u32;
    /// Whether a receive has an immediate value or a global route header.
    fn flags(&self) -> WcFlags;
    /// The immediate value, in host byte order.
    fn imm(&self) -> u32;
    /// Whether a write with an immediate value consumed the receive.
    fn is_write(&self) -> bool;
    /// The sender's QP number and LID.
    fn source(&self) -> (u32, u16);

    /// The message, if the device put it in the completion instead of the receive's pieces.
    fn message(&self) -> Option<&[u8]> {
        None
    }

    /// The vendor's fields.
    fn extra(&self) -> CqExtra {
        CqExtra::default()
    }

    /// The device's clock, and the time of day in nanoseconds.
    fn stamps(&self) -> (Option<u64>, Option<u64>) {
        (None, None)
    }
}

/// A queue pair that has had a failed completion.
pub(super) struct Suspect {
    qp: Id,
    failure: Failure,
}

impl Ledger {
    /// If `wr_id` is that of an outstanding send, takes the requests that its completion finishes
    /// off their queue. `ordered` is the ledger's, as a constant. The id is not that of a staged
    /// send, which no back end has seen.
    #[inline(always)]
    pub(super) fn sent(&mut self, wr_id: u64, ordered: bool) -> Option<Run> {
        let at = self.slots.find(wr_id)?;
        let slot = &mut self.slots[at];
        if !slot.head.flags.contains(Flags::SENDING) {
            return None;
        }
        // SAFETY: the post that set the flag set the lane.
        let owner = unsafe { slot.lane.unwrap_unchecked() };
        let lane = &mut self.lanes[owner];
        if !ordered {
            slot.head.flags -= Flags::SENDING;
            lane.limit += 1;
            return Some(Run::of(at));
        }
        let limit = slot.sequence + lane.send_depth;
        if limit <= lane.limit {
            return None;
        }
        // The requests before it had no completion of their own, so they succeeded.
        lane.limit = limit;
        // SAFETY: a lane's list has every send after the latest that completed.
        Some(unsafe { self.lanes.cut(owner, at, &self.slots) })
    }

    /// Moves the requests that `entry` finishes to the ready list. As for [`Self::sent`].
    #[inline(always)]
    pub(super) fn complete(&mut self, entry: &impl Entry, ordered: bool) {
        let (wr_id, mut status) = (entry.wr_id(), entry.status());
        let Some(at) = self.slots.find(wr_id) else { return self.stray(entry) };
        let slot = &mut self.slots[at];
        let run = if slot.head.flags.contains(Flags::RECEIVING) {
            slot.head.flags -= Flags::RECEIVING;
            // SAFETY: the post that set the flag set the lane.
            let lane = &mut self.lanes[unsafe { slot.lane.unwrap_unchecked() }];
            lane.recv_room += 1;
            self.receives -= 1;
            if lane.recv_origin {
                status = self.received_from(at, entry);
            } else if status.is_success() {
                status = fill(slot, entry, 0);
            }
            Run::of(at)
        } else {
            let Some(run) = self.sent(wr_id, ordered) else { return };
            run
        };
        if !status.is_success() {
            self.failed(at, status, entry.vendor_err());
        } else if self.stamped {
            self.stamp(at, entry.stamps());
        }
        self.finish(run);
    }

    /// Reads a receive of an SRQ or of datagrams, and returns how it ended.
    #[inline(never)]
    fn received_from(&mut self, at: SlotRef, entry: &impl Entry) -> WcStatus {
        let slot = &mut self.slots[at];
        let mut lane = slot.lane.map(|lane| &self.lanes[lane]);
        let header = lane.is_some_and(|lane| lane.recv_header);
        if lane.is_some_and(|lane| lane.details.caps.is_none()) {
            slot.owner = self.by_number.get(&entry.qp_num()).copied().unwrap_or(Id::NONE);
            lane = self.lanes.get(slot.owner);
        }
        if !entry.status().is_success() {
            return entry.status();
        }
        let status = fill(slot, entry, if header { HEADER as u32 } else { 0 });
        // A queue pair's receives have an origin if they are datagrams.
        if status.is_success() && lane.is_some_and(|lane| lane.recv_origin) {
            let all = self.headers.as_ref().filter(|_| header);
            let sgid = all.and_then(|all| routed_from(all, slot.index(), entry));
            let sgid = sgid.or_else(|| entry.extra().sgid);
            slot.head.flags |= note_sender(&mut slot.outcome, entry, sgid);
        }
        status
    }

    #[inline(never)]
    fn stamp(&mut self, at: SlotRef, (timestamp, wall_clock): (Option<u64>, Option<u64>)) {
        let slot = &mut self.slots[at];
        slot.head.flags.set(Flags::TIMESTAMP, timestamp.is_some());
        slot.head.flags.set(Flags::WALL_CLOCK, wall_clock.is_some());
        slot.outcome.timestamp = timestamp.unwrap_or(0);
        slot.outcome.wall_clock = wall_clock.unwrap_or(0);
    }

    /// A completion that belongs to no request.
    #[inline(never)]
    fn stray(&mut self, entry: &impl Entry) {
        let extra = entry.extra();
        let qp = extra.unsolicited.then(|| self.by_number.get(&entry.qp_num())).flatten();
        let Some(&qp) = qp else { return };
        let mut outcome = Outcome { status: entry.status(), ..Outcome::default() };
        let (flags, len) = if outcome.status.is_success() {
            outcome.imm = entry.imm();
            (Flags::IMM | note_sender(&mut outcome, entry, extra.sgid), entry.byte_len())
        } else {
            outcome.vendor_err = entry.vendor_err();
            (Flags::FAILED, 0)
        };
        self.unsolicited.push_back(Unsolicited { qp, flags, len, outcome });
    }

    /// Records a request's failure, and its queue pair's if that follows.
    #[cold]
    fn failed(&mut self, at: SlotRef, status: WcStatus, vendor_err: u32) {
        let qp = self.slots[at].owner;
        if let Some(lane) = self.lanes.get_mut(qp) {
            let failure = Failure { status, vendor_err, cause: WcStatus::SUCCESS };
            let transport = lane.details.caps.map(|caps| caps.transport);
            // SRD outlives its peers' faults, which can be frequent. For the rest, ask the device.
            let harmless = transport == Some(Transport::Srd) && status.is_the_peers_fault();
            let fatal = status == WcStatus::WR_FLUSH_ERR
                || !matches!(transport, Some(Transport::Ud | Transport::Srd));
            if !harmless && lane.details.error.is_none() {
                self.suspects.push(Suspect { qp, failure });
            }
            if fatal {
                // A flush shows that the failure before it, which SRD might have survived, was fatal.
                let real = |s: &&Suspect| s.qp == qp && !s.failure.is_flushed();
                let before = self.suspects.iter().rfind(real).filter(|_| failure.is_flushed());
                let failure = before.map_or(failure, |suspect| suspect.failure);
                lane.fail(Some(failure.status), || failure.into());
            }
        }
        self.mark_failed(at, status, vendor_err);
    }

    pub(super) fn mark_failed(&mut self, at: SlotRef, status: WcStatus, vendor_err: u32) {
        let slot = &mut self.slots[at];
        let cause = self.lanes.get(slot.owner).and_then(|lane| lane.details.cause);
        slot.head.flags = (slot.head.flags - Flags::IMM) | Flags::FAILED;
        slot.set_len(0);
        slot.outcome = Outcome {
            status,
            vendor_err,
            cause: cause.unwrap_or(WcStatus::SUCCESS),
            ..Outcome::default()
        };
    }
}

impl Worker {
    /// Takes failed queue pairs all the way to ERR, so that every request of theirs is flushed. A
    /// send error leaves an unreliable one in SQE, and rxe flushes late receives only on a modify.
    #[cold]
    pub(super) fn examine_suspects(&mut self) {
        while !self.ledger.suspects.is_empty() {
            let Suspect { qp, failure } = self.ledger.suspects.remove(0);
            let Some(lane) = self.ledger.lanes.get_mut(qp) else { continue };
            let Some(queue) = lane.qp() else { continue };
            if lane.details.error.is_none()
                && queue.state().is_ok_and(|state| state == QpState::RTS)
            {
                continue;
            }
            let stopped = queue.modify(&QpAttr::to(QpState::ERROR));
            lane.fail(Some(failure.status), || failure.into());
            if let Err(error) = stopped {
                self.provider_failed(qp, error);
            }
        }
    }
}

/// Reads a successful receive into its slot, less a header of `skip` bytes. That fails if the
/// completion carries a message that does not fit.
#[inline(always)]
fn fill(slot: &mut Slot, entry: &impl Entry, skip: u32) -> WcStatus {
    let len = entry.byte_len().saturating_sub(skip);
    slot.set_len(len);
    let mut filled = len;
    if entry.flags().contains(WcFlags::WITH_IMM) {
        slot.head.flags |= Flags::IMM;
        slot.outcome.imm = entry.imm();
        if entry.is_write() {
            (slot.head.opcode, filled) = (opcode::RECV_WRITE, 0);
        }
    }
    // SAFETY: the receive was pending until this completion.
    let bufs = unsafe { slot.bufs() };
    match entry.message().and_then(|all| all.get(skip as usize..)).filter(|_| filled > 0) {
        Some(payload) if !bufs.fill_with(payload) => return WcStatus::LOC_LEN_ERR,
        Some(_) => {}
        None => bufs.fill_to(filled),
    }
    WcStatus::SUCCESS
}

/// The sender's GID, if the datagram in the slot `index` had a global route.
#[inline(never)]
fn routed_from(headers: &Region, index: usize, entry: &impl Entry) -> Option<Gid> {
    let mut header = [0; HEADER];
    entry.flags().contains(WcFlags::GRH).then_some(())?;
    match entry.message() {
        Some(message) => header = *message.first_chunk()?,
        None => headers.read(index * HEADER, &mut header).ok()?,
    }
    Some(source_gid(&header))
}

#[inline]
fn note_sender(outcome: &mut Outcome, entry: &impl Entry, sgid: Option<Gid>) -> Flags {
    (outcome.src_qp, outcome.slid) = entry.source();
    outcome.sgid = sgid.unwrap_or_default();
    if sgid.is_some() { Flags::SENDER | Flags::SENDER_GID } else { Flags::SENDER }
}

/// The source address in a datagram's header. On RoCE v2 over IPv4 the last 20 bytes are an IP
/// header and the first 20 are undefined, so that case is told by its checksum.
fn source_gid(header: &[u8; HEADER]) -> Gid {
    let ip = &header[20..];
    let sum: u32 = ip.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
    if ip[0] == 0x45 && (sum.is_multiple_of(0xffff) || header[0] >> 4 != 6) {
        return Ipv4Addr::new(ip[12], ip[13], ip[14], ip[15]).to_ipv6_mapped().into();
    }
    Gid::from(std::array::from_fn::<u8, 16, _>(|index| header[8 + index]))
}
