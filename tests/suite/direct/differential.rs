//! The same random requests go through libmlx5 and through the direct path. The device must see the
//! same WQEs, doorbells and armings, and the two workers must give the same reports.

use super::trace::{Numbers, Seen};
use crate::fixture::{READ_WRITE, pattern, region_of};
use crate::harness::{Env, Result, test};
use anyhow::Context as _;
use fastrand::Rng;
use rdma_verbs::mlx5::{Dci, Dct, Mlx5Cq, Mlx5CqOptions};
use rdma_verbs::prelude::*;
use rdma_verbs::{Bufs, Pages, QpSpec, SendOps, Source, Transport};
use verbs_sim::Device;

/// Shallow queues and a small CQ, so that every ring wraps all the time.
const DEPTH: u32 = 8;
const PIECES: usize = 6;
const LONGEST_PIECE: usize = 100;
const INLINE: usize = 300;
const MOST_PAGES: usize = 3 * DEPTH as usize;
const AREA: usize = 4096;
/// Enough for the 16-bit counters of both queues to wrap.
const PAST_THE_WRAP: u64 = 66_000;

test!(rc_is_the_same_across_ring_and_counter_wrap, Sim, Mlx5, ThreadDomains);
fn rc_is_the_same_across_ring_and_counter_wrap(env: &Env) -> Result {
    compare(env, Shape { transport: Transport::Rc, srq: false, cqe_size: 64 }, PAST_THE_WRAP)
}

test!(rc_on_an_srq_with_wide_cqes_is_the_same, Sim, Mlx5, ThreadDomains);
fn rc_on_an_srq_with_wide_cqes_is_the_same(env: &Env) -> Result {
    compare(env, Shape { transport: Transport::Rc, srq: true, cqe_size: 128 }, PAST_THE_WRAP)
}

test!(uc_ud_and_dc_are_the_same, Sim, Mlx5, ThreadDomains);
fn uc_ud_and_dc_are_the_same(env: &Env) -> Result {
    use Transport::{Dci, Uc, Ud};
    for (transport, srq, cqe_size) in
        [(Uc, false, 128), (Ud, false, 64), (Ud, true, 128), (Dci, true, 64)]
    {
        compare(env, Shape { transport, srq, cqe_size }, 2000)?;
    }
    Ok(())
}

