//! The other end of a contender's queue pair. It is the same for all of them, and is not measured.

use anyhow::{Context as _, Result};
use rdma_verbs::efa;
use rdma_verbs::mlx5::Dct;
use rdma_verbs::prelude::*;
use verbs_sim::{Device, Model};

use super::task::{AREA_PAGES, PAYLOAD, RECV_DEPTH, Work};

pub const DC_KEY: u64 = 0x5eed;

pub struct Peer {
    worker: Worker,
    qp: QpId,
    is_dc_target: bool,
    /// The remote pages, and the source of its messages.
    pub far: Region,
}

/// A message, or the notice of a write: its immediate value and its bytes.
pub type Arrival = (Option<u32>, Vec<u8>);

impl Peer {
    pub fn new(device: &Device, work: Work) -> Result<Self> {
        let ctx = Context::open(device.name())?;
        let pd = ctx.alloc_pd()?;
        let far =
            pd.alloc_region(AREA_PAGES * PAYLOAD, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let mut worker = Worker::new(&pd, ctx.create_cq(2 * RECV_DEPTH)?)?;
        let is_dc_target = work == Work::PeerWrite && device.model() == Model::Mlx5;
        let qp = if is_dc_target {
            let srq = worker.create_srq(&SrqOptions::new(1))?;
            worker.create_qp(Dct::new(DC_KEY).srq(srq))?
        } else {
            worker.create_qp(efa::reliable(&ctx).recv_depth(RECV_DEPTH))?
        };
        if work.sends() || work.has_imm() {
            for _ in 0..RECV_DEPTH {
                worker.recv(qp, pd.alloc_buf(PAYLOAD)?, 0)?;
            }
        }
        Ok(Self { worker, qp, is_dc_target, far })
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        Ok(self.worker.endpoint(self.qp)?)
    }

    pub fn connect(&mut self, contender: &Endpoint) -> Result<()> {
        if !self.is_dc_target {
            self.worker.connect(self.qp, contender)?;
        }
        Ok(())
    }

    /// Sends each of these pages as a message.
    pub fn send(&mut self, pages: &[u32]) -> Result<()> {
        for &page in pages {
            let message = self.far.slice(page as usize * PAYLOAD..)?.slice(..PAYLOAD)?;
            self.worker.post(self.qp, Op::send(message), 0)?;
        }
        self.worker.flush();
        Ok(())
    }

    /// Takes all its completions, and returns those of receives, which it posts again.
    pub fn arrivals(&mut self) -> Result<Vec<Arrival>> {
        let mut arrivals = Vec::new();
        while let Some(event) = self.worker.poll()? {
            let done = event.into_done().context("the peer has a stray event")?;
            done.result()?;
            let arrival = (done.imm(), done.data().to_vec());
            if let Some(buf) = done.into_buf() {
                arrivals.push(arrival);
                self.worker.recv(self.qp, buf, 0)?;
            }
        }
        Ok(arrivals)
    }
}
