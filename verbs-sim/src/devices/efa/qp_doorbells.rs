//! The page with a QP's two doorbells. The library writes a 16-bit count of entries to each.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::trap::Trap;
use crate::Trace;
use crate::dma::Dma;
use crate::sys::{Reply, lock};

pub(super) const SEND: usize = 0;
pub(super) const RECEIVE: usize = 64;
/// The bytes of an `efa_io_rx_desc`.
pub(super) const RX_DESC: usize = 16;

/// What the device leaves in the send doorbell, so that it can tell when that is rung again.
const QUIET: u32 = u32::MAX;
/// Room for the trapped writes between two looks, so that a program's post allocates nothing.
const WRITES_BETWEEN_LOOKS: usize = 1 << 16;

pub(super) struct Doorbells {
    pub qp: u32,
    page: Dma,
    /// The most send entries that one write may announce.
    max_batch: u16,
    /// The receive ring, whose descriptors a trace records when they are announced.
    receive_ring: Arc<Dma>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// The trapped writes since the device last looked, if writes are trapped.
    writes: Option<Vec<(usize, u32)>>,
    sends: u16,
    receives: u16,
    /// The first send entry that a write announced beyond `max_batch`.
    excess: Option<u16>,
}

impl Doorbells {
    pub fn new(qp: u32, page: Dma, max_batch: u16, receive_ring: Arc<Dma>) -> Arc<Self> {
        let doorbells = Self { qp, page, max_batch, receive_ring, seen: Mutex::default() };
        doorbells.clear();
        Arc::new(doorbells)
    }

    /// Sees every write from now on. The library has mapped the page.
    pub fn trap(self: &Arc<Self>) -> Reply<Trap> {
        lock(&self.seen).writes = Some(Vec::with_capacity(WRITES_BETWEEN_LOOKS));
        let doorbells = self.clone();
        Trap::set(&self.page, move |offset, value| doorbells.write(offset, value))
    }

    fn write(&self, offset: usize, value: u32) {
        if offset != SEND && offset != RECEIVE {
            return;
        }
        let seen = &mut *lock(&self.seen);
        if offset == SEND {
            let before = std::mem::replace(&mut seen.sends, value as u16);
            if seen.sends.wrapping_sub(before) > self.max_batch {
                seen.excess.get_or_insert(before.wrapping_add(self.max_batch));
            }
        }
        seen.writes.get_or_insert_default().push((offset, value));
        self.page.atomic_u32(offset).store(value, Ordering::Release);
    }

    /// Records the writes since the last look, and says whether the send doorbell has been rung.
    pub fn look(&self, trace: Option<&mut Vec<Trace>>) -> bool {
        let Seen { writes, sends, receives, .. } = &mut *lock(&self.seen);
        let send = self.page.atomic_u32(SEND).load(Ordering::Acquire);
        let receive = self.page.atomic_u32(RECEIVE).load(Ordering::Acquire);
        if let Some(trace) = trace {
            let latest = [
                (receive as u16 != *receives).then_some((RECEIVE, receive)),
                (send != QUIET && send as u16 != *sends).then_some((SEND, send)),
            ];
            let latest = Vec::from_iter(latest.into_iter().flatten());
            for &(offset, value) in writes.as_ref().unwrap_or(&latest) {
                self.record(offset, value, receives, trace);
            }
        }
        *receives = receive as u16;
        match writes {
            Some(writes) => writes.clear(),
            None if send != QUIET => *sends = send as u16,
            None => {}
        }
        send != QUIET
    }

    fn record(&self, offset: usize, value: u32, receives: &mut u16, trace: &mut Vec<Trace>) {
        if offset == SEND {
            return trace.push(Trace::SendDoorbell { qp: self.qp, value });
        }
        while *receives != value as u16 {
            let (ring, mut bytes) = (&self.receive_ring, Vec::new());
            ring.append_to(usize::from(*receives) * RX_DESC % ring.len(), RX_DESC, &mut bytes);
            trace.push(Trace::RecvDescriptor { qp: self.qp, index: *receives, bytes });
            *receives = receives.wrapping_add(1);
        }
        trace.push(Trace::RecvDoorbell { qp: self.qp, value });
    }

    /// The count of send entries, if the doorbell has been rung since the last call.
    pub fn take_sends(&self) -> Option<u16> {
        self.page.atomic_u32(SEND).swap(QUIET, Ordering::Acquire).try_into().ok()
    }

    /// Whether the send entry `index` is the first that a doorbell had no right to announce.
    pub fn take_excess(&self, index: u16) -> bool {
        lock(&self.seen).excess.take_if(|excess| *excess == index).is_some()
    }

    pub fn receives(&self) -> u16 {
        self.page.atomic_u32(RECEIVE).load(Ordering::Acquire) as u16
    }

    pub fn clear(&self) {
        let seen = &mut *lock(&self.seen);
        (seen.sends, seen.receives, seen.excess) = (0, 0, None);
        self.take_sends();
        self.page.atomic_u32(RECEIVE).store(0, Ordering::Relaxed);
    }
}
