//! The send side: fetches requests, sends their segments, retries, and completes them.

use std::net::Ipv6Addr;
use std::time::Duration;

use super::packet::{
    Answer, GLOBAL, Header, IMMEDIATE, PSN_MASK, SEGMENT, SOLICITED, UNSOLICITED, packets,
};
use super::{Completion, Destination, Op, SendWork, total_len};
use crate::Status;
use crate::fabric::{LOOPBACK, LinkId, PORTS_PER_NODE};
use crate::nic::Core;
use crate::nic::events::SQ_DRAINED;
use crate::nic::port::Layer;
use crate::nic::qp::{Qp, Service, State};
use crate::nic::regions::{LOCAL_READ, LOCAL_WRITE};

/// The requests, and the bytes, that a QP may have under way.
const WINDOW_REQUESTS: usize = 256;
const WINDOW_BYTES: u64 = 512 << 10;
/// The value of `rnr_retry` that never gives up.
const FOR_EVER: u8 = 7;
/// The data in one packet of an SRD read or write. Such packets land in any order.
const SRD_PACKET: u32 = 8 << 10;

/// A send request on its way.
#[derive(Default)]
pub(crate) struct Request {
    pub work: SendWork,
    /// Rises through the device's life, so an answer that outlives its QP matches nothing.
    number: u64,
    len: u32,
    first_psn: u32,
    /// Where in the message to begin.
    start: u32,
    /// Answers to an earlier attempt are ignored.
    attempt: u32,
    sent: u32,
    all_sent: bool,
    /// Whether it has counted towards an outage, which a repeat must not do.
    counted: bool,
    confirmed: u32,
    unanswered: u32,
    link: LinkId,
    not_before: u64,
    timeouts: u8,
    not_ready: u8,
    result: Option<Result<(), Status>>,
    /// Fetched data that goes into the completion.
    data: Vec<u8>,
}

impl Request {
    fn rewind(&mut self) {
        self.attempt = self.attempt.wrapping_add(1);
        (self.sent, self.all_sent, self.unanswered) = (self.confirmed, false, 0);
    }
}

/// The wait that an RNR timer code stands for: 10 µs at 1, doubling every second step; 0 is 32.
fn rnr_delay(code: u8) -> Duration {
    let code = if code.is_multiple_of(32) { 32 } else { code % 32 };
    let micros = match code {
        1 => 10,
        _ if code.is_multiple_of(2) => 10 << (code / 2),
        _ => 15 << (code / 2),
    };
    Duration::from_micros(micros)
}

impl Core {
    /// Moves the QP's send queue as far as it can go. Returns a measure of the work, in bytes.
    pub fn run_send_queue(&mut self, qp: &mut Qp) -> u64 {
        qp.in_active_list = false;
        if qp.attr.state >= State::SendError {
            self.flush_sends(qp);
            return 0;
        }
        // A request may use a key that the one before it configures, so it is not checked until then.
        while qp.attr.state == State::Rts
            && qp.requests.back().is_none_or(|last| last.work.key_change.is_none())
            && qp.requests.len() < WINDOW_REQUESTS
            && let Some(work) = qp.rings.next_send(self.trace.as_mut())
        {
            let request = self.admit(qp, work);
            qp.requests.push_back(request);
        }
        let bytes = match qp.service {
            Service::Srd => self.send_shuffled(qp),
            _ => self.send_in_order(qp),
        };
        bytes + self.retire(qp)
    }

