//! Registering memory again, lending it, and revoking it.

use super::{Owner, raw_region};
use crate::fixture::*;
use crate::fork::in_child;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Block, ForkStatus, Library, ReleaseQueue};
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::time::Duration;

test!(foreign_memory_gains_no_right_and_the_librarys_own_gains_any, Rdma);
fn foreign_memory_gains_no_right_and_the_librarys_own_gains_any(env: &Env) -> Result {
    static CONSTANT: [u8; 8] = *b"constant";
    let (pd, other) = (env.open()?.alloc_pd()?, env.open()?.alloc_pd()?);
    let start = CONSTANT.as_ptr().cast_mut();
    // SAFETY: the static lives for ever, and nothing may write it.
    let constant = unsafe { Region::from_raw(&pd, start, 8, Access::REMOTE_READ, ()) }?;
    let writable = raw_region(&pd, Owner::new().0)?;
    for (region, right, name) in [
        (&constant, Access::LOCAL_WRITE, "LOCAL_WRITE"),
        (&constant, Access::REMOTE_ATOMIC, "REMOTE_ATOMIC"),
        (&constant, Access::MW_BIND, "MW_BIND"),
        (&writable, Access::REMOTE_READ, "REMOTE_READ"),
        (&writable, Access::REMOTE_WRITE, "REMOTE_WRITE"),
    ] {
        refused(region.register_on(&other, right), ErrorKind::PermissionDenied, &[name]);
    }
    // The limit is the owner's, and not that of the registration in hand.
    let narrow = constant.register_on(&other, Access::RELAXED_ORDERING)?;
    assert_eq!(narrow.register_on(&pd, Access::REMOTE_READ)?.to_vec(..)?, CONSTANT);
    refused(narrow.write(0, b"x"), ErrorKind::PermissionDenied, &[]);

    let own = pd.alloc_region(8, Access::empty())?.register_on(&other, READ_WRITE)?;
    assert_eq!(own.access(), READ_WRITE | Access::LOCAL_WRITE);

    let block = Block::pages(8)?;
    // SAFETY: the block's fresh pages go with the region.
    let device = unsafe { Region::from_device_address(&pd, block.as_ptr(), 8, READ_WRITE, block) }?;
    assert_eq!(device.register_on(&other, READ_WRITE)?.as_ptr(), None);
    Ok(())
}

test!(memory_is_never_released_once_a_deregistration_has_failed, Sim, Reliable; leaks());
fn memory_is_never_released_once_a_deregistration_has_failed(env: &Env) -> Result {
    let (pd, queue) = (env.open()?.alloc_pd()?, ReleaseQueue::new());
    let (owner, dropped_on) = Owner::new();
    let first = raw_region(&pd, owner.clone())?;
    let second = first.register_on(&pd, Access::empty())?;
    env.sim().fail_next("dereg_mr", libc::EINVAL);
    assert!(first.try_close().unwrap_err().into_region().is_none());
    second.try_close()?;
    assert_eq!(dropped_on.try_iter().count(), 0);

    let lent = Region::from_vec(&pd, vec![1; 8], Access::empty())?;
    let other = lent.register_on(&pd, READ_WRITE)?;
    env.sim().fail_next("dereg_mr", libc::EINVAL);
    drop(other);
    refused(lent.into_vec(), ErrorKind::InvalidState, &["leaked"]);

    (0..2)
        .try_for_each(|_| Result::<_>::Ok(raw_region(&pd, owner.clone())?.release_on(&queue)?))?;
    env.sim().fail_next("dereg_mr", libc::EINVAL);
    refused(queue.drain(), ErrorKind::InvalidInput, &["ibv_dereg_mr", "leaked"]);
    assert_eq!(dropped_on.try_iter().count(), 1);
    Ok(())
}

