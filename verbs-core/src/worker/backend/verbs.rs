//! The back end that posts and polls through the provider's library.
//!
//! **Invariant.** The library gets exactly the staged requests, and only its completions are
//! reported. No user code runs in here, so none runs while the provider holds a lock.
//!
//! Every post is sound for the same reasons. The engine is the queue's only user, and posts nothing to it
//! once it is destroyed. The table has checked each request's operation, destination and memory and
//! has counted its place in the queue, and its slot holds the memory and the address handle until the
//! completion or the queue's destruction.

use std::mem::ManuallyDrop;
use std::slice;

use super::queues::{Attached, Object};
use super::tracker::Tracker;
use super::{Engine, Functions, Handler, POLL_BATCH};
use crate::cq::{CompletionQueue, Cq, Poll, Wc, WcStatus};
use crate::error::Result;
use crate::memory::RemoteKey;
use crate::qp::{Builder, PostError, Qp, RecvWr, SendFlags, SendWr, Sge};
use crate::worker::opcode::Opcode;
use crate::worker::outcome::FastPath;
use crate::worker::requests::{Doorbell, NewRecv, Payload, QueueRef, ReadyRef, Staged, WorkQueue};

impl<H: Handler> Functions<H> {
    pub(super) fn of_library(cq: &Cq) -> Self {
        match cq.context().quirks().completes_in_order {
            true => Self::of_library_with::<true>(cq),
            false => Self::of_library_with::<false>(cq),
        }
    }

    fn of_library_with<const ORDERED: bool>(cq: &Cq) -> Self {
        let mut functions = Self {
            post_connected: post::<H, ORDERED, true>,
            post_addressed: post::<H, ORDERED, false>,
            post_any: post_any::<H, ORDERED>,
            post_simple_recv: post_simple_recv::<H, false>,
            refill: refill::<H, ORDERED>,
            take: take::<H, ORDERED>,
            take_each: take::<H, ORDERED>,
        };
        if cq.context().quirks().reports_writes_as_sends {
            functions.post_simple_recv = post_simple_recv::<H, true>;
        }
        if !cq.is_extended() {
            functions.take = take_copies::<H, ORDERED, 16>;
            functions.take_each = take_copies::<H, ORDERED, 1>;
            functions.drop_fast_refill();
        }
        functions
    }
}

/// The flags of a doorbell's requests but the last. On an ordered queue only that is signalled.
#[inline(always)]
const fn flags_before_last(ordered: bool) -> SendFlags {
    if ordered { SendFlags::empty() } else { SendFlags::SIGNALED }
}

// A function that is named as a field of `Functions` has that field's contract.

/// Posts through `ibv_wr_*`, on the `ibv_qp_ex` in the queue's handle.
unsafe fn post<H: Handler, const ORDERED: bool, const CONNECTED: bool>(
    engine: &mut Engine<H>,
    at: QueueRef,
) {
    // SAFETY: the caller's promise, and see the top of the file.
    unsafe {
        let (queue, attached, requests) = engine.tracker.table.commit(at);
        engine.tracker.expected += if ORDERED { 1 } else { requests.count() };
        let builder = Builder::start(attached.handle.0.as_ptr().cast());
        if !requests.is_single() {
            let flags = flags_before_last(ORDERED);
            builder.set_flags(flags);
            requests.each_but_last(
                #[inline(always)]
                |request| push::<H, CONNECTED>(builder, (queue, attached), request, flags),
            );
        }
        builder.set_flags(SendFlags::SIGNALED);
        push::<H, CONNECTED>(builder, (queue, attached), requests.last(), SendFlags::SIGNALED);
        match builder.complete() {
            0 => {}
            result => builder_failed(engine, at, result),
        }
    }
}

/// # Safety
/// The queue is the engine's.
#[cold]
unsafe fn builder_failed<H: Handler>(engine: &mut Engine<H>, at: QueueRef, result: i32) {
    let error = Builder::failure(engine.context(), result);
    // SAFETY: the caller's promise.
    unsafe { engine.sends_failed(at, error) }
}

/// # Safety
/// The request is committed, for that queue. Its batch is started and has `flags`, as it has again
/// afterwards.
#[inline(always)]
unsafe fn push<H: Handler, const CONNECTED: bool>(
    builder: Builder,
    (queue, attached): (&WorkQueue, &Attached<H>),
    request: Staged<'_>,
    flags: SendFlags,
) {
    // SAFETY: the caller's promise.
    unsafe {
        builder.set_id(request.wr_id());
        let address = || {
            if !CONNECTED {
                builder.set_ud_address(queue.own_peer());
            }
        };
        let sge = if let Some(sge) = request.fast_sge(FastPath::WRITE) {
            builder.write(request.remote());
            sge
        } else if let Some(sge) = request.fast_sge(FastPath::READ) {
            builder.read(request.remote());
            sge
        } else if let Some(sge) = request.fast_sge(FastPath::SEND) {
            builder.send();
            sge
        } else if let Some(bytes) = request.fast_inline_send() {
            // rxe needs the flag as well as the call, or it fails the send and the queue pair.
            builder.set_flags(flags | SendFlags::INLINE);
            builder.send();
            address();
            builder.set_inline(bytes);
            return builder.set_flags(flags);
        } else {
            push_any(attached, request, flags);
            return builder.set_flags(flags);
        };
        address();
        builder.set_sge(sge);
    }
}

