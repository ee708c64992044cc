//! The rings, indexes and registers that libhbl maps.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::NonNull;

/// Memory that is shared with the device, and stays mapped while this borrow lasts.
///
/// The device writes to it at any time, so use volatile or atomic accesses, never a reference.
/// libhbl does not define the formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping<'a> {
    address: NonNull<u8>,
    size: Option<usize>,
    offset: usize,
    owner: PhantomData<&'a ()>,
}

// SAFETY: it gives out only the address, and using that is `unsafe`.
unsafe impl Send for Mapping<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping<'_> {}

impl Mapping<'_> {
    /// `None` if the address is absent, which libhbl spells as null or as `MAP_FAILED`.
    pub(crate) fn new(address: *mut c_void, size: Option<usize>) -> Option<Self> {
        let address =
            NonNull::new(address).filter(|address| address.as_ptr() != libc::MAP_FAILED)?;
        Some(Self { address: address.cast(), size, offset: 0, owner: PhantomData })
    }

    pub(crate) fn page(address: *mut c_void, offset: u32) -> Option<Self> {
        // SAFETY: `sysconf` has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        Some(Self { offset: offset as usize, ..Self::new(address, Some(page as usize))? })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address.as_ptr()
    }

    /// The length in bytes. libhbl does not tell that of a work queue.
    pub fn size(&self) -> Option<usize> {
        self.size
    }

    /// Where in a page of registers the owner's are. It is 0 for any other mapping.
    #[doc(alias = "regs_offset")]
    pub fn offset(&self) -> usize {
        self.offset
    }
}
