//! A QP's send and receive rings, and their descriptors.

use std::sync::{Arc, Mutex};

use super::Efa;
use super::capabilities::{
    MAX_BATCH_BYTES, MAX_RECV_DESCRIPTORS, MAX_RECV_SGE, MAX_SEND_SGE, Profile, READ,
    UNSOLICITED_WRITE, WIDE_IDS, WRITE,
};
use super::counters::{Attached, Counted};
use super::peers::Peers;
use super::qp_doorbells::{self, Doorbells, RX_DESC};
use crate::abi::Plain;
use crate::abi::efa::*;
use crate::abi::verbs::{IBV_QPT_DRIVER, IBV_QPT_UD};
use crate::devices::{NewQp, QpRings};
use crate::dma::Dma;
use crate::nic::Core;
use crate::nic::port::Address;
use crate::nic::qp::Service;
use crate::sys::{Reply, lock, require};
use crate::transport::{Completion, Destination, Op, RecvWork, SendWork, Sge};
use crate::uverbs::Call;
use crate::{Status, Trace};

/// The id of the receive that an unsolicited write does without. Real ones have 16 bits.
pub(super) const UNSOLICITED: u64 = 1 << 16;

const KEY_BITS: u32 = 0xff_ffff;

// The bits of `ctrl1` and `ctrl2` in an `efa_io_tx_meta_desc`.
const OP_TYPE: u8 = 0xf;
const HAS_IMM: u8 = 1 << 4;
const INLINE_MSG: u8 = 1 << 5;
const META_DESC: u8 = 1 << 7;
const PHASE: u8 = 1;
const FIRST_AND_LAST: u8 = 3 << 2;
const COMP_REQ: u8 = 1 << 4;
/// The bits of `ctrl3` that are not reserved.
const PROCESSING_HINTS: u8 = 3;

// The bits of `lkey_ctrl` in an `efa_io_rx_desc`.
const RX_FIRST: u32 = 1 << 30;
const RX_LAST: u32 = 1 << 31;

struct Ring {
    memory: Arc<Dma>,
    entry_size: usize,
    fetched: u16,
    entry: Vec<u8>,
}

impl Ring {
    fn new(memory: Arc<Dma>, entry_size: usize) -> Self {
        Self { memory, entry_size, fetched: 0, entry: Vec::new() }
    }

    /// Copies the next entry to `entry`, and says whether its lap of the ring is an odd one.
    fn fetch(&mut self, posted: u16) -> Option<bool> {
        if self.fetched == posted {
            return None;
        }
        let (at, len) = (usize::from(self.fetched) * self.entry_size, self.memory.len());
        self.entry.clear();
        self.memory.append_to(at % len, self.entry_size, &mut self.entry);
        self.fetched = self.fetched.wrapping_add(1);
        Some(at & len != 0)
    }
}

struct Rings {
    profile: Profile,
    pd: u32,
    service: Service,
    unsolicited: bool,
    wide_ids: bool,
    doorbells: Arc<Doorbells>,
    sends: Ring,
    sends_posted: u16,
    receives: Ring,
    counters: Arc<Attached>,
    peers: Arc<Mutex<Peers>>,
}

