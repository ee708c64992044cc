//! Allocators that misbehave, and devices that fail under good ones.

use super::{BLOCKS, domain, traffic};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::alloc::*;
use rdma_verbs::mlx5::*;
use rdma_verbs::prelude::*;
use rdma_verbs::{AllocRequest, Allocation, Allocator, Block, Error, Qp};
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Arc, mpsc};
use verbs_sim::ObjectKind;

type Answer = rdma_verbs::Result<Allocation>;

/// A block with room for `request`, `skip` bytes into fresh pages that are full of ones.
fn dirty_block(request: AllocRequest, skip: usize, also: impl Send + Sync + 'static) -> Answer {
    let pages = Block::pages(skip + request.size)?;
    // SAFETY: the range lies within the pages, which move into the new block.
    unsafe {
        let start = NonNull::new_unchecked(pages.as_ptr().add(skip));
        start.write_bytes(0xff, request.size);
        Ok(Block::from_raw(start, request.size, (pages, also)).into())
    }
}

struct PanicsWhenDropped;

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("this drop is meant to panic");
    }
}

/// Has `fault` answer each of the requests of a CQ, an SRQ and a QP in turn. Each time that one
/// creation must fail with `words` and leave nothing behind, and the domain must go on working.
fn fails_one_creation(env: &Env, fault: fn(AllocRequest) -> Answer, words: &[&str]) -> Result {
    let countdown = Arc::new(AtomicIsize::new(-1));
    let left = Arc::clone(&countdown);
    let counting =
        Counting::new(from_fn(move |request| match left.fetch_sub(1, Ordering::Relaxed) {
            0 => fault(request),
            _ => Pages::new().allocate(request),
        }));
    let domain = domain(env, counting.clone())?;
    let (ctx, on_domain) = (domain.context(), || CqOptions::new(7).parent_domain(&domain));
    let cq = ctx.create_cq(7)?;
    let creations: [(u64, &dyn Fn() -> rdma_verbs::Result<()>); 5] = [
        (RES_TYPE_CQ, &|| ctx.create_cq(on_domain()).map(drop)),
        (RES_TYPE_CQ, &|| Mlx5Cq::new(ctx, on_domain()).map(drop)),
        (RES_TYPE_SRQ, &|| domain.create_srq(&SrqOptions::new(4)).map(drop)),
        (RES_TYPE_QP, &|| Qp::builder(&domain, Rc::new(), &cq).build().map(drop)),
        (RES_TYPE_QP, &|| Qp::builder(&domain, Dci::new(), &cq).build().map(drop)),
    ];
    let before = env.sim().live_objects();
    for (ring, create) in creations {
        for (nth, resource_type) in [(0, ring), (1, RES_TYPE_DBR)] {
            countdown.store(nth, Ordering::Relaxed);
            let named = format!("resource type {resource_type:#x}");
            refused(create(), ErrorKind::OutOfMemory, &[words, &["allocator", &named]].concat());
            assert_eq!(counting.counts().blocks, 0);
            assert_eq!(env.sim().live_objects(), before);
        }
    }
    drop((traffic(env, &domain)?, cq));
    domain.close()?;
    assert_eq!((counting.counts().blocks, env.sim().live_objects()), (0, vec![]));
    Ok(())
}

test!(a_refusal_fails_one_creation, Mlx5, Sim);
fn a_refusal_fails_one_creation(env: &Env) -> Result {
    // An `Unsupported` from the allocator must not pass for the provider's, and cause a retry.
    let refuse = |_| Err(Error::new(ErrorKind::Unsupported, "not today"));
    fails_one_creation(env, refuse, &["refused", "not today"])
}

// A panic's payload that panics when it is dropped leaves a second one, which is leaked.
test!(a_panic_fails_one_creation, Mlx5, Sim; leaks());
fn a_panic_fails_one_creation(env: &Env) -> Result {
    std::panic::set_hook(Box::new(|_| {}));
    let plain = fails_one_creation(env, |_| panic!("this is meant to panic"), &["panicked"]);
    let twice =
        fails_one_creation(env, |_| std::panic::panic_any(PanicsWhenDropped), &["panicked"]);
    drop(std::panic::take_hook());
    plain.and(twice)
}

test!(a_short_block_fails_one_creation, Mlx5, Sim);
fn a_short_block_fails_one_creation(env: &Env) -> Result {
    fails_one_creation(env, |request| Ok(Block::pages(request.size - 1)?.into()), &["short"])
}

test!(a_misaligned_block_fails_one_creation, Mlx5, Sim);
fn a_misaligned_block_fails_one_creation(env: &Env) -> Result {
    fails_one_creation(env, |request| dirty_block(request, request.align / 2, ()), &["misaligned"])
}

test!(a_dirty_block_is_zeroed_before_the_provider_has_it, Mlx5);
fn a_dirty_block_is_zeroed_before_the_provider_has_it(env: &Env) -> Result {
    let domain = domain(env, from_fn(|request| dirty_block(request, 0, ())))?;
    let qp = Qp::builder(&domain, Rc::new(), &domain.context().create_cq(1)?).build()?;
    let QpRings { send, doorbell_record, .. } = QpRings::of(&qp)?;
    // SAFETY: the queue pair is live, and in RESET nothing writes its memory.
    let (ring, record) = unsafe {
        let ring = std::slice::from_raw_parts(send.start, (send.entries * send.stride) as usize);
        (ring, doorbell_record.cast::<u64>().read())
    };
    assert!(record == 0 && ring.iter().all(|&byte| byte == 0));
    traffic(env, &domain).map(drop)
}

