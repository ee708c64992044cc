//! Programs that write WQEs and ring doorbells themselves.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use verbs_sim::Trace;

use crate::c;
use crate::ffi::*;
use crate::host::*;

/// A send queue, from `mlx5dv_init_obj`.
struct Direct {
    number: u32,
    record: *mut u32,
    ring: *mut u8,
    blocks: usize,
    register: *mut u64,
    posted: Cell<u16>,
}

fn segment(first: u32, second: u32, third: u64) -> Vec<u8> {
    [&first.to_be_bytes()[..], &second.to_be_bytes(), &third.to_be_bytes()].concat()
}

fn data(range: Sge) -> Vec<u8> {
    segment(range.len, range.key, range.address)
}

fn remote(range: Sge) -> Vec<u8> {
    [range.address.to_be_bytes(), (u64::from(range.key) << 32).to_be_bytes()].concat()
}

impl Direct {
    fn new(qp: Object) -> Self {
        let mut out = [0usize; 16];
        let mut objects = [0; 32];
        (objects[0], objects[1]) = (qp as usize, &raw mut out as usize);
        assert_eq!(c!(mlx5dv_init_obj(&raw mut objects, 1) -> i32), 0);
        let (record, ring, blocks, register) =
            (out[0] as _, out[1] as _, out[2] as u32 as usize, out[5] as _);
        Self { number: number(qp), record, ring, blocks, register, posted: Cell::new(0) }
    }

    /// A signalled WQE for the next slot.
    fn wqe(&self, opcode: u32, segments: &[Vec<u8>]) -> Vec<u8> {
        let (body, index) = (segments.concat(), u32::from(self.posted.get()));
        [
            segment(index << 8 | opcode, self.number << 8 | (1 + body.len() as u32 / 16), 8 << 32),
            body,
        ]
        .concat()
    }

    /// Writes a WQE and the doorbell record.
    fn stage(&self, wqe: &[u8]) {
        for block in wqe.chunks(64) {
            let index = usize::from(self.posted.replace(self.posted.get() + 1)) % self.blocks;
            // SAFETY: a block of the ring.
            unsafe { self.ring.add(index * 64).copy_from(block.as_ptr(), block.len()) };
        }
        // SAFETY: the record's second word.
        unsafe { AtomicU32::from_ptr(self.record.add(1)) }
            .store(u32::from(self.posted.get()).to_be(), Ordering::Release);
    }

    fn ring(&self, wqe: &[u8]) {
        // SAFETY: the QP's register.
        unsafe { AtomicU64::from_ptr(self.register) }
            .store(u64::from_ne_bytes(wqe[..8].try_into().unwrap()), Ordering::Release);
    }

    fn post(&self, wqe: &[u8]) {
        self.stage(wqe);
        self.ring(wqe);
    }
}

test!(nothing_happens_until_the_doorbell_is_written);
fn nothing_happens_until_the_doorbell_is_written() {
    let (host, a, _) = Host::with_pair(RC);
    let direct = Direct::new(a);
    for _ in 0..3 {
        let wqe = direct.wqe(8, &[remote(host.range(8, 8)), data(host.range(0, 8))]);
        direct.stage(&wqe);
        assert_eq!(host.statuses(), []);
        direct.ring(&[0xff; 8]);
        assert_eq!(host.statuses(), [], "a doorbell must name a QP");
        direct.ring(&wqe);
        assert_eq!(host.statuses(), [SUCCESS]);
    }
}

test!(doorbells_that_overwrite_each_other_lose_no_work);
fn doorbells_that_overwrite_each_other_lose_no_work() {
    let host = Host::new(stepped());
    let qps: Vec<_> = (0..100).map(|_| host.pair(RC, |_, _| {}).0).collect();
    qps.iter().for_each(|&qp| host.ping(qp, 1));
    for &qp in &qps[50..] {
        assert_eq!(c!(ibv_destroy_qp(qp) -> i32), 0);
    }
    assert_eq!(host.statuses(), [SUCCESS; 50]);
}

