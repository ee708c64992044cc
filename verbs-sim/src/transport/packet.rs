//! What goes over the wires. Both ends are on one machine, so the header is a plain structure.

use std::net::Ipv6Addr;

use super::{Network, Op};
use crate::abi::{Be, Plain, plain};
use crate::{GidKind, Status};

/// The most data in a packet: a multiple of every MTU.
pub(super) const SEGMENT: u32 = 64 << 10;
pub(super) const PSN_MASK: u32 = 0xff_ffff;

pub(super) const IMMEDIATE: u8 = 1;
pub(super) const SOLICITED: u8 = 2;
pub(super) const GLOBAL: u8 = 4;
/// The sender's QP expects a write with an immediate to take no receive.
pub(super) const UNSOLICITED: u8 = 8;

/// One segment of a request. Its answer is the same header with `answer` set.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Header {
    pub request: u64,
    pub remote_address: u64,
    /// The Q_Key, or the DC access key.
    pub key: u64,
    pub compare: u64,
    pub operand: u64,
    /// Where in the message the first segment lies. The rest follow, round the end.
    pub start: u64,
    pub source_gid: [u8; 16],
    pub dest_gid: [u8; 16],
    /// The bytes that follow the header.
    pub payload: u32,
    pub attempt: u32,
    pub source_qp: u32,
    pub dest_qp: u32,
    pub psn: u32,
    pub remote_key: u32,
    /// The length of the whole message, and this segment's place in it.
    pub total: u32,
    pub offset: u32,
    pub len: u32,
    pub mtu: u32,
    pub flow_label: u32,
    pub immediate: [u8; 4],
    pub source: u16,
    pub dest: u16,
    pub op: u8,
    pub service: u8,
    pub layer: u8,
    pub flags: u8,
    pub gid_kind: u8,
    pub service_level: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// Zero in a request.
    pub answer: [u8; 2],
    /// The sender's P_Key, inverted so that the default one is zero.
    pub inverted_pkey: u16,
}

/// The sum of the fields' sizes, which shows that there is no padding.
const SIZE: usize = 6 * 8 + 2 * 16 + 12 * 4 + 2 * 2 + 8 + 4;
const _: () = assert!(size_of::<Header>() == SIZE);

#[derive(Clone, Copy)]
pub(super) enum Answer {
    Done,
    /// Hardware would have dropped the packet.
    Silence,
    /// As `Silence`, because the port has no such QP.
    NoSuchQp,
    /// No receive is posted. Carries the responder's RNR timer.
    NotReady(u8),
    Refused(Status),
}

const REFUSALS: [Status; 3] =
    [Status::RemoteInvalidRequest, Status::RemoteAccess, Status::RemoteOperation];

plain! {
    /// InfiniBand's global route header, which is IPv6's too.
    struct Grh {
        version_class_flow: Be<u32>,
        payload_len: Be<u16>,
        next_header: u8,
        hop_limit: u8,
        source: [u8; 16],
        destination: [u8; 16],
    }
}

plain! {
    struct Ipv4Header {
        version_and_words: u8,
        type_of_service: u8,
        total_len: Be<u16>,
        _id: u16,
        fragment: Be<u16>,
        time_to_live: u8,
        protocol: u8,
        checksum: Be<u16>,
        source: [u8; 4],
        destination: [u8; 4],
    }
}

/// How many packets hardware would make of `len` bytes.
pub(super) fn packets(len: u32, mtu: u32) -> u32 {
    len.div_ceil(mtu.max(1)).max(1)
}

impl Header {
    pub fn append_to(&self, out: &mut Vec<u8>) {
        // SAFETY: the header is `SIZE` bytes of integers, without padding.
        out.extend_from_slice(&unsafe { std::mem::transmute::<Self, [u8; SIZE]>(*self) });
    }