    /// Checks a request. One that fails keeps its place, so that those before it still run.
    fn admit(&mut self, qp: &mut Qp, work: SendWork) -> Request {
        let len = work.inline.len() as u64 + total_len(&work.list);
        let mtu = self.mtu(qp);
        let srd_rdma = qp.service == Service::Srd && work.op != Op::Send;
        let limit = match qp.service {
            Service::Ud => mtu,
            // EFA has a limit of its own for these, which its rings apply.
            _ if srd_rdma => u32::MAX,
            _ => self.spec.max_message,
        };
        let supported = match qp.service {
            Service::Ud => matches!(work.op, Op::Send | Op::Nop),
            Service::Uc => !work.op.fetches(),
            _ => !work.op.fetches() || work.inline.is_empty(),
        };
        let access = if work.op.fetches() { LOCAL_WRITE } else { LOCAL_READ };
        let error = self.faults.request().or(work.error).or_else(|| {
            if !supported {
                Some(Status::LocalQpOperation)
            } else if len > limit.into() || (work.op.is_atomic() && len != 8) {
                Some(Status::LocalLength)
            } else if srd_rdma && len == 0 && self.faults.strict {
                let [only] = work.list[..] else { return Some(Status::LocalQpOperation) };
                self.regions.reach(qp.pd, only, access).is_none().then_some(Status::LocalProtection)
            } else {
                let listed = len as u32 - work.inline.len() as u32;
                (!self.regions.allows(qp.pd, &work.list, access, listed))
                    .then_some(Status::LocalProtection)
            }
        });
        let is_done = work.op == Op::Nop && work.key_change.is_none();
        let result = error.map(Err).or(is_done.then_some(Ok(())));
        let (len, first_psn) = (len as u32, qp.attr.sq_psn);
        if result.is_none() && work.op != Op::Nop {
            qp.attr.sq_psn = (first_psn + packets(len, mtu)) & PSN_MASK;
        }
        let start = match srd_rdma && len > SRD_PACKET {
            true => self.random.below(len.div_ceil(SRD_PACKET).into()) as u32 * SRD_PACKET,
            false => 0,
        };
        self.next_request += 1;
        Request {
            work,
            number: self.next_request,
            len,
            first_psn,
            start,
            result,
            ..Request::default()
        }
    }

    pub(super) fn mtu(&self, qp: &Qp) -> u32 {
        match qp.attr.mtu {
            0 => self.port(qp.attr.port).map_or(256, |port| port.mtu),
            mtu => mtu,
        }
    }

    fn send_in_order(&mut self, qp: &mut Qp) -> u64 {
        let (mut bytes, mut under_way, mut fetching, mut unanswered) = (0, 0, false, false);
        for index in 0..qp.requests.len() {
            let request = &qp.requests[index];
            match request.result {
                Some(Ok(())) => continue,
                Some(Err(_)) => break,
                None if request.work.fence && fetching => break,
                None => {}
            }
            if let Some(change) = &request.work.key_change {
                if index == 0 {
                    qp.requests[0].result = Some(self.regions.indirect.change(qp.pd, change));
                }
                break;
            }
            under_way += u64::from(request.sent - request.confirmed);
            unanswered |= request.unanswered > 0;
            while !qp.requests[index].all_sent {
                // A DC target keeps no sequence numbers, so it gets one segment at a time.
                if under_way >= WINDOW_BYTES || (unanswered && qp.service == Service::Dci) {
                    if !qp.service.is_reliable() {
                        self.activate(qp);
                    }
                    return bytes;
                }
                let Some(sent) = self.send_segment(qp, index, unanswered) else { return bytes };
                (bytes, under_way) = (bytes + sent, under_way + sent);
                unanswered = qp.service.is_reliable();
            }
            fetching |= qp.requests[index].work.op.fetches();
        }
        bytes
    }

    /// Sends one segment of each waiting request, in an order drawn from the seed.
    fn send_shuffled(&mut self, qp: &mut Qp) -> u64 {
        let waiting = |index: &usize| {
            qp.requests[*index].result.is_none() && qp.requests[*index].unanswered == 0
        };
        let mut waiting: Vec<_> = (0..qp.requests.len()).filter(waiting).collect();
        let mut bytes = 0;
        while !waiting.is_empty() && bytes < WINDOW_BYTES {
            let index = waiting.swap_remove(self.random.below(waiting.len() as u64) as usize);
            bytes += self.send_segment(qp, index, false).unwrap_or(0);
        }
        if !waiting.is_empty() {
            self.activate(qp);
        }
        bytes
    }

    /// The addressing half of a header, and the link to take, unless nothing would get through.
    fn route(&mut self, qp: &Qp, work: &SendWork) -> Option<(Header, LinkId)> {
        let connected = Destination { address: qp.attr.path, qp: qp.attr.dest_qp, key: 0 };
        let Destination { address, qp: dest_qp, mut key } = work.destination.unwrap_or(connected);
        if qp.service == Service::Ud && key & 1 << 31 != 0 {
            key = qp.attr.qkey.into();
        }
        let port = self.port(qp.attr.port).ok().filter(|port| port.up)?;
        let mut header = Header {
            source: port.address,
            dest: address.lid,
            source_qp: qp.number,
            dest_qp,
            key,
            layer: port.layer as u8,
            service: qp.service as u8,
            service_level: address.service_level,
            inverted_pkey: !port.pkey(qp.attr.pkey_index),
            ..Header::default()
        };
        if address.global || port.layer != Layer::InfiniBand {
            let own = port.gid(address.source_gid_index.into())?;
            header.flags = GLOBAL;
            (header.source_gid, header.dest_gid) = (own.address.octets(), address.gid);
            (header.gid_kind, header.hop_limit) = (own.kind as u8, address.hop_limit);
            (header.traffic_class, header.flow_label) = (address.traffic_class, address.flow_label);
        }
        if port.layer != Layer::InfiniBand {
            let (from, to) = (Ipv6Addr::from(header.source_gid), Ipv6Addr::from(address.gid));
            let link_local = from.is_unicast_link_local() || to.is_unicast_link_local();
            if from.to_ipv4_mapped().is_some() != to.to_ipv4_mapped().is_some()
                || (link_local && self.faults.link_local_unreachable)
            {
                return None;
            }
            let own = self.ports.iter().find(|port| port.has_gid(address.gid, header.gid_kind));
            header.dest = own.map_or(to.segments()[7], |port| port.address);
        }
        if self.faults.separates(qp.number, header.dest) || self.faults.outages.cuts(port.address) {
            return None;
        }
        Some((header, self.wires.route(header.dest / PORTS_PER_NODE)?))
    }

