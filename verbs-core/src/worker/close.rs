//! Ending queues without losing a request, or freeing what the device may still use.

use std::mem;
use std::time::Duration;

use super::Worker;
use super::id::{Id, QpId, SrqId};
use super::lane::Queue;
use super::ledger::Ledger;
use super::library::take_copies;
use super::slot::{Flags, Run, SlotRef};
use crate::cq::{CompletionQueue, WcStatus};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::memory::Region;
use crate::qp::{Qp, QpAttr, QpState, Ud};
use crate::sys::fd::{Deadline, Naps};

/// How long a close waits for a flush that makes no progress. What is left is reported as flushed
/// once the queue pair is destroyed, so only the precision of the statuses hangs on this.
const PATIENCE: Duration = Duration::from_millis(100);

/// Enough for each part of an EFA's CQ to get one, if the device deals a few parts out in turn.
const SPARE_QPS: usize = 4;

impl Worker {
    /// Closes `qp`: stops it, collects its completions, and destroys it. Its requests are reported
    /// by the next polls, those that were cut off as [flushed](crate::Failure::is_flushed).
    ///
    /// It blocks while the device flushes, and gives up on that after 100 ms without progress. If
    /// the destroy fails, the id is closed and the requests are reported all the same, but their
    /// buffers and regions are leaked.
    pub fn close_qp(&mut self, qp: QpId) -> Result<()> {
        self.lane(qp.0, "QP")?;
        self.flush();
        self.destroy_qp(qp.0);
        self.ledger.retire(qp.0)
    }

    /// Closes `srq`, which is `Busy` while a queue pair uses it. Its receives are reported by the
    /// next polls, as flushed.
    pub fn close_srq(&mut self, srq: SrqId) -> Result<()> {
        self.lane(srq.0, "SRQ")?;
        let users = self.ledger.lanes.iter().filter(|(_, lane)| lane.details.srq == Some(srq.0));
        if let users @ 1.. = users.count() {
            let cause = format!("{users} queue pairs use the SRQ; close them first");
            return Err(self.context().error(ErrorKind::Busy, cause));
        }
        self.ledger.destroy(srq.0, |_| {});
        self.ledger.reclaim(&[srq.0]);
        self.ledger.retire(srq.0)
    }

    /// Destroys everything now and reports the first failure, which dropping does not. Outstanding
    /// requests are not reported, and their buffers return to their pools.
    pub fn close(mut self) -> Result<()> {
        let queues = self.ledger.shut_down();
        let headers = self.ledger.headers.take().map_or(Ok(()), Region::close);
        let Self { ledger, peers, cq, .. } = self;
        drop(ledger);
        queues.and(headers).and(peers.close()).and(cq.close())
    }

    /// After the provider has refused a post or a modify, nothing says whether it will complete the
    /// requests that it was given. Only destroying the queue pair gets them back. An SRQ's come
    /// back when it is closed.
    #[cold]
    pub(super) fn provider_failed(&mut self, id: Id, error: Error) {
        if let Some(lane) = self.ledger.lanes.get_mut(id) {
            lane.fail(None, || error);
            if lane.qp().is_some() {
                self.flush();
                self.destroy_qp(id);
            }
        }
    }

    /// Destroys a lane's queue pair and finishes its requests. Nothing may be staged.
    fn destroy_qp(&mut self, id: Id) {
        let Some(lane) = self.ledger.lanes.get_mut(id) else { return };
        lane.fail(None, || Error::new(ErrorKind::QpFailed, "it was closed"));
        let Some(qp) = lane.qp() else { return };
        // An idle queue pair on an SRQ can take a receive at any moment, so it is stopped too.
        let busy =
            lane.sends_outstanding() + lane.recvs_outstanding() > 0 || lane.details.srq.is_some();
        if busy && qp.modify(&QpAttr::to(QpState::ERROR)).is_ok() {
            self.await_flush(id);
        }
        // libmlx5 discards the completions of a queue pair that it destroys, and libefa cannot read
        // them. Even an idle one may have some, from unsolicited writes.
        self.empty_cq();
        let mut parents = None;
        if self.context().family().keeps_orphaned_completions() {
            self.destroy_and_drain(id, |kept| parents = Some(kept));
        } else {
            self.ledger.destroy(id, |kept| parents = Some(kept));
            self.empty_cq();
        }
        self.ledger.reclaim(&[id]);
        self.examine_suspects();
        drop(parents);
    }

