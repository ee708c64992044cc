//! Queue pairs with creation flags.

use super::{completions, raw_pair, row_options};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::mlx5::*;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr};
use rdma_verbs::{DmaBuf, Qp, QpSpec, Transport};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

test!(every_transport_carries_messages_with_and_without_flags, Mlx5);
fn every_transport_carries_messages_with_and_without_flags(env: &Env) -> Result {
    for (spec, transport) in [
        (Mlx5QpSpec::rc(), Transport::Rc),
        (Mlx5QpSpec::uc(), Transport::Uc),
        (Mlx5QpSpec::ud(), Transport::Ud),
    ] {
        for flags in [QpFlags::empty(), QpFlags::DISABLE_SCATTER_TO_CQE] {
            let Pair { mut worker, a, b, .. } =
                Pair::of(env, spec.clone().flags(flags).send_depth(9))?;
            let caps = worker.qp_caps(a)?;
            assert_eq!((caps.transport, caps.send_depth), (transport, 9));
            ping(&mut worker, a, b)?;
        }
    }
    Ok(())
}

test!(the_flags_decide_whether_the_device_or_the_cpu_places_small_data, Mlx5, Sim);
fn the_flags_decide_whether_the_device_or_the_cpu_places_small_data(env: &Env) -> Result {
    let nic = env.another_sim(|builder| builder.stepped())?;
    let ctx = Context::open(nic.name())?;
    let pd = ctx.alloc_pd()?;
    // Whether a receive and a read are in place before anything is polled.
    let mut cases = vec![
        (QpFlags::empty(), 128, 48, [false, true]),
        (QpFlags::empty(), 64, 48, [true, true]),
        (QpFlags::DISABLE_SCATTER_TO_CQE, 128, 48, [true, true]),
        (QpFlags::ALLOW_SCATTER_TO_CQE, 64, 32, [false, false]),
    ];
    if !garbles(&ctx) {
        cases.extend([8, 48].map(|len| (QpFlags::ALLOW_SCATTER_TO_CQE, 128, len, [false, false])));
    }
    for (flags, size, len, by_device) in cases {
        let cq = Mlx5Cq::new(&ctx, Mlx5CqOptions::new(7).cqe_size(size))?;
        let message = pattern(1, len);
        let source = region_of(&pd, &message, READ_WRITE)?;
        let sinks = [pd.alloc_region(len, READ_WRITE)?, pd.alloc_region(len, READ_WRITE)?];
        let (a, b) = raw_pair(env, &pd, &cq, Mlx5QpSpec::rc().flags(flags))?;
        let (piece, from) = (|region: &Region| region.slice(..)?.sge(), source.remote());
        // SAFETY: the regions outlive the queue pairs, and lend out no references.
        unsafe {
            b.post_recv(&mut [RecvWr::new(0, &[piece(&sinks[0])?])])?;
            a.post_send(&mut [
                SendWr::send(1, &[piece(&source)?]).flags(SendFlags::SIGNALED),
                SendWr::read(2, &[piece(&sinks[1])?], from.address(), from.key())
                    .flags(SendFlags::SIGNALED),
            ])?;
        }
        while nic.step() {}
        let placed = || sinks.each_ref().map(|sink| sink.to_vec(..).is_ok_and(|is| is == message));
        assert_eq!(placed(), by_device, "{flags} on {size}-byte CQEs");
        completions::<3>(&cq)?;
        assert_eq!(placed(), [true, true]);
    }
    Ok(())
}

/// Whether libmlx5 copies a read's result from the wrong part of a 128-byte CQE.
fn garbles(ctx: &Context) -> bool {
    ctx.device().library().release() < Some(64)
}

test!(a_queue_pair_whose_reads_the_library_would_garble_is_refused, Mlx5);
fn a_queue_pair_whose_reads_the_library_would_garble_is_refused(env: &Env) -> Result {
    // SAFETY: this test has the process to itself, and the simulator's thread reads no variables.
    unsafe { std::env::set_var("MLX5_CQE_SIZE", "128") };
    let ctx = env.open()?;
    let (pd, plain, narrow) = (ctx.alloc_pd()?, ctx.create_cq(7)?, Mlx5Cq::new(&ctx, 7)?);
    let wide = Mlx5Cq::new(&ctx, Mlx5CqOptions::new(7).cqe_size(128))?;
    let with = |flags, cq| Qp::builder(&pd, Mlx5QpSpec::rc().flags(flags), cq);
    for builder in [
        with(QpFlags::ALLOW_SCATTER_TO_CQE, &wide),
        Qp::builder(&pd, Rc::new(), &wide).signal_all(),
        Qp::builder(&pd, Rc::new(), &plain).signal_all(),
    ] {
        match garbles(&ctx) {
            true => drop(refused(builder.build(), ErrorKind::Unsupported, &["rdma-core 64"])),
            false => drop(builder.build()?),
        }
    }
    with(QpFlags::DISABLE_SCATTER_TO_CQE, &wide).signal_all().build()?;
    with(QpFlags::ALLOW_SCATTER_TO_CQE, &narrow).recv_cq(&wide).build()?;
    Ok(())
}

