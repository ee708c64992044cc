//! The client, which lends a vector for one call and takes it back however the call ends.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use rdma_verbs::WorkerHandle;
use rdma_verbs::cm::{Connection, Connector};
use rdma_verbs::prelude::*;
use tokio::time::timeout;

use super::{LONGEST_MESSAGE, Reply, Request, Verb};

/// One connection, with one call at a time. Any number of them can share a worker.
pub struct Client {
    queue: Queue,
    connection: Connection,
    patience: Duration,
}

/// A queue pair that is stopped when it is dropped.
struct Queue {
    worker: WorkerHandle,
    qp: QpId,
}

impl Queue {
    fn stop(&self) {
        let _closed_already = self.worker.with(|worker| worker.stop_qp(self.qp));
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A vector that the server can reach. Dropping it before its [end](Self::end) ends the connection too.
struct Loan<'a> {
    region: Option<Region>,
    home: &'a mut Vec<u8>,
    queue: &'a Queue,
}

impl Loan<'_> {
    /// From here on the server cannot reach the bytes, even if it has yet to try.
    fn end(&mut self) -> Result<()> {
        if let Some(region) = self.region.take() {
            *self.home = region.into_vec()?;
        }
        Ok(())
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if self.region.is_some() {
            self.queue.stop();
            let _leaked = self.end();
        }
    }
}

impl Client {
    /// `patience` bounds each step of connecting, and each call.
    pub async fn connect(
        worker: &WorkerHandle,
        server: SocketAddr,
        patience: Duration,
    ) -> Result<Self> {
        let connector = Connector::resolve_async(None, server, patience).await?;
        let spec = Rc::new().send_depth(1).recv_depth(1).wait_for_receives();
        let qp = worker.with(|worker| worker.create_qp(spec))?;
        let queue = Queue { worker: worker.clone(), qp };
        let mut connecting = worker.with(|worker| connector.start((worker, qp), &[]))?;
        timeout(patience, connecting.answered()).await.context("the server has not answered")??;
        let connection = worker.with(|it| Ok(connecting.finish((it, qp), Duration::ZERO)))??;
        Ok(Self { queue, connection, patience })
    }

    /// Has the server store `value`.
    pub async fn put(&mut self, key: u64, value: &mut Vec<u8>) -> Result<()> {
        self.call(Verb::Put, key, value, Access::REMOTE_READ).await.map(drop)
    }

    /// Has the server write a value to the start of `into`, and returns its length.
    pub async fn get(&mut self, key: u64, into: &mut Vec<u8>) -> Result<usize> {
        self.call(Verb::Get, key, into, Access::REMOTE_WRITE).await
    }

    async fn call(
        &mut self,
        verb: Verb,
        key: u64,
        bytes: &mut Vec<u8>,
        access: Access,
    ) -> Result<usize> {
        let Self { queue, connection, patience } = self;
        let lent = Region::from_vec(queue.worker.pd(), std::mem::take(bytes), access);
        let lent = lent.map_err(|refused| {
            let error = refused.error().clone();
            *bytes = refused.into_vec();
            error
        })?;
        let (request, room) = (Request { verb, key, lent: lent.remote() }, lent.len());
        let mut loan = Loan { region: Some(lent), home: bytes, queue };
        let reply = timeout(*patience, exchange(queue, connection, request)).await;
        let reply = reply.unwrap_or_else(|_| Err(anyhow!("the call timed out")))?;
        loan.end()?;
        let len = Reply::read(reply.data())?;
        ensure!(len <= room, "the server claims to have moved {len} of {room} bytes");
        Ok(len)
    }
}

async fn exchange(queue: &Queue, connection: &mut Connection, request: Request) -> Result<Done> {
    let (worker, pd) = (&queue.worker, queue.worker.pd());
    let (reply, request) = (pd.alloc_buf(LONGEST_MESSAGE)?, pd.buf_from(&request.to_bytes())?);
    let mut both = pin!(async {
        tokio::join!(biased; worker.recv(queue.qp, reply), worker.post(queue.qp, Op::send(request)))
    });
    let (reply, _) = tokio::select! {
        both = &mut both => both,
        // The server has disconnected. A reply that came before that is still reported. If the event
        // cannot be awaited, as for lack of descriptors, the call's timeout does instead.
        Ok(_) = connection.next_event() => {
            queue.stop();
            both.await
        }
    };
    let reply = reply.context("the connection has ended")?;
    reply.result().context("the connection has ended")?;
    Ok(reply)
}
