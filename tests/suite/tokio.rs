//! Awaiting a worker's and a device's events.

pub mod handle;
pub mod load;

use crate::fixture::{
    MOMENT, PATIENCE, Pair, connect_across, refused, reliable, worker, worker_on,
};
use crate::harness::{Env, Launch, Process, Result, test};
use anyhow::Context as _;
use rdma_verbs::prelude::*;
use rdma_verbs::{AsyncEvent, Pages, RingOptions};
use std::pin::pin;
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{fs, thread};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

/// Runs `task` on this thread, within [`PATIENCE`].
pub fn run<T>(task: impl Future<Output = Result<T>>) -> Result<T> {
    runtime()?.block_on(async { timeout(PATIENCE, task).await? })
}

async fn success(worker: &mut Worker) -> Result<Done> {
    let done = worker.next_event().await?.into_done().context("an event of no request")?;
    done.result()?;
    Ok(done)
}

/// Sends one message from `a` to `b`, and awaits both reports.
async fn ping(Pair { worker, pd, a, b }: &mut Pair) -> Result {
    assert!(timeout(MOMENT, worker.next_event()).await.is_err());
    worker.recv(*b, pd.alloc_buf(8)?, 0)?;
    worker.post(*a, Op::send(pd.buf_from(b"ping")?), 1)?;
    for _ in 0..2 {
        assert_eq!(success(worker).await?.data(), b"ping");
    }
    Ok(())
}

/// Sends each number and awaits it from the other side. A lost wake-up stops both for good.
async fn rally(mut worker: Worker, qp: QpId, rounds: u32, serves: bool) -> Result {
    let pd = worker.pd().clone();
    for round in 0..rounds {
        let number = round.to_le_bytes();
        if serves {
            worker.post(qp, Op::send_inline(&number), 1)?;
        }
        let received = loop {
            let done = success(&mut worker).await?;
            if done.kind() == OpKind::Recv {
                break done;
            }
        };
        assert_eq!(received.data(), number);
        worker.recv(qp, pd.alloc_buf(4)?, 0)?;
        if !serves {
            worker.post(qp, Op::send_inline(&number), 1)?;
        }
    }
    while worker.sends_outstanding(qp) > 0 {
        success(&mut worker).await?;
    }
    Ok(())
}

test!(no_wake_up_is_lost_between_two_threads, Reliable);
fn no_wake_up_is_lost_between_two_threads(env: &Env) -> Result {
    let (mut near, mut far, rounds) = (worker(env)?, worker(env)?, env.size(500, 30));
    let (a, b) = connect_across(&mut near, &mut far, reliable(env))?;
    near.recv(a, near.pd().alloc_buf(4)?, 0)?;
    far.recv(b, far.pd().alloc_buf(4)?, 0)?;
    let other = thread::spawn(move || run(rally(far, b, rounds, false)));
    run(rally(near, a, rounds, true))?;
    other.join().expect("the other side does not panic")
}

test!(futures_that_are_polled_once_and_dropped_lose_nothing, Reliable);
fn futures_that_are_polled_once_and_dropped_lose_nothing(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::new(env)?;
    run(async {
        for round in 0..env.size(100u64, 10) {
            worker.recv(b, pd.alloc_buf(8)?, 2 * round)?;
            worker.post(a, Op::send(pd.buf_from(&round.to_le_bytes())?), 2 * round + 1)?;
            let mut tags = Vec::new();
            while tags.len() < 2 {
                let waker = &mut std::task::Context::from_waker(Waker::noop());
                let polled = pin!(success(&mut worker)).poll(waker);
                if let Poll::Ready(done) = polled {
                    let done = done?;
                    assert_eq!(done.data(), round.to_le_bytes());
                    tags.push(done.tag());
                }
                tokio::task::yield_now().await;
            }
            tags.sort_unstable();
            assert_eq!(tags, [2 * round, 2 * round + 1]);
        }
        Ok(())
    })
}

test!(a_worker_moves_from_an_idle_runtime_to_another, Reliable);
fn a_worker_moves_from_an_idle_runtime_to_another(env: &Env) -> Result {
    let (mut pair, first) = (Pair::new(env)?, runtime()?);
    first.block_on(ping(&mut pair))?;
    run(ping(&mut pair))?;
    drop(first);
    run(ping(&mut pair))
}

test!(a_worker_without_a_channel_can_be_awaited, Reliable);
fn a_worker_without_a_channel_can_be_awaited(env: &Env) -> Result {
    let worker = worker_on(env, &env.open()?.alloc_pd()?, CqOptions::new(16).no_channel())?;
    run(ping(&mut Pair::within(worker, reliable(env))?))
}

