//! What is measured of a `Worker`: each workload as a user would write it, in safe code. A failure
//! gives `None`.

use std::ffi::c_void;
use std::sync::Arc;

use rdma_verbs::prelude::*;
use rdma_verbs::{Pages, RecvQueue, RecvRing, RegionSlice};

use super::task::{HEADER, LONG_INLINE, PAYLOAD, SHORT_INLINE, Work};
use crate::rounds::{FAILED, Pause, Run};

/// More polls than any round needs, once the device has done its work.
const MOST_POLLS: usize = 256;

pub struct Rig {
    pub worker: Worker,
    pub qp: QpId,
    pub srq: Option<SrqId>,
    pub ring: Option<RecvRing>,
    pub peer: Option<PeerId>,
    pub near: Region,
    pub headers: Region,
    /// The source of inline data.
    pub plain: Vec<[u8; PAYLOAD]>,
    pub far: RemoteRegion,
    /// The pages of this round's requests.
    pub local: Arc<[u32]>,
    pub remote: Arc<[u32]>,
}

/// Makes a loop of a round's two halves.
macro_rules! rounds {
    (|$rig:ident| $post:expr, $poll:expr) => {{
        unsafe extern "C" fn run(rig: *mut c_void, _: usize, count: usize, pause: Pause) {
            #[inline(always)]
            fn post(#[allow(unused_variables)] $rig: &mut Rig) -> Option<()> {
                $post
            }
            #[inline(always)]
            fn poll($rig: &mut Rig) -> Option<u64> {
                $poll
            }
            // SAFETY: the driver passes the rig that was offered with this loop.
            let rig = unsafe { &mut *rig.cast::<Rig>() };
            for _ in 0..count {
                pause(post(rig).map_or(FAILED, |()| 0));
                pause(poll(rig).unwrap_or(FAILED));
            }
        }
        run
    }};
}

/// Makes a loop that posts a batch of requests, each on its own pages, and takes their reports.
macro_rules! requests {
    (|$rig:ident, $id:pat_param, $local:pat_param, $remote:pat_param| $op:expr) => {
        rounds!(
            |$rig| {
                let pages = $rig.local.iter().zip(&*$rig.remote);
                for (index, (&local, &remote)) in pages.enumerate() {
                    let id = index as u64 + 1;
                    let ($id, $local, $remote) = (id, local as usize, remote as usize);
                    $rig.worker.post($rig.qp, $op, id).ok()?;
                }
                $rig.worker.flush();
                Some(())
            },
            reports(&mut $rig.worker, $rig.local.len())
        )
    };
}

