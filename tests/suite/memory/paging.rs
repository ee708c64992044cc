//! On-demand paging.

use crate::fixture::*;
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Block, OdpOps, Prefetch, WcStatus};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const PAGED: Access = READ_WRITE.union(Access::REMOTE_ATOMIC).union(Access::ON_DEMAND);

/// A paged region of 16 pages, which no huge page can back.
fn paged(pd: &Pd) -> Result<Region> {
    let block = Block::pages(16 * page_size())?;
    // SAFETY: the advice changes no contents.
    unsafe { libc::madvise(block.as_ptr().cast(), block.len(), libc::MADV_NOHUGEPAGE) };
    Ok(Region::from_block(pd, block, PAGED)?)
}

/// Which of those pages are in memory.
fn resident(region: &Region) -> Vec<usize> {
    let (start, mut pages) = (region.as_ptr().unwrap().as_ptr(), [0; 16]);
    // SAFETY: the array has a byte for each page.
    assert_eq!(unsafe { libc::mincore(start.cast(), region.len(), pages.as_mut_ptr()) }, 0);
    (0..16).filter(|&page| pages[page] & 1 != 0).collect()
}

/// Puts a fresh page with `rights` in the place of one of the region's.
fn replace_page(region: &Region, page: usize, rights: libc::c_int) {
    let at = region.as_ptr().unwrap().as_ptr().wrapping_add(page * page_size()).cast();
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the page is the region's, and the tests leave it to the device unless it is readable.
    assert_eq!(unsafe { libc::mmap(at, page_size(), rights, flags, -1, 0) }, at);
}

test!(only_the_pages_that_are_used_or_prefetched_come_into_memory, Rdma, OnDemandPaging, !Memcheck);
fn only_the_pages_that_are_used_or_prefetched_come_into_memory(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let (region, page) = (paged(&pd)?, page_size());
    assert!(pd.context().attr().odp_rc.contains(OdpOps::WRITE | OdpOps::READ));
    region.prefetch(.., Prefetch::NoFault)?;
    region.prefetch(5..5, Prefetch::Write)?;
    assert_eq!(resident(&region), [0; 0]);

    worker.post(a, Op::write(pd.buf_from(b"across")?, region.remote().slice(page - 3..)?), 0)?;
    worker.successes::<1>()?;
    assert_eq!(resident(&region), [0, 1]);
    region.prefetch(4 * page..5 * page + 1, Prefetch::Write)?;
    region.prefetch(7 * page..8 * page, Prefetch::Read)?;
    assert_eq!(resident(&region), [0, 1, 4, 5, 7]);
    region.start_prefetch(.., Prefetch::Write)?;
    eventually("all pages are there", || resident(&region).len() == 16);
    assert_eq!(region.to_vec(page - 3..page + 3)?, b"across");
    Ok(())
}

test!(every_operation_moves_data_through_paged_memory, Rdma, Atomics, OnDemandPaging);
fn every_operation_moves_data_through_paged_memory(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let (near, far, bytes) = (paged(&pd)?, paged(&pd)?, pattern(1, 10_000));
    near.write(0, &bytes)?;
    worker.post(a, Op::write(near.slice(..10_000)?, far.remote().slice(100..)?), 0)?;
    worker.post(a, Op::read(near.slice(20_000..30_000)?, far.remote().slice(100..)?), 1)?;
    worker.post(a, Op::fetch_add(near.slice(40_000..40_008)?, far.remote(), 5), 2)?;
    worker.post(a, Op::compare_swap(near.slice(40_008..40_016)?, far.remote(), 5, 9), 3)?;
    worker.recv(b, pd.alloc_buf(10_000)?, 4)?;
    worker.post(a, Op::send(near.slice(20_000..30_000)?).fenced(), 5)?;
    assert_same(worker.successes::<6>()?[4].data(), &bytes);
    assert_eq!([near.load_u64(40_000)?, near.load_u64(40_008)?, far.load_u64(0)?], [0, 5, 9]);
    Ok(())
}

test!(paged_memory_is_not_locked, Sim, OnDemandPaging);
fn paged_memory_is_not_locked(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.memlock_limit(1 << 20))?;
    let pd = Context::open(nic.name())?.alloc_pd()?;
    let region = pd.alloc_region(8 << 20, PAGED)?;
    assert!(region.register_on(&pd, READ_WRITE).is_err());
    Ok(region.close()?)
}