test!(awaiting_outside_a_runtime_is_an_error, Reliable);
fn awaiting_outside_a_runtime_is_an_error(env: &Env) -> Result {
    let (ctx, waker) = (env.open()?, &mut std::task::Context::from_waker(Waker::noop()));
    let Poll::Ready(event) = pin!(ctx.next_event()).poll(waker) else { panic!("it waits") };
    refused(event, ErrorKind::InvalidState, &["cannot await here"]);
    Ok(())
}

test!(two_tasks_await_a_devices_events, Sim, Mlx5);
fn two_tasks_await_a_devices_events(env: &Env) -> Result {
    let ctx = env.open()?;
    run(async {
        assert!(timeout(MOMENT, ctx.next_event()).await.is_err());
        let flap = async {
            tokio::time::sleep(MOMENT).await;
            env.sim().set_port_up(1, false);
            env.sim().set_port_up(1, true);
        };
        let (one, other, ()) = tokio::join!(ctx.next_event(), ctx.next_event(), flap);
        let events = [one?, other?];
        assert!(events.contains(&AsyncEvent::PortDown(1)), "{events:?}");
        assert!(events.contains(&AsyncEvent::PortActive(1)), "{events:?}");
        Ok(())
    })
}

test!(the_example_serves_a_hundred_clients, Rc, Srq);
fn the_example_serves_a_hundred_clients(env: &Env) {
    let output = env.example("async_echo").arg("100").succeed();
    assert!(output.starts_with("100 clients got 20 echoes each"), "{output}");
    assert!(!output.contains("cancelled 0 waits"), "{output}");
    assert!(output.ends_with("the server echoed 2000 messages\n"), "{output}");
}

test!(the_idle_example_is_never_scheduled, Rc, Srq);
fn the_idle_example_is_never_scheduled(env: &Env) -> Result {
    let server = env.example("async_echo").args(["10", "100"]).start();
    server.wait_for_output("clients got");
    assert_idle(&server)
}

/// Waits for a span in which no thread of `server` runs, but for the simulator's, which poll for doorbells.
pub fn assert_idle(server: &Process) -> Result {
    // Each thread's switches and state. A thread that runs is either switched out or seen running.
    let activity = || -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for task in fs::read_dir(format!("/proc/{}/task", server.id()))? {
            let status = fs::read_to_string(task?.path().join("status")).unwrap_or_default();
            if status.starts_with("Name:\tverbs-sim") {
                continue;
            }
            let wanted = |line: &&str| line.contains("ctxt_switches") || line.starts_with("State");
            lines.extend(status.lines().filter(wanted).map(str::to_owned));
        }
        Ok(lines)
    };
    // The last requests' own completions may still be on their way.
    for _ in 0..40 {
        let before = activity()?;
        thread::sleep(Duration::from_millis(250));
        if activity()? == before && !before.iter().any(|line| line.contains("running")) {
            return Ok(());
        }
    }
    anyhow::bail!("the server ran in each quarter of ten idle seconds")
}

test!(a_task_misses_no_wakeup_that_another_holder_of_its_channel_takes, Reliable);
fn a_task_misses_no_wakeup_that_another_holder_of_its_channel_takes(env: &Env) -> Result {
    let (mut near, mut far) = (worker(env)?, worker(env)?);
    let (a, b) = connect_across(&mut near, &mut far, reliable(env))?;
    let channel = near.channel().context("the CQ has no channel")?.clone();
    let rounds = async {
        for _ in 0..env.size(100, 20) {
            near.recv(a, near.pd().alloc_buf(8)?, 0)?;
            let send = async {
                tokio::task::yield_now().await;
                far.post(b, Op::send_inline(b"x"), 1)?;
                success(&mut far).await
            };
            let (received, _) = tokio::try_join!(success(&mut near), send)?;
            assert_eq!(received.data(), b"x");
        }
        Ok(())
    };
    crate::fixture::while_stealing_events(&channel, || run(rounds))
}

test!(a_task_feeds_pages_and_holds_a_message_across_an_await, Rdma, !Iwarp);
fn a_task_feeds_pages_and_holds_a_message_across_an_await(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, reliable(env).send_depth(4))?;
    let region = pd.alloc_region(800, Access::REMOTE_WRITE)?;
    let mut ring = worker.create_ring(b, RingOptions::new(0))?;
    let task = async move {
        worker.post_pages(
            a,
            Pages::write(&region, region.remote(), 4, 0..100, 100..200).with_imm(3),
            0,
        )?;
        while !matches!(worker.next_event().await?, Event::Messages(_)) {}
        let message = ring.next(&mut worker)?.context("the event has no message")?;
        tokio::task::yield_now().await;
        Ok(message.imm())
    };
    assert_eq!(run(async { tokio::spawn(task).await? })?, Some(3));
    Ok(())
}
