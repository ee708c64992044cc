//! The CPU's access to a region, which may race with devices and with other threads.
//!
//! Each access is ordered against the device too. A peer's flag can therefore announce data, and ours
//! that data is ready or has been read, whether the flag is a word or is copied.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Access, Region, resolve};
use crate::barrier;
use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// Copies bytes of which one side may be changing.
///
/// A racing `ptr::copy` is undefined behaviour, and Rust has no per-byte atomic copy yet. The
/// compiler cannot see through a function pointer that it reads volatilely, so it must allow for
/// the callee being such a copy, which on the hardware `memcpy` is.
///
/// # Safety
/// Both ranges are valid for `len` bytes, and they do not overlap.
pub(crate) unsafe fn racy_copy(to: *mut u8, from: *const u8, len: usize) {
    type Memcpy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    static MEMCPY: Memcpy = libc::memcpy;
    // SAFETY: the static is a valid function pointer, and the caller vouches for the ranges.
    unsafe { (&raw const MEMCPY).read_volatile()(to.cast(), from.cast(), len) };
}

impl Region {
    /// Copies bytes out, from `offset` on. Bytes that are being written meanwhile may be old or
    /// new, each by itself.
    ///
    /// # Errors
    /// `OutOfBounds` beyond the region's end, and `Unsupported` if the CPU cannot access it.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let from = self.host_range(offset, into.len(), false)?;
        barrier::acquire();
        // SAFETY: the range is within the region, which no Rust reference points into.
        unsafe { racy_copy(into.as_mut_ptr(), from, into.len()) };
        barrier::acquire();
        Ok(())
    }

    /// Copies a range out into a new vector.
    ///
    /// # Errors
    /// `OutOfMemory` if the host has no room for it, and those of [`read`](Self::read).
    pub fn to_vec(&self, range: impl std::ops::RangeBounds<usize>) -> Result<Vec<u8>> {
        let (offset, len) = resolve(range, self.len())?;
        let from = self.host_range(offset, len, false)?;
        let mut bytes = Vec::<u8>::new();
        bytes.try_reserve_exact(len).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("no memory for a copy of {len} bytes"))
                .with_remedy("copy it in parts, with `Region::read`")
        })?;
        barrier::acquire();
        // SAFETY: the range is within the region, which no Rust reference points into. The vector
        // has room for `len` bytes, and the copy initialises them.
        unsafe {
            racy_copy(bytes.as_mut_ptr(), from, len);
            bytes.set_len(len);
        }
        barrier::acquire();
        Ok(bytes)
    }

    /// Copies bytes in, from `offset` on.
    ///
    /// # Errors
    /// `PermissionDenied` if the region lacks `LOCAL_WRITE`, and those of [`read`](Self::read).
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let to = self.host_range(offset, from.len(), true)?;
        barrier::release();
        // SAFETY: the range is within the region, which no Rust reference points into.
        unsafe { racy_copy(to, from.as_ptr(), from.len()) };
        barrier::release();
        Ok(())
    }

    /// Loads the aligned word at `offset`, with acquire ordering.
    ///
    /// # Errors
    /// `InvalidInput` if the word's address is no multiple of 8, and those of [`read`](Self::read).
    pub fn load_u64(&self, offset: usize) -> Result<u64> {
        // Only a relaxed load is allowed on memory that is mapped read-only.
        let value = self.word(offset, false)?.load(Ordering::Relaxed);
        barrier::acquire();
        Ok(value)
    }

    /// Stores the aligned word at `offset`, with release ordering.
    ///
    /// # Errors
    /// `InvalidInput` if the word's address is no multiple of 8, and those of [`write`](Self::write).
    pub fn store_u64(&self, offset: usize, value: u64) -> Result<()> {
        let word = self.word(offset, true)?;
        barrier::release();
        word.store(value, Ordering::Release);
        Ok(())
    }

    /// Adds to the aligned word at `offset` and returns what it held. This is atomic against
    /// peers' atomics only on a device with [`AtomicCap::GLOBAL`](crate::AtomicCap::GLOBAL).
    ///
    /// # Errors
    /// Those of [`store_u64`](Self::store_u64).
    pub fn fetch_add_u64(&self, offset: usize, amount: u64) -> Result<u64> {
        self.update(offset, |word| word.fetch_add(amount, Ordering::AcqRel))
    }

    /// Stores `swap` in the aligned word at `offset` if it holds `compare`, and returns what it
    /// held. It is as atomic as [`fetch_add_u64`](Self::fetch_add_u64).
    ///
    /// # Errors
    /// Those of [`store_u64`](Self::store_u64).
    pub fn compare_swap_u64(&self, offset: usize, compare: u64, swap: u64) -> Result<u64> {
        self.update(offset, |word| {
            let (Ok(old) | Err(old)) =
                word.compare_exchange(compare, swap, Ordering::AcqRel, Ordering::Acquire);
            old
        })
    }

    #[inline(always)]
    fn update(&self, offset: usize, change: impl FnOnce(&AtomicU64) -> u64) -> Result<u64> {
        let word = self.word(offset, true)?;
        barrier::release();
        let old = change(word);
        barrier::acquire();
        Ok(old)
    }

    fn word(&self, offset: usize, writing: bool) -> Result<&AtomicU64> {
        let word = self.host_range(offset, 8, writing)?.cast::<AtomicU64>();
        if !word.is_aligned() {
            let cause = format!("the word at offset {offset} is not aligned to 8 bytes");
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        // SAFETY: the word is aligned and within the region, and all other accesses to it are
        // atomic, or opaque to the compiler.
        Ok(unsafe { &*word })
    }

    pub(super) fn host_range(&self, offset: usize, len: usize, writing: bool) -> Result<*mut u8> {
        let Some(start) = self.as_ptr() else {
            let cause = "the CPU cannot access this region: it is a dma-buf or device memory, or an indirect key";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        };
        if writing && !self.access().contains(Access::LOCAL_WRITE) {
            let cause = "the region is read-only: it was registered without LOCAL_WRITE";
            return Err(Error::new(ErrorKind::PermissionDenied, cause));
        }
        resolve(offset..offset.saturating_add(len), self.len())?;
        Ok(start.as_ptr().wrapping_add(offset))
    }
}
