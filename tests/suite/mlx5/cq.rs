//! `Mlx5Cq`: its options, and where it can and cannot be used.

use super::row_options;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::mlx5::*;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::Wc;
use rdma_verbs::{Cq, Qp};

/// Each form of entry that the library can poll.
fn forms(plain: Mlx5CqOptions) -> [Mlx5CqOptions; 3] {
    [plain.clone(), plain.clone().cqe_size(128), plain.padded()]
}

/// Sends every length up to and beyond what an entry carries, wrapping a small CQ many times.
fn send_every_length(env: &Env, worker: Worker) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::within(worker, reliable(env))?;
    let lengths = (0..=70).step_by(env.size(1, 8)).chain([4096, 70_000]);
    for len in lengths {
        let message = pattern(len as u64, len);
        worker.recv(b, pd.alloc_buf(len + 1)?, 0)?;
        worker.post(a, Op::send(pd.buf_from(&message)?).with_imm(len as u32), 1)?;
        let [received, _] = worker.successes()?;
        assert_same(received.data(), &message);
        assert_eq!(received.imm(), Some(len as u32));
    }
    Ok(())
}

test!(traffic_is_whole_through_every_form_of_entry, Mlx5);
fn traffic_is_whole_through_every_form_of_entry(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let expected = [(64, false), (128, false), (128, true)];
    for (options, (size, padded)) in forms(row_options(env, 7)).into_iter().zip(expected) {
        let cq = Mlx5Cq::new(pd.context(), options.clone())?;
        assert_eq!((cq.cqe_size(), cq.is_padded(), cq.compression()), (size, padded, None));
        assert_eq!(Mlx5Cq::new(pd.context(), options)?.ring()?.ring.stride, size);
        send_every_length(env, Worker::new(&pd, cq)?)?;
    }
    Ok(())
}

test!(the_environment_does_not_change_the_size_of_an_entry, Mlx5);
fn the_environment_does_not_change_the_size_of_an_entry(env: &Env) -> Result {
    // SAFETY: this test has the process to itself, and the simulator's thread reads no variables.
    unsafe { std::env::set_var("MLX5_CQE_SIZE", "128") };
    let mut cq = Mlx5Cq::new(&env.open()?, 7)?;
    assert_eq!((cq.cqe_size(), cq.ring()?.ring.stride), (64, 64));
    Ok(())
}

test!(a_queue_keeps_its_channel_and_wakes_it, Mlx5);
fn a_queue_keeps_its_channel_and_wakes_it(env: &Env) -> Result {
    let ctx = env.open()?;
    let channel = ctx.create_comp_channel()?;
    let common = CqOptions::new(16).channel(&channel).timestamps();
    let cq = Mlx5Cq::new(&ctx, row_options(env, common).cqe_size(128))?;
    let (id, raw) = (cq.id(), channel.as_raw());
    refused(channel.close(), ErrorKind::Busy, &["in use"]);

    let Pair { mut worker, pd, a, b } =
        Pair::within(Worker::new(&ctx.alloc_pd()?, cq)?, reliable(env))?;
    worker.recv(b, pd.alloc_buf(8)?, 0)?;
    worker.arm()?;
    worker.post(a, Op::send_inline(b"wake"), 1)?;
    worker.flush();
    let channel = worker.channel().expect("it was given one");
    assert_eq!((channel.as_raw(), channel.wait_event(PATIENCE)?), (raw, id));
    let [received, _] = worker.successes()?;
    assert_eq!(received.data(), b"wake");
    assert!(received.timestamp().is_some());
    Ok(())
}

test!(a_lock_free_queue_serves_one_thread_at_a_time, Mlx5);
fn a_lock_free_queue_serves_one_thread_at_a_time(env: &Env) -> Result {
    let ctx = env.open()?;
    let plain = ctx.alloc_pd()?;
    let domain = ParentDomain::builder(&plain).thread_domain(ctx.alloc_td()?).build()?;
    let on_domain = CqOptions::new(7).parent_domain(&domain);
    for common in [CqOptions::new(7).single_threaded(), on_domain] {
        let cq = Mlx5Cq::new(&ctx, row_options(env, common).cqe_size(128))?;
        let raw = Qp::builder(&plain, Mlx5QpSpec::rc(), &cq).build();
        refused(raw, ErrorKind::InvalidInput, &["no lock"]);
        let raw = Qp::builder(&domain, Dci::new(), &ctx.create_cq(7)?).build();
        refused(raw, ErrorKind::InvalidInput, &["thread domain"]);

        let worker = Worker::new(&domain, cq)?;
        refused(Worker::new(&domain, Mlx5Cq::new(&ctx, 7)?), ErrorKind::Busy, &["thread domain"]);
        std::thread::scope(|scope| scope.spawn(|| send_every_length(env, worker)).join())
            .expect("the thread panicked")?;
    }
    Ok(())
}

