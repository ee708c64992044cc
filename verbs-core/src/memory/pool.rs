//! Pools: registrations cut into [`Buf`]s.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::header::{Header, HeaderArray, OwnedHeader};
use super::{Block, Buf, Mr, WhenFull, idle};
use crate::domain::{PdCore, ProtectionDomain};
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::handle::{lock, sole_owner};
use crate::qp::Sge;

/// Buffers start on cache lines, so that the device and the CPU never share one.
pub(super) const ALIGN: usize = 64;

/// A fixed number of equal [`Buf`]s in one registration. Clones share the pool, which lives as
/// long as any of its buffers. Taking and returning a buffer never allocates.
///
/// [`ProtectionDomain::alloc_pool`] makes one of fresh host memory.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, b, .. } = pair();
/// let pool = pd.alloc_pool(16, 4096)?;
/// while let Some(buf) = pool.get() {
///     worker.recv(b, buf, 0)?;
/// }
/// # worker.post(a, Op::send_inline(b"hello"), 1)?;
/// # let done = std::iter::repeat_with(|| next_done(&mut worker)).find(|done| done.tag() == 0).unwrap();
/// // Once a message has been handled, its buffer is posted again. Dropping it would return it to the pool.
/// worker.recv(b, done.into_buf().unwrap(), 0)?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
pub struct BufPool(Arc<Pool>);

pub(super) struct Pool {
    /// It has room for every header, so returning one never allocates.
    free: Mutex<Vec<OwnedHeader>>,
    headers: HeaderArray,
    registered_len: usize,
    size: u32,
    mr: Mr,
}

impl Pool {
    pub(super) fn put(&self, header: OwnedHeader) {
        match self.free.try_lock() {
            Ok(mut free) => free.push(header),
            Err(failure) => {
                drop(failure);
                self.put_contended(header);
            }
        }
    }

    /// In a forked child the lock's holder may be a thread that is gone, so the buffer is leaked.
    #[cold]
    #[inline(never)]
    fn put_contended(&self, header: OwnedHeader) {
        if !self.mr.origin().is_inherited() {
            lock(&self.free).push(header);
        }
    }
}

impl BufPool {
    /// Zeroes a block, such as one of huge pages, and cuts it into as many buffers of `size` bytes
    /// as fit. Each starts at a multiple of 64 bytes.
    ///
    /// # Errors
    /// `InvalidInput` if no buffer fits, and `MessageTooLong` for a `size` of 4 GiB or more.
    /// `MemoryLimit` beyond the locked-memory limit.
    pub fn from_block(
        pd: &(impl ProtectionDomain + ?Sized),
        block: Block,
        size: usize,
    ) -> Result<Self> {
        Self::cut(pd.as_pd().core(), block, size, WhenFull::ReleaseIdle)
    }

    pub(crate) fn allocate(
        pd: &Arc<PdCore>,
        count: usize,
        size: usize,
        when_full: WhenFull,
    ) -> Result<Self> {
        pd.context().require_data_path("registering memory")?;
        let Some(len) = stride(pd, size)?.checked_mul(count).filter(|&len| len > 0) else {
            let cause = format!("a pool cannot have {count} buffers of {size} bytes");
            return Err(pd.context().error(ErrorKind::InvalidInput, cause));
        };
        Self::cut(pd, when_full.run(|| Block::pages(len))?, size, when_full)
    }

    fn cut(pd: &Arc<PdCore>, mut block: Block, size: usize, when_full: WhenFull) -> Result<Self> {
        let stride = stride(pd, size)?;
        let (start, len) = (block.as_ptr(), block.len());
        let skip = start.addr().wrapping_neg() % ALIGN;
        let count = len.saturating_sub(skip) / stride;
        if count == 0 {
            let cause = format!("a block of {len} bytes holds no aligned buffer of {size}");
            return Err(pd.context().error(ErrorKind::InvalidInput, cause));
        }
        let (mut headers, mut free) = when_full.run(|| reserve(pd, count, size))?;
        block.zero(len)?;
        let mr = Mr::of_pool(pd, block, when_full)?;
        let (first, size, (lkey, _)) = (start.expose_provenance() + skip, size as u32, mr.keys());
        headers.extend((0..count).map(|index| {
            let sge = Sge::new((first + index * stride) as u64, size, lkey);
            Header { sge, capacity: size, keys: pd.keys, next: None, pool: None, whole: None }
        }));
        // SAFETY: the pool holds the array. An owner is either in the pool's free list, or in a
        // `Buf`, whose header keeps the pool alive.
        let headers = unsafe { HeaderArray::new(headers, &mut free) };
        Ok(Self(Arc::new(Pool { free: Mutex::new(free), headers, registered_len: len, size, mr })))
    }

    /// A buffer at its full length, or `None` if all are out. It holds what its last user left.
    pub fn get(&self) -> Option<Buf> {
        self.take(self.0.size)
    }

    /// A buffer whose capacity is `size`, or the pool's size if that is less.
    pub(super) fn take(&self, size: u32) -> Option<Buf> {
        let mut header = lock(&self.0.free).pop()?;
        header.capacity = size.min(self.0.size);
        header.sge = Sge::new(header.sge.address(), header.capacity, header.sge.lkey());
        header.pool = Some(Arc::clone(&self.0));
        // SAFETY: `cut` made one header for each zeroed buffer of at least this size.
        Some(unsafe { Buf::new(header) })
    }

    /// The size of each buffer in bytes.
    pub fn buf_size(&self) -> usize {
        self.0.size as usize
    }

    /// How many buffers the pool has, in or out.
    pub fn count(&self) -> usize {
        self.0.headers.len()
    }

    /// How many buffers are in the pool now. One that was split or frozen is out until all of it is back.
    pub fn available(&self) -> usize {
        lock(&self.0.free).len()
    }

    /// Deregisters now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a clone or a buffer is out; the last of them then deregisters it.
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "pool")?.mr.close()
    }

    /// Does [`ProtectionDomain::release_idle_pools`] for every domain of the process, and returns
    /// the bytes released.
    ///
    /// This library does so itself before a registration of its own fails for lack of memory. Call
    /// it to make room under the locked-memory limit for another library's registrations.
    ///
    /// # Errors
    /// The first failure to deregister. That pool is leaked, and the others are still released.
    pub fn release_all_idle() -> Result<usize> {
        idle::release_all()
    }

    /// Whether there is no clone, and no buffer is out.
    pub(super) fn is_unshared(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub(super) fn registered_len(&self) -> usize {
        self.0.registered_len
    }
}

/// Empty vectors with room for the headers and the free list of `count` buffers.
fn reserve(pd: &PdCore, count: usize, size: usize) -> Result<(Vec<Header>, Vec<OwnedHeader>)> {
    let (mut headers, mut free) = (Vec::new(), Vec::new());
    if headers.try_reserve_exact(count).is_ok() && free.try_reserve_exact(count).is_ok() {
        return Ok((headers, free));
    }
    drop(headers);
    let each = size_of::<Header>() + size_of::<OwnedHeader>();
    let cause = format!(
        "no memory to keep track of {count} buffers of {size} bytes, at {each} bytes for each"
    );
    let error = pd.context().error(ErrorKind::OutOfMemory, cause);
    Err(error.with_remedy("use fewer buffers, or give the process more memory (`ulimit -v`)"))
}

/// The distance between two buffers of `size` bytes.
pub(super) fn stride(pd: &PdCore, size: usize) -> Result<usize> {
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
