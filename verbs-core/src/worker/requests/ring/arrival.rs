//! From posted to unread: a ring's receive completes.

use std::ptr::{self, NonNull};
use std::slice;

use super::{COMPLETIONS, Cell, Cells, Link, Ring};
use crate::device::Gid;
use crate::memory::Region;
use crate::worker::event::Failure;
use crate::worker::id::Id;
use crate::worker::limits::GRH_LEN;
use crate::worker::outcome::{Notes, Outcome};
use crate::worker::recv_marker::RecvMarker;
use crate::worker::requests::receipt::Receipt;

/// A ring while it takes messages, or none. It keeps the list's end to itself, so that a loop has that in
/// a register. It is good only for the table that returned it, and must be closed before that
/// does anything else with a ring.
#[must_use = "messages are lost unless it is closed"]
pub(in crate::worker) struct OpenRing {
    pub(super) ring: *const Ring,
    cells: Cells,
    end: Link,
    count: usize,
}

impl OpenRing {
    pub(in crate::worker) const NONE: Self =
        Self { ring: ptr::null(), cells: Cells::NONE, end: Link(ptr::null_mut()), count: 0 };

    /// # Safety
    /// The ring's table is borrowed exclusively.
    #[inline(always)]
    pub(super) unsafe fn new(ring: &Ring) -> Self {
        // SAFETY: the caller's promise.
        Self { ring, cells: ring.cells, end: unsafe { (*ring.state.get()).end }, count: 0 }
    }

    /// The posted cell that has this id, which matches no more from here on.
    ///
    /// # Safety
    /// The ring is still good, and the device has given a completion with this id.
    #[inline(always)]
    pub(in crate::worker) unsafe fn complete(&mut self, wr_id: u64) -> Option<Arrival> {
        // SAFETY: the mask keeps the offset to that of a cell. The reader does not touch a cell's id,
        // and one that has had no completion is not lent.
        unsafe {
            let cell = self.cells.first.byte_add(wr_id as usize & self.cells.offset_mask);
            if cell.cast::<u64>().read() != wr_id {
                return None;
            }
            let completions = cell.cast::<u8>().add(COMPLETIONS);
            // A volatile access is one instruction here, and the compiler's own way is three.
            completions.write_volatile(completions.read_volatile().wrapping_add(1));
            (*cell).notes = Notes::empty();
            Some(Arrival {
                ring: NonNull::new_unchecked(self.ring.cast_mut()),
                cell,
                buf_len: self.cells.buf_len,
            })
        }
    }

    /// Makes a cell the newest unread one.
    ///
    /// # Safety
    /// The ring is still good, and the arrival is of it.
    #[inline(always)]
    pub(in crate::worker) unsafe fn deliver(&mut self, arrival: Arrival) {
        // SAFETY: the caller's promise. The reader does not follow the list's last link.
        unsafe { self.end.place().write(arrival.cell) };
        (self.end, self.count) = (Link(arrival.cell), self.count + 1);
    }

    #[inline(always)]
    pub(in crate::worker) fn has_delivered(&self) -> bool {
        self.count > 0
    }

    /// Lets the reader have what was delivered.
    ///
    /// # Safety
    /// The ring is still good, and has delivered.
    #[inline(always)]
    pub(super) unsafe fn publish(self) {
        // SAFETY: the caller's promise.
        unsafe {
            let state = (*self.ring).state.get();
            ((*state).end, (*state).unread) = (self.end, (*state).unread + self.count as u32);
        }
    }
}

/// A cell that the device is done with, while its message is written. It is good only for the table
/// that returned it, and only until that is next changed.
#[must_use = "the receive is lost unless it is delivered, retired or undone"]
pub(in crate::worker) struct Arrival {
    ring: NonNull<Ring>,
    cell: *mut Cell,
    buf_len: u32,
}

impl Arrival {
    #[inline(always)]
    pub(super) fn ring(&self) -> &Ring {
        // SAFETY: the table holds the ring.
        unsafe { self.ring.as_ref() }
    }

