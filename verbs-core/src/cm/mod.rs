//! The connection manager: RC connections by IP address and port, through librdmacm.
//!
//! It is the only way to connect on iWARP, and it talks to any `rdma_cm` program. You create the
//! queue pair, in a [`Worker`](crate::Worker) or in the raw tier, on the device that the manager
//! names, and post its receives; the manager connects it.
//!
//! ```
//! # use verbs_doctest::*;
//! # let Rig { nic, .. } = rig("mlx5");
//! # let (address, timeout) = (nic.ip_addresses(1)[0], Duration::from_secs(30));
//! use rdma_verbs::cm::{Connector, Listener};
//!
//! /// A worker with a queue pair, on the device that the manager has chosen.
//! fn open(device: &str) -> rdma_verbs::Result<(Worker, QpId)> {
//!     let ctx = Context::open(device)?;
//!     let mut worker = Worker::new(&ctx.alloc_pd()?, ctx.create_cq(256)?)?;
//!     let qp = worker.create_qp(Rc::new())?;
//!     Ok((worker, qp))
//! }
//!
//! let mut listener = Listener::bind((address, 0).into())?;
//! let server_address = listener.local_addr();
//! let server = std::thread::spawn(move || {
//!     let request = listener.wait_request(timeout)?;
//!     let (mut worker, qp) = open(request.device_name())?;
//!     worker.recv(qp, worker.pd().alloc_buf(64)?, 0)?; // before the client can send
//!     let mut connection = request.accept((&mut worker, qp), b"welcome")?;
//!     let ping = worker.wait(timeout)?;
//!     connection.disconnect()?;
//!     rdma_verbs::Result::<_>::Ok(ping.into_done())
//! });
//!
//! let connector = Connector::resolve(server_address, timeout)?;
//! let (mut worker, qp) = open(connector.device_name())?;
//! let connection = connector.connect((&mut worker, qp), b"hello", timeout)?;
//! assert!(connection.private_data().starts_with(b"welcome"));
//! worker.post(qp, Op::send_inline(b"ping"), 0)?;
//! worker.flush();
//! assert_eq!(server.join().unwrap()?.unwrap().data(), b"ping");
//! # Ok::<(), rdma_verbs::Error>(())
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
pub use sys::symbol;
pub use target::Target;
