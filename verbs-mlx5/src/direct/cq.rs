//! Reading CQEs, and arming the CQ.

use std::ptr::NonNull;

use verbs_core::Cq;
use verbs_core::provider::{CompletionSink, CqCursor, WorkCompletion, cold};
use verbs_core::sys as verbs;

use super::barrier;
use super::cqe::*;
use super::queues::Queues;
use super::recv::RecvRing;
use crate::CqRing;

/// Where in the CQ's device page it is armed.
const ARM_REGISTER: usize = 0x20;

/// The consumer's side of a live CQ, which nothing else polls or arms.
pub(super) struct CqReader {
    place: Place,
    /// The fields of the first CQE, and of the one that would follow the last.
    first: *const u8,
    end: *const u8,
    format: Format,
    /// The owner bit that the device writes on this pass round the ring.
    owner: u8,
    ring: CqRing,
    raw: *mut verbs::ibv_cq,
}

/// Where the consumer is.
#[derive(Clone, Copy)]
struct Place {
    /// The fields of the next CQE.
    next: *const u8,
    consumed: usize,
}

impl CqReader {
    /// # Safety
    /// `ring` is that of `cq`, which has had no completion, outlives the result, and is polled and
    /// armed by nothing else.
    pub(super) unsafe fn new(cq: &Cq, ring: CqRing, timestamps: bool) -> Self {
        let (entries, stride) = (ring.ring.entries, ring.ring.stride as usize);
        let at = |index: u32| {
            ring.ring.start.cast_const().wrapping_add((index as usize + 1) * stride - FIELDS)
        };
        Self {
            place: Place { next: at(0), consumed: 0 },
            owner: 0,
            first: at(0),
            end: at(entries),
            format: Format { stride, timestamps },
            ring,
            raw: cq.as_raw().cast(),
        }
    }

    #[inline(always)]
    pub(super) fn visit<'a>(&'a mut self, queues: &'a mut Queues) -> Visit<'a> {
        Visit { place: self.place, has_moved: false, reader: self, queues }
    }

    /// The request carries the count of the events that have been read, or the device takes it for a
    /// repeat. libmlx5 keeps that count to itself, but each event is acknowledged as it is read, and
    /// libibverbs counts those.
    pub(super) fn arm(&mut self) {
        // SAFETY: the CQ is live, and its mutex guards the count.
        let events = unsafe {
            let mutex = (&raw mut (*self.raw).mutex).cast();
            libc::pthread_mutex_lock(mutex);
            let events = (*self.raw).comp_events_completed;
            libc::pthread_mutex_unlock(mutex);
            events
        };
        let request = (events & 3) << 28 | self.place.consumed as u32 & LOW_24;
        let doorbell = u64::from(request) << 32 | u64::from(self.ring.cq_num);
        // SAFETY: the record and the page are the live CQ's. Other CQs share the register, which
        // needs no lock since one store of 8 bytes is one write on the bus.
        unsafe {
            self.ring.doorbell_record.add(1).write_volatile(request.to_be());
            let register = self.ring.uar.byte_add(ARM_REGISTER).cast::<u64>();
            barrier::around_register_write(|| register.write_volatile(doorbell.to_be()));
        }
    }
}

/// One visit to the CQ. The CQEs that it has taken go back to the device when it is dropped.
pub(super) struct Visit<'a> {
    place: Place,
    has_moved: bool,
    reader: &'a mut CqReader,
    queues: &'a mut Queues,
}

