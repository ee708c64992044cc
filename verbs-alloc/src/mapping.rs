//! Memory from the kernel. Every mapping here is fork-safe, and is unmapped with its block.

use std::alloc::Layout;
use std::ffi::{c_int, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::ptr::{self, NonNull};

use verbs_core::provider::ErrorExt;
use verbs_core::{Block, Error, ErrorKind, Result};

use crate::layout::{in_whole, page_size};

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// The most nodes that Linux can be configured for.
const MAX_NODES: usize = 1024;

/// The failure of the system call that was just made.
pub(crate) fn failed(call: &'static str) -> Error {
    let error = Error::from_io(call, &io::Error::last_os_error());
    // From a verb these mean that the RDMA device has gone.
    if error.kind() == ErrorKind::DeviceGone { error.with_kind(ErrorKind::Other) } else { error }
}

/// A readable and writable range that nothing else in this process refers to.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the pointer is only passed to system calls, which any thread may make.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn map(len: usize, flags: c_int, fd: c_int, offset: libc::off_t) -> Result<Self> {
        // SAFETY: a mapping at an address of the kernel's choice disturbs nothing.
        let address = unsafe { libc::mmap(ptr::null_mut(), len, READ_WRITE, flags, fd, offset) };
        match NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED) {
            Some(start) => Ok(Self { start, len }),
            None => Err(failed("mmap").because(format_args!("{len} bytes"))),
        }
    }

    /// Ordinary pages that cover `layout`, on `node` if there is one.
    pub(crate) fn pages(layout: Layout, node: Option<u32>) -> Result<Self> {
        let layout = in_whole(layout, page_size())?;
        let mut mapping =
            Self::map(layout.size() + (layout.align() - page_size()), ANONYMOUS, -1, 0)?;
        mapping.trim(layout);
        mapping.settle(node)
    }

    /// Pages from the kernel's pool of huge pages of `page` bytes. `len` is a multiple of that.
    pub(crate) fn huge_pages(len: usize, page: usize, node: Option<u32>) -> Result<Self> {
        let size = (page.ilog2() << libc::MAP_HUGE_SHIFT) as c_int;
        let mapping = Self::map(len, ANONYMOUS | libc::MAP_HUGETLB | size, -1, 0)?.settle(node)?;
        // The kernel reserved the pages without regard to nodes or cgroups, so the first store to
        // one could still raise SIGBUS. When a system call makes that store, it fails instead.
        for offset in (0..len).step_by(page) {
            let (word, none) = (mapping.at(offset), ptr::null_mut::<c_void>());
            // SAFETY: the call stores four bytes, within the mapping.
            if unsafe { libc::syscall(libc::SYS_getcpu, word, none, none) } != 0 {
                let cause = "the NUMA node or the cgroup has too few huge pages";
                return Err(Error::new(ErrorKind::OutOfMemory, cause));
            }
        }
        Ok(mapping)
    }

    /// Part of a file. A shared mapping is never copied on write.
    ///
    /// # Safety
    /// Before the mapping becomes a block, nothing else writes that part or can cut it off.
    pub(crate) unsafe fn shared(
        fd: BorrowedFd<'_>,
        offset: libc::off_t,
        len: usize,
    ) -> Result<Self> {
        let mapping = Self::map(len, libc::MAP_SHARED, fd.as_raw_fd(), offset)?;
        // A child would have the same blocks as its parent.
        mapping.settle(None)
    }

    /// Asks for transparent huge pages. False if the kernel will give none.
    pub(crate) fn prefer_huge(&self) -> bool {
        let mode = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        // SAFETY: the range is the mapping, and neither call changes its contents.
        let allowed = unsafe {
            libc::madvise(self.at(0), self.len, libc::MADV_HUGEPAGE) == 0
                && libc::prctl(libc::PR_GET_THP_DISABLE, 0usize, 0usize, 0usize, 0usize) != 1
        };
        allowed && mode.is_ok_and(|mode| !mode.contains("[never]"))
    }

    /// The first `len` bytes, or all if there are fewer.
    pub(crate) fn into_block(self, len: usize) -> Block {
        // SAFETY: the mapping is readable, writable, advised against forks, and moves into the
        // block. Only `shared` memory could have another user, and its caller rules that out.
        unsafe { Block::from_raw(self.start, len.min(self.len), self) }
    }

    fn at(&self, offset: usize) -> *mut c_void {
        self.start.as_ptr().wrapping_add(offset).cast()
    }

    /// Unmaps all but the first place for `layout`, which is in whole pages and fits.
    fn trim(&mut self, layout: Layout) {
        let head = self.start.addr().get().wrapping_neg() % layout.align();
        let end = head + layout.size();
        // SAFETY: both ranges are whole pages of the mapping, which nothing uses yet.
        unsafe {
            if end < self.len {
                libc::munmap(self.at(end), self.len - end);
            }
            if head > 0 {
                libc::munmap(self.at(0), head);
            }
            (self.start, self.len) = (self.start.add(head), layout.size());
        }
    }

    /// Keeps the mapping from children and binds it, before any of its pages exists.
    fn settle(self, node: Option<u32>) -> Result<Self> {
        // After a fork, a copy on write would move this process off the pages that the device has.
        // SAFETY: the range is exactly the mapping.
        if unsafe { libc::madvise(self.at(0), self.len, libc::MADV_DONTFORK) } != 0 {
            return Err(failed("madvise"));
        }
        node.map_or(Ok(()), |node| self.bind(node))?;
        Ok(self)
    }

    fn bind(&self, node: u32) -> Result<()> {
        const BITS: usize = c_ulong::BITS as usize;
        let no_such = format!("NUMA node {node} does not exist, or has no memory for this process");
        let mut mask = [0 as c_ulong; MAX_NODES / BITS];
        let Some(word) = mask.get_mut(node as usize / BITS) else {
            return Err(Error::new(ErrorKind::InvalidInput, no_such));
        };
        *word = 1 << (node as usize % BITS);
        // The kernel reads one bit fewer than it is told.
        let (mode, bits) = (libc::MPOL_BIND as c_ulong, MAX_NODES + 1);
        // SAFETY: the range is the mapping, and the mask has that many bits.
        let result = unsafe {
            libc::syscall(libc::SYS_mbind, self.at(0), self.len, mode, &mask, bits, 0usize)
        };
        if result == 0 {
            return Ok(());
        }
        let error = failed("mbind");
        match error.errno() {
            // A kernel without NUMA has one node.
            Some(libc::ENOSYS) if node == 0 => Ok(()),
            Some(libc::EPERM) => Err(error.with_remedy("a container needs CAP_SYS_NICE for NUMA")),
            Some(libc::EINVAL | libc::ENOSYS) => {
                Err(error.with_kind(ErrorKind::InvalidInput).because(no_such))
            }
            _ => Err(error),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapped range, and its block is gone.
        unsafe { libc::munmap(self.at(0), self.len) };
    }
}

