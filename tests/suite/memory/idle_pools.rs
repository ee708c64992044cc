//! The pools behind `alloc_buf` make way for other registrations once no buffer is out.

use super::{cap_address_space, set_limit};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Block, DmaBuf};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use verbs_sim::{Device, ObjectKind};

const LIMIT: usize = 1 << 20;
const HALF: usize = LIMIT / 2;

/// A simulated device that enforces a locked-memory limit of `bytes`.
fn limited(env: &Env, bytes: usize) -> Result<(Device, Context)> {
    set_limit(libc::RLIMIT_MEMLOCK as _, bytes);
    let nic = env.another_sim(|nic| nic.memlock_limit(bytes as u64))?;
    let context = Context::open(nic.name())?;
    Ok((nic, context))
}

/// Takes buffers until the limit refuses one.
fn fill(pd: &Pd) -> Vec<Buf> {
    let bufs: Vec<_> = (0..=LIMIT / 4096).map_while(|_| pd.alloc_buf(4096).ok()).collect();
    assert!((HALF / 4096 + 1..=LIMIT / 4096).contains(&bufs.len()), "{} buffers", bufs.len());
    bufs
}

fn registrations(nic: &Device) -> usize {
    nic.live_objects().iter().filter(|object| object.kind == ObjectKind::MemoryRegion).count()
}

/// Each kind of registration on `pd` fails while `hoarder` has all buffers out, and not after.
fn each_registration_displaces(hoarder: &Pd, pd: &Pd) -> Result {
    let access = Access::LOCAL_WRITE;
    let device_memory = || {
        let block = Block::pages(HALF)?;
        // SAFETY: the block's fresh pages go with the region, and nothing else points into them.
        unsafe { Region::from_device_address(pd, block.as_ptr(), HALF, access, block) }.map(drop)
    };
    let kinds: [&dyn Fn() -> Result; 8] = [
        &|| Ok(pd.alloc_buf(64 << 10).map(drop)?),
        &|| Ok(pd.alloc_buf(HALF).map(drop)?),
        &|| Ok(pd.alloc_pool(HALF / 64, 64)?.close()?),
        &|| Ok(BufPool::from_block(pd, Block::pages(HALF)?, 64)?.close()?),
        &|| Ok(pd.alloc_region(HALF, access)?.close()?),
        &|| Ok(Region::from_block(pd, Block::pages(HALF)?, access)?.close()?),
        &|| {
            let (region, released) = watched_region(pd, HALF, access)?;
            assert!(!released.get(), "the first attempt dropped the owner");
            Ok(region.close()?)
        },
        &|| Ok(device_memory()?),
    ];
    for (index, register) in kinds.iter().enumerate() {
        let bufs = fill(hoarder);
        let error: rdma_verbs::Error = register().expect_err("the limit is reached").downcast()?;
        assert_eq!(error.kind(), ErrorKind::MemoryLimit, "kind {index}: {error}");
        drop(bufs);
        register().map_err(|error| error.context(format!("kind {index}")))?;
    }
    Ok(())
}

test!(every_registration_displaces_its_own_domains_idle_pools, Sim);
fn every_registration_displaces_its_own_domains_idle_pools(env: &Env) -> Result {
    let (_nic, context) = limited(env, LIMIT)?;
    let pd = context.alloc_pd()?;
    each_registration_displaces(&pd, &pd)
}

test!(every_registration_displaces_another_contexts_idle_pools, Sim);
fn every_registration_displaces_another_contexts_idle_pools(env: &Env) -> Result {
    let (nic, context) = limited(env, LIMIT)?;
    each_registration_displaces(&Context::open(nic.name())?.alloc_pd()?, &context.alloc_pd()?)
}

test!(idle_pools_make_way_under_the_kernels_own_limit, Guest);
fn idle_pools_make_way_under_the_kernels_own_limit(env: &Env) -> Result {
    let (hoarder, pd) = (env.open()?.alloc_pd()?, env.open()?.alloc_pd()?);
    set_limit(libc::RLIMIT_MEMLOCK as _, LIMIT);
    // SAFETY: the call takes no pointers. Root is exempt from the limit, and nobody is not.
    assert_eq!(unsafe { libc::setuid(65_534) }, 0);
    each_registration_displaces(&hoarder, &pd)
}

test!(a_dma_buf_is_retried_only_if_a_pool_was_released, Sim, DmaBuf);
fn a_dma_buf_is_retried_only_if_a_pool_was_released(env: &Env) -> Result {
    let (pd, file) = (env.open()?.alloc_pd()?, tempfile::tempfile()?);
    file.set_len(4096)?;
    let register = || {
        env.sim().fail_next("reg_dmabuf_mr", libc::ENOMEM);
        Region::from_dma_buf(&pd, DmaBuf::new(file.as_fd(), 0, 4096), Access::empty())
    };
    let buf = pd.alloc_buf(64)?;
    assert_eq!(register().unwrap_err().errno(), Some(libc::ENOMEM));
    drop(buf);
    register()?.close()?;
    assert_eq!(registrations(env.sim()), 0);
    Ok(())
}

