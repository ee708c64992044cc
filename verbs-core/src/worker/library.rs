//! The back end that posts and polls through the provider's library.
//!
//! No user code runs in here, so none runs while the provider holds a lock.

use std::mem::ManuallyDrop;
use std::slice;

use super::Worker;
use super::backend::{Backend, Ring};
use super::complete::Entry;
use super::doorbell::{Doorbell, Payload, Staged};
use super::lane::{Lane, Queue};
use super::lanes::LaneRef;
use super::ledger::{Ledger, POLL_BATCH};
use super::slot::SlotRef;
use crate::cq::{CompletionQueue, Cq, CqExtra, Poll, Wc, WcFlags, WcOpcode, WcStatus};
use crate::error::{Error, Result};
use crate::memory::RemoteKey;
use crate::qp::{Builder, PostError, Qp, RecvWr, SendFlags, SendWr, Sge};
use crate::sys::{self, IBV_WR_RDMA_READ as READ, IBV_WR_RDMA_WRITE as WRITE, IBV_WR_SEND as SEND};

impl Backend {
    pub(super) fn library(cq: &Cq, ordered: bool) -> Self {
        let backend = if ordered { Self::of::<true>() } else { Self::of::<false>() };
        if cq.is_extended() {
            backend
        } else {
            Self { take: take_copies::<16>, ..backend }.without_shortcut()
        }
    }

    fn of<const ORDERED: bool>() -> Self {
        Self {
            ring_connected: Ring(ring::<ORDERED, true>),
            ring_addressed: Ring(ring::<ORDERED, false>),
            recv_one,
            refill: refill::<ORDERED>,
            take: take::<ORDERED>,
        }
    }
}

impl Default for Ring {
    /// For a queue pair that [`Builder`] cannot serve.
    fn default() -> Self {
        Self(ring_any)
    }
}

impl Ledger {
    /// Takes a lane's staged sends, and returns them with the flags of all but the last. On an
    /// ordered queue only that is signalled.
    ///
    /// # Safety
    /// The lane is the next to have staged sends.
    #[inline(always)]
    unsafe fn commit(&mut self, at: LaneRef, ordered: bool) -> (&Lane, Doorbell<'_>, SendFlags) {
        // SAFETY: the caller's promise.
        let run = unsafe { self.lanes.commit(at, ordered) };
        let lane = &self.lanes[at];
        self.expected += if ordered { 1 } else { lane.head - self.slots[run.first].sequence + 1 };
        let others = if ordered { SendFlags::empty() } else { SendFlags::SIGNALED };
        // SAFETY: the run has just been committed.
        (lane, unsafe { self.doorbell(run) }, others)
    }
}

/// A [`Ring`] that posts through `ibv_wr_*`, on the `ibv_qp_ex` in the lane's `handle`.
unsafe fn ring<const ORDERED: bool, const CONNECTED: bool>(worker: &mut Worker, at: LaneRef) {
    // SAFETY: the worker is the queue pair's only user, and destroys it only when nothing is staged.
    // `stage` has checked each request's operation, destination and memory and counted its place in
    // the queue, and its slot holds the memory and the address handle until the completion or the
    // queue pair's destruction. `close.rs` empties the CQ before a destroyed queue pair's number can
    // be reused.
    let result = unsafe {
        let (lane, requests, others) = worker.ledger.commit(at, ORDERED);
        let builder = Builder::start(lane.handle.0.as_ptr().cast());
        if !requests.is_single() {
            builder.set_flags(others);
            requests.each_but_last(
                #[inline(always)]
                |request| push::<CONNECTED>(builder, lane, request, others),
            );
        }
        builder.set_flags(SendFlags::SIGNALED);
        push::<CONNECTED>(builder, lane, requests.last(), SendFlags::SIGNALED);
        builder.complete()
    };
    if result != 0 {
        worker.ring_failed(at, result);
    }
}

/// # Safety
/// As in [`ring`]. The batch is started and has `flags`, as it has again afterwards.
#[inline(always)]
unsafe fn push<const CONNECTED: bool>(
    builder: Builder,
    lane: &Lane,
    request: Staged<'_>,
    flags: SendFlags,
) {
    // SAFETY: the caller's promise.
    unsafe {
        builder.set_id(request.wr_id());
        let address = || {
            if !CONNECTED {
                builder.set_ud_address(&lane.own_peer);
            }
        };
        let piece = if let Some(piece) = request.plain(&[WRITE]) {
            builder.write(request.remote());
            piece
        } else if let Some(piece) = request.plain(&[READ]) {
            builder.read(request.remote());
            piece
        } else if let Some(piece) = request.plain(&[SEND]) {
            builder.send();
            piece
        } else if let Some(bytes) = request.plain_inline_send() {
            // rxe needs the flag as well as the call, or it fails the send and the queue pair.
            builder.set_flags(flags | SendFlags::INLINE);
            builder.send();
            address();
            builder.set_inline(bytes);
            return builder.set_flags(flags);
        } else {
            push_any(lane, request, flags);
            return builder.set_flags(flags);
        };
        address();
        builder.set_piece(piece);
    }
}

