//! The receive side: checks each segment as hardware would, places it, and answers.

use super::packet::{Answer, GLOBAL, Header, IMMEDIATE, PSN_MASK, SOLICITED, UNSOLICITED, packets};
use super::{Completion, Op, RecvWork, Sge, Source, total_len};
use crate::Status;
use crate::fabric::LinkId;
use crate::nic::Core;
use crate::nic::events::{
    COMMUNICATION_ESTABLISHED, QP_ACCESS_ERROR, QP_REQUEST_ERROR, SRQ_LIMIT_REACHED,
};
use crate::nic::port::{Layer, pkeys_match};
use crate::nic::qp::{Qp, Service, State};
use crate::nic::regions::{LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};

/// The room for a route header in front of every datagram.
const GRH: u32 = 40;

/// A receive that holds the start of a message.
pub(crate) struct Incoming {
    pub work: RecvWork,
    /// The sender's port, QP and request.
    from: (u16, u32, u64),
    filled: u32,
}

/// `Ok` once the segment has been carried out, and answered if data goes back.
type Outcome = Result<(), Answer>;

impl Core {
    pub(super) fn respond(&mut self, link: LinkId, header: &Header, payload: &[u8]) {
        let outcome = if self.reaches_port(header) {
            self.count(header.dest, |port| port.received.add(header.payload, header.packets()));
            let serve = |core: &mut Self, qp: &mut Qp| core.serve(qp, link, header, payload);
            self.with_qp(header.dest_qp, serve).unwrap_or(Err(Answer::NoSuchQp))
        } else {
            Err(Answer::Silence)
        };
        match outcome {
            Ok(()) if header.op().fetches() => {
                let packets = packets(header.len, header.mtu);
                self.count(header.dest, |port| port.sent.add(header.len, packets));
            }
            Err(Answer::NotReady(_)) => self.count(header.dest, |port| port.out_of_buffer += 1),
            _ => {}
        }
        let unreliable = [Service::Uc as u8, Service::Ud as u8].contains(&header.service);
        if !(unreliable || outcome.is_ok() && header.op().fetches()) {
            header
                .answered_with(outcome.err().unwrap_or(Answer::Done), 0)
                .append_to(self.wires.outbox(link));
        }
    }

    fn reaches_port(&self, header: &Header) -> bool {
        let port = self.ports.iter().find(|port| port.address == header.dest);
        port.is_some_and(|port| {
            let gid = !header.has(GLOBAL) || port.has_gid(header.dest_gid, header.gid_kind);
            port.up && port.layer as u8 == header.layer && gid
        }) && !self.faults.separates(header.dest_qp, header.source)
            && !self.faults.outages.cuts(header.dest)
    }

    /// Whether the QP takes the packet at all.
    fn accepts(&self, qp: &Qp, header: &Header) -> bool {
        let (attr, Ok(port)) = (&qp.attr, self.port(qp.attr.port)) else { return false };
        let from_peer = || {
            let by_lid = port.layer == Layer::InfiniBand;
            header.source_qp == attr.dest_qp
                && if by_lid {
                    attr.path.lid == header.source
                } else {
                    attr.path.gid == header.source_gid
                }
        };
        let (sender, expected) = match qp.service {
            Service::Rc => (Service::Rc, from_peer() && header.psn == attr.rq_psn),
            Service::Uc => (Service::Uc, from_peer()),
            Service::Ud | Service::Srd => (qp.service, header.key == attr.qkey.into()),
            Service::Dct => (Service::Dci, true),
            Service::Dci => return false,
        };
        (State::Rtr..State::Error).contains(&attr.state)
            && port.address == header.dest
            && header.service == sender as u8
            && pkeys_match(port.pkey(attr.pkey_index), !header.inverted_pkey)
            && expected
    }

