//! Why a device could not be made.

use std::{fmt, io};

/// Why a device could not be made. `Debug` prints the message, since that is what a test shows.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options describe no device.
    #[error("{0}")]
    Options(String),
    /// libibverbs could not be loaded, or not be attached to.
    #[error(
        "cannot use libibverbs: {0} (it comes with rdma-core; on Debian, install ibverbs-providers)"
    )]
    Library(String),
    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: &'static str,
        /// The refusal.
        cause: io::Error,
    },
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    pub(crate) fn system(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}
