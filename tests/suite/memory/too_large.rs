//! A size that the process has no room for is an error, and never an abort.

use super::cap_address_space;
use crate::fixture::refused;
use crate::harness::{Env, Result, test};
use rdma_verbs::Block;
use rdma_verbs::prelude::*;

test!(a_pool_whose_buffers_fit_and_whose_headers_do_not_is_refused, !Memcheck, !Emulated);
fn a_pool_whose_buffers_fit_and_whose_headers_do_not_is_refused(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    cap_address_space(2_000_000_000)?;
    // Of 15 million buffers the headers still fit, and the free list does not.
    for count in [20_000_000, 15_000_000] {
        let words = [&format!("{count} buffers of 64 bytes"), "ulimit -v"];
        refused(pd.alloc_pool(count, 64), ErrorKind::OutOfMemory, &words);
        let block = Block::pages(count * 64)?;
        refused(BufPool::from_block(&pd, block, 64), ErrorKind::OutOfMemory, &words);
    }
    pd.alloc_pool(1000, 64)?.close()?;
    Ok(pd.close()?)
}

test!(memory_beyond_the_address_space_limit_is_refused, !Memcheck, !Emulated);
fn memory_beyond_the_address_space_limit_is_refused(env: &Env) -> Result {
    let (pd, len) = (env.open()?.alloc_pd()?, 1 << 30);
    cap_address_space(len / 2)?;
    for result in [
        Block::pages(len).map(drop),
        pd.alloc_buf(len).map(drop),
        pd.alloc_pool(1024, len / 1024).map(drop),
        pd.alloc_region(len, Access::empty()).map(drop),
    ] {
        refused(result, ErrorKind::OutOfMemory, &[&format!("{len} bytes")]);
    }
    Ok(())
}

test!(a_copy_of_a_region_that_does_not_fit_is_refused, Sim, !Memcheck, !Emulated);
fn a_copy_of_a_region_that_does_not_fit_is_refused(env: &Env) -> Result {
    let region = env.open()?.alloc_pd()?.alloc_region(256 << 20, Access::empty())?;
    cap_address_space(64 << 20)?;
    let copied = region.to_vec(..).map(|bytes| bytes.len());
    refused(copied, ErrorKind::OutOfMemory, &["268435456 bytes", "Region::read"]);
    assert_eq!((region.to_vec(..8)?, region.to_vec(..0)?), (vec![0; 8], vec![]));
    Ok(())
}

#[cfg(feature = "alloc")]
test!(every_allocator_refuses_what_does_not_fit, !Memcheck, !Emulated);
#[cfg(feature = "alloc")]
fn every_allocator_refuses_what_does_not_fit(_: &Env) -> Result {
    use rdma_verbs::alloc::{Arena, Counting, HugePages, Pages, malloc, posix_memalign};
    use rdma_verbs::{AllocRequest, Allocator};

    let arena = Arena::new(Pages::new().block(4096)?);
    let allocators: [&dyn Allocator; 4] =
        [&Pages::new(), &HugePages::new(), &arena, &Counting::new(Pages::new())];
    let ragged = malloc((64 << 20) + 1)?;
    cap_address_space(32 << 20)?;
    for (len, kind) in [
        (1 << 30, ErrorKind::OutOfMemory),
        (1 << 62, ErrorKind::OutOfMemory),
        (usize::MAX, ErrorKind::InvalidInput),
    ] {
        for result in [
            Pages::new().block(len).map(drop),
            HugePages::new().block(len).map(drop),
            arena.block(len).map(drop),
            Arena::shared(len).map(drop),
            malloc(len).map(drop),
            posix_memalign(8, len).map(drop),
        ] {
            refused(result, kind, &[]);
        }
        for allocator in allocators {
            refused(allocator.allocate(AllocRequest::new(len, 64, 0)), kind, &[]);
        }
    }
    // A block is whole pages, so this takes a second allocation.
    refused(ragged.into_block(), ErrorKind::OutOfMemory, &[]);
    Ok(())
}

#[cfg(feature = "alloc")]
test!(a_shared_arena_beyond_the_file_size_limit_is_refused);
#[cfg(feature = "alloc")]
fn a_shared_arena_beyond_the_file_size_limit_is_refused(_: &Env) -> Result {
    use rdma_verbs::alloc::Arena;

    super::set_limit(libc::RLIMIT_FSIZE as _, 1 << 20);
    refused(Arena::shared(2 << 20), ErrorKind::OutOfMemory, &["1048576 bytes", "ulimit -f"]);
    assert_eq!(Arena::shared(1 << 20)?.0.capacity(), 1 << 20);
    Ok(())
}
