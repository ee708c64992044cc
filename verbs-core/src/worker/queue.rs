//! What a worker remembers about a queue pair or an SRQ, apart from its requests.

use super::event::Failure;
use crate::cq::WcStatus;
use crate::device::LastWqe;
use crate::error::{Error, ErrorExt};
use crate::handle::ObjectId;
use crate::qp::{PeerName, Transport};

/// The identity and the health of a queue. Nothing here bears on memory safety.
pub(super) struct QueueState {
    pub(super) object: ObjectId,
    /// The transport and number of a queue pair, or `None` for an SRQ.
    pub(super) qp: Option<(Transport, u32)>,
    device: String,
    /// The peer that it is connected to, in words.
    pub(super) peer: Option<String>,
    /// For a queue pair on an SRQ, on a device that has the event.
    pub(super) last_wqe: Option<LastWqe>,
    /// A failed completion that the queue pair may have survived, until the device is asked.
    /// With it is the peer that its request named.
    pub(super) suspected: Option<(Failure, Option<PeerName>)>,
    /// Its id is to be closed once it is destroyed.
    pub(super) is_closing: bool,
    /// Why it failed: its first error, or failing that its first flush.
    error: Option<Error>,
    /// The status behind `error`, if a completion gave it.
    cause: Option<WcStatus>,
}

impl QueueState {
    pub(super) fn new(object: ObjectId, qp: Option<(Transport, u32)>, device: &str) -> Self {
        let (peer, last_wqe, suspected, is_closing, error, cause) = Default::default();
        Self {
            object,
            qp,
            device: device.into(),
            peer,
            last_wqe,
            suspected,
            is_closing,
            error,
            cause,
        }
    }

    pub(super) fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// The status that made it fail, or `SUCCESS` if none did.
    pub(super) fn cause(&self) -> WcStatus {
        self.cause.unwrap_or(WcStatus::SUCCESS)
    }

    /// Notes why it has failed. The first real error is kept, and flushes do not hide it.
    pub(super) fn fail(
        &mut self,
        status: Option<WcStatus>,
        named: Option<PeerName>,
        error: impl FnOnce() -> Error,
    ) {
        let flush = status == Some(WcStatus::WR_FLUSH_ERR);
        let only_flushed = self.cause == Some(WcStatus::WR_FLUSH_ERR);
        if self.error.is_none() || only_flushed && !flush {
            (self.error, self.cause) = (Some(self.locate(error(), named)), status);
        }
    }

    /// Replaces the error that it has failed with by a fuller one.
    pub(super) fn reword(&mut self, error: Error) {
        self.error = Some(error);
    }

    /// Adds the device, the queue pair and the peer: the one that a request `named`, or else its own.
    pub(super) fn locate(&self, error: Error, named: Option<PeerName>) -> Error {
        let error = error.with_device(&self.device);
        let Some((transport, number)) = self.qp else { return error };
        let peer = named.map(|peer| peer.to_string()).or_else(|| self.peer.clone());
        let to = peer.map(|peer| format!(" to {peer}")).unwrap_or_default();
        error.because(format_args!("on {transport} QP {number:#x}{to}"))
    }
}
