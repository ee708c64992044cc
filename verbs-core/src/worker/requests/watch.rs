//! What a table notes for an owner whose requests are awaited by tasks.

#![deny(unsafe_code)]
#![cfg_attr(not(feature = "tokio"), allow(dead_code))]

use crate::worker::id::Id;
use crate::worker::outcome::Flags;

/// It notes nothing until it is first [marking](Self::mark_requests).
#[derive(Default)]
pub(in crate::worker) struct Watch {
    is_on: bool,
    is_marking: bool,
    /// Queues that have stopped, or have made room without a report to the owner.
    pub(in crate::worker) changed: Vec<Id>,
    /// The tags of awaited requests that were reported while it was not marking, and so to someone else.
    pub(in crate::worker) stolen: Vec<u64>,
}

impl Watch {
    /// Says whether new requests are awaited. The fast paths never mark one.
    pub(in crate::worker) fn mark_requests(&mut self, is_marking: bool) {
        (self.is_on, self.is_marking) = (true, is_marking);
    }

    /// The flag for a new request.
    #[inline]
    pub(super) fn mark(&self) -> Flags {
        if self.is_marking { Flags::AWAITED } else { Flags::empty() }
    }

    #[cold]
    pub(super) fn note_change(&mut self, queue: Id) {
        if self.is_on && self.changed.last() != Some(&queue) {
            self.changed.push(queue);
        }
    }

    pub(super) fn note_report(&mut self, queue: Id, tag: u64, flags: Flags) {
        if flags.contains(Flags::AWAITED) && !self.is_marking {
            self.stolen.push(tag);
            self.note_change(queue);
        }
    }
}