/// # Safety
/// As for [`push`]. The provider takes lists.
#[inline(never)]
unsafe fn push_any(lane: &Lane, request: Staged<'_>, flags: SendFlags) {
    let Some(qp) = lane.qp() else { return };
    let mut inline = Sge::default();
    // SAFETY: the caller's promise.
    unsafe { ManuallyDrop::new(qp.started()).push(to_wr(request, flags, &mut inline, qp)) }
}

/// A [`Ring`] that posts through the raw tier.
unsafe fn ring_any(worker: &mut Worker, at: LaneRef) {
    let (ordered, has_lists) = (worker.ledger.ordered, !worker.ledger.staging.pieces.is_empty());
    // SAFETY: the caller's promise.
    let (lane, requests, others) = unsafe { worker.ledger.commit(at, ordered) };
    let Some(qp) = lane.qp() else { return };
    let result = if !qp.is_extended() || qp.wr_lists_are_broken() && has_lists {
        ring_classic(qp, requests, others)
    } else {
        // SAFETY: as in `ring`.
        unsafe { qp.batch() }.and_then(|batch| unsafe {
            requests.each_but_last(|request| push_any(lane, request, others));
            push_any(lane, requests.last(), SendFlags::SIGNALED);
            batch.complete()
        })
    };
    if let Err(error) = result {
        worker.provider_failed(worker.ledger.lanes.id(at), error);
    }
}

impl Worker {
    #[cold]
    fn ring_failed(&mut self, at: LaneRef, result: i32) {
        let error: Error = Builder::failure(self.context(), result);
        self.provider_failed(self.ledger.lanes.id(at), error);
    }
}

/// For siw, and for lists on an rxe that gets them wrong in a batch.
#[inline(never)]
fn ring_classic(qp: &Qp, requests: Doorbell<'_>, others: SendFlags) -> Result<()> {
    const CHUNK: usize = 32;
    let (mut chunk, mut count, mut result) = ([(requests.last(), others); CHUNK], 0, Ok(()));
    let mut add = |request, flags, last| {
        chunk[count] = (request, flags);
        count += 1;
        if count == CHUNK || last {
            let (mut inline, mut list) = ([Sge::default(); CHUNK], [SendWr::send(0, &[]); CHUNK]);
            for ((wr, inline), &(request, flags)) in
                list.iter_mut().zip(&mut inline).zip(&chunk[..count])
            {
                *wr = to_wr(request, flags, inline, qp);
            }
            if result.is_ok() {
                // SAFETY: as in `ring`.
                result = unsafe { qp.post_send(&mut list[..count]) };
            }
            count = 0;
        }
    };
    requests.each_but_last(|request| add(request, others, false));
    add(requests.last(), SendFlags::SIGNALED, true);
    Ok(result?)
}

/// The request as the raw tier takes it. `inline` is room for the piece that describes inline data.
#[inline(always)]
fn to_wr<'a>(
    request: Staged<'a>,
    mut flags: SendFlags,
    inline: &'a mut Sge,
    qp: &Qp,
) -> SendWr<'a> {
    let local = match request.payload() {
        Payload::One(piece) => slice::from_ref(piece),
        // siw reads into the entry's first piece, even if an earlier request has left that there.
        Payload::List([]) if request.opcode() == READ && qp.context().device().is_iwarp() => {
            const { &[Sge::new(0, 0, 0)] }
        }
        Payload::List(pieces) => pieces,
        Payload::Inline(bytes) => {
            flags |= SendFlags::INLINE;
            *inline = Sge::new(bytes.as_ptr().expose_provenance() as u64, bytes.len() as u32, 0);
            slice::from_ref(inline)
        }
    };
    flags.set(SendFlags::FENCE, request.is_fenced());
    let wr = SendWr::new(request.opcode(), request.wr_id(), local).flags(flags);
    let ((address, key), [operand, swap]) = (request.remote(), request.operands());
    let key = RemoteKey::from_raw(key);
    let wr = match request.opcode() {
        WRITE | READ => wr.rdma(address, key),
        sys::IBV_WR_RDMA_WRITE_WITH_IMM => wr.rdma(address, key).with_imm(request.imm()),
        SEND => wr,
        sys::IBV_WR_SEND_WITH_IMM => wr.with_imm(request.imm()),
        _ => wr.atomic(address, key, operand, swap),
    };
    wr.to_destination(*request.destination())
}

