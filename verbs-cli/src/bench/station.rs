//! One end's queues and memory for one size of message.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::Mtu;
use rdma_verbs::Pages;
use rdma_verbs::prelude::*;
use serde::{Deserialize, Serialize};

use super::Operation;
use super::inbox::{Inbox, Outcome};
use super::shape::Shape;
use super::site::Site;
use crate::pattern;
use crate::wait::Waiter;

/// What the other end needs, in the library's encodings.
#[derive(Serialize, Deserialize)]
pub struct Addresses {
    #[serde(deserialize_with = "super::untrusted::list")]
    endpoints: Vec<Vec<u8>>,
    region: Vec<u8>,
}

impl Addresses {
    /// The endpoints, of which there must be `count`, and the region.
    pub fn decode(&self, count: u16) -> Result<(Vec<Endpoint>, RemoteRegion)> {
        ensure!(self.endpoints.len() == usize::from(count), "the peer has other queue pairs");
        let endpoints = self.endpoints.iter().map(|bytes| Endpoint::from_bytes(bytes));
        Ok((endpoints.collect::<Result<_, _>>()?, RemoteRegion::from_bytes(&self.region)?))
    }
}

pub struct Station {
    pub worker: Worker,
    /// A request's tag is the index of its queue pair here.
    pub qps: Vec<QpId>,
    pub shape: Shape,
    pub inline: bool,
    inbox: Inbox,
    waiter: Waiter,
    /// What `source` holds: one message, or all the pages of a request. Inline data comes from here.
    message: Vec<u8>,
    /// Those pages, in a scattered order. Each goes to the same place on the other side.
    order: Arc<[u32]>,
    source: Region,
    /// Where writes and reads land.
    target: Region,
    /// The peer's `target` for a write, and its `source` for a read.
    remote: RemoteRegion,
}

impl Station {
    /// Makes the queues, and for sends posts up to `receives` receives on each. The shape has been checked.
    pub fn new(site: &Site, shape: Shape, receives: u16) -> Result<Self> {
        let (count, receives) = (u32::from(shape.qps), shape.receives(receives));
        let entries = count.saturating_mul(shape.send_entries() + receives);
        let mut worker = site.worker(entries)?;
        let spec = site.spec(&shape)?.recv_depth(receives.max(1));
        let qps = (0..count).map(|_| worker.create_qp(spec.clone()));
        let qps = qps.collect::<Result<Vec<_>, _>>()?;

        let caps = worker.qp_caps(qps[0])?;
        let inline = shape.pages.is_none()
            && shape.size <= shape.inline_size.unwrap_or(caps.max_inline)
            && match shape.operation {
                Operation::Send => true,
                Operation::Write => caps.inline_write,
                Operation::Read => false,
            };

        let pages = u32::from(shape.messages_per_request());
        let size = shape.size as usize * pages as usize;
        let (source_access, target_access, target_size) = match shape.operation {
            Operation::Send => (Access::LOCAL_WRITE, Access::LOCAL_WRITE, 1),
            Operation::Write => (Access::LOCAL_WRITE, Access::REMOTE_WRITE, size),
            Operation::Read => (Access::REMOTE_READ, Access::LOCAL_WRITE, size),
        };
        let source = worker.pd().alloc_region(size, source_access)?;
        let target = worker.pd().alloc_region(target_size, target_access)?;
        let mut message = pattern::zeroes(size)?;
        pattern::fill(&mut message, shape.size.into());
        source.write(0, &message)?;
        let inbox = Inbox::new(&mut worker, &qps, &shape, receives)?;
        let mut order: Vec<_> = (0..pages).collect();
        order.sort_by_key(|page| page.wrapping_mul(0x9e37_79b9));
        let (order, remote, waiter) = (order.into(), target.remote(), site.waiter);
        Ok(Self {
            worker,
            qps,
            shape,
            inline,
            inbox,
            waiter,
            message,
            order,
            source,
            target,
            remote,
        })
    }

    pub fn addresses(&self) -> Result<Addresses> {
        let endpoints = self.qps.iter().map(|&qp| Ok(self.worker.endpoint(qp)?.to_bytes()));
        let exposed =
            if self.shape.operation == Operation::Read { &self.source } else { &self.target };
        Ok(Addresses {
            endpoints: endpoints.collect::<Result<_>>()?,
            region: exposed.remote().to_bytes(),
        })
    }

