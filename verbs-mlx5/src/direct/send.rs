//! Posting to a send queue.

use std::hint::assert_unchecked;
use std::{ptr, slice};

use verbs_core::provider::{Opcode, Payload, SendRequest, SendRun, prefetch};

use super::address::Addressing;
use super::barrier;
use super::cursor::{AHEAD, Cursor, Head, Place, Stretch, prefetch_lines};
use super::register::Register;
use super::wide;
use super::wqe::{self, BLOCK, SEGMENT};
use crate::QpRings;

/// A send queue. libmlx5 sized it for the queue pair's depth in WQEs of the largest size, and the
/// worker keeps to the depth and to the limits on a request, so no WQE in flight is overwritten.
#[repr(C)]
pub(super) struct SendRing {
    head: Head,
    /// The id of the request that starts at each block.
    ids: *mut u64,
    record: *mut u32,
    number: wqe::QpNumber,
}

/// What every WQE of a queue pair has.
#[derive(Clone, Copy)]
struct Sender {
    number: wqe::QpNumber,
    addressing: Addressing,
}

impl Default for SendRing {
    /// That of a queue that cannot send.
    fn default() -> Self {
        Self {
            head: Head::new(ptr::null_mut(), 1),
            ids: new_ids(1),
            record: ptr::null_mut(),
            number: Default::default(),
        }
    }
}

fn new_ids(blocks: u32) -> *mut u64 {
    Box::into_raw(vec![0_u64; blocks as usize].into_boxed_slice()).cast()
}

impl Drop for SendRing {
    fn drop(&mut self) {
        // SAFETY: `new_ids` made them, for the ring's blocks.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.ids, self.head.blocks())) });
    }
}

/// A WQE that has been written.
#[derive(Clone, Copy)]
struct Written {
    /// Without the counter.
    first_word: u64,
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
    pub(super) fn new(rings: &QpRings) -> Self {
        let blocks = rings.send.entries.max(1);
        Self {
            head: Head::new(rings.send.start, blocks),
            ids: new_ids(blocks),
            record: rings.doorbell_record.wrapping_add(1),
            number: wqe::QpNumber::new(rings.qp_num),
        }
    }

    /// The id of the request whose completion has the counter that is in the upper half of `word`.
    #[inline(always)]
    pub(super) fn id(&self, word: u32) -> u64 {
        // SAFETY: there is an id for each block.
        unsafe { self.ids.byte_add(self.head.id_offset_of(word)).read() }
    }

    /// The doorbell record, and the starts of the ring and of its ids. Those of a short ring are each on
    /// one page.
    pub(super) fn hot(&self) -> [*const (); 3] {
        [self.record.cast(), self.head.cursor().block().cast(), self.ids.cast()]
    }

    /// Starts to fetch the blocks that follow a doorbell's first.
    #[inline(always)]
    pub(super) fn start(&self) {
        prefetch_lines::<{ AHEAD / BLOCK - 1 }>(self.head.cursor().block().wrapping_add(BLOCK));
    }

    /// Writes the WQEs of a run.
    ///
    /// # Safety
    /// The queue pair is alive and can send, and the requests are for it. `CONNECTED` is what its
    /// transport is.
    #[inline(always)]
    pub(super) unsafe fn write<const CONNECTED: bool>(
        &mut self,
        run: &mut impl SendRun,
        addressing: Addressing,
    ) {
        let (mut at, ids, sender) =
            (self.head.cursor(), self.ids, Sender { number: self.number, addressing });
        // SAFETY: the caller's promise. A connected queue pair's page has the segments of `first`.
        unsafe {
            if CONNECTED && let Some(sides) = run.pages_left().filter(wide::takes) {
                let mut first = wide::PageWqe::default();
                sender.write::<true>(Stretch::apart(first.as_mut_ptr().cast()), run);
                return wide::write(&first, &sides, run.wr_id(), (&mut self.head, ids));
            }
            loop {
                keep_id(at, ids, run);
                prefetch(at.block().wrapping_add(AHEAD));
                let blocks = sender.write::<CONNECTED>(at, run).blocks();
                at = at.after(blocks);
                if !run.advance() {
                    break;
                }
                let (stretch, room) = at.stretch(blocks);
                // The last is left to the next turn, which finds that the run has ended.
                if let Some(count) =
                    run.pages_left().map(|[left, _]| room.min(left.indices.len() - 1))
                {
                    let id_of = ids.byte_add(at.id_offset());
                    slice::from_raw_parts_mut(id_of, count * blocks as usize).fill(run.wr_id());
                    sender.write_pages::<CONNECTED>(stretch, count, run);
                    at = at.after(count as u32 * blocks);
                }
            }
        }
        self.head.move_to(at);
    }