impl Visit<'_> {
    #[inline(always)]
    fn last_byte(&self) -> u8 {
        // SAFETY: `next` is within the ring. The device may be writing the byte.
        unsafe { self.place.next.add(LAST).read_volatile() }
    }

    #[inline(always)]
    fn is_written(&self, last: u8) -> bool {
        // With the wrong owner bit, this is above every opcode.
        (last ^ self.reader.owner).rotate_right(1) < UNWRITTEN << 3
    }

    /// Moves past the next CQE, whose last byte says that it is written, and returns it.
    #[inline(always)]
    fn advance(&mut self) -> Cqe {
        barrier::from_device();
        let cqe = Cqe(self.place.next);
        self.move_to(cqe.0.wrapping_add(self.reader.format.stride), 1);
        cqe
    }

    /// Moves past `count` CQEs, which end at `next`.
    #[inline(always)]
    fn move_to(&mut self, mut next: *const u8, count: usize) {
        if next == self.reader.end {
            cold();
            (next, self.reader.owner) = (self.reader.first, self.reader.owner ^ OWNER);
        }
        (self.place, self.has_moved) =
            (Place { next, consumed: self.place.consumed + count }, true);
    }

    /// Where the CQEs end that are like the next in their queue pair and last byte, and so are written too.
    /// There are at most `most`, and they do not wrap. One barrier stands for them all.
    #[inline(always)]
    fn end_of_alike(&self, most: usize) -> *const u8 {
        const COMPARED: u64 = u64::from_ne_bytes([0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0xff]);
        let (first, stride) = (self.place.next, self.reader.format.stride);
        let limit = first.wrapping_add((most * stride).min(self.reader.end.addr() - first.addr()));
        // SAFETY: each CQE before the limit is within the ring, and is aligned. The device may be writing
        // the word, but it writes the last byte last, and one load reads all of it.
        let read =
            |cqe: *const u8| unsafe { cqe.add(QP_NUMBER).cast::<u64>().read_volatile() } & COMPARED;
        let (like, mut end) = (read(first), first.wrapping_add(stride));
        while end != limit && read(end) == like {
            end = end.wrapping_add(stride);
        }
        barrier::from_device();
        end
    }

    /// Gives `sink` the CQEs that come next and are like the first of them in their queue pair and last
    /// byte, and returns how many there were.
    ///
    /// # Safety
    /// As for [`CqCursor::take_receives`]. The next CQE is written and has that last byte, and is a
    /// successful receive's, of `ring`. `SHARED` and `KIND` are true of them.
    #[inline(always)]
    unsafe fn take_alike<const SHARED: bool, const KIND: u8>(
        &mut self,
        (last, ring, most): (u8, NonNull<RecvRing>, usize),
        sink: &mut impl CompletionSink,
    ) -> usize {
        let (first, reader) = (self.place.next, &*self.reader);
        let (mut cqe, stride) = (Cqe(first), reader.format.stride);
        // SAFETY: the caller's promise, and each CQE before `end` is written. The worker destroys an SRQ
        // only when no attached queue pair is on it.
        unsafe {
            let (end, mut ring) = (self.end_of_alike(most), (*ring.as_ptr()).completer::<SHARED>());
            let unusual = loop {
                let wc = Completion::<KIND> {
                    format: &reader.format,
                    cqe,
                    last,
                    wr_id: ring.complete(cqe.counter()),
                };
                cqe = Cqe(cqe.0.wrapping_add(stride));
                if !sink.try_complete(wc) {
                    break Some(wc);
                } else if cqe.0 == end {
                    break None;
                }
            };
            // Out here, the call does not take the loop's registers.
            if let Some(wc) = unusual {
                sink.complete_slowly(wc);
            }
        }
        let count = (cqe.0.addr() - first.addr()) >> stride.trailing_zeros();
        self.move_to(cqe.0, count);
        count
    }

    #[inline(always)]
    fn send_id(&mut self, cqe: Cqe) -> u64 {
        self.queues.send_ring(cqe.key()).map_or(0, |ring| ring.id(cqe.u32(WQE_COUNTER)))
    }

    #[inline(always)]
    fn recv_id(&mut self, cqe: Cqe) -> u64 {
        // SAFETY: the worker destroys an SRQ only when no attached queue pair is on it.
        let complete = |ring: &mut RecvRing| unsafe { ring.complete(cqe.counter()) };
        self.queues.recv_ring(cqe.key()).map_or(0, complete)
    }

    #[inline(always)]
    fn completion<const KIND: u8>(&self, cqe: Cqe, last: u8, wr_id: u64) -> Completion<'_, KIND> {
        Completion { format: &self.reader.format, cqe, last, wr_id }
    }
}

impl CqCursor for Visit<'_> {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        !self.is_written(self.last_byte())
    }

    #[inline(always)]
    fn take_sent(&mut self) -> Option<u64> {
        if self.last_byte() != SENT << 4 | self.reader.owner {
            return None;
        }
        let cqe = self.advance();
        Some(self.send_id(cqe))
    }

    #[inline(always)]
    fn take_received(&mut self) -> Option<impl WorkCompletion> {
        let (last, ignored) =
            (self.last_byte(), SOLICITED | MESSAGE_IN_FIELDS | MESSAGE_IN_FIRST_HALF);
        if last & !ignored != SEND << 4 | self.reader.owner {
            return None;
        }
        let cqe = self.advance();
        let wr_id = self.recv_id(cqe);
        Some(self.completion::<A_SEND>(cqe, last, wr_id))
    }

    #[inline(always)]
    unsafe fn take_receives(&mut self, most: usize, sink: &mut impl CompletionSink) -> usize {
        let last = self.last_byte();
        if last & OWNER != self.reader.owner || !matches!(last >> 4, WRITE_WITH_IMM..=SEND_WITH_IMM)
        {
            return 0;
        }
        barrier::from_device();
        let Some(ring) = self.queues.recv_ring(Cqe(self.place.next).key()) else { return 0 };
        let (is_shared, run) = (ring.is_shared(), (last, NonNull::from(ring), most));
        // SAFETY: the caller's promise, and the checks above.
        unsafe {
            match (is_shared, last & !(OWNER | SOLICITED) == SEND << 4) {
                (false, true) => self.take_alike::<false, A_SEND_IN_BUFFER>(run, sink),
                (true, true) => self.take_alike::<true, A_SEND_IN_BUFFER>(run, sink),
                (false, false) => self.take_alike::<false, A_RECEIVE>(run, sink),
                (true, false) => self.take_alike::<true, A_RECEIVE>(run, sink),
            }
        }
    }

    #[inline(always)]
    fn take(&mut self) -> Option<impl WorkCompletion> {
        let last = self.last_byte();
        if !self.is_written(last) {
            return None;
        }
        let cqe = self.advance();
        let wr_id = match last >> 4 {
            SENT | SEND_FAILED => self.send_id(cqe),
            WRITE_WITH_IMM..=SEND_WITH_INVALIDATE | RECEIVE_FAILED => self.recv_id(cqe),
            _ => 0,
        };
        Some(self.completion::<ANY>(cqe, last, wr_id))
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.has_moved {
            self.reader.place = self.place;
            // The CPU does not move this store ahead of the CQEs' loads, and now the compiler cannot.
            barrier::to_device();
            let (record, count) =
                (self.reader.ring.doorbell_record, self.place.consumed as u32 & LOW_24);
            // SAFETY: the record is the live CQ's.
            unsafe { record.write_volatile(count.to_be()) };
        }
    }
}
