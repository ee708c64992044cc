//! Buffers, pools and regions.

mod bufs;
mod device;
mod regions;

use crate::capability::Capability::Memcheck;
use crate::fixture::Released;
use crate::harness::{Env, Result};
use rdma_verbs::{Block, ErrorKind};
use std::ptr::NonNull;

/// What a mapping larger than the address space gives. valgrind answers that itself, with EINVAL.
fn unmappable(env: &Env) -> ErrorKind {
    if env.has(Memcheck) { ErrorKind::InvalidInput } else { ErrorKind::OutOfMemory }
}

/// A block that is not zeroed and starts `skew` bytes into a page.
fn dirty_block(skew: usize, len: usize) -> Result<(Block, Released)> {
    let (pages, released) = (Block::pages(skew + len)?, Released::default());
    // SAFETY: the range is within the fresh, fork-safe pages, which go with the new block.
    unsafe {
        let start = NonNull::new(pages.as_ptr().add(skew)).unwrap();
        start.write_bytes(0xee, len);
        Ok((Block::from_raw(start, len, (pages, released.on_drop())), released))
    }
}
