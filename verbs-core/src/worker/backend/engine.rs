//! The engine: a CQ, the queues on it, their request table, and the back end that drives them.
//!
//! **Invariant.** The back end alone says whether sends complete in order, and only a destroy that
//! the engine saw succeed releases a request that has had no completion. The engine lends out neither
//! its CQ nor its table's transitions, and its queue pairs refuse a reset.

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};

use super::data_path::DataPath;
use super::efa_drain::Orphans;
use super::panics::Panics;
use super::queues::Attached;
use super::recv::BadRecv;
use super::tracker::{RecvAids, Tracker};
use super::{Functions, Handler};
use crate::cq::{CompChannel, CompletionQueue, Cq};
use crate::device::Context;
use crate::domain::{Pd, ProtectionDomain, ThreadClaim};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::memory::{Access, Region};
use crate::qp::Sge;
use crate::worker::event::Done;
use crate::worker::id::Id;
use crate::worker::op::Op;
use crate::worker::recv_marker::RecvMarker;
use crate::worker::refusal::Why;
use crate::worker::requests::{QueueRef, ReadyRef, Requests, WorkQueue, is_rdma_without_sge};
use crate::worker::source::sealed::Local;

pub(in crate::worker) struct Engine<H: Handler> {
    /// First, so that the queue pairs are destroyed before their CQ.
    pub(super) tracker: Tracker<H>,
    pub(super) functions: Functions<H>,
    /// What posts and polls in place of the library.
    pub(super) direct: Option<Box<dyn DataPath>>,
    /// Why the latest refill gave nothing, if the CQ could not be read.
    unreadable: Option<Error>,
    /// Where the library names a receive that it has refused. It is null between posts.
    pub(super) bad_recv: BadRecv,
    pub(super) orphans: Orphans,
    /// The first address handle that could not be destroyed. A peer goes with its last request, when
    /// there is nobody to tell.
    pub(super) ah_failure: Arc<OnceLock<Error>>,
    /// The claim on the thread domain, whose doorbell a queue has until it is known to be destroyed.
    claim: ManuallyDrop<Option<ThreadClaim>>,
    /// The region of the empty SGE, from the first request that needs it.
    empty_region: Option<Region>,
    /// A queue could not be destroyed.
    pub(super) has_leaked: bool,
    /// `None` only at the end of [`Self::close`] or of the drop.
    cq: Option<Cq>,
    pub(super) pd: Pd,
    /// Where queue pairs are created: `pd`, with a thread domain if the direct path needs one.
    pub(super) qp_domain: Pd,
    /// Those of the shut-down. Last, since dropping a domain can run a user's `Drop` too.
    panics: Panics,
}

impl<H: Handler> Engine<H> {
    /// Takes over `cq`, which must never have had a queue pair.
    pub(in crate::worker) fn new(pd: Pd, mut cq: Cq, handler: H) -> Result<Self> {
        let context = pd.context();
        context.require_data_path("a Worker")?;
        context.require_same(cq.context(), "completion queue")?;
        cq.require_pollable()?;
        // What an earlier queue pair has left in it could pass for completions of the worker's.
        if Arc::get_mut(&mut cq.core).is_none_or(|core| *core.used.get_mut()) {
            let error = context.error(ErrorKind::Busy, "another QP uses or has used the CQ");
            return Err(error.with_remedy("give the Worker a CQ of its own"));
        }
        let claim = ThreadClaim::take(pd.core())?;
        let table = Requests::new(cq.capacity(), pd.core().keys)?;
        let (qp_domain, direct, mut functions) = match cq.vendor.data_path {
            Some(open) => {
                // Other queue pairs share their doorbell registers, under a lock of the library's.
                let qp_domain = pd.with_thread_domain()?;
                // SAFETY: the CQ is the engine's alone, and has no queue pair.
                let (path, functions) = unsafe { open(&cq) }?.into_parts();
                (qp_domain, Some(path), functions)
            }
            None => (pd.clone(), None, Functions::of_library(&cq)),
        };
        let stamped = cq.timestamps || cq.wall_clock;
        if stamped {
            functions.refills.drop_fast_path();
        }
        let needs_marker = context.quirks().reports_writes_as_sends && direct.is_none();
        let marker = needs_marker.then(RecvMarker::random);
        let aids = RecvAids { grhs: ManuallyDrop::new(None), marker };
        Ok(Self {
            tracker: Tracker { table, handler, expected: 0, stamped, aids },
            functions,
            direct,
            unreadable: None,
            bad_recv: BadRecv::default(),
            orphans: Orphans::default(),
            ah_failure: Arc::default(),
            claim: ManuallyDrop::new(Some(claim)),
            empty_region: None,
            has_leaked: false,
            cq: Some(cq),
            pd,
            qp_domain,
            panics: Panics::default(),
        })
    }

    /// The CQ, and what its completions change.
    #[inline]
    pub(super) fn cq_and_tracker(&mut self) -> (&mut Cq, &mut Tracker<H>) {
        // SAFETY: only `close` and the drop take the CQ, and then do nothing more but drop the engine.
        (unsafe { self.cq.as_mut().unwrap_unchecked() }, &mut self.tracker)
    }

