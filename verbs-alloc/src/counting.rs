//! Counting another allocator's blocks, and capping them.

use std::collections::BTreeMap;
use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use verbs_core::provider::lock;
use verbs_core::{AllocRequest, Allocation, Allocator, Block, Error, ErrorKind, Result};

/// What a [`Counting`] allocator has seen, of one resource type or of all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Blocks that are live now.
    pub blocks: usize,
    /// Their lengths, added up.
    pub bytes: usize,
    /// The most that `bytes` has been.
    pub peak_bytes: usize,
    /// Blocks given out so far, whether freed or not.
    pub allocated: u64,
    /// Requests left to the provider, whose memory is neither counted nor capped.
    pub defaulted: u64,
    /// Requests refused, by a cap or by the allocator inside.
    pub refused: u64,
}

/// Counts another allocator's live blocks and bytes by resource type, and refuses what would
/// exceed a cap. Clones share the counts and the caps, so keep one to read them.
///
/// ```
/// use rdma_verbs::alloc::{Counting, Pages};
/// use rdma_verbs::{AllocRequest, Allocator};
///
/// let counting = Counting::new(Pages::new()).max_bytes(8192);
/// let block = counting.allocate(AllocRequest::new(5000, 64, 7))?;
/// assert_eq!(counting.counts_of(7).bytes, 5000);
/// assert!(counting.allocate(AllocRequest::new(5000, 64, 7)).is_err());
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Counting {
    inner: Arc<dyn Allocator>,
    books: Arc<Mutex<Books>>,
}

#[derive(Default)]
struct Books {
    all: Account,
    by_type: BTreeMap<u64, Account>,
}

#[derive(Default)]
struct Account {
    counts: Counts,
    max_blocks: Option<usize>,
    max_bytes: Option<usize>,
}

impl Books {
    /// The two accounts that a request of this type is in.
    fn of(&mut self, resource_type: u64) -> [&mut Account; 2] {
        [&mut self.all, self.by_type.entry(resource_type).or_default()]
    }

    fn record(&mut self, resource_type: u64, change: impl Fn(&mut Counts)) {
        self.of(resource_type).into_iter().for_each(|account| change(&mut account.counts));
    }

    /// Counts a block of `len` bytes, unless that would exceed a cap.
    fn admit(&mut self, resource_type: u64, len: usize) -> Result<()> {
        let [all, one] = self.of(resource_type);
        let excess = all.excess(len).map(|cause| cause + " in all").or_else(|| {
            one.excess(len).map(|cause| format!("{cause} for resource type {resource_type:#x}"))
        });
        if let Some(cause) = excess {
            return Err(Error::new(ErrorKind::OutOfMemory, cause));
        }
        self.record(resource_type, |counts| {
            counts.blocks += 1;
            counts.bytes += len;
            counts.peak_bytes = counts.peak_bytes.max(counts.bytes);
            counts.allocated += 1;
        });
        Ok(())
    }
}

impl Account {
    fn excess(&self, len: usize) -> Option<String> {
        let Counts { blocks, bytes, .. } = self.counts;
        if let Some(most) = self.max_blocks.filter(|&most| blocks >= most) {
            return Some(format!("one more block would exceed the cap of {most} blocks"));
        }
        let most = self.max_bytes.filter(|&most| bytes.saturating_add(len) > most)?;
        Some(format!("{bytes} live bytes and {len} more would exceed the cap of {most} bytes"))
    }
}

/// Takes a block off the books when it is dropped.
struct Entry {
    books: Arc<Mutex<Books>>,
    resource_type: u64,
    len: usize,
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&self.books).record(self.resource_type, |counts| {
            counts.blocks -= 1;
            counts.bytes -= self.len;
        });
    }
}

impl Counting {
    /// Counts what `inner` gives, without caps.
    pub fn new(inner: impl Allocator) -> Self {
        Self { inner: Arc::new(inner), books: Arc::default() }
    }

    /// Caps the live bytes of all types together.
    pub fn max_bytes(self, bytes: usize) -> Self {
        lock(&self.books).all.max_bytes = Some(bytes);
        self
    }

    /// Caps the live blocks of all types together.
    pub fn max_blocks(self, blocks: usize) -> Self {
        lock(&self.books).all.max_blocks = Some(blocks);
        self
    }

    /// Caps the live bytes of one type.
    pub fn max_bytes_of(self, resource_type: u64, bytes: usize) -> Self {
        lock(&self.books).by_type.entry(resource_type).or_default().max_bytes = Some(bytes);
        self
    }

    /// Caps the live blocks of one type.
    pub fn max_blocks_of(self, resource_type: u64, blocks: usize) -> Self {
        lock(&self.books).by_type.entry(resource_type).or_default().max_blocks = Some(blocks);
        self
    }

    /// The counts of all types together.
    pub fn counts(&self) -> Counts {
        lock(&self.books).all.counts
    }

    /// The counts of one type.
    pub fn counts_of(&self, resource_type: u64) -> Counts {
        lock(&self.books).by_type.get(&resource_type).map(|one| one.counts).unwrap_or_default()
    }

    /// The counts of each type that has been asked for.
    pub fn counts_by_type(&self) -> BTreeMap<u64, Counts> {
        let books = lock(&self.books);
        let all = books.by_type.iter().map(|(&resource_type, one)| (resource_type, one.counts));
        all.filter(|(_, counts)| *counts != Counts::default()).collect()
    }

    fn count(&self, resource_type: u64, block: Block) -> Result<Block> {
        let (start, len) = (block.as_ptr(), block.len());
        lock(&self.books).admit(resource_type, len)?;
        let entry = Entry { books: Arc::clone(&self.books), resource_type, len };
        // SAFETY: this is the memory of `block`, which is never null, and moves into the new one.
        Ok(unsafe { Block::from_raw(NonNull::new_unchecked(start), len, (block, entry)) })
    }
}

impl Allocator for Counting {
    fn allocate(&self, request: AllocRequest) -> Result<Allocation> {
        let resource_type = request.resource_type;
        // Only the answer tells whether the request takes memory, and how much.
        let answer = match self.inner.allocate(request) {
            Ok(Allocation::Block(block)) => self.count(resource_type, block).map(Allocation::Block),
            other => other,
        };
        lock(&self.books).record(resource_type, |counts| match answer {
            Ok(Allocation::Block(_)) => {}
            Ok(_) => counts.defaulted += 1,
            Err(_) => counts.refused += 1,
        });
        answer
    }
}

impl fmt::Debug for Counting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Counting").field(&self.counts()).finish()
    }
}
