//! The inner loops of a poll. Each has the usual completions of its kind in line, and leaves any
//! other to [`Tracker::complete`].
//!
//! A poll takes the loop of a ring for as long as that has messages.

use std::mem;

use super::Handler;
use super::tracker::Tracker;
use crate::provider::cold;
use crate::worker::id::Id;
use crate::worker::requests::{Left, OpenRing, Receipt, RingLayout, is_of_ring};
use crate::worker::work_completion::WorkCompletion;

/// Where a poll puts completions.
///
/// The methods need a completion that the device has given, on the CQ of the sink's worker.
#[allow(clippy::missing_safety_doc, reason = "the trait says it once")]
pub trait CompletionSink {
    /// Takes a completion of the usual kind. If it returns false it has not taken it.
    unsafe fn try_complete(&mut self, wc: impl WorkCompletion) -> bool;

    /// Takes any completion.
    unsafe fn complete_slowly(&mut self, wc: impl WorkCompletion);

    /// Takes any completion, and returns whether that was quick. A loop that ends if it was not has no
    /// registers to save across a call, which is 4 instructions less for each message of a ring.
    #[inline(always)]
    unsafe fn complete(&mut self, wc: impl WorkCompletion) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let is_taken = self.try_complete(wc);
            if !is_taken {
                cold();
                self.complete_slowly(wc);
            }
            is_taken
        }
    }
}

/// What the library's loop needs of a sink besides.
pub(super) trait TrackerSink<H: Handler>: CompletionSink {
    /// [`Tracker::expected`].
    fn expected(&mut self) -> &mut u64;
    /// [`Tracker::has_events`].
    fn has_events(&self) -> bool;
}

/// A back end's loop over its CQ, for any sink.
pub(super) trait Source<H: Handler> {
    type Output;

    /// # Safety
    /// The sink is that of this CQ's worker.
    unsafe fn feed(self, sink: &mut impl TrackerSink<H>) -> Self::Output;
}

/// The sink for requests that have slots. `ORDERED` is as in [`Tracker::complete`], and `STAMPED` is
/// [`Tracker::stamped`].
pub(super) struct SlotSink<'t, H: Handler, const ORDERED: bool, const STAMPED: bool>(
    pub(super) &'t mut Tracker<H>,
);

impl<H: Handler, const ORDERED: bool, const STAMPED: bool> CompletionSink
    for SlotSink<'_, H, ORDERED, STAMPED>
{
    #[inline(always)]
    unsafe fn try_complete(&mut self, wc: impl WorkCompletion) -> bool {
        if STAMPED || !wc.status().is_success() {
            return false;
        }
        // SAFETY: the caller's promise, and the batch is fresh.
        unsafe {
            match self.0.table.complete_well::<ORDERED>(wc.wr_id()) {
                Left::Nothing => {}
                Left::Recv(batch) => self.0.received_well(batch, wc),
                Left::Unknown => return false,
            }
        }
        true
    }

    #[inline(always)]
    unsafe fn complete_slowly(&mut self, wc: impl WorkCompletion) {
        // SAFETY: the caller's promise.
        unsafe { self.0.complete::<ORDERED>(wc) }
    }
}

impl<H: Handler, const ORDERED: bool, const STAMPED: bool> TrackerSink<H>
    for SlotSink<'_, H, ORDERED, STAMPED>
{
    #[inline(always)]
    fn expected(&mut self) -> &mut u64 {
        &mut self.0.expected
    }

    #[inline(always)]
    fn has_events(&self) -> bool {
        self.0.has_events()
    }
}

/// The sink for successful receives without stamps, on a back end that can tell those from the rest.
pub(super) struct RecvSink<'t, H: Handler, const ORDERED: bool>(pub(super) &'t mut Tracker<H>);

impl<H: Handler, const ORDERED: bool> CompletionSink for RecvSink<'_, H, ORDERED> {
    #[inline(always)]
    unsafe fn try_complete(&mut self, wc: impl WorkCompletion) -> bool {
        // SAFETY: the caller's promise, and the batch is fresh.
        unsafe {
            let Some(batch) = self.0.table.complete_recv(wc.wr_id()) else { return false };
            self.0.received_well(batch, wc);
        }
        true
    }

    #[inline(always)]
    unsafe fn complete_slowly(&mut self, wc: impl WorkCompletion) {
        // SAFETY: the caller's promise.
        unsafe { self.0.complete::<ORDERED>(wc) }
    }
}

// What must be read of a ring's completions: the message alone, its queue pair too, or more.
const PLAIN: u8 = 0;
const SHARED: u8 = 1;
const DETAILED: u8 = 2;

#[inline(always)]
fn reading_of(ring: &RingLayout) -> u8 {
    if ring.has_details { DETAILED } else { ring.is_srq.into() }
}

