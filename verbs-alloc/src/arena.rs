//! Blocks out of one piece of memory.

use std::alloc::Layout;
use std::fmt;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use verbs_core::provider::{ErrorExt, origin_of};
use verbs_core::{AllocRequest, Allocation, Allocator, Block, Error, ErrorKind, Result};

use crate::layout::{self, CACHE_LINE, in_whole, page_size};
use crate::mapping::{self, Mapping};
use crate::packer::Packer;

/// Cuts blocks out of one piece of memory, and reuses what is freed. It never grows: a request that
/// does not fit is refused.
///
/// No two blocks share a cache line, so doorbell records of different threads do not slow each
/// other. Clones share the arena, and its memory lives as long as any clone or block.
///
/// ```
/// use rdma_verbs::alloc::{Arena, Pages};
///
/// let arena = Arena::new(Pages::new().block(1 << 20)?);
/// let block = arena.block(4096)?;
/// assert_eq!(arena.offset_of(block.as_ptr()), Some(0));
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
pub struct Arena(Arc<Packer>);

impl Arena {
    /// An arena over all of `memory`.
    pub fn new(memory: Block) -> Self {
        Self(Packer::new(memory))
    }

    /// An arena of at least `len` bytes, and a descriptor through which others can read it. It is
    /// [`from_fd`](Self::from_fd) on a new memfd.
    ///
    /// # Errors
    /// `InvalidInput` if `len` is 0 or exceeds the address space. `OutOfMemory` if the host has no room
    /// or the limit on file sizes is lower, and `DescriptorLimit`.
    pub fn shared(len: usize) -> Result<(Self, OwnedFd)> {
        let len = in_whole(layout::checked(len, 1)?, page_size())?.size();
        let file = mapping::memfd(len)?;
        // SAFETY: the file is new, so nothing has mapped it.
        Ok((unsafe { Self::from_fd(&file) }?, file.into()))
    }

    /// An arena over all of a memfd that was made with `MFD_ALLOW_SEALING`. It needs Linux 5.1.
    ///
    /// The provider trusts what it reads in a ring, so this seals the file for good: nobody can
    /// resize it, write to it, map it for writing or make another arena of it. Anyone can still
    /// read it, and a process that has it mapped already can go on writing, to ring doorbells.
    ///
    /// # Errors
    /// `InvalidInput` if the file is empty, is no writable memfd that can be sealed, or has an arena
    /// already.
    ///
    /// # Safety
    /// No seal stops a mapping that exists already, in this process or another. Nothing writes a
    /// block's bytes through one, unless it drives that queue in the provider's place.
    ///
    /// ```compile_fail,E0133
    /// fn trust(received: std::os::fd::OwnedFd) {
    ///     let _ = rdma_verbs::alloc::Arena::from_fd(received);
    /// }
    /// ```
    pub unsafe fn from_fd(memfd: impl AsFd) -> Result<Self> {
        let fd = memfd.as_fd();
        let unsealable = |error: Error| {
            error
                .with_kind(ErrorKind::InvalidInput)
                .because("this is no writable memfd that can be sealed, or it has an arena already")
                .with_remedy("create it with MFD_ALLOW_SEALING, or use Arena::from_fd_unchecked")
        };
        // An empty file is left as it is, so that its owner can still give it a size.
        layout::checked(file_len(fd)?, 1).map_err(|error| error.because("the file is empty"))?;
        mapping::seal(fd, libc::F_SEAL_SHRINK | libc::F_SEAL_GROW).map_err(unsealable)?;
        let len = file_len(fd)?;
        // SAFETY: the file cannot shrink, the caller vouches for old writers, and the next seals stop
        // new ones. They include the seal against more seals, so of two callers only one goes on.
        let mapping =
            unsafe { Mapping::shared(fd, 0, len) }.map_err(|error| match error.kind() {
                ErrorKind::PermissionDenied => unsealable(error),
                _ => error,
            })?;
        mapping::seal(fd, libc::F_SEAL_FUTURE_WRITE | libc::F_SEAL_SEAL).map_err(unsealable)?;
        Ok(Self::new(mapping.into_block(len)))
    }

