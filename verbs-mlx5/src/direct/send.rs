//! Writing send WQEs.

use std::ptr;

use verbs_core::Transport;
use verbs_core::provider::{Destination, Doorbell, Payload, Staged};
use verbs_core::sys::{
    self as verbs, IBV_WR_RDMA_READ as READ, IBV_WR_RDMA_WRITE as WRITE, IBV_WR_SEND as SEND,
};

use super::barrier;
use super::register::Register;
use super::wqe::{self, BLOCK, SEGMENT, Segment};
use crate::{QpRings, sys};

/// For a transport that is not connected: which it is, and what finds a handle's address vector.
pub(super) type Addressing = (Transport, sys::PFN_mlx5dv_init_obj);

/// A send queue. libmlx5 sized it for the queue pair's depth in WQEs of the largest size, and the
/// worker keeps to the depth and to the limits on a request, so no WQE in flight is overwritten.
pub(super) struct SendRing {
    start: *mut u8,
    /// The id of the request that starts at each block. There are `mask + 1`.
    ids: Box<[u64]>,
    mask: u32,
    /// Blocks posted. The device counts them modulo 65536.
    posted: u32,
    owner: u64,
    record: *mut u32,
    addressing: Option<Addressing>,
}

impl Default for SendRing {
    /// That of a queue that cannot send.
    fn default() -> Self {
        let (start, record, ids) = (ptr::null_mut(), ptr::null_mut(), Box::new([0]));
        Self { start, ids, mask: 0, posted: 0, owner: 0, record, addressing: None }
    }
}

/// A WQE that has been written.
#[derive(Clone, Copy)]
struct Written {
    counter: u32,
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
    pub(super) fn new(rings: &QpRings, addressing: Option<Addressing>) -> Self {
        let blocks = rings.send.entries.max(1);
        Self {
            start: rings.send.start,
            ids: vec![0; blocks as usize].into(),
            mask: blocks - 1,
            posted: 0,
            owner: wqe::owner(rings.qp_num),
            record: rings.doorbell_record.wrapping_add(1),
            addressing,
        }
    }

    /// The id of the request whose completion has this counter.
    #[inline(always)]
    pub(super) fn id(&self, counter: u16) -> u64 {
        // SAFETY: there are `mask + 1` ids.
        unsafe { *self.ids.get_unchecked((u32::from(counter) & self.mask) as usize) }
    }

    /// # Safety
    /// The queue pair is alive and can send, the requests are for it, and `register` is its own.
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, requests: Doorbell<'_>, register: &mut Register) {
        // SAFETY: the caller's promise.
        unsafe {
            if requests.is_single()
                && self.addressing.is_none()
                && let Some(written) = self.cursor().plain(requests.last(), wqe::SIGNALLED)
            {
                self.ring(written, true, register);
            } else {
                self.post_many(requests, register);
            }
        }
    }

    #[inline(never)]
    unsafe fn post_many(&mut self, requests: Doorbell<'_>, register: &mut Register) {
        let (mut cursor, addressing) = (self.cursor(), &self.addressing);
        // SAFETY: the promise of `post`'s caller.
        unsafe {
            if addressing.is_none() {
                requests.each_but_last(
                    #[inline(always)]
                    |request| match cursor.plain(request, 0) {
                        Some(written) => cursor.pass(written),
                        None => cursor.pass(cursor.any(request, 0, &None)),
                    },
                );
            } else {
                requests.each_but_last(|request| cursor.pass(cursor.any(request, 0, addressing)));
            }
            let (last, flags) = (requests.last(), wqe::SIGNALLED);
            let plain = if addressing.is_none() { cursor.plain(last, flags) } else { None };
            let written = plain.unwrap_or_else(|| cursor.any(last, flags, addressing));
            self.ring(written, requests.is_single(), register);
        }
    }

    #[inline(always)]
    fn cursor(&mut self) -> Cursor {
        let Self { start, mask, owner, posted: counter, .. } = *self;
        Cursor { start, ids: self.ids.as_mut_ptr(), mask, owner, counter }
    }

    /// Announces everything up to `last`.
    #[inline(always)]
    unsafe fn ring(&mut self, last: Written, alone: bool, register: &mut Register) {
        let (cursor, record) = (Cursor { counter: last.counter, ..self.cursor() }, self.record);
        let posted = last.counter.wrapping_add(last.blocks());
        self.posted = posted;
        barrier::to_device();
        // SAFETY: the promise of `post`'s caller.
        unsafe {
            record.write_volatile((posted & 0xffff).to_be());
            if alone && register.takes(last.segments, last.inline) {
                register.copy((0..last.blocks()).map(|index| cursor.block(index).cast_const()));
            } else {
                register.ring(cursor.block(0));
            }
        }
    }
}

