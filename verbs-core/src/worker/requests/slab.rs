//! Slots: one for each request that a worker has accepted and not yet reported.
//!
//! **Invariant.** Slots never move. A slot holds buffers exactly while it is not free. A `wr_id`
//! names one use of one slot. There are at most as many slots as the CQ has entries, and each
//! completion that is to come has a slot, in use or reserved, which is why the worker's own requests
//! cannot overrun it.

use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};

use super::send_request::PeerAddress;
use super::transfers::Progress;
use super::uses::PeerRef;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Bufs, UseRef};
use crate::provider::cold;
use crate::qp::Sge;
use crate::sys::ibv_recv_wr;
use crate::worker::id::Id;
use crate::worker::outcome::{Flags, Head, Notes, Outcome};
use crate::worker::recv_marker::swap_start;

// Marks in the index of a `wr_id`, which put it beyond every slab.
/// The id is of a page that is not signalled. Without the mark it is that of the page's request.
pub(super) const UNSIGNALLED_PAGE: u64 = 1 << 30;
/// The id is of a ring's receive.
pub(super) const RING_RECEIVE: u64 = 1 << 31;

/// Whether a `wr_id` can only be that of a ring's receive.
#[inline(always)]
pub(in crate::worker) fn is_of_ring(wr_id: u64) -> bool {
    wr_id & RING_RECEIVE != 0
}

/// Where a request is in its life. Only debug builds keep it, and they assert each transition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// On the free list.
    Free,
    /// On its queue's list of sends. No back end has seen it.
    Staged,
    /// On one of its queue's lists. The device may be using its memory.
    Posted,
    /// On the ready list, or on its way there. The device is done with it, or its memory is leaked.
    Finished,
}

/// A place in a ring of slots: a slot's own links, or those that stand for a queue's list.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Links {
    pub(super) next: *mut Links,
    /// The free list and the ready list do without it, and end in null.
    pub(super) previous: *mut Links,
}

impl Links {
    pub(super) const NONE: Self = Self { next: ptr::null_mut(), previous: ptr::null_mut() };
}

/// One request. A field that the request has no use for holds leftovers.
#[repr(C, align(64))]
pub(super) struct Slot {
    /// It is first, so a pointer to it is a pointer to the slot.
    pub(super) links: Links,
    /// Its `wr_id`: its index, and in the upper half a count of its uses, so that an old completion
    /// matches nothing. It is only ever stored whole: a load of it would wait for a store of one half to
    /// reach the cache, behind every earlier store that misses.
    id: u64,
    pub(super) tag: u64,
    /// The queue that it was posted to. For a finished receive of an SRQ, the QP that took it.
    pub(super) owner: Id,
    pub(super) head: Head,
    /// The `WorkQueue` that it was posted to.
    pub(super) queue: NonNull<()>,
    /// For a send, its queue's count of sends just after it was posted. For pages, that count before the
    /// first. For a parked receive, the table's count of those.
    pub(super) sequence: u64,
    bufs: MaybeUninit<Bufs>,
    /// The one SGE, or else an address in the staging area, the total length, and a list's count.
    pub(super) sge: Sge,
    /// For a receive, where its scatter list is, if it has one.
    pub(super) remote_address: u64,
    pub(super) rkey: u32,
    /// Its references to regions and to its peer. The slot holds the first two while its flags say so, and
    /// the others while they are set.
    pub(super) more_regions: u32,
    pub(super) regions: [MaybeUninit<UseRef>; 2],
    pub(super) peer: ManuallyDrop<Option<PeerRef>>,
    pub(super) outcome: Outcome,
    /// Those of an atomic. A marked receive keeps the bytes that its marker replaced in the first,
    /// and pages their total length.
    pub(super) operands: [u64; 2],
    pub(super) progress: Progress,
    /// A receive of the one SGE above, ready but for its id. Its list is set when the slot has its place.
    pub(super) recv_wr: ibv_recv_wr,
    #[cfg(debug_assertions)]
    state: State,
}