    #[inline]
    pub(super) fn cq(&self) -> &Cq {
        // SAFETY: as in `cq_and_tracker`. The drop does not use the CQ.
        unsafe { self.cq.as_ref().unwrap_unchecked() }
    }

    pub(in crate::worker) fn context(&self) -> &Context {
        self.pd.context()
    }

    pub(in crate::worker) fn pd(&self) -> &Pd {
        &self.pd
    }

    pub(in crate::worker) fn channel(&self) -> Option<&CompChannel> {
        self.cq().channel()
    }

    pub(in crate::worker) fn cq_as_raw(&self) -> *mut c_void {
        self.cq().as_raw()
    }

    #[inline]
    pub(in crate::worker) fn handler(&self) -> &H {
        &self.tracker.handler
    }

    #[inline]
    pub(in crate::worker) fn handler_mut(&mut self) -> &mut H {
        &mut self.tracker.handler
    }

    #[inline]
    pub(in crate::worker) fn queue(&self, id: Id) -> Option<&WorkQueue> {
        self.tracker.table.queue(id)
    }

    /// As [`Requests::stage`].
    #[inline(always)]
    pub(in crate::worker) fn stage<const FAST: bool, L: Local>(
        &mut self,
        id: Id,
        op: Op<L>,
        tag: u64,
    ) -> Result<(), (Why, Op<L>)> {
        self.tracker.table.stage::<FAST, L>(id, op, tag)
    }

    /// Gives the table an empty SGE with a valid lkey, if `op` is the first to need one.
    pub(in crate::worker) fn provide_empty_sge(&mut self, op: &Op<impl Local>) -> Result<()> {
        let is_missing =
            self.tracker.table.empty_sge.is_none() && self.context().quirks().empty_rdma_needs_lkey;
        if is_missing && is_rdma_without_sge(op) {
            self.tracker.table.empty_sge = Some(self.empty_sge()?);
        }
        Ok(())
    }

    /// An SGE of no bytes with a valid lkey, which is good until the engine is closed.
    pub(super) fn empty_sge(&mut self) -> Result<Sge> {
        let region = match self.empty_region.take() {
            Some(region) => region,
            None => self.pd.alloc_region(1, Access::LOCAL_WRITE)?,
        };
        self.empty_region.insert(region).slice(..0)?.sge()
    }

    /// Posts all staged sends, with one doorbell for each queue pair.
    #[inline]
    pub(in crate::worker) fn flush(&mut self) {
        self.post_next();
        if self.tracker.table.has_staged() {
            self.post_rest();
        }
    }

    #[inline(always)]
    fn post_next(&mut self) {
        if let Some((at, attached)) = self.tracker.table.next_staged() {
            // SAFETY: this is that queue's function.
            unsafe { (attached.posting.sends)(self, at) };
        }
    }

    #[inline(never)]
    fn post_rest(&mut self) {
        while self.tracker.table.has_staged() {
            self.post_next();
        }
        self.recover();
    }

    /// Stops a queue whose post the provider has failed. If other queues have staged sends, the flush
    /// that is under way recovers once it has posted them.
    #[cold]
    pub(super) fn post_failed(&mut self, id: Id, error: Error) {
        self.tracker.table.stop(id);
        self.tracker.handler.refused(id, error);
        if !self.tracker.table.has_staged() {
            self.recover();
        }
    }

    /// [`Self::post_failed`].
    ///
    /// # Safety
    /// The queue is this engine's.
    #[cold]
    pub(super) unsafe fn sends_failed(&mut self, at: QueueRef, error: Error) {
        // SAFETY: the caller's promise.
        self.post_failed(unsafe { Requests::<Attached<H>>::at(at) }.0, error);
    }

    #[inline]
    fn recover(&mut self) {
        if self.tracker.handler.needs_recovery() {
            H::recover(self);
        }
    }

    /// The next report. If none is ready it flushes, and looks at the CQ.
    #[inline(always)]
    pub(in crate::worker) fn poll(&mut self) -> Option<Done> {
        // SAFETY: the function is this engine's, and is called when nothing is ready. Either way the
        // reference is fresh.
        unsafe {
            let ready =
                self.tracker.table.ready().or_else(|| (self.functions.refills.current)(self))?;
            Some(self.tracker.table.report_ready(ready))
        }
    }

    /// Whether there are no notices, and [`Self::idle`] has nothing to do.
    #[inline(always)]
    pub(in crate::worker) fn is_quiet(&self) -> bool {
        !self.tracker.table.needs_attention && !self.tracker.table.has_unused_regions()
    }

    /// Does what is left to do when there is no report. It is an error if the CQ could not be read.
    #[inline]
    pub(in crate::worker) fn idle(&mut self) -> Result<()> {
        self.feed_if_hungry();
        self.tracker.table.drop_unused_regions();
        self.unreadable.take().map_or(Ok(()), Err)
    }

    /// The queue of the next ring that has an event.
    #[inline(never)]
    pub(in crate::worker) fn next_announcement(&mut self) -> Option<Id> {
        self.tracker.table.next_announcement().inspect(|_| self.review_attention())
    }

