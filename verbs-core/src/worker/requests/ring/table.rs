//! A table's receive rings: finding one for a completion, announcing its messages, and ending it.
//!
//! **Invariant.** A ring holds one CQ entry for each of its receives, from its creation until its queue
//! is destroyed. Its queue holds its memory as long, or for ever if the destroy fails.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Arrival, NUMBERS, OpenRing, Reposts, Ring, RingLayout, RingReader, number_of};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::memory::Region;
use crate::worker::id::{Id, IdMap, unknown};
use crate::worker::requests::Requests;
use crate::worker::requests::work_queue::QueueRef;

#[derive(Default)]
pub(in crate::worker::requests) struct Rings {
    /// The ring that had the latest completion, as it often has the next.
    recent: Option<NonNull<Ring>>,
    /// The rings that their queues hold. A leaked one keeps its number, with `None`.
    by_number: IdMap<u32, Option<NonNull<Ring>>>,
    last_number: u32,
    /// The queues whose rings have an event: the first, and the others. That has room for all.
    announced: Option<Id>,
    also_announced: VecDeque<Id>,
}

/// What came of an exchange with a ring's reader.
pub(in crate::worker) enum Exchange {
    /// These must be given to the device.
    Post(QueueRef, Reposts),
    Nothing,
    /// The ring has been read to its end, and will get no more messages.
    Ended,
    /// The ring is another table's.
    Foreign,
}

impl<A> Requests<A> {
    /// Gives a queue a ring. The first [exchange](Self::exchange) posts its receives.
    ///
    /// # Safety
    /// As for [`Ring::with_reader`]. The queue takes receives, has none, and has room for that many.
    pub(in crate::worker) unsafe fn add_ring(
        &mut self,
        id: Id,
        memory: Region,
        layout: RingLayout,
    ) -> Result<RingReader> {
        let at = self.queues.find(id).ok_or_else(|| unknown("queue"))?;
        let Rings { by_number, last_number, .. } = &self.rings;
        let mut numbers = (1..=NUMBERS).map(|step| (last_number + step) % NUMBERS);
        let no_number = || Error::new(ErrorKind::OutOfMemory, "a Worker holds under 2^24 rings");
        let number =
            numbers.find(|number| !by_number.contains_key(number)).ok_or_else(no_number)?;
        // SAFETY: the caller's promise.
        let (ring, reader) = unsafe { Ring::with_reader(memory, layout, (self.id, id, number)) }?;
        let depth = layout.depth as usize;
        // SAFETY: the queue was found.
        if let Err(granted) = unsafe { self.reserve_for_ring(at, depth) } {
            let cause =
                format!("a ring of {depth} needs as many CQ entries, and {granted} are free");
            let remedy = "give the Worker a larger CQ, or the ring a smaller depth";
            return Err(Error::new(ErrorKind::OutOfMemory, cause).with_remedy(remedy));
        }
        self.rings.last_number = number;
        self.rings.by_number.insert(number, Some(NonNull::from(&*ring)));
        self.rings.also_announced.reserve(self.rings.by_number.len());
        // SAFETY: the table is borrowed exclusively.
        let queue = unsafe { at.get_mut() };
        queue.limits.give_to_ring();
        queue.ring = ManuallyDrop::new(Some(ring));
        Ok(reader)
    }

    /// The layout of the ring that had the latest completion, unless that was forgotten since.
    #[inline(always)]
    pub(in crate::worker) fn recent_ring(&self) -> Option<&RingLayout> {
        // SAFETY: the ring's queue holds it.
        self.rings.recent.map(|ring| &unsafe { ring.as_ref() }.layout)
    }

    #[inline]
    pub(in crate::worker) fn forget_recent_ring(&mut self) {
        self.rings.recent = None;
    }

    /// Opens the ring that `wr_id` is of, if there is one, and makes it the recent one.
    #[inline]
    pub(in crate::worker) fn choose_ring(&mut self, wr_id: u64) -> OpenRing {
        let Some(number) = number_of(wr_id) else { return OpenRing::NONE };
        self.rings.recent = self.rings.by_number.get(&number).copied().flatten();
        self.open_ring()
    }

    /// Opens the recent ring, if there is one.
    #[inline(always)]
    pub(in crate::worker) fn open_ring(&mut self) -> OpenRing {
        // SAFETY: the ring's queue holds it, and the table is borrowed exclusively.
        self.rings.recent.map_or(OpenRing::NONE, |ring| unsafe { OpenRing::new(ring.as_ref()) })
    }

    /// Queues what a ring has been delivered for its reader.
    ///
    /// # Safety
    /// The ring is still good.
    #[inline(always)]
    pub(in crate::worker) unsafe fn close_ring(&mut self, open: OpenRing) {
        if open.has_delivered() {
            // SAFETY: the caller's promise.
            unsafe {
                self.announce(&*open.ring);
                open.publish();
            }
        }
    }