test!(a_worker_never_has_the_cpu_copy_into_a_region, Mlx5, DmaBuf);
fn a_worker_never_has_the_cpu_copy_into_a_region(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let file = tempfile::tempfile()?;
    file.set_len(4096)?;
    // No process has memory at this address, so a copy by the CPU would crash.
    let part = DmaBuf::new(file.as_fd(), 0, 4096).iova(0x1_0000);
    let device_memory = Region::from_dma_buf(&pd, part, Access::LOCAL_WRITE)?;
    let bytes = pattern(4, 16);
    let source = region_of(&pd, &bytes, READ_WRITE | Access::REMOTE_ATOMIC)?;

    for dc in [false, true] {
        let cq = Mlx5Cq::new(pd.context(), row_options(env, 15).cqe_size(128))?;
        let mut worker = Worker::new(&pd, cq)?;
        let qp = if dc {
            let srq = worker.create_srq(&SrqOptions::new(1))?;
            let (dci, dct) =
                (worker.create_qp(Dci::new())?, worker.create_qp(Dct::new(1).srq(srq))?);
            worker.connect(dci, &worker.endpoint(dct)?).map(|()| dci)?
        } else {
            connect(&mut worker, Mlx5QpSpec::rc().into(), Mlx5QpSpec::rc().into())?.0
        };
        file.write_all_at(&[0; 16], 0)?;
        // One at a time, so that each is signalled.
        worker.post(qp, Op::read(device_memory.slice(..8)?, source.remote()), 0)?;
        worker.successes::<1>()?;
        worker.post(
            qp,
            Op::fetch_add(device_memory.slice(8..16)?, source.remote().slice(8..)?, 0),
            1,
        )?;
        worker.successes::<1>()?;
        let mut found = [0; 16];
        file.read_exact_at(&mut found, 0)?;
        assert_eq!(found[..], bytes);

        let copying = Mlx5QpSpec::rc().flags(QpFlags::ALLOW_SCATTER_TO_CQE);
        refused(worker.create_qp(copying), ErrorKind::Unsupported, &["ALLOW_SCATTER", "GPU"]);
    }
    Ok(())
}

test!(flags_that_cannot_work_are_refused_with_the_reason, Mlx5, Sim);
fn flags_that_cannot_work_are_refused_with_the_reason(env: &Env) -> Result {
    use ErrorKind::{InvalidInput, Unsupported};
    let ctx = env.open()?;
    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(7)?);
    let (allow, credits) = (QpFlags::ALLOW_SCATTER_TO_CQE, QpFlags::PACKET_BASED_CREDIT_MODE);
    let (rc, unknown) =
        (|flags| QpSpec::from(Mlx5QpSpec::rc().flags(flags)), QpFlags::from_bits_retain(1 << 30));
    let before = env.sim().live_objects();
    for (spec, kind, reason) in [
        (rc(allow | QpFlags::DISABLE_SCATTER_TO_CQE), InvalidInput, "both disabled and allowed"),
        (Dci::new().flags(allow).into(), InvalidInput, "only RC"),
        (Mlx5QpSpec::ud().flags(credits).into(), InvalidInput, "only RC"),
        (rc(credits), Unsupported, "no packet-based credits"),
        (rc(QpFlags::OOO_DP), Unsupported, "no out-of-order placement"),
        (rc(QpFlags::SIG_PIPELINING), Unsupported, "SIG_PIPELINING"),
        (rc(unknown), InvalidInput, "0x40000000"),
    ] {
        refused(Qp::builder(&pd, spec, &cq).build(), kind, &[reason]);
    }
    assert_eq!(env.sim().live_objects(), before);

    let mut worker = worker(env)?;
    for flags in [QpFlags::SIG_PIPELINING, unknown] {
        refused(worker.create_qp(rc(flags)), Unsupported, &["a Worker", "order"]);
    }
    Ok(())
}