    /// The first packet's header and payload, and what follows, if all of it has arrived.
    pub fn split(bytes: &[u8]) -> Option<(Self, &[u8], &[u8])> {
        let (header, rest) = bytes.split_first_chunk::<SIZE>()?;
        // SAFETY: any bytes are valid integers.
        let header = unsafe { std::mem::transmute::<[u8; SIZE], Self>(*header) };
        let (payload, rest) = rest.split_at_checked(header.payload as usize)?;
        Some((header, payload, rest))
    }

    pub fn op(&self) -> Op {
        let ops = [Op::Send, Op::Write, Op::Read, Op::CompareSwap, Op::FetchAdd];
        ops.into_iter().find(|&op| op as u8 == self.op).unwrap_or(Op::Nop)
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Where in the message this segment's bytes belong.
    pub fn place(&self) -> u32 {
        ((self.start + u64::from(self.offset)) % u64::from(self.total.max(1))) as u32
    }

    /// How many packets hardware would make of the payload.
    pub fn packets(&self) -> u32 {
        packets(self.payload, self.mtu)
    }

    pub fn is_last(&self) -> bool {
        self.offset + self.len == self.total
    }

    pub fn answer(&self) -> Option<Answer> {
        let [kind, detail] = self.answer;
        Some(match kind {
            0 => return None,
            1 => Answer::Done,
            2 => Answer::NoSuchQp,
            3 => Answer::NotReady(detail),
            4 => Answer::Refused(REFUSALS[usize::from(detail) % REFUSALS.len()]),
            _ => Answer::Silence,
        })
    }

    pub fn answered_with(&self, answer: Answer, payload: u32) -> Self {
        let (kind, detail) = match answer {
            Answer::Done => (1, 0),
            Answer::NoSuchQp => (2, 0),
            Answer::NotReady(timer) => (3, timer),
            Answer::Refused(status) => {
                (4, REFUSALS.iter().position(|&s| s == status).unwrap_or(0) as u8)
            }
            Answer::Silence => (5, 0),
        };
        Self { answer: [kind, detail], payload, ..*self }
    }

    pub fn network(&self) -> Network {
        match Ipv6Addr::from(self.dest_gid).to_ipv4_mapped() {
            _ if self.gid_kind != GidKind::RoceV2 as u8 => Network::Grh,
            Some(_) => Network::Ipv4,
            None => Network::Ipv6,
        }
    }

    /// The 40 bytes in front of a datagram: a GRH or an IPv6 header, or an IPv4 header at the end.
    pub fn route_header(&self) -> [u8; 40] {
        let udp = self.network() != Network::Grh;
        let protocol = if udp { 17 } else { 0x1b };
        // The transport and datagram headers, the padded data, and the checksum.
        let len = (12 + 8 + self.total.next_multiple_of(4) + 4) as u16 + if udp { 8 } else { 0 };
        if self.network() != Network::Ipv4 {
            let class_and_flow = u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
            let header = Grh {
                version_class_flow: (6 << 28 | class_and_flow).into(),
                payload_len: len.into(),
                next_header: protocol,
                hop_limit: self.hop_limit,
                source: self.source_gid,
                destination: self.dest_gid,
            };
            return Plain::read(header.bytes());
        }
        const DONT_FRAGMENT: u16 = 0x4000;
        let mut header = Ipv4Header {
            version_and_words: 0x45,
            type_of_service: self.traffic_class,
            total_len: (len + 20).into(),
            fragment: DONT_FRAGMENT.into(),
            time_to_live: self.hop_limit,
            protocol,
            source: Plain::read(&self.source_gid[12..]),
            destination: Plain::read(&self.dest_gid[12..]),
            ..Default::default()
        };
        let words = header.bytes().chunks(2).map(|pair| u32::from(Be::<u16>::read(pair).get()));
        let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
        header.checksum = (!fold(fold(words.sum())) as u16).into();
        Plain::read([Ipv4Header::default(), header].bytes())
    }
}
