//! Address handles. The device keeps one entry for each GID in a protection domain, however many
//! handles name it, and a sender is known only to the domains that have an entry for it.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use crate::sys::Map;

type Peer = (u32, [u8; 16]);

#[derive(Default)]
pub(super) struct Peers {
    /// The entry's number, and how many handles name it.
    entries: BTreeMap<Peer, (u16, u32)>,
    by_number: Map<Peer>,
    by_handle: Map<Peer>,
    next_number: u16,
}

impl Peers {
    /// What a completion gives for a sender without an entry.
    pub const UNKNOWN: u16 = u16::MAX;

    /// Returns the entry's number. There is a free one, as handles are limited to their count.
    pub fn add(&mut self, handle: u32, pd: u32, gid: [u8; 16]) -> u16 {
        let (number, handles) = self.entries.entry((pd, gid)).or_insert_with(|| {
            loop {
                let number = self.next_number;
                self.next_number = (number + 1) % Self::UNKNOWN;
                if let Entry::Vacant(free) = self.by_number.entry(number.into()) {
                    free.insert((pd, gid));
                    return (number, 0);
                }
            }
        });
        *handles += 1;
        self.by_handle.insert(handle, (pd, gid));
        *number
    }

    pub fn remove(&mut self, handle: u32) {
        let Some(peer) = self.by_handle.remove(&handle) else { return };
        let Some((number, handles)) = self.entries.get_mut(&peer) else { return };
        *handles -= 1;
        if *handles == 0 {
            self.by_number.remove(&(*number).into());
            self.entries.remove(&peer);
        }
    }

    pub fn gid(&self, pd: u32, number: u16) -> Option<[u8; 16]> {
        self.by_number.get(&number.into()).filter(|peer| peer.0 == pd).map(|peer| peer.1)
    }

    pub fn number(&self, pd: u32, gid: [u8; 16]) -> Option<u16> {
        self.entries.get(&(pd, gid)).map(|entry| entry.0)
    }
}