    /// Sends a request's next segment, if it can go now. `behind` says that earlier segments are
    /// unanswered: their answers decide what must be sent again.
    fn send_segment(&mut self, qp: &mut Qp, index: usize, behind: bool) -> Option<u64> {
        let request = &mut qp.requests[index];
        if request.not_before > self.now() {
            return None;
        }
        if request.timeouts > qp.attr.retry_count {
            request.result = Some(Err(Status::RetryExceeded));
            return None;
        }
        let Some((route, link)) = self.route(qp, &qp.requests[index].work) else {
            if !qp.service.is_reliable() {
                (qp.requests[index].all_sent, qp.requests[index].result) = (true, Some(Ok(())));
                return Some(1);
            }
            if !behind {
                self.retry(qp, index, Answer::Silence);
            }
            return None;
        };
        if self.wires.is_congested(link) {
            self.activate(qp);
            return None;
        }
        let mtu = self.mtu(qp);
        let request = &mut qp.requests[index];
        let (work, offset) = (&request.work, request.sent);
        let place =
            Header { start: request.start.into(), offset, total: request.len, ..route }.place();
        let len = SEGMENT.min(request.len - offset.max(place));
        let flag = |flag, set: bool| if set { flag } else { 0 };
        let header = Header {
            request: request.number,
            attempt: request.attempt,
            psn: (request.first_psn + offset / mtu) & PSN_MASK,
            op: work.op as u8,
            flags: route.flags
                | flag(IMMEDIATE, work.immediate.is_some())
                | flag(SOLICITED, work.solicited)
                | flag(UNSOLICITED, qp.rings.unsolicited().is_some()),
            immediate: work.immediate.unwrap_or_default(),
            remote_address: work.remote_address,
            remote_key: work.remote_key,
            compare: work.compare,
            operand: work.operand,
            start: request.start.into(),
            total: request.len,
            payload: if work.op.fetches() { 0 } else { len },
            offset,
            len,
            mtu,
            ..route
        };
        let out = self.wires.outbox(link);
        let start = out.len();
        header.append_to(out);
        let inline = work.inline.get(place as usize..).unwrap_or_default();
        let inline = &inline[..inline.len().min(header.payload as usize)];
        out.extend_from_slice(inline);
        let listed =
            (place.saturating_sub(work.inline.len() as u32), header.payload - inline.len() as u32);
        let gather = |memory: &crate::dma::Dma, at, len| memory.try_append_to(at, len, out);
        if self.regions.walk(qp.pd, &work.list, LOCAL_READ, listed, gather).is_none() {
            out.truncate(start);
            request.result = Some(Err(Status::LocalProtection));
            return None;
        }
        self.count(header.source, |port| port.sent.add(header.payload, header.packets()));
        (request.sent, request.all_sent, request.link) = (offset + len, header.is_last(), link);
        // A request to this device itself counts when it arrives.
        if request.all_sent && link != LOOPBACK && !std::mem::replace(&mut request.counted, true) {
            self.faults.outages.count(qp.attr.port, header.source);
        }
        if qp.service.is_reliable() {
            request.unanswered += 1;
        } else {
            request.confirmed = request.sent;
            request.result = request.all_sent.then_some(Ok(()));
        }
        Some(u64::from(len).max(1))
    }

