//! The device's window on the program's memory. Every access to that memory is in this module.
//!
//! A [`Dma`] is a range that was mapped when a command named it. Destroying the object that holds
//! it drops the `Dma` under the device's lock. The libraries keep their rings mapped until then, so
//! accesses to those are plain loads and stores. A program may unmap a memory region at any time,
//! so that is [guarded](Dma::guarded). One that is [paged on demand](Dma::on_demand) need never be mapped.

mod guard;

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering, fence};
use std::sync::{Arc, LazyLock};

use crate::sys::{Reply, errno_of, page_size, require};

/// What the device may do with a range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rights {
    Read,
    Write,
}

/// What an access does about a page that is not mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Missing {
    /// There is none.
    Never,
    Skipped,
    Fails,
}

/// A range of memory that the device can reach. An access outside it panics.
#[derive(Clone)]
pub(crate) struct Dma {
    start: *mut u8,
    len: usize,
    missing: Missing,
    _mapping: Option<Arc<Mapping>>,
}

// SAFETY: the range belongs to the process, not to a thread.
unsafe impl Send for Dma {}
// SAFETY: no method hands out a reference to the bytes, other than to atomics.
unsafe impl Sync for Dma {}

struct Mapping {
    start: *mut libc::c_void,
    len: usize,
}

// SAFETY: as for `Dma`, and only its `Drop` uses it.
unsafe impl Send for Mapping {}
// SAFETY: it has no methods.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `Dma::map` made this mapping, and the last `Dma` into it is being dropped.
        unsafe { libc::munmap(self.start, self.len) };
    }
}

impl Dma {
    /// The program's memory at `address`; `EFAULT` unless all of it is mapped with `rights`.
    pub fn pin(address: u64, len: u64, rights: Rights) -> Reply<Self> {
        let end = address.checked_add(len).ok_or(libc::EINVAL)?;
        require(len == 0 || is_mapped(address as usize, end as usize, rights), libc::EFAULT)?;
        let start = ptr::with_exposed_provenance_mut(address as usize);
        Ok(Self { start, len: len as usize, missing: Missing::Never, _mapping: None })
    }

    /// Whatever is mapped at these addresses at the time of an access, which fails if that is nothing.
    pub fn on_demand(address: u64, len: u64) -> Reply<Self> {
        address.checked_add(len).ok_or(libc::EINVAL)?;
        let start = ptr::with_exposed_provenance_mut(address as usize);
        Ok(Self { start, len: len as usize, missing: Missing::Fails, _mapping: None })
    }

    /// Brings pages into memory. False if some are not mapped with `rights`.
    pub fn fault_in(&self, offset: usize, len: usize, rights: Rights) -> bool {
        const STEP: usize = POPULATE_LIMIT / 2;
        let start = self.at(offset, len).addr();
        let is_there = |at: usize| is_mapped(start + at, start + len.min(at + STEP), rights);
        (0..len).step_by(STEP).all(is_there)
    }

