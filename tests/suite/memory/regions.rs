//! Regions of host memory.

use super::{dirty_block, unmappable};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Block, RegionSlice};
use std::ops::Bound::{Excluded, Included, Unbounded};

test!(a_region_starts_zeroed_and_gives_copies);
fn a_region_starts_zeroed_and_gives_copies(env: &Env) -> Result {
    let region = env.open()?.alloc_pd()?.alloc_region(5000, Access::REMOTE_READ)?;
    assert_eq!((region.len(), region.access()), (5000, Access::REMOTE_READ | Access::LOCAL_WRITE));
    assert_eq!(region.to_vec(..)?, [0; 5000]);
    region.clone().write(4995, b"edges")?;
    let mut bytes = [9; 6];
    region.read(4994, &mut bytes)?;
    assert_eq!((&bytes, region.to_vec(4997..=4998)?), (b"\0edges", b"ge".to_vec()));
    region.write(5000, b"")?;
    assert_eq!(
        region.as_ptr().map(|start| start.addr().get() as u64),
        Some(region.remote().address())
    );
    assert!(!region.as_raw().is_null());
    Ok(region.close()?)
}

test!(a_range_outside_a_region_is_refused_even_if_it_overflows);
fn a_range_outside_a_region_is_refused_even_if_it_overflows(env: &Env) -> Result {
    let region = env.open()?.alloc_pd()?.alloc_region(64, Access::empty())?;
    let part = region.slice(8..24)?;
    for range in [
        (Unbounded, Excluded(65)),
        (Unbounded, Included(64)),
        (Included(65), Unbounded),
        (Included(9), Excluded(8)),
        (Unbounded, Included(usize::MAX)),
        (Excluded(usize::MAX), Unbounded),
        (Included(1 << 32), Excluded((1 << 32) + 8)),
    ] {
        refused(region.slice(range), ErrorKind::OutOfBounds, &["0..64"]);
        refused(region.to_vec(range), ErrorKind::OutOfBounds, &["0..64"]);
        refused(region.remote().slice(range), ErrorKind::OutOfBounds, &["0..64"]);
        refused(part.slice(range), ErrorKind::OutOfBounds, &["0..16"]);
    }
    for offset in [57, 64, usize::MAX - 7, usize::MAX] {
        refused(region.read(offset, &mut [0; 8]), ErrorKind::OutOfBounds, &[]);
        refused(region.write(offset, &[0; 8]), ErrorKind::OutOfBounds, &[]);
        refused(region.load_u64(offset), ErrorKind::OutOfBounds, &[]);
    }
    Ok(())
}

test!(slices_narrow_the_local_and_the_remote_view_alike);
fn slices_narrow_the_local_and_the_remote_view_alike(env: &Env) -> Result {
    let region = env.open()?.alloc_pd()?.alloc_region(64, Access::REMOTE_READ)?;
    let (whole, part) = (region.remote(), RegionSlice::from(&region).slice(8..)?.slice(4..10)?);
    assert_eq!(part.remote(), whole.slice(12..18)?);
    assert_eq!((part.len(), part.remote().len(), part.sge()?.len()), (6, 6, 6));
    assert_eq!((part.sge()?.address(), part.remote().key()), (whole.address() + 12, whole.key()));
    let end = part.slice(6..)?;
    assert!(!part.is_empty() && end.is_empty() && end.remote().is_empty() && end.sge()?.is_empty());
    Ok(())
}

test!(the_cpus_atomics_need_an_aligned_word);
fn the_cpus_atomics_need_an_aligned_word(env: &Env) -> Result {
    let region = env.open()?.alloc_pd()?.alloc_region(16, Access::empty())?;
    region.store_u64(8, u64::MAX)?;
    assert_eq!(region.fetch_add_u64(8, 3)?, u64::MAX);
    assert_eq!((region.compare_swap_u64(8, 1, 7)?, region.load_u64(8)?), (2, 2));
    assert_eq!(
        (region.compare_swap_u64(8, 2, 7)?, region.to_vec(8..)?),
        (2, 7u64.to_ne_bytes().into())
    );
    refused(region.store_u64(4, 0), ErrorKind::InvalidInput, &["aligned"]);

    let add = || (0..1000).for_each(|_| _ = region.fetch_add_u64(0, 1).unwrap());
    std::thread::scope(|scope| drop([scope.spawn(add), scope.spawn(add)]));
    assert_eq!(region.load_u64(0)?, 2000);
    Ok(())
}

