//! The highest of many page indices.

/// The highest of `numbers`, or 0.
#[inline]
pub(crate) fn highest(numbers: &[u32]) -> u32 {
    #[inline(always)]
    fn fold(numbers: &[u32]) -> u32 {
        numbers.iter().fold(0, |highest, &number| highest.max(number))
    }
    // x86-64 is sure to have only SSE2, which has no unsigned maximum. This saves 3 instructions a page.
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide(numbers: &[u32]) -> u32 {
            fold(numbers)
        }
        // SAFETY: the CPU has the feature.
        return unsafe { wide(numbers) };
    }
    fold(numbers)
}
