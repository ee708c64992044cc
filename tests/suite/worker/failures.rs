//! Requests that the device fails, as any device can be made to.

use crate::capability::Capability::Rxe;
use crate::fixture::*;
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{QpState, RemoteKey, WcStatus};
use std::time::Duration;

fn status(done: &Done) -> WcStatus {
    done.result().map_or_else(|failure| failure.status(), |()| WcStatus::SUCCESS)
}

fn with_wrong_key(remote: RemoteRegion) -> Result<RemoteRegion> {
    let key = RemoteKey::from_raw(remote.key().raw() ^ 0x5555);
    Ok(RemoteRegion::new(remote.address(), remote.len(), key)?)
}

test!(a_failure_inside_a_batch_parts_its_successes_from_its_flushes, Rc);
fn a_failure_inside_a_batch_parts_its_successes_from_its_flushes(env: &Env) -> Result {
    for bad in [0, 3, 7] {
        let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
        let target = pd.alloc_region(8, READ_WRITE)?;
        for tag in 0..8 {
            let to = target.remote().slice(tag..)?;
            let to = if tag == bad { with_wrong_key(to)? } else { to };
            worker.post(a, Op::write(pd.buf_from(&[1])?, to), tag as u64)?;
        }
        let reports = worker.report_list(8)?;
        let mut expected = vec![WcStatus::SUCCESS; bad];
        expected.push(WcStatus::REM_ACCESS_ERR);
        expected.resize(8, WcStatus::WR_FLUSH_ERR);
        assert_eq!(reports.iter().map(status).collect::<Vec<_>>(), expected);
        assert_eq!(target.to_vec(..)?, Vec::from_iter((0..8).map(|at| u8::from(at < bad))));
        worker.stays_quiet()?;
    }
    Ok(())
}

test!(flushes_do_not_hide_the_first_error, Rc);
fn flushes_do_not_hide_the_first_error(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let target = pd.alloc_region(8, READ_WRITE)?;
    assert!(worker.qp_error(a).is_none());
    worker.recv(a, pd.alloc_buf(8)?, 0)?;
    worker.post(a, Op::write(pd.alloc_buf(8)?, with_wrong_key(target.remote())?), 1)?;
    worker.post(a, Op::write(pd.alloc_buf(8)?, target.remote()), 2)?;

    let [receive, first, second] = worker.reports()?;
    let (first, second) = (first.result().unwrap_err(), second.result().unwrap_err());
    assert_eq!((status(&receive), receive.kind()), (WcStatus::WR_FLUSH_ERR, OpKind::Recv));
    assert_eq!((first.is_flushed(), first.cause()), (false, None));
    assert_eq!((second.is_flushed(), second.cause()), (true, Some(WcStatus::REM_ACCESS_ERR)));
    assert_eq!(first.to_string().contains("vendor code"), first.vendor_err() != 0);
    refused(Err::<(), _>(first), ErrorKind::RequestFailed, &["remote access", "key"]);
    refused(Err::<(), _>(second), ErrorKind::RequestFailed, &["flushed", "remote access"]);
    assert!(std::io::Error::from(first).to_string().contains("remote access"));

    assert!(worker.qp_error(a).unwrap().to_string().contains("remote access"));
    assert_eq!(worker.query_qp(a)?.state, Some(QpState::ERROR));
    refused(worker.post(a, Op::send_inline(b"x"), 3), ErrorKind::QpFailed, &["remote access"]);
    refused(worker.recv(a, pd.alloc_buf(8)?, 4), ErrorKind::QpFailed, &["remote access"]);
    Ok(worker.close_qp(a)?)
}

test!(a_failure_shows_only_its_valid_fields, Rdma);
fn a_failure_shows_only_its_valid_fields(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    // The slots are left with a length and an immediate value, for a careless report to show.
    worker.recv(b, pd.alloc_buf(8)?, 0)?;
    worker.post(a, Op::send(pd.buf_from(b"earlier")?).with_imm(7), 1)?;
    worker.successes::<2>()?;
    let source = pd.alloc_region(8, READ_WRITE)?;
    worker.post(a, Op::read(pd.alloc_buf(8)?, with_wrong_key(source.remote())?), 2)?;

    let mut done = worker.report()?;
    assert_eq!((done.tag(), done.kind(), done.qp()), (2, OpKind::Read, Some(a)));
    assert_eq!((done.is_ok(), done.len(), done.is_empty()), (false, 0, true));
    assert_eq!((done.imm(), done.sender(), done.data()), (None, None, &[][..]));
    assert_eq!((done.timestamp(), done.wall_clock()), (None, None));
    assert_eq!(done.take_buf().map(|buf| buf.len()), Some(8));
    assert!(done.take_buf().is_none());
    Ok(())
}

