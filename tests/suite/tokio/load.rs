//! A shared worker at ten times the size, and over a long time.

use super::handle::{clog_cq, start};
use super::{run, runtime};
use crate::fixture::*;
use crate::harness::{Env, Link, Result, count_instructions, counted, heap_bytes, peer, test};
use rdma_verbs::Pages;
use rdma_verbs::prelude::*;
use std::pin::pin;
use tokio::task::{JoinSet, yield_now};

/// Peers, tasks, and the pages of a request.
const SHAPES: [(usize, usize, u32); 4] = [(8, 80, 1), (8, 800, 1), (80, 800, 1), (8, 80, 10)];

test!(ten_times_the_tasks_peers_or_pages_cost_no_more_for_each, Sim, Mlx5, Direct, !Memcheck; slow(), counts_instructions());
fn ten_times_the_tasks_peers_or_pages_cost_no_more_for_each(env: &Env) -> Result {
    let counts = count_instructions(env, move_pages)?;
    let each = |(count, (_, tasks, pages)): (&u64, _)| count / (tasks as u64 * u64::from(pages));
    let each: Vec<_> = counts.iter().zip(SHAPES).map(each).collect();
    eprintln!("instructions for each page: {each:?}");
    assert!(
        each.len() == 4 && each.iter().all(|&cost| cost > 10 && 10 * cost <= 11 * each[0]),
        "{each:?}"
    );
    Ok(())
}

peer!(move_pages);
fn move_pages(env: &Env, _: &mut Link) -> Result {
    for (peers, tasks, pages) in SHAPES {
        // Most tasks wait for room, in their own queues or in the CQ.
        let (nic, runtime) = (env.another_sim(verbs_sim::Builder::stepped)?, runtime()?);
        let mut worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 7)?;
        let spec = reliable(env).send_depth(4).recv_depth(1);
        let qps: Vec<_> = (0..peers)
            .map(|_| connect(&mut worker, spec.clone(), spec.clone()).unwrap().0)
            .collect();
        let region = worker.pd().alloc_region(64, READ_WRITE)?;
        let worker = runtime.block_on(async { worker.spawn() });
        counted(|| {
            runtime.block_on(async {
                let mut running = JoinSet::new();
                for &qp in qps.iter().cycle().take(tasks) {
                    let (worker, region) = (worker.clone(), region.clone());
                    running.spawn(async move {
                        let pages = Pages::write(&region, region.remote(), 1, 0..pages, 0..pages);
                        worker.post_pages(qp, pages).await.is_ok_and(|done| done.is_ok())
                    });
                }
                while !running.is_empty() {
                    yield_now().await;
                    // On another thread, so that the device's work is not counted.
                    std::thread::scope(|scope| drop(scope.spawn(|| nic.step())));
                    while let Some(is_ok) = running.try_join_next() {
                        assert!(is_ok?);
                    }
                }
                Ok(())
            })
        })?;
    }
    Ok(())
}

pub fn descriptors() -> Result<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

test!(cancelled_futures_leak_no_memory_buffer_or_descriptor, Sim, Reliable, !Memcheck);
fn cancelled_futures_leak_no_memory_buffer_or_descriptor(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, patient(env).send_depth(2))?;
    let (stuck, _) = connect(&mut worker, patient(env).send_depth(1), patient(env))?;
    let (pool, mut marks) = (pd.alloc_pool(16, 8)?, Vec::with_capacity(2));
    run(async {
        let worker = worker.spawn();
        for round in 1..=600 {
            // One that never gets room, one that is posted, and waits for events.
            for _ in 0..10 {
                start(pin!(worker.post(stuck, Op::send(pool.get().unwrap()))));
                let _never = tokio::select! { biased; it = worker.next_event() => Some(it), () = async {} => None };
                yield_now().await;
            }
            start(pin!(worker.post(a, Op::send(pool.get().unwrap()))));
            worker.recv(b, pool.get().unwrap()).await?.result()?;
            if round % 10 == 0 {
                let qp = worker.with(|it| it.create_qp(reliable(env).recv_depth(1)))?;
                (0..2).for_each(|_| start(pin!(worker.recv(qp, pool.get().unwrap()))));
                worker.with(|it| it.stop_qp(qp))?;
                while worker.with(|it| Ok(it.qp_caps(qp).is_ok()))? || pool.available() < 15 {
                    yield_now().await;
                }
            }
            while pool.available() < 15 {
                yield_now().await;
            }
            if round == 100 || round == 600 {
                marks.push((heap_bytes(), descriptors()?));
            }
        }
        // That is under a byte for each future.
        assert!(marks[1].0 < marks[0].0 + 4096 && marks[1].1 == marks[0].1, "{marks:?}");
        Ok(())
    })
}

test!(requests_that_wait_at_a_clogged_cq_leave_nothing_behind, Sim, Reliable, !Memcheck);
fn requests_that_wait_at_a_clogged_cq_leave_nothing_behind(env: &Env) -> Result {
    let (mut server, mut client) = (worker_on(env, &env.open()?.alloc_pd()?, 8)?, worker(env)?);
    let (near, far) = connect_across(&mut server, &mut client, patient(env))?;
    server.reserve_receives(near, 1)?;
    clog_cq(env, &mut server)?;
    let (pool, mut marks) = (server.pd().alloc_pool(2, 8)?, Vec::with_capacity(2));
    run(async {
        let (server, client) = (server.spawn(), client.spawn());
        let recv = || server.recv(near, pool.get().unwrap());
        let send = || client.post(far, Op::send_inline(b"x"));
        for round in 1..=300 {
            // The second receive waits for the CQ, and then gets the first one's entry.
            let (mut first, mut second) = (pin!(recv()), pin!(recv()));
            start(first.as_mut());
            start(second.as_mut());
            tokio::try_join!(biased; first, send())?;
            tokio::try_join!(biased; second, send())?;
            if round == 20 || round == 300 {
                marks.push(heap_bytes());
            }
        }
        assert!(marks[1] < marks[0] + 2048, "{marks:?}");
        Ok(())
    })
}
