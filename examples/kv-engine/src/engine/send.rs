//! The sender's side: writing stripes, and failing over.

use std::sync::Arc;

use anyhow::{Result, bail};
use rdma_verbs::{ErrorKind, Pages, RemoteRegion};
use tokio::{net::TcpStream, task::JoinSet};

use super::session::{Control, Finished, Path, Request};
use super::{Engine, STRIPES};

struct Peer {
    paths: Vec<(Path, RemoteRegion)>,
    page_len: usize,
}

impl Peer {
    /// Writes a stripe through its own rail, or else another. Returns why the request is bad, if it is.
    async fn write(&self, (id, from, to): &Request, stripe: u32) -> Result<Option<String>> {
        let [from, to] = [from, to].map(|all| -> Arc<[u32]> {
            all.iter().skip(stripe as usize).step_by(STRIPES as usize).copied().collect()
        });
        for (path, far) in self.paths.iter().cycle().skip(stripe as usize).take(self.paths.len()) {
            let pages =
                Pages::write(&path.rail.cache, *far, self.page_len, from.clone(), to.clone());
            let pages = pages.with_imm(id.wrapping_mul(STRIPES) + stripe);
            match path.rail.worker.post_pages(path.to, pages).await.map(|done| done.result()) {
                Ok(Ok(())) => return Ok(None),
                Ok(Err(failure)) => eprintln!("a stripe fails over: {failure}"),
                Err(refused) => match refused.kind() {
                    ErrorKind::OutOfBounds | ErrorKind::InvalidInput | ErrorKind::Unsupported => {
                        return Ok(Some(refused.to_string()));
                    }
                    _ => continue,
                },
            }
            // Later stripes are refused here at once, and need not wait for a timeout.
            path.close();
        }
        bail!("no NIC reaches the peer")
    }
}

impl Engine {
    /// Sends what the peer on `socket` asks for, until it leaves or no NIC reaches it.
    pub async fn serve(self: Arc<Self>, socket: TcpStream) -> Result<()> {
        let (mut control, paths) = Control::open(&self, socket).await?;
        let (peer, mut tasks) = (Arc::new(Peer { paths, page_len: self.page_len }), JoinSet::new());
        loop {
            tokio::select! {
                request = control.recv::<Request>(), if tasks.len() < 1024 => {
                    let (peer, request) = (Arc::clone(&peer), request?);
                    tasks.spawn(async move {
                        let both = tokio::join!(peer.write(&request, 0), peer.write(&request, 1));
                        anyhow::Ok((request.0, both.0?.or(both.1?)))
                    });
                }
                Some(finished) = tasks.join_next() => control.send::<Finished>(&finished??).await?,
            }
        }
    }
}
