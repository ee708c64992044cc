//! The headers that describe a pool's buffers.
//!
//! A pool keeps all its headers in one allocation, so that a count too large for the host is one
//! error, and does not drain the heap under other threads first.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::Buf;
use super::pool::Pool;
use crate::handle::ObjectId;
use crate::qp::Sge;

/// Describes one buffer of a pool. There is exactly one header for each buffer, so whoever owns the
/// header owns the buffer. `sge.length <= capacity`, and there are `capacity` initialised bytes at
/// `sge.addr` for as long as `pool` is set.
///
/// It has a cache line to itself, since its neighbours may belong to other threads.
#[repr(align(64))]
pub(super) struct Header {
    pub(super) sge: Sge,
    pub(super) capacity: u32,
    pub(super) keys: ObjectId,
    /// The next buffer of a [`Bufs`](super::Bufs).
    pub(super) next: Option<Buf>,
    /// Set while the buffer is out of its pool.
    pub(super) pool: Option<Arc<Pool>>,
}

/// The only pointer to one header. It is like a `Box`, except that [`HeaderArray`] frees it.
pub(super) struct OwnedHeader(NonNull<Header>);

// SAFETY: it is the only way to its header, whose fields are `Send` and `Sync`.
unsafe impl Send for OwnedHeader {}
// SAFETY: as for `Send`.
unsafe impl Sync for OwnedHeader {}

impl Deref for OwnedHeader {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        // SAFETY: no other pointer leads to the header, and `HeaderArray::new`'s caller keeps it.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for OwnedHeader {
    #[inline]
    fn deref_mut(&mut self) -> &mut Header {
        // SAFETY: as for `deref`.
        unsafe { self.0.as_mut() }
    }
}

/// The memory of a pool's headers. It gives no access to them.
pub(super) struct HeaderArray(Vec<Header>);

impl HeaderArray {
    /// Takes `headers`, and appends the owner of each to `owners`, last first.
    ///
    /// # Safety
    /// No owner is dereferenced after the array is dropped.
    pub(super) unsafe fn new(headers: Vec<Header>, owners: &mut Vec<OwnedHeader>) -> Self {
        let mut array = Self(headers);
        let first = array.0.as_mut_ptr();
        // SAFETY: each index is within the vector, which never reallocates.
        let owner = |index| OwnedHeader(unsafe { NonNull::new_unchecked(first.add(index)) });
        owners.extend((0..array.len()).rev().map(owner));
        array
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
