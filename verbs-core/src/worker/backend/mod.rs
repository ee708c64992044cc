//! The back ends, and the engine that joins one to a request table. No other code of a worker posts,
//! polls, or destroys a queue.
//!
//! The safe code above hears of completions and failures as a [`Handler`]. Whatever it answers or
//! calls, it cannot make the device touch memory that a request does not hold.

#![allow(unsafe_code)]

mod accounts;
mod classic;
mod data_path;
mod direct;
mod efa_drain;
mod engine;
mod extended;
mod lost_receives;
mod panics;
mod queues;
mod recv;
mod ring;
mod send;
mod sinks;
mod tracker;
mod verbs;

pub use data_path::{CqCursor, DataPath, QueueHandle};
pub use direct::{Direct, OpenDataPath};
pub(super) use engine::Engine;
pub(super) use queues::SrqView;
pub(super) use recv::NotPosted;
pub(super) use ring::RingFault;
pub use sinks::CompletionSink;
pub(super) use tracker::RecvAids;

use std::ffi::c_int;

use super::event::Failure;
use super::id::Id;
use super::requests::{NewRecv, QueueRef, ReadyRef, Receipt, Reposts};
use super::work_completion::WorkCompletion;
use crate::cq::WcStatus;
use crate::error::{Error, Result};
use send::Posting;

/// The most completions that one visit to the CQ takes.
pub(super) const POLL_BATCH: usize = 64;

/// What an engine asks of the code above it. All but [`Self::recover`] and [`Self::do_chores`] may be called under a
/// provider's lock, so they run no user code.
pub(super) trait Handler: Sized + Send + 'static {
    /// Reads a receive's completion into its report, and returns how it ended.
    fn received(
        &mut self,
        recv: &mut impl Receipt,
        wc: impl WorkCompletion,
        aids: &RecvAids,
    ) -> WcStatus;

    /// [`Self::received`] for a completion that has succeeded, of a receive that has neither a GRH nor a
    /// marker. It reads neither the queue pair nor the sender.
    fn received_plainly(recv: &mut impl Receipt, wc: impl WorkCompletion) -> WcStatus;

    /// The queue pair of that number, or [`Id::NONE`].
    fn qp_by_number(&self, qp_num: u32) -> Id;

    /// A completion belongs to no request.
    fn unmatched(&mut self, wc: impl WorkCompletion);

    /// A request of `queue` has failed. `peer` is the one that it named.
    fn failed(&mut self, queue: Id, peer: Option<crate::qp::PeerName>, failure: Failure)
    -> Verdict;

    /// The status that made `queue` fail, or `SUCCESS`.
    fn cause(&self, queue: Id) -> WcStatus;

    /// The provider has failed a post to `queue`, which is stopped. It may have the requests.
    fn refused(&mut self, queue: Id, error: Error);

    /// Whether it has something to report that is not a request.
    fn has_events(&self) -> bool;

    /// Whether [`Self::recover`] has work.
    fn needs_recovery(&self) -> bool;

    /// Acts on failures. Nothing is staged, so it is not called from within itself unless it posts.
    fn recover(engine: &mut Engine<Self>);

    /// Does a little of what has to wait for the device. A poll calls it before it looks at the CQ, for as
    /// long as [`Engine::set_chores`] asks for that.
    fn do_chores(engine: &mut Engine<Self>);
}

/// What a request's failure means for its queue.
pub(super) struct Verdict {
    /// The queue is to refuse requests from now on.
    pub(super) is_fatal: bool,
    /// The status that made the queue fail, or `SUCCESS`.
    pub(super) cause: WcStatus,
}

type Refill<H> = unsafe fn(&mut Engine<H>) -> Option<ReadyRef>;

/// A back end. A worker has no type parameters, so it calls this through function pointers: once for
/// a doorbell, and once for a visit to the CQ.
///
/// Each function may be called only on the engine that it was chosen for. All were compiled for the
/// same answer to whether sends complete in order, which is why nothing else needs to know it.
struct Functions<H: Handler> {
    /// For queue pairs that the back end has a handle for: connected ones, those that its usual way
    /// addresses, and those that a vendor's function does.
    connected: Posting<H>,
    addressed: Posting<H>,
    vendor_addressed: Posting<H>,
    /// For the others.
    classic: Posting<H>,
    /// Posts receives of a queue's ring. The list is fresh, and the queue is alive.
    post_ring: unsafe fn(&mut Engine<H>, QueueRef, Reposts) -> Option<Error>,
    /// Posts a new receive whose one SGE is the whole of its one buffer. It returns what
    /// [`RecvCall::post`](crate::qp::RecvCall::post) does, with [`Engine::bad_recv`] for `bad`.
    post_simple_recv: unsafe fn(&mut Engine<H>, NewRecv) -> c_int,
    refills: Refills<H>,
    /// Takes completions from the CQ. False if it had none. It may stop early, but never with
    /// nothing to report: a caller may then sleep.
    take: unsafe fn(&mut Engine<H>) -> Result<bool>,
    /// `take`, which hides no error behind a good completion.
    take_each: unsafe fn(&mut Engine<H>) -> Result<bool>,
}

/// The ways to do [`Engine::refill`] when nothing is ready. Choosing among them beforehand spares each poll
/// the tests.
struct Refills<H: Handler> {
    /// The back end's own, with a fast path for a successful send.
    own: Refill<H>,
    /// For while there are no notices, and while there are, which a stream of sends must not hide.
    when_quiet: Refill<H>,
    with_notices: Refill<H>,
    /// One of those two.
    current: Refill<H>,
    has_chores: bool,
}

impl<H: Handler> Refills<H> {
    fn new(own: Refill<H>) -> Self {
        Self { own, when_quiet: own, with_notices: Engine::refill, current: own, has_chores: false }
    }

    /// Has every completion read in full, and every error of a poll looked at.
    fn drop_fast_path(&mut self) {
        self.own = Engine::refill;
        self.set_chores(self.has_chores);
    }

    fn set_chores(&mut self, has_chores: bool) {
        let after_chores: Refill<H> = |engine| {
            engine.flush_all();
            H::do_chores(engine);
            engine.refill()
        };
        self.with_notices = if has_chores { after_chores } else { Engine::refill };
        self.when_quiet = if has_chores { after_chores } else { self.own };
        (self.current, self.has_chores) = (self.with_notices, has_chores);
    }
}
