//! What is refused, and why.

use super::{GIB, gpu, pair_and_maker, regions};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::mlx5::{KeyMaker, Strided};
use rdma_verbs::prelude::*;

test!(a_key_gives_no_right_that_a_region_lacks_and_none_unasked, Mlx5);
fn a_key_gives_no_right_that_a_region_lacks_and_none_unasked(env: &Env) -> Result {
    let (mut pair, maker) = pair_and_maker(env)?;
    let all = pair.pd.alloc_region(64, READ_WRITE | Access::REMOTE_ATOMIC)?;
    let local = maker.list([&all], Access::empty())?;
    for right in
        [Access::LOCAL_WRITE, Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC]
    {
        let words = ["part 1", &right.to_string()];
        refused(maker.list([&all, &local], right), ErrorKind::PermissionDenied, &words);
        let parts = [Strided::new(&all, 8), Strided::new(&local, 8)];
        refused(maker.interleave(parts, 1, right), ErrorKind::PermissionDenied, &words);
    }
    let private = pair.pd.alloc_region(64, Access::empty())?;
    refused(maker.list([&private], READ_WRITE), ErrorKind::PermissionDenied, &["part 0"]);
    refused(maker.list([&all], Access::RELAXED_ORDERING), ErrorKind::InvalidInput, &["RELAXED"]);

    assert_eq!(pair.peek(local.remote())?, None);
    refused(
        pair.worker.post(pair.a, Op::read(&local, all.remote()), 0),
        ErrorKind::PermissionDenied,
        &[],
    );
    refused(local.to_vec(..), ErrorKind::Unsupported, &["indirect key"]);
    Ok(())
}

test!(a_key_has_no_registration_and_holds_those_below_it, Mlx5);
fn a_key_has_no_registration_and_holds_those_below_it(env: &Env) -> Result {
    let (mut pair, maker) = pair_and_maker(env)?;
    let (pd, queue) = (pair.pd.clone(), rdma_verbs::ReleaseQueue::new());
    let (lent, [tied]) = (Region::from_vec(&pd, vec![0; 4], READ_WRITE)?, regions(&pd, [4])?);
    tied.release_on(&queue)?;
    let key = maker.list([&lent, &tied], READ_WRITE)?;
    refused(key.register_on(&pd, READ_WRITE), ErrorKind::Unsupported, &["indirect key"]);
    refused(key.release_on(&queue), ErrorKind::Unsupported, &["indirect key"]);
    refused(key.clone().into_vec(), ErrorKind::InvalidInput, &[]);
    refused(key.clone().try_close(), ErrorKind::Busy, &[]);
    assert!(key.as_raw().is_null());

    let busy = lent.into_vec().unwrap_err();
    drop(tied);
    assert_eq!((busy.kind(), queue.drain()?), (ErrorKind::Busy, 0));
    let far = key.remote();
    pair.poke(far, b"lenttied")?;
    key.try_close()?;
    assert_eq!((pair.peek(far)?, queue.drain()?), (None, 1));
    assert_eq!(busy.into_region().unwrap().into_vec()?, b"lent");
    Ok(())
}

test!(on_demand_paging_and_keys_do_not_mix, Mlx5, OnDemandPaging);
fn on_demand_paging_and_keys_do_not_mix(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (maker, paged) = (KeyMaker::new(&pd)?, pd.alloc_region(8, Access::ON_DEMAND)?);
    refused(maker.list([&paged], Access::empty()), ErrorKind::Unsupported, &["paged on demand"]);
    let key = maker.list(&regions(&pd, [8])?, READ_WRITE)?;
    refused(
        key.prefetch(.., rdma_verbs::Prefetch::Read),
        ErrorKind::Unsupported,
        &["indirect key"],
    );
    Ok(())
}

test!(a_key_stays_within_one_domain, Mlx5);
fn a_key_stays_within_one_domain(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, .. }, maker) = pair_and_maker(env)?;
    let other = pd.context().alloc_pd()?;
    let ([own], [foreign]) = (regions(&pd, [8])?, regions(&other, [8])?);
    refused(maker.list([&own, &foreign], READ_WRITE), ErrorKind::WrongDomain, &["part 1"]);
    let key = KeyMaker::new(&other)?.list([&foreign], READ_WRITE)?;
    refused(worker.post(a, Op::send(&key), 0), ErrorKind::WrongDomain, &[]);
    Ok(())
}

