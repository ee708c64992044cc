//! Calls that the library or the driver fails.

use super::rig::{self, Rig};
use super::standin;
use crate::capability::Capability::HblStandin;
use crate::fixture::refused;
use crate::harness::{Env, Result, test};
use rdma_verbs::hbl::*;
use rdma_verbs::{Device, ErrorKind, QpState};

/// Uses every function, and closes everything but the context.
fn scenario(device: &Device, options: &OpenOptions) -> rdma_verbs::Result<()> {
    let rig = Rig::on(HblContext::open_with(device, options)?, 1, &PortOptions::new(2, 128))?;
    let (fifo, encap) =
        (rig.port.create_fifo(FifoType::DOORBELL)?, rig.port.create_encap(&rig::vxlan())?);
    let qp = rig.ready(&HblQpAttr::new().encap(&encap))?;
    rig::touch(qp.send_queue()?);
    qp.close()?;
    encap.close()?;
    fifo.close()?;
    rig.cq.close()?;
    rig.pd.close()
}

test!(a_failed_creation_is_reported_and_leaves_nothing, HblModel);
fn a_failed_creation_is_reported_and_leaves_nothing(env: &Env) -> Result {
    let (device, options) = (rig::device(env)?, rig::options(env)?);
    let mut verbs =
        vec!["hbldv_open_device", "hbldv_query_port", "ibv_alloc_pd", "hbldv_create_cq"];
    verbs.extend(["ibv_create_qp", "hbldv_modify_qp"]);
    if env.has(HblStandin) {
        // The public library answers the queries without the device.
        verbs.extend(["hbldv_query_device", "hbldv_query_cq", "hbldv_query_qp"]);
    }
    for verb in verbs {
        rig::fail_next(env, verb, libc::ENOMEM);
        let error = refused(scenario(&device, &options), ErrorKind::OutOfMemory, &[device.name()]);
        assert_eq!((error.verb(), error.errno()), (Some(verb), Some(libc::ENOMEM)), "{error}");
        rig::assert_clean(env);
    }
    Ok(scenario(&device, &options)?)
}

test!(a_failed_creation_uses_up_nothing_of_the_port, HblModel);
fn a_failed_creation_uses_up_nothing_of_the_port(env: &Env) -> Result {
    let (ctx, options) = (rig::open(env)?, PortOptions::new(2, 128));
    let fails = |verb, times, create: &dyn Fn() -> rdma_verbs::Result<()>| {
        for _ in 0..times {
            rig::fail_next(env, verb, libc::EAGAIN);
            refused(create(), ErrorKind::Other, &[verb]);
        }
        create()
    };
    fails("hbldv_set_port_ex", 1, &|| ctx.set_up_port(2, &options).map(drop))?;
    let rig = Rig::on(ctx, 1, &options)?;
    fails("hbldv_create_cq", 14, &|| rig.port.create_cq(CqType::QP, 4)?.close())?;
    fails("hbldv_create_usr_fifo", 30, &|| rig.port.create_fifo(FifoType::DOORBELL)?.close())?;
    fails("hbldv_create_encap", 2, &|| rig.port.create_encap(&rig::vxlan())?.close())?;
    Ok(fails("hbldv_modify_qp", 1, &|| rig.started()?.close())?)
}

test!(every_command_can_fail, Hbl, Sim; leaks());
fn every_command_can_fail(env: &Env) -> Result {
    let mut failures = 0;
    for n in 1.. {
        // A failed destroy keeps its device open for good.
        let (device, sim) = rig::another(env)?;
        let sim = sim.expect("the row is simulated");
        sim.fail_command(n, libc::ENOMEM);
        let result = scenario(&device, &OpenOptions::new());
        let Some(failed) = sim.failed_command() else {
            result?;
            break;
        };
        failures += result.is_err() as u32;
        if !sim.live_objects().is_empty() {
            let error = result.expect_err("only a failure may leak");
            assert!(error.to_string().contains("leaked"), "{failed:?}: {error}");
        }
    }
    assert!(failures >= 18, "only {failures} commands made it fail");
    Ok(())
}

/// Asserts that the context is still open, and that nothing was destroyed twice or too early.
fn assert_leaked(env: &Env, objects: usize) -> Result {
    assert_eq!(rig::live_objects(env), objects);
    assert!(!env.has(HblStandin) || standin::misuses() == 0);
    refused(rig::device(env)?.open(), ErrorKind::Busy, &["one context"]);
    Ok(())
}

test!(a_fifo_whose_destroy_fails_is_not_destroyed_again, HblModel; leaks());
fn a_fifo_whose_destroy_fails_is_not_destroyed_again(env: &Env) -> Result {
    let port = rig::open(env)?.set_up_port(1, &PortOptions::new(2, 16))?;
    let [closed, dropped] = [(); 2].map(|()| port.create_fifo(FifoType::DOORBELL).unwrap());
    rig::fail_next(env, "hbldv_destroy_usr_fifo", libc::EIO);
    refused(closed.close(), ErrorKind::DeviceGone, &["hbldv_destroy_usr_fifo", "leaked"]);
    rig::fail_next(env, "hbldv_destroy_usr_fifo", libc::EIO);
    drop(dropped);
    assert_eq!(port.create_fifo(FifoType::DOORBELL)?.number(), 3);
    drop(port);
    // The stand-in counts the library's objects, which are freed, and the simulator the driver's.
    assert_leaked(env, if env.has(HblStandin) { 1 } else { 3 })
}

