//! Input that would crash libefa, or be lost in it.

use super::raw::End;
use super::*;
use crate::harness::test;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr};
use rdma_verbs::{Qp, QpAttr, QpState};

test!(a_receive_queue_without_pieces_is_refused, Efa);
fn a_receive_queue_without_pieces_is_refused(env: &Env) -> Result {
    let End { pd, cq, .. } = End::plain(env)?;
    for spec in [QpSpec::from(Srd::new()), Ud::new().into()] {
        let builder = || Qp::builder(&pd, spec.clone().recv_sge(0), &cq);
        refused(builder().build(), ErrorKind::InvalidInput, &["recv_sge"]);
        refused(builder().classic().build(), ErrorKind::InvalidInput, &["recv_sge"]);
    }
    Ok(())
}

test!(the_depth_query_does_not_divide_by_zero_either, Efa, RdmaCore65);
fn the_depth_query_does_not_divide_by_zero_either(env: &Env) -> Result {
    let query = open(env)?.max_recv_depth(&Srd::new().recv_sge(0));
    refused(query, ErrorKind::InvalidInput, &["recv_sge"]);
    Ok(())
}

test!(a_receive_ring_too_large_for_16_bits_is_refused, Efa);
fn a_receive_ring_too_large_for_16_bits_is_refused(env: &Env) -> Result {
    let spec = Srd::new().recv_depth(open(env)?.caps().max_rq_wr).recv_sge(2);
    refused(worker(env)?.create_qp(spec), ErrorKind::InvalidInput, &["recv_depth"]);
    Ok(())
}

test!(a_cq_without_a_doorbell_is_not_armed, Efa, Sim);
fn a_cq_without_a_doorbell_is_not_armed(env: &Env) -> Result {
    let old = env.another_sim(|nic| nic.profile("no-write"))?;
    let ctx = Context::open(old.name())?;
    let cq = EfaCq::new(&ctx, on_path(env, CqOptions::new(8).no_channel().into()))?;
    refused(cq.arm(), ErrorKind::InvalidState, &["channel"]);
    let Pair { mut worker, a, b, .. } =
        Pair::within(Worker::new(&ctx.alloc_pd()?, cq)?, Srd::new().into())?;
    refused(worker.arm(), ErrorKind::InvalidState, &["channel"]);
    ping(&mut worker, a, b)
}

test!(a_field_that_was_not_asked_for_is_not_read, Efa);
fn a_field_that_was_not_asked_for_is_not_read(env: &Env) -> Result {
    let (near, far) = (End::plain(env)?, End::plain(env)?);
    let with_gids = EfaCq::new(far.qp.context(), EfaCqOptions::new(8).source_gids())?;
    far.recv(1)?;
    near.carry_out(SendWr::send(2, &[]), &near.address_of(&far)?, &far)?;
    let (gid, unsolicited, foreign) = far.in_place(|poll| {
        (far.cq.source_gid(poll), far.cq.is_unsolicited(poll), with_gids.source_gid(poll))
    });
    refused(gid, ErrorKind::InvalidState, &["source_gids"]);
    refused(unsolicited, ErrorKind::InvalidState, &["unsolicited_writes"]);
    refused(foreign, ErrorKind::InvalidInput, &["another"]);
    Ok(())
}

test!(raw_requests_that_libefa_would_not_check_are_refused, Efa);
fn raw_requests_that_libefa_would_not_check_are_refused(env: &Env) -> Result {
    let end = End::plain(env)?;
    let (ah, piece, remote) = (end.address_of(&end)?, end.piece(0..8)?, end.memory.remote());
    let read = SendWr::read(0, &piece, remote.address(), remote.key()).to(&ah, 0, 0);
    let unsignalled = SendWr::send(0, &piece).to(&ah, 0, 0).flags(SendFlags::empty());
    // SAFETY: none of these is posted.
    unsafe {
        refused(end.qp.post_send(&mut [SendWr::send(0, &piece)]), ErrorKind::NoDestination, &[]);
        refused(end.qp.post_send(&mut [read]), ErrorKind::Unsupported, &["only sends"]);
        refused(end.qp.post_send(&mut [unsignalled]), ErrorKind::InvalidInput, &[]);
        refused(end.qp.post_recv(&mut [RecvWr::new(0, &[])]), ErrorKind::InvalidInput, &["pieces"]);
    }
    Ok(())
}

