//! Transfers between two processes, which are on two hosts if the row has them.

use crate::fixture::*;
use crate::harness::{Env, Link, Result, peer, test};
use rdma_verbs::QpSpec;
use rdma_verbs::prelude::*;

const LEN: usize = 300_000;

test!(another_process_is_read_written_and_told, Rdma);
fn another_process_is_read_written_and_told(env: &Env) -> Result {
    let (mut peer, mut worker) = (env.peer(lends_a_region)?, worker(env)?);
    let (pd, qp) = (worker.pd().clone(), connect_over(&mut peer, &mut worker, reliable(env))?);
    let far = RemoteRegion::from_bytes(&peer.recv()?)?;

    worker.post(qp, Op::read(pd.alloc_buf(LEN)?, far), 0)?;
    assert_same(worker.successes::<1>()?[0].data(), &pattern(1, LEN));
    worker.post(qp, Op::write(pd.buf_from(&pattern(2, LEN))?, far).with_imm(42), 1)?;
    worker.successes::<1>()?;
    peer.send([])?;
    peer.finish()
}

peer!(lends_a_region);
fn lends_a_region(env: &Env, link: &mut Link) -> Result {
    let mut worker = worker(env)?;
    let qp = connect_over(link, &mut worker, reliable(env))?;
    let region = region_of(worker.pd(), &pattern(1, LEN), READ_WRITE)?;
    worker.recv(qp, worker.pd().alloc_buf(0)?, 0)?;
    link.send(region.remote().to_bytes())?;

    let [told] = worker.successes()?;
    assert_eq!((told.kind(), told.imm(), told.len()), (OpKind::RecvWrite, Some(42), LEN));
    assert_same(&region.to_vec(..)?, &pattern(2, LEN));
    link.recv().map(drop)
}

test!(another_process_echoes_datagrams, Ud);
fn another_process_echoes_datagrams(env: &Env) -> Result {
    let (mut peer, mut worker) = (env.peer(echoes_datagrams)?, worker(env)?);
    let qp = connect_over(&mut peer, &mut worker, on_port(env, Ud::new()))?;
    peer.recv()?;
    for round in 0..10 {
        echo(&mut worker, qp, round)?;
    }
    Ok(())
}

test!(a_peer_that_dies_fails_each_request_and_its_successor_is_served, Reliable);
fn a_peer_that_dies_fails_each_request_and_its_successor_is_served(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let pool = worker.pd().alloc_pool(8, 64)?;
    for round in 0..2 {
        let mut peer = env.peer(echoes_reliably)?;
        let qp = connect_over(&mut peer, &mut worker, hasty(env))?;
        peer.recv()?;
        echo(&mut worker, qp, round)?;
        peer.kill();

        worker.recv(qp, pool.get().unwrap(), 0)?;
        (1..8).try_for_each(|tag| worker.post(qp, Op::send(pool.get().unwrap()), tag))?;
        let mut reports = vec![worker.report()?];
        worker.close_qp(qp)?;
        reports.extend(worker.report_list(7)?);
        reports.sort_by_key(Done::tag);
        assert_eq!(tags(&reports), Vec::from_iter(0..8));
        assert!(reports.iter().all(|done| !done.is_ok()), "{reports:?}");
    }
    assert_eq!(pool.available(), 8);
    Ok(())
}

fn echo(worker: &mut Worker, qp: QpId, round: u64) -> Result {
    worker.recv(qp, worker.pd().alloc_buf(200)?, 0)?;
    worker.post(qp, Op::send(worker.pd().buf_from(&pattern(round, 200))?), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), pattern(round, 200));
    Ok(())
}

peer!(echoes_datagrams);
fn echoes_datagrams(env: &Env, link: &mut Link) -> Result {
    serve(env, link, on_port(env, Ud::new()))
}

peer!(echoes_reliably);
fn echoes_reliably(env: &Env, link: &mut Link) -> Result {
    serve(env, link, reliable(env))
}

/// Sends back what arrives, until the process is killed.
fn serve(env: &Env, link: &mut Link, spec: QpSpec) -> Result {
    let mut worker = worker(env)?;
    let qp = connect_over(link, &mut worker, spec)?;
    for _ in 0..16 {
        worker.recv(qp, worker.pd().alloc_buf(200)?, 0)?;
    }
    link.send([])?;
    loop {
        let done = worker.report()?;
        if done.kind() == OpKind::Recv {
            worker.post(qp, Op::send(done.into_buf().unwrap()), 1)?;
        }
    }
}
