//! One request for many pages.

use crate::capability::Capability;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use fastrand::Rng;
use rdma_verbs::prelude::*;
use rdma_verbs::{PageList, Pages};
use std::sync::Arc;

const PAGE: usize = 96;

/// The numbers below `count`, in an order that the seed decides.
pub fn shuffled(seed: u64, count: usize) -> Vec<u32> {
    let mut indices: Vec<_> = (0..count as u32).collect();
    Rng::with_seed(seed).shuffle(&mut indices);
    indices
}

/// Zeroes, but for the pages `to`, which are the pages `from` of `bytes`.
pub fn moved(bytes: &[u8], page: usize, from: &[u32], to: &[u32]) -> Vec<u8> {
    let mut result = vec![0; bytes.len()];
    for (&from, &to) in from.iter().zip(to) {
        result[to as usize * page..][..page]
            .copy_from_slice(&bytes[from as usize * page..][..page]);
    }
    result
}

test!(pages_are_written_and_read_whatever_the_depth_of_the_queue, Rdma);
fn pages_are_written_and_read_whatever_the_depth_of_the_queue(env: &Env) -> Result {
    for depth in [1, 3, 16, 256] {
        let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).send_depth(depth))?;
        let bytes = pattern(depth.into(), 700 * PAGE);
        let source = region_of(&pd, &bytes, READ_WRITE)?;
        for count in [1, 2, 33, 64, env.size(600, 70)] {
            let (from, to) = (&shuffled(1, 700)[..count], &shuffled(2, 700)[..count]);
            let [written, read] =
                [(); 2].map(|()| pd.alloc_region(bytes.len(), READ_WRITE).unwrap());
            let shared: Arc<[u32]> = to.into();
            let write =
                Pages::write(&source, written.remote(), PAGE, from.to_vec(), shared.clone());
            worker.post_pages(a, write, 0)?;
            worker.post_pages(
                b,
                Pages::read(&read, source.remote(), PAGE, shared, from.to_vec()),
                1,
            )?;
            let done = worker.successes::<2>()?.map(|done| (done.kind(), done.len(), done.qp()));
            let len = count * PAGE;
            assert_eq!(done, [(OpKind::Write, len, Some(a)), (OpKind::Read, len, Some(b))]);
            for region in [written, read] {
                assert_same(&region.to_vec(..)?, &moved(&bytes, PAGE, from, to));
            }
            assert_eq!((worker.sends_outstanding(a), worker.sends_outstanding(b)), (0, 0));
        }
        worker.stays_quiet()?;
    }
    Ok(())
}

test!(strides_pick_a_part_of_each_page, Rdma);
fn strides_pick_a_part_of_each_page(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let bytes = pattern(1, 1000 * 40);
    let (source, far) =
        (region_of(&pd, &bytes, Access::empty())?, pd.alloc_region(8000, READ_WRITE)?);
    let from = PageList::from(100..800).stride(40);
    worker.post_pages(a, Pages::write(source.slice(5..)?, far.remote(), 8, from, 300..1000), 0)?;
    worker.successes::<1>()?;
    let picked = bytes.chunks(40).take(800).skip(100).flat_map(|page| &page[5..13]).copied();
    assert_same(&far.to_vec(..)?, &[vec![0; 2400], picked.collect()].concat());
    Ok(())
}

test!(a_whole_range_moves_as_pages_and_a_shorter_last_one, Rdma);
fn a_whole_range_moves_as_pages_and_a_shorter_last_one(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, reliable(env).send_depth(8))?;
    for len in [1, 1000, 1001, 20_000, 20_999] {
        let (bytes, far) = (pattern(2, len), pd.alloc_region(len, READ_WRITE)?);
        let (source, back) =
            (region_of(&pd, &bytes, Access::empty())?, pd.alloc_region(len, READ_WRITE)?);
        worker.post_pages(a, Pages::write_all(&source, far.remote(), 1000), 0)?;
        assert_eq!(worker.successes::<1>()?[0].len(), len);
        worker.post_pages(a, Pages::read_all(&back, far.remote(), 1000), 0)?;
        assert_eq!(worker.successes::<1>()?[0].len(), len);
        assert_same(&back.to_vec(..)?, &bytes);
        let short = Pages::write_all(&source, far.remote().slice(1..)?, 1000);
        refused(worker.post_pages(a, short, 0), ErrorKind::OutOfBounds, &["remote"]);
    }
    Ok(())
}