test!(libmlx5s_blueflame_switches_act_on_both, Sim, Mlx5, ThreadDomains);
fn libmlx5s_blueflame_switches_act_on_both(env: &Env) -> Result {
    for (name, value) in [("MLX5_POST_SEND_PREFER_BF", "0"), ("MLX5_SHUT_UP_BF", "1")] {
        // SAFETY: the test has its process to itself, and the device's thread reads no variables.
        unsafe { std::env::set_var(name, value) };
        compare(env, Shape { transport: Transport::Rc, srq: false, cqe_size: 64 }, 1000)?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    transport: Transport,
    srq: bool,
    cqe_size: u32,
}

/// The memory that both workers use, so that their addresses and keys are the same.
struct Memory {
    /// Never written, so that what is sent does not depend on which worker went first.
    source: Region,
    sink: Region,
    far: Region,
}

/// Runs rounds until the busier queue pair has posted `count` sends, each of which needs a receive.
fn compare(env: &Env, shape: Shape, count: u64) -> Result {
    let device = env.another_sim(|builder| builder.stepped())?;
    let pd = Context::open(device.name())?.alloc_pd()?;
    let memory = Memory {
        source: region_of(&pd, &pattern(1, AREA), Access::LOCAL_WRITE)?,
        sink: pd.alloc_region(AREA, Access::LOCAL_WRITE)?,
        far: pd.alloc_region(AREA, READ_WRITE | Access::REMOTE_ATOMIC)?,
    };
    let mut library = Side::new(&pd, shape, false)?;
    let mut direct = Side::new(&pd, shape, true)?;
    device.start_trace();
    let (mut seeds, count) =
        (Rng::with_seed(count + u64::from(shape.cqe_size)), env.size(count, 100));
    let (mut copies, mut last_record, mut wraps) = (0, 0, 0);
    while library.receives[1] < count {
        let seed = seeds.u64(..);
        let context = || format!("{shape:?}, in the round with the seed {seed}");
        let expected = library.round(&device, &memory, seed).with_context(context)?;
        let found = direct.round(&device, &memory, seed).with_context(context)?;
        assert_eq!(found, expected, "{}", context());
        for seen in expected.0 {
            match seen {
                Seen::Doorbell { len: 64.., .. } => copies += 1,
                Seen::Record { qp: 0, value } => {
                    wraps += u64::from(value < last_record);
                    last_record = value;
                }
                _ => {}
            }
        }
    }
    assert_eq!(copies == 0, std::env::var_os("MLX5_SHUT_UP_BF").is_some());
    assert!(wraps >= count / PAST_THE_WRAP, "the send counter did not wrap");
    Ok(())
}

/// A report's tag, kind, length and immediate value, the bytes of its buffers, and whether it names
/// a sender.
type Report = (u64, OpKind, usize, Option<u32>, Vec<Vec<u8>>, bool);

struct Side {
    worker: Worker,
    qps: [QpId; 2],
    srq: Option<SrqId>,
    /// The other queue pair, for each that is not connected.
    peers: [Option<PeerId>; 2],
    numbers: Numbers,
    /// How many receives each queue pair has been given.
    receives: [u64; 2],
}

impl Side {
    fn new(pd: &Pd, Shape { transport, srq, cqe_size }: Shape, direct: bool) -> Result<Self> {
        let ctx = pd.context();
        let pd = ParentDomain::builder(pd).thread_domain(ctx.alloc_td()?).build()?;
        let cq = Mlx5CqOptions::new(2 * DEPTH).cqe_size(cqe_size);
        let mut worker =
            Worker::new(&pd, Mlx5Cq::new(ctx, if direct { cq.direct() } else { cq })?)?;
        let shared = SrqOptions::new(DEPTH).sge(2);
        let shared = if transport == Transport::Ud { shared.for_ud() } else { shared };
        let srq = srq.then(|| worker.create_srq(&shared)).transpose()?;
        let specs: [QpSpec; 2] = match transport {
            Transport::Rc => [Rc::new().into(), Rc::new().into()],
            Transport::Uc => [Uc::new().into(), Uc::new().into()],
            Transport::Ud => [Ud::new().into(), Ud::new().into()],
            _ => [Dci::new().into(), Dct::new(0x1122_3344_5566_7788).into()],
        };
        let [a, b] = specs.map(|spec| {
            let srq = srq.filter(|_| spec.transport() != Transport::Dci);
            let spec = srq.into_iter().fold(spec, QpSpec::srq).send_depth(DEPTH).recv_depth(DEPTH);
            // Without a flow label, each address handle gets a random UDP port on RoCE.
            let spec = spec.flow_label(1);
            worker.create_qp(spec.send_sge(PIECES as u32).recv_sge(2).max_inline(INLINE as u32))
        });
        let (qps, mut peers) = ([a?, b?], [None; 2]);
        let ends = [worker.endpoint(qps[0])?, worker.endpoint(qps[1])?];
        for from in 0..if transport == Transport::Dci { 1 } else { 2 } {
            worker.connect(qps[from], &ends[1 - from])?;
            if !transport.is_connected() {
                peers[from] = Some(worker.add_peer(qps[from], &ends[1 - from])?);
            }
        }
        let numbers =
            Numbers { qps: ends.map(|end| end.qp_num()), addressed: !transport.is_connected() };
        Ok(Self { worker, qps, srq, peers, numbers, receives: [0; 2] })
    }

    /// Rings one doorbell, and takes its reports.
    fn round(
        &mut self,
        device: &Device,
        memory: &Memory,
        seed: u64,
    ) -> Result<(Vec<Seen>, Vec<Report>)> {
        let rng = &mut Rng::with_seed(seed);
        if rng.u8(..20) == 0 {
            assert!(self.worker.arm()?);
        }
        let can_answer = self.worker.qp_caps(self.qps[1])?.transport != Transport::Dct;
        let from = usize::from(rng.u8(..16) == 0 && can_answer);
        let (requests, before) =
            (if rng.bool() { 1 } else { rng.u32(2..=DEPTH) }, self.receives[1 - from]);
        let has_writes = self.worker.qp_caps(self.qps[from])?.ops.contains(SendOps::WRITE);
        match requests == 1 && has_writes && rng.u8(..8) == 0 {
            true => self.pages(rng, memory, from)?,
            false => (0..requests).try_for_each(|_| self.request(rng, memory, from))?,
        }
        self.worker.flush();
        let (mut seen, mut events) = (Vec::new(), Vec::new());
        // A poll posts more pages, if there are more than the queue holds.
        for _ in 0..MOST_PAGES {
            device.step();
            seen.extend(device.take_trace().into_iter().map(|trace| self.numbers.view(trace)));
            events.extend(std::iter::from_fn(|| self.worker.poll().transpose()));
            if self.worker.sends_outstanding(self.qps[from]) == 0 {
                break;
            }
        }
        let mut reports = Vec::new();
        for event in events {
            let done = event?.into_done().context("an event that belongs to no request")?;
            done.result()?;
            let (tag, kind, len, imm) = (done.tag(), done.kind(), done.len(), done.imm());
            let has_sender =
                done.sender().is_some_and(|sender| sender.qp_num() == self.numbers.qps[from]);
            let bytes = done.into_bufs().map(|buf| buf.to_vec()).collect();
            reports.push((tag, kind, len, imm, bytes, has_sender));
        }
        assert_eq!(reports.len() as u64, u64::from(requests) + self.receives[1 - from] - before);
        Ok((seen, reports))
    }

    fn request(&mut self, rng: &mut Rng, memory: &Memory, from: usize) -> Result {
        let ops = self.worker.qp_caps(self.qps[from])?.ops;
        let far = memory.far.remote().slice(8 * rng.usize(..100)..)?;
        let mut pieces = |region| {
            let count = if rng.bool() { 1 } else { rng.usize(..=PIECES) };
            let mut piece = |_| {
                let (start, len) = (rng.usize(..AREA / 2), rng.usize(..=LONGEST_PIECE));
                Region::slice(region, start..start + if len % 16 == 1 { 0 } else { len })
            };
            (0..count).map(&mut piece).collect::<Result<Vec<_>, _>>()
        };
        let (sources, sinks) = (pieces(&memory.source)?, pieces(&memory.sink)?);
        let (bytes, word) = (pattern(rng.u64(..), rng.usize(..=INLINE)), memory.sink.slice(..8)?);
        let (first, second, inline) = (rng.u64(..), rng.u64(..), rng.u8(..3) == 0);
        let choices = [
            SendOps::WRITE,
            SendOps::WRITE,
            SendOps::READ,
            SendOps::COMPARE_SWAP,
            SendOps::FETCH_ADD,
        ];
        let kind = choices.get(rng.usize(..9)).copied().filter(|&op| ops.contains(op));
        let imm = matches!(kind, None | Some(SendOps::WRITE)) && rng.u8(..3) == 0;
        if kind.is_none() || imm {
            self.receive(rng, 1 - from)?;
        }
        let post = Post { side: self, rng, from, imm };
        match (kind, &sources[..], &sinks[..]) {
            (None, ..) if inline => post.of(Op::send_inline(&bytes)),
            (None, &[one], _) => post.of(Op::send(one)),
            (None, list, _) => post.of(Op::send(list)),
            (Some(SendOps::WRITE), ..) if inline => post.of(Op::write_inline(&bytes, far)),
            (Some(SendOps::WRITE), &[one], _) => post.of(Op::write(one, far)),
            (Some(SendOps::WRITE), list, _) => post.of(Op::write(list, far)),
            (Some(SendOps::READ), _, &[one]) => post.of(Op::read(one, far)),
            (Some(SendOps::READ), _, list) => post.of(Op::read(list, far)),
            (Some(SendOps::COMPARE_SWAP), ..) => {
                post.of(Op::compare_swap(word, far, first, second))
            }
            _ => post.of(Op::fetch_add(word, far, first)),
        }
    }

    fn pages(&mut self, rng: &mut Rng, memory: &Memory, from: usize) -> Result {
        let (count, len) = (rng.usize(1..=MOST_PAGES), rng.usize(1..=LONGEST_PIECE));
        let [near, far] = [(); 2].map(|()| Vec::from_iter((0..count).map(|_| rng.u32(..40))));
        let can_read = self.worker.qp_caps(self.qps[from])?.ops.contains(SendOps::READ);
        let write =
            Pages::write(&memory.source, memory.far.remote(), len, near.clone(), far.clone());
        let pages = match rng.u8(..3) {
            0 if can_read => Pages::read(&memory.sink, memory.far.remote(), len, near, far),
            1 => self.receive(rng, 1 - from).map(|()| write.with_imm(rng.u32(..)))?,
            _ => write,
        };
        let pages = self.peers[from].filter(|_| rng.bool()).into_iter().fold(pages, Pages::to);
        Ok(self.worker.post_pages(self.qps[from], pages, rng.u64(..))?)
    }

    /// The first of two buffers is short, so that even a message inside a CQE is split.
    fn receive(&mut self, rng: &mut Rng, on: usize) -> Result {
        let (pd, mut bufs) = (self.worker.pd(), Bufs::new());
        if rng.bool() {
            bufs.push(pd.alloc_buf(rng.usize(1..40))?);
        }
        bufs.push(pd.alloc_buf(PIECES * LONGEST_PIECE)?);
        self.receives[on] += 1;
        Ok(match self.srq {
            Some(srq) => self.worker.recv(srq, bufs, rng.u64(..)),
            None => self.worker.recv(self.qps[on], bufs, rng.u64(..)),
        }?)
    }
}

/// Posts an operation on any kind of memory, with random options.
struct Post<'a> {
    side: &'a mut Side,
    rng: &'a mut Rng,
    from: usize,
    imm: bool,
}

impl Post<'_> {
    fn of(self, mut op: Op<impl Source>) -> Result {
        let Self { side, rng, from, imm } = self;
        let transport = side.worker.qp_caps(side.qps[from])?.transport;
        if imm {
            op = op.with_imm(rng.u32(..));
        }
        if rng.u8(..8) == 0 && matches!(transport, Transport::Rc | Transport::Dci) {
            op = op.fenced();
        }
        if rng.u8(..8) == 0 {
            op = op.signaled();
        }
        if let Some(peer) = side.peers[from].filter(|_| rng.bool()) {
            op = op.to(peer);
        }
        Ok(side.worker.post(side.qps[from], op, rng.u64(..))?)
    }
}
