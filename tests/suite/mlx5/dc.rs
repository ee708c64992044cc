//! DC initiators and targets.

use super::completions;
use crate::fixture::*;
use crate::harness::{Env, Link, Result, peer, test};
use rdma_verbs::mlx5::*;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr};
use rdma_verbs::{Mtu, Qp, QpSpec, QpState, WcStatus};
use verbs_sim::ObjectKind;

/// Needs all 64 bits to be right.
const KEY: u64 = 0xfedc_ba98_7654_3210;

/// A worker with an initiator, and a target that it can name.
struct Dc {
    worker: Worker,
    pd: Pd,
    srq: SrqId,
    dci: QpId,
    dct: QpId,
    peer: PeerId,
}

impl Dc {
    fn new(env: &Env, initiator: Dci) -> Result<Self> {
        let mut worker = worker(env)?;
        let srq = worker.create_srq(&SrqOptions::new(128))?;
        let dci = worker.create_qp(on_port(env, initiator))?;
        let dct = worker.create_qp(on_port(env, Dct::new(KEY).srq(srq)))?;
        let peer = worker.add_peer(dci, &worker.endpoint(dct)?)?;
        Ok(Self { pd: worker.pd().clone(), worker, srq, dci, dct, peer })
    }
}

test!(one_initiator_reaches_a_hundred_targets, Mlx5);
fn one_initiator_reaches_a_hundred_targets(env: &Env) -> Result {
    const LEN: usize = 300;
    let (count, mut near, mut far) = (env.size(100, 10), worker(env)?, worker(env)?);
    let dci = near.create_qp(on_port(env, Dci::new().send_depth(256)))?;
    let srq = far.create_srq(&SrqOptions::new(count as u32))?;
    let inbox = far.pd().alloc_region(count * LEN, READ_WRITE)?;
    let mut targets = Vec::new();
    for index in 0..count {
        targets.push(far.create_qp(on_port(env, Dct::new(KEY + index as u64).srq(srq)))?);
        far.recv(srq, far.pd().alloc_buf(128)?, 0)?;
    }
    for (index, &target) in targets.iter().enumerate() {
        let (seed, to) = (index as u64, inbox.remote().slice(index * LEN..)?);
        let peer = near.add_peer(dci, &Endpoint::from_bytes(&far.endpoint(target)?.to_bytes())?)?;
        let (written, sent) = (pattern(seed, LEN), pattern(!seed, index));
        near.post(dci, Op::write(near.pd().buf_from(&written)?, to).to(peer), 0)?;
        near.post(dci, Op::send(near.pd().buf_from(&sent)?).with_imm(index as u32).to(peer), 0)?;
    }
    near.success_list(2 * count)?;

    let mut received = far.success_list(count)?;
    received.sort_by_key(Done::imm);
    for (index, (done, target)) in received.iter().zip(targets).enumerate() {
        assert_eq!((done.qp(), done.imm()), (Some(target), Some(index as u32)));
        assert_same(done.data(), &pattern(!(index as u64), index));
        assert_same(&inbox.to_vec(index * LEN..(index + 1) * LEN)?, &pattern(index as u64, LEN));
    }
    Ok(())
}

