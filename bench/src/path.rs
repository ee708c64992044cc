//! Choosing a `Worker`'s path.

use anyhow::Result;
use rdma_verbs::efa::{EfaContext, EfaCq, EfaCqOptions};
use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
use rdma_verbs::prelude::*;

/// A worker that goes through the vendor's library, or else writes the rings itself.
pub fn new_worker(pd: &ParentDomain, cq: CqOptions, direct: bool) -> Result<Worker> {
    let ctx = pd.context();
    Ok(match direct {
        false => Worker::new(pd, ctx.create_cq(cq)?),
        true if EfaContext::is_supported(ctx.device()) => {
            Worker::new(pd, EfaCq::new(ctx, EfaCqOptions::new(cq).direct())?)
        }
        true => Worker::new(pd, Mlx5Cq::new(ctx, Mlx5CqOptions::new(cq).direct())?),
    }?)
}
