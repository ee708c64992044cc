//! The WQEs of a run of pages, four at a time, with AVX2. Writing a ring is bound by its stores, and
//! this has half as many as the general code.

use std::arch::x86_64::*;
use std::slice;

use verbs_core::provider::{SidePart, prefetch};

use super::cursor::{AHEAD, Head};
use super::wqe::{self, BLOCK, SEGMENT, Segment};

/// The pages of one step: as many as a vector has words.
const LANES: usize = 4;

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
    let all = |word: u64| _mm256_set1_epi64x(word as i64);
    let swap =
        _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0809_0a0b_0c0d_0e0f, 0x0001_0203_0405_0607));
    let addresses = |side: &SidePart<'_>| {
        let (start, stride) = (all(side.address), all(side.stride));
        move |indices| {
            let offsets = _mm256_mul_epu32(_mm256_cvtepu32_epi64(indices), stride);
            _mm256_shuffle_epi8(_mm256_add_epi64(start, offsets), swap)
        }
    };
    let (near, far) = (addresses(local), addresses(remote));
    let one_block: i64 = 1 << (48 - 8 * wqe::COUNTER);

    let (mut at, mut page) = (head.cursor(), 0);
    while page < local.indices.len() {
        let count = at.blocks_to_end().min(local.indices.len() - page);
        // The first words are kept in the CPU's order, for counting.
        let mut firsts = _mm256_add_epi64(
            all(u64::from_be(first | at.counter_in_word())),
            _mm256_setr_epi64x(0, one_block, 2 * one_block, 3 * one_block),
        );
        let (mut block, mut id) = (at.block(), ids.wrapping_byte_add(at.id_offset()));
        let mut step = |[near_indices, far_indices]: [__m128i; 2], count: usize| {
            let segments = [
                [_mm256_shuffle_epi8(firsts, swap), all(flags)],
                [far(far_indices), all(rkey)],
                [all(len_and_lkey), near(near_indices)],
            ];
            prefetch(id.wrapping_byte_add(AHEAD / 2));
            // SAFETY: the caller's promise, and that many blocks come before the ring's end.
            unsafe {
                slice::from_raw_parts_mut(id, count).fill(wr_id);
                put(block, &segments, count);
            }
            firsts = _mm256_add_epi64(firsts, _mm256_set1_epi64x(LANES as i64 * one_block));
            (block, id) = (block.wrapping_add(LANES * BLOCK), id.wrapping_add(LANES));
        };
        let (end, rest) = (page + count, count % LANES);
        // SAFETY: both sides have the pages before `end`, and no other index is loaded.
        unsafe {
            while page < end - rest {
                let load =
                    |side: &SidePart<'_>| _mm_loadu_si128(side.indices.as_ptr().add(page).cast());
                step([load(local), load(remote)], LANES);
                page += LANES;
            }
            let load = |side: &SidePart<'_>| {
                let index = |lane| *side.indices.get_unchecked((end - 1).min(page + lane)) as i32;
                _mm_setr_epi32(index(0), index(1), index(2), 0)
            };
            step([load(local), load(remote)], rest);
        }
        (at, page) = (at.after(count as u32), end);
    }
    head.move_to(at);
}

/// Writes the WQEs of the first `count` lanes. A segment is two vectors: its first words, and its second.
///
/// # Safety
/// There is room for that many blocks at `to`.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn put(to: *mut u8, segments: &[[__m256i; 2]; 3], count: usize) {
    for lane in 0..LANES {
        if lane == count {
            return;
        }
        let block = to.wrapping_add(lane * BLOCK);
        prefetch(block.wrapping_add(AHEAD));
        for (index, &[first, second]) in segments.iter().enumerate() {
            let pair = match lane % 2 {
                0 => _mm256_unpacklo_epi64(first, second),
                _ => _mm256_unpackhi_epi64(first, second),
            };
            let segment = match lane / 2 {
                0 => _mm256_castsi256_si128(pair),
                _ => _mm256_extracti128_si256::<1>(pair),
            };
            // SAFETY: the caller's promise.
            unsafe { _mm_storeu_si128(block.add(index * SEGMENT).cast(), segment) };
        }
    }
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
