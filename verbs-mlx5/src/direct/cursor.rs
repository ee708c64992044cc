//! A place in a send ring, and the stores that make a WQE there.

use verbs_core::provider::prefetch;
use verbs_core::raw::Sge;

use super::wqe::{self, BLOCK, SEGMENT, Segment};

/// The bytes of an id, in a table that has one for each block.
const ID: usize = size_of::<u64>();

/// How far ahead a ring's blocks are prefetched. With many queue pairs they are not in the cache, and the
/// CPU would wait for one at a time.
pub(super) const AHEAD: usize = 8 * BLOCK;

/// Starts to fetch `COUNT` cache lines, which are as long as blocks.
#[inline(always)]
pub(super) fn prefetch_lines<const COUNT: usize>(first: *const u8) {
    (0..COUNT).for_each(|line| prefetch(first.wrapping_add(line * BLOCK)));
}

/// Where a WQE is written.
///
/// The `unsafe` methods need the ring to be alive, and to have room for the WQE.
pub(super) trait Place: Copy {
    /// Where the WQE's segment `index` goes.
    fn segment(self, index: u8) -> *mut u8;

    /// The first byte of the ring, and the one after its last, if the WQE can wrap round it.
    fn ring(self) -> Option<(*mut u8, *mut u8)>;

    /// Writes the control segment, with this place's counter.
    unsafe fn put_control(self, control: Segment);

    /// Writes segments from the one at `index` on, and moves that past them.
    #[inline(always)]
    unsafe fn put<const N: usize>(self, index: &mut u8, segments: [Segment; N]) {
        for segment in segments {
            // SAFETY: the caller's promise.
            unsafe { self.segment(*index).cast::<Segment>().write_unaligned(segment) };
            *index += 1;
        }
    }

    /// Writes a segment for each SGE from the one at `index` on, and moves that past them.
    #[inline(always)]
    unsafe fn put_list(self, index: &mut u8, sges: &[Sge]) {
        let mut to = self.segment(*index);
        for sge in sges {
            // SAFETY: the caller's promise.
            unsafe { to.cast::<Segment>().write_unaligned(wqe::data(sge)) };
            to = to.wrapping_add(SEGMENT);
            to = self.ring().filter(|&(_, end)| to == end).map_or(to, |(start, _)| start);
        }
        *index += sges.len() as u8;
    }

    /// Writes a length and `bytes` from the segment at `index` on, and moves that past them.
    #[inline(always)]
    unsafe fn put_inline(self, index: &mut u8, bytes: &[u8]) {
        // SAFETY: the caller's promise. What does not fit before the ring's end goes to its start.
        unsafe {
            self.segment(*index).cast::<u32>().write_unaligned(wqe::inline(bytes));
            let to = self.segment(*index).add(4);
            match self.ring().map(|(start, end)| (start, end.addr() - to.addr())) {
                Some((start, room)) if room < bytes.len() => copy_wrapped(bytes, room, to, start),
                _ => to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
            }
        }
        *index += wqe::inline_segments(bytes);
    }
}

/// A send ring, and how far it has been written.
pub(super) struct Head {
    start: *mut u8,
    /// As in [`Cursor`].
    counter: u32,
    mask: usize,
}

impl Head {
    /// The start of a ring of `blocks` blocks, which is a power of two.
    pub(super) fn new(start: *mut u8, blocks: u32) -> Self {
        Self { start, counter: 0, mask: (blocks as usize - 1) * ID }
    }

    /// How many blocks its ring has.
    pub(super) fn blocks(&self) -> usize {
        self.mask / ID + 1
    }

    /// The [`id_offset`](Cursor::id_offset) of the place whose count is in the upper half of `word`.
    #[inline(always)]
    pub(super) fn id_offset_of(&self, word: u32) -> usize {
        (word >> (16 - ID.ilog2())) as usize & self.mask
    }

