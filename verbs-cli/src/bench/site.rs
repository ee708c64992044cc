//! What one end's own flags decide: its device, its path to the peer, and its kind of worker.

use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::efa::{EfaContext, EfaCq, EfaCqOptions, Srd};
use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
use rdma_verbs::prelude::*;
use rdma_verbs::{QpSpec, SendOps};

use super::report::End;
use super::shape::Shape;
use super::{Connection, Operation};
use crate::nic::{Nic, Path};
use crate::wait::Waiter;

pub struct Site {
    pub nic: Nic,
    pub path: Path,
    pub waiter: Waiter,
    pub direct: bool,
}

impl Site {
    /// With the port and the GID that the connection to the peer suggests.
    pub fn towards(&self, stream: &TcpStream) -> Result<Self> {
        Ok(Self { nic: self.nic.towards(stream, &self.path)?, ..*self })
    }

    pub fn end(&self) -> End {
        let Nic { context, port, .. } = &self.nic;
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
        let (caps, operation) = (worker.qp_caps(qp)?, shape.operation);
        let (needed, longest) = match operation {
            Operation::Send => (SendOps::SEND, caps.max_send_len),
            Operation::Write => (SendOps::WRITE, caps.max_rdma_len),
            Operation::Read => (SendOps::READ, caps.max_rdma_len),
        };
        let name = self.nic.context.name();
        ensure!(caps.ops.contains(needed), "{name} has no RDMA {operation} on {}", caps.transport);
        Ok(longest)
    }

    pub fn spec(&self, shape: &Shape) -> Result<QpSpec> {
        let inline_writes = shape.operation == Operation::Write && shape.inline_size > Some(0);
        let spec: QpSpec = match shape.connection {
            Connection::Rc => Rc::new().into(),
            Connection::Srd if inline_writes => Srd::new().inline_writes().into(),
            Connection::Srd => Srd::new().into(),
        };
        // A sender that outruns the receives must not rest for long.
        let spec = spec.rnr_delay(Duration::from_micros(100)).random_qkey();
        let spec = shape.inline_size.into_iter().fold(spec, QpSpec::max_inline);
        self.nic.on_path(spec.send_depth(shape.tx_depth.into()).send_sge(1), &self.path)
    }

    /// A worker without the provider's locks, where the provider can drop them.
    pub fn worker(&self, entries: u32) -> Result<Worker> {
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