    /// Queues one message for its ring's reader.
    ///
    /// # Safety
    /// The arrival is still good, and its ring is not open.
    pub(in crate::worker) unsafe fn deliver(&mut self, arrival: Arrival) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut open = OpenRing::new(arrival.ring());
            open.deliver(arrival);
            self.close_ring(open);
        }
    }

    /// Ends the use of a receive that its queue has flushed.
    ///
    /// # Safety
    /// The arrival is still good.
    pub(in crate::worker) unsafe fn retire(&mut self, arrival: Arrival) {
        // SAFETY: the caller's promise.
        unsafe {
            let state = arrival.ring().state.get();
            (*state).retire(1);
            if (*state).posted() == 0 {
                self.announce(arrival.ring());
            }
        }
    }

    /// # Safety
    /// The ring is this table's.
    #[inline]
    unsafe fn announce(&mut self, ring: &Ring) {
        self.needs_attention = true;
        if *self.rings.announced.get_or_insert(ring.queue) != ring.queue {
            // SAFETY: the caller's promise.
            unsafe { self.announce_later(ring) }
        }
    }

    /// # Safety
    /// The ring is this table's.
    #[inline(never)]
    unsafe fn announce_later(&mut self, ring: &Ring) {
        // SAFETY: the caller's promise, and the table is borrowed exclusively.
        if !unsafe { std::mem::replace(&mut (*ring.state.get()).is_waiting, true) } {
            self.rings.also_announced.push_back(ring.queue);
        }
    }

    #[inline]
    pub(in crate::worker) fn has_announcements(&self) -> bool {
        self.rings.announced.is_some()
    }

    /// The queue of the next ring that has an event.
    #[inline]
    pub(in crate::worker) fn next_announcement(&mut self) -> Option<Id> {
        let id = self.rings.announced.take()?;
        if !self.rings.also_announced.is_empty() {
            self.advance_announcements();
        }
        Some(id)
    }

    #[inline(never)]
    fn advance_announcements(&mut self) {
        self.rings.announced = self.rings.also_announced.pop_front();
        if let Some(ring) = self.rings.announced.and_then(|id| self.queue(id)?.ring.as_ref()) {
            // SAFETY: the ring is this table's, which is borrowed exclusively.
            unsafe { (*ring.state.get()).is_waiting = false };
        }
    }

    /// Takes back what a reader has read, if that is all that it was lent, and lends it more.
    #[inline(always)]
    pub(in crate::worker) fn exchange(&mut self, reader: &mut RingReader) -> Exchange {
        if reader.ring.table != self.id {
            return Exchange::Foreign;
        }
        if !reader.is_exhausted() {
            return Exchange::Nothing;
        }
        // SAFETY: the ring is this table's, which is borrowed exclusively, and the reader is exhausted.
        unsafe {
            let reposts = reader.exchange();
            if reposts.is_none() && !reader.is_exhausted() {
                return Exchange::Nothing;
            }
            let open =
                self.queues.find(reader.queue()).filter(|at| !at.get().limits().is_stopped());
            match (open, reposts) {
                (Some(at), Some(reposts)) => Exchange::Post(at, reposts),
                (Some(_), None) => Exchange::Nothing,
                (None, reposts) => {
                    let state = &mut *reader.ring.state.get();
                    state.retire(reposts.map_or(0, Reposts::count));
                    // Nothing flushes an SRQ.
                    let is_over =
                        reader.is_exhausted() && (state.posted() == 0 || reader.ring.layout.is_srq);
                    if is_over { Exchange::Ended } else { Exchange::Nothing }
                }
            }
        }
    }

    /// Takes a stopped queue's ring from it, and returns how many receives that had posted. Its reader
    /// keeps the messages that have arrived.
    ///
    /// # Safety
    /// The queue is this table's. If `is_destroyed`, the device is done with its receives.
    pub(in crate::worker::requests) unsafe fn end_ring(
        &mut self,
        at: QueueRef,
        is_destroyed: bool,
    ) -> usize {
        // SAFETY: the caller's promise, and the table is borrowed exclusively.
        unsafe {
            let Some(ring) = at.get_mut().ring.take() else { return 0 };
            let posted = (*ring.state.get()).posted();
            (*ring.state.get()).retire(posted);
            if posted > 0 {
                self.announce(&ring);
            }
            self.slab.unreserve(ring.layout.depth as usize);
            self.receives -= ring.layout.depth as usize;
            self.rings.recent = None;
            if is_destroyed {
                self.rings.by_number.remove(&ring.number);
            } else {
                self.rings.by_number.insert(ring.number, None);
                let _leaked = Arc::into_raw(ring);
            }
            posted as usize
        }
    }
}
