//! Buffers, pools and regions.

mod bufs;
mod device;
mod regions;

use crate::fixture::Released;
use crate::harness::Result;
use rdma_verbs::Block;
use std::ptr::NonNull;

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
