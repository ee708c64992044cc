//! Posting to a send queue.

use std::ptr;

use verbs_core::provider::{Opcode, Payload, SendRequest, SendRun};

use super::address::Addressing;
use super::barrier;
use super::cursor::Cursor;
use super::register::Register;
use super::wqe::{self, BLOCK, SEGMENT};
use crate::QpRings;

/// A send queue. libmlx5 sized it for the queue pair's depth in WQEs of the largest size, and the
/// worker keeps to the depth and to the limits on a request, so no WQE in flight is overwritten.
#[repr(C)]
pub(super) struct SendRing {
    next: Cursor,
    /// The id of the request that starts at each block.
    ids: Box<[u64]>,
    record: *mut u32,
    sender: Sender,
}

/// What every WQE of a queue pair has.
#[derive(Clone, Copy, Default)]
struct Sender {
    number: wqe::QpNumber,
    addressing: Addressing,
}

impl Default for SendRing {
    /// That of a queue that cannot send.
    fn default() -> Self {
        Self {
            next: Cursor::new(ptr::null_mut(), 1),
            ids: Box::new([0]),
            record: ptr::null_mut(),
            sender: Sender::default(),
        }
    }
}

/// A WQE that has been written.
#[derive(Clone, Copy)]
struct Written {
    segments: u8,
    inline: bool,
}

impl Written {
    #[inline(always)]
    fn blocks(self) -> u32 {
        u32::from(self.segments).div_ceil((BLOCK / SEGMENT) as u32)
    }
}

impl SendRing {
    pub(super) fn new(rings: &QpRings, addressing: Addressing) -> Self {
        let blocks = rings.send.entries.max(1);
        Self {
            next: Cursor::new(rings.send.start, blocks),
            ids: vec![0; blocks as usize].into(),
            record: rings.doorbell_record.wrapping_add(1),
            sender: Sender { number: wqe::QpNumber::new(rings.qp_num), addressing },
        }
    }

    /// The id of the request whose completion has the counter that is in the upper half of `word`.
    #[inline(always)]
    pub(super) fn id(&self, word: u32) -> u64 {
        // SAFETY: there is an id for each block.
        unsafe { self.ids.as_ptr().byte_add(self.next.id_offset_of(word)).read() }
    }

    /// Writes the WQEs of a run.
    ///
    /// # Safety
    /// The queue pair is alive and can send, and the requests are for it. `CONNECTED` is what its
    /// transport is.
    #[inline(always)]
    pub(super) unsafe fn write<const CONNECTED: bool>(&mut self, run: &mut impl SendRun) {
        let (mut at, ids, sender) = (self.next, self.ids.as_mut_ptr(), self.sender);
        // SAFETY: the caller's promise.
        unsafe {
            loop {
                at = at.after(sender.write::<CONNECTED>(at, ids, run).blocks());
                if !run.advance() {
                    break;
                }
            }
        }
        self.next.move_to(at);
    }

    /// Writes a WQE, and announces everything up to it.
    ///
    /// # Safety
    /// As for [`Self::write`], and `register` is the queue pair's own.
    #[inline(always)]
    pub(super) unsafe fn ring<const CONNECTED: bool>(
        &mut self,
        request: &impl SendRequest,
        alone: bool,
        register: &mut Register,
    ) {
        let (last, record) = (self.next, self.record);
        // SAFETY: the caller's promise.
        unsafe {
            let written = self.sender.write::<CONNECTED>(last, self.ids.as_mut_ptr(), request);
            let next = last.after(written.blocks());
            self.next.move_to(next);
            barrier::to_device();
            record.write_volatile(next.counter().to_be());
            if alone && register.takes(written.segments, written.inline) {
                let block = |index| last.after(index).block().cast_const();
                register.copy((0..written.blocks()).map(block));
            } else {
                register.ring(last.block());
            }
        }
    }
}

impl Sender {
    /// Writes any request's WQE, and keeps its id.
    ///
    /// # Safety
    /// As for [`SendRing::write`], and `at` and `ids` are that ring's.
    #[inline(always)]
    unsafe fn write<const CONNECTED: bool>(
        self,
        at: Cursor,
        ids: *mut u64,
        request: &impl SendRequest,
    ) -> Written {
        let (opcode, payload, mut segments) = (request.opcode(), request.payload(), 1);
        let (remote, [operand, swap]) = (wqe::remote(request.remote()), request.operands());
        let has_imm = matches!(opcode, Opcode::SendImm | Opcode::WriteImm);
        let imm = if has_imm { request.imm() } else { 0 };
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        let flags =
            flag(request.is_signalled(), wqe::SIGNALLED) | flag(request.is_fenced(), wqe::FENCE);
        // SAFETY: the caller's promise, and there is an id for each block.
        unsafe {
            ids.byte_add(at.id_offset()).write(request.wr_id());
            if !CONNECTED {
                at.put(&mut segments, self.addressing.vector(&request.peer().words));
            }
            match opcode {
                Opcode::Send | Opcode::SendImm => {}
                Opcode::Write | Opcode::WriteImm | Opcode::Read => at.put(&mut segments, [remote]),
                Opcode::CompareSwap => at.put(&mut segments, [remote, wqe::atomic(swap, operand)]),
                Opcode::FetchAdd => at.put(&mut segments, [remote, wqe::atomic(operand, 0)]),
            }
            match payload {
                Payload::Empty(_) => {}
                Payload::One(sge) => at.put(&mut segments, [wqe::data(&sge)]),
                Payload::List(sges) => {
                    for sge in sges {
                        at.put(&mut segments, [wqe::data(sge)]);
                    }
                }
                Payload::Inline(bytes) => at.put_inline(&mut segments, bytes),
            }
            at.put_control(wqe::control(self.number, opcode, segments, flags, imm));
        }
        Written { segments, inline: matches!(payload, Payload::Inline(_)) }
    }
}