    /// Destroys a queue pair whose completions outlive it. They are gone before any thread can
    /// create another of the same number.
    fn destroy_and_drain(&mut self, id: Id, keep: impl FnOnce(Box<dyn Send>)) {
        let (context, unread) = (self.context().clone(), self.outstanding(id));
        let release = context.device().library().release();
        let may_hide = unread > 0 && context.family().skips_unused_cq_parts(release);
        // Spare queue pairs keep the CQ's parts readable, unless that would uncover old entries.
        let wanted = if may_hide && self.no_more_qps.is_none() { SPARE_QPS } else { 0 };
        let (mut spares, mut failures) = (Vec::new(), Vec::new());
        while spares.len() < wanted && failures.len() < wanted {
            let builder = Qp::builder(&self.pd, Ud::new().send_depth(1).recv_depth(1), &self.cq);
            // SAFETY: it is dropped before this returns, and the worker's thread alone has it.
            match unsafe { builder.in_worker().build_unchecked() } {
                Ok(spare) => spares.push(spare),
                Err(error) => failures.push(error),
            }
        }
        let _numbers = context.lock_qp_numbers();
        self.cq.set_restarts(true);
        self.ledger.destroy(id, keep);
        let orphans = self.take_orphans();
        if self.ledger.lanes.get(id).is_some_and(|lane| matches!(lane.queue, Queue::Leaked(_))) {
            self.has_orphans = true;
            self.ledger.backend = self.ledger.backend.without_shortcut();
        } else if let Some(error) =
            failures.pop().filter(|_| spares.len() < wanted && orphans < unread)
        {
            let error = error.because("so a closed QP's completions may still be in the CQ");
            self.no_more_qps = Some(error.with_remedy("create a new Worker"));
        }
        self.cq.set_restarts(self.has_orphans);
    }

    /// [`Self::empty_cq`], which counts the entries of destroyed queue pairs. A classic poll would
    /// hide the error for one that follows a good entry.
    fn take_orphans(&mut self) -> usize {
        let take = if self.cq.is_extended() { Self::take_completions } else { take_copies::<1> };
        let visits = (0..=self.ledger.slots.limit()).map(|_| take(self));
        visits.take_while(|taken| !matches!(taken, Ok(false))).filter(Result::is_err).count()
    }

    fn outstanding(&self, id: Id) -> usize {
        self.sends_outstanding(QpId(id)) + self.recvs_outstanding(QpId(id))
    }

    fn await_flush(&mut self, id: Id) {
        let (mut deadline, mut naps) = (Deadline::after(PATIENCE), Naps::default());
        loop {
            let before = self.outstanding(id);
            self.empty_cq();
            match self.outstanding(id) {
                0 => return,
                left if left < before => deadline = Deadline::after(PATIENCE),
                _ if !naps.take(deadline) => return,
                _ => {}
            }
        }
    }

    /// Takes all that is in the CQ now. libefa gives an error for each entry of a destroyed queue
    /// pair, so errors do not end it. It ends after a CQ's worth, even if peers keep writing.
    pub(super) fn empty_cq(&mut self) {
        for _ in 0..=self.ledger.slots.limit() {
            if matches!(self.take_completions(), Ok(false)) {
                return;
            }
        }
    }
}

