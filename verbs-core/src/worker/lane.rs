//! Lanes: a worker's account of one queue pair or shared receive queue.

use super::backend::{QueueRef, Ring};
use super::id::Id;
use super::ledger::MAX_INLINE;
use super::slot::opcode;
use crate::cq::WcStatus;
use crate::error::Error;
use crate::memory::Buf;
use crate::memory::tally::Pin;
use crate::qp::{Destination, Qp, QpCaps, Sge, Transport};
use crate::quirks::Family;
use crate::srq::Srq;

/// The most pieces in one request.
pub(super) const MAX_PIECES: usize = 64;

/// What a request needs of its queue, as bits. The low seven are those of `SendOps`.
pub(super) mod needs {
    pub const OPS: u32 = 0x7f;
    pub const RECV: u32 = 1 << 7;
    pub const NAMED_PEER: u32 = 1 << 8;
    pub const OWN_PEER: u32 = 1 << 9;
    pub const FENCE: u32 = 1 << 10;
    pub const INLINE_WRITE: u32 = 1 << 11;
    /// An immediate value on a read or an atomic. No queue allows it.
    pub const STRAY_IMM: u32 = 1 << 12;
}

/// The C object behind a lane.
#[derive(Default)]
pub(super) enum Queue {
    Qp(Box<Qp>),
    Srq(Srq),
    /// Destroyed: the device is done with its requests.
    #[default]
    Gone,
    /// A destroy failed, so the device may use its requests' memory for ever.
    Leaked(Error),
}

#[derive(Default)]
pub(super) struct Lane {
    /// The [`needs`] that it does not meet now. One test covers state, operation and destination.
    denied: u32,
    /// By opcode, the length of the longest request that it takes now for its own peer, or 0. So one
    /// test covers the length too.
    longest: [u32; opcode::RECV as usize],
    /// A count of the sends that were posted, and its value when the queue is full. It never wraps.
    pub(super) head: u64,
    pub(super) limit: u64,
    pub(super) send_depth: u64,
    pub(super) max_send_len: u32,
    pub(super) max_rdma_len: u32,
    pub(super) max_inline: u32,
    /// Where requests go that name no peer, on a transport that is not connected.
    pub(super) own_peer: Destination,
    /// Hands its staged sends over.
    pub(super) ring: Ring,
    /// What the back end knows the queue by.
    pub(super) handle: QueueRef,

    pub(super) recv_room: u32,
    pub(super) recv_depth: u32,
    pub(super) recv_sge: u32,
    /// The shortest and the longest piece of a receive.
    piece_lengths: (u32, u32),
    /// Each receive starts with the 40 bytes of a datagram's header.
    pub(super) recv_header: bool,
    /// Its receives say who sent them, or which queue pair took them.
    pub(super) recv_origin: bool,

    pub(super) queue: Queue,
    pub(super) details: Box<Details>,
}

/// What no request on a healthy queue reads.
#[derive(Default)]
pub(super) struct Details {
    /// `None` for an SRQ.
    pub(super) caps: Option<QpCaps>,
    pub(super) qp_num: u32,
    pub(super) srq: Option<Id>,
    /// Holds the address handle of `own_peer`.
    pub(super) own_peer_pin: Option<Pin>,
    /// Why it failed: its first error, or failing that its first flush.
    pub(super) error: Option<Error>,
    /// The status behind `error`, if a completion gave it.
    pub(super) cause: Option<WcStatus>,
}

impl Lane {
    pub(super) fn for_qp(qp: Qp, srq: Option<Id>) -> Self {
        let (asked, granted) = (&qp.spec().0, *qp.caps());
        let pieces = |granted: u32| granted.min(MAX_PIECES as u32);
        // The depths that were asked for, not the provider's rounding, so that they are predictable.
        let caps = QpCaps {
            send_depth: asked.send_depth.min(granted.send_depth),
            recv_depth: asked.recv_depth.min(granted.recv_depth),
            send_sge: pieces(granted.send_sge),
            write_sge: pieces(granted.write_sge),
            read_sge: pieces(granted.read_sge),
            recv_sge: pieces(granted.recv_sge),
            max_inline: granted.max_inline.min(MAX_INLINE as u32),
            ..granted
        };
        let mut lane = Self {
            denied: if caps.recv_depth > 0 { !needs::RECV } else { !0 },
            send_depth: caps.send_depth.into(),
            max_send_len: caps.max_send_len,
            max_rdma_len: caps.max_rdma_len,
            max_inline: caps.max_inline,
            recv_room: caps.recv_depth,
            recv_depth: caps.recv_depth,
            recv_sge: caps.recv_sge,
            piece_lengths: piece_lengths(qp.context()),
            recv_header: caps.transport == Transport::Ud,
            recv_origin: matches!(caps.transport, Transport::Ud | Transport::Srd),
            details: Box::new(Details {
                caps: Some(caps),
                qp_num: qp.qp_num(),
                srq,
                ..Details::default()
            }),
            queue: Queue::Qp(Box::new(qp)),
            ..Self::default()
        };
        if !caps.transport.is_connected() {
            lane.allow_sends(needs::NAMED_PEER);
        }
        lane
    }