test!(a_key_follows_the_address_to_a_new_page, Rdma, OnDemandPaging);
fn a_key_follows_the_address_to_a_new_page(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let region = paged(&pd)?;
    for bytes in [&b"old page"[..], b"new"] {
        replace_page(&region, 0, libc::PROT_READ | libc::PROT_WRITE);
        worker.post(a, Op::write(pd.buf_from(bytes)?, region.remote()), 0)?;
        worker.successes::<1>()?;
    }
    assert_eq!(region.to_vec(..5)?, b"new\0\0");
    Ok(())
}

test!(a_page_that_is_not_there_fails_the_request, Sim, OnDemandPaging);
fn a_page_that_is_not_there_fails_the_request(env: &Env) -> Result {
    let (local, remote) = (WcStatus::LOC_PROT_ERR, WcStatus::REM_ACCESS_ERR);
    for (case, expected) in [remote, remote, remote, local, local].into_iter().enumerate() {
        let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
        let (holed, whole, page) = (paged(&pd)?, paged(&pd)?, page_size());
        replace_page(&holed, 1, libc::PROT_NONE);
        let (across, other) = (holed.slice(page - 100..page + 100)?, whole.slice(..200)?);
        let op = match case {
            0 => Op::write(other, across.remote()),
            1 => Op::read(other, across.remote()),
            2 => Op::fetch_add(other.slice(..8)?, holed.remote().slice(page..)?, 1),
            3 => Op::write(across, other.remote()),
            _ => Op::read(across, other.remote()),
        };
        worker.post(a, op, 0)?;
        assert_eq!(worker.report()?.result().unwrap_err().status(), expected, "case {case}");
        refused(holed.prefetch(.., Prefetch::Read), ErrorKind::InvalidInput, &["not mapped"]);
        holed.start_prefetch(.., Prefetch::Read)?;
    }

    let rig = crate::raw::Rig::new(env, Rc::new())?;
    let holed = paged(&rig.pd)?;
    replace_page(&holed, 0, libc::PROT_READ);
    rig.receive(0, &[holed.slice(..200)?.sge()?])?;
    let way = crate::raw::Way::Classic;
    rig.post(way, &mut [rdma_verbs::raw::SendWr::send(1, &[rig.from(0, 200)])])?;
    assert_eq!(rig.take::<2>(way)?.map(|seen| seen.status), [local, WcStatus::REM_OP_ERR]);
    Ok(())
}

test!(pages_may_come_and_go_under_the_device, Sim, OnDemandPaging, !Memcheck);
fn pages_may_come_and_go_under_the_device(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (region, working) = (paged(&pd)?, Released::default());
    std::thread::scope(|scope| {
        let _until_the_end = working.on_drop();
        scope.spawn(|| {
            while !working.get() {
                replace_page(&region, 0, libc::PROT_NONE);
                replace_page(&region, 0, libc::PROT_READ | libc::PROT_WRITE);
            }
        });
        let mut worker = worker_on(env, &pd, 64)?;
        for _ in 0..10 {
            let (a, _) = connect(&mut worker, reliable(env), reliable(env))?;
            for tag in 0..8 {
                worker.post(a, Op::write(pd.alloc_buf(page_size())?, region.remote()), tag)?;
                worker.post(a, Op::fetch_add(pd.alloc_buf(8)?, region.remote(), 1), tag)?;
            }
            for failure in worker.report_list(16)?.iter().filter_map(|done| done.result().err()) {
                assert!(failure.is_flushed() || failure.status() == WcStatus::REM_ACCESS_ERR);
            }
        }
        Ok(())
    })
}

test!(an_implicit_region_lets_a_peer_write_even_a_stack, Sim, OnDemandPaging);
fn an_implicit_region_lets_a_peer_write_even_a_stack(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    // SAFETY: the only requests are below. Their memory outlives them, and is reached by pointers.
    let everything = unsafe { Region::implicit(&pd, READ_WRITE) }?;
    let (heap, mut stack) = (pattern(1, 100), [0_u8; 100]);
    let (from, to) = (heap.as_ptr().expose_provenance(), (&raw mut stack).expose_provenance());
    let again = everything.register_on(&pd, Access::empty())?;
    again.prefetch(from..from + 100, Prefetch::Read)?;
    worker.post(
        a,
        Op::write(again.slice(from..from + 100)?, everything.remote().slice(to..)?),
        0,
    )?;
    worker.successes::<1>()?;
    // SAFETY: the variable is live, and the device is done with it.
    assert_eq!(unsafe { (&raw const stack).read_volatile() }, *heap);

    assert_eq!((everything.len(), everything.as_ptr()), (usize::MAX, None));
    refused(everything.prefetch(.., Prefetch::Read), ErrorKind::InvalidInput, &["4 TiB"]);
    refused(worker.post(a, Op::send(&everything), 1), ErrorKind::MessageTooLong, &[]);
    worker.post(a, Op::read(pd.alloc_buf(8)?, everything.remote()), 2)?;
    refused(worker.report()?.result(), ErrorKind::RequestFailed, &["remote access"]);
    Ok(())
}

