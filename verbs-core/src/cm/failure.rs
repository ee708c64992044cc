//! Why a connection was not made.

use std::net::SocketAddr;
use std::{fmt, io};

use super::id::Event;
use super::sys;
use crate::error::{Error, ErrorExt, ErrorKind};
use crate::sys::descriptors;

crate::__open_enum! {
    /// The reason in a rejection (REJ) on InfiniBand or RoCE.
    #[doc(alias = "ib_cm_rej_reason")]
    pub struct RejectReason(u16) {
        NO_QP = 1 => "the peer has no queue pair to spare",
        NO_RESOURCES = 3 => "the peer is out of resources",
        TIMEOUT = 4 => "the peer gave up waiting",
        UNSUPPORTED = 5 => "the peer does not support the request",
        INVALID_COMM_ID = 6 => "the peer does not know the connection",
        INVALID_SERVICE_ID = 8 => "nothing listens there",
        INVALID_TRANSPORT_TYPE = 9 => "the peer does not take RC",
        STALE_CONN = 10 => "the peer still has an earlier connection to this QP number",
        INVALID_GID = 12 => "the peer lacks that GID, or has it for another RoCE version or VLAN",
        INVALID_LID = 13 => "the peer lacks that LID",
        INVALID_SL = 14 => "the peer does not take that service level",
        INVALID_TRAFFIC_CLASS = 15 => "the peer does not take that traffic class",
        INVALID_MTU = 26 => "the peer does not take that MTU",
        INSUFFICIENT_RESP_RESOURCES = 27 => "the peer serves too few reads at once",
        /// Its program rejected the request, or dropped it.
        CONSUMER_DEFINED = 28 => "the peer refused",
    }
}

/// A connection was not made. It converts to [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct ConnectError {
    error: Error,
    reason: Option<RejectReason>,
    private_data: Vec<u8>,
}

impl ConnectError {
    /// The class of the reason.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The reason.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Why the peer, or its kernel, rejected the connection. iWARP gives no reason.
    pub fn reject_reason(&self) -> Option<RejectReason> {
        self.reason
    }

    /// What the peer sent with its [rejection](super::Request::reject), if anything.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }
}

impl fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self { error, reason: None, private_data: Vec::new() }
    }
}

impl From<ConnectError> for Error {
    fn from(failure: ConnectError) -> Self {
        failure.error
    }
}

impl From<ConnectError> for io::Error {
    fn from(failure: ConnectError) -> Self {
        failure.error.into()
    }
}

/// Calls the failure of a step of the handshake what it is, if the peer has left.
///
/// A rejection or a timeout leaves the id in a state for which every step is EINVAL. Our own
/// arguments are checked before, so nothing else gives that. On iWARP the socket is closed.
pub(super) fn abandoned(error: Error, peer: SocketAddr) -> Error {
    use libc::{ECONNABORTED, ECONNRESET, EINVAL, ENOTCONN, EPIPE};
    let is_managers = error.verb().is_some_and(|verb| verb.starts_with("rdma_"));
    match error.errno() {
        Some(EINVAL | ECONNRESET | ECONNABORTED | ENOTCONN | EPIPE) if is_managers => {
            let cause = format!("{peer} gave up before the connection was made");
            Error::new(ErrorKind::ConnectionAborted, cause).in_place_of(&error)
        }
        _ => error,
    }
}

impl Event {
    /// The error for an event that ends an attempt to reach `peer`.
    pub(super) fn failure(self, peer: SocketAddr) -> ConnectError {
        let (kind, what) = self.meaning();
        let cause = format!("cannot connect to {peer}: {what}");
        // librdmacm turns its own failure to open the device into this event.
        let shortage = (self.kind == sys::RDMA_CM_EVENT_ADDR_ERROR).then(descriptors::shortage);
        match shortage.flatten() {
            Some(shortage) => shortage.with_verb("rdma_resolve_addr").into(),
            None => self.into_error(kind, cause),
        }
    }

    /// The error for an event that ends a connection to `peer` without a disconnect.
    pub(super) fn desertion(self, peer: SocketAddr) -> ConnectError {
        let (kind, what) = self.meaning();
        let kind = if kind == ErrorKind::DeviceGone { kind } else { ErrorKind::ConnectionAborted };
        self.into_error(kind, format!("the connection to {peer} broke off: {what}"))
    }

    fn reject_reason(&self) -> Option<RejectReason> {
        let reason = u16::try_from(self.status).ok().filter(|&reason| reason != 0);
        reason.filter(|_| self.kind == sys::RDMA_CM_EVENT_REJECTED).map(RejectReason)
    }

    fn meaning(&self) -> (ErrorKind, String) {
        use ErrorKind::{ConnectionRefused, DeviceGone, TimedOut, Unreachable};
        if let Some(reason) = self.reject_reason() {
            return (ConnectionRefused, format!("{reason} (reason {})", reason.raw()));
        }
        let (kind, what) = match (self.kind, -self.status) {
            (sys::RDMA_CM_EVENT_REJECTED, _) => (ConnectionRefused, "the peer refused"),
            (sys::RDMA_CM_EVENT_ADDR_ERROR, libc::ENETUNREACH) => {
                (Unreachable, "there is no route to that address")
            }
            (sys::RDMA_CM_EVENT_ADDR_ERROR, _) => {
                (Unreachable, "no RDMA device reaches that address")
            }
            (sys::RDMA_CM_EVENT_ROUTE_ERROR, _) => {
                (Unreachable, "there is no path to it; check the port, and the subnet manager")
            }
            (sys::RDMA_CM_EVENT_UNREACHABLE, _) => (TimedOut, "the peer did not answer"),
            (sys::RDMA_CM_EVENT_DEVICE_REMOVAL, _) => (DeviceGone, "the device was removed"),
            _ => (ConnectionRefused, "the handshake broke off"),
        };
        (kind, what.into())
    }

    fn into_error(self, kind: ErrorKind, cause: String) -> ConnectError {
        let error = match self.status {
            ..0 => Error::from_errno("rdma_cm", -self.status).with_kind(kind).because(cause),
            _ => Error::new(kind, cause),
        };
        ConnectError { error, reason: self.reject_reason(), private_data: self.private_data }
    }
}