impl Slot {
    fn new(index: usize) -> Self {
        Self {
            links: Links::NONE,
            id: index as u64,
            tag: 0,
            owner: Id::NONE,
            head: Head::UNUSED,
            rkey: 0,
            queue: NonNull::dangling(),
            sequence: 0,
            bufs: MaybeUninit::uninit(),
            sge: Sge::default(),
            remote_address: 0,
            regions: [const { MaybeUninit::uninit() }; 2],
            more_regions: 0,
            peer: ManuallyDrop::new(None),
            operands: [0; 2],
            progress: Progress::default(),
            recv_wr: ibv_recv_wr { num_sge: 1, ..Default::default() },
            outcome: Outcome::default(),
            #[cfg(debug_assertions)]
            state: State::Free,
        }
    }

    #[inline]
    pub(super) fn index(&self) -> usize {
        self.id as u32 as usize
    }

    #[inline]
    pub(super) fn wr_id(&self) -> u64 {
        self.id
    }

    #[inline]
    fn renew_id(&mut self) {
        self.id = self.id.wrapping_add(1 << 32);
    }

    /// The address of the peer that its request names, for an error.
    pub(super) fn peer_name(&self) -> Option<crate::qp::PeerName> {
        self.peer.as_ref().map(|peer| peer.name)
    }

    /// The peer that its request names, if it does.
    #[inline(always)]
    pub(super) fn named_peer(&self) -> Option<&PeerAddress> {
        self.peer.as_ref().map(|peer| &peer.address)
    }

    /// Sets what kind of request it holds. The compiler would make up to three stores of that.
    #[inline(always)]
    pub(super) fn set_head(&mut self, head: Head) {
        // SAFETY: a head is 8 aligned bytes with no padding.
        unsafe {
            (&raw mut self.head).cast::<u64>().write_volatile(mem::transmute::<Head, u64>(head))
        }
    }

    /// Asserts, in debug builds, that the slot is in the state `from`, and moves it to `to`.
    #[inline]
    #[track_caller]
    #[cfg_attr(not(debug_assertions), expect(unused_variables))]
    pub(super) fn transition(&mut self, from: State, to: State) {
        #[cfg(debug_assertions)]
        assert_eq!(std::mem::replace(&mut self.state, to), from, "a slot was to become {to:?}");
    }

    #[inline]
    pub(super) fn set_len(&mut self, len: u32) {
        self.sge = Sge::new(self.sge.address(), len, self.sge.lkey());
    }

    /// Gives the slot its request's buffers. Any that it had are leaked.
    #[inline]
    pub(super) fn hold(&mut self, bufs: Bufs) {
        self.bufs.write(bufs);
    }

    /// # Safety
    /// The slot is not free, and the device is not using the buffers.
    #[inline]
    pub(super) unsafe fn bufs(&mut self) -> &mut Bufs {
        // SAFETY: the request's post wrote them.
        unsafe { self.bufs.assume_init_mut() }
    }

    /// Puts back what a receive's marker replaced, if it has one.
    ///
    /// # Safety
    /// As for [`Self::bufs`].
    #[inline]
    pub(super) unsafe fn unmark(&mut self) {
        if self.head.notes.contains(Notes::MARKED) {
            // SAFETY: the caller's promise.
            unsafe { self.swap_start(self.operands[0].to_ne_bytes()) };
        }
    }

    /// Puts `bytes` at the start of a receive's memory, as far as it has room, and returns what was there.
    ///
    /// # Safety
    /// As for [`Self::bufs`].
    #[inline(never)]
    pub(super) unsafe fn swap_start(&mut self, bytes: [u8; 8]) -> [u8; 8] {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(list) = self.scatter() else { return swap_start(self.bufs(), bytes) };
            let old = list.start();
            list.write(0, &bytes);
            old
        }
    }
}

const _: () = assert!(cfg!(debug_assertions) || size_of::<Slot>() == 256);

/// Points to a slot of one [`Slab`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SlotRef(NonNull<Slot>);

impl SlotRef {
    #[inline]
    pub(super) fn links(self) -> *mut Links {
        self.0.as_ptr().cast()
    }

    /// The slot that has these links, or `None` for null. Using it is sound only if a slot has them.
    #[inline]
    pub(super) fn with_links(links: *mut Links) -> Option<Self> {
        NonNull::new(links.cast()).map(Self)
    }

