//! The request table: every request that a worker has accepted and not yet reported, with the memory
//! that it holds. It knows no worker, CQ or vendor.
//!
//! **Invariant.** A slot is free, staged, posted or finished, and moves only by these transitions:
//!
//! | From | To | By | |
//! |---|---|---|---|
//! | free | staged | [`stage`](Requests::stage) | a send that has passed every check |
//! | staged | posted | [`commit`](Requests::commit) | for a back end to post |
//! | free | posted | [`accept_recv`](Requests::accept_recv) | a receive that has passed every check |
//! | free | posted | [`accept_pages`](Requests::accept_pages) | pages that have passed every check |
//! | posted | free | [`cancel_recv`](Requests::cancel_recv) | the provider did not take it |
//! | posted | finished | [`complete`](Requests::complete) | the device is done with it |
//! | posted | finished | [`complete_page`](Requests::complete_page) | the device is done with all its pages |
//! | posted | finished | [`commit_pages`](Requests::commit_pages) | its queue has stopped, with no page in flight |
//! | posted | finished | [`reclaim`](Requests::reclaim) | its queue is destroyed, or its memory leaked |
//! | finished | free | [`report`](Requests::report) | its buffers and use references leave, once |
//!
//! The receives of a ring have no slots: see `ring`.
//!
//! Whatever only a back end can know, such as that the device is done with a request, is the contract
//! of an `unsafe` function. No order of calls to the safe ones can break the invariant.

#![allow(unsafe_code)]

mod finish;
mod finished;
mod lists;
#[cfg(test)]
mod model;
mod page_run;
#[cfg(test)]
mod pages_model;
mod queues;
mod receipt;
mod receives;
mod report;
mod ring;
mod room;
mod scatter;
mod send_request;
#[cfg(test)]
mod sink_tests;
mod slab;
mod stage;
mod staged;
mod transfers;
mod uses;
mod watch;
mod work_queue;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::rc::Rc;

pub(super) use finish::{Batch, Destroyed, Left, Matched};
pub(super) use page_run::PageBatch;
pub use queues::Hot;
pub(super) use receipt::Receipt;
pub(super) use receives::{NewRecv, RecvToPost};
pub(super) use ring::{
    Arrival, Exchange, MAX_RING_DEPTH, OpenRing, Reposts, RingLayout, RingReader,
};
pub use send_request::{Payload, PeerAddress, PeerWords, SendRequest, SendRun};
pub(super) use slab::is_of_ring;
pub(super) use stage::is_rdma_without_sge;
pub(super) use staged::{Committed, Doorbell, Staged};
pub(super) use transfers::Transfer;
#[cfg(feature = "tokio")]
pub(super) use watch::Watch;
pub(super) use work_queue::{QueueRef, WorkQueue};

use super::id::{Id, IdMap};
use super::limits::{Limits, MAX_SGES};
use super::refusal::Why;
use crate::error::Result;
use crate::handle::ObjectId;
use crate::memory::DeferredDrops;
use crate::qp::SendOps;
use lists::Ready;
use queues::Queues;
use ring::Rings;
use slab::{Slab, SlotRef};
use staged::Staging;
use uses::{Peers, UseLists};

/// The requests of one worker, and its work queues. Each queue has an `A` for the table's owner.
/// Dropping the table leaks what its unreported requests hold.
pub(super) struct Requests<A> {
    /// Before `peers`, whose address handles the queues may be using.
    queues: Queues<A>,
    slab: Slab,
    ready: Ready,
    staging: Staging,
    /// The SGE of an empty read or write that has none, on a device that needs one.
    pub(in crate::worker) empty_sge: Option<crate::qp::Sge>,
    /// The protection domain that all memory must be of.
    keys: ObjectId,
    deferred: DeferredDrops,
    use_lists: UseLists,
    peers: Peers,
    /// How many of the slab's slots are posted receives, or are reserved for receives.
    receives: usize,
    rings: Rings,
    /// How many requests of pages are not finished.
    transfers: usize,
    /// The queues whose feeds may have room for more pages. It has room for all.
    hungry: VecDeque<QueueRef>,
    /// It is set whenever a ring is announced or a queue becomes hungry. The table's owner may set it for
    /// reasons of its own, and clears it.
    pub(super) needs_attention: bool,
    /// Tells its rings from another table's.
    pub(super) id: ObjectId,
    /// Receives that have given up their slots, by `wr_id`.
    parked: IdMap<u64, SlotRef>,
    ever_parked: u64,
    /// The most requests, and the most SGEs of sends, that the queues can have at once.
    depth: usize,
    send_sges: usize,
    /// Those that no receive has now. A slot points to the one that it has.
    #[expect(clippy::vec_box, reason = "they must not move")]
    scatter_lists: Vec<Box<scatter::Scatter>>,
    pub(super) watch: watch::Watch,
}

