//! Regions that the CPU cannot touch.

use crate::capability::Capability::Atomics;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Block, DmaBuf};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

const SIZE: usize = 1 << 20;
const OFFSET: u64 = 0x3_0040;
/// Nothing is mapped here, so a copy by the CPU would crash.
const IOVA: u64 = 0x7000_0000_0000_0040;

/// A file that stands in for a GPU's memory, and a region of a part of it.
fn gpu(pd: &Pd, access: Access) -> Result<(File, Region)> {
    let file = tempfile::tempfile()?;
    file.write_all_at(&pattern(0, SIZE), 0)?;
    // The descriptor that was registered is closed at once.
    let copy = file.try_clone()?;
    let part = DmaBuf::new(copy.as_fd(), OFFSET, 10_000).iova(IOVA);
    Ok((file, Region::from_dma_buf(pd, part, access)?))
}

fn contents(file: &File) -> Result<Vec<u8>> {
    let mut bytes = vec![0; SIZE];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

test!(a_dma_buf_is_addressed_by_its_iova_and_found_at_its_offset, Rdma, DmaBuf);
fn a_dma_buf_is_addressed_by_its_iova_and_found_at_its_offset(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let (file, region) = gpu(&pd, READ_WRITE)?;
    assert_eq!((region.remote().address(), region.slice(7..)?.sge()?.address()), (IOVA, IOVA + 7));
    let (host, mut expected) = (pd.alloc_region(100, READ_WRITE)?, pattern(0, SIZE));
    let at = |start: usize| OFFSET as usize + start..OFFSET as usize + start + 100;

    worker.post(a, Op::write(region.slice(9900..)?, host.remote()), 0)?;
    worker.post(a, Op::read(pd.alloc_buf(100)?, region.remote().slice(5000..)?), 1)?;
    assert_eq!(worker.successes::<2>()?[1].data(), &expected[at(5000)]);
    assert_eq!(host.to_vec(..)?, expected[at(9900)]);

    host.write(0, &[1; 100])?;
    worker.post(a, Op::read(region.slice(..100)?, host.remote()), 2)?;
    worker.post(a, Op::write(&host, region.remote().slice(4000..)?), 3)?;
    worker.successes::<2>()?;
    expected[at(0)].fill(1);
    expected[at(4000)].fill(1);
    assert_same(&contents(&file)?, &expected);
    Ok(())
}

test!(small_results_reach_a_dma_buf_without_the_cpu, Rdma, DmaBuf);
fn small_results_reach_a_dma_buf_without_the_cpu(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let (file, region) = gpu(&pd, Access::LOCAL_WRITE)?;
    let mut access = READ_WRITE;
    access.set(Access::REMOTE_ATOMIC, env.has(Atomics));
    let host = region_of(&pd, &pattern(1, 64), access)?;
    let landed = |len| Result::<_>::Ok(contents(&file)?[OFFSET as usize..][..len].to_vec());

    // libmlx5 can take results of up to 64 bytes from the completion itself.
    for len in [1, 8, 32, 64] {
        worker.post(a, Op::read(region.slice(..len)?, host.remote()), 0)?;
        worker.recv(b, pd.alloc_buf(64)?, 1)?;
        worker.successes::<1>()?;
        assert_eq!(landed(len)?, pattern(1, len));
        worker.post(a, Op::send(region.slice(..len)?), 2)?;
        assert_eq!(worker.successes::<2>()?[0].data(), pattern(1, len));
    }
    if env.has(Atomics) {
        host.store_u64(0, 5)?;
        worker.post(a, Op::fetch_add(region.slice(..8)?, host.remote(), 1), 0)?;
        worker.successes::<1>()?;
        assert_eq!(landed(8)?, 5u64.to_ne_bytes());
    }
    Ok(())
}

test!(a_dma_buf_with_a_bad_range_is_refused, DmaBuf);
fn a_dma_buf_with_a_bad_range_is_refused(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (file, region) = gpu(&pd, Access::LOCAL_WRITE)?;
    assert_closed_to_the_cpu(&region);
    let part = |offset, len| DmaBuf::new(file.as_fd(), offset, len);
    let register = |part| Region::from_dma_buf(&pd, part, Access::empty());
    assert_eq!(register(part(OFFSET, 1))?.remote().address(), OFFSET);

    refused(register(part(0, 0)), ErrorKind::InvalidInput, &["0 bytes"]);
    refused(register(part(64, 8).iova(128)), ErrorKind::InvalidInput, &["0x40", "0x80", "page"]);
    refused(register(part(u64::MAX, 8)), ErrorKind::OutOfBounds, &["overflow"]);
    refused(register(part(4095, 8).iova(u64::MAX)), ErrorKind::OutOfBounds, &["overflow"]);
    refused(register(part(SIZE as u64 - 1, 2)), ErrorKind::InvalidInput, &["ibv_reg_dmabuf_mr"]);
    Ok(())
}

test!(a_dma_buf_is_registered_again_only_with_a_descriptor_that_it_was_asked_to_keep, Rdma, DmaBuf);
fn a_dma_buf_is_registered_again_only_with_a_descriptor_that_it_was_asked_to_keep(
    env: &Env,
) -> Result {
    let (Pair { mut worker, pd, a, .. }, other) = (Pair::new(env)?, env.open()?.alloc_pd()?);
    let (file, plain) = gpu(&other, READ_WRITE)?;
    let target = |path: std::path::PathBuf| std::fs::read_link(path).ok();
    let own = target(format!("/proc/self/fd/{}", file.as_raw_fd()).into());
    let descriptors = || {
        let all = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        all.filter(|entry| target(entry.path()) == own).count()
    };
    refused(plain.register_on(&pd, READ_WRITE), ErrorKind::InvalidState, &["keep_descriptor"]);
    assert_eq!(descriptors(), 1);

    let part = DmaBuf::new(file.as_fd(), OFFSET, 100).iova(IOVA).keep_descriptor();
    let first = Region::from_dma_buf(&other, part, Access::REMOTE_WRITE)?;
    refused(first.register_on(&pd, READ_WRITE), ErrorKind::PermissionDenied, &["REMOTE_READ"]);
    let second = first.register_on(&pd, Access::REMOTE_WRITE)?;
    first.close()?;
    assert_closed_to_the_cpu(&second);
    assert_eq!((second.remote().address(), descriptors()), (IOVA, 2));
    worker.post(a, Op::write(pd.buf_from(b"again")?, second.remote()), 0)?;
    worker.successes::<1>()?;
    assert_eq!(&contents(&file)?[OFFSET as usize..][..5], b"again");
    drop(second);
    assert_eq!(descriptors(), 1);
    Ok(())
}

test!(a_device_without_dma_bufs_says_so, Guest);
fn a_device_without_dma_bufs_says_so(env: &Env) -> Result {
    let (pd, file) = (env.open()?.alloc_pd()?, tempfile::tempfile()?);
    let result = Region::from_dma_buf(&pd, DmaBuf::new(file.as_fd(), 0, 4096), Access::empty());
    refused(result, ErrorKind::Unsupported, &["ibv_reg_dmabuf_mr"]);
    Ok(())
}

test!(a_device_address_moves_data_and_is_closed_to_the_cpu, Rdma);
fn a_device_address_moves_data_and_is_closed_to_the_cpu(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let block = Block::pages(64)?;
    // SAFETY: the block's fresh pages go with the region.
    let region =
        unsafe { Region::from_device_address(&pd, block.as_ptr(), 64, READ_WRITE, block) }?;
    assert_closed_to_the_cpu(&region);
    worker.post(a, Op::write(pd.buf_from(b"through")?, region.remote()), 0)?;
    worker.successes::<1>()?;
    worker.post(a, Op::read(pd.alloc_buf(7)?, region.remote()), 1)?;
    assert_eq!(worker.successes::<1>()?[0].data(), b"through");
    Ok(())
}

fn assert_closed_to_the_cpu(region: &Region) {
    assert_eq!(region.as_ptr(), None);
    for result in [
        region.read(0, &mut [0]),
        region.write(0, &[0]),
        region.to_vec(..).map(drop),
        region.copy_from_file(.., std::io::stdin(), 0).map(drop),
        region.copy_to_file(.., std::io::stdin(), 0),
        region.load_u64(0).map(drop),
        region.store_u64(0, 0),
        region.fetch_add_u64(0, 0).map(drop),
        region.compare_swap_u64(0, 0, 0).map(drop),
    ] {
        refused(result, ErrorKind::Unsupported, &["CPU"]);
    }
}
