//! `random_qkey`: a datagram reaches only the queue pair whose endpoint it was sent to.

use crate::capability::Capability::Efa;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::QpSpec;
use rdma_verbs::prelude::*;
use std::collections::HashSet;

/// SRD on EFA, and otherwise UD.
fn datagrams(env: &Env) -> QpSpec {
    if env.has(Efa) { reliable(env) } else { on_port(env, Ud::new()) }
}

test!(each_queue_pair_of_a_spec_draws_its_own_key, Ud);
fn each_queue_pair_of_a_spec_draws_its_own_key(env: &Env) -> Result {
    let (mut worker, spec) = (worker(env)?, datagrams(env).qkey(5).random_qkey());
    let mut keys = HashSet::new();
    for _ in 0..8 {
        let qp = worker.create_qp(spec.clone())?;
        let key = worker.endpoint(qp)?.key();
        assert_eq!(worker.query_qp(qp)?.qkey.map(u64::from), Some(key));
        assert!(key < 1 << 31 && keys.insert(key), "{key:#x} after {keys:x?}");
    }
    let fixed = worker.create_qp(spec.qkey(5))?;
    assert_eq!(worker.endpoint(fixed)?.key(), 5);
    Ok(())
}

test!(a_message_for_a_closed_queue_pair_does_not_reach_its_successor, Sim, Efa);
fn a_message_for_a_closed_queue_pair_does_not_reach_its_successor(env: &Env) -> Result {
    let (mut near, mut far, spec) = (worker(env)?, worker(env)?, reliable(env).random_qkey());
    let (sender, first) = (near.create_qp(spec.clone())?, far.create_qp(spec.clone())?);
    let old = far.endpoint(first)?;
    far.close_qp(first)?;
    let successor = far.create_qp(spec)?;
    let new = far.endpoint(successor)?;
    assert_eq!(new.qp_num(), old.qp_num(), "the number was not used again");
    far.recv(successor, far.pd().alloc_buf(8)?, 0)?;

    for (endpoint, text, arrives) in [(old, b"stale", false), (new, b"fresh", true)] {
        let peer = near.add_peer(sender, &endpoint)?;
        near.post(sender, Op::send_inline(text).to(peer), 1)?;
        assert_eq!(near.report()?.is_ok(), arrives);
    }
    assert_eq!(far.successes::<1>()?[0].data(), b"fresh");
    Ok(())
}

test!(a_reply_needs_the_endpoint_of_a_sender_whose_key_is_not_shared, Ud, !Efa);
fn a_reply_needs_the_endpoint_of_a_sender_whose_key_is_not_shared(env: &Env) -> Result {
    let (mut worker, spec) = (worker(env)?, datagrams(env).random_qkey());
    let (client, server) = (worker.create_qp(spec.clone())?, worker.create_qp(spec)?);
    worker.connect(client, &worker.endpoint(server)?)?;
    worker.recv(server, worker.pd().alloc_buf(8)?, 0)?;
    worker.post(client, Op::send_inline(b"ping"), 1)?;
    let sender = worker.successes::<2>()?[0].sender().unwrap();
    refused(worker.reply_to(&sender), ErrorKind::NoDestination, &["Q_Key", "add_peer"]);

    let added = worker.add_peer(server, &worker.endpoint(client)?)?;
    assert_eq!(worker.reply_to(&sender)?, added);
    worker.recv(client, worker.pd().alloc_buf(8)?, 0)?;
    worker.post(server, Op::send_inline(b"pong").to(added), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"pong");
    Ok(())
}