test!(a_used_queue_pair_is_not_reset, Efa);
fn a_used_queue_pair_is_not_reset(env: &Env) -> Result {
    let reset = End::plain(env)?.qp.modify(&QpAttr::to(QpState::RESET));
    refused(reset, ErrorKind::Unsupported, &["create another"]);
    Ok(())
}

test!(a_receive_longer_than_a_descriptor_holds_takes_the_longest_send, Efa);
fn a_receive_longer_than_a_descriptor_holds_takes_the_longest_send(env: &Env) -> Result {
    let Pair { mut worker, pd, a, b } = Pair::of(env, Srd::new())?;
    let message = pattern(1, worker.qp_caps(a)?.max_send_len as usize);
    worker.recv(b, pd.alloc_buf(1 << 16)?, 0)?;
    worker.post(a, Op::send(pd.buf_from(&message)?), 1)?;
    assert_same(worker.successes::<2>()?[0].data(), &message);
    Ok(())
}

/// How a test leaves completions behind, or does not.
#[derive(Clone, Copy, PartialEq)]
enum Flush {
    BeforeTheDestroy,
    /// The move to the error state fails, so the device flushes only as it destroys.
    InTheDestroy,
}

/// Closes a queue pair that has 20 receives, checks their reports, and returns its number.
fn close_busy(env: &Env, worker: &mut Worker, flush: Flush) -> Result<u32> {
    let (qp, endpoint) = listening(worker, Srd::new())?;
    for tag in 0..20 {
        worker.recv(qp, worker.pd().alloc_buf(8)?, tag)?;
    }
    if flush == Flush::InTheDestroy {
        env.sim().fail_next("modify_qp", libc::EINVAL);
    }
    worker.close_qp(qp)?;
    let reports = worker.report_list(20)?;
    assert_eq!(tags(&reports), Vec::from_iter(0..20));
    assert!(reports.iter().all(|done| done.result().is_err_and(|failure| failure.is_flushed())));
    Ok(endpoint.qp_num())
}

/// Fills the receive queue of a new queue pair, which must get `number`, and checks that it gets
/// only its own completions.
fn reuse(worker: &mut Worker, number: u32) -> Result {
    let (qp, endpoint) = listening(worker, Srd::new().recv_depth(4))?;
    assert_eq!(endpoint.qp_num(), number);
    worker.connect(qp, &endpoint)?;
    for tag in 0..4 {
        worker.recv(qp, worker.pd().alloc_buf(8)?, tag)?;
    }
    worker.stays_quiet()?;
    for tag in 4..8 {
        worker.post(qp, Op::send_inline(b"new"), tag)?;
    }
    assert_eq!(tags(&worker.success_list(8)?), Vec::from_iter(0..8));
    Ok(worker.close_qp(qp)?)
}

test!(the_number_of_a_queue_pair_that_was_closed_busy_can_be_reused, Efa, Sim);
fn the_number_of_a_queue_pair_that_was_closed_busy_can_be_reused(env: &Env) -> Result {
    for flush in [Flush::BeforeTheDestroy, Flush::InTheDestroy] {
        // libefa 44 does not look into a CQ that has lost its last queue pair.
        for others in [1, 0] {
            let mut worker = worker(env)?;
            (0..others).try_for_each(|_| worker.create_qp(Srd::new()).map(drop))?;
            let number = close_busy(env, &mut worker, flush)?;
            reuse(&mut worker, number)?;
        }
    }
    Ok(())
}

test!(that_number_can_go_to_another_worker_too, Efa, Sim);
fn that_number_can_go_to_another_worker_too(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let (mut first, mut second) = (worker_on(env, &pd, 64)?, worker_on(env, &pd, 64)?);
    let number = close_busy(env, &mut first, Flush::InTheDestroy)?;
    let (qp, endpoint) = listening(&mut second, Srd::new())?;
    assert_eq!(endpoint.qp_num(), number);
    first.create_qp(Srd::new())?;
    first.stays_quiet()?;
    second.connect(qp, &endpoint)?;
    ping(&mut second, qp, qp)
}

