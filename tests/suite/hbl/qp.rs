//! A queue pair's way from RESET to RTS.

use super::rig::{self, ENTRIES, Rig, touch};
use super::standin;
use crate::fixture::refused;
use crate::harness::{Env, Result, test};
use rdma_verbs::hbl::*;
use rdma_verbs::{Access, AhAttr, ErrorKind, GlobalRoute, Mtu, QpAttr, QpState, Rc};

fn to_init(qp: &HblQp) -> QpAttr {
    QpAttr::to(QpState::INIT).port(qp.port().number()).pkey_index(0).access(Access::REMOTE_WRITE)
}

/// To a peer on its own port.
fn to_rtr(qp: &HblQp, peer: u32) -> Result<QpAttr> {
    let port = qp.port().number();
    let gid = qp.port().context().default_gid(port)?;
    let path = AhAttr::to_gid(port, GlobalRoute::new(gid.gid, gid.index as u8));
    let rtr = QpAttr::to(QpState::RTR).path(path).mtu(Mtu::B8192).dest_qp_num(peer).rq_psn(0);
    Ok(rtr.max_dest_rd_atomic(0).min_rnr_timer(1))
}

fn to_rts() -> QpAttr {
    QpAttr::to(QpState::RTS).timeout(13).retry_cnt(7).rnr_retry(7).sq_psn(0).max_rd_atomic(0)
}

test!(two_qps_connect_by_their_hardware_numbers, Hbl);
fn two_qps_connect_by_their_hardware_numbers(env: &Env) -> Result {
    let rig = Rig::new(env)?;
    let (mut a, mut b) = (rig.started()?, rig.started()?);
    let (to_a, to_b) = (a.endpoint()?, b.endpoint()?);
    assert_eq!([to_a.qp_num(), to_b.qp_num()], [a.qp_num()?, b.qp_num()?]);
    assert_ne!(to_a.qp_num(), to_b.qp_num());
    assert_eq!(rig.ctx.query_hbl_port(rig.port.number())?.max_allocated_qp_num, to_b.qp_num());

    let attr = HblQpAttr::new().caps(HblQpCaps::LOOPBACK);
    a.connect(&to_b, &attr)?;
    b.connect(&to_a, &attr)?;
    assert_eq!([a.state()?, b.state()?], [QpState::RTS; 2]);
    assert_eq!((a.query()?.dest_qp_num, a.query()?.access), (Some(to_b.qp_num()), None));
    assert_eq!(a.endpoint()?, to_a);
    let queues = [a.send_queue()?, a.recv_queue()?, b.send_queue()?, b.recv_queue()?];
    assert_eq!(std::collections::BTreeSet::from(queues.map(|queue| queue.as_ptr())).len(), 4);
    queues.into_iter().for_each(touch);
    Ok(())
}

test!(each_move_can_be_made_by_hand, Hbl);
fn each_move_can_be_made_by_hand(env: &Env) -> Result {
    let (rig, attr) = (Rig::new(env)?, HblQpAttr::new());
    let other = rig.port.create_cq(CqType::QP, 4)?;
    let mut qp = HblQp::builder(&rig.pd, Rc::new(), &rig.cq).recv_cq(&other).build()?;
    refused(other.close(), ErrorKind::Busy, &[]);
    for step in [to_init(&qp), to_rtr(&qp, 5)?, to_rts()] {
        qp.modify(&step, &attr)?;
        assert_eq!(qp.state().ok(), step.state);
    }
    let now = qp.query()?;
    assert_eq!((now.mtu, now.dest_qp_num, now.timeout), (Some(Mtu::B8192), Some(5), Some(13)));
    Ok(qp.close()?)
}

