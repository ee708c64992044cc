//! Memory that cannot be pinned.

use super::set_limit;
use crate::fixture::{refused, reliable, worker_on};
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use std::os::fd::AsRawFd;

const PAGE: usize = 64 << 10;

test!(a_queue_that_the_limit_refuses_names_it, Sim, Mlx5);
fn a_queue_that_the_limit_refuses_names_it(env: &Env) -> Result {
    const LIMIT: u64 = 1 << 20;
    set_limit(libc::RLIMIT_MEMLOCK as _, LIMIT);
    let nic = env.another_sim(|nic| nic.memlock_limit(LIMIT))?;
    let ctx = Context::open(nic.name())?;
    let mut worker = worker_on(env, &ctx.alloc_pd()?, 64)?;
    let (kind, words) = (ErrorKind::OutOfMemory, ["limit, which is 1048576 bytes", "ulimit -l"]);
    refused(ctx.create_cq(1 << 15), kind, &words);
    refused(worker.create_qp(Rc::new().send_depth(8192).recv_depth(32768)), kind, &words);
    refused(worker.create_srq(&SrqOptions::new(32767)), kind, &words);
    #[cfg(feature = "mlx5")]
    {
        use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
        refused(Mlx5Cq::new(&ctx, Mlx5CqOptions::new(1 << 15)), kind, &words);
    }
    Ok(())
}

test!(a_limit_of_zero_is_named_for_every_devices_queues, Sim, Reliable);
fn a_limit_of_zero_is_named_for_every_devices_queues(env: &Env) -> Result {
    let mut worker = worker_on(env, &env.open()?.alloc_pd()?, 64)?;
    set_limit(libc::RLIMIT_MEMLOCK as _, 0);
    env.sim().fail_next("create_qp", libc::EPERM);
    refused(
        worker.create_qp(reliable(env)),
        ErrorKind::PermissionDenied,
        &["0 bytes", "ulimit -l"],
    );
    env.sim().fail_next("alloc_pd", libc::ENOMEM);
    assert_eq!(refused(worker.context().alloc_pd(), ErrorKind::OutOfMemory, &[]).remedy(), None);
    Ok(())
}

/// Maps two pages, which stay until the test's process ends.
fn map(rights: libc::c_int, flags: libc::c_int, fd: libc::c_int) -> *mut u8 {
    // SAFETY: the kernel chooses an address that is free.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), 2 * PAGE, rights, flags, fd, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start.cast()
}

test!(the_mapping_that_a_kernel_cannot_pin_is_described, Guest);
fn the_mapping_that_a_kernel_cannot_pin_is_described(env: &Env) -> Result {
    use libc::{MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};
    let pd = env.open()?.alloc_pd()?;
    let assert_refused = |start: *mut u8, words: &[&str]| {
        // SAFETY: nothing else uses the range, and what is mapped of it stays so.
        let region = unsafe { Region::from_raw(&pd, start, 2 * PAGE, Access::LOCAL_WRITE, ()) };
        refused(region, ErrorKind::InvalidInput, words);
    };
    let anonymous = |rights| map(rights, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    let read_only = anonymous(PROT_READ);
    assert_refused(read_only, &[&format!("{read_only:p} is read-only")]);
    assert_refused(anonymous(PROT_NONE), &["reserved", "peer-memory", "from_dma_buf"]);

    let short = tempfile::NamedTempFile::new()?;
    short.as_file().set_len(PAGE as u64)?;
    let name = short.path().file_name().unwrap().to_string_lossy();
    assert_refused(map(PROT_READ | PROT_WRITE, MAP_SHARED, short.as_raw_fd()), &["file", &name]);

    let start = anonymous(PROT_READ | PROT_WRITE);
    let hole = start.wrapping_add(PAGE);
    // SAFETY: the page is this test's, and unused.
    assert_eq!(unsafe { libc::munmap(hole.cast(), PAGE) }, 0);
    assert_refused(start, &[&format!("nothing is mapped at {hole:p}")]);
    Ok(())
}
