//! States and attributes, changed by hand.

use super::lone;
use crate::capability::Capability::Roce;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use crate::raw::{Rig, Way};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::SendWr;
use rdma_verbs::{AhAttr, AsyncEvent, GlobalRoute, Mtu, Qp, QpAttr, QpState};

/// The path from a queue pair's port to itself, as a C program would fill it in.
fn loopback(qp: &Qp) -> Result<AhAttr> {
    let port = qp.context().default_port()?;
    let entry = qp.context().default_gid(port.port)?;
    Ok(match port.lid {
        0 => AhAttr::to_gid(port.port, GlobalRoute::new(entry.gid, entry.index as u8)),
        lid => AhAttr::to_lid(port.port, lid),
    })
}

test!(a_reset_connection_is_taken_through_each_state_by_hand, Rc);
fn a_reset_connection_is_taken_through_each_state_by_hand(env: &Env) -> Result {
    let rig = Rig::new(env, Rc::new())?;
    rig.ping()?;
    for (qp, peer) in [(&rig.a, &rig.b), (&rig.b, &rig.a)] {
        let path = loopback(qp)?;
        let init =
            QpAttr::to(QpState::INIT).port(path.port).pkey_index(0).access(Access::REMOTE_READ);
        let rtr = QpAttr::to(QpState::RTR).path(path).mtu(Mtu::B1024).dest_qp_num(peer.qp_num());
        let rtr = rtr.rq_psn(77).max_dest_rd_atomic(4).min_rnr_timer(12);
        let rts = QpAttr::to(QpState::RTS)
            .sq_psn(77)
            .timeout(17)
            .retry_cnt(5)
            .rnr_retry(3)
            .max_rd_atomic(2);
        for step in [QpAttr::to(QpState::RESET), init, rtr, rts] {
            qp.modify(&step)?;
            assert_eq!(Some(qp.state()?), step.state);
        }
        let found = qp.query()?;
        let path = found.path.unwrap();
        let expected =
            QpAttr::to(QpState::RTS).port(path.port).pkey_index(0).access(Access::REMOTE_READ);
        let expected =
            expected.path(path).mtu(Mtu::B1024).dest_qp_num(peer.qp_num()).rq_psn(77).sq_psn(77);
        let expected = expected.max_dest_rd_atomic(4).min_rnr_timer(12).max_rd_atomic(2);
        assert_eq!(found, expected.timeout(17).retry_cnt(5).rnr_retry(3));
    }
    rig.ping()?;
    rig.a.modify(&QpAttr::new().min_rnr_timer(3))?;
    assert_eq!(rig.a.query()?.min_rnr_timer, Some(3));
    Ok(())
}

test!(a_reset_connection_connects_again_in_one_call, Rc);
fn a_reset_connection_connects_again_in_one_call(env: &Env) -> Result {
    let Rig { a, b, cq, pd, .. } = Rig::new(env, Rc::new())?;
    a.modify(&QpAttr::to(QpState::ERROR))?;
    refused(a.connect(&b.endpoint()?), ErrorKind::InvalidState, &["ERR"]);
    [&a, &b].into_iter().try_for_each(|qp| qp.modify(&QpAttr::to(QpState::RESET)))?;
    Rig::join(&pd, cq, a, b)?.ping()
}

test!(starting_leaves_a_connection_in_init, Rc);
fn starting_leaves_a_connection_in_init(env: &Env) -> Result {
    let qp = lone(env, Rc::new())?;
    qp.start().and(qp.start())?;
    assert_eq!(qp.state()?, QpState::INIT);
    Ok(())
}

test!(a_datagram_queue_pair_is_started_by_hand_or_in_one_call, Ud);
fn a_datagram_queue_pair_is_started_by_hand_or_in_one_call(env: &Env) -> Result {
    let (by_hand, started) = (lone(env, Ud::new())?, lone(env, Ud::new().qkey(0x77))?);
    let port = started.start().and_then(|()| started.query())?.port.unwrap();
    by_hand.modify(&QpAttr::to(QpState::INIT).port(port).pkey_index(0).qkey(0x77))?;
    by_hand.modify(&QpAttr::to(QpState::RTR))?;
    by_hand.modify(&QpAttr::to(QpState::RTS).sq_psn(0))?;
    let found = by_hand.query()?;
    assert_eq!((found.state, found.qkey, found.path), (Some(QpState::RTS), Some(0x77), None));
    assert_eq!(found, started.query()?);
    Ok(())
}

test!(a_bad_transition_names_the_state_and_the_attributes, Ud);
fn a_bad_transition_names_the_state_and_the_attributes(env: &Env) -> Result {
    let qp = lone(env, Ud::new())?;
    let leap = QpAttr::to(QpState::RTS).sq_psn(9);
    let error =
        refused(qp.modify(&leap), ErrorKind::InvalidInput, &["UD QP in RESET", "RTS", "sq_psn: 9"]);
    assert_eq!((error.verb(), error.errno()), (Some("ibv_modify_qp"), Some(libc::EINVAL)));
    refused(
        qp.modify(&QpAttr::to(QpState::INIT).port(9)),
        ErrorKind::InvalidInput,
        &["port number"],
    );
    assert_eq!(qp.state()?, QpState::RESET);
    Ok(())
}

test!(a_drained_send_queue_raises_its_event_and_resumes, Rxe);
fn a_drained_send_queue_raises_its_event_and_resumes(env: &Env) -> Result {
    let rig = Rig::new(env, Rc::new())?;
    rig.a.modify(&QpAttr::to(QpState::SQD).notify_drained(true))?;
    rig.post(Way::Classic, &mut [SendWr::send(1, &[rig.receive_one()?])])?;
    assert_eq!(rig.pd.context().wait_event(PATIENCE)?, AsyncEvent::SendQueueDrained(rig.a.id()));
    rig.take::<0>(Way::Classic)?;
    Ok(rig.a.modify(&QpAttr::to(QpState::RTS))?)
}

test!(efa_refuses_a_reset_that_libefa_would_not_survive, Efa);
fn efa_refuses_a_reset_that_libefa_would_not_survive(env: &Env) -> Result {
    let rig = Rig::new(env, Ud::new())?;
    refused(rig.a.modify(&QpAttr::to(QpState::RESET)), ErrorKind::Unsupported, &["create another"]);
    rig.ping()
}

test!(an_address_handle_is_made_by_hand_and_a_bad_one_names_its_path, Ud);
fn an_address_handle_is_made_by_hand_and_a_bad_one_names_its_path(env: &Env) -> Result {
    let mut rig = Rig::new(env, Ud::new())?;
    let path = loopback(&rig.a)?;
    rig.ah = Some(rig.pd.create_ah(&path)?);
    rig.ping()?;
    refused(rig.pd.create_ah(&AhAttr::to_lid(0, 1)), ErrorKind::InvalidInput, &["port number"]);
    if env.has(Roce) {
        let result = rig.pd.create_ah(&AhAttr::to_lid(path.port, 1));
        refused(result, ErrorKind::InvalidInput, &["ibv_create_ah", "LID 0x1"]);
    }
    Ok(())
}
