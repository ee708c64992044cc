//! The connection manager: RC connections by IP address and port, through librdmacm.
//!
//! It is the only way to connect on iWARP, and it talks to any `rdma_cm` program. You create the
//! queue pair, in a [`Worker`](crate::Worker) or in the raw tier, on the device that the manager
//! names, and post its receives; the manager connects it.
//!
//! ```no_run
//! # use verbs_core as rdma_verbs;
//! use rdma_verbs::{cm::Connector, prelude::*};
//! use std::time::Duration;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let timeout = Duration::from_secs(5);
//! let connector = Connector::resolve("192.0.2.1:7471".parse()?, timeout)?;
//! let ctx = Context::open(connector.device_name())?;
//! let mut worker = Worker::new(&ctx.alloc_pd()?, ctx.create_cq(256)?)?;
//! let qp = worker.create_qp(Rc::new())?;
//! let connection = connector.connect((&mut worker, qp), b"hello", timeout)?;
//! worker.post(qp, Op::send(worker.pd().buf_from(b"ping")?), 0)?;
//! # Ok(()) }
//! ```
//!
//! Private data is at most 56 bytes in a request, 196 in an acceptance and 148 in a rejection, or
//! 255 in each on iWARP. InfiniBand and RoCE deliver it padded with zeroes to those sizes.

mod address;
mod connect;
mod connection;
mod failure;
mod id;
mod listen;
mod options;
mod stage;
mod sys;
mod target;

pub use connect::{Connecting, Connector};
pub use connection::{Connection, ConnectionEvent};
pub use failure::{ConnectError, RejectReason};
pub use listen::{Listener, Request};
pub use options::CmOptions;
pub use target::Target;
