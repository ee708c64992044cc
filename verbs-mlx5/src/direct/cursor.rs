//! A place in a send ring, and the stores that make a WQE there.

use super::wqe::{self, BLOCK, SEGMENT, Segment};

/// The bytes of an id, in a table that has one for each block.
const ID: usize = size_of::<u64>();

/// Where the next WQE goes. It is `Copy`, so that a loop can keep it in registers.
///
/// The `unsafe` methods need the ring to be alive, and to have room for the WQE.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    start: *mut u8,
    /// The blocks posted, in the upper half, where the count wraps as the device's does.
    counter: u32,
    /// This block's index and the last one's, times [`ID`]. So scaled, an index reaches both an id and
    /// a block in one instruction.
    offset: usize,
    mask: usize,
}

impl Cursor {
    /// The start of a ring of `blocks` blocks, which is a power of two.
    pub(super) fn new(start: *mut u8, blocks: u32) -> Self {
        Self { start, counter: 0, offset: 0, mask: (blocks as usize - 1) * ID }
    }

    /// The device's count of the blocks before this place.
    #[inline(always)]
    pub(super) fn counter(self) -> u32 {
        self.counter >> 16
    }

    /// The [`id_offset`](Self::id_offset) of the place whose count is in the upper half of `word`.
    #[inline(always)]
    pub(super) fn id_offset_of(self, word: u32) -> usize {
        (word >> (16 - ID.ilog2())) as usize & self.mask
    }

    #[inline(always)]
    pub(super) fn after(self, blocks: u32) -> Self {
        if blocks == 0 {
            return self;
        }
        let offset = (self.offset + blocks as usize * ID) & self.mask;
        Self { counter: self.counter.wrapping_add(blocks << 16), offset, ..self }
    }

    /// Moves to `other`, of the same ring.
    #[inline(always)]
    pub(super) fn move_to(&mut self, other: Self) {
        (self.counter, self.offset) = (other.counter, other.offset);
    }

    /// Where this block's id is in the table, in bytes.
    #[inline(always)]
    pub(super) fn id_offset(self) -> usize {
        self.offset
    }

    #[inline(always)]
    pub(super) fn block(self) -> *mut u8 {
        self.start.wrapping_add(self.id_offset() * (BLOCK / ID))
    }

    /// Where the WQE's segment `index` goes. A WQE can wrap round the ring.
    #[inline(always)]
    fn segment(self, index: u8) -> *mut u8 {
        let offset = usize::from(index) * SEGMENT;
        self.after((offset / BLOCK) as u32).block().wrapping_add(offset % BLOCK)
    }

    /// Writes segments from the one at `index` on, and moves that past them.
    #[inline(always)]
    pub(super) unsafe fn put<const N: usize>(self, index: &mut u8, segments: [Segment; N]) {
        for segment in segments {
            // SAFETY: the caller's promise.
            unsafe { self.segment(*index).cast::<Segment>().write_unaligned(segment) };
            *index += 1;
        }
    }

    /// Writes the control segment, with this place's counter.
    #[inline(always)]
    pub(super) unsafe fn put_control(self, control: Segment) {
        // SAFETY: the caller's promise.
        unsafe {
            self.block().cast::<Segment>().write_unaligned(control);
            self.block()
                .add(wqe::COUNTER)
                .cast::<u16>()
                .write_unaligned(self.counter.to_be() as u16);
        }
    }

    /// Writes a length and `bytes` from the segment at `index` on, and moves that past them.
    #[inline(always)]
    pub(super) unsafe fn put_inline(self, index: &mut u8, bytes: &[u8]) {
        let end = self.start.wrapping_add(self.mask * (BLOCK / ID) + BLOCK);
        // SAFETY: the caller's promise. What does not fit before the ring's end goes to its start.
        unsafe {
            self.segment(*index).cast::<u32>().write_unaligned(wqe::inline(bytes));
            let to = self.segment(*index).add(4);
            match end.addr() - to.addr() {
                room if room < bytes.len() => copy_wrapped(bytes, room, to, self.start),
                _ => to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
            }
        }
        *index += wqe::inline_segments(bytes);
    }
}

/// # Safety
/// There is room for `first` of the bytes at `to`, and for the rest at `start`.
#[cold]
unsafe fn copy_wrapped(bytes: &[u8], first: usize, to: *mut u8, start: *mut u8) {
    let (first, rest) = bytes.split_at(first);
    // SAFETY: the caller's promise.
    unsafe {
        to.copy_from_nonoverlapping(first.as_ptr(), first.len());
        start.copy_from_nonoverlapping(rest.as_ptr(), rest.len());
    }
}
