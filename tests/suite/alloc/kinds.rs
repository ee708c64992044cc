//! Each of our allocators, under real queues.

use super::{BLOCKS, domain, traffic};
use crate::fixture::*;
use crate::harness::{Env, Launch, Result, test};
use rdma_verbs::alloc::*;
use rdma_verbs::mlx5::*;
use rdma_verbs::prelude::*;
use rdma_verbs::{Allocation, Allocator, Block, Qp};
use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

test!(traffic_is_whole_on_every_allocator_and_each_block_is_freed, Mlx5);
fn traffic_is_whole_on_every_allocator_and_each_block_is_freed(env: &Env) -> Result {
    let device = env.open()?.device().clone();
    let allocators: [Arc<dyn Allocator>; 8] = [
        Arc::new(Pages::new()),
        Arc::new(Pages::near(&device)),
        Arc::new(HugePages::new()),
        Arc::new(HugePages::builder().near(&device).build()?),
        Arc::new(Arena::new(malloc(25 * page_size() - 2400)?.into_block()?)),
        Arc::new(Arena::shared(1 << 20)?.0),
        Arc::new(from_fn(|asked| {
            Ok(posix_memalign(asked.size, asked.align)?.into_block()?.into())
        })),
        Arc::new(Router::new(HugePages::new()).route(RES_TYPE_DBR, Pages::new())),
    ];
    for allocator in allocators {
        let counting = Counting::new(allocator);
        let worker = traffic(env, &domain(env, counting.clone())?)?;
        let live = counting.counts_by_type().into_iter().map(|(of, counts)| (of, counts.blocks));
        let expected = [(RES_TYPE_QP, 2), (RES_TYPE_DBR, 4), (RES_TYPE_SRQ, 1), (RES_TYPE_CQ, 1)];
        assert_eq!(live.collect::<Vec<_>>(), expected);
        worker.close()?;
        let Counts { blocks, bytes, allocated, .. } = counting.counts();
        assert_eq!((blocks, bytes, allocated), (0, 0, BLOCKS as u64));
    }
    Ok(())
}

test!(a_thousand_queue_pairs_pack_into_huge_pages, Mlx5);
fn a_thousand_queue_pairs_pack_into_huge_pages(env: &Env) -> Result {
    let (huge, seen) = (HugePages::new(), Arc::new(Mutex::new((0, BTreeSet::new()))));
    let (inner, log, page) = (huge.clone(), Arc::clone(&seen), huge.page_size());
    let domain = domain(
        env,
        from_fn(move |request| {
            let answer = inner.allocate(request)?;
            if let (Allocation::Block(block), Ok(mut log)) = (&answer, log.lock()) {
                let start = block.as_ptr().addr();
                log.0 += request.size.next_multiple_of(request.align);
                log.1.extend(start / page..=(start + block.len() - 1) / page);
            }
            Ok(answer)
        }),
    )?;
    let (mut worker, pairs) = (worker_on(env, &domain, 15)?, env.size(500, 40));
    let connected = (0..pairs).map(|_| connect(&mut worker, reliable(env), reliable(env)));
    let connected = connected.collect::<rdma_verbs::Result<Vec<_>>>()?;
    for &(a, b) in connected.iter().step_by(10) {
        ping(&mut worker, a, b)?;
    }

    let ((asked, pages), mapped) = (seen.lock().unwrap().clone(), huge.usage().mapped());
    println!("{} QPs asked for {asked} bytes, and got {:?}", 2 * pairs, huge.usage());
    assert_eq!(mapped, pages.len() * page);
    assert!(mapped - page <= asked + asked / 10, "{mapped} bytes for {asked}");
    drop(worker);
    assert_eq!(huge.usage(), HugeUsage::default());
    Ok(())
}

test!(an_arena_is_reused_and_says_when_it_is_full, Mlx5);
fn an_arena_is_reused_and_says_when_it_is_full(env: &Env) -> Result {
    let arena = Arena::new(Pages::new().block(256 << 10)?);
    let domain = domain(env, arena.clone())?;
    // Each round gets the rings that the last one left full of requests and completions.
    let used = (0..3).map(|_| traffic(env, &domain).map(|_worker| arena.used()));
    let used = used.collect::<Result<BTreeSet<_>>>()?;
    assert_eq!((used.len(), arena.used()), (1, 0));

    let mut worker = worker_on(env, &domain, 15)?;
    let mut created: Vec<_> = (0..20).map(|_| worker.create_qp(reliable(env))).collect();
    refused(created.pop().unwrap(), ErrorKind::OutOfMemory, &["arena has no room", "262144"]);
    for qp in created.drain(..2) {
        worker.close_qp(qp?)?;
    }
    let (a, b) = connect(&mut worker, reliable(env), reliable(env))?;
    ping(&mut worker, a, b)
}

