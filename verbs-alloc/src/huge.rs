//! Many blocks in each huge page.

use std::alloc::Layout;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use verbs_core::provider::{ErrorExt, lock};
use verbs_core::{AllocRequest, Allocation, Allocator, Block, Device, Error, ErrorKind, Result};

use crate::layout::{self, CACHE_LINE, in_whole, page_size};
use crate::mapping::Mapping;
use crate::packer::Packer;

/// Where huge pages come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backing {
    /// The kernel's reserved pool while that has pages, and otherwise as `Transparent`.
    #[default]
    Any,
    /// Only the reserved pool (`vm.nr_hugepages`). When it is empty, requests are refused.
    #[doc(alias = "MAP_HUGETLB")]
    Explicit,
    /// Only aligned ordinary memory that the kernel is asked to back with huge pages.
    #[doc(alias = "MADV_HUGEPAGE")]
    Transparent,
}

/// The memory that a [`HugePages`] has now, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HugeUsage {
    /// What live blocks take, each rounded up to whole cache lines.
    pub used: usize,
    /// Mapped from the reserved pool: certainly huge pages.
    pub explicit: usize,
    /// Mapped for transparent huge pages, which the kernel gives unless memory is fragmented.
    pub transparent: usize,
    /// Mapped as the same fallback while transparent huge pages were turned off: small pages.
    pub ordinary: usize,
}

impl HugeUsage {
    /// All that is mapped.
    pub fn mapped(&self) -> usize {
        self.explicit + self.transparent + self.ordinary
    }
}

/// Packs rings and doorbell records into huge pages, no two in one cache line.
///
/// It maps pages as it needs them, and unmaps each when its last block is freed. Clones share the
/// pages. [`usage`](Self::usage) says which kind it got.
///
/// ```
/// let huge = rdma_verbs::alloc::HugePages::new();
/// let block = huge.block(1 << 20)?;
/// assert_eq!(huge.usage().mapped(), huge.page_size());
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
pub struct HugePages {
    source: HugePagesBuilder,
    chunks: Arc<Mutex<Vec<Chunk>>>,
}

/// One mapping. Only its blocks keep it alive.
struct Chunk {
    packer: Weak<Packer>,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Explicit,
    Transparent,
    Ordinary,
}

/// The options of [`HugePages`].
#[derive(Clone, Debug)]
#[must_use]
pub struct HugePagesBuilder {
    page_size: usize,
    backing: Backing,
    node: Option<u32>,
}

impl HugePagesBuilder {
    /// The size of a page in bytes. The default is 2 MiB. Transparent huge pages have the kernel's
    /// size whatever this is, and it is then only the unit in which memory is mapped.
    pub fn page_size(self, page_size: usize) -> Self {
        Self { page_size, ..self }
    }

    /// Where the pages come from. The default is [`Backing::Any`].
    pub fn backing(self, backing: Backing) -> Self {
        Self { backing, ..self }
    }

    /// Takes pages of the NUMA node that `device` is attached to, or of any if the kernel names none.
    pub fn near(self, device: &Device) -> Self {
        Self { node: device.numa_node(), ..self }
    }

    /// Takes pages of that NUMA node only.
    pub fn on_node(self, node: u32) -> Self {
        Self { node: Some(node), ..self }
    }

    /// Checks the page size and the node. No huge page is taken yet.
    ///
    /// # Errors
    /// `InvalidInput` if the size is no power of two above that of an ordinary page, or there is no such
    /// node.
    pub fn build(self) -> Result<HugePages> {
        if !self.page_size.is_power_of_two() || self.page_size <= page_size() {
            let cause = format!("{} bytes is not the size of a huge page", self.page_size);
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        if self.node.is_some() {
            Mapping::pages(Layout::new::<u8>(), self.node)?;
        }
        Ok(HugePages { source: self, chunks: Arc::default() })
    }

    /// Maps `chunk`, which is in whole huge pages.
    fn map(&self, chunk: Layout) -> Result<(Mapping, Kind)> {
        if self.backing != Backing::Transparent {
            // The kernel aligns these to one page, so a greater alignment takes spare pages.
            let len = chunk.size() + (chunk.align() - self.page_size);
            match Mapping::huge_pages(len, self.page_size, self.node) {
                Ok(mapping) => return Ok((mapping, Kind::Explicit)),
                Err(error) if self.backing == Backing::Explicit => return Err(self.advise(error)),
                Err(_) => {}
            }
        }
        let mapping = Mapping::pages(chunk, self.node)?;
        let kind = if mapping.prefer_huge() { Kind::Transparent } else { Kind::Ordinary };
        Ok((mapping, kind))
    }

    fn advise(&self, error: Error) -> Error {
        let size = self.page_size >> 10;
        if error.kind() != ErrorKind::OutOfMemory {
            let cause = format!("the kernel offers no huge pages of {size} KiB");
            return error.with_kind(ErrorKind::Unsupported).because(cause);
        }
        let root = match self.node {
            Some(node) => format!("/sys/devices/system/node/node{node}"),
            None => "/sys/kernel/mm".to_owned(),
        };
        let remedy = format!("reserve more in {root}/hugepages/hugepages-{size}kB/nr_hugepages");
        error.because("too few huge pages are free").with_remedy(remedy)
    }
}

impl HugePages {
    /// Pages of 2 MiB, of [any backing](Backing::Any) and any NUMA node.
    pub fn new() -> Self {
        Self { source: Self::builder(), chunks: Arc::default() }
    }

