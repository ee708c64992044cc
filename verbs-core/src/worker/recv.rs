//! Posting a receive.

use super::Worker;
use super::backend::NotPosted;
use super::id::{Id, RecvQueue};
use super::refusal::Refused;
use crate::memory::Bufs;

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
        match self.engine.simple_recv(queue.id(), into.into(), tag) {
            Ok(posted) => posted.map_err(|(why, bufs)| self.refuse_recv(queue.id(), why, bufs)),
            Err(bufs) => self.recv_any(queue.id(), bufs, tag),
        }
    }

    /// Takes several buffers and a GRH too, and finds the reason for a refusal.
    #[inline(never)]
    fn recv_any(&mut self, id: Id, bufs: Bufs, tag: u64) -> Result<(), Refused> {
        self.engine.recv(id, bufs, tag).map_err(|(why, bufs)| self.refuse_recv(id, why, bufs))
    }

    #[cold]
    fn refuse_recv(&self, id: Id, why: NotPosted, bufs: Bufs) -> Refused {
        match why {
            NotPosted::Checked(why) => Refused { error: self.explain(id, why), bufs },
            NotPosted::Provider(error) => Refused { error, bufs },
        }
    }
}