/// # Safety
/// As for [`push`]. The provider takes lists.
#[inline(never)]
unsafe fn push_any<H: Handler>(attached: &Attached<H>, request: Staged<'_>, flags: SendFlags) {
    let Some(qp) = attached.qp() else { return };
    let mut inline = Sge::default();
    // SAFETY: the caller's promise.
    unsafe { ManuallyDrop::new(qp.started()).push(to_wr(request, flags, &mut inline, qp)) }
}

/// Posts through the raw tier, for a queue pair that [`Builder`] cannot serve.
unsafe fn post_any<H: Handler, const ORDERED: bool>(engine: &mut Engine<H>, at: QueueRef) {
    let (has_lists, flags) = (engine.tracker.table.has_staged_lists(), flags_before_last(ORDERED));
    // SAFETY: the caller's promise, and see the top of the file.
    unsafe {
        let (_, attached, requests) = engine.tracker.table.commit(at);
        engine.tracker.expected += if ORDERED { 1 } else { requests.count() };
        let Some(qp) = attached.qp() else { return };
        let result = if !qp.is_extended() || qp.wr_lists_are_broken() && has_lists {
            post_classic(qp, requests, flags)
        } else {
            qp.batch().and_then(|batch| {
                requests.each_but_last(|request| push_any(attached, request, flags));
                push_any(attached, requests.last(), SendFlags::SIGNALED);
                batch.complete()
            })
        };
        if let Err(error) = result {
            engine.sends_failed(at, error);
        }
    }
}

/// Posts with `ibv_post_send`: for siw, and for lists on an rxe that gets them wrong in a batch.
///
/// # Safety
/// The requests are committed, for that queue pair.
#[inline(never)]
unsafe fn post_classic(qp: &Qp, requests: Doorbell<'_>, others: SendFlags) -> Result<()> {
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
                // SAFETY: the caller's promise, and see the top of the file.
                result = unsafe { qp.post_send(&mut list[..count]) };
            }
            count = 0;
        }
    };
    requests.each_but_last(|request| add(request, others, false));
    add(requests.last(), SendFlags::SIGNALED, true);
    Ok(result?)
}

/// The request as the raw tier takes it. `inline` is room for the SGE that describes inline data.
#[inline(always)]
fn to_wr<'a>(
    request: Staged<'a>,
    mut flags: SendFlags,
    inline: &'a mut Sge,
    qp: &Qp,
) -> SendWr<'a> {
    let opcode = request.opcode();
    let local = match request.payload() {
        Payload::One(sge) => slice::from_ref(sge),
        Payload::List([])
            if opcode == Opcode::Read && qp.context().quirks().empty_read_needs_sge =>
        {
            const { &[Sge::new(0, 0, 0)] }
        }
        Payload::List(sges) => sges,
        Payload::Inline(bytes) => {
            flags |= SendFlags::INLINE;
            *inline = Sge::inline(bytes);
            slice::from_ref(inline)
        }
    };
    flags.set(SendFlags::FENCE, request.is_fenced());
    let wr = SendWr::new(opcode.verb(), request.wr_id(), local).flags(flags);
    let ((address, rkey), [operand, swap]) = (request.remote(), request.operands());
    let rkey = RemoteKey::from_raw(rkey);
    let wr = match opcode {
        Opcode::Write | Opcode::Read => wr.rdma(address, rkey),
        Opcode::WriteImm => wr.rdma(address, rkey).with_imm(request.imm()),
        Opcode::Send => wr,
        Opcode::SendImm => wr.with_imm(request.imm()),
        Opcode::CompareSwap | Opcode::FetchAdd => wr.atomic(address, rkey, operand, swap),
    };
    wr.to_destination(*request.destination())
}

/// # Safety
/// The receive has just been accepted for that queue, with that id and those SGEs.
#[inline(always)]
pub(super) unsafe fn post_recv(queue: &Object, wr_id: u64, sges: &[Sge]) -> Result<(), PostError> {
    let request = &mut [RecvWr::new(wr_id, sges)];
    // SAFETY: the caller's promise, and see the top of the file.
    unsafe {
        match queue {
            Object::Qp(qp) => qp.post_recv(request),
            Object::Srq(srq) => srq.post_recv(request),
            Object::Gone | Object::Leaked(_) => Ok(()),
        }
    }
}

