//! The server: one ring on an SRQ takes every client's requests, and a task for each client runs its calls.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::cm::{self, Connection, ConnectionEvent, Listener};
use rdma_verbs::prelude::*;
use rdma_verbs::{FrozenBuf, RecvRing, RingOptions, Source, WorkerHandle};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{LONGEST_MESSAGE, Reply, Request, Verb};

const MOST_CLIENTS: u32 = 1000;
const RING_DEPTH: u32 = 256;
const LONGEST_VALUE: usize = 1 << 20;
const MOST_VALUES: usize = 4096;
const RETRY_AFTER: Duration = Duration::from_millis(10);

/// Serves until `shutdown`. Then it finishes the calls that have arrived, and disconnects. A client whose
/// call takes longer than `call_timeout` is cut off.
pub async fn serve(
    ctx: &Context,
    mut listener: Listener,
    call_timeout: Duration,
    shutdown: impl Future<Output = ()>,
) -> Result<()> {
    let (mut server, mut shutdown) = (Server::new(ctx, call_timeout)?, pin!(shutdown));
    loop {
        tokio::select! {
            () = &mut shutdown => break,
            new = next_client(&mut listener) => server.accept(new?).unwrap_or_else(|it| eprintln!("{it}")),
            event = server.store.worker.next_event() => event.and_then(|_| server.dispatch())?,
            Some(gone) = server.tasks.join_next() => drop(server.clients.remove(&gone?)),
        }
    }
    drop(listener);
    server.dispatch()?;
    // Each task runs the call that it has, and then finds its channel closed.
    server.clients.clear();
    server.tasks.join_all().await;
    Ok(server.store.worker.close()?)
}

/// If descriptors have run out the request goes on waiting, since a client may leave meanwhile.
async fn next_client(listener: &mut Listener) -> rdma_verbs::Result<cm::Request> {
    loop {
        match listener.next_request().await {
            Err(it) if it.kind() == ErrorKind::DescriptorLimit => sleep(RETRY_AFTER).await,
            request => return request,
        }
    }
}

struct Server {
    store: Arc<Store>,
    srq: SrqId,
    ring: RecvRing,
    clients: HashMap<QpId, mpsc::Sender<Request>>,
    tasks: JoinSet<QpId>,
}

impl Server {
    fn new(ctx: &Context, call_timeout: Duration) -> Result<Self> {
        // A client has one work request at a time, so no number of stuck ones can starve another.
        let mut worker = Worker::new(&ctx.alloc_pd()?, ctx.create_cq(RING_DEPTH + MOST_CLIENTS)?)?;
        let srq = worker.create_srq(&SrqOptions::new(RING_DEPTH))?;
        let ring = worker.create_ring(srq, RingOptions::new(LONGEST_MESSAGE))?;
        let store = Store { worker: worker.spawn(), values: Mutex::default(), call_timeout };
        let (clients, tasks) = Default::default();
        Ok(Self { store: Arc::new(store), srq, ring, clients, tasks })
    }

    fn accept(&mut self, request: cm::Request) -> Result<()> {
        let peer = request.peer_addr();
        ensure!(self.tasks.len() < MOST_CLIENTS as usize, "{peer} is one client too many");
        let (qp, connection) = self.store.worker.with(|worker| {
            let qp = worker.create_qp(Rc::new().srq(self.srq).send_depth(1).wait_for_receives())?;
            let accepted = request.accept((&mut *worker, qp), &[]);
            accepted.inspect_err(|_| drop(worker.stop_qp(qp))).map(|connection| (qp, connection))
        })?;
        let (store, (calls, requests)) = (Arc::clone(&self.store), mpsc::channel(1));
        self.clients.insert(qp, calls);
        self.tasks.spawn(async move {
            if let Err(error) = store.attend(qp, connection, requests).await {
                eprintln!("{peer}: {error:#}");
            }
            // It returns at once, whatever the client or the NIC is doing.
            let _ = store.worker.with(|worker| worker.stop_qp(qp));
            qp
        });
        Ok(())
    }

