//! The ledger: who has which request, and what each request holds.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};
use std::mem;
use std::sync::Arc;

use super::backend::{Backend, DataPath, QueueRef};
use super::event::{Done, Unsolicited};
use super::id::Id;
use super::lane::{Lane, MAX_PIECES, Queue};
use super::lanes::Lanes;
use super::slot::{Flags, Run, SlotRef, Slots};
use crate::cq::{CompletionQueue, Cq};
use crate::domain::{PdCore, ThreadClaim};
use crate::error::{Error, Result};
use crate::memory::tally::{Keeper, Pin};
use crate::memory::{Bufs, Region};
use crate::qp::Sge;

/// The most completions that one visit to the CQ takes.
pub(super) const POLL_BATCH: usize = 64;
/// The most inline bytes that can be staged, which is far more than any device takes in a request.
pub(super) const MAX_INLINE: usize = 16 << 10;

pub(super) struct Ledger {
    pub(super) lanes: Lanes,
    pub(super) slots: Slots,
    /// Finished requests, in the order of their reports. The last one's `next` is `None`.
    ready: Option<SlotRef>,
    ready_last: Option<SlotRef>,
    pub(super) unsolicited: VecDeque<Unsolicited>,
    pub(super) staging: Staging,
    /// About how many completions are to come. Only how many to ask the library for hangs on it.
    pub(super) expected: u64,
    /// Receives that have had no completion.
    pub(super) receives: usize,
    pub(super) list_pins: PinLists,
    pub(super) keeper: Keeper,
    /// Queue pairs by number, for completions that come through an SRQ or have no request.
    pub(super) by_number: HashMap<u32, Id, BuildHasherDefault<NumberHasher>>,
    /// Queue pairs whose state must be looked at, once the provider's lock is released.
    pub(super) suspects: Vec<super::complete::Suspect>,
    /// Room for one datagram header for each slot.
    pub(super) headers: Option<Region>,
    /// A completion stands for all earlier sends, so only a doorbell's last is signalled.
    pub(super) ordered: bool,
    /// Whether completions have stamps to read.
    pub(super) stamped: bool,
    /// The sum of the lanes' depths.
    depth: usize,
    pub(super) claim: Option<ThreadClaim>,
    pub(super) backend: Backend,
    /// Why the latest refill gave nothing, if the CQ could not be read.
    pub(super) unreadable: Option<Error>,
    /// What posts and polls in place of the library.
    pub(super) direct: Option<Box<dyn DataPath>>,
}

impl Ledger {
    pub(super) fn new(pd: &Arc<PdCore>, cq: &Cq) -> Result<Self> {
        let (claim, slots) = (ThreadClaim::take(pd)?, Slots::new(cq.capacity() as usize)?);
        let ordered = cq.context().family().completes_in_order();
        Ok(Self {
            lanes: Lanes::default(),
            slots,
            ready: None,
            ready_last: None,
            unsolicited: VecDeque::with_capacity(cq.vendor.read_extra.map_or(0, |_| POLL_BATCH)),
            staging: Staging::new(),
            expected: 0,
            receives: 0,
            list_pins: PinLists::default(),
            keeper: Keeper::new(pd.keys),
            by_number: HashMap::default(),
            suspects: Vec::with_capacity(POLL_BATCH),
            headers: None,
            ordered,
            stamped: cq.timestamps || cq.wall_clock,
            depth: 0,
            claim: Some(claim),
            backend: Backend::library(cq, ordered),
            unreadable: None,
            direct: None,
        })
    }

    /// Adds a lane, with all the memory that its requests will need.
    pub(super) fn add(&mut self, lane: Lane) -> Result<Id> {
        let (depth, pins) = (lane.depth(), lane.list_pins());
        let id = self.lanes.insert(lane)?;
        self.depth += depth;
        self.slots.grow_to(self.depth);
        self.list_pins.wanted += pins;
        self.list_pins.reserve(self.slots.limit() * MAX_PIECES);
        self.attach(id).inspect_err(|_| drop(self.remove(id))).map(|()| id)
    }

    /// Gives a new lane's queue to the back end.
    fn attach(&mut self, id: Id) -> Result<()> {
        let Some(at) = self.lanes.find(id) else { return Ok(()) };
        let (lane, backend) = (&self.lanes[at], &self.backend);
        let srq = lane.details.srq.and_then(|srq| self.lanes.get(srq)).map(|srq| srq.handle);
        let connected = lane.details.caps.is_some_and(|caps| caps.transport.is_connected());
        let ring = if connected { backend.ring_connected } else { backend.ring_addressed };
        // SAFETY: the queue is new and on this CQ, and an SRQ that a lane is on is attached.
        let (handle, ring) = unsafe {
            match (&lane.queue, &mut self.direct) {
                (Queue::Qp(qp), Some(path)) => (path.attach_qp(qp, srq)?, ring),
                (Queue::Srq(srq), Some(path)) => (path.attach_srq(srq)?, ring),
                (Queue::Qp(qp), None) => match qp.for_builder() {
                    Some(extended) => (QueueRef(extended.cast()), ring),
                    None => return Ok(()),
                },
                _ => return Ok(()),
            }
        };
        (self.lanes[at].handle, self.lanes[at].ring) = (handle, ring);
        Ok(())
    }

    /// Removes a lane that has no requests left.
    pub(super) fn remove(&mut self, id: Id) -> Option<Lane> {
        let lane = self.lanes.remove(id)?;
        self.depth -= lane.depth();
        self.list_pins.wanted -= lane.list_pins();
        Some(lane)
    }

