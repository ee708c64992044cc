//! Destroying a queue pair whose completions
//! [outlive it](crate::quirks::Quirks::keeps_orphaned_completions), as on EFA.
//!
//! **Invariant.** No queue pair of the context gets the number of a destroyed one while the CQ may
//! give an entry of that. libefa 44 would crash, which is why this cannot be left to safe code.

use super::panics::Panics;
use super::queues::Object;
use super::{Engine, Handler};
use crate::error::{Error, ErrorExt, Result};
use crate::qp::{Qp, Ud};
use crate::worker::id::Id;
use crate::worker::requests::WorkQueue;

/// Enough for each sub-CQ to get one, if the device deals a few of them out in turn.
const SPARE_QPS: usize = 4;

/// What an engine knows of entries in its CQ that belong to no live queue pair.
#[derive(Default)]
pub(super) struct Orphans {
    /// A queue pair could not be destroyed, so the CQ may give an error for its completions.
    pub(super) keep_coming: bool,
    /// Why some may be hidden in a sub-CQ that a new queue pair would uncover.
    hidden: Option<Error>,
}

impl Orphans {
    pub(super) fn allow_new_qp(&self) -> Result<()> {
        self.hidden.clone().map_or(Ok(()), Err)
    }
}

impl<H: Handler> Engine<H> {
    /// [`Self::destroy`], after which the queue pair's completions are gone before any thread can
    /// create another of the same number.
    pub(super) fn destroy_and_drain(&mut self, id: Id) -> Option<Box<dyn Send>> {
        let context = self.context().clone();
        let requests = self.queue(id).map_or(0, WorkQueue::outstanding);
        // Any number of unsolicited writes can arrive until the destroy.
        let unread = if self.cq().vendor.unsolicited { usize::MAX } else { requests };
        let may_hide = unread > 0 && context.quirks().skips_unused_sub_cqs;
        // Spare queue pairs keep the sub-CQs readable, unless that would uncover old entries.
        let wanted = if may_hide && self.orphans.hidden.is_none() { SPARE_QPS } else { 0 };
        let (mut spares, mut failures) = (Vec::new(), Vec::new());
        while spares.len() < wanted && failures.len() < wanted {
            let builder = Qp::builder(&self.pd, Ud::new().send_depth(1).recv_depth(1), self.cq());
            // SAFETY: it is dropped before this returns, and the engine's thread alone has it.
            match unsafe { builder.in_worker().build_unchecked() } {
                Ok(spare) => spares.push(spare),
                Err(error) => failures.push(error),
            }
        }
        let _numbers = context.lock_qp_numbers();
        self.cq_and_tracker().0.set_restarts(true);
        let parents = self.destroy(id);
        let mut panics = Panics::default();
        let orphans = self.take_orphans(&mut panics);
        let attached = self.tracker.table.attached(id);
        if attached.is_some_and(|it| matches!(it.object, Object::Leaked(_))) {
            self.orphans.keep_coming = true;
            self.functions.refills.drop_fast_path();
        } else if let Some(error) =
            failures.pop().filter(|_| spares.len() < wanted && orphans < unread)
        {
            let error = error.because("so a closed QP's completions may still be in the CQ");
            self.orphans.hidden = Some(error.with_remedy("create a new Worker"));
        }
        let restarts = self.orphans.keep_coming;
        self.cq_and_tracker().0.set_restarts(restarts);
        drop(panics);
        parents
    }

    /// [`Self::empty_cq`], which counts the entries of destroyed queue pairs, and goes on if the
    /// handler panics.
    fn take_orphans(&mut self, panics: &mut Panics) -> usize {
        let most = self.tracker.table.capacity();
        // SAFETY: the function is this engine's.
        let mut visit = || unsafe { (self.functions.take_each)(self) };
        let visits = (0..=most).filter_map(|_| panics.catch(&mut visit));
        visits.take_while(|taken| !matches!(taken, Ok(false))).filter(Result::is_err).count()
    }
}
