//! A work queue: its lists of requests, and the count of its room.
//!
//! **Invariant.** A queue's lists are in posting order, and have every request of the queue that has not
//! finished. A queue's room is counted here and nowhere else.

use std::mem::{ManuallyDrop, offset_of};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::lists::{List, SlotList};
use super::ring::Ring;
use super::room::Reservation;
use super::send_request::PeerAddress;
use super::slab::{Links, SlotRef, State};
use super::transfers::Feed;
use super::uses::PeerRef;
use crate::worker::id::Id;
use crate::worker::limits::Limits;

/// It is added to a queue's count of sends while that has a feed, which makes the queue look full.
const FEEDING: u64 = 1 << 62;

/// The place of a queue's next send.
pub(super) struct SendPlace {
    sequence: u64,
}

/// The table's account of one queue pair or SRQ.
#[repr(C)]
pub(in crate::worker) struct WorkQueue {
    /// The posted sends, and after them the staged ones. The ring is open while there are any of those.
    sends: Links,
    /// The first send that is staged.
    staged: Option<SlotRef>,
    /// The next queue that has staged sends.
    pub(super) next_staged: Option<QueueRef>,
    /// [`Id::NONE`] while it is vacant.
    pub(super) id: Id,
    /// A count of the WQEs that were accepted, and its value when the queue is full. They never
    /// wrap, and go on from one queue to the next in this place, so that every send of an earlier
    /// queue counts as completed.
    head: u64,
    limit: u64,
    send_depth: u64,
    receives: Links,
    recv_room: u32,
    recv_depth: u32,
    pub(super) limits: Limits,
    /// Where requests go that name no peer, on a transport that is not connected.
    pub(super) own_address: *const PeerAddress,
    /// The device may use these two until the queue is known to be destroyed.
    pub(super) own_peer: ManuallyDrop<Option<PeerRef>>,
    pub(super) ring: ManuallyDrop<Option<Arc<Ring>>>,
    /// The requests of pages that are not finished.
    transfers: Links,
    /// The last of them, while it has pages left to post.
    feed: Option<Feed>,
    pub(super) reservation: Reservation,
}

impl WorkQueue {
    pub(super) fn vacant() -> Self {
        Self {
            sends: Links::NONE,
            staged: None,
            next_staged: None,
            id: Id::NONE,
            head: 0,
            limit: 0,
            send_depth: 0,
            receives: Links::NONE,
            recv_room: 0,
            recv_depth: 0,
            limits: Limits::default(),
            own_address: const { &PeerAddress::NONE },
            own_peer: ManuallyDrop::new(None),
            ring: ManuallyDrop::new(None),
            transfers: Links::NONE,
            feed: None,
            reservation: Reservation::default(),
        }
    }

    #[inline]
    pub(in crate::worker) fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(in crate::worker) fn has_own_peer(&self) -> bool {
        self.own_peer.is_some()
    }

    #[inline]
    pub(in crate::worker) fn has_send_room(&self) -> bool {
        self.head < self.limit
    }

    /// The places that are free, for the feed if there is one.
    #[inline]
    pub(in crate::worker) fn send_room(&self) -> usize {
        (self.limit - self.head % FEEDING) as usize
    }

    #[inline]
    pub(super) fn feed(&self) -> Option<&Feed> {
        self.feed.as_ref()
    }

    #[inline]
    pub(super) fn feed_mut(&mut self) -> Option<&mut Feed> {
        self.feed.as_mut()
    }

    /// `None` if the send queue is full.
    #[inline]
    pub(super) fn next_send(&self) -> Option<SendPlace> {
        self.has_send_room().then(|| SendPlace { sequence: self.head + 1 })
    }

    #[inline]
    pub(super) fn has_recv_room(&self) -> bool {
        self.recv_room != 0
    }

    /// How many more receives it can have.
    pub(in crate::worker) fn recv_places(&self) -> usize {
        self.recv_room as usize
    }

    /// WQEs of sends and pages that are staged or have had no completion.
    pub(in crate::worker) fn sends_outstanding(&self) -> usize {
        self.send_depth as usize - self.send_room()
    }

    pub(in crate::worker) fn recvs_outstanding(&self) -> usize {
        // SAFETY: the ring's table is borrowed.
        let in_ring = self.ring.as_ref().map_or(0, |ring| unsafe { &*ring.state.get() }.posted());
        (self.recv_depth - self.recv_room + in_ring) as usize
    }

    /// Sends and receives together.
    pub(in crate::worker) fn outstanding(&self) -> usize {
        self.sends_outstanding() + self.recvs_outstanding()
    }