test!(an_immediate_value_comes_once_and_after_every_page, Rdma);
fn an_immediate_value_comes_once_and_after_every_page(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).send_depth(64))?;
    for count in [0, 1, 2, 64, 65, 200] {
        let bytes = pattern(count.into(), 200 * PAGE);
        let (source, far) =
            (region_of(&pd, &bytes, READ_WRITE)?, pd.alloc_region(bytes.len(), READ_WRITE)?);
        worker.recv(b, pd.alloc_buf(8)?, 0)?;
        let pages = Pages::write(&source, far.remote(), PAGE, 0..count, 0..count);
        worker.post_pages(a, pages.with_imm(count), 1)?;
        for _ in 0..2 {
            let done = worker.report()?;
            done.result()?;
            if done.tag() == 0 {
                assert_eq!((done.kind(), done.imm()), (OpKind::RecvWrite, Some(count)));
                assert_same(&far.to_vec(..count as usize * PAGE)?, &bytes[..count as usize * PAGE]);
            }
        }
    }
    worker.recv(b, pd.alloc_buf(8)?, 0)?;
    worker.stays_quiet()
}

test!(a_bad_request_is_refused_before_any_page_moves, Rdma);
fn a_bad_request_is_refused_before_any_page_moves(env: &Env) -> Result {
    use ErrorKind::*;
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let near = region_of(&pd, &pattern(1, 10 * PAGE), Access::empty())?;
    let target = pd.alloc_region(20 * PAGE, READ_WRITE)?;
    let foreign = worker.context().alloc_pd()?.alloc_region(PAGE, Access::empty())?;
    let (far, longest) = (target.remote(), worker.qp_caps(a)?.max_rdma_len as usize);
    let endless = RemoteRegion::new(0, usize::MAX, far.key())?;
    let wrapping = || PageList::from(vec![0, 2]).stride(1 << 63);
    let cases: [(Pages<'_>, ErrorKind, &str); 11] = [
        (
            Pages::write(&near, far, PAGE, vec![0, 10, 1], 0..3),
            OutOfBounds,
            "position 1 of the local",
        ),
        (
            Pages::write(&near, far, PAGE, 0..3, vec![0, 1, u32::MAX]),
            OutOfBounds,
            "2 of the remote",
        ),
        (Pages::write(&near, far, PAGE, 5..11, 0..6), OutOfBounds, "position 5 of the local"),
        (Pages::write(near.slice(1..)?, far, PAGE, 0..10, 0..10), OutOfBounds, "position 9"),
        (Pages::write(&near, far, PAGE, wrapping(), 0..2), OutOfBounds, "local"),
        (Pages::write(&near, endless, PAGE, 0..2, wrapping()), OutOfBounds, "remote"),
        (Pages::write(&near, far, PAGE, 0..2, 0..3), InvalidInput, "2 pages, and the remote one 3"),
        (Pages::write(&near, far, 0, 0..2, 0..2), InvalidInput, "at least one byte"),
        (Pages::write(&near, far, longest + 1, 0..1, 0..1), MessageTooLong, "exceed"),
        (Pages::read(&near, far, PAGE, 0..1, 0..1).with_imm(1), InvalidInput, "immediate"),
        (Pages::write(&foreign, far, PAGE, 0..1, 0..1), WrongDomain, "domain"),
    ];
    for (pages, kind, words) in cases {
        refused(worker.post_pages(a, pages, 0), kind, &[words]);
    }
    let read_only = read_only_region(&pd)?;
    let read = Pages::read(&read_only, far, 8, 0..1, 0..1);
    refused(worker.post_pages(a, read, 0), PermissionDenied, &["LOCAL_WRITE"]);
    worker.close_qp(b)?;
    refused(worker.post_pages(b, Pages::write_all(&near, far, PAGE), 0), UnknownId, &[]);
    worker.stays_quiet()?;
    assert_same(&target.to_vec(..)?, &[0; 20 * PAGE]);
    Ok(())
}

fn read_only_region(pd: &Pd) -> rdma_verbs::Result<Region> {
    let block = rdma_verbs::Block::pages(PAGE)?;
    // SAFETY: the block's fresh pages go with the region, and nothing else points into them.
    unsafe { Region::from_raw(pd, block.as_ptr(), PAGE, Access::empty(), block) }
}

test!(other_queue_pairs_go_on_while_pages_are_fed_through_a_small_cq, Rdma);
fn other_queue_pairs_go_on_while_pages_are_fed_through_a_small_cq(env: &Env) -> Result {
    let worker = worker_on(env, &env.open()?.alloc_pd()?, 16)?;
    let Pair { mut worker, pd, a, b } = Pair::within(worker, reliable(env).send_depth(256))?;
    let bytes = pattern(1, env.size(2000, 300) * 8);
    let (source, far) =
        (region_of(&pd, &bytes, READ_WRITE)?, pd.alloc_region(bytes.len(), READ_WRITE)?);
    let other = pd.alloc_region(8, READ_WRITE)?;
    let small = || Ok::<_, rdma_verbs::Error>(Op::write(source.slice(..8)?, other.remote()));
    worker.post_pages(a, Pages::write_all(&source, far.remote(), 8), 0)?;
    assert!(!worker.has_room(a));
    refused(worker.post(a, small()?, 9), ErrorKind::QueueFull, &[]);
    refused(
        worker.post_pages(a, Pages::write_all(&source, far.remote(), 8), 9),
        ErrorKind::QueueFull,
        &[],
    );
    worker.post(b, small()?, 1)?;
    assert_eq!(tags(&worker.successes::<2>()?), [0, 1]);
    assert_same(&far.to_vec(..)?, &bytes);
    // The entries that the pages had are free again.
    (0..16).try_for_each(|_| Ok::<_, rdma_verbs::Error>(worker.post(a, small()?, 2)?))?;
    worker.success_list(16).map(drop)
}

test!(pages_keep_their_place_among_other_requests, Rc, Rdma);
fn pages_keep_their_place_among_other_requests(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, Rc::new().send_depth(64))?;
    let (source, far) = (region_of(&pd, &[2; 400], READ_WRITE)?, pd.alloc_region(400, READ_WRITE)?);
    worker.post(a, Op::write(pd.buf_from(&[1; 400])?, far.remote()), 0)?;
    worker.post_pages(a, Pages::write_all(&source, far.remote(), 10), 1)?;
    worker.post(a, Op::write(pd.buf_from(&[3; 10])?, far.remote().slice(390..)?), 2)?;
    for tag in 0..3 {
        assert_eq!(worker.successes::<1>()?[0].tag(), tag);
    }
    assert_same(&far.to_vec(..)?, &[&[2; 390][..], &[3; 10]].concat());
    Ok(())
}

