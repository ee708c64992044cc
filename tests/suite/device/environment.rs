//! The defaults that an operator sets in the environment.

use super::{add_address, worker_of};
use crate::capability::Capability::{Infiniband, Roce};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{AhAttr, GidSelector, QpSpec, defaults};

pub fn set(name: &str, value: &str) {
    // SAFETY: the only other threads are simulated devices', which never read the environment.
    unsafe { std::env::set_var(name, value) }
}

fn level_and_class(path: AhAttr) -> (u8, Option<u8>) {
    (path.service_level, path.grh.map(|route| route.traffic_class))
}

test!(the_class_and_the_level_are_on_every_path_unless_the_program_chooses, Sim, Mlx5, !Direct);
fn the_class_and_the_level_are_on_every_path_unless_the_program_chooses(env: &Env) -> Result {
    set("VERBS_TRAFFIC_CLASS", " 0x6a\r");
    set("VERBS_SERVICE_LEVEL", "3");
    let pd = env.open()?.alloc_pd()?;
    let (ctx, cq) = (pd.context(), pd.context().create_cq(8)?);
    // This gives InfiniBand a global route too.
    let own = ctx.default_gid(1)?.gid;
    let path = |spec: QpSpec| -> Result<_> {
        let qp = rdma_verbs::Qp::builder(&pd, spec.gid(GidSelector::address(own)), &cq).build()?;
        Ok(level_and_class(qp.path_to(&qp.endpoint()?)?))
    };
    for spec in [QpSpec::from(Rc::new()), Uc::new().into(), Ud::new().into()] {
        assert_eq!(path(spec.clone())?, (3, Some(106)));
        assert_eq!(path(spec.clone().traffic_class(0))?, (3, Some(0)));
        assert_eq!(path(spec.service_level(0))?, (0, Some(106)));
    }
    assert_eq!(level_and_class(AhAttr::resolve(ctx, 1, None, own)?), (3, Some(106)));

    let Pair { mut worker, a, b, .. } = Pair::new(env)?;
    let connected = level_and_class(worker.query_qp(a)?.path.unwrap());
    assert_eq!(connected, (3, env.has(Roce).then_some(106)));
    ping(&mut worker, a, b)
}

test!(a_bad_value_is_named_unless_the_program_overrules_it, Sim, Reliable, !Direct);
fn a_bad_value_is_named_unless_the_program_overrules_it(env: &Env) -> Result {
    let (mut worker, spec) = (worker(env)?, reliable(env));
    let port_of = |port| format!("{}:{port}", env.sim().name());
    for (name, values, overruled) in [
        ("VERBS_TRAFFIC_CLASS", ["256", "-1", "low"], spec.clone().traffic_class(0)),
        ("VERBS_SERVICE_LEVEL", ["16", "1,2", "\x1b[2J"], spec.clone().service_level(0)),
        ("VERBS_PKEY", ["0x8000", "0x10000", "ffff"], spec.clone().pkey_index(0)),
        ("VERBS_GID_SUBNET", ["192.0.2.0/33", "eth0", ","], spec.clone().gid_index(0)),
        ("VERBS_DEVICE", [&port_of("0"), &port_of("x"), &port_of("")], spec.clone().port(1)),
    ] {
        for value in values {
            set(name, value);
            let words = format!("{name} is {value:?}");
            refused(worker.create_qp(spec.clone()), ErrorKind::InvalidInput, &[&words]);
            let [shown] = &defaults::variables()[..] else { panic!("one variable is set") };
            refused(shown.value.clone(), ErrorKind::InvalidInput, &[&words]);
            worker.create_qp(overruled.clone())?;
        }
        set(name, " ");
    }
    assert!(defaults::variables().is_empty());
    let (a, b) = connect(&mut worker, spec.clone(), spec)?;
    ping(&mut worker, a, b)
}

test!(a_setting_is_ignored_where_it_cannot_apply, Sim, Reliable, !Direct);
fn a_setting_is_ignored_where_it_cannot_apply(env: &Env) -> Result {
    set("VERBS_TRAFFIC_CLASS", "106");
    set("VERBS_SERVICE_LEVEL", "9");
    if !env.has(Roce) {
        set("VERBS_GID_SUBNET", "192.0.2.0/24");
    }
    if !env.has(Infiniband) {
        set("VERBS_PKEY", "0x8001");
    }
    let Pair { mut worker, a, b, .. } = Pair::new(env)?;
    let ctx = Context::open_first()?;
    let path = AhAttr::resolve(&ctx, 1, None, ctx.default_gid(1)?.gid)?;
    assert_eq!(path.service_level, if env.has(Infiniband) { 9 } else { 0 });
    assert_eq!(defaults::pkey(&ctx, 1)?.value.index, 0);
    ping(&mut worker, a, b)
}