test!(doorbell_records_can_be_routed_to_shared_memory, Mlx5);
fn doorbell_records_can_be_routed_to_shared_memory(env: &Env) -> Result {
    let (doorbells, fd) = Arena::shared(4096)?;
    let domain = domain(env, Router::new(UseDefault).route(RES_TYPE_DBR, doorbells.clone()))?;
    let (cq, buf) = (domain.context().create_cq(7)?, domain.alloc_buf(8)?);
    let qps = (0..3).map(|_| Qp::builder(&domain, on_port(env, Rc::new()), &cq).build());
    let (file, mut lines) = (std::fs::File::from(fd), BTreeSet::new());
    for (count, qp) in (1..).zip(&qps.collect::<rdma_verbs::Result<Vec<_>>>()?) {
        qp.start()?;
        for _ in 0..count {
            // SAFETY: the queue pair is never connected, and the buffer outlives it.
            unsafe { qp.post_recv(&mut [rdma_verbs::raw::RecvWr::new(0, &[buf.sge()])]) }?;
        }
        let (rings, mut posted) = (QpRings::of(qp)?, [0; 4]);
        let offset = doorbells.offset_of(rings.doorbell_record).expect("it is in the arena");
        file.read_exact_at(&mut posted, offset as u64)?;
        assert_eq!(u32::from_be_bytes(posted), count);
        assert_eq!(doorbells.offset_of(rings.send.start), None);
        assert!(lines.insert(offset / 128), "two records share a cache line");
    }
    Ok(())
}

test!(a_cap_refuses_a_queue_until_another_is_closed, Mlx5);
fn a_cap_refuses_a_queue_until_another_is_closed(env: &Env) -> Result {
    let counting = Counting::new(Pages::new()).max_blocks_of(RES_TYPE_QP, 2);
    let mut worker = worker_on(env, &domain(env, counting.clone())?, 15)?;
    let (a, b) = connect(&mut worker, reliable(env), reliable(env))?;
    refused(worker.create_qp(reliable(env)), ErrorKind::OutOfMemory, &["cap of 2 blocks"]);
    ping(&mut worker, a, b)?;
    worker.close_qp(a)?;
    worker.create_qp(reliable(env))?;
    assert_eq!((counting.counts().blocks, counting.counts_of(RES_TYPE_QP).refused), (4, 1));
    Ok(())
}

/// Writes from a pool to a region, each in one of `blocks`.
fn write_between(env: &Env, block: impl Fn(usize) -> rdma_verbs::Result<Block>) -> Result {
    const LEN: usize = 50_000;
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let pool = BufPool::from_block(&pd, block(2 * LEN)?, LEN)?;
    let region = Region::from_block(&pd, block(LEN)?, READ_WRITE)?;
    assert_same(&region.to_vec(..)?, &[0; LEN]);
    let mut buf = pool.get().expect("the pool is new");
    buf.copy_from_slice(&pattern(5, LEN));
    worker.post(a, Op::write(buf, region.remote()), 0)?;
    worker.successes::<1>()?;
    assert_same(&region.to_vec(..)?, &pattern(5, LEN));
    Ok(())
}

test!(the_same_memory_backs_pools_and_regions, Reliable, Rdma);
fn the_same_memory_backs_pools_and_regions(env: &Env) -> Result {
    let device = env.open()?.device().clone();
    let (pages, huge) = (Pages::near(&device), HugePages::builder().near(&device).build()?);
    assert_eq!([pages.node(), huge.node()], [device.numa_node(); 2]);
    let arena = Arena::shared(1 << 20)?.0;
    write_between(env, |len| pages.block(len))?;
    write_between(env, |len| huge.block(len))?;
    // The second time, the arena's memory is dirty.
    (0..2).try_for_each(|_| write_between(env, |len| arena.block(len)))?;
    assert_eq!((huge.usage().mapped(), arena.used()), (0, 0));
    Ok(())
}

test!(reserved_huge_pages_are_used_first_and_given_back, Guest, Rxe);
fn reserved_huge_pages_are_used_first_and_given_back(env: &Env) -> Result {
    // No other test takes pages of this pool by name, and one that falls back holds at most two.
    const POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
    std::fs::write(format!("{POOL}/nr_hugepages"), "8")?;
    let explicit = HugePages::builder().backing(Backing::Explicit).on_node(0).build()?;
    // Five rounds need more pages than there are, unless they go back.
    (0..5).try_for_each(|_| write_between(env, |len| explicit.block(len)))?;
    refused(explicit.block(18 << 20), ErrorKind::OutOfMemory, &["too few", "nr_hugepages"]);

    let any = HugePages::new();
    let blocks = (any.block(1)?, any.block(18 << 20)?);
    assert_eq!((any.usage().explicit, any.usage().mapped()), (2 << 20, 20 << 20));
    drop(blocks);

    let nic = verbs_sim::Device::new(verbs_sim::Model::Mlx5)?;
    let plain = Context::open(nic.name())?.alloc_pd()?;
    let worker = traffic(env, &ParentDomain::builder(&plain).allocator(explicit.clone()).build()?)?;
    assert_eq!((explicit.usage().explicit, explicit.usage().mapped()), (2 << 20, 2 << 20));
    drop(worker);
    Ok(std::fs::write(format!("{POOL}/nr_hugepages"), "0")?)
}

test!(the_example_accounts_for_its_queues, Mlx5);
fn the_example_accounts_for_its_queues(env: &Env) -> Result {
    let output = env.example("huge_rings").succeed();
    assert!(output.contains("received \"hello\"") && output.contains("202 blocks"), "{output}");
    Ok(())
}
