//! Each constructor's failure is an error that says what failed, and leaves nothing behind.

use super::live;
use crate::fixture::{Pair, on_port, page_size, ping, refused, reliable, worker, worker_on};
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Block, DmaBuf, Qp, QpState};
use std::fmt::Debug;
use std::os::fd::AsFd;
use verbs_sim::ObjectKind;

/// Fails the `command` that `make` sends, and then lets it succeed.
#[track_caller]
fn fails_cleanly<T: Debug>(
    env: &Env,
    (command, verb): (&str, &str),
    mut make: impl FnMut() -> rdma_verbs::Result<T>,
) -> T {
    let objects = || {
        let mut all = env.sim().live_objects();
        // libmlx5 keeps a doorbell page once it has asked for one.
        all.retain(|object| !matches!(object.kind, ObjectKind::Vendor(_)));
        all
    };
    let before = objects();
    // No clean-up sets this errno, and nothing takes it as a reason to try another way.
    env.sim().fail_next(command, libc::EDQUOT);
    let error = make().expect_err(command);
    assert_eq!(error.errno(), Some(libc::EDQUOT), "{error}");
    assert!(error.verb().is_some_and(|named| named.contains(verb)), "{error}");
    assert_eq!(error.device(), env.device(), "{error}");
    assert_eq!(objects(), before, "after {command}");
    make().expect("the fault strikes once")
}

test!(contexts_domains_and_queues_fail_cleanly, Sim, Ud);
fn contexts_domains_and_queues_fail_cleanly(env: &Env) -> Result {
    fails_cleanly(env, ("alloc_async_fd", "open_device"), || env.open());
    let ctx = env.open()?;
    let pd = fails_cleanly(env, ("alloc_pd", "alloc_pd"), || ctx.alloc_pd());
    let channel = ("create_comp_channel", "create_comp_channel");
    fails_cleanly(env, channel, || ctx.create_comp_channel());
    fails_cleanly(env, channel, || ctx.create_cq(8));
    fails_cleanly(env, ("create_cq", "create_cq"), || ctx.create_cq(CqOptions::new(8).classic()));
    fails_cleanly(env, ("create_cq", "create_cq"), || worker_on(env, &pd, 8));
    let cq = fails_cleanly(env, ("create_cq", "create_cq"), || ctx.create_cq(8));
    let builder = || Qp::builder(&pd, on_port(env, Ud::new()), &cq);
    fails_cleanly(env, ("create_qp", "create_qp"), || builder().classic().build());
    fails_cleanly(env, ("create_qp", "create_qp"), || builder().build());
    Ok(())
}

test!(every_kind_of_memory_fails_cleanly, Sim, DmaBuf);
fn every_kind_of_memory_fails_cleanly(env: &Env) -> Result {
    let (pd, access) = (env.open()?.alloc_pd()?, Access::LOCAL_WRITE);
    let registering = ("reg_mr", "reg_mr");
    fails_cleanly(env, registering, || pd.alloc_buf(100));
    fails_cleanly(env, registering, || pd.alloc_buf(100_000));
    fails_cleanly(env, registering, || pd.buf_from(b"a size that has no pool yet"));
    fails_cleanly(env, registering, || pd.alloc_pool(4, 100));
    fails_cleanly(env, registering, || pd.alloc_region(100, access));
    fails_cleanly(env, registering, || BufPool::from_block(&pd, Block::pages(4096)?, 100));
    fails_cleanly(env, registering, || Region::from_block(&pd, Block::pages(4096)?, access));
    fails_cleanly(env, registering, || super::watched(&pd, &[0; 100]).map(|(region, _)| region));
    let file = tempfile::tempfile()?;
    file.set_len(4096)?;
    let part = DmaBuf::new(file.as_fd(), 0, 4096);
    fails_cleanly(env, ("reg_dmabuf_mr", "dmabuf"), || Region::from_dma_buf(&pd, part, access));
    Ok(())
}

test!(shared_receive_queues_fail_cleanly, Sim, Srq);
fn shared_receive_queues_fail_cleanly(env: &Env) -> Result {
    let (mut worker, options) = (worker(env)?, SrqOptions::new(4));
    let creating = ("create_srq", "create_srq");
    fails_cleanly(env, creating, || worker.pd().create_srq(&options));
    fails_cleanly(env, creating, || worker.create_srq(&options));
    fails_cleanly(env, ("reg_mr", "reg_mr"), || worker.create_srq(&SrqOptions::new(4).for_ud()));
    Ok(())
}

