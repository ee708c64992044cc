//! Taking a port down and removing a device, on request or when their time has come.
//!
//! Both change sysfs, whose lock comes before a device's, so the caller must not hold the device.

use std::sync::Arc;

use crate::interpose::{self, Entry};
use crate::nic::{Shared, events};

pub(super) fn set_port_up(device: &Shared, entry: &Entry, port: u8, up: bool) {
    let was_up =
        std::mem::replace(&mut super::device::port_of(&mut device.lock().core, port).up, up);
    if was_up != up {
        entry.show(port, |tree, place, now| tree.write_state(place, port, now));
        let event = if up { events::PORT_ACTIVE } else { events::PORT_ERROR };
        device.lock().core.broadcast(event, port);
    }
}

pub(super) fn remove(device: &Arc<Shared>, entry: &Entry) {
    interpose::manager().remove_nic(device);
    entry.withdraw();
    device.lock().remove();
    device.wake();
}

/// Carries out the [`Outages`](crate::nic::faults::Outages) that are due.
pub(super) fn strike(device: &Arc<Shared>, entry: &Entry) {
    let due_port = device.lock().core.faults.outages.due_port;
    if let Some((port, _)) = due_port {
        set_port_up(device, entry, port, false);
        device.lock().core.faults.outages.due_port = None;
    }
    if device.lock().core.faults.outages.removal_is_due {
        remove(device, entry);
        device.lock().core.faults.outages.removal_is_due = false;
    }
}
