//! The ids of a worker's objects, and the table that they index.

use std::fmt;

use crate::error::{Error, ErrorKind, Result};
use crate::handle::ObjectId;

const INDEX_BITS: u32 = 24;

/// An index into a [`Table`], under a serial number that is unique in the process. So an id finds
/// nothing once its object is closed, or in another worker.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u64);

impl Id {
    /// Its index is beyond every table.
    pub(super) const NONE: Self = Self(u64::MAX);

    /// A new id for the entry at `index`.
    pub(super) fn new(index: usize) -> Result<Self> {
        if index >= Self::NONE.index() {
            return Err(Error::new(ErrorKind::OutOfMemory, "a Worker holds under 2^24 objects"));
        }
        Ok(Self(ObjectId::next().0 << INDEX_BITS | index as u64))
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize & ((1 << INDEX_BITS) - 1)
    }
}

impl Default for Id {
    fn default() -> Self {
        Self::NONE
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.index(), self.0 >> INDEX_BITS)
    }
}

/// Names a queue pair of one [`Worker`](crate::Worker). Anywhere else, or once the queue pair is
/// closed, it gives `UnknownId`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(pub(super) Id);

/// Names a shared receive queue of one [`Worker`](crate::Worker), as a [`QpId`] names a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SrqId(pub(super) Id);

/// Names a peer of one [`Worker`](crate::Worker), as a [`QpId`] names a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub(super) Id);

/// Where a receive can be posted: a [`QpId`] or an [`SrqId`].
pub trait RecvQueue: sealed::Queue {}

pub(super) mod sealed {
    pub trait Queue: Copy {
        fn id(self) -> super::Id;
    }
}

impl RecvQueue for QpId {}
impl RecvQueue for SrqId {}

impl sealed::Queue for QpId {
    #[inline]
    fn id(self) -> Id {
        self.0
    }
}

impl sealed::Queue for SrqId {
    #[inline]
    fn id(self) -> Id {
        self.0
    }
}

/// Objects by [`Id`]. A vacant entry holds a default value under an id that nobody has, so a
/// look-up is one bounds check and one comparison.
pub(super) struct Table<T> {
    entries: Vec<(Id, T)>,
    vacant: Vec<usize>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), vacant: Vec::new() }
    }
}

impl<T: Default> Table<T> {
    pub(super) fn insert(&mut self, value: T) -> Result<Id> {
        let index = self.vacant.pop().unwrap_or(self.entries.len());
        let id = Id::new(index)?;
        match self.entries.get_mut(index) {
            Some(entry) => *entry = (id, value),
            None => self.entries.push((id, value)),
        }
        Ok(id)
    }

    pub(super) fn remove(&mut self, id: Id) -> Option<T> {
        self.get(id)?;
        self.vacant.push(id.index());
        Some(std::mem::replace(&mut self.entries[id.index()], (Id::NONE, T::default())).1)
    }

    #[inline]
    pub(super) fn get(&self, id: Id) -> Option<&T> {
        self.entries.get(id.index()).filter(|entry| entry.0 == id).map(|entry| &entry.1)
    }
}

/// The error for an id that finds nothing.
#[cold]
pub(super) fn unknown(what: &str) -> Error {
    Error::new(ErrorKind::UnknownId, format!("the {what} is closed, or belongs to another Worker"))
}
