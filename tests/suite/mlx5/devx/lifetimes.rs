//! An object is destroyed before what it uses. CI runs these under memcheck.

use super::queues::{Queues, new_qp};
use crate::fixture::{Released, refused};
use crate::harness::{Env, Result, test};
use rdma_verbs::Block;
use rdma_verbs::mlx5::Mlx5Cq;
use rdma_verbs::mlx5::devx::{Uar, UarKind, Umem, Uses};
use rdma_verbs::prelude::*;
use std::any::Any;
use verbs_sim::ObjectKind;

test!(handles_can_be_dropped_in_any_order, Sim, Mlx5);
fn handles_can_be_dropped_in_any_order(env: &Env) -> Result {
    for seed in 0..env.size(24, 8) {
        let pd = env.open()?.alloc_pd()?;
        let Queues { qp, cq, qp_memory, cq_memory, uar, released, .. } =
            Queues::new(&pd, UarKind::BlueFlame)?;
        let mut handles: [(_, Box<dyn Any>); 6] = [
            ("qp", Box::new(qp)),
            ("cq", Box::new(cq)),
            ("qp_memory", Box::new(qp_memory)),
            ("cq_memory", Box::new(cq_memory)),
            ("uar", Box::new(uar)),
            ("pd", Box::new(pd)),
        ];
        fastrand::Rng::with_seed(seed).shuffle(&mut handles);
        let mut gone = Vec::new();
        for (name, handle) in handles {
            drop(handle);
            gone.push(name);
            let holders = [&["qp", "qp_memory"][..], &["qp", "cq", "cq_memory"]];
            let expected = holders.map(|names| names.iter().all(|name| gone.contains(name)));
            assert_eq!(released.each_ref().map(Released::get), expected, "after {gone:?}");
        }
        assert_eq!(env.sim().live_objects(), [], "after {gone:?}");
    }

    // A CQ of verbs is held in the same way, and a close says that something is in use.
    let pd = env.open()?.alloc_pd()?;
    let ctx = pd.context().clone();
    let (mut cq, memory) = (Mlx5Cq::new(&ctx, 4)?, Umem::new(&ctx, Block::pages(4096)?)?);
    let uar = Uar::new(&ctx, UarKind::NonCached)?;
    let (qp, _) = new_qp(&pd, (cq.ring()?.cq_num, Uses::new().cq(&cq)), &memory, &uar, &[])?;
    for closed in
        [cq.close(), memory.close(), uar.close(), pd.close(), ctx.close(), qp.clone().close()]
    {
        refused(closed, ErrorKind::Busy, &["in use"]);
    }
    qp.close()?;
    assert_eq!(env.sim().live_objects(), []);
    Ok(())
}

test!(memory_is_freed_only_once_the_device_cannot_reach_it, Sim, Mlx5; leaks());
fn memory_is_freed_only_once_the_device_cannot_reach_it(env: &Env) -> Result {
    for (command, expected) in [("destroy_devx_obj", [false; 2]), ("dereg_umem", [false, true])] {
        let nic = env.another_sim(|nic| nic)?;
        let pd = Context::open(nic.name())?.alloc_pd()?;
        let Queues { qp, cq, qp_memory, cq_memory, uar, released, .. } =
            Queues::new(&pd, UarKind::NonCached)?;
        // A sick device gives the same errno as one that is gone.
        nic.fail_next(command, libc::EIO);
        let closed = qp.close().and_then(|()| qp_memory.close());
        refused(closed, ErrorKind::DeviceGone, &["mlx5dv_devx", "leaked"]);
        drop((cq, cq_memory, uar, pd));
        assert_eq!(released.each_ref().map(Released::get), expected, "{command}");
        let has_qp = nic.live_objects().iter().any(|object| object.kind == ObjectKind::QueuePair);
        assert_eq!(has_qp, command == "destroy_devx_obj");
    }

    let ctx = env.open()?;
    let mut queues = Queues::new(&ctx.alloc_pd()?, UarKind::BlueFlame)?;
    let released = std::mem::take(&mut queues.released);
    env.sim().remove();
    refused(Umem::new(&ctx, Block::pages(1)?), ErrorKind::DeviceGone, &[]);
    queues.close()?;
    assert_eq!(released.each_ref().map(Released::get), [true; 2]);
    Ok(ctx.close()?)
}
