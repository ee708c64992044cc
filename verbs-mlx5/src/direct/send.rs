//! Posting to a send queue.

use std::ptr;

use verbs_core::provider::{Doorbell, FastPath, Opcode, Payload, Staged};
use verbs_core::raw::Sge;

use super::address::{self, Addressing};
use super::barrier;
use super::cursor::Cursor;
use super::register::Register;
use super::wqe::{self, BLOCK, SEGMENT, SIGNALLED, Segment};
use crate::QpRings;

/// A send queue. libmlx5 sized it for the queue pair's depth in WQEs of the largest size, and the
/// worker keeps to the depth and to the limits on a request, so no WQE in flight is overwritten.
///
/// The `unsafe` methods all need what [`post`](Self::post) does.
pub(super) struct SendRing {
    next: Cursor,
    /// The id of the request that starts at each block.
    ids: Box<[u64]>,
    record: *mut u32,
    /// By opcode, the first word of a one-SGE write's or read's control segment.
    headings: [u64; Opcode::ALL.len()],
    qp_num: u32,
    addressing: Option<Addressing>,
}

impl Default for SendRing {
    /// That of a queue that cannot send.
    fn default() -> Self {
        Self {
            next: Cursor::new(ptr::null_mut(), 1),
            ids: Box::new([0]),
            record: ptr::null_mut(),
            headings: Default::default(),
            qp_num: 0,
            addressing: None,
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
    /// A write or a read of one SGE.
    const ONE_SGE: Self = Self { segments: 3, inline: false };

    #[inline(always)]
    fn blocks(self) -> u32 {
        u32::from(self.segments).div_ceil((BLOCK / SEGMENT) as u32)
    }
}

impl SendRing {
    pub(super) fn new(rings: &QpRings, addressing: Option<Addressing>) -> Self {
        let (blocks, qp_num) = (rings.send.entries.max(1), rings.qp_num);
        let heading = |opcode| wqe::control(qp_num, opcode, Written::ONE_SGE.segments, 0, 0)[0];
        Self {
            next: Cursor::new(rings.send.start, blocks),
            ids: vec![0; blocks as usize].into(),
            record: rings.doorbell_record.wrapping_add(1),
            headings: Opcode::ALL.map(heading),
            qp_num,
            addressing,
        }
    }

    /// The id of the request whose completion has the counter that is in the upper half of `word`.
    #[inline(always)]
    pub(super) fn id(&self, word: u32) -> u64 {
        // SAFETY: there is an id for each block.
        unsafe { self.ids.as_ptr().byte_add(self.next.id_offset_of(word)).read() }
    }

    /// # Safety
    /// The queue pair is alive and can send, the requests are for it, and `register` is its own.
    /// `CONNECTED` is what its transport is.
    #[inline(always)]
    pub(super) unsafe fn post<const CONNECTED: bool>(
        &mut self,
        requests: Doorbell<'_>,
        register: &mut Register,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match requests.is_single() {
                true => self.post_last::<CONNECTED>(requests.last(), true, register),
                false => self.post_many::<CONNECTED>(requests, register),
            }
        }
    }

    #[inline(never)]
    unsafe fn post_many<const CONNECTED: bool>(
        &mut self,
        mut requests: Doorbell<'_>,
        register: &mut Register,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            while let Some(rest) = requests.rest() {
                let request = requests.first();
                requests = if CONNECTED && request.fast_sge(FastPath::WRITE).is_some() {
                    self.write_all::<false>(requests)
                } else if CONNECTED && request.fast_sge(FastPath::READ).is_some() {
                    self.write_all::<true>(requests)
                } else {
                    let blocks = self.write::<CONNECTED>(request, 0).blocks();
                    self.next.move_to(self.next.after(blocks));
                    rest
                };
            }
            self.post_last::<CONNECTED>(requests.last(), false, register);
        }
    }

