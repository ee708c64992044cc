//! Bounded waits on the descriptors that carry events.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::bell::Bell;
use super::call;
use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// The end of a wait. A timeout too long for the clock never ends.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// `timeout` from now.
    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    /// The time left, zero once the deadline has passed.
    pub fn remaining(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }
}

/// Sleeps for growing spans, for waits that have no descriptor to sleep on.
#[derive(Debug)]
pub struct Naps(Duration);

impl Default for Naps {
    fn default() -> Self {
        Self(Duration::from_micros(10))
    }
}

impl Naps {
    /// Sleeps for at most a millisecond. False if the deadline had already passed.
    pub fn take(&mut self, deadline: Deadline) -> bool {
        let left = deadline.remaining();
        std::thread::sleep(self.next().min(left));
        !left.is_zero()
    }

    fn next(&mut self) -> Duration {
        let longer = (self.0 * 2).min(Duration::from_millis(1));
        std::mem::replace(&mut self.0, longer)
    }
}

/// Makes reads fail with `EAGAIN` instead of blocking.
pub fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: the descriptor is open, and these commands take no pointer.
    call::status("fcntl", || unsafe {
        match libc::fcntl(fd.as_raw_fd(), libc::F_GETFL) {
            -1 => -1,
            flags => libc::fcntl(fd.as_raw_fd(), libc::F_SETFL, flags | libc::O_NONBLOCK),
        }
    })
}

/// Sleeps until `fd` is readable. False if the deadline came first.
pub fn wait_readable(fd: BorrowedFd<'_>, deadline: Deadline) -> Result<bool> {
    wait_readable_or_rung(fd, None, deadline)
}

/// [`wait_readable`], which `bell` ends too.
pub(crate) fn wait_readable_or_rung(
    fd: BorrowedFd<'_>,
    bell: Option<&Bell>,
    deadline: Deadline,
) -> Result<bool> {
    let mut entries = [entry(Some(fd)), entry(bell.map(Bell::rung))];
    let in_time = sleep_on(&mut entries, None, deadline)?;
    if entries[1].revents == 0 { require_open(&entries[0]).map(|()| in_time) } else { Ok(true) }
}

/// Asks whether `fd` is readable.
pub(crate) fn entry(fd: Option<BorrowedFd<'_>>) -> libc::pollfd {
    // The kernel skips a negative descriptor.
    libc::pollfd { fd: fd.map_or(-1, |fd| fd.as_raw_fd()), events: libc::POLLIN, revents: 0 }
}

/// Sleeps until something happens to one of `entries`, or for one of `naps`. False if the deadline came
/// before either.
pub(crate) fn sleep_on(
    entries: &mut [libc::pollfd],
    mut naps: Option<&mut Naps>,
    deadline: Deadline,
) -> Result<bool> {
    loop {
        let left = deadline.remaining();
        if left.is_zero() {
            return Ok(false);
        }
        let span = naps.as_mut().map_or(left, |naps| naps.next().min(left));
        let timeout = libc::timespec {
            tv_sec: span.as_secs().min(i32::MAX as u64) as _,
            tv_nsec: span.subsec_nanos().into(),
        };
        let (first, count) = (entries.as_mut_ptr(), entries.len() as _);
        // SAFETY: the pointers are to that many entries, and to a live local.
        match unsafe { libc::ppoll(first, count, &timeout, std::ptr::null()) } {
            0 if naps.is_none() => {}
            0.. => return Ok(true),
            _ => {
                let error = io::Error::last_os_error();
                if error.kind() != io::ErrorKind::Interrupted {
                    return Err(Error::from_io("ppoll", &error));
                }
            }
        }
    }
}

/// Fails if a sleep has found the kernel's end of a channel closed, with nothing left to read.
pub(crate) fn require_open(entry: &libc::pollfd) -> Result<()> {
    if entry.revents != 0 && entry.revents & libc::POLLIN == 0 {
        return Err(Error::new(ErrorKind::DeviceGone, "the kernel closed the event channel"));
    }
    Ok(())
}

/// Calls `take` whenever `fd` is readable, until it gives something or `timeout` is over.
pub fn wait_for<T>(
    fd: BorrowedFd<'_>,
    timeout: Duration,
    mut take: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let deadline = Deadline::after(timeout);
    loop {
        if let Some(found) = take()? {
            return Ok(found);
        }
        if !wait_readable(fd, deadline)? {
            return Err(timed_out());
        }
    }
}

/// The error of a wait that saw no event. It does not allocate.
pub fn timed_out() -> Error {
    use crate::error::Details;
    static TIMED_OUT: Details = Details::fixed(ErrorKind::TimedOut, "no event arrived in time");
    Error::fixed(&TIMED_OUT)
}

/// Reads the result of taking an event from a non-blocking descriptor: false if there was none.
pub fn took_event(verb: &'static str, take: impl FnOnce() -> i32) -> Result<bool> {
    call::set_errno(0);
    if take() == 0 {
        return Ok(true);
    }
    match io::Error::last_os_error().raw_os_error() {
        Some(libc::EAGAIN | libc::EINTR) => Ok(false),
        // A short read leaves errno alone: the far end is closed.
        Some(0) | None => Err(Error::from_errno(verb, libc::EIO)),
        Some(errno) => Err(Error::from_errno(verb, errno)),
    }
}
