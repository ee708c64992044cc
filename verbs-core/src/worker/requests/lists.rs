//! The lists that slots are on.
//!
//! **Invariant.** A slot is on at most one list: the free list, one of its queue's, or the ready list.

use std::ptr::{self};

use super::slab::{Links, SlotRef, State};
use crate::provider::cold;

/// Consecutive slots of a list, oldest first. The last one's `next` is a leftover.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlotList {
    pub(super) first: SlotRef,
    pub(super) last: SlotRef,
}

impl SlotList {
    #[inline]
    pub(super) fn of(slot: SlotRef) -> Self {
        Self { first: slot, last: slot }
    }

    /// What follows the first slot.
    ///
    /// # Safety
    /// The slots are still linked, and their table is borrowed.
    #[inline]
    pub(super) unsafe fn rest(self) -> Option<Self> {
        // SAFETY: the caller's promise. Each slot but the last is linked to the next.
        let next = || unsafe { self.first.next() };
        (self.first != self.last).then(|| Self { first: next(), ..self })
    }

    /// Each slot, in order. A slot may be unlinked once it has been returned.
    ///
    /// # Safety
    /// As for [`Self::rest`], while the result is in use.
    pub(super) unsafe fn iter(list: Option<Self>) -> impl Iterator<Item = SlotRef> {
        // SAFETY: the caller's promise. `successors` finds the next slot before it returns one.
        std::iter::successors(list, |list| unsafe { list.rest() }).map(|list| list.first)
    }

    /// [`Slot::transition`](super::slab::Slot::transition) for each slot.
    ///
    /// # Safety
    /// As for [`Self::rest`], and the borrow is exclusive.
    #[inline]
    pub(super) unsafe fn transition(self, from: State, to: State) {
        let checked = Some(self).filter(|_| cfg!(debug_assertions));
        // SAFETY: the caller's promise.
        unsafe { Self::iter(checked).for_each(|slot| slot.get_mut().transition(from, to)) }
    }
}

/// One of a queue's lists: a ring of slots, which is closed by the links that this points to. Its
/// functions need the queue's table borrowed exclusively. The first call on a list must be `clear`.
#[derive(Clone, Copy)]
pub(super) struct List(pub(super) *mut Links);

impl List {
    /// # Safety
    /// See the type.
    #[inline]
    pub(super) unsafe fn clear(self) {
        // SAFETY: the caller's promise.
        unsafe { self.0.write(Links { next: self.0, previous: self.0 }) }
    }

    /// Adds a slot, and leaves the ring open after it. Until that is [closed](Self::close) or another
    /// slot is added, the slot must not be taken off.
    ///
    /// # Safety
    /// `slot` is on no list.
    #[inline]
    pub(super) unsafe fn push(self, slot: SlotRef) {
        // SAFETY: the caller's promise, and a ring's links are live.
        unsafe {
            let previous = ptr::replace(&raw mut (*self.0).previous, slot.links());
            ((*previous).next, (*slot.links()).previous) = (slot.links(), previous);
        }
    }

    /// # Safety
    /// `last` is the list's last slot.
    #[inline]
    pub(super) unsafe fn close(self, last: SlotRef) {
        // SAFETY: the caller's promise.
        unsafe { (*last.links()).next = self.0 }
    }

    /// # Safety
    /// The slot is on a queue's list.
    #[inline]
    pub(super) unsafe fn remove(slot: SlotRef) {
        // SAFETY: the caller's promise, and a ring's links are live.
        unsafe {
            let Links { next, previous } = *slot.links();
            ((*previous).next, (*next).previous) = (next, previous);
        }
    }

    /// Takes off the slots up to `last`.
    ///
    /// # Safety
    /// `last` is on the list.
    #[inline]
    pub(super) unsafe fn cut(self, last: SlotRef) -> SlotList {
        // SAFETY: the caller's promise, so the list is not empty.
        unsafe {
            let (first, next) = ((*self.0).next, (*last.links()).next);
            ((*self.0).next, (*next).previous) = (next, self.0);
            SlotList { first: SlotRef::with_links(first).unwrap_unchecked(), last }
        }
    }

    /// # Safety
    /// See the type.
    #[inline]
    pub(super) unsafe fn all(self) -> Option<SlotList> {
        // SAFETY: the caller's promise.
        let Links { next, previous } = unsafe { *self.0 };
        let (first, last) = (SlotRef::with_links(next)?, SlotRef::with_links(previous)?);
        (next != self.0).then_some(SlotList { first, last })
    }
}

/// The finished requests, in the order of their reports. The last one's `next` is null.
#[derive(Default)]
pub(super) struct Ready {
    first: Option<SlotRef>,
    /// A leftover while the list is empty.
    last: Option<SlotRef>,
}

impl Ready {
    #[inline]
    pub(super) fn first(&self) -> Option<SlotRef> {
        self.first
    }

    /// # Safety
    /// The slots are finished and on no list, and their table is borrowed exclusively.
    #[inline(always)]
    pub(super) unsafe fn append(&mut self, slots: SlotList) {
        // SAFETY: the caller's promise. A list that has a first slot has a last.
        unsafe {
            if self.first.is_none() {
                cold();
                self.first = Some(self.start_with(slots));
                return;
            }
            (*self.last.unwrap_unchecked().links()).next = slots.first.links();
            (*slots.last.links()).next = ptr::null_mut();
        }
        self.last = Some(slots.last);
    }

    /// [`Self::append`] to an empty list, which returns the first slot instead of keeping it.
    ///
    /// # Safety
    /// As for that, and the result goes to [`Self::remove_first`] before the list is used again.
    #[inline(always)]
    pub(super) unsafe fn start_with(&mut self, slots: SlotList) -> SlotRef {
        debug_assert!(self.first.is_none());
        // SAFETY: the caller's promise.
        unsafe { (*slots.last.links()).next = ptr::null_mut() };
        self.last = Some(slots.last);
        slots.first
    }

    /// # Safety
    /// `first` is the first slot.
    #[inline(always)]
    pub(super) unsafe fn remove_first(&mut self, first: SlotRef) {
        debug_assert!(self.first.is_none_or(|kept| kept == first));
        // SAFETY: the caller's promise.
        self.first = SlotRef::with_links(unsafe { first.get() }.links.next);
    }

    /// Undoes [`Self::remove_first`].
    ///
    /// # Safety
    /// That was the latest change of the list, and the slot is on no other.
    pub(super) unsafe fn restore_first(&mut self, first: SlotRef) {
        let next = self.first.replace(first).map_or(ptr::null_mut(), SlotRef::links);
        // SAFETY: the caller's promise.
        unsafe { (*first.links()).next = next };
    }
}
