//! Why a request was refused.

use std::{fmt, io};

use super::id::unknown;
use super::limits::{Limits, Needs};
use crate::device::Context;
use crate::error::{Details, Error, ErrorExt, ErrorKind};
use crate::memory::{Buf, Bufs};
use crate::qp::Transport;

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
    Denied(Needs),
    WrongDomain,
    ReadOnly,
    SinkLacksRemoteWrite,
    NoBuffer,
    /// A short receive has that many SGEs, and needs room for one more.
    NoRoomForGuard(usize),
    /// The provider may copy the queue's messages with the CPU.
    CopiesIntoDeviceMemory,
    /// The receive needs a marker, and has no safe place for one.
    CannotMark,
    BeyondRecvDepth(u32),
    /// That many more entries of the CQ were to be reserved, and that many are free.
    CannotReserve(usize, usize),
    InlineTooLong(usize),
    TooManySges(usize, u32),
    TooLong(usize, u32),
    RemoteTooShort(usize, usize),
    BadAtomic(usize, u64),
    EmptyPages,
    TooManyPages(usize),
    UnequalLists(usize, usize),
    /// The page at that position of a list is not within a range of `size` bytes.
    StrayPage {
        position: u32,
        size: usize,
        is_remote: bool,
    },
    SendQueueFull,
    RecvQueueFull,
    CqFull,
    /// Receives hold all of that many entries of the CQ.
    CqFullOfReceives(usize),
    /// The staging area has no room until the next flush.
    StagingFull,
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

/// What is known about the queue that refused a request.
#[derive(Clone, Copy)]
pub(super) struct RefusedBy<'a> {
    pub(super) context: &'a Context,
    pub(super) limits: &'a Limits,
    /// Why it has failed, if it has.
    pub(super) error: Option<&'a Error>,
    pub(super) has_srq: bool,
}

impl Why {
    #[cold]
    pub(super) fn explain(self, queue: RefusedBy<'_>) -> Error {
        use ErrorKind as Kind;
        let RefusedBy { context, limits, .. } = queue;
        let (kind, cause) = match self {
            Self::UnknownQueue => return unknown("queue"),
            Self::UnknownPeer => return unknown("peer"),
            Self::SendQueueFull | Why::StagingFull => return Error::fixed(&SEND_QUEUE_FULL),
            Self::RecvQueueFull => return Error::fixed(&RECV_QUEUE_FULL),
            Self::CqFull => return Error::fixed(&CQ_FULL),
            // Retrying could go on for ever, if the peer is waiting for this very request.
            Self::CqFullOfReceives(entries) => {
                let cause = format!("receives hold all {entries} entries of the CQ");
                let error = context.error(Kind::OutOfMemory, cause);
                return error.with_remedy("give the Worker a larger CQ");
            }
            Self::Denied(needs) => denial(queue, needs & limits.denied()),
            Self::WrongDomain => {
                (Kind::WrongDomain, "the memory belongs to another protection domain".into())
            }
            Self::ReadOnly => {
                (Kind::PermissionDenied, "the region was registered without LOCAL_WRITE".into())
            }
            Self::SinkLacksRemoteWrite => {
                let cause =
                    "an iWARP NIC reads only into memory with REMOTE_WRITE, which no Buf has";
                let error = context.error(Kind::PermissionDenied, cause);
                return error.with_remedy("read into a Region that is registered with it");
            }
            Self::NoBuffer => (
                Kind::InvalidInput,
                "a receive needs a buffer; `recv_empty` posts one without".into(),
            ),
            Self::CopiesIntoDeviceMemory => {
                let cause = "the provider may copy a small message to its receive with the CPU, which \
                             cannot access this region";
                let remedy = "on mlx5, create the QP with DISABLE_SCATTER_TO_CQE, and on an SRQ every QP; \
                              or have the peer write to the region";
                return context.error(Kind::Unsupported, cause).with_remedy(remedy);
            }
            Self::CannotMark => {
                let cause = "this release of the provider reports a write as a message, so a receive must \
                             be host memory, and start with its buffers";
                return context
                    .error(Kind::Unsupported, cause)
                    .with_remedy("use rdma-core 52 or later");
            }
            Self::BeyondRecvDepth(count) => (
                Kind::InvalidInput,
                format!("{count} receives exceed the queue's depth of {}", limits.recv_depth),
            ),
            Self::CannotReserve(wanted, free) => {
                let cause =
                    format!("the receives need {wanted} more CQ entries, and {free} are free");
                let error = context.error(Kind::OutOfMemory, cause);
                return error
                    .with_remedy("reserve before you send, or give the Worker a larger CQ");
            }
            Self::NoRoomForGuard(count) => (
                Kind::TooManySges,
                format!(
                    "on this SRQ a receive of under 64 bytes must have fewer than {count} SGEs"
                ),
            ),
            Self::InlineTooLong(len) => (
                Kind::InlineTooLong,
                format!("{len} inline bytes exceed the QP's max_inline of {}", limits.max_inline),
            ),
            Self::TooManySges(count, most) => (
                Kind::TooManySges,
                format!("the request has {count} SGEs, and the queue takes {most} for it"),
            ),
            Self::TooLong(len, most) => (
                Kind::MessageTooLong,
                format!("{len} bytes exceed the limit of {most} for this operation; split them"),
            ),
            Self::RemoteTooShort(len, remote) => {
                (Kind::OutOfBounds, format!("{len} bytes exceed the remote range of {remote}"))
            }
            Self::BadAtomic(8, address) => {
                (Kind::InvalidInput, format!("the remote word at {address:#x} is not aligned to 8"))
            }
            Self::BadAtomic(len, _) => {
                (Kind::InvalidInput, format!("an atomic's result takes 8 bytes, not {len}"))
            }
            Self::EmptyPages => (Kind::InvalidInput, "a page must have at least one byte".into()),
            Self::TooManyPages(count) => (
                Kind::MessageTooLong,
                format!("{count} pages exceed the limit of {} for one request", u32::MAX),
            ),
            Self::UnequalLists(local, remote) => (
                Kind::InvalidInput,
                format!("the local list has {local} pages, and the remote one {remote}"),
            ),
            Self::StrayPage { position, size, is_remote } => {
                let side = if is_remote { "remote" } else { "local" };
                let page = format!("the page at position {position} of the {side} list");
                (Kind::OutOfBounds, format!("{page} is not within the range of {size} bytes"))
            }
        };
        context.error(kind, cause)
    }
}

