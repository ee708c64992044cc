//! Posting to a send queue.
//!
//! Its ring is the device's own memory, mapped write-combining and for writing only. So an entry is
//! made in registers and stored once, whole and in ascending order, and is never read or patched.

use std::slice;

use verbs_core::provider::{Opcode, Payload, SendRequest, SendRun, cold};
use verbs_core::raw::Sge;

use super::barrier;
use super::ids::Ids;
use super::layout::Layout;
use super::wqe::{self, Meta, NARROW, PHASE, WIDE};

/// A send queue. The device takes entries in order, and the worker keeps to the depth, so no entry
/// that the device has yet to take is overwritten.
///
/// The `unsafe` methods need the queue pair to be alive, the requests to be checked and counted for
/// it, and the calls to come in the order of [`DataPath::start`](verbs_core::provider::DataPath::start).
pub(super) struct SendRing {
    place: Place,
    /// The count of entries at which the doorbell must be rung, because `max_batch` are waiting.
    batch_end: u16,
    layout: Layout,
    /// `None` if an entry has room for the whole `wr_id`.
    pub(super) ids: Option<Ids>,
}

/// Where the next entry goes. It is `Copy`, so that a loop can keep it in registers.
#[derive(Clone, Copy)]
struct Place {
    entry: *mut u64,
    /// That of the entries on this lap of the ring.
    phase: u64,
    /// The entries before it, which is what a doorbell announces.
    count: u16,
}

impl SendRing {
    pub(super) fn new(layout: Layout, ids: Option<Ids>) -> Self {
        let place = Place { entry: layout.start.cast(), phase: 0, count: 0 };
        Self { place, batch_end: 0, layout, ids }
    }

    /// Starts a batch of entries.
    #[inline(always)]
    pub(super) fn start(&mut self) {
        self.batch_end = self.place.count.wrapping_add(self.layout.max_batch);
        barrier::write_combining();
    }

    /// Writes requests that are not the last, and rings whenever `max_batch` are waiting.
    #[inline(always)]
    pub(super) unsafe fn write(&mut self, run: &mut impl SendRun) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.ids.is_none() && self.layout.stride == NARROW {
                true => self.write_each::<true>(run),
                false => self.write_each::<false>(run),
            }
        }
    }

    #[inline(always)]
    unsafe fn write_each<const PLAIN: bool>(&mut self, run: &mut impl SendRun) {
        let mut place = self.place;
        // SAFETY: the caller's promise, and the run is not read once it has ended.
        unsafe {
            loop {
                place = self.put::<PLAIN>(place, run);
                if place.count == self.batch_end {
                    self.split_batch(place.count);
                }
                if !run.advance() {
                    break;
                }
            }
        }
        self.place = place;
    }

    #[cold]
    #[inline(always)]
    unsafe fn split_batch(&mut self, count: u16) {
        // SAFETY: the caller's promise.
        unsafe { self.ring_doorbell(count) };
        self.batch_end = count.wrapping_add(self.layout.max_batch);
        barrier::write_combining();
    }

    /// Writes the last request, and rings. If it is `alone`, no batch has been started.
    #[inline(always)]
    pub(super) unsafe fn finish(&mut self, last: &impl SendRequest, alone: bool) {
        if alone {
            barrier::write_combining();
        }
        // SAFETY: the caller's promise. `write` has left room in the batch.
        unsafe {
            self.place = self.put::<false>(self.place, last);
            self.ring_doorbell(self.place.count);
        }
    }

    #[inline(always)]
    unsafe fn ring_doorbell(&mut self, count: u16) {
        barrier::write_combining();
        // SAFETY: the doorbell is that of the live queue pair.
        unsafe { self.layout.doorbell.write_volatile(count.into()) };
    }

    /// Writes any request at `place`, and returns the place after it. `PLAIN` says that entries are known
    /// to be narrow and to hold the whole `wr_id`, which saves 7 instructions for each page.
    #[inline(always)]
    unsafe fn put<const PLAIN: bool>(&mut self, place: Place, request: &impl SendRequest) -> Place {
        let (opcode, wr_id) = (request.opcode(), request.wr_id());
        let id =
            self.ids.as_mut().filter(|_| !PLAIN).map_or(wr_id, |ids| ids.open().take(wr_id).into());
        let meta = Meta::of_peer(&request.peer().words).operation(opcode, request.imm());
        let is_send = matches!(opcode, Opcode::Send | Opcode::SendImm);
        let payload = request.payload();
        let sges = match &payload {
            Payload::Inline(bytes) => {
                let data = wqe::inline_data(bytes);
                let remote = wqe::remote_mem(bytes.len() as u32, request.remote());
                let word = |index: usize| match is_send {
                    true => data.get(index).copied().unwrap_or(0),
                    false if index < remote.len() => remote[index],
                    false => data[index - remote.len()],
                };
                // SAFETY: the caller's promise.
                return unsafe { self.store::<PLAIN>(place, meta.inline(bytes.len()), id, word) };
            }
            Payload::One(sge) | Payload::Empty(sge) => slice::from_ref(sge),
            Payload::List(sges) => sges,
        };
        let local = |index| sges.get(index).map_or([0; 2], wqe::buf_desc);
        let descriptors = match is_send {
            true => [local(0), local(1)],
            false => {
                [wqe::remote_mem(sges.first().map_or(0, Sge::len), request.remote()), local(0)]
            }
        };
        let word = |index| descriptors.as_flattened().get(index).copied().unwrap_or(0);
        // SAFETY: the caller's promise.
        unsafe { self.store::<PLAIN>(place, meta.sges(sges.len()), id, word) }
    }

    /// Stores an entry. `data` gives each word that follows the `efa_io_tx_meta_desc`.
    #[inline(always)]
    unsafe fn store<const PLAIN: bool>(
        &self,
        place: Place,
        meta: Meta,
        id: u64,
        data: impl Fn(usize) -> u64,
    ) -> Place {
        let meta = meta.finish(id, place.phase);
        let store = |index: usize| {
            let word = meta.get(index).copied().unwrap_or_else(|| data(index - meta.len()));
            // SAFETY: the word is within the next entry of the live ring, which has room.
            unsafe { place.entry.add(index).write_volatile(word) }
        };
        (0..NARROW / 8).for_each(store);
        let mut entry = place.entry.wrapping_byte_add(NARROW);
        if !PLAIN && self.layout.stride == WIDE {
            (NARROW / 8..WIDE / 8).for_each(store);
            entry = place.entry.wrapping_byte_add(WIDE);
        }
        let next = Place { entry, count: place.count.wrapping_add(1), ..place };
        if entry != self.layout.end.cast() {
            return next;
        }
        cold();
        Place { entry: self.layout.start.cast(), phase: place.phase ^ PHASE, ..next }
    }
}
