//! `Worker`, through the library or on the direct path. Each request takes its buffer from an array,
//! and its report puts that back.

use std::ffi::{c_char, c_void};

use anyhow::Result;
use rdma_verbs::prelude::*;

use super::rig::{
    self, FAILED, Job, MOST, PAGE, Pause, Plan, READ, SEND, SMALL, WRITE, specialise, turns,
};
use super::setup::{self, Setup};
use crate::path::new_worker;

struct Rig {
    worker: Worker,
    turns: &'static [QpId],
    /// For writes and reads, and for receives.
    bufs: [Option<Buf>; MOST],
    receives: [Option<Buf>; MOST],
    messages: [[u8; SMALL]; MOST],
    pages: [RemoteRegion; MOST],
    _far: Region,
}

pub unsafe extern "C" fn open<const DIRECT: bool>(
    device: *const c_char,
    _: bool,
    count: u32,
) -> *mut c_void {
    let rig = |setup: Setup| -> Result<Rig> {
        let (pd, far) = (&setup.pd, setup.area()?);
        let mut worker = new_worker(pd, setup.cq, DIRECT)?;
        let mut qps = Vec::new();
        for _ in 0..count {
            let qp = worker.create_qp(setup.spec.clone())?;
            worker.connect(qp, &worker.endpoint(qp)?)?;
            qps.push(qp);
        }
        let (mut bufs, mut receives) = ([const { None }; MOST], [const { None }; MOST]);
        let mut pages = [far.remote(); MOST];
        for buf in bufs.iter_mut().chain(&mut receives) {
            *buf = Some(pd.alloc_buf(PAGE)?);
        }
        for (index, page) in pages.iter_mut().enumerate() {
            *page = page.slice(index * PAGE..(index + 1) * PAGE)?;
        }
        let messages = [[0; SMALL]; MOST];
        Ok(Rig { worker, turns: turns(&qps), bufs, receives, messages, pages, _far: far })
    };
    // SAFETY: the driver passes a C string.
    unsafe { setup::open(device, rig) }
}

pub unsafe extern "C" fn select(rig: *mut c_void, job: &Job, plan: &mut Plan) -> bool {
    // SAFETY: the driver passes what `open` returned.
    let rig = unsafe { &mut *rig.cast::<Rig>() };
    for index in 0..MOST {
        let (Some(own), Some(receive)) = (&mut rig.bufs[index], &rig.receives[index]) else {
            return false;
        };
        if own.set_len(if job.work == READ { PAGE } else { SMALL }).is_err() {
            return false;
        }
        let (own, far) = (own.sge().address() as usize, rig.pages[index].address() as usize);
        (plan.from[index], plan.to[index]) = match job.work {
            WRITE => (own, far),
            READ => (far, own),
            _ => (
                (&raw mut rig.messages[index]).expose_provenance(),
                receive.sge().address() as usize,
            ),
        };
    }
    plan.run = specialise!(job, run);
    true
}

unsafe extern "C" fn run<const WORK: u32, const BATCH: usize>(
    rig: *mut c_void,
    first: usize,
    count: usize,
    pause: Pause,
) {
    // SAFETY: the driver passes what `open` returned.
    let rig = unsafe { &mut *rig.cast::<Rig>() };
    for &qp in &rig.turns[first..][..count] {
        pause(rig.post::<WORK, BATCH>(qp).map_or(FAILED, |()| 0));
        pause(rig.poll::<WORK, BATCH>().unwrap_or(FAILED));
    }
}

impl Rig {
    #[inline(always)]
    fn post<const WORK: u32, const BATCH: usize>(&mut self, qp: QpId) -> Option<()> {
        let worker = &mut self.worker;
        for index in 0..BATCH {
            let (tag, far) = (index + 1, self.pages[index]);
            match WORK {
                WRITE => worker.post(qp, Op::write(self.bufs[index].take()?, far), tag as u64),
                READ => worker.post(qp, Op::read(self.bufs[index].take()?, far), tag as u64),
                _ => {
                    worker.recv(qp, self.receives[index].take()?, (MOST + tag) as u64).ok()?;
                    worker.post(qp, Op::send_inline(&self.messages[index]), tag as u64)
                }
            }
            .ok()?;
        }
        worker.flush();
        Some(())
    }

    #[inline(always)]
    fn poll<const WORK: u32, const BATCH: usize>(&mut self) -> Option<u64> {
        let mut sum = 0;
        for index in 0..if WORK == SEND { 2 * BATCH } else { BATCH } {
            let done = self.worker.poll().ok()??.into_done()?;
            let tag = done.tag();
            if !done.is_ok() || WORK == SEND && done.len() != SMALL {
                return None;
            }
            sum += tag;
            if WORK != SEND {
                self.bufs[index] = done.into_buf();
            } else if let Some(place) = self.receives.get_mut((tag as usize).wrapping_sub(MOST + 1))
            {
                *place = done.into_buf();
            }
        }
        Some(sum)
    }
}