    /// Connects the queue pairs, and returns the path's MTU in bytes.
    pub fn connect(&mut self, peer: &Addresses) -> Result<usize> {
        let (endpoints, remote) = peer.decode(self.shape.qps)?;
        let mut mtu = Mtu::B8192;
        for (&qp, endpoint) in self.qps.iter().zip(endpoints) {
            self.worker.connect(qp, &endpoint)?;
            // Asked for any earlier, the server's endpoint would have a GID chosen without the peer.
            mtu = mtu.min(endpoint.mtu()).min(self.worker.endpoint(qp)?.mtu());
        }
        self.remote = remote;
        Ok(mtu.bytes())
    }

    /// Stages one message on the queue pair `index`.
    #[inline]
    pub fn post(&mut self, index: usize) -> Result<()> {
        let (worker, qp, tag) = (&mut self.worker, self.qps[index], index as u64);
        let (size, far) = (self.shape.size as usize, self.remote);
        Ok(match (self.shape.operation, self.inline) {
            (Operation::Send, true) => worker.post(qp, Op::send_inline(&self.message), tag),
            (Operation::Send, false) => worker.post(qp, Op::send(&self.source), tag),
            (Operation::Write, true) => worker.post(qp, Op::write_inline(&self.message, far), tag),
            (Operation::Write, false) => {
                worker.post(qp, Op::write(self.source.slice(..size)?, far), tag)
            }
            (Operation::Read, _) => worker.post(qp, Op::read(self.target.slice(..size)?, far), tag),
        }?)
    }

    /// Whether the queue pair `index` is still being fed a request's pages, and so takes no other.
    #[inline]
    pub fn is_feeding(&self, index: usize) -> bool {
        let qp = self.qps[index];
        self.shape.pages.is_some()
            && !self.worker.has_room(qp)
            && self.worker.sends_outstanding(qp) > 0
    }

    /// Posts one request of the bandwidth measurement: all the pages, or else one message.
    #[inline]
    pub fn post_request(&mut self, index: usize) -> Result<()> {
        if self.shape.pages.is_none() {
            return self.post(index);
        }
        let (size, near, far) = (self.shape.size as usize, self.order.clone(), self.order.clone());
        let pages = match self.shape.operation {
            Operation::Read => Pages::read(&self.target, self.remote, size, near, far),
            _ => Pages::write(&self.source, self.remote, size, near, far),
        };
        Ok(self.worker.post_pages(self.qps[index], pages, index as u64)?)
    }

    /// A brief wait for a message, or for a request to end.
    #[inline]
    pub fn next(&mut self) -> Result<Option<Outcome>> {
        self.inbox.next(&mut self.worker, self.waiter)
    }

    /// Sets the last byte of the next writes, by which the peer sees that one has arrived.
    pub fn set_mark(&mut self, mark: u8) -> Result<()> {
        let last = self.shape.size as usize - 1;
        self.message[last] = mark;
        Ok(self.source.write(last, &[mark])?)
    }

    /// The last byte that the peer wrote.
    #[inline]
    pub fn mark(&self) -> Result<u8> {
        let mut mark = [0];
        self.target.read(self.shape.size as usize - 1, &mut mark)?;
        Ok(mark[0])
    }

    /// Undoes the marks, and makes each byte of the target wrong until a transfer replaces it.
    pub fn reset(&mut self) -> Result<()> {
        self.inbox.take_first();
        pattern::fill(&mut self.message, self.shape.size.into());
        self.source.write(0, &self.message)?;
        for (at, part) in parts(&self.message[..self.target.len()]) {
            self.target.write(at, &part.iter().map(|byte| !byte).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Checks the first message that has come since the reset.
    pub fn verify_message(&mut self) -> Result<()> {
        pattern::compare(&self.inbox.take_first(), &self.message)
    }

    /// Checks what writes or reads have left.
    pub fn verify_target(&self) -> Result<()> {
        parts(&self.message).try_for_each(|(at, part)| {
            let found = self.target.to_vec(at..at + part.len())?;
            pattern::compare(&found, part).with_context(|| format!("counting from byte {at}"))
        })
    }
}

/// The parts of a message with their offsets, so that no copy of a whole one is needed.
fn parts(message: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    const PART: usize = 1 << 20;
    (0..).step_by(PART).zip(message.chunks(PART))
}
