//! The test's own account of each request and buffer, which every report is held against.

use crate::faults::{Witness, status};
use crate::fixture::{READ_WRITE, assert_same, pattern, region_of};
use crate::harness::Result;
use anyhow::{Context as _, ensure};
use rdma_verbs::prelude::*;
use rdma_verbs::{Bufs, FrozenBuf, Refused, WcStatus};
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

/// The size of a buffer, and of the longest message.
pub const SIZE: usize = 256;
/// Each write has a place of its own in the target, by its tag.
pub const TAGS: u64 = 2048;
/// What a buffer holds while no request has it.
const IDLE: u8 = 0xdd;

#[derive(Debug, Default)]
pub struct Totals {
    pub succeeded: usize,
    pub received: usize,
    pub failed: usize,
    pub refused: usize,
    pub leaked: usize,
    pub pages: usize,
    pub in_rings: usize,
}

/// A request that was accepted, and is not reported yet.
pub struct Request {
    pub side: usize,
    pub kind: OpKind,
    /// `None` on an SRQ.
    pub qp: Option<QpId>,
    /// A success means that it took effect.
    pub reliable: bool,
    /// Its queue reports in the order of posting.
    pub ordered: bool,
    /// The address of each buffer, and what it holds.
    pub bufs: Vec<(usize, Vec<u8>)>,
    pub region: Option<Witness>,
    /// The region that a read or a receive fills, if the test has kept a handle.
    pub landing: Option<Region>,
    /// What it sends, writes or reads.
    pub bytes: Vec<u8>,
}

/// What may use up a receive, once.
pub struct Message {
    /// A number, since EFA gives that of a closed queue pair to the next.
    pub to: u32,
    pub kind: OpKind,
    pub imm: Option<u32>,
    /// That of the last page, or else of all the bytes.
    pub len: usize,
    pub bytes: Vec<u8>,
}

pub struct Books<'a> {
    pub totals: &'a mut Totals,
    pub open: BTreeMap<u64, Request>,
    pub messages: HashMap<u64, Message>,
    pub numbers: HashMap<QpId, u32>,
    pub pool: BufPool,
    to_freeze: BufPool,
    idle: VecDeque<Buf>,
    pub target: Region,
    pub source: Region,
    pub counter: Region,
    counts_seen: HashSet<u64>,
    latest: HashMap<QpId, u64>,
    /// The ordered queues that have reported a failure.
    broken: HashSet<QpId>,
}

pub fn address(buf: &Buf) -> usize {
    buf.as_ptr().addr()
}

impl<'a> Books<'a> {
    pub fn new(pd: &Pd, atomics: bool, totals: &'a mut Totals) -> Result<Self> {
        let counting = if atomics { Access::REMOTE_ATOMIC } else { Access::LOCAL_WRITE };
        let mut books = Self {
            totals,
            open: BTreeMap::new(),
            messages: HashMap::new(),
            numbers: HashMap::new(),
            pool: pd.alloc_pool(512, SIZE)?,
            to_freeze: pd.alloc_pool(256, SIZE + 5)?,
            idle: VecDeque::new(),
            target: pd.alloc_region(TAGS as usize * SIZE, READ_WRITE)?,
            source: region_of(pd, &pattern(TAGS, 2 * SIZE), READ_WRITE)?,
            counter: pd.alloc_region(8, counting)?,
            counts_seen: HashSet::new(),
            latest: HashMap::new(),
            broken: HashSet::new(),
        };
        books.empty_the_pool();
        Ok(books)
    }

    /// A buffer that holds `bytes`. It is the one that has been idle longest.
    pub fn buf(&mut self, bytes: &[u8]) -> Result<Buf> {
        let mut buf = self.idle.pop_front().context("the test ran out of buffers")?;
        ensure!(*buf == [IDLE; SIZE], "a buffer was written after it came back");
        buf.set(bytes)?;
        Ok(buf)
    }

    /// `bytes`, frozen in the second part of a buffer. The pool is last in, first out, so one that came back
    /// too early would be overwritten here.
    pub fn frozen(&mut self, bytes: &[u8]) -> Result<FrozenBuf> {
        let mut part = self.to_freeze.get().context("the test ran out of buffers")?.split_off(5)?;
        part.set(bytes)?;
        Ok(part.freeze())
    }

    /// A device that still reads the buffer will now send nonsense, and one that writes it shows.
    fn retire(&mut self, mut buf: Buf) {
        buf.set(&[IDLE; SIZE]).expect("the pool's size");
        self.idle.push_back(buf);
    }

    fn empty_the_pool(&mut self) {
        while let Some(buf) = self.pool.get() {
            self.retire(buf);
        }
    }

    pub fn refused(&mut self, request: Request, refused: Refused) -> Result {
        self.totals.refused += 1;
        self.take_back(&request, refused.into_bufs(), true).map(drop)
    }

    /// Checks that these are the request's buffers, and returns all their bytes.
    fn take_back(&mut self, request: &Request, bufs: Bufs, unchanged: bool) -> Result<Vec<u8>> {
        let (bufs, mut bytes): (Vec<_>, _) = (bufs.collect(), Vec::new());
        let posted = request.bufs.iter().map(|(address, _)| *address);
        ensure!(bufs.iter().map(address).eq(posted), "other buffers came back: {bufs:?}");
        for (buf, (_, before)) in bufs.into_iter().zip(&request.bufs) {
            ensure!(!unchanged || *buf == **before, "a buffer came back changed");
            bytes.extend_from_slice(&buf);
            self.retire(buf);
        }
        Ok(bytes)
    }