unsafe fn post_simple_recv<H: Handler, const MARKED: bool>(
    engine: &mut Engine<H>,
    new: NewRecv,
) -> Option<Box<PostError>> {
    let tracker = &mut engine.tracker;
    tracker.expected += 1;
    // SAFETY: the caller's promise, so the receive has one buffer.
    unsafe {
        let recv = tracker.table.recv_to_post(new, tracker.aids.marker.filter(|_| MARKED));
        let sge = recv.bufs.iter().next().unwrap_unchecked().whole();
        post_recv(&recv.attached.object, recv.wr_id, &[sge]).err().map(Box::new)
    }
}

unsafe fn refill<H: Handler, const ORDERED: bool>(engine: &mut Engine<H>) -> Option<ReadyRef> {
    let (cq, tracker) = engine.cq_and_tracker();
    if tracker.expected != 1
        || tracker.table.has_staged()
        || !ORDERED && tracker.handler.has_events()
    {
        return engine.refill();
    }
    // SAFETY: as in `take`, and nothing is ready.
    let taken = unsafe {
        match Poll::start(cq) {
            Ok(None) => return None,
            Ok(Some(poll)) => {
                if poll.status().is_success()
                    && let Some(batch) = tracker.table.complete_send::<ORDERED>(poll.wr_id())
                {
                    tracker.expected = 0;
                    return Some(tracker.table.make_first_ready(batch));
                }
                take_from::<H, ORDERED>(tracker, poll)
            }
            Err(error) => Err(error),
        }
    };
    engine.after_taking(taken)
}

unsafe fn take<H: Handler, const ORDERED: bool>(engine: &mut Engine<H>) -> Result<bool> {
    let (cq, tracker) = engine.cq_and_tracker();
    // SAFETY: the engine is the only user of the CQ and its QPs, and completing a request calls
    // neither the provider nor user code.
    unsafe {
        let Some(poll) = Poll::start(cq)? else { return Ok(false) };
        take_from::<H, ORDERED>(tracker, poll).map(|()| true)
    }
}

/// Stops early when no more completions are expected, which saves the cost of finding the CQ empty.
///
/// # Safety
/// The poll is of the tracker's CQ, and `ORDERED` is its back end's.
#[inline(never)]
unsafe fn take_from<H: Handler, const ORDERED: bool>(
    tracker: &mut Tracker<H>,
    mut poll: Poll<'_>,
) -> Result<()> {
    // No status has this value, so with timestamps every completion is read in full.
    let fast = if tracker.stamped { WcStatus::from_raw(u32::MAX) } else { WcStatus::SUCCESS };
    let mut left = tracker.expected.clamp(1, POLL_BATCH as u64);
    tracker.expected = tracker.expected.saturating_sub(left);
    loop {
        // SAFETY: the caller's promise.
        unsafe {
            if poll.status() == fast
                && let Some(batch) = tracker.table.complete_send::<ORDERED>(poll.wr_id())
            {
                tracker.table.make_ready(batch);
            } else {
                poll = complete::<H, ORDERED>(tracker, poll);
            }
        }
        left -= 1;
        if left == 0 {
            if tracker.has_events() {
                return Ok(());
            }
            left = 1;
        }
        match poll.next() {
            Ok(Some(next)) => poll = next,
            ended => {
                tracker.expected += left;
                return ended.map(drop);
            }
        }
    }
}

/// It takes the poll by value, so that the caller can keep that in registers. That saves just over 2
/// instructions for each write on EFA.
///
/// # Safety
/// As for [`take_from`].
#[inline(never)]
unsafe fn complete<'cq, H: Handler, const ORDERED: bool>(
    tracker: &mut Tracker<H>,
    poll: Poll<'cq>,
) -> Poll<'cq> {
    // SAFETY: the caller's promise.
    unsafe { tracker.complete::<ORDERED>(&poll) };
    poll
}

/// `take` for a classic CQ, by `ROOM` completions at a time.
unsafe fn take_copies<H: Handler, const ORDERED: bool, const ROOM: usize>(
    engine: &mut Engine<H>,
) -> Result<bool> {
    let ((cq, tracker), mut room, mut found) =
        (engine.cq_and_tracker(), [Wc::default(); ROOM], false);
    loop {
        // SAFETY: the engine is the CQ's only user, and these are its completions.
        let completions = unsafe {
            let completions = cq.poll_unlocked(&mut room)?;
            completions.iter().for_each(|wc| tracker.complete::<ORDERED>(wc));
            completions
        };
        found |= !completions.is_empty();
        if completions.is_empty() || tracker.has_events() {
            return Ok(found);
        }
    }
}
