//! A receive ring's memory, which its table and its reader share.
//!
//! **Invariant.** Each cell is posted, unread, lent or retired. Only a posted one is the device's, and
//! only its `wr_id` can match a completion. The unread cells follow the lent ones on one list, in the
//! order of their completions. The reader alone touches a lent cell's message, and gives it back only
//! while it is borrowed exclusively, so no reference into a posted buffer exists. Everything else
//! changes only while the ring's table is borrowed exclusively.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{iter, slice};

use super::receipt::Receipt;
use super::slab::RING_RECEIVE;
use crate::device::Gid;
use crate::error::{Error, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::memory::Region;
use crate::qp::Sge;
use crate::sys::ibv_recv_wr;
use crate::worker::event::Failure;
use crate::worker::id::Id;
use crate::worker::limits::GRH_LEN;
use crate::worker::message::Message;
use crate::worker::outcome::{Notes, Outcome};
use crate::worker::recv_marker::RecvMarker;

/// One receive. It starts as an `ibv_recv_wr` does, so a list of cells can be posted as it is.
#[repr(C, align(64))]
pub(super) struct Cell {
    /// From the low bits up: the cell's offset, [`RING_RECEIVE`], the ring's number, and a count of the
    /// cell's completions.
    wr_id: u64,
    next: *mut Cell,
    sg_list: *const Sge,
    num_sge: i32,
    notes: Notes,
    sge: Sge,
    len: u32,
    imm: u32,
    qp: Id,
}

const _: () = {
    assert!(offset_of!(Cell, next) == offset_of!(ibv_recv_wr, next));
    assert!(offset_of!(Cell, sg_list) == offset_of!(ibv_recv_wr, sg_list));
    assert!(offset_of!(Cell, num_sge) == offset_of!(ibv_recv_wr, num_sge));
};

const NUMBER_SHIFT: u32 = 32;
/// How many numbers a ring can have.
pub(super) const NUMBERS: u32 = 1 << 24;
const ONE_COMPLETION: u64 = (NUMBERS as u64) << NUMBER_SHIFT;
/// The most receives of one ring, whose offsets must stay below the marks of an id.
pub(in crate::worker) const MAX_RING_DEPTH: u32 = 1 << 22;

/// The number of the ring that has this `wr_id`, if it is of a ring.
pub(super) fn number_of(wr_id: u64) -> Option<u32> {
    (wr_id & RING_RECEIVE != 0).then_some((wr_id >> NUMBER_SHIFT) as u32 % NUMBERS)
}

/// Where a ring's buffers lie in its memory, and how its completions are read.
#[derive(Clone, Copy, Debug)]
pub(in crate::worker) struct RingLayout {
    pub(in crate::worker) depth: u32,
    /// The longest message.
    pub(in crate::worker) buf_len: u32,
    /// The first buffer's offset, and the distance to the next, which is 0 if none is ever lent.
    pub(in crate::worker) offset: usize,
    pub(in crate::worker) stride: usize,
    /// Each SGE has at least 8 bytes, and room for the message after a GRH, if there is one.
    pub(in crate::worker) sge_len: u32,
    pub(in crate::worker) has_grh: bool,
    pub(in crate::worker) is_srq: bool,
    pub(in crate::worker) has_origin: bool,
    pub(in crate::worker) wants_sender: bool,
}

impl RingLayout {
    #[inline]
    fn grh_len(&self) -> usize {
        if self.has_grh { GRH_LEN } else { 0 }
    }
}

pub(super) struct Ring {
    /// A power of two of cells, of which those beyond the depth have the id 0, and are never used.
    cells: NonNull<Cell>,
    offset_mask: usize,
    pub(super) state: UnsafeCell<State>,
    pub(super) layout: RingLayout,
    pub(super) queue: Id,
    pub(super) table: ObjectId,
    pub(super) number: u32,
    /// For each cell, what its notes vouch for besides the immediate value.
    outcomes: Box<[UnsafeCell<Outcome>]>,
    _cells: Vec<Cell>,
    _memory: Region,
}

// SAFETY: the module's invariant gives each part of it to one thread at a time.
unsafe impl Send for Ring {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ring {}

pub(super) struct State {
    /// The list's first cell, and the link in which the next one goes.
    first: *mut Cell,
    end: *mut *mut Cell,
    pub(super) unread: u32,
    lent: u32,
    /// The cells that are not retired.
    live: u32,
    /// It is on its table's list of events.
    pub(super) is_announced: bool,
}

impl State {
    #[inline]
    pub(super) fn posted(&self) -> u32 {
        self.live - self.unread - self.lent
    }

    /// Retires that many posted cells.
    pub(super) fn retire(&mut self, count: u32) {
        self.live -= count;
    }
}

impl Ring {
    /// Makes a ring, and its reader, to which all the cells are lent and which has read them all.
    ///
    /// # Safety
    /// `memory` is zeroed host memory that has the layout, that the device may write, and that neither
    /// a peer nor any other code can reach. The depth is from 1 to [`MAX_RING_DEPTH`].
    pub(super) unsafe fn with_reader(
        memory: Region,
        layout: RingLayout,
        (table, queue, number): (ObjectId, Id, u32),
    ) -> Result<(Arc<Self>, RingReader)> {
        let (depth, count) = (layout.depth as usize, layout.depth.next_power_of_two() as usize);
        let (mut all, mut outcomes) = (Vec::<Cell>::new(), Vec::new());
        all.try_reserve_exact(count).and(outcomes.try_reserve_exact(depth)).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("no memory to track {depth} receives"))
        })?;
        outcomes.resize_with(depth, UnsafeCell::default);
        let start = memory.as_ptr().map_or(0, |start| start.as_ptr().expose_provenance());
        let (lkey, cells) = (memory.slice(..)?.lkey(), all.as_mut_ptr());
        for index in 0..count {
            let at = cells.wrapping_add(index);
            let id = u64::from(number) << NUMBER_SHIFT | RING_RECEIVE;
            let address = start + layout.offset + index.min(depth - 1) * layout.stride;
            let cell = Cell {
                wr_id: if index < depth { id | (index * size_of::<Cell>()) as u64 } else { 0 },
                next: at.wrapping_add(1),
                sg_list: at.wrapping_byte_add(offset_of!(Cell, sge)).cast(),
                num_sge: 1,
                notes: Notes::empty(),
                sge: Sge::new(address as u64, layout.sge_len, lkey),
                len: 0,
                imm: 0,
                qp: queue,
            };
            // SAFETY: the vector has room for `count` cells, which need no dropping.
            unsafe { at.write(cell) };
        }
        let end = cells.wrapping_add(depth - 1).wrapping_byte_add(offset_of!(Cell, next)).cast();
        let (lent, live) = (layout.depth, layout.depth);
        let ring = Arc::new(Self {
            cells: NonNull::new(cells).expect("a vector's pointer is not null"),
            offset_mask: (count - 1) * size_of::<Cell>(),
            state: State { first: cells, end, unread: 0, lent, live, is_announced: false }.into(),
            layout,
            queue,
            table,
            number,
            outcomes: outcomes.into(),
            _cells: all,
            _memory: memory,
        });
        let (grh_len, buf_len) = (layout.grh_len(), layout.buf_len as usize);
        Ok((Arc::clone(&ring), RingReader { ring, link: end, left: 0, grh_len, buf_len }))
    }

    /// The posted cell that has this id, which matches no more from here on.
    ///
    /// # Safety
    /// The table is borrowed exclusively, and the device has given a completion with this id.
    #[inline(always)]
    pub(super) unsafe fn complete(&self, wr_id: u64) -> Option<Arrival> {
        // SAFETY: the mask keeps the offset to that of a cell. The reader does not touch a cell's id,
        // and one that has had no completion is not lent.
        unsafe {
            let cell = self.cells.byte_add(wr_id as usize & self.offset_mask).as_ptr();
            ((*cell).wr_id == wr_id).then(|| {
                ((*cell).wr_id, (*cell).notes) =
                    (wr_id.wrapping_add(ONE_COMPLETION), Notes::empty());
                Arrival { ring: self.into(), cell }
            })
        }
    }

    #[inline]
    fn outcome(&self, cell: *const Cell) -> *mut Outcome {
        let index = (cell.addr() - self.cells.addr().get()) / size_of::<Cell>();
        UnsafeCell::raw_get(self.outcomes.as_ptr().wrapping_add(index))
    }
}