    /// Starts with those defaults.
    pub fn builder() -> HugePagesBuilder {
        HugePagesBuilder { page_size: 2 << 20, backing: Backing::Any, node: None }
    }

    /// `len` bytes on huge pages of their own, for a region, a buffer pool or an arena.
    ///
    /// # Errors
    /// `OutOfMemory` if the host, or with [`Backing::Explicit`] the reserved pool, has too few pages.
    /// `Unsupported` if that pool has no pages of this size, and `InvalidInput` if `len` is 0.
    pub fn block(&self, len: usize) -> Result<Block> {
        self.cut(in_whole(layout::checked(len, 1)?, self.page_size())?, len)
    }

    /// The size of a page in bytes.
    pub fn page_size(&self) -> usize {
        self.source.page_size
    }

    /// The NUMA node that the pages are bound to.
    pub fn node(&self) -> Option<u32> {
        self.source.node
    }

    /// How much memory it has now, and of which kind.
    pub fn usage(&self) -> HugeUsage {
        let mut usage = HugeUsage::default();
        for chunk in lock(&self.chunks).iter() {
            let Some(packer) = chunk.packer.upgrade() else { continue };
            usage.used += packer.used();
            *match chunk.kind {
                Kind::Explicit => &mut usage.explicit,
                Kind::Transparent => &mut usage.transparent,
                Kind::Ordinary => &mut usage.ordinary,
            } += packer.whole().len();
        }
        usage
    }

    fn cut(&self, room: Layout, len: usize) -> Result<Block> {
        // Held while mapping, so that threads which all find no room add one page between them.
        let mut chunks = lock(&self.chunks);
        chunks.retain(|chunk| chunk.packer.strong_count() > 0);
        let mut mapped = 0;
        for packer in chunks.iter().filter_map(|chunk| chunk.packer.upgrade()) {
            if let Some(block) = packer.cut(room, len) {
                return Ok(block);
            }
            mapped += packer.whole().len();
        }
        let least = in_whole(room, self.page_size())?;
        let roomy = layout::checked(chunk_len(room, self.page_size(), mapped), least.align())?;
        let (mapping, kind) = match self.source.map(roomy) {
            Err(_) if roomy != least => self.source.map(least),
            other => other,
        }?;
        let packer = Packer::new(mapping.into_block(usize::MAX));
        chunks.push(Chunk { packer: Arc::downgrade(&packer), kind });
        packer.cut(room, len).ok_or_else(|| Error::new(ErrorKind::Other, "new pages have no room"))
    }
}

/// How much to map for `room` when `mapped` bytes are full.
///
/// A ring is often just over a power of two, and one of just over 1 MiB would waste half of each
/// 2 MiB page. So this takes the number of pages that more such rings would fill best, as long as
/// that adds little to what is mapped.
fn chunk_len(room: Layout, page: usize, mapped: usize) -> usize {
    let (least, stride) = (room.size().next_multiple_of(page), room.pad_to_align().size());
    // In 32nds, so that a nearly perfect fit does not lose to a longer one.
    let waste = |&len: &usize| (len - room.size()) % stride / len.div_ceil(32);
    (least..=least.max(mapped / 16)).step_by(page).take(32).min_by_key(waste).unwrap_or(least)
}

impl Default for HugePages {
    fn default() -> Self {
        Self::new()
    }
}

impl Allocator for HugePages {
    fn allocate(&self, request: AllocRequest) -> Result<Allocation> {
        Ok(self.cut(in_whole(layout::of(request)?, CACHE_LINE)?, request.size)?.into())
    }
}

impl fmt::Debug for HugePages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HugePages")
            .field("page_size", &self.source.page_size)
            .field("backing", &self.source.backing)
            .field("node", &self.source.node)
            .field("usage", &self.usage())
            .finish()
    }
}
