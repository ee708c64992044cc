//! The back end that posts and polls through the provider's library.
//!
//! No user code runs in here, so none runs while the provider holds a lock.

use std::mem::ManuallyDrop;
use std::slice;

use super::Worker;
use super::backend::Backend;
use super::complete::Entry;
use super::doorbell::{Doorbell, Payload, Staged};
use super::lane::{Lane, Posting};
use super::lanes::LaneRef;
use super::ledger::{Ledger, POLL_BATCH};
use super::slot::Run;
use crate::cq::{CompletionQueue, Cq, CqExtra, Poll, Wc, WcFlags, WcOpcode, WcStatus};
use crate::error::{Error, Result};
use crate::memory::RemoteKey;
use crate::qp::{Builder, Destination, Qp, SendFlags, SendWr, Sge};
use crate::sys::{self, IBV_WR_RDMA_READ as READ, IBV_WR_RDMA_WRITE as WRITE, IBV_WR_SEND as SEND};

impl Backend {
    pub(super) fn library(cq: &Cq, ordered: bool) -> Self {
        let backend = match ordered {
            true => Self { flush: flush::<true>, refill: refill::<true>, take: take::<true> },
            false => Self { flush: flush::<false>, refill: refill::<false>, take: take::<false> },
        };
        if cq.is_extended() {
            backend
        } else {
            Self { take: take_copies, ..backend }.without_shortcut()
        }
    }
}

fn flush<const ORDERED: bool>(worker: &mut Worker) {
    while let Some((at, run)) = worker.ledger.commit_next(ORDERED) {
        let ledger = &mut worker.ledger;
        let lane = &ledger.lanes[at];
        ledger.expected +=
            if ORDERED { 1 } else { lane.head - ledger.slots[run.first].sequence + 1 };
        // On an ordered queue only the last request is signalled.
        let others = if ORDERED { SendFlags::empty() } else { SendFlags::SIGNALED };
        let (qp, requests) = (lane.handle.0.as_ptr().cast(), ledger.doorbell(run));
        // SAFETY: the worker is the queue pair's only user, and destroys it only when nothing is
        // staged. `stage` has checked each request's operation, destination and memory and counted
        // its place in the queue, and its slot holds the memory and the address handle until the
        // completion or the queue pair's destruction. `close.rs` empties the CQ before a destroyed
        // queue pair's number can be reused.
        let result = unsafe {
            if lane.posting == Posting::Connected {
                ring(qp, lane, requests, others, None)
            } else if !ORDERED && lane.posting == Posting::Datagram {
                ring(qp, lane, requests, others, Some(&lane.own_peer))
            } else {
                worker.ring_any(at, run, others);
                continue;
            }
        };
        if result != 0 {
            worker.ring_failed(at, result);
        }
    }
}

/// Posts through `ibv_wr_*`, and returns what `ibv_wr_complete` does.
///
/// # Safety
/// As in [`flush`]. `qp` is the lane's, and `peer` is its own unless it is connected.
#[inline(always)]
unsafe fn ring(
    qp: *mut sys::ibv_qp_ex,
    lane: &Lane,
    requests: Doorbell<'_>,
    others: SendFlags,
    peer: Option<&Destination>,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe {
        let builder = Builder::start(qp);
        requests.each_but_last(
            #[inline(always)]
            |request| push(builder, lane, request, others, peer),
        );
        push(builder, lane, requests.last(), SendFlags::SIGNALED, peer);
        builder.complete()
    }
}

/// # Safety
/// As for [`ring`], and the batch is started.
#[inline(always)]
unsafe fn push(
    builder: Builder,
    lane: &Lane,
    request: Staged<'_>,
    flags: SendFlags,
    peer: Option<&Destination>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        builder.begin(request.wr_id(), flags);
        let piece = if let Some(piece) = request.plain(WRITE) {
            builder.write(request.remote());
            piece
        } else if let Some(piece) = request.plain(READ) {
            builder.read(request.remote());
            piece
        } else if let Some(piece) = request.plain(SEND) {
            builder.send();
            piece
        } else {
            return push_any(lane, request, flags);
        };
        if let Some(peer) = peer {
            builder.set_ud_address(peer);
        }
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
    unsafe { ManuallyDrop::new(qp.started()).push(to_wr(request, flags, &mut inline)) }
}

impl Worker {
    #[inline(never)]
    fn ring_any(&mut self, at: LaneRef, run: Run, others: SendFlags) {
        let (lane, requests) = (&self.ledger.lanes[at], self.ledger.doorbell(run));
        let Some(qp) = lane.qp() else { return };
        let has_lists = !self.ledger.staging.pieces.is_empty();
        let result = if !qp.is_extended() || qp.wr_lists_are_broken() && has_lists {
            ring_classic(qp, requests, others)
        } else {
            // SAFETY: as in `flush`.
            unsafe { qp.batch() }.and_then(|batch| unsafe {
                requests.each_but_last(|request| push_any(lane, request, others));
                push_any(lane, requests.last(), SendFlags::SIGNALED);
                batch.complete()
            })
        };
        if let Err(error) = result {
            self.provider_failed(self.ledger.lanes.id(at), error);
        }
    }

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
                *wr = to_wr(request, flags, inline);
            }
            if result.is_ok() {
                // SAFETY: as in `flush`.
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
fn to_wr<'a>(request: Staged<'a>, mut flags: SendFlags, inline: &'a mut Sge) -> SendWr<'a> {
    let local = match request.payload() {
        Payload::One(piece) => slice::from_ref(piece),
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

fn refill<const ORDERED: bool>(worker: &mut Worker) -> Result<()> {
    let ledger = &mut worker.ledger;
    if ledger.expected != 1 || ledger.has_staged() || !ORDERED && !ledger.unsolicited.is_empty() {
        return worker.refill_slowly();
    }
    // SAFETY: as in `take`.
    let Some(poll) = (unsafe { Poll::start(&worker.cq) })? else { return Ok(()) };
    if poll.status().is_success()
        && let Some(run) = ledger.sent(poll.wr_id(), ORDERED)
    {
        ledger.expected = 0;
        ledger.finish_first(run);
        return Ok(());
    }
    let taken = take_from::<ORDERED>(ledger, poll);
    if !ledger.suspects.is_empty() {
        worker.examine_suspects();
    }
    taken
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
    let (mut left, stamped) = (ledger.expected.min(POLL_BATCH as u64), ledger.stamped);
    loop {
        if poll.status().is_success()
            && !stamped
            && let Some(run) = ledger.sent(poll.wr_id(), ORDERED)
        {
            ledger.expected = ledger.expected.saturating_sub(1);
            ledger.finish(run);
        } else {
            complete_any(ledger, &poll);
        }
        if left > 1 {
            left -= 1;
        } else if ledger.has_events() {
            return Ok(());
        }
        let Some(next) = poll.next()? else { return Ok(()) };
        poll = next;
    }
}

#[inline(never)]
fn complete_any(ledger: &mut Ledger, poll: &Poll<'_>) {
    ledger.complete(poll);
}

fn take_copies(worker: &mut Worker) -> Result<bool> {
    let (mut room, mut found) = ([Wc::default(); 16], false);
    loop {
        // SAFETY: the worker is the CQ's only user.
        let completions = unsafe { worker.cq.poll_unlocked(&mut room) }?;
        completions.iter().for_each(|wc| worker.ledger.complete(wc));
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
