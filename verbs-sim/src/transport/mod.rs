//! Moves data between queue pairs, for every device and service.
//!
//! A message travels as segments of up to 64 KiB. The wires lose nothing, so where hardware would
//! stay silent the responder says so, and the requester waits out its timeout. A peer that is
//! merely slow therefore never fails a request.

mod packet;
mod requester;
mod responder;

pub(crate) use requester::Request;
pub(crate) use responder::Incoming;

use crate::Status;
use crate::fabric::LinkId;
use crate::nic::Core;
use crate::nic::indirect::KeyChange;
use crate::nic::port::Address;
use packet::Header;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Op {
    #[default]
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    /// Completes without sending anything.
    Nop,
}

impl Op {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether data comes back to the requester.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }
}

/// A range of registered memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sge {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

fn total_len(list: &[Sge]) -> u64 {
    list.iter().map(|entry| u64::from(entry.len)).sum()
}

/// Where a request on an unconnected QP goes. The address's port is the QP's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Destination {
    pub address: Address,
    pub qp: u32,
    /// The Q_Key, or the DC access key.
    pub key: u64,
}

/// A decoded send descriptor.
#[derive(Default)]
pub(crate) struct SendWork {
    /// The device's own, returned in the completion.
    pub id: u64,
    pub op: Op,
    /// Fails the request in its turn: the descriptor is malformed.
    pub error: Option<Status>,
    pub signalled: bool,
    pub solicited: bool,
    pub fence: bool,
    pub immediate: Option<[u8; 4]>,
    /// The message is `inline` followed by `list`.
    pub inline: Vec<u8>,
    pub list: Vec<Sge>,
    pub remote_address: u64,
    pub remote_key: u32,
    pub compare: u64,
    /// The value to swap in, or to add.
    pub operand: u64,
    pub destination: Option<Destination>,
    /// What a `Nop` does to an indirect key, once the requests before it have completed.
    pub key_change: Option<Box<KeyChange>>,
}

/// A decoded receive descriptor.
#[derive(Default)]
pub(crate) struct RecvWork {
    /// The device's own, returned in the completion.
    pub id: u64,
    pub list: Vec<Sge>,
}

/// The sender of a received message.
#[derive(Clone, Copy, Default)]
pub(crate) struct Source {
    pub qp: u32,
    /// 0 off InfiniBand.
    pub lid: u16,
    pub service_level: u8,
    /// Present if the message had a global route header.
    pub gid: Option<[u8; 16]>,
    /// Present if the message came over Ethernet to an unconnected QP.
    pub datagram_network: Option<Network>,
}

/// The header that routes a packet. RoCE v2 has UDP inside either kind of IP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Network {
    Grh,
    Ipv6,
    Ipv4,
}

/// The end of a request.
pub(crate) struct Completion {
    pub qp: u32,
    /// From [`QpRings::owner`](crate::devices::QpRings::owner).
    pub owner: u32,
    pub id: u64,
    pub send_queue: bool,
    pub result: Result<(), Status>,
    /// On the receive queue, what the peer did: `Send`, or `Write` with an immediate.
    pub op: Op,
    pub len: u32,
    pub immediate: Option<[u8; 4]>,
    pub solicited: bool,
    pub source: Source,
    /// Data that was not written to the request's buffer, and belongs in the entry.
    pub data: Vec<u8>,
}

impl Completion {
    pub fn of_receive(qp: u32, work: &RecvWork, result: Result<(), Status>) -> Self {
        Self {
            qp,
            owner: 0,
            id: work.id,
            send_queue: false,
            result,
            op: Op::Send,
            len: 0,
            immediate: None,
            solicited: false,
            source: Source::default(),
            data: Vec::new(),
        }
    }

    pub fn of_send(qp: u32, work: &SendWork, result: Result<(), Status>) -> Self {
        let plain = Self::of_receive(qp, &RecvWork::default(), result);
        Self { id: work.id, send_queue: true, op: work.op, immediate: work.immediate, ..plain }
    }
}

impl Core {
    /// Acts on the packets that have arrived on a link, and says whether anything had.
    pub fn receive(&mut self, link: LinkId) -> bool {
        let Some(bytes) = self.wires.receive(link) else {
            self.link_closed(link);
            return false;
        };
        let mut rest = &bytes[..];
        while let Some((header, payload, after)) = Header::split(rest) {
            match header.answer() {
                None => self.respond(link, &header, payload),
                Some(answer) => self.answered(&header, answer, payload),
            }
            rest = after;
        }
        let (used, any) = (bytes.len() - rest.len(), !bytes.is_empty());
        self.wires.consumed(link, bytes, used);
        any
    }
}
