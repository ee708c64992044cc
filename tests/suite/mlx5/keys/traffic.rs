//! Data through keys.

use super::{GIB, gpu, joined, pair_and_maker, regions};
use crate::fixture::*;
use crate::harness::{Env, Link, Result, peer, test};
use crate::worker::pages::{moved, shuffled};
use rdma_verbs::mlx5::{KeyMaker, Mlx5QpSpec, QpFlags, Strided};
use rdma_verbs::prelude::*;
use rdma_verbs::{Pages, WcStatus};
use std::os::unix::fs::FileExt;

/// No two parts meet where a packet, a page or a word ends.
const LENS: [usize; 3] = [70_001, 13, 90_005];

test!(another_process_reaches_three_regions_through_one_key_until_it_is_dropped, Mlx5);
fn another_process_reaches_three_regions_through_one_key_until_it_is_dropped(env: &Env) -> Result {
    let (mut peer, mut worker) = (env.peer(uses_a_key)?, worker(env)?);
    connect_over(&mut peer, &mut worker, reliable(env))?;
    let parts = regions(worker.pd(), LENS)?;
    let key = KeyMaker::new(worker.pd())?.list(&parts, READ_WRITE)?;
    let before = joined(&parts)?;

    assert_same(&peer.exchange(key.remote().to_bytes())?, &before);
    assert_same(&joined(&parts)?, &pattern(9, key.len()));
    drop(key);
    peer.exchange([])?;
    assert_same(&joined(&parts)?, &pattern(9, before.len()));
    peer.finish()
}

peer!(uses_a_key);
fn uses_a_key(env: &Env, link: &mut Link) -> Result {
    let mut worker = worker(env)?;
    let (pd, qp) = (worker.pd().clone(), connect_over(link, &mut worker, reliable(env))?);
    let far = RemoteRegion::from_bytes(&link.recv()?)?;
    assert_eq!((far.address(), far.len()), (0, LENS.iter().sum()));
    worker.post(qp, Op::read(pd.alloc_buf(far.len())?, far), 0)?;
    worker.post(qp, Op::write(pd.buf_from(&pattern(9, far.len()))?, far).fenced(), 1)?;
    link.exchange(worker.successes::<2>()?[0].data())?;

    worker.post(qp, Op::write(pd.alloc_buf(far.len())?, far), 2)?;
    assert_eq!(worker.report()?.result().map_err(|e| e.status()), Err(WcStatus::REM_ACCESS_ERR));
    link.send([])
}

test!(a_key_is_the_source_of_sends_and_writes_and_the_target_of_reads, Mlx5);
fn a_key_is_the_source_of_sends_and_writes_and_the_target_of_reads(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, b }, maker) = pair_and_maker(env)?;
    let [x, y, far] = regions(&pd, [500, 500, 600])?;
    // Parts may come in any order, and an empty one adds nothing.
    let key = maker.list([y.slice(400..)?, x.slice(..0)?, x.slice(3..)?], Access::LOCAL_WRITE)?;
    let bytes = || Ok::<_, rdma_verbs::Error>([y.to_vec(400..)?, x.to_vec(3..)?].concat());
    assert_eq!((key.len(), key.as_ptr(), key.access()), (597, None, Access::LOCAL_WRITE));

    worker.recv(b, pd.alloc_buf(1000)?, 0)?;
    worker.post(a, Op::send(key.slice(90..)?), 1)?;
    assert_same(worker.successes::<2>()?[0].data(), &bytes()?[90..]);
    worker.post(a, Op::write([key.slice(50..)?, key.slice(..50)?], far.remote()), 2)?;
    worker.successes::<1>()?;
    assert_same(&far.to_vec(..597)?, &[&bytes()?[50..], &bytes()?[..50]].concat());

    far.write(0, &pattern(7, 600))?;
    worker.post(a, Op::read(&key, far.remote()), 3)?;
    worker.successes::<1>()?;
    assert_same(&bytes()?, &pattern(7, 597));
    assert_eq!((x.to_vec(..3)?, y.to_vec(..400)?), (pattern(0, 3), pattern(1, 400)));
    Ok(())
}

// If a result came in the CQE, the CPU would copy it to an address near 0.
test!(small_reads_and_atomics_land_in_a_key_without_the_cpu, Mlx5, Atomics);
fn small_reads_and_atomics_land_in_a_key_without_the_cpu(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, .. }, maker) = pair_and_maker(env)?;
    let (parts, access) = (regions(&pd, [5, 27])?, READ_WRITE | Access::REMOTE_ATOMIC);
    let (key, far) =
        (maker.list(&parts, Access::LOCAL_WRITE)?, region_of(&pd, &pattern(7, 32), access)?);
    worker.post(a, Op::read(&key, far.remote()).signaled(), 0)?;
    worker.successes::<1>()?;
    assert_eq!(joined(&parts)?, pattern(7, 32));
    worker.post(a, Op::fetch_add(key.slice(..8)?, far.remote().slice(8..16)?, 1).signaled(), 1)?;
    worker.successes::<1>()?;
    assert_eq!(joined(&parts)?[..8], pattern(7, 32)[8..16]);
    Ok(())
}

