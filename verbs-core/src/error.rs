//! The one error type.

use std::borrow::Cow;
use std::{fmt, io};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, to match on. The [`Error`] itself has the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// libibverbs, or a vendor's library, could not be loaded.
    NoLibrary,
    /// The kernel has no RDMA support, or `ib_uverbs` is not loaded.
    NoKernelSupport,
    /// There is no device, or none of that name.
    NoDevice,
    /// The kernel has a device, but libibverbs has no provider for it.
    NoProvider,
    /// The process may not do this.
    PermissionDenied,
    /// The device, its provider or this release of rdma-core lacks the feature.
    Unsupported,
    /// An argument is wrong, or beyond the device's limits.
    InvalidInput,
    /// Encoded bytes are damaged, or are something else.
    InvalidData,
    /// The object is in the wrong state for the call.
    InvalidState,
    /// The host or the device ran out of memory or objects, or an allocator refused.
    OutOfMemory,
    /// A registration exceeds the locked-memory limit.
    MemoryLimit,
    /// The object is in use.
    Busy,
    /// A queue is full. Poll, then retry; no other refusal of a request is worth retrying.
    QueueFull,
    /// The request has more scatter/gather entries (SGEs) than the queue takes.
    TooManySges,
    /// The inline data is longer than the queue takes.
    InlineTooLong,
    /// The message is longer than the device carries.
    MessageTooLong,
    /// A range lies outside its buffer or region.
    OutOfBounds,
    /// The objects belong to different contexts or protection domains.
    WrongDomain,
    /// The id's object is closed, or belongs to another [`Worker`](crate::Worker).
    UnknownId,
    /// A request on an unconnected transport names no peer.
    NoDestination,
    /// The queue pair has failed and takes no more requests.
    QpFailed,
    /// A request completed with an error status.
    RequestFailed,
    /// No port is active, or it has no address that reaches the peer.
    Unreachable,
    /// The peer refused the connection.
    ConnectionRefused,
    /// The wait ended first.
    TimedOut,
    /// The device failed or was removed.
    DeviceGone,
    /// Anything else; see [`Error::errno`]. Later releases may give it a kind of its own.
    Other,
    /// The process or the system has run out of file descriptors. The call may be repeated.
    DescriptorLimit,
    /// The peer gave up a connection while it was being made. A server goes on to its next request.
    ConnectionAborted,
}

impl ErrorKind {
    fn of_errno(errno: i32) -> Self {
        match errno {
            libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS => Self::Unsupported,
            libc::EACCES | libc::EPERM => Self::PermissionDenied,
            libc::EINVAL | libc::EFAULT | libc::EBADF => Self::InvalidInput,
            libc::ENOMEM | libc::ENOSPC => Self::OutOfMemory,
            libc::EMFILE | libc::ENFILE => Self::DescriptorLimit,
            libc::EBUSY => Self::Busy,
            libc::ETIMEDOUT => Self::TimedOut,
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN => Self::Unreachable,
            libc::ECONNREFUSED => Self::ConnectionRefused,
            libc::EIO | libc::ENODEV => Self::DeviceGone,
            _ => Self::Other,
        }
    }

    fn to_io(self) -> io::ErrorKind {
        use io::ErrorKind as Io;
        match self {
            Self::NoLibrary | Self::NoDevice | Self::NoProvider => Io::NotFound,
            Self::NoKernelSupport | Self::Unsupported => Io::Unsupported,
            Self::PermissionDenied => Io::PermissionDenied,
            Self::InvalidInput
            | Self::TooManySges
            | Self::InlineTooLong
            | Self::MessageTooLong
            | Self::OutOfBounds
            | Self::WrongDomain
            | Self::UnknownId => Io::InvalidInput,
            Self::InvalidData => Io::InvalidData,
            Self::OutOfMemory | Self::MemoryLimit => Io::OutOfMemory,
            Self::Busy => Io::ResourceBusy,
            Self::QueueFull => Io::WouldBlock,
            Self::NoDestination => Io::NotConnected,
            Self::QpFailed => Io::BrokenPipe,
            Self::Unreachable => Io::NetworkUnreachable,
            Self::ConnectionRefused => Io::ConnectionRefused,
            Self::ConnectionAborted => Io::ConnectionAborted,
            Self::TimedOut => Io::TimedOut,
            Self::DescriptorLimit => Io::Other,
            Self::InvalidState | Self::RequestFailed | Self::DeviceGone | Self::Other => Io::Other,
        }
    }
}

