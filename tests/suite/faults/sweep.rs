//! Fails each command of a whole open, connect, transfer and close in turn.

use super::{destroys, live};
use crate::capability::Capability as Has;
use crate::fixture::{PATIENCE, READ_WRITE, Reports, connect, on_port, ping, reliable, worker_on};
use crate::harness::{Env, Result, eventually, test};
use anyhow::{Context as _, ensure};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr, Wc};
use rdma_verbs::{Cq, Error, Qp, QpSpec};
use verbs_sim::{Device, FailedCommand, ObjectKind as Kind};

/// Opens the device of this name, connects and transfers. It returns the rest of its work, which
/// closes everything and stops at the first error, as `?` does.
type Scenario = fn(&Env, &str) -> Result<Close>;
type Close = Box<dyn FnOnce() -> rdma_verbs::Result<()>>;

test!(a_worker_survives_each_failure_on_the_way_up, Sim, Reliable);
fn a_worker_survives_each_failure_on_the_way_up(env: &Env) -> Result {
    sweep(env, through_a_worker, false)
}

test!(a_worker_survives_each_failure_on_the_way_down, Sim, Reliable; leaks());
fn a_worker_survives_each_failure_on_the_way_down(env: &Env) -> Result {
    sweep(env, through_a_worker, true)
}

test!(the_raw_tier_survives_each_failure_on_the_way_up, Sim, Ud);
fn the_raw_tier_survives_each_failure_on_the_way_up(env: &Env) -> Result {
    sweep(env, through_the_raw_tier, false)
}

test!(the_raw_tier_survives_each_failure_on_the_way_down, Sim, Ud; leaks());
fn the_raw_tier_survives_each_failure_on_the_way_down(env: &Env) -> Result {
    sweep(env, through_the_raw_tier, true)
}

#[cfg(feature = "mlx5")]
test!(keys_survive_each_failure_on_the_way_up, Sim, Mlx5, !Direct);
#[cfg(feature = "mlx5")]
fn keys_survive_each_failure_on_the_way_up(env: &Env) -> Result {
    sweep(env, through_indirect_keys, false)
}

#[cfg(feature = "mlx5")]
test!(keys_survive_each_failure_on_the_way_down, Sim, Mlx5, !Direct; leaks());
#[cfg(feature = "mlx5")]
fn keys_survive_each_failure_on_the_way_down(env: &Env) -> Result {
    sweep(env, through_indirect_keys, true)
}

#[cfg(feature = "mlx5")]
test!(devx_survives_each_failure_on_the_way_up, Sim, Mlx5, !Direct);
#[cfg(feature = "mlx5")]
fn devx_survives_each_failure_on_the_way_up(env: &Env) -> Result {
    sweep(env, through_devx, false)
}

#[cfg(feature = "mlx5")]
test!(devx_survives_each_failure_on_the_way_down, Sim, Mlx5, !Direct; leaks());
#[cfg(feature = "mlx5")]
fn devx_survives_each_failure_on_the_way_down(env: &Env) -> Result {
    sweep(env, through_devx, true)
}

/// The way down is swept apart, so that memcheck can hold the way up to leaking nothing.
fn sweep(env: &Env, scenario: Scenario, closing: bool) -> Result {
    let nic = env.sim();
    let close = scenario(env, nic.name())?;
    let up = nic.commands();
    close()?;
    assert_eq!(nic.live_objects(), []);
    let commands = if closing { up + 1..=nic.commands() } else { 1..=up };
    assert!(commands.clone().count() >= 5, "{commands:?}");

    // The last makes both the libraries and the core try another way.
    let errnos = env.size(&[libc::ENOMEM, libc::EIO, libc::EOPNOTSUPP][..], &[libc::ENOMEM]);
    let mut reported = 0;
    for n in commands.clone() {
        for &errno in errnos {
            let fresh = closing.then(|| env.another_sim(|nic| nic)).transpose()?;
            let nic = fresh.as_ref().unwrap_or(nic);
            let outcome = fail_one(env, scenario, nic, n, errno);
            let failed =
                outcome.with_context(|| format!("command {n}: {:?}", nic.failed_command()));
            reported += usize::from(failed?);
        }
    }
    eprintln!("commands {commands:?}, each with {errnos:?}: {reported} runs ended in an error");
    assert!(reported > 0);
    Ok(())
}