test!(an_encapsulation_whose_destroy_fails_keeps_its_number, HblModel; leaks());
fn an_encapsulation_whose_destroy_fails_keeps_its_number(env: &Env) -> Result {
    let port = rig::open(env)?.set_up_port(1, &PortOptions::new(2, 16))?;
    let encap = port.create_encap(&rig::vxlan())?;
    rig::fail_next(env, "hbldv_destroy_encap", libc::EIO);
    refused(encap.close(), ErrorKind::DeviceGone, &["hbldv_destroy_encap", "leaked"]);
    let second = port.create_encap(&rig::vxlan())?;
    refused(port.create_encap(&rig::vxlan()), ErrorKind::OutOfMemory, &["its limit is 2"]);
    drop((port, second));
    assert_leaked(env, if env.has(HblStandin) { 1 } else { 2 })
}

test!(a_cq_whose_destroy_fails_is_not_unmapped_again, HblModel; leaks());
fn a_cq_whose_destroy_fails_is_not_unmapped_again(env: &Env) -> Result {
    let Rig { ctx, port, pd, cq } = Rig::new(env)?;
    rig::fail_next(env, "ibv_destroy_cq", libc::EBUSY);
    refused(cq.close(), ErrorKind::Busy, &["ibv_destroy_cq", "leaked"]);
    drop((ctx, port, pd));
    assert_leaked(env, 2)
}

test!(a_qp_whose_destroy_fails_keeps_all_that_it_uses, HblModel; leaks());
fn a_qp_whose_destroy_fails_keeps_all_that_it_uses(env: &Env) -> Result {
    let rig = Rig::with(env, PortOptions::new(2, 128))?;
    let qp = rig.ready(&HblQpAttr::new().encap(&rig.port.create_encap(&rig::vxlan())?))?;
    rig::fail_next(env, "ibv_destroy_qp", libc::EIO);
    refused(qp.close(), ErrorKind::DeviceGone, &["ibv_destroy_qp", "leaked"]);
    refused(rig.started(), ErrorKind::OutOfMemory, &["its limit is 1"]);
    drop(rig);
    assert_leaked(env, 5)
}

test!(a_context_whose_close_fails_keeps_the_accelerator, HblStandin; leaks());
fn a_context_whose_close_fails_keeps_the_accelerator(env: &Env) -> Result {
    let ctx = rig::open(env)?;
    let link = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&ctx.accelerator()));
    standin::fail_next("hlibv_close_device", libc::EIO);
    refused(ctx.close(), ErrorKind::DeviceGone, &["ibv_close_device"]);
    assert!(std::fs::read_link(link).is_ok());
    assert_leaked(env, 1)
}

test!(queues_that_cannot_be_mapped_end_in_reset, Hbl, Sim);
fn queues_that_cannot_be_mapped_end_in_reset(env: &Env) -> Result {
    // The driver reaches RTS, and then the library fails to map the second queue.
    let options = PortOptions::new(2, 32768).granularity(Granularity::B64);
    let (rig, attr) = (Rig::with(env, options)?, HblQpAttr::new());
    let mut qp = rig.started()?;
    let peer = qp.endpoint()?;
    let statm = std::fs::read_to_string("/proc/self/statm")?;
    let pages: u64 = statm.split(' ').next().unwrap_or_default().parse()?;
    let limit = |bytes| {
        let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the pointer is to a local.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    };
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    // There is room for the send queue's 2 MiB, and not for the receive queue's 512 KiB too.
    limit(pages * page + (9 << 18));
    let connected = qp.connect(&peer, &attr);
    limit(libc::RLIM_INFINITY);
    refused(connected, ErrorKind::OutOfMemory, &["back in RESET"]);
    assert_eq!(qp.state()?, QpState::RESET);
    refused(qp.send_queue(), ErrorKind::InvalidState, &["RESET"]);
    qp.start(&attr)?;
    qp.connect(&qp.endpoint()?, &attr)?;
    rig::touch(qp.send_queue()?);
    Ok(())
}

test!(a_removed_device_hands_out_no_queue_after_a_failed_move, Hbl, Sim; leaks());
fn a_removed_device_hands_out_no_queue_after_a_failed_move(env: &Env) -> Result {
    let mut qp = Rig::new(env)?.ready(&HblQpAttr::new())?;
    env.sim().remove();
    refused(qp.reset(), ErrorKind::DeviceGone, &["unknown"]);
    refused(qp.send_queue(), ErrorKind::InvalidState, &["unknown", "`reset`"]);
    Ok(())
}