    /// The next slot of its list.
    ///
    /// # Safety
    /// There is one, and the table is borrowed.
    #[inline]
    pub(super) unsafe fn next(self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::with_links(self.get().links.next).unwrap_unchecked() }
    }

    /// # Safety
    /// The slot's table is borrowed for `'a`, and the slot is not changed meanwhile.
    #[inline]
    pub(super) unsafe fn get<'a>(self) -> &'a Slot {
        // SAFETY: the caller's promise, and slots never move.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// The slot's table is borrowed exclusively, and nothing else reaches the slot, for as long as
    /// the result is in use.
    #[inline]
    pub(super) unsafe fn get_mut<'a>(mut self) -> &'a mut Slot {
        // SAFETY: the caller's promise, and slots never move.
        unsafe { self.0.as_mut() }
    }
}

/// The slots of one worker. No slice of them is ever formed, so pointers to them stay valid.
pub(super) struct Slab {
    /// Its capacity is set once. Slot 0 is unused, so that the `wr_id` 0 matches nothing.
    all: Vec<Slot>,
    limit: usize,
    free: *mut Links,
    /// Free slots that are set aside, and how many there are. `reserved` of them stand for CQ entries of
    /// pages and rings. The others stay until they are recalled, so that reserving is mostly arithmetic.
    aside: *mut Links,
    aside_count: usize,
    reserved: usize,
}

