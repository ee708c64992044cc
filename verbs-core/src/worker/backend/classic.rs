//! Writing sends with `ibv_post_send`: for siw, for an rxe that gets lists wrong in a batch, and for
//! providers that are not proven. See `verbs` for why that is sound.

use std::cell::UnsafeCell;
use std::slice;

use super::extended::flags_of;
use super::queues::Attached;
use super::send::{self, Posting, SendQueue};
use super::{Engine, Handler};
use crate::error::Result;
use crate::memory::RemoteKey;
use crate::qp::{Qp, SendWr, Sge};
use crate::worker::form::Form;
use crate::worker::opcode::Opcode;
use crate::worker::requests::{Payload, SendRequest, SendRun};
use crate::worker::requests::{QueueRef, Requests};

/// The most requests in one call.
const CHUNK: usize = 32;

/// Requests that wait for a call, and how the calls so far have gone.
struct Pending {
    requests: [SendWr<'static>; CHUNK],
    /// The SGE of each request that has no list.
    sges: [Sge; CHUNK],
    count: usize,
    result: Result<()>,
}

/// It must not move while it has requests, which point into it.
struct Classic<'qp> {
    qp: &'qp Qp,
    pending: UnsafeCell<Pending>,
}

impl<H: Handler> Posting<H> {
    pub(super) fn classic<const ORDERED: bool>() -> Self {
        // SAFETY: the contract of the fields, and the code for `Form::ANY` takes any request.
        unsafe {
            Self {
                sends: |engine, at| {
                    with_queue(engine, at, |engine, queue| {
                        let doorbell = engine.tracker.table.commit(at);
                        engine.tracker.expect::<ORDERED>(doorbell);
                        let mut request = doorbell.mark();
                        while !request.form().is_last() {
                            request = send::write::<_, { Form::ANY }>(queue, request, !ORDERED);
                        }
                        send::last::<_, { Form::ANY }>(queue, request);
                    });
                },
                pages: |engine, at| {
                    with_queue(engine, at, |engine, queue| engine.feed(at, ORDERED, |_| queue));
                },
            }
        }
    }
}

/// Lets `post` write to the queue pair, and then acts on a failure.
///
/// # Safety
/// The queue is the engine's, and has staged sends or a feed, so it is a live queue pair.
unsafe fn with_queue<H: Handler>(
    engine: &mut Engine<H>,
    at: QueueRef,
    post: impl FnOnce(&mut Engine<H>, &Classic<'_>),
) {
    let (requests, sges) = ([SendWr::send(0, &[]); CHUNK], [Sge::default(); CHUNK]);
    let pending = UnsafeCell::new(Pending { requests, sges, count: 0, result: Ok(()) });
    // SAFETY: the caller's promise, and nothing destroys the queue pair before `post` returns.
    unsafe {
        let queue =
            Classic { qp: Requests::<Attached<H>>::at(at).1.qp().unwrap_unchecked(), pending };
        post(engine, &queue);
        if let Err(error) = queue.pending.into_inner().result {
            engine.sends_failed(at, error);
        }
    }
}

impl SendQueue for &Classic<'_> {
    unsafe fn start(self) {}

    unsafe fn write(self, run: &mut impl SendRun) {
        // SAFETY: the caller's promise.
        unsafe {
            self.push(run, false);
            while run.advance() {
                self.push(run, false);
            }
        }
    }

    unsafe fn ring(self, last: &impl SendRequest, _: bool) {
        // SAFETY: the caller's promise.
        unsafe { self.push(last, true) }
    }
}

impl Classic<'_> {
    /// # Safety
    /// As for [`SendQueue::write`].
    unsafe fn push(&self, request: &impl SendRequest, is_last: bool) {
        let pending = self.pending.get();
        // SAFETY: nothing else reaches `pending`. What the requests point to, in it and in the staging
        // area, stays as it is until they are posted, which the last one is at once.
        unsafe {
            let index = (*pending).count;
            let wr = self.to_wr(request, &mut (*pending).sges[index]);
            (*pending).requests[index] = std::mem::transmute::<SendWr<'_>, SendWr<'static>>(wr);
            (*pending).count = if is_last { 0 } else { (index + 1) % CHUNK };
            if (*pending).count == 0 && (*pending).result.is_ok() {
                let requests = &mut (*pending).requests;
                (*pending).result = self.qp.post_send(&mut requests[..=index]).map_err(Into::into);
            }
        }
    }

    /// The request as the raw tier takes it. `room` gets its SGE, unless it has a list.
    fn to_wr<'a>(&self, request: &'a impl SendRequest, room: &'a mut Sge) -> SendWr<'a> {
        let opcode = request.opcode();
        let needs_sge = opcode == Opcode::Read && self.qp.context().quirks().empty_read_needs_sge;
        let one = |sge| {
            let room = room;
            *room = sge;
            slice::from_ref(&*room)
        };
        let local = match request.payload() {
            Payload::One(sge) | Payload::Empty(sge) => one(sge),
            Payload::Inline(bytes) => one(Sge::inline(bytes)),
            Payload::List([]) if needs_sge => one(Sge::default()),
            Payload::List(sges) => sges,
        };
        let wr = SendWr::new(opcode.verb(), request.wr_id(), local).flags(flags_of(request));
        let ((address, rkey), [operand, swap]) = (request.remote(), request.operands());
        let rkey = RemoteKey::from_raw(rkey);
        let wr = match opcode {
            Opcode::Write | Opcode::Read => wr.rdma(address, rkey),
            Opcode::WriteImm => wr.rdma(address, rkey).with_imm(request.imm()),
            Opcode::Send => wr,
            Opcode::SendImm => wr.with_imm(request.imm()),
            Opcode::CompareSwap | Opcode::FetchAdd => wr.atomic(address, rkey, operand, swap),
        };
        wr.to_destination(request.peer().destination)
    }
}
