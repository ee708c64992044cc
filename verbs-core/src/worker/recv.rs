//! Posting a receive.

use std::mem::MaybeUninit;

use super::Worker;
use super::id::{Id, RecvQueue};
use super::lane::{MAX_PIECES, Queue, needs};
use super::lanes::LaneRef;
use super::ledger::Ledger;
use super::refusal::{Refused, Why};
use super::slot::{Flags, Head, SlotRef, opcode};
use crate::memory::{Buf, Bufs};
use crate::qp::{PostError, RecvWr, Sge};

/// The bytes that come before a UD message.
pub(super) const HEADER: usize = 40;

impl Worker {
    /// Posts a receive to a queue pair or an SRQ, at once. It is reported by exactly one
    /// [`Done`](crate::Done) that carries `tag`.
    ///
    /// `into` is a [`Buf`](crate::Buf), or several to scatter over. The message may fill their whole
    /// capacity, and their lengths are set to what arrived. On UD that is the payload alone.
    ///
    /// A queue pair takes receives from its creation on. Post them before the peer sends.
    #[inline]
    pub fn recv(
        &mut self,
        queue: impl RecvQueue,
        into: impl Into<Bufs>,
        tag: u64,
    ) -> Result<(), Refused> {
        self.post_recv(queue.id(), into.into(), tag)
    }

    fn post_recv(&mut self, id: Id, bufs: Bufs, tag: u64) -> Result<(), Refused> {
        let (owner, at) = match self.ledger.check_recv(id, &bufs) {
            Ok(found) => found,
            Err(why) => return Err(Refused { error: self.explain(id, why), bufs }),
        };
        let ledger = &mut self.ledger;
        let (lane, slot) = (&mut ledger.lanes[owner], ledger.slots.take(at));
        let only = bufs.only().filter(|_| !lane.recv_header).map(Buf::whole);
        (slot.tag, slot.owner, slot.lane) = (tag, id, Some(owner));
        slot.head = Head { opcode: opcode::RECV, plain: 0, flags: Flags::RECEIVING };
        slot.hold(bufs);
        lane.recv_room -= 1;
        ledger.receives += 1;
        ledger.expected += 1;
        let posted = match only {
            Some(piece) => ledger.submit(owner, at, &[piece]),
            None => ledger.submit_list(owner, at),
        };
        posted.or_else(|failure| self.recv_failed(owner, at, failure))
    }

    #[cold]
    fn recv_failed(
        &mut self,
        owner: LaneRef,
        at: SlotRef,
        failure: PostError,
    ) -> Result<(), Refused> {
        let ledger = &mut self.ledger;
        if failure.posted() != Some(0) {
            // The device may have the receive, so its buffers come back as any others would.
            self.provider_failed(self.ledger.lanes.id(owner), failure.into());
            return Ok(());
        }
        ledger.lanes[owner].recv_room += 1;
        ledger.receives -= 1;
        ledger.expected -= 1;
        ledger.slots[at].head.flags = Flags::empty();
        // SAFETY: the receive was not posted, so the refusal is its only report.
        let bufs = unsafe { ledger.slots[at].take_bufs() };
        ledger.slots.release(at);
        Err(Refused { error: failure.into(), bufs })
    }
}

impl Ledger {
    /// Finds the lane, and a free slot.
    #[inline(always)]
    fn check_recv(&self, id: Id, bufs: &Bufs) -> Result<(LaneRef, SlotRef), Why> {
        let owner = self.lanes.find(id).ok_or(Why::UnknownQueue)?;
        let lane = &self.lanes[owner];
        if lane.denied() & needs::RECV != 0 {
            return Err(Why::Denied(needs::RECV));
        }
        if bufs.is_empty() {
            return Err(Why::NoBuffer);
        }
        for (index, buf) in bufs.iter().enumerate() {
            if buf.keys() != self.keeper.keys {
                return Err(Why::WrongDomain);
            }
            if index >= lane.recv_sge as usize {
                return Err(Why::TooManyPieces(bufs.iter().count(), lane.recv_sge));
            }
        }
        if lane.recv_room == 0 {
            return Err(Why::RecvQueueFull);
        }
        Ok((owner, self.slots.next_free().ok_or(Why::CqFull)?))
    }

    /// Submits a receive that has several buffers, or a datagram's header before them.
    #[inline(never)]
    fn submit_list(&mut self, owner: LaneRef, at: SlotRef) -> Result<(), PostError> {
        let start = self.slots[at].index() * HEADER;
        let all = self.headers.as_ref().filter(|_| self.lanes[owner].recv_header);
        let header = all.and_then(|all| all.slice(start..start + HEADER).ok()?.sge().ok());
        let (mut pieces, mut count) = ([MaybeUninit::<Sge>::uninit(); 1 + MAX_PIECES], 0);
        // SAFETY: the receive has just been given its buffers.
        for piece in
            header.into_iter().chain(unsafe { self.slots[at].bufs() }.iter().map(Buf::whole))
        {
            pieces[count].write(piece);
            count += 1;
        }
        // SAFETY: exactly these pieces were written.
        self.submit(owner, at, unsafe { std::slice::from_raw_parts(pieces.as_ptr().cast(), count) })
    }

    /// Gives the receive in `at`, which has passed [`Self::check_recv`], to the back end.
    #[inline(always)]
    fn submit(&mut self, owner: LaneRef, at: SlotRef, pieces: &[Sge]) -> Result<(), PostError> {
        let (lane, wr_id) = (&self.lanes[owner], self.slots[at].wr_id());
        // SAFETY: the pieces are host memory of this domain, which the slot holds until the completion
        // or the queue's destruction. The queue has room, and the worker is its only user. A queue
        // denies receives before it is destroyed.
        unsafe {
            match (&mut self.direct, &lane.queue) {
                (Some(path), _) => path.recv(lane.handle, wr_id, pieces),
                (None, Queue::Qp(qp)) => qp.post_recv(&mut [RecvWr::new(wr_id, pieces)])?,
                (None, Queue::Srq(srq)) => srq.post_recv(&mut [RecvWr::new(wr_id, pieces)])?,
                (None, Queue::Gone | Queue::Leaked(_)) => {}
            }
        }
        Ok(())
    }
}
