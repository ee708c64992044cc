//! Setting a port up, and querying it.

use super::rig::{self, Rig};
use super::standin;
use crate::capability::Capability::HblStandin;
use crate::fixture::refused;
use crate::harness::{Env, Result, test};
use rdma_verbs::hbl::*;
use rdma_verbs::{ErrorKind, Qp, Rc};

test!(a_query_gives_every_field, HblModel);
fn a_query_gives_every_field(env: &Env) -> Result {
    let options = PortOptions::new(8, 128).caps(PortCaps::ADVANCED);
    let rig = Rig::on(rig::open(env)?, 6, &options)?;
    let [first, _second, _third] = [rig.started()?, rig.started()?, rig.started()?];
    drop(first);
    let attr = rig.ctx.query_hbl_port(6)?;
    assert_eq!((attr.port, attr.macro_index, attr.lane, attr.advanced), (6, 2, 1, true));
    assert_eq!((attr.max_qps, attr.allocated_qps, attr.max_allocated_qp_num), (8192, 2, 3));
    assert_eq!(attr.max_cq_size, 8192);
    assert_eq!((attr.max_cqs, attr.max_fifos, attr.max_encaps), (14, 30, 2));
    let collective = [
        attr.max_scale_out_qps,
        attr.max_collective_qps,
        attr.base_scale_out_qp_num,
        attr.base_collective_qp_num,
        attr.collective_qps_offset,
    ];
    assert_eq!(collective, if env.has(HblStandin) { [64, 128, 8320, 8192, 6] } else { [0; 5] });
    Ok(())
}

test!(every_option_reaches_the_library, HblStandin);
fn every_option_reaches_the_library(env: &Env) -> Result {
    let options = PortOptions::new(9, 512)
        .memory(QueueMemory::DEVICE)
        .granularity(Granularity::B64)
        .caps(PortCaps::ADVANCED)
        .back_pressure_offsets(&Vec::from_iter(100..116));
    let ctx = rig::open(env)?;
    assert_eq!(ctx.set_up_port(3, &options)?.number(), 3);
    let array = ["max_num_of_wqs", "max_num_of_wqes_in_wq", "mem_id", "swq_granularity"];
    assert_eq!(standin::fields(array), [9, 512, 2, 1]);
    let others = ["port_num", "caps", "qp_wq_bp_offs[0]", "qp_wq_bp_offs[15]"];
    assert_eq!(standin::fields(others), [3, 1, 100, 115]);

    ctx.set_up_port(4, &PortOptions::new(2, 16).back_pressure_offsets(&[7]))?;
    assert_eq!(standin::fields(array), [2, 16, 1, 0]);
    assert_eq!(standin::fields(others), [4, 0, 7, 0]);
    Ok(())
}

test!(bad_options_are_refused_and_leave_the_port_free, HblModel);
fn bad_options_are_refused_and_leave_the_port_free(env: &Env) -> Result {
    let (ctx, good) = (rig::open(env)?, || PortOptions::new(8192, 32768));
    for (options, word) in [
        (PortOptions::new(0, 16), "queues is 0"),
        (PortOptions::new(1, 16), "2 to 8192"),
        (PortOptions::new(8193, 16), "2 to 8192"),
        (PortOptions::new(2, 0), "entries is 0"),
        (PortOptions::new(2, 8), "16 to 32768"),
        (PortOptions::new(2, 65536), "16 to 32768"),
        (PortOptions::new(2, 100), "power of two"),
        (good().memory(QueueMemory::from_raw(257)), "memory"),
        (good().granularity(Granularity::from_raw(256)), "granularity"),
        (good().back_pressure_offsets(&[0; 17]), "takes 16"),
    ] {
        let error = refused(ctx.set_up_port(1, &options), ErrorKind::InvalidInput, &[word]);
        assert_eq!(error.errno(), None, "{error}");
    }
    let unknown = good().caps(PortCaps::from_bits_retain(4));
    refused(ctx.set_up_port(1, &unknown), ErrorKind::Unsupported, &["0x4"]);
    ctx.set_up_port(1, &good())?;
    Ok(())
}

