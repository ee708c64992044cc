//! The pools behind `alloc_buf`, which a domain grows as it needs them.

use std::sync::{Arc, Mutex};

use super::idle::{Enrolled, WhenFull, is_shortage};
use super::pool::{ALIGN, stride};
use super::{Buf, BufPool};
use crate::domain::PdCore;
use crate::error::{ErrorKind, Result};
use crate::handle::lock;

/// One size class for each power of two from 64 bytes to 64 KiB.
const CLASSES: usize = 11;

/// For each size class, a list of pools that double in size from 64 KiB to 4 MiB.
pub(crate) struct BufCache {
    lists: Enrolled<CLASSES>,
    /// Held while a class grows, so that threads which all find it empty add one pool between
    /// them. The list's own lock cannot serve: a registration may release idle pools of any list.
    growing: [Mutex<()>; CLASSES],
}

impl BufCache {
    pub(crate) fn new() -> Self {
        Self { lists: Enrolled::new(), growing: Default::default() }
    }

    pub(crate) fn get(&self, pd: &Arc<PdCore>, len: usize) -> Result<Buf> {
        let class = (stride(pd, len)?.next_power_of_two() / ALIGN).ilog2() as usize;
        if class >= CLASSES || self.lists.is_inherited() {
            return first_of(&BufPool::allocate(pd, 1, len, WhenFull::ReleaseIdle)?, len, pd);
        }
        let mut buf = match self.take(class, len) {
            Some(buf) => buf,
            None => self.grow(pd, class, len)?,
        };
        buf.fill(0);
        Ok(buf)
    }

    #[inline]
    fn take(&self, class: usize, len: usize) -> Option<Buf> {
        lock(self.lists.get(class)).iter().rev().find_map(|pool| pool.take(len as u32))
    }

    #[cold]
    fn grow(&self, pd: &Arc<PdCore>, class: usize, len: usize) -> Result<Buf> {
        let _growing = lock(&self.growing[class]);
        if let Some(buf) = self.take(class, len) {
            return Ok(buf);
        }
        let (list, size) = (self.lists.get(class), ALIGN << class);
        let bytes = (64 << 10) << lock(list).len().min(6);
        // Near the locked-memory limit, a pool of one page may still fit. Only that one displaces
        // idle pools, or two sizes used in turn would deregister each other's pool on every call.
        let pool = match BufPool::allocate(pd, bytes / size, size, WhenFull::Fail) {
            Err(error) if is_shortage(&error) => BufPool::allocate(
                pd,
                super::page_size().div_ceil(size),
                size,
                WhenFull::ReleaseIdle,
            ),
            other => other,
        }?;
        let buf = first_of(&pool, len, pd)?;
        lock(list).push(pool);
        Ok(buf)
    }

    /// Deregisters the pools that have no buffer out, and returns their size in bytes.
    pub(crate) fn release_idle(&self) -> Result<usize> {
        self.lists.release_idle()
    }

    pub(crate) fn close(self) -> Result<()> {
        self.lists.drain().map(BufPool::close).fold(Ok(()), Result::and)
    }
}

fn first_of(pool: &BufPool, len: usize, pd: &PdCore) -> Result<Buf> {
    pool.take(len as u32).ok_or_else(|| pd.context().error(ErrorKind::Other, "an empty pool"))
}
