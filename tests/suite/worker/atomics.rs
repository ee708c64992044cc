//! Compare-and-swap and fetch-and-add.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;

fn old_value(done: &Done) -> u64 {
    u64::from_ne_bytes(done.data().try_into().expect("an atomic gives 8 bytes"))
}

test!(a_swap_happens_only_on_a_match, Rc, Atomics);
fn a_swap_happens_only_on_a_match(env: &Env) -> Result {
    const FIRST: u64 = 0x0102_0304_0506_0708;
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let words = pd.alloc_region(24, Access::REMOTE_ATOMIC)?;
    words.store_u64(8, FIRST)?;
    for (compare, left) in [(FIRST + 1, FIRST), (FIRST, 42)] {
        let word = words.remote().slice(8..)?;
        worker.post(a, Op::compare_swap(pd.alloc_buf(8)?, word, compare, 42), 0)?;
        let [done] = worker.successes()?;
        assert_eq!((done.kind(), done.len(), old_value(&done)), (OpKind::CompareSwap, 8, FIRST));
        assert_eq!([words.load_u64(0)?, words.load_u64(8)?, words.load_u64(16)?], [0, left, 0]);
    }
    Ok(())
}

test!(additions_from_two_queues_each_see_another_value, Rc, Atomics);
fn additions_from_two_queues_each_see_another_value(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let word = pd.alloc_region(8, Access::REMOTE_ATOMIC)?;
    for qp in [a, b].repeat(50) {
        worker.post(qp, Op::fetch_add(pd.alloc_buf(8)?, word.remote(), 3), 0)?;
    }
    let all = worker.success_list(100)?;
    assert!(all.iter().all(|done| done.kind() == OpKind::FetchAdd));
    let mut seen: Vec<_> = all.iter().map(old_value).collect();
    seen.sort();
    assert_eq!((seen, word.load_u64(0)?), ((0..300).step_by(3).collect(), 300));
    Ok(())
}

test!(an_addition_wraps_and_its_result_can_land_in_a_region, Rc, Atomics);
fn an_addition_wraps_and_its_result_can_land_in_a_region(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let words = pd.alloc_region(16, Access::REMOTE_ATOMIC)?;
    words.store_u64(0, u64::MAX)?;
    worker.post(a, Op::fetch_add(words.slice(8..)?, words.remote(), 5), 0)?;
    worker.successes::<1>()?;
    assert_eq!((words.load_u64(0)?, words.load_u64(8)?), (4, u64::MAX));
    Ok(())
}

test!(a_malformed_atomic_is_refused, Rc, Atomics);
fn a_malformed_atomic_is_refused(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let words = pd.alloc_region(16, Access::REMOTE_ATOMIC)?;
    let add = |len, word| pd.alloc_buf(len).map(|old| Op::fetch_add(old, word, 1));
    let (word, invalid) = (words.remote(), ErrorKind::InvalidInput);
    refused(worker.post(a, add(8, word.slice(4..)?)?, 0), invalid, &["aligned"]);
    refused(worker.post(a, add(4, word)?, 0), invalid, &["8 bytes, not 4"]);
    refused(worker.post(a, add(8, word)?.with_imm(1), 0), invalid, &["immediate"]);
    refused(worker.post(a, add(8, word.slice(..4)?)?, 0), ErrorKind::OutOfBounds, &[]);
    let halves = Op::fetch_add([words.slice(8..12)?, words.slice(12..)?], word, 1);
    refused(worker.post(a, halves, 0), ErrorKind::TooManySges, &[]);
    assert_eq!(words.load_u64(0)?, 0);
    ping(&mut worker, a, b)
}

test!(a_device_without_atomics_names_what_it_lacks, Reliable, !Atomics);
fn a_device_without_atomics_names_what_it_lacks(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let word = pd.alloc_region(8, Access::LOCAL_WRITE)?;
    let add = worker.post(a, Op::fetch_add(pd.alloc_buf(8)?, word.remote(), 1), 0);
    refused(add, ErrorKind::Unsupported, &["FETCH_ADD"]);
    Ok(())
}
