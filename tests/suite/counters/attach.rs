//! Attaching counters, and how long they live.

use super::*;
use rdma_verbs::{Qp, QpAttr, QpState};

fn raw_qp(env: &Env, ctx: &Context) -> rdma_verbs::Result<Qp> {
    Qp::builder(&ctx.alloc_pd()?, reliable(env), &ctx.create_cq(8)?).build()
}

test!(a_counter_is_attached_in_reset_or_init_only, Counters, Efa);
fn a_counter_is_attached_in_reset_or_init_only(env: &Env) -> Result {
    let ctx = env.open()?;
    let (qp, counter) = (raw_qp(env, &ctx)?, counter(&ctx)?);
    qp.attach_comp_cntr(&counter, Ops::SEND)?;
    qp.modify(&QpAttr::to(QpState::INIT).port(1).pkey_index(0).qkey(1))?;
    qp.attach_comp_cntr(&counter, Ops::RECV)?;
    for next in
        [QpAttr::to(QpState::RTR), QpAttr::to(QpState::RTS).sq_psn(0), QpAttr::to(QpState::ERROR)]
    {
        qp.modify(&next)?;
        let state = qp.state()?.to_string();
        refused(qp.attach_comp_cntr(&counter, Ops::READ), ErrorKind::InvalidState, &[&state]);
    }
    Ok(())
}

test!(each_operation_takes_one_counter, Counters, Reliable);
fn each_operation_takes_one_counter(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let ctx = worker.context().clone();
    let (qp, first, second) = (raw_qp(env, &ctx)?, counter(&ctx)?, counter(&ctx)?);
    qp.attach_comp_cntr(&first, Ops::SEND | Ops::RECV)?;
    for counter in [&first, &second] {
        let overlapping = qp.attach_comp_cntr(counter, Ops::RECV | Ops::READ);
        refused(overlapping, ErrorKind::Busy, &["RECV | READ", "already"]);
    }
    // The refusal attached nothing, and keeps nothing.
    qp.attach_comp_cntr(&first, Ops::READ)?;
    let spec = reliable(env).comp_cntr(&second, Ops::SEND).comp_cntr(&first, Ops::SEND);
    refused(worker.create_qp(spec), ErrorKind::Busy, &["already"]);
    Ok(second.close()?)
}

test!(no_operation_an_unknown_one_and_a_foreign_counter_are_refused, Counters, Reliable);
fn no_operation_an_unknown_one_and_a_foreign_counter_are_refused(env: &Env) -> Result {
    let ctx = env.open()?;
    let (qp, own, foreign) = (raw_qp(env, &ctx)?, counter(&ctx)?, counter(&env.open()?)?);
    refused(qp.attach_comp_cntr(&own, Ops::empty()), ErrorKind::InvalidInput, &["no operation"]);
    let unknown = Ops::SEND | Ops::from_bits_retain(0x40);
    refused(qp.attach_comp_cntr(&own, unknown), ErrorKind::Unsupported, &["0x40"]);
    refused(qp.attach_comp_cntr(&foreign, Ops::SEND), ErrorKind::WrongDomain, &["counter"]);
    Ok(())
}

test!(a_counter_lives_until_its_last_queue_pair_is_destroyed, Counters, Reliable, Sim);
fn a_counter_lives_until_its_last_queue_pair_is_destroyed(env: &Env) -> Result {
    let worker = worker(env)?;
    let (raw, counter) = (raw_qp(env, worker.context())?, counter(worker.context())?);
    raw.attach_comp_cntr(&counter, Ops::SEND)?;
    let Pair { mut worker, a, b, .. } = counted_at_b(env, worker, &counter, Ops::RECV)?;
    refused(counter.close(), ErrorKind::Busy, &["counter"]);
    ping(&mut worker, a, b)?;
    worker.close_qp(b)?;
    assert_eq!(live_counters(env), 1);
    raw.close()?;
    assert_eq!(live_counters(env), 0);
    Ok(())
}