    /// Checks a report from the worker on `side`. `may_leak` says that a destroy has failed.
    pub fn report(&mut self, side: usize, done: Done, may_leak: bool) -> Result {
        let described = format!("{done:?}");
        self.check(side, done, may_leak).context(described)
    }

    fn check(&mut self, side: usize, done: Done, may_leak: bool) -> Result {
        let (tag, kind, qp, len, imm) =
            (done.tag(), done.kind(), done.qp(), done.len(), done.imm());
        let request = self.open.remove(&tag).context("it is not outstanding")?;
        ensure!(
            request.side == side && request.qp.is_none_or(|own| qp == Some(own)),
            "wrong queue"
        );
        ensure!(request.kind == if kind == OpKind::RecvWrite { OpKind::Recv } else { kind });
        // No fault has this status, so the device found a key gone, or a range wrong.
        ensure!(status(&done) != WcStatus::LOC_PROT_ERR);
        let succeeded = done.is_ok();
        if let Some(qp) = request.qp.filter(|_| request.ordered) {
            ensure!(self.latest.insert(qp, tag) < Some(tag), "it overtook an earlier request");
            ensure!(!succeeded || !self.broken.contains(&qp), "it succeeded after a failure");
            self.broken.extend((!succeeded).then_some(qp));
        }

        let (bufs, only_read) = (done.into_bufs(), matches!(kind, OpKind::Send | OpKind::Write));
        if !succeeded {
            ensure!((len, imm) == (0, None));
            self.totals.failed += 1;
            if may_leak && bufs.is_empty() {
                self.totals.leaked += request.bufs.len();
                return Ok(());
            }
            return self.take_back(&request, bufs, only_read).map(drop);
        }
        self.totals.succeeded += 1;
        let bytes = self.take_back(&request, bufs, only_read)?;
        if request.kind == OpKind::Recv {
            let in_region =
                |it: &Region| it.to_vec(..if kind == OpKind::Recv { len.min(it.len()) } else { 0 });
            let start = request.landing.as_ref().map(in_region).transpose()?.unwrap_or_default();
            return self.arrived(kind, qp, (len, imm), &[start, bytes].concat(), may_leak);
        }
        ensure!(len == request.bytes.len());
        match (kind, &request.landing) {
            (OpKind::Write, _) if request.reliable => self.check_written(tag, &request.bytes)?,
            (OpKind::Read, Some(_)) if request.region.is_none() => {
                // No other handle is left, so only the device can make this fail.
                match request.landing.context("it matched")?.into_vec() {
                    Ok(bytes) => assert_same(&bytes, &request.bytes),
                    Err(error) => ensure!(error.error().verb() == Some("ibv_dereg_mr"), error),
                }
            }
            (OpKind::Read, Some(region)) => assert_same(&region.to_vec(..)?, &request.bytes),
            (OpKind::Read, None) if request.region.is_none() => assert_same(&bytes, &request.bytes),
            (OpKind::FetchAdd, _) => {
                let old = u64::from_ne_bytes(bytes[..].try_into()?);
                ensure!(old < self.counter.load_u64(0)? && self.counts_seen.insert(old));
            }
            _ => {}
        }
        Ok(())
    }

    /// A send starts with its tag, and a write has it as its immediate value.
    pub fn arrived(
        &mut self,
        kind: OpKind,
        qp: Option<QpId>,
        (len, imm): (usize, Option<u32>),
        bytes: &[u8],
        may_leak: bool,
    ) -> Result {
        self.totals.received += 1;
        let tag = match kind {
            OpKind::RecvWrite => imm.context("a write without an immediate value")?.into(),
            _ => u64::from_le_bytes(*bytes.first_chunk().context("too short")?),
        };
        let message = self.messages.remove(&tag).context("nobody sent this, or only once")?;
        // A queue pair that could not be destroyed has no id, and may still take from its SRQ.
        ensure!(qp.map_or(may_leak, |qp| self.numbers[&qp] == message.to), "it was sent elsewhere");
        ensure!((kind, len, imm) == (message.kind, message.len, message.imm));
        if kind == OpKind::RecvWrite {
            ensure!(bytes.is_empty());
            return self.check_written(tag, &message.bytes);
        }
        assert_same(bytes, &message.bytes);
        Ok(())
    }

    fn check_written(&self, tag: u64, bytes: &[u8]) -> Result {
        let start = tag as usize * SIZE;
        ensure!(self.target.to_vec(start..start + bytes.len())? == bytes, "it did not land");
        Ok(())
    }

    /// The worker on `side` has gone without reporting, and its buffers are in the pool.
    pub fn write_off(&mut self, side: usize) {
        self.open.retain(|_, request| request.side != side);
        self.empty_the_pool();
    }

    pub fn check_regions(&self) -> Result {
        let freed = |request: &Request| request.region.as_ref().is_some_and(Witness::is_freed);
        ensure!(!self.open.values().any(freed), "a region was freed under a request");
        Ok(())
    }

    /// Checks the buffers once nothing is outstanding, and gives up all the memory.
    pub fn close(mut self, may_leak: bool) -> Result<Vec<Box<dyn Send>>> {
        ensure!(self.open.is_empty(), "never reported: {:?}", self.open.keys());
        ensure!(may_leak || self.idle.len() == self.pool.count(), "buffers are missing");
        ensure!(
            may_leak || self.to_freeze.available() == self.to_freeze.count(),
            "one stays frozen"
        );
        let bufs = (0..self.idle.len()).map(|_| self.buf(&[])).collect::<Result<Vec<_>>>()?;
        let Self { pool, target, source, counter, .. } = self;
        Ok(vec![Box::new(bufs), Box::new(pool), Box::new(target), Box::new((source, counter))])
    }
}
