//! One worker of the differential test, on a device of its own, and its random rounds of requests.

use super::super::*;
use super::trace::{Seen, View};
use anyhow::Context as _;
use fastrand::Rng;
use rdma_verbs::{BufPool, Bufs, PageList, Pages, RecvRing, RingOptions, SendOps, Sender, Source};
use verbs_sim::Device;

/// Above `max_batch`, and so shallow that every ring wraps all the time.
const DEPTH: u32 = 32;
const LONGEST_SGE: usize = 100;
const AREA: usize = 4096;
/// Enough for three queues' worth of pages, a last one with an immediate value, and the doorbells after.
const STEPS: usize = 6;

#[derive(Debug)]
pub struct Shape {
    pub profile: &'static str,
    pub spec: QpSpec,
    pub unsolicited: bool,
    /// Whether the queue pairs receive into rings, and some rounds are a request for pages.
    pub bulk: bool,
}

/// A `Done`, an unsolicited write, or a ring's message. Only the first has a tag.
#[derive(Debug, PartialEq)]
pub struct Report {
    tag: Option<u64>,
    kind: OpKind,
    len: usize,
    imm: Option<u32>,
    bytes: Vec<Vec<u8>>,
    /// Its QP number.
    pub sender: Option<u32>,
}

pub struct Side {
    worker: Worker,
    qps: [QpId; 2],
    /// For each queue pair, the other.
    peers: [PeerId; 2],
    unsolicited: bool,
    /// None, or one for each queue pair.
    rings: Vec<RecvRing>,
    /// How many receives each queue pair has needed, and how many events the round is to have.
    pub receives: [u64; 2],
    expected: usize,
    source: Region,
    sink: Region,
    far: Region,
    pool: BufPool,
    pub view: View,
    device: Device,
}

impl Side {
    pub fn new(env: &Env, shape: &Shape, direct: bool) -> Result<Self> {
        // With one seed both sides have the same keys, and so the same entries.
        let device =
            env.another_sim(|nic| nic.profile(shape.profile).seed(0).stepped().trap_doorbells())?;
        let pd = Context::open(device.name())?.alloc_pd()?;
        let cq = EfaCqOptions::new(4 * DEPTH).source_gids();
        let cq = if shape.unsolicited { cq.unsolicited_writes() } else { cq };
        let cq = EfaCq::new(pd.context(), if direct { cq.direct() } else { cq })?;
        let mut worker = Worker::new(&pd, cq)?;
        let spec = shape.spec.clone().send_depth(DEPTH).recv_depth(DEPTH).send_sge(2).recv_sge(2);
        let (a, b) = connect(&mut worker, spec.clone(), spec)?;
        let peers =
            [worker.add_peer(a, &worker.endpoint(b)?)?, worker.add_peer(b, &worker.endpoint(a)?)?];
        let remote = if shape.profile == "no-write" { Access::REMOTE_READ } else { READ_WRITE };
        device.start_trace();
        let mut ring = |qp| worker.create_ring(qp, RingOptions::new(2 * LONGEST_SGE).senders());
        let rings = if shape.bulk { vec![ring(a)?, ring(b)?] } else { Vec::new() };
        Ok(Self {
            worker,
            qps: [a, b],
            peers,
            unsolicited: shape.unsolicited,
            rings,
            receives: [0; 2],
            expected: 0,
            source: region_of(&pd, &pattern(1, AREA), Access::LOCAL_WRITE)?,
            sink: pd.alloc_region(AREA, Access::LOCAL_WRITE)?,
            far: pd.alloc_region(AREA, remote)?,
            pool: pd.alloc_pool(2 * DEPTH as usize, 2 * LONGEST_SGE)?,
            view: View::default(),
            device,
        })
    }

    /// Posts some requests with one flush, or one for pages, and takes the reports.
    pub fn round(&mut self, seed: u64) -> Result<(Vec<Seen>, Vec<Report>)> {
        let rng = &mut Rng::with_seed(seed);
        if rng.u8(..8) == 0 {
            assert!(self.worker.arm()?);
        }
        let from = usize::from(rng.u8(..16) == 0);
        let has_rdma = self.worker.qp_caps(self.qps[from])?.ops.contains(SendOps::WRITE);
        if !self.rings.is_empty() && has_rdma && rng.u8(..3) == 0 {
            self.pages(rng, from)?;
        } else {
            let count = if rng.bool() { 1 } else { rng.u32(2..=DEPTH) };
            (0..count).try_for_each(|_| self.request(rng, from))?;
        }
        self.worker.flush();

        let mut reports = Vec::new();
        for _ in 0..STEPS {
            self.device.step();
            while let Some(event) = self.worker.poll()? {
                reports.extend(report(event)?);
            }
            for ring in &mut self.rings {
                while let Some(message) = ring.next(&mut self.worker)? {
                    message.result()?;
                    let (kind, len, imm) = (message.kind(), message.len(), message.imm());
                    let (bytes, sender) = (vec![message.data().to_vec()], number(message.sender()));
                    reports.push(Report { tag: None, kind, len, imm, bytes, sender });
                }
            }
        }
        // A worker keeps unsolicited writes in order among themselves, and not among its requests.
        reports.sort_by_key(|report| report.tag.is_none());
        assert_eq!(reports.len(), std::mem::take(&mut self.expected));
        let seen = self.device.take_trace().into_iter().filter_map(|trace| self.view.of(trace));
        Ok((seen.collect(), reports))
    }

