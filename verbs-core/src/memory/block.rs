//! Owned memory that a device may be given.

use std::fmt;
use std::ptr::{self, NonNull};

use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::fork::{LeakInChild, Origin};

/// Fork-safe memory that is yours to give away, and that gives you no access meanwhile.
///
/// An [`Allocator`](crate::Allocator) answers with one, and a [`Region`](crate::Region) or a
/// [`BufPool`](crate::BufPool) can be made from one. The `alloc` feature makes them from huge
/// pages, NUMA nodes and arenas.
pub struct Block {
    start: NonNull<u8>,
    len: usize,
    known_zero: bool,
    owner: LeakInChild<Box<dyn Send + Sync>>,
}

// SAFETY: the block is the memory's only user, and its owner is `Send`.
unsafe impl Send for Block {}
// SAFETY: a shared block gives only its address and length.
unsafe impl Sync for Block {}

impl Block {
    /// Maps `len` bytes of fresh, page-aligned memory.
    ///
    /// # Errors
    /// `InvalidInput` if `len` is 0, and `OutOfMemory` if the host has no room for it.
    pub fn pages(len: usize) -> Result<Self> {
        if len == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, "cannot allocate 0 bytes"));
        }
        let failed = |verb| {
            Error::from_io(verb, &std::io::Error::last_os_error())
                .because(format_args!("{len} bytes"))
        };
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: an anonymous mapping at an address of the kernel's choice disturbs nothing.
        let address = unsafe { libc::mmap(ptr::null_mut(), len, rights, kind, -1, 0) };
        let Some(start) = NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED)
        else {
            return Err(failed("mmap"));
        };
        let mapping = Mapping { start, len };
        // After a fork, a copy on write would move this process off the pages that the device has.
        // SAFETY: the range is exactly the new mapping.
        if unsafe { libc::madvise(address, len, libc::MADV_DONTFORK) } != 0 {
            return Err(failed("madvise"));
        }
        Ok(Self { start, len, known_zero: true, owner: LeakInChild::new(Box::new(mapping)) })
    }

    /// Wraps memory from anywhere. `owner` is dropped when the memory is no longer in use, which
    /// is never if a destroy fails, and never in a forked child.
    ///
    /// # Safety
    /// Until `owner` is dropped, the `len` bytes at `start`:
    /// - are readable and writable by the CPU, and stay where they are, even when `owner` moves;
    /// - are accessed by nothing else, in this process or another;
    /// - are never copied on write: they are in a shared mapping, or advised `MADV_DONTFORK`.
    pub unsafe fn from_raw(
        start: NonNull<u8>,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self { start, len, known_zero: false, owner: LeakInChild::new(Box::new(owner)) }
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the memory starts.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Zeroes the first `len` bytes, once, before the block is put to use. A forked child lacks them.
    pub(crate) fn zero(&mut self, len: usize) -> Result<()> {
        self.origin().require_here("using a block")?;
        if !self.known_zero {
            // SAFETY: the block is the only user of these bytes.
            unsafe { self.start.write_bytes(0, len.min(self.len)) }
        }
        Ok(())
    }

    pub(crate) fn origin(&self) -> Origin {
        self.owner.origin()
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes at {:p})", self.len, self.start)
    }
}

struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the pointer is used only to unmap, which any thread may do.
unsafe impl Send for Mapping {}
// SAFETY: a shared `Mapping` has no methods.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and its block is gone.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
