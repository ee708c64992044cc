//! The client, which lends a vector for one call and takes it back however the call ends.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use rdma_verbs::WorkerHandle;
use rdma_verbs::cm::{Connection, Connector};
use rdma_verbs::prelude::*;
use tokio::time::timeout;

use super::{LONGEST_MESSAGE, Reply, Request, Verb};

/// One connection, with one call at a time. Any number of them can share a worker.
pub struct Client {
    worker: WorkerHandle,
    qp: QpId,
    connection: Connection,
    patience: Duration,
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
        let connection = async {
            let mut connecting = worker.with(|worker| connector.start((worker, qp), &[]))?;
            timeout(patience, connecting.answered())
                .await
                .context("the server has not answered")??;
            anyhow::Ok(worker.with(|worker| Ok(connecting.finish((worker, qp), Duration::ZERO)))??)
        };
        let connection = connection.await.inspect_err(|_| stop(worker, qp))?;
        Ok(Self { worker: worker.clone(), qp, connection, patience })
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
        let lent = Region::from_vec(self.worker.pd(), std::mem::take(bytes), access).map_err(
            |refused| {
                let error = refused.error().clone();
                *bytes = refused.into_vec();
                error
            },
        )?;
        let request = Request { verb, key, lent: lent.remote() };
        let reply = timeout(self.patience, self.exchange(request)).await;
        // From here on the server cannot reach the bytes, even if it has yet to try.
        *bytes = lent.into_vec()?;
        let reply = reply.unwrap_or_else(|_| Err(anyhow!("the call timed out")));
        Reply::read(reply.inspect_err(|_| stop(&self.worker, self.qp))?.data())
    }

    async fn exchange(&mut self, request: Request) -> Result<Done> {
        let (worker, pd) = (&self.worker, self.worker.pd());
        let (reply, request) = (pd.alloc_buf(LONGEST_MESSAGE)?, pd.buf_from(&request.to_bytes())?);
        let mut both = pin!(async {
            tokio::join!(biased; worker.recv(self.qp, reply), worker.post(self.qp, Op::send(request)))
        });
        let (reply, _) = tokio::select! {
            both = &mut both => both,
            // The server has disconnected. A reply that came before that is still reported.
            _ = self.connection.next_event() => {
                stop(worker, self.qp);
                both.await
            }
        };
        let reply = reply.context("the connection has ended")?;
        reply.result().context("the connection has ended")?;
        Ok(reply)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        stop(&self.worker, self.qp);
    }
}

fn stop(worker: &WorkerHandle, qp: QpId) {
    let _closed_already = worker.with(|worker| worker.stop_qp(qp));
}
