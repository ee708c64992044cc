//! Blocks, allocators, and the locks of pools.

use super::{in_child, left_to_the_parent, own_device};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::Block;
use rdma_verbs::prelude::*;

test!(a_childs_own_mapping_survives_the_drop_of_a_block_that_was_there, Ud, !Memcheck);
fn a_childs_own_mapping_survives_the_drop_of_a_block_that_was_there(env: &Env) -> Result {
    in_child((Block::pages(8)?, Block::pages(8)?), |(dropped, used)| {
        let start = dropped.as_ptr();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: nothing else has been mapped in the block's place. That the page is still there after
        // the drop is what is being tested.
        unsafe {
            assert_eq!(libc::mmap(start.cast(), 8, libc::PROT_READ, flags, -1, 0), start.cast());
            drop(dropped);
            assert_eq!(start.read_volatile(), 0);
        }
        let (context, _sim) = own_device(env)?;
        left_to_the_parent(Region::from_block(&context.alloc_pd()?, used, Access::empty()));
        Ok(())
    });
    Ok(())
}

#[cfg(feature = "alloc")]
test!(an_inherited_allocator_gives_none_of_its_parents_memory, Ud, !Memcheck);
#[cfg(feature = "alloc")]
fn an_inherited_allocator_gives_none_of_its_parents_memory(env: &Env) -> Result {
    use rdma_verbs::alloc::{Arena, HugePages, malloc};
    let (huge, (arena, _file)) = (HugePages::new(), Arena::shared(1 << 20)?);
    let (mut ring, part) = (huge.block(8)?, arena.block(8)?);
    (ring, ..) = in_child((ring, part, malloc(8)?.into_block()?), |blocks| {
        left_to_the_parent(arena.block(8));
        // Whoever takes it next would crash if it were cut from the parent's pages.
        let mut own = huge.block(8)?;
        drop(blocks);
        let (context, _sim) = own_device(env)?;
        let pd = context.alloc_pd()?;
        for _ in 0..2 {
            Region::from_block(&pd, own, Access::empty())?.write(0, b"child's")?;
            own = huge.block(8)?;
        }
        Ok(())
    });
    Ok(Region::from_block(&env.open()?.alloc_pd()?, ring, Access::empty())?
        .write(0, b"parent's")?)
}

test!(a_child_does_not_wait_for_locks_of_its_parents_threads, Sim, Infiniband, !Memcheck);
fn a_child_does_not_wait_for_locks_of_its_parents_threads(env: &Env) -> Result {
    let (pool, forking) = (env.open()?.alloc_pd()?.alloc_pool(4, 8)?, Released::default());
    let pd = env.open()?.alloc_pd()?;
    let mut things = (pool.get(), pd.alloc_buf(8)?, pd);
    std::thread::scope(|scope| {
        let _until_the_end = forking.on_drop();
        scope.spawn(|| {
            while !forking.get() {
                (0..20).for_each(|_| assert!(pool.available() > 0));
                BufPool::release_all_idle().unwrap();
            }
        });
        for _ in 0..100 {
            things = in_child(things, |things| {
                drop(things);
                Ok(BufPool::release_all_idle().map(drop)?)
            });
        }
    });
    Ok(())
}
