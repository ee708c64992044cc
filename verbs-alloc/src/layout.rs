//! Sizes and alignments that are known to be usable.

use std::alloc::Layout;

use verbs_core::{AllocRequest, Error, ErrorKind, Result};

/// What blocks that share a page are kept apart by. Some CPUs have lines this long, and others
/// fetch their 64-byte lines in pairs.
pub(crate) const CACHE_LINE: usize = 128;

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Refuses what no allocator could give. The size need not be a multiple of the alignment.
pub(crate) fn checked(size: usize, align: usize) -> Result<Layout> {
    let cause = match Layout::from_size_align(size, align) {
        Ok(layout) if size > 0 => return Ok(layout),
        Ok(_) => "cannot allocate 0 bytes".to_owned(),
        Err(_) if !align.is_power_of_two() => format!("the alignment {align} is no power of two"),
        Err(_) => format!("{size} bytes aligned to {align} exceed the address space"),
    };
    Err(Error::new(ErrorKind::InvalidInput, cause))
}

pub(crate) fn of(request: AllocRequest) -> Result<Layout> {
    checked(request.size, request.align)
}

/// `layout`, grown to start and end on multiples of `unit`, a power of two.
pub(crate) fn in_whole(layout: Layout, unit: usize) -> Result<Layout> {
    let padded = checked(layout.size(), unit)?.pad_to_align();
    checked(padded.size(), layout.align().max(unit))
}