test!(a_block_that_panics_when_freed_does_not_unwind_through_the_provider, Mlx5, Sim);
fn a_block_that_panics_when_freed_does_not_unwind_through_the_provider(env: &Env) -> Result {
    let counting = Counting::new(from_fn(|request| dirty_block(request, 0, PanicsWhenDropped)));
    let domain = domain(env, counting.clone())?;
    traffic(env, &domain)?.close()?;
    domain.close()?;
    assert_eq!((counting.counts().blocks, counting.counts().allocated), (0, BLOCKS as u64));
    assert_eq!(env.sim().live_objects(), []);
    Ok(())
}

test!(a_blocks_owner_may_wait_for_a_thread_that_destroys, Mlx5, Sim);
fn a_blocks_owner_may_wait_for_a_thread_that_destroys(env: &Env) -> Result {
    /// Has another thread close the region, and says whether that ended in time.
    struct Waits(Option<Region>, mpsc::Sender<bool>);
    impl Drop for Waits {
        fn drop(&mut self) {
            let (region, (closed, wait)) = (self.0.take().unwrap(), mpsc::channel());
            let closer = std::thread::spawn(move || closed.send(region.close()));
            let in_time = wait.recv_timeout(PATIENCE).is_ok_and(|result| result.is_ok());
            self.1.send(in_time && closer.join().is_ok()).unwrap();
        }
    }
    let nic = env.another_sim(|nic| nic)?;
    let (pd, (report, reports)) = (Context::open(nic.name())?.alloc_pd()?, mpsc::channel());
    let allocator = move |request| {
        let region = pd.alloc_region(8, Access::empty())?;
        dirty_block(request, 0, Waits(Some(region), report.clone()))
    };
    let domain = domain(env, from_fn(allocator))?;
    let cq = domain.context().create_cq(CqOptions::new(1).parent_domain(&domain))?;
    // From now on each destroy runs alone.
    env.sim().remove();
    cq.close()?;
    assert_eq!(Vec::from_iter(reports.try_iter()), [true; 2]);
    Ok(())
}

test!(a_failed_command_frees_the_blocks_and_does_not_blame_the_allocator, Mlx5, Sim);
fn a_failed_command_frees_the_blocks_and_does_not_blame_the_allocator(env: &Env) -> Result {
    let counting = Counting::new(Pages::new());
    let domain = domain(env, counting.clone())?;
    for command in ["create_cq", "create_srq", "create_qp"] {
        let before = counting.counts().allocated;
        env.sim().fail_next(command, libc::EPERM);
        let error: Error = traffic(env, &domain).unwrap_err().downcast()?;
        assert_eq!(error.errno(), Some(libc::EPERM), "{error}");
        assert!(!error.to_string().contains("allocator"), "{error}");
        assert!(counting.counts().allocated > before && counting.counts().blocks == 0);
    }
    Ok(())
}

test!(a_queue_that_cannot_be_destroyed_keeps_its_blocks, Mlx5, Sim; leaks());
fn a_queue_that_cannot_be_destroyed_keeps_its_blocks(env: &Env) -> Result {
    let arena = Arena::new(Pages::new().block(1 << 20)?);
    let domain = domain(env, arena.clone())?;
    let qp = Qp::builder(&domain, Rc::new(), &domain.context().create_cq(1)?).build()?;
    let used = arena.used();
    env.sim().fail_next("destroy_qp", libc::EBUSY);
    refused(qp.close(), ErrorKind::Busy, &["leaked"]);
    drop(domain);
    assert!(used > 0 && arena.used() == used);
    assert!(env.sim().live_objects().iter().any(|object| object.kind == ObjectKind::QueuePair));
    Ok(())
}

test!(a_domain_that_changes_its_answer_cannot_hide_a_thread_domain, Mlx5);
fn a_domain_that_changes_its_answer_cannot_hide_a_thread_domain(env: &Env) -> Result {
    /// Gives each of its domains in turn.
    struct Fickle([Pd; 2], Cell<usize>);
    impl ProtectionDomain for Fickle {
        fn as_pd(&self) -> &Pd {
            &self.0[self.1.replace(self.1.get() + 1) % 2]
        }
    }
    let (plain, counting) = (env.open()?.alloc_pd()?, Counting::new(Pages::new()));
    let builder = ParentDomain::builder(&plain).thread_domain(plain.context().alloc_td()?);
    let unlocked = builder.allocator(counting.clone()).build()?;
    let cq = plain.context().create_cq(1)?;
    for first in [0, 1] {
        let fickle = || Fickle([plain.clone(), unlocked.as_pd().clone()], Cell::new(first));
        assert_eq!(fickle().create_srq(&SrqOptions::new(1)).is_ok(), first == 0);
        assert_eq!(Qp::builder(&fickle(), Rc::new(), &cq).build().is_ok(), first == 0);
    }
    // A queue on the unlocked domain would have asked its allocator.
    assert_eq!(counting.counts(), Counts::default());
    Ok(())
}
