//! A failed request or queue pair says whom it was talking to.

use crate::capability::Capability;
use crate::fixture::{Reports, connect_across, hasty, reliable, worker, worker_on};
use crate::harness::{Env, Result, test};
use rdma_verbs::Error;
use rdma_verbs::prelude::*;
use std::net::Ipv6Addr;
use verbs_sim::Status;

/// How errors name the queue pair behind `endpoint`.
pub fn name(env: &Env, endpoint: &Endpoint) -> String {
    let address = match env.has(Capability::Infiniband) {
        true => format!("LID {:#x}", endpoint.lid()),
        false => Ipv6Addr::from(endpoint.gid()).to_canonical().to_string(),
    };
    format!("to QP {:#x} at {address}", endpoint.qp_num())
}

#[track_caller]
fn assert_names(error: &Error, worker: &Worker, words: &[&str]) {
    assert_eq!(error.device(), Some(worker.context().name()));
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}

test!(a_connections_error_names_the_device_the_qp_and_the_peer, Rc);
fn a_connections_error_names_the_device_the_qp_and_the_peer(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, hasty(env))?;
    let own = format!("on RC QP {:#x} ", near.endpoint(a)?.qp_num());
    let peer = name(env, &far.endpoint(b)?);
    far.close_qp(b)?;
    near.post(a, Op::send(near.pd().buf_from(b"anyone?")?), 0)?;
    let done = near.report()?;
    assert_names(&near.error_of(&done).unwrap(), &near, &["retries exceeded", &own, &peer]);
    assert_names(near.qp_error(a).unwrap(), &near, &[&own, &peer, "with MTU", "is running"]);
    near.close_qp(a)?;
    assert_names(&near.error_of(&done).unwrap(), &near, &["retries exceeded"]);
    Ok(())
}

test!(a_silent_peer_is_not_blamed_for_a_port_that_is_down, Sim, Rc);
fn a_silent_peer_is_not_blamed_for_a_port_that_is_down(env: &Env) -> Result {
    let other = env.another_sim(|nic| nic)?;
    let mut far = worker_on(env, &Context::open(other.name())?.alloc_pd()?, 64)?;
    let mut near = worker(env)?;
    let (a, _) = connect_across(&mut near, &mut far, hasty(env))?;
    env.sim().set_port_up(1, false);
    near.post(a, Op::send(near.pd().buf_from(b"anyone?")?), 0)?;
    assert!(!near.report()?.is_ok());
    assert_names(near.qp_error(a).unwrap(), &near, &["port 1 is down"]);
    Ok(())
}

test!(a_datagrams_error_names_the_peer_of_its_request, Sim, Ud);
fn a_datagrams_error_names_the_peer_of_its_request(env: &Env) -> Result {
    for names_its_peer in [false, true] {
        let mut worker = worker(env)?;
        let [qp, own, other] = [(); 3].map(|()| worker.create_qp(Ud::new()).unwrap());
        let [own, other] = [worker.endpoint(own)?, worker.endpoint(other)?];
        worker.connect(qp, &own)?;
        let (peer, send) = (worker.add_peer(qp, &other)?, Op::send(worker.pd().buf_from(b"x")?));
        env.sim().fail_request(1, Status::LocalProtection);
        worker.post(qp, if names_its_peer { send.to(peer) } else { send }, 0)?;
        worker.remove_peer(peer)?;
        let (done, to) = (worker.report()?, name(env, if names_its_peer { &other } else { &own }));
        assert!(done.sender().is_none());
        for error in worker.qp_error(qp).into_iter().chain([&worker.error_of(&done).unwrap()]) {
            assert_names(error, &worker, &["on UD QP", &to]);
        }
    }
    Ok(())
}

test!(an_efa_peer_that_never_answers_points_to_the_security_group, Sim, Efa);
fn an_efa_peer_that_never_answers_points_to_the_security_group(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let qp = worker.create_qp(reliable(env))?;
    let endpoint = worker.endpoint(qp)?;
    let peer = worker.add_peer(qp, &endpoint)?;
    for (status, is_named) in [(Status::Unreachable, true), (Status::RetryExceeded, false)] {
        env.sim().fail_request(1, status);
        worker.post(qp, Op::send(worker.pd().buf_from(b"x")?).to(peer), 0)?;
        let done = worker.report()?;
        assert_eq!(done.result().unwrap_err().to_string().contains("security group"), is_named);
        assert_names(&worker.error_of(&done).unwrap(), &worker, &["SRD", &name(env, &endpoint)]);
        assert!(worker.qp_error(qp).is_none());
    }
    Ok(())
}
