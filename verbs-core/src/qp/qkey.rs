//! The key that datagrams must carry.

use std::hash::{BuildHasher, RandomState};
use std::process;
use std::time::SystemTime;

/// The Q_Key that rdma-core's own tools use.
pub(crate) const DEFAULT_QKEY: u32 = 0x1111_1111;

/// A new key of 31 bits, since the top one marks a key that takes privileges.
pub(super) fn draw() -> u32 {
    // Forked processes have the same `RandomState`s.
    RandomState::new().hash_one((process::id(), SystemTime::now())) as u32 >> 1
}