test!(adaptive_timeouts_are_refused_where_they_were_removed, HblModel);
fn adaptive_timeouts_are_refused_where_they_were_removed(env: &Env) -> Result {
    let options = PortOptions::new(2, 16).caps(PortCaps::ADAPTIVE_TIMEOUT);
    let port = rig::open(env)?.set_up_port(1, &options);
    match env.has(HblStandin).then(standin::release) {
        Some(118..) => drop(refused(port, ErrorKind::Unsupported, &["ADAPTIVE_TIMEOUT"])),
        Some(_) => assert_eq!((port?.number(), standin::fields(["caps"])), (1, [2])),
        None => assert_eq!(port?.number(), 1),
    }
    Ok(())
}

test!(ports_count_from_one, Hbl);
fn ports_count_from_one(env: &Env) -> Result {
    let ctx = rig::open(env)?;
    for port in [0, ctx.caps().ports.last().unwrap() + 1, 64, 255] {
        let words = [&*format!("no port {port},")];
        refused(ctx.set_up_port(port, &PortOptions::new(2, 16)), ErrorKind::InvalidInput, &words);
        refused(ctx.query_hbl_port(port), ErrorKind::InvalidInput, &words);
        refused(ctx.port(port), ErrorKind::InvalidInput, &words);
    }
    Ok(())
}

test!(a_port_is_set_up_once_before_its_use, Hbl);
fn a_port_is_set_up_once_before_its_use(env: &Env) -> Result {
    let (ctx, number, options) = (rig::open(env)?, rig::port_number(env), PortOptions::new(2, 16));
    refused(ctx.port(number), ErrorKind::InvalidState, &["not set up", "set_up_port"]);
    drop(ctx.set_up_port(number, &options)?);
    refused(ctx.set_up_port(number, &options), ErrorKind::InvalidState, &["already"]);
    Ok(ctx.clone().port(number)?.create_cq(CqType::QP, 4)?.close()?)
}

test!(the_cores_verbs_name_the_missing_set_up, HblModel);
fn the_cores_verbs_name_the_missing_set_up(env: &Env) -> Result {
    let ctx = HblContext::open_with(&rig::device(env)?, &rig::options(env)?.ports([1, 2]))?;
    let rig = Rig::on(ctx, 1, &PortOptions::new(2, 128))?;
    let qp = Qp::builder(&rig.pd, Rc::new().port(2), &rig.cq).build()?;
    refused(qp.start(), ErrorKind::InvalidState, &["set_up_port"]);
    refused(rig.ctx.create_cq(4), ErrorKind::InvalidState, &["every port", "set_up_port"]);
    rig.ctx.set_up_port(2, &PortOptions::new(2, 128))?;
    qp.start()?;
    Ok(rig.ctx.create_cq(4)?.close()?)
}

test!(a_port_that_is_down_is_not_a_lost_device, HblModel);
fn a_port_that_is_down_is_not_a_lost_device(env: &Env) -> Result {
    let rig = Rig::new(env)?;
    let (mut qp, down) = (rig.qp()?, ErrorKind::Unreachable);
    rig::take_port_down(env, 2);
    refused(rig.ctx.set_up_port(2, &PortOptions::new(2, 16)), down, &["is down", "port 2"]);
    rig::take_port_down(env, 1);
    refused(rig.port.create_cq(CqType::QP, 4), down, &["is down", "port 1"]);
    refused(rig.port.create_fifo(FifoType::DOORBELL), down, &["is down", "port 1"]);
    refused(rig.port.create_encap(&rig::vxlan()), down, &["is down", "port 1"]);
    refused(qp.start(&HblQpAttr::new()), down, &["is down"]);
    Ok(())
}
