//! Posting a receive.

use super::Worker;
use super::backend::NotPosted;
use super::id::{Id, RecvQueue};
use super::refusal::Refused;
use super::source::Sink;
use super::source::sealed::Entry;
use crate::memory::Bufs;

impl Worker {
    /// Posts a receive to a queue pair or an SRQ, at once. It is reported by exactly one
    /// [`Done`](crate::Done) that carries `tag`.
    ///
    /// `into` is a [`Buf`](crate::Buf), or several to scatter over. The message may fill their whole
    /// capacity, and their lengths are set to what arrived. On UD that is the payload alone.
    ///
    /// A queue pair takes receives from its creation on. Post them before the peer sends.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, b, .. } = pair();
    /// worker.recv(b, pd.alloc_buf(4096)?, 1)?;
    /// # worker.post(a, Op::send_inline(b"hello"), 2)?;
    /// loop {
    ///     if let Event::Done(done) = worker.wait(Duration::from_secs(5))? && done.tag() == 1 {
    ///         assert_eq!(done.data(), b"hello");
    ///         break;
    ///     }
    /// }
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// A refused receive has had no effect, and its buffers are in the error.
    /// - `QueueFull` if the receive queue or the CQ has no room. It is `OutOfMemory` if receives hold
    ///   all of the CQ.
    /// - `QpFailed`, `UnknownId`, and `InvalidState` if the queue has a ring.
    /// - `InvalidInput` without a buffer, and if the queue pair has no receive queue of its own.
    /// - `TooManySges`, and `WrongDomain` for another domain's buffers.
    #[doc(alias = "ibv_post_recv", alias = "ibv_post_srq_recv")]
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

    /// As [`recv`](Self::recv), into any [`Sink`]: ranges of regions, alone or beside buffers, such as a
    /// header's `Buf` and a slice for the payload. A region stays registered until the [`Done`](crate::Done),
    /// whose `len` says how much of all the memory was filled.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, b, .. } = pair_on("mlx5", Rc::new().recv_sge(2));
    /// let payload = pd.alloc_region(4096, Access::LOCAL_WRITE)?;
    /// worker.recv_into(b, (pd.alloc_buf(8)?, &payload), 1)?;
    /// worker.post(a, Op::send_inline(b"a headerthe rest"), 2)?;
    /// # let received = [(); 2].map(|()| next_done(&mut worker)).into_iter().find(|it| it.tag() == 1).unwrap();
    /// assert_eq!(received.data(), b"a header");
    /// assert_eq!(payload.to_vec(..received.len() - 8)?, b"the rest");
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// Regions make it allocate a list, which the worker keeps for later receives. They can have any size,
    /// but a message must be under 2 GiB, or under 4 GiB on siw.
    ///
    /// A region that the CPU cannot access, such as a GPU's, needs a queue whose messages the device itself
    /// puts in place. EFA's are. On mlx5, create the queue pair with `DISABLE_SCATTER_TO_CQE`, and on an SRQ
    /// every one of them.
    ///
    /// Leave the ranges to the receive until it is reported. With libefa before rdma-core 46 and libirdma
    /// before 52, its first 8 bytes hold a marker meanwhile, and their old contents can be put back over
    /// whatever a peer's write has left there.
    ///
    /// # Errors
    /// As for `recv`, and:
    /// - `PermissionDenied` for a region without `LOCAL_WRITE`.
    /// - `Unsupported` for device memory on any other queue. With libefa before rdma-core 46 and libirdma
    ///   before 52, also for any device memory, and for a buffer behind a region that starts the receive.
    #[doc(alias = "ibv_post_recv", alias = "ibv_post_srq_recv")]
    pub fn recv_into(
        &mut self,
        queue: impl RecvQueue,
        into: impl Sink,
        tag: u64,
    ) -> Result<(), Refused> {
        self.recv_sink(queue.id(), into, tag)
    }

    /// As [`recv`](Self::recv), without any memory. That is enough for a write with an immediate value, and
    /// for an empty send. Any other message fails it.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, b, .. } = pair();
    /// # let (near, far) = (pd.alloc_buf(64)?, pd.alloc_region(64, Access::REMOTE_WRITE)?);
    /// worker.recv_empty(b, 1)?;
    /// worker.post(a, Op::write(near, far.remote()).with_imm(7), 2)?;
    /// # let received = [(); 2].map(|()| next_done(&mut worker)).into_iter().find(|it| it.tag() == 1).unwrap();
    /// assert_eq!((received.kind(), received.imm()), (OpKind::RecvWrite, Some(7)));
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for `recv`.
    pub fn recv_empty(&mut self, queue: impl RecvQueue, tag: u64) -> Result<(), Refused> {
        self.recv_sink(queue.id(), Bufs::new(), tag)
    }

    pub(super) fn recv_sink(&mut self, id: Id, into: impl Sink, tag: u64) -> Result<(), Refused> {
        let (mut has_bufs, mut has_regions) = (false, false);
        _ = into.each(|entry| match entry {
            Entry::Buf(_) => has_bufs = true,
            Entry::Slice(_) => has_regions = true,
        });
        if has_bufs && !has_regions {
            return self.recv_any(id, into.into_bufs().unwrap_or_default(), tag);
        }
        let posted = self.engine.scattered_recv(id, into, tag);
        posted.map_err(|(why, bufs)| self.refuse_recv(id, why, bufs))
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
