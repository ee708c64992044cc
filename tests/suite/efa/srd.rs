//! SRD in a `Worker`, where it differs from RC.

use super::*;
use crate::capability::Capability::RdmaCore65;
use crate::harness::test;
use rdma_verbs::QpState;

// The device's own codes, for two failures that libefa 44 calls a general error.
const BAD_ADDRESS: u32 = 7;
const UNKNOWN_PEER: u32 = 14;

test!(a_request_needs_a_live_destination, Efa);
fn a_request_needs_a_live_destination(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (qp, endpoint) = listening(&mut worker, Srd::new())?;
    let region = region_of(worker.pd(), b"far data", Access::REMOTE_READ)?;
    let pd = worker.pd().clone();
    let read = || pd.alloc_buf(8).map(|buf| Op::read(buf, region.remote()));
    refused(worker.post(qp, Op::send_inline(b"x"), 0), ErrorKind::NoDestination, &["SRD"]);
    refused(worker.post(qp, read()?, 0), ErrorKind::NoDestination, &["SRD"]);

    // The address handle outlasts the peer, for as long as the request needs it.
    let peer = worker.add_peer(qp, &endpoint)?;
    worker.post(qp, read()?.to(peer), 1)?;
    worker.remove_peer(peer)?;
    refused(worker.post(qp, read()?.to(peer), 2), ErrorKind::UnknownId, &["peer"]);
    let [done] = worker.successes()?;
    assert_eq!((done.kind(), done.data()), (OpKind::Read, &b"far data"[..]));
    Ok(())
}

test!(what_srd_cannot_carry_is_refused_with_the_limit, Efa);
fn what_srd_cannot_carry_is_refused_with_the_limit(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Srd::new())?;
    let (longest, region) =
        (worker.qp_caps(a)?.max_send_len, pd.alloc_region(16, Access::LOCAL_WRITE)?);
    let long = Op::send(pd.alloc_buf(longest as usize + 1)?);
    refused(worker.post(a, long, 0), ErrorKind::MessageTooLong, &[&longest.to_string()]);
    let scattered = Op::read([region.slice(..4)?, region.slice(8..12)?], region.remote());
    refused(worker.post(a, scattered, 0), ErrorKind::TooManySges, &["takes 1"]);
    refused(worker.post(a, Op::send_inline(&[0; 33]), 0), ErrorKind::InlineTooLong, &["32"]);
    refused(worker.post(a, Op::send_inline(b"x").fenced(), 0), ErrorKind::Unsupported, &["fence"]);
    let atomic = Op::fetch_add(pd.alloc_buf(8)?, region.remote(), 1);
    refused(worker.post(a, atomic, 0), ErrorKind::Unsupported, &["FETCH_ADD"]);
    ping(&mut worker, a, b)
}

test!(a_read_beyond_the_devices_limit_is_refused, Efa, Sim);
fn a_read_beyond_the_devices_limit_is_refused(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.max_rdma_size(20_000))?;
    let worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 16)?;
    let Pair { mut worker, pd, a, .. } = Pair::within(worker, Srd::new().into())?;
    let far = region_of(&pd, &pattern(1, 20_001), Access::REMOTE_READ)?;
    let read = |len| pd.alloc_buf(len).map(|buf| Op::read(buf, far.remote()));
    refused(worker.post(a, read(20_001)?, 0), ErrorKind::MessageTooLong, &["20000"]);
    worker.post(a, read(20_000)?, 1)?;
    assert_same(worker.successes::<1>()?[0].data(), &pattern(1, 20_000));
    Ok(())
}

test!(wide_entries_carry_inline_writes_and_longer_inline_sends, Efa, Sim, RdmaCore65);
fn wide_entries_carry_inline_writes_and_longer_inline_sends(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Srd::new().inline_writes().max_inline(80))?;
    let (bytes, target) = (pattern(3, 80), pd.alloc_region(80, Access::REMOTE_WRITE)?);
    worker.recv(b, pd.alloc_buf(80)?, 0)?;
    worker.post(a, Op::write_inline(&bytes, target.remote()).with_imm(5), 1)?;
    let [notice, _] = worker.successes()?;
    assert_eq!((notice.kind(), notice.len(), notice.imm()), (OpKind::RecvWrite, 80, Some(5)));
    assert_eq!(target.to_vec(..)?, bytes);
    worker.recv(b, pd.alloc_buf(80)?, 0)?;
    worker.post(a, Op::send_inline(&bytes), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), bytes);

    let (narrow, _) = connect(&mut worker, Srd::new().into(), Srd::new().into())?;
    let write = Op::write_inline(b"x", target.remote());
    refused(worker.post(narrow, write, 0), ErrorKind::Unsupported, &["inline writes"]);
    Ok(())
}

test!(a_long_write_reports_all_of_its_length, Efa, Rdma);
fn a_long_write_reports_all_of_its_length(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Srd::new())?;
    let (bytes, target) = (pattern(4, 200_001), pd.alloc_region(200_001, Access::REMOTE_WRITE)?);
    worker.recv(b, pd.alloc_buf(1)?, 0)?;
    worker.post(a, Op::write(pd.buf_from(&bytes)?, target.remote()).with_imm(1), 1)?;
    assert_eq!(worker.successes::<2>()?[0].len(), bytes.len());
    assert_same(&target.to_vec(..)?, &bytes);
    Ok(())
}