/// A cell that the device is done with, while its message is written. It is good only for the table
/// that returned it, and only until that is next changed.
#[must_use = "the receive is lost unless it is delivered or retired"]
pub(in crate::worker) struct Arrival {
    ring: NonNull<Ring>,
    cell: *mut Cell,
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

    fn outcome(&mut self) -> &mut Outcome {
        // SAFETY: as for `cell`, and a cell that was posted is within the depth.
        unsafe { &mut *self.ring().outcome(self.cell) }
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

    pub(in crate::worker) fn fail(&mut self, Failure { status, vendor_err, cause }: Failure) {
        (self.cell().notes, self.cell().len) = (Notes::FAILED, 0);
        *self.outcome() = Outcome { status, vendor_err, cause, ..Outcome::default() };
    }

    /// Makes it the newest unread cell.
    ///
    /// # Safety
    /// The arrival is still good.
    #[inline(always)]
    pub(super) unsafe fn link(&self) {
        // SAFETY: the caller's promise. The reader does not follow the list's last link.
        unsafe {
            let state = self.ring().state.get();
            *(*state).end = self.cell;
            (*state).end = &raw mut (*self.cell).next;
            (*state).unread += 1;
        }
    }
}

impl Receipt for Arrival {
    #[inline(always)]
    fn has_origin(&self) -> bool {
        self.ring().layout.has_origin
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
        (self.outcome().src_qp, self.outcome().slid) = (src_qp, slid);
    }