test!(a_block_is_zeroed_and_released_with_the_last_clone);
fn a_block_is_zeroed_and_released_with_the_last_clone(env: &Env) -> Result {
    let (block, released) = dirty_block(3, 100)?;
    assert_eq!((block.len(), block.is_empty()), (100, false));
    let region = Region::from_block(&env.open()?.alloc_pd()?, block, Access::empty())?;
    assert_eq!(region.to_vec(..)?, [0; 100]);
    // Alignment is that of the address, not of the offset.
    refused(region.load_u64(0), ErrorKind::InvalidInput, &["aligned"]);
    region.store_u64(5, 1)?;

    let clone = region.clone();
    refused(region.close(), ErrorKind::Busy, &["region"]);
    assert!(!released.get());
    clone.close()?;
    assert!(released.get());
    Ok(())
}

test!(foreign_memory_is_registered_as_it_is, Rdma);
fn foreign_memory_is_registered_as_it_is(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let mut bytes = pattern(0, 10_001);
    let start = bytes.as_mut_ptr().wrapping_add(1);
    // SAFETY: the vector goes with the region, and its bytes do not move with it.
    let region = unsafe { Region::from_raw(&pd, start, 10_000, Access::REMOTE_WRITE, bytes) }?;
    assert!(region.access().contains(Access::LOCAL_WRITE));
    worker.post(a, Op::write(region.slice(..5000)?, region.remote().slice(5000..)?), 0)?;
    worker.successes::<1>()?;
    assert_same(&region.to_vec(..)?, &pattern(0, 5001)[1..].repeat(2));
    Ok(())
}

test!(read_only_memory_is_never_written);
fn read_only_memory_is_never_written(env: &Env) -> Result {
    static WORD: u64 = 7;
    let (pd, start) = (env.open()?.alloc_pd()?, (&raw const WORD).cast_mut().cast());
    // SAFETY: the word is static, and nobody may write it.
    let region = unsafe { Region::from_raw(&pd, start, 8, Access::REMOTE_READ, ()) }?;
    assert_eq!(region.load_u64(0)?, 7);
    for result in [
        region.write(0, b"x"),
        region.store_u64(0, 1),
        region.fetch_add_u64(0, 1).map(drop),
        region.compare_swap_u64(0, 7, 1).map(drop),
    ] {
        refused(result, ErrorKind::PermissionDenied, &["read-only"]);
    }
    Ok(())
}

test!(a_failed_registration_says_why_and_releases_the_owner);
fn a_failed_registration_says_why_and_releases_the_owner(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    refused(pd.alloc_region(0, Access::empty()), ErrorKind::InvalidInput, &["0 bytes"]);
    refused(pd.alloc_region(usize::MAX, Access::empty()), unmappable(env), &["mmap"]);

    let (block, released) = dirty_block(0, 4096)?;
    let unknown = Access::from_bits_retain(1 << 19);
    let error = Region::from_block(&pd, block, unknown).unwrap_err();
    assert!(
        error.verb() == Some("ibv_reg_mr") && error.to_string().contains("4096 bytes"),
        "{error}"
    );
    assert!(released.get());
    Ok(())
}

test!(relaxed_ordering_is_taken_by_every_device, Rdma);
fn relaxed_ordering_is_taken_by_every_device(env: &Env) -> Result {
    written_with(env, Access::RELAXED_ORDERING)
}

test!(a_region_is_paged_in_on_demand, Rdma, OnDemandPaging);
fn a_region_is_paged_in_on_demand(env: &Env) -> Result {
    written_with(env, Access::ON_DEMAND)
}

fn written_with(env: &Env, flag: Access) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let region = pd.alloc_region(20_000, Access::REMOTE_WRITE | flag)?;
    assert!(region.access().contains(flag));
    worker.post(a, Op::write(pd.buf_from(&pattern(0, 20_000))?, region.remote()), 0)?;
    worker.successes::<1>()?;
    assert_same(&region.to_vec(..)?, &pattern(0, 20_000));
    Ok(())
}

test!(a_device_without_on_demand_paging_says_so, !OnDemandPaging);
fn a_device_without_on_demand_paging_says_so(env: &Env) -> Result {
    let result = env.open()?.alloc_pd()?.alloc_region(1, Access::ON_DEMAND);
    refused(result, ErrorKind::Unsupported, &["on-demand paging"]);
    Ok(())
}

test!(a_fork_does_not_move_registered_memory, Rdma, !Memcheck, !Emulated);
fn a_fork_does_not_move_registered_memory(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let block = Block::pages(4096)?;
    let start = block.as_ptr();
    let region = Region::from_block(&pd, block, READ_WRITE)?;
    let mut status = 0;
    // SAFETY: the child makes two system calls and ends.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(i32::from(libc::msync(start.cast(), 4096, libc::MS_ASYNC) == 0));
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0, "the child has the pages, so they could be copied on write");
    region.write(0, b"after")?;
    worker.post(a, Op::read(pd.alloc_buf(5)?, region.remote()), 0)?;
    assert_eq!(worker.successes::<1>()?[0].data(), b"after");
    Ok(())
}
