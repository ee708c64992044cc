//! RDMA writes and reads.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;

test!(a_write_changes_its_range_and_no_more, Rdma);
fn a_write_changes_its_range_and_no_more(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    for len in [0, 1, 64, 4097, 300_000] {
        let (bytes, target) = (pattern(1, len), pd.alloc_region(len + 20, Access::REMOTE_WRITE)?);
        worker.post(a, Op::write(pd.buf_from(&bytes)?, target.remote().slice(13..)?), 0)?;
        let [done] = worker.successes()?;
        assert_eq!((done.kind(), done.len(), done.qp()), (OpKind::Write, len, Some(a)));
        assert_same(&target.to_vec(..)?, &[&[0; 13], &bytes[..], &[0; 7]].concat());
    }
    worker.stays_quiet()
}

test!(a_read_fills_a_buffer, Rdma);
fn a_read_fills_a_buffer(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let bytes = pattern(2, 300_013);
    let source = region_of(&pd, &bytes, Access::REMOTE_READ)?;
    for len in [0, 1, 32, 33, 4097, 300_000] {
        worker.post(a, Op::read(pd.alloc_buf(len)?, source.remote().slice(13..)?), 0)?;
        let [done] = worker.successes()?;
        assert_eq!((done.kind(), done.len()), (OpKind::Read, len));
        assert_same(done.data(), &bytes[13..][..len]);
    }
    Ok(())
}

test!(many_requests_share_one_region, Rdma);
fn many_requests_share_one_region(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let bytes = pattern(3, 100 * 1000);
    let source = region_of(&pd, &bytes, Access::empty())?;
    let far = pd.alloc_region(bytes.len(), READ_WRITE)?;
    let back = pd.alloc_region(bytes.len(), Access::LOCAL_WRITE)?;
    let pieces = || (0..100).map(|index| index * 1000..(index + 1) * 1000);
    for piece in pieces() {
        worker.post(a, Op::write(source.slice(piece.clone())?, far.slice(piece)?.remote()), 0)?;
    }
    worker.success_list(100)?;
    for piece in pieces().rev() {
        worker.post(a, Op::read(back.slice(piece.clone())?, far.remote().slice(piece)?), 0)?;
    }
    worker.success_list(100)?;
    assert_same(&back.to_vec(..)?, &bytes);
    Ok(())
}

test!(a_write_with_an_immediate_uses_a_receive_but_not_its_buffer, Rdma);
fn a_write_with_an_immediate_uses_a_receive_but_not_its_buffer(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let target = pd.alloc_region(100_000, Access::REMOTE_WRITE)?;
    for len in [0, 16, 100_000] {
        worker.recv(b, pd.buf_from(b"untouched")?, 0)?;
        let write = Op::write(pd.buf_from(&pattern(4, len))?, target.remote());
        worker.post(a, write.with_imm(0xa1b2_c3d4), 1)?;
        let [notice, written] = worker.successes()?;
        assert_eq!((notice.kind(), written.kind()), (OpKind::RecvWrite, OpKind::Write));
        assert_eq!((notice.imm(), notice.len(), notice.data()), (Some(0xa1b2_c3d4), len, &[][..]));
        assert_same(&target.to_vec(..len)?, &pattern(4, len));
        let mut buf = notice.into_buf().expect("the receive had a buffer");
        buf.set_len(9)?;
        assert_eq!(&*buf, b"untouched");
    }
    Ok(())
}

test!(an_inline_write_lands_or_is_refused_as_the_caps_say, Rdma);
fn an_inline_write_lands_or_is_refused_as_the_caps_say(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let target = pd.alloc_region(6, Access::REMOTE_WRITE)?;
    let posted = worker.post(a, Op::write_inline(b"inline", target.remote()), 0);
    if worker.qp_caps(a)?.inline_write {
        posted?;
        worker.successes::<1>()?;
        assert_eq!(target.to_vec(..)?, b"inline");
    } else {
        refused(posted, ErrorKind::Unsupported, &["inline writes"]);
    }
    Ok(())
}

test!(a_write_gathers_and_a_read_scatters, Rc);
fn a_write_gathers_and_a_read_scatters(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, Rc::new())?;
    let bytes = pattern(5, 9000);
    let (near, far) =
        (region_of(&pd, &bytes, Access::empty())?, pd.alloc_region(9000, READ_WRITE)?);
    let pieces = (near.slice(..5)?, pd.buf_from(&bytes[5..5000])?, near.slice(5000..)?);
    worker.post(a, Op::write(pieces, far.remote()), 0)?;
    worker.successes::<1>()?;
    assert_same(&far.to_vec(..)?, &bytes);

    let middle = pd.alloc_region(8000, Access::LOCAL_WRITE)?;
    worker.post(a, Op::read((pd.alloc_buf(3)?, &middle, pd.alloc_buf(997)?), far.remote()), 1)?;
    let [done] = worker.successes()?;
    let ends: Vec<_> = done.into_bufs().collect();
    assert_same(&[&ends[0], &middle.to_vec(..)?[..], &ends[1]].concat(), &bytes);
    Ok(())
}

test!(a_send_arrives_after_the_writes_before_it, Rc);
fn a_send_arrives_after_the_writes_before_it(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, on_port(env, Rc::new()))?;
    let target = far.pd().alloc_region(1 << 20, Access::REMOTE_WRITE)?;
    far.recv(b, far.pd().alloc_buf(1)?, 0)?;
    near.post(a, Op::write(near.pd().buf_from(&pattern(6, 1 << 20))?, target.remote()), 0)?;
    near.post(a, Op::send_inline(&[]), 1)?;
    near.flush();
    far.successes::<1>()?;
    assert_same(&target.to_vec(..)?, &pattern(6, 1 << 20));
    Ok(())
}

test!(a_fenced_send_carries_what_the_read_before_it_brought, Rc);
fn a_fenced_send_carries_what_the_read_before_it_brought(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Rc::new())?;
    let source = region_of(&pd, &pattern(7, 50_000), Access::REMOTE_READ)?;
    let relay = pd.alloc_region(50_000, Access::LOCAL_WRITE)?;
    worker.recv(b, pd.alloc_buf(50_000)?, 0)?;
    worker.post(a, Op::read(&relay, source.remote()), 1)?;
    worker.post(a, Op::send(&relay).fenced(), 2)?;
    let [received, ..] = worker.successes::<3>()?;
    assert_same(received.data(), &pattern(7, 50_000));
    Ok(())
}

test!(a_read_or_write_of_nothing_succeeds_in_every_form, Rdma);
fn a_read_or_write_of_nothing_succeeds_in_every_form(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let (near, far) = (pd.alloc_region(8, READ_WRITE)?, pd.alloc_region(8, READ_WRITE)?);
    let (far, nothing) = (far.remote(), near.slice(8..)?);
    worker.recv(b, pd.alloc_buf(8)?, 9)?;
    worker.post(a, Op::write_inline(b"", far), 0)?;
    worker.post(a, Op::write(rdma_verbs::Bufs::new(), far).with_imm(7), 1)?;
    worker.post(a, Op::write(nothing, far), 2)?;
    worker.post(a, Op::read([nothing; 2], far), 3)?;
    worker.post(a, Op::read((pd.alloc_buf(0)?, nothing), far), 4)?;
    let mut reports = worker.successes::<6>()?;
    assert!(reports.iter().all(Done::is_empty), "{reports:?}");
    assert!(reports[4].take_buf().is_some());
    assert_eq!(reports[5].imm(), Some(7));
    Ok(worker.close()?)
}
