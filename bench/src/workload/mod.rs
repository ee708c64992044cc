//! The workloads: what transfer engines and servers post, on new addresses for each request, in
//! batches whose size is known only at run time.

mod loops;
mod peer;
mod referee;
mod task;
mod tasks;
mod worker;

use std::ffi::CString;

use anyhow::{Context, Result, bail, ensure};
use peer::Peer;
use rdma_verbs::Endpoint;
use referee::Checks;
pub use task::Work;
use task::{Offer, Open, Task};

use crate::case::Case;
use crate::rounds::Trial;

/// A send queue holds so many batches, and the warm-up goes round it once.
const BATCHES: u32 = 4;

pub fn open(case: &Case, work: Work) -> Result<Trial> {
    ensure!((1..=256).contains(&case.batch), "a batch has 1 to 256 requests");
    let device = case.new_device()?;
    let mut peer = Peer::new(&device, work)?;
    let (name, far, there) = (CString::new(device.name())?, peer.far.remote(), peer.endpoint()?);
    let send_depth = BATCHES * case.batch.max(32);
    let task = Task {
        device: name.as_ptr(),
        work,
        batch: case.batch,
        send_depth,
        cq_entries: 2 * send_depth,
        efa: case.efa,
        classic_post: case.classic_post,
        classic_poll: case.classic_poll,
        peer_qp_num: there.qp_num(),
        peer_psn: there.psn(),
        rkey: far.key().raw(),
        peer_key: peer::DC_KEY,
        far: far.address(),
    };
    let (offer, here) = match case.path {
        "worker" | "direct" => worker::open(&device, &task, case, &there, far)?,
        _ => in_c(case, &task, &there)?,
    };
    peer.connect(&here)?;
    // A small batch needs more rounds for the cost of entering the loop to vanish.
    let counted = (512 / case.batch).clamp(2 * BATCHES, 64);
    Ok(Trial {
        name: case.name.into(),
        contender: (offer.run.context("the contender has no loop")?, offer.rig),
        referee: Some(Box::new(Checks::new(device, peer, &task, offer))),
        batch: case.batch as usize,
        qps: 1,
        counted_rounds: (BATCHES as usize, counted as usize),
        turn: 0,
    })
}

fn in_c(case: &Case, task: &Task, there: &Endpoint) -> Result<(Offer, Endpoint)> {
    let (library, mut offer) = (case.library("workload")?, Offer::default());
    // SAFETY: every contender gives this name this type, and the task's device is a C string.
    if !unsafe { library.get::<Open>(b"workload_open")?(task, &mut offer) } {
        bail!("the contender refused the task");
    }
    // It is on the peer's device, and starts at the peer's PSN.
    let here = Endpoint::new(there.transport(), offer.qp_num)
        .with_lid(there.lid())
        .with_psn(there.psn())
        .with_max_reads(there.max_reads());
    Ok((offer, if task.efa { here.with_gid(there.gid()) } else { here }))
}
