//! What the handles and the driver of one worker share, and the lock around it.

use std::collections::VecDeque;
use std::collections::hash_map::RandomState;
use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock};

use tokio::sync::{Notify, oneshot};

use super::closed;
use super::lines::{Admission, Key, Lines, Side, Turn};
use crate::error::{Error, ErrorKind, Result};
use crate::fork::{LeakInChild, Origin};
use crate::handle::lock;
use crate::worker::event::{Done, Event};
use crate::worker::id::{Id, IdMap};
use crate::worker::outcome::Flags;
use crate::worker::refusal::Refused;
use crate::worker::{Worker, closing};

pub(super) struct Shared {
    state: LeakInChild<Mutex<State>>,
    /// The thread that holds the lock, or 0. A user's code runs under it, and may call back in.
    holder: AtomicUsize,
    /// Why the worker takes no more requests. Whoever has the lock next closes its queues.
    pub(super) end: OnceLock<Error>,
    /// Wakes the driver.
    pub(super) has_work: Notify,
    pub(super) has_events: Notify,
}

pub(super) struct State {
    /// `None` once it is closed.
    pub(super) worker: Option<Worker>,
    /// Where each awaited request's report goes, by its tag.
    awaited: IdMap<u64, oneshot::Sender<Done>>,
    next_tag: u64,
    events: VecDeque<Event>,
    lines: Lines,
    /// A user has had the worker since the driver last looked, and may have disarmed or replaced it.
    pub(super) was_lent: bool,
    /// Its queues have been closed.
    has_ended: bool,
}

/// The lock, held.
pub(super) struct Locked<'a> {
    shared: &'a Shared,
    state: MutexGuard<'a, State>,
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Runs `work`, which may drop a region's owner. The panic hook has reported it if that panics, and the
/// worker goes on where it was, so the other tasks need not suffer.
pub(super) fn surviving<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

impl Shared {
    pub(super) fn new(mut worker: Worker) -> Self {
        worker.engine.watch().mark_requests(true);
        let state = State {
            worker: Some(worker),
            awaited: IdMap::default(),
            // So that a worker that is moved from one handle to another brings no tag of that one's.
            next_tag: RandomState::new().hash_one(0),
            events: VecDeque::new(),
            lines: Lines::default(),
            was_lent: false,
            has_ended: false,
        };
        let (holder, end, has_work, has_events) = Default::default();
        Self { state: LeakInChild::new(Mutex::new(state)), holder, end, has_work, has_events }
    }

    pub(super) fn origin(&self) -> Origin {
        self.state.origin()
    }

    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.origin().require_here("using a WorkerHandle")?;
        if self.holder.load(Relaxed) == this_thread() {
            let cause = "the WorkerHandle is in use further up this thread's stack: in `with`, or in a \
                         poll that drops a region's owner";
            return Err(Error::new(ErrorKind::InvalidState, cause));
        }
        let state = lock(&self.state);
        self.holder.store(this_thread(), Relaxed);
        Ok(Locked { shared: self, state })
    }

    /// [`Self::lock`], unless the worker has ended.
    pub(super) fn lock_running(&self) -> Result<Locked<'_>> {
        let locked = self.lock()?;
        self.end.get().map_or(Ok(locked), |cause| Err(cause.clone()))
    }

    pub(super) fn take_event(&self) -> Result<Option<Event>> {
        let mut state = self.lock()?;
        let event = state.events.pop_front();
        if !state.events.is_empty() {
            self.has_events.notify_one();
        }
        match self.end.get().filter(|_| event.is_none() && state.has_ended) {
            Some(cause) => Err(cause.clone()),
            None => Ok(event),
        }
    }

    pub(super) fn lend<T>(&self, work: impl FnOnce(&mut Worker) -> Result<T>) -> Result<T> {
        let mut locked = self.lock()?;
        let State { worker, awaited, lines, was_lent, .. } = &mut *locked;
        let worker = worker.as_mut().ok_or_else(closed)?;
        let table = worker.engine.table_id();
        worker.engine.watch().mark_requests(false);
        let result = catch_unwind(AssertUnwindSafe(|| work(worker)));
        worker.engine.watch().mark_requests(true);
        worker.engine.watch().stolen.drain(..).for_each(|tag| drop(awaited.remove(&tag)));
        if worker.engine.table_id() != table {
            awaited.clear();
            lines.dismiss();
        }
        *was_lent = true;
        drop(locked);
        self.has_work.notify_one();
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Closes all queues for that cause, or has the caller further up the stack do so.
    pub(super) fn end_with(&self, cause: Error) {
        if !self.origin().is_inherited() {
            self.end.get_or_init(|| cause);
            drop(self.lock());
            self.has_work.notify_one();
        }
    }

    pub(super) fn close(&self) -> Result<()> {
        self.end_with(closed());
        let worker = self.lock()?.worker.take();
        worker.map_or(Ok(()), Worker::close)
    }
}

