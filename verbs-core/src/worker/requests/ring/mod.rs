//! A receive ring's memory, which its table and its reader share.
//!
//! **Invariant.** Each cell is posted, unread, lent or retired. Only a posted one is the device's. A
//! completion changes its `wr_id`, so no other cell matches one of its last 255 completions. The unread cells follow the lent ones on one list, in the
//! order of their completions. The reader alone touches a lent cell's message, and gives it back only
//! while it is borrowed exclusively, so no reference into a posted buffer exists. Everything else
//! changes only while the ring's table is borrowed exclusively.

mod arrival;
mod reader;
mod table;

pub(in crate::worker) use arrival::{Arrival, OpenRing};
pub(in crate::worker) use reader::{Reposts, RingReader};
pub(in crate::worker) use table::Exchange;
pub(super) use table::Rings;

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::sync::Arc;

use super::slab::RING_RECEIVE;
use crate::error::{Error, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::memory::Region;
use crate::qp::Sge;
use crate::sys::ibv_recv_wr;
use crate::worker::id::Id;
use crate::worker::limits::GRH_LEN;
use crate::worker::outcome::{Notes, Outcome};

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
