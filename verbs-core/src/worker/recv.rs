//! Posting a receive.

use std::mem::MaybeUninit;

use super::Worker;
use super::id::{Id, RecvQueue};
use super::lane::{MAX_PIECES, Queue, needs};
use super::refusal::{Refused, Why};
use super::slot::{Flags, Head, SlotRef, opcode};
use crate::memory::Bufs;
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
        let (at, posted) = match self.offer(id, &bufs) {
            Ok(offered) => offered,
            Err(why) => return Err(Refused { error: self.explain(id, why), bufs }),
        };
        let ledger = &mut self.ledger;
        let unsure = match posted {
            Ok(()) => None,
            Err(failure) if failure.posted() == Some(0) => {
                ledger.slots.release(at);
                return Err(Refused { error: failure.into(), bufs });
            }
            Err(failure) => Some(failure.into()),
        };
        let slot = &mut ledger.slots[at];
        (slot.tag, slot.owner, slot.lane) = (tag, id, None);
        slot.head = Head { opcode: opcode::RECV, plain: opcode::NONE, flags: Flags::PENDING };
        slot.hold(bufs);
        if let Some(lane) = ledger.lanes.get_mut(id) {
            lane.recv_room -= 1;
        }
        ledger.receives += 1;
        ledger.expected += 1;
        // The device may have the receive, so its buffers come back as any others would.
        if let Some(error) = unsure {
            self.provider_failed(id, error);
        }
        Ok(())
    }

    /// Checks the receive, takes a slot for it, and gives it to the provider.
    #[inline]
    fn offer(&mut self, id: Id, bufs: &Bufs) -> Result<(SlotRef, Result<(), PostError>), Why> {
        let ledger = &mut self.ledger;
        let lane = ledger.lanes.get(id).ok_or(Why::UnknownQueue)?;
        if lane.denied & needs::RECV != 0 {
            return Err(Why::Denied(needs::RECV));
        }
        // The first place is for a datagram's header.
        let mut pieces = [MaybeUninit::<Sge>::uninit(); 1 + MAX_PIECES];
        let mut count = 0;
        for buf in bufs.iter() {
            if buf.keys() != ledger.keeper.keys {
                return Err(Why::WrongDomain);
            }
            count += 1;
            if count > lane.recv_sge as usize {
                return Err(Why::TooManyPieces(bufs.iter().count(), lane.recv_sge));
            }
            pieces[count].write(buf.whole());
        }
        if count == 0 {
            return Err(Why::NoBuffer);
        }
        if lane.recv_room == 0 {
            return Err(Why::RecvQueueFull);
        }
        let at = ledger.slots.next_free().ok_or(Why::CqFull)?;
        let mut first = 1;
        if lane.recv_header {
            let start = ledger.slots[at].index() * HEADER;
            let header =
                ledger.headers.as_ref().and_then(|all| all.slice(start..start + HEADER).ok());
            pieces[0].write(header.and_then(|header| header.sge().ok()).ok_or(Why::NoBuffer)?);
            first = 0;
        }
        // SAFETY: exactly these pieces were written above.
        let pieces = unsafe {
            std::slice::from_raw_parts(pieces[first..].as_ptr().cast(), count + 1 - first)
        };
        let wr_id = ledger.slots.take(at).wr_id;
        let request = &mut [RecvWr::new(wr_id, pieces)];
        // SAFETY: the pieces are host memory of this domain. Unless the provider says that it did
        // not take the receive, the caller moves the buffers into the slot, which holds them until
        // the completion or the queue's destruction. The worker is the queue's only user.
        let posted = unsafe {
            match (&lane.queue, &mut ledger.direct) {
                (Queue::Gone | Queue::Leaked(_), _) => {
                    ledger.slots.release(at);
                    return Err(Why::Denied(needs::RECV));
                }
                (_, Some(path)) => {
                    path.recv(lane.handle, wr_id, pieces);
                    Ok(())
                }
                (Queue::Qp(qp), None) => qp.post_recv(request),
                (Queue::Srq(srq), None) => srq.post_recv(request),
            }
        };
        Ok((at, posted))
    }
}
