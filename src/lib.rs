//! Safe, fast RDMA verbs for InfiniBand, RoCE, AWS EFA and Intel Gaudi.
//!
//! Start with [`Worker`], the data path that needs no `unsafe`.

#[cfg(feature = "alloc")]
#[doc(inline)]
pub use verbs_alloc as alloc;
#[doc(inline)]
pub use verbs_core::*;
#[cfg(feature = "efa")]
#[doc(inline)]
pub use verbs_efa as efa;
#[cfg(feature = "hbl")]
#[doc(inline)]
pub use verbs_hbl as hbl;
#[cfg(feature = "mlx5")]
#[doc(inline)]
pub use verbs_mlx5 as mlx5;

#[cfg(doctest)]
mod manual;
