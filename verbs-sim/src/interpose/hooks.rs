//! The functions that libibverbs calls in place of libc's. Each passes on what is not ours.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::imports::Library;
use crate::sys::Reply;

/// `_IOWR(0x1b, 1, struct ib_uverbs_ioctl_hdr)`.
const RDMA_VERBS_IOCTL: c_uint = 0xc018_1b01;

/// What the library called before us: libc, a tracing tool, or another copy of the simulator.
pub(super) struct Previous(AtomicUsize);

impl Previous {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// # Safety
    /// `F` is the function pointer type of the symbol.
    pub unsafe fn get<F: Copy>(&self) -> Option<F> {
        let address = self.0.load(Ordering::Acquire);
        // SAFETY: the address came from an import of this symbol, whose type the caller names.
        (address != 0).then(|| unsafe { std::mem::transmute_copy(&address) })
    }
}

static OPEN: Previous = Previous::new();
static PROGRAM_OPEN: Previous = Previous::new();
static PROGRAM_OPENDIR: Previous = Previous::new();
static CLOSE: Previous = Previous::new();
static IOCTL: Previous = Previous::new();
static STAT: Previous = Previous::new();
static FSTAT: Previous = Previous::new();
static XSTAT: Previous = Previous::new();
static FXSTAT: Previous = Previous::new();
static NETLINK: Previous = Previous::new();

pub(super) type Hook = (*const (), &'static Previous);

fn hook_for(symbol: &CStr) -> Option<Hook> {
    Some(match symbol.to_bytes() {
        b"open" | b"open64" => (open as _, &OPEN),
        b"close" => (close as _, &CLOSE),
        b"ioctl" => (ioctl as _, &IOCTL),
        b"stat" | b"stat64" => (stat as _, &STAT),
        b"fstat" | b"fstat64" => (fstat as _, &FSTAT),
        // Builds against glibc before 2.33, such as conda-forge's.
        b"__xstat" | b"__xstat64" => (xstat as _, &XSTAT),
        b"__fxstat" | b"__fxstat64" => (fxstat as _, &FXSTAT),
        b"nl_socket_alloc" => (nl_socket_alloc as _, &NETLINK),
        _ => return None,
    })
}

/// Routes the library's calls through the hooks. Doing it again changes nothing.
pub(super) fn attach(library: &Library) -> io::Result<()> {
    redirect(library, hook_for)
}

/// Lets the program itself open companion files, as it must to hand one to a provider.
pub(super) fn attach_program(program: &Library) -> io::Result<()> {
    redirect(program, |symbol| {
        matches!(symbol.to_bytes(), b"open" | b"open64")
            .then_some((open_in_program as _, &PROGRAM_OPEN))
    })
}

/// Lets the program itself find the counters up to date when it lists them.
pub(super) fn attach_counters(program: &Library) -> io::Result<()> {
    redirect(program, |symbol| {
        (symbol == c"opendir").then_some((opendir_in_program as _, &PROGRAM_OPENDIR))
    })
}

pub(super) fn redirect(library: &Library, hook_for: fn(&CStr) -> Option<Hook>) -> io::Result<()> {
    for (symbol, slot) in library.imports() {
        let Some((hook, previous)) = hook_for(symbol) else { continue };
        let (hook, current) = (hook.expose_provenance(), slot.load(Ordering::Acquire));
        if current == hook {
            continue;
        }
        // An import that is not bound yet points into its own library, at code that would bind it
        // and so undo the hook.
        if !library.contains(current) {
            let _ = previous.0.compare_exchange(0, current, Ordering::AcqRel, Ordering::Acquire);
        }
        library.redirect(slot, hook)?;
    }
    Ok(())
}

/// Lets a preloaded copy of the simulator, which waits for the first listing, make its devices.
pub(super) fn wake_earlier_copy() {
    // SAFETY: this is the type of `nl_socket_alloc`.
    let Some(allocate) = (unsafe { NETLINK.get::<unsafe extern "C" fn() -> *mut c_void>() }) else {
        return;
    };
    let address = NETLINK.0.load(Ordering::Acquire);
    if Library::loaded("libverbs_sim").iter().any(|library| library.contains(address)) {
        // SAFETY: it is that copy's `nl_socket_alloc` below, which allocates nothing.
        unsafe { allocate() };
    }
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

/// A system call that succeeds leaves errno alone, and libibverbs relies on that when it cleans up
/// after a failure. Our work may not: waiting for a lock is enough to set it.
pub(super) fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's errno.
    let before = unsafe { *libc::__errno_location() };
    let outcome = work();
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = before };
    outcome
}

fn device_file(path: &CStr) -> Option<super::DeviceFile> {
    keeping_errno(|| super::device_file(path))
}

fn context_of(fd: c_int) -> Option<super::Descriptor> {
    keeping_errno(|| super::context_of(fd))
}

/// Does the kernel's work. Neither a panic nor a `pthread_cancel` may unwind out of that, and the
/// work is full of calls at which a thread could be cancelled.
pub(super) fn uninterrupted<T>(work: impl FnOnce() -> T) -> Option<T> {
    const DISABLE: c_int = 1;
    let mut state = 0;
    // SAFETY: the pointer is to a local.
    unsafe { pthread_setcancelstate(DISABLE, &mut state) };
    let outcome = keeping_errno(|| catch_unwind(AssertUnwindSafe(work)).ok());
    // SAFETY: as above, and this is the state that the thread had.
    unsafe { pthread_setcancelstate(state, &mut state) };
    outcome
}