/// The sink for the messages of rings that are read alike.
struct RingSink<'t, H: Handler, const ORDERED: bool, const READING: u8> {
    tracker: &'t mut Tracker<H>,
    ring: OpenRing,
    /// The queue pair of the latest message, after its number.
    owner: (u32, Id),
}

impl<H: Handler> Tracker<H> {
    /// Lets `source` feed the sink of the recent ring.
    ///
    /// # Safety
    /// The source is this tracker's CQ, and `ORDERED` is as in [`Self::complete`].
    #[inline(always)]
    pub(super) unsafe fn with_ring_sink<const ORDERED: bool, S: Source<H>>(
        &mut self,
        source: S,
    ) -> S::Output {
        // SAFETY: the caller's promise.
        unsafe {
            // Matching on the reading itself would take 6 instructions more.
            match self.table.recent_ring() {
                Some(ring) if reading_of(ring) == DETAILED => {
                    RingSink::<H, ORDERED, DETAILED>::run(self, source)
                }
                Some(ring) if reading_of(ring) == SHARED => {
                    RingSink::<H, ORDERED, SHARED>::run(self, source)
                }
                _ => RingSink::<H, ORDERED, PLAIN>::run(self, source),
            }
        }
    }
}

impl<'t, H: Handler, const ORDERED: bool, const READING: u8> RingSink<'t, H, ORDERED, READING> {
    /// # Safety
    /// As for [`Tracker::with_ring_sink`], and the recent ring, if any, is read in this way.
    #[inline(never)]
    unsafe fn run<S: Source<H>>(tracker: &'t mut Tracker<H>, source: S) -> S::Output {
        // No queue pair has that number.
        let mut sink =
            Self { ring: tracker.table.open_ring(), tracker, owner: (u32::MAX, Id::NONE) };
        // SAFETY: the caller's promise.
        let output = unsafe { source.feed(&mut sink) };
        if !sink.ring.has_delivered() {
            sink.tracker.table.forget_recent_ring();
        }
        // SAFETY: the table has done nothing with a ring since this one was opened.
        unsafe { sink.tracker.table.close_ring(sink.ring) };
        output
    }

    #[inline(always)]
    fn open(&mut self) {
        if self.tracker.table.recent_ring().is_some_and(|ring| reading_of(ring) == READING) {
            self.ring = self.tracker.table.open_ring();
        }
    }

    #[inline(always)]
    fn close(&mut self) {
        // SAFETY: the table has done nothing with a ring since this was opened.
        unsafe { self.tracker.table.close_ring(mem::replace(&mut self.ring, OpenRing::NONE)) }
    }
}

impl<H: Handler, const ORDERED: bool, const READING: u8> CompletionSink
    for RingSink<'_, H, ORDERED, READING>
{
    #[inline(always)]
    unsafe fn try_complete(&mut self, wc: impl WorkCompletion) -> bool {
        if !wc.status().is_success() {
            return false;
        }
        if READING == SHARED
            && let qp_num = wc.qp_num()
            && qp_num != self.owner.0
        {
            cold();
            self.owner = (qp_num, self.tracker.handler.qp_by_number(qp_num));
        }
        // SAFETY: the caller's promise, and the ring is still good.
        let Some(mut arrival) = (unsafe { self.ring.complete(wc.wr_id()) }) else { return false };
        if READING == SHARED {
            arrival.set_owner(self.owner.1);
        }
        let Tracker { handler, aids, .. } = &mut *self.tracker;
        let status = match READING {
            DETAILED => handler.received(&mut arrival, wc, aids),
            _ => H::received_plainly(&mut arrival, wc),
        };
        if !status.is_success() {
            cold();
            arrival.undo();
            return false;
        }
        // SAFETY: as above.
        unsafe { self.ring.deliver(arrival) };
        true
    }

    #[inline(always)]
    unsafe fn complete_slowly(&mut self, wc: impl WorkCompletion) {
        // A completion that is not a ring's touches no ring.
        let is_of_ring = is_of_ring(wc.wr_id());
        if is_of_ring {
            self.close();
        }
        // SAFETY: the caller's promise.
        unsafe { self.tracker.complete::<ORDERED>(wc) };
        if is_of_ring {
            self.open();
        }
    }
}

impl<H: Handler, const ORDERED: bool, const READING: u8> TrackerSink<H>
    for RingSink<'_, H, ORDERED, READING>
{
    #[inline(always)]
    fn expected(&mut self) -> &mut u64 {
        &mut self.tracker.expected
    }

    #[inline(always)]
    fn has_events(&self) -> bool {
        self.ring.has_delivered() || self.tracker.has_events()
    }
}
