//! Ending queues without losing a request: at once, or a little at each poll.

use std::time::{Duration, Instant};

use super::backend::Handler;
use super::completion::Completions;
use super::id::Id;
use super::recovery::{Engine, fail};
use super::requests::WorkQueue;
use crate::error::{Error, ErrorKind, Result};
use crate::qp::{QpAttr, QpState};
use crate::sys::fd::{Deadline, Naps};

/// How long a flush may make no progress. What is left of the queue pair's own requests is reported as
/// flushed once it is destroyed.
const PATIENCE: Duration = Duration::from_millis(100);

/// The time between two looks at a flush that nobody waits for.
pub(crate) const LOOK_INTERVAL: Duration = Duration::from_millis(1);

/// The most flushes that one poll looks at, since each look may end in a destroy.
const LOOKS_PER_POLL: usize = 8;

/// A queue pair in ERR that may have completions left to give. The move may return before the device has
/// flushed, and libmlx5 discards what it finds of a queue pair that it destroys.
pub(super) struct Flush {
    qp: Id,
    /// It is on an SRQ, and may have taken a receive from that.
    awaits_last_wqe: bool,
    outstanding: usize,
    deadline: Deadline,
    next_look: Instant,
}

impl Flush {
    /// Stops a queue pair, and moves it to ERR. `None` if there is nothing to wait for.
    fn start(engine: &mut Engine, id: Id) -> Option<Self> {
        fail(engine, id, None, None, || Error::new(ErrorKind::QpFailed, "it was closed"));
        let (qp, outstanding) = (engine.qp(id)?, outstanding(engine, id));
        // A queue pair on an SRQ can take a receive at any moment, once it has left INIT. On iWARP the
        // kernel makes that move without our knowing.
        let awaits_last_wqe = engine.srq_of(id).is_some()
            && (qp.known_state() != QpState::INIT || engine.context().device().is_iwarp());
        let has_work = awaits_last_wqe || outstanding > 0;
        (has_work && qp.modify(&QpAttr::to(QpState::ERROR)).is_ok()).then(|| Self {
            qp: id,
            awaits_last_wqe,
            outstanding,
            deadline: Deadline::after(PATIENCE),
            next_look: Instant::now(),
        })
    }

    /// Takes completions, and says whether there is no more to wait for.
    fn is_over(&mut self, engine: &mut Engine) -> bool {
        // Before the CQ is emptied, since the event follows the last completion. If no event can be
        // read, none will come.
        let last_wqe = engine.handler().queue(self.qp).and_then(|state| state.last_wqe.as_ref());
        let left_srq =
            !self.awaits_last_wqe || last_wqe.is_none_or(|it| it.is_reached().unwrap_or(true));
        let is_late = self.deadline.remaining().is_zero();
        engine.empty_cq();
        match outstanding(engine, self.qp) {
            0 if left_srq => true,
            left if left < self.outstanding => {
                (self.outstanding, self.deadline) = (left, Deadline::after(PATIENCE));
                false
            }
            _ => is_late,
        }
    }

    fn wait(mut self, engine: &mut Engine) {
        let mut naps = Naps::default();
        while !self.is_over(engine) {
            naps.take(self.deadline);
        }
    }
}

fn outstanding(engine: &Engine, id: Id) -> usize {
    engine.queue(id).map_or(0, WorkQueue::outstanding)
}

/// Stops a queue pair, collects its completions, destroys it, and forgets its id.
pub(super) fn close_qp(engine: &mut Engine, id: Id) -> Result<()> {
    engine.flush();
    Flush::start(engine, id).into_iter().for_each(|flush| flush.wait(engine));
    let _parents = destroy(engine, id);
    let closed = remove(engine, id);
    Completions::recover(engine);
    closed
}

/// [`close_qp`], with the waiting left to later polls.
pub(super) fn stop_qp(engine: &mut Engine, id: Id) {
    engine.flush();
    let Some(state) = engine.handler_mut().queue_mut(id) else { return };
    if !std::mem::replace(&mut state.is_closing, true) {
        let _parents = destroy_when_flushed(engine, id);
        Completions::recover(engine);
    }
}