impl Slab {
    /// Reserves address space for `limit` slots. Memory is touched only by [`Self::grow_to`].
    pub(super) fn new(limit: u32) -> Result<Self> {
        let (mut all, limit) = (Vec::new(), (limit as usize).min(UNSIGNALLED_PAGE as usize - 1));
        all.try_reserve_exact(limit + 1).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("no memory to track {limit} requests"))
        })?;
        // Slot 0 gets an id that does not lead to it.
        all.push(Slot::new(1));
        let (free, aside) = (ptr::null_mut(), ptr::null_mut());
        Ok(Self { all, limit, free, aside, aside_count: 0, reserved: 0 })
    }

    #[inline]
    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    pub(super) fn len(&self) -> usize {
        self.all.len() - 1
    }

    /// Makes sure that there are `count` slots, or the limit.
    pub(super) fn grow_to(&mut self, count: usize) {
        for index in self.all.len()..=count.min(self.limit) {
            self.all
                .push(Slot { links: Links { next: self.free, ..Links::NONE }, ..Slot::new(index) });
            let slot = self.all.as_mut_ptr().wrapping_add(index);
            // SAFETY: the slot has just been added.
            unsafe { (*slot).recv_wr.sg_list = (&raw mut (*slot).sge).cast() };
            self.free = slot.cast();
        }
    }

    /// The slot whose latest request has this id.
    #[inline]
    pub(super) fn find(&mut self, wr_id: u64) -> Option<SlotRef> {
        let index = wr_id as u32 as usize;
        if index >= self.all.len() {
            return None;
        }
        // SAFETY: the index is within the vector, whose pointer is not null, and the slab is borrowed.
        unsafe {
            let at = SlotRef(NonNull::new_unchecked(self.all.as_mut_ptr().add(index)));
            if at.get().wr_id() != wr_id {
                cold();
                return None;
            }
            Some(at)
        }
    }

    /// Whether [`Self::take`] succeeds, at least after a [recall](Self::recall).
    #[inline]
    pub(super) fn has_free(&self) -> bool {
        !self.free.is_null() || self.aside_count > self.reserved
    }

    /// How many more times it would succeed, counted up to `most`. The free list has no count, which would
    /// cost each request two instructions.
    pub(super) fn count_free(&self, most: usize) -> usize {
        let aside = most.min(self.aside_count - self.reserved);
        // SAFETY: the slab is borrowed, and the free list ends in null.
        let next = |slot: &SlotRef| SlotRef::with_links(unsafe { slot.get() }.links.next);
        aside
            + std::iter::successors(SlotRef::with_links(self.free), next).take(most - aside).count()
    }

    /// Reserves up to `wanted` CQ entries, and returns how many.
    #[inline]
    pub(super) fn reserve(&mut self, wanted: usize) -> usize {
        while self.aside_count < self.reserved + wanted && !self.free.is_null() {
            // SAFETY: the slab is borrowed, and the list is not empty.
            unsafe { move_first(&mut self.free, &mut self.aside) };
            self.aside_count += 1;
        }
        let granted = wanted.min(self.aside_count - self.reserved);
        self.reserved += granted;
        granted
    }

    /// Gives back CQ entries that were reserved, and whose completions have come or never will.
    #[inline]
    pub(super) fn unreserve(&mut self, count: usize) {
        self.reserved -= count;
    }

    /// If no slot is free, frees those that are set aside and not reserved.
    #[inline]
    pub(super) fn recall(&mut self) {
        if self.free.is_null() {
            for _ in self.reserved..mem::replace(&mut self.aside_count, self.reserved) {
                // SAFETY: the slab is borrowed, and the list has as many slots as were counted.
                unsafe { move_first(&mut self.aside, &mut self.free) };
            }
        }
    }

    /// Takes a free slot for a new request, which gets a new `wr_id`. The caller gives it its buffers.
    #[inline]
    pub(super) fn take(&mut self, state: State) -> Option<SlotRef> {
        let at = SlotRef::with_links(self.free)?;
        // SAFETY: the slab is borrowed, and nothing reaches a free slot.
        let slot = unsafe { at.get_mut() };
        slot.transition(State::Free, state);
        slot.renew_id();
        self.free = slot.links.next;
        Some(at)
    }

    /// Frees a slot, and returns its buffers.
    ///
    /// # Safety
    /// The slot is finished, and is on no list. It is this slab's, or else is discarded at once.
    #[inline]
    pub(super) unsafe fn release(&mut self, at: SlotRef) -> ManuallyDrop<Bufs> {
        // SAFETY: the caller's promise. The next use of the buffers' field is the next post.
        unsafe {
            let slot = at.get_mut();
            slot.transition(State::Finished, State::Free);
            slot.links.next = mem::replace(&mut self.free, at.links());
            ManuallyDrop::new(slot.bufs.assume_init_read())
        }
    }

    /// Undoes [`Self::release`].
    ///
    /// # Safety
    /// That was the latest change of the slab, and its result is not used.
    pub(super) unsafe fn restore(&mut self, at: SlotRef) {
        // SAFETY: the caller's promise.
        let slot = unsafe { at.get_mut() };
        slot.transition(State::Free, State::Finished);
        self.free = slot.links.next;
    }

    /// Moves a posted receive to a slot of its own outside the slab, and frees the one that it had.
    ///
    /// # Safety
    /// The slot is this slab's, is a posted receive, and is on no list.
    pub(super) unsafe fn park(&mut self, at: SlotRef) -> SlotRef {
        // SAFETY: the caller's promise. The copy owns the buffers and the scatter list, and a receive holds nothing else.
        unsafe {
            let mut parked = Box::new(at.0.read());
            parked.head.flags |= Flags::PARKED;
            let old = at.get_mut();
            old.transition(State::Posted, State::Free);
            // A completion of the receive must not lead here any more.
            old.renew_id();
            (old.head, old.links.next) = (Head::UNUSED, mem::replace(&mut self.free, at.links()));
            SlotRef(NonNull::from(Box::leak(parked)))
        }
    }

    /// Takes a parked slot that has just been released off the free list, and frees its memory.
    ///
    /// # Safety
    /// The release was the latest change of the slab, and the slot is not used again.
    #[cold]
    pub(super) unsafe fn discard_parked(&mut self, at: SlotRef) {
        // SAFETY: the caller's promise, and `park` leaked this box. A slot does not drop its buffers.
        self.free = unsafe { Box::from_raw(at.0.as_ptr()) }.links.next;
    }
}

/// Moves a slot from the start of one list to the start of another.
///
/// # Safety
/// The first list is not empty, and its slab is borrowed exclusively.
#[inline]
unsafe fn move_first(from: &mut *mut Links, to: &mut *mut Links) {
    let slot = *from;
    // SAFETY: the caller's promise.
    *from = unsafe { ptr::replace(&raw mut (*slot).next, mem::replace(to, slot)) };
}
