//! Data through queues that commands have created.

use super::queues::{ENTRIES, Queues, RECORD, REMOTE_QPN};
use super::{NUMBER, command};
use crate::fixture::*;
use crate::harness::{Env, Result, eventually, test};
use crate::mlx5::rings::data_segment;
use rdma_verbs::mlx5::devx::{UarKind, Uses};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::Sge;
use std::sync::atomic::{Ordering, fence};

const QUERY_QP: u64 = 0x50b;
const SEND: u32 = 0x0a;
const SIGNALLED: u32 = 8;
const REQUESTER: u8 = 0;
const RECEIVED_SEND: u8 = 2;
const UNUSED: u8 = 15;

impl Queues {
    /// Posts the `index`th receive, and the `index`th send.
    ///
    /// # Safety
    /// The queue pair has room, and holds the regions of both.
    unsafe fn post(&self, index: u32, into: Sge, from: Sge) {
        let control = [index << 8 | SEND, self.qp_num << 8 | 2, SIGNALLED, 0].map(u32::to_be);
        let at = |offset: u32| self.qp_memory.as_ptr().wrapping_add(offset as usize);
        let (receive, send) = (at(index % ENTRIES * 16), at(ENTRIES * 16 + index % ENTRIES * 64));
        // SAFETY: the caller's promise. Each write is within one entry, record or register.
        unsafe {
            receive.cast::<[u32; 4]>().write_volatile(data_segment(into));
            send.cast::<[[u32; 4]; 2]>().write_volatile([control, data_segment(from)]);
            fence(Ordering::SeqCst);
            at(RECORD).cast::<[u32; 2]>().write_volatile([(index + 1).to_be(); 2]);
            fence(Ordering::SeqCst);
            self.uar.doorbell().cast::<u64>().write_volatile(send.cast::<u64>().read());
        }
    }

    /// Waits for the `index`th completion and consumes it. Returns its kind.
    fn consume(&self, index: u32) -> u8 {
        let at = |offset: u32| self.cq_memory.as_ptr().wrapping_add(offset as usize);
        // SAFETY: the last byte of an entry is in the UMEM.
        let last = || unsafe { at(index % ENTRIES * 64 + 63).read_volatile() };
        let lap = (index / ENTRIES % 2) as u8;
        eventually("a completion", || last() >> 4 != UNUSED && last() & 1 == lap);
        let kind = last() >> 4;
        fence(Ordering::SeqCst);
        // SAFETY: so is the record.
        unsafe { at(RECORD).cast::<u32>().write_volatile((index + 1).to_be()) };
        kind
    }
}

test!(a_queue_pair_of_commands_talks_to_a_worker, Sim, Mlx5);
fn a_queue_pair_of_commands_talks_to_a_worker(env: &Env) -> Result {
    let (pd, mut worker) = (env.open()?.alloc_pd()?, worker(env)?);
    for kind in [UarKind::BlueFlame, UarKind::NonCached] {
        let (queues, qp) = (Queues::new(&pd, kind)?, worker.create_qp(patient(env))?);
        let (from, into) = (pd.alloc_region(5000, READ_WRITE)?, pd.alloc_region(5000, READ_WRITE)?);
        queues.qp.hold(Uses::new().owner((from.clone(), into.clone())))?;
        let peer = worker.endpoint(qp)?;
        worker.connect(qp, &queues.connect(&peer)?)?;
        let mut output = [0; 272];
        // SAFETY: the query names no memory.
        unsafe { queues.qp.query(&command(QUERY_QP, &[(NUMBER, queues.qp_num)]), &mut output) }?;
        assert_eq!(REMOTE_QPN.get(&output), u64::from(peer.qp_num()));

        // More than once round each ring.
        for index in 0..=ENTRIES {
            let (there, back) = (pattern(index.into(), 5000), pattern(u64::from(!index), 5000));
            from.write(0, &there)?;
            // SAFETY: the last requests have completed, and the queue pair holds the regions.
            unsafe { queues.post(index, into.slice(..)?.sge()?, from.slice(..)?.sge()?) };
            worker.recv(qp, worker.pd().alloc_buf(5000)?, 0)?;
            worker.post(qp, Op::send(worker.pd().buf_from(&back)?), 1)?;
            assert_same(worker.successes::<2>()?[0].data(), &there);
            let mut both = [queues.consume(2 * index), queues.consume(2 * index + 1)];
            both.sort_unstable();
            assert_eq!(both, [REQUESTER, RECEIVED_SEND]);
            assert_same(&into.to_vec(..)?, &back);
        }

        worker.post(qp, Op::write(worker.pd().buf_from(&[7; 5000])?, into.remote()), 0)?;
        worker.successes::<1>()?;
        assert_same(&into.to_vec(..)?, &[7; 5000]);
        // The commands did not allow reads. The queue pair fails, and verbs hears nothing of it.
        worker.post(qp, Op::read(worker.pd().alloc_buf(5000)?, into.remote()), 0)?;
        assert!(!worker.report()?.is_ok());
        assert_eq!(pd.context().poll_event()?, None);
        queues.close()?;
    }
    Ok(())
}
