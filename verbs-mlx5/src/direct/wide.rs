//! The WQEs of a run of pages, with AVX2.
//!
//! Writing a ring is bound by its stores, and this has two for each WQE where the general code has six.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::slice;

use verbs_core::provider::{SidePart, prefetch};

use super::cursor::{AHEAD, Head};
use super::wqe::{self, BLOCK, Segment};

/// A read or a write of one SGE on a connected queue pair: the control segment, the remote address and
/// the SGE.
pub(super) type PageWqe = [Segment; 3];

/// Whether [`write`] can write these pages on this CPU. It multiplies 32 bits by 32.
#[inline(always)]
pub(super) fn takes([local, remote]: &[SidePart<'_>; 2]) -> bool {
    local.stride | remote.stride <= u32::MAX.into() && is_x86_feature_detected!("avx2")
}

/// Writes a WQE and the id for each page, and moves `head` past them. They are like the given WQE, whose
/// counter is 0, but each has the next address of the local side and of the remote one.
///
/// # Safety
/// This [`takes`] the sides, which have equally many pages. The ring is alive and has room for them, and
/// `ids` has a place for each of its blocks.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn write(
    &[[first, flags], [_, rkey], [len_and_lkey, _]]: &PageWqe,
    [local, remote]: &[SidePart<'_>; 2],
    wr_id: u64,
    (head, ids): (&mut Head, *mut u64),
) {
    // The words are kept in the CPU's order, for the arithmetic, and are swapped as they are stored.
    let words = |[a, b, c, d]: [u64; 4]| _mm256_setr_epi64x(a as i64, b as i64, c as i64, d as i64);
    let half = |[a, b]: [u64; 2]| _mm_set_epi64x(b as i64, a as i64);
    let sge = half([u64::from_be(len_and_lkey), local.address]);
    let one_block = words([1 << (48 - 8 * wqe::COUNTER), 0, 0, 0]);
    // Where the compiler sees how these are made, it multiplies by all 64 bits, in 6 more instructions.
    let (remote_stride, local_stride) =
        black_box((words([0, 0, remote.stride, 0]), half([0, local.stride])));
    let swap = _mm_setr_epi8(7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8);
    let swap_front = _mm256_broadcastsi128_si256(swap);

    let (mut at, mut start) = (head.cursor(), 0);
    while start < local.indices.len() {
        let count = at.blocks_to_end().min(local.indices.len() - start);
        let first = u64::from_be(first | at.counter_in_word());
        let mut front = words([first, u64::from_be(flags), remote.address, u64::from_be(rkey)]);
        let (mut block, ids) = (at.block(), ids.wrapping_byte_add(at.id_offset()));
        // SAFETY: the caller's promise, and that many blocks come before the ring's end.
        unsafe {
            for page in start..start + count {
                // This loop is quicker than the general one, so it looks further ahead.
                prefetch(block.wrapping_add(2 * AHEAD));
                prefetch(ids.add(page - start));
                let index = |side: &SidePart<'_>| *side.indices.get_unchecked(page) as i32;
                let far = _mm256_mul_epu32(_mm256_set1_epi32(index(remote)), remote_stride);
                let near = _mm_mul_epu32(_mm_set1_epi32(index(local)), local_stride);
                let (far, near) = (_mm256_add_epi64(front, far), _mm_add_epi64(sge, near));
                let to = block.cast::<__m256i>();
                to.write_unaligned(_mm256_shuffle_epi8(far, swap_front));
                to.add(1).cast::<__m128i>().write_unaligned(_mm_shuffle_epi8(near, swap));
                (front, block) = (_mm256_add_epi64(front, one_block), block.wrapping_add(BLOCK));
            }
            slice::from_raw_parts_mut(ids, count).fill(wr_id);
        }
        (at, start) = (at.after(count as u32), start + count);
    }
    head.move_to(at);
}

#[cfg(test)]
mod tests {
    use verbs_core::provider::Opcode;
    use verbs_core::raw::Sge;

    use super::super::cursor::Place;
    use super::*;

    const BLOCKS: usize = 16;

    #[test]
    fn any_run_from_any_place_is_what_single_wqes_would_be_and_nothing_else_is_written() {
        let near: Vec<_> = (0..BLOCKS as u32).map(|page| u32::MAX - 7 * page).collect();
        let far: Vec<_> = (0..BLOCKS as u32).map(|page| page * page).collect();
        let control = wqe::control(wqe::QpNumber::new(0xab_cdef), Opcode::Write, 3, 0, 0);
        let segments = |[local, remote]: [u64; 2]| {
            [control, wqe::remote((remote, 0x1122_3344)), wqe::data(&Sge::new(local, 300, 0x55aa))]
        };
        // The counter carries out of its low byte, and then wraps.
        for posted in (240..260).chain(0xfff0..0x1_0004) {
            for count in 1..=BLOCKS {
                let sides = [
                    SidePart { indices: &near[..count], address: 0x1234, stride: u32::MAX.into() },
                    SidePart { indices: &far[..count], address: 0x7fff_ffff_f000, stride: 4096 },
                ];
                let written = |is_wide: bool| {
                    let (mut ring, mut ids) = ([[0xee_u8; BLOCK]; BLOCKS + 1], [0; BLOCKS + 1]);
                    let mut head = Head::new(ring.as_mut_ptr().cast(), BLOCKS as u32);
                    head.move_to(head.cursor().after(posted));
                    if is_wide {
                        // SAFETY: it takes the sides, and the ring has room for them.
                        unsafe {
                            write(&segments([0; 2]), &sides, 9, (&mut head, ids.as_mut_ptr()))
                        };
                        return (ring, ids, head.cursor().counter());
                    }
                    for page in 0..count {
                        let address = |side: SidePart<'_>| {
                            side.address + u64::from(side.indices[page]) * side.stride
                        };
                        let (at, [control, rest @ ..]) =
                            (head.cursor(), segments(sides.map(address)));
                        // SAFETY: the block is in the ring.
                        unsafe {
                            at.put(&mut 1, rest);
                            at.put_control(control);
                        }
                        ids[at.id_offset() / size_of::<u64>()] = 9;
                        head.move_to(at.after(1));
                    }
                    (ring, ids, head.cursor().counter())
                };
                assert_eq!(takes(&sides), is_x86_feature_detected!("avx2"));
                if takes(&sides) {
                    assert_eq!(written(true), written(false), "{count} pages after {posted}");
                }
            }
        }
    }
}