impl Ledger {
    /// Destroys a lane's C object. `keep` gets what a queue pair depended on, because dropping that
    /// can run user code.
    fn destroy(&mut self, id: Id, keep: impl FnOnce(Box<dyn Send>)) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        lane.deny(!0);
        // Until the destroy is known to have succeeded, even if user code panics in it.
        let unsure = Queue::Leaked(Error::new(ErrorKind::Other, "a destroy was interrupted"));
        let result = match mem::replace(&mut lane.queue, unsure) {
            Queue::Qp(qp) => {
                let (result, parents) = qp.destroy();
                keep(Box::new(parents));
                result
            }
            Queue::Srq(srq) => srq.close(),
            Queue::Gone => Ok(()),
            Queue::Leaked(error) => Err(error),
        };
        if result.is_err() {
            // The queue may still fill its headers, and still has the thread domain's doorbell.
            mem::forget((self.headers.clone(), self.claim.take()));
        }
        lane.queue = result.map_or_else(Queue::Leaked, |()| Queue::Gone);
    }

    /// Finishes, as flushed, the requests of lanes whose C objects are destroyed or leaked.
    fn reclaim(&mut self, ids: &[Id]) {
        let mut unlisted = false;
        for &id in ids {
            let Some(at) = self.lanes.find(id) else { continue };
            let mut sent = self.lanes.cut_all(at, &self.slots);
            let lane = &mut self.lanes[at];
            unlisted |=
                lane.recvs_outstanding() > 0 || !self.ordered && lane.sends_outstanding() > 0;
            self.receives -= lane.recvs_outstanding() as usize;
            (lane.limit, lane.recv_room) = (lane.head + lane.send_depth, lane.recv_depth);
            if self.by_number.get(&lane.details.qp_num) == Some(&id) {
                self.by_number.remove(&lane.details.qp_num);
            }
            while let Some(run) = sent {
                sent = run.after(run.first, &self.slots);
                self.cut_off(run.first);
            }
        }
        let mut unlisted_kinds = Flags::RECEIVING;
        unlisted_kinds.set(Flags::SENDING, !self.ordered);
        let mut index = 0;
        while let Some(at) = self.slots.at(index).filter(|_| unlisted) {
            let slot = &self.slots[at];
            if slot.head.flags.intersects(unlisted_kinds)
                && let Some(lane) = self.lanes.get(slot.owner)
                && matches!(lane.queue, Queue::Gone | Queue::Leaked(_))
            {
                self.cut_off(at);
            }
            index += 1;
        }
        for &id in ids {
            let Some(lane) = self.lanes.get_mut(id) else { continue };
            if let (Queue::Gone, Some(pin)) = (&lane.queue, lane.details.own_peer_pin.take()) {
                self.keeper.unpin(pin);
            }
        }
    }

    fn cut_off(&mut self, at: SlotRef) {
        self.mark_failed(at, WcStatus::WR_FLUSH_ERR, 0);
        let lane = self.lanes.get(self.slots[at].owner);
        let gone = lane.is_some_and(|lane| matches!(lane.queue, Queue::Gone));
        if lane.is_some_and(|lane| lane.details.caps.is_none()) {
            self.slots[at].owner = Id::NONE;
        }
        if !gone {
            self.abandon(at);
        }
        self.slots[at].head.flags -= Flags::SENDING | Flags::RECEIVING;
        self.expected = self.expected.saturating_sub(1);
        self.finish(Run::of(at));
    }

    /// Removes a reclaimed lane, and reports how its destroy went.
    fn retire(&mut self, id: Id) -> Result<()> {
        let Some(lane) = self.remove(id) else { return Ok(()) };
        match (lane.queue, &mut self.direct) {
            // It stays attached, since it can still take receives from an SRQ.
            (Queue::Leaked(error), _) => return Err(error),
            // SAFETY: the queue is destroyed, which an SRQ is only after its queue pairs.
            (_, Some(path)) => unsafe { path.detach(lane.handle) },
            (_, None) => {}
        }
        Ok(())
    }

    /// Destroys all queues without waiting, since nobody will poll the CQ again.
    fn shut_down(&mut self) -> Result<()> {
        while let Some(at) = self.lanes.next_staged() {
            // SAFETY: it is the next lane.
            unsafe { self.lanes.commit(at, self.ordered) };
        }
        let mut lanes: Vec<_> =
            self.lanes.iter().map(|(id, lane)| (lane.details.caps.is_none(), id)).collect();
        // Queue pairs before the SRQs that they use.
        lanes.sort_unstable();
        let ids: Vec<_> = lanes.into_iter().map(|(_, id)| id).collect();
        ids.iter().for_each(|&id| self.destroy(id, drop));
        self.reclaim(&ids);
        while let Some(at) = self.ready() {
            // SAFETY: it is the oldest.
            drop(unsafe { self.report(at) });
        }
        self.keeper.check_mail();
        let closed: Vec<_> = ids.into_iter().map(|id| self.retire(id)).collect();
        closed.into_iter().collect()
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        // `Worker::close` is how a caller learns of a failure.
        let _ = self.shut_down();
    }
}
