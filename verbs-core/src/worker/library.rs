//! The back end that posts and polls through the provider's library.
//!
//! No user code runs in here, so none runs while the provider holds a lock.

use super::Worker;
use super::complete::Entry;
use super::lane::Lane;
use super::ledger::{POLL_BATCH, Staging};
use super::slot::{Flags, Run, Slot, Slots, opcode};
use crate::cq::{CompletionQueue, CqExtra, Poll, Wc, WcFlags, WcOpcode, WcStatus};
use crate::error::Result;
use crate::memory::RemoteKey;
use crate::qp::{Qp, SendFlags, SendWr, Sge};

impl Worker {
    #[inline(never)]
    pub(super) fn flush_staged(&mut self) {
        let mut failures = Vec::new();
        while let Some((id, run)) = self.ledger.commit_next() {
            let ledger = &self.ledger;
            let Some((lane, qp)) = ledger.lanes.get(id).and_then(|lane| Some((lane, lane.qp()?)))
            else {
                continue;
            };
            let doorbell =
                Doorbell { lane, qp, run, slots: &ledger.slots, staging: &ledger.staging };
            if let Err(error) = doorbell.ring() {
                failures.push((id, error));
            }
        }
        self.ledger.staging.clear();
        for (id, error) in failures {
            self.provider_failed(id, error);
        }
    }

    /// Takes completions from the CQ, and acts on the failures among them.
    #[inline]
    pub(super) fn collect(&mut self) -> Result<()> {
        let taken = self.take_completions();
        if !self.ledger.suspects.is_empty() {
            self.examine_suspects();
        }
        taken.map(drop)
    }

    /// Takes completions from the CQ. False if it had none.
    ///
    /// It stops early when no more are expected, which saves the cost of finding the queue empty,
    /// but never with nothing to report: a caller may then sleep.
    #[inline]
    pub(super) fn take_completions(&mut self) -> Result<bool> {
        if self.cq.is_extended() { self.collect_in_place() } else { self.collect_copies() }
    }

    #[inline]
    fn collect_in_place(&mut self) -> Result<bool> {
        let ledger = &mut self.ledger;
        // SAFETY: the worker is the only user of the CQ and its QPs, and `complete` calls neither
        // the provider nor user code.
        let Some(mut poll) = (unsafe { Poll::start(&self.cq) })? else { return Ok(false) };
        for taken in 1.. {
            ledger.complete(&poll);
            if (ledger.expected == 0 || taken >= POLL_BATCH) && ledger.has_events() {
                break;
            }
            let Some(next) = poll.next()? else { break };
            poll = next;
        }
        Ok(true)
    }

    #[inline(never)]
    fn collect_copies(&mut self) -> Result<bool> {
        let (mut room, mut found) = ([Wc::default(); 16], false);
        loop {
            // SAFETY: the worker is the CQ's only user.
            let completions = unsafe { self.cq.poll_unlocked(&mut room) }?;
            completions.iter().for_each(|wc| self.ledger.complete(wc));
            found |= !completions.is_empty();
            if completions.is_empty() || self.ledger.has_events() {
                return Ok(found);
            }
        }
    }
}

/// The staged sends of one queue pair.
struct Doorbell<'a> {
    lane: &'a Lane,
    qp: &'a Qp,
    run: Run,
    slots: &'a Slots,
    staging: &'a Staging,
}

impl<'a> Doorbell<'a> {
    #[inline]
    fn ring(&self) -> Result<()> {
        if !self.qp.is_extended()
            || self.qp.wr_lists_are_broken() && !self.staging.pieces.is_empty()
        {
            return self.ring_classic();
        }
        // SAFETY: the worker is the queue pair's only user. `stage` has checked each request's
        // operation, destination and memory and counted its place in the queue, and its slot holds
        // the memory and the address handle until the completion or the queue pair's destruction.
        // `close.rs` empties the CQ before a destroyed queue pair's number can be reused.
        unsafe {
            let mut batch = self.qp.batch()?;
            self.each(|slot, flags| batch.push(self.request(slot, flags, &self.first_piece(slot))));
            batch.complete()
        }
    }

