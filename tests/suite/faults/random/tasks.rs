//! Random tasks on a shared worker, which cancel at random while faults strike and queues come and go.

use super::seeds;
use crate::capability::Capability;
use crate::faults::{Witness, impatient, watched};
use crate::fixture::{READ_WRITE, connect, pattern, region_of, worker_on};
use crate::harness::{Env, Result, test};
use anyhow::{Context as _, ensure};
use fastrand::Rng;
use rdma_verbs::prelude::*;
use rdma_verbs::{OwnedSlice, Pages, Refused, WorkerHandle};
use tokio::task::{JoinSet, yield_now};
use verbs_sim::Status;

const SIZE: usize = 64;

/// What one task needs. Every message and every source has the bytes of `pattern(0, ..)`.
struct Job {
    worker: WorkerHandle,
    qp: QpId,
    buf: Buf,
    region: Region,
    far: RemoteRegion,
    kind: u8,
}

impl Job {
    /// Returns whether its request succeeded.
    async fn run(self) -> Result<bool> {
        let Self { worker, qp, mut buf, region, far, kind } = self;
        let (address, bytes) = (buf.as_ptr().addr(), pattern(0, SIZE));
        buf.set(if kind < 2 { &bytes[..] } else { &[0; SIZE] })?;
        let reported: Result<Done, Refused> = match kind {
            0 => worker.post(qp, Op::send(buf)).await,
            1 => {
                buf.set_len(8)?;
                let rest = OwnedSlice::from(region.clone()).slice(8..)?;
                region.write(0, &bytes)?;
                worker.post(qp, Op::send((buf, rest))).await
            }
            2 => worker.recv(qp, buf).await,
            3 => worker.recv(qp, &region).await,
            4 => worker.post(qp, Op::read(buf, far)).await,
            _ => worker.post_pages(qp, Pages::read_all(&region, far, 2)).await,
        };
        let (is_ok, buf) = match reported {
            Ok(done) => (done.is_ok(), done.into_buf()),
            Err(refused) => {
                ensure!(refused.kind() != ErrorKind::QueueFull);
                (false, refused.into_buf())
            }
        };
        let has_buf = !matches!(kind, 3 | 5);
        ensure!(
            buf.as_ref().map(|it| it.as_ptr().addr()) == has_buf.then_some(address),
            "another's buffer"
        );
        let landed = buf.map_or_else(|| region.to_vec(..), |buf| Ok(buf.to_vec()))?;
        ensure!(!is_ok || kind == 1 || landed == bytes, "the bytes differ");
        Ok(is_ok)
    }
}

test!(random_tasks_get_their_own_reports_and_leak_nothing, Sim, Reliable);
fn random_tasks_get_their_own_reports_and_leak_nothing(env: &Env) -> Result {
    let mut succeeded = 0;
    for seed in seeds(env)?.step_by(2) {
        succeeded +=
            crate::tokio::run(run(env, seed)).with_context(|| format!("with seed {seed}"))?;
    }
    ensure!(succeeded > 0, "the runs tested too little");
    Ok(())
}

async fn run(env: &Env, seed: u64) -> Result<usize> {
    let (nic, mut rng) = (env.another_sim(|nic| nic.seed(seed).stepped())?, Rng::with_seed(seed));
    let pd = Context::open(nic.name())?.alloc_pd()?;
    let (pool, far) = (pd.alloc_pool(300, SIZE)?, region_of(&pd, &pattern(0, SIZE), READ_WRITE)?);
    let worker = worker_on(env, &pd, rng.u32(4..24))?.spawn();
    let (mut qps, mut tasks, mut aborts) = (Vec::new(), JoinSet::new(), Vec::new());
    let (mut witnesses, kinds) = (Vec::new(), if env.has(Capability::Rdma) { 6 } else { 4 });
    for _ in 0..300 {
        let any = rng.choice(&qps).copied();
        match (rng.u8(..40), any) {
            (0, _) | (_, None) => {
                let spec = impatient(env).send_depth(rng.u32(1..6)).recv_depth(rng.u32(1..4));
                let made = worker.with(|it| connect(it, spec.clone(), spec));
                qps.extend(made.into_iter().flat_map(<[QpId; 2]>::from));
            }
            (1, Some(qp)) => _ = worker.with(|it| it.stop_qp(qp)),
            (2, Some(qp)) => _ = worker.with(|it| it.reserve_receives(qp, 1)),
            (3, _) => nic.fail_request(rng.u64(1..8), Status::RemoteAccess),
            (4, _) if rng.u8(..16) == 0 => nic.remove(),
            (5..9, _) => rng.choice(&aborts).into_iter().for_each(tokio::task::AbortHandle::abort),
            (9..24, Some(qp)) => {
                let Ok((region, witness)) = watched(&pd, &[0; SIZE]) else { continue };
                witnesses.push(witness);
                let (worker, buf, far) =
                    (worker.clone(), pool.get().context("no buffer")?, far.remote());
                aborts.push(
                    tasks.spawn(Job { worker, qp, buf, region, far, kind: rng.u8(..kinds) }.run()),
                );
            }
            (24..32, _) => _ = nic.step(),
            _ => yield_now().await,
        }
    }
    match rng.bool() {
        true => worker.close()?,
        false => qps.into_iter().for_each(|qp| _ = worker.with(|it| it.stop_qp(qp))),
    }
    let mut succeeded = 0;
    while let Some(ended) = tasks.join_next().await {
        succeeded += match ended {
            Err(error) if error.is_cancelled() => 0,
            ended => usize::from(ended??),
        };
    }
    drop(worker);
    ensure!(
        pool.available() == pool.count() && witnesses.iter().all(Witness::is_freed),
        "memory was leaked"
    );
    Ok(succeeded)
}
