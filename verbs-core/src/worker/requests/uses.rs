//! What requests keep alive besides their buffers: lists of regions, and peers.

#![deny(unsafe_code)]

use std::mem;
use std::num::NonZeroU32;

use crate::error::Result;
use crate::memory::UseRef;
use crate::qp::Destination;
use crate::worker::id::Id;

/// The use references of requests that have several SGEs, as linked lists in one vector. A list is
/// its first node's index plus one, or 0.
#[derive(Default)]
pub(super) struct UseLists {
    nodes: Vec<(Option<UseRef>, u32)>,
    free: u32,
}

impl UseLists {
    pub(super) fn reserve(&mut self, nodes: usize) {
        // Address space only. If even that is refused, the vector grows when it has to.
        let _ = self.nodes.try_reserve(nodes.saturating_sub(self.nodes.len()));
    }

    pub(super) fn push(&mut self, list: &mut u32, reference: UseRef) {
        let node = (Some(reference), *list);
        *list = self.free;
        match self.nodes.get_mut((self.free as usize).wrapping_sub(1)) {
            Some(vacant) => self.free = mem::replace(vacant, node).1,
            None => {
                self.nodes.push(node);
                *list = self.nodes.len() as u32;
            }
        }
    }

    pub(super) fn pop(&mut self, list: &mut u32) -> Option<UseRef> {
        let node = self.nodes.get_mut((*list as usize).wrapping_sub(1))?;
        let (reference, next) = mem::replace(node, (None, self.free));
        self.free = mem::replace(list, next);
        reference
    }
}

/// The destinations of a worker's requests. Each lives until it is removed and its last request is
/// reported. A reference to one is its index plus one.
#[derive(Default)]
pub(super) struct Peers {
    entries: Vec<Peer>,
    /// It has room for all the entries, so that a report never allocates.
    vacant: Vec<usize>,
}

#[derive(Default)]
struct Peer {
    /// [`Id::NONE`] once it is removed.
    id: Id,
    destination: Destination,
    references: usize,
    /// Keeps the destination's address handle alive.
    owner: Option<Box<dyn Send>>,
}

impl Peers {
    pub(super) fn insert(&mut self, destination: Destination, owner: Box<dyn Send>) -> Result<Id> {
        let id = Id::new(self.vacant.pop().unwrap_or(self.entries.len()))?;
        if id.index() == self.entries.len() {
            self.entries.push(Peer::default());
            self.vacant.reserve(self.entries.len());
        }
        self.entries[id.index()] = Peer { id, destination, references: 0, owner: Some(owner) };
        Ok(id)
    }

    #[inline]
    pub(super) fn contains(&self, id: Id) -> bool {
        self.entries.get(id.index()).is_some_and(|peer| peer.id == id)
    }

    /// Counts a reference to a peer that [is there](Self::contains).
    #[inline]
    pub(super) fn acquire(&mut self, id: Id) -> (Destination, NonZeroU32) {
        let peer = &mut self.entries[id.index()];
        peer.references += 1;
        (peer.destination, NonZeroU32::MIN.saturating_add(id.index() as u32))
    }

    #[inline]
    pub(super) fn release(&mut self, reference: NonZeroU32) {
        let index = reference.get() as usize - 1;
        self.entries[index].references -= 1;
        self.drop_if_unused(index);
    }

    /// Takes the peer's id away.
    pub(super) fn remove(&mut self, id: Id) {
        if self.contains(id) {
            self.entries[id.index()].id = Id::NONE;
            self.drop_if_unused(id.index());
        }
    }

    #[inline]
    fn drop_if_unused(&mut self, index: usize) {
        let peer = &mut self.entries[index];
        if peer.id == Id::NONE && peer.references == 0 {
            self.vacant.push(index);
            drop(peer.owner.take());
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Requests that outlive the table are on a queue that could not be destroyed.
        if self.references > 0 {
            mem::forget(self.owner.take());
        }
    }
}