test!(every_attribute_reaches_the_library, HblStandin);
fn every_attribute_reaches_the_library(env: &Env) -> Result {
    let rig = Rig::new(env)?;
    let encaps = [rig.port.create_encap(&rig::vxlan())?, rig.port.create_encap(&rig::vxlan())?];
    let attr = HblQpAttr::new()
        .wq_type(WqType::SEND_RENDEZVOUS)
        .granularity(Granularity::B64)
        .caps(HblQpCaps::all() - HblQpCaps::ENCAP)
        .local_key(11)
        .remote_key(12)
        .priority(3)
        .congestion_window(14)
        .peer_entries(64)
        .encap(&encaps[1]);
    let names = ["wq_type", "wq_granularity", "caps", "local_key", "remote_key", "priority"];
    let others = ["congestion_wnd", "dest_wq_size", "encap_num", "qp_num_hint"];
    rig.ready(&attr)?;
    assert_eq!(standin::fields(names), [8, 1, 0x1f, 11, 12, 3]);
    assert_eq!(standin::fields(others), [14, 64, 1, 0]);
    rig.ready(&HblQpAttr::new())?;
    assert_eq!(standin::fields(names), [1, 0, 0, 0, 0, 1]);
    assert_eq!(standin::fields(others), [0; 4]);
    Ok(())
}

test!(every_type_of_queue_reaches_rts, HblModel);
fn every_type_of_queue_reaches_rts(env: &Env) -> Result {
    let rig = Rig::with(env, PortOptions::new(2, ENTRIES).granularity(Granularity::B64))?;
    let pairs = [WqType::RECV_RENDEZVOUS, WqType::READ_RENDEZVOUS].map(|one| one | WqType::WRITE);
    let caps = HblQpCaps::LOOPBACK | HblQpCaps::CONGESTION_CONTROL | HblQpCaps::COMPRESSION;
    for wq_type in WqType::all().iter().chain(pairs) {
        let qp = rig.ready(&HblQpAttr::new().wq_type(wq_type).caps(caps).peer_entries(ENTRIES))?;
        // SAFETY: the entries have the port's size, so this is the last byte of the queue.
        unsafe { qp.send_queue()?.as_ptr().add(ENTRIES as usize * 64 - 1).write_volatile(1) };
    }
    Ok(())
}

test!(a_wrong_order_names_the_missing_step, Hbl);
fn a_wrong_order_names_the_missing_step(env: &Env) -> Result {
    let (rig, attr, wrong) = (Rig::new(env)?, HblQpAttr::new(), ErrorKind::InvalidState);
    let (mut qp, peer) = (rig.qp()?, rig.started()?.endpoint()?);
    let rtr = to_rtr(&qp, peer.qp_num())?;
    refused(qp.qp_num(), wrong, &["`start`"]);
    refused(qp.endpoint(), wrong, &["`start`"]);
    refused(qp.connect(&peer, &attr), wrong, &["`start`"]);
    refused(qp.modify(&rtr, &attr), wrong, &["RTR needs INIT", "`start`"]);
    qp.start(&attr)?;
    refused(qp.start(&attr), wrong, &["`reset`"]);
    refused(qp.modify(&to_rts(), &attr), wrong, &["take it to RTR"]);
    refused(qp.send_queue(), wrong, &["needs RTS", "`connect`"]);
    qp.modify(&rtr, &attr)?;
    refused(qp.recv_queue(), wrong, &["take it to RTS"]);
    qp.modify(&to_rts(), &attr)?;
    refused(qp.connect(&peer, &attr), wrong, &["`reset`"]);
    refused(qp.modify(&to_rts(), &attr), wrong, &["`reset`"]);
    for state in [QpState::ERROR, QpState::SQD] {
        refused(qp.modify(&QpAttr::to(state), &attr), ErrorKind::Unsupported, &["cannot be moved"]);
    }
    assert_eq!(qp.state()?, QpState::RTS);
    Ok(())
}

