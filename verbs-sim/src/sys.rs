//! Small tools that every layer uses.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, Hasher, RandomState};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The error number with which a command fails.
pub(crate) type Errno = i32;

/// The outcome of a command.
pub(crate) type Reply<T = ()> = Result<T, Errno>;

/// Fails with `errno` unless `condition` holds.
pub(crate) fn require(condition: bool, errno: Errno) -> Reply {
    if condition { Ok(()) } else { Err(errno) }
}

pub(crate) fn errno_of(error: io::Error) -> Errno {
    error.raw_os_error().unwrap_or(libc::EIO)
}

/// Takes the result of a system call that returns a new descriptor.
///
/// # Safety
/// `fd` is negative, or an open descriptor that nothing else owns.
pub(crate) unsafe fn own(fd: i32) -> io::Result<OwnedFd> {
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the caller gives up the descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(crate) fn user_id() -> u32 {
    // SAFETY: geteuid has no preconditions.
    unsafe { libc::geteuid() }
}

thread_local! {
    static OWN_ID: Cell<libc::pid_t> = const { Cell::new(0) };
}

pub(crate) fn thread_id() -> libc::pid_t {
    match OWN_ID.get() {
        // SAFETY: gettid has no preconditions. glibc has a function for it only since 2.30.
        0 => unsafe { libc::syscall(libc::SYS_gettid) as libc::pid_t },
        id => id,
    }
}

/// Saves [`thread_id`] a system call. Only for a thread that never forks, which would change its id.
pub(crate) fn remember_thread_id() {
    OWN_ID.set(thread_id());
}

pub(crate) fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Locks even after a panic, so that one failed test does not take the others with it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that differs between calls and between processes.
pub(crate) fn nonce() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// A table keyed by numbers that the device chose, which need no defence against collisions.
pub(crate) type Map<V> = HashMap<u32, V, BuildHasherDefault<NumberHasher>>;

#[derive(Default)]
pub(crate) struct NumberHasher(u64);

impl Hasher for NumberHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    fn write_u32(&mut self, number: u32) {
        self.0 = (self.0 ^ u64::from(number)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// A seeded sequence of numbers (SplitMix64).
pub(crate) struct Random(pub u64);

impl Random {
    /// The next number, less than `bound`.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut z = self.0;
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (z ^ (z >> 31)) % bound
    }
}
