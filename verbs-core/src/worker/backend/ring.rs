//! Creating a receive ring, and posting its receives.
//!
//! **Invariant.** A ring's memory is host memory of the engine's domain that no peer has a key for. Each
//! of its SGEs is long enough for a message in a CQE, so no library copies past one.

use super::{Engine, Handler};
use crate::domain::ProtectionDomain;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Access;
use crate::worker::id::Id;
use crate::worker::limits::{GRH_LEN, LONGEST_IN_CQE, Needs};
use crate::worker::message::RingOptions;
use crate::worker::refusal::Why;
use crate::worker::requests::{Exchange, MAX_RING_DEPTH, RingLayout, RingReader};

/// Each buffer starts a cache line.
const LINE: usize = 64;
/// The longest buffer, which with a GRH is still an SGE that every provider takes.
const MAX_BUF_LEN: u32 = 1 << 30;

/// Why a ring was not made, or has nothing more to give.
pub(in crate::worker) enum RingFault {
    Checked(Why),
    Other(Error),
    Ended,
    /// The ring is another engine's.
    Foreign,
}

impl From<Error> for RingFault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl<H: Handler> Engine<H> {
    /// Gives a queue that has no receives a ring, and posts them all.
    pub(in crate::worker) fn create_ring(
        &mut self,
        id: Id,
        options: &RingOptions,
    ) -> Result<RingReader, RingFault> {
        let layout = self.ring_layout(id, options)?;
        let len = layout.offset + (layout.depth as usize - 1) * layout.stride;
        let len = len + (layout.sge_len as usize).max(GRH_LEN + layout.buf_len as usize);
        let memory = self.pd.alloc_region(len, Access::LOCAL_WRITE)?;
        // SAFETY: the region is fresh and has the layout, and the queue has been checked for it.
        let mut reader = unsafe { self.tracker.table.add_ring(id, memory, layout) }?;
        self.exchange(&mut reader).map(|()| reader)
    }

    fn ring_layout(&self, id: Id, options: &RingOptions) -> Result<RingLayout, RingFault> {
        let queue = self.queue(id).ok_or(RingFault::Checked(Why::UnknownQueue))?;
        let (context, limits) = (self.context(), queue.limits());
        if limits.denied().contains(Needs::RECV) {
            return Err(RingFault::Checked(Why::Denied(Needs::RECV)));
        }
        if limits.recv_sge == 0 {
            return Err(RingFault::Checked(Why::TooManySges(1, 0)));
        }
        if let outstanding @ 1.. = queue.recvs_outstanding() {
            let cause =
                format!("a ring needs a queue with no receives, and this has {outstanding}");
            return Err(context.error(ErrorKind::Busy, cause).into());
        }
        let depth = options.depth.unwrap_or(limits.recv_depth);
        context.require_within(
            "a ring's depth",
            depth,
            1,
            limits.recv_depth.min(MAX_RING_DEPTH),
        )?;
        let Ok(buf_len @ ..=MAX_BUF_LEN) = u32::try_from(options.buf_len) else {
            let cause = format!("a ring's buffers have at most 1 GiB, not {}", options.buf_len);
            return Err(context.error(ErrorKind::InvalidInput, cause).into());
        };
        let grh_len = if limits.has_grh { GRH_LEN } else { 0 };
        let sge_len = (grh_len as u32 + buf_len).max(LONGEST_IN_CQE);
        let offset = grh_len.next_multiple_of(LINE) - grh_len;
        let stride = (offset + sge_len as usize).next_multiple_of(LINE);
        let (is_srq, has_marker) = (limits.caps.is_none(), self.tracker.aids.marker.is_some());
        let narrow = context.quirks().narrow_recv_descriptors;
        Ok(RingLayout {
            depth,
            buf_len,
            offset,
            stride: if buf_len == 0 && grh_len == 0 && !has_marker { 0 } else { stride },
            sge_len: if narrow { sge_len.min(u16::MAX.into()) } else { sge_len },
            has_grh: limits.has_grh,
            is_srq,
            has_details: limits.has_grh || limits.has_origin && options.senders || has_marker,
            wants_sender: options.senders,
        })
    }

    /// Posts again the receives that a reader has read, if it has read all that it was lent, and lends
    /// it the next messages.
    #[inline(always)]
    pub(in crate::worker) fn exchange(&mut self, reader: &mut RingReader) -> Result<(), RingFault> {
        let (at, reposts) = match self.tracker.table.exchange(reader) {
            Exchange::Post(at, reposts) => (at, reposts),
            Exchange::Nothing => return Ok(()),
            Exchange::Ended => return Err(RingFault::Ended),
            Exchange::Foreign => return Err(RingFault::Foreign),
        };
        // SAFETY: the list is fresh, its queue is alive since it is not stopped, and the function is
        // this engine's.
        let failure = unsafe {
            if let Some(marker) = self.tracker.aids.marker {
                reposts.mark(marker);
            }
            (self.functions.post_ring)(self, at, reposts)
        };
        failure.map_or(Ok(()), |error| self.ring_failed(reader, error))
    }

    /// The device may have any of the receives, so they end with their queue, which this stops. The reader
    /// hears of that after the messages that have arrived.
    #[cold]
    fn ring_failed(&mut self, reader: &mut RingReader, error: Error) -> Result<(), RingFault> {
        self.flush_all();
        self.post_failed(reader.queue(), error);
        match self.tracker.table.exchange(reader) {
            Exchange::Ended => Err(RingFault::Ended),
            _ => Ok(()),
        }
    }
}