    /// Passes each request in the ring to its client's task.
    fn dispatch(&mut self) -> rdma_verbs::Result<()> {
        self.store.worker.with(|worker| {
            while let Some(message) = self.ring.next(worker)? {
                let Some(qp) = message.qp() else { continue };
                // A failed message has no bytes. That, nonsense, or a flood of calls ends a client.
                let (calls, request) = (self.clients.get(&qp), Request::from_bytes(message.data()));
                if calls.zip(request.ok()).is_none_or(|(calls, it)| calls.try_send(it).is_err()) {
                    self.clients.remove(&qp);
                }
            }
            Ok(())
        })
    }
}

struct Store {
    worker: WorkerHandle,
    /// A frozen buffer can be in any number of writes, and outlives its replacement until they are done.
    values: Mutex<HashMap<u64, FrozenBuf>>,
    call_timeout: Duration,
}

impl Store {
    /// Runs one client's calls, until it leaves or there will be no more.
    async fn attend(
        &self,
        qp: QpId,
        mut connection: Connection,
        mut requests: mpsc::Receiver<Request>,
    ) -> Result<()> {
        // One future for all calls keeps its descriptor, which a new client could otherwise take.
        let mut end = Box::pin(disconnected(&mut connection));
        while let Some(it) =
            tokio::select! { it = requests.recv() => it, end = &mut end => return end }
        {
            timeout(self.call_timeout, self.call(qp, it)).await.context("a call timed out")??;
        }
        drop(end);
        // On iWARP the last reply may still be in a socket, which stopping the queue pair would reset.
        connection.disconnect()?;
        timeout(Duration::from_secs(1), disconnected(&mut connection)).await.unwrap_or(Ok(()))
    }

    async fn call(&self, qp: QpId, Request { verb, key, lent }: Request) -> Result<()> {
        let reply = match verb {
            Verb::Put => self.put(qp, key, lent).await?,
            Verb::Get => self.get(qp, key, lent).await?,
        };
        self.run(qp, Op::send(self.worker.pd().buf_from(&reply.to_bytes())?)).await.map(drop)
    }

    async fn put(&self, qp: QpId, key: u64, lent: RemoteRegion) -> Result<Reply> {
        if lent.len() > LONGEST_VALUE {
            return Ok(Reply(Err("a value has at most 1 MiB")));
        }
        let Ok(buf) = self.worker.pd().alloc_buf(lent.len()) else {
            return Ok(Reply(Err("the server is out of memory")));
        };
        let value = self.run(qp, Op::read(buf, lent)).await?.into_buf().context("no buffer")?;
        let mut values = self.values.lock().unwrap();
        if values.len() == MOST_VALUES && !values.contains_key(&key) {
            return Ok(Reply(Err("the store is full")));
        }
        values.insert(key, value.freeze());
        Ok(Reply(Ok(lent.len())))
    }

    async fn get(&self, qp: QpId, key: u64, lent: RemoteRegion) -> Result<Reply> {
        let value = self.values.lock().unwrap().get(&key).cloned();
        Ok(Reply(match value {
            None => Err("there is no such key"),
            Some(value) if value.len() > lent.len() => Err("the value does not fit"),
            Some(value) => Ok(self.run(qp, Op::write(value, lent)).await?.len()),
        }))
    }

    /// If this is cancelled, the request keeps its buffer until the queue pair has stopped.
    async fn run(&self, qp: QpId, op: Op<impl Source>) -> Result<Done> {
        let done = self.worker.post(qp, op).await?;
        done.result()?;
        Ok(done)
    }
}

async fn disconnected(connection: &mut Connection) -> Result<()> {
    while connection.next_event().await? != ConnectionEvent::Disconnected {}
    Ok(())
}
