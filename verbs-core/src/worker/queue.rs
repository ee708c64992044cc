//! What a worker remembers about a queue pair or an SRQ, apart from its requests.

use super::event::Failure;
use crate::cq::WcStatus;
use crate::device::LastWqe;
use crate::error::Error;
use crate::handle::ObjectId;
use crate::qp::Transport;

/// The identity and the health of a queue. Nothing here bears on memory safety.
pub(super) struct QueueState {
    pub(super) object: ObjectId,
    /// The transport and number of a queue pair, or `None` for an SRQ.
    pub(super) qp: Option<(Transport, u32)>,
    /// For a queue pair on an SRQ, on a device that has the event.
    pub(super) last_wqe: Option<LastWqe>,
    /// A failed completion that the queue pair may have survived, until the device is asked.
    pub(super) suspected: Option<Failure>,
    /// Why it failed: its first error, or failing that its first flush.
    error: Option<Error>,
    /// The status behind `error`, if a completion gave it.
    cause: Option<WcStatus>,
}

impl QueueState {
    pub(super) fn new(object: ObjectId, qp: Option<(Transport, u32)>) -> Self {
        Self { object, qp, last_wqe: None, suspected: None, error: None, cause: None }
    }

    pub(super) fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// The status that made it fail, or `SUCCESS` if none did.
    pub(super) fn cause(&self) -> WcStatus {
        self.cause.unwrap_or(WcStatus::SUCCESS)
    }

    /// Notes why it has failed. The first real error is kept, and flushes do not hide it.
    pub(super) fn fail(&mut self, status: Option<WcStatus>, error: impl FnOnce() -> Error) {
        let flush = status == Some(WcStatus::WR_FLUSH_ERR);
        let only_flushed = self.cause == Some(WcStatus::WR_FLUSH_ERR);
        if self.error.is_none() || only_flushed && !flush {
            (self.error, self.cause) = (Some(error()), status);
        }
    }
}
