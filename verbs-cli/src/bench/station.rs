//! One end's queues and memory for one size of message.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::efa::{EfaContext, EfaCq, EfaCqOptions, Srd};
use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
use rdma_verbs::prelude::*;
use rdma_verbs::{QpCaps, QpSpec, SendOps};
use serde::{Deserialize, Serialize};

use super::report::End;
use super::{Connection, Operation};
use crate::nic::{Nic, Path, affordable_receives};
use crate::pattern;
use crate::wait::Waiter;

/// What one end's own flags decide.
pub struct Site {
    pub nic: Nic,
    pub path: Path,
    pub waiter: Waiter,
    pub direct: bool,
}

/// What the client decides for both ends.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Shape {
    pub operation: Operation,
    pub connection: Connection,
    pub size: u32,
    pub qps: u16,
    pub tx_depth: u16,
    pub rx_depth: u16,
    pub inline_size: Option<u32>,
}

/// What the other end needs, in the library's encodings.
#[derive(Serialize, Deserialize)]
pub struct Addresses {
    endpoints: Vec<Vec<u8>>,
    region: Vec<u8>,
}

impl Site {
    pub fn end(&self) -> End {
        let Nic { context, port } = &self.nic;
        End {
            device: context.name().into(),
            port: port.port,
            simulated: context.device().is_simulated(),
            events: self.waiter.sleeps(),
            direct: self.direct,
        }
    }

    /// Fails if the flags do not suit the device.
    pub fn check(&self) -> Result<()> {
        let mut worker = self.worker(2)?;
        let spec = self.nic.on_path(self.nic.reliable(), &self.path)?;
        let qp = worker.create_qp(spec.send_depth(1).recv_depth(1))?;
        Ok(worker.endpoint(qp).map(drop)?)
    }

    /// The longest message of the shape's kind.
    pub fn longest(&self, shape: &Shape) -> Result<u32> {
        let mut worker = self.worker(2)?;
        let qp = worker.create_qp(self.spec(shape)?)?;
        self.longest_on(&worker.qp_caps(qp)?, shape.operation)
    }

    fn longest_on(&self, caps: &QpCaps, operation: Operation) -> Result<u32> {
        let (needed, longest) = match operation {
            Operation::Send => (SendOps::SEND, caps.max_send_len),
            Operation::Write => (SendOps::WRITE, caps.max_rdma_len),
            Operation::Read => (SendOps::READ, caps.max_rdma_len),
        };
        let name = self.nic.context.name();
        ensure!(caps.ops.contains(needed), "{name} has no RDMA {operation} on {}", caps.transport);
        Ok(longest)
    }

    fn spec(&self, shape: &Shape) -> Result<QpSpec> {
        let inline_writes = shape.operation == Operation::Write && shape.inline_size > Some(0);
        let spec: QpSpec = match shape.connection {
            Connection::Rc => Rc::new().into(),
            Connection::Srd if inline_writes => Srd::new().inline_writes().into(),
            Connection::Srd => Srd::new().into(),
        };
        // A sender that outruns the receives must not rest for long.
        let spec = spec.rnr_delay(Duration::from_micros(100));
        let spec = shape.inline_size.into_iter().fold(spec, QpSpec::max_inline);
        self.nic.on_path(spec.send_depth(shape.tx_depth.into()).send_sge(1), &self.path)
    }

    /// A worker without the provider's locks, where the provider can drop them.
    fn worker(&self, entries: u32) -> Result<Worker> {
        fn or_else<T>(
            first: rdma_verbs::Result<T>,
            second: impl FnOnce() -> rdma_verbs::Result<T>,
        ) -> rdma_verbs::Result<T> {
            match first {
                Err(error) if error.kind() == ErrorKind::Unsupported => second(),
                first => first,
            }
        }
        let (context, options) = (&self.nic.context, self.waiter.cq(entries));
        let plain = context.alloc_pd()?;
        let parent = context.alloc_td().and_then(|thread_domain| {
            Ok(ParentDomain::builder(&plain).thread_domain(thread_domain).build()?.as_pd().clone())
        });
        let pd = or_else(parent, || Ok(plain))?;
        if self.direct && EfaContext::is_supported(context.device()) {
            let cq = EfaCq::new(context, EfaCqOptions::new(options).direct());
            return Ok(Worker::new(&pd, cq.context("--direct")?)?);
        }
        if self.direct {
            let cq = Mlx5Cq::new(context, Mlx5CqOptions::new(options).direct());
            return Ok(Worker::new(&pd, cq.context("--direct")?)?);
        }
        let cq = context.create_cq(options.clone().single_threaded());
        Ok(Worker::new(&pd, or_else(cq, || context.create_cq(options))?)?)
    }
}

pub struct Station {
    pub worker: Worker,
    /// A request's tag is the index of its queue pair here.
    pub qps: Vec<QpId>,
    pub shape: Shape,
    pub inline: bool,
    /// What every message holds. Sends and writes take it from `source`, or inline from here.
    message: Vec<u8>,
    source: Region,
    /// Where writes and reads land.
    target: Region,
    /// The peer's `target` for a write, and its `source` for a read.
    remote: RemoteRegion,
}

