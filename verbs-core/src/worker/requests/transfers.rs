//! Requests of pages: one slot for many WQEs, which are fed to the queue as it has room.
//!
//! **Invariant.** Every page that is posted and has not landed has a place in its send queue and an
//! entry of the CQ: the slot's own, or a reserved one. The request is finished only when there is no
//! such page. Until its last page is posted its queue takes no other send, so its WQEs are consecutive.
//!
//! Pages land in steps. A step ends at each multiple of the request's `step`, and also where a feed had
//! to stop with nothing else in flight. An ordered queue signals the last page of each step, and any
//! other signals them all.

use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::Requests;
use super::finish::Batch;
use super::finished::fail;
use super::page_run::PageBatch;
use super::slab::{SlotRef, State, UNSIGNALLED_PAGE};
use super::work_queue::QueueRef;
use crate::cq::WcStatus;
use crate::qp::PeerName;
use crate::worker::event::Failure;
use crate::worker::id::Id;
use crate::worker::outcome::{Awaits, Flags, Head};
use crate::worker::pages::{Pages, Plan};
use crate::worker::refusal::Why;
use crate::worker::source::sealed::Entry;

/// How far a request has come, in pages: `landed <= goal <= posted <= total`.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// A failure cuts it to `posted`.
    total: u32,
    posted: u32,
    landed: u32,
    /// Where the oldest step in flight ends, and how many completions it still needs.
    goal: u32,
    awaited: u32,
    step: u32,
}

impl Progress {
    #[inline]
    fn in_flight(&self) -> u32 {
        self.posted - self.landed
    }

    /// The CQ entries that it holds besides its slot.
    #[inline]
    pub(super) fn reserved(&self) -> usize {
        self.in_flight().saturating_sub(1) as usize
    }

    #[inline]
    fn await_next_step(&mut self, ordered: bool) {
        let len = (self.step - self.landed % self.step).min(self.in_flight());
        (self.goal, self.awaited) = (self.landed + len, if ordered { 1 } else { len });
    }
}

/// The request that a queue is being fed with.
pub(super) struct Feed {
    slot: SlotRef,
    plan: Plan,
    /// The last page waits until the others have landed, since it tells the peer that they have.
    holds_last: bool,
    /// The queue is on the table's list of those that may have room for more.
    is_hungry: bool,
}

/// A request of pages that has had a completion. It is good only for the table that returned it, and
/// only until that completion is counted.
#[derive(Clone, Copy)]
pub(in crate::worker) struct Transfer(pub(super) SlotRef);

impl<A> Requests<A> {
    /// From free to posted: checks a request of at least one page, and moves its lists to its queue's feed.
    /// Nothing changes unless every check passes. Nothing may be staged, since it would be overtaken.
    #[inline(always)]
    pub(in crate::worker) fn accept_pages(
        &mut self,
        id: Id,
        pages: &mut Pages<'_>,
        tag: u64,
    ) -> Result<QueueRef, Why> {
        let at = self.queues.find_for_request(id).ok_or(Why::UnknownQueue)?;
        // SAFETY: the table is borrowed, and the queue does not change before the last use.
        let queue = unsafe { at.get() };
        let (limits, opcode, needs) = (queue.limits(), pages.plan.opcode(), pages.needs());
        if needs.intersects(limits.denied()) {
            limits.reconsider(needs, Entry::Slice(pages.local).is_remote_writable())?;
        }
        let count =
            self.domain().check::<false>(Entry::Slice(pages.local), opcode.fills_local())?;
        let peer = pages.peer.map(|peer| self.peers.get(peer.0).ok_or(Why::UnknownPeer));
        let peer = peer.transpose()?;
        let (total, plan) = (pages.check(limits.max_len(opcode))?, &pages.plan);
        if limits.max_sges(opcode) == 0 {
            return Err(Why::TooManySges(1, 0));
        }
        if !queue.has_send_room() {
            return Err(Why::SendQueueFull);
        }
        if self.has_staged() {
            return Err(Why::StagingFull);
        }
        self.slab.recall();
        let Some(taken) = self.slab.take(State::Posted) else { return Err(self.why_no_slot()) };

        // Half a queue at most, so that one step is in flight while the next is posted.
        let step = limits.signal_interval().min(limits.send_depth().div_ceil(2));
        let bytes = (total as usize - 1) * plan.page_len + plan.last_len;
        let is_ordered = limits.caps.is_some_and(|caps| caps.transport.is_ordered());
        let holds_last = plan.imm.is_some() && !is_ordered;
        self.transfers += 1;
        // SAFETY: the slot has just been taken, the count is this worker's, and the queue has room
        // and nothing staged.
        unsafe {
            let slot = taken.get_mut();
            (slot.tag, slot.owner) = (tag, id);
            slot.head = Head::new(Awaits::Pages, opcode, Flags::PAGES | self.watch.mark());
            slot.progress = Progress { total, step, ..Progress::default() };
            slot.operands[0] = bytes as u64;
            if let Some(count) = count {
                slot.regions[0].write(count.acquire());
                slot.head.flags |= Flags::IN_REGION;
            }
            slot.peer = ManuallyDrop::new(peer.map(Rc::clone));
            slot.hold(Default::default());
            at.start_feed(
                taken,
                Feed { slot: taken, plan: pages.plan.take(), holds_last, is_hungry: false },
            );
        }
        Ok(at)
    }

