//! Waking a thread that sleeps on one of the kernel's event descriptors, without an event there.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use super::{call, fd};
use crate::error::{Error, ErrorExt, Result};

/// A descriptor that is readable from [`Self::ring`] until [`Self::silence`].
#[derive(Debug)]
pub(crate) struct EventFd(File);

impl EventFd {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: the call takes no pointer, and returns a new descriptor or -1.
        let fd =
            unsafe { own("eventfd", libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) };
        fd.map(|fd| Self(fd.into()))
    }

    pub(crate) fn ring(&self) {
        // This fails only if the counter is at its limit, and so is readable already.
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }

    pub(crate) fn silence(&self) {
        // This fails only if it is silent already.
        let _ = (&self.0).read(&mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An eventfd, and an epoll descriptor that joins it to the kernel's descriptor.
#[derive(Debug)]
pub(crate) struct Bell {
    eventfd: EventFd,
    epoll: OwnedFd,
}

impl Bell {
    /// A silent bell for those who sleep on `events`.
    pub(crate) fn beside(events: BorrowedFd<'_>) -> Result<Self> {
        let eventfd = EventFd::new()?;
        // SAFETY: the call takes no pointer, and returns a new descriptor or -1.
        let epoll = unsafe { own("epoll_create1", libc::epoll_create1(libc::EPOLL_CLOEXEC)) }?;
        for member in [events, eventfd.as_fd()] {
            let mut wanted = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
            let (epoll, member) = (epoll.as_raw_fd(), member.as_raw_fd());
            // SAFETY: both descriptors are open, and `wanted` is a local.
            call::status("epoll_ctl", || unsafe {
                libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, member, &mut wanted)
            })?;
        }
        fd::set_nonblocking(epoll.as_fd())?;
        Ok(Self { eventfd, epoll })
    }

    pub(crate) fn ring(&self) {
        self.eventfd.ring();
    }

    pub(crate) fn silence(&self) {
        self.eventfd.silence();
    }

    /// Readable from [`Self::ring`] until [`Self::silence`].
    pub(crate) fn rung(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }

    /// Readable while the bell rings or the kernel's descriptor is readable.
    pub(crate) fn either(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// # Safety
/// `fd` is a descriptor that nothing else owns, or -1 with errno set.
unsafe fn own(verb: &'static str, fd: RawFd) -> Result<OwnedFd> {
    if fd < 0 {
        return Err(Error::from_io(verb, &io::Error::last_os_error()));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
