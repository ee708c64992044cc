//! Random requests, in every shape that a worker takes.

use super::books::{Message, Request, SIZE, TAGS, address};
use super::world::{End, World};
use crate::faults::watched;
use crate::fixture::pattern;
use crate::harness::Result;
use anyhow::ensure;
use rdma_verbs::prelude::*;
use rdma_verbs::{Bufs, OwnedSlice, QueueId, Refused, SendOps, Source, Transport};

impl World<'_> {
    /// Posts a receive for `end`, on its SRQ if it has one, or reads the ring that is there.
    pub fn receive(&mut self, end: End) -> Result {
        if self.read_ring(end.srq.map_or(end.qp.into(), Into::into), 1)? {
            return Ok(());
        }
        let Some((tag, mut request)) = self.begin(end, OpKind::Recv) else { return Ok(()) };
        let queue = end.srq.map_or(end.qp.into(), QueueId::from);
        let had_room = self.workers[end.side].recv_room(queue) > 0;
        let posted = if self.rng.u8(..3) == 0 {
            // Where a library needs a marker, no buffer may follow a region.
            let len =
                if end.caps.ops.contains(SendOps::WRITE) { self.rng.usize(1..=SIZE) } else { SIZE };
            let made = watched(&self.pd, &vec![0; len]);
            let Some((region, witness)) = self.tolerate(made)? else { return Ok(()) };
            self.witnesses.push(witness.clone());
            (request.region, request.landing) = (Some(witness), Some(region.clone()));
            let rest: Bufs = (len < SIZE)
                .then(|| self.buf(&mut request, &[]))
                .transpose()?
                .into_iter()
                .collect();
            self.workers[end.side].recv_into(queue, (OwnedSlice::from(region), rest), tag)
        } else {
            let mut bufs = Bufs::new();
            for _ in 0..self.rng.u32(1..=2) {
                bufs.push(self.buf(&mut request, &[])?);
            }
            self.workers[end.side].recv(queue, bufs, tag)
        };
        ensure!(had_room == posted.is_ok(), "recv_room was wrong: {posted:?}");
        let qp = request.qp.filter(|_| end.srq.is_none());
        self.record(end, tag, Request { qp, ordered: false, ..request }, posted)
    }

    /// Posts a send, a write, a read or an atomic, or pages, of those that `end` has.
    pub fn post(&mut self, end: End) -> Result {
        let has = |ops| end.caps.ops.contains(ops);
        let has_pages = end.caps.transport != Transport::Uc && has(SendOps::WRITE_WITH_IMM);
        match self.rng.u8(..10) {
            8 if has_pages => self.move_pages(end, OpKind::Write),
            9 if has(SendOps::READ) => self.move_pages(end, OpKind::Read),
            0 | 1 if has(SendOps::WRITE | SendOps::WRITE_WITH_IMM) => self.give(end, OpKind::Write),
            2 | 3 if has(SendOps::READ) => self.read(end),
            4 if has(SendOps::FETCH_ADD) => self.add(end),
            _ => self.give(end, OpKind::Send),
        }
    }

    fn give(&mut self, end: End, kind: OpKind) -> Result {
        let Some((tag, mut request)) = self.begin(end, kind) else { return Ok(()) };
        let (caps, write) = (end.caps, kind == OpKind::Write);
        let gathers = if write { caps.write_sge } else { caps.send_sge } > 1;
        let inline = self.rng.u8(..5) == 0 && caps.max_inline >= 8 && (caps.inline_write || !write);
        let longest = if inline { caps.max_inline as usize } else { SIZE };
        let mut bytes = pattern(tag, self.rng.usize(8..=longest.min(SIZE)));
        bytes[..8].copy_from_slice(&tag.to_le_bytes());
        let imm = (self.rng.u8(..3) == 0).then_some(tag as u32);
        let to = self.books.target.remote().slice(tag as usize * SIZE..)?;
        let how = (end, tag, write.then_some(to), imm);

        let shared = self.rng.choice(&self.regions).cloned();
        let posted = match (self.rng.u8(..4), shared) {
            _ if inline => {
                let op = if write { Op::write_inline(&bytes, to) } else { Op::send_inline(&bytes) };
                self.submit(end, tag, op, imm)
            }
            (0, _) if gathers => {
                let (head, tail) = bytes.split_at(self.rng.usize(..=bytes.len()));
                let head = self.buf(&mut request, head)?;
                match self.rng.bool() {
                    true => {
                        let tail = self.buf(&mut request, tail)?;
                        self.give_from((head, tail), how)
                    }
                    false => {
                        let tail = self.books.frozen(tail)?;
                        self.give_from((head, tail), how)
                    }
                }
            }
            (1, Some((region, witness))) if gathers || write => {
                let start = if gathers { 8 } else { 0 };
                request.region = (start < bytes.len()).then_some(witness);
                let rest = region.slice(start..bytes.len())?;
                region.read(start, &mut bytes[start..])?;
                if gathers {
                    let head = self.buf(&mut request, &bytes[..8])?;
                    self.give_from((head, rest), how)
                } else {
                    self.give_from(rest, how)
                }
            }
            (2, _) => {
                let made = watched(&self.pd, &bytes);
                let Some((region, witness)) = self.tolerate(made)? else { return Ok(()) };
                request.region = Some(witness.clone());
                self.witnesses.push(witness);
                let Some(region) = self.vary(region)? else { return Ok(()) };
                match self.rng.bool() {
                    true => self.give_from(&region, how),
                    false => self.give_from(OwnedSlice::from(region), how),
                }
            }
            _ => {
                let buf = self.buf(&mut request, &bytes)?;
                self.give_from(buf, how)
            }
        };
        if posted.is_ok() && (!write || imm.is_some()) {
            let kind = if write { OpKind::RecvWrite } else { OpKind::Recv };
            let (to, len) = (end.far_endpoint.qp_num(), bytes.len());
            let message = Message { to, kind, imm, len, bytes: bytes.clone() };
            self.books.messages.insert(tag, message);
        }
        self.record(end, tag, Request { bytes, ..request }, posted)
    }

    fn give_from(
        &mut self,
        from: impl Source,
        (end, tag, to, imm): (End, u64, Option<RemoteRegion>, Option<u32>),
    ) -> Result<(), Refused> {
        let op = match to {
            Some(to) => Op::write(from, to),
            None => Op::send(from),
        };
        self.submit(end, tag, op, imm)
    }

    fn read(&mut self, end: End) -> Result {
        let Some((tag, mut request)) = self.begin(end, OpKind::Read) else { return Ok(()) };
        let (start, len) = (self.rng.usize(..SIZE), self.rng.usize(1..=SIZE));
        let from = self.books.source.remote().slice(start..)?;
        request.bytes = self.books.source.to_vec(start..start + len)?;
        let posted = if self.rng.bool() {
            let into = self.buf(&mut request, &vec![0; len])?;
            self.submit(end, tag, Op::read(into, from), None)
        } else {
            let Some(region) = self.landing(&mut request, len)? else { return Ok(()) };
            self.submit(end, tag, Op::read(&region, from), None)
        };
        self.record(end, tag, request, posted)
    }

    /// A region for a read: a lent vector, which its report takes back, or a watched one.
    fn landing(&mut self, request: &mut Request, len: usize) -> Result<Option<Region>> {
        if self.rng.u8(..3) == 0 {
            let lent = Region::from_vec(&self.pd, vec![0; len], Access::empty());
            request.landing = self.tolerate(lent.map_err(Into::into))?;
            return Ok(request.landing.clone());
        }
        let made = watched(&self.pd, &vec![0; len]);
        let Some((region, witness)) = self.tolerate(made)? else { return Ok(None) };
        request.region = Some(witness.clone());
        self.witnesses.push(witness);
        let region = self.vary(region)?;
        request.landing = region.clone().filter(|_| self.rng.bool());
        Ok(region)
    }

    /// At times ties the region to the release queue, or replaces it with a second registration.
    pub fn vary(&mut self, region: Region) -> Result<Option<Region>> {
        if self.rng.u8(..3) == 0 {
            region.release_on(&self.releases)?;
        }
        if self.rng.u8(..3) > 0 {
            return Ok(Some(region));
        }
        self.tolerate(region.register_on(&self.pd, region.access()))
    }

    fn add(&mut self, end: End) -> Result {
        let Some((tag, mut request)) = self.begin(end, OpKind::FetchAdd) else { return Ok(()) };
        request.bytes = vec![0; 8];
        let op = Op::fetch_add(self.buf(&mut request, &[0xff; 8])?, self.books.counter.remote(), 1);
        let posted = self.submit(end, tag, op, None);
        self.record(end, tag, request, posted)
    }

    /// A new request and its tag, while there are any.
    pub fn begin(&mut self, end: End, kind: OpKind) -> Option<(u64, Request)> {
        let transport = end.caps.transport;
        let request = Request {
            side: end.side,
            kind,
            qp: Some(end.qp),
            reliable: !matches!(transport, Transport::Uc | Transport::Ud),
            ordered: transport.is_connected(),
            bufs: Vec::new(),
            region: None,
            landing: None,
            bytes: Vec::new(),
        };
        self.next_tag += 1;
        (self.next_tag < TAGS).then_some((self.next_tag, request))
    }

    fn buf(&mut self, request: &mut Request, bytes: &[u8]) -> Result<Buf> {
        let buf = self.books.buf(bytes)?;
        request.bufs.push((address(&buf), bytes.to_vec()));
        Ok(buf)
    }

    /// Posts `op`, at times fenced or signaled.
    fn submit<L: Source>(
        &mut self,
        end: End,
        tag: u64,
        op: Op<L>,
        imm: Option<u32>,
    ) -> Result<(), Refused> {
        let op = imm.into_iter().fold(op, Op::with_imm);
        let op = match self.rng.u8(..8) {
            0 | 1 if end.caps.transport == Transport::Rc => op.fenced(),
            2 => op.signaled(),
            _ => op,
        };
        self.checking_room(end, |worker, peer| {
            worker.post(end.qp, peer.into_iter().fold(op, Op::to), tag)
        })
    }

    /// Holds a post against `has_room`. At times it gets a peer, which is removed again at once.
    pub fn checking_room(
        &mut self,
        end: End,
        post: impl FnOnce(&mut Worker, Option<PeerId>) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        let worker = &mut self.workers[end.side];
        let names_peer = self.rng.u8(..4) == 0 && !end.caps.transport.is_connected();
        let peer = names_peer.then(|| worker.add_peer(end.qp, &end.far_endpoint).ok()).flatten();
        let (had_room, room) = (worker.has_room(end.qp), worker.send_room(end.qp));
        let posted = post(worker, peer);
        assert!(room > 0 || posted.is_err(), "send_room was 0");
        let full = posted.as_ref().is_err_and(|refused| refused.kind() == ErrorKind::QueueFull);
        assert!(if had_room { !full } else { posted.is_err() }, "has_room was {had_room}");
        if let Some(peer) = peer {
            worker.remove_peer(peer).expect("it was just added");
        }
        posted
    }

    pub fn record(
        &mut self,
        end: End,
        tag: u64,
        new: Request,
        posted: Result<(), Refused>,
    ) -> Result {
        let closed = new.qp.is_some() && self.closed.contains(&end.qp);
        let Err(refused) = posted else {
            ensure!(!closed, "a closed queue pair took a request");
            self.books.open.insert(tag, new);
            return Ok(());
        };
        let justified = match refused.kind() {
            ErrorKind::QueueFull | ErrorKind::OutOfMemory => !closed,
            ErrorKind::QpFailed => self.workers[end.side].qp_error(end.qp).is_some(),
            ErrorKind::UnknownId => self.closed.contains(&end.qp),
            _ => false,
        };
        ensure!(justified, "{:?} on {}: {refused:?}", new.kind, end.caps.transport);
        self.books.refused(new, refused)
    }
}
