//! What the code above may ask of an engine's table, or change in it, without any bearing on the device.

#![deny(unsafe_code)]

use super::{Engine, Handler};
use crate::worker::id::Id;
use crate::worker::refusal::Why;

/// Each is the table's function of the same name.
impl<H: Handler> Engine<H> {
    #[inline]
    pub(in crate::worker) fn lacks_slot(&self) -> Option<Why> {
        self.tracker.table.lacks_slot()
    }

    pub(in crate::worker) fn free_slots(&self, most: usize) -> usize {
        self.tracker.table.free_slots(most)
    }

    pub(in crate::worker) fn cq_room(&self) -> usize {
        self.tracker.table.cq_room()
    }

    pub(in crate::worker) fn recv_room(&self, id: Id, most: usize) -> usize {
        self.tracker.table.recv_room(id, most)
    }

    pub(in crate::worker) fn reserve_receives(&mut self, id: Id, count: u32) -> Result<(), Why> {
        self.tracker.table.reserve_receives(id, count)
    }
}

#[cfg(feature = "tokio")]
impl<H: Handler> Engine<H> {
    pub(in crate::worker) fn table_id(&self) -> crate::ObjectId {
        self.tracker.table.id
    }

    pub(in crate::worker) fn queue_ids(&self) -> Vec<Id> {
        self.tracker.table.queue_ids().collect()
    }

    pub(in crate::worker) fn watch(&mut self) -> &mut crate::worker::requests::Watch {
        &mut self.tracker.table.watch
    }
}
