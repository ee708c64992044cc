//! The receiver's side: asking for pages, and knowing when they have landed.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{collections::HashMap, io, net::SocketAddr, time::Duration};

use anyhow::{Result, bail};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::session::{Control, Finished, Request};
use super::{Engine, STRIPES};

/// Which stripes have landed, and what the sender has said. A fail-over can repeat a stripe that has
/// landed already, so a count of the immediate values would end too early.
type Progress = ([bool; STRIPES as usize], Option<Option<String>>);

/// The transfers that are awaited, and the next id. News of any other is late, and is ignored.
#[derive(Default)]
pub struct Transfers(Mutex<HashMap<u32, watch::Sender<Progress>>>, AtomicU32);

impl Transfers {
    pub fn stripe_landed(&self, imm: u32) {
        self.update(imm / STRIPES, |(landed, _)| landed[(imm % STRIPES) as usize] = true);
    }

    fn update(&self, id: u32, change: impl FnOnce(&mut Progress)) {
        self.0.lock().unwrap().entry(id).and_modify(|progress| progress.send_modify(change));
    }
}

/// Pages that can be read. Await [`Self::released`] before you write them or fetch into them again.
pub struct Landed {
    transfers: Arc<Transfers>,
    id: u32,
    progress: watch::Receiver<Progress>,
    session: mpsc::Sender<Request>,
}

impl Landed {
    /// Waits until the sender will repeat no stripe.
    pub async fn released(&mut self) {
        let finished = self.progress.wait_for(|(_, said)| said.is_some());
        tokio::select! { _ = finished => {}, () = self.session.closed() => {} }
    }
}

impl Drop for Landed {
    fn drop(&mut self) {
        self.transfers.0.lock().unwrap().remove(&self.id);
    }
}

/// A sender to fetch from. It connects when it must, and so outlasts the sender's restarts.
pub struct Source(Arc<Engine>, SocketAddr, tokio::sync::Mutex<Option<mpsc::Sender<Request>>>);

impl Source {
    pub fn new(engine: &Arc<Engine>, address: SocketAddr) -> Self {
        Self(Arc::clone(engine), address, Default::default())
    }

    /// Copies the sender's pages `from` to this cache's pages `to`. If it is cancelled they may still come.
    pub async fn fetch(&self, from: &[u32], to: &[u32]) -> Result<Landed> {
        for _ in 0..8 {
            let session = timeout(Duration::from_secs(30), self.session()).await??;
            let (transfers, (news, mut progress)) =
                (Arc::clone(&self.0.transfers), watch::channel(Progress::default()));
            let id = transfers.1.fetch_add(1, Relaxed) % (u32::MAX / STRIPES);
            transfers.0.lock().unwrap().insert(id, news);
            let mut landed = Landed { transfers, id, progress: progress.clone(), session };
            let _ended = landed.session.send((id, from.into(), to.into())).await;
            tokio::select! {
                _ = progress.wait_for(|(stripes, _)| !stripes.contains(&false)) => {}
                // The sender's word can overtake the last immediate value, or a dying NIC can lose that.
                () = async { landed.released().await; sleep(Duration::from_millis(250)).await } => {}
            }
            match progress.borrow().clone() {
                (stripes, _) if !stripes.contains(&false) => return Ok(landed),
                (_, Some(Some(reason))) => bail!("the sender has refused: {reason:?}"),
                _ => {}
            }
        }
        bail!("the pages have not arrived from {} in 8 attempts", self.1)
    }

    async fn session(&self) -> Result<mpsc::Sender<Request>> {
        let mut session = self.2.lock().await;
        if let Some(open) = session.clone().filter(|requests| !requests.is_closed()) {
            return Ok(open);
        }
        let (mut control, paths) = loop {
            // A sender that is dying may still take the connection.
            match async { Control::open(&self.0, TcpStream::connect(self.1).await?).await }.await {
                Err(error) if error.is::<io::Error>() => sleep(Duration::from_millis(50)).await,
                opened => break opened?,
            }
        };
        let (transfers, (sender, mut requests)) =
            (Arc::clone(&self.0.transfers), mpsc::channel(64));
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    request = requests.recv() => match request {
                        Some(request) if control.send(&request).await.is_ok() => {}
                        _ => break,
                    },
                    finished = control.recv::<Finished>() => match finished {
                        Ok((id, refusal)) => transfers.update(id, |it| it.1 = Some(refusal)),
                        Err(_) => break,
                    },
                }
            }
            // First, since its transfers now count as released. On RC that locks the sender out.
            drop(paths);
        });
        Ok(session.insert(sender).clone())
    }
}