test!(an_initiator_has_every_operation, Mlx5, Atomics);
fn an_initiator_has_every_operation(env: &Env) -> Result {
    let Dc { mut worker, pd, srq, dci, peer, .. } = Dc::new(env, Dci::new().send_depth(8))?;
    let target = pd.alloc_region(64, READ_WRITE | Access::REMOTE_ATOMIC)?;
    let (word, text) = (target.remote().slice(..8)?, target.remote().slice(8..)?);
    // Requests of several sizes, so that some wrap round the end of the ring.
    for round in 0..env.size(40, 3) {
        let bytes = pattern(round, 1 + round as usize);
        let (head, tail) = bytes.split_at(bytes.len() / 2);
        worker.recv(srq, pd.alloc_buf(64)?, 0)?;
        worker.recv(srq, pd.alloc_buf(64)?, 1)?;
        worker.post(dci, Op::write_inline(&bytes, text).with_imm(7).to(peer), 2)?;
        worker.post(dci, Op::read(pd.alloc_buf(bytes.len())?, text).to(peer), 3)?;
        worker.post(dci, Op::fetch_add(pd.alloc_buf(8)?, word, 5).to(peer), 4)?;
        let swap = Op::compare_swap(pd.alloc_buf(8)?, word, round + 5, round + 1);
        worker.post(dci, swap.to(peer).fenced(), 5)?;
        let pieces = [pd.buf_from(head)?, pd.buf_from(tail)?];
        worker.post(dci, Op::send(pieces.into_iter().collect::<rdma_verbs::Bufs>()).to(peer), 6)?;

        let [notice, message, _, read, added, swapped, _] = worker.successes()?;
        assert_eq!((notice.imm(), notice.len()), (Some(7), bytes.len()));
        assert_eq!((message.data(), read.data()), (&bytes[..], &bytes[..]));
        assert_eq!(added.data(), round.to_ne_bytes());
        assert_eq!(swapped.data(), (round + 5).to_ne_bytes());
    }
    Ok(())
}

peer!(serve_one_message);
fn serve_one_message(env: &Env, link: &mut Link) -> Result {
    let Dc { mut worker, pd, srq, dct, .. } = Dc::new(env, Dci::new())?;
    worker.recv(srq, pd.alloc_buf(100_000)?, 0)?;
    link.send(worker.endpoint(dct)?.to_bytes())?;
    let [received] = worker.successes()?;
    link.exchange(received.data()).map(drop)
}

test!(a_connected_initiator_reaches_another_process, Mlx5);
fn a_connected_initiator_reaches_another_process(env: &Env) -> Result {
    let (mut worker, mut server) = (worker(env)?, env.peer(serve_one_message)?);
    let (dci, message) = (worker.create_qp(on_port(env, Dci::new()))?, pattern(3, 100_000));
    worker.connect(dci, &Endpoint::from_bytes(&server.recv()?)?)?;
    worker.post(dci, Op::send(worker.pd().buf_from(&message)?), 0)?;
    worker.successes::<1>()?;
    assert_same(&server.exchange([])?, &message);
    server.finish()
}

test!(the_raw_tier_has_dc, Mlx5);
fn the_raw_tier_has_dc(env: &Env) -> Result {
    let ctx = env.open()?;
    let (pd, cq) = (ctx.alloc_pd()?, Mlx5Cq::new(&ctx, 15)?);
    let message = pattern(9, 200);
    let (from, into) = (region_of(&pd, &message, READ_WRITE)?, pd.alloc_region(200, READ_WRITE)?);
    let srq = pd.create_srq(&SrqOptions::new(4))?;
    let dct = Qp::builder(&pd, on_port(env, Dct::new(KEY)), &cq).srq(&srq).build()?;
    let dci = Qp::builder(&pd, on_port(env, Dci::new()), &cq).build()?;
    refused(dct.endpoint(), ErrorKind::InvalidState, &["no number", "start"]);
    dct.start()?;
    dci.start()?;
    assert_eq!((dci.state()?, dct.query()?.state), (QpState::RTS, Some(QpState::RTR)));
    assert_eq!((dci.caps().recv_depth, dct.caps().send_depth), (0, 0));

    let target = dct.endpoint()?;
    assert_eq!((target.qp_num(), target.key()), (dct.qp_num(), KEY));
    let (ah, piece) = (pd.create_ah(&dci.path_to(&target)?)?, [from.slice(..)?.sge()?]);
    let send = || SendWr::send(1, &piece).flags(SendFlags::SIGNALED).to(&ah, target.qp_num(), KEY);
    // SAFETY: the regions and the address handle last until the completions, and the queue is empty.
    unsafe {
        refused(dci.post_send(&mut [send()]), ErrorKind::Unsupported, &[]);
        refused(dct.post_recv(&mut [RecvWr::new(0, &piece)]), ErrorKind::Unsupported, &[]);
        refused(dct.batch(), ErrorKind::Unsupported, &[]);
        srq.post_recv(&mut [RecvWr::new(0, &[into.slice(..)?.sge()?])])?;
        let mut batch = dci.batch()?;
        batch.push(send());
        batch.complete()?;
    }
    let [received, _] = completions(&cq)?;
    assert_eq!((received.qp_num(), received.byte_len()), (dct.qp_num(), Some(200)));
    assert_same(&into.to_vec(..)?, &message);
    refused(QpRings::of(&dct), ErrorKind::InvalidInput, &["no rings"]);
    assert_eq!(QpRings::of(&dci)?.recv.entries, 0);
    Ok(())
}