    pub(super) fn for_srq(srq: Srq, options: &crate::SrqOptions) -> Self {
        Self {
            denied: !needs::RECV,
            recv_room: options.depth,
            recv_depth: options.depth,
            recv_sge: options.sge.min(MAX_PIECES as u32),
            piece_lengths: piece_lengths(srq.context()),
            recv_header: options.for_ud,
            recv_origin: true,
            queue: Queue::Srq(srq),
            ..Self::default()
        }
    }

    /// Lets it send, to the kind of peer that `addressing` says.
    pub(super) fn allow_sends(&mut self, addressing: u32) {
        let (Queue::Qp(qp), Some(caps), None) =
            (&self.queue, self.details.caps, &self.details.error)
        else {
            return;
        };
        let mut allowed = addressing | caps.ops.bits() as u32 & needs::OPS;
        if caps.inline_write {
            allowed |= needs::INLINE_WRITE;
        }
        // Only transports with reads have a fence, and libefa refuses the flag.
        if qp.context().family() != Family::Efa
            && matches!(caps.transport, Transport::Rc | Transport::Dci)
        {
            allowed |= needs::FENCE;
        }
        if caps.send_depth > 0 {
            self.deny(self.denied & !allowed);
        }
    }

    #[inline(always)]
    pub(super) fn denied(&self) -> u32 {
        self.denied
    }

    /// Replaces the [`needs`] that it does not meet.
    pub(super) fn deny(&mut self, needs: u32) {
        self.denied = needs;
        for (opcode, longest) in (0..).zip(&mut self.longest) {
            let is_send = matches!(opcode, opcode::SEND | opcode::SEND_IMM);
            let most = if is_send { self.max_send_len } else { self.max_rdma_len };
            *longest = if needs & (1 << opcode | needs::OWN_PEER) == 0 { most } else { 0 };
        }
    }

    /// Whether it takes a request of that opcode and length for its own peer, and the length is not 0.
    #[inline(always)]
    pub(super) fn takes(&self, opcode: u8, len: usize) -> bool {
        let longest = self.longest[usize::from(opcode)];
        u32::try_from(len).is_ok_and(|len| len.wrapping_sub(1) < longest)
    }

    /// The piece that a receive's buffer becomes, if any.
    #[inline]
    pub(super) fn recv_piece(&self, buf: &Buf) -> Option<Sge> {
        let (whole, (least, most)) = (buf.whole(), self.piece_lengths);
        (whole.len() >= least)
            .then(|| Sge::new(whole.address(), whole.len().min(most), whole.lkey()))
    }

    /// Stops it taking requests. The first real error is kept, and flushes do not hide it.
    pub(super) fn fail(&mut self, status: Option<WcStatus>, error: impl FnOnce() -> Error) {
        self.deny(!0);
        let flush = status == Some(WcStatus::WR_FLUSH_ERR);
        let only_flushed = self.details.cause == Some(WcStatus::WR_FLUSH_ERR);
        if self.details.error.is_none() || only_flushed && !flush {
            (self.details.error, self.details.cause) = (Some(error()), status);
        }
    }

    #[inline]
    pub(super) fn qp(&self) -> Option<&Qp> {
        match &self.queue {
            Queue::Qp(qp) => Some(qp),
            _ => None,
        }
    }

    /// Sends that are staged or have had no completion.
    #[inline]
    pub(super) fn sends_outstanding(&self) -> u32 {
        (self.send_depth - (self.limit - self.head)) as u32
    }

    pub(super) fn recvs_outstanding(&self) -> u32 {
        self.recv_depth - self.recv_room
    }

    /// The most requests that it can have at once.
    pub(super) fn depth(&self) -> usize {
        self.send_depth as usize + self.recv_depth as usize
    }

    /// The most pins that its requests' lists can hold at once.
    pub(super) fn list_pins(&self) -> usize {
        self.send_depth as usize * self.details.caps.map_or(0, |caps| caps.send_sge as usize)
    }
}

fn piece_lengths(context: &crate::Context) -> (u32, u32) {
    context.family().recv_piece_lengths(context.device().is_iwarp())
}