    #[inline(always)]
    fn cell(&mut self) -> &mut Cell {
        // SAFETY: the cell is on no list, so nothing else reaches it.
        unsafe { &mut *self.cell }
    }

    /// The bytes of the SGE from `skip` on.
    #[inline(always)]
    fn bytes(&mut self, skip: usize) -> &mut [u8] {
        let sge = self.cell().sge;
        let start = ptr::with_exposed_provenance_mut(sge.address() as usize);
        let len = self.ring().layout.grh_len() + self.ring().layout.buf_len as usize;
        // SAFETY: the bytes are this cell's alone, or else there are none, and the device is done.
        unsafe { &mut slice::from_raw_parts_mut(start, len)[skip..] }
    }

    /// The queue pair that it arrived on, as far as that is known yet.
    pub(in crate::worker) fn owner(&mut self) -> Id {
        self.cell().qp
    }

    /// Makes its completion match again.
    #[inline(always)]
    pub(in crate::worker) fn undo(mut self) {
        self.cell().wr_id = self.cell().wr_id.wrapping_sub(1 << 56);
    }

    pub(in crate::worker) fn fail(&mut self, Failure { status, vendor_err, cause }: Failure) {
        let cell = self.cell();
        (cell.notes, cell.len, cell.filled) = (Notes::FAILED, 0, 0);
        self.cell().outcome = Outcome { status, vendor_err, cause, ..Outcome::default() };
    }
}

impl Receipt for Arrival {
    #[inline(always)]
    fn has_origin(&self) -> bool {
        self.ring().layout.has_details || self.is_of_srq()
    }

    #[inline(always)]
    fn is_of_srq(&self) -> bool {
        self.ring().layout.is_srq
    }

    #[inline(always)]
    fn has_grh(&self) -> bool {
        self.ring().layout.has_grh
    }

    #[inline(always)]
    fn wants_sender(&self) -> bool {
        self.ring().layout.wants_sender
    }

    #[inline(always)]
    fn set_owner(&mut self, owner: Id) {
        self.cell().qp = owner;
    }

    #[inline(always)]
    fn set_len(&mut self, len: u32) {
        self.cell().len = len;
    }

    #[inline(always)]
    fn set_imm(&mut self, imm: u32) {
        let cell = self.cell();
        (cell.notes, cell.imm) = (cell.notes | Notes::IMM, imm);
    }

    #[inline(always)]
    fn set_written(&mut self) {
        self.cell().notes |= Notes::WRITTEN;
    }

    fn set_sender(&mut self, (src_qp, slid): (u32, u16)) {
        self.cell().notes |= Notes::SENDER;
        (self.cell().outcome.src_qp, self.cell().outcome.slid) = (src_qp, slid);
    }

    fn set_sender_gid(&mut self, sgid: Gid) {
        self.cell().notes |= Notes::SENDER_GID;
        self.cell().outcome.sgid = sgid;
    }

    #[inline(always)]
    fn fill_to(&mut self, len: u32) -> bool {
        let fits = len <= self.buf_len;
        if fits {
            self.cell().filled = len;
        }
        fits
    }

    #[inline(always)]
    fn fill_with(&mut self, payload: &[u8]) -> bool {
        let room = self.bytes(self.ring().layout.grh_len()).get_mut(..payload.len());
        room.map(|room| room.copy_from_slice(payload)).is_some()
            && self.fill_to(payload.len() as u32)
    }

    fn shows_write(&mut self, marker: RecvMarker, wr_id: u64, len: u32) -> bool {
        let sge = self.cell().sge;
        // SAFETY: the SGE has 8 bytes or more, and the device is done with it.
        let start =
            unsafe { ptr::with_exposed_provenance::<[u8; 8]>(sge.address() as usize).read() };
        // A write that is too short to tell would fail as a message, so an untouched marker decides.
        let len = if len > self.buf_len { len.max(start.len() as u32) } else { len };
        marker.shows_write(wr_id, (start.into_iter(), sge.len() as usize), len)
    }

    fn grh(&mut self, _: Option<&Region>) -> Option<[u8; GRH_LEN]> {
        self.bytes(0).first_chunk().copied()
    }
}