pub fn of(work: Work) -> Run {
    match work {
        Work::RegionWrite | Work::SecondWorker => requests!(|rig, _, local, remote| {
            Op::write(page(&rig.near, local)?, far_page(rig.far, remote)?)
        }),
        Work::RegionRead => requests!(|rig, _, local, remote| {
            Op::read(page(&rig.near, local)?, far_page(rig.far, remote)?)
        }),
        Work::WriteImm => requests!(|rig, id, local, remote| {
            Op::write(page(&rig.near, local)?, far_page(rig.far, remote)?).with_imm(id as u32)
        }),
        Work::PeerWrite => requests!(|rig, _, local, remote| {
            Op::write(page(&rig.near, local)?, far_page(rig.far, remote)?).to(rig.peer?)
        }),
        Work::TwoSge => requests!(|rig, _, local, remote| {
            let header = rig.headers.slice(local * HEADER..(local + 1) * HEADER).ok()?;
            let body = rig.near.slice(local * PAYLOAD..(local + 1) * PAYLOAD - HEADER).ok()?;
            Op::write((header, body), far_page(rig.far, remote)?)
        }),
        Work::SendImm => {
            requests!(|rig, id, local, _| Op::send(page(&rig.near, local)?).with_imm(id as u32))
        }
        Work::InlineWrite => requests!(|rig, _, local, remote| {
            Op::write_inline(&rig.plain.get(local)?[..SHORT_INLINE], far_page(rig.far, remote)?)
        }),
        Work::InlineSend => {
            requests!(|rig, _, local, _| Op::send_inline(&rig.plain.get(local)?[..LONG_INLINE]))
        }
        Work::Recv => rounds!(|rig| Some(()), receives(&mut rig.worker, rig.qp, rig.local.len())),
        Work::SrqRecv => {
            rounds!(|rig| Some(()), receives(&mut rig.worker, rig.srq?, rig.local.len()))
        }
        Work::EmptyPoll => {
            rounds!(|rig| Some(()), matches!(rig.worker.poll(), Ok(None)).then_some(0))
        }
        Work::Pages => rounds!(
            |rig| {
                let (from, to) = (Arc::clone(&rig.local), Arc::clone(&rig.remote));
                let pages = Pages::write(&rig.near, rig.far, PAYLOAD, from, to);
                rig.worker.post_pages(rig.qp, pages, 0).ok()
            },
            pages_moved(&mut rig.worker)
        ),
        Work::PageReads => rounds!(
            |rig| {
                let (into, from) = (Arc::clone(&rig.local), Arc::clone(&rig.remote));
                let pages = Pages::read(&rig.near, rig.far, PAYLOAD, into, from);
                rig.worker.post_pages(rig.qp, pages, 0).ok()
            },
            pages_moved(&mut rig.worker)
        ),
        Work::Ring | Work::SrqRing => {
            rounds!(|rig| Some(()), messages(&mut rig.worker, rig.ring.as_mut()?))
        }
    }
}

#[inline(always)]
pub fn page(region: &Region, index: usize) -> Option<RegionSlice<'_>> {
    region.slice(index * PAYLOAD..(index + 1) * PAYLOAD).ok()
}

#[inline(always)]
pub fn far_page(far: RemoteRegion, index: usize) -> Option<RemoteRegion> {
    far.slice(index * PAYLOAD..(index + 1) * PAYLOAD).ok()
}

#[inline(always)]
pub fn first_word(message: &[u8]) -> Option<u64> {
    message.first_chunk().copied().map(u64::from_ne_bytes)
}

/// The next event, which must be the report of a request that went well.
#[inline(always)]
fn next_done(worker: &mut Worker) -> Option<Done> {
    let Some(Event::Done(done)) = worker.poll().ok()? else { return None };
    done.result().ok()?;
    Some(done)
}

#[inline(always)]
fn reports(worker: &mut Worker, count: usize) -> Option<u64> {
    let mut sum = 0;
    for _ in 0..count {
        sum += next_done(worker)?.tag();
    }
    Some(sum)
}

#[inline(always)]
fn receives(worker: &mut Worker, queue: impl RecvQueue + Copy, count: usize) -> Option<u64> {
    let mut sum = 0;
    for _ in 0..count {
        let message = next_done(worker)?.into_buf()?;
        sum += message.len() as u64 + first_word(&message)?;
        worker.recv(queue, message, 0).ok()?;
    }
    Some(sum)
}

/// On EFA each page has a completion, and a poll takes only so many.
#[inline(always)]
fn pages_moved(worker: &mut Worker) -> Option<u64> {
    for _ in 0..MOST_POLLS {
        if let Some(event) = worker.poll().ok()? {
            let done = event.into_done()?;
            done.result().ok()?;
            return Some((done.len() / PAYLOAD) as u64);
        }
    }
    None
}

#[inline(always)]
fn messages(worker: &mut Worker, ring: &mut RecvRing) -> Option<u64> {
    let Some(Event::Messages(_)) = worker.poll().ok()? else { return None };
    let mut sum = 0;
    while let Some(message) = ring.next(worker).ok()? {
        message.result().ok()?;
        sum += message.len() as u64 + first_word(message.data())?;
    }
    Some(sum)
}
