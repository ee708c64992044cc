//! The register that send doorbells are written to.

use std::arch::x86_64::__m128i;
use std::ptr;

use super::barrier;
use super::wqe::{BLOCK, SEGMENT};
use crate::QpRings;

/// With BlueFlame the register has two halves that are used in turn, and takes a whole WQE, which
/// saves the device from fetching it. No lock guards it, so it must be a thread domain's.
pub(super) struct Register {
    start: *mut u8,
    /// The half that the latest doorbell went to.
    latest: *mut u8,
    /// The bits in which the addresses of the halves differ.
    toggle: usize,
    /// The most segments of a WQE that is copied, without inline data and with it.
    most: [u8; 2],
}

impl Default for Register {
    fn default() -> Self {
        Self { start: ptr::null_mut(), latest: ptr::null_mut(), toggle: 0, most: [0; 2] }
    }
}

impl Register {
    /// Becomes the register of `rings`. False if it is another already.
    pub(super) fn adopt(&mut self, rings: &QpRings) -> bool {
        let (start, half) = (rings.doorbell.cast::<u8>(), rings.blueflame_size as usize);
        if self.start.is_null() {
            // libmlx5's own switches, which are on with any value but 0.
            let switch = |name| std::env::var_os(name).map(|value| value != "0");
            let room = if switch("MLX5_SHUT_UP_BF") == Some(true) { 0 } else { half / SEGMENT };
            let room = room.try_into().unwrap_or(u8::MAX);
            let always = switch("MLX5_POST_SEND_PREFER_BF") != Some(false);
            let toggle = start.addr() ^ (start.addr() + half);
            let (latest, most) = (start.wrapping_add(half), [if always { room } else { 0 }, room]);
            *self = Self { start, latest, toggle, most };
        }
        self.start == start
    }

    /// Whether a WQE that is alone in its doorbell is to be copied.
    #[inline(always)]
    pub(super) fn takes(&self, segments: u8, inline: bool) -> bool {
        segments > 1 && segments <= self.most[usize::from(inline)]
    }

    /// Rings with the first word of the last WQE. Reading that back from the ring would wait until every
    /// WQE had reached the cache.
    ///
    /// # Safety
    /// The register's thread domain is alive.
    #[inline(always)]
    pub(super) unsafe fn ring(&mut self, word: u64) {
        // SAFETY: the caller's promise. One store of 8 bytes is one write on the bus.
        self.write(|to| unsafe { to.cast::<u64>().write_volatile(word) });
    }

    /// Rings with a copy of a WQE's blocks, from the lowest address up.
    ///
    /// # Safety
    /// As for [`Self::ring`]. The blocks are of a live ring, and the register [takes](Self::takes) the WQE.
    #[inline(always)]
    pub(super) unsafe fn copy(&mut self, blocks: impl Iterator<Item = *const u8>) {
        self.write(|mut to| {
            for block in blocks {
                for offset in (0..BLOCK).step_by(SEGMENT) {
                    // SAFETY: the caller's promise, and both halves are aligned to a block. The
                    // stores are volatile, so they cannot become a `memcpy`, which keeps no order.
                    unsafe {
                        let bytes = block.add(offset).cast::<__m128i>().read_unaligned();
                        to.add(offset).cast::<__m128i>().write_volatile(bytes);
                    }
                }
                to = to.wrapping_add(BLOCK);
            }
        });
    }

    #[inline(always)]
    fn write(&mut self, write: impl FnOnce(*mut u8)) {
        let to = self.latest.map_addr(|address| address ^ self.toggle);
        self.latest = to;
        barrier::around_register_write(|| write(to));
    }
}