    /// Writes the one-SGE writes, or reads, that come first, short of the last, and returns the rest.
    #[inline(never)]
    unsafe fn write_all<'a, const READS: bool>(
        &mut self,
        mut requests: Doorbell<'a>,
    ) -> Doorbell<'a> {
        let (opcode, kind) =
            if READS { (Opcode::Read, FastPath::READ) } else { (Opcode::Write, FastPath::WRITE) };
        let (mut at, ids) = (self.next, self.ids.as_mut_ptr());
        let control = [self.headings[opcode as usize], 0];
        while !requests.is_single()
            && let Some(sge) = requests.first().fast_sge(kind)
        {
            // SAFETY: the caller's promise.
            unsafe {
                keep_id(at, ids, requests.first());
                write_one_sge(at, control, requests.first(), sge);
            }
            (at, requests) = (at.after(1), requests.rest().unwrap_or(requests));
        }
        self.next.move_to(at);
        requests
    }

    /// Writes the signalled request, and rings.
    #[inline(always)]
    unsafe fn post_last<const CONNECTED: bool>(
        &mut self,
        request: Staged<'_>,
        alone: bool,
        register: &mut Register,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(sge) =
                request.fast_sge(FastPath::WRITE | FastPath::READ).filter(|_| CONNECTED)
            else {
                return self.post_last_any::<CONNECTED>(request, alone, register);
            };
            let at = self.next;
            keep_id(at, self.ids.as_mut_ptr(), request);
            let heading = self.headings[request.opcode() as usize];
            let control = [heading, wqe::control(0, Opcode::Write, 0, SIGNALLED, 0)[1]];
            write_one_sge(at, control, request, sge);
            self.ring(at, Written::ONE_SGE, alone, register);
        }
    }

    #[inline(never)]
    unsafe fn post_last_any<const CONNECTED: bool>(
        &mut self,
        request: Staged<'_>,
        alone: bool,
        register: &mut Register,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let written = self.write::<CONNECTED>(request, SIGNALLED);
            self.ring(self.next, written, alone, register);
        }
    }

    /// Announces everything up to the WQE at `last`.
    #[inline(always)]
    unsafe fn ring(
        &mut self,
        last: Cursor,
        written: Written,
        alone: bool,
        register: &mut Register,
    ) {
        let (record, next) = (self.record, last.after(written.blocks()));
        self.next.move_to(next);
        barrier::to_device();
        // SAFETY: the caller's promise.
        unsafe {
            record.write_volatile(next.counter().to_be());
            if alone && register.takes(written.segments, written.inline) {
                register.copy(
                    (0..written.blocks()).map(|index| last.after(index).block().cast_const()),
                );
            } else {
                register.ring(last.block());
            }
        }
    }

    /// Writes the next WQE, with fast paths for a send that takes one block.
    #[inline(always)]
    unsafe fn write<const CONNECTED: bool>(&mut self, request: Staged<'_>, flags: u8) -> Written {
        let at = self.next;
        let fits = |bytes: &&[u8]| CONNECTED && bytes.len() <= BLOCK - SEGMENT - 4;
        // SAFETY: the caller's promise.
        unsafe {
            keep_id(at, self.ids.as_mut_ptr(), request);
            if let Some(sge) = request.fast_sge(FastPath::SEND).filter(|_| CONNECTED) {
                at.put_control(wqe::control(self.qp_num, Opcode::Send, 2, flags, 0));
                at.put(1, wqe::data(sge));
                Written { segments: 2, inline: false }
            } else if let Some(bytes) = request.fast_inline_send().filter(fits) {
                let segments = 1 + wqe::inline_segments(bytes);
                at.put_control(wqe::control(self.qp_num, Opcode::Send, segments, flags, 0));
                at.put_unwrapped_inline(1, wqe::inline(bytes), bytes);
                Written { segments, inline: true }
            } else {
                self.write_any(request, flags)
            }
        }
    }

    #[inline(never)]
    unsafe fn write_any(&self, request: Staged<'_>, flags: u8) -> Written {
        let (at, opcode, mut segments) = (self.next, request.opcode(), 1);
        let mut add = |segment| {
            // SAFETY: the caller's promise.
            unsafe { at.put(segments, segment) };
            segments += 1;
        };
        if let Some(addressing) = self.addressing {
            // SAFETY: the request's slot, or its queue pair, holds the address handle.
            let vector = unsafe { address::vector(addressing, request.destination()) };
            vector.into_iter().for_each(&mut add);
        }
        let (remote, [operand, swap]) = (wqe::remote(request.remote()), request.operands());
        match opcode {
            Opcode::Send | Opcode::SendImm => {}
            Opcode::Write | Opcode::WriteImm | Opcode::Read => add(remote),
            Opcode::CompareSwap => {
                [remote, wqe::atomic(swap, operand)].into_iter().for_each(&mut add)
            }
            Opcode::FetchAdd => [remote, wqe::atomic(operand, 0)].into_iter().for_each(&mut add),
        }
        match request.payload() {
            Payload::One(sge) if sge.is_empty() => {}
            Payload::One(sge) => add(wqe::data(sge)),
            Payload::List(sges) => sges.iter().map(wqe::data).for_each(add),
            Payload::Inline(bytes) => {
                // SAFETY: the caller's promise.
                unsafe { at.put_inline(segments, bytes) };
                segments += wqe::inline_segments(bytes);
            }
        }
        let has_imm = matches!(opcode, Opcode::SendImm | Opcode::WriteImm);
        let imm = if has_imm { request.imm() } else { 0 };
        let flags = if request.is_fenced() { flags | wqe::FENCE } else { flags };
        // SAFETY: the caller's promise.
        unsafe { at.put_control(wqe::control(self.qp_num, opcode, segments, flags, imm)) };
        Written { segments, inline: matches!(request.payload(), Payload::Inline(_)) }
    }
}

/// # Safety
/// `at` and `ids` are of one ring, which has an id for each block.
#[inline(always)]
unsafe fn keep_id(at: Cursor, ids: *mut u64, request: Staged<'_>) {
    // SAFETY: the caller's promise.
    unsafe { ids.byte_add(at.id_offset()).write(request.wr_id()) }
}

/// Writes a write or a read [of one SGE](Written::ONE_SGE) on a connected transport.
///
/// # Safety
/// As for [`SendRing::post`], and `at` is that ring's.
#[inline(always)]
unsafe fn write_one_sge(at: Cursor, control: Segment, request: Staged<'_>, sge: &Sge) {
    // SAFETY: the caller's promise.
    unsafe {
        at.put_control(control);
        at.put(1, wqe::remote(request.remote()));
        at.put(2, wqe::data(sge));
    }
}
