//! A mapping for each request.

use verbs_core::{AllocRequest, Allocation, Allocator, Block, Device, Result};

use crate::layout;
use crate::mapping::Mapping;

/// Gives each request fresh pages of its own, at any alignment, and on one NUMA node if you like.
///
/// A doorbell record of 8 bytes takes a whole page too. For thousands of queues, use
/// [`HugePages`](crate::HugePages), or an [`Arena`](crate::Arena) over a [`block`](Self::block).
#[doc(alias = "Numa", alias = "mbind")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pages {
    node: Option<u32>,
}

impl Pages {
    /// Pages from wherever the process's memory policy takes them.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pages of the NUMA node that `device` is attached to, or of any if the kernel names none.
    pub fn near(device: &Device) -> Self {
        Self { node: device.numa_node() }
    }

    /// Pages of that NUMA node only. If there is no such node, each request is refused.
    pub fn on_node(node: u32) -> Self {
        Self { node: Some(node) }
    }

    /// The NUMA node that the pages are bound to.
    pub fn node(&self) -> Option<u32> {
        self.node
    }

    /// `len` bytes, for a region, a buffer pool or an arena.
    ///
    /// # Errors
    /// `OutOfMemory`, and `InvalidInput` if `len` is 0 or there is no such node.
    pub fn block(&self, len: usize) -> Result<Block> {
        Ok(Mapping::pages(layout::checked(len, 1)?, self.node)?.into_block(len))
    }
}

impl Allocator for Pages {
    fn allocate(&self, request: AllocRequest) -> Result<Allocation> {
        Ok(Mapping::pages(layout::of(request)?, self.node)?.into_block(request.size).into())
    }
}
