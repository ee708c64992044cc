//! The raw tier, which signals every request.

use std::ffi::{c_char, c_void};

use anyhow::Result;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr, Sge, Wc};
use rdma_verbs::{Ah, CompCntr, CompCntrType, Cq, Qp, RemoteKey};

use super::rig::{self, specialise, turns};
use super::rig::{COUNT, COUNTER, FAILED, Job, MOST, PAGE, Pause, Plan, READ, SEND, SMALL, WRITE};
use super::setup::{self, Setup};

/// That of every queue pair by default.
const QKEY: u32 = 0x1111_1111;

struct Rig {
    /// Each queue pair with its number.
    turns: &'static [&'static (Qp, u32)],
    cq: Cq,
    near: Sge,
    /// The job's local memory.
    pieces: [Sge; MOST],
    far: (u64, RemoteKey),
    /// On EFA only.
    peer: Option<Ah>,
    recvs: [RecvWr<'static>; MOST],
    completions: [Wc; 2 * MOST],
    counter: Option<CompCntr>,
    _areas: [Region; 2],
}

pub unsafe extern "C" fn open(device: *const c_char, efa: bool, count: u32) -> *mut c_void {
    let rig = |setup: Setup| -> Result<Rig> {
        let (near, far) = (setup.area()?, setup.area()?);
        let cq = setup.pd.context().create_cq(setup.cq)?;
        let (mut qps, mut peer) = (Vec::new(), None);
        for _ in 0..count {
            // SAFETY: the program has one thread.
            let qp = unsafe { Qp::builder(&setup.pd, setup.spec.clone(), &cq).build_unchecked() }?;
            let endpoint = qp.endpoint()?;
            if efa { qp.start() } else { qp.connect(&endpoint) }?;
            if efa && peer.is_none() {
                peer = Some(setup.pd.create_ah(&qp.path_to(&endpoint)?)?);
            }
            qps.push((qp, endpoint.qp_num()));
        }
        let page = |index| Ok(far.slice(index * PAGE..)?.slice(..PAGE)?.sge()?);
        let pages = (0..MOST).map(page).collect::<Result<Vec<_>>>()?.leak();
        Ok(Rig {
            turns: turns(&qps.leak().iter().collect::<Vec<_>>()),
            cq,
            near: near.slice(..)?.sge()?,
            pieces: [Sge::default(); MOST],
            far: (far.remote().address(), far.remote().key()),
            peer,
            recvs: std::array::from_fn(|n| RecvWr::new((MOST + n + 1) as u64, &pages[n..=n])),
            completions: [Wc::default(); 2 * MOST],
            counter: None,
            _areas: [near, far],
        })
    };
    // SAFETY: the driver passes a C string.
    unsafe { setup::open(device, rig) }
}

pub unsafe extern "C" fn select(rig: *mut c_void, job: &Job, plan: &mut Plan) -> bool {
    // SAFETY: the driver passes what `open` returned.
    let rig = unsafe { &mut *rig.cast::<Rig>() };
    if job.work == COUNTER {
        rig.counter = rig.cq.context().create_comp_cntr(CompCntrType::REQUESTS).ok();
        plan.run = Some(read_counter);
        return rig.counter.as_ref().is_some_and(|counter| counter.set(COUNT).is_ok());
    }
    plan.between(job, rig.near.address(), rig.far.0);
    let len = if job.work == READ { PAGE } else { SMALL } as u32;
    rig.pieces = std::array::from_fn(|n| {
        Sge::new(rig.near.address() + (n * PAGE) as u64, len, rig.near.lkey())
    });
    plan.run = match (rig.peer.is_some(), job.classic_poll) {
        (false, false) => specialise!(job, run, false, false),
        (false, true) => specialise!(job, run, false, true),
        (true, false) => specialise!(job, run, true, false),
        (true, true) => specialise!(job, run, true, true),
    };
    true
}

unsafe extern "C" fn run<
    const WORK: u32,
    const BATCH: usize,
    const EFA: bool,
    const COPIES: bool,
>(
    rig: *mut c_void,
    first: usize,
    count: usize,
    pause: Pause,
) {
    // SAFETY: the driver passes what `open` returned.
    let rig = unsafe { &mut *rig.cast::<Rig>() };
    let completions = if WORK == SEND { 2 * BATCH } else { BATCH };
    for qp in &rig.turns[first..][..count] {
        pause(rig.post::<WORK, BATCH, EFA>(qp).map_or(FAILED, |()| 0));
        let sum = match COPIES {
            true => rig.poll_copies::<WORK>(completions),
            false => rig.poll_in_place::<WORK>(completions),
        };
        pause(sum.unwrap_or(FAILED));
    }
}

unsafe extern "C" fn read_counter(rig: *mut c_void, _: usize, count: usize, pause: Pause) {
    // SAFETY: the driver passes what `open` returned.
    let Some(counter) = &unsafe { &*rig.cast::<Rig>() }.counter else { return };
    for _ in 0..count {
        pause(0);
        pause(counter.read().unwrap_or(FAILED));
    }
}

impl Rig {
    #[inline(always)]
    fn post<const WORK: u32, const BATCH: usize, const EFA: bool>(
        &mut self,
        (qp, number): &(Qp, u32),
    ) -> Option<()> {
        // SAFETY: the driver touches the memory only between rounds. The queues are empty, and as
        // deep as the largest batch. An EFA rig has a peer.
        unsafe {
            if WORK == SEND {
                qp.post_recv(&mut self.recvs[..BATCH]).ok()?;
            }
            let mut batch = qp.batch().ok()?;
            for index in 0..BATCH as u64 {
                let (local, offset) = (&self.pieces[index as usize..][..1], index * PAGE as u64);
                let mut request = match WORK {
                    WRITE => SendWr::write(index + 1, local, self.far.0 + offset, self.far.1),
                    READ => SendWr::read(index + 1, local, self.far.0 + offset, self.far.1),
                    _ => SendWr::send(index + 1, local)
                        .flags(SendFlags::SIGNALED | SendFlags::INLINE),
                };
                if EFA {
                    request =
                        request.to(self.peer.as_ref().unwrap_unchecked(), *number, QKEY.into());
                }
                batch.push(request);
            }
            batch.complete().ok()
        }
    }

    #[inline(always)]
    fn poll_copies<const WORK: u32>(&mut self, count: usize) -> Option<u64> {
        let found = self.cq.poll(&mut self.completions[..count]).ok()?;
        let mut sum = (found.len() == count).then_some(0)?;
        for wc in found {
            let received = WORK == SEND && wc.wr_id() > MOST as u64;
            if !wc.status().is_success() || received && wc.byte_len() != Some(SMALL as u32) {
                return None;
            }
            sum += wc.wr_id();
        }
        Some(sum)
    }

    #[inline(always)]
    fn poll_in_place<const WORK: u32>(&mut self, mut left: usize) -> Option<u64> {
        // SAFETY: nothing else happens during the poll.
        let (mut poll, mut sum) = (unsafe { self.cq.start_poll() }.ok()??, 0);
        loop {
            let received = WORK == SEND && poll.wr_id() > MOST as u64;
            if !poll.status().is_success() || received && poll.byte_len() != Some(SMALL as u32) {
                return None;
            }
            (left, sum) = (left - 1, sum + poll.wr_id());
            if left == 0 {
                return Some(sum);
            }
            poll = poll.next().ok()??;
        }
    }
}
