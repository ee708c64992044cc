//! Random pages and receive rings.

use super::books::{Message, SIZE};
use super::world::{End, World};
use crate::faults::watched;
use crate::fixture::pattern;
use crate::harness::Result;
use crate::worker::pages::{moved, shuffled};
use anyhow::ensure;
use rdma_verbs::prelude::*;
use rdma_verbs::{Pages, RecvQueue, RingId, RingOptions};

/// So a request has up to twice as many pages as the deepest queue holds.
const PAGE: usize = 8;

impl World<'_> {
    /// Writes or reads pages, in a random order.
    pub fn move_pages(&mut self, end: End, kind: OpKind) -> Result {
        let Some((tag, mut request)) = self.begin(end, kind) else { return Ok(()) };
        let count = self.rng.usize(1..=SIZE / PAGE);
        let (near, far) = (shuffled(self.rng.u64(..), count), shuffled(self.rng.u64(..), count));
        let made = watched(&self.pd, &pattern(tag, count * PAGE));
        let Some((region, witness)) = self.tolerate(made)? else { return Ok(()) };
        request.region = Some(witness.clone());
        self.witnesses.push(witness);
        let imm = (kind == OpKind::Write && self.rng.bool()).then_some(tag as u32);
        let mut pages = if kind == OpKind::Write {
            request.bytes = moved(&region.to_vec(..)?, PAGE, &near, &far);
            let to = self.books.target.remote().slice(tag as usize * SIZE..)?;
            Pages::write(&region, to, PAGE, near, far)
        } else {
            request.bytes = moved(&self.books.source.to_vec(..count * PAGE)?, PAGE, &far, &near);
            request.landing = self.rng.bool().then(|| region.clone());
            Pages::read(&region, self.books.source.remote(), PAGE, near, far)
        };
        pages = imm.into_iter().fold(pages, Pages::with_imm);
        let posted = self.checking_room(end, |worker, peer| {
            worker.post_pages(end.qp, peer.into_iter().fold(pages, Pages::to), tag)
        });
        if posted.is_ok() && imm.is_some() {
            let (to, kind, bytes) =
                (end.far_endpoint.qp_num(), OpKind::RecvWrite, request.bytes.clone());
            self.books.messages.insert(tag, Message { to, kind, imm, len: PAGE, bytes });
        }
        self.books.totals.pages += usize::from(posted.is_ok());
        self.record(end, tag, request, posted)
    }

    /// At times gives a new queue a ring, if the CQ has room.
    pub fn offer_ring(&mut self, side: usize, queue: impl RecvQueue) -> rdma_verbs::Result<()> {
        if self.rng.u8(..3) == 0 {
            let options = RingOptions::new(SIZE).depth(self.rng.u32(1..=4));
            match self.workers[side].create_ring(queue, options) {
                Ok(ring) => self.rings.push((side, ring)),
                // The queue may be shallower than that.
                Err(error)
                    if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::InvalidInput) => {
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Reads up to `most` messages of a ring, and returns whether there is one of that id.
    pub fn read_ring(&mut self, id: RingId, most: usize) -> Result<bool> {
        let may_leak = self.may_leak();
        let Some((side, ring)) = self.rings.iter_mut().find(|it| it.1.id() == id) else {
            return Ok(false);
        };
        for _ in 0..most {
            match ring.next(&mut self.workers[*side]) {
                Ok(Some(message)) if message.is_ok() => {
                    self.books.totals.in_rings += 1;
                    let what = (message.len(), message.imm());
                    self.books.arrived(
                        message.kind(),
                        message.qp(),
                        what,
                        message.data(),
                        may_leak,
                    )?;
                }
                Ok(Some(failed)) => {
                    ensure!(failed.is_empty() && failed.imm().is_none() && failed.data().is_empty())
                }
                Ok(None) => break,
                // Its queue has ended, or its worker was replaced.
                Err(error) => {
                    ensure!(
                        matches!(error.kind(), ErrorKind::QpFailed | ErrorKind::UnknownId),
                        error
                    );
                    break;
                }
            }
        }
        Ok(true)
    }
}
