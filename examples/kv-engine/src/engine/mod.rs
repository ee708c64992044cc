//! Moves pages from one host's cache to another's. The receiver asks over TCP, and the sender writes one
//! stripe of the pages through each NIC, with an immediate value that names the transfer and the stripe.

mod fetch;
mod send;
mod session;

use std::{sync::Arc, time::Duration};

use rdma_verbs::{AsyncEvent, QpSpec, QueueId, RecvRing, Result, RingOptions, WorkerHandle};
use rdma_verbs::{efa, prelude::*};
use tokio::task::JoinSet;

pub use fetch::Source;

/// A transfer has this many stripes, however many NICs still work.
const STRIPES: u32 = 2;

/// One NIC, with the cache as it knows it.
struct Rail {
    worker: WorkerHandle,
    spec: QpSpec,
    queue: QueueId,
    cache: Region,
}

pub struct Engine {
    rails: Vec<Arc<Rail>>,
    page_len: usize,
    transfers: Arc<fetch::Transfers>,
    _tasks: JoinSet<Result<()>>,
}

impl Engine {
    /// Takes a worker on each NIC, and the cache as it is registered on the first.
    pub fn new(workers: Vec<Worker>, cache: &Region, page_len: usize) -> Result<Arc<Self>> {
        let (mut rails, mut tasks, transfers) = (Vec::new(), JoinSet::new(), Arc::default());
        for mut worker in workers {
            let another = || cache.register_on(worker.pd(), cache.access());
            let cache = if rails.is_empty() { cache.clone() } else { another()? };
            // A dead path shows within half a second, and a busy receiver is no failure.
            let spec = efa::reliable(worker.context()).recv_depth(512).random_qkey();
            let spec = spec.ack_timeout(Duration::from_millis(67)).retries(4).wait_for_receives();
            let queue = worker.create_shared_queue(spec.clone())?;
            let ring = worker.create_ring(queue, RingOptions::new(0))?;
            let worker = worker.spawn();
            tasks.spawn(watch(worker.clone(), ring, Arc::clone(&transfers)));
            rails.push(Arc::new(Rail { worker, spec, queue, cache }));
        }
        Ok(Arc::new(Self { rails, page_len, transfers, _tasks: tasks }))
    }
}

async fn watch(worker: WorkerHandle, mut ring: RecvRing, all: Arc<fetch::Transfers>) -> Result<()> {
    let death = async {
        while worker.pd().context().next_event().await? != AsyncEvent::DeviceFatal {}
        // A dead NIC completes nothing, so this is what fails the stripes that it has.
        worker.close()
    };
    let arrivals = async {
        loop {
            worker.next_event().await?;
            while let Some(imm) = worker.with(|it| Ok(ring.next(it)?.map(|it| it.imm())))? {
                imm.into_iter().for_each(|imm| all.stripe_landed(imm));
            }
        }
    };
    tokio::select! { ended = death => ended, ended = arrivals => ended }
}
