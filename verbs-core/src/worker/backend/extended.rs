//! Writing sends through the library's `ibv_wr_*` calls. See `verbs` for why that is sound.

use std::ptr::NonNull;

use super::queues::Attached;
use super::send::{QueueOf, SendQueue};
use super::{Engine, Handler};
use crate::qp::{Builder, SendFlags, Sge};
use crate::worker::opcode::Opcode;
use crate::worker::requests::{Payload, SendRequest, SendRun};
use crate::worker::requests::{QueueRef, Requests};

// How requests are addressed: not at all, by `ibv_wr_set_ud_addr`, or by a vendor's function.
pub(super) const CONNECTED: u8 = 0;
pub(super) const DATAGRAM: u8 = 1;
pub(super) const VENDOR: u8 = 2;

/// A queue pair whose handle is its `ibv_qp_ex`.
pub(super) struct Extended<H: Handler, const ADDRESSING: u8> {
    engine: NonNull<Engine<H>>,
    at: QueueRef,
}

impl<H: Handler, const ADDRESSING: u8> Clone for Extended<H, ADDRESSING> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H: Handler, const ADDRESSING: u8> Copy for Extended<H, ADDRESSING> {}

impl<H: Handler, const ADDRESSING: u8> QueueOf<H> for Extended<H, ADDRESSING> {
    const COUNTS_COMPLETIONS: bool = true;

    #[inline(always)]
    unsafe fn new(engine: &mut Engine<H>, at: QueueRef) -> Self {
        Self { engine: engine.into(), at }
    }
}

impl<H: Handler, const ADDRESSING: u8> SendQueue for Extended<H, ADDRESSING> {
    #[inline(always)]
    unsafe fn start(self) {
        // SAFETY: the caller's promise.
        unsafe { self.builder().start() }
    }

    #[inline(always)]
    unsafe fn write(self, run: &mut impl SendRun) {
        // SAFETY: the caller's promise.
        unsafe {
            let builder = self.builder();
            builder.set_flags(flags_of(run));
            let has_one_id = run.pages_left().is_some();
            if has_one_id {
                builder.set_id(run.wr_id());
            }
            loop {
                if !has_one_id {
                    builder.set_id(run.wr_id());
                }
                self.push(builder, run);
                if !run.advance() {
                    break;
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn ring(self, last: &impl SendRequest, alone: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            let builder = self.builder();
            if alone {
                builder.start();
            }
            builder.set_flags(flags_of(last));
            builder.set_id(last.wr_id());
            self.push(builder, last);
            match builder.complete() {
                0 => {}
                result => self.fail(result),
            }
        }
    }
}

/// rxe needs the inline flag as well as the call, or it fails the send and the queue pair.
#[inline(always)]
pub(super) fn flags_of(request: &impl SendRequest) -> SendFlags {
    let mut flags = SendFlags::empty();
    flags.set(SendFlags::SIGNALED, request.is_signalled());
    flags.set(SendFlags::FENCE, request.is_fenced());
    flags.set(SendFlags::INLINE, matches!(request.payload(), Payload::Inline(_)));
    flags
}

// These all need what the methods of `SendQueue` do.
impl<H: Handler, const ADDRESSING: u8> Extended<H, ADDRESSING> {
    #[inline(always)]
    unsafe fn attached<'t>(self) -> &'t Attached<H> {
        // SAFETY: the caller's promise.
        unsafe { Requests::at(self.at) }.1
    }

    #[inline(always)]
    unsafe fn builder(self) -> Builder {
        // SAFETY: the caller's promise.
        Builder::of(unsafe { self.attached() }.handle.0.as_ptr().cast())
    }

    /// The batch is started, and has the request's flags and id.
    #[inline(always)]
    unsafe fn push(self, builder: Builder, request: &impl SendRequest) {
        // SAFETY: the caller's promise, and only a queue pair with a setter is addressed by its vendor.
        unsafe {
            match request.opcode() {
                Opcode::Write => builder.write(request.remote()),
                Opcode::WriteImm => builder.write_imm(request.remote(), request.imm()),
                Opcode::Send => builder.send(),
                Opcode::SendImm => builder.send_imm(request.imm()),
                Opcode::Read => builder.read(request.remote()),
                Opcode::CompareSwap => builder.compare_swap(request.remote(), request.operands()),
                Opcode::FetchAdd => builder.fetch_add(request.remote(), request.operands()[0]),
            }
            if ADDRESSING == DATAGRAM {
                builder.set_ud_address(&request.peer().destination);
            } else if ADDRESSING == VENDOR {
                let (set, vendor) = self.attached().set_address.unwrap_unchecked();
                set(vendor, &request.peer().destination);
            }
            match request.payload() {
                Payload::One(sge) | Payload::Empty(sge) => builder.set_sge(&sge),
                Payload::Inline(bytes) => builder.set_inline(bytes),
                Payload::List([]) if self.needs_sge(request) => builder.set_sge(&Sge::default()),
                Payload::List(sges) => builder.set_sge_list(sges),
            }
        }
    }

    #[inline(always)]
    unsafe fn needs_sge(self, empty: &impl SendRequest) -> bool {
        // SAFETY: the caller's promise.
        let quirks = || unsafe { self.engine.as_ref() }.context().quirks();
        empty.opcode() == Opcode::Read && quirks().empty_read_needs_sge
    }

    #[cold]
    unsafe fn fail(mut self, result: i32) {
        // SAFETY: the caller's promise, and nothing of the table is read after this.
        unsafe {
            let engine = self.engine.as_mut();
            engine.sends_failed(self.at, Builder::failure(engine.context(), result));
        }
    }
}