/// Runs a command and reports it the way of libc.
pub(super) fn finish(command: impl FnOnce() -> Reply<c_int>) -> c_int {
    uninterrupted(command).unwrap_or(Err(libc::EIO)).unwrap_or_else(|errno| {
        // SAFETY: the location is this thread's errno.
        unsafe { *libc::__errno_location() = errno };
        -1
    })
}

/// Describes a character device, which is all that libibverbs asks of a device file.
pub(super) unsafe fn describe_device_file(status: *mut libc::stat) -> c_int {
    // SAFETY: the caller's buffer is a `struct stat`.
    unsafe { libc::stat(c"/dev/null".as_ptr(), status) }
}

/// Listing devices starts with netlink. Refusing the socket makes libibverbs read sysfs.
extern "C" fn nl_socket_alloc() -> *mut c_void {
    uninterrupted(super::before_listing);
    std::ptr::null_mut()
}

// On the 64-bit Linux ABIs, variadic integers and pointers are passed like named ones.
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller keeps the contract of open(2), which is the type of `OPEN`.
    unsafe {
        match device_file(CStr::from_ptr(path)) {
            Some(file) => finish(|| super::open(file)),
            None => OPEN
                .get::<unsafe extern "C" fn(*const c_char, c_int, ...) -> c_int>()
                .unwrap_or(libc::open)(path, flags, mode),
        }
    }
}

unsafe extern "C" fn open_in_program(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller keeps the contract of open(2), which is the type of `PROGRAM_OPEN`.
    unsafe {
        let file = if path.is_null() { None } else { device_file(CStr::from_ptr(path)) };
        let path = if matches!(file, Some(super::DeviceFile::Companion)) {
            c"/dev/null".as_ptr()
        } else {
            path
        };
        PROGRAM_OPEN
            .get::<unsafe extern "C" fn(*const c_char, c_int, ...) -> c_int>()
            .unwrap_or(libc::open)(path, flags, mode)
    }
}

unsafe extern "C" fn opendir_in_program(path: *const c_char) -> *mut libc::DIR {
    // SAFETY: the caller keeps the contract of opendir(3), which is the type of `PROGRAM_OPENDIR`.
    unsafe {
        if !path.is_null() {
            super::paths::before_listing_directory(CStr::from_ptr(path));
        }
        // `libc::opendir` would be the program's own import, and so this function.
        let next = PROGRAM_OPENDIR.get::<unsafe extern "C" fn(_) -> _>();
        next.map_or_else(|| open_directory(path), |next| next(path))
    }
}

/// # Safety
/// `path` is a C string.
unsafe fn open_directory(path: *const c_char) -> *mut libc::DIR {
    // SAFETY: the caller's promise, and the stream takes over the new descriptor.
    unsafe {
        match libc::openat(
            libc::AT_FDCWD,
            path,
            libc::O_RDONLY | libc::O_DIRECTORY | libc::O_CLOEXEC,
        ) {
            -1 => std::ptr::null_mut(),
            fd => libc::fdopendir(fd),
        }
    }
}

unsafe extern "C" fn close(fd: c_int) -> c_int {
    finish(|| {
        super::before_close(fd);
        Ok(0)
    });
    // SAFETY: the caller keeps the contract of close(2), which is the type of `CLOSE`.
    unsafe { CLOSE.get::<unsafe extern "C" fn(c_int) -> c_int>().unwrap_or(libc::close)(fd) }
}

unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    match context_of(fd) {
        Some(_) if request as c_uint != RDMA_VERBS_IOCTL => finish(|| Err(libc::ENOTTY)),
        Some(file) => {
            finish(|| super::command(&file, argument.expose_provenance() as u64).map(|()| 0))
        }
        // SAFETY: the caller keeps the contract of ioctl(2), which is the type of `IOCTL`.
        None => unsafe {
            IOCTL.get::<unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int>().unwrap_or(libc::ioctl)(
                fd, request, argument,
            )
        },
    }
}

unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller keeps the contract of stat(2), which is the type of `STAT`.
    unsafe {
        if device_file(CStr::from_ptr(path)).is_some() {
            return describe_device_file(status);
        }
        STAT.get::<unsafe extern "C" fn(_, _) -> c_int>().unwrap_or(libc::stat)(path, status)
    }
}

unsafe extern "C" fn fstat(fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller keeps the contract of fstat(2), which is the type of `FSTAT`.
    unsafe {
        if context_of(fd).is_some() {
            return describe_device_file(status);
        }
        FSTAT.get::<unsafe extern "C" fn(_, _) -> c_int>().unwrap_or(libc::fstat)(fd, status)
    }
}

unsafe extern "C" fn xstat(version: c_int, path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: `__xstat` is stat(2) with a version in front.
    unsafe {
        match XSTAT.get::<unsafe extern "C" fn(_, _, _) -> c_int>() {
            Some(next) if device_file(CStr::from_ptr(path)).is_none() => {
                next(version, path, status)
            }
            _ => stat(path, status),
        }
    }
}

unsafe extern "C" fn fxstat(version: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: `__fxstat` is fstat(2) with a version in front.
    unsafe {
        match FXSTAT.get::<unsafe extern "C" fn(_, _, _) -> c_int>() {
            Some(next) if context_of(fd).is_none() => next(version, fd, status),
            _ => fstat(fd, status),
        }
    }
}

#[test]
fn a_command_that_succeeds_leaves_errno_alone() {
    assert_eq!(finish(|| Err(libc::EIO)), -1);
    let stumble = || std::fs::metadata("").map_or(Ok(0), |_| Ok(1));
    assert_eq!(finish(stumble), 0);
    assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EIO));
}