test!(bad_attributes_are_refused_without_a_reset, HblModel);
fn bad_attributes_are_refused_without_a_reset(env: &Env) -> Result {
    let (rig, new, invalid) = (Rig::new(env)?, HblQpAttr::new, ErrorKind::InvalidInput);
    let mut qp = rig.started()?;
    let (peer, rtr) = (qp.endpoint()?, to_rtr(&qp, 1)?);
    let elsewhere = rig.ctx.set_up_port(2, &PortOptions::new(2, 16))?.create_encap(&rig::vxlan())?;
    for (attr, word) in [
        (new().wq_type(WqType::empty()), "cannot be none"),
        (new().wq_type(WqType::WRITE | WqType::SEND_RENDEZVOUS), "WRITE | SEND_RENDEZVOUS"),
        (new().granularity(Granularity::from_raw(2)), "granularity"),
        (new().peer_entries(100), "power of two"),
        (new().caps(HblQpCaps::ENCAP), "HblQpAttr::encap"),
        (new().encap(&elsewhere), "on port 2, not on port 1"),
    ] {
        refused(qp.connect(&peer, &attr), invalid, &[word]);
    }
    let migrate = new().caps(HblQpCaps::from_bits_retain(0x40));
    refused(qp.connect(&peer, &migrate), ErrorKind::Unsupported, &["0x40"]);
    for (step, word) in [
        (QpAttr::new().timeout(1), "only with its state"),
        (QpAttr::to(QpState::RTR).mtu(Mtu::B1024), "needs path, dest_qp_num"),
        (rtr.path(AhAttr::to_lid(2, 0)), "not on 2"),
        (rtr.mtu(Mtu::from_raw(7)), "MTU"),
    ] {
        refused(qp.modify(&step, &new()), invalid, &[word]);
    }
    assert_eq!((qp.state()?, qp.endpoint()?), (QpState::INIT, peer));
    qp.modify(&rtr, &new())?;
    refused(qp.modify(&to_rts().timeout(32), &new()), invalid, &["0 to 31"]);
    Ok(qp.modify(&to_rts(), &new())?)
}

test!(the_public_library_does_not_drop_a_capability_in_silence, Hbl, Sim);
fn the_public_library_does_not_drop_a_capability_in_silence(env: &Env) -> Result {
    let attr = HblQpAttr::new().caps(HblQpCaps::SELECTIVE_ACK);
    refused(Rig::new(env)?.ready(&attr), ErrorKind::Unsupported, &["SELECTIVE_ACK"]);
    Ok(())
}

test!(a_qp_must_fit_its_port_and_its_cqs, HblModel);
fn a_qp_must_fit_its_port_and_its_cqs(env: &Env) -> Result {
    let (rig, invalid) = (Rig::new(env)?, ErrorKind::InvalidInput);
    let builder = |depth, cq| HblQp::builder(&rig.pd, Rc::new().send_depth(depth), cq);
    refused(builder(ENTRIES + 1, &rig.cq).build(), invalid, &["send_depth is 257", "256"]);
    let congestion = rig.port.create_cq(CqType::CONGESTION_CONTROL, 4)?;
    refused(builder(1, &congestion).build(), invalid, &["congestion control CQ"]);
    refused(builder(1, &rig.cq).recv_cq(&congestion).build(), invalid, &["congestion control CQ"]);
    let elsewhere = rig.ctx.set_up_port(2, &PortOptions::new(2, 16))?.create_cq(CqType::QP, 4)?;
    refused(builder(1, &rig.cq).recv_cq(&elsewhere).build(), invalid, &["on port 2"]);

    let mut qp = builder(ENTRIES, &rig.cq).build()?;
    qp.start(&HblQpAttr::new())?;
    Ok(qp.connect(&qp.endpoint()?, &HblQpAttr::new())?)
}

test!(a_port_has_one_qp_fewer_than_queues, HblModel);
fn a_port_has_one_qp_fewer_than_queues(env: &Env) -> Result {
    let (rig, attr) = (Rig::with(env, PortOptions::new(3, ENTRIES))?, HblQpAttr::new());
    let (mut first, second, mut third) = (rig.started()?, rig.started()?, rig.qp()?);
    refused(third.start(&attr), ErrorKind::OutOfMemory, &["work queues", "its limit is 2"]);
    first.reset()?;
    third.start(&attr)?;
    drop(second);
    Ok(first.start(&attr)?)
}