test!(a_bad_layout_is_refused_before_the_device_hears_of_it, Mlx5, Sim, !Memcheck);
fn a_bad_layout_is_refused_before_the_device_hears_of_it(env: &Env) -> Result {
    use ErrorKind::{InvalidInput, OutOfBounds, TooManySges};
    let (pd, atomic) = (env.open()?.alloc_pd()?, Access::REMOTE_ATOMIC);
    let (maker, small, (_file, huge)) =
        (KeyMaker::new(&pd)?, pd.alloc_region(64, atomic)?, gpu(&pd, 3 * GIB)?);
    let strided = |count, skip| Strided::new(&huge, count).skip(skip);
    let one = |part, rounds, access| maker.interleave([part], rounds, access);
    assert_eq!(maker.max_entries(), 52);
    assert_eq!(maker.list([&huge; 26], READ_WRITE)?.len(), 78 * GIB);
    assert_eq!(maker.interleave([strided(1, 0); 51], 2, READ_WRITE)?.len(), 102);
    let commands = env.sim().commands();

    refused(maker.list(std::iter::repeat(&small), atomic), TooManySges, &["part 52", "52 entries"]);
    refused(maker.list([&huge; 27], READ_WRITE), TooManySges, &["part 26", "2 GiB"]);
    refused(
        maker.interleave(std::iter::repeat(strided(1, 0)), 1, READ_WRITE),
        TooManySges,
        &["51"],
    );
    refused(maker.list([small.slice(8..8)?], atomic), InvalidInput, &["0 bytes"]);
    refused(maker.interleave([], 1, atomic), InvalidInput, &["0 bytes"]);
    for (count, skip) in
        [(0, 1), (65_536, 0), (1, 65_535), (8, 65_536), (1 << 32 | 8, 0), (2, usize::MAX)]
    {
        refused(one(strided(count, skip), 1, READ_WRITE), InvalidInput, &["part 0", "65535"]);
    }
    for rounds in [0, 1 << 32 | 1, usize::MAX] {
        refused(one(strided(1, 0), rounds, READ_WRITE), InvalidInput, &["rounds"]);
    }
    refused(one(Strided::new(&small, 5).skip(5), 7, Access::empty()), OutOfBounds, &["65 bytes"]);
    refused(one(strided(65_535, 0), u32::MAX as usize, READ_WRITE), OutOfBounds, &["part 0"]);
    for split in [small.slice(4..12)?, small.slice(..12)?] {
        refused(maker.list([split, small.slice(..)?], atomic), InvalidInput, &["REMOTE_ATOMIC"]);
    }
    refused(one(Strided::new(&small, 8).skip(4), 2, atomic), InvalidInput, &["REMOTE_ATOMIC"]);
    assert_eq!(env.sim().commands(), commands);
    Ok(())
}

test!(a_device_with_short_wqes_has_shorter_tables, Mlx5, Sim);
fn a_device_with_short_wqes_has_shorter_tables(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    env.sim().fail_next("create_qp", libc::EINVAL);
    let (maker, [region]) = (KeyMaker::new(&pd)?, regions(&pd, [1])?);
    assert_eq!(maker.list([&region; 20], READ_WRITE)?.len(), maker.max_entries());
    refused(maker.list([&region; 21], READ_WRITE), ErrorKind::TooManySges, &["20 entries"]);
    Ok(())
}

test!(only_a_new_maker_needs_an_active_port, Mlx5, Sim);
fn only_a_new_maker_needs_an_active_port(env: &Env) -> Result {
    let (mut pair, maker) = pair_and_maker(env)?;
    env.sim().set_port_up(1, false);
    refused(KeyMaker::new(&pair.pd), ErrorKind::Unreachable, &["indirect keys"]);
    let key = maker.list(&regions(&pair.pd, [8])?, READ_WRITE)?;
    env.sim().set_port_up(1, true);
    assert_eq!(pair.peek(key.remote())?, Some(pattern(0, 8)));
    Ok(())
}

test!(a_context_without_devx_has_no_keys, Mlx5, Sim);
fn a_context_without_devx_has_no_keys(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.devx(false))?;
    refused(
        KeyMaker::new(&Context::open(nic.name())?.alloc_pd()?),
        ErrorKind::Unsupported,
        &["DEVX"],
    );
    assert_eq!(nic.live_objects(), []);
    Ok(())
}

test!(another_vendors_device_has_no_keys, !Mlx5, Ud);
fn another_vendors_device_has_no_keys(env: &Env) -> Result {
    refused(KeyMaker::new(&env.open()?.alloc_pd()?), ErrorKind::Unsupported, &["not an mlx5"]);
    Ok(())
}

test!(a_context_that_was_refused_devx_is_told_so, Mlx5, Sim);
fn a_context_that_was_refused_devx_is_told_so(env: &Env) -> Result {
    // libmlx5 then opens it without.
    env.sim().fail_next("get_context", libc::EPERM);
    let maker = KeyMaker::new(&env.open()?.alloc_pd()?);
    let error = refused(maker, ErrorKind::Unsupported, &["not granted", "OpenFlags::DEVX"]);
    assert!(!error.to_string().contains("takes this opcode"), "{error}");
    Ok(())
}
