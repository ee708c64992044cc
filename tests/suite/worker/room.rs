//! Asking for room, and keeping some of the CQ for receives.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::RingOptions;
use rdma_verbs::prelude::*;

fn small_worker(env: &Env) -> Result<Worker> {
    let mut worker = worker_on(env, &env.open()?.alloc_pd()?, 16)?;
    assert!(worker.poll()?.is_none());
    Ok(worker)
}

/// Posts sends that find no receive until `qp` has no room, and returns how many.
fn clog(worker: &mut Worker, qp: QpId) -> usize {
    let promised = worker.send_room(qp);
    let posted =
        (0..).take_while(|_| worker.post(qp, Op::send_inline(b"stuck"), 99).is_ok()).count();
    assert_eq!(posted, promised);
    posted
}

test!(stuck_sends_cannot_take_the_room_that_receives_keep, Reliable);
fn stuck_sends_cannot_take_the_room_that_receives_keep(env: &Env) -> Result {
    let (mut server, mut clients) = (small_worker(env)?, worker(env)?);
    let size = server.cq_room();
    let spec = patient(env).send_depth(size as u32);
    let [one, two, (third, far)] =
        [(); 3].map(|()| connect_across(&mut server, &mut clients, spec.clone()).unwrap());
    server.recv(third, server.pd().alloc_buf(64)?, 0)?;
    server.reserve_receives(third, 3)?;
    assert_eq!((server.cq_room(), server.send_room(one.0)), (size - 3, size - 3));
    for round in 0..10u8 {
        // Not even in the moment between a receive's report and the next receive.
        assert_eq!(
            clog(&mut server, one.0) + clog(&mut server, two.0),
            if round == 0 { size - 3 } else { 0 }
        );
        assert_eq!(server.recv_room(third), if round == 0 { 2 } else { 3 });
        while server.recv(third, server.pd().alloc_buf(64)?, 0).is_ok() {}
        assert_eq!((server.recvs_outstanding(third), server.recv_room(third)), (3, 0));
        (0..3).try_for_each(|_| clients.post(far, Op::send_inline(&[round]), 0))?;
        clients.success_list(3)?;
        assert!(server.success_list(3)?.iter().all(|done| done.data() == [round]));
    }
    Ok(())
}

test!(a_reservation_can_be_changed_and_ends_with_its_queue_or_its_ring, Reliable);
fn a_reservation_can_be_changed_and_ends_with_its_queue_or_its_ring(env: &Env) -> Result {
    let mut worker = small_worker(env)?;
    let size = worker.cq_room();
    let (a, b) = connect(&mut worker, reliable(env).recv_depth(8), reliable(env).recv_depth(200))?;
    for count in [8, 2, 0, 5] {
        worker.reserve_receives(a, count)?;
        assert_eq!(worker.cq_room(), size - count as usize);
    }
    refused(worker.reserve_receives(a, 9), ErrorKind::InvalidInput, &["depth of 8"]);
    refused(worker.reserve_receives(b, size as u32), ErrorKind::OutOfMemory, &["larger CQ"]);
    assert_eq!(worker.cq_room(), size - 5);

    worker.recv_empty(a, 0)?;
    worker.close_qp(a)?;
    assert_eq!((worker.cq_room(), worker.recv_room(a), worker.send_room(a)), (size - 1, 0, 0));
    worker.report()?;
    refused(worker.reserve_receives(a, 1), ErrorKind::UnknownId, &[]);

    worker.reserve_receives(b, size as u32)?;
    refused(worker.create_ring(b, RingOptions::new(0)), ErrorKind::OutOfMemory, &[]);
    assert_eq!((worker.cq_room(), worker.recv_room(b)), (0, size));
    let _ring = worker.create_ring(b, RingOptions::new(0).depth(4))?;
    assert_eq!(worker.cq_room(), size - 4);
    refused(worker.reserve_receives(b, 1), ErrorKind::InvalidState, &["ring"]);
    Ok(())
}

test!(room_is_the_less_of_the_queues_and_the_cqs, Reliable);
fn room_is_the_less_of_the_queues_and_the_cqs(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::of(env, patient(env).send_depth(5).recv_depth(7))?;
    let size = worker.cq_room();
    assert_eq!((worker.send_room(a), worker.recv_room(b)), (5, 7));
    assert_eq!((clog(&mut worker, a), worker.cq_room()), (5, size - 5));
    (0..5).try_for_each(|tag| worker.recv_into(b, worker.pd().alloc_buf(8).unwrap(), tag))?;
    assert_eq!(worker.recv_room(b), 2);
    worker.successes::<10>()?;
    assert_eq!((worker.send_room(a), worker.recv_room(b), worker.cq_room()), (5, 7, size));
    Ok(())
}
