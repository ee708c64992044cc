//! Telling a write with an immediate value from a message, where the provider
//! [reports both alike](crate::quirks::Quirks::reports_writes_as_sends).
//!
//! A write leaves the receive's buffers alone, so taking it for a message would offer their old
//! contents. Each receive therefore starts with a marker that no peer knows, and that a message
//! overwrites. A write of under 8 bytes still passes for a message, of bytes of the marker.

use std::hash::{BuildHasher, RandomState};

use crate::memory::Bufs;

#[derive(Clone, Copy)]
pub(super) struct RecvMarker(u64);

impl RecvMarker {
    pub(super) fn random() -> Self {
        Self(RandomState::new().hash_one(0))
    }

    /// It differs for each receive, so a buffer that is sent back as it was left does not match.
    pub(super) fn bytes(self, wr_id: u64) -> [u8; 8] {
        (self.0 ^ wr_id).to_ne_bytes()
    }

    /// Whether no message of `len` bytes can have arrived in buffers of `capacity` bytes in all.
    /// `start` gives their bytes.
    pub(super) fn shows_write(
        self,
        wr_id: u64,
        (start, capacity): (impl Iterator<Item = u8>, usize),
        len: u32,
    ) -> bool {
        let (marker, len) = (self.bytes(wr_id), len as usize);
        len > capacity || len >= marker.len() && start.take(marker.len()).eq(marker)
    }
}

/// Puts `bytes` at the start of the buffers, as far as they have room, and returns what was there.
pub(super) fn swap_start(bufs: &mut Bufs, mut bytes: [u8; 8]) -> [u8; 8] {
    if let Some(start) = bufs.capacities_mut().next().and_then(<[u8]>::first_chunk_mut) {
        return std::mem::replace(start, bytes);
    }
    bufs.capacities_mut().flatten().zip(&mut bytes).for_each(|(old, new)| std::mem::swap(old, new));
    bytes
}
