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

/// Describes one buffer of a pool, or one part of a buffer that was split. No two headers that can be
/// reached have a byte in common, so whoever owns the header owns the bytes. `sge.length <= capacity`,
/// and there are `capacity` initialised bytes at `sge.addr` for as long as `pool` or `whole` is set.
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
    /// The buffer that this is a part of, which is only held. Exactly the headers that have it are boxed.
    pub(super) whole: Option<Arc<Buf>>,
}

const _: () = assert!(size_of::<Header>() == 64);

/// The only pointer to one header. It is like a `Box`, except that a pool's is freed by its [`HeaderArray`].
pub(super) struct OwnedHeader(NonNull<Header>);

// SAFETY: it is the only way to its header, whose fields are `Send` and `Sync`.
unsafe impl Send for OwnedHeader {}
// SAFETY: as for `Send`.
unsafe impl Sync for OwnedHeader {}

impl OwnedHeader {
    /// The header of a part, on the heap.
    pub(super) fn boxed(header: Header) -> Self {
        Self(NonNull::from(Box::leak(Box::new(header))))
    }

    /// Frees the header if it is a part's.
    #[cold]
    #[inline(never)]
    pub(super) fn free_if_boxed(self) {
        if self.whole.is_some() {
            // SAFETY: such a header comes from `boxed`, and this is the only pointer to it.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}

impl Deref for OwnedHeader {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        // SAFETY: no other pointer leads to the header, and it is boxed or `HeaderArray::new`'s
        // caller keeps it.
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
