//! Posting a receive.

use std::mem::MaybeUninit;

use super::Worker;
use super::id::{Id, RecvQueue};
use super::lane::{MAX_PIECES, needs};
use super::lanes::LaneRef;
use super::ledger::Ledger;
use super::library;
use super::refusal::{Refused, Why};
use super::slot::{Flags, Head, SlotRef, opcode};
use crate::memory::{Buf, Bufs};
use crate::qp::{PostError, Sge};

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
    #[inline(always)]
    pub fn recv(
        &mut self,
        queue: impl RecvQueue,
        into: impl Into<Bufs>,
        tag: u64,
    ) -> Result<(), Refused> {
        let (id, bufs, ledger) = (queue.id(), into.into(), &mut self.ledger);
        if let Some(buf) = bufs.only()
            && let Ok((owner, at)) = ledger.check_recv(id, [buf].into_iter())
            && !ledger.lanes[owner].recv_header
        {
            ledger.slots[at].sge = buf.whole();
            ledger.open_recv(owner, at, bufs, tag);
            // SAFETY: the back end is this worker's, and the receive has just been opened.
            let failure = unsafe { (ledger.backend.recv_one)(ledger, owner, at) };
            let Some(failure) = failure else { return Ok(()) };
            return self.recv_failed(owner, at, *failure);
        }
        self.recv_any(id, bufs, tag)
    }

    /// Takes several buffers and a datagram's header too, and finds the reason for a refusal.
    #[inline(never)]
    fn recv_any(&mut self, id: Id, bufs: Bufs, tag: u64) -> Result<(), Refused> {
        let ledger = &mut self.ledger;
        let (owner, at) = match ledger.check_recv(id, bufs.iter()) {
            Ok(found) => found,
            Err(why) => return Err(Refused { error: self.explain(id, why), bufs }),
        };
        let start = ledger.slots[at].index() * HEADER;
        let all = ledger.headers.as_ref().filter(|_| ledger.lanes[owner].recv_header);
        let header = all.and_then(|all| all.slice(start..start + HEADER).ok()?.sge().ok());
        let (mut pieces, mut count) = ([MaybeUninit::<Sge>::uninit(); 1 + MAX_PIECES], 0);
        let lane = &ledger.lanes[owner];
        for piece in header.into_iter().chain(bufs.iter().filter_map(|buf| lane.recv_piece(buf))) {
            pieces[count].write(piece);
            count += 1;
        }
        ledger.open_recv(owner, at, bufs, tag);
        // SAFETY: exactly these pieces were written, and they are those of the receive that has just
        // been opened.
        unsafe {
            let pieces = std::slice::from_raw_parts(pieces.as_ptr().cast(), count);
            let (lane, wr_id) = (&ledger.lanes[owner], ledger.slots[at].wr_id());
            let Some(path) = &mut ledger.direct else {
                let posted = library::recv(ledger, owner, wr_id, pieces);
                return posted.or_else(|failure| self.recv_failed(owner, at, failure));
            };
            path.recv(lane.handle, wr_id, pieces);
        }
        Ok(())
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
    fn check_recv<'a>(
        &mut self,
        id: Id,
        bufs: impl Iterator<Item = &'a Buf>,
    ) -> Result<(LaneRef, SlotRef), Why> {
        let owner = self.lanes.find_for_request(id).ok_or(Why::UnknownQueue)?;
        let lane = &self.lanes[owner];
        if lane.denied() & needs::RECV != 0 {
            return Err(Why::Denied(needs::RECV));
        }
        let mut count = 0;
        for buf in bufs {
            if buf.keys() != self.keeper.keys {
                return Err(Why::WrongDomain);
            }
            count += 1;
        }
        if count == 0 {
            return Err(Why::NoBuffer);
        }
        if count > lane.recv_sge as usize {
            return Err(Why::TooManyPieces(count, lane.recv_sge));
        }
        if lane.recv_room == 0 {
            return Err(Why::RecvQueueFull);
        }
        Ok((owner, self.slots.next_free().ok_or(Why::CqFull)?))
    }

    /// Enters a receive that has passed [`Self::check_recv`]. It is then safe to post: its pieces are
    /// host memory of this domain, which the slot holds until the completion or the queue's
    /// destruction; the queue has room, and is alive, since it denies receives before it is destroyed.
    #[inline(always)]
    fn open_recv(&mut self, owner: LaneRef, at: SlotRef, bufs: Bufs, tag: u64) {
        self.lanes[owner].recv_room -= 1;
        self.receives += 1;
        let slot = self.slots.take(at);
        (slot.tag, slot.owner, slot.lane) = (tag, self.lanes.id(owner), Some(owner));
        slot.head = Head { opcode: opcode::RECV, plain: 0, flags: Flags::RECEIVING };
        slot.hold(bufs);
    }
}