    /// Whether it has neither requests nor a ring.
    pub(super) fn is_idle(&self) -> bool {
        let has_transfers = !ptr::eq(self.transfers.next, &self.transfers);
        self.outstanding() == 0 && !has_transfers && self.ring.is_none()
    }

    /// The most requests that it can have at once.
    pub(super) fn depth(&self) -> usize {
        self.send_depth as usize + self.recv_depth as usize
    }

    /// Changes how many receives it can have, though not to fewer than it has.
    pub(super) fn set_recv_depth(&mut self, depth: u32) {
        let outstanding = self.recv_depth - self.recv_room;
        self.recv_depth = depth.max(outstanding);
        self.recv_room = self.recv_depth - outstanding;
    }
}

/// Points to a work queue, which may be vacant or be another queue by now.
///
/// All its `unsafe` methods need the queue's table borrowed exclusively, with no reference to the
/// queue or to one of its slots in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::worker) struct QueueRef(pub(super) NonNull<WorkQueue>);

impl QueueRef {
    /// The queue that `slot` was posted to.
    ///
    /// # Safety
    /// The slot has had a request.
    #[inline]
    pub(super) unsafe fn of(slot: SlotRef) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { slot.get() }.queue.cast())
    }

    /// # Safety
    /// The queue's table is borrowed for `'a`, and the queue is not changed meanwhile.
    #[inline]
    pub(super) unsafe fn get<'a>(self) -> &'a WorkQueue {
        // SAFETY: the caller's promise, and queues live as long as their table.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// Nothing else reaches the queue while the result is in use.
    #[inline]
    pub(super) unsafe fn get_mut<'a>(mut self) -> &'a mut WorkQueue {
        // SAFETY: the caller's promise, and queues live as long as their table.
        unsafe { self.0.as_mut() }
    }

    #[inline]
    fn sends(self) -> List {
        List(self.0.as_ptr().wrapping_byte_add(offset_of!(WorkQueue, sends)).cast())
    }

    #[inline]
    fn receives(self) -> List {
        List(self.0.as_ptr().wrapping_byte_add(offset_of!(WorkQueue, receives)).cast())
    }

    #[inline]
    fn transfers(self) -> List {
        List(self.0.as_ptr().wrapping_byte_add(offset_of!(WorkQueue, transfers)).cast())
    }

    /// Puts another queue in this place.
    ///
    /// # Safety
    /// The one that is there has no requests.
    pub(super) unsafe fn reset(self, id: Id, limits: Limits) {
        // SAFETY: the caller's promise.
        unsafe {
            let (head, send_depth) = (self.get().head, limits.send_depth().into());
            *self.get_mut() = WorkQueue {
                id,
                head,
                limit: head + send_depth,
                send_depth,
                recv_room: limits.recv_depth,
                recv_depth: limits.recv_depth,
                limits,
                ..WorkQueue::vacant()
            };
            self.sends().clear();
            self.receives().clear();
            self.transfers().clear();
        }
    }

    /// Adds a send as staged, and returns whether it is the queue's only staged one.
    ///
    /// # Safety
    /// The place is this queue's next, and `slot` has just been taken.
    #[inline(always)]
    pub(super) unsafe fn stage(self, SendPlace { sequence }: SendPlace, slot: SlotRef) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let (queue, new) = (self.get_mut(), slot.get_mut());
            (queue.head, new.queue, new.sequence) = (sequence, self.0.cast(), sequence);
            let is_first = queue.staged.is_none();
            if is_first {
                queue.staged = Some(slot);
            }
            self.sends().push(slot);
            is_first
        }
    }

    /// Counts the staged sends as posted, and returns them.
    ///
    /// # Safety
    /// The queue has some.
    #[inline(always)]
    pub(super) unsafe fn commit(self) -> SlotList {
        // SAFETY: the caller's promise, so the list ends in a slot.
        unsafe {
            let first = self.get_mut().staged.take().unwrap_unchecked();
            let staged = SlotList {
                first,
                last: SlotRef::with_links(self.get().sends.previous).unwrap_unchecked(),
            };
            self.sends().close(staged.last);
            staged.transition(State::Staged, State::Posted);
            staged
        }
    }

    /// Finishes a send of an ordered queue and all before it, unless it is finished already.
    ///
    /// # Safety
    /// `slot` is or was a posted send of this queue or of an earlier one in its place, and no send of
    /// this queue was ever finished [alone](Self::finish_send).
    #[inline(always)]
    pub(super) unsafe fn finish_sends_up_to(self, slot: SlotRef) -> Option<SlotList> {
        // SAFETY: the caller's promise. The list has every send after the latest that finished.
        unsafe {
            let queue = self.get_mut();
            let limit = slot.get().sequence + queue.send_depth;
            if limit <= queue.limit {
                return None;
            }
            queue.limit = limit;
            let finished = self.sends().cut(slot);
            finished.transition(State::Posted, State::Finished);
            Some(finished)
        }
    }

    /// # Safety
    /// `slot` is a posted send of this queue, whose sends are only ever finished one by one.
    #[inline(always)]
    pub(super) unsafe fn finish_send(self, slot: SlotRef) {
        // SAFETY: the caller's promise.
        unsafe {
            slot.get_mut().transition(State::Posted, State::Finished);
            self.get_mut().limit += 1;
            List::remove(slot);
        }
    }

    /// Adds a request of pages, and refuses other sends until [`Self::end_feed`].
    ///
    /// # Safety
    /// The queue has room and nothing staged, and `slot` has just been taken.
    #[inline]
    pub(super) unsafe fn start_feed(self, slot: SlotRef, feed: Feed) {
        // SAFETY: the caller's promise.
        unsafe {
            let (queue, new) = (self.get_mut(), slot.get_mut());
            (new.queue, new.sequence) = (self.0.cast(), queue.head);
            (queue.head, queue.feed) = (queue.head + FEEDING, Some(feed));
            self.transfers().push(slot);
            self.transfers().close(slot);
        }
    }

    /// # Safety
    /// The feed, if there is one, posts no more.
    #[inline]
    pub(super) unsafe fn end_feed(self) {
        // SAFETY: see the type.
        let queue = unsafe { self.get_mut() };
        (queue.head, queue.feed) = (queue.head % FEEDING, None);
    }

    /// # Safety
    /// The queue has room for that many pages of its feed.
    #[inline]
    pub(super) unsafe fn add_pages(self, count: u32) {
        // SAFETY: see the type.
        unsafe { self.get_mut() }.head += u64::from(count);
    }

    /// # Safety
    /// That many pages have landed, on a queue whose sends are only ever finished one by one.
    #[inline]
    pub(super) unsafe fn free_places(self, count: u32) {
        // SAFETY: see the type.
        unsafe { self.get_mut() }.limit += u64::from(count);
    }

    /// # Safety
    /// The queue is ordered, the page with that sequence number has landed, and the sends before its
    /// request are finished.
    #[inline]
    pub(super) unsafe fn free_places_up_to(self, sequence: u64) {
        // SAFETY: see the type.
        let queue = unsafe { self.get_mut() };
        queue.limit = queue.limit.max(sequence + queue.send_depth);
    }

    /// # Safety
    /// `slot` is a request of pages of this queue, and has none in flight or left to post.
    #[inline]
    pub(super) unsafe fn finish_transfer(self, slot: SlotRef) {
        // SAFETY: the caller's promise.
        unsafe {
            slot.get_mut().transition(State::Posted, State::Finished);
            List::remove(slot);
        }
    }

    /// # Safety
    /// The queue has room for a receive, and `slot` has just been taken.
    #[inline(always)]
    pub(super) unsafe fn add_recv(self, slot: SlotRef) {
        // SAFETY: the caller's promise.
        unsafe {
            self.get_mut().recv_room -= 1;
            slot.get_mut().queue = self.0.cast();
            self.receives().push(slot);
            self.receives().close(slot);
        }
    }

    /// # Safety
    /// `slot` is on this queue's list of receives.
    #[inline(always)]
    pub(super) unsafe fn remove_recv(self, slot: SlotRef) {
        // SAFETY: the caller's promise.
        unsafe {
            self.get_mut().recv_room += 1;
            List::remove(slot);
        }
    }

    /// # Safety
    /// The queue is not vacant. A shared borrow of the table is enough.
    pub(super) unsafe fn all_recvs(self) -> Option<SlotList> {
        // SAFETY: the caller's promise.
        unsafe { self.receives().all() }
    }

    /// Takes all the sends, the requests of pages and the receives off the queue. They are still posted.
    ///
    /// # Safety
    /// The queue is not vacant, and has nothing staged.
    pub(super) unsafe fn take_all(self) -> [Option<SlotList>; 3] {
        // SAFETY: the caller's promise.
        unsafe {
            self.end_feed();
            let queue = self.get_mut();
            (queue.limit, queue.recv_room) = (queue.head + queue.send_depth, queue.recv_depth);
            [self.sends(), self.transfers(), self.receives()].map(|list| {
                let all = list.all();
                list.clear();
                all
            })
        }
    }
}