    /// Works out anew whether a poll has more to do than to report requests.
    #[inline]
    pub(in crate::worker) fn review_attention(&mut self) {
        let tracker = &mut self.tracker;
        tracker.table.needs_attention =
            tracker.has_notices() || tracker.table.has_hungry() || self.unreadable.is_some();
        let refills = &mut self.functions.refills;
        refills.current =
            if tracker.table.needs_attention { refills.with_notices } else { refills.when_quiet };
    }

    /// Says whether polls are to call [`Handler::do_chores`].
    pub(in crate::worker) fn set_chores(&mut self, has_chores: bool) {
        self.functions.refills.set_chores(has_chores);
        self.review_attention();
    }

    #[inline(always)]
    fn feed_if_hungry(&mut self) {
        if self.tracker.table.has_hungry() {
            self.feed_hungry();
        }
    }

    #[inline]
    pub(in crate::worker) fn has_events(&self) -> bool {
        self.tracker.has_events()
    }

    /// Asks for an event at the next completion, and takes those that came before, which raise none.
    pub(in crate::worker) fn arm(&mut self) -> Result<()> {
        let has_channel = self.channel().is_some();
        match &mut self.direct {
            Some(path) if has_channel => path.arm(),
            _ => self.cq().arm()?,
        }
        self.refill();
        self.idle()
    }

    /// Flushes, takes completions from the CQ, and returns the oldest finished request.
    #[inline(never)]
    pub(super) fn refill(&mut self) -> Option<ReadyRef> {
        // SAFETY: the function is this engine's.
        self.refill_with(|engine| unsafe { (engine.functions.take)(engine) })
    }

    /// [`Self::refill`], with `take` for this engine's function of that name.
    #[inline(always)]
    pub(super) fn refill_with(
        &mut self,
        take: impl FnOnce(&mut Self) -> Result<bool>,
    ) -> Option<ReadyRef> {
        self.flush();
        if self.tracker.table.needs_attention && self.tracker.has_notices() {
            return self.tracker.table.ready();
        }
        let taken = take(self);
        self.after_taking(taken.map(drop))
    }

    /// Acts on the failures and the pages among the completions, and keeps an error for [`Self::idle`].
    #[inline(always)]
    pub(super) fn after_taking(&mut self, taken: Result<()>) -> Option<ReadyRef> {
        if let Err(error) = taken {
            return self.after_error(error);
        }
        self.recover();
        if self.tracker.table.needs_attention {
            self.functions.refills.current = self.functions.refills.with_notices;
            self.feed_if_hungry();
        }
        self.tracker.table.ready()
    }

    #[cold]
    pub(super) fn after_error(&mut self, error: Error) -> Option<ReadyRef> {
        if self.orphans.keep_coming {
            self.empty_cq();
            return self.after_taking(Ok(()));
        }
        self.recover();
        (self.unreadable, self.tracker.table.needs_attention) = (Some(error), true);
        None
    }

    /// Takes all that is in the CQ now. libefa gives an error for each entry of a destroyed queue
    /// pair, so errors do not end it. It ends after a CQ's worth, even if peers keep writing.
    pub(in crate::worker) fn empty_cq(&mut self) {
        for _ in 0..=self.tracker.table.capacity() {
            // SAFETY: the function is this engine's.
            if matches!(unsafe { (self.functions.take)(self) }, Ok(false)) {
                return;
            }
        }
    }

    /// Destroys everything, and reports the first failure.
    pub(in crate::worker) fn close(mut self) -> Result<()> {
        let mut panics = Panics::default();
        let queues = self.shut_down(&mut panics);
        let (cq, ah_failure) = (self.cq.take(), Arc::clone(&self.ah_failure));
        panics.catch(|| drop(self));
        let peers = ah_failure.get().cloned().map_or(Ok(()), Err);
        let result = queues.and(peers).and(cq.map_or(Ok(()), Cq::close));
        drop(panics);
        result
    }

    /// Destroys all queues without waiting, since nobody will poll the CQ again.
    fn shut_down(&mut self, panics: &mut Panics) -> Result<()> {
        let mut result = self.destroy_all(panics);
        let table = &mut self.tracker.table;
        while panics.catch(|| table.report().is_some()) != Some(false) {}
        while panics.catch(|| table.drop_unused_regions()).is_none() {}
        if !self.has_leaked {
            drop(self.claim.take());
            result = result.and(self.tracker.aids.grhs.take().map_or(Ok(()), Region::close));
        }
        result.and(self.empty_region.take().map_or(Ok(()), Region::close))
    }
}

impl<H: Handler> Drop for Engine<H> {
    fn drop(&mut self) {
        let mut panics = Panics::default();
        // `close` is how a caller learns of a failure.
        let _ = self.shut_down(&mut panics);
        self.direct = None;
        panics.catch(|| drop(self.cq.take()));
        self.panics = panics;
    }
}

impl<H: Handler> fmt::Debug for Engine<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("cq", self.cq())
            .field("direct", &self.direct.is_some())
            .field("queues", &self.tracker.table.queue_ids().count())
            .finish_non_exhaustive()
    }
}