    /// An arena over `len` bytes at `offset` of anything that can be mapped, such as a file in
    /// `/dev/shm` or on hugetlbfs. The offset is a multiple of the file's page size.
    ///
    /// # Errors
    /// `InvalidInput` if `len` is 0 or the offset is inside a page, and `OutOfBounds` beyond the file's
    /// end. `PermissionDenied` if the file is not open for writing.
    ///
    /// # Safety
    /// While the arena or a block of it lives, the file keeps that range, and nothing else writes a
    /// block's bytes, unless it drives that queue in the provider's place.
    pub unsafe fn from_fd_unchecked(fd: impl AsFd, offset: u64, len: usize) -> Result<Self> {
        let fd = fd.as_fd();
        let page = mapping::page_size_of(fd);
        // The kernel unmaps huge pages only whole.
        let mapped = in_whole(layout::checked(len, 1)?, page)?.size();
        let Some(start) = i64::try_from(offset).ok().filter(|start| start % page as i64 == 0)
        else {
            let cause = format!("the offset {offset} is not the start of a page of {page} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        };
        // Touching a page beyond the end of a file raises SIGBUS. A device has no length to check.
        let file = metadata(fd)?;
        if file.is_file() && offset + len as u64 > file.len() {
            let cause = format!("{len} bytes at {offset} lie outside a file of {}", file.len());
            return Err(Error::new(ErrorKind::OutOfBounds, cause));
        }
        // SAFETY: the caller's promise.
        Ok(Self::new(unsafe { Mapping::shared(fd, start, mapped) }?.into_block(len)))
    }

    /// `len` bytes on pages of their own, for a region or a buffer pool.
    ///
    /// # Errors
    /// `OutOfMemory` if the arena has no such room, and `InvalidInput` if `len` is 0.
    pub fn block(&self, len: usize) -> Result<Block> {
        self.cut(in_whole(layout::checked(len, 1)?, page_size())?, len)
    }

    /// The size of the arena in bytes.
    pub fn capacity(&self) -> usize {
        self.0.whole().len()
    }

    /// The bytes that live blocks take, each rounded up to whole cache lines.
    pub fn used(&self) -> usize {
        self.0.used()
    }

    /// Where the arena starts, for mapping all its rings into a GPU at once.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.whole().as_ptr()
    }

    /// How far into the arena `address` lies, if it does: what another process needs to find a ring.
    pub fn offset_of<T>(&self, address: *const T) -> Option<usize> {
        address.addr().checked_sub(self.as_ptr().addr()).filter(|&offset| offset < self.capacity())
    }

    fn cut(&self, room: Layout, len: usize) -> Result<Block> {
        origin_of(self.0.whole()).require_here("allocating from an arena")?;
        self.0.cut(room, len).ok_or_else(|| {
            let cause = format!(
                "the arena has no room for {len} bytes aligned to {}: {} of its {} bytes are in \
                 use, and its longest free run is {}",
                room.align(),
                self.used(),
                self.capacity(),
                self.0.longest_free()
            );
            Error::new(ErrorKind::OutOfMemory, cause)
        })
    }
}

fn metadata(fd: BorrowedFd<'_>) -> Result<std::fs::Metadata> {
    let asked = fd.try_clone_to_owned().and_then(|copy| File::from(copy).metadata());
    asked.map_err(|error| Error::from_io("fstat", &error))
}

fn file_len(fd: BorrowedFd<'_>) -> Result<usize> {
    Ok(metadata(fd)?.len() as usize)
}

impl Allocator for Arena {
    fn allocate(&self, request: AllocRequest) -> Result<Allocation> {
        Ok(self.cut(in_whole(layout::of(request)?, CACHE_LINE)?, request.size)?.into())
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} of {} bytes at {:p})", self.used(), self.capacity(), self.as_ptr())
    }
}