test!(a_region_on_a_leaked_queue_is_not_called_busy, Sim, Reliable; leaks());
fn a_region_on_a_leaked_queue_is_not_called_busy(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::within(worker(env)?, patient(env))?;
    let region = Region::from_vec(&pd, vec![1; 8], Access::empty())?;
    env.sim().pause();
    worker.post(a, Op::send(&region), 0)?;
    worker.flush();
    env.sim().hold_completions();
    env.sim().fail_next("destroy_qp", libc::EINVAL);
    assert!(worker.close_qp(a).is_err());
    drop(worker);
    refused(region.into_vec(), ErrorKind::InvalidState, &["leaked"]);
    Ok(())
}

test!(a_failed_registration_gives_the_vector_back, Sim, Reliable);
fn a_failed_registration_gives_the_vector_back(env: &Env) -> Result {
    let (pd, boxed) = (env.open()?.alloc_pd()?, Box::<[u8]>::from(pattern(1, 50)));
    let start = boxed.as_ptr();
    env.sim().fail_next("reg_mr", libc::EINVAL);
    let error = Region::from_vec(&pd, boxed, READ_WRITE).unwrap_err();
    assert_eq!((error.kind(), error.error().verb()), (ErrorKind::InvalidInput, Some("ibv_reg_mr")));

    let region = Region::from_vec(&pd, error.into_vec(), READ_WRITE)?;
    env.sim().fail_next("reg_mr", libc::EINVAL);
    assert!(region.register_on(&pd, READ_WRITE).is_err());
    let boxed = region.into_vec()?.into_boxed_slice();
    assert_eq!((boxed.as_ptr(), &*boxed), (start, &*pattern(1, 50)));

    let empty = Region::from_vec(&pd, Vec::with_capacity(9), READ_WRITE).unwrap_err();
    assert!(empty.to_string().contains("0 bytes") && empty.into_vec().capacity() == 9);
    let error = pd.alloc_region(8, READ_WRITE)?.into_vec().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    Ok(error.into_region().unwrap().try_close()?)
}

test!(a_close_that_is_retried_succeeds_only_after_another_threads_requests, Rdma);
fn a_close_that_is_retried_succeeds_only_after_another_threads_requests(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let target = pd.alloc_region(8, READ_WRITE)?;
    for round in 1..env.size(20, 3) {
        let mut region = Region::from_vec(&pd, u64::to_ne_bytes(round), Access::empty())?;
        let op = Op::write(region.owned_slice(..)?, target.remote());
        std::thread::scope(|scope| {
            let poster = scope.spawn(|| {
                worker.post(a, op, 0)?;
                worker.successes::<1>().map(drop)
            });
            let started = std::time::Instant::now();
            while let Err(error) = region.try_close() {
                assert!(error.kind() == ErrorKind::Busy && started.elapsed() < PATIENCE);
                region = error.into_region().unwrap();
                std::thread::sleep(Duration::from_micros(50));
            }
            assert_eq!(target.load_u64(0)?, round);
            poster.join().unwrap()
        })?;
    }
    Ok(())
}

test!(a_queue_that_goes_first_ends_what_it_has_and_unties_the_rest, Reliable);
fn a_queue_that_goes_first_ends_what_it_has_and_unties_the_rest(env: &Env) -> Result {
    let (pd, queue) = (env.open()?.alloc_pd()?, ReleaseQueue::new());
    assert_eq!(queue.drain()?, 0);
    refused(queue.wait(Duration::ZERO), ErrorKind::TimedOut, &[]);
    let (owner, dropped_on) = Owner::new();
    let [bomb, next, waiting, kept] =
        [Owner::that_panics(), owner.clone(), owner.clone(), owner].map(|it| raw_region(&pd, it));
    let (bomb, next, waiting, kept) = (bomb?, next?, waiting?, kept?);
    for region in [&bomb, &next, &waiting, &kept, &kept] {
        region.release_on(&queue)?;
    }
    refused(kept.release_on(&ReleaseQueue::new()), ErrorKind::InvalidState, &["another"]);

    drop((bomb, next));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| queue.drain())).is_err());
    queue.wait(Duration::MAX)?;
    assert_eq!(dropped_on.try_iter().count(), 1);
    drop(waiting);
    drop(queue);
    assert_eq!(dropped_on.try_iter().count(), 1);
    drop(kept);
    assert_eq!(dropped_on.try_iter().count(), 1);
    Ok(pd.close()?)
}

