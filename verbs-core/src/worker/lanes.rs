//! The table of a worker's lanes. They never move, so that a slot can point to its own.

use std::mem;
use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use super::id::Id;
use super::lane::Lane;
use crate::error::Result;

/// Points to an entry of one [`Lanes`], which may be vacant or have another lane by now. It never
/// leaves the worker that has those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LaneRef(NonNull<Entry>);

// SAFETY: it is an index in all but form: only the `Lanes` that it came from follows it.
unsafe impl Send for LaneRef {}

#[derive(Default)]
#[repr(C)]
struct Entry {
    lane: Lane,
    /// [`Id::NONE`] while it is vacant.
    id: Id,
}

/// Lanes by [`Id`]. An entry's sequence numbers go on from one lane to the next, so every send of
/// an earlier lane counts as completed.
#[derive(Default)]
pub(super) struct Lanes {
    /// Each is a box that only `drop` frees.
    entries: Vec<LaneRef>,
    vacant: Vec<usize>,
}

impl Lanes {
    pub(super) fn insert(&mut self, lane: Lane) -> Result<Id> {
        let id = Id::new(self.vacant.pop().unwrap_or(self.entries.len()))?;
        if id.index() == self.entries.len() {
            self.entries.push(LaneRef(NonNull::from(Box::leak(Box::<Entry>::default()))));
        }
        self.replace(self.entries[id.index()], id, lane);
        Ok(id)
    }

    pub(super) fn remove(&mut self, id: Id) -> Option<Lane> {
        let at = self.find(id)?;
        self.vacant.push(id.index());
        Some(self.replace(at, Id::NONE, Lane::default()))
    }

    fn replace(&mut self, at: LaneRef, id: Id, mut lane: Lane) -> Lane {
        let entry = self.entry_mut(at);
        (lane.head, lane.limit) = (entry.lane.head, entry.lane.head + lane.send_depth);
        mem::replace(entry, Entry { lane, id }).lane
    }

    #[inline]
    pub(super) fn find(&self, id: Id) -> Option<LaneRef> {
        self.entries.get(id.index()).copied().filter(|&at| self.id(at) == id)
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
            // SAFETY: `insert` leaked this box, and nothing follows a reference once `self` is gone.
            drop(unsafe { Box::from_raw(at.0.as_ptr()) });
        }
    }
}
