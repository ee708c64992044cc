//! Peers, ports and addresses that go away.

use super::{impatient, status, worker_at};
use crate::fixture::{Pair, Reports, assert_same, connect, connect_across, pattern, ping};
use crate::fixture::{refused, reliable, worker};
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Mtu, WcStatus};

/// Sends a message that can reach nobody, and expects its retries to run out.
fn assert_unreachable(worker: &mut Worker, qp: QpId) -> Result {
    worker.post(qp, Op::send(worker.pd().buf_from(b"lost")?), 1)?;
    let done = worker.report()?;
    let timeouts = [WcStatus::RETRY_EXC_ERR, WcStatus::RESP_TIMEOUT_ERR];
    assert!(timeouts.contains(&status(&done)), "{done:?}");
    assert_eq!(done.into_buf().as_deref(), Some(&b"lost"[..]));
    Ok(())
}

/// Sends `len` bytes from one worker to another.
fn deliver((near, a): (&mut Worker, QpId), (far, b): (&mut Worker, QpId), len: usize) -> Result {
    far.recv(b, far.pd().alloc_buf(len)?, 0)?;
    near.post(a, Op::send(near.pd().buf_from(&pattern(3, len))?), 1)?;
    near.successes::<1>()?;
    assert_same(far.successes::<1>()?[0].data(), &pattern(3, len));
    Ok(())
}

test!(a_lost_peer_fails_its_own_requests_and_no_others, Sim, Reliable);
fn a_lost_peer_fails_its_own_requests_and_no_others(env: &Env) -> Result {
    let other = env.another_sim(|nic| nic)?;
    let (Pair { mut worker, a, b, .. }, mut far) = (Pair::new(env)?, worker_at(env, &other)?);
    let (c, d) = connect_across(&mut worker, &mut far, impatient(env))?;
    deliver((&mut worker, c), (&mut far, d), 100)?;

    env.sim().lose_peer(&other);
    assert_unreachable(&mut worker, c)?;
    ping(&mut worker, a, b)?;

    env.sim().restore_peers();
    let (c, d) = connect_across(&mut worker, &mut far, impatient(env))?;
    deliver((&mut worker, c), (&mut far, d), 100)
}

test!(an_outage_within_the_retries_loses_and_repeats_nothing, Sim, Reliable);
fn an_outage_within_the_retries_loses_and_repeats_nothing(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.stepped())?;
    let Pair { mut worker, pd, a, b } = Pair::within(worker_at(env, &nic)?, reliable(env))?;
    worker.recv(b, pd.alloc_buf(8)?, 0)?;
    worker.recv(b, pd.alloc_buf(8)?, 2)?;
    nic.set_port_up(1, false);
    worker.post(a, Op::send_inline(b"once"), 1)?;
    worker.flush();
    nic.step();
    assert!(worker.poll()?.is_none());

    nic.set_port_up(1, true);
    nic.step();
    assert_eq!(worker.successes::<2>()?[0].data(), b"once");
    nic.step();
    assert!(worker.poll()?.is_none());
    Ok(())
}

test!(a_port_that_is_down_fails_requests_and_is_named_when_connecting, Sim, Reliable);
fn a_port_that_is_down_fails_requests_and_is_named_when_connecting(env: &Env) -> Result {
    let Pair { mut worker, a, .. } = Pair::of(env, impatient(env))?;
    env.sim().set_port_up(1, false);
    assert_unreachable(&mut worker, a)?;
    let new = connect(&mut worker, reliable(env), reliable(env));
    refused(new, ErrorKind::Unreachable, &["port 1"]);

    env.sim().set_port_up(1, true);
    let (c, d) = connect(&mut worker, reliable(env), reliable(env))?;
    ping(&mut worker, c, d)
}

test!(the_default_port_is_one_that_is_up, Sim, Mlx5);
fn the_default_port_is_one_that_is_up(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.ports(2))?;
    nic.set_port_up(1, false);
    let Pair { mut worker, a, b, .. } = Pair::within(worker_at(env, &nic)?, Rc::new().into())?;
    assert_eq!(worker.query_qp(a)?.port, Some(2));
    ping(&mut worker, a, b)
}

test!(ports_of_different_mtus_agree_on_the_smaller, Sim, Rc);
fn ports_of_different_mtus_agree_on_the_smaller(env: &Env) -> Result {
    let other = env.another_sim(|nic| nic.mtu(1024))?;
    let (mut near, mut far) = (worker(env)?, worker_at(env, &other)?);
    let (a, b) = connect_across(&mut near, &mut far, reliable(env))?;
    assert_eq!([near.query_qp(a)?.mtu, far.query_qp(b)?.mtu], [Mtu::from_bytes(1024); 2]);
    deliver((&mut near, a), (&mut far, b), 10_000)?;
    deliver((&mut far, b), (&mut near, a), 10_000)
}

test!(the_default_gid_works_where_link_local_ones_reach_nobody, Sim, Roce, Rc);
fn the_default_gid_works_where_link_local_ones_reach_nobody(env: &Env) -> Result {
    env.sim().set_link_local_reachable(false);
    let Pair { mut worker, a, b, .. } = Pair::new(env)?;
    ping(&mut worker, a, b)?;

    let first = impatient(env).gid_index(0);
    let (c, _) = connect(&mut worker, first.clone(), first)?;
    assert_unreachable(&mut worker, c)
}

test!(a_gid_is_followed_when_it_moves_between_announcing_and_connecting, Sim, Roce, Rc);
fn a_gid_is_followed_when_it_moves_between_announcing_and_connecting(env: &Env) -> Result {
    let (nic, mut worker) = (env.sim(), worker(env)?);
    let qp = worker.create_qp(reliable(env))?;
    let (own, index) = (worker.endpoint(qp)?, worker.context().default_gid(1)?.index as usize);
    nic.set_gid(1, 9, nic.gid(1, index));
    nic.set_gid(1, index, None);
    worker.connect(qp, &own)?;
    ping(&mut worker, qp, qp)
}

test!(a_gid_that_leaves_fails_its_connection_and_refuses_a_new_one, Sim, Roce, Rc);
fn a_gid_that_leaves_fails_its_connection_and_refuses_a_new_one(env: &Env) -> Result {
    let Pair { mut worker, a, .. } = Pair::of(env, impatient(env))?;
    let qp = worker.create_qp(reliable(env))?;
    let stale = worker.endpoint(qp)?;
    env.sim().set_gid(1, worker.context().default_gid(1)?.index as usize, None);
    assert_unreachable(&mut worker, a)?;
    refused(worker.connect(qp, &stale), ErrorKind::Unreachable, &["exchange endpoints again"]);

    worker.connect(qp, &worker.endpoint(qp)?)?;
    ping(&mut worker, qp, qp)
}