test!(idle_pools_make_way_in_the_address_space, Sim, !Memcheck, !Emulated);
fn idle_pools_make_way_in_the_address_space(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let burst = || (0..1024).map(|_| pd.alloc_buf(64 << 10)).collect::<Result<Vec<_>, _>>();
    burst()?;
    cap_address_space(16 << 20)?;
    pd.alloc_region(48 << 20, Access::empty())?.close()?;
    burst()?;
    Ok(pd.alloc_pool(48, 1 << 20)?.close()?)
}

test!(sizes_used_in_turn_do_not_displace_each_other_for_ever, Sim);
fn sizes_used_in_turn_do_not_displace_each_other_for_ever(env: &Env) -> Result {
    let (nic, context) = limited(env, 16 * page_size())?;
    let pd = context.alloc_pd()?;
    let round = || [64, 1024, 4096].into_iter().try_for_each(|len| pd.alloc_buf(len).map(drop));
    (0..2).try_for_each(|_| round())?;
    let settled = nic.commands();
    round()?;
    assert_eq!(nic.commands(), settled);
    Ok(())
}

test!(only_idle_pools_of_alloc_buf_are_released_on_request, Reliable);
fn only_idle_pools_of_alloc_buf_are_released_on_request(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let other = env.open()?.alloc_pd()?;
    let (own_pool, held) = (pd.alloc_pool(1, 64)?, pd.buf_from(&pattern(0, 100))?);
    worker.recv(b, pd.alloc_buf(1000)?, 0)?;
    drop((pd.alloc_buf(4096)?, pd.alloc_buf(8192)?, other.alloc_buf(64)?));

    assert_eq!((pd.release_idle_pools()?, pd.release_idle_pools()?), (128 << 10, 0));
    assert_eq!((BufPool::release_all_idle()?, other.release_idle_pools()?), (64 << 10, 0));
    worker.post(a, Op::send(held), 1)?;
    assert_same(worker.successes::<2>()?[0].data(), &pattern(0, 100));
    assert_eq!(pd.release_idle_pools()?, 128 << 10);
    assert_eq!((own_pool.get().map(|buf| buf.len()), pd.alloc_buf(4096)?.len()), (Some(64), 4096));
    Ok(())
}

test!(a_failed_release_is_reported_and_the_other_pools_still_go, Sim; leaks());
fn a_failed_release_is_reported_and_the_other_pools_still_go(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    drop((pd.alloc_buf(64)?, pd.alloc_buf(128)?));
    env.sim().fail_next("dereg_mr", libc::EBUSY);
    refused(pd.release_idle_pools(), ErrorKind::Busy, &["ibv_dereg_mr", "leaked"]);
    assert_eq!((registrations(env.sim()), pd.release_idle_pools()?), (1, 0));
    Ok(())
}

test!(a_release_on_another_thread_disturbs_neither_buffers_nor_close, Sim);
fn a_release_on_another_thread_disturbs_neither_buffers_nor_close(env: &Env) -> Result {
    let (context, finished) = (env.open()?, AtomicBool::new(false));
    let use_a_domain = |seed| -> Result {
        let pd = context.alloc_pd()?;
        for len in [64, 64, 128, 64] {
            assert_same(&pd.buf_from(&pattern(seed, len))?, &pattern(seed, len));
        }
        Ok(pd.close()?)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !finished.load(Relaxed) {
                BufPool::release_all_idle().unwrap();
                std::thread::yield_now();
            }
        });
        let user = scope.spawn(|| (0..env.size(1000, 10)).try_for_each(use_a_domain)).join();
        finished.store(true, Relaxed);
        user.unwrap()
    })?;
    assert_eq!(registrations(env.sim()), 0);
    Ok(())
}

test!(threads_that_meet_the_limit_together_all_get_the_room, Sim);
fn threads_that_meet_the_limit_together_all_get_the_room(env: &Env) -> Result {
    let (_nic, context) = limited(env, LIMIT)?;
    let pd = &context.alloc_pd()?;
    for _ in 0..env.size(50, 2) {
        fill(pd);
        let start = &std::sync::Barrier::new(4);
        std::thread::scope(|scope| {
            for len in [64, 128, 8192, 100_000] {
                scope.spawn(move || {
                    start.wait();
                    pd.alloc_buf(len).unwrap()
                });
            }
        });
    }
    Ok(())
}

test!(a_forked_child_leaves_its_parents_idle_pools_alone, Guest);
fn a_forked_child_leaves_its_parents_idle_pools_alone(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    pd.alloc_buf(64)?;
    let mut status = 0;
    // SAFETY: the test has no other thread, and the child ends without dropping anything.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(i32::from(BufPool::release_all_idle().ok() != Some(0)));
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!((status, pd.release_idle_pools()?), (0, 64 << 10));
    Ok(())
}
