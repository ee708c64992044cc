//! Split and frozen buffers, and owned slices.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Bufs, OwnedSlice, Pages};

test!(a_split_divides_capacity_and_length_and_the_pool_gets_the_whole_back, Reliable);
fn a_split_divides_capacity_and_length_and_the_pool_gets_the_whole_back(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let pool = pd.alloc_pool(1, 100)?;
    let mut first = pool.get().unwrap();
    first.set(&pattern(1, 50))?;
    refused(first.split_off(101), ErrorKind::OutOfBounds, &["101", "100"]);
    let mut second = first.split_off(30)?;
    let (third, last) = (second.split_off(40)?, first.split_off(30)?);
    let sizes = [&first, &second, &third, &last].map(|buf| (buf.len(), buf.capacity()));
    assert_eq!(sizes, [(30, 30), (20, 40), (0, 30), (0, 0)]);
    assert_eq!([&first[..], &second[..]].concat(), pattern(1, 50));
    refused(first.set_len(31), ErrorKind::OutOfBounds, &[]);

    for part in [first, third, last, second] {
        assert_eq!(pool.available(), 0);
        drop(part);
    }
    assert_eq!(pool.get().map(|buf| (buf.len(), buf.capacity())), Some((100, 100)));

    let part = pd.alloc_buf(64)?.split_off(1)?.freeze();
    assert_eq!(pd.release_idle_pools()?, 0);
    drop(part);
    assert!(pd.release_idle_pools()? > 0);
    Ok(())
}

test!(a_receive_into_a_part_leaves_its_neighbours_alone, Reliable);
fn a_receive_into_a_part_leaves_its_neighbours_alone(env: &Env) -> Result {
    // A short message takes the CPU's copy on mlx5, and one that is too long must stop at the part's end.
    for (room, sent) in [(1, 1), (7, 5), (31, 31), (70, 64), (10, 30)] {
        let Pair { mut worker, pd, a, b } = Pair::of(env, hasty(env).recv_sge(2))?;
        let mut before = pd.buf_from(&[0xaa; 200])?;
        let mut part = before.split_off(3)?;
        let after = part.split_off(room)?;
        worker.recv(b, Bufs::from(part), 0)?;
        worker.post(a, Op::send(pd.buf_from(&pattern(2, sent))?), 1)?;
        if sent <= room {
            assert_eq!(worker.successes::<2>()?[0].data(), pattern(2, sent));
        } else {
            assert!(!worker.report()?.is_ok());
        }
        assert!(before.iter().chain(&*after).all(|&byte| byte == 0xaa), "{sent} in {room}");
    }
    Ok(())
}

test!(a_frozen_buffer_is_an_owner_for_bytes_and_stays_in_its_domain, Reliable);
fn a_frozen_buffer_is_an_owner_for_bytes_and_stays_in_its_domain(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let pool = pd.alloc_pool(1, 64)?;
    let mut buf = pool.get().unwrap();
    buf.set(b"0123456789")?;
    let frozen = buf.freeze();
    refused(frozen.slice(..11), ErrorKind::OutOfBounds, &["0..10"]);
    let bytes = bytes::Bytes::from_owner(frozen.slice(2..)?.slice(1..5)?).slice(1..);
    for len in [0, 10] {
        worker.recv(b, pd.alloc_buf(64)?, 0)?;
        worker.post(a, Op::send(frozen.slice(..len)?), 1)?;
        assert_eq!(worker.successes::<2>()?[0].data(), &frozen[..len]);
    }
    drop(frozen);
    assert_eq!((&bytes[..], pool.available()), (&b"456"[..], 0));
    std::thread::spawn(|| drop(bytes)).join().unwrap();
    assert_eq!(pool.available(), 1);

    let foreign = pd.context().alloc_pd()?.alloc_buf(8)?.freeze();
    refused(worker.post(a, Op::send(&foreign), 2), ErrorKind::WrongDomain, &[]);
    Ok(())
}

test!(an_owned_slice_is_a_source_a_sink_and_the_memory_of_pages, Rdma);
fn an_owned_slice_is_a_source_a_sink_and_the_memory_of_pages(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let (bytes, far) = (pattern(3, 256), pd.alloc_region(256, READ_WRITE)?);
    let near = OwnedSlice::from(region_of(&pd, &bytes, READ_WRITE)?);
    let part = near.slice(64..)?.slice(32..96)?;
    assert_eq!((part.range(), part.remote()), (96..160, near.remote().slice(96..160)?));
    refused(part.slice(..65), ErrorKind::OutOfBounds, &["0..64"]);

    worker.post(a, Op::write(&part, far.remote()), 0)?;
    worker.post_pages(a, Pages::write(&part, far.remote(), 32, vec![1, 0], 2..4), 1)?;
    worker.successes::<2>()?;
    assert_eq!(far.to_vec(..128)?, [&bytes[96..160], &bytes[128..160], &bytes[96..128]].concat());

    worker.post(a, Op::read(near.slice(..8)?, far.remote()), 2)?;
    worker.post(a, Op::read(&OwnedSlice::from(near.as_slice().slice(8..16)?), far.remote()), 3)?;
    worker.successes::<2>()?;
    assert_eq!(part.region().to_vec(..16)?, bytes[96..104].repeat(2));

    let read_only = near.region().register_on(&pd, Access::empty())?.owned_slice(..8)?;
    assert!(worker.post(a, Op::read(read_only, far.remote()), 4).is_err());
    Ok(())
}
