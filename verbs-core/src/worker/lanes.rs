//! The table of a worker's lanes. They never move, so that a slot can point to its own.

use std::mem;
use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use super::id::Id;
use super::lane::Lane;
use super::slot::{Run, SlotRef, Slots};
use crate::error::Result;

/// Points to an entry of one [`Lanes`], which may be vacant or have another lane by now. It never
/// leaves the worker that has those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LaneRef(NonNull<Entry>);

// SAFETY: it is an index in all but form: only the `Lanes` that it came from follows it.
unsafe impl Send for LaneRef {}

impl LaneRef {
    fn vacant() -> Self {
        Self(NonNull::from(Box::leak(Box::default())))
    }

    /// # Safety
    /// Its [`Lanes`] are borrowed for `'a`.
    #[inline(always)]
    pub(super) unsafe fn get<'a>(self) -> &'a Lane {
        // SAFETY: the caller's promise.
        unsafe { &(*self.0.as_ptr()).lane }
    }
}

/// A lane, and the list of its sends: those that are staged, after those that an ordered queue has
/// been given and has not completed. The list ends at `tail`, whose content is a leftover.
#[derive(Default)]
#[repr(C)]
struct Entry {
    first: Option<SlotRef>,
    /// Where the next send is linked in: the last slot's `next`, or `first` if there is none. Each is
    /// the first field of its struct. It is null only until the entry has a lane.
    tail: *mut Option<SlotRef>,
    /// The first send that is staged.
    staged: Option<SlotRef>,
    /// The next lane that has staged sends.
    next_staged: Option<LaneRef>,
    /// [`Id::NONE`] while it is vacant.
    id: Id,
    lane: Lane,
}

/// Lanes by [`Id`]. An entry's sequence numbers go on from one lane to the next, so every send of
/// an earlier lane counts as completed.
pub(super) struct Lanes {
    /// Each is a box that only `drop` frees.
    entries: Vec<LaneRef>,
    vacant: Vec<usize>,
    /// The first lane that has staged sends.
    staged: Option<LaneRef>,
    /// Where the latest request went, as the next one often does.
    recent: LaneRef,
}

impl Default for Lanes {
    fn default() -> Self {
        let recent = LaneRef::vacant();
        Self { entries: vec![recent], vacant: vec![0], staged: None, recent }
    }
}

impl Lanes {
    pub(super) fn insert(&mut self, lane: Lane) -> Result<Id> {
        let id = Id::new(self.vacant.pop().unwrap_or(self.entries.len()))?;
        if id.index() == self.entries.len() {
            self.entries.push(LaneRef::vacant());
        }
        self.replace(self.entries[id.index()], id, lane);
        Ok(id)
    }

    /// Removes a lane that has no sends left.
    pub(super) fn remove(&mut self, id: Id) -> Option<Lane> {
        let at = self.find(id)?;
        self.vacant.push(id.index());
        Some(self.replace(at, Id::NONE, Lane::default()))
    }

    fn replace(&mut self, at: LaneRef, id: Id, mut lane: Lane) -> Lane {
        let entry = self.entry_mut(at);
        (lane.head, lane.limit) = (entry.lane.head, entry.lane.head + lane.send_depth);
        let tail = at.0.as_ptr().cast();
        mem::replace(entry, Entry { tail, id, lane, ..Entry::default() }).lane
    }

    /// Adds a send to a lane's list, as staged.
    #[inline(always)]
    pub(super) fn stage(&mut self, at: LaneRef, slot: SlotRef, _borrowed: &mut Slots) {
        let entry = self.entry_mut(at);
        let tail = mem::replace(&mut entry.tail, slot.link());
        if entry.staged.is_none() {
            entry.staged = Some(slot);
            self.entry_mut(at).next_staged = self.staged.replace(at);
        }
        // SAFETY: the link is in this entry or in a slot, and both are borrowed exclusively.
        unsafe { tail.write(Some(slot)) };
    }