    #[inline]
    pub(super) fn has_staged(&self) -> bool {
        self.lanes.next_staged().is_some()
    }

    #[inline]
    pub(super) fn has_events(&self) -> bool {
        self.ready.is_some() || !self.unsolicited.is_empty()
    }

    /// Queues finished requests for their reports.
    #[inline(always)]
    pub(super) fn finish(&mut self, run: Run) {
        if self.ready.is_none() {
            return self.finish_first(run);
        }
        // SAFETY: `finish_first` sets both ends of the list.
        self.slots[unsafe { self.ready_last.unwrap_unchecked() }].next = Some(run.first);
        self.slots[run.last].next = None;
        self.ready_last = Some(run.last);
    }

    /// [`Self::finish`], when nothing is ready.
    #[inline(always)]
    fn finish_first(&mut self, run: Run) {
        self.ready = Some(self.finish_for_report(run));
    }

    /// [`Self::finish`], when nothing is ready and the result goes straight to [`Self::report`].
    #[inline(always)]
    pub(super) fn finish_for_report(&mut self, run: Run) -> SlotRef {
        debug_assert!(self.ready.is_none());
        self.slots[run.last].next = None;
        self.ready_last = Some(run.last);
        run.first
    }

    /// The oldest finished request.
    #[inline(always)]
    pub(super) fn ready(&self) -> Option<SlotRef> {
        self.ready
    }

    /// Reports a request, and lets go of what it held.
    ///
    /// # Safety
    /// `at` is the oldest finished request.
    #[inline(always)]
    pub(super) unsafe fn report(&mut self, at: SlotRef) -> Done {
        let slot = &mut self.slots[at];
        self.ready = slot.next;
        let mut done = Done {
            tag: slot.tag,
            qp: slot.owner,
            head: slot.head,
            failed: false,
            len: slot.sge.len(),
            // SAFETY: a request is on the ready list once, and has just left it.
            bufs: unsafe { slot.take_bufs() },
            outcome: slot.outcome,
        };
        // The books are straight before anything is unpinned, since that can run a user's `Drop`.
        self.slots.release(at);
        if done
            .head
            .flags
            .intersects(Flags::PINNED | Flags::LIST | Flags::ADDRESSED | Flags::FAILED)
        {
            done.failed = self.unpin(at);
        }
        done
    }

    /// Returns whether the request failed.
    #[inline(never)]
    fn unpin(&mut self, at: SlotRef) -> bool {
        let slot = &mut self.slots[at];
        let (pin, flags) = (slot.pin.take(), slot.head.flags);
        if flags.intersects(Flags::LIST | Flags::ADDRESSED) {
            self.unpin_all(at, pin);
        } else if let Some(pin) = pin {
            self.keeper.unpin(pin);
        }
        flags.contains(Flags::FAILED)
    }

    #[inline(never)]
    fn unpin_all(&mut self, at: SlotRef, pin: Option<Pin>) {
        let slot = &mut self.slots[at];
        let mut list = mem::take(&mut slot.more_pins);
        for pin in [slot.peer_pin.take(), pin].into_iter().flatten() {
            self.keeper.unpin(pin);
        }
        while let Some(pin) = self.list_pins.pop(&mut list) {
            self.keeper.unpin(pin);
        }
    }

    /// Leaks what a request holds, because the device may use it for ever.
    pub(super) fn abandon(&mut self, at: SlotRef) {
        let slot = &mut self.slots[at];
        slot.hold(Bufs::new());
        (slot.pin, slot.peer_pin) = (None, None);
        let mut list = mem::take(&mut slot.more_pins);
        while self.list_pins.pop(&mut list).is_some() {}
    }
}

/// Hashes a QP number with one multiplication. The device chooses them, not a peer.
#[derive(Default)]
pub(super) struct NumberHasher(u64);

impl Hasher for NumberHasher {
    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.0 = (self.0 ^ u64::from(number)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// Holds inline data and lists of pieces from a post until the flush. A post that needs it empties
/// it if nothing is staged, and flushes first if it is full, so it never grows or moves.
pub(super) struct Staging {
    pub(super) bytes: Vec<u8>,
    pub(super) pieces: Vec<Sge>,
}

impl Staging {
    fn new() -> Self {
        Self { bytes: Vec::with_capacity(MAX_INLINE), pieces: Vec::with_capacity(16 * MAX_PIECES) }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.pieces.clear();
    }
}

/// The pins of requests that have several pieces, as linked lists in one vector. A list is its
/// first node's index plus one, or 0.
#[derive(Default)]
pub(super) struct PinLists {
    nodes: Vec<(Option<Pin>, u32)>,
    free: u32,
    /// How many nodes the lanes could use at once.
    wanted: usize,
}

impl PinLists {
    fn reserve(&mut self, most: usize) {
        // Address space only. If even that is refused, the vector grows when it has to.
        let _ = self.nodes.try_reserve(self.wanted.min(most).saturating_sub(self.nodes.len()));
    }

    pub(super) fn push(&mut self, list: &mut u32, pin: Pin) {
        let node = (Some(pin), *list);
        *list = self.free;
        match self.nodes.get_mut((self.free as usize).wrapping_sub(1)) {
            Some(vacant) => self.free = mem::replace(vacant, node).1,
            None => {
                self.nodes.push(node);
                *list = self.nodes.len() as u32;
            }
        }
    }

    fn pop(&mut self, list: &mut u32) -> Option<Pin> {
        let node = self.nodes.get_mut((*list as usize).wrapping_sub(1))?;
        let (pin, next) = mem::replace(node, (None, self.free));
        self.free = mem::replace(list, next);
        pin
    }
}