/// Where the next WQE goes. It is a copy, so that a loop can keep it in registers.
#[derive(Clone, Copy)]
struct Cursor {
    start: *mut u8,
    ids: *mut u64,
    mask: u32,
    owner: u64,
    counter: u32,
}

impl Cursor {
    #[inline(always)]
    fn pass(&mut self, written: Written) {
        self.counter = self.counter.wrapping_add(written.blocks());
    }

    /// A block of the WQE, which can wrap round the ring.
    #[inline(always)]
    fn block(self, index: u32) -> *mut u8 {
        self.start.wrapping_add((self.counter.wrapping_add(index) & self.mask) as usize * BLOCK)
    }

    /// # Safety
    /// The ring is alive, and the WQE may be that long.
    #[inline(always)]
    unsafe fn put(self, index: u8, segment: Segment) {
        let (block, within) = (index as usize * SEGMENT / BLOCK, index as usize * SEGMENT % BLOCK);
        // SAFETY: the caller's promise.
        unsafe { self.block(block as u32).add(within).cast::<Segment>().write_unaligned(segment) }
    }

    /// Writes the control segment, and keeps the request's id.
    #[inline(always)]
    unsafe fn finish(
        self,
        request: Staged<'_>,
        verb: u32,
        segments: u8,
        flags: u8,
        imm: u32,
    ) -> Written {
        let (counter, opcode) = (self.counter, wqe::opcode(verb));
        // SAFETY: as for `put`, and there are `mask + 1` ids.
        unsafe {
            self.put(0, wqe::control(self.owner, counter as u16, opcode, segments, flags, imm));
            self.ids.add((counter & self.mask) as usize).write(request.wr_id());
        }
        Written { counter, segments, inline: false }
    }

    /// Writes a write, read or send of one piece on a connected transport, which takes one block.
    #[inline(always)]
    unsafe fn plain(self, request: Staged<'_>, flags: u8) -> Option<Written> {
        let plain = |verb| request.plain(verb).filter(|piece| !piece.is_empty());
        // SAFETY: the promise of `post`'s caller.
        unsafe {
            if let Some(piece) = plain(WRITE) {
                self.put(1, wqe::remote(request.remote()));
                self.put(2, wqe::data(piece));
                Some(self.finish(request, WRITE, 3, flags, 0))
            } else if let Some(piece) = plain(READ) {
                self.put(1, wqe::remote(request.remote()));
                self.put(2, wqe::data(piece));
                Some(self.finish(request, READ, 3, flags, 0))
            } else if let Some(piece) = plain(SEND) {
                self.put(1, wqe::data(piece));
                Some(self.finish(request, SEND, 2, flags, 0))
            } else {
                None
            }
        }
    }

