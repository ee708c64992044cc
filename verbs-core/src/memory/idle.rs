//! Releasing the idle pools of `alloc_buf`, in every protection domain of the process.
//!
//! The locked-memory limit is the process's, so a pool that one domain no longer uses can be what
//! makes a registration fail in another.
//!
//! A pool is deregistered under the lock of its list, and a domain empties its lists before it
//! goes. So a thread that releases pools never keeps a domain alive: it cannot make `Pd::close`
//! report `Busy`, and it drops nothing of the user's.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::BufPool;
use crate::error::{Error, ErrorKind, Result};
use crate::fork::{LeakInChild, PerProcess};
use crate::handle::{ObjectId, lock};

/// Pools that only this list and their own buffers refer to.
type PoolList = Mutex<Vec<BufPool>>;

/// The lists of each domain that this process has made.
static DOMAINS: PerProcess<Mutex<BTreeMap<ObjectId, Arc<[PoolList]>>>> = PerProcess::new();

/// How many pools have been released. It rises under a list's lock, which orders it.
static RELEASED: AtomicU64 = AtomicU64::new(0);

/// Other threads can make new idle pools for ever, so the retries need a bound.
const MAX_RETRIES: usize = 8;

/// The `N` pool lists of one domain, which any thread of the process may release idle pools from.
pub(super) struct Enrolled<const N: usize> {
    id: ObjectId,
    lists: LeakInChild<Arc<[PoolList; N]>>,
}

impl<const N: usize> Enrolled<N> {
    pub(super) fn new() -> Self {
        let (id, lists) = (ObjectId::next(), Arc::new([const { Mutex::new(Vec::new()) }; N]));
        lock(DOMAINS.get()).insert(id, Arc::clone(&lists) as _);
        Self { id, lists: LeakInChild::new(lists) }
    }

    /// Whether this is a forked child, which has neither the pools' memory nor their registrations.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.lists.origin().is_inherited()
    }

    fn own_lists(&self) -> &[PoolList] {
        if self.is_inherited() { &[] } else { &self.lists[..] }
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> &PoolList {
        &self.lists[index]
    }

    pub(super) fn release_idle(&self) -> Result<usize> {
        release_from(self.own_lists())
    }

    /// Takes every pool out, idle or not.
    pub(super) fn drain(&self) -> impl Iterator<Item = BufPool> {
        self.own_lists().iter().flat_map(|list| mem::take(&mut *lock(list)))
    }
}

impl<const N: usize> Drop for Enrolled<N> {
    fn drop(&mut self) {
        self.drain().for_each(drop);
        lock(DOMAINS.get()).remove(&self.id);
    }
}

/// Goes on after a failure, and returns the first one or else the bytes released.
fn release_from<'a>(lists: impl IntoIterator<Item = &'a PoolList>) -> Result<usize> {
    let mut total = Ok(0);
    for list in lists {
        for pool in lock(list).extract_if(.., |pool| pool.is_unshared()) {
            let (len, closed) = (pool.registered_len(), pool.close());
            RELEASED.fetch_add(closed.is_ok().into(), Relaxed);
            total = total.and_then(|total| closed.map(|()| total + len));
        }
    }
    total
}

/// Releases the idle pools of every domain, and returns their size in bytes.
pub(super) fn release_all() -> Result<usize> {
    let domains: Vec<_> = lock(DOMAINS.get()).values().cloned().collect();
    release_from(domains.iter().flat_map(|lists| lists.iter()))
}

/// Whether idle pools may be the cause. They take locked memory, address space and the device's
/// memory regions.
pub(super) fn is_shortage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::MemoryLimit | ErrorKind::OutOfMemory)
}

/// What an allocation or a registration does when there is no room for it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WhenFull {
    /// Releases the process's idle pools, and tries again if there were any.
    ReleaseIdle,
    Fail,
}

impl WhenFull {
    /// Runs `attempt`, which leaves nothing behind when it fails. The caller holds no list's lock.
    pub(crate) fn run<T>(self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for _ in 0..MAX_RETRIES {
            let before = RELEASED.load(Relaxed);
            match attempt() {
                Err(error) if self == Self::ReleaseIdle && is_shortage(&error) => {
                    // A pool that cannot be deregistered is leaked, as when it is dropped.
                    let _ = release_all();
                    // What another thread has released since the attempt began counts too.
                    if RELEASED.load(Relaxed) == before {
                        return Err(error);
                    }
                }
                result => return result,
            }
        }
        attempt()
    }
}
