//! Posting to a send queue.
//!
//! Its ring is the device's own memory, mapped write-combining and for writing only. So an entry is
//! made in registers and stored once, whole and in ascending order, and is never read or patched.

use verbs_core::provider::{Opcode, Payload};
use verbs_core::raw::Sge;

use super::barrier;
use super::ids::Ids;
use super::layout::Layout;
use super::wqe::{self, Meta, NARROW, PHASE, WIDE};

/// A send queue. The device takes entries in order, and the worker keeps to the depth, so no entry
/// that the device has yet to take is overwritten.
pub(super) struct SendRing {
    next: *mut u64,
    /// That of the entries on this lap of the ring.
    phase: u64,
    layout: Layout,
    /// The entries that the doorbell has announced.
    announced: u16,
    /// `None` if an entry has room for the whole `wr_id`.
    pub(super) ids: Option<Ids>,
}

impl SendRing {
    pub(super) fn new(layout: Layout, ids: Option<Ids>) -> Self {
        Self { next: layout.start.cast(), phase: 0, layout, announced: 0, ids }
    }

    /// # Safety
    /// The queue pair is alive until the batch is finished, and has room for all that it gets.
    #[inline(always)]
    pub(super) unsafe fn batch(&mut self) -> Batch<'_> {
        barrier::write_combining();
        Batch { next: self.next, room: self.layout.max_batch, ring: self }
    }
}

/// Entries that are being written. It rings the doorbell whenever the device's `max_batch` is reached.
pub(super) struct Batch<'a> {
    ring: &'a mut SendRing,
    next: *mut u64,
    /// How many more entries the next doorbell may announce; never 0.
    room: u32,
}

impl Batch<'_> {
    /// Writes one request, which is within its queue pair's limits.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        to: Meta,
        (opcode, imm): (Opcode, u32),
        wr_id: u64,
        payload: Payload<'_>,
        remote: (u64, u32),
    ) {
        let meta = to.operation(opcode, imm);
        let is_send = matches!(opcode, Opcode::Send | Opcode::SendImm);
        let id = self.ring.ids.as_mut().map_or(wr_id, |ids| ids.take(wr_id).into());
        let sges = match payload {
            Payload::Inline(bytes) => {
                let remote = wqe::remote_mem(bytes.len() as u32, remote);
                let data = wqe::inline_data(bytes);
                let word = |index: usize| match is_send {
                    true => data.get(index).copied().unwrap_or(0),
                    false if index < remote.len() => remote[index],
                    false => data[index - remote.len()],
                };
                return self.store(meta.inline(bytes.len()), id, word);
            }
            Payload::One(sge) => std::slice::from_ref(sge),
            Payload::List(sges) => sges,
        };
        let local = |index| sges.get(index).map_or([0; 2], wqe::buf_desc);
        let descriptors = match is_send {
            true => [local(0), local(1)],
            false => [wqe::remote_mem(sges.first().map_or(0, Sge::len), remote), local(0)],
        };
        let word = |index| descriptors.as_flattened().get(index).copied().unwrap_or(0);
        self.store(meta.sges(sges.len()), id, word);
    }

    /// Stores the next entry. `data` gives each word that follows the `efa_io_tx_meta_desc`.
    #[inline(always)]
    fn store(&mut self, meta: Meta, id: u64, data: impl Fn(usize) -> u64) {
        let (entry, meta) = (self.next, meta.finish(id, self.ring.phase));
        let store = |index: usize| {
            let word = meta.get(index).copied().unwrap_or_else(|| data(index - meta.len()));
            // SAFETY: the word is within the next entry of the live ring, which has room.
            unsafe { entry.add(index).write_volatile(word) }
        };
        (0..NARROW / 8).for_each(store);
        if self.ring.layout.stride == WIDE {
            (NARROW / 8..WIDE / 8).for_each(store);
        }
        self.next = entry.wrapping_byte_add(self.ring.layout.stride);
        if self.next == self.ring.layout.end.cast() {
            self.wrap();
        }
        self.room -= 1;
        if self.room == 0 {
            self.ring_doorbell();
            barrier::write_combining();
        }
    }

    #[cold]
    #[inline(always)]
    fn wrap(&mut self) {
        self.next = self.ring.layout.start.cast();
        self.ring.phase ^= PHASE;
    }

    #[inline(always)]
    fn ring_doorbell(&mut self) {
        let SendRing { layout, announced, .. } = self.ring;
        *announced = announced.wrapping_add((layout.max_batch - self.room) as u16);
        self.room = layout.max_batch;
        barrier::write_combining();
        // SAFETY: the doorbell is that of the live queue pair.
        unsafe { layout.doorbell.write_volatile((*announced).into()) };
    }

    /// Announces what has not been yet.
    #[inline(always)]
    pub(super) fn finish(mut self) {
        self.ring.next = self.next;
        if self.room != self.ring.layout.max_batch {
            self.ring_doorbell();
        }
    }
}