    fn set_sender_gid(&mut self, sgid: Gid) {
        self.cell().notes |= Notes::SENDER_GID;
        self.outcome().sgid = sgid;
    }

    #[inline(always)]
    fn fill_to(&mut self, len: u32) -> bool {
        len <= self.ring().layout.buf_len
    }

    #[inline(always)]
    fn fill_with(&mut self, payload: &[u8]) -> bool {
        let room = self.bytes(self.ring().layout.grh_len()).get_mut(..payload.len());
        room.map(|room| room.copy_from_slice(payload)).is_some()
    }

    fn shows_write(&mut self, marker: RecvMarker, wr_id: u64, len: u32) -> bool {
        let bytes = self.bytes(0);
        marker.shows_write(wr_id, (bytes.iter().copied(), bytes.len()), len)
    }

    fn grh(&mut self, _: Option<&Region>) -> Option<[u8; GRH_LEN]> {
        self.bytes(0).first_chunk().copied()
    }
}

/// The user's end of a ring. It can move to another thread than the table's.
pub(in crate::worker) struct RingReader {
    pub(super) ring: Arc<Ring>,
    /// The link to the next lent cell that it has not read, and how many of those there are.
    link: *mut *mut Cell,
    left: u32,
    grh_len: usize,
    buf_len: usize,
}

// SAFETY: its pointer is into the ring, and only `&mut` methods follow it.
unsafe impl Send for RingReader {}
// SAFETY: as for `Send`.
unsafe impl Sync for RingReader {}

impl RingReader {
    #[inline]
    pub(in crate::worker) fn queue(&self) -> Id {
        self.ring.queue
    }