/// Which of the `unmet` needs to blame.
fn denial(queue: RefusedBy<'_>, unmet: Needs) -> (ErrorKind, String) {
    use ErrorKind as Kind;
    if let Some(error) = queue.error {
        return (Kind::QpFailed, format!("the queue has failed: {error}"));
    }
    if queue.limits.has_ring && unmet.contains(Needs::RECV) {
        return (Kind::InvalidState, "the queue's receives belong to its ring".into());
    }
    let Some(caps) = queue.limits.caps else {
        return (Kind::InvalidState, "the SRQ takes no receives".into());
    };
    let transport = caps.transport;
    let lacking = unmet.ops() - caps.ops;
    let has = |need| unmet.contains(need);
    if has(Needs::RECV) && queue.has_srq {
        (Kind::InvalidInput, "this QP takes its receives from an SRQ; post them there".into())
    } else if has(Needs::RECV) {
        (Kind::InvalidInput, format!("this {transport} QP has no receive queue"))
    } else if transport == Transport::Dct || caps.send_depth == 0 {
        (Kind::InvalidInput, format!("this {transport} QP has no send queue"))
    } else if has(Needs::STRAY_IMM) {
        (Kind::InvalidInput, "only sends and writes carry an immediate value".into())
    } else if !lacking.is_empty() {
        let why = queue.context.quirks().why_lacking(lacking);
        (Kind::Unsupported, format!("this {transport} QP has no {lacking}, only {}{why}", caps.ops))
    } else if has(Needs::NAMED_PEER) {
        (Kind::InvalidInput, format!("{transport} has one peer, so a request cannot name another"))
    } else if has(Needs::OWN_PEER) && transport.is_connected() {
        (Kind::InvalidState, "the QP is not connected yet".into())
    } else if has(Needs::OWN_PEER) {
        (Kind::NoDestination, format!("a request on {transport} needs `to`, or a connected QP"))
    } else if unmet.intersects(Needs::FENCE | Needs::RDMA_FENCE) {
        let why = queue.context.quirks().why_no_fence();
        (Kind::Unsupported, format!("{transport} has no fence{why}"))
    } else {
        (Kind::Unsupported, format!("this {transport} QP has no inline writes"))
    }
}