test!(a_prefetch_is_checked_and_may_be_longer_than_an_sge, Sim, OnDemandPaging);
fn a_prefetch_is_checked_and_may_be_longer_than_an_sge(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let region = paged(&pd)?;
    let pinned = region.register_on(&pd, Access::empty())?;
    let read_only = region.register_on(&pd, Access::ON_DEMAND)?;
    refused(pinned.prefetch(.., Prefetch::Read), ErrorKind::InvalidInput, &["ON_DEMAND"]);
    refused(read_only.prefetch(.., Prefetch::Write), ErrorKind::PermissionDenied, &["LOCAL_WRITE"]);
    refused(region.prefetch(..=region.len(), Prefetch::Read), ErrorKind::OutOfBounds, &[]);
    // SAFETY: no request names it, and peers get no right.
    unsafe { Region::implicit(&pd, Access::empty()) }?.prefetch(1..=4 << 40, Prefetch::NoFault)?;

    // What the kernel says to the calls that the library does not let through.
    let (other, long) = (pd.context().alloc_pd()?, region.slice(..)?.sge()?);
    let long = rdma_verbs::raw::Sge::new(long.address(), long.len() + 1, long.lkey());
    for (pd, mut sge, flush, errno) in [
        (&pd, pinned.slice(..1)?.sge()?, 1, libc::ENOENT),
        (&pd, read_only.slice(..1)?.sge()?, 0, libc::EPERM),
        (&other, region.slice(..1)?.sge()?, 1, libc::EPERM),
        (&pd, long, 1, libc::EFAULT),
        (&pd, long, 0, 0),
    ] {
        let (pd, list) = (pd.as_raw().cast(), (&raw mut sge).cast());
        // SAFETY: the domain is live, and the list has one SGE.
        assert_eq!(unsafe { rdma_verbs::sys::inline::ibv_advise_mr(pd, 1, flush, list, 1) }, errno);
    }
    Ok(())
}

test!(a_device_without_on_demand_paging_has_no_implicit_region, Reliable, !OnDemandPaging);
fn a_device_without_on_demand_paging_has_no_implicit_region(env: &Env) -> Result {
    // SAFETY: no request names it, and peers get no right.
    let implicit = unsafe { Region::implicit(&env.open()?.alloc_pd()?, Access::empty()) };
    refused(implicit, ErrorKind::Unsupported, &["implicit on-demand paging"]);
    Ok(())
}

// The case that `Region::implicit` warns of. Any other region would have kept its memory.
test!(only_a_close_proves_that_a_failed_request_has_left_an_implicit_region, Sim, OnDemandPaging; leaks());
fn only_a_close_proves_that_a_failed_request_has_left_an_implicit_region(env: &Env) -> Result {
    static LANDING: AtomicU64 = AtomicU64::new(0);
    let at = LANDING.as_ptr().expose_provenance();
    for is_reported in [true, false] {
        let pd = env.open()?.alloc_pd()?;
        let (mut worker, mut peer) = (worker_on(env, &pd, 8)?, worker_on(env, &pd, 8)?);
        let far = region_of(&pd, &[0xff; 8], READ_WRITE)?;
        let (a, _) = connect_across(&mut worker, &mut peer, reliable(env))?;
        // SAFETY: peers get no right, and the only request writes an atomic that lives for ever.
        let everything = unsafe { Region::implicit(&pd, Access::LOCAL_WRITE) }?;
        env.sim().pause();
        worker.post(a, Op::read(everything.slice(at..at + 8)?, far.remote()), 0)?;
        worker.flush();
        env.sim().hold_completions();
        env.sim().fail_next("destroy_qp", libc::EIO);
        if is_reported {
            refused(worker.close_qp(a), ErrorKind::DeviceGone, &["leaked"]);
            assert!(worker.report()?.result().unwrap_err().is_flushed());
        }
        assert!(worker.close().is_err());
        refused(everything.try_close(), ErrorKind::InvalidState, &["leaked"]);
        assert_eq!(LANDING.load(SeqCst), 0);
        env.sim().release_completions();
        env.sim().resume();
        // The first close has at least stopped the queue pair.
        eventually("the read lands", || is_reported || LANDING.load(SeqCst) == u64::MAX);
    }
    Ok(())
}
