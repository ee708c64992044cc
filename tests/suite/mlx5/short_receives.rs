//! A message that comes in a CQE stays within its receive, even if the NIC has not checked its length.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::WcStatus;
use rdma_verbs::mlx5::Mlx5Cq;
use rdma_verbs::prelude::*;

test!(a_message_that_is_too_long_fails_and_touches_no_other_buffer, Sim, Mlx5, Rc, Srq);
fn a_message_that_is_too_long_fails_and_touches_no_other_buffer(env: &Env) -> Result {
    let nic = env.another_sim(verbs_sim::Builder::unchecked_small_receives)?;
    let pd = Context::open(nic.name())?.alloc_pd()?;
    for (entry_size, len) in [(64, 32), (128, 64)] {
        for (on_srq, sges) in
            [false, true].into_iter().flat_map(|srq| (1..=4).map(move |n| (srq, n)))
        {
            let cq = Mlx5Cq::new(pd.context(), super::row_options(env, 64).cqe_size(entry_size))?;
            let mut worker = Worker::new(&pd, cq)?;
            overfill(env, &mut worker, (on_srq, sges), (8, len))?;
            overfill(env, &mut worker, (on_srq, sges), (0, len))?;
        }
    }
    Ok(())
}

/// Leaves `sges` old SGEs in every WQE, and then sends `len` bytes to a receive of `capacity`.
fn overfill(
    env: &Env,
    worker: &mut Worker,
    (on_srq, sges): (bool, u32),
    (capacity, len): (usize, usize),
) -> Result {
    let (pool, spec) = (worker.pd().alloc_pool(64, 8)?, reliable(env).recv_depth(2).recv_sge(sges));
    let srq = worker.create_srq(&SrqOptions::new(2).sge(sges))?;
    let (a, b) = connect(worker, reliable(env), if on_srq { spec.srq(srq) } else { spec })?;
    let (bufs, short) = (
        |count| (0..count).map(|_| pool.get().unwrap()).collect(),
        worker.pd().alloc_buf(capacity)?,
    );
    let mut exchange = |into: rdma_verbs::Bufs, message: &[u8]| -> Result<Done> {
        if on_srq { worker.recv(srq, into, 0) } else { worker.recv(b, into, 0) }?;
        worker.post(a, Op::send_inline(message), 1)?;
        worker.reports().map(|[received, _]| received)
    };

    let mut returned = Vec::new();
    for _ in 0..8 {
        let received = exchange(bufs(sges), &vec![1; 8 * sges as usize])?;
        received.result()?;
        returned.extend(received.into_bufs());
    }
    assert_eq!(exchange(bufs(1), &[2; 8])?.data(), [2; 8]);
    let failure =
        exchange(short.into(), &vec![3; len])?.result().expect_err("the message is too long");
    assert_eq!(failure.status(), WcStatus::LOC_LEN_ERR);
    assert!(returned.iter().all(|buf| **buf == [1; 8]), "on an SRQ: {on_srq}; {sges} SGEs");
    Ok(())
}

test!(a_nic_that_checks_the_length_still_fails_both_ends, Sim, Mlx5, Rc, Srq);
fn a_nic_that_checks_the_length_still_fails_both_ends(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let srq = worker.create_srq(&SrqOptions::new(2))?;
    let (a, _) = connect(&mut worker, reliable(env), reliable(env).srq(srq))?;
    worker.recv(srq, worker.pd().alloc_pool(1, 8)?.get().unwrap(), 0)?;
    worker.post(a, Op::send_inline(&[1; 9]), 1)?;
    let statuses = worker.reports()?.map(|done: Done| done.result().unwrap_err().status());
    assert_eq!(statuses, [WcStatus::LOC_LEN_ERR, WcStatus::REM_INV_REQ_ERR]);
    Ok(())
}
