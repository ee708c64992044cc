//! Opening a device, and its capabilities.

use crate::capability::Capability;
use crate::fixture::{Pair, ping, refused, reliable, worker_on};
use crate::harness::{Env, Result, test};
use rdma_verbs::mlx5::*;
use rdma_verbs::prelude::*;
use rdma_verbs::{Device, Qp};

test!(an_mlx5_context_is_a_context, Mlx5);
fn an_mlx5_context_is_a_context(env: &Env) -> Result {
    let device = env.open()?.device().clone();
    assert!(Mlx5Context::is_supported(&device));
    let ctx = Mlx5Context::open(device.name())?;
    assert_eq!(ctx.name(), device.name());
    assert_eq!(Mlx5Context::try_from(device.open()?)?.caps(), ctx.caps());

    let Pair { mut worker, pd, a, b } =
        Pair::within(worker_on(env, &ctx.alloc_pd()?, 16)?, reliable(env))?;
    ping(&mut worker, a, b)?;
    assert_eq!(pd.context(), &Context::from(ctx.clone()));
    refused(ctx.clone().close(), ErrorKind::Busy, &["in use"]);
    drop((worker, pd));
    Ok(ctx.close()?)
}

test!(each_generation_reports_its_own_capabilities, Mlx5, Sim);
fn each_generation_reports_its_own_capabilities(env: &Env) -> Result {
    let formats = [Compression::HASH, Compression::CHECKSUM, Compression::CHECKSUM_STRIDE_INDEX];
    for (profile, count, wide) in
        [("connectx-7", 3, true), ("connectx-4", 2, false), ("connect-ib", 0, false)]
    {
        let nic = env.another_sim(|builder| builder.profile(profile))?;
        let caps = Mlx5Context::open(nic.name())?.caps().clone();
        let compression = caps.compression.expect("every release reports this");
        assert_eq!(compression.formats, formats[..count], "{profile}");
        assert_eq!(compression.max_entries > 0, count > 0);
        assert_eq!(caps.flags.contains(Mlx5Flags::CQE_128B_PAD), wide);
        assert_eq!(caps.flags.contains(Mlx5Flags::CQE_128B_COMP), wide);
        assert!(caps.flags.contains(Mlx5Flags::CQE_V1));
    }
    Ok(())
}

test!(what_the_library_does_not_return_is_none, Mlx5, Sim);
fn what_the_library_does_not_return_is_none(env: &Env) -> Result {
    let ctx = Mlx5Context::open(env.sim().name())?;
    // The simulated device is in no bond, and places data in order.
    assert_eq!((ctx.caps().lag_ports, ctx.caps().out_of_order), (None, None));
    let release = ctx.device().library().release();
    if env.has(Capability::RdmaCore65) || release == Some(44) {
        assert_eq!(ctx.caps().max_dc_rd_atom.is_some(), release != Some(44));
    }
    Ok(())
}

test!(a_refused_open_names_its_flags, Mlx5, Sim);
fn a_refused_open_names_its_flags(env: &Env) -> Result {
    Mlx5Context::open_with(&Device::find(env.sim().name())?, OpenFlags::DEVX)?.close()?;
    let nic = env.another_sim(|nic| nic.devx(false))?;
    let device = Device::find(nic.name())?;
    let opened = Mlx5Context::open_with(&device, OpenFlags::DEVX);
    refused(opened, ErrorKind::Unsupported, &["mlx5dv_open_device", "DEVX"]);
    let opened = Mlx5Context::open_with(&device, OpenFlags::from_bits_retain(1 << 20));
    assert!(opened.is_err_and(|error| error.to_string().contains("0x100000")));
    assert_eq!(nic.live_objects(), []);
    Ok(())
}

test!(the_first_mlx5_device_is_one_whose_port_is_up, Mlx5, Sim);
fn the_first_mlx5_device_is_one_whose_port_is_up(env: &Env) -> Result {
    let _other_vendor = verbs_sim::Device::new(verbs_sim::Model::Efa)?;
    let second = env.another_sim(|builder| builder)?;
    env.sim().set_port_up(1, false);
    let ctx = Mlx5Context::open_first()?;
    assert!(ctx.name() == second.name() || !ctx.device().is_simulated(), "{ctx:?}");
    Ok(())
}

test!(another_vendors_device_is_refused_by_every_entry, !Mlx5, !Hbl);
fn another_vendors_device_is_refused_by_every_entry(env: &Env) -> Result {
    let ctx = env.open()?;
    let (kind, words) = (ErrorKind::Unsupported, [ctx.name(), "not an mlx5 device"]);
    assert!(!Mlx5Context::is_supported(ctx.device()));
    refused(Mlx5Context::open(ctx.name()), kind, &words);
    refused(Mlx5Context::try_from(ctx.clone()), kind, &words);
    refused(Mlx5Cq::new(&ctx, 16), kind, &words);

    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(16)?);
    let (own, flagged) = match env.has(Capability::Ud) {
        true => (rdma_verbs::QpSpec::from(Ud::new()), Mlx5QpSpec::ud()),
        false => (Rc::new().into(), Mlx5QpSpec::rc()),
    };
    refused(Qp::builder(&pd, flagged, &cq).build(), kind, &words);
    refused(Qp::builder(&pd, Dci::new(), &cq).build(), kind, &[ctx.name(), "DCI"]);
    refused(QpRings::of(&Qp::builder(&pd, own, &cq).build()?), kind, &words);
    if env.has(Capability::Srq) {
        refused(SrqRing::of(&pd.create_srq(&SrqOptions::new(4))?), kind, &words);
    }
    Ok(())
}

test!(a_machine_without_mlx5_says_what_it_has, Guest);
fn a_machine_without_mlx5_says_what_it_has(env: &Env) -> Result {
    refused(Mlx5Context::open_first(), ErrorKind::NoDevice, &["no mlx5", env.open()?.name()]);
    Ok(())
}
