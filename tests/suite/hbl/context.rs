//! Opening and closing a device.

use super::rig::{self, Rig};
use super::standin;
use crate::capability::Capability::HblStandin;
use crate::fixture::{PATIENCE, refused};
use crate::harness::{Env, Result, test};
use rdma_verbs::hbl::*;
use rdma_verbs::{AsyncEvent, CompletionQueue, Context, CqOptions, ErrorKind, Rc};
use std::fs::File;
use std::os::fd::AsRawFd;

test!(every_release_gives_the_same_ports, HblModel);
fn every_release_gives_the_same_ports(env: &Env) -> Result {
    let (ctx, release) = (rig::open(env)?, env.has(HblStandin).then(standin::release));
    let caps = ctx.caps();
    assert_eq!(caps.ports, Vec::from_iter(1..=24));
    assert!(caps.flags.contains(HblFlags::CONGESTION_CONTROL));
    assert_eq!(caps.flags.contains(HblFlags::COLLECTIVES), release.is_some());
    assert_eq!(caps.external_ports, if release >= Some(117) { vec![9, 23, 24] } else { vec![] });
    assert_eq!(
        caps.hardware_ports,
        Vec::from_iter(if release >= Some(118) { 0..24 } else { 0..0 })
    );
    assert_eq!(ctx.attr().vendor_id, 0x1da3);
    Ok(())
}

test!(a_context_has_only_the_ports_that_it_asked_for, HblModel);
fn a_context_has_only_the_ports_that_it_asked_for(env: &Env) -> Result {
    let ctx = HblContext::open_with(&rig::device(env)?, &rig::options(env)?.ports([24, 2]))?;
    assert_eq!(ctx.caps().ports, [2, 24]);
    let options = PortOptions::new(2, 128);
    refused(ctx.set_up_port(1, &options), ErrorKind::InvalidInput, &["no port 1", "[2, 24]"]);
    let rig = Rig::on(ctx, 24, &options)?;
    assert_eq!(rig.ready(&HblQpAttr::new())?.query()?.port, Some(24));
    Ok(())
}

test!(a_bad_list_of_ports_is_refused, Hbl);
fn a_bad_list_of_ports_is_refused(env: &Env) -> Result {
    let (device, options) = (rig::device(env)?, rig::options(env)?);
    let cases: [(&[u8], _); 4] =
        [(&[], "empty"), (&[1, 0], "count from 1"), (&[64], "no port 64"), (&[63], "63")];
    for (ports, word) in cases {
        let opened = HblContext::open_with(&device, &options.clone().ports(ports.to_vec()));
        refused(opened, ErrorKind::InvalidInput, &[device.name(), word]);
    }
    Ok(HblContext::open_with(&device, &options)?.close()?)
}

test!(the_accelerator_is_found_and_closed_again, HblModel);
fn the_accelerator_is_found_and_closed_again(env: &Env) -> Result {
    // The simulator lends the stand-in's first device a node.
    let _node =
        env.has(HblStandin).then(|| verbs_sim::Device::new(verbs_sim::Model::Hbl)).transpose()?;
    for open in [HblContext::open_first, || HblContext::open("hbl_0")] {
        let ctx = open()?;
        let link = format!("/proc/self/fd/{}", ctx.accelerator().as_raw_fd());
        assert_eq!(ctx.name(), "hbl_0");
        assert_eq!(std::fs::read_link(&link)?.to_str(), Some("/dev/null"));
        ctx.close()?;
        assert!(std::fs::read_link(&link).is_err());
    }
    rig::assert_clean(env);
    Ok(())
}

test!(the_first_free_device_is_opened, Hbl, Sim);
fn the_first_free_device_is_opened(env: &Env) -> Result {
    let (second, _sim) = rig::another(env)?;
    let (a, b) = (HblContext::open_first()?, HblContext::open_first()?);
    assert_eq!([a.name(), b.name()], [env.sim().name(), second.name()]);
    refused(HblContext::open_first(), ErrorKind::Busy, &[a.name()]);
    Ok(())
}

test!(a_callers_accelerator_stays_open_as_long_as_the_context, HblModel);
fn a_callers_accelerator_stays_open_as_long_as_the_context(env: &Env) -> Result {
    let file = tempfile::tempfile()?;
    let (fd, options) = (file.as_raw_fd(), OpenOptions::new().accelerator(file));
    let is_open = || std::fs::read_link(format!("/proc/self/fd/{fd}")).is_ok();
    let ctx = HblContext::open_with(&rig::device(env)?, &options)?;
    assert_eq!(ctx.accelerator().as_raw_fd(), fd);
    let pd = Context::from(ctx).alloc_pd()?;
    drop(options);
    assert!(is_open());
    drop(pd);
    assert!(!is_open());
    rig::assert_clean(env);
    Ok(())
}

test!(a_read_only_accelerator_is_refused, Hbl);
fn a_read_only_accelerator_is_refused(env: &Env) -> Result {
    let file = tempfile::NamedTempFile::new()?;
    let options = OpenOptions::new().accelerator(File::open(file.path())?);
    let opened = HblContext::open_with(&rig::device(env)?, &options);
    refused(opened, ErrorKind::InvalidInput, &["reading and writing"]);
    Ok(())
}