/// Says whether the scenario failed, which it need not: the libraries get over some failures.
fn fail_one(env: &Env, scenario: Scenario, nic: &Device, n: u64, errno: i32) -> Result<bool> {
    let descriptors = open_descriptors()?;
    nic.fail_command(n, errno);
    let outcome = scenario(env, nic.name()).and_then(|close| Ok(close()?));
    let FailedCommand { name: command, own_name, .. } =
        nic.failed_command().context("the fault did not strike")?;
    eprintln!("{n} {command} {errno}: {:?}", outcome.as_ref().map_err(ToString::to_string));

    if let Err(error) = &outcome {
        let error: &Error = error.downcast_ref().with_context(|| format!("{error:#}"))?;
        // libmlx5 asks for a context again in an older form, and goes on without a doorbell page.
        // It is the refusal of those attempts that it reports.
        let replaced = ["get_context", "other"].contains(&command) && env.has(Has::Mlx5);
        // After `EOPNOTSUPP` the other way may succeed, and lead to a refusal of the core's.
        if errno != libc::EOPNOTSUPP {
            ensure!(error.errno() == Some(errno) || replaced, "the errno is lost: {error}");
            ensure!(error.verb().is_some(), "no verb: {error}");
        }
        ensure!(error.device() == Some(nic.name()), "no device: {error}");
    }
    if nic.live_objects().is_empty() {
        ensure!(open_descriptors()? == descriptors, "a file descriptor was leaked");
    } else {
        ensure!(destroys(command), "leaked: {:?}", nic.live_objects());
        ensure!(outcome.is_err(), "no close reported the leak");
        check_deliberate_leak(nic, own_name)?;
    }
    Ok(outcome.is_err())
}

fn open_descriptors() -> Result<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

/// Only the object that could not be destroyed may stay, with what it depends on or can reach.
fn check_deliberate_leak(nic: &Device, command: &str) -> Result {
    use Kind::{AddressHandle, CompletionChannel, CompletionQueue, MemoryRegion};
    use Kind::{ProtectionDomain, QueuePair, SharedReceiveQueue};
    // Each may stay once for each time that it is named. A worker's queue can also reach the
    // memory of its receives, and that of their datagram headers.
    let allowed: &[Kind] = match command {
        "dealloc_pd" => &[ProtectionDomain],
        "dereg_mr" => &[MemoryRegion, ProtectionDomain],
        "destroy_ah" => &[AddressHandle, ProtectionDomain],
        "destroy_cq" => &[CompletionQueue, CompletionChannel],
        "destroy_srq" => &[SharedReceiveQueue, ProtectionDomain, MemoryRegion, MemoryRegion],
        "destroy_qp" => &[
            QueuePair,
            CompletionQueue,
            CompletionChannel,
            SharedReceiveQueue,
            ProtectionDomain,
            AddressHandle,
            MemoryRegion,
            MemoryRegion,
        ],
        "destroy_devx_obj" => {
            &[QueuePair, CompletionQueue, MemoryRegion, MemoryRegion, ProtectionDomain]
        }
        _ => &[],
    };
    // Each indirect key of the scenario is over both of its regions.
    if live(nic, Kind::Vendor("mkey")) > 0 {
        ensure!(
            live(nic, MemoryRegion) == 2,
            "a key outlived its regions: {:?}",
            nic.live_objects()
        );
    }
    for object in nic.live_objects() {
        let most = allowed.iter().filter(|&&kind| kind == object.kind).count();
        let with_the_context = matches!(object.kind, Kind::Context | Kind::Vendor(_));
        ensure!(with_the_context || live(nic, object.kind) <= most, "{:?}", nic.live_objects());
    }
    Ok(())
}

fn through_a_worker(env: &Env, name: &str) -> Result<Close> {
    let ctx = Context::open(name)?;
    let pd = ctx.alloc_pd()?;
    let mut worker = worker_on(env, &pd, 64)?;
    let small = |spec: QpSpec| spec.send_depth(4).recv_depth(4);
    let srq = env.has(Has::Srq).then(|| worker.create_srq(&SrqOptions::new(4))).transpose()?;
    let spec = small(reliable(env));
    let (a, b) = connect(&mut worker, srq.into_iter().fold(spec.clone(), QpSpec::srq), spec)?;
    ping(&mut worker, a, b)?;

    let region = pd.alloc_region(64, READ_WRITE)?;
    if env.has(Has::Rdma) {
        worker.post(a, Op::write(pd.buf_from(&[7; 100][..64])?, region.remote()), 0)?;
        worker.successes::<1>()?;
        worker.post(b, Op::read(pd.alloc_buf(64)?, region.remote()), 0)?;
        assert_eq!(worker.successes::<1>()?[0].data(), [7; 64]);
    }
    let datagrams = worker.create_qp(small(on_port(env, Ud::new())))?;
    worker.connect(datagrams, &worker.endpoint(datagrams)?)?;
    worker.add_peer(datagrams, &worker.endpoint(datagrams)?)?;
    ping(&mut worker, datagrams, datagrams)?;

    // So that the close has something to flush.
    worker.recv(b, pd.alloc_buf(128)?, 5)?;
    Ok(Box::new(move || {
        let closed = worker.close_qp(b);
        let cut_off = worker.wait(PATIENCE)?.into_done().expect("a request's report");
        assert!(cut_off.tag() == 5 && !cut_off.is_ok(), "{cut_off:?}");
        assert!(cut_off.into_buf().is_some() || closed.is_err());
        closed?;
        worker.close()?;
        region.close()?;
        pd.close()?;
        ctx.close()
    }))
}