test!(each_end_refuses_the_work_of_the_other, Mlx5);
fn each_end_refuses_the_work_of_the_other(env: &Env) -> Result {
    use ErrorKind::{InvalidInput, NoDestination};
    let Dc { mut worker, pd, srq, dci, dct, peer } = Dc::new(env, Dci::new())?;
    refused(worker.post(dci, Op::send_inline(b"x"), 0), NoDestination, &["DCI"]);
    refused(worker.post(dct, Op::send_inline(b"x").to(peer), 0), InvalidInput, &["no send queue"]);
    refused(worker.recv(dci, pd.alloc_buf(8)?, 0), InvalidInput, &["no receive queue"]);
    refused(worker.recv(dct, pd.alloc_buf(8)?, 0), InvalidInput, &["SRQ"]);
    refused(worker.create_qp(Dct::new(KEY)), InvalidInput, &["needs an SRQ"]);
    refused(worker.create_qp(Dci::new().srq(srq)), InvalidInput, &["no SRQ"]);

    let rc = worker.create_qp(reliable(env))?;
    for (from, to) in [(dci, dci), (dci, rc), (dct, dct), (dct, dci), (rc, dct)] {
        refused(worker.connect(from, &worker.endpoint(to)?), InvalidInput, &["cannot reach"]);
    }
    worker.stays_quiet()
}

test!(a_target_of_another_mtu_is_refused, Mlx5);
fn a_target_of_another_mtu_is_refused(env: &Env) -> Result {
    let Dc { mut worker, srq, dci, dct, .. } = Dc::new(env, Dci::new())?;
    let mut small = |spec: QpSpec| worker.create_qp(on_port(env, spec).mtu(Mtu::B512));
    let (small_dci, small_dct) = (small(Dci::new().into())?, small(Dct::new(1).srq(srq).into())?);
    for (from, to) in [(dci, small_dct), (small_dci, dct)] {
        let added = worker.add_peer(from, &worker.endpoint(to)?);
        refused(added, ErrorKind::InvalidInput, &["MTU", "512"]);
    }
    worker.connect(small_dci, &worker.endpoint(small_dct)?)?;
    worker.recv(srq, worker.pd().alloc_buf(2000)?, 0)?;
    worker.post(small_dci, Op::send(worker.pd().buf_from(&pattern(1, 2000))?), 1)?;
    assert_same(worker.successes::<2>()?[0].data(), &pattern(1, 2000));
    Ok(())
}

test!(a_wrong_key_fails_the_initiator_and_spares_the_target, Mlx5);
fn a_wrong_key_fails_the_initiator_and_spares_the_target(env: &Env) -> Result {
    let Dc { mut worker, pd, srq, dci, dct, peer } = Dc::new(env, Dci::new())?;
    let stranger = worker.add_peer(dci, &worker.endpoint(dct)?.with_key(KEY ^ 1 << 63))?;
    worker.recv(srq, pd.alloc_buf(8)?, 0)?;
    worker.post(dci, Op::send(pd.buf_from(b"wrong")?).to(stranger), 1)?;
    worker.post(dci, Op::send(pd.buf_from(b"behind")?).to(peer), 2)?;
    let [wrong, behind] = worker.reports()?;
    assert_eq!(wrong.result().unwrap_err().status(), WcStatus::REM_ACCESS_ERR);
    assert!(behind.result().unwrap_err().is_flushed());
    refused(worker.post(dci, Op::send_inline(b"x").to(peer), 3), ErrorKind::QpFailed, &[]);

    // The peer outlives the initiator that it was added for.
    worker.close_qp(dci)?;
    let fresh = worker.create_qp(on_port(env, Dci::new()))?;
    worker.post(fresh, Op::send_inline(b"right").to(peer), 4)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"right");
    Ok(())
}