test!(a_child_neither_registers_nor_ends_its_parents_memory, Reliable, !Memcheck);
fn a_child_neither_registers_nor_ends_its_parents_memory(env: &Env) -> Result {
    let (pd, queue) = (env.open()?.alloc_pd()?, ReleaseQueue::new());
    let (owner, dropped_on) = Owner::new();
    let (tied, plain) = (raw_region(&pd, owner.clone())?, raw_region(&pd, owner.clone())?);
    tied.release_on(&queue)?;
    raw_region(&pd, owner)?.release_on(&queue)?;
    let regions = [tied, plain.register_on(&pd, Access::empty())?, plain];
    let lent = Region::from_vec(&pd, vec![1; 8], READ_WRITE)?;
    let (_, lent, _) = in_child((regions, lent, queue), |(regions, lent, queue)| {
        let words = &["parent of this fork"];
        refused(lent.register_on(&pd, READ_WRITE), ErrorKind::InvalidState, words);
        refused(lent.release_on(&ReleaseQueue::new()), ErrorKind::InvalidState, words);
        refused(lent.into_vec(), ErrorKind::InvalidState, words);
        refused(queue.drain(), ErrorKind::InvalidState, words);
        drop((regions, queue));
        assert_eq!(dropped_on.try_iter().count(), 0);
        Ok(())
    });
    assert_eq!(lent.into_vec()?, [1; 8]);
    Ok(())
}

test!(under_fork_protection_a_child_keeps_the_heap_around_a_lent_vector, Rdma, !Memcheck);
fn under_fork_protection_a_child_keeps_the_heap_around_a_lent_vector(env: &Env) -> Result {
    let library = Library::system()?;
    library.fork_init()?;
    lend_part_of_the_heap_and_fork(env, library.fork_status()? == ForkStatus::UNNEEDED)
}

test!(needless_fork_protection_takes_no_heap_from_a_child_either, Rdma, Guest);
fn needless_fork_protection_takes_no_heap_from_a_child_either(env: &Env) -> Result {
    let library = Library::system()?;
    assert_eq!(library.fork_status()?, ForkStatus::UNNEEDED);
    let init = library.symbol("ibv_fork_init", None)?.as_ptr();
    // SAFETY: this is its type, and no device is open.
    let status = unsafe { transmute::<*mut c_void, unsafe extern "C" fn() -> c_int>(init)() };
    assert_eq!(status, 0);
    // Later releases ignore the call.
    lend_part_of_the_heap_and_fork(env, library.release() >= Some(51))
}

fn lend_part_of_the_heap_and_fork(env: &Env, expect_in_place: bool) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let mut heap: Vec<_> = (0..64).map(|seed| pattern(seed, 24)).collect();
    let bytes = std::mem::take(&mut heap[32]);
    let start = bytes.as_ptr();
    let region = Region::from_vec(&pd, bytes, READ_WRITE)?;
    in_child((), |()| {
        assert!(heap.iter().flatten().all(|&byte| byte != 0));
        Ok(())
    });
    assert_eq!(region.remote().address() == start.addr() as u64, expect_in_place);

    worker.post(a, Op::write(pd.buf_from(b"new")?, region.remote()), 0)?;
    worker.successes::<1>()?;
    let bytes = region.into_vec()?;
    assert_eq!(
        (bytes.as_ptr(), &bytes[..3], &bytes[3..]),
        (start, &b"new"[..], &pattern(32, 24)[3..])
    );
    Ok(())
}