    /// Writes a WQE, and announces everything up to it.
    ///
    /// # Safety
    /// As for [`Self::write`], and `register` is the queue pair's own.
    #[inline(always)]
    pub(super) unsafe fn ring<const CONNECTED: bool>(
        &mut self,
        request: &impl SendRequest,
        (alone, addressing): (bool, Addressing),
        register: &mut Register,
    ) {
        let last = self.head.cursor();
        // SAFETY: the caller's promise.
        unsafe {
            keep_id(last, self.ids, request);
            let written =
                Sender { number: self.number, addressing }.write::<CONNECTED>(last, request);
            barrier::to_device();
            let next = last.after(written.blocks());
            self.head.move_to(next);
            self.record.write_volatile(next.counter().to_be());
            if alone && register.takes(written.segments, written.inline) {
                let block = |index| last.after(index).block().cast_const();
                register.copy((0..written.blocks()).map(block));
            } else {
                register.ring(written.first_word | last.counter_in_word());
            }
        }
    }
}

/// # Safety
/// `at` and `ids` are of one ring, which has an id for each block.
#[inline(always)]
unsafe fn keep_id(at: Cursor, ids: *mut u64, request: &impl SendRequest) {
    // SAFETY: the caller's promise.
    unsafe { ids.byte_add(at.id_offset()).write(request.wr_id()) }
}

impl Sender {
    /// Writes `count` pages, and moves past them.
    ///
    /// # Safety
    /// As for [`Self::write`]. The stretch has room for them, and the run has more than that.
    #[inline(always)]
    unsafe fn write_pages<const CONNECTED: bool>(
        self,
        mut at: Stretch,
        count: usize,
        run: &mut impl SendRun,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            for _ in 0..count {
                at = at.after(self.write::<CONNECTED>(at, run).blocks());
                assert_unchecked(run.advance());
            }
        }
    }

    /// Writes any request's WQE.
    ///
    /// # Safety
    /// As for [`SendRing::write`], and `at` is that ring's next place.
    #[inline(always)]
    unsafe fn write<const CONNECTED: bool>(
        self,
        at: impl Place,
        request: &impl SendRequest,
    ) -> Written {
        let (opcode, mut segments) = (request.opcode(), 1);
        let (remote, operands) = (|| wqe::remote(request.remote()), || request.operands());
        let has_imm = matches!(opcode, Opcode::SendImm | Opcode::WriteImm);
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        let flags =
            flag(request.is_signalled(), wqe::SIGNALLED) | flag(request.is_fenced(), wqe::FENCE);
        // SAFETY: the caller's promise.
        let control = unsafe {
            if !CONNECTED {
                at.put(&mut segments, self.addressing.vector(&request.peer().words));
            }
            match opcode {
                Opcode::Send | Opcode::SendImm => {}
                Opcode::Write | Opcode::WriteImm | Opcode::Read => {
                    at.put(&mut segments, [remote()])
                }
                Opcode::CompareSwap => {
                    at.put(&mut segments, [remote(), wqe::atomic(operands()[1], operands()[0])])
                }
                Opcode::FetchAdd => {
                    at.put(&mut segments, [remote(), wqe::atomic(operands()[0], 0)])
                }
            }
            match request.payload() {
                Payload::Empty(_) => {}
                Payload::One(sge) => at.put(&mut segments, [wqe::data(&sge)]),
                Payload::List(sges) => at.put_list(&mut segments, sges),
                Payload::Inline(bytes) => at.put_inline(&mut segments, bytes),
            }
            let imm = if has_imm { request.imm() } else { 0 };
            let control = wqe::control(self.number, opcode, segments, flags, imm);
            at.put_control(control);
            control
        };
        let inline = matches!(request.payload(), Payload::Inline(_));
        Written { first_word: control[0], segments, inline }
    }
}
