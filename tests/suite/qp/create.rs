//! What a queue pair is granted, and what is refused.

use super::lone;
use crate::capability::Capability::{Atomics, ExtendedQp, Iwarp};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Mtu, Qp, QpSpec, QpState, SendOps, Transport};

/// A transport that the device has.
fn any(env: &Env) -> QpSpec {
    if env.has(Iwarp) { Rc::default().into() } else { Ud::default().into() }
}

test!(a_queue_pair_is_granted_at_least_what_it_asks_for);
fn a_queue_pair_is_granted_at_least_what_it_asks_for(env: &Env) -> Result {
    let spec = any(env).send_depth(33).recv_depth(70).send_sge(2).recv_sge(2).max_inline(20);
    let (qp, other) = (lone(env, spec.clone())?, lone(env, spec.clone())?);
    let caps = qp.caps();
    assert!(caps.send_depth >= 33 && caps.recv_depth >= 70 && caps.max_inline >= 20, "{caps:?}");
    assert!(caps.send_sge >= 2 && caps.recv_sge >= 2, "{caps:?}");
    assert_eq!((caps.transport, qp.is_extended()), (spec.transport(), env.has(ExtendedQp)));
    assert!(qp.id() != other.id() && qp.qp_num() != other.qp_num());
    assert_eq!(qp.state()?, if env.has(Iwarp) { QpState::INIT } else { QpState::RESET });

    let ctx = qp.context().clone();
    qp.close()?;
    Ok(ctx.close()?)
}

test!(each_transport_has_its_operations, Rc, Uc, Ud);
fn each_transport_has_its_operations(env: &Env) -> Result {
    let sends = SendOps::SEND | SendOps::SEND_WITH_IMM;
    let writes = sends | SendOps::WRITE | SendOps::WRITE_WITH_IMM;
    let all = if env.has(Atomics) { SendOps::all() } else { writes | SendOps::READ };
    for (spec, transport, ops, connected) in [
        (QpSpec::from(Rc::new()), Transport::Rc, all, true),
        (Uc::new().into(), Transport::Uc, writes, true),
        (Ud::new().into(), Transport::Ud, sends, false),
    ] {
        let caps = *lone(env, spec)?.caps();
        assert_eq!((caps.transport, caps.ops), (transport, ops));
        assert_eq!((transport.is_connected(), transport.is_ordered()), (connected, connected));
    }
    Ok(())
}

test!(a_value_out_of_range_is_refused_by_name);
fn a_value_out_of_range_is_refused_by_name(env: &Env) -> Result {
    let (pd, spec) = (env.open()?.alloc_pd()?, || any(env));
    let (cq, mut worker) = (pd.context().create_cq(8)?, worker_on(env, &pd, 8)?);
    for (spec, name) in [
        (spec().send_depth(u32::MAX), "send_depth"),
        (spec().recv_depth(u32::MAX), "recv_depth"),
        (spec().send_sge(0), "send_sge"),
        (spec().send_sge(u32::MAX), "send_sge"),
        (spec().recv_sge(0), "recv_sge"),
        (spec().recv_sge(u32::MAX), "recv_sge"),
        (spec().max_inline(1 << 20), "max_inline"),
        (spec().max_inline(u32::MAX), "max_inline"),
        (spec().service_level(16), "service_level"),
        (spec().flow_label(1 << 20), "flow_label"),
        (spec().retries(8), "retries"),
        (spec().rnr_retries(8), "rnr_retries"),
        (spec().mtu(Mtu::from_raw(9)), "MTU"),
        (spec().port(0), "port"),
        (spec().port(200), "port"),
    ] {
        refused(Qp::builder(&pd, spec.clone(), &cq).build(), ErrorKind::InvalidInput, &[name]);
        refused(worker.create_qp(spec), ErrorKind::InvalidInput, &[name]);
    }
    Ok(())
}

test!(an_operation_that_the_transport_lacks_is_named, Ud);
fn an_operation_that_the_transport_lacks_is_named(env: &Env) -> Result {
    let ctx = env.open()?;
    let builder = Qp::builder(&ctx.alloc_pd()?, Ud::new(), &ctx.create_cq(8)?);
    refused(
        builder.send_ops(SendOps::SEND | SendOps::READ).build(),
        ErrorKind::Unsupported,
        &["UD", "READ"],
    );
    Ok(())
}

test!(a_workers_srq_means_nothing_outside_it, Srq);
fn a_workers_srq_means_nothing_outside_it(env: &Env) -> Result {
    let mut owner = worker(env)?;
    let spec = Rc::new().srq(owner.create_srq(&SrqOptions::new(4))?);
    refused(lone(env, spec.clone()), ErrorKind::InvalidInput, &["QpBuilder::srq"]);
    refused(worker_on(env, owner.pd(), 8)?.create_qp(spec), ErrorKind::UnknownId, &["SRQ"]);
    Ok(())
}

test!(efa_names_the_transport_to_use_instead_of_a_connection, Efa);
fn efa_names_the_transport_to_use_instead_of_a_connection(env: &Env) -> Result {
    refused(lone(env, Rc::new()), ErrorKind::Unsupported, &["no RC", "Srd"]);
    refused(worker(env)?.create_qp(Uc::new()), ErrorKind::Unsupported, &["no UC", "Srd"]);
    Ok(())
}

test!(iwarp_has_only_connections_and_only_through_the_manager, Iwarp);
fn iwarp_has_only_connections_and_only_through_the_manager(env: &Env) -> Result {
    refused(lone(env, Ud::new()), ErrorKind::Unsupported, &["iWARP", "UD"]);
    let result = lone(env, Rc::new())?.connect(&Endpoint::new(Transport::Rc, 1));
    refused(result, ErrorKind::Unsupported, &["connection manager", "`cm`"]);
    Ok(())
}

test!(a_depth_that_only_small_requests_reach_is_refused_with_one_that_fits, Mlx5);
fn a_depth_that_only_small_requests_reach_is_refused_with_one_that_fits(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let most = worker.context().attr().max_qp_wr;
    let created = worker.create_qp(Rc::new().send_depth(most));
    let error = refused(created, ErrorKind::InvalidInput, &["max_qp_wr", "send_depth", "SGEs"]);
    let text = error.to_string();
    let named = text.split("up to ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
    worker.create_qp(Rc::new().send_depth(named.expect("the error names a depth")))?;
    worker.create_qp(Rc::new().send_depth(most).send_sge(1).max_inline(0))?;
    Ok(worker.close()?)
}

test!(the_default_spec_has_room_for_inline_data);
fn the_default_spec_has_room_for_inline_data(env: &Env) -> Result {
    assert!(lone(env, any(env))?.caps().max_inline >= 32);
    Ok(())
}
