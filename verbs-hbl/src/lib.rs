//! The control path of Intel Gaudi's NICs. Use it as `rdma_verbs::hbl`, with the feature `hbl`.
//!
//! An [`HblContext`] sets up an [`HblPort`], which creates an [`HblCq`], a [`UserFifo`] or an
//! [`Encap`]. An [`HblQp`] is built on such a CQ. Their rings and registers come as [`Mapping`]s,
//! for the accelerator's own software to drive: libhbl cannot register memory, post or poll.
//!
//! ```no_run
//! use rdma_verbs::{Rc, hbl::*};
//!
//! let ctx = HblContext::open_first()?;
//! let port = ctx.set_up_port(1, &PortOptions::new(16, 256))?;
//! let (pd, cq) = (ctx.alloc_pd()?, port.create_cq(CqType::QP, 256)?);
//!
//! let attr = HblQpAttr::new().caps(HblQpCaps::LOOPBACK);
//! let mut qp = HblQp::builder(&pd, Rc::new(), &cq).build()?;
//! qp.start(&attr)?;
//! qp.connect(&qp.endpoint()?, &attr)?;
//! println!("QP {} has its send queue at {:p}", qp.qp_num()?, qp.send_queue()?.as_ptr());
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

mod accelerator;
mod caps;
mod context;
mod cq;
mod encap;
mod fifo;
mod library;
mod mapping;
mod port;
mod qp;
mod sys;

pub use caps::{HblCaps, HblFlags};
pub use context::{HblContext, OpenOptions};
pub use cq::{CqType, HblCq};
pub use encap::{Encap, EncapOptions, EncapType};
pub use fifo::{FifoOptions, FifoType, UserFifo};
pub use library::{Abi, HblLibrary};
pub use mapping::Mapping;
pub use port::{Granularity, HblPort, HblPortAttr, PortCaps, PortOptions, QueueMemory};
pub use qp::{HblQp, HblQpAttr, HblQpBuilder, HblQpCaps, WqType};