    fn serve(&mut self, qp: &mut Qp, link: LinkId, header: &Header, payload: &[u8]) -> Outcome {
        if !self.accepts(qp, header) {
            // SRD acknowledges even what it drops.
            let srd = header.service == Service::Srd as u8;
            return Err(if srd { Answer::NoSuchQp } else { Answer::Silence });
        }
        if !std::mem::replace(&mut qp.heard, true)
            && qp.attr.state == State::Rtr
            && qp.service.is_connected()
        {
            self.raise(qp.handle, COMMUNICATION_ESTABLISHED);
        }
        if qp.service == Service::Dct && header.key != qp.attr.dc_key {
            return Err(Answer::Refused(Status::RemoteAccess));
        }
        // Two ends that disagree on the MTU notice at the first message that needs two packets.
        let (op, mtu) = (header.op(), self.mtu(qp));
        let misfit = match qp.service {
            Service::Rc | Service::Uc => mtu != header.mtu && header.total > mtu.min(header.mtu),
            Service::Ud => header.total > mtu,
            _ => false,
        };
        if misfit {
            return Err(self.refuse(qp, Status::RemoteInvalidRequest));
        }
        if op == Op::Send {
            self.take_send(qp, header, payload)?;
        } else {
            let outcome = self.access_memory(qp, link, header, payload);
            match outcome {
                Ok(()) if header.is_last() => qp.rings.served(op, true),
                Err(Answer::Refused(_)) => qp.rings.served(op, false),
                _ => {}
            }
            outcome?;
        }
        qp.attr.rq_psn = (header.psn + packets(header.len, header.mtu)) & PSN_MASK;
        if header.is_last() {
            self.faults.outages.count(qp.attr.port, header.dest);
        }
        Ok(())
    }

    /// Refuses a request that has no receive to report on. That ends a reliable connection.
    fn refuse(&mut self, qp: &mut Qp, status: Status) -> Answer {
        if qp.service == Service::Rc {
            let event =
                if status == Status::RemoteAccess { QP_ACCESS_ERROR } else { QP_REQUEST_ERROR };
            self.raise(qp.handle, event);
            self.fail(qp);
        }
        Answer::Refused(status)
    }

    fn next_receive(&mut self, qp: &mut Qp) -> Result<RecvWork, Answer> {
        // On UC, a message that lost its end leaves its receive to the next.
        if let Some(abandoned) = (qp.service == Service::Uc).then(|| qp.incoming.pop()).flatten() {
            return Ok(abandoned.work);
        }
        let not_ready = Answer::NotReady(qp.attr.min_rnr_timer);
        let Some(handle) = qp.srq else { return qp.rings.next_recv().ok_or(not_ready) };
        let srq = self.srqs.get_mut(&handle).ok_or(not_ready)?;
        let work = srq.ring.next_recv().ok_or(not_ready)?;
        if srq.ring.available() < srq.limit {
            srq.limit = 0;
            self.raise(handle, SRQ_LIMIT_REACHED);
        }
        Ok(work)
    }

    fn take_send(&mut self, qp: &mut Qp, header: &Header, payload: &[u8]) -> Outcome {
        let from = (header.source, header.source_qp, header.request);
        let work = if header.offset == 0 {
            self.next_receive(qp)?
        } else {
            let started =
                qp.incoming.iter().position(|i| i.from == from && i.filled == header.offset);
            qp.incoming.swap_remove(started.ok_or(Answer::Silence)?).work
        };
        let pd = qp.srq.and_then(|srq| self.srqs.get(&srq)).map_or(qp.pd, |srq| srq.pd);
        let skip = if qp.service == Service::Ud { GRH } else { 0 };
        let len = header.total + skip;
        let in_completion = len <= qp.rings.completion_room(false);
        let error = if in_completion && self.faults.unchecked_small_receives {
            None
        } else if u64::from(len) > total_len(&work.list) {
            Some((Status::LocalLength, Status::RemoteInvalidRequest))
        } else {
            // The copy itself can fail, on memory that is paged on demand.
            let place =
                |at, bytes: &[u8]| self.regions.scatter(pd, &work.list, at, bytes).is_some();
            let has_grh = skip > 0 && header.has(GLOBAL);
            let allowed = self.regions.allows(pd, &work.list, LOCAL_WRITE, len)
                && (in_completion
                    || (!has_grh || place(0, &header.route_header()))
                        && place(skip + header.offset, payload));
            (!allowed).then_some((Status::LocalProtection, Status::RemoteOperation))
        };
        if let Some((here, there)) = error {
            self.complete(qp, Completion::of_receive(qp.number, &work, Err(here)), true);
            if !matches!(qp.service, Service::Dct | Service::Srd) {
                self.fail(qp);
            }
            return Err(Answer::Refused(there));
        }
        let data = if in_completion { payload.to_vec() } else { Vec::new() };
        if header.is_last() {
            self.complete(qp, Completion { len, data, ..arrival(qp, &work, header) }, true);
        } else {
            qp.incoming.push(Incoming { work, from, filled: header.offset + header.len });
        }
        Ok(())
    }