test!(the_trace_shows_blueflame_copies_and_plain_doorbells);
fn the_trace_shows_blueflame_copies_and_plain_doorbells() {
    let (host, a, _) = Host::with_pair(RC);
    host.device.start_trace();
    for (requests, written, record) in [(1, 64, 1), (2, 8, 3), (1, 64, 4)] {
        let plain = Wr { opcode: WRITE, flags: SIGNALED, operands: [0, 77, 0, 0], ..Wr::default() };
        host.post(
            a,
            Wr { next: if requests == 2 { &raw const plain as usize } else { 0 }, ..plain },
            &[],
        );
        assert_eq!(host.statuses(), vec![SUCCESS; requests]);
        let trace = host.device.take_trace();
        let [
            Trace::Doorbell { bytes: rung, qp, .. },
            Trace::DoorbellRecord { value, .. },
            ..,
            Trace::Wqe { bytes, .. },
        ] = &trace[..]
        else {
            panic!("{trace:?}");
        };
        assert_eq!(
            (*qp, *value, rung.len(), trace.len()),
            (number(a), record, written, 2 + requests)
        );
        assert_eq!(rung[..written.min(32)], bytes[..written.min(32)]);
        assert_eq!(bytes[16..], remote(Sge { key: 77, ..Sge::default() }));
    }
}

test!(malformed_wqes_fail_their_qp);
fn malformed_wqes_fail_their_qp() {
    let host = Host::new(stepped());
    // The opcode, the counter, the QP number, sizes that are too small and too large, inline data
    // that runs off the end.
    for (at, byte) in [(3, 0x7f), (2, 9), (4, 0xff), (7, 0), (7, 1), (7, 63), (32, 0x81)] {
        let (a, _) = host.pair(RC, |_, _| {});
        let direct = Direct::new(a);
        let good = direct.wqe(8, &[remote(host.range(8, 8)), data(host.range(0, 8))]);
        let mut bad = good.clone();
        bad[at] = if bad[at] == byte { !byte } else { byte };
        direct.stage(&bad);
        direct.ring(&good);
        assert_eq!((host.statuses(), state(a)), (vec![LOC_QP_OP_ERR], ERR), "byte {at}");
    }
}

test!(random_wqes_touch_no_memory);
fn random_wqes_touch_no_memory() {
    let host = Host::new(stepped());
    let mut seed = 1u64;
    let mut random = || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        // Mostly small bytes, so that lengths are often plausible.
        if seed >> 62 == 0 { (seed >> 40) as u8 } else { 0 }
    };
    host.write(0, &pattern(4096));
    for round in 0..2000 {
        let (a, b) = host.pair([RC, UC, UD][round % 3], |_, _| {});
        let direct = Direct::new(a);
        let body = (0..round % 11 * 16).map(|_| random()).collect();
        direct.post(&direct.wqe([0, 8, 9, 10, 11, 16, 17, 18][round % 8], &[body]));
        assert!(host.statuses().len() <= 1);
        assert_eq!([a, b].map(|qp| c!(ibv_destroy_qp(qp) -> i32)), [0; 2]);
    }
    assert_eq!(host.read(0, 4096), pattern(4096));
}

test!(one_dc_initiator_reaches_many_targets_with_their_keys);
fn one_dc_initiator_reaches_many_targets_with_their_keys() {
    let host = Host::new(stepped());
    let srq = host.srq(8);
    let create = |srq: Object, kind: u64, key: u64| {
        let mut init = QpInit { capacity: [64, 0, 1, 0, 0], ..host.qp_init(0xff, srq) };
        c!(mlx5dv_create_qp(host.context, &raw mut init, [2, 0, kind, key, 0].as_ptr()) -> Object)
    };
    let initiator = create(std::ptr::null_mut(), 2, 0);
    bring_up(initiator, host.towards(0));
    let direct = Direct::new(initiator);
    let send = |target: Object, key: u64| {
        let route =
            (u64::from(number(target) | 1 << 31) << 32 | u64::from(host.path().lid)).to_be_bytes();
        let vector = [&key.to_be_bytes()[..], &route, &[0; 32]].concat();
        direct.post(&direct.wqe(10, &[vector, data(host.range(0, 100_000))]));
        host.device.step();
        host.poll()
    };
    host.write(0, &pattern(100_000));
    let mut target = initiator;
    for key in 1..=20 {
        target = create(srq, 1, key);
        assert_eq!(
            [(1, 0x38), (2, 0x8180)].map(|(state, mask)| modify(
                target,
                state,
                host.towards(0),
                mask
            )),
            [0; 2]
        );
        let at = key as usize * 100_000;
        host.post_to(POST_SRQ_RECV, srq, Wr::default(), &[host.range(at, 100_000)]);
        let done = send(target, key);
        assert_eq!(
            (done[0].status, done[1].status, done[0].qp),
            (SUCCESS, SUCCESS, number(target))
        );
        assert!(host.read(at, 100_000) == pattern(100_000));
    }
    assert_eq!((send(target, 0)[0].status, state(target)), (REM_ACCESS_ERR, 2));
}
