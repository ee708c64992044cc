//! The objects of mlx5's DEVX.

use super::{dropped_in_child, in_child, left_to_the_parent, own_device};
use crate::harness::{Env, Result, test};
use crate::mlx5::devx::queues::Queues;
use rdma_verbs::Block;
use rdma_verbs::mlx5::devx::{Uar, UarKind, Umem};

test!(a_child_ends_no_devx_object, Sim, Mlx5, !Memcheck);
fn a_child_ends_no_devx_object(env: &Env) -> Result {
    let ctx = env.open()?;
    let queues = Queues::new(&ctx.alloc_pd()?, UarKind::BlueFlame)?;
    let unused = (Umem::new(&ctx, Block::pages(1)?)?, Uar::new(&ctx, UarKind::BlueFlame)?);
    let all = dropped_in_child((queues, unused, Block::pages(1)?));
    let (queues, (umem, uar), _) = in_child(all, |(queues, (umem, uar), block)| {
        [queues.qp.close(), umem.close(), uar.close()].into_iter().for_each(left_to_the_parent);
        drop(queues.qp_memory);
        assert!(!queues.released[0].get(), "the child has dropped the memory's owner");
        let (own, _sim) = own_device(env)?;
        left_to_the_parent(Umem::new(&own, block));
        Ok(())
    });
    Ok([queues.close(), umem.close(), uar.close()].into_iter().collect::<Result<(), _>>()?)
}