// SAFETY: all the table's pointers are to memory that it owns, to use counts and rings, which are
// `Sync`, or to address handles, which it never follows. It has every reference to its peers.
unsafe impl<A: Send> Send for Requests<A> {}

/// The oldest finished request. It is good only for the table that returned it, and only until that
/// next reports.
pub(super) struct ReadyRef(SlotRef);

impl<A> Requests<A> {
    /// A table for up to `capacity` requests, with memory of the protection domain `keys`.
    pub(super) fn new(capacity: u32, keys: ObjectId) -> Result<Self> {
        Ok(Self {
            queues: Queues::new(),
            slab: Slab::new(capacity)?,
            ready: Ready::default(),
            staging: Staging::new(),
            empty_sge: None,
            keys,
            deferred: DeferredDrops::new(),
            use_lists: UseLists::default(),
            peers: Peers::new(),
            receives: 0,
            rings: Rings::default(),
            transfers: 0,
            hungry: VecDeque::new(),
            needs_attention: false,
            id: ObjectId::next(),
            parked: IdMap::default(),
            ever_parked: 0,
            depth: 0,
            send_sges: 0,
            scatter_lists: Vec::new(),
            watch: Default::default(),
        })
    }

    /// The most requests that it can have at once.
    pub(super) fn capacity(&self) -> usize {
        self.slab.limit()
    }

    /// Why a request can get no slot now, if it cannot.
    #[inline]
    pub(super) fn lacks_slot(&self) -> Option<Why> {
        (!self.slab.has_free()).then(|| self.why_no_slot())
    }

    #[inline]
    fn why_no_slot(&self) -> Why {
        match self.receives < self.slab.limit() {
            true => Why::CqFull,
            false => Why::CqFullOfReceives(self.receives),
        }
    }

    /// Adds a queue, with all the memory that its requests will need.
    pub(super) fn add_queue(&mut self, limits: Limits, attached: A, hot: Hot) -> Result<Id> {
        let (depth, sges) =
            (limits.send_depth() as usize + limits.recv_depth as usize, sges(&limits));
        let id = self.queues.insert(limits, attached, hot)?;
        (self.depth, self.send_sges) = (self.depth + depth, self.send_sges + sges);
        self.slab.grow_to(self.depth);
        self.hungry.reserve(self.queues.len());
        self.use_lists.reserve(self.send_sges.min(self.slab.limit() * MAX_SGES));
        Ok(id)
    }

    /// Removes a queue, unless it has a ring, or requests that are not finished. Parked ones are leaked.
    pub(super) fn remove_queue(&mut self, id: Id) -> Option<A> {
        let (at, queue) = (self.queues.find(id)?, self.queue(id)?);
        if !queue.is_idle() {
            return None;
        }
        (self.depth, self.send_sges) =
            (self.depth - queue.depth(), self.send_sges - sges(queue.limits()));
        // SAFETY: the queue was found, and has no requests.
        unsafe {
            self.end_reservation(at);
            self.queues.remove(at)
        }
    }

    pub(super) fn queue_ids(&self) -> impl Iterator<Item = Id> {
        self.queues.ids()
    }

    #[inline]
    pub(super) fn queue(&self, id: Id) -> Option<&WorkQueue> {
        // SAFETY: the table is borrowed.
        self.queues.find(id).map(|at| unsafe { at.get() })
    }

    fn queue_mut(&mut self, id: Id) -> Option<&mut WorkQueue> {
        // SAFETY: the table is borrowed exclusively.
        self.queues.find(id).map(|at| unsafe { at.get_mut() })
    }

    pub(super) fn attached(&self, id: Id) -> Option<&A> {
        // SAFETY: a queue that is found is not vacant.
        self.queues.find(id).map(|at| unsafe { self.queues.attached(at) })
    }