pub(super) fn create(
    efa: &mut Efa,
    core: &mut Core,
    call: &Call,
    qp: &NewQp,
) -> Reply<(Service, Box<dyn QpRings>)> {
    let (profile, capacity) = (efa.profile, qp.capacity);
    let fits = capacity.send_wr <= profile.max_send_wr
        && capacity.recv_wr <= MAX_RECV_DESCRIPTORS
        && capacity.send_sge <= MAX_SEND_SGE
        && capacity.recv_sge <= MAX_RECV_SGE
        && capacity.inline <= profile.max_inline;
    require(fits, libc::EINVAL)?;
    let request: efa_ibv_create_qp =
        call.driver_request(std::mem::offset_of!(efa_ibv_create_qp, flags))?;
    require(request.comp_mask == 0, libc::EINVAL)?;
    let service = match (qp.qp_type, request.driver_qp_type) {
        (IBV_QPT_UD, _) => Service::Ud,
        (IBV_QPT_DRIVER, EFA_QP_DRIVER_TYPE_SRD) => Service::Srd,
        _ => return Err(libc::EOPNOTSUPP),
    };
    let flag = |capability, flag| if profile.has(capability) { flag } else { 0 };
    let known = flag(UNSOLICITED_WRITE, EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV)
        | flag(WIDE_IDS, EFA_CREATE_QP_WITH_SQ_64_BIT_REQ_ID);
    let flags = request.flags;
    require(flags & !known == 0 && qp.flags == 0 && !qp.has_srq, libc::EOPNOTSUPP)?;

    let (receive_bytes, send_bytes) = (request.rq_ring_size, request.sq_ring_size);
    let entry_size = send_bytes.checked_div(capacity.send_wr).unwrap_or(0);
    let rings_fit = send_bytes.is_power_of_two()
        && send_bytes <= profile.send_ring_bytes()
        && (entry_size == 64 || (entry_size == 128 && profile.max_inline > 32))
        && receive_bytes.is_power_of_two()
        && (1..=MAX_RECV_DESCRIPTORS).contains(&(receive_bytes / RX_DESC as u32));
    require(rings_fit, libc::EINVAL)?;

    let context = core.context(call.context)?;
    let (send_key, sends) = context.share(send_bytes.into())?;
    let (receive_key, receives) = context.share(receive_bytes.into())?;
    let (doorbell_key, page) = context.share(128)?;
    let sub_cq = (qp.number % profile.sub_cqs) as u16;
    let response = efa_ibv_create_qp_resp {
        rq_db_offset: qp_doorbells::RECEIVE as u32,
        sq_db_offset: qp_doorbells::SEND as u32,
        rq_mmap_key: receive_key,
        rq_mmap_size: receive_bytes.into(),
        rq_db_mmap_key: doorbell_key,
        sq_db_mmap_key: doorbell_key,
        llq_desc_mmap_key: send_key,
        send_sub_cq_idx: sub_cq,
        recv_sub_cq_idx: sub_cq,
        ..Default::default()
    };
    call.driver_output(response.bytes())?;

    // The device cannot take the whole ring in one doorbell.
    let max_batch = (MAX_BATCH_BYTES / entry_size).min(send_bytes / entry_size - 1) as u16;
    let receives = Arc::new(receives);
    let doorbells = Doorbells::new(qp.number, page, max_batch, receives.clone());
    efa.qp_doorbells.insert(qp.handle, doorbells.clone());
    let rings = Rings {
        profile,
        pd: qp.pd,
        service,
        unsolicited: flags & EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV != 0,
        wide_ids: flags & EFA_CREATE_QP_WITH_SQ_64_BIT_REQ_ID != 0,
        doorbells,
        sends: Ring::new(Arc::new(sends), entry_size as usize),
        sends_posted: 0,
        receives: Ring::new(receives, RX_DESC),
        counters: efa.counters.of_qp(qp.handle),
        peers: efa.peers.clone(),
    };
    Ok((service, Box::new(rings)))
}

/// The structure at the start of part of an entry, and what follows it.
fn split<T: Plain>(bytes: &[u8]) -> (T, &[u8]) {
    (T::read(bytes), &bytes[size_of::<T>()..])
}

fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

impl Rings {
    /// Whether an entry has the bits that must be set, and none that must be zero.
    /// libefa refuses to leave out a completion, so the device does too.
    fn has_valid_meta(&self, meta: &efa_io_tx_meta_desc) -> bool {
        let efa_io_tx_meta_desc { ctrl1, ctrl2, ctrl3, .. } = *meta;
        ctrl1 & !(OP_TYPE | HAS_IMM | INLINE_MSG) == META_DESC
            && ctrl2 & !PHASE == FIRST_AND_LAST | COMP_REQ
            && ctrl3 & !PROCESSING_HINTS == 0
            && meta._reserved == 0
            && meta._reserved2 == [0; 6]
            && (self.wide_ids || meta.req_id_ex == [0; 6])
    }

    /// Fills in `work` from the `efa_io_tx_wqe` that was fetched last.
    fn decode(&self, odd_lap: bool, work: &mut SendWork) -> Result<(), Status> {
        let entry = &self.sends.entry[..];
        let (meta, rest) = split::<efa_io_tx_meta_desc>(entry);
        let (remote, after_remote) = split::<efa_io_remote_mem_addr>(rest);
        let (control, count) = (meta.ctrl1, usize::from(meta.length));
        let malformed = Status::LocalQpOperation;
        let rdma = |capability| self.service == Service::Srd && self.profile.has(capability);
        let (data, most_ranges);
        (work.op, data, most_ranges) = match control & OP_TYPE {
            EFA_IO_SEND => (Op::Send, rest, MAX_SEND_SGE as usize),
            EFA_IO_RDMA_READ if rdma(READ) => (Op::Read, after_remote, 1),
            EFA_IO_RDMA_WRITE if rdma(WRITE) => (Op::Write, after_remote, 1),
            _ => return Err(malformed),
        };
        // libefa does not restart its phase at RESET, so a QP that has been round its ring an odd
        // number of times cannot be used again.
        if (meta.ctrl2 & PHASE != 0) != odd_lap || !self.has_valid_meta(&meta) {
            return Err(malformed);
        }
        work.immediate = (control & HAS_IMM != 0).then_some(meta.immediate_data.to_ne_bytes());
        if control & INLINE_MSG != 0 {
            // A read has no inline data, and a write has room for it only in a wide entry.
            let room = match (work.op, entry.len()) {
                (Op::Send, 64) => EFA_IO_TX_DESC_INLINE_MAX_SIZE,
                (Op::Send | Op::Write, 128) => EFA_IO_TX_DESC_INLINE_MAX_SIZE_128,
                _ => return Err(malformed),
            };
            work.inline = data[..room].get(..count).ok_or(malformed)?.to_vec();
        } else if count <= most_ranges {
            let sge = |desc: efa_io_tx_buf_desc| Sge {
                len: desc.length,
                key: desc.lkey,
                address: join(desc.buf_addr_hi, desc.buf_addr_lo),
            };
            let descriptors = data.chunks(size_of::<efa_io_tx_buf_desc>()).take(count);
            work.list = descriptors.map(|bytes| sge(Plain::read(bytes))).collect();
            if work.list.iter().any(|range| range.key & !KEY_BITS != 0) {
                return Err(malformed);
            }
        } else {
            return Err(malformed);
        }
        let gid = lock(&self.peers).gid(self.pd, meta.ah).ok_or(malformed)?;
        work.destination = Some(Destination {
            address: Address { port: 1, global: true, gid, ..Address::default() },
            qp: meta.dest_qp_num.into(),
            key: meta.qkey.into(),
        });
        if work.op != Op::Send {
            (work.remote_address, work.remote_key) =
                (join(remote.buf_addr_hi, remote.buf_addr_lo), remote.rkey);
            let local = work.list.first().map_or(work.inline.len() as u32, |range| range.len);
            if remote.length != local || local > self.profile.max_rdma {
                return Err(Status::LocalLength);
            }
        }
        Ok(())
    }
}

