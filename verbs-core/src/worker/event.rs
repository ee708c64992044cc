//! What a worker reports.

use std::time::{Duration, SystemTime};
use std::{fmt, io};

use super::id::{Id, QpId, RingId};
use super::opcode::Opcode;
use super::outcome::{Flags, Head, Notes, Outcome};
use crate::cq::WcStatus;
use crate::device::Gid;
use crate::error::{Error, ErrorKind};
use crate::memory::{Buf, Bufs};
use crate::qp::PeerName;

/// Something that has happened in a [`Worker`](crate::Worker).
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A request has ended, well or badly.
    Done(Done),
    /// A peer wrote with an immediate value and used up no receive. Only EFA does this, on queue
    /// pairs that asked for it.
    Unsolicited(Unsolicited),
    /// Messages have arrived in a [`RecvRing`](crate::RecvRing), or its queue has ended. Read it until
    /// it has no more, since messages that are left there raise no second event.
    Messages(RingId),
    /// The worker's [waker](crate::Worker::waker) has ended a wait.
    Woken,
}

impl Event {
    /// The report of a request, if that is what this is.
    #[inline]
    pub fn into_done(self) -> Option<Done> {
        match self {
            Self::Done(done) => Some(done),
            Self::Unsolicited(_) | Self::Messages(_) | Self::Woken => None,
        }
    }
}

/// What kind of request a [`Done`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OpKind {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// A receive.
    Recv,
    /// A receive that the peer's write with an immediate value used up. Its buffer is empty, and
    /// its length is what the peer wrote into a region.
    RecvWrite,
}

/// The one report of a work request: what its work completion said, with the buffers that it took. Dropping it returns them to their
/// pools.
///
/// A failed request has no length, immediate value, sender or stamps. Its buffers keep their
/// lengths, and those that it was to fill hold unspecified bytes. If its queue could not be
/// destroyed they are leaked instead, since the device may still use them.
///
/// ```
/// # use verbs_doctest::*;
/// # let Pair { pd, mut worker, a, b, .. } = pair();
/// # worker.recv(b, pd.alloc_buf(64)?, 1)?;
/// # worker.post(a, Op::send_inline(b"hello").with_imm(7), 2)?;
/// # for _ in 0..2 {
/// if let Event::Done(mut done) = worker.wait(Duration::from_secs(5))? {
///     match (done.kind(), done.result()) {
///         (OpKind::Recv, Ok(())) => {
///             assert_eq!((done.data(), done.imm()), (&b"hello"[..], Some(7)));
///             worker.recv(b, done.take_buf().unwrap(), done.tag())?; // the same buffer again
///         }
///         (_, Ok(())) => {}
///         (_, Err(failure)) if failure.is_flushed() => {} // another request has the cause
///         (_, Err(failure)) => return Err(failure.into()),
///     }
/// }
/// # }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_wc")]
pub struct Done {
    pub(super) tag: u64,
    pub(super) qp: Id,
    pub(super) head: Head,
    /// [`Flags::FAILED`] again. Where the compiler knows it, it drops a caller's test for success.
    pub(super) failed: bool,
    pub(super) len: usize,
    pub(super) bufs: Bufs,
    pub(super) outcome: Outcome,
}

impl Done {
    /// The tag that the request was posted with.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The queue pair that carried the request, which may have been closed since. It is `None` only
    /// for a receive that was still in its SRQ when that closed.
    #[inline]
    pub fn qp(&self) -> Option<QpId> {
        (self.qp != Id::NONE).then_some(QpId(self.qp))
    }

    /// What kind of request it was.
    #[inline]
    pub fn kind(&self) -> OpKind {
        match self.head.opcode {
            _ if self.head.notes.contains(Notes::WRITTEN) => OpKind::RecvWrite,
            _ if self.head.flags.contains(Flags::RECV) => OpKind::Recv,
            Opcode::Write | Opcode::WriteImm => OpKind::Write,
            Opcode::Send | Opcode::SendImm => OpKind::Send,
            Opcode::Read => OpKind::Read,
            Opcode::CompareSwap => OpKind::CompareSwap,
            Opcode::FetchAdd => OpKind::FetchAdd,
        }
    }