impl Locked<'_> {
    pub(super) fn admit(&mut self, key: Key, turn: Option<&Turn<'_>>) -> Admission {
        let State { worker, lines, .. } = &mut *self.state;
        worker.as_ref().map_or(Admission::Now, |worker| lines.admit(worker, key, turn))
    }

    pub(super) fn is_srq(&self, queue: Id) -> bool {
        self.worker.as_ref().is_some_and(|worker| worker.engine.srq_view(queue).is_some())
    }

    /// As [`Lines::note_full`].
    pub(super) fn note_full(&mut self, queue: Id) {
        self.lines.note_full(queue);
    }

    /// Has `post` post a request with a new tag, and returns where its report will come.
    pub(super) fn post(
        &mut self,
        post: impl FnOnce(&mut Worker, u64) -> Result<(), Refused>,
    ) -> Result<oneshot::Receiver<Done>, Refused> {
        let State { worker, awaited, next_tag, .. } = &mut *self.state;
        *next_tag = next_tag.wrapping_add(1);
        post(worker.as_mut().expect("a worker ends before it is closed"), *next_tag)?;
        let (sender, report) = oneshot::channel();
        awaited.insert(*next_tag, sender);
        Ok(report)
    }

    /// Polls up to `most` events, and passes each on. Returns whether there may be more.
    pub(super) fn deliver(&mut self, most: usize) -> Result<bool> {
        let State { worker: Some(worker), awaited, events, lines, .. } = &mut *self.state else {
            return Ok(false);
        };
        worker.flush();
        for _ in 0..most {
            let event = match worker.poll()? {
                None => return Ok(false),
                Some(Event::Done(mut done)) => {
                    let flags = done.head.flags;
                    let side = if flags.contains(Flags::RECV) { Side::Recv } else { Side::Send };
                    if side == Side::Recv {
                        lines.doubt_fullness();
                    }
                    lines.review(worker, (done.qp, side));
                    if flags.contains(Flags::AWAITED) {
                        let report = awaited.remove(&std::mem::take(&mut done.tag));
                        // If its future is gone, the buffers return to their pools.
                        drop(report.map(|report| report.send(done)));
                        continue;
                    }
                    Event::Done(done)
                }
                Some(other) => other,
            };
            events.push_back(event);
            self.shared.has_events.notify_one();
        }
        Ok(true)
    }

    /// Wakes the requests for which room has come without a report, or whose queues have stopped.
    pub(super) fn offer_room(&mut self) {
        let State { worker: Some(worker), lines, .. } = &mut *self.state else { return };
        while let Some(queue) = worker.engine.watch().changed.pop() {
            lines.doubt_fullness();
            [Side::Send, Side::Recv]
                .into_iter()
                .for_each(|side| lines.review(worker, (queue, side)));
        }
        lines.share_room(worker);
    }

    /// Closes every queue without waiting, and reports all requests.
    #[cold]
    fn wind_up(&mut self) {
        self.has_ended = true;
        if let Some(worker) = &mut self.worker {
            let mut queues = worker.engine.queue_ids();
            queues.sort_by_key(|&id| worker.engine.srq_view(id).is_some());
            queues
                .into_iter()
                .for_each(|id| _ = surviving(|| closing::abort(&mut worker.engine, id)));
        }
        while surviving(|| self.deliver(usize::MAX)).is_none() {}
        self.awaited.clear();
        self.lines.dismiss();
        self.shared.has_events.notify_waiters();
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if self.shared.end.get().is_some() && !self.has_ended {
            self.wind_up();
        }
        self.shared.holder.store(0, Relaxed);
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}
