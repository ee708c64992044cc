//! The one way from a doorbell's requests, or from pages, to a back end's send queue.
//!
//! A back end has one function that writes any request. It is compiled here once for each
//! [kind](Form) of request, with the opcode and the layout as constants, and a table picks the copy.

use std::marker::PhantomData;

use super::queues::Attached;
use super::{Engine, Handler};
use crate::worker::form::Form;
use crate::worker::id::Id;
use crate::worker::pages::Pages;
use crate::worker::refusal::Why;
use crate::worker::requests::{Committed, Doorbell, PageBatch, QueueRef, Requests, Staged};
use crate::worker::requests::{SendRequest, SendRun};

/// A live queue pair of an engine, for the length of one doorbell. That is either one call of `ring`
/// with `alone`, or else `start`, one or more calls of `write`, and `ring` without.
///
/// The methods need requests that are committed for that queue pair, in their order.
pub(super) trait SendQueue: Copy {
    unsafe fn start(self);

    /// Writes every request of the run.
    unsafe fn write(self, run: &mut impl SendRun);

    /// Writes the last request, which is signalled, and rings. If the provider fails, this changes the
    /// table, and does not read the request afterwards.
    unsafe fn ring(self, last: &impl SendRequest, alone: bool);
}

/// Posts a queue's staged sends, if the queue is the next to have any, or feeds it with pages. The
/// function must be that queue's.
type Post<H> = unsafe fn(&mut Engine<H>, QueueRef);

/// How one kind of queue pair is posted to.
pub(super) struct Posting<H: Handler> {
    pub(super) sends: Post<H>,
    pub(super) pages: Post<H>,
}

impl<H: Handler> Clone for Posting<H> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H: Handler> Copy for Posting<H> {}

/// A [`SendQueue`] that can be made from nothing but a queue of its engine.
pub(super) trait QueueOf<H: Handler>: SendQueue + 'static {
    /// Whether its polls use [`Tracker::expected`](super::tracker::Tracker::expected).
    const COUNTS_COMPLETIONS: bool;

    /// # Safety
    /// The queue is the engine's, is alive, and is of the kind that this type posts to.
    unsafe fn new(engine: &mut Engine<H>, at: QueueRef) -> Self;
}

impl<H: Handler> Posting<H> {
    pub(super) fn through<Q: QueueOf<H>, const ORDERED: bool>() -> Self {
        // SAFETY: the contract of `Post`. A destroyed queue pair has nothing staged, and no feed.
        unsafe {
            Self {
                sends: |engine, at| {
                    let doorbell = engine.tracker.table.commit(at);
                    if Q::COUNTS_COMPLETIONS {
                        engine.tracker.expect::<ORDERED>(doorbell);
                    }
                    let queue = Q::new(engine, at);
                    match doorbell.single() {
                        Some(only) => pick(Code::<Q>::ALONE, only)(queue, only),
                        None => post_many(queue, doorbell, !ORDERED),
                    }
                },
                pages: |engine, at| engine.feed::<Q>(at, ORDERED, |engine| Q::new(engine, at)),
            }
        }
    }
}

/// The copies of a back end's code, by kind.
struct Code<Q>(PhantomData<Q>);

macro_rules! by_kind {
    ($function:ident) => {
        by_kind!($function: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27
            28 29 30 31 32 33 34 35)
    };
    ($function:ident: $($kind:literal)*) => {
        [$($function::<Q, { Form::code_for($kind) }>),*]
    };
}

impl<Q: SendQueue + 'static> Code<Q> {
    const WRITE: &[unsafe fn(Q, Committed, bool) -> Committed; Form::KINDS] = &by_kind!(write);
    const LAST: &[unsafe fn(Q, Committed); Form::KINDS] = &by_kind!(last);
    const ALONE: &[unsafe fn(Q, Committed); Form::KINDS] = &by_kind!(alone);
}

/// # Safety
/// The request is still good.
#[inline(always)]
unsafe fn pick<F: Copy>(table: &[F; Form::KINDS], request: Committed) -> F {
    // SAFETY: the caller's promise, and the table has an entry for each kind.
    unsafe { *table.get_unchecked(request.form().kind()) }
}

/// Writes the run that starts at `first`, and returns the request after it.
///
/// # Safety
/// As for [`SendQueue::write`] and [`Staged::new`].
pub(super) unsafe fn write<Q: SendQueue, const KIND: usize>(
    queue: Q,
    first: Committed,
    signal_all: bool,
) -> Committed {
    // SAFETY: the caller's promise.
    unsafe {
        let mut run = Staged::<KIND>::new(first, signal_all);
        queue.write(&mut run);
        run.position()
    }
}

