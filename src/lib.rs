//! Safe, fast RDMA verbs for InfiniBand, RoCE, iWARP, AWS EFA and Intel Gaudi.
//!
//! The crate loads rdma-core at run time, so it builds with cargo alone. Its data path, [`Worker`],
//! needs no `unsafe`. **It has not run on a NIC**: only on Soft-RoCE, Soft-iWARP and
//! [simulated devices](manual::simulator) under the real vendor libraries.
//!
//! This page has the model. [The guide](manual::guide) takes a program from there to recovering from
//! a failure, and [the manual](manual) has a page for each topic. Searching for a C name, such as
//! `ibv_post_send`, finds its wrapper.
//!
//! # The model
//!
//! A NIC moves data between two machines' memory without either kernel. A program opens a device
//! ([`Context`]) and allocates a **protection domain** (PD, [`Pd`]), which says what may be used together.
//!
//! The NIC reaches only memory that is registered in the domain, as a **memory region** (MR). Local
//! requests name it by its lkey, and peers by its address and rkey. There are two ways to hold some:
//!
//! - A [`Buf`] has one owner and derefs to `[u8]`. It moves into a request and comes back at its end,
//!   so that you and the NIC never have it at once.
//! - A [`Region`] is shared by any number of requests, threads and peers, so you copy in and out.
//!   A peer that has its [`RemoteRegion`] can read or write it without your CPU.
//!
//! A **queue pair** (QP) is one end of a connection: a send queue and a receive queue. Its spec chooses
//! the transport, such as [`Rc`] for a reliable connection or [`Ud`] for datagrams. Two sides connect by
//! exchanging [`Endpoint`]s.
//!
//! You post **work requests** ([`Op`]) to a queue pair. A send lands in a receive that the peer has
//! posted. An RDMA write, an RDMA read or an atomic acts on the peer's region, and needs nothing of the
//! peer. The NIC reports the end of each as a **work completion** on a **completion queue** (CQ, [`Cq`]).
//!
//! A [`Worker`] owns one CQ, its queue pairs, and the memory of their requests. For each request that it
//! accepts it gives exactly one [`Done`]: the work completion, with your tag and your buffers, whether the
//! request succeeded or not. That is what makes it safe. Give each thread a worker of its own.
//!
//! # Example
//!
//! Both ends are in one process here. Between two, the endpoints and the `RemoteRegion` travel by any means.
//!
//! ```
//! # verbs_doctest::plug("mlx5");
//! use rdma_verbs::prelude::*;
//! use std::time::Duration;
//!
//! let ctx = Context::open_first()?;
//! let pd = ctx.alloc_pd()?;
//! let mut worker = Worker::new(&pd, ctx.create_cq(512)?)?;
//! let (client, server) = (worker.create_qp(Rc::new())?, worker.create_qp(Rc::new())?);
//! worker.connect(client, &worker.endpoint(server)?)?;
//! worker.connect(server, &worker.endpoint(client)?)?;
//!
//! // The server offers a region, and posts a receive with the tag 1.
//! let inbox = pd.alloc_region(4096, Access::REMOTE_WRITE)?;
//! worker.recv(server, pd.alloc_buf(64)?, 1)?;
//!
//! // The client writes to the region, and then says so.
//! worker.post(client, Op::write(pd.buf_from(b"payload")?, inbox.remote()), 2)?;
//! worker.post(client, Op::send_inline(b"written"), 3)?;
//!
//! for _ in 0..3 {
//!     let Event::Done(done) = worker.wait(Duration::from_secs(5))? else { continue };
//!     done.result()?;
//!     if done.tag() == 1 {
//!         assert_eq!(done.data(), b"written");
//!         assert_eq!(inbox.to_vec(..7)?, b"payload"); // RC keeps the order
//!     }
//! }
//! # Ok::<(), rdma_verbs::Error>(())
//! ```
//!
//! The examples of other items leave out this set-up. They assume the [`prelude`] and `Duration`, and
//! where they name them, `ctx`, `pd`, `worker` and two connected queue pairs `a` and `b`.
//!
//! # What to use for what
//!
//! | To | Use | Read |
//! |---|---|---|
//! | choose a device, a port or a GID | [`Context::open_first`], [`Device::list`], [`GidSelector`] | [addresses](manual::addresses) |
//! | find the NICs near a GPU | [`topology`] | [topology](manual::topology) |
//! | connect | [`Worker::endpoint`] and [`Worker::connect`], or by IP address with the feature `cm` | [connecting](manual::guide#connecting), [`cm`](manual::cm) |
//! | send messages | [`Op::send`], [`Worker::recv`], [`BufPool`] | [requests](manual::guide#requests) |
//! | receive a stream of them cheaply | [`RecvRing`] | [rings](manual::pages#receive-rings) |
//! | read or write a peer's memory | [`Op::write`], [`Op::read`], and for many pages [`Pages`] | [pages](manual::pages) |
//! | register your own memory, or a GPU's | [`Region::from_vec`], [`Region::from_dma_buf`] | [memory](manual::memory) |
//! | serve many peers | [`Worker::create_srq`], [`Worker::add_peer`] on UD, SRD and DC, or [`Destination`] for any of them | [many peers](manual::guide#many-peers) |
//! | drive several NICs from one thread | [`Region::register_on`], [`WaitSet`], [`Waker`] | [several NICs](manual::guide#several-nics) |
//! | await each request from many tasks | `Worker::spawn` and `WorkerHandle`, with the feature `tokio` | [tokio](manual::tokio) |
//! | handle a failure | [`Done::result`], [`ErrorKind`], [`AsyncEvent`] | [failures](manual::guide#failures), [troubleshooting](manual::troubleshooting) |
//! | post as C does, with `unsafe` | [`Qp`], [`Cq`], [`Srq`], [`Ah`], [`raw`] | [the raw tier](manual::guide#the-raw-tier), [C's names](manual::names) |
//! | test without hardware | the crate `verbs-sim` | [simulator](manual::simulator) |
//!
//! # Features
//!
//! None is on by default, and plain verbs work on any vendor's device without one.
//! [Choosing features](manual::features) has the requirements.
//!
//! | Feature | Adds |
//! |---|---|
//! | `mlx5` | the module `mlx5`: [ConnectX's](manual::mlx5) CQ options, DC, [indirect keys](manual::indirect_keys), [DEVX](manual::devx) and direct data path |
//! | `efa` | the module `efa`: [SRD](manual::efa), which is EFA's only reliable transport, and its direct data path |
//! | `hbl` | the module `hbl`: [Gaudi's](manual::hbl) control path |
//! | `alloc` | the module `alloc`: [huge pages, NUMA nodes and arenas](manual::allocators) |
//! | `cm` | the module `cm`: [connections by IP address](manual::cm), which iWARP needs |
//! | `tokio` | [a worker that tasks share](manual::tokio), and `async` methods on everything that has events |

#![cfg_attr(docsrs, feature(doc_cfg))]

/// **Needs the feature `alloc`.**
#[cfg(feature = "alloc")]
#[doc(inline)]
pub use verbs_alloc as alloc;
/// **Needs the feature `cm`.**
#[cfg(feature = "cm")]
#[doc(inline)]
pub use verbs_core::cm;
#[doc(inline)]
pub use verbs_core::*;
/// **Needs the feature `efa`.**
#[cfg(feature = "efa")]
#[doc(inline)]
pub use verbs_efa as efa;
/// **Needs the feature `hbl`.**
#[cfg(feature = "hbl")]
#[doc(inline)]
pub use verbs_hbl as hbl;
/// **Needs the feature `mlx5`.**
#[cfg(feature = "mlx5")]
#[doc(inline)]
pub use verbs_mlx5 as mlx5;

#[cfg(doc)]
#[cfg_attr(docsrs, doc(auto_cfg = false))]
pub mod manual;