test!(a_service_level_of_up_to_15_is_accepted, Efa, Sim, RdmaCore65);
fn a_service_level_of_up_to_15_is_accepted(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::of(env, Srd::new().service_level(8))?;
    ping(&mut worker, a, b)?;
    refused(worker.create_qp(Srd::new().service_level(16)), ErrorKind::InvalidInput, &["level"]);
    Ok(())
}

test!(a_send_waits_for_a_receive_unless_its_retries_are_limited, Efa);
fn a_send_waits_for_a_receive_unless_its_retries_are_limited(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Srd::new())?;
    worker.post(a, Op::send_inline(b"early"), 1)?;
    worker.stays_quiet()?;
    worker.recv(b, pd.alloc_buf(8)?, 0)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"early");

    let Pair { mut worker, a, b, .. } = Pair::of(env, Srd::new().rnr_retries(2))?;
    assert_eq!(worker.query_qp(a)?.rnr_retry, Some(2));
    worker.post(a, Op::send_inline(b"early"), 1)?;
    assert_eq!(next_failure(&mut worker)?, WcStatus::RNR_RETRY_EXC_ERR);
    ping(&mut worker, a, b)
}

test!(a_fault_of_the_peer_fails_that_request_alone, Efa, Sim);
fn a_fault_of_the_peer_fails_that_request_alone(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Srd::new())?;
    let (closed, endpoint) = listening(&mut worker, Srd::new())?;
    let gone = worker.add_peer(a, &endpoint)?;
    worker.close_qp(closed)?;
    worker.post(a, Op::send_inline(b"x").to(gone), 0)?;
    assert_eq!(next_failure(&mut worker)?, WcStatus::REM_INV_RD_REQ_ERR);

    let private = pd.alloc_region(8, Access::empty())?;
    worker.post(a, Op::read(pd.alloc_buf(8)?, private.remote()), 0)?;
    assert_eq!(worker.report()?.result().unwrap_err().vendor_err(), BAD_ADDRESS);

    worker.recv(b, pd.alloc_buf(4)?, 0)?;
    worker.post(a, Op::send_inline(b"too long"), 1)?;
    let statuses = worker.reports()?.map(|done| done.result().unwrap_err().status());
    assert_eq!(statuses, [WcStatus::LOC_LEN_ERR, WcStatus::REM_INV_REQ_ERR]);

    env.sim().lose_all_peers();
    worker.post(a, Op::send_inline(b"x"), 0)?;
    assert_eq!(next_failure(&mut worker)?, WcStatus::RESP_TIMEOUT_ERR);
    env.sim().restore_peers();

    assert!(worker.qp_error(a).is_none() && worker.qp_error(b).is_none());
    assert_eq!(worker.query_qp(a)?.state, Some(QpState::RTS));
    ping(&mut worker, a, b)
}

test!(a_read_needs_its_target_to_know_the_reader, Efa);
fn a_read_needs_its_target_to_know_the_reader(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let ((a, from), (b, to)) =
        (listening(&mut near, Srd::new())?, listening(&mut far, Srd::new())?);
    let region = region_of(far.pd(), b"far data", Access::REMOTE_READ)?;
    near.connect(a, &to)?;
    near.post(a, Op::read(near.pd().alloc_buf(8)?, region.remote()), 0)?;
    let failure = near.report()?.result().unwrap_err();
    assert_eq!(failure.vendor_err(), UNKNOWN_PEER);
    assert!(failure.to_string().contains("no address handle") || !env.has(RdmaCore65));
    far.add_peer(b, &from)?;
    near.post(a, Op::read(near.pd().alloc_buf(8)?, region.remote()), 0)?;
    assert_eq!(near.successes::<1>()?[0].data(), b"far data");
    Ok(())
}

test!(a_local_fault_ends_the_queue_pair_and_flushes_do_not_hide_it, Efa, Sim);
fn a_local_fault_ends_the_queue_pair_and_flushes_do_not_hide_it(env: &Env) -> Result {
    let Pair { mut worker, pd, a, .. } = Pair::of(env, Srd::new())?;
    env.sim().fail_request(5, verbs_sim::Status::LocalProtection);
    // The peer has no receive, so the other sends are outstanding when that one fails.
    for tag in 0..8 {
        worker.post(a, Op::send(pd.buf_from(&[tag as u8])?), tag)?;
    }
    for mut done in worker.report_list(8)? {
        let failure = done.result().unwrap_err();
        let first = failure.cause().unwrap_or(failure.status());
        assert_eq!((first, failure.is_flushed()), (WcStatus::LOC_PROT_ERR, done.tag() != 4));
        assert_eq!(*done.take_buf().unwrap(), [done.tag() as u8]);
    }
    refused(worker.post(a, Op::send_inline(b"x"), 0), ErrorKind::QpFailed, &["local key"]);
    Ok(())
}

test!(srd_runs_without_locks_on_a_thread_domain, Efa, ThreadDomains);
fn srd_runs_without_locks_on_a_thread_domain(env: &Env) -> Result {
    let ctx = env.open()?;
    let pd = ParentDomain::builder(&ctx.alloc_pd()?).thread_domain(ctx.alloc_td()?).build()?;
    let cq = EfaCq::new(
        &ctx,
        on_path(env, EfaCqOptions::new(CqOptions::new(8).parent_domain(&pd)).source_gids()),
    )?;
    let Pair { mut worker, a, b, .. } = Pair::within(Worker::new(&pd, cq)?, Srd::new().into())?;
    ping(&mut worker, a, b)
}