/// Stops a queue pair, and destroys it now or in a later poll. Dropping the result can run a user's `Drop`.
pub(super) fn destroy_when_flushed(engine: &mut Engine, id: Id) -> Option<Box<dyn Send>> {
    match Flush::start(engine, id) {
        Some(flush) => look_at(engine, flush),
        None => finish(engine, id),
    }
}

/// Goes on with the flushes whose time has come.
pub(super) fn look_at_flushes(engine: &mut Engine) {
    let now = Instant::now();
    for _ in 0..LOOKS_PER_POLL {
        let flushes = &mut engine.handler_mut().flushes;
        let is_due = flushes.front().is_some_and(|first| first.next_look <= now);
        let Some(flush) = is_due.then(|| flushes.pop_front()).flatten() else { break };
        drop(look_at(engine, flush));
    }
    after_looking(engine);
}

/// Emptying the CQ may have turned up failures of other queue pairs.
fn after_looking(engine: &mut Engine) {
    engine.set_chores(!engine.handler().flushes.is_empty());
    Completions::recover(engine);
}

fn look_at(engine: &mut Engine, mut flush: Flush) -> Option<Box<dyn Send>> {
    if flush.is_over(engine) {
        return finish(engine, flush.qp);
    }
    flush.next_look = Instant::now() + LOOK_INTERVAL;
    engine.handler_mut().flushes.push_back(flush);
    engine.set_chores(true);
    None
}

/// Waits for the flushes of the queue pairs that `is_wanted` picks, and destroys those.
pub(super) fn await_flushes(engine: &mut Engine, is_wanted: impl Fn(&Engine, Id) -> bool) {
    while let Some(at) = engine.handler().flushes.iter().position(|it| is_wanted(engine, it.qp)) {
        let Some(flush) = engine.handler_mut().flushes.remove(at) else { break };
        let qp = flush.qp;
        flush.wait(engine);
        drop(finish(engine, qp));
    }
    after_looking(engine);
}

/// Whether [`stop_qp`] was called for a queue pair, which is not destroyed yet.
pub(super) fn is_closing(engine: &Engine, id: Id) -> bool {
    engine.handler().queue(id).is_some_and(|state| state.is_closing)
}

/// Destroys a queue pair that nobody waits for, and forgets its id if it was closed.
fn finish(engine: &mut Engine, id: Id) -> Option<Box<dyn Send>> {
    let parents = destroy(engine, id);
    if is_closing(engine, id)
        && let Err(error) = remove(engine, id)
    {
        engine.handler_mut().late_failure.get_or_insert(error);
    }
    parents
}

/// Closes a queue without waiting for a flush. An SRQ stays while a queue pair is on it.
#[cfg(feature = "tokio")]
pub(super) fn abort(engine: &mut Engine, id: Id) {
    if engine.srq_view(id).is_some() {
        let _busy = engine.destroy_srq(id);
    }
    engine.handler_mut().queue_mut(id).into_iter().for_each(|state| state.is_closing = true);
    drop(finish(engine, id));
}

/// Destroys an SRQ that no queue pair uses, or only stopped ones, and forgets its id.
pub(super) fn close_srq(engine: &mut Engine, id: Id) -> Result<()> {
    engine.flush();
    await_flushes(engine, |engine, qp| engine.srq_of(qp) == Some(id) && is_closing(engine, qp));
    engine.destroy_srq(id)?;
    remove(engine, id)
}

fn remove(engine: &mut Engine, id: Id) -> Result<()> {
    engine.handler_mut().remove_queue(id);
    engine.remove(id)
}

/// Destroys a queue pair and finishes its requests. Dropping the result can run a user's `Drop`.
fn destroy(engine: &mut Engine, id: Id) -> Option<Box<dyn Send>> {
    engine.qp(id)?;
    let parents = engine.destroy_qp(id);
    engine.handler_mut().forget_names(id);
    parents
}
