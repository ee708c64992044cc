//! Writing receive WQEs, to a queue pair's ring or an SRQ's list.

use std::ptr;

use verbs_core::raw::Sge;

use super::barrier;
use super::cursor::prefetch_lines;
use super::wqe::{self, SEGMENT, Segment};
use crate::{QpRings, SrqRing};

/// Where an SRQ's WQE keeps the index of the next, in a segment before its SGEs.
const LINK: usize = 2;

/// A receive queue. It has more WQEs than the worker ever has receives outstanding on it, or on a
/// queue pair at least as many.
pub(super) struct RecvRing {
    start: *mut u8,
    stride: u32,
    /// The id of the latest request in each WQE, or 0. There is a power of two of them.
    ids: Box<[u64]>,
    mask: u32,
    record: *mut u32,
    posted: u16,
    /// For an SRQ, whose receives complete in any order: its first and last free WQE.
    free: Option<(u16, u16)>,
}

impl Default for RecvRing {
    /// That of a queue that takes no receives.
    fn default() -> Self {
        Self::new(ptr::null_mut(), 0, 1, ptr::null_mut())
    }
}

impl RecvRing {
    fn new(start: *mut u8, stride: u32, entries: u32, record: *mut u32) -> Self {
        let mask = entries.next_power_of_two() - 1;
        let ids = vec![0; mask as usize + 1].into();
        Self { start, stride, ids, mask, record, posted: 0, free: None }
    }

    pub(super) fn of_qp(rings: &QpRings) -> Self {
        Self::new(rings.recv.start, rings.recv.stride, rings.recv.entries, rings.doorbell_record)
    }

    /// A new SRQ's list runs through its WQEs in order, from the head to the tail.
    pub(super) fn of_srq(ring: &SrqRing) -> Self {
        let free = Some((ring.head as u16, ring.tail as u16));
        Self { free, ..Self::new(ring.start, ring.stride, ring.tail + 1, ring.doorbell_record) }
    }

    /// Starts to fetch what the next receives will write. With many queue pairs that is not in the cache, and
    /// each miss would hold up every store behind it. An SRQ may take its WQEs in another order.
    #[inline(always)]
    pub(super) fn look_ahead(&self) {
        let index = usize::from(self.posted) & self.mask as usize;
        prefetch_lines::<4>(self.start.wrapping_add(index * self.stride as usize));
        prefetch_lines::<3>(self.ids.as_ptr().wrapping_add(index).cast());
    }

    /// Posts receives, each an id and its SGEs.
    ///
    /// # Safety
    /// The queue is alive, and has room for that many receives of that many SGEs.
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, receives: impl Iterator<Item = (u64, impl AsRef<[Sge]>)>) {
        let (start, stride, mut posted) =
            (self.start, self.stride as usize, usize::from(self.posted));
        let (ids, mask) = (self.ids.as_mut_ptr(), self.mask as usize);
        // SAFETY: the caller's promise, and each index is that of a WQE that the device is done with.
        unsafe {
            if let Some((head, _)) = &mut self.free {
                let mut next = *head;
                for (wr_id, sges) in receives {
                    let index = usize::from(next) & mask;
                    let wqe = start.add(index * stride);
                    ids.add(index).write(wr_id);
                    next = u16::from_be(wqe.add(LINK).cast::<u16>().read_unaligned());
                    write_list(wqe.add(SEGMENT), stride - SEGMENT, sges.as_ref());
                    posted += 1;
                }
                *head = next;
            } else {
                for (wr_id, sges) in receives {
                    let index = posted & mask;
                    ids.add(index).write(wr_id);
                    write_list(start.add(index * stride), stride, sges.as_ref());
                    posted += 1;
                }
            }
            self.posted = posted as u16;
            // The device reads the record when a message arrives, so there is no doorbell.
            barrier::to_device();
            self.record.write_volatile(u32::from(self.posted).to_be());
        }
    }

    #[inline(always)]
    pub(super) fn is_shared(&self) -> bool {
        self.free.is_some()
    }

    /// What completes its receives. `SHARED` is [what it is](Self::is_shared).
    #[inline(always)]
    pub(super) fn completer<const SHARED: bool>(&mut self) -> Completer<'_, SHARED> {
        let (ids, mask) = (self.ids.as_mut_ptr(), self.mask as usize);
        Completer { ids, mask, ring: self }
    }

    /// As [`Completer::complete`].
    #[inline(always)]
    pub(super) unsafe fn complete(&mut self, counter: usize) -> u64 {
        // SAFETY: the caller's promise.
        unsafe {
            match self.is_shared() {
                true => self.completer::<true>().complete(counter),
                false => self.completer::<false>().complete(counter),
            }
        }
    }
}

/// What a loop over one queue's completions needs of it, for that to keep in registers.
pub(super) struct Completer<'a, const SHARED: bool> {
    ids: *mut u64,
    mask: usize,
    ring: &'a mut RecvRing,
}

impl<const SHARED: bool> Completer<'_, SHARED> {
    /// Frees the WQE that a completion with this counter names, and returns the id of its latest request.
    /// On an SRQ that is 0 if the WQE is free already.
    ///
    /// # Safety
    /// If this is an SRQ, it is alive.
    #[inline(always)]
    pub(super) unsafe fn complete(&mut self, counter: usize) -> u64 {
        let index = counter & self.mask;
        // SAFETY: the caller's promise, and the mask is that of the ids. The tail is never posted, so the
        // device does not read it.
        unsafe {
            let wr_id = self.ids.add(index).read();
            if SHARED && wr_id != 0 {
                self.ids.add(index).write(0);
                let RecvRing { start, stride, free, .. } = self.ring;
                let tail = std::mem::replace(&mut free.as_mut().unwrap_unchecked().1, index as u16);
                let link = start.add(usize::from(tail) * *stride as usize + LINK);
                link.cast::<u16>().write_unaligned((index as u16).to_be());
            }
            wr_id
        }
    }
}

/// Writes the SGEs that are not empty, and ends the list if it is shorter than its room.
///
/// # Safety
/// There are `room` bytes at `to`, which is enough for the SGEs.
#[inline(always)]
unsafe fn write_list(to: *mut u8, room: usize, sges: &[Sge]) {
    let mut used = 0;
    // SAFETY: the caller's promise.
    let put = |at, sge| unsafe { to.add(at).cast::<Segment>().write_unaligned(wqe::data(sge)) };
    for sge in sges {
        if !sge.is_empty() {
            put(used, sge);
            used += SEGMENT;
        }
    }
    if used < room {
        put(used, &wqe::END_OF_LIST);
    }
}
