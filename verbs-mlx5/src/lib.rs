//! The direct verbs of NVIDIA's ConnectX and BlueField NICs. Depend on `rdma-verbs` with the `mlx5`
//! feature, which re-exports this crate as `rdma_verbs::mlx5`.
//!
//! Plain verbs need none of this: a [`Context`](verbs_core::Context) opens an mlx5 device too.
//!
//! ```
//! # use verbs_doctest::*;
//! # plug("mlx5");
//! use rdma_verbs::mlx5::{Mlx5Context, Mlx5Cq, Mlx5CqOptions};
//!
//! let ctx = Mlx5Context::open_first()?;
//! println!("{}", ctx.caps().flags);
//! let cq = Mlx5Cq::new(&ctx, Mlx5CqOptions::new(512).cqe_size(128))?;
//! let worker = Worker::new(&ctx.alloc_pd()?, cq)?;
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

mod caps;
mod context;
mod cq;
pub mod devx;
#[cfg(target_arch = "x86_64")]
mod direct;
mod keys;
mod path;
mod qp;
mod rings;
mod sys;

pub use caps::{
    CompressionCaps, DciStreamCaps, Mlx5Caps, Mlx5Flags, OutOfOrderCaps, StridingRqCaps,
};
pub use context::{Mlx5Context, OpenFlags};
pub use cq::{Compression, Mlx5Cq, Mlx5CqOptions};
pub use keys::{KeyMaker, Strided};
pub use path::{LagPort, QpPath};
pub use qp::{Dci, Dct, Mlx5QpSpec, QpFlags};
pub use rings::{CqRing, QpRings, Ring, SrqRing};
pub use sys::symbol;

/// The kernel's number for the mlx5 driver, in the upper half of a resource type.
const DRIVER: u64 = 1 << 32;

/// The [resource type](verbs_core::AllocRequest::resource_type) of a queue pair's rings.
#[doc(alias = "MLX5DV_RES_TYPE_QP")]
pub const RES_TYPE_QP: u64 = DRIVER | 1;
/// The resource type of a receive work queue's ring.
#[doc(alias = "MLX5DV_RES_TYPE_RWQ")]
pub const RES_TYPE_RWQ: u64 = DRIVER | 2;
/// The resource type of a doorbell record: 8 bytes for each QP, CQ and SRQ.
#[doc(alias = "MLX5DV_RES_TYPE_DBR")]
pub const RES_TYPE_DBR: u64 = DRIVER | 3;
/// The resource type of a shared receive queue's ring.
#[doc(alias = "MLX5DV_RES_TYPE_SRQ")]
pub const RES_TYPE_SRQ: u64 = DRIVER | 4;
/// The resource type of a completion queue's ring.
#[doc(alias = "MLX5DV_RES_TYPE_CQ")]
pub const RES_TYPE_CQ: u64 = DRIVER | 5;