/// An error, with the verb, the device, the errno, the cause and the remedy where each is known.
///
/// It converts to [`io::Error`]. `Debug` prints the message too, so that an error returned from
/// `main` is readable.
///
/// ```
/// # use verbs_doctest::*;
/// # plug("mlx5");
/// let error = Context::open("mlx5_9").unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NoDevice);
/// println!("{error}"); // no device is called "mlx5_9"; found mlx5_0
/// ```
///
/// # Errors of any verb
///
/// Each function's section on errors names the [kinds](ErrorKind) that are its own. One that calls
/// rdma-core or the kernel can also give these, which those sections do not repeat:
///
/// | Kind | When |
/// |---|---|
/// | `DeviceGone` | the device has failed or has been removed |
/// | `OutOfMemory`, `DescriptorLimit` | the host or the device has run out of something |
/// | `Unsupported` | the provider, or this release of rdma-core, lacks the verb |
/// | `InvalidState` | a forked child closes an object of its parent's |
/// | that of the [errno](Self::errno), or `Other` | the kernel refuses for a reason of its own |
#[derive(Clone, thiserror::Error)]
#[error("{}", self.details())]
pub struct Error(Repr);

#[derive(Clone)]
enum Repr {
    /// Errors that a healthy data path meets, which must not allocate.
    Fixed(&'static Details),
    Boxed(Box<Details>),
}

#[derive(Clone)]
pub(crate) struct Details {
    kind: ErrorKind,
    verb: Option<&'static str>,
    device: Option<String>,
    errno: Option<i32>,
    cause: Cow<'static, str>,
    remedy: Option<String>,
}

impl Details {
    pub(crate) const fn fixed(kind: ErrorKind, cause: &'static str) -> Self {
        let cause = Cow::Borrowed(cause);
        Self { kind, verb: None, device: None, errno: None, cause, remedy: None }
    }
}

impl Error {
    /// An error of your own, with `cause` as its message.
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        let details = Details { cause: Cow::Owned(cause.into()), ..Details::fixed(kind, "") };
        Self(Repr::Boxed(Box::new(details)))
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.details().kind
    }

    /// The C function that failed or was refused.
    pub fn verb(&self) -> Option<&str> {
        self.details().verb
    }

    /// The name of the device concerned.
    pub fn device(&self) -> Option<&str> {
        self.details().device.as_deref()
    }

    /// The positive errno, whichever way the C function reported it.
    pub fn errno(&self) -> Option<i32> {
        self.details().errno
    }

    /// What to do about it.
    pub fn remedy(&self) -> Option<&str> {
        self.details().remedy.as_deref()
    }

    pub(crate) const fn fixed(details: &'static Details) -> Self {
        Self(Repr::Fixed(details))
    }

    /// This error, about the call and the device of one that misleads.
    pub(crate) fn in_place_of(self, other: &Self) -> Self {
        let Details { verb, device, .. } = other.details();
        self.edit(|details| (details.verb, details.device) = (*verb, device.clone()))
    }

    /// Whether more is known of the cause than an errno.
    pub(crate) fn has_cause(&self) -> bool {
        !self.details().cause.is_empty()
    }

    fn details(&self) -> &Details {
        match &self.0 {
            Repr::Fixed(details) => details,
            Repr::Boxed(details) => details,
        }
    }

