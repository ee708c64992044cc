//! Copies between a region and a file. The kernel makes them, so no reference into the region exists.

use std::io;
use std::ops::RangeBounds;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use super::{Region, resolve};
use crate::barrier;
use crate::error::{Error, ErrorExt, ErrorKind, Result};

impl Region {
    /// Fills `range` from a file, from `position` on, and returns how many bytes that were. They are
    /// fewer than the range has only if the file ends first. The file's own position stays.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { pd, .. } = rig("mlx5");
    /// let region = pd.alloc_region(4096, Access::REMOTE_READ)?;
    /// let file = std::fs::File::open(std::env::current_exe()?)?;
    /// assert_eq!(region.copy_from_file(..3, &file, 1)?, 3);
    /// assert_eq!(region.to_vec(..3)?, b"ELF");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// - `OutOfBounds`; `PermissionDenied` without `LOCAL_WRITE`; `Unsupported` for device memory.
    /// - `InvalidInput` if the file is not open for this, has no positions, or has `O_DIRECT` and the
    ///   address, the length or the position is not aligned.
    /// - `Other`, with the [errno](Error::errno), if the file fails. The message says how far it got.
    #[doc(alias = "pread")]
    pub fn copy_from_file(
        &self,
        range: impl RangeBounds<usize>,
        file: impl AsFd,
        position: u64,
    ) -> Result<usize> {
        let transfer = Transfer::new(self, range, file.as_fd(), position, Direction::FromFile)?;
        barrier::release();
        let copied = transfer.run();
        barrier::release();
        copied
    }

    /// Writes all of `range` to a file, from `position` on. Bytes that change meanwhile may be old or
    /// new. The file's own position stays.
    ///
    /// # Errors
    /// Those of [`copy_from_file`](Self::copy_from_file), except that it needs no right. A file in
    /// append mode is `InvalidInput`, since Linux would ignore the position.
    #[doc(alias = "pwrite")]
    pub fn copy_to_file(
        &self,
        range: impl RangeBounds<usize>,
        file: impl AsFd,
        position: u64,
    ) -> Result<()> {
        let transfer = Transfer::new(self, range, file.as_fd(), position, Direction::ToFile)?;
        if transfer.has_flag(libc::O_APPEND) {
            let cause = "the file is in append mode, in which Linux ignores the position";
            return Err(Error::new(ErrorKind::InvalidInput, cause).with_verb(transfer.verb()));
        }
        barrier::acquire();
        let copied = transfer.run();
        barrier::acquire();
        copied.map(drop)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    FromFile,
    ToFile,
}

/// A checked range of a region that lives for `'a`, and its place in a file.
struct Transfer<'a> {
    start: *mut u8,
    len: usize,
    file: BorrowedFd<'a>,
    /// `position + len` does not overflow.
    position: i64,
    direction: Direction,
}

impl<'a> Transfer<'a> {
    fn new(
        region: &'a Region,
        range: impl RangeBounds<usize>,
        file: BorrowedFd<'a>,
        position: u64,
        direction: Direction,
    ) -> Result<Self> {
        let (offset, len) = resolve(range, region.len())?;
        let start = region.host_range(offset, len, direction == Direction::FromFile)?;
        if position.saturating_add(len as u64) > i64::MAX as u64 {
            let cause = format!("{len} bytes at position {position} are beyond any file's end");
            return Err(Error::new(ErrorKind::OutOfBounds, cause));
        }
        Ok(Self { start, len, file, position: position as i64, direction })
    }

    fn verb(&self) -> &'static str {
        match self.direction {
            Direction::FromFile => "pread",
            Direction::ToFile => "pwrite",
        }
    }

    /// Returns how many bytes were copied.
    fn run(&self) -> Result<usize> {
        let mut done = 0;
        while done < self.len {
            match self.step(done) {
                Ok(0) if self.direction == Direction::FromFile => break,
                Ok(0) => return Err(self.failed(&io::ErrorKind::WriteZero.into(), done)),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // With O_DIRECT, some file systems find the end misaligned before they see that it is the end.
                Err(_) if done > 0 && self.has_read_to_the_end(done) => break,
                Err(error) => return Err(self.failed(&error, done)),
            }
        }
        Ok(done)
    }

    /// One system call, for what follows the first `done` bytes.
    fn step(&self, done: usize) -> io::Result<usize> {
        let (fd, at) = (self.file.as_raw_fd(), self.start.wrapping_add(done).cast());
        let (len, position) = (self.len - done, self.position + done as i64);
        // SAFETY: the range is within the region, which no Rust reference points into. `new` has
        // checked the right to write it.
        let count = unsafe {
            match self.direction {
                Direction::FromFile => libc::pread(fd, at, len, position),
                Direction::ToFile => libc::pwrite(fd, at, len, position),
            }
        };
        usize::try_from(count).map_err(|_| io::Error::last_os_error())
    }

    fn has_read_to_the_end(&self, done: usize) -> bool {
        // SAFETY: `stat` is plain integers, and the pointer is to a live local.
        let size = unsafe {
            let mut status: libc::stat = std::mem::zeroed();
            (libc::fstat(self.file.as_raw_fd(), &mut status) == 0).then_some(status.st_size)
        };
        self.direction == Direction::FromFile && size == Some(self.position + done as i64)
    }

    fn has_flag(&self, flag: libc::c_int) -> bool {
        // SAFETY: the descriptor is open, and the call changes nothing.
        let flags = unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_GETFL) };
        flags >= 0 && flags & flag != 0
    }

    #[cold]
    fn failed(&self, failure: &io::Error, done: usize) -> Error {
        let Self { start, len, position, .. } = *self;
        let error = Error::from_io(self.verb(), failure)
            .because(format_args!("after {done} of {len} bytes at position {position}"));
        let invalid = |error: Error, why| error.with_kind(ErrorKind::InvalidInput).because(why);
        match failure.raw_os_error() {
            Some(libc::EINVAL) if self.has_flag(libc::O_DIRECT) => error
                .because(format_args!("the file has O_DIRECT, and the memory is at {start:p}"))
                .with_remedy("align the address, the length and the position to its block size"),
            Some(libc::EBADF) => invalid(error, "the file is not open for that"),
            Some(libc::ESPIPE) => invalid(error, "a pipe or a socket has no positions"),
            Some(libc::EISDIR | libc::EINVAL) => error.with_kind(ErrorKind::InvalidInput),
            Some(libc::EPERM | libc::EACCES) => error,
            // The usual kinds of EIO, ENOSPC and the like would blame the RDMA device.
            _ => error.with_kind(ErrorKind::Other),
        }
    }
}