test!(the_operator_names_the_device_and_its_port, Sim, Mlx5, !Direct);
fn the_operator_names_the_device_and_its_port(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.ports(2))?;
    set("VERBS_DEVICE", nic.name());
    let chosen = defaults::device()?;
    assert_eq!((chosen.value.name(), chosen.value.default_port()?.port), (nic.name(), 1));
    assert!(chosen.reason.contains("VERBS_DEVICE"));

    set("VERBS_DEVICE", &format!("{}:2\n", nic.name()));
    let mut worker = worker_on(env, &Context::open_first()?.alloc_pd()?, 16)?;
    let (a, b) = connect(&mut worker, Rc::new().into(), Rc::new().port(1).into())?;
    assert_eq!((worker.query_qp(a)?.port, worker.query_qp(b)?.port), (Some(2), Some(1)));
    ping(&mut worker, a, b)?;
    assert_eq!(env.open()?.default_port()?.port, 1, "another device keeps its own default");

    // Traffic does not quietly move to a port that the operator did not choose.
    nic.set_port_up(2, false);
    refused(worker.context().default_port(), ErrorKind::Unreachable, &["VERBS_DEVICE", "down"]);
    let qp = worker.create_qp(Rc::new())?;
    refused(worker.endpoint(qp), ErrorKind::Unreachable, &["port 2 is down"]);

    set("VERBS_DEVICE", &format!("{}:3", nic.name()));
    refused(Context::open_first(), ErrorKind::InvalidInput, &["VERBS_DEVICE", "1 to 2"]);
    set("VERBS_DEVICE", "absent_9");
    refused(Context::open_first(), ErrorKind::NoDevice, &["VERBS_DEVICE", "absent_9", nic.name()]);
    Ok(env.open().map(drop)?)
}

#[cfg(all(feature = "mlx5", feature = "efa"))]
test!(a_vendors_first_device_is_the_operators_if_that_is_the_vendors, Sim, Mlx5, !Direct);
#[cfg(all(feature = "mlx5", feature = "efa"))]
fn a_vendors_first_device_is_the_operators_if_that_is_the_vendors(env: &Env) -> Result {
    use rdma_verbs::{efa::EfaContext, mlx5::Mlx5Context};
    let efa = || verbs_sim::Device::new(verbs_sim::Model::Efa);
    let (mlx5, first_efa, second_efa) = (env.another_sim(|nic| nic)?, efa()?, efa()?);
    for (named, expected) in [(&mlx5, [&mlx5, &first_efa]), (&second_efa, [env.sim(), &second_efa])]
    {
        set("VERBS_DEVICE", named.name());
        let opened = (Mlx5Context::open_first()?, EfaContext::open_first()?);
        assert_eq!([opened.0.name(), opened.1.name()], expected.map(verbs_sim::Device::name));
    }
    Ok(())
}

test!(the_operators_subnets_choose_the_gid_the_port_and_the_device, Sim, Roce, !Direct);
fn the_operators_subnets_choose_the_gid_the_port_and_the_device(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.ports(2))?;
    let four = add_address(&nic, 2, 8, "198.19.0.0");
    let six = add_address(&nic, 2, 9, "2001:db8::");
    for (subnets, expected) in [
        ("198.19.0.0/16", four),
        ("192.0.2.0/24, 2001:db8::/32, 198.19.0.0/16", six),
        ("198.19.0.0/16,2001:db8::/32", four),
    ] {
        set("VERBS_GID_SUBNET", subnets);
        let ctx = Context::open_first()?;
        assert_eq!((ctx.name(), ctx.default_port()?.port), (nic.name(), 2));
        assert_eq!(ctx.default_gid(2)?.gid, expected);
        let Pair { mut worker, a, b, .. } = Pair::within(worker_of(env, &nic)?, Rc::new().into())?;
        assert_eq!(worker.endpoint(a)?.gid(), expected);
        ping(&mut worker, a, b)?;
    }

    let mut worker = worker(env)?;
    let (qp, words) =
        (worker.create_qp(Rc::new())?, ["VERBS_GID_SUBNET", "198.19.0.0/16", "198.18."]);
    refused(worker.endpoint(qp), ErrorKind::Unreachable, &words);
    let own = QpSpec::from(Rc::new().gid("198.18.0.0/16".parse()?));
    let (a, b) = connect(&mut worker, own.clone(), own)?;
    ping(&mut worker, a, b)
}

test!(the_operator_names_the_partition, Sim, Infiniband);
fn the_operator_names_the_partition(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.pkeys(&[0xffff, 0x8001, 0x8002]))?;
    for value in ["0x8002", "2", "32770"] {
        set("VERBS_PKEY", value);
        assert_eq!(Context::open_first()?.name(), nic.name());
        let Pair { mut worker, a, b, .. } = Pair::within(worker_of(env, &nic)?, Rc::new().into())?;
        ping(&mut worker, a, b)?;
        let (first, second) = (Rc::new().pkey_index(0), Rc::new().pkey(0x8001));
        let qps = [a, worker.create_qp(first)?, worker.create_qp(second)?];
        assert_eq!(qps.map(|qp| worker.query_qp(qp).unwrap().pkey_index), [2, 0, 1].map(Some));
    }
    let lacking = worker(env)?.create_qp(Rc::new());
    refused(lacking, ErrorKind::Unreachable, &["VERBS_PKEY", "0x8002", "0xffff"]);
    Ok(())
}
