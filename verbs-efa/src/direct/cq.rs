//! Reading the completion ring, and the CQ's doorbell.

use std::sync::atomic::{AtomicU32, Ordering};

use verbs_core::Cq;
use verbs_core::provider::cold;
use verbs_core::sys::ibv_cq;

use super::barrier;
use super::counter::Counter;
use super::cqe::{Cqe, PHASE};
use crate::Ring;

// The fields of the doorbell, beside the consumer's count in its low 16 bits.
const CMD_SN_SHIFT: u32 = 29;
const CMD_SN: u32 = 3;
const ARM: u32 = 1 << 31;

/// The consumer's side of a live CQ, which nothing else polls or arms.
pub(super) struct CqReader {
    next: *const Cqe,
    first: *const Cqe,
    end: *const Cqe,
    /// The phase bit that the device writes on this lap of the ring.
    phase: u8,
    consumed: Counter<Cqe>,
    /// [`ARM`] if the next write to the doorbell must arm again, or else 0.
    rearm: u32,
    /// Null if the CQ has none.
    doorbell: *mut u32,
    raw: *mut ibv_cq,
}

impl CqReader {
    /// `None` if the ring is not of a known kind.
    ///
    /// # Safety
    /// `ring` is that of `cq`, which has no sub-CQs, has had no completion, outlives the result, and is
    /// polled and armed by nothing else.
    pub(super) unsafe fn new(cq: &Cq, ring: &Ring) -> Option<Self> {
        let first = ring.start?.as_ptr().cast_const().cast::<Cqe>();
        (ring.stride as usize == size_of::<Cqe>() && first.is_aligned()).then(|| Self {
            next: first,
            first,
            end: first.wrapping_add(ring.entries as usize),
            phase: PHASE,
            consumed: Counter::new(first),
            rearm: 0,
            doorbell: ring.doorbell.map_or(std::ptr::null_mut(), |doorbell| doorbell.as_ptr()),
            raw: cq.as_raw().cast(),
        })
    }

    /// Whether the device has written the next completion, and its flags under `mask` are `flags`.
    #[inline(always)]
    fn has(&self, mask: u8, flags: u8) -> bool {
        // SAFETY: `next` is within the ring. The device may be writing the byte.
        let found = unsafe { (&raw const (*self.next).flags).read_volatile() };
        (found ^ self.phase) & (mask | PHASE) == flags
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        !self.has(0, 0)
    }

    /// The next completion, if it has been written and its flags under `mask` are `flags`.
    ///
    /// # Safety
    /// The result is not used once the worker may have posted another request, which could come round
    /// to the same entry.
    #[inline(always)]
    pub(super) unsafe fn peek<'a>(&self, (mask, flags): (u8, u8)) -> Option<&'a Cqe> {
        let entry = self.next;
        if !self.has(mask, flags) {
            return None;
        }
        barrier::from_device();
        // SAFETY: the phase bit says that the device has finished the entry, and the caller's promise
        // that it does not write it again.
        Some(unsafe { &*entry })
    }

    /// Takes what [`peek`](Self::peek) gives, if that is `wanted`.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(super) unsafe fn take_if<'a>(
        &mut self,
        flags: (u8, u8),
        wanted: impl FnOnce(&Cqe) -> bool,
    ) -> Option<&'a Cqe> {
        let entry = self.next;
        // SAFETY: the caller's promise.
        let cqe = unsafe { self.peek(flags) }.filter(|cqe| wanted(cqe))?;
        self.move_to(entry.wrapping_add(1));
        Some(cqe)
    }

    /// Takes up to `most` completions of this lap for as long as they have `flags` and `accept` returns
    /// whether to go on, and returns how many.
    ///
    /// # Safety
    /// [`peek`](Self::peek) has given the next completion, which has `flags`, and `accept` posts nothing.
    #[inline(always)]
    pub(super) unsafe fn take_run(
        &mut self,
        flags: u8,
        most: usize,
        mut accept: impl FnMut(&Cqe) -> Option<bool>,
    ) -> usize {
        let first = self.next;
        let end = first.wrapping_add(most).min(self.end);
        let mut entry = first;
        // SAFETY: each entry before `end` is within the ring. Its flags have this lap's phase bit, which
        // says that the device has finished it, and are read before the barrier, and the rest after it.
        unsafe {
            while entry != end
                && let Some(goes_on) = accept(&*entry)
            {
                entry = entry.add(1);
                if !goes_on || entry == end || (&raw const (*entry).flags).read_volatile() != flags
                {
                    break;
                }
                barrier::from_device();
            }
        }
        self.move_to(entry);
        (entry.addr() - first.addr()) / size_of::<Cqe>()
    }

    /// Moves on to `next`, which may be the ring's end.
    #[inline(always)]
    fn move_to(&mut self, next: *const Cqe) {
        self.next = next;
        if next == self.end {
            cold();
            self.consumed.wrap(self.first, self.end);
            (self.next, self.phase) = (self.first, self.phase ^ PHASE);
        }
    }

    /// Tells the device how far the ring has been read.
    #[inline(always)]
    pub(super) fn report_progress(&mut self) {
        let rearm = std::mem::take(&mut self.rearm);
        self.ring_doorbell(rearm);
    }

    /// Asks for an event. If completions are waiting, the worker is about to read them, and may then
    /// sleep. The write that reports them arms again, so that it cannot be taken to undo this one.
    pub(super) fn arm(&mut self) {
        self.ring_doorbell(ARM);
        self.rearm = if self.is_empty() { 0 } else { ARM };
    }

    /// Each write carries the count of the events that have been read. libefa keeps that count to
    /// itself, but each event is acknowledged as it is read, and libibverbs counts those.
    #[inline(always)]
    fn ring_doorbell(&mut self, arm: u32) {
        if self.doorbell.is_null() {
            return;
        }
        // SAFETY: the CQ is live, and libibverbs changes the aligned count with one store.
        let events = unsafe { AtomicU32::from_ptr(&raw mut (*self.raw).comp_events_completed) };
        let cmd_sn = events.load(Ordering::Relaxed) & CMD_SN;
        let value = arm | cmd_sn << CMD_SN_SHIFT | u32::from(self.consumed.at(self.next));
        // The CPU does not move the store ahead of the completions' loads, and now the compiler cannot.
        barrier::to_device();
        // SAFETY: the doorbell is the live CQ's.
        unsafe { self.doorbell.write_volatile(value) };
    }
}
