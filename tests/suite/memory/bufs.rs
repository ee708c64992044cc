//! Buffers and their pools.

use super::{dirty_block, unmappable};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::Bufs;
use rdma_verbs::prelude::*;
use std::io::Write;

test!(a_new_buffer_is_zeroed_whatever_its_last_user_left);
fn a_new_buffer_is_zeroed_whatever_its_last_user_left(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    for len in [0, 1, 63, 64, 65, 4096, 65_535, 65_536, 65_537, 300_000].repeat(2) {
        let mut buf = pd.alloc_buf(len)?;
        assert_eq!((buf.capacity(), buf.as_ptr().addr() % 64), (len, 0));
        assert_same(&buf, &vec![0; len]);
        buf.fill(0xff);
    }
    Ok(())
}

test!(buffers_never_overlap_as_the_domains_pools_grow);
fn buffers_never_overlap_as_the_domains_pools_grow(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let message = |seed| pattern(seed, 1000 + seed as usize % 50);
    let bufs = (0..env.size(600, 150))
        .map(|seed| pd.buf_from(&message(seed)))
        .collect::<Result<Vec<_>, _>>()?;
    (0..).zip(&bufs).for_each(|(seed, buf)| assert_same(buf, &message(seed)));
    Ok(())
}

test!(a_buffers_length_moves_within_its_capacity);
fn a_buffers_length_moves_within_its_capacity(env: &Env) -> Result {
    let mut buf = env.open()?.alloc_pd()?.buf_from(b"12345678")?;
    buf.set(b"abc")?;
    assert_eq!((buf.as_ref(), buf.sge().len(), buf.capacity()), (&b"abc"[..], 3, 8));
    assert_eq!(buf.sge().address(), buf.as_mut().as_ptr().addr() as u64);
    for len in [9, 1 << 32, usize::MAX] {
        refused(buf.set_len(len), ErrorKind::OutOfBounds, &[&len.to_string(), "8"]);
    }
    refused(buf.set(b"123456789"), ErrorKind::OutOfBounds, &[]);
    buf.set_len(5)?;
    assert_eq!(*buf, *b"abc45");

    buf.clear();
    write!(buf, "{}", 123_456)?;
    assert_eq!(buf.write_all(b"789").unwrap_err().kind(), std::io::ErrorKind::WriteZero);
    buf.flush()?;
    assert_eq!(*buf, *b"12345678");
    Ok(())
}

test!(a_pool_lends_each_buffer_once_and_takes_it_back);
fn a_pool_lends_each_buffer_once_and_takes_it_back(env: &Env) -> Result {
    let pool = env.open()?.alloc_pd()?.alloc_pool(5, 100)?;
    assert_eq!((pool.count(), pool.available(), pool.buf_size()), (5, 5, 100));
    let mut out: Vec<_> = std::iter::from_fn(|| pool.clone().get()).collect();
    assert_eq!((out.len(), pool.available()), (5, 0));
    (0..).zip(&mut out).for_each(|(seed, buf)| buf.copy_from_slice(&pattern(seed, 100)));
    (0..).zip(&out).for_each(|(seed, buf)| assert_same(buf, &pattern(seed, 100)));

    out.pop().unwrap().clear();
    assert_eq!(pool.get().map(|buf| buf.len()), Some(100));
    drop(out);
    Ok(pool.close()?)
}

test!(a_pool_cut_from_a_block_is_aligned_zeroed_and_kept_by_its_buffers);
fn a_pool_cut_from_a_block_is_aligned_zeroed_and_kept_by_its_buffers(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (block, released) = dirty_block(1, 63 + 3 * 128 + 127)?;
    let pool = BufPool::from_block(&pd, block, 100)?;
    let bufs: Vec<_> = std::iter::from_fn(|| pool.get()).collect();
    refused(pool.close(), ErrorKind::Busy, &["pool"]);
    drop(pd);

    assert_eq!((bufs.len(), released.get()), (3, false));
    assert!(bufs.iter().all(|buf| buf.as_ptr().addr() % 64 == 0 && **buf == [0; 100]));
    drop(bufs);
    assert!(released.get());
    Ok(())
}

test!(impossible_sizes_are_refused);
fn impossible_sizes_are_refused(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    for len in [1 << 32, usize::MAX] {
        refused(pd.alloc_buf(len), ErrorKind::MessageTooLong, &["4 GiB", "Region"]);
        refused(pd.alloc_pool(1, len), ErrorKind::MessageTooLong, &["4 GiB"]);
    }
    refused(pd.alloc_pool(0, 64), ErrorKind::InvalidInput, &["0 buffers"]);
    refused(pd.alloc_pool(usize::MAX / 2, 64), ErrorKind::InvalidInput, &[]);
    refused(pd.alloc_pool(1 << 50, 64), unmappable(env), &["mmap"]);
    let (block, released) = dirty_block(1, 100)?;
    refused(BufPool::from_block(&pd, block, 64), ErrorKind::InvalidInput, &["100 bytes"]);
    assert!(released.get());
    Ok(())
}

test!(a_list_keeps_its_order_and_drops_without_recursion);
fn a_list_keeps_its_order_and_drops_without_recursion(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let mut list = Bufs::new();
    assert!(list.is_empty());
    for text in ["a", "b", "c"] {
        list.push(pd.buf_from(text.as_bytes())?);
    }
    let first = list.next().unwrap();
    list.push(first);
    assert_eq!(
        (list.is_empty(), list.iter().map(|buf| buf[0]).collect()),
        (false, b"bca".to_vec())
    );

    let pool = pd.alloc_pool(20_000, 1)?;
    let long: Bufs = std::iter::from_fn(|| pool.get()).collect();
    std::thread::Builder::new().stack_size(64 << 10).spawn(|| drop(long))?.join().unwrap();
    assert_eq!(pool.available(), 20_000);
    Ok(())
}

test!(threads_share_a_pool);
fn threads_share_a_pool(env: &Env) -> Result {
    let pool = &env.open()?.alloc_pd()?.alloc_pool(3, 64)?;
    std::thread::scope(|scope| {
        for mark in 1..=4 {
            scope.spawn(move || {
                for mut buf in (0..env.size(200, 20)).filter_map(|_| pool.get()) {
                    buf.fill(mark);
                    std::thread::yield_now();
                    assert_eq!(*buf, [mark; 64]);
                }
            });
        }
    });
    assert_eq!(pool.available(), 3);
    Ok(())
}

test!(pools_ask_for_relaxed_ordering_and_regions_only_if_told, Sim);
fn pools_ask_for_relaxed_ordering_and_regions_only_if_told(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let is_relaxed = |register: &dyn Fn() -> Option<rdma_verbs::Error>| {
        env.sim().fail_next("reg_mr", libc::EIO);
        register().expect("the registration fails").to_string().contains("RELAXED_ORDERING")
    };
    assert!(is_relaxed(&|| pd.alloc_buf(64).err()) && is_relaxed(&|| pd.alloc_pool(4, 64).err()));
    assert!(!is_relaxed(&|| pd.alloc_region(64, Access::REMOTE_WRITE).err()));
    Ok(())
}