    /// Whether the request succeeded.
    #[inline]
    pub fn is_ok(&self) -> bool {
        !self.failed
    }

    /// How the request ended.
    ///
    /// # Errors
    /// The [`Failure`], with the work completion's status. As an [`Error`] its kind is `RequestFailed`.
    #[inline]
    pub fn result(&self) -> Result<(), Failure> {
        self.outcome.result(self.failed)
    }

    /// How many bytes were moved; 0 after a failure.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no bytes were moved.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The immediate value that came with a receive.
    #[inline]
    pub fn imm(&self) -> Option<u32> {
        self.head.notes.contains(Notes::IMM).then_some(self.outcome.imm)
    }

    /// Who sent what a UD or SRD queue pair received. See
    /// [`Worker::reply_to`](crate::Worker::reply_to).
    #[inline]
    pub fn sender(&self) -> Option<Sender> {
        self.outcome.sender(self.qp, self.head.notes)
    }

    /// When the request completed, on the [device's clock](crate::Context::read_clock), if the CQ
    /// has [timestamps](crate::CqOptions::timestamps). On an ordered queue a send is sure to have
    /// one only if it ends a doorbell, or is [signaled](crate::Op::signaled).
    #[inline]
    pub fn timestamp(&self) -> Option<u64> {
        self.head.notes.contains(Notes::TIMESTAMP).then_some(self.outcome.timestamp)
    }

    /// As [`timestamp`](Self::timestamp), but the time of day, if the CQ has a
    /// [wall clock](crate::CqOptions::wall_clock).
    pub fn wall_clock(&self) -> Option<SystemTime> {
        let since_epoch = Duration::from_nanos(self.outcome.wall_clock);
        self.head.notes.contains(Notes::WALL_CLOCK).then(|| SystemTime::UNIX_EPOCH + since_epoch)
    }

    /// The bytes of the request's buffer, or of the first of them. There are none if it had no
    /// buffer, or failed.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.bufs.iter().next().filter(|_| self.is_ok()).map_or(&[], |buf| buf)
    }

    /// Takes the request's buffer out, or the next of them.
    #[inline]
    pub fn take_buf(&mut self) -> Option<Buf> {
        self.bufs.next()
    }

    /// The request's buffer, or the first of them.
    #[inline]
    pub fn into_buf(mut self) -> Option<Buf> {
        self.take_buf()
    }

    /// The request's buffers, in the order that they were posted in.
    #[inline]
    pub fn into_bufs(self) -> Bufs {
        self.bufs
    }

    /// What stands in for a report that someone else has taken.
    #[cfg(feature = "tokio")]
    pub(super) fn lost(qp: Id, head: Head) -> Self {
        let outcome = Outcome { status: WcStatus::WR_FLUSH_ERR, ..Outcome::default() };
        Self { tag: 0, qp, head, failed: true, len: 0, bufs: Bufs::new(), outcome }
    }

    /// The peer that a failed request named.
    pub(super) fn named_peer(&self) -> Option<PeerName> {
        let Outcome { src_qp: qp_num, slid: lid, sgid: gid, .. } = self.outcome;
        self.head.notes.contains(Notes::NAMED_PEER).then_some(PeerName { qp_num, lid, gid })
    }
}

impl fmt::Debug for Done {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Done")
            .field("tag", &self.tag)
            .field("kind", &self.kind())
            .field("result", &self.result())
            .field("len", &self.len)
            .field("imm", &self.imm())
            .field("bufs", &self.bufs)
            .finish_non_exhaustive()
    }
}

/// A peer's write with an immediate value that belongs to no request.
#[derive(Clone, Copy)]
pub struct Unsolicited {
    pub(super) qp: Id,
    pub(super) notes: Notes,
    pub(super) len: u32,
    pub(super) outcome: Outcome,
}

impl Unsolicited {
    /// The queue pair that it arrived on.
    pub fn qp(&self) -> QpId {
        QpId(self.qp)
    }

