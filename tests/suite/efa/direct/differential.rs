//! The same random requests go through libefa and through the direct path, on two devices with one
//! seed. The devices must see the same entries, descriptors, doorbells and armings, and the two
//! workers must give the same reports.

use super::super::*;
use super::trace::{Seen, View};
use crate::harness::test;
use anyhow::Context as _;
use fastrand::Rng;
use rdma_verbs::{BufPool, Bufs, SendOps, Source};
use verbs_sim::Device;

/// Above `max_batch`, and so shallow that every ring wraps all the time.
const DEPTH: u32 = 32;
const LONGEST_SGE: usize = 100;
const AREA: usize = 4096;
/// Enough for the 16-bit counters of both queues to wrap.
const PAST_THE_WRAP: u64 = 66_000;

test!(srd_is_the_same_across_ring_and_counter_wrap, Efa, Sim, RdmaCore65);
fn srd_is_the_same_across_ring_and_counter_wrap(env: &Env) -> Result {
    compare(env, "newest", Srd::new().into(), PAST_THE_WRAP)
}

test!(ids_of_16_bits_are_the_same, Efa, Sim, RdmaCore65);
fn ids_of_16_bits_are_the_same(env: &Env) -> Result {
    compare(env, "no-counters", Srd::new().into(), 5000)?;
    compare(env, "no-write", Srd::new().into(), 2000)
}

test!(wide_entries_are_the_same, Efa, Sim, RdmaCore65);
fn wide_entries_are_the_same(env: &Env) -> Result {
    compare(env, "newest", Srd::new().inline_writes().max_inline(80).into(), 5000)?;
    compare(env, "newest", Srd::new().max_inline(33).into(), 2000)
}

test!(unsolicited_writes_are_the_same, Efa, Sim, RdmaCore65);
fn unsolicited_writes_are_the_same(env: &Env) -> Result {
    let shape = Shape {
        profile: "newest",
        spec: Srd::new().unsolicited_writes().into(),
        unsolicited: true,
    };
    shape.compare(env, 2000)
}

test!(ud_is_the_same, Efa, Sim, RdmaCore65);
fn ud_is_the_same(env: &Env) -> Result {
    compare(env, "newest", Ud::new().into(), 2000)
}

fn compare(env: &Env, profile: &'static str, spec: QpSpec, count: u64) -> Result {
    Shape { profile, spec, unsolicited: false }.compare(env, count)
}

#[derive(Debug)]
struct Shape {
    profile: &'static str,
    spec: QpSpec,
    unsolicited: bool,
}

impl Shape {
    /// Runs rounds until the busier queue pair has had `count` receives.
    fn compare(&self, env: &Env, count: u64) -> Result {
        let (mut library, mut direct) = (Side::new(env, self, false)?, Side::new(env, self, true)?);
        let (mut seeds, count) = (Rng::with_seed(count), env.size(count, 100));
        let (mut completions, mut armings, mut split_batches) = (0, 0, 0);
        while library.receives[1] < count {
            let seed = seeds.u64(..);
            let context = || format!("{self:?}, in the round with the seed {seed}");
            let (expected, reports) = library.round(seed).with_context(context)?;
            let (found, own_reports) = direct.round(seed).with_context(context)?;
            for (found, expected) in found.iter().zip(&expected) {
                assert_eq!(found, expected, "{}", context());
            }
            assert_eq!((found.len(), &own_reports), (expected.len(), &reports), "{}", context());

            let count = |kind: fn(&&Seen) -> bool| found.iter().filter(kind).count();
            armings += count(|seen| matches!(seen, Seen::Arm(_)));
            split_batches +=
                usize::from(count(|seen| matches!(seen, Seen::SendDoorbell { .. })) > 1);
            completions += reports.len();
            assert_eq!(direct.view.cq_doorbell as u16, completions as u16, "{}", context());
        }
        assert!(env.size(armings > 4 && split_batches > 0, true), "the rounds were too few");
        Ok(())
    }
}

/// The tag, length and immediate value of a report, the bytes of its buffers, its sender's QP number,
/// and its kind, unless it is unsolicited.
type Report = (u64, usize, Option<u32>, Vec<Vec<u8>>, Option<u32>, Option<OpKind>);

struct Side {
    worker: Worker,
    qps: [QpId; 2],
    /// For each queue pair, the other.
    peers: [PeerId; 2],
    unsolicited: bool,
    /// How many receives each queue pair has been given, and how many events the round is to have.
    receives: [u64; 2],
    expected: usize,
    source: Region,
    sink: Region,
    far: Region,
    pool: BufPool,
    view: View,
    device: Device,
}

impl Side {
    fn new(env: &Env, shape: &Shape, direct: bool) -> Result<Self> {
        let device =
            env.another_sim(|nic| nic.profile(shape.profile).stepped().trap_doorbells())?;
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
        Ok(Self {
            worker,
            qps: [a, b],
            peers,
            unsolicited: shape.unsolicited,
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

    /// Flushes once, and takes the reports.
    fn round(&mut self, seed: u64) -> Result<(Vec<Seen>, Vec<Report>)> {
        let rng = &mut Rng::with_seed(seed);
        if rng.u8(..8) == 0 {
            assert!(self.worker.arm()?);
        }
        let from = usize::from(rng.u8(..16) == 0);
        for _ in 0..if rng.bool() { 1 } else { rng.u32(2..=DEPTH) } {
            self.request(rng, from)?;
        }
        self.worker.flush();
        self.device.step();
        let mut reports = Vec::new();
        while let Some(event) = self.worker.poll()? {
            reports.push(report(event)?);
        }
        // A worker keeps unsolicited writes in order among themselves, and not among its requests.
        reports.sort_by_key(|&(.., kind)| kind.is_none());
        assert_eq!(reports.len(), std::mem::take(&mut self.expected));
        self.device.step();
        let seen = self.device.take_trace().into_iter().filter_map(|trace| self.view.of(trace));
        Ok((seen.collect(), reports))
    }

    fn request(&mut self, rng: &mut Rng, from: usize) -> Result {
        let caps = self.worker.qp_caps(self.qps[from])?;
        let kind = [SendOps::WRITE, SendOps::READ].get(rng.usize(..5)).copied();
        let kind = kind.filter(|&op| caps.ops.contains(op));
        let (imm, inline) = (kind != Some(SendOps::READ) && rng.u8(..3) == 0, rng.u8(..3) == 0);
        self.expected += 1 + usize::from(kind.is_none() || imm);
        if kind.is_none() || imm && !self.unsolicited {
            let bufs: Bufs = (0..rng.u8(1..=2)).map(|_| self.pool.get().unwrap()).collect();
            self.worker.recv(self.qps[1 - from], bufs, rng.u64(..))?;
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

fn report(event: Event) -> Result<Report> {
    if let Event::Unsolicited(write) = &event {
        write.result()?;
        let sender = write.sender().map(|sender| sender.qp_num());
        return Ok((0, write.len(), write.imm(), Vec::new(), sender, None));
    }
    let done = event.into_done().context("an event that belongs to no request")?;
    done.result()?;
    let (tag, kind, len, imm) = (done.tag(), done.kind(), done.len(), done.imm());
    let sender = done.sender().map(|sender| sender.qp_num());
    Ok((tag, len, imm, done.into_bufs().map(|buf| buf.to_vec()).collect(), sender, Some(kind)))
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
