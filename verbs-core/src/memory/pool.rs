//! Pools: registrations cut into [`Buf`]s.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::buf::Header;
use super::{Access, Block, Buf, Mr};
use crate::domain::{PdCore, ProtectionDomain};
use crate::error::{ErrorKind, Result};
use crate::handle::{lock, sole_owner};
use crate::qp::Sge;

/// Buffers start on cache lines, so that the device and the CPU never share one.
const ALIGN: usize = 64;

/// A fixed number of equal [`Buf`]s in one registration. Clones share the pool, which lives as
/// long as any of its buffers. Taking and returning a buffer never allocates.
///
/// [`ProtectionDomain::alloc_pool`] makes one of fresh host memory.
#[derive(Clone)]
pub struct BufPool(Arc<Pool>);

pub(super) struct Pool {
    #[expect(clippy::vec_box, reason = "a Buf is one pointer to its header")]
    free: Mutex<Vec<Box<Header>>>,
    count: usize,
    size: u32,
    mr: Mr,
}

impl Pool {
    pub(super) fn put(&self, header: Box<Header>) {
        lock(&self.free).push(header);
    }
}

impl BufPool {
    /// Zeroes a block, such as one of huge pages, and cuts it into as many buffers of `size` bytes
    /// as fit. Each starts at a multiple of 64 bytes.
    pub fn from_block(
        pd: &(impl ProtectionDomain + ?Sized),
        block: Block,
        size: usize,
    ) -> Result<Self> {
        Self::cut(pd.as_pd().core(), block, size)
    }

    pub(crate) fn allocate(pd: &Arc<PdCore>, count: usize, size: usize) -> Result<Self> {
        pd.context().require_data_path("registering memory")?;
        let Some(len) = stride(pd, size)?.checked_mul(count).filter(|&len| len > 0) else {
            let cause = format!("a pool cannot have {count} buffers of {size} bytes");
            return Err(pd.context().error(ErrorKind::InvalidInput, cause));
        };
        Self::cut(pd, Block::pages(len)?, size)
    }

    fn cut(pd: &Arc<PdCore>, mut block: Block, size: usize) -> Result<Self> {
        let stride = stride(pd, size)?;
        let (start, len) = (block.as_ptr(), block.len());
        let skip = start.addr().wrapping_neg() % ALIGN;
        let count = len.saturating_sub(skip) / stride;
        if count == 0 {
            let cause = format!("a block of {len} bytes holds no aligned buffer of {size}");
            return Err(pd.context().error(ErrorKind::InvalidInput, cause));
        }
        block.zero(len);
        // SAFETY: the block is the only user of its memory, and it moves into the registration.
        // Without remote access, the device touches only the buffers that requests name.
        let mr = unsafe { Mr::by_address(pd, start, len, Access::LOCAL_WRITE, Box::new(block)) }?;
        let (first, size, (lkey, _)) = (start.expose_provenance() + skip, size as u32, mr.keys());
        let header = |index: usize| {
            let sge = Sge::new((first + index * stride) as u64, size, lkey);
            Box::new(Header { sge, capacity: size, keys: pd.keys, next: None, pool: None })
        };
        let free = Mutex::new((0..count).rev().map(header).collect());
        Ok(Self(Arc::new(Pool { free, count, size, mr })))
    }

    /// A buffer at its full length, or `None` if all are out. It holds what its last user left.
    pub fn get(&self) -> Option<Buf> {
        self.take(self.0.size)
    }

    /// A buffer whose capacity is `size`, or the pool's size if that is less.
    fn take(&self, size: u32) -> Option<Buf> {
        let mut header = lock(&self.0.free).pop()?;
        header.capacity = size.min(self.0.size);
        header.sge = Sge::new(header.sge.address(), header.capacity, header.sge.lkey());
        header.pool = Some(Arc::clone(&self.0));
        // SAFETY: `cut` made one header for each zeroed piece of at least this size.
        Some(unsafe { Buf::new(header) })
    }

    /// The size of each buffer in bytes.
    pub fn buf_size(&self) -> usize {
        self.0.size as usize
    }

    /// How many buffers the pool has, in or out.
    pub fn count(&self) -> usize {
        self.0.count
    }

    /// How many buffers are in the pool now.
    pub fn available(&self) -> usize {
        lock(&self.0.free).len()
    }

    /// Deregisters now and reports a failure, which dropping does not. It is `Busy` while a clone
    /// or a buffer is out; the last of them then deregisters it.
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "pool")?.mr.close()
    }
}

fn stride(pd: &PdCore, size: usize) -> Result<usize> {
    if u32::try_from(size).is_err() {
        let cause = format!("a buffer must be under 4 GiB, not {size} bytes; use a Region");
        return Err(pd.context().error(ErrorKind::MessageTooLong, cause));
    }
    Ok(size.max(1).next_multiple_of(ALIGN))
}

impl fmt::Debug for BufPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufPool({} of {} x {} bytes)", self.available(), self.count(), self.buf_size())
    }
}

/// The pools behind `alloc_buf`: for each power of two from 64 bytes to 64 KiB, a list of pools
/// that double in size from 64 KiB to 4 MiB.
#[derive(Default)]
pub(crate) struct BufCache {
    classes: [Mutex<Vec<BufPool>>; 11],
}

impl BufCache {
    pub(crate) fn get(&self, pd: &Arc<PdCore>, len: usize) -> Result<Buf> {
        let size = stride(pd, len)?.next_power_of_two();
        let Some(class) = self.classes.get((size / ALIGN).ilog2() as usize) else {
            return Self::fresh(&BufPool::allocate(pd, 1, len)?, len, pd);
        };
        let mut pools = lock(class);
        let mut buf = match pools.iter().rev().find_map(|pool| pool.take(len as u32)) {
            Some(buf) => buf,
            None => {
                let bytes = (64 << 10) << pools.len().min(6);
                // Near the locked-memory limit, a small pool may still fit.
                let pool =
                    BufPool::allocate(pd, bytes / size, size).or_else(|error| {
                        match error.kind() {
                            ErrorKind::MemoryLimit => {
                                BufPool::allocate(pd, 4096usize.div_ceil(size), size)
                            }
                            _ => Err(error),
                        }
                    })?;
                let buf = Self::fresh(&pool, len, pd)?;
                pools.push(pool);
                buf
            }
        };
        drop(pools);
        buf.fill(0);
        Ok(buf)
    }

    fn fresh(pool: &BufPool, len: usize, pd: &PdCore) -> Result<Buf> {
        pool.take(len as u32).ok_or_else(|| pd.context().error(ErrorKind::Other, "an empty pool"))
    }

    pub(crate) fn close(self) -> Result<()> {
        let pools = self.classes.iter().flat_map(|class| std::mem::take(&mut *lock(class)));
        pools.map(BufPool::close).fold(Ok(()), Result::and)
    }
}
