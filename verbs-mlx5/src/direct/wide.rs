//! Copies of a page's WQE for the pages after it, with AVX2.
//!
//! Writing a ring is bound by its stores, and this has two for each WQE where the general code has six.
//! That takes a fifth off a page's time.

use std::arch::x86_64::*;

use verbs_core::provider::SidePart;

use super::wqe::{self, BLOCK, Segment};

/// A read or a write of one SGE on a connected queue pair: the control segment, the remote address and
/// the SGE.
pub(super) type PageWqe = [Segment; 3];

/// Whether [`repeat`] can write these pages on this CPU. It multiplies 32 bits by 32.
#[inline(always)]
pub(super) fn takes([local, remote]: &[SidePart<'_>; 2]) -> bool {
    local.stride | remote.stride <= u32::MAX.into() && is_x86_feature_detected!("avx2")
}

/// Writes `count` WQEs, a block apart from `to` on. They are like `first`, but their counters go up from
/// its own, and each has the next address of the local side and of the remote one.
///
/// # Safety
/// This [`takes`] the sides, which have that many pages. There is room for that many blocks, and the
/// counter does not wrap among them.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) unsafe fn repeat(
    first: PageWqe,
    [local, remote]: [SidePart<'_>; 2],
    to: *mut u8,
    count: usize,
) {
    // The words are kept in the CPU's order, for the arithmetic, and are swapped as they are stored.
    let [[counted, flags], [_, rkey], [len_and_lkey, _]] =
        first.map(|segment| segment.map(u64::from_be));
    let words = |[a, b, c, d]: [u64; 4]| _mm256_setr_epi64x(a as i64, b as i64, c as i64, d as i64);
    let half = |[a, b]: [u64; 2]| _mm_set_epi64x(b as i64, a as i64);
    let mut head = words([counted, flags, remote.address, rkey]);
    let one_block = words([1 << (48 - 8 * wqe::COUNTER), 0, 0, 0]);
    let remote_stride = words([0, 0, remote.stride, 0]);
    let (sge, local_stride) = (half([len_and_lkey, local.address]), half([0, local.stride]));
    let swap = _mm_setr_epi8(7, 6, 5, 4, 3, 2, 1, 0, 15, 14, 13, 12, 11, 10, 9, 8);
    let swap_head = _mm256_broadcastsi128_si256(swap);

    for page in 0..count {
        // SAFETY: the caller's promise.
        unsafe {
            let [near, far] = [local, remote].map(|side| *side.indices.get_unchecked(page) as i32);
            let far =
                _mm256_add_epi64(head, _mm256_mul_epu32(_mm256_set1_epi32(far), remote_stride));
            let near = _mm_add_epi64(sge, _mm_mul_epu32(_mm_set1_epi32(near), local_stride));
            let block = to.add(page * BLOCK).cast::<__m256i>();
            block.write_unaligned(_mm256_shuffle_epi8(far, swap_head));
            block.add(1).cast::<__m128i>().write_unaligned(_mm_shuffle_epi8(near, swap));
        }
        head = _mm256_add_epi64(head, one_block);
    }
}
