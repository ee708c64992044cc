//! Why a request was refused.

use std::{fmt, io};

use super::Worker;
use super::id::{Id, unknown};
use super::lane::{Lane, needs};
use crate::error::{Details, Error, ErrorExt, ErrorKind};
use crate::memory::{Buf, Bufs};
use crate::qp::{SendOps, Transport};

/// A request that was not accepted, with the buffers that it would have taken. It has had no
/// effect, and gets no [`Done`](crate::Done). It converts to [`Error`], which drops the buffers.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Refused {
    pub(super) error: Error,
    pub(super) bufs: Bufs,
}

impl Refused {
    /// The class of the reason.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The reason.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The request's buffer, or the first of them.
    pub fn into_buf(mut self) -> Option<Buf> {
        self.bufs.next()
    }

    /// The request's buffers.
    pub fn into_bufs(self) -> Bufs {
        self.bufs
    }
}

impl fmt::Debug for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}

impl From<Refused> for io::Error {
    fn from(refused: Refused) -> Self {
        refused.error.into()
    }
}

/// The check that failed. It is put into words away from the data path.
#[derive(Clone, Copy, Debug)]
pub(super) enum Why {
    UnknownQueue,
    UnknownPeer,
    Denied(u32),
    WrongDomain,
    ReadOnly,
    NoBuffer,
    InlineTooLong(usize),
    TooManyPieces(usize, u32),
    TooLong(usize, u32),
    RemoteTooShort(usize, usize),
    BadAtomic(usize, u64),
    SendQueueFull,
    RecvQueueFull,
    CqFull,
}

// A sender that runs flat out meets these all the time, so they do not allocate.
static SEND_QUEUE_FULL: Details =
    Details::fixed(ErrorKind::QueueFull, "the send queue is full; poll, then retry");
static RECV_QUEUE_FULL: Details =
    Details::fixed(ErrorKind::QueueFull, "the receive queue is full; poll, then retry");
static CQ_FULL: Details = Details::fixed(
    ErrorKind::QueueFull,
    "the completion queue has no room for another request; poll, then retry",
);

impl Worker {
    #[cold]
    pub(super) fn explain(&self, id: Id, why: Why) -> Error {
        use ErrorKind as Kind;
        let Some(lane) = self.ledger.lanes.get(id) else { return unknown("queue") };
        let (kind, cause) = match why {
            Why::UnknownQueue => return unknown("queue"),
            Why::UnknownPeer => return unknown("peer"),
            Why::SendQueueFull => return Error::fixed(&SEND_QUEUE_FULL),
            Why::RecvQueueFull => return Error::fixed(&RECV_QUEUE_FULL),
            Why::CqFull if self.ledger.receives < self.ledger.slots.limit() => {
                return Error::fixed(&CQ_FULL);
            }
            // Retrying could go on for ever, if the peer is waiting for this very request.
            Why::CqFull => {
                let cause = format!("receives hold all {} entries of the CQ", self.ledger.receives);
                let error = self.context().error(Kind::OutOfMemory, cause);
                return error.with_remedy("give the Worker a larger CQ");
            }
            Why::Denied(needs) => denial(self.context(), lane, needs & lane.denied()),
            Why::WrongDomain => {
                (Kind::WrongDomain, "the memory belongs to another protection domain".into())
            }
            Why::ReadOnly => {
                (Kind::PermissionDenied, "the region was registered without LOCAL_WRITE".into())
            }
            Why::NoBuffer => (Kind::InvalidInput, "a receive needs a buffer".into()),
            Why::InlineTooLong(len) => (
                Kind::InlineTooLong,
                format!("{len} inline bytes exceed the QP's max_inline of {}", lane.max_inline),
            ),
            Why::TooManyPieces(count, most) => (
                Kind::TooManySges,
                format!("the request has {count} pieces, and the queue takes {most} for it"),
            ),
            Why::TooLong(len, most) => (
                Kind::MessageTooLong,
                format!("{len} bytes exceed the limit of {most} for this operation; split them"),
            ),
            Why::RemoteTooShort(len, remote) => {
                (Kind::OutOfBounds, format!("{len} bytes exceed the remote range of {remote}"))
            }
            Why::BadAtomic(8, address) => {
                (Kind::InvalidInput, format!("the remote word at {address:#x} is not aligned to 8"))
            }
            Why::BadAtomic(len, _) => {
                (Kind::InvalidInput, format!("an atomic's result takes 8 bytes, not {len}"))
            }
        };
        self.context().error(kind, cause)
    }
}

/// Which of the `unmet` needs to blame.
fn denial(context: &crate::Context, lane: &Lane, unmet: u32) -> (ErrorKind, String) {
    use ErrorKind as Kind;
    if let Some(error) = &lane.details.error {
        return (Kind::QpFailed, format!("the queue has failed: {error}"));
    }
    let Some(caps) = lane.details.caps else {
        return (Kind::InvalidState, "the SRQ takes no receives".into());
    };
    let transport = caps.transport;
    let lacking = SendOps::from_bits_retain((unmet & needs::OPS).into()) - caps.ops;
    let has = |need: u32| unmet & need != 0;
    if has(needs::RECV) && lane.details.srq.is_some() {
        (Kind::InvalidInput, "this QP takes its receives from an SRQ; post them there".into())
    } else if has(needs::RECV) {
        (Kind::InvalidInput, format!("this {transport} QP has no receive queue"))
    } else if transport == Transport::Dct || caps.send_depth == 0 {
        (Kind::InvalidInput, format!("this {transport} QP has no send queue"))
    } else if has(needs::STRAY_IMM) {
        (Kind::InvalidInput, "only sends and writes carry an immediate value".into())
    } else if !lacking.is_empty() {
        let why = context.family().why_lacking(context.device().library().release(), lacking);
        (Kind::Unsupported, format!("this {transport} QP has no {lacking}, only {}{why}", caps.ops))
    } else if has(needs::NAMED_PEER) {
        (Kind::InvalidInput, format!("{transport} has one peer, so a request cannot name another"))
    } else if has(needs::OWN_PEER) && transport.is_connected() {
        (Kind::InvalidState, "the QP is not connected yet".into())
    } else if has(needs::OWN_PEER) {
        (Kind::NoDestination, format!("a request on {transport} needs `to`, or a connected QP"))
    } else if has(needs::FENCE) {
        (Kind::Unsupported, format!("{transport} has no fence"))
    } else {
        (Kind::Unsupported, format!("this {transport} QP has no inline writes"))
    }
}
