//! The raw tier. Each test posts and polls in both ways, which must agree.

mod errors;
mod poll;
mod post;
mod srq;

use crate::fixture::*;
use crate::harness::{Env, Result, eventually};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{Poll, RecvWr, SendWr, Sge, Wc, WcFlags, WcOpcode};
use rdma_verbs::{Ah, Cq, Qp, QpSpec, WcStatus};

/// `ibv_post_send` and `ibv_poll_cq`, or `ibv_wr_*` and `ibv_start_poll`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Classic,
    Extended,
}

impl Way {
    pub const BOTH: [Self; 2] = [Self::Classic, Self::Extended];
}

/// All that a completion says, however it was read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seen {
    pub id: u64,
    pub status: WcStatus,
    pub qp_num: u32,
    pub vendor_err: u32,
    pub opcode: Option<WcOpcode>,
    pub len: Option<u32>,
    pub flags: Option<WcFlags>,
    pub imm: Option<u32>,
    pub src_qp: Option<u32>,
    pub slid: Option<u16>,
    pub service_level: Option<u8>,
}

macro_rules! seen_from {
    ($($type:ty),*) => {$(
        impl From<&$type> for Seen {
            fn from(entry: &$type) -> Self {
                Self {
                    id: entry.wr_id(),
                    status: entry.status(),
                    qp_num: entry.qp_num(),
                    vendor_err: entry.vendor_err(),
                    opcode: entry.opcode(),
                    len: entry.byte_len(),
                    flags: entry.flags(),
                    imm: entry.imm(),
                    src_qp: entry.src_qp(),
                    slid: entry.slid(),
                    service_level: entry.service_level(),
                }
            }
        }
    )*};
}

seen_from!(Wc, Poll<'_>);

/// Empties `cq` into `seen`.
fn drain(cq: &Cq, way: Way, seen: &mut Vec<Seen>) -> Result {
    if way == Way::Classic {
        seen.extend(cq.poll(&mut [Wc::default(); 64])?.iter().map(Seen::from));
        return Ok(());
    }
    // SAFETY: the loop calls nothing but readers, and ends the poll.
    let mut poll = unsafe { cq.start_poll() }?;
    while let Some(entry) = poll {
        seen.push((&entry).into());
        poll = entry.next()?;
    }
    Ok(())
}

/// Exactly `N` completions, sorted by id.
pub fn take<const N: usize>(cq: &Cq, way: Way) -> Result<[Seen; N]> {
    let mut seen = Vec::new();
    eventually("the completions arrive", || {
        drain(cq, way, &mut seen).unwrap();
        seen.len() >= N
    });
    drain(cq, way, &mut seen)?;
    seen.sort_by_key(|entry| entry.id);
    seen.try_into().map_err(|seen| anyhow::anyhow!("expected {N} completions, and got {seen:#?}"))
}

/// Two queue pairs on one CQ, where `a` sends to `b`, and memory for their requests.
///
/// Its posting methods are not `unsafe`, to keep the tests readable. Those give them only regions,
/// which no reference points into, and keep them until the requests end or the rig is dropped.
pub struct Rig {
    pub a: Qp,
    pub b: Qp,
    /// From `a` to `b`, on a transport that is not connected.
    pub ah: Option<Ah>,
    pub cq: Cq,
    pub pd: Pd,
    /// It holds `pattern(0, ..)`.
    pub source: Region,
    pub target: Region,
}

impl Rig {
    pub const SIZE: usize = 8192;

    pub fn new(env: &Env, spec: impl Into<QpSpec>) -> Result<Self> {
        Self::on(env, spec, CqOptions::new(256))
    }

    pub fn on(env: &Env, spec: impl Into<QpSpec>, cq: CqOptions) -> Result<Self> {
        Self::within(env, &env.open()?.alloc_pd()?, spec, cq)
    }

    pub fn within(env: &Env, pd: &Pd, spec: impl Into<QpSpec>, cq: CqOptions) -> Result<Self> {
        let (spec, cq) = (on_port(env, spec), pd.context().create_cq(cq)?);
        let (a, b) =
            (Qp::builder(pd, spec.clone(), &cq).build()?, Qp::builder(pd, spec, &cq).build()?);
        Self::join(pd, cq, a, b)
    }

    /// From two new queue pairs.
    pub fn join(pd: &Pd, cq: Cq, a: Qp, b: Qp) -> Result<Self> {
        let ah = if a.caps().transport.is_connected() {
            a.connect(&b.endpoint()?)?;
            b.connect(&a.endpoint()?)?;
            None
        } else {
            a.start().and(b.start())?;
            Some(pd.create_ah(&a.path_to(&b.endpoint()?)?)?)
        };
        let mut access = READ_WRITE;
        access.set(Access::REMOTE_ATOMIC, a.caps().ops.contains(rdma_verbs::SendOps::FETCH_ADD));
        let source = region_of(pd, &pattern(0, Self::SIZE), Access::empty())?;
        let target = pd.alloc_region(Self::SIZE, access)?;
        Ok(Self { a, b, ah, cq, pd: pd.clone(), source, target })
    }

    /// A piece of the source.
    pub fn from(&self, start: usize, len: usize) -> Sge {
        self.source.slice(start..start + len).and_then(|slice| slice.sge()).unwrap()
    }

    /// A piece of the target.
    pub fn to(&self, start: usize, len: usize) -> Sge {
        self.target.slice(start..start + len).and_then(|slice| slice.sge()).unwrap()
    }

    /// Posts to `a`, addressed to `b` where the transport needs that.
    pub fn post<'a>(&'a self, way: Way, requests: &mut [SendWr<'a>]) -> rdma_verbs::Result<()> {
        if let Some(ah) = &self.ah {
            let to = self.b.endpoint()?;
            requests
                .iter_mut()
                .for_each(|request| *request = request.to(ah, to.qp_num(), to.key()));
        }
        // SAFETY: see the type. No test overfills a queue through a batch.
        unsafe {
            if way == Way::Classic {
                return Ok(self.a.post_send(requests)?);
            }
            let mut batch = self.a.batch()?;
            requests.iter().for_each(|&request| batch.push(request));
            batch.complete()
        }
    }

    /// Posts a receive to `b`.
    pub fn receive(&self, id: u64, into: &[Sge]) -> rdma_verbs::Result<()> {
        // SAFETY: see the type.
        Ok(unsafe { self.b.post_recv(&mut [RecvWr::new(id, into)]) }?)
    }

    /// Posts a receive with the id 0, and returns a piece that fits it.
    pub fn receive_one(&self) -> Result<Sge> {
        self.receive(0, &[self.to(0, 100)])?;
        Ok(self.from(0, 60))
    }

    pub fn take<const N: usize>(&self, way: Way) -> Result<[Seen; N]> {
        take(&self.cq, way)
    }

    /// [`take`](Self::take), and each must be a success.
    pub fn successes<const N: usize>(&self, way: Way) -> Result<[Seen; N]> {
        let seen = self.take(way)?;
        assert!(seen.iter().all(|entry| entry.status.is_success()), "{seen:#?}");
        Ok(seen)
    }

    /// Sends one message.
    pub fn ping(&self) -> Result {
        self.post(Way::Classic, &mut [SendWr::send(1, &[self.receive_one()?])])?;
        self.successes::<2>(Way::Classic).map(drop)
    }
}