    /// The most pages that one request may have in flight. If the queues together could overfill the
    /// CQ, those of pages share three quarters of what receives leave of it.
    fn page_allowance(&self) -> usize {
        match self.depth <= self.capacity() {
            true => usize::MAX,
            false => ((self.capacity() - self.receives) * 3 / 4 / self.transfers).max(1),
        }
    }

    /// Counts as many of a queue's unposted pages as posted as there is room for, and returns them. If
    /// the queue has stopped it gives them up instead, for the reason that `cause` gives.
    ///
    /// # Safety
    /// The queue is this table's, and `ordered` is as in [`Self::complete`]. The caller gives the pages
    /// to the device, and calls [`Self::end_feed_if_posted`] before any other method, which ends `'t`.
    #[inline]
    pub(in crate::worker) unsafe fn commit_pages<'t>(
        &mut self,
        at: QueueRef,
        ordered: bool,
        cause: impl FnOnce(Id) -> WcStatus,
    ) -> Option<PageBatch<'t>> {
        // SAFETY: the caller's promise. A feed's slot is posted, and is of this queue.
        unsafe {
            let (queue, transfer) = (at.get(), Transfer(at.get().feed()?.slot));
            if queue.limits().is_stopped() {
                let (status, cause) = (WcStatus::WR_FLUSH_ERR, cause(queue.id));
                self.fail_pages(transfer, Failure { status, vendor_err: 0, cause });
                if let Some(batch) = self.finish_if_landed(transfer) {
                    self.make_ready(batch);
                }
                return None;
            }
            let (holds_last, progress) =
                (queue.feed()?.holds_last, &mut transfer.0.get_mut().progress);
            let Progress { total, posted, landed, step, .. } = *progress;
            let end = total - u32::from(holds_last && landed + 1 < total);
            let in_flight = progress.in_flight() as usize;
            let allowed = self.page_allowance().saturating_sub(in_flight);
            let wanted = ((end - posted) as usize).min(queue.send_room()).min(allowed);
            let own = usize::from(in_flight == 0).min(wanted);
            let reach = posted + (own + self.slab.reserve(wanted - own)) as u32;
            let stop = match reach - reach % step {
                _ if reach == end => reach,
                whole_steps if whole_steps > posted => whole_steps,
                _ if in_flight == 0 => reach,
                _ => posted,
            };
            self.slab.unreserve((reach - stop) as usize);
            if stop == posted {
                return None;
            }
            progress.posted = stop;
            if in_flight == 0 {
                progress.await_next_step(ordered);
            }
            at.add_pages(stop - posted);
            let (plan, step) = (&at.get().feed()?.plan, ordered.then_some(step));
            Some(PageBatch::new(
                transfer.0.get(),
                at.get().own_address,
                plan,
                posted..stop,
                total,
                step,
            ))
        }
    }

    /// Lets a queue take other sends again if it has no pages left to post.
    ///
    /// # Safety
    /// The queue's table is borrowed exclusively, and no batch of it is in use.
    #[inline]
    pub(in crate::worker) unsafe fn end_feed_if_posted(at: QueueRef) {
        // SAFETY: the caller's promise, and a feed's slot is posted.
        unsafe {
            let progress = at.get().feed().map(|feed| &feed.slot.get().progress);
            if progress.is_some_and(|progress| progress.posted == progress.total) {
                at.end_feed();
            }
        }
    }

    /// The request that an unsignalled page with this id is of.
    pub(in crate::worker) fn find_unsignalled(&mut self, wr_id: u64) -> Option<Transfer> {
        let at = self.slab.find(wr_id ^ UNSIGNALLED_PAGE)?;
        // SAFETY: the table is borrowed.
        (unsafe { at.get() }.head.awaits == Awaits::Pages).then_some(Transfer(at))
    }

    /// The queue that a request of pages is on.
    ///
    /// # Safety
    /// The reference is still good.
    pub(in crate::worker) unsafe fn owner_of(&self, transfer: Transfer) -> Id {
        // SAFETY: the caller's promise.
        unsafe { transfer.0.get() }.owner
    }

    /// The peer that a request of pages names.
    ///
    /// # Safety
    /// The reference is still good.
    pub(in crate::worker) unsafe fn peer_of(&self, transfer: Transfer) -> Option<PeerName> {
        // SAFETY: the caller's promise.
        unsafe { transfer.0.get() }.peer_name()
    }

    /// Keeps a request's first failure for its report, and gives up the pages that are not posted.
    ///
    /// # Safety
    /// The reference is still good, and no batch is in use.
    #[cold]
    pub(in crate::worker) unsafe fn fail_pages(
        &mut self,
        Transfer(at): Transfer,
        failure: Failure,
    ) {
        // SAFETY: the caller's promise. A request that has pages left to post is its queue's feed.
        unsafe {
            let slot = at.get_mut();
            if !slot.head.flags.contains(Flags::FAILED) {
                fail(slot, failure);
            }
            if slot.progress.posted < slot.progress.total {
                slot.progress.total = slot.progress.posted;
                QueueRef::of(at).end_feed();
            }
        }
    }

    /// Counts the completion of a signalled page, and returns the request if that finishes it.
    ///
    /// # Safety
    /// The reference is still good, and `ORDERED` is as in [`Self::complete`].
    #[inline(always)]
    pub(in crate::worker) unsafe fn complete_page<const ORDERED: bool>(
        &mut self,
        transfer: Transfer,
    ) -> Option<Batch> {
        // SAFETY: the caller's promise.
        unsafe { self.count_page(transfer).then(|| self.complete_step(transfer, ORDERED))? }
    }

    /// The first half of [`Self::complete_page`]. It returns whether a step is complete.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(super) unsafe fn count_page(&mut self, transfer: Transfer) -> bool {
        // SAFETY: the caller's promise.
        let awaited = &mut unsafe { transfer.0.get_mut() }.progress.awaited;
        *awaited = awaited.wrapping_sub(1);
        *awaited == 0
    }

    /// [`Self::complete_step`], which makes a finished request ready.
    ///
    /// # Safety
    /// As for that.
    #[inline(never)]
    pub(super) unsafe fn complete_step_well(&mut self, transfer: Transfer, ordered: bool) {
        // SAFETY: the caller's promise, and the batch is fresh.
        unsafe {
            self.complete_step(transfer, ordered).into_iter().for_each(|it| self.make_ready(it))
        }
    }

    /// # Safety
    /// As for [`Self::complete_page`], and the oldest step in flight, if any, has had all its completions.
    #[inline]
    unsafe fn complete_step(&mut self, transfer: Transfer, ordered: bool) -> Option<Batch> {
        // SAFETY: the caller's promise. A request that has pages left to post is its queue's feed.
        unsafe {
            let (at, slot) = (QueueRef::of(transfer.0), transfer.0.get_mut());
            let progress = &mut slot.progress;
            let (reserved, count) = (progress.reserved(), progress.goal - progress.landed);
            progress.landed = progress.goal;
            progress.await_next_step(ordered);
            self.slab.unreserve(reserved - progress.reserved());
            match ordered {
                true => at.free_places_up_to(slot.sequence + u64::from(progress.landed)),
                false => at.free_places(count),
            }
            if progress.posted < progress.total
                && let Some(feed) = at.get_mut().feed_mut().filter(|feed| !feed.is_hungry)
            {
                feed.is_hungry = true;
                self.hungry.push_back(at);
                self.needs_attention = true;
            }
            if slot.head.flags.contains(Flags::AWAITED) {
                self.watch.note_change(slot.owner);
            }
            self.finish_if_landed(transfer)
        }
    }

    /// # Safety
    /// The reference is still good.
    #[inline]
    unsafe fn finish_if_landed(&mut self, Transfer(at): Transfer) -> Option<Batch> {
        // SAFETY: the caller's promise, so the slot is on its queue's list of transfers.
        unsafe {
            let slot = at.get_mut();
            if slot.progress.landed < slot.progress.total {
                return None;
            }
            slot.head.awaits = Awaits::Nothing;
            self.transfers -= 1;
            QueueRef::of(at).finish_transfer(at);
        }
        Some(Batch::of(at))
    }

    #[inline]
    pub(in crate::worker) fn has_hungry(&self) -> bool {
        !self.hungry.is_empty()
    }

    /// The next queue that has pages to post, and may have room for them now.
    pub(in crate::worker) fn next_hungry(&mut self) -> Option<(QueueRef, &A)> {
        loop {
            let at = self.hungry.pop_front()?;
            // SAFETY: the table is borrowed exclusively, and a queue that has a feed is not vacant.
            unsafe {
                if let Some(feed) = at.get_mut().feed_mut() {
                    feed.is_hungry = false;
                    return Some((at, self.queues.attached(at)));
                }
            }
        }
    }
}
