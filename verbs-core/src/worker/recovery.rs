//! Failed queue pairs.

use super::backend::{self, Handler, RecvAids, Verdict};
use super::closing;
use super::completion::{Completions, FailedQp, fill};
use super::event::Failure;
use super::id::Id;
use super::requests::Receipt;
use super::work_completion::WorkCompletion;
use crate::cq::WcStatus;
use crate::error::{Error, Result};
use crate::qp::{PeerName, QpAttr, QpState, Transport};

/// The engine of every worker.
pub(super) type Engine = backend::Engine<Completions>;

impl Handler for Completions {
    #[inline(always)]
    fn received(
        &mut self,
        recv: &mut impl Receipt,
        wc: impl WorkCompletion,
        aids: &RecvAids,
    ) -> WcStatus {
        self.read_recv(recv, wc, aids)
    }

    #[inline(always)]
    fn received_plainly(recv: &mut impl Receipt, wc: impl WorkCompletion) -> WcStatus {
        fill(recv, wc, 0, &None)
    }

    #[inline]
    fn qp_by_number(&self, qp_num: u32) -> Id {
        self.by_number(qp_num).0
    }

    fn unmatched(&mut self, wc: impl WorkCompletion) {
        self.read_unmatched(wc);
    }

    fn failed(&mut self, queue: Id, peer: Option<PeerName>, failure: Failure) -> Verdict {
        self.read_failure(queue, peer, failure)
    }

    fn cause(&self, queue: Id) -> WcStatus {
        self.queue(queue).map_or(WcStatus::SUCCESS, |state| state.cause())
    }

    fn refused(&mut self, queue: Id, error: Error) {
        self.note_refusal(queue, error);
    }

    #[inline]
    fn has_events(&self) -> bool {
        !self.unsolicited.is_empty()
    }

    #[inline]
    fn needs_recovery(&self) -> bool {
        !self.failed_qps.is_empty()
    }

    /// Attending to one queue pair can turn up others, which join the list.
    #[cold]
    fn recover(engine: &mut Engine) {
        while let Some(failed) = engine.handler_mut().failed_qps.pop_front() {
            let must_destroy = match failed {
                FailedQp::Completion(qp) => move_to_error(engine, qp).is_err().then_some(qp),
                FailedQp::Post(qp) => Some(qp),
            };
            // Only the destroy gets back what the provider may never complete.
            drop(must_destroy.map(|qp| closing::destroy_when_flushed(engine, qp)));
        }
    }

    fn do_chores(engine: &mut Engine) {
        closing::look_at_flushes(engine);
    }
}

/// Takes a queue pair that has had a failed completion all the way to ERR, unless it has survived
/// that, so that every request of its is flushed. A send error leaves an unreliable one in SQE, and
/// rxe flushes late receives only on a modify.
fn move_to_error(engine: &mut Engine, id: Id) -> Result<()> {
    let Some(state) = engine.handler_mut().queue_mut(id) else { return Ok(()) };
    let (suspected, has_failed) = (state.suspected.take(), state.error().is_some());
    let (Some((failure, peer)), Some(qp)) = (suspected, engine.qp(id)) else { return Ok(()) };
    // A DC target never sends, and goes no further than RTR.
    let healthy = if qp.caps().transport == Transport::Dct { QpState::RTR } else { QpState::RTS };
    if !has_failed && qp.state().is_ok_and(|state| state == healthy) {
        return Ok(());
    }
    let moved = qp.modify(&QpAttr::to(QpState::ERROR));
    fail(engine, id, Some(failure.status), peer, || failure.into());
    if failure.status == WcStatus::RETRY_EXC_ERR {
        explain_silence(engine, id);
    }
    moved.inspect_err(|error| fail(engine, id, None, None, || error.clone()))
}

/// It asks the device, and so cannot be done while the completion is read.
fn explain_silence(engine: &mut Engine, id: Id) -> Option<()> {
    let error = engine.handler().queue(id)?.error()?.clone();
    let error = engine.qp(id)?.explain_silence(error);
    engine.handler_mut().queue_mut(id).map(|state| state.reword(error))
}

/// Stops a queue, and notes why unless it has failed before.
pub(super) fn fail(
    engine: &mut Engine,
    id: Id,
    status: Option<WcStatus>,
    peer: Option<PeerName>,
    error: impl FnOnce() -> Error,
) {
    engine.stop(id);
    if let Some(state) = engine.handler_mut().queue_mut(id) {
        state.fail(status, peer, error);
    }
}