    /// The device's own mapping of part of a file: a dma-buf, or pages shared with the library.
    pub fn map(fd: RawFd, offset: u64, len: u64) -> Reply<Self> {
        let failure = || errno_of(std::io::Error::last_os_error());
        // SAFETY: `stat` is plain integers.
        let mut status: libc::stat = unsafe { std::mem::zeroed() };
        // SAFETY: `status` is writable; a bad descriptor is reported.
        if unsafe { libc::fstat(fd, &mut status) } != 0 {
            return Err(failure());
        }
        let inside = offset.checked_add(len).is_some_and(|end| end <= status.st_size as u64);
        require(inside && len != 0, libc::EINVAL)?;
        let skip = offset as usize % page_size();
        let (size, rights) = (skip + len as usize, libc::PROT_READ | libc::PROT_WRITE);
        let from = offset as i64 - skip as i64;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), size, rights, libc::MAP_SHARED, fd, from) };
        if start == libc::MAP_FAILED {
            return Err(failure());
        }
        let mapping = Some(Arc::new(Mapping { start, len: size }));
        Ok(Self {
            start: start.cast::<u8>().wrapping_add(skip),
            len: len as usize,
            missing: Missing::Never,
            _mapping: mapping,
        })
    }

    /// Lets the program unmap the range. Hardware would go on using the old pages, which the program
    /// can no longer see. Here what is written to them vanishes, and they read as zeroes.
    pub fn guarded(self) -> Self {
        Self { missing: Missing::Skipped, ..self }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "DMA outside its range");
        self.start.wrapping_add(offset)
    }

    fn word<T>(&self, offset: usize) -> *mut T {
        let word = self.at(offset, size_of::<T>()).cast::<T>();
        assert!(word.is_aligned(), "misaligned atomic DMA");
        word
    }

    /// Whether `offset` lies on a multiple of `alignment` in memory.
    pub fn is_aligned(&self, offset: usize, alignment: usize) -> bool {
        self.start.addr().wrapping_add(offset).is_multiple_of(alignment)
    }

    /// Copies `len` bytes to the end of `out`.
    pub fn append_to(&self, offset: usize, len: usize, out: &mut Vec<u8>) {
        self.try_append_to(offset, len, out);
    }

    /// [`Self::append_to`], which is `None` after a page fault that failed.
    pub fn try_append_to(&self, offset: usize, len: usize, out: &mut Vec<u8>) -> Option<()> {
        if len == 0 {
            return Some(());
        }
        let from = self.at(offset, len);
        out.reserve(len);
        // SAFETY: the source is in range, and mapped unless it is guarded. `len` bytes were reserved
        // and are filled.
        unsafe {
            let to = out.as_mut_ptr().add(out.len());
            let is_whole = if self.missing == Missing::Never {
                ptr::copy(from, to, len);
                true
            } else {
                guard::read(from, to, len)
            };
            out.set_len(out.len() + len);
            self.outcome(is_whole)
        }
    }

    fn outcome(&self, is_whole: bool) -> Option<()> {
        (is_whole || self.missing != Missing::Fails).then_some(())
    }

    /// Stores `bytes`, the last word last: programs poll the end of a buffer to see it arrive.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.try_write(offset, bytes);
    }

    /// [`Self::write`], which is `None` after a page fault that failed.
    pub fn try_write(&self, offset: usize, bytes: &[u8]) -> Option<()> {
        if bytes.is_empty() {
            return Some(());
        }
        let to = self.at(offset, bytes.len());
        // SAFETY: the target is in range, and mapped for writing unless it is guarded.
        unsafe {
            if self.missing != Missing::Never {
                return self.outcome(guard::write(bytes, to));
            }
            store(bytes, to);
        }
        Some(())
    }

    /// Changes a word atomically, unless `change` gives `None`, and returns what it held. That is `None`
    /// after a page fault that failed.
    pub fn update(&self, offset: usize, mut change: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        // The CPU has no atomic that can fail. Two copies under the device's lock are atomic within the
        // device, which is all that it claims.
        if self.missing == Missing::Fails {
            let mut bytes = Vec::new();
            self.try_append_to(offset, 8, &mut bytes)?;
            let before = u64::from_ne_bytes(*bytes.first_chunk()?);
            if let Some(after) = change(before) {
                self.try_write(offset, &after.to_ne_bytes())?;
            }
            return Some(before);
        }
        if self.missing == Missing::Skipped
            && !guard::is_writable(self.word::<u64>(offset).cast(), 8)
        {
            return Some(0);
        }
        let before =
            self.atomic_u64(offset).fetch_update(Ordering::SeqCst, Ordering::SeqCst, change);
        Some(before.unwrap_or_else(|seen| seen))
    }

    pub fn atomic_u8(&self, offset: usize) -> &AtomicU8 {
        // SAFETY: in range, and mapped while `self` lives.
        unsafe { AtomicU8::from_ptr(self.word(offset)) }
    }

    pub fn atomic_u32(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: in range, aligned, and mapped while `self` lives.
        unsafe { AtomicU32::from_ptr(self.word(offset)) }
    }

    pub fn atomic_u64(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: in range, aligned, and mapped while `self` lives.
        unsafe { AtomicU64::from_ptr(self.word(offset)) }
    }
}

/// Divides a write into its body, and the word or byte that lands last.
fn split_tail(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.len() - if bytes.len() < 8 { 1 } else { 8 })
}

/// # Safety
/// `bytes` is not empty, and as many at `to` are mapped for writing.
unsafe fn store(bytes: &[u8], to: *mut u8) {
    let (body, tail) = split_tail(bytes);
    // SAFETY: the caller's promise.
    unsafe {
        ptr::copy(body.as_ptr(), to, body.len());
        fence(Ordering::Release);
        match <[u8; 8]>::try_from(tail) {
            Ok(word) => to.add(body.len()).cast::<u64>().write_unaligned(u64::from_ne_bytes(word)),
            Err(_) => to.add(body.len()).write(tail[0]),
        }
    }
}

/// Up to this size a range is checked by faulting it in. A larger one is looked up instead, so
/// that registering gigabytes costs no memory.
const POPULATE_LIMIT: usize = 4 << 20;

/// qemu-user answers any advice with success, even one that does not exist.
static IGNORES_ADVICE: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: the range is empty.
    unsafe { libc::madvise(ptr::null_mut(), 0, -1) == 0 }
});

fn is_mapped(start: usize, end: usize, rights: Rights) -> bool {
    let page = start - start % page_size();
    let advice = match rights {
        Rights::Read => libc::MADV_POPULATE_READ,
        Rights::Write => libc::MADV_POPULATE_WRITE,
    };
    let first = ptr::with_exposed_provenance_mut(page);
    // SAFETY: populating changes no contents, and reports a bad range. Linux has it since 5.14.
    if end - page <= POPULATE_LIMIT && unsafe { libc::madvise(first, end - page, advice) } == 0 {
        // SAFETY: this only looks the range up. It tells a missing page, though not a read-only one.
        return !*IGNORES_ADVICE || unsafe { libc::msync(first, end - page, libc::MS_ASYNC) } == 0;
    }
    let maps = std::fs::read("/proc/thread-self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let needed = if rights == Rights::Write { "rw" } else { "r" };
    let usable = maps.lines().filter_map(|line| {
        let (range, _) = line.split_once(' ').filter(|(_, rest)| rest.starts_with(needed))?;
        let (from, to) = range.split_once('-')?;
        Some(usize::from_str_radix(from, 16).ok()?..usize::from_str_radix(to, 16).ok()?)
    });
    usable.fold(start, |next, range| if range.contains(&next) { range.end } else { next }) >= end
}
