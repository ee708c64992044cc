//! Where a work queue's ring is, once it is known to be of a kind that the direct path can write.

use crate::Ring;

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) start: *mut u8,
    pub(super) end: *mut u8,
    pub(super) stride: usize,
    pub(super) doorbell: *mut u32,
    /// The most entries for one doorbell: at least 1, and no more than the ring has.
    pub(super) max_batch: u16,
}

impl Layout {
    /// That of a queue that takes no requests.
    const NONE: Self = Self {
        start: std::ptr::null_mut(),
        end: std::ptr::null_mut(),
        stride: 0,
        doorbell: std::ptr::null_mut(),
        max_batch: 1,
    };

    /// `None` unless the ring has one of `strides`, and `needed` entries that 16 bits can count.
    pub(super) fn of(ring: &Ring, strides: &[usize], needed: u32) -> Option<Self> {
        if needed == 0 {
            return Some(Self::NONE);
        }
        let (start, stride) = (ring.start?.as_ptr(), ring.stride as usize);
        let max_batch = ring.max_batch?.min(ring.entries) as u16;
        let is_known = strides.contains(&stride)
            && start.addr().is_multiple_of(stride.min(64))
            && ring.entries.is_power_of_two()
            && (needed..=1 << 15).contains(&ring.entries)
            && max_batch > 0;
        let end = start.wrapping_add(ring.entries as usize * stride);
        is_known.then_some(Self {
            start,
            end,
            stride,
            doorbell: ring.doorbell?.as_ptr(),
            max_batch,
        })
    }
}