test!(a_page_that_the_peer_refuses_fails_the_request_once, Rdma);
fn a_page_that_the_peer_refuses_fails_the_request_once(env: &Env) -> Result {
    for bad in [0, 20, 31, 40, 299] {
        let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).send_depth(64))?;
        let (source, released) = watched_region(&pd, 300 * PAGE, Access::empty())?;
        let target = pd.alloc_region(300 * PAGE, READ_WRITE)?;
        let far = RemoteRegion::new(target.remote().address(), 1 << 30, target.remote().key())?;
        let mut to = shuffled(3, 300);
        to[bad] = 1 << 20;
        worker.post_pages(a, Pages::write(&source, far, PAGE, 0..300, to), 7)?;
        drop(source);
        assert!(!released.get());
        let [done] = worker.reports()?;
        assert_eq!((done.tag(), done.len()), (7, 0));
        assert_eq!(done.result().unwrap_err().status(), rdma_verbs::WcStatus::REM_ACCESS_ERR);
        assert!(released.get() && worker.sends_outstanding(a) == 0);
        worker.stays_quiet()?;
        [a, b].into_iter().try_for_each(|qp| worker.close_qp(qp))?;
    }
    Ok(())
}

test!(a_close_in_mid_transfer_reports_the_request_as_flushed, Rdma);
fn a_close_in_mid_transfer_reports_the_request_as_flushed(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, reliable(env).send_depth(16))?;
    let (source, released) = watched_region(&pd, 1000 * PAGE, Access::empty())?;
    let far = pd.alloc_region(source.len(), READ_WRITE)?;
    worker.post_pages(a, Pages::write_all(&source, far.remote(), PAGE), 7)?;
    drop(source);
    worker.close_qp(a)?;
    let [done] = worker.reports()?;
    assert!(done.tag() == 7 && done.result().unwrap_err().is_flushed() && released.get());
    worker.stays_quiet()
}

test!(pages_go_to_the_peer_that_they_name, Sim, Rdma);
fn pages_go_to_the_peer_that_they_name(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let (mut from, mut to) = (reliable(env), reliable(env));
    #[cfg(feature = "mlx5")]
    if env.has(Capability::Mlx5) {
        use rdma_verbs::mlx5::{Dci, Dct};
        let srq = far.create_srq(&SrqOptions::new(4))?;
        (from, to) = (on_port(env, Dci::new()), on_port(env, Dct::new(7).srq(srq)));
    }
    let (from, to) = (near.create_qp(from.send_depth(16))?, far.create_qp(to)?);
    let peer = near.add_peer(from, &far.endpoint(to)?)?;
    if env.has(Capability::Efa) {
        far.add_peer(to, &near.endpoint(from)?)?;
    }
    let (bytes, list) = (pattern(1, 100 * PAGE), shuffled(1, 100));
    let source = region_of(near.pd(), &bytes, Access::empty())?;
    let target = far.pd().alloc_region(bytes.len(), READ_WRITE)?;
    let pages = || Pages::write(&source, target.remote(), PAGE, 0..100, list.clone());
    refused(near.post_pages(from, pages(), 0), ErrorKind::NoDestination, &[]);
    near.post_pages(from, pages().to(peer), 0)?;
    // The pages that are not posted yet still reach it.
    near.remove_peer(peer)?;
    near.successes::<1>()?;
    assert_same(&target.to_vec(..)?, &moved(&bytes, PAGE, &Vec::from_iter(0..100), &list));
    refused(near.post_pages(from, pages().to(peer), 0), ErrorKind::UnknownId, &["peer"]);
    Ok(())
}