test!(a_device_cannot_be_opened_twice, Hbl);
fn a_device_cannot_be_opened_twice(env: &Env) -> Result {
    let (device, options) = (rig::device(env)?, rig::options(env)?);
    let both_are_refused = || {
        refused(HblContext::open_with(&device, &options), ErrorKind::Busy, &[device.name()]);
        refused(device.open(), ErrorKind::Busy, &["one context"]);
    };
    // A child is enough to keep it open.
    let pd = HblContext::open_with(&device, &options)?.alloc_pd()?;
    both_are_refused();
    drop(pd);
    let plain = device.open()?;
    both_are_refused();
    plain.close()?;
    Ok(HblContext::open_with(&device, &options)?.close()?)
}

test!(a_plain_open_never_gets_another_devices_context, HblModel);
fn a_plain_open_never_gets_another_devices_context(env: &Env) -> Result {
    let (first, (second, _sim)) = (rig::device(env)?.open()?, rig::another(env)?);
    refused(second.open(), ErrorKind::Busy, &["one plain open", first.name()]);
    let direct = HblContext::open_with(&second, &rig::options(env)?)?;
    assert_ne!(direct.as_raw(), first.as_raw());
    Ok(())
}

test!(threads_open_and_close_devices_at_once, HblModel);
fn threads_open_and_close_devices_at_once(env: &Env) -> Result {
    let (first, (second, _sim), options) =
        (rig::device(env)?, rig::another(env)?, rig::options(env)?);
    let rounds = env.size(200, 10);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..rounds).for_each(|_| drop(first.open().unwrap())));
        (0..rounds).for_each(|_| drop(HblContext::open_with(&second, &options).unwrap()));
    });
    rig::assert_clean(env);
    Ok(())
}

test!(a_context_has_one_domain, Hbl);
fn a_context_has_one_domain(env: &Env) -> Result {
    let ctx = rig::open(env)?;
    let pd = ctx.alloc_pd()?;
    refused(ctx.alloc_pd(), ErrorKind::Busy, &["one protection domain"]);
    pd.close()?;
    Ok(ctx.alloc_pd()?.close()?)
}

test!(objects_of_two_contexts_do_not_mix, HblModel);
fn objects_of_two_contexts_do_not_mix(env: &Env) -> Result {
    let (ours, (second, _sim)) = (Rig::new(env)?, rig::another(env)?);
    let theirs = HblContext::open_with(&second, &rig::options(env)?)?;
    let theirs = Rig::on(theirs, ours.port.number(), &PortOptions::new(2, 128))?;
    let wrong = ErrorKind::WrongDomain;
    refused(HblQp::builder(&ours.pd, Rc::new(), &theirs.cq).build(), wrong, &["CQ"]);
    let mixed = HblQp::builder(&ours.pd, Rc::new(), &ours.cq).recv_cq(&theirs.cq);
    refused(mixed.build(), wrong, &["receive CQ"]);
    let attr = HblQpAttr::new().encap(&theirs.port.create_encap(&rig::vxlan())?);
    refused(ours.ready(&attr), wrong, &["encapsulation", second.name()]);
    let options = CqOptions::new(4).channel(&theirs.ctx.create_comp_channel()?);
    refused(ours.port.create_cq(CqType::QP, options), wrong, &["channel"]);
    Ok(())
}

test!(intels_objects_never_reach_the_systems_verbs, HblStandin);
fn intels_objects_never_reach_the_systems_verbs(env: &Env) -> Result {
    let (rig, nic) = (Rig::new(env)?, verbs_sim::Device::new(verbs_sim::Model::Mlx5)?);
    let pd = Context::open(nic.name())?.alloc_pd()?;
    refused(HblQp::builder(&pd, Rc::new(), &rig.cq).build(), ErrorKind::WrongDomain, &["hbl_0"]);
    assert_eq!(rig.cq.context(), &*rig.ctx);
    Ok(())
}

test!(handles_drop_in_any_order, HblModel);
fn handles_drop_in_any_order(env: &Env) -> Result {
    for seed in 0..env.size(50, 8) {
        let rig = Rig::new(env)?;
        let (fifo, encap) =
            (rig.port.create_fifo(FifoType::DOORBELL)?, rig.port.create_encap(&rig::vxlan())?);
        let qp = rig.ready(&HblQpAttr::new().encap(&encap))?;
        let Rig { ctx, port, pd, cq } = rig;
        let mut handles: [Box<dyn Send + Sync>; 7] = [
            Box::new(ctx),
            Box::new(port),
            Box::new(pd),
            Box::new(cq),
            Box::new(fifo),
            Box::new(encap),
            Box::new(qp),
        ];
        fastrand::Rng::with_seed(seed).shuffle(&mut handles);
        drop(handles);
        rig::assert_clean(env);
    }
    Ok(())
}

test!(closing_what_is_in_use_is_busy_and_harmless, HblModel);
fn closing_what_is_in_use_is_busy_and_harmless(env: &Env) -> Result {
    let rig = Rig::new(env)?;
    let qp = rig.ready(&HblQpAttr::new())?;
    let Rig { ctx, port, pd, cq } = rig;
    drop(port);
    for closed in [cq.close(), pd.close(), ctx.close()] {
        refused(closed, ErrorKind::Busy, &["still in use"]);
    }
    rig::touch(qp.send_queue()?);
    qp.close()?;
    rig::assert_clean(env);
    Ok(())
}

test!(a_port_event_names_its_port, HblModel);
fn a_port_event_names_its_port(env: &Env) -> Result {
    let ctx = rig::open(env)?;
    rig::take_port_down(env, 7);
    if env.has(HblStandin) {
        standin::raise_port_event(rdma_verbs::sys::IBV_EVENT_PORT_ERR, 7);
    }
    assert_eq!(ctx.wait_event(PATIENCE)?, AsyncEvent::PortDown(7));
    Ok(())
}
