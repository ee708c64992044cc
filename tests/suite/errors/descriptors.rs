//! A process that has run out of file descriptors.

use super::set_limit;
use crate::fixture::{Pair, ping, refused, reliable, worker_on};
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Device, Library};
use std::fmt::Debug;
use std::fs::File;

const LIMIT: usize = 128;

/// Does `work` while the process can open only `spare` more descriptors.
pub fn with_descriptors<T>(spare: usize, work: impl FnOnce() -> T) -> T {
    let _taken = take_descriptors(spare);
    work()
}

/// Takes all but `spare` of the descriptors that the process can still open.
pub fn take_descriptors(spare: usize) -> Vec<File> {
    set_limit(libc::RLIMIT_NOFILE as _, LIMIT as u64);
    let first = File::open("/dev/null").expect("a descriptor");
    let mut taken: Vec<_> = (0..LIMIT).map_while(|_| first.try_clone().ok()).collect();
    taken.truncate(taken.len() - spare);
    taken.push(first);
    taken
}

/// Asserts that the error blames the descriptors, and nothing else.
#[track_caller]
pub fn assert_short<T: Debug>(result: rdma_verbs::Result<T>) {
    let words = ["file descriptors", &format!("limit is {LIMIT}"), "ulimit -n"];
    let error = refused(result, ErrorKind::DescriptorLimit, &words).to_string();
    assert!(!["install", "modprobe", "no RDMA"].iter().any(|word| error.contains(word)), "{error}");
}

/// Repeats `call` with one more descriptor each time, from none. It must fail for want of them until
/// it succeeds, which it would not if a failure were remembered.
#[track_caller]
pub fn starve<T: Debug>(mut call: impl FnMut() -> rdma_verbs::Result<T>) -> T {
    assert_short(with_descriptors(0, &mut call));
    for spare in 1..32 {
        match with_descriptors(spare, &mut call) {
            Ok(value) => return value,
            failed => assert_short(failed),
        }
    }
    panic!("the call does not recover");
}

// The simulator would have loaded the library and its providers.
test!(libibverbs_and_its_providers_load_once_there_are_descriptors, Guest);
fn libibverbs_and_its_providers_load_once_there_are_descriptors(env: &Env) {
    starve(Library::system);
    assert!(starve(Device::list).iter().any(|device| Some(device.name()) == env.device()));
}

test!(each_call_that_needs_a_descriptor_says_so, Reliable, !Memcheck);
fn each_call_that_needs_a_descriptor_says_so(env: &Env) -> Result {
    starve(Context::open_first);
    let ctx = starve(|| env.open());
    starve(|| ctx.port_counters(1));
    starve(|| ctx.create_comp_channel());
    let worker = worker_on(env, &ctx.alloc_pd()?, 64)?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker, reliable(env))?;
    ping(&mut worker, a, b)
}

#[cfg(feature = "efa")]
test!(libefa_is_found_once_there_are_descriptors, Efa, !Memcheck);
#[cfg(feature = "efa")]
fn libefa_is_found_once_there_are_descriptors(env: &Env) -> Result {
    let ctx = env.open()?;
    // The loader needs no descriptor for a library that libibverbs has loaded by the same name.
    let make = || rdma_verbs::efa::EfaCq::new(&ctx, 8).map(drop);
    with_descriptors(0, make).err().into_iter().for_each(|error| assert_short(Err::<(), _>(error)));
    Ok(make()?)
}

#[cfg(feature = "mlx5")]
test!(libmlx5_is_found_once_there_are_descriptors, Mlx5, !Memcheck);
#[cfg(feature = "mlx5")]
fn libmlx5_is_found_once_there_are_descriptors(env: &Env) -> Result {
    use rdma_verbs::mlx5::{Mlx5Cq, Mlx5CqOptions};
    let ctx = env.open()?;
    let make = || Mlx5Cq::new(&ctx, Mlx5CqOptions::new(8)).map(drop);
    with_descriptors(0, make).err().into_iter().for_each(|error| assert_short(Err::<(), _>(error)));
    Ok(make()?)
}
