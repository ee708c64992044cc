//! Sets a `Worker` up for a workload, with the same queues as C's.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use rdma_verbs::efa::Srd;
use rdma_verbs::mlx5::Dci;
use rdma_verbs::prelude::*;
use rdma_verbs::{QpSpec, RingOptions};
use verbs_sim::Device;

use super::loops::{self, Rig};
use super::task::{AREA_PAGES, HEADER, Offer, PAYLOAD, RECV_DEPTH, Task, Work};
use super::tasks;
use crate::case::Case;
use crate::path::new_worker;

pub fn open(
    device: &Device,
    task: &Task,
    case: &Case,
    there: &Endpoint,
    far: RemoteRegion,
) -> Result<(Offer, Endpoint)> {
    let (work, ctx) = (task.work, Context::open(device.name())?);
    let pd = ctx.alloc_pd()?;
    let parent = ParentDomain::builder(&pd).thread_domain(ctx.alloc_td()?).build()?;
    let cq = CqOptions::new(task.cq_entries).single_threaded().parent_domain(&parent);
    let cq = if case.work == tasks::NAME { cq } else { cq.no_channel() };
    let mut worker = new_worker(&parent, cq, case.path == "direct")?;

    let shared = matches!(work, Work::SrqRing | Work::SrqRecv);
    let srq = shared.then(|| worker.create_srq(&SrqOptions::new(RECV_DEPTH))).transpose()?;
    let qp = worker.create_qp(srq.into_iter().fold(spec(task), QpSpec::srq))?;
    let peer = (work == Work::PeerWrite).then(|| worker.add_peer(qp, there)).transpose()?;
    if peer.is_none() {
        worker.connect(qp, there)?;
    }
    if matches!(work, Work::Recv | Work::SrqRecv) {
        let pool = pd.alloc_pool(RECV_DEPTH as usize, PAYLOAD)?;
        while let Some(buf) = pool.get() {
            match srq {
                Some(srq) => worker.recv(srq, buf, 0),
                None => worker.recv(qp, buf, 0),
            }?;
        }
    }
    let options = RingOptions::new(PAYLOAD).depth(RECV_DEPTH);
    let ring = match (work, srq) {
        (Work::Ring, _) => Some(worker.create_ring(qp, options)?),
        (Work::SrqRing, Some(srq)) => Some(worker.create_ring(srq, options)?),
        _ => None,
    };

    let near = pd.alloc_region(AREA_PAGES * PAYLOAD, Access::LOCAL_WRITE)?;
    let headers = pd.alloc_region(AREA_PAGES * HEADER, Access::LOCAL_WRITE)?;
    if work == Work::SecondWorker {
        use_from_another_worker(device, &pd, &near)?;
    }
    let start = |region: &Region| region.as_ptr().context("a region has no address");
    let list = || Arc::<[u32]>::from(vec![0; task.batch as usize]);
    let (plain, here) = (vec![[0; PAYLOAD]; AREA_PAGES], worker.endpoint(qp)?);
    let (local, remote) = (list(), list());
    let mut rig = Rig { worker, qp, srq, ring, peer, near, headers, plain, far, local, remote };
    let offer = Offer {
        near: match work.inline_len() {
            Some(_) => rig.plain.as_mut_ptr().cast(),
            None => start(&rig.near)?.as_ptr(),
        },
        headers: start(&rig.headers)?.as_ptr(),
        local: Arc::as_ptr(&rig.local).cast_mut().cast(),
        remote: Arc::as_ptr(&rig.remote).cast_mut().cast(),
        qp_num: here.qp_num(),
        reports_each: !matches!(work, Work::Pages | Work::PageReads),
        ..Offer::default()
    };
    let (run, rig) = match case.work {
        tasks::NAME => tasks::spawn(rig)?,
        _ => (loops::of(work), Box::into_raw(Box::new(rig)).cast()),
    };
    Ok((Offer { run: Some(run), rig, ..offer }, here))
}

fn spec(task: &Task) -> QpSpec {
    let spec: QpSpec = match (task.efa, task.work) {
        (true, Work::InlineWrite) => Srd::new().inline_writes().into(),
        (true, _) => Srd::new().into(),
        (false, Work::PeerWrite) => Dci::new().into(),
        (false, _) => Rc::new().into(),
    };
    spec.send_depth(task.send_depth)
        .recv_depth(RECV_DEPTH)
        .send_sge(if task.work == Work::TwoSge { 2 } else { 1 })
        .max_inline(task.work.inline_len().unwrap_or(0) as u32)
}

/// Makes a worker that lives on the first user of `region`.
fn use_from_another_worker(device: &Device, pd: &Pd, region: &Region) -> Result<()> {
    let worker = Box::leak(Box::new(Worker::new(pd, pd.context().create_cq(4)?)?));
    let qp = worker.create_qp(rdma_verbs::efa::reliable(pd.context()))?;
    worker.connect(qp, &worker.endpoint(qp)?)?;
    let target = pd.alloc_region(PAYLOAD, Access::REMOTE_WRITE)?;
    worker.post(qp, Op::write(region.slice(..PAYLOAD)?, target.remote()), 0)?;
    worker.flush();
    device.step();
    let Some(Event::Done(done)) = worker.poll()? else { bail!("the first worker's write is lost") };
    Ok(done.result()?)
}