/// # Safety
/// The receive has just been opened on that lane, with that id and those pieces.
#[inline(always)]
pub(super) unsafe fn recv(
    ledger: &mut Ledger,
    owner: LaneRef,
    wr_id: u64,
    pieces: &[Sge],
) -> Result<(), PostError> {
    ledger.expected += 1;
    let request = &mut [RecvWr::new(wr_id, pieces)];
    // SAFETY: the caller's promise, and the worker is the queue's only user.
    unsafe {
        match &ledger.lanes[owner].queue {
            Queue::Qp(qp) => qp.post_recv(request),
            Queue::Srq(srq) => srq.post_recv(request),
            Queue::Gone | Queue::Leaked(_) => Ok(()),
        }
    }
}

unsafe fn recv_one(ledger: &mut Ledger, owner: LaneRef, at: SlotRef) -> Option<Box<PostError>> {
    let (wr_id, piece) = (ledger.slots[at].wr_id(), ledger.slots[at].sge);
    // SAFETY: the caller's promise.
    unsafe { recv(ledger, owner, wr_id, &[piece]) }.err().map(Box::new)
}

fn refill<const ORDERED: bool>(worker: &mut Worker) -> Option<SlotRef> {
    let ledger = &mut worker.ledger;
    if ledger.expected != 1 || ledger.has_staged() || !ORDERED && !ledger.unsolicited.is_empty() {
        return worker.refill();
    }
    // SAFETY: as in `take`.
    let taken = match unsafe { Poll::start(&worker.cq) } {
        Ok(None) => return None,
        Ok(Some(poll)) => {
            if poll.status().is_success()
                && let Some(run) = ledger.sent(poll.wr_id(), ORDERED)
            {
                ledger.expected = 0;
                return Some(ledger.finish_for_report(run));
            }
            take_from::<ORDERED>(ledger, poll)
        }
        Err(error) => Err(error),
    };
    worker.after_taking(taken)
}

fn take<const ORDERED: bool>(worker: &mut Worker) -> Result<bool> {
    // SAFETY: the worker is the only user of the CQ and its QPs, and completing a request calls
    // neither the provider nor user code.
    let Some(poll) = (unsafe { Poll::start(&worker.cq) })? else { return Ok(false) };
    take_from::<ORDERED>(&mut worker.ledger, poll).map(|()| true)
}

/// Stops early when no more completions are expected, which saves the cost of finding the CQ empty.
#[inline(never)]
fn take_from<const ORDERED: bool>(ledger: &mut Ledger, mut poll: Poll<'_>) -> Result<()> {
    // No status has this value, so with stamps every completion is read in full.
    let shortcut = if ledger.stamped { WcStatus::from_raw(u32::MAX) } else { WcStatus::SUCCESS };
    let mut left = ledger.expected.clamp(1, POLL_BATCH as u64);
    ledger.expected = ledger.expected.saturating_sub(left);
    loop {
        if poll.status() == shortcut
            && let Some(run) = ledger.sent(poll.wr_id(), ORDERED)
        {
            ledger.finish(run);
        } else {
            poll = complete::<ORDERED>(ledger, poll);
        }
        left -= 1;
        if left == 0 {
            if ledger.has_events() {
                return Ok(());
            }
            left = 1;
        }
        match poll.next() {
            Ok(Some(next)) => poll = next,
            ended => {
                ledger.expected += left;
                return ended.map(drop);
            }
        }
    }
}

/// It takes the poll by value, so that the caller can keep that in registers.
#[inline(never)]
fn complete<'cq, const ORDERED: bool>(ledger: &mut Ledger, poll: Poll<'cq>) -> Poll<'cq> {
    ledger.complete(&poll, ORDERED);
    poll
}

pub(super) fn take_copies<const ROOM: usize>(worker: &mut Worker) -> Result<bool> {
    let (mut room, mut found) = ([Wc::default(); ROOM], false);
    loop {
        // SAFETY: the worker is the CQ's only user.
        let completions = unsafe { worker.cq.poll_unlocked(&mut room) }?;
        completions.iter().for_each(|wc| worker.ledger.complete(wc, worker.ledger.ordered));
        found |= !completions.is_empty();
        if completions.is_empty() || worker.ledger.has_events() {
            return Ok(found);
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