    /// Arranges to send a request again, and on an ordered queue everything after it.
    fn retry(&mut self, qp: &mut Qp, index: usize, why: Answer) {
        let end = if qp.service == Service::Srd { index + 1 } else { qp.requests.len() };
        qp.requests.range_mut(index..end).for_each(Request::rewind);
        let request = &mut qp.requests[index];
        let delay = match why {
            Answer::NotReady(_)
                if qp.attr.rnr_retry != FOR_EVER && request.not_ready >= qp.attr.rnr_retry =>
            {
                request.result = Some(Err(Status::RnrRetryExceeded));
                return;
            }
            Answer::NotReady(timer) => {
                (request.not_ready, request.timeouts) = (request.not_ready.saturating_add(1), 0);
                rnr_delay(timer)
            }
            _ if qp.attr.timeout == 0 => {
                request.not_before = u64::MAX;
                return;
            }
            _ => {
                request.timeouts += 1;
                Duration::from_nanos(4096 << qp.attr.timeout)
            }
        };
        qp.requests[index].not_before = self.wake_after(qp, delay);
    }

    pub(super) fn answered(&mut self, header: &Header, answer: Answer, payload: &[u8]) {
        if header.payload > 0 {
            self.count(header.source, |port| port.received.add(header.payload, header.packets()));
        }
        self.with_qp(header.source_qp, |core, qp| {
            let Ok(index) = qp.requests.binary_search_by_key(&header.request, |r| r.number) else {
                return;
            };
            let request = &mut qp.requests[index];
            if request.attempt != header.attempt || request.result.is_some() {
                return;
            }
            match answer {
                Answer::Done => core.confirm(qp, index, header, payload),
                Answer::Refused(status) => request.result = Some(Err(status)),
                Answer::NoSuchQp if qp.service == Service::Srd => {
                    request.result = Some(Err(Status::BadDestination))
                }
                _ => core.retry(qp, index, answer),
            }
            core.activate(qp);
            // Unordered requests complete in the order of their answers.
            if qp.service == Service::Srd && qp.requests[index].result.is_some() {
                core.finish(qp, index);
            } else if index == 0 {
                core.retire(qp);
            }
        });
    }

    fn confirm(&mut self, qp: &mut Qp, index: usize, header: &Header, payload: &[u8]) {
        let request = &mut qp.requests[index];
        (request.unanswered, request.timeouts) = (request.unanswered - 1, 0);
        request.confirmed = header.offset + header.len;
        if header.is_last() {
            request.result = Some(Ok(()));
        }
        if request.work.signalled && request.len <= qp.rings.completion_room(true) {
            request.data = payload.to_vec();
        } else if self.regions.scatter(qp.pd, &request.work.list, header.place(), payload).is_none()
        {
            request.result = Some(Err(Status::LocalProtection));
        }
    }

    /// The peer at the end of a link has gone, and will answer nothing more.
    pub(super) fn link_closed(&mut self, link: LinkId) {
        let busy = self.qps.values().flatten().filter(|qp| !qp.requests.is_empty());
        for number in busy.map(|qp| qp.number).collect::<Vec<_>>() {
            self.with_qp(number, |core, qp| {
                while let Some(index) =
                    qp.requests.iter().position(|r| r.unanswered > 0 && r.link == link)
                {
                    core.retry(qp, index, Answer::Silence);
                }
            });
        }
    }

    /// Completes the requests that have ended and whose turn it is, and counts them.
    fn retire(&mut self, qp: &mut Qp) -> u64 {
        let mut retired = 0;
        loop {
            let candidates = if qp.service == Service::Srd { usize::MAX } else { 1 };
            let ended = qp.requests.iter().take(candidates).position(|r| r.result.is_some());
            let Some(index) = ended else { break };
            self.finish(qp, index);
            retired += 1;
        }
        if retired > 0 {
            self.activate(qp);
        }
        if qp.attr.state == State::Draining
            && qp.requests.is_empty()
            && std::mem::take(&mut qp.attr.notify_drained)
        {
            self.raise(qp.handle, SQ_DRAINED);
        }
        retired
    }

    fn finish(&mut self, qp: &mut Qp, index: usize) {
        let Some(Request { work, result: Some(result), len, data, .. }) = qp.requests.remove(index)
        else {
            return;
        };
        let completion = Completion { len, data, ..Completion::of_send(qp.number, &work, result) };
        self.complete(qp, completion, work.signalled || result.is_err());
        match (result, qp.service) {
            (Ok(()), _) => {}
            (Err(status), Service::Srd) if !status.is_local() => {}
            (Err(_), Service::Uc | Service::Ud | Service::Srd) => {
                qp.attr.state = State::SendError;
                self.flush_sends(qp);
            }
            (Err(_), _) => self.fail(qp),
        }
    }
}