test!(a_peer_cannot_exceed_the_rights_or_the_range_of_a_region, Rdma);
fn a_peer_cannot_exceed_the_rights_or_the_range_of_a_region(env: &Env) -> Result {
    for (access, offset, writes) in [
        (Access::REMOTE_READ, 0, true),
        (Access::REMOTE_WRITE, 0, false),
        (Access::LOCAL_WRITE, 0, true),
        (READ_WRITE, 60, true),
        (READ_WRITE, 60, false),
    ] {
        let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
        let region = region_of(&pd, &pattern(1, 64), access)?;
        let far = RemoteRegion::new(region.remote().address() + offset, 8, region.remote().key())?;
        let buf = pd.alloc_buf(8)?;
        worker.post(a, if writes { Op::write(buf, far) } else { Op::read(buf, far) }, 0)?;
        assert_eq!(status(&worker.report()?), WcStatus::REM_ACCESS_ERR, "{access} at {offset}");
        assert_eq!(region.to_vec(..)?, pattern(1, 64));
    }
    Ok(())
}

test!(a_message_too_long_for_its_receive_fails_both_sides, Rc);
fn a_message_too_long_for_its_receive_fails_both_sides(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    let pool = pd.alloc_pool(2, 64)?;
    let (small, neighbour) = (pool.get().unwrap(), pool.get().unwrap());
    worker.recv(b, small, 0)?;
    worker.post(a, Op::send(pd.buf_from(&pattern(0, 100))?), 1)?;
    let expected = match env.has(Rxe) {
        true => [WcStatus::LOC_QP_OP_ERR, WcStatus::REM_OP_ERR],
        false => [WcStatus::LOC_LEN_ERR, WcStatus::REM_INV_REQ_ERR],
    };
    assert_eq!(worker.reports()?.each_ref().map(status), expected);
    assert_eq!(*neighbour, [0; 64]);
    assert!(worker.qp_error(a).is_some() && worker.qp_error(b).is_some());
    Ok(())
}

test!(a_send_that_finds_no_receive_fails_by_default, Rc);
fn a_send_that_finds_no_receive_fails_by_default(env: &Env) -> Result {
    let Pair { mut worker, a, .. } = Pair::new(env)?;
    worker.post(a, Op::send_inline(b"anyone?"), 0)?;
    let done = worker.report()?;
    assert_eq!(status(&done), WcStatus::RNR_RETRY_EXC_ERR);
    refused(done.result(), ErrorKind::RequestFailed, &["no receive", "wait_for_receives"]);
    Ok(())
}

test!(requests_to_a_closed_peer_fail_by_default, Rc);
fn requests_to_a_closed_peer_fail_by_default(env: &Env) -> Result {
    // The default number of retries, which must be finite, with shorter pauses.
    let spec = Rc::new().ack_timeout(Duration::from_millis(8));
    let Pair { mut worker, pd, a, b } = Pair::of(env, spec)?;
    worker.close_qp(b)?;
    for tag in 0..3 {
        worker.post(a, Op::send(pd.alloc_buf(8)?), tag)?;
    }
    let expected = [WcStatus::RETRY_EXC_ERR, WcStatus::WR_FLUSH_ERR, WcStatus::WR_FLUSH_ERR];
    assert_eq!(worker.reports()?.each_ref().map(status), expected);

    worker.close_qp(a)?;
    let (c, d) = connect(&mut worker, reliable(env), reliable(env))?;
    ping(&mut worker, c, d)
}

test!(requests_posted_after_an_unseen_failure_are_flushed, Rc);
fn requests_posted_after_an_unseen_failure_are_flushed(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::new(env)?;
    let target = pd.alloc_region(8, READ_WRITE)?;
    worker.post(a, Op::write(pd.alloc_buf(8)?, with_wrong_key(target.remote())?), 0)?;
    worker.flush();
    eventually("the QP fails", || worker.query_qp(a).unwrap().state == Some(QpState::ERROR));
    worker.post(a, Op::send(pd.alloc_buf(8)?), 1)?;
    worker.flush();
    // rxe does not flush this one by itself.
    worker.recv(a, pd.alloc_buf(8)?, 2)?;

    let expected = [WcStatus::REM_ACCESS_ERR, WcStatus::WR_FLUSH_ERR, WcStatus::WR_FLUSH_ERR];
    assert_eq!(worker.reports()?.each_ref().map(status), expected);
    worker.stays_quiet()
}
