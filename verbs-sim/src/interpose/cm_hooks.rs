//! The functions that librdmacm calls in place of libc's. Each passes on what is not ours.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;

use super::hooks::{Hook, Previous, describe_device_file, finish, keeping_errno, redirect};
use super::imports::Library;
use super::{manager, paths, start_if_asked};

const FILE: &CStr = c"/dev/infiniband/rdma_cm";

static OPEN: Previous = Previous::new();
static CLOSE: Previous = Previous::new();
static WRITE: Previous = Previous::new();
static FSTAT: Previous = Previous::new();
static FXSTAT: Previous = Previous::new();

// A thread may be cancelled in these, which unwinds it.
unsafe extern "C-unwind" {
    #[link_name = "write"]
    fn libc_write(fd: c_int, bytes: *const c_void, len: usize) -> isize;
    fn recv(fd: c_int, bytes: *mut c_void, len: usize, flags: c_int) -> isize;
    fn pause() -> c_int;
}

fn hook_for(symbol: &CStr) -> Option<Hook> {
    Some(match symbol.to_bytes() {
        b"open" | b"open64" => (open as _, &OPEN),
        b"close" => (close as _, &CLOSE),
        b"write" => (write as _, &WRITE),
        b"fstat" | b"fstat64" => (fstat as _, &FSTAT),
        b"__fxstat" | b"__fxstat64" => (fxstat as _, &FXSTAT),
        _ => return None,
    })
}

/// Routes the library's calls through the hooks. Doing it again changes nothing.
pub(super) fn attach(library: &Library) -> io::Result<()> {
    redirect(library, hook_for)
}

fn is_channel(fd: c_int) -> bool {
    keeping_errno(|| manager().has_channel(fd))
}

unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    let is_served = || {
        // A forked child has its parent's list of devices, and none of its own yet.
        start_if_asked();
        manager().has_nics()
    };
    // SAFETY: the caller keeps the contract of open(2), which is the type of `OPEN`.
    unsafe {
        if CStr::from_ptr(path) == FILE && keeping_errno(is_served) {
            return finish(|| manager().open_channel());
        }
        OPEN.get::<unsafe extern "C" fn(*const c_char, c_int, ...) -> c_int>().unwrap_or(libc::open)(
            path, flags, mode,
        )
    }
}

unsafe extern "C" fn close(fd: c_int) -> c_int {
    finish(|| {
        manager().close_channel(fd);
        Ok(0)
    });
    // SAFETY: the caller keeps the contract of close(2), which is the type of `CLOSE`.
    unsafe { CLOSE.get::<unsafe extern "C" fn(c_int) -> c_int>().unwrap_or(libc::close)(fd) }
}

/// Carries out a command. No value here has a destructor, so a wait for an event can be cancelled.
unsafe extern "C-unwind" fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
    const NO_EVENT: c_int = 1;
    if !is_channel(fd) {
        type Write = unsafe extern "C-unwind" fn(c_int, *const c_void, usize) -> isize;
        // SAFETY: the caller keeps the contract of write(2), which is the type of `WRITE`.
        return unsafe { WRITE.get::<Write>().unwrap_or(libc_write)(fd, bytes, len) };
    }
    loop {
        let command = || manager().command(fd, bytes.expose_provenance() as u64, len);
        match finish(|| command().map(|done| if done.is_ready() { 0 } else { NO_EVENT })) {
            0 => return len as isize,
            NO_EVENT => {}
            failure => return failure as isize,
        }
        // This blocks, restarts after a signal and gives EAGAIN just as the kernel's wait does.
        // SAFETY: the buffer is a local of one byte.
        unsafe {
            let mut byte = 0_u8;
            let peeked = recv(fd, (&raw mut byte).cast(), 1, libc::MSG_PEEK);
            if !is_channel(fd) {
                // Another thread has closed the channel, which in the kernel ends no wait.
                return pause() as isize;
            }
            if peeked < 0 {
                return peeked;
            }
        }
    }
}

/// On a host with a connection manager of its own, librdmacm has asked netlink for its numbers.
unsafe fn describe(status: *mut libc::stat) -> c_int {
    let numbers = || {
        let text = std::fs::read_to_string("/sys/class/misc/rdma_cm/dev").ok()?;
        let (major, minor) = text.trim().split_once(':')?;
        Some(libc::makedev(major.parse().ok()?, minor.parse().ok()?))
    };
    let numbers = super::hooks::uninterrupted(|| paths::on_the_host(numbers)).flatten();
    // SAFETY: the caller's buffer is a `struct stat`.
    unsafe {
        let result = describe_device_file(status);
        (*status).st_rdev = numbers.unwrap_or((*status).st_rdev);
        result
    }
}

unsafe extern "C" fn fstat(fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller keeps the contract of fstat(2), which is the type of `FSTAT`.
    unsafe {
        if is_channel(fd) {
            return describe(status);
        }
        FSTAT.get::<unsafe extern "C" fn(_, _) -> c_int>().unwrap_or(libc::fstat)(fd, status)
    }
}

unsafe extern "C" fn fxstat(version: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: `__fxstat` is fstat(2) with a version in front.
    unsafe {
        match FXSTAT.get::<unsafe extern "C" fn(_, _, _) -> c_int>() {
            Some(next) if !is_channel(fd) => next(version, fd, status),
            _ => fstat(fd, status),
        }
    }
}
