//! The ids of a worker's objects.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasherDefault, Hasher};

use crate::error::{Error, ErrorKind, Result};
use crate::handle::ObjectId;

const INDEX_BITS: u32 = 24;

/// An index into a table, under a serial number that is unique in the process. So an id finds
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

/// Names a [`RecvRing`](crate::RecvRing) in an [`Event`](crate::Event). A queue has at most one ring,
/// so the queue's id converts to this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RingId(pub(super) Id);

impl<Q: RecvQueue> From<Q> for RingId {
    fn from(queue: Q) -> Self {
        Self(queue.id())
    }
}

/// Names a queue pair or an SRQ, for a program that chooses where it receives at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId(pub(super) Id);

impl From<QpId> for QueueId {
    fn from(qp: QpId) -> Self {
        Self(qp.0)
    }
}

impl From<SrqId> for QueueId {
    fn from(srq: SrqId) -> Self {
        Self(srq.0)
    }
}

/// Where a receive can be posted: a [`QpId`], an [`SrqId`], or a [`QueueId`] of either.
pub trait RecvQueue: sealed::Queue {}

pub(super) mod sealed {
    pub trait Queue: Copy {
        fn id(self) -> super::Id;
    }
}

macro_rules! recv_queues {
    ($($type:ty),*) => {$(
        impl RecvQueue for $type {}

        impl sealed::Queue for $type {
            #[inline]
            fn id(self) -> Id {
                self.0
            }
        }
    )*};
}

recv_queues!(QpId, SrqId, QueueId);

/// A hash map for keys that the library or the device chooses, and no peer.
pub(super) type IdMap<K, V> = HashMap<K, V, BuildHasherDefault<IdHasher>>;

/// Hashes an id or a QP number with one multiplication.
#[derive(Default)]
pub(super) struct IdHasher(u64);

impl Hasher for IdHasher {
    #[inline]
    fn write_u64(&mut self, number: u64) {
        self.0 = (self.0 ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.write_u64(number.into());
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// The error for an id that finds nothing.
#[cold]
pub(super) fn unknown(what: &str) -> Error {
    Error::new(ErrorKind::UnknownId, format!("the {what} is closed, or belongs to another Worker"))
}