test!(a_target_grants_only_its_own_access, Mlx5);
fn a_target_grants_only_its_own_access(env: &Env) -> Result {
    let Dc { mut worker, pd, srq, dci, .. } = Dc::new(env, Dci::new())?;
    let dct = worker.create_qp(on_port(env, Dct::new(2).srq(srq).access(Access::REMOTE_READ)))?;
    worker.connect(dci, &worker.endpoint(dct)?)?;
    let region = region_of(&pd, b"kept", READ_WRITE)?;
    worker.post(dci, Op::read(pd.alloc_buf(4)?, region.remote()), 0)?;
    worker.post(dci, Op::write_inline(b"lost", region.remote()), 1)?;
    let [read, written] = worker.reports()?;
    assert_eq!((read.data(), written.is_ok()), (&b"kept"[..], false));
    assert_eq!(region.to_vec(..)?, b"kept");
    Ok(())
}

test!(a_full_initiator_refuses_and_spoils_nothing, Mlx5);
fn a_full_initiator_refuses_and_spoils_nothing(env: &Env) -> Result {
    let Dc { mut worker, pd, dci, peer, .. } = Dc::new(env, Dci::new().send_depth(4))?;
    let target = pd.alloc_region(5, READ_WRITE)?;
    for at in 0..5 {
        let to = target.remote().slice(usize::from(at)..)?;
        let posted = worker.post(dci, Op::write_inline(&[at + 1], to).to(peer), at.into());
        worker.flush();
        match at {
            4 => drop(refused(posted, ErrorKind::QueueFull, &[])),
            _ => posted?,
        }
    }
    assert_eq!(tags(&worker.success_list(4)?), [0, 1, 2, 3]);
    assert_eq!(target.to_vec(..)?, [1, 2, 3, 4, 0]);
    Ok(())
}

test!(a_peer_that_is_removed_under_a_request_still_gets_it, Mlx5);
fn a_peer_that_is_removed_under_a_request_still_gets_it(env: &Env) -> Result {
    let Dc { mut worker, pd, srq, dci, peer, .. } = Dc::new(env, Dci::new())?;
    worker.recv(srq, pd.alloc_buf(8)?, 0)?;
    // It is only staged, so libmlx5 has yet to read the address handle.
    worker.post(dci, Op::send_inline(b"late").to(peer), 1)?;
    worker.remove_peer(peer)?;
    refused(worker.post(dci, Op::send_inline(b"x").to(peer), 2), ErrorKind::UnknownId, &[]);
    assert_eq!(worker.successes::<2>()?[0].data(), b"late");
    Ok(())
}

test!(a_closed_target_reports_what_it_took_and_then_answers_nobody, Mlx5, Sim);
fn a_closed_target_reports_what_it_took_and_then_answers_nobody(env: &Env) -> Result {
    let Dc { worker: mut far, pd, srq, dct, .. } = Dc::new(env, Dci::new())?;
    let mut near = worker(env)?;
    let dci = near.create_qp(Dci::new().ack_timeout(MOMENT * env.size(2, 6)).retries(1))?;
    near.connect(dci, &far.endpoint(dct)?)?;
    far.recv(srq, pd.alloc_buf(8)?, 0)?;
    far.recv(srq, pd.alloc_buf(8)?, 1)?;
    near.post(dci, Op::send_inline(b"first"), 0)?;
    near.successes::<1>()?;

    refused(far.close_srq(srq), ErrorKind::Busy, &[]);
    far.close_qp(dct)?;
    assert_eq!(far.successes::<1>()?[0].data(), b"first");
    near.post(dci, Op::send_inline(b"second"), 1)?;
    assert_eq!(near.report()?.result().unwrap_err().status(), WcStatus::RETRY_EXC_ERR);
    far.close_srq(srq)?;
    assert!(far.report()?.result().unwrap_err().is_flushed());
    Ok(())
}

