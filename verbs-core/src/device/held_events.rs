//! Looking for a queue pair's last-WQE event, while every event stays the program's to take.
//!
//! The kernel gives a context's events to whoever reads first, and has no way to peek. So what a
//! worker reads while it looks is held here, in order, and the context's descriptor stays readable
//! for it. An event that the program reads first is noted here on its way.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use super::{AsyncEvent, Context};
use crate::error::Result;
use crate::handle::{ObjectId, lock};
use crate::sys::bell::Bell;

/// The events that have been read from the kernel, and that the program has not taken.
pub(super) struct HeldEvents {
    /// Rings while any are held. `None` on a device where nobody looks for an event.
    bell: Option<Bell>,
    /// Locked while the kernel's events are read, so that they stay in order.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By a serial number.
    events: BTreeMap<u64, AsyncEvent>,
    next_serial: u64,
    /// The serial numbers of each queue pair's events, which are discarded with it.
    of_qp: HashMap<ObjectId, Vec<u64>>,
    /// Whether each watched queue pair has had its last-WQE event.
    watched: HashMap<ObjectId, bool>,
}

impl State {
    fn note(&mut self, event: AsyncEvent) {
        if let AsyncEvent::LastWqeReached(qp) = event {
            self.watched.entry(qp).and_modify(|reached| *reached = true);
        }
    }

    fn hold(&mut self, event: AsyncEvent) {
        self.note(event);
        self.next_serial += 1;
        self.events.insert(self.next_serial, event);
        if let Some(qp) = event.qp() {
            self.of_qp.entry(qp).or_default().push(self.next_serial);
        }
    }
}

impl HeldEvents {
    pub(super) fn new(kernel_events: BorrowedFd<'_>, may_hold: bool) -> Result<Self> {
        let bell = may_hold.then(|| Bell::beside(kernel_events)).transpose()?;
        Ok(Self { bell, state: Mutex::default() })
    }

    pub(super) fn bell(&self) -> Option<&Bell> {
        self.bell.as_ref()
    }

    /// The program's next event: the oldest that is held, or else what `read` takes from the kernel.
    pub(super) fn next(
        &self,
        read: impl FnOnce() -> Result<Option<AsyncEvent>>,
    ) -> Result<Option<AsyncEvent>> {
        let mut state = lock(&self.state);
        let Some((_, held)) = state.events.pop_first() else {
            return Ok(read()?.inspect(|&event| state.note(event)));
        };
        self.after_removing(&mut state);
        Ok(Some(held))
    }

    fn after_removing(&self, state: &mut State) {
        if state.events.is_empty() {
            state.of_qp.clear();
            self.bell().inspect(|bell| bell.silence());
        }
    }
}

/// Watches for `IBV_EVENT_QP_LAST_WQE_REACHED`, after which a queue pair in ERR has no completion
/// left to add for its SRQ.
pub(crate) struct LastWqe {
    context: Context,
    qp: ObjectId,
}

impl Context {
    /// Starts to watch a queue pair that has not failed yet. `None` if the device has no need.
    pub(crate) fn watch_last_wqe(&self, qp: ObjectId) -> Option<LastWqe> {
        self.held_events().bell()?;
        lock(&self.held_events().state).watched.insert(qp, false);
        Some(LastWqe { context: self.clone(), qp })
    }

    /// Discards the held events of a destroyed queue pair, as the kernel does its unread ones.
    pub(crate) fn discard_held_events(&self, qp: ObjectId) {
        let mut state = lock(&self.held_events().state);
        if let Some(serials) = state.of_qp.remove(&qp) {
            for serial in serials {
                state.events.remove(&serial);
            }
            self.held_events().after_removing(&mut state);
        }
    }
}

impl LastWqe {
    /// Whether the event has come. It is an error if the kernel has no more events to give.
    pub(crate) fn is_reached(&self) -> Result<bool> {
        let held = self.context.held_events();
        let mut state = lock(&held.state);
        while state.watched.get(&self.qp) == Some(&false) {
            let Some(event) = self.context.read_event()? else { return Ok(false) };
            state.hold(event);
            held.bell().inspect(|bell| bell.ring());
        }
        Ok(true)
    }
}

impl Drop for LastWqe {
    fn drop(&mut self) {
        lock(&self.context.held_events().state).watched.remove(&self.qp);
    }
}