    /// There can be more pages than the send queue holds.
    fn pages(&mut self, rng: &mut Rng, from: usize) -> Result {
        let (count, len) = (rng.u32(1..=3 * DEPTH), rng.usize(1..=AREA / (4 * DEPTH as usize)));
        let mut list = || -> PageList {
            match rng.bool() {
                true => Vec::from_iter((0..count).map(|_| rng.u32(..4 * DEPTH))).into(),
                false => (DEPTH..DEPTH + count).into(),
            }
        };
        let (near, far, remote) = (list(), list(), self.far.remote());
        let mut pages = match rng.u8(..3) {
            0 => Pages::read(&self.sink, remote, len, near, far),
            1 => Pages::write(&self.source, remote, len, near, far),
            _ => {
                self.expected += 1;
                Pages::write(&self.source, remote, len, near, far).with_imm(rng.u32(..))
            }
        };
        if rng.bool() {
            pages = pages.to(self.peers[from]);
        }
        self.expected += 1;
        Ok(self.worker.post_pages(self.qps[from], pages, rng.u64(..))?)
    }

    fn request(&mut self, rng: &mut Rng, from: usize) -> Result {
        let caps = self.worker.qp_caps(self.qps[from])?;
        let kind = [SendOps::WRITE, SendOps::READ].get(rng.usize(..5)).copied();
        let kind = kind.filter(|&op| caps.ops.contains(op));
        let (imm, inline) = (kind != Some(SendOps::READ) && rng.u8(..3) == 0, rng.u8(..3) == 0);
        self.expected += 1 + usize::from(kind.is_none() || imm);
        if kind.is_none() || imm && !self.unsolicited {
            if self.rings.is_empty() {
                let bufs: Bufs = (0..rng.u8(1..=2)).map(|_| self.pool.get().unwrap()).collect();
                self.worker.recv(self.qps[1 - from], bufs, rng.u64(..))?;
            }
            self.receives[1 - from] += 1;
        }

        let far = self.far.remote().slice(rng.usize(..AREA / 2)..)?;
        let (region, most) = match kind {
            Some(SendOps::READ) => (&self.sink, 1),
            _ => (&self.source, if kind.is_none() { 2 } else { 1 }),
        };
        let count = if rng.bool() { 1 } else { rng.usize(..=most) };
        let mut sge = |_| {
            let (start, len) = (rng.usize(..AREA / 2), rng.usize(..=LONGEST_SGE));
            region.slice(start..start + if len % 16 == 1 { 0 } else { len })
        };
        let sges = (0..count).map(&mut sge).collect::<Result<Vec<_>, _>>()?;
        let bytes = pattern(rng.u64(..), rng.usize(..=caps.max_inline as usize));
        let post = Post {
            qp: self.qps[from],
            imm: imm.then(|| rng.u32(..)),
            peer: rng.bool().then_some(self.peers[from]),
            tag: rng.u64(..),
            worker: &mut self.worker,
        };
        match (kind, &sges[..]) {
            (None, _) if inline => post.of(Op::send_inline(&bytes)),
            (None, &[one]) => post.of(Op::send(one)),
            (None, list) => post.of(Op::send(list)),
            (Some(SendOps::WRITE), _) if inline && caps.inline_write => {
                post.of(Op::write_inline(&bytes, far))
            }
            (Some(SendOps::WRITE), &[one]) => post.of(Op::write(one, far)),
            (Some(SendOps::WRITE), list) => post.of(Op::write(list, far)),
            (_, &[one]) => post.of(Op::read(one, far)),
            (_, list) => post.of(Op::read(list, far)),
        }
    }
}

fn number(sender: Option<Sender>) -> Option<u32> {
    sender.map(|sender| sender.qp_num())
}

fn report(event: Event) -> Result<Option<Report>> {
    Ok(Some(match event {
        Event::Messages(_) => return Ok(None),
        Event::Unsolicited(write) => {
            write.result()?;
            let (len, imm, sender) = (write.len(), write.imm(), number(write.sender()));
            Report { tag: None, kind: OpKind::RecvWrite, len, imm, bytes: Vec::new(), sender }
        }
        other => {
            let done = other.into_done().context("an event of an unknown kind")?;
            done.result()?;
            let (tag, kind, len, imm) = (Some(done.tag()), done.kind(), done.len(), done.imm());
            let sender = number(done.sender());
            let bytes = done.into_bufs().map(|buf| buf.to_vec()).collect();
            Report { tag, kind, len, imm, bytes, sender }
        }
    }))
}

/// Posts an operation on any kind of memory.
struct Post<'a> {
    worker: &'a mut Worker,
    qp: QpId,
    imm: Option<u32>,
    peer: Option<PeerId>,
    tag: u64,
}

impl Post<'_> {
    fn of(self, op: Op<impl Source>) -> Result {
        let op = self.imm.into_iter().fold(op, Op::with_imm);
        Ok(self.worker.post(self.qp, self.peer.into_iter().fold(op, Op::to), self.tag)?)
    }
}
