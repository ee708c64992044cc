//! Calling C and reading its failure, whichever convention the function follows.

use std::ffi::c_int;
use std::ptr::NonNull;

use crate::error::{Error, ErrorExt, Result};

/// Sets this thread's errno.
#[inline]
pub fn set_errno(value: c_int) {
    // SAFETY: the location is this thread's own and always valid.
    unsafe { *libc::__errno_location() = value }
}

#[inline]
fn errno() -> c_int {
    // SAFETY: the location is this thread's own and always valid.
    unsafe { *libc::__errno_location() }
}

/// The error for a non-zero result: an errno, a negated errno, or -1 with errno set.
#[cold]
pub fn failure(verb: &'static str, result: c_int) -> Error {
    Error::from_errno(verb, if result == -1 { errno() } else { result.saturating_abs() })
}

/// Runs a function that returns 0 on success.
pub fn status(verb: &'static str, function: impl FnOnce() -> c_int) -> Result<()> {
    // Some failures leave errno alone, and a stale one would mislead.
    set_errno(0);
    match function() {
        0 => Ok(()),
        result => Err(failure(verb, result)),
    }
}

/// Runs a function that returns null, with errno, on failure.
pub fn pointer<T>(verb: &'static str, function: impl FnOnce() -> *mut T) -> Result<NonNull<T>> {
    set_errno(0);
    NonNull::new(function()).ok_or_else(|| failure(verb, -1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_convention_gives_the_same_errno() {
        let minus_one = || {
            set_errno(libc::EBUSY);
            -1
        };
        for result in [status("f", || libc::EBUSY), status("f", || -libc::EBUSY)] {
            assert_eq!(result.unwrap_err().errno(), Some(libc::EBUSY));
        }
        assert_eq!(status("f", minus_one).unwrap_err().errno(), Some(libc::EBUSY));
    }

    #[test]
    fn a_stale_errno_is_not_reported() {
        set_errno(libc::EPROTONOSUPPORT);
        assert_eq!(pointer("f", std::ptr::null_mut::<u8>).unwrap_err().errno(), None);
    }
}