    fn edit(self, change: impl FnOnce(&mut Details)) -> Self {
        let mut details = match self.0 {
            Repr::Fixed(details) => Box::new(details.clone()),
            Repr::Boxed(details) => details,
        };
        change(&mut details);
        Self(Repr::Boxed(details))
    }
}

/// How our own crates fill in an [`Error`].
pub trait ErrorExt: Sized {
    /// The failure of `verb`. An `errno` of 0 means that the library did not set one.
    fn from_errno(verb: &'static str, errno: i32) -> Self;
    /// The failure of the system call `verb`.
    fn from_io(verb: &'static str, error: &io::Error) -> Self;
    /// Replaces the kind.
    fn with_kind(self, kind: ErrorKind) -> Self;
    /// Names the C function.
    fn with_verb(self, verb: &'static str) -> Self;
    /// Names the device.
    fn with_device(self, device: &str) -> Self;
    /// Adds to the cause.
    fn because(self, cause: impl fmt::Display) -> Self;
    /// Says what to do.
    fn with_remedy(self, remedy: impl Into<String>) -> Self;
}

impl ErrorExt for Error {
    #[cold]
    fn from_errno(verb: &'static str, errno: i32) -> Self {
        let cause = if errno == 0 { "the library gave no reason" } else { "" };
        let error = Self::new(ErrorKind::of_errno(errno), cause)
            .with_verb(verb)
            .edit(|details| details.errno = (errno != 0).then_some(errno));
        match error.kind() {
            ErrorKind::DescriptorLimit => crate::sys::descriptors::explain(error),
            _ => error,
        }
    }

    fn from_io(verb: &'static str, error: &io::Error) -> Self {
        match error.raw_os_error() {
            Some(errno) => Self::from_errno(verb, errno),
            None => Self::new(ErrorKind::Other, error.to_string()).with_verb(verb),
        }
    }

    fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| details.kind = kind)
    }

    fn with_verb(self, verb: &'static str) -> Self {
        self.edit(|details| details.verb = Some(verb))
    }

    fn with_device(self, device: &str) -> Self {
        self.edit(|details| details.device = Some(device.to_owned()))
    }

    fn because(self, cause: impl fmt::Display) -> Self {
        self.edit(|details| {
            let joint = if details.cause.is_empty() { "" } else { "; " };
            details.cause = format!("{}{joint}{cause}", details.cause).into();
        })
    }

    fn with_remedy(self, remedy: impl Into<String>) -> Self {
        self.edit(|details| details.remedy = Some(remedy.into()))
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.verb, &self.device) {
            (Some(verb), Some(device)) => write!(f, "{verb} on {device}: ")?,
            (Some(verb), None) => write!(f, "{verb}: ")?,
            (None, Some(device)) => write!(f, "{device}: ")?,
            (None, None) => {}
        }
        if let Some(errno) = self.errno {
            let joint = if self.cause.is_empty() { "" } else { ": " };
            write!(f, "{}{joint}", io::Error::from_raw_os_error(errno))?;
        }
        f.write_str(&self.cause)?;
        match &self.remedy {
            Some(remedy) => write!(f, "; {remedy}"),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind().to_io(), error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_has_verb_device_errno_cause_and_remedy() {
        let error = Error::from_errno("ibv_reg_mr", libc::ENOMEM)
            .with_device("dev0")
            .because("8 bytes")
            .with_remedy("raise the limit");
        let os = io::Error::from_raw_os_error(libc::ENOMEM);
        assert_eq!(
            error.to_string(),
            format!("ibv_reg_mr on dev0: {os}: 8 bytes; raise the limit")
        );
        assert_eq!(io::Error::from(error).kind(), io::ErrorKind::OutOfMemory);
    }

    #[test]
    fn both_errnos_for_a_missing_feature_are_unsupported() {
        for errno in [libc::EOPNOTSUPP, libc::EPROTONOSUPPORT] {
            assert_eq!(Error::from_errno("verb", errno).kind(), ErrorKind::Unsupported);
        }
    }
}