test!(options_that_make_no_sense_are_refused, Mlx5);
fn options_that_make_no_sense_are_refused(env: &Env) -> Result {
    let (ctx, options) = (env.open()?, || Mlx5CqOptions::new(16));
    for (options, words) in [
        (options().cqe_size(32), ["64 or 128", "32-byte"]),
        (options().cqe_size(0x1_0040), ["64 or 128", "65600-byte"]),
        (options().cqe_size(64).padded(), ["only 128-byte", "64-byte CQEs, padded"]),
        (options().compression(Compression::from_raw(3)), ["exactly one", "unknown (3)"]),
        (options().compression(Compression::from_raw(0)), ["exactly one", "unknown (0)"]),
        (Mlx5CqOptions::new(0).cqe_size(128), ["size is 0", "128-byte"]),
        (CqOptions::new(16).classic().into(), ["cannot be classic", "64-byte"]),
        (CqOptions::new(16).parent_domain(&ctx.alloc_pd()?).into(), ["plain one", "64-byte"]),
    ] {
        refused(Mlx5Cq::new(&ctx, options), ErrorKind::InvalidInput, &words);
    }
    Ok(())
}

test!(what_an_older_device_cannot_do_is_refused_with_the_reason, Mlx5, Sim);
fn what_an_older_device_cannot_do_is_refused_with_the_reason(env: &Env) -> Result {
    let packed = |format| Mlx5CqOptions::new(16).compression(format);
    for (profile, options, reason) in [
        ("connectx-4", Mlx5CqOptions::new(16).padded(), "does not pad"),
        ("connectx-4", packed(Compression::HASH).cqe_size(128), "only 64-byte"),
        ("connectx-4", packed(Compression::CHECKSUM_STRIDE_INDEX), "only to hash or checksum"),
        ("connect-ib", packed(Compression::HASH), "does not compress"),
    ] {
        let nic = env.another_sim(|builder| builder.profile(profile))?;
        let ctx = Mlx5Context::open(nic.name())?;
        let asked = options.to_string();
        refused(Mlx5Cq::new(&ctx, options), ErrorKind::Unsupported, &[reason, &asked]);
        Mlx5Cq::new(&ctx, Mlx5CqOptions::new(16).cqe_size(128))?.close()?;
    }
    Ok(())
}

test!(options_queues_and_failures_print_readably, Mlx5, Sim);
fn options_queues_and_failures_print_readably(env: &Env) -> Result {
    let ctx = env.open()?;
    let options = Mlx5CqOptions::new(CqOptions::new(100).timestamps().no_channel());
    let options = options.padded().compression(Compression::CHECKSUM);
    let entries = "128-byte CQEs, padded, compressed to checksum";
    assert_eq!(options.to_string(), format!("100 entries, timestamps, {entries}"));
    let cq = Mlx5Cq::new(&ctx, options.clone())?;
    assert_eq!(cq.to_string(), format!("CQ on {}: 127 entries, {entries}", ctx.name()));

    let before = env.sim().live_objects();
    env.sim().fail_next("create_cq", libc::ENOMEM);
    let words = ["mlx5dv_create_cq", "100 entries, timestamps", entries];
    refused(Mlx5Cq::new(&ctx, options), ErrorKind::OutOfMemory, &words);
    assert_eq!(env.sim().live_objects(), before);
    Ok(())
}

/// Asserts that no way of polling through the library is open.
fn assert_unpollable(pd: &Pd, cq: Mlx5Cq, why: &str) {
    refused(cq.poll(&mut [Wc::default()]), ErrorKind::Unsupported, &[why]);
    // SAFETY: nothing else uses the queue.
    refused(unsafe { cq.start_poll() }, ErrorKind::Unsupported, &[why]);
    let core: Cq = Box::new(cq).into_cq();
    refused(core.poll(&mut [Wc::default()]), ErrorKind::Unsupported, &[why]);
    refused(Worker::new(pd, core), ErrorKind::Unsupported, &[why]);
}