    fn access_memory(
        &mut self,
        qp: &mut Qp,
        link: LinkId,
        header: &Header,
        payload: &[u8],
    ) -> Outcome {
        let op = header.op();
        let access = match op {
            Op::Write => REMOTE_WRITE,
            Op::Read => REMOTE_READ,
            _ => REMOTE_ATOMIC,
        };
        if !qp.rings.knows(header.source_gid) {
            return Err(Answer::Refused(Status::RemoteOperation));
        }
        let enabled = match qp.service {
            // Both ends must agree on whether an immediate takes a receive.
            Service::Srd => {
                !header.has(IMMEDIATE)
                    || header.has(UNSOLICITED) == qp.rings.unsolicited().is_some()
            }
            Service::Rc if op.fetches() && qp.attr.max_dest_rd_atomic == 0 => false,
            _ => qp.attr.access & access != 0,
        };
        if !enabled || (op.is_atomic() && !header.remote_address.is_multiple_of(8)) {
            return Err(self.refuse(qp, Status::RemoteInvalidRequest));
        }
        // The whole message is checked before any of it moves. An empty one needs no key, except
        // on a strict EFA.
        let needs_key = header.total > 0 || (qp.service == Service::Srd && self.faults.strict);
        let range =
            Sge { address: header.remote_address, len: header.total, key: header.remote_key };
        if needs_key && !self.regions.admits(qp.pd, range, access) {
            return Err(self.refuse(qp, Status::RemoteAccess));
        }
        if op.is_atomic() && self.regions.word(qp.pd, range, access).is_none() {
            return Err(self.refuse(qp, Status::RemoteInvalidRequest));
        }
        let notifies = op == Op::Write && header.has(IMMEDIATE) && header.is_last();
        let receive = notifies
            .then(|| qp.rings.unsolicited().map_or_else(|| self.next_receive(qp), Ok))
            .transpose()?;
        let out = self.wires.outbox(link);
        let unanswered = out.len();
        if op.fetches() {
            header.answered_with(Answer::Done, header.len).append_to(out);
        }
        let (part, mut unwritten) = ((header.place(), header.len), payload);
        let moved = self.regions.walk(qp.pd, &[range], access, part, |memory, at, len| match op {
            Op::Write => memory.try_write(at, unwritten.split_off(..len).unwrap_or_default()),
            Op::Read => memory.try_append_to(at, len, out),
            _ => {
                let before = memory.update(at, |seen| match op {
                    Op::FetchAdd => Some(seen.wrapping_add(header.operand)),
                    _ => (seen == header.compare).then_some(header.operand),
                });
                before.map(|before| out.extend_from_slice(&before.to_ne_bytes()))
            }
        });
        // A page fault has failed.
        if moved.is_none() {
            out.truncate(unanswered);
            if let Some(work) = receive {
                let failed = Completion::of_receive(qp.number, &work, Err(Status::LocalProtection));
                self.complete(qp, failed, true);
            }
            return Err(self.refuse(qp, Status::RemoteAccess));
        }
        if let Some(work) = receive {
            self.complete(qp, arrival(qp, &work, header), true);
        }
        Ok(())
    }
}

/// The completion of a receive that `header`'s message has used.
fn arrival(qp: &Qp, work: &RecvWork, header: &Header) -> Completion {
    let source = Source {
        qp: header.source_qp,
        lid: if header.layer == Layer::InfiniBand as u8 { header.source } else { 0 },
        service_level: header.service_level,
        gid: header.has(GLOBAL).then_some(header.source_gid),
        datagram_network: (header.layer == Layer::Ethernet as u8 && !qp.service.is_connected())
            .then(|| header.network()),
    };
    Completion {
        op: header.op(),
        len: header.total,
        immediate: header.has(IMMEDIATE).then_some(header.immediate),
        solicited: header.has(SOLICITED),
        source,
        ..Completion::of_receive(qp.number, work, Ok(()))
    }
}
