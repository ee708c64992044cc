//! Errors for the operator: each names its real cause, with the addresses and limits concerned.

pub mod descriptors;
mod memory;
mod paths;
mod peers;

/// Lowers the soft value of one of this process's limits, which no other test shares.
fn set_limit(resource: libc::c_int, value: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers are to a live local.
    let status = unsafe {
        libc::getrlimit(resource as _, &mut limit);
        libc::setrlimit(resource as _, &libc::rlimit { rlim_cur: value, ..limit })
    };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
}