test!(a_key_takes_receives_only_where_the_device_places_every_message, Mlx5);
fn a_key_takes_receives_only_where_the_device_places_every_message(env: &Env) -> Result {
    let (Pair { mut worker, pd, b: usual, .. }, maker) = pair_and_maker(env)?;
    let parts = regions(&pd, [3, 40, 500])?;
    let key = maker.list(&parts, Access::LOCAL_WRITE)?;
    refused(worker.recv_into(usual, &key, 0), ErrorKind::Unsupported, &["DISABLE_SCATTER_TO_CQE"]);

    let placing = on_port(env, Mlx5QpSpec::rc().flags(QpFlags::DISABLE_SCATTER_TO_CQE));
    let (a, b) = connect(&mut worker, reliable(env), placing)?;
    // The first fits in a CQE, and so does its receive.
    for (len, room) in [(8, 8), (32, 543), (543, 543)] {
        let mut expected = joined(&parts)?;
        expected[..len].copy_from_slice(&pattern(len as u64, len));
        worker.recv_into(b, key.slice(..room)?, 0)?;
        worker.post(a, Op::send(pd.buf_from(&expected[..len])?), 1)?;
        assert_eq!(worker.successes::<2>()?[0].len(), len);
        assert_same(&joined(&parts)?, &expected);
    }
    Ok(())
}

test!(a_peers_atomic_finds_its_word_through_a_key, Mlx5, Atomics);
fn a_peers_atomic_finds_its_word_through_a_key(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, .. }, maker) = pair_and_maker(env)?;
    let table = pd.alloc_region(256, Access::REMOTE_ATOMIC)?;
    let column = Strided::new(table.slice(16..)?, 8).skip(56);
    let key = maker.interleave([column], 4, Access::REMOTE_ATOMIC)?;
    worker.post(a, Op::fetch_add(pd.alloc_buf(8)?, key.remote().slice(24..)?, 5), 0)?;
    worker.successes::<1>()?;
    assert_eq!(table.load_u64(3 * 64 + 16)?, 5);
    Ok(())
}

test!(an_interleaved_key_takes_turns_and_leaves_the_gaps_alone, Mlx5);
fn an_interleaved_key_takes_turns_and_leaves_the_gaps_alone(env: &Env) -> Result {
    const ROUNDS: usize = 150;
    let (mut pair, maker) = pair_and_maker(env)?;
    // The last round ends with the last byte of each region.
    let [data, sums] = regions(&pair.pd, [ROUNDS * 512, 2 + (ROUNDS - 1) * 11 + 7])?;
    let parts = [Strided::new(&data, 512), Strided::new(sums.slice(2..)?, 7).skip(4)];
    let key = maker.interleave(parts, ROUNDS, READ_WRITE)?;
    let (bytes, mut expected) = (pattern(7, ROUNDS * 519), sums.to_vec(..)?);
    assert_eq!(key.len(), bytes.len());

    pair.poke(key.remote(), &bytes)?;
    for (round, both) in bytes.chunks(519).enumerate() {
        assert_same(&data.to_vec(round * 512..(round + 1) * 512)?, &both[..512]);
        expected[2 + round * 11..][..7].copy_from_slice(&both[512..]);
    }
    assert_same(&sums.to_vec(..)?, &expected);
    assert_eq!(pair.peek(key.remote().slice(515..3000)?)?.as_deref(), Some(&bytes[515..3000]));
    Ok(())
}

test!(pages_move_between_keys_across_the_ends_of_their_parts, Mlx5);
fn pages_move_between_keys_across_the_ends_of_their_parts(env: &Env) -> Result {
    const PAGE: usize = 96;
    let (Pair { mut worker, pd, a, .. }, maker) = pair_and_maker(env)?;
    let parts = regions(&pd, [1000, 7, 100 * PAGE - 1007])?;
    let (source, bytes) = (maker.list(&parts, READ_WRITE)?, joined(&parts)?);
    let (from, to) = (shuffled(1, 100), shuffled(2, 100));
    for is_read in [false, true] {
        let landed = [pd.alloc_region(4001, READ_WRITE)?, pd.alloc_region(5599, READ_WRITE)?];
        let target = maker.list(&landed, READ_WRITE)?;
        let pages = match is_read {
            true => Pages::read(&target, source.remote(), PAGE, to.clone(), from.clone()),
            false => Pages::write(&source, target.remote(), PAGE, from.clone(), to.clone()),
        };
        worker.post_pages(a, pages, 0)?;
        worker.successes::<1>()?;
        assert_same(&joined(&landed)?, &moved(&bytes, PAGE, &from, &to));
    }
    Ok(())
}

