//! AWS's Elastic Fabric Adapter. Use it as `rdma_verbs::efa`, with the feature `efa`.
//!
//! EFA has no RC. Its reliable transport is [`Srd`], which reaches any number of peers from one
//! queue pair and keeps no order. [`reliable`] picks whichever a device has, and
//! [`Worker`](verbs_core::Worker) drives both alike:
//!
//! ```
//! # use verbs_doctest::*;
//! # plug("efa");
//! # let exchange = |mine: Endpoint| mine;
//! use rdma_verbs::efa;
//!
//! let ctx = Context::open_first()?;
//! let mut worker = Worker::new(&ctx.alloc_pd()?, ctx.create_cq(512)?)?;
//! let qp = worker.create_qp(efa::reliable(&ctx).send_depth(256))?;
//! let peer = exchange(worker.endpoint(qp)?); // over TCP, for one
//! worker.connect(qp, &peer)?;
//! # worker.recv(qp, worker.pd().alloc_buf(8)?, 0)?;
//! worker.post(qp, Op::send_inline(b"hello"), 1)?;
//! # for _ in 0..2 { next_done(&mut worker).result()?; }
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

mod context;
mod counter;
mod cq;
#[cfg(target_arch = "x86_64")]
mod direct;
mod query;
mod srd;
mod sys;

pub use context::{EfaCaps, EfaContext, EfaFlags};
pub use counter::{CounterMemory, EfaCompCntr, EfaCompCntrOptions};
pub use cq::{EfaCq, EfaCqOptions};
pub use query::{Interconnects, QpRings, Ring};
pub use srd::{Srd, reliable};
pub use sys::symbol;
