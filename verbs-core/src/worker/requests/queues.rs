//! A worker's work queues, by id.
//!
//! **Invariant.** An entry neither moves nor is freed before the table is, so a slot can point to its
//! queue for ever. The queues that have staged sends, and only they, are on the staged list.

use std::mem::offset_of;
use std::ptr::{self, NonNull};

use super::lists::SlotList;
use super::slab::SlotRef;
use super::work_queue::{QueueRef, SendPlace, WorkQueue};
use crate::arena::Arena;
use crate::error::Result;
use crate::provider::prefetch;
use crate::worker::id::Id;
use crate::worker::limits::Limits;

/// A work queue, and what the table's owner keeps with it.
#[repr(C, align(64))]
struct Entry<A> {
    queue: WorkQueue,
    /// `None` while the entry is vacant.
    attached: Option<A>,
}

/// Addresses that are prefetched when a request turns to a queue, and are never followed.
pub type Hot = [*const (); 4];

pub(super) struct Queues<A> {
    /// Each entry, which only `drop` removes from the arena, and what its back end will touch.
    entries: Vec<(NonNull<Entry<A>>, Hot)>,
    arena: Arena<Entry<A>>,
    vacant: Vec<usize>,
    /// The first queue that has staged sends.
    staged: Option<QueueRef>,
    /// Where the latest request went, as the next one often does.
    recent: QueueRef,
}

impl<A> Queues<A> {
    pub(super) fn new() -> Self {
        let mut arena = Arena::default();
        let first = Self::new_entry(&mut arena);
        let recent = QueueRef(first.0.cast());
        Self { entries: vec![first], arena, vacant: vec![0], staged: None, recent }
    }

    fn new_entry(arena: &mut Arena<Entry<A>>) -> (NonNull<Entry<A>>, Hot) {
        (arena.insert(Entry { queue: WorkQueue::vacant(), attached: None }), [ptr::null(); 4])
    }

    pub(super) fn insert(&mut self, limits: Limits, attached: A, hot: Hot) -> Result<Id> {
        let id = Id::new(self.vacant.pop().unwrap_or(self.entries.len()))?;
        if id.index() == self.entries.len() {
            self.entries.push(Self::new_entry(&mut self.arena));
        }
        self.entries[id.index()].1 = hot;
        let entry = self.entries[id.index()].0;
        // SAFETY: the table is borrowed, and a vacant entry has no requests.
        unsafe {
            QueueRef(entry.cast()).reset(id, limits);
            (*entry.as_ptr()).attached = Some(attached);
        }
        Ok(id)
    }

    /// # Safety
    /// The queue is this table's, is not vacant, and has no requests.
    pub(super) unsafe fn remove(&mut self, at: QueueRef) -> Option<A> {
        // SAFETY: the caller's promise.
        unsafe {
            self.vacant.push(at.get().id.index());
            at.reset(Id::NONE, Limits::default());
            (*at.0.cast::<Entry<A>>().as_ptr()).attached.take()
        }
    }

    #[inline]
    pub(super) fn find(&self, id: Id) -> Option<QueueRef> {
        let at = QueueRef(self.entries.get(id.index())?.0.cast());
        // SAFETY: the table is borrowed.
        (unsafe { at.get() }.id == id).then_some(at)
    }

    /// [`Self::find`], for a request. [`Id::NONE`] may find a vacant entry, which takes none.
    #[inline(always)]
    pub(super) fn find_for_request(&mut self, id: Id) -> Option<QueueRef> {
        let mut at = self.recent;
        // SAFETY: the table is borrowed.
        if unsafe { at.get() }.id != id {
            // With thousands of queues none of this is in the cache, and now the misses overlap.
            let (entry, hot) = *self.entries.get(id.index())?;
            let lines = [offset_of!(WorkQueue, limits), offset_of!(Entry<A>, attached)];
            lines.into_iter().for_each(|offset| prefetch(entry.as_ptr().wrapping_byte_add(offset)));
            hot.into_iter().for_each(prefetch);
            at = self.find(id)?;
            self.recent = at;
        }
        Some(at)
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = Id> {
        // SAFETY: the table is borrowed.
        let all = self.entries.iter().map(|entry| unsafe { entry.0.as_ref() }.queue.id);
        all.filter(|&id| id != Id::NONE)
    }

    /// # Safety
    /// The queue is this table's, and is not vacant.
    #[inline]
    pub(super) unsafe fn attached(&self, at: QueueRef) -> &A {
        // SAFETY: the caller's promise.
        unsafe { Self::attached_to(at) }
    }

    /// [`Self::attached`], for a caller that has only the reference.
    ///
    /// # Safety
    /// As for that, and the table is borrowed for `'t`.
    #[inline(always)]
    pub(super) unsafe fn attached_to<'t>(at: QueueRef) -> &'t A {
        // SAFETY: the caller's promise. A work queue is the first field of its entry.
        unsafe { (*at.0.cast::<Entry<A>>().as_ptr()).attached.as_ref().unwrap_unchecked() }
    }

    pub(super) fn attached_mut(&mut self, id: Id) -> Option<&mut A> {
        let entry = self.find(id)?.0.cast::<Entry<A>>();
        // SAFETY: the table is borrowed exclusively.
        unsafe { (*entry.as_ptr()).attached.as_mut() }
    }

    /// # Safety
    /// The queue is this table's, and as for [`QueueRef::stage`].
    #[inline(always)]
    pub(super) unsafe fn stage(&mut self, at: QueueRef, place: SendPlace, slot: SlotRef) {
        // SAFETY: the caller's promise.
        unsafe {
            if at.stage(place, slot) {
                at.get_mut().next_staged = self.staged.replace(at);
            }
        }
    }

    /// The queue whose sends are to be posted next.
    #[inline]
    pub(super) fn next_staged(&self) -> Option<QueueRef> {
        self.staged
    }

    /// # Safety
    /// `at` is what [`Self::next_staged`] returns.
    #[inline(always)]
    pub(super) unsafe fn commit(&mut self, at: QueueRef) -> SlotList {
        debug_assert_eq!(self.staged, Some(at));
        // SAFETY: the caller's promise, so the queue has staged sends.
        unsafe {
            self.staged = at.get().next_staged;
            at.commit()
        }
    }
}

impl<A> Drop for Queues<A> {
    fn drop(&mut self) {
        for (entry, _) in self.entries.drain(..) {
            // SAFETY: the entry is the arena's, and nothing follows a pointer to it from now on.
            drop(unsafe { self.arena.remove(entry) });
        }
    }
}