/// A new file of `len` bytes in memory that can be sealed.
pub(crate) fn memfd(len: usize) -> Result<File> {
    // Beyond this limit `ftruncate` raises SIGXFSZ, which ends the process.
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if len as u64 > limit.rlim_cur {
        let cause = format!("{len} bytes exceed the file size limit of {} bytes", limit.rlim_cur);
        return Err(
            Error::new(ErrorKind::OutOfMemory, cause).with_remedy("raise it with `ulimit -f`")
        );
    }
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let file = match unsafe { libc::memfd_create(c"verbs-arena".as_ptr(), flags) } {
        -1 => return Err(failed("memfd_create")),
        // SAFETY: the descriptor is new.
        fd => unsafe { File::from_raw_fd(fd) },
    };
    file.set_len(len as u64).map_err(|error| Error::from_io("ftruncate", &error))?;
    Ok(file)
}

/// Adds `seals` to a memfd.
pub(crate) fn seal(fd: BorrowedFd<'_>, seals: c_int) -> Result<()> {
    // SAFETY: the descriptor is open, and the command takes an integer.
    match unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_ADD_SEALS, seals) } {
        0 => Ok(()),
        _ => Err(failed("fcntl")),
    }
}

/// The size of the pages behind `fd`, which is more than usual on hugetlbfs.
pub(crate) fn page_size_of(fd: BorrowedFd<'_>) -> usize {
    // SAFETY: zeroes are a valid `statfs`, which the call fills or leaves alone.
    let system = unsafe {
        let mut system: libc::statfs = std::mem::zeroed();
        libc::fstatfs(fd.as_raw_fd(), &mut system);
        system
    };
    if system.f_type == libc::HUGETLBFS_MAGIC { system.f_bsize as usize } else { page_size() }
}