test!(a_closed_queues_completions_do_not_disturb_those_before_them, Efa, Sim);
fn a_closed_queues_completions_do_not_disturb_those_before_them(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic)?;
    let mut worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 64)?;
    let (live, endpoint) = listening(&mut worker, Srd::new())?;
    worker.connect(live, &endpoint)?;
    for round in 0..20 {
        let doomed = worker.create_qp(Srd::new())?;
        worker.recv(doomed, worker.pd().alloc_buf(8)?, 0)?;
        worker.recv(live, worker.pd().alloc_buf(8)?, 1)?;
        // An idle device looks at its doorbells seldom, and always before a command. So this
        // mostly completes within the destroy, just ahead of the flushed receive.
        std::thread::sleep(std::time::Duration::from_millis(8));
        worker.post(live, Op::send_inline(&[round]), 2)?;
        nic.fail_next("modify_qp", libc::EINVAL);
        worker.close_qp(doomed)?;
        let [flushed, received, sent] = worker.reports()?;
        assert!(!flushed.is_ok() && sent.is_ok());
        assert_eq!(received.data(), [round]);
    }
    Ok(())
}

test!(a_worker_that_may_have_hidden_completions_makes_no_more_queues, Efa, Sim, !RdmaCore65);
fn a_worker_that_may_have_hidden_completions_makes_no_more_queues(env: &Env) -> Result {
    let (mut worker, mut hog) = (worker(env)?, worker(env)?);
    let qp = worker.create_qp(Srd::new())?;
    worker.recv(qp, worker.pd().alloc_buf(8)?, 0)?;
    while hog.create_qp(Srd::new().send_depth(1).recv_depth(1)).is_ok() {}
    env.sim().fail_next("modify_qp", libc::EINVAL);
    worker.close_qp(qp)?;
    assert_eq!(next_failure(&mut worker)?, WcStatus::WR_FLUSH_ERR);
    refused(worker.create_qp(Srd::new()), ErrorKind::OutOfMemory, &["new Worker"]);
    Ok(())
}

test!(late_completions_in_one_part_of_a_cq_do_not_reach_the_next_queue, Efa, Sim, !Direct);
fn late_completions_in_one_part_of_a_cq_do_not_reach_the_next_queue(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.profile("no-rdma"))?;
    let pd = Context::open(nic.name())?.alloc_pd()?;
    for options in [CqOptions::new(64), CqOptions::new(64).classic()] {
        let mut worker = worker_on(env, &pd, options)?;
        for _ in 0..3 {
            let qp = worker.create_qp(Srd::new())?;
            worker.connect(qp, &worker.endpoint(qp)?)?;
            ping(&mut worker, qp, qp)?;
            for tag in 0..4 {
                worker.recv(qp, pd.alloc_buf(8)?, tag)?;
            }
            // So the receives are flushed only by the destroy.
            nic.fail_next("modify_qp", libc::EINVAL);
            worker.close_qp(qp)?;
            assert_eq!(tags(&worker.report_list(4)?), [0, 1, 2, 3]);
        }
    }
    Ok(())
}

test!(a_queue_on_another_part_does_not_make_hidden_completions_safe, Efa, Sim, !RdmaCore65);
fn a_queue_on_another_part_does_not_make_hidden_completions_safe(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.profile("no-rdma"))?;
    let pd = Context::open(nic.name())?.alloc_pd()?;
    let (mut worker, mut hog) = (worker_on(env, &pd, 64)?, worker_on(env, &pd, 64)?);
    let (closed, kept) = (worker.create_qp(Srd::new())?, worker.create_qp(Srd::new())?);
    worker.recv(closed, pd.alloc_buf(8)?, 0)?;
    while hog.create_qp(Srd::new().send_depth(1).recv_depth(1)).is_ok() {}
    nic.fail_next("modify_qp", libc::EINVAL);
    worker.close_qp(closed)?;
    assert_eq!(next_failure(&mut worker)?, WcStatus::WR_FLUSH_ERR);
    refused(worker.create_qp(Srd::new()), ErrorKind::OutOfMemory, &["new Worker"]);
    worker.connect(kept, &worker.endpoint(kept)?)?;
    ping(&mut worker, kept, kept)
}
