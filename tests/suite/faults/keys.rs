//! Who owns the memory under an indirect key, whatever is dropped first and whatever fails.

use super::{Witness, live, watched};
use crate::fixture::*;
use crate::fork::in_child;
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::mlx5::KeyMaker;
use rdma_verbs::prelude::*;
use std::any::Any;
use std::time::Duration;
use verbs_sim::{Device, ObjectKind, Status};

const KEY: ObjectKind = ObjectKind::Vendor("mkey");

/// Tries to make a key that is the only owner of two regions on the heap.
fn sole_owner(pd: &Pd, maker: &KeyMaker) -> Result<(rdma_verbs::Result<Region>, [Witness; 2])> {
    let ((x, first), (y, second)) = (watched(pd, &[1; 100])?, watched(pd, &[2; 100])?);
    Ok((maker.list([&x, &y], Access::LOCAL_WRITE), [first, second]))
}

fn freed(witnesses: &[Witness]) -> usize {
    witnesses.iter().filter(|witness| witness.is_freed()).count()
}

test!(no_order_of_drops_frees_memory_under_a_request, Mlx5, Sim);
fn no_order_of_drops_frees_memory_under_a_request(env: &Env) -> Result {
    for seed in 0..env.size(12, 4) {
        let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
        let (maker, far) = (KeyMaker::new(&pd)?, region_of(&pd, &pattern(1, 300), READ_WRITE)?);
        let (lower, [first, second]) = sole_owner(&pd, &maker)?;
        let (lower, (plain, third)) = (lower?, watched(&pd, &[3; 100])?);
        let upper = maker.list([&lower, &plain], Access::LOCAL_WRITE)?;
        env.sim().pause();
        worker.post(a, Op::read(&upper, far.remote()), 0)?;
        worker.flush();
        for used in [&upper, &lower, &plain] {
            refused(used.clone().close(), ErrorKind::Busy, &[]);
        }

        let mut all: [Box<dyn Any>; 5] =
            [Box::new(upper), Box::new(lower), Box::new(plain), Box::new(maker), Box::new(pd)];
        fastrand::Rng::with_seed(seed).shuffle(&mut all);
        drop(all);
        let witnesses = [first, second, third];
        assert_eq!((freed(&witnesses), live(env.sim(), KEY)), (0, 2));
        if seed % 2 == 0 {
            env.sim().resume();
            worker.successes::<1>()?;
            assert_eq!(freed(&witnesses), 3);
        }
        drop((worker, far));
        env.sim().resume();
        assert_eq!((freed(&witnesses), env.sim().live_objects()), (3, vec![]));
    }
    Ok(())
}

test!(a_failed_or_lost_configuration_leaves_nothing_and_the_maker_goes_on, Mlx5, Sim);
fn a_failed_or_lost_configuration_leaves_nothing_and_the_maker_goes_on(env: &Env) -> Result {
    let (nic, Pair { mut worker, pd, a, b }) = (env.sim(), Pair::new(env)?);
    let faults: [(fn(&Device), _); 3] = [
        (|nic| nic.fail_request(1, Status::LocalQpOperation), ErrorKind::RequestFailed),
        (Device::hold_completions, ErrorKind::TimedOut),
        (Device::pause, ErrorKind::TimedOut),
    ];
    let mut maker = KeyMaker::new(&pd)?;
    for (fault, kind) in faults {
        maker = maker.timeout(if kind == ErrorKind::TimedOut {
            Duration::from_millis(10)
        } else {
            PATIENCE
        });
        fault(nic);
        let (key, witnesses) = sole_owner(&pd, &maker)?;
        refused(key, kind, &["configur", nic.name()]);
        assert_eq!(
            (freed(&witnesses), live(nic, KEY), live(nic, ObjectKind::QueuePair)),
            (2, 0, 2)
        );
        nic.release_completions();
        nic.resume();

        // This key has the index of the last, so it would get that one's table from a late request.
        maker = maker.timeout(PATIENCE);
        let key = maker.list([&region_of(&pd, b"the next key", READ_WRITE)?], READ_WRITE)?;
        worker.recv(b, pd.alloc_buf(64)?, 0)?;
        worker.post(a, Op::send(&key), 1)?;
        assert_eq!(worker.successes::<2>()?[0].data(), b"the next key");
    }
    Ok(())
}

test!(a_failed_destroy_leaks_the_regions_under_a_key, Mlx5, Sim; leaks());
fn a_failed_destroy_leaks_the_regions_under_a_key(env: &Env) -> Result {
    let (nic, pd) = (env.sim(), env.open()?.alloc_pd()?);
    let maker = KeyMaker::new(&pd)?;
    let (key, closed) = sole_owner(&pd, &maker)?;
    nic.fail_command(1, libc::EIO);
    refused(key?.close(), ErrorKind::DeviceGone, &["mlx5dv_destroy_mkey", "leaked"]);

    // The request stays in its queue, and runs later.
    nic.pause();
    nic.fail_next("destroy_qp", libc::EIO);
    let (key, queued) = sole_owner(&pd, &maker.timeout(Duration::ZERO))?;
    refused(key, ErrorKind::TimedOut, &["ibv_destroy_qp", "leaked"]);
    nic.step();
    drop(pd);
    assert_eq!((freed(&closed), freed(&queued), live(nic, KEY)), (0, 0, 2));
    Ok(())
}

// libmlx5 keeps its own few bytes for the key.
test!(a_removed_device_gives_back_the_regions_under_a_key, Mlx5, Sim; leaks());
fn a_removed_device_gives_back_the_regions_under_a_key(env: &Env) -> Result {
    let (nic, pd) = (env.sim(), env.open()?.alloc_pd()?);
    let maker = KeyMaker::new(&pd)?.timeout(PATIENCE);
    let ((key, witnesses), (spare, _)) = (sole_owner(&pd, &maker)?, watched(&pd, &[0; 8])?);
    nic.pause();
    let (unfinished, waiting) = std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the second key exists", || live(nic, KEY) == 2);
            nic.remove();
        });
        sole_owner(&pd, &maker)
    })?;
    refused(unfinished, ErrorKind::DeviceGone, &[]);
    assert_eq!((freed(&waiting), freed(&witnesses)), (2, 0));
    refused(maker.list([&spare], Access::empty()), ErrorKind::DeviceGone, &[]);
    key?.close()?;
    assert_eq!(freed(&witnesses), 2);
    maker.close()?;
    spare.close()?;
    Ok(pd.close()?)
}

// The child leaks what it has inherited.
test!(a_forked_child_leaves_a_key_and_its_maker_alone, Mlx5, Sim; leaks());
fn a_forked_child_leaves_a_key_and_its_maker_alone(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let maker = KeyMaker::new(&pd)?;
    let (key, witnesses) = sole_owner(&pd, &maker)?;
    let (key, maker) = in_child((key?, maker), |(key, maker)| {
        refused(maker.list([&key], Access::empty()), ErrorKind::InvalidState, &["fork"]);
        refused(key.close(), ErrorKind::InvalidState, &["fork"]);
        refused(maker.close(), ErrorKind::InvalidState, &["fork"]);
        assert_eq!(freed(&witnesses), 0);
        Ok(())
    });
    worker.recv(b, pd.alloc_buf(200)?, 0)?;
    worker.post(a, Op::send(&maker.list([&key], Access::empty())?), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), [[1; 100], [2; 100]].concat());
    Ok(())
}