impl QpRings for Rings {
    fn ring(&mut self) {
        self.sends_posted = self.doorbells.take_sends().unwrap_or(self.sends_posted);
    }

    fn next_send(&mut self, trace: Option<&mut Vec<Trace>>) -> Option<SendWork> {
        let index = self.sends.fetched;
        let odd_lap = self.sends.fetch(self.sends_posted)?;
        let entry = &self.sends.entry;
        if let Some(trace) = trace {
            trace.push(Trace::Wqe { qp: self.doorbells.qp, index, bytes: entry.clone() });
        }
        // The upper 48 bits are zero on a QP without wide ids.
        let efa_io_tx_meta_desc { req_id, req_id_ex, .. } = Plain::read(entry);
        let id = u64::read(&req_id_ex) << 16 | u64::from(req_id);
        let mut work = SendWork { id, signalled: true, ..SendWork::default() };
        work.error = self.decode(odd_lap, &mut work).err();
        if self.doorbells.take_excess(index) {
            work.error = Some(Status::LocalQpOperation);
        }
        Some(work)
    }

    /// A malformed receive gets a key that no region has, so the message that takes it fails.
    fn next_recv(&mut self) -> Option<RecvWork> {
        let (posted, mut work) = (self.doorbells.receives(), None);
        let (mut is_valid, mut has_ended) = (true, false);
        while !has_ended && self.receives.fetch(posted).is_some() {
            let entry = efa_io_rx_desc::read(&self.receives.entry);
            let work =
                work.get_or_insert_with(|| RecvWork { id: entry.req_id.into(), list: Vec::new() });
            let (len, lkey_ctrl) = (entry.length.into(), entry.lkey_ctrl);
            let first = if work.list.is_empty() { RX_FIRST } else { 0 };
            is_valid &= lkey_ctrl & !(KEY_BITS | RX_LAST) == first;
            has_ended = lkey_ctrl & RX_LAST != 0;
            work.list.push(Sge {
                address: join(entry.buf_addr_hi, entry.buf_addr_lo),
                len,
                key: lkey_ctrl & KEY_BITS,
            });
        }
        let mut work = work?;
        if !(is_valid && has_ended && work.list.len() <= MAX_RECV_SGE as usize) {
            work.list = vec![Sge { address: 0, len: u16::MAX.into(), key: !KEY_BITS }];
        }
        Some(work)
    }

    fn owner(&self) -> u32 {
        self.pd
    }

    fn reset(&mut self) {
        self.doorbells.clear();
        (self.sends_posted, self.sends.fetched, self.receives.fetched) = (0, 0, 0);
    }

    fn knows(&self, sender: [u8; 16]) -> bool {
        lock(&self.peers).number(self.pd, sender).is_some()
    }

    fn unsolicited(&self) -> Option<RecvWork> {
        self.unsolicited.then(|| RecvWork { id: UNSOLICITED, list: Vec::new() })
    }

    /// A peer's failures are not counted.
    fn served(&mut self, op: Op, succeeded: bool) {
        if succeeded {
            let counted = if op == Op::Read { Counted::RemoteRead } else { Counted::RemoteWrite };
            self.counters.count(counted, true);
        }
    }

    fn completed(&mut self, completion: &Completion) {
        let counted = match (completion.send_queue, completion.op) {
            (true, Op::Read) => Counted::Read,
            (true, Op::Write) => Counted::Write,
            (true, _) => Counted::Send,
            // A write with an immediate counts as a remote write alone.
            (false, Op::Write) => return,
            (false, _) => Counted::Receive,
        };
        self.counters.count(counted, completion.result.is_ok());
    }
}
