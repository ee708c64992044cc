//! A session with one peer: a control connection with a line of JSON for each message, and a path on each rail.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rdma_verbs::{Destination, Endpoint, RemoteRegion};
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::{Engine, Rail};

/// A transfer's id, the sender's pages and the receiver's.
pub type Request = (u32, Vec<u32>, Vec<u32>);
/// The sender will write no more for that id: it is done, or has refused for this reason.
pub type Finished = (u32, Option<String>);

pub struct Path {
    pub(super) rail: Arc<Rail>,
    pub to: Destination,
}

impl Path {
    pub fn close(&self) {
        let _closed_already = self.rail.worker.with(|worker| worker.close_destination(self.to));
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        self.close();
    }
}

pub struct Control(BufReader<TcpStream>, Vec<u8>);

impl Control {
    /// Both sides call this. It pairs their NICs in order, and returns the paths with the peer's cache.
    pub async fn open(
        engine: &Engine,
        tcp: TcpStream,
    ) -> Result<(Self, Vec<(Path, RemoteRegion)>)> {
        tcp.set_nodelay(true)?;
        let (mut control, mut paths) = (Self(BufReader::new(tcp), Vec::new()), Vec::new());
        for rail in &engine.rails {
            let qp = rail.worker.with(|it| it.qp_for_peer(rail.queue, rail.spec.clone()));
            let path = qp.ok().map(|qp| Path { rail: Arc::clone(rail), to: qp.into() });
            let mine =
                path.as_ref().and_then(|to| rail.worker.with(|it| it.endpoint(to.to.qp())).ok());
            let mine = mine.map(|it| (it.to_bytes(), rail.cache.remote().to_bytes()));
            control.send(&(engine.rails.len(), engine.page_len, mine)).await?;
            let (rails, page_len, theirs): (_, _, Option<(Vec<u8>, Vec<u8>)>) =
                control.recv().await?;
            ensure!(
                (engine.rails.len(), engine.page_len) == (rails, page_len),
                "the peer's shape differs"
            );
            let Some((mut path, (endpoint, cache))) = path.zip(theirs) else { continue };
            let endpoint = Endpoint::from_bytes(&endpoint)?;
            if let Ok(to) = rail.worker.with(|it| it.open_destination(path.to.qp(), &endpoint)) {
                path.to = to;
                paths.push((path, RemoteRegion::from_bytes(&cache)?));
            }
        }
        Ok((control, paths))
    }

    pub async fn send<T: Serialize>(&mut self, message: &T) -> Result<()> {
        Ok(self.0.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?)
    }

    /// Cancelling it loses nothing.
    pub async fn recv<T: DeserializeOwned>(&mut self) -> Result<T> {
        (&mut self.0).take((16 << 20) - self.1.len() as u64).read_until(b'\n', &mut self.1).await?;
        let cause = "the peer has left, or has sent a line of over 16 MiB";
        ensure!(self.1.ends_with(b"\n"), std::io::Error::other(cause));
        Ok(serde_json::from_slice(&std::mem::take(&mut self.1))?)
    }
}
