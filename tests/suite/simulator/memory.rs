//! Keys, memory that goes away, and the locked-memory limit.

use crate::fixture::{Pair, READ_WRITE, Reports, assert_same, page_size, pattern, region_of};
use crate::harness::{Env, Result, test};
use rdma_verbs::Qp;
use rdma_verbs::prelude::*;
use std::collections::HashSet;

test!(no_two_devices_issue_the_same_key, Sim, Reliable);
fn no_two_devices_issue_the_same_key(env: &Env) -> Result {
    let nics: Vec<_> = (0..4).map(|_| env.another_sim(|nic| nic)).collect::<Result<_>>()?;
    let mut keys = HashSet::new();
    for nic in &nics {
        let pd = Context::open(nic.name())?.alloc_pd()?;
        for _ in 0..env.size(200, 10) {
            assert!(keys.insert(pd.alloc_region(1, Access::LOCAL_WRITE)?.slice(..)?.sge()?.lkey()));
        }
    }
    Ok(())
}

test!(a_seed_decides_the_keys, Sim, Reliable);
fn a_seed_decides_the_keys(env: &Env) -> Result {
    let first_key = |seed| -> Result<u32> {
        let nic = env.another_sim(|nic| nic.seed(seed))?;
        Ok(Context::open(nic.name())?
            .alloc_pd()?
            .alloc_region(1, Access::LOCAL_WRITE)?
            .slice(..)?
            .sge()?
            .lkey())
    };
    assert_eq!(first_key(7)?, first_key(7)?);
    assert_ne!(first_key(7)?, first_key(8)?);
    Ok(())
}

/// A region of three pages of 0xff, with the size of a page, and what takes its middle page away.
fn three_pages(pd: &Pd, access: Access) -> Result<(Region, usize, impl Fn() + use<>)> {
    // SAFETY: the mapping is new, and never reused. The tests break the region's contract on purpose,
    // and touch only the pages that are left.
    unsafe {
        let page = page_size();
        let (rights, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let start = libc::mmap(std::ptr::null_mut(), 3 * page, rights, flags, -1, 0).cast::<u8>();
        start.write_bytes(0xff, 3 * page);
        let unmap = move || assert_eq!(libc::munmap(start.add(page).cast(), page), 0);
        Ok((Region::from_raw(pd, start, 3 * page, access, ())?, page, unmap))
    }
}

test!(transfers_pass_over_a_page_that_was_unmapped, Sim, Rdma);
fn transfers_pass_over_a_page_that_was_unmapped(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let (holed, page, unmap) = three_pages(&pd, READ_WRITE)?;
    let data = pattern(1, 3 * page);
    let (source, sink) = (region_of(&pd, &data, READ_WRITE)?, region_of(&pd, &data, READ_WRITE)?);
    unmap();
    let expected = [&data[..page], &vec![0; page], &data[2 * page..]].concat();

    // Into the hole and out of it, first as the responder's memory and then as the requester's.
    for round in 0..2 {
        let (into, out) = match round {
            0 => (Op::write(&source, holed.remote()), Op::read(&sink, holed.remote())),
            _ => (Op::read(&holed, source.remote()), Op::write(&holed, sink.remote())),
        };
        for op in [into, out] {
            worker.post(a, op, 0)?;
            worker.successes::<1>()?;
        }
        assert_same(&sink.to_vec(..)?, &expected);
        sink.write(0, &vec![1; 3 * page])?;
        holed.write(0, &vec![1; page])?;
    }
    Ok(())
}

test!(rings_count_against_the_limit_only_on_a_strict_device, Sim, Mlx5);
fn rings_count_against_the_limit_only_on_a_strict_device(_: &Env) -> Result {
    let page = page_size() as u32;
    // A CQE has 64 bytes, so this ring has 32 pages, and a second does not fit beside it.
    let (limit, entries) = (u64::from(page) * 48, page / 2 - 1);
    let usual: verbs_sim::Builder = format!("mlx5:memlock={limit}").parse()?;
    let nic = usual.build()?;
    let ctx = Context::open(nic.name())?;
    let _both = [ctx.create_cq(entries)?, ctx.create_cq(entries)?];

    let nic = usual.strict().build()?;
    let ctx = Context::open(nic.name())?;
    let (pd, first) = (ctx.alloc_pd()?, ctx.create_cq(entries)?);
    let errno = |result: rdma_verbs::Result<()>| result.unwrap_err().errno();
    assert_eq!(errno(ctx.create_cq(entries).map(drop)), Some(libc::ENOMEM));
    // With 64 KiB pages these are the deepest that the device takes, and still too large.
    let (receives, sends) = ((entries * 2).min(32767), entries.min(8192));
    assert_eq!(errno(pd.create_srq(&SrqOptions::new(receives)).map(drop)), Some(libc::ENOMEM));
    let deep = Qp::builder(&pd, Rc::new().send_depth(sends), &first).build();
    assert_eq!(errno(deep.map(drop)), Some(libc::ENOMEM));
    let large = || pd.alloc_region(32 * page as usize, Access::LOCAL_WRITE);
    assert_eq!(errno(large().map(drop)), Some(libc::ENOMEM));

    // Nothing stays charged, not even the page of doorbell records.
    first.close()?;
    Ok(pd.alloc_region(limit as usize, Access::LOCAL_WRITE)?.close()?)
}