test!(a_failure_at_any_command_leaves_no_dc_queue_behind, Mlx5, Sim);
fn a_failure_at_any_command_leaves_no_dc_queue_behind(env: &Env) -> Result {
    let Dc { mut worker, srq, .. } = Dc::new(env, Dci::new())?;
    let count =
        || env.sim().live_objects().iter().filter(|o| o.kind == ObjectKind::QueuePair).count();
    for spec in [QpSpec::from(Dci::new()), Dct::new(KEY).srq(srq).into()] {
        let mut failures = 0;
        for nth in 1.. {
            env.sim().fail_command(nth, libc::ENOMEM);
            let created = worker.create_qp(spec.clone());
            let struck = env.sim().failed_command();
            env.sim().cancel_failures();
            match created {
                Ok(qp) => worker.close_qp(qp)?,
                Err(_) => failures += 1,
            }
            assert_eq!(count(), 2, "after {struck:?}");
            if struck.is_none() {
                break;
            }
        }
        // The creation, and at least two changes of state.
        assert!(failures >= 3, "{failures}");
    }
    Ok(())
}

test!(a_target_outlives_an_initiator_whose_message_is_too_long, Mlx5);
fn a_target_outlives_an_initiator_whose_message_is_too_long(env: &Env) -> Result {
    let Dc { mut worker, pd, srq, dci, dct, peer } = Dc::new(env, Dci::new())?;
    let (pool, other) = (pd.alloc_pool(2, 256)?, worker.create_qp(on_port(env, Dci::new()))?);
    worker.recv(srq, pool.get().unwrap(), 0)?;
    worker.post(dci, Op::send(pd.alloc_buf(300)?).to(peer), 1)?;
    let [received, sent] = worker.reports()?;
    assert_eq!(received.result().unwrap_err().status(), WcStatus::LOC_LEN_ERR);
    assert!(!sent.is_ok() && worker.qp_error(dct).is_none());

    worker.recv(srq, pool.get().unwrap(), 0)?;
    worker.post(other, Op::send_inline(b"still there").to(peer), 1)?;
    let [received, _] = worker.successes()?;
    assert_eq!((received.data(), received.qp()), (&b"still there"[..], Some(dct)));
    Ok(())
}

test!(a_target_is_never_asked_to_enter_the_error_state, Mlx5, Sim);
fn a_target_is_never_asked_to_enter_the_error_state(env: &Env) -> Result {
    let Dc { mut worker, pd, srq, dct, .. } = Dc::new(env, Dci::new())?;
    worker.recv(srq, pd.alloc_buf(8)?, 0)?;
    let (shared, cq) = (pd.create_srq(&SrqOptions::new(4))?, pd.context().create_cq(8)?);
    let raw = Qp::builder(&pd, Dct::new(KEY), &cq).srq(&shared).build()?;
    raw.start()?;

    // The kernel would refuse, with a warning in its log.
    env.sim().fail_next("modify_qp", libc::EINVAL);
    worker.close_qp(dct)?;
    let moved = raw.modify(&rdma_verbs::QpAttr::to(QpState::ERROR));
    refused(moved, ErrorKind::InvalidInput, &["DC target", "destroy"]);
    assert!(env.sim().failed_command().is_none());
    Ok(())
}

test!(a_target_receives_into_regions_and_refuses_a_key, Mlx5);
fn a_target_receives_into_regions_and_refuses_a_key(env: &Env) -> Result {
    let Dc { mut worker, pd, srq, dci, dct, peer } = Dc::new(env, Dci::new())?;
    let region = pd.alloc_region(200, Access::LOCAL_WRITE)?;
    for len in [0, 1, 32, 64, 100] {
        let message = pattern(len as u64, len);
        region.write(0, &[0; 200])?;
        worker.recv_into(srq, region.slice(50..50 + len)?, 0)?;
        worker.post(dci, Op::send(pd.buf_from(&message)?.freeze()).to(peer), 1)?;
        let [received, _] = worker.successes()?;
        assert_eq!((received.qp(), received.len()), (Some(dct), len));
        assert_same(&region.to_vec(..)?, &[vec![0; 50], message, vec![0; 150 - len]].concat());
    }
    let key = KeyMaker::new(&pd)?.list([&region], Access::LOCAL_WRITE)?;
    refused(worker.recv_into(srq, &key, 0), ErrorKind::Unsupported, &["DISABLE_SCATTER_TO_CQE"]);
    Ok(())
}