// On InfiniBand, libmlx5 makes an address handle without a command.
test!(address_handles_and_peers_fail_cleanly, Sim, Ud, !Infiniband);
fn address_handles_and_peers_fail_cleanly(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let qp = worker.create_qp(on_port(env, Ud::new()))?;
    let (own, creating) = (worker.endpoint(qp)?, ("create_ah", "create_ah"));
    let cq = worker.context().create_cq(8)?;
    let path = Qp::builder(worker.pd(), on_port(env, Ud::new()), &cq).build()?.path_to(&own)?;
    fails_cleanly(env, creating, || worker.pd().create_ah(&path));
    fails_cleanly(env, creating, || worker.add_peer(qp, &own));
    fails_cleanly(env, creating, || worker.connect(qp, &own));
    ping(&mut worker, qp, qp)
}

test!(a_thread_domain_without_a_doorbell_page_is_an_error, Sim, Mlx5);
fn a_thread_domain_without_a_doorbell_page_is_an_error(env: &Env) -> Result {
    let ctx = env.open()?;
    for name in ["other", "alloc_uar"] {
        env.sim().fail_next(name, libc::ENOMEM);
        refused(ctx.alloc_td(), ErrorKind::OutOfMemory, &["ibv_alloc_td", ctx.name()]);
        let struck = env.sim().failed_command().map(|command| (command.name, command.own_name));
        assert_eq!(struck, Some((name, "alloc_uar")));
    }
    Ok(ctx.alloc_td()?.close()?)
}

test!(a_worker_goes_on_after_a_queue_pair_could_not_be_made, Sim, Reliable);
fn a_worker_goes_on_after_a_queue_pair_could_not_be_made(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::new(env)?;
    fails_cleanly(env, ("create_qp", "create_qp"), || worker.create_qp(reliable(env)));
    fails_cleanly(env, ("modify_qp", "modify_qp"), || worker.create_qp(reliable(env)));
    assert_eq!(live(env.sim(), ObjectKind::QueuePair), 4);
    ping(&mut worker, a, b)
}

test!(a_connect_that_fails_at_any_step_allows_no_send, Sim, Rc);
fn a_connect_that_fails_at_any_step_allows_no_send(env: &Env) -> Result {
    let mut worker = worker(env)?;
    for n in 1.. {
        let qp = worker.create_qp(reliable(env))?;
        let own = worker.endpoint(qp)?;
        env.sim().fail_command(n, libc::ENOMEM);
        let connected = worker.connect(qp, &own);
        env.sim().cancel_failures();
        if env.sim().failed_command().is_none() {
            assert!(n > 2);
            return Ok(connected?);
        }
        if connected.is_err() {
            refused(worker.post(qp, Op::send_inline(b""), 0), ErrorKind::InvalidState, &[]);
            if worker.query_qp(qp)?.state == Some(QpState::RTR) {
                refused(worker.connect(qp, &own), ErrorKind::InvalidState, &["only a new QP"]);
                worker.close_qp(qp)?;
                continue;
            }
            worker.connect(qp, &own)?;
        }
        ping(&mut worker, qp, qp)?;
    }
    Ok(())
}

test!(a_registration_beyond_the_limit_gives_size_limit_and_remedy, Sim);
fn a_registration_beyond_the_limit_gives_size_limit_and_remedy(env: &Env) -> Result {
    let (bytes, len) = (8 * page_size() as u64, 5 * page_size() - 480);
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the pointer is to a local. The test has its process to itself.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
    let nic = env.another_sim(|nic| nic.memlock_limit(limit.rlim_cur))?;
    let pd = Context::open(nic.name())?.alloc_pd()?;

    let large = || pd.alloc_region(len, Access::LOCAL_WRITE);
    let first = large()?;
    refused(
        large(),
        ErrorKind::MemoryLimit,
        &[&format!("{len} bytes"), &format!("{bytes} bytes"), "ulimit -l"],
    );
    // With 4 KiB pages a buffer's usual pool is larger than the limit, and a smaller one still fits.
    assert_eq!(pd.alloc_buf(100)?.len(), 100);
    drop(first);
    Ok(large()?.close()?)
}
