//! Counting real operations.

use super::*;
use rdma_verbs::raw::{RecvWr, Wc};
use rdma_verbs::{Qp, QpAttr, QpState};

const ALL: [Ops; 6] =
    [Ops::SEND, Ops::RECV, Ops::READ, Ops::REMOTE_READ, Ops::WRITE, Ops::REMOTE_WRITE];

/// A pair whose two queue pairs share a counter for each operation, in the order of [`ALL`].
fn counted_apart(env: &Env) -> Result<(Pair, Vec<CompCntr>)> {
    let worker = worker(env)?;
    let counters = ALL.iter().map(|_| counter(worker.context())).collect::<Result<Vec<_>, _>>()?;
    let spec = counters.iter().zip(ALL).fold(reliable(env), |spec, (c, op)| spec.comp_cntr(c, op));
    Ok((Pair::within(worker, spec)?, counters))
}

#[track_caller]
fn all_settle_at(counters: &[CompCntr], expected: [(u64, u64); 6]) {
    counters.iter().zip(expected).for_each(|(counter, counts)| settles_at(counter, counts));
}

test!(each_of_the_six_operations_moves_its_own_counter, Counters, Rdma);
fn each_of_the_six_operations_moves_its_own_counter(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, b }, counters) = counted_apart(env)?;
    // Long enough to take several packets, which still count as one operation.
    let far = pd.alloc_region(50_000, READ_WRITE)?;
    (0..2).try_for_each(|_| ping(&mut worker, a, b))?;
    all_settle_at(&counters, [(2, 0), (2, 0), (0, 0), (0, 0), (0, 0), (0, 0)]);

    for tag in 0..3 {
        worker.post(a, Op::read(pd.alloc_buf(50_000)?, far.remote()), tag)?;
    }
    worker.success_list(3)?;
    all_settle_at(&counters, [(2, 0), (2, 0), (3, 0), (3, 0), (0, 0), (0, 0)]);

    for tag in 0..5 {
        worker.post(a, Op::write(pd.alloc_buf(50_000)?, far.remote()), tag)?;
    }
    worker.success_list(5)?;
    all_settle_at(&counters, [(2, 0), (2, 0), (3, 0), (3, 0), (5, 0), (5, 0)]);
    Ok(())
}

test!(failures_move_the_error_count_of_the_side_that_posted, Counters, Rdma, Efa);
fn failures_move_the_error_count_of_the_side_that_posted(env: &Env) -> Result {
    let (Pair { mut worker, pd, a, b }, counters) = counted_apart(env)?;
    let private = pd.alloc_region(8, Access::empty())?;
    worker.recv(b, pd.alloc_buf(1)?, 0)?;
    worker.post(a, Op::send_inline(b"too long"), 0)?;
    for _ in 0..2 {
        worker.post(a, Op::read(pd.alloc_buf(8)?, private.remote()), 0)?;
    }
    for _ in 0..3 {
        worker.post(a, Op::write(pd.alloc_buf(8)?, private.remote()), 0)?;
    }
    assert!(worker.report_list(7)?.iter().all(|done| !done.is_ok()));
    all_settle_at(&counters, [(0, 1), (0, 1), (0, 2), (0, 0), (0, 3), (0, 0)]);
    Ok(())
}

test!(local_and_remote_operations_are_counted_on_their_own_sides, Counters, Rdma);
fn local_and_remote_operations_are_counted_on_their_own_sides(env: &Env) -> Result {
    let worker = worker(env)?;
    let served = counter(worker.context())?;
    let Pair { mut worker, pd, a, b } =
        counted_at_b(env, worker, &served, Ops::REMOTE_READ | Ops::REMOTE_WRITE)?;
    let region = pd.alloc_region(8, READ_WRITE)?;
    for (qp, expected) in [(b, 0), (a, 2)] {
        worker.post(qp, Op::read(pd.alloc_buf(8)?, region.remote()), 0)?;
        worker.post(qp, Op::write(pd.alloc_buf(8)?, region.remote()), 0)?;
        worker.successes::<2>()?;
        settles_at(&served, (expected, 0));
    }
    Ok(())
}

test!(one_counter_sums_many_queue_pairs_and_frees_no_buffer, Counters, Reliable);
fn one_counter_sums_many_queue_pairs_and_frees_no_buffer(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (both, pool) = (counter(worker.context())?, worker.pd().alloc_pool(32, 8)?);
    let spec = reliable(env).comp_cntr(&both, Ops::SEND | Ops::RECV);
    for _ in 0..16 {
        let (a, b) = connect(&mut worker, spec.clone(), spec.clone())?;
        worker.recv(b, pool.get().unwrap(), 0)?;
        worker.post(a, Op::send(pool.get().unwrap()), 0)?;
    }
    worker.flush();
    assert_eq!(both.wait(32, PATIENCE)?, 32);
    assert_eq!(pool.available(), 0);
    worker.success_list(32)?;
    assert_eq!(pool.available(), 32);
    Ok(())
}

test!(a_raw_queue_pair_counts_its_receives_and_their_flush, Counters, Efa);
fn a_raw_queue_pair_counts_its_receives_and_their_flush(env: &Env) -> Result {
    let ctx = env.open()?;
    let (pd, cq, received) = (ctx.alloc_pd()?, ctx.create_cq(8)?, counter(&ctx)?);
    let region = pd.alloc_region(64, Access::LOCAL_WRITE)?;
    let qp = Qp::builder(&pd, Ud::new(), &cq).build()?;
    qp.attach_comp_cntr(&received, Ops::RECV)?;
    qp.start()?;
    let piece = [region.slice(..)?.sge()?];
    // SAFETY: a region lends no references, and both completions are polled below.
    unsafe { qp.post_recv(&mut [RecvWr::new(0, &piece), RecvWr::new(1, &piece)]) }?;

    let mut sender = worker(env)?;
    let from = sender.create_qp(Ud::new())?;
    sender.connect(from, &qp.endpoint()?)?;
    sender.post(from, Op::send_inline(b"x"), 0)?;
    sender.successes::<1>()?;
    settles_at(&received, (1, 0));
    qp.modify(&QpAttr::to(QpState::ERROR))?;
    settles_at(&received, (1, 1));
    for _ in 0..2 {
        eventually("it completes", || !cq.poll(&mut [Wc::default()]).unwrap().is_empty());
    }
    Ok(())
}
