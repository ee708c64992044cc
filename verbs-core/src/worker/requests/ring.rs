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
    /// How many bytes of the buffer are the message. It is never more than the buffer has.
    filled: u32,
    imm: u32,
    // Only an SRQ, a sender or a failure touches the second cache line.
    qp: Id,
    outcome: Outcome,
}

/// Stands for a link of a list of cells: that of the cell which it points to, or would.
#[derive(Clone, Copy)]
struct Link(*mut Cell);

impl Link {
    #[inline(always)]
    fn at(link: *mut *mut Cell) -> Self {
        Self(link.wrapping_byte_sub(offset_of!(Cell, next)).cast())
    }

    #[inline(always)]
    fn place(self) -> *mut *mut Cell {
        self.0.wrapping_byte_add(offset_of!(Cell, next)).cast()
    }
}

const _: () = {
    assert!(size_of::<Cell>() == 128);
    assert!(offset_of!(Cell, next) == offset_of!(ibv_recv_wr, next));
    assert!(offset_of!(Cell, sg_list) == offset_of!(ibv_recv_wr, sg_list));
    assert!(offset_of!(Cell, num_sge) == offset_of!(ibv_recv_wr, num_sge));
};

const NUMBER_SHIFT: u32 = 32;
/// How many numbers a ring can have.
pub(super) const NUMBERS: u32 = 1 << 24;
/// Which byte of an id is its highest.
const COMPLETIONS: usize = if cfg!(target_endian = "big") { 0 } else { 7 };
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
    /// Whether a completion's sender, GRH or marker must be read.
    pub(in crate::worker) has_details: bool,
    pub(in crate::worker) wants_sender: bool,
}

impl RingLayout {
    #[inline]
    fn grh_len(&self) -> usize {
        if self.has_grh { GRH_LEN } else { 0 }
    }
}

/// A power of two of cells, of which those beyond the depth have the id 0, and are never used.
#[derive(Clone, Copy)]
struct Cells {
    first: *mut Cell,
    offset_mask: usize,
    buf_len: u32,
}

impl Cells {
    /// Two cells that no id matches, since each has the other's offset for its id.
    const NONE: Self = {
        static IDS: [[u64; 16]; 2] = [[size_of::<Cell>() as u64; 16], [0; 16]];
        Self { first: IDS.as_ptr().cast_mut().cast(), offset_mask: size_of::<Cell>(), buf_len: 0 }
    };
}

pub(super) struct Ring {
    cells: Cells,
    pub(super) state: UnsafeCell<State>,
    pub(super) layout: RingLayout,
    pub(super) queue: Id,
    pub(super) table: ObjectId,
    pub(super) number: u32,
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
    end: Link,
    pub(super) unread: u32,
    lent: u32,
    /// The cells that are not retired.
    live: u32,
    /// It is among its table's rings whose events wait behind the first.
    pub(super) is_waiting: bool,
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
        let mut all = Vec::<Cell>::new();
        all.try_reserve_exact(count).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("no memory to track {depth} receives"))
        })?;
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
                filled: 0,
                imm: 0,
                qp: queue,
                outcome: Outcome::default(),
            };
            // SAFETY: the vector has room for `count` cells, which need no dropping.
            unsafe { at.write(cell) };
        }
        let end = Link(cells.wrapping_add(depth - 1));
        let (lent, live) = (layout.depth, layout.depth);
        let ring = Arc::new(Self {
            cells: Cells {
                first: cells,
                offset_mask: (count - 1) * size_of::<Cell>(),
                buf_len: layout.buf_len,
            },
            state: State { first: cells, end, unread: 0, lent, live, is_waiting: false }.into(),
            layout,
            queue,
            table,
            number,
            _cells: all,
            _memory: memory,
        });
        Ok((Arc::clone(&ring), RingReader { ring, link: end, left: 0, grh_len: layout.grh_len() }))
    }
}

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
    link: Link,
    left: u32,
    grh_len: usize,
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
            let cell = *self.link.place();
            self.link = Link(cell);
            let start = (*cell).sge.address() as usize + self.grh_len;
            std::hint::assert_unchecked(start != 0);
            let start = NonNull::new_unchecked(ptr::with_exposed_provenance_mut::<u8>(start));
            Some(Message {
                outcome: &(*cell).outcome,
                data: NonNull::slice_from_raw_parts(start, (*cell).filled as usize).as_ref(),
                len: (*cell).len,
                imm: (*cell).imm,
                notes: (*cell).notes,
                qp: (*cell).qp,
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
                (*state).first = self.link.place().replace(ptr::null_mut());
            }
            self.link = Link::at(&raw mut (*state).first);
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
