//! What a receive ring is made from, and what it lends.

use std::fmt;

use super::event::{Failure, OpKind, Sender};
use super::id::{Id, QpId};
use super::outcome::{Notes, Outcome};

/// The shape of a [`RecvRing`](crate::RecvRing).
#[derive(Clone, Debug)]
#[must_use]
pub struct RingOptions {
    pub(super) buf_len: usize,
    pub(super) depth: Option<u32>,
    pub(super) senders: bool,
}

impl RingOptions {
    /// Buffers for messages of up to `buf_len` bytes. With 0 the ring has none, which is enough for
    /// writes with an immediate value, and for empty sends.
    pub fn new(buf_len: usize) -> Self {
        Self { buf_len, depth: None, senders: false }
    }

    /// How many receives it has. The default, and the most, is the queue's receive depth.
    pub fn depth(self, depth: u32) -> Self {
        Self { depth: Some(depth), ..self }
    }

    /// Reads each datagram's [sender](Message::sender), which takes time.
    pub fn senders(self) -> Self {
        Self { senders: true, ..self }
    }
}

/// What one receive of a [`RecvRing`](crate::RecvRing) got. It borrows the ring, and the receive is
/// not posted again while it lives.
///
/// A failed one has no bytes, length, immediate value or sender.
#[derive(Clone, Copy)]
pub struct Message<'ring> {
    pub(super) data: &'ring [u8],
    pub(super) len: u32,
    pub(super) imm: u32,
    pub(super) notes: Notes,
    pub(super) qp: Id,
    pub(super) outcome: &'ring Outcome,
}

impl<'ring> Message<'ring> {
    /// The bytes that were sent. A write with an immediate value has none.
    #[inline]
    pub fn data(&self) -> &'ring [u8] {
        self.data
    }

    /// How many bytes were sent, or written into a region.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether no bytes were moved.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// [`OpKind::Recv`] or [`OpKind::RecvWrite`].
    #[inline]
    pub fn kind(&self) -> OpKind {
        if self.notes.contains(Notes::WRITTEN) { OpKind::RecvWrite } else { OpKind::Recv }
    }

    /// Whether it arrived well.
    #[inline]
    pub fn is_ok(&self) -> bool {
        !self.notes.contains(Notes::FAILED)
    }

    /// How the receive ended.
    ///
    /// # Errors
    /// A [`Failure`] for a message that is longer than the buffers, and on an SRQ if the queue pair that
    /// had taken the receive has failed.
    #[inline]
    pub fn result(&self) -> Result<(), Failure> {
        self.outcome.result(!self.is_ok())
    }

    /// The immediate value that came with it.
    #[inline]
    pub fn imm(&self) -> Option<u32> {
        self.notes.contains(Notes::IMM).then_some(self.imm)
    }

    /// The queue pair that it arrived on, which may have been closed since. It is `None` only on an
    /// SRQ, for a queue pair that was closed and could not be destroyed.
    #[inline]
    pub fn qp(&self) -> Option<QpId> {
        (self.qp != Id::NONE).then_some(QpId(self.qp))
    }

    /// Who sent a datagram, if the ring was made with [`senders`](RingOptions::senders).
    #[inline]
    pub fn sender(&self) -> Option<Sender> {
        self.outcome.sender(self.qp, self.notes)
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("kind", &self.kind())
            .field("result", &self.result())
            .field("len", &self.len)
            .field("imm", &self.imm())
            .finish_non_exhaustive()
    }
}