test!(a_reset_withdraws_the_number_and_the_queues, HblModel);
fn a_reset_withdraws_the_number_and_the_queues(env: &Env) -> Result {
    let (rig, attr) = (Rig::new(env)?, HblQpAttr::new());
    let mut qp = rig.ready(&attr)?;
    qp.reset()?;
    // libhbl goes on reporting the old addresses until the next RTS.
    refused(qp.qp_num(), ErrorKind::InvalidState, &["RESET"]);
    refused(qp.send_queue(), ErrorKind::InvalidState, &["RESET"]);
    qp.start(&attr)?;
    refused(qp.recv_queue(), ErrorKind::InvalidState, &["INIT"]);
    qp.connect(&qp.endpoint()?, &attr)?;
    [qp.send_queue()?, qp.recv_queue()?].into_iter().for_each(touch);
    Ok(())
}

test!(queues_in_device_memory_are_not_handed_out, Hbl);
fn queues_in_device_memory_are_not_handed_out(env: &Env) -> Result {
    let rig = Rig::with(env, PortOptions::new(2, ENTRIES).memory(QueueMemory::DEVICE))?;
    let qp = rig.ready(&HblQpAttr::new())?;
    refused(qp.send_queue(), ErrorKind::Unsupported, &["device memory"]);
    refused(qp.recv_queue(), ErrorKind::Unsupported, &["device memory"]);
    Ok(())
}

test!(a_move_that_the_driver_refuses_ends_in_reset, HblModel);
fn a_move_that_the_driver_refuses_ends_in_reset(env: &Env) -> Result {
    let (rig, attr) = (Rig::with(env, PortOptions::new(2, ENTRIES))?, HblQpAttr::new());
    let mut qp = rig.started()?;
    let beyond_the_hardware = to_rtr(&qp, 1 << 16)?;
    refused(qp.modify(&beyond_the_hardware, &attr), ErrorKind::InvalidInput, &["back in RESET"]);
    assert_eq!(qp.state()?, QpState::RESET);
    refused(qp.qp_num(), ErrorKind::InvalidState, &["RESET"]);
    qp.start(&attr)?;
    Ok(qp.connect(&qp.endpoint()?, &attr)?)
}

test!(a_move_that_the_kernel_refuses_keeps_the_number, HblModel);
fn a_move_that_the_kernel_refuses_keeps_the_number(env: &Env) -> Result {
    let (rig, attr) = (Rig::new(env)?, HblQpAttr::new());
    let mut qp = rig.started()?;
    let (endpoint, not_for_rc) = (qp.endpoint()?, to_rtr(&qp, 1)?.qkey(1));
    let error =
        refused(qp.modify(&not_for_rc, &attr), ErrorKind::InvalidInput, &["hbldv_modify_qp"]);
    assert!(!error.to_string().contains("RESET"), "{error}");
    assert_eq!(qp.endpoint()?, endpoint);
    Ok(qp.connect(&endpoint, &attr)?)
}

test!(a_qp_keeps_its_encapsulation_alive, HblModel);
fn a_qp_keeps_its_encapsulation_alive(env: &Env) -> Result {
    let rig = Rig::new(env)?;
    let (before, encap) = (rig::live_objects(env), rig.port.create_encap(&rig::vxlan())?);
    let qp = rig.ready(&HblQpAttr::new().encap(&encap))?;
    refused(encap.close(), ErrorKind::Busy, &["encapsulation is still in use"]);
    assert_eq!(rig::live_objects(env), before + 2);
    qp.close()?;
    assert_eq!(rig::live_objects(env), before);
    drop(rig);
    rig::assert_clean(env);
    Ok(())
}
