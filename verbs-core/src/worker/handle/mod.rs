//! A worker that the tasks of a tokio runtime share.
//!
//! A task posts under a lock, and then sleeps on a one-shot channel. One more task, the driver, flushes,
//! polls, and sends each report down its request's channel. No future takes the lock when it is dropped.

mod driver;
mod lines;
mod state;

use std::fmt;
use std::pin::pin;
use std::sync::Arc;

use super::Worker;
use super::destination::Destination;
use super::event::{Done, Event};
use super::id::{Id, RecvQueue};
use super::op::Op;
use super::opcode::Opcode;
use super::outcome::{Awaits, Flags, Head};
use super::pages::Pages;
use super::refusal::Refused;
use super::source::{Outline, Sink, Source};
use crate::domain::{Pd, ProtectionDomain};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Bufs;
use lines::{Admission, Side, Turn};
use state::Shared;

/// A [`Worker`] that any number of tokio tasks post to, each awaiting its own [`Done`]. Clones share the
/// one worker, which [`Worker::spawn`] has given a task of its own.
///
/// **Needs the feature `tokio`.**
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, worker, a, b, .. } = pair();
/// # tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
/// let worker = worker.spawn();
/// let receiver = worker.clone();
/// let task = tokio::spawn(async move { receiver.recv(b, pd.alloc_buf(64).unwrap()).await });
///
/// worker.post(a, Op::send_inline(b"hello")).await?.result()?;
/// assert_eq!(task.await.unwrap()?.data(), b"hello");
/// worker.with(|worker| worker.stop_qp(a))?;
/// # Ok::<(), rdma_verbs::Error>(()) })?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
///
/// A request first waits for room, in order with the others of its queue. The requests of tasks that run
/// in turn share a doorbell. Unlike a worker's, each takes a lock and one allocation.
///
/// **Dropping a future is safe at any point.** While it waits for room, nothing has been posted. After
/// that the request goes on and keeps its memory, and only its report is lost. So a receive that is
/// dropped still takes a message.
///
/// If the CQ can no longer be read, as when the device is removed, or the runtime shuts down, then every
/// queue is closed. What was outstanding is reported as flushed, and later requests are refused with the
/// cause. Dropping the last handle drops the worker.
#[derive(Clone)]
pub struct WorkerHandle(Arc<Owner>);

/// What the handles share, and the driver does not.
struct Owner {
    shared: Arc<Shared>,
    pd: Pd,
}

impl Drop for Owner {
    fn drop(&mut self) {
        // `close` is how a caller learns of a failure.
        let _ = self.shared.close();
    }
}

impl Worker {
    /// Hands the worker to a new task of the current tokio runtime, which sleeps while there is nothing to
    /// do. Requests that are outstanding are reported by [`WorkerHandle::next_event`].
    ///
    /// **Needs the feature `tokio`.**
    ///
    /// # Panics
    /// Outside a runtime. That needs its I/O and time drivers too, or the task ends at its first sleep.
    pub fn spawn(self) -> WorkerHandle {
        let (pd, shared) = (self.pd().clone(), Arc::new(Shared::new(self)));
        driver::spawn(Arc::clone(&shared));
        WorkerHandle(Arc::new(Owner { shared, pd }))
    }
}

impl WorkerHandle {
    /// The protection domain, for allocating buffers and regions. It leads to the device too.
    pub fn pd(&self) -> &Pd {
        &self.0.pd
    }

    /// Waits for room, posts `op` to a queue pair or a [`Destination`], and awaits its report. That has the
    /// tag 0, and says whether the request succeeded.
    ///
    /// # Errors
    /// As for [`Worker::post`], but never `QueueFull`. Once the worker has ended, the cause of that.
    pub async fn post<L: Source>(
        &self,
        to: impl Into<Destination>,
        op: Op<L>,
    ) -> Result<Done, Refused> {
        let to = to.into();
        let op = to.peer().into_iter().fold(op, Op::to);
        let head = Head::new(Awaits::Nothing, op.parts().1.opcode(), Flags::empty());
        let into_bufs = |op: Op<L>| op.into_local().into_bufs();
        self.run(to.qp().0, head, op, into_bufs, Err, |worker, op, tag| {
            worker.post_any(to.qp(), op, tag)
        })
        .await
    }

    /// As [`post`](Self::post), for [pages](Worker::post_pages).
    ///
    /// # Errors
    /// As for [`Worker::post_pages`], but never `QueueFull`. Once the worker has ended, the cause of that.
    pub async fn post_pages(
        &self,
        to: impl Into<Destination>,
        pages: Pages<'_>,
    ) -> Result<Done, Refused> {
        let to = to.into();
        let head = Head::new(Awaits::Nothing, pages.plan.opcode(), Flags::empty());
        self.run(
            to.qp().0,
            head,
            pages,
            |_| None,
            Err,
            |worker, pages, tag| worker.post_pages_to(to, pages, tag),
        )
        .await
    }