    /// Writes any request.
    #[inline(never)]
    unsafe fn any(
        self,
        request: Staged<'_>,
        flags: u8,
        addressing: &Option<Addressing>,
    ) -> Written {
        let (verb, mut segments) = (request.opcode(), 1);
        let mut add = |segment| {
            // SAFETY: the promise of `post`'s caller.
            unsafe { self.put(segments, segment) };
            segments += 1;
        };
        if let Some(addressing) = *addressing {
            // SAFETY: the request's slot, or its queue pair, holds the address handle.
            unsafe { address(addressing, request.destination()) }.into_iter().for_each(&mut add);
        }
        if !matches!(verb, SEND | verbs::IBV_WR_SEND_WITH_IMM) {
            add(wqe::remote(request.remote()));
        }
        match (verb, request.operands()) {
            (verbs::IBV_WR_ATOMIC_CMP_AND_SWP, [compare, swap]) => add(wqe::atomic(swap, compare)),
            (verbs::IBV_WR_ATOMIC_FETCH_AND_ADD, [amount, _]) => add(wqe::atomic(amount, 0)),
            _ => {}
        }
        let mut inline = false;
        match request.payload() {
            Payload::One(piece) if piece.is_empty() => {}
            Payload::One(piece) => add(wqe::data(piece)),
            Payload::List(pieces) => pieces.iter().map(wqe::data).for_each(add),
            Payload::Inline(bytes) => {
                // SAFETY: the promise of `post`'s caller.
                segments += unsafe { self.put_inline(segments, bytes) };
                inline = true;
            }
        }
        let has_imm =
            matches!(verb, verbs::IBV_WR_SEND_WITH_IMM | verbs::IBV_WR_RDMA_WRITE_WITH_IMM);
        let imm = if has_imm { request.imm() } else { 0 };
        let flags = if request.is_fenced() { flags | wqe::FENCE } else { flags };
        // SAFETY: the promise of `post`'s caller.
        Written { inline, ..unsafe { self.finish(request, verb, segments, flags, imm) } }
    }

    /// Writes a length and `bytes` from the segment `index` on, and returns how many that takes.
    #[inline(always)]
    unsafe fn put_inline(self, index: u8, bytes: &[u8]) -> u8 {
        let size = (self.mask as usize + 1) * BLOCK;
        let at = (self.counter as usize * BLOCK + index as usize * SEGMENT) & (size - 1);
        // SAFETY: as for `put`. What does not fit before the ring's end goes to its start.
        unsafe {
            self.start
                .add(at)
                .cast::<u32>()
                .write_unaligned((bytes.len() as u32 | wqe::INLINE).to_be());
            let (first, rest) = bytes.split_at(bytes.len().min(size - at - 4));
            self.start.add(at + 4).copy_from_nonoverlapping(first.as_ptr(), first.len());
            if !rest.is_empty() {
                self.start.copy_from_nonoverlapping(rest.as_ptr(), rest.len());
            }
        }
        (4 + bytes.len()).div_ceil(SEGMENT) as u8
    }
}

/// The address handle's vector, with the peer's number and key.
///
/// # Safety
/// The handle is a live one of an mlx5 device.
unsafe fn address((transport, init_obj): Addressing, to: &Destination) -> [Segment; 3] {
    let (mut object, mut out) = (sys::mlx5dv_obj::default(), sys::mlx5dv_ah::default());
    (object.ah.in_, object.ah.out) = (to.ah, &raw mut out);
    // SAFETY: the caller's promise. The vector lies in the handle, and is plain data of 48 bytes.
    unsafe {
        let found = init_obj(&mut object, sys::MLX5DV_OBJ_AH.into()) == 0;
        // That cannot fail for an mlx5 handle. If it did, the request would reach nobody.
        let mut vector = if found { out.av.read() } else { sys::mlx5_wqe_av::default() };
        let number = (to.qp_num | wqe::LONG_ADDRESS).to_be();
        if transport == Transport::Dci {
            (vector.dqp_dct, vector.key.dc_key) = (vector.dqp_dct | number, to.key.to_be());
        } else {
            (vector.dqp_dct, vector.key.qkey.qkey) = (number, (to.key as u32).to_be());
        }
        std::mem::transmute(vector)
    }
}
