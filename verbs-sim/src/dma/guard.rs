//! Copies to and from memory that the program may have unmapped.
//!
//! The kernel does the copying, and reports a missing page where a load would fault. That needs no
//! signal handler, which programs such as UCX keep for themselves. memcheck would not see such a
//! copy, and sandboxes and emulators may refuse it. There the pages are checked and then touched,
//! which fails only if they are unmapped in between.

use std::ffi::c_void;
use std::ptr;
use std::sync::LazyLock;

use super::{Rights, is_mapped, split_tail, store};
use crate::sys::{page_size, thread_id};

static KERNEL_COPIES: LazyLock<bool> = LazyLock::new(|| {
    let preloaded = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let (mut from, mut to) = (1, 0);
    // SAFETY: both are locals of one byte.
    !preloaded.to_string_lossy().contains("/vgpreload_")
        && unsafe { copy(&[range(&raw mut from, 1)], &[range(&raw mut to, 1)]) } == 1
});

fn range(start: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast::<c_void>(), iov_len: len }
}

/// Copies range after range up to the first missing page, and counts the bytes.
///
/// # Safety
/// Whatever is mapped at `to` may be written.
unsafe fn copy(from: &[libc::iovec], to: &[libc::iovec]) -> usize {
    // SAFETY: the caller's promise. This thread's id stays valid when the main thread has ended.
    let copied = unsafe {
        let thread = thread_id();
        libc::process_vm_readv(
            thread,
            to.as_ptr(),
            to.len() as _,
            from.as_ptr(),
            from.len() as _,
            0,
        )
    };
    copied.max(0) as usize
}

/// The offset and the length of each part of a range that lies in one page.
fn pages(start: *const u8, len: usize) -> impl Iterator<Item = (usize, usize)> {
    let end_of = move |at: usize| len.min(at + page_size() - (start.addr() + at) % page_size());
    let starts = std::iter::successors(Some(0), move |&at| Some(end_of(at)).filter(|&n| n < len));
    starts.map(move |at| (at, end_of(at) - at))
}

pub(super) fn is_writable(start: *const u8, len: usize) -> bool {
    is_mapped(start.addr(), start.addr() + len, Rights::Write)
}

/// Fills `to`, with zeroes for the pages that are missing at `from`. False if there are any.
///
/// # Safety
/// `to` has room for `len` bytes, and whatever is mapped at `from` may be read.
pub(super) unsafe fn read(from: *const u8, to: *mut u8, len: usize) -> bool {
    // SAFETY: the caller's promise, and a load follows a check of its pages.
    let whole = |at: usize, len: usize| unsafe {
        let (from, to) = (from.wrapping_add(at), to.add(at));
        if *KERNEL_COPIES {
            return copy(&[range(from, len)], &[range(to, len)]) == len;
        }
        let is_there = is_mapped(from.addr(), from.addr() + len, Rights::Read);
        is_there.then(|| ptr::copy(from, to, len)).is_some()
    };
    let is_whole = whole(0, len);
    if !is_whole {
        for (at, len) in pages(from, len).filter(|&(at, len)| !whole(at, len)) {
            // SAFETY: the part lies within `to`.
            unsafe { to.add(at).write_bytes(0, len) };
        }
    }
    is_whole
}

/// Stores `bytes`, the last word last, in those pages at `to` that are there. False if some are not.
///
/// # Safety
/// `bytes` is not empty, and whatever is mapped at `to` may be written.
pub(super) unsafe fn write(bytes: &[u8], to: *mut u8) -> bool {
    // SAFETY: the caller's promise, and a store follows a check of its pages.
    let whole = |at: usize, len: usize| unsafe {
        let (bytes, to) = (&bytes[at..at + len], to.wrapping_add(at));
        if *KERNEL_COPIES {
            let (body, tail) = split_tail(bytes);
            let parts = [range(to, body.len()), range(to.wrapping_add(body.len()), tail.len())];
            return copy(&[range(bytes.as_ptr(), len)], &parts) == len;
        }
        is_writable(to, len).then(|| store(bytes, to)).is_some()
    };
    let is_whole = whole(0, bytes.len());
    if !is_whole {
        pages(to, bytes.len()).for_each(|(at, len)| _ = whole(at, len));
    }
    is_whole
}
