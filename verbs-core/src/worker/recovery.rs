//! Failed queue pairs, and ending queues without losing a request.

use std::time::Duration;

use super::backend::{self, Handler, RecvAids, Verdict};
use super::completion::{Completions, FailedQp, fill};
use super::event::Failure;
use super::id::Id;
use super::requests::{Receipt, WorkQueue};
use super::work_completion::WorkCompletion;
use crate::cq::WcStatus;
use crate::error::{Error, ErrorKind, Result};
use crate::qp::{PeerName, QpAttr, QpState, Transport};
use crate::sys::fd::{Deadline, Naps};

/// How long a close waits for a flush that makes no progress. What is left of the queue pair's own
/// requests is reported as flushed once it is destroyed.
const PATIENCE: Duration = Duration::from_millis(100);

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
            drop(must_destroy.map(|qp| destroy_qp(engine, qp)));
        }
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

fn fail(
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

/// Stops a queue pair, collects its completions, destroys it, and forgets its id.
pub(super) fn close_qp(engine: &mut Engine, id: Id) -> Result<()> {
    engine.flush();
    let _parents = destroy_qp(engine, id);
    let closed = remove(engine, id);
    Completions::recover(engine);
    closed
}

/// Destroys an SRQ that no queue pair uses, and forgets its id.
pub(super) fn close_srq(engine: &mut Engine, id: Id) -> Result<()> {
    engine.destroy_srq(id)?;
    remove(engine, id)
}

fn remove(engine: &mut Engine, id: Id) -> Result<()> {
    engine.handler_mut().remove_queue(id);
    engine.remove(id)
}

/// Destroys a queue pair and finishes its requests. Dropping the result can run a user's `Drop`.
fn destroy_qp(engine: &mut Engine, id: Id) -> Option<impl Send + use<>> {
    fail(engine, id, None, None, || Error::new(ErrorKind::QpFailed, "it was closed"));
    let qp = engine.qp(id)?;
    // A queue pair on an SRQ can take a receive at any moment, once it has left INIT. On iWARP the
    // kernel makes that move without our knowing.
    let may_take = engine.srq_of(id).is_some()
        && (qp.known_state() != QpState::INIT || engine.context().device().is_iwarp());
    if (may_take || outstanding(engine, id) > 0) && qp.modify(&QpAttr::to(QpState::ERROR)).is_ok() {
        await_flush(engine, id, may_take);
    }
    let parents = engine.destroy_qp(id);
    engine.handler_mut().forget_names(id);
    parents
}

fn outstanding(engine: &Engine, id: Id) -> usize {
    engine.queue(id).map_or(0, WorkQueue::outstanding)
}

/// Waits until a queue pair in ERR has no completion left to give. The move may return before the
/// device has flushed, and libmlx5 discards what it finds of a queue pair that it destroys.
fn await_flush(engine: &mut Engine, id: Id, may_take_from_srq: bool) {
    let (mut deadline, mut naps) = (Deadline::after(PATIENCE), Naps::default());
    loop {
        // Before the CQ is emptied, since the event follows the last completion. If no event can be
        // read, none will come.
        let last_wqe = engine.handler().queue(id).and_then(|state| state.last_wqe.as_ref());
        let left_srq =
            !may_take_from_srq || last_wqe.is_none_or(|it| it.is_reached().unwrap_or(true));
        let before = outstanding(engine, id);
        engine.empty_cq();
        match outstanding(engine, id) {
            0 if left_srq => return,
            left if left < before => deadline = Deadline::after(PATIENCE),
            _ if !naps.take(deadline) => return,
            _ => {}
        }
    }
}
