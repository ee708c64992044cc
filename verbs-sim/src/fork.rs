//! Keeps a forked child from holding its parent's sockets open.
//!
//! The child has no thread to serve them. If it outlived its parent, peers would wait for ever for
//! a device that looks alive.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering};

use crate::fabric::PREFIX;

/// The highest descriptor that a socket of the fabric has had. A list would need a lock, which
/// another thread may hold at the fork.
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

/// Notes a new socket of the fabric.
pub(crate) fn keep_from_children(socket: &impl AsRawFd) {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler makes only system calls that are allowed after a fork.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_the_child)) });
    HIGHEST.fetch_max(socket.as_raw_fd(), Ordering::Relaxed);
}

extern "C" fn in_the_child() {
    for fd in (0..=HIGHEST.load(Ordering::Relaxed)).filter(|&fd| is_on_a_fabric(fd)) {
        // SAFETY: the descriptor is ours by its address, and stays open for whatever owns it.
        unsafe {
            let flags = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
            let unconnected = libc::socket(libc::AF_UNIX, flags, 0);
            libc::dup3(unconnected, fd, libc::O_CLOEXEC);
            libc::close(unconnected);
        }
    }
}

fn is_on_a_fabric(fd: RawFd) -> bool {
    [libc::getsockname, libc::getpeername].into_iter().any(|ask| {
        let mut address = libc::sockaddr_un { sun_family: 0, sun_path: [0; 108] };
        let mut len = size_of_val(&address) as libc::socklen_t;
        // SAFETY: `address` is `len` writable bytes. A failure leaves it empty.
        unsafe { ask(fd, (&raw mut address).cast(), &mut len) };
        let path = address.sun_path.map(|byte| byte as u8);
        address.sun_family == libc::AF_UNIX as libc::sa_family_t
            && path[0] == 0
            && path[1..].starts_with(PREFIX.as_bytes())
    })
}