    /// For siw, and for lists on an rxe that gets them wrong in a batch.
    #[inline(never)]
    fn ring_classic(&self) -> Result<()> {
        const CHUNK: usize = 32;
        let (mut chunk, mut count, mut result) = ([None; CHUNK], 0, Ok(()));
        self.each(|slot, flags| {
            chunk[count] = Some((slot, flags, self.first_piece(slot)));
            count += 1;
            if count == CHUNK || std::ptr::eq(slot, &self.slots[self.run.last]) {
                let mut requests = chunk.each_ref().map(|entry| match entry {
                    Some((slot, flags, piece)) => self.request(slot, *flags, piece),
                    None => SendWr::send(0, &[]),
                });
                if result.is_ok() {
                    // SAFETY: as in `ring`.
                    result = unsafe { self.qp.post_send(&mut requests[..count]) };
                }
                count = 0;
            }
        });
        Ok(result?)
    }

    /// Visits the slots in order. On an ordered queue only the last is signalled.
    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(&'a Slot, SendFlags)) {
        let others = if self.lane.ordered { SendFlags::empty() } else { SendFlags::SIGNALED };
        let mut next = Some(self.run.first);
        while let Some(at) = next {
            let (slot, last) = (&self.slots[at], at == self.run.last);
            visit(slot, if last { SendFlags::SIGNALED } else { others });
            next = slot.next.filter(|_| !last);
        }
    }

    /// The slot's one piece, which for inline data is in the staging area.
    #[inline(always)]
    fn first_piece(&self, slot: &Slot) -> Sge {
        if !slot.head.flags.contains(Flags::INLINE) {
            return slot.sge;
        }
        Sge::inline(&self.staging.bytes[slot.sge.address() as usize..][..slot.sge.len() as usize])
    }

    #[inline(always)]
    fn request<'r>(&'r self, slot: &Slot, mut flags: SendFlags, piece: &'r Sge) -> SendWr<'r> {
        let head = slot.head;
        let local = if head.flags.contains(Flags::LIST) {
            &self.staging.pieces[slot.sge.address() as usize..][..head.pieces.into()]
        } else {
            std::slice::from_ref(piece)
        };
        flags.set(SendFlags::INLINE, head.flags.contains(Flags::INLINE));
        flags.set(SendFlags::FENCE, head.flags.contains(Flags::FENCE));
        let request = SendWr::new(head.opcode.into(), slot.wr_id, local).flags(flags);
        let (address, key) = (slot.remote_address, RemoteKey::from_raw(slot.rkey));
        let request = match head.opcode {
            opcode::WRITE | opcode::READ => request.rdma(address, key),
            opcode::WRITE_IMM => request.rdma(address, key).with_imm(slot.outcome.imm),
            opcode::SEND => request,
            opcode::SEND_IMM => request.with_imm(slot.outcome.imm),
            _ => request.atomic(address, key, slot.operands[0], slot.operands[1]),
        };
        match if head.flags.contains(Flags::ADDRESSED) { Some(slot.to) } else { self.lane.own_peer }
        {
            Some(to) => request.to_destination(to),
            None => request,
        }
    }
}

/// Both kinds of completion have these readers under the same names.
macro_rules! common_readers {
    ($type:ty) => {
        #[inline]
        fn wr_id(&self) -> u64 {
            <$type>::wr_id(self)
        }

        #[inline]
        fn status(&self) -> WcStatus {
            <$type>::status(self)
        }

        fn vendor_err(&self) -> u32 {
            <$type>::vendor_err(self)
        }

        #[inline]
        fn qp_num(&self) -> u32 {
            <$type>::qp_num(self)
        }

        #[inline]
        fn byte_len(&self) -> u32 {
            <$type>::byte_len(self).unwrap_or(0)
        }

        #[inline]
        fn flags(&self) -> WcFlags {
            <$type>::flags(self).unwrap_or(WcFlags::empty())
        }

        #[inline]
        fn imm(&self) -> u32 {
            self.imm_unchecked()
        }

        #[inline]
        fn is_write(&self) -> bool {
            self.opcode() == Some(WcOpcode::RECV_RDMA_WITH_IMM)
        }

        #[inline]
        fn source(&self) -> (u32, u16) {
            (self.src_qp().unwrap_or(0), self.slid().unwrap_or(0))
        }
    };
}

impl Entry for Wc {
    common_readers!(Wc);
}

impl Entry for Poll<'_> {
    common_readers!(Poll<'_>);

    #[inline]
    fn extra(&self) -> CqExtra {
        Poll::extra(self)
    }

    fn stamps(&self) -> (Option<u64>, Option<u64>) {
        (self.timestamp(), self.wall_clock_nanos())
    }
}