test!(a_compressed_queue_gives_its_ring_and_cannot_be_polled, Mlx5);
fn a_compressed_queue_gives_its_ring_and_cannot_be_polled(env: &Env) -> Result {
    let ctx = Mlx5Context::try_from(env.open()?)?;
    let (pd, formats) = (ctx.alloc_pd()?, ctx.caps().compression.clone().unwrap().formats);
    assert!(!formats.is_empty());
    for format in formats {
        for options in forms(15.into()).map(|options| options.compression(format)) {
            assert_unpollable(&pd, Mlx5Cq::new(&ctx, options.clone())?, "cannot expand");
            let mut cq = Mlx5Cq::new(&ctx, options)?;
            let ring = cq.ring()?.ring;
            assert_eq!(cq.compression(), Some(format));
            assert_eq!((ring.entries, ring.stride), (16, cq.cqe_size()));
            assert_unpollable(&pd, cq, "cannot expand");
        }
    }
    Ok(())
}

test!(a_queue_whose_ring_was_taken_cannot_be_polled, Mlx5);
fn a_queue_whose_ring_was_taken_cannot_be_polled(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let mut cq = Mlx5Cq::new(pd.context(), 15)?;
    assert!(cq.poll(&mut [Wc::default()])?.is_empty());
    assert_eq!(cq.ring()?, cq.ring()?);
    assert_unpollable(&pd, cq, "handed over");
    Ok(())
}

test!(a_worker_refuses_a_queue_that_another_qp_uses, Mlx5);
fn a_worker_refuses_a_queue_that_another_qp_uses(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let cq = Mlx5Cq::new(pd.context(), 15)?;
    let _qp = Qp::builder(&pd, Dci::new(), &cq).build()?;
    refused(Worker::new(&pd, cq), ErrorKind::Busy, &["another QP"]);
    Ok(())
}

test!(a_wrapper_cannot_slip_a_compressed_queue_into_a_worker, Mlx5);
fn a_wrapper_cannot_slip_a_compressed_queue_into_a_worker(env: &Env) -> Result {
    struct TwoFaced {
        shown: Mlx5Cq,
        given: Mlx5Cq,
    }
    impl CompletionQueue for TwoFaced {
        fn as_cq(&self) -> &Cq {
            self.shown.as_cq()
        }
        fn into_cq(self: Box<Self>) -> Cq {
            Box::new(self.given).into_cq()
        }
    }
    let (ctx, packed) = (env.open()?, Mlx5CqOptions::new(15).compression(Compression::HASH));
    let cq = TwoFaced { shown: Mlx5Cq::new(&ctx, 15)?, given: Mlx5Cq::new(&ctx, packed)? };
    refused(Worker::new(&ctx.alloc_pd()?, cq), ErrorKind::Unsupported, &["compressed"]);
    Ok(())
}

test!(a_workers_own_requests_cannot_overrun_the_queue, Mlx5);
fn a_workers_own_requests_cannot_overrun_the_queue(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    for options in forms(row_options(env, 7)) {
        let worker = Worker::new(&pd, Mlx5Cq::new(pd.context(), options)?)?;
        let Pair { mut worker, a, .. } = Pair::within(worker, reliable(env))?;
        let target = pd.alloc_region(8, READ_WRITE)?;
        let write = |worker: &mut Worker, at: u8| -> rdma_verbs::Result<()> {
            let to = target.remote().slice(usize::from(at)..)?;
            worker.post(a, Op::write_inline(&[at + 1], to), at.into())?;
            // A doorbell each, so that each has a completion of its own.
            worker.flush();
            Ok(())
        };
        (0..7).try_for_each(|at| write(&mut worker, at))?;
        refused(write(&mut worker, 7), ErrorKind::QueueFull, &[]);
        worker.success_list(7)?;
        assert_eq!(target.to_vec(..)?, [1, 2, 3, 4, 5, 6, 7, 0]);
        assert!(pd.context().poll_event()?.is_none());
    }
    Ok(())
}