/// # Safety
/// As for [`SendQueue::ring`] and [`Staged::new`].
pub(super) unsafe fn last<Q: SendQueue, const KIND: usize>(queue: Q, request: Committed) {
    // SAFETY: the caller's promise.
    unsafe { queue.ring(&Staged::<KIND>::new(request, true), false) }
}

/// # Safety
/// As for [`last`].
unsafe fn alone<Q: SendQueue, const KIND: usize>(queue: Q, request: Committed) {
    // SAFETY: the caller's promise.
    unsafe { queue.ring(&Staged::<KIND>::new(request, true), true) }
}

/// # Safety
/// The doorbell has just been committed for that queue, and has several requests.
#[inline(never)]
unsafe fn post_many<Q: SendQueue + 'static>(queue: Q, doorbell: Doorbell, signal_all: bool) {
    // SAFETY: the caller's promise, and each request goes to the code for its kind.
    unsafe {
        let mut request = doorbell.mark();
        queue.start();
        while !request.form().is_last() {
            request = pick(Code::<Q>::WRITE, request)(queue, request, signal_all);
        }
        pick(Code::<Q>::LAST, request)(queue, request);
    }
}

/// Writes all the pages of a batch but the last.
///
/// # Safety
/// As for [`SendQueue::write`].
#[inline(always)]
unsafe fn write_pages<Q: SendQueue, const READ: bool>(queue: Q, batch: &mut PageBatch<'_>) {
    while let Some(run) = batch.next_run::<READ>() {
        // SAFETY: the caller's promise.
        unsafe { write_run(queue, run) };
    }
}

/// In a function of its own, the loop has all the registers, which saves 6 instructions for each page.
///
/// # Safety
/// As for [`SendQueue::write`].
#[inline(never)]
unsafe fn write_run<Q: SendQueue>(queue: Q, mut run: impl SendRun) {
    // SAFETY: the caller's promise.
    unsafe { queue.write(&mut run) }
}

impl<H: Handler> Engine<H> {
    /// Checks a request of at least one page, and posts as many as its queue has room for.
    #[inline(always)]
    pub(in crate::worker) fn post_pages(
        &mut self,
        id: Id,
        pages: &mut Pages<'_>,
        tag: u64,
    ) -> Result<(), Why> {
        self.flush_all();
        let at = self.tracker.table.accept_pages(id, pages, tag)?;
        // SAFETY: the queue has just accepted a request, and this is its function.
        unsafe { (Requests::<Attached<H>>::at(at).1.posting.pages)(self, at) };
        Ok(())
    }

    /// Feeds the queues that have had pages land.
    #[inline(never)]
    pub(super) fn feed_hungry(&mut self) {
        self.flush_all();
        while let Some((at, attached)) = self.tracker.table.next_hungry() {
            // SAFETY: this is that queue's function.
            unsafe { (attached.posting.pages)(self, at) };
        }
        self.review_attention();
    }

    /// Posts as many pages of a queue's feed as there is room for, to the queue that `open` gives.
    ///
    /// # Safety
    /// The queue is this engine's, `ordered` is its back end's, and `open` is sound for it while it is
    /// alive and is not stopped.
    #[inline(always)]
    pub(super) unsafe fn feed<Q: SendQueue>(
        &mut self,
        at: QueueRef,
        ordered: bool,
        open: impl FnOnce(&mut Self) -> Q,
    ) {
        // SAFETY: the caller's promise. A queue that is not stopped is alive, and writing to it changes
        // nothing in the table, so the batch stays good.
        unsafe {
            let tracker = &mut self.tracker;
            let cause = |id| tracker.handler.cause(id);
            let Some(mut batch) = tracker.table.commit_pages(at, ordered, cause) else { return };
            tracker.expected += batch.completions();
            let (last, alone) = (batch.last(), batch.is_single());
            let queue = open(self);
            if !alone {
                queue.start();
                match batch.is_read() {
                    true => write_pages::<Q, true>(queue, &mut batch),
                    false => write_pages::<Q, false>(queue, &mut batch),
                }
            }
            Requests::<Attached<H>>::end_feed_if_posted(at);
            queue.ring(&last, alone);
        }
    }
}
