//! What requests keep alive besides their buffers: lists of regions, and peers.

#![deny(unsafe_code)]

use std::mem;
use std::rc::Rc;

use super::send_request::PeerAddress;
use crate::error::Result;
use crate::memory::UseRef;
use crate::qp::PeerName;
use crate::worker::id::Id;

/// The use references of requests that have more than two, as linked lists in one vector. A list is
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

    #[inline]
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

    #[inline]
    pub(super) fn pop(&mut self, list: &mut u32) -> Option<UseRef> {
        let node = self.nodes.get_mut((*list as usize).wrapping_sub(1))?;
        let (reference, next) = mem::replace(node, (None, self.free));
        self.free = mem::replace(list, next);
        reference
    }
}

/// A destination. It lives until it is removed and its last request is reported.
pub(super) struct Peer {
    pub(super) address: PeerAddress,
    pub(super) name: PeerName,
    id: Id,
    /// Keeps the destination's address handle alive.
    _owner: Box<dyn Send>,
}

/// A reference to a peer. All of them stay within one table, which moves between threads whole.
pub(super) type PeerRef = Rc<Peer>;

/// The peers that requests can name.
pub(super) struct Peers {
    entries: Vec<PeerRef>,
    vacant: Vec<usize>,
    /// What a vacant entry has.
    nobody: PeerRef,
}

impl Peers {
    pub(super) fn new() -> Self {
        let nobody = Rc::new(Peer {
            address: PeerAddress::NONE,
            name: PeerName::default(),
            id: Id::NONE,
            _owner: Box::new(()),
        });
        Self { entries: Vec::new(), vacant: Vec::new(), nobody }
    }

    pub(super) fn insert(
        &mut self,
        address: PeerAddress,
        name: PeerName,
        _owner: Box<dyn Send>,
    ) -> Result<Id> {
        let id = Id::new(self.vacant.pop().unwrap_or(self.entries.len()))?;
        if id.index() == self.entries.len() {
            self.entries.push(Rc::clone(&self.nobody));
        }
        self.entries[id.index()] = Rc::new(Peer { address, name, id, _owner });
        Ok(id)
    }

    #[inline]
    pub(super) fn get(&self, id: Id) -> Option<&PeerRef> {
        if id.index() >= self.entries.len() {
            return None;
        }
        let peer = &self.entries[id.index()];
        (peer.id == id).then_some(peer)
    }

    /// Takes the peer's id away.
    pub(super) fn remove(&mut self, id: Id) {
        if self.get(id).is_some() {
            self.vacant.push(id.index());
            self.entries[id.index()] = Rc::clone(&self.nobody);
        }
    }
}