    /// The lane whose sends are to be handed over next.
    #[inline(always)]
    pub(super) fn next_staged(&self) -> Option<LaneRef> {
        self.staged
    }

    /// Takes a lane's staged sends. They count as the provider's from here on, whatever it makes of
    /// them.
    ///
    /// # Safety
    /// `at` is what [`Self::next_staged`] returns.
    #[inline(always)]
    pub(super) unsafe fn commit(&mut self, at: LaneRef, ordered: bool) -> Run {
        self.staged = self.entry(at).next_staged;
        let entry = self.entry_mut(at);
        // SAFETY: the lane has staged sends, so its list ends in a slot.
        let run = unsafe {
            Run {
                first: entry.staged.take().unwrap_unchecked(),
                last: SlotRef::of_link(entry.tail),
            }
        };
        if !ordered {
            entry.tail = at.0.as_ptr().cast();
        }
        run
    }

    /// Takes the sends up to `last` off a lane's list.
    ///
    /// # Safety
    /// `last` is on the list, and is not staged.
    #[inline(always)]
    pub(super) unsafe fn cut(&mut self, at: LaneRef, last: SlotRef, slots: &Slots) -> Run {
        let entry = self.entry_mut(at);
        // SAFETY: the list is not empty.
        let first = unsafe { entry.first.unwrap_unchecked() };
        if entry.tail == last.link() {
            entry.tail = at.0.as_ptr().cast();
        } else {
            entry.first = slots[last].next;
        }
        Run { first, last }
    }

    /// Takes all the sends off the list of a lane that has none staged.
    pub(super) fn cut_all(&mut self, at: LaneRef, slots: &Slots) -> Option<Run> {
        let entry = self.entry(at);
        let any = entry.tail != at.0.as_ptr().cast() && entry.staged.is_none();
        let tail = entry.tail;
        // SAFETY: the list ends in that slot.
        any.then(|| unsafe { self.cut(at, SlotRef::of_link(tail), slots) })
    }

    #[inline]
    pub(super) fn find(&self, id: Id) -> Option<LaneRef> {
        self.entries.get(id.index()).copied().filter(|&at| self.id(at) == id)
    }

    /// [`Self::find`], for a request. [`Id::NONE`] may find a vacant entry, which has room for none.
    #[inline(always)]
    pub(super) fn find_for_request(&mut self, id: Id) -> Option<LaneRef> {
        let mut at = self.recent;
        if self.id(at) != id {
            at = self.find(id)?;
            self.recent = at;
        }
        Some(at)
    }

    #[inline]
    pub(super) fn id(&self, at: LaneRef) -> Id {
        self.entry(at).id
    }

    #[inline]
    pub(super) fn get(&self, id: Id) -> Option<&Lane> {
        self.find(id).map(|at| &self[at])
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: Id) -> Option<&mut Lane> {
        self.find(id).map(|at| &mut self[at])
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Id, &Lane)> {
        self.entries.iter().map(|&at| (self.id(at), &self[at])).filter(|(id, _)| *id != Id::NONE)
    }

    #[inline]
    fn entry(&self, at: LaneRef) -> &Entry {
        // SAFETY: the reference came from `entries`, whose boxes live as long as `self`.
        unsafe { at.0.as_ref() }
    }

    #[inline]
    fn entry_mut(&mut self, mut at: LaneRef) -> &mut Entry {
        // SAFETY: as for `entry`, and the borrow is exclusive.
        unsafe { at.0.as_mut() }
    }
}

impl Index<LaneRef> for Lanes {
    type Output = Lane;

    #[inline]
    fn index(&self, at: LaneRef) -> &Lane {
        &self.entry(at).lane
    }
}

impl IndexMut<LaneRef> for Lanes {
    #[inline]
    fn index_mut(&mut self, at: LaneRef) -> &mut Lane {
        &mut self.entry_mut(at).lane
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        for at in self.entries.drain(..) {
            // SAFETY: `vacant` leaked this box, and nothing follows a reference once `self` is gone.
            drop(unsafe { Box::from_raw(at.0.as_ptr()) });
        }
    }
}