    pub(super) fn attached_mut(&mut self, id: Id) -> Option<&mut A> {
        self.queues.attached_mut(id)
    }

    /// Makes a queue refuse every request, for good.
    pub(super) fn stop(&mut self, id: Id) {
        if let Some(queue) = self.queue_mut(id).filter(|queue| !queue.limits.is_stopped()) {
            queue.limits.stop();
            self.watch.note_change(id);
        }
    }

    /// Makes an SRQ refuse device memory, since the provider may copy its messages with the CPU.
    pub(super) fn expect_copies(&mut self, srq: Id) {
        self.queue_mut(srq).into_iter().for_each(|queue| queue.limits.copies_messages = true);
    }

    /// Lets a queue of a connected transport send, with all of its operations but `lacking`.
    pub(super) fn connect(&mut self, id: Id, lacking: SendOps) {
        if let Some(WorkQueue { limits, .. }) = self.queue_mut(id)
            && limits.caps.is_some_and(|caps| caps.transport.is_connected())
        {
            limits.connect(lacking);
        }
    }

    /// Adds a peer. `owner` is dropped once the peer is removed and no request can use `address`.
    pub(super) fn add_peer(
        &mut self,
        address: PeerAddress,
        name: crate::qp::PeerName,
        owner: Box<dyn Send>,
    ) -> Result<Id> {
        self.peers.insert(address, name, owner)
    }

    pub(super) fn remove_peer(&mut self, peer: Id) {
        self.peers.remove(peer);
    }

    /// Lets a queue send to `peer` without naming it, unless it has such a peer already or its
    /// transport is connected. One reference for the queue's whole life stands for all those requests.
    pub(super) fn set_own_peer(&mut self, id: Id, peer: Id) {
        let Some((at, peer)) = self.queues.find(id).zip(self.peers.get(peer)) else { return };
        // SAFETY: the table is borrowed exclusively.
        let queue = unsafe { at.get_mut() };
        let addressed = queue.limits.caps.is_some_and(|caps| !caps.transport.is_connected());
        if addressed && queue.own_peer.is_none() {
            queue.own_address = &peer.address;
            queue.own_peer = ManuallyDrop::new(Some(Rc::clone(peer)));
            queue.limits.connect(SendOps::empty());
        }
    }

    #[inline]
    pub(super) fn has_staged(&self) -> bool {
        self.queues.next_staged().is_some()
    }

    /// The queue whose staged sends are to be committed next.
    #[inline]
    pub(super) fn next_staged(&self) -> Option<(QueueRef, &A)> {
        // SAFETY: a queue that has staged sends is not vacant.
        self.queues.next_staged().map(|at| (at, unsafe { self.queues.attached(at) }))
    }

    /// From staged to posted. The sends count as the provider's from here on, whatever it makes of them.
    ///
    /// # Safety
    /// `at` is what [`Self::next_staged`] returns now.
    #[inline(always)]
    pub(super) unsafe fn commit(&mut self, at: QueueRef) -> Doorbell {
        // SAFETY: the caller's promise.
        unsafe { Doorbell::new(self.queues.commit(at)) }
    }

    /// The queue at `at`, and what the table's owner keeps with it.
    ///
    /// # Safety
    /// The queue is of a table of this type, is not vacant, and does not change during `'t`.
    #[inline(always)]
    pub(super) unsafe fn at<'t>(at: QueueRef) -> (Id, &'t A) {
        // SAFETY: the caller's promise.
        unsafe { (at.get().id, Queues::attached_to(at)) }
    }

    /// The oldest finished request.
    #[inline]
    pub(super) fn ready(&self) -> Option<ReadyRef> {
        self.ready.first().map(ReadyRef)
    }

    /// Whether [`Self::drop_unused_regions`] has work.
    #[inline]
    pub(super) fn has_unused_regions(&self) -> bool {
        self.deferred.has_mail()
    }

    /// Drops the regions whose last request ended just as their last handle did.
    #[inline]
    pub(super) fn drop_unused_regions(&mut self) {
        self.deferred.check_mail();
    }
}

/// The most SGEs that a queue's sends can have at once.
fn sges(limits: &Limits) -> usize {
    limits.caps.map_or(0, |caps| caps.send_depth as usize * caps.send_sge as usize)
}
