//! Memory from the C library's heap.

use std::alloc::Layout;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use verbs_core::provider::ErrorExt;
use verbs_core::{Block, Error, Result};

use crate::layout::{self, in_whole, page_size};
use crate::mapping::failed;

/// `size` zeroed bytes of the C heap, aligned as C's `malloc` aligns them.
///
/// # Errors
/// `OutOfMemory`, and `InvalidInput` if `size` is 0 or exceeds the address space.
pub fn malloc(size: usize) -> Result<HeapMemory> {
    posix_memalign(size, align_of::<libc::max_align_t>())
}

/// `size` zeroed bytes of the C heap, at a multiple of `align`. That is any power of two, and the
/// size need not be a multiple of it.
///
/// # Errors
/// Those of [`malloc`], and `InvalidInput` if `align` is no power of two.
#[doc(alias = "aligned_alloc")]
pub fn posix_memalign(size: usize, align: usize) -> Result<HeapMemory> {
    let layout = layout::checked(size, align)?;
    let mut start = ptr::null_mut();
    // SAFETY: `start` is a local, and the alignment is a power of two no less than a pointer's size.
    let errno = unsafe { libc::posix_memalign(&mut start, align.max(size_of::<usize>()), size) };
    let Some(start) = NonNull::new(start.cast::<u8>()).filter(|_| errno == 0) else {
        let error = Error::from_errno("posix_memalign", errno);
        return Err(error.because(format_args!("{size} bytes aligned to {align}")));
    };
    // SAFETY: the allocation is new, and that long.
    unsafe { start.write_bytes(0, size) };
    Ok(HeapMemory { start, layout, advised: false })
}

/// Bytes from [`malloc`] or [`posix_memalign`], freed when dropped.
pub struct HeapMemory {
    start: NonNull<u8>,
    layout: Layout,
    /// Its pages are kept from children, and must not go back to the heap like that.
    advised: bool,
}

// SAFETY: it owns its bytes as a `Box<[u8]>` does, and any thread may free them.
unsafe impl Send for HeapMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for HeapMemory {}

impl HeapMemory {
    /// Gives the memory up, for an allocator to answer with. The contents are lost.
    ///
    /// Only whole pages can be made fork-safe. Memory that shares a page with the rest of the heap
    /// is exchanged for whole pages, with the same size and alignment.
    ///
    /// # Errors
    /// `OutOfMemory` if there is no room for the whole pages.
    pub fn into_block(mut self) -> Result<Block> {
        let (len, pages) = (self.len(), in_whole(self.layout, page_size())?);
        if pages.size() != len || !self.start.addr().get().is_multiple_of(pages.align()) {
            self = posix_memalign(pages.size(), pages.align())?;
        }
        self.advised = true;
        // SAFETY: the range is whole pages, all within this allocation.
        if unsafe { libc::madvise(self.start.as_ptr().cast(), self.len(), libc::MADV_DONTFORK) }
            != 0
        {
            return Err(failed("madvise"));
        }
        // SAFETY: the memory is advised, and its only owner moves into the block.
        Ok(unsafe { Block::from_raw(self.start, len, self) })
    }
}

impl Deref for HeapMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and this is their only owner.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.layout.size()) }
    }
}

impl DerefMut for HeapMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.layout.size()) }
    }
}

impl Drop for HeapMemory {
    fn drop(&mut self) {
        let start = self.start.as_ptr().cast();
        // SAFETY: the range is this allocation, in whole pages if advised, and it is freed once.
        unsafe {
            // If the advice stays, leaking is better than a hole in a child's heap.
            if !self.advised || libc::madvise(start, self.layout.size(), libc::MADV_DOFORK) == 0 {
                libc::free(start);
            }
        }
    }
}

impl fmt::Debug for HeapMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HeapMemory({} bytes at {:p})", self.layout.size(), self.start)
    }
}
