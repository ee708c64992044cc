//! One end's receives: ordinary ones, or a ring on each queue pair.

use std::collections::HashMap;

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::prelude::*;
use rdma_verbs::{OpKind, RecvRing, RingId, RingOptions};

use super::shape::Shape;
use crate::wait::Waiter;

/// What a wait ends with.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    /// A request on the queue pair of this index has completed.
    Completed(usize),
    Received,
}

/// A message's receive is posted again by the next wait, so that an answer can go first.
pub struct Inbox {
    first: FirstMessage,
    rings: Vec<RecvRing>,
    ring_index: HashMap<RingId, usize>,
    /// The ring that may have more messages.
    reading: Option<usize>,
    /// An ordinary receive that has been read, and its queue pair.
    spent: Option<(QpId, Buf)>,
}

/// Comparing each message would measure the CPU, so only the first is kept for afterwards.
struct FirstMessage {
    size: usize,
    bytes: Vec<u8>,
}

impl FirstMessage {
    #[inline]
    fn note(&mut self, message: &[u8]) -> Result<Option<Outcome>> {
        ensure!(message.len() == self.size, "{} bytes came, not {}", message.len(), self.size);
        if self.bytes.is_empty() {
            self.bytes.try_reserve_exact(self.size).context("no memory to keep a message")?;
            self.bytes.extend_from_slice(message);
        }
        Ok(Some(Outcome::Received))
    }
}

impl Inbox {
    /// Posts `depth` receives on each of `qps`.
    pub fn new(worker: &mut Worker, qps: &[QpId], shape: &Shape, depth: u32) -> Result<Self> {
        let (size, mut rings) = (shape.size as usize, Vec::new());
        if shape.ring {
            for &qp in qps {
                rings.push(worker.create_ring(qp, RingOptions::new(size).depth(depth))?);
            }
        } else if depth > 0 {
            let pool = worker.pd().alloc_pool(qps.len() * depth as usize, size)?;
            for (buf, &qp) in std::iter::from_fn(|| pool.get()).zip(qps.iter().cycle()) {
                worker.recv(qp, buf, 0)?;
            }
        }
        let ring_index = rings.iter().map(RecvRing::id).zip(0..).collect();
        let first = FirstMessage { size, bytes: Vec::new() };
        Ok(Self { first, rings, ring_index, reading: None, spent: None })
    }

    /// A brief wait for a message, or for a request to end.
    #[inline]
    pub fn next(&mut self, worker: &mut Worker, waiter: Waiter) -> Result<Option<Outcome>> {
        if let Some((qp, buf)) = self.spent.take() {
            worker.recv(qp, buf, 0)?;
        }
        loop {
            if let Some(index) = self.reading
                && let Some(message) = self.rings[index].next(worker)?
            {
                message.result()?;
                return self.first.note(message.data());
            }
            self.reading = None;
            let done = match waiter.event(worker)? {
                Some(Event::Done(done)) => done,
                Some(Event::Messages(ring)) => {
                    self.reading = self.ring_index.get(&ring).copied();
                    continue;
                }
                _ => return Ok(None),
            };
            done.result()?;
            if done.kind() != OpKind::Recv {
                return Ok(Some(Outcome::Completed(done.tag() as usize)));
            }
            let report = self.first.note(done.data());
            self.spent = Some(done.qp().zip(done.into_buf()).context("a receive lost its buffer")?);
            return report;
        }
    }

    /// Takes the bytes of the first message since the last call.
    pub fn take_first(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.first.bytes)
    }
}