    /// As [`post`](Self::post), for a [receive](Worker::recv_into). It is posted when the future is first
    /// polled. For a stream of messages, a [ring](crate::RecvRing) is better.
    ///
    /// # Errors
    /// As for [`Worker::recv_into`], but never `QueueFull`. Once the worker has ended, the cause of that.
    pub async fn recv<L: Sink>(&self, queue: impl RecvQueue, into: L) -> Result<Done, Refused> {
        let (id, head) = (queue.id(), Head::new(Awaits::Nothing, Opcode::Write, Flags::RECV));
        if !self.pd().context().quirks().loses_partial_receives {
            let post = |worker: &mut Worker, into, tag| worker.recv_sink(id, into, tag);
            return self.run(id, head, into, L::into_bufs, Err, post).await;
        }
        // Only the provider knows whether an SRQ that may have lost receives has room.
        let (outline, bufs) = Outline::of(into);
        let again = |refused: Refused| {
            let is_full = refused.kind() == ErrorKind::QueueFull;
            if is_full { Ok(refused.into_bufs()) } else { Err(refused) }
        };
        let post = |worker: &mut Worker, bufs, tag| worker.recv_sink(id, outline.with(bufs), tag);
        self.run(id, head, bufs, Some, again, post).await
    }

    /// Awaits an event that belongs to no future: [messages](Event::Messages) in a ring, an unsolicited
    /// write, or the report of a request that was posted with a tag. They are kept until they are taken, each
    /// by one caller. Cancelling the future loses none.
    ///
    /// # Errors
    /// Once the worker has ended and no event is left, the cause of that.
    pub async fn next_event(&self) -> Result<Event> {
        tokio::task::coop::consume_budget().await;
        loop {
            let mut arrival = pin!(self.0.shared.has_events.notified());
            arrival.as_mut().enable();
            if let Some(event) = self.0.shared.take_event()? {
                return Ok(event);
            }
            arrival.await;
        }
    }

    /// Runs `work` on the worker, now and on this thread: to create, connect and stop queues, to read a
    /// [ring](crate::RecvRing), or to post with a tag.
    ///
    /// Everything else on the worker waits meanwhile, so do not block in there: prefer
    /// [`stop_qp`](Worker::stop_qp) to `close_qp`. Do not poll the worker or replace it: a future whose
    /// report that takes sees its request as flushed, and one that waits for room can miss its turn.
    ///
    /// The closure runs under the handle's lock. So two handles whose closures call each other on two
    /// threads can deadlock, as two mutexes can.
    ///
    /// # Errors
    /// Those of `work`. `InvalidState` after a [`close`](Self::close), and for a call from within another
    /// or from the `Drop` of a region's owner that the worker runs.
    pub fn with<T>(&self, work: impl FnOnce(&mut Worker) -> Result<T>) -> Result<T> {
        self.0.shared.lend(work)
    }

    /// Closes every queue and the worker now, for all clones, and reports the first failure, which dropping
    /// does not. Requests that are outstanding are reported as flushed.
    ///
    /// # Errors
    /// Those of [`Worker::close`].
    pub fn close(&self) -> Result<()> {
        self.0.shared.close()
    }

    /// Posts `request` to `queue` when its turn has come, and awaits its report. `head` says what it is.
    /// `again` gets the request back from a refusal, if that means that a receive queue is full after all.
    async fn run<R>(
        &self,
        queue: Id,
        head: Head,
        mut request: R,
        into_bufs: impl FnOnce(R) -> Option<Bufs>,
        again: impl Fn(Refused) -> Result<R, Refused>,
        post: impl Fn(&mut Worker, R, u64) -> Result<(), Refused>,
    ) -> Result<Done, Refused> {
        let side = if head.flags.contains(Flags::RECV) { Side::Recv } else { Side::Send };
        let (shared, mut turn) = (&*self.0.shared, None::<Turn<'_>>);
        let (report, is_srq) = 'posted: loop {
            let line = match shared.lock_running() {
                Ok(mut state) => loop {
                    if let Admission::Wait(line) = state.admit((queue, side), turn.as_ref()) {
                        break line;
                    }
                    match state.post(|worker, tag| post(worker, request, tag)) {
                        Ok(report) => {
                            break 'posted (report, side == Side::Recv && state.is_srq(queue));
                        }
                        Err(refused) => request = again(refused)?,
                    }
                    state.note_full(queue);
                },
                Err(error) => {
                    return Err(Refused { error, bufs: into_bufs(request).unwrap_or_default() });
                }
            };
            match &turn {
                Some(turn) => turn.await_room().await,
                None => turn = Some(Turn::take(line, &shared.has_work).await),
            }
        };
        drop(turn);
        shared.has_work.notify_one();
        Ok(report.await.unwrap_or_else(|_| Done::lost(if is_srq { Id::NONE } else { queue }, head)))
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::InvalidState, "the worker has been closed")
}

impl fmt::Debug for WorkerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerHandle").field("pd", self.pd()).finish_non_exhaustive()
    }
}
