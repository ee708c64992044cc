//! Registered memory: exclusive [`Buf`]s, and shared [`Region`]s that peers may reach.

mod backing;
mod block;
mod buf;
mod cache;
mod copy;
pub(crate) mod diagnose;
#[cfg(test)]
mod fakes;
mod file;
mod frozen;
mod header;
mod idle;
pub(crate) mod indirect;
mod lend;
mod mr;
mod owned_slice;
mod paging;
mod pool;
mod region;
mod register;
mod release;
mod remote;
mod revoke;
mod use_count;
#[cfg(test)]
mod use_count_tests;

use std::ops::{Bound, RangeBounds};

pub use block::Block;
pub use buf::{Buf, Bufs};
pub(crate) use cache::BufCache;
pub(crate) use copy::racy_copy;
pub use frozen::FrozenBuf;
pub(crate) use idle::WhenFull;
pub use lend::FromVecError;
pub use mr::Access;
pub(crate) use mr::Mr;
pub use owned_slice::OwnedSlice;
pub use paging::Prefetch;
pub use pool::BufPool;
pub use region::{Region, RegionSlice};
pub use register::DmaBuf;
pub use release::ReleaseQueue;
pub use remote::{RemoteKey, RemoteRegion};
pub use revoke::CloseError;
pub(crate) use use_count::{DeferredDrops, UseCount, UseRef};

use crate::error::{Error, ErrorKind, Result};

/// What [`use_count`] synchronises with. Its tests compile it again, on loom's.
mod sync {
    pub(super) use std::sync::{Arc, Mutex, atomic};
}

/// Gives an error that hands something back the `Debug` and the conversions of its field `error`.
macro_rules! carries_error {
    ($type:ty) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.error.fmt(f)
            }
        }

        impl From<$type> for Error {
            fn from(failure: $type) -> Self {
                failure.error
            }
        }

        impl From<$type> for std::io::Error {
            fn from(failure: $type) -> Self {
                failure.error.into()
            }
        }
    };
}
use carries_error;

fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The start and length of `range` within `len` bytes.
#[inline]
fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<(usize, usize)> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&start) => start.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= len => Ok((start, end - start)),
        _ => Err(out_of_bounds(start.unwrap_or(usize::MAX), end.unwrap_or(usize::MAX), len)),
    }
}

#[cold]
fn out_of_bounds(start: usize, end: usize, len: usize) -> Error {
    Error::new(ErrorKind::OutOfBounds, format!("the range {start}..{end} is not within 0..{len}"))
}