    /// Whether the write arrived well.
    ///
    /// # Errors
    /// As for [`Done::result`].
    pub fn result(&self) -> Result<(), Failure> {
        self.outcome.result(!self.outcome.status.is_success())
    }

    /// How many bytes the peer wrote; 0 after a failure.
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether the peer wrote no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The immediate value, unless the write failed.
    pub fn imm(&self) -> Option<u32> {
        self.notes.contains(Notes::IMM).then_some(self.outcome.imm)
    }

    /// Who wrote, unless the write failed.
    pub fn sender(&self) -> Option<Sender> {
        self.outcome.sender(self.qp, self.notes)
    }
}

impl fmt::Debug for Unsolicited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unsolicited")
            .field("result", &self.result())
            .field("len", &self.len)
            .field("imm", &self.imm())
            .finish_non_exhaustive()
    }
}

/// Where a datagram came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sender {
    pub(super) received_on: QpId,
    pub(super) qp_num: u32,
    pub(super) lid: u16,
    pub(super) gid: Option<Gid>,
}

impl Sender {
    /// The sender's QP number.
    pub fn qp_num(&self) -> u32 {
        self.qp_num
    }

    /// The sender's LID, on InfiniBand. On EFA it is the number of the address handle that this
    /// side has for the sender, or 0xffff if it has none.
    pub fn lid(&self) -> u16 {
        self.lid
    }

    /// The sender's GID, if the datagram had a global route. EFA gives it only for a sender that
    /// this side has no address handle for, and only on a CQ that asked for it.
    pub fn gid(&self) -> Option<Gid> {
        self.gid
    }
}

impl Outcome {
    #[inline]
    pub(super) fn result(&self, failed: bool) -> Result<(), Failure> {
        let Self { status, vendor_err, cause, .. } = *self;
        if failed { Err(Failure { status, vendor_err, cause }) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn sender(&self, qp: Id, notes: Notes) -> Option<Sender> {
        notes.contains(Notes::SENDER).then(|| Sender {
            received_on: QpId(qp),
            qp_num: self.src_qp,
            lid: self.slid,
            gid: notes.contains(Notes::SENDER_GID).then_some(self.sgid),
        })
    }
}

/// How a request failed. It converts to an [`Error`] of kind `RequestFailed`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Failure {
    pub(super) status: WcStatus,
    pub(super) vendor_err: u32,
    pub(super) cause: WcStatus,
}

impl Failure {
    /// The completion's status.
    pub fn status(&self) -> WcStatus {
        self.status
    }

    /// The vendor's own code.
    pub fn vendor_err(&self) -> u32 {
        self.vendor_err
    }

    /// Whether the request was cut off because its queue failed or closed. It may have taken
    /// effect all the same.
    pub fn is_flushed(&self) -> bool {
        self.status == WcStatus::WR_FLUSH_ERR
    }

    /// For a flushed request, the status that had made its queue pair fail, if one had been seen.
    /// [`Worker::qp_error`](crate::Worker::qp_error) has the whole story.
    pub fn cause(&self) -> Option<WcStatus> {
        let real = !matches!(self.cause, WcStatus::SUCCESS | WcStatus::WR_FLUSH_ERR);
        (self.is_flushed() && real).then_some(self.cause)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause() {
            Some(cause) => write!(f, "a request was flushed after another failed: {cause}")?,
            None if self.is_flushed() => {
                f.write_str("a request was flushed: its queue failed or closed")?
            }
            None => write!(f, "a request failed: {}", self.status)?,
        }
        if let Some(hint) = self.cause().unwrap_or(self.status).hint(self.vendor_err) {
            write!(f, " ({hint})")?;
        }
        if self.vendor_err != 0 && !self.is_flushed() {
            write!(f, ", vendor code {:#x}", self.vendor_err)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.status)
    }
}

impl std::error::Error for Failure {}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(ErrorKind::RequestFailed, failure.to_string())
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        Error::from(failure).into()
    }
}