    pub(in crate::worker) fn layout(&self) -> &RingLayout {
        &self.ring.layout
    }

    /// Whether it has read all that was lent to it.
    #[inline(always)]
    pub(in crate::worker) fn is_exhausted(&self) -> bool {
        self.left == 0
    }

    /// The next message that was lent to it.
    #[inline(always)]
    pub(in crate::worker) fn next(&mut self) -> Option<Message<'_>> {
        self.left = self.left.checked_sub(1)?;
        // SAFETY: the link leads to a lent cell. The table may write that cell's own link, but nothing
        // else of it, until it is given back, which takes `self` exclusively.
        unsafe {
            let cell = *self.link;
            self.link = &raw mut (*cell).next;
            let start = ptr::with_exposed_provenance::<u8>((*cell).sge.address() as usize);
            Some(Message {
                buffer: slice::from_raw_parts(start.add(self.grh_len), self.buf_len),
                len: (*cell).len,
                imm: (*cell).imm,
                notes: (*cell).notes,
                qp: (*cell).qp,
                outcome: &*self.ring.outcome(cell),
            })
        }
    }

    /// Gives back all that was lent, as posted, and is lent the oldest unread cells instead. Those are
    /// at most half of the ring, so that the device has receives while they are read.
    ///
    /// # Safety
    /// The ring's table is borrowed exclusively, and the reader is exhausted.
    #[inline(always)]
    pub(super) unsafe fn exchange(&mut self) -> Option<Reposts> {
        // SAFETY: the caller's promise, so the link is the last lent cell's, if there is any.
        unsafe {
            let state = self.ring.state.get();
            let given = Reposts { first: (*state).first, count: (*state).lent };
            if given.count > 0 {
                (*state).first = self.link.replace(ptr::null_mut());
            }
            self.link = &raw mut (*state).first;
            if (*state).unread == 0 {
                (*state).end = self.link;
            }
            self.left = (*state).unread.min(self.ring.layout.depth.div_ceil(2));
            ((*state).unread, (*state).lent) = ((*state).unread - self.left, self.left);
            (given.count > 0).then_some(given)
        }
    }
}

/// One or more receives of a ring that count as posted, and that the back end has yet to give to the
/// device. It is good only for the table that returned it, and only until that is next changed.
#[derive(Clone, Copy)]
pub(in crate::worker) struct Reposts {
    first: *mut Cell,
    count: u32,
}

impl Reposts {
    #[inline]
    pub(in crate::worker) fn count(self) -> u32 {
        self.count
    }

    /// The list, for `ibv_post_recv`.
    #[inline]
    pub(in crate::worker) fn as_raw(self) -> *mut ibv_recv_wr {
        self.first.cast()
    }

    /// The id and the one SGE of each.
    ///
    /// # Safety
    /// The list is still good while the result is in use.
    #[inline(always)]
    pub(in crate::worker) unsafe fn iter(self) -> impl Iterator<Item = (u64, Sge)> {
        // SAFETY: the caller's promise, and the list ends in null.
        unsafe {
            // All have the same length and key, which lets a back end convert them once.
            let (mut next, alike) = (self.first, (*self.first).sge);
            iter::from_fn(move || {
                let cell = next.as_ref()?;
                next = cell.next;
                Some((cell.wr_id, Sge::new(cell.sge.address(), alike.len(), alike.lkey())))
            })
        }
    }

    /// Puts the marker at the start of each buffer.
    ///
    /// # Safety
    /// The list is still good, the device has not got it, and its buffers are apart from each other.
    #[cold]
    pub(in crate::worker) unsafe fn mark(self, marker: RecvMarker) {
        // SAFETY: the caller's promise, and each SGE has room for a marker.
        unsafe {
            for (wr_id, sge) in self.iter() {
                let start = ptr::with_exposed_provenance_mut::<[u8; 8]>(sge.address() as usize);
                start.write(marker.bytes(wr_id));
            }
        }
    }
}
