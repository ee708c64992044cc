//! What is measured of a `WorkerHandle`: a task for each request of a batch, on one thread, with all that
//! the runtime does for them.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use std::time::Duration;

use rdma_verbs::WorkerHandle;
use rdma_verbs::prelude::*;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::loops::{self, far_page, page};
use crate::rounds::{FAILED, Pause, Run};

/// The name of the work. C does the same as for `region-write`.
pub const NAME: &str = "tokio-write";

struct Rig {
    runtime: Runtime,
    round: Arc<Round>,
}

struct Round {
    worker: WorkerHandle,
    qp: QpId,
    near: Region,
    far: RemoteRegion,
    local: Arc<[u32]>,
    remote: Arc<[u32]>,
    starts: Vec<Notify>,
    left: AtomicUsize,
    sum: AtomicU64,
    end: Notify,
}

/// Moves a rig's worker into a runtime, and returns the loop with its state.
pub fn spawn(rig: loops::Rig) -> std::io::Result<(Run, *mut c_void)> {
    let loops::Rig { worker, qp, near, far, local, remote, .. } = rig;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let worker = runtime.block_on(async { worker.spawn() });
    let (starts, (left, sum, end)) =
        (local.iter().map(|_| Notify::new()).collect(), Default::default());
    let round = Arc::new(Round { worker, qp, near, far, local, remote, starts, left, sum, end });
    (0..round.starts.len()).for_each(|index| drop(runtime.spawn(task(Arc::clone(&round), index))));
    // Tasks from outside the runtime start in turns with the worker's, which would split the first batch.
    runtime.block_on(tokio::task::yield_now());
    Ok((run, Box::into_raw(Box::new(Rig { runtime, round })).cast()))
}

async fn task(round: Arc<Round>, index: usize) {
    loop {
        round.starts[index].notified().await;
        round.sum.fetch_add(write(&round, index).await.unwrap_or(0), Relaxed);
        if round.left.fetch_sub(1, Relaxed) == 1 {
            round.end.notify_one();
        }
    }
}

async fn write(round: &Round, index: usize) -> Option<u64> {
    let from = page(&round.near, round.local[index] as usize)?;
    let to = far_page(round.far, round.remote[index] as usize)?;
    let done = round.worker.post(round.qp, Op::write(from, to)).await.ok()?;
    done.is_ok().then_some(index as u64 + 1)
}

unsafe extern "C" fn run(rig: *mut c_void, _: usize, count: usize, pause: Pause) {
    // SAFETY: the driver passes the rig that was offered with this loop.
    let Rig { runtime, round } = unsafe { &*rig.cast::<Rig>() };
    let rounds = async {
        for _ in 0..count {
            round.left.store(round.starts.len(), Relaxed);
            round.starts.iter().for_each(Notify::notify_one);
            // The tasks post, and the worker's own task flushes.
            tokio::task::yield_now().await;
            pause(0);
            round.end.notified().await;
            pause(round.sum.swap(0, Relaxed));
        }
    };
    if runtime.block_on(async { timeout(Duration::from_secs(60), rounds).await }).is_err() {
        pause(FAILED);
    }
}