test!(keys_over_keys_join_more_parts_than_one_table_holds, Mlx5);
fn keys_over_keys_join_more_parts_than_one_table_holds(env: &Env) -> Result {
    let (mut pair, maker) = pair_and_maker(env)?;
    let ([region], most) = (regions(&pair.pd, [2000])?, maker.max_entries());
    let order = shuffled(1, 200);
    let parts = order.iter().map(|&n| region.slice(n as usize * 10..(n as usize + 1) * 10));
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    let groups = parts.chunks(most).map(|group| maker.list(group.iter().copied(), READ_WRITE));
    let all = maker.list(&groups.collect::<Result<Vec<_>, _>>()?, READ_WRITE)?;

    pair.poke(all.remote(), &pattern(7, 2000))?;
    assert_same(
        &region.to_vec(..)?,
        &moved(&pattern(7, 2000), 10, &Vec::from_iter(0..200), &order),
    );
    refused(
        maker.list([&region, &all], READ_WRITE),
        ErrorKind::Unsupported,
        &["part 1", "2 levels"],
    );
    Ok(())
}

test!(a_list_is_as_long_as_its_parts_from_2_gib_on, Mlx5, DmaBuf, !Memcheck);
fn a_list_is_as_long_as_its_parts_from_2_gib_on(env: &Env) -> Result {
    let (mut pair, maker) = pair_and_maker(env)?;
    let ((file, memory), mut found) = (gpu(&pair.pd, 5 * GIB + 8)?, [0; 8]);
    for gib in 2..=5 {
        let key = maker.list([memory.slice(8..8 + gib * GIB)?], READ_WRITE)?;
        // Across the end of the first entry, if there is a second, and at the end of the key.
        for at in [(2 * GIB - 4).min(key.len() - 8), key.len() - 8] {
            pair.poke(key.remote().slice(at..)?, &pattern(gib as u64, 8))?;
            file.read_exact_at(&mut found, 8 + at as u64)?;
            assert_eq!(found, *pattern(gib as u64, 8));
        }
        let beyond = RemoteRegion::new(key.len() as u64, 1, key.remote().key())?;
        assert_eq!(pair.peek(beyond)?, None);
    }
    Ok(())
}

test!(the_longest_strides_reach_beyond_4_gib, Mlx5, DmaBuf, !Memcheck);
fn the_longest_strides_reach_beyond_4_gib(env: &Env) -> Result {
    const ROUNDS: usize = 70_000;
    let (mut pair, maker) = pair_and_maker(env)?;
    let ((file, memory), mut found) = (gpu(&pair.pd, ROUNDS * 65_535)?, [0; 4]);
    let parts = [Strided::new(&memory, 65_535), Strided::new(&memory, 4).skip(65_531)];
    let key = maker.interleave(parts, ROUNDS, READ_WRITE)?;
    pair.poke(key.remote().slice(ROUNDS * 65_539 - 8..)?, b"lastlane")?;
    for (at, bytes) in [(ROUNDS * 65_535 - 4, b"last"), ((ROUNDS - 1) * 65_535, b"lane")] {
        file.read_exact_at(&mut found, at as u64)?;
        assert_eq!(&found, bytes);
    }
    Ok(())
}

test!(threads_make_many_keys_on_one_queue_pair, Mlx5);
fn threads_make_many_keys_on_one_queue_pair(env: &Env) -> Result {
    let (mut pair, maker) = pair_and_maker(env)?;
    let [region] = regions(&pair.pd, [64])?;
    // Tables of every size go round the ring, and over its end.
    let make = |n: usize| maker.list(vec![region.slice(n..=n)?; n], READ_WRITE);
    let share = |first| (first..=maker.max_entries()).step_by(4).map(make).collect::<Vec<_>>();
    let shares = std::thread::scope(|scope| {
        [1, 2, 3, 4].map(|first| scope.spawn(move || share(first))).map(|t| t.join().unwrap())
    });
    maker.close()?;
    for key in shares.into_iter().flatten() {
        let key = key?;
        assert_eq!(pair.peek(key.remote())?, Some(vec![pattern(0, 64)[key.len()]; key.len()]));
    }
    Ok(())
}

test!(a_parent_domain_shares_its_keys_and_keeps_its_thread_domain, Mlx5, ThreadDomains);
fn a_parent_domain_shares_its_keys_and_keeps_its_thread_domain(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let parent = ParentDomain::builder(&pd).thread_domain(pd.context().alloc_td()?).build()?;
    let mut pair = Pair::within(worker_on(env, &parent, 64)?, reliable(env))?;
    let parts =
        [region_of(&pd, b"plain ", READ_WRITE)?, region_of(parent.as_pd(), b"parent", READ_WRITE)?];
    let key = KeyMaker::new(&parent)?.list(&parts, READ_WRITE)?;
    assert_eq!(pair.peek(key.remote())?.as_deref(), Some(&b"plain parent"[..]));
    Ok(())
}