fn through_the_raw_tier(env: &Env, name: &str) -> Result<Close> {
    let ctx = Context::open(name)?;
    let pd = ctx.alloc_pd()?;
    // Before the queue pairs, so that an early return drops it after them.
    let region = pd.alloc_region(4096, Access::LOCAL_WRITE)?;
    let channel = ctx.create_comp_channel()?;
    let cq = ctx.create_cq(CqOptions::new(8).channel(&channel))?;
    let srq = env.has(Has::Srq).then(|| pd.create_srq(&SrqOptions::new(4))).transpose()?;
    let builder = |spec: QpSpec| Qp::builder(&pd, on_port(env, spec).send_depth(4), &cq);

    let datagrams = builder(Ud::new().into()).build()?;
    datagrams.start()?;
    let own = datagrams.endpoint()?;
    let ah = pd.create_ah(&datagrams.path_to(&own)?)?;
    region.write(0, b"datagram")?;
    let (from, into) = ([region.slice(..8)?.sge()?], [region.slice(64..128)?.sge()?]);
    let send = SendWr::send(1, &from).flags(SendFlags::SIGNALED);
    cq.arm()?;
    // SAFETY: the region and the address handle outlive the completions, which are awaited here.
    unsafe {
        datagrams.post_recv(&mut [RecvWr::new(2, &into)])?;
        datagrams.post_send(&mut [send.to(&ah, own.qp_num(), own.key())])?;
    }
    await_two(&cq);
    assert_eq!(channel.wait_event(PATIENCE)?, cq.id());
    assert_eq!(region.to_vec(104..112)?, b"datagram");

    let mut qps = vec![datagrams];
    if let Some(srq) = srq.as_ref().filter(|_| env.has(Has::Rc)) {
        let (a, b) = (builder(Rc::new().into()), builder(Rc::new().into()).srq(srq));
        let (a, b) = (a.build()?, b.build()?);
        a.connect(&b.endpoint()?)?;
        b.connect(&a.endpoint()?)?;
        assert_eq!(a.query()?.dest_qp_num, Some(b.qp_num()));
        srq.arm_limit(1)?;
        assert_eq!(srq.query()?.limit, 1);
        // SAFETY: as above.
        unsafe {
            srq.post_recv(&mut [RecvWr::new(2, &into)])?;
            a.post_send(&mut [SendWr::send(1, &from).flags(SendFlags::SIGNALED)])?;
        }
        await_two(&cq);
        assert_eq!(region.to_vec(64..72)?, b"datagram");
        qps.extend([a, b]);
    }
    Ok(Box::new(move || {
        qps.into_iter().try_for_each(Qp::close)?;
        ah.close()?;
        srq.into_iter().try_for_each(|srq| srq.close())?;
        cq.close()?;
        channel.close()?;
        region.close()?;
        pd.close()?;
        ctx.close()
    }))
}

#[cfg(feature = "mlx5")]
fn through_indirect_keys(_: &Env, name: &str) -> Result<Close> {
    use rdma_verbs::mlx5::{KeyMaker, Strided};
    let ctx = Context::open(name)?;
    let pd = ctx.alloc_pd()?;
    let regions = [pd.alloc_region(64, READ_WRITE)?, pd.alloc_region(64, READ_WRITE)?];
    let maker = KeyMaker::new(&pd)?;
    let lower = maker.list(&regions, READ_WRITE)?;
    let upper = maker.interleave([Strided::new(&lower, 8).skip(8)], 8, READ_WRITE)?;
    Ok(Box::new(move || {
        maker.close()?;
        upper.close()?;
        lower.close()?;
        regions.into_iter().try_for_each(Region::close)?;
        pd.close()?;
        ctx.close()
    }))
}

#[cfg(feature = "mlx5")]
fn through_devx(_: &Env, name: &str) -> Result<Close> {
    let ctx = Context::open(name)?;
    let pd = ctx.alloc_pd()?;
    let kind = rdma_verbs::mlx5::devx::UarKind::BlueFlame;
    let queues = crate::mlx5::devx::queues::Queues::new(&pd, kind)?;
    Ok(Box::new(move || {
        queues.close()?;
        pd.close()?;
        ctx.close()
    }))
}

fn await_two(cq: &Cq) {
    let mut seen = 0;
    eventually("the send and the receive complete", || {
        let mut room = [Wc::default(); 2];
        let completions = cq.poll(&mut room).expect("polling sends no command");
        assert!(completions.iter().all(|wc| wc.status().is_success()), "{completions:?}");
        seen += completions.len();
        seen == 2
    });
}
