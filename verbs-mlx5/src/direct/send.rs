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
    /// Blocks posted, modulo 65536.
    posted: u16,
    /// The [headings](wqe::heading) of a write, a read and a send of one piece.
    headings: [u64; 3],
    record: *mut u32,
    qp_num: u32,
    addressing: Option<Addressing>,
}

impl Default for SendRing {
    /// That of a queue that cannot send.
    fn default() -> Self {
        let (start, record, ids) = (ptr::null_mut(), ptr::null_mut(), Box::new([0]));
        Self {
            start,
            ids,
            mask: 0,
            posted: 0,
            headings: [0; 3],
            record,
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
    #[inline(always)]
    fn blocks(self) -> u16 {
        u16::from(self.segments).div_ceil((BLOCK / SEGMENT) as u16)
    }
}

impl SendRing {
    pub(super) fn new(rings: &QpRings, addressing: Option<Addressing>) -> Self {
        let (blocks, qp_num) = (rings.send.entries.max(1), rings.qp_num);
        Self {
            start: rings.send.start,
            ids: vec![0; blocks as usize].into(),
            mask: blocks - 1,
            posted: 0,
            headings: [(WRITE, 3), (READ, 3), (SEND, 2)]
                .map(|(verb, segments)| wqe::heading(qp_num, verb, segments)),
            record: rings.doorbell_record.wrapping_add(1),
            qp_num,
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
    /// `CONNECTED` is what its transport is. The other `unsafe` functions here need the same.
    #[inline(always)]
    pub(super) unsafe fn post<const CONNECTED: bool>(
        &mut self,
        requests: Doorbell<'_>,
        register: &mut Register,
    ) {
        let cursor = self.cursor();
        // SAFETY: the caller's promise.
        unsafe {
            if CONNECTED
                && requests.is_single()
                && let Some(written) = cursor.plain(self, requests.last(), wqe::SIGNALLED)
            {
                self.ring(cursor, written, true, register);
            } else {
                self.post_any::<CONNECTED>(requests, register);
            }
        }
    }

    #[inline(never)]
    unsafe fn post_any<const CONNECTED: bool>(
        &mut self,
        requests: Doorbell<'_>,
        register: &mut Register,
    ) {
        let mut cursor = self.cursor();
        // SAFETY: the caller's promise.
        unsafe {
            requests.each_but_last(
                #[inline(always)]
                |request| {
                    let blocks = if CONNECTED && cursor.plain(self, request, 0).is_some() {
                        1
                    } else {
                        self.write_any(cursor.counter, request, 0).blocks()
                    };
                    cursor.counter = cursor.counter.wrapping_add(blocks);
                },
            );
            let (last, flags) = (requests.last(), wqe::SIGNALLED);
            let plain = if CONNECTED { cursor.plain(self, last, flags) } else { None };
            let written = plain.unwrap_or_else(|| self.write_any(cursor.counter, last, flags));
            self.ring(cursor, written, requests.is_single(), register);
        }
    }

    #[inline(always)]
    fn cursor(&mut self) -> Cursor {
        Cursor { start: self.start, mask: self.mask, counter: self.posted }
    }

    /// Keeps the id of the request at the cursor.
    #[inline(always)]
    fn keep_id(&mut self, cursor: Cursor, request: Staged<'_>) {
        // SAFETY: there are `mask + 1` ids, and a cursor has this ring's mask.
        unsafe { *self.ids.get_unchecked_mut(cursor.index(0)) = request.wr_id() };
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
        let (record, posted) = (self.record, last.counter.wrapping_add(written.blocks()));
        self.posted = posted;
        barrier::to_device();
        // SAFETY: the caller's promise.
        unsafe {
            record.write_volatile(u32::from(posted).to_be());
            if alone && register.takes(written.segments, written.inline) {
                register.copy((0..written.blocks()).map(|index| last.block(index).cast_const()));
            } else {
                register.ring(last.block(0));
            }
        }
    }

    /// Writes an inline send that fits one block, or else goes on to [`Self::write_slowly`].
    #[inline(never)]
    unsafe fn write_any(&mut self, counter: u16, request: Staged<'_>, flags: u8) -> Written {
        let cursor = Cursor { counter, ..self.cursor() };
        self.keep_id(cursor, request);
        let fits = |bytes: &&[u8]| bytes.len() <= BLOCK - SEGMENT - 4 && self.addressing.is_none();
        // SAFETY: the caller's promise.
        unsafe {
            let Some(bytes) = request.plain_inline_send().filter(fits) else {
                return self.write_slowly(cursor, request, flags);
            };
            let (block, segments) =
                (cursor.block(0), 1 + (4 + bytes.len()).div_ceil(SEGMENT) as u8);
            cursor
                .put(0, wqe::control(wqe::heading(self.qp_num, SEND, segments), counter, flags, 0));
            block
                .add(SEGMENT)
                .cast::<u32>()
                .write_unaligned((bytes.len() as u32 | wqe::INLINE).to_be());
            block.add(SEGMENT + 4).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            Written { segments, inline: true }
        }
    }

    #[inline(never)]
    unsafe fn write_slowly(&self, cursor: Cursor, request: Staged<'_>, flags: u8) -> Written {
        let (verb, mut segments) = (request.opcode(), 1);
        let mut add = |segment| {
            // SAFETY: the caller's promise.
            unsafe { cursor.put(segments, segment) };
            segments += 1;
        };
        if let Some(addressing) = self.addressing {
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
                // SAFETY: the caller's promise.
                segments += unsafe { cursor.put_inline(segments, bytes) };
                inline = true;
            }
        }
        let has_imm =
            matches!(verb, verbs::IBV_WR_SEND_WITH_IMM | verbs::IBV_WR_RDMA_WRITE_WITH_IMM);
        let imm = if has_imm { request.imm() } else { 0 };
        let flags = if request.is_fenced() { flags | wqe::FENCE } else { flags };
        // SAFETY: the caller's promise.
        unsafe {
            cursor.put(
                0,
                wqe::control(wqe::heading(self.qp_num, verb, segments), cursor.counter, flags, imm),
            )
        };
        Written { segments, inline }
    }
}

/// Where a WQE goes. It is a copy, so that a loop can keep it in registers.
#[derive(Clone, Copy)]
struct Cursor {
    start: *mut u8,
    mask: u32,
    counter: u16,
}

impl Cursor {
    /// The place in the ring of one of the WQE's blocks, which can wrap round.
    #[inline(always)]
    fn index(self, block: u16) -> usize {
        (u32::from(self.counter.wrapping_add(block)) & self.mask) as usize
    }

    #[inline(always)]
    fn block(self, block: u16) -> *mut u8 {
        self.start.wrapping_add(self.index(block) * BLOCK)
    }

    /// # Safety
    /// The ring is alive, and the WQE may be that long.
    #[inline(always)]
    unsafe fn put(self, index: u8, segment: Segment) {
        let (block, within) = (index as usize * SEGMENT / BLOCK, index as usize * SEGMENT % BLOCK);
        // SAFETY: the caller's promise.
        unsafe { self.block(block as u16).add(within).cast::<Segment>().write_unaligned(segment) }
    }

    /// Writes a write, read or send of one piece on a connected transport, which takes one block.
    #[inline(always)]
    unsafe fn plain(self, ring: &mut SendRing, request: Staged<'_>, flags: u8) -> Option<Written> {
        let (heading, piece, segments) = if let Some(piece) = request.plain(WRITE) {
            (ring.headings[0], piece, 3)
        } else if let Some(piece) = request.plain(READ) {
            (ring.headings[1], piece, 3)
        } else {
            let piece = request.plain(SEND)?;
            // SAFETY: the caller's promise.
            unsafe {
                self.put(1, wqe::data(piece));
                self.put(0, wqe::control(ring.headings[2], self.counter, flags, 0));
            }
            ring.keep_id(self, request);
            return Some(Written { segments: 2, inline: false });
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.put(0, wqe::control(heading, self.counter, flags, 0));
            self.put(1, wqe::remote(request.remote()));
            self.put(2, wqe::data(piece));
        }
        ring.keep_id(self, request);
        Some(Written { segments, inline: false })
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
