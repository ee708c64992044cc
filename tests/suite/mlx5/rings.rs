//! Driving queues from their rings, as a GPU would.

use super::raw_pair;
use crate::fixture::*;
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::mlx5::*;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, Sge};
use std::sync::atomic::{Ordering, fence};

const SEND: u32 = 0x0a;
const SIGNALLED: u32 = 8;
const REQUESTER: u8 = 0;
const RECEIVED_SEND: u8 = 2;
const UNUSED: u8 = 15;

pub(super) fn data_segment(piece: Sge) -> [u32; 4] {
    let address = piece.address();
    [piece.len(), piece.lkey(), (address >> 32) as u32, address as u32].map(u32::to_be)
}

fn entry(ring: Ring, index: u32) -> *mut u8 {
    ring.start.wrapping_add((index % ring.entries * ring.stride) as usize)
}

/// Sends `from` and receives it in `into`, as the `index`th request of both queue pairs.
///
/// # Safety
/// Both are live and connected, only this function posts to them, and they have room. The pieces
/// stay registered until the completions.
unsafe fn transfer(a: &QpRings, b: &QpRings, index: u32, from: Sge, into: Sge) {
    let control = [index << 8 | SEND, a.qp_num << 8 | 2, SIGNALLED, 0].map(u32::to_be);
    // SAFETY: the caller's promise. Each write is within one entry, record or register.
    unsafe {
        entry(b.recv, index).cast::<[u32; 4]>().write_volatile(data_segment(into));
        entry(a.send, index).cast::<[[u32; 4]; 2]>().write_volatile([control, data_segment(from)]);
        fence(Ordering::SeqCst);
        b.doorbell_record.write_volatile((index + 1).to_be());
        a.doorbell_record.add(1).write_volatile((index + 1).to_be());
        fence(Ordering::SeqCst);
        a.doorbell.cast::<u64>().write_volatile(entry(a.send, index).cast::<u64>().read());
        fence(Ordering::SeqCst);
    }
}

/// Waits for the `index`th completion and consumes it. Returns its kind and its QP's number.
///
/// # Safety
/// The queue is live.
unsafe fn consume(cq: &CqRing, index: u32) -> (u8, u32) {
    let fields = entry(cq.ring, index).wrapping_add(cq.ring.stride as usize - 64);
    // SAFETY: the caller's promise. The reads are within the entry.
    unsafe {
        let (last, lap) = (|| fields.add(63).read_volatile(), (index / cq.ring.entries % 2) as u8);
        eventually("a completion", || last() >> 4 != UNUSED && last() & 1 == lap);
        fence(Ordering::SeqCst);
        let found = (last() >> 4, u32::from_be(fields.add(56).cast::<u32>().read()) & 0xff_ffff);
        cq.doorbell_record.write_volatile((index + 1).to_be());
        found
    }
}

test!(messages_move_without_the_library, Mlx5);
fn messages_move_without_the_library(env: &Env) -> Result {
    let (pd, plain) = (env.open()?.alloc_pd()?, Mlx5CqOptions::new(3));
    for options in [plain.clone(), plain.clone().padded(), plain.compression(Compression::HASH)] {
        let (from, into) = (pd.alloc_region(99, READ_WRITE)?, pd.alloc_region(99, READ_WRITE)?);
        let mut cq = Mlx5Cq::new(pd.context(), options)?;
        let (a, b) = raw_pair(env, &pd, &cq, Rc::new().send_depth(2).recv_depth(4))?;
        let (ring, near, far) = (cq.ring()?, QpRings::of(&a)?, QpRings::of(&b)?);
        assert_eq!((near.send.stride, far.recv.entries, far.recv.stride), (64, 4, 16));
        assert!(near.uar_mmap_offset.is_some() && !ring.uar.is_null());

        // Twice round the longest ring.
        for index in 0..2 * near.send.entries.max(4) {
            from.write(0, &pattern(index.into(), 99))?;
            // SAFETY: the queues and regions are live, and the last request has completed.
            let mut both = unsafe {
                transfer(&near, &far, index, from.slice(..)?.sge()?, into.slice(..)?.sge()?);
                [consume(&ring, 2 * index), consume(&ring, 2 * index + 1)]
            };
            both.sort_unstable();
            assert_eq!(both, [(REQUESTER, a.qp_num()), (RECEIVED_SEND, b.qp_num())]);
            assert_same(&into.to_vec(..)?, &pattern(index.into(), 99));
        }
    }
    Ok(())
}

test!(only_a_padded_entry_is_written_whole, Mlx5, Sim);
fn only_a_padded_entry_is_written_whole(env: &Env) -> Result {
    let (pd, wide) = (env.open()?.alloc_pd()?, Mlx5CqOptions::new(3).cqe_size(128));
    for (options, written) in [(wide.clone(), false), (wide.padded(), true)] {
        let region = pd.alloc_region(200, READ_WRITE)?;
        let mut cq = Mlx5Cq::new(pd.context(), options)?;
        let (a, b) = raw_pair(env, &pd, &cq, Rc::new())?;
        let (from, into) = (region.slice(..100)?.sge()?, region.slice(100..)?.sge()?);
        let ring = cq.ring()?;
        // SAFETY: the queues and the region are live, and the device has not written an entry yet.
        let first_half = unsafe {
            ring.ring.start.write_bytes(0xaa, 64);
            transfer(&QpRings::of(&a)?, &QpRings::of(&b)?, 0, from, into);
            consume(&ring, 0);
            ring.ring.start.cast::<[u8; 64]>().read_volatile()
        };
        assert_eq!(first_half != [0xaa; 64], written);
    }
    Ok(())
}

test!(a_shared_receive_queues_ring_shows_what_is_posted, Mlx5);
fn a_shared_receive_queues_ring_shows_what_is_posted(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let region = pd.alloc_region(64, READ_WRITE)?;
    let (srq, piece) = (pd.create_srq(&SrqOptions::new(8))?, region.slice(..)?.sge()?);
    let before = SrqRing::of(&srq)?;
    assert!(before.srq_num.is_some() && before.head != before.tail);
    // SAFETY: the region outlives the queue, and the reads are within its first free entry, whose
    // link comes before its pieces.
    unsafe {
        srq.post_recv(&mut [RecvWr::new(0, &[piece])])?;
        let posted = before.start.add((before.head * before.stride + 16) as usize);
        assert_eq!(posted.cast::<[u32; 4]>().read(), data_segment(piece));
        assert_eq!(u32::from_be(before.doorbell_record.read()), 1);
    }
    assert_eq!(SrqRing::of(&srq)?.head, before.head + 1);
    Ok(())
}