impl Station {
    /// Makes the queues, and for sends posts up to `receives` receives on each.
    pub fn new(site: &Site, shape: Shape, receives: u16) -> Result<Self> {
        let (size, count) = (shape.size as usize, u32::from(shape.qps));
        ensure!(size > 0 && count > 0 && shape.tx_depth > 0, "there is nothing to measure");
        let receives = match shape.operation {
            Operation::Send => affordable_receives(receives.into(), size as u64 * u64::from(count)),
            _ => 0,
        };
        let entries = count.saturating_mul(u32::from(shape.tx_depth) + receives);
        let mut worker = site.worker(entries)?;
        let spec = site.spec(&shape)?.recv_depth(receives.max(1));
        let qps = (0..count).map(|_| worker.create_qp(spec.clone()));
        let qps = qps.collect::<Result<Vec<_>, _>>()?;

        let caps = worker.qp_caps(qps[0])?;
        let longest = site.longest_on(&caps, shape.operation)?;
        let name = site.nic.context.name();
        ensure!(
            shape.size <= longest,
            "on {name} a {} has at most {longest} bytes",
            shape.operation
        );
        let inline = shape.size <= shape.inline_size.unwrap_or(caps.max_inline)
            && match shape.operation {
                Operation::Send => true,
                Operation::Write => caps.inline_write,
                Operation::Read => false,
            };

        let (source_access, target_access, target_size) = match shape.operation {
            Operation::Send => (Access::LOCAL_WRITE, Access::LOCAL_WRITE, 1),
            Operation::Write => (Access::LOCAL_WRITE, Access::REMOTE_WRITE, size),
            Operation::Read => (Access::REMOTE_READ, Access::LOCAL_WRITE, size),
        };
        let source = worker.pd().alloc_region(size, source_access)?;
        let target = worker.pd().alloc_region(target_size, target_access)?;
        let mut message = vec![0; size];
        pattern::fill(&mut message, size as u64);
        source.write(0, &message)?;
        if receives > 0 {
            let pool = worker.pd().alloc_pool(qps.len() * receives as usize, size)?;
            for (buf, index) in std::iter::from_fn(|| pool.get()).zip((0..qps.len()).cycle()) {
                worker.recv(qps[index], buf, index as u64)?;
            }
        }
        let remote = target.remote();
        Ok(Self { worker, qps, shape, inline, message, source, target, remote })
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
        ensure!(peer.endpoints.len() == self.qps.len(), "the peer has other queue pairs");
        let mut mtu = self.worker.endpoint(self.qps[0])?.mtu();
        for (&qp, endpoint) in self.qps.iter().zip(&peer.endpoints) {
            let endpoint = Endpoint::from_bytes(endpoint)?;
            self.worker.connect(qp, &endpoint)?;
            mtu = mtu.min(endpoint.mtu());
        }
        self.remote = RemoteRegion::from_bytes(&peer.region)?;
        Ok(mtu.bytes())
    }

    /// Stages one request on the queue pair `index`.
    #[inline]
    pub fn post(&mut self, index: usize) -> Result<()> {
        let (worker, qp, tag) = (&mut self.worker, self.qps[index], index as u64);
        Ok(match (self.shape.operation, self.inline) {
            (Operation::Send, true) => worker.post(qp, Op::send_inline(&self.message), tag),
            (Operation::Send, false) => worker.post(qp, Op::send(&self.source), tag),
            (Operation::Write, true) => {
                worker.post(qp, Op::write_inline(&self.message, self.remote), tag)
            }
            (Operation::Write, false) => worker.post(qp, Op::write(&self.source, self.remote), tag),
            (Operation::Read, _) => worker.post(qp, Op::read(&self.target, self.remote), tag),
        }?)
    }

    /// Posts a finished receive again.
    #[inline]
    pub fn repost(&mut self, done: Done) -> Result<()> {
        let (tag, length) = (done.tag(), done.len());
        ensure!(length == self.message.len(), "{length} bytes came, not {}", self.message.len());
        let buf = done.into_buf().context("a receive lost its buffer")?;
        Ok(self.worker.recv(self.qps[tag as usize], buf, tag)?)
    }

    /// Sets the last byte of the next writes, by which the peer sees that one has arrived.
    pub fn set_mark(&mut self, mark: u8) -> Result<()> {
        let last = self.message.len() - 1;
        self.message[last] = mark;
        Ok(self.source.write(last, &[mark])?)
    }

    /// The last byte that the peer wrote.
    #[inline]
    pub fn mark(&self) -> Result<u8> {
        let mut mark = [0];
        self.target.read(self.target.len() - 1, &mut mark)?;
        Ok(mark[0])
    }

    /// Undoes the marks, and makes each byte of the target wrong until a transfer replaces it.
    pub fn reset(&mut self) -> Result<()> {
        pattern::fill(&mut self.message, self.shape.size.into());
        self.source.write(0, &self.message)?;
        let wrong: Vec<u8> = self.message[..self.target.len()].iter().map(|byte| !byte).collect();
        Ok(self.target.write(0, &wrong)?)
    }

    /// Checks the bytes of a receive.
    pub fn verify(&self, found: &[u8]) -> Result<()> {
        pattern::compare(found, &self.message)
    }

    /// Checks what writes or reads have left.
    pub fn verify_target(&self) -> Result<()> {
        self.verify(&self.target.to_vec(..)?)
    }
}