    #[inline(always)]
    pub(super) fn cursor(&self) -> Cursor {
        let Self { start, counter, mask } = *self;
        Cursor { start, counter, offset: self.id_offset_of(counter), mask }
    }

    /// Moves to a place in the same ring.
    #[inline(always)]
    pub(super) fn move_to(&mut self, place: Cursor) {
        self.counter = place.counter;
    }
}

/// Where the next WQE goes. It is `Copy`, so that a loop can keep it in registers.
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
    /// The device's count of the blocks before this place.
    #[inline(always)]
    pub(super) fn counter(self) -> u32 {
        self.counter >> 16
    }

    #[inline(always)]
    pub(super) fn after(self, blocks: u32) -> Self {
        if blocks == 0 {
            return self;
        }
        let offset = (self.offset + blocks as usize * ID) & self.mask;
        Self { counter: self.counter.wrapping_add(blocks << 16), offset, ..self }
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

    /// How many blocks there are from here to the ring's end. The counter wraps only there.
    #[inline(always)]
    pub(super) fn blocks_to_end(self) -> usize {
        (self.mask - self.offset) / ID + 1
    }

    /// The counter, where the first word of a control segment has it.
    #[inline(always)]
    pub(super) fn counter_in_word(self) -> u64 {
        (u64::from(self.counter()) << (48 - 8 * wqe::COUNTER)).to_be()
    }

    /// A stretch that starts here, and how many WQEs of `blocks` blocks it has, which may be none.
    #[inline(always)]
    pub(super) fn stretch(self, blocks: u32) -> (Stretch, usize) {
        let in_byte = 256 - self.counter() as usize % 256;
        let stretch = Stretch { block: self.block(), counter: self.counter_in_word() };
        (stretch, self.blocks_to_end().min(in_byte) / blocks as usize)
    }
}

impl Place for Cursor {
    #[inline(always)]
    fn segment(self, index: u8) -> *mut u8 {
        let offset = usize::from(index) * SEGMENT;
        self.after((offset / BLOCK) as u32).block().wrapping_add(offset % BLOCK)
    }

    #[inline(always)]
    fn ring(self) -> Option<(*mut u8, *mut u8)> {
        Some((self.start, self.start.wrapping_add(self.mask * (BLOCK / ID) + BLOCK)))
    }

    #[inline(always)]
    unsafe fn put_control(self, control: Segment) {
        // SAFETY: the caller's promise.
        unsafe {
            self.block().cast::<Segment>().write_unaligned(control);
            let counter = self.block().add(wqe::COUNTER).cast::<u16>();
            counter.write_unaligned(self.counter.to_be() as u16);
        }
    }
}

/// A place among WQEs that neither wrap round the ring nor carry out of the counter's low byte. So the
/// next is two additions away, which saves 5 instructions for each page.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    block: *mut u8,
    /// As the first word of a control segment has it.
    counter: u64,
}

impl Stretch {
    /// A place outside any ring, for a WQE whose counter is 0.
    #[inline(always)]
    pub(super) fn apart(block: *mut u8) -> Self {
        Self { block, counter: 0 }
    }

    #[inline(always)]
    pub(super) fn after(self, blocks: u32) -> Self {
        let counter = self.counter + (u64::from(blocks) << (8 * (wqe::COUNTER + 1)));
        Self { block: self.block.wrapping_add(blocks as usize * BLOCK), counter }
    }
}

impl Place for Stretch {
    #[inline(always)]
    fn segment(self, index: u8) -> *mut u8 {
        self.block.wrapping_add(usize::from(index) * SEGMENT)
    }

    #[inline(always)]
    fn ring(self) -> Option<(*mut u8, *mut u8)> {
        None
    }

    #[inline(always)]
    unsafe fn put_control(self, [first, second]: Segment) {
        // SAFETY: the caller's promise.
        unsafe { self.block.cast::<Segment>().write_unaligned([first + self.counter, second]) }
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
