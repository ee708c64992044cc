//! EFA's direct path, against libefa. On the row `sim-efa-direct` every other topic tests it too.

mod differential;
mod side;
mod trace;

use super::*;
use crate::harness::test;

fn direct(cq: impl Into<CqOptions>) -> EfaCqOptions {
    EfaCqOptions::new(cq).direct()
}

test!(a_release_that_hides_the_rings_is_refused, Efa, Sim, !ThreadDomains);
fn a_release_that_hides_the_rings_is_refused(env: &Env) -> Result {
    refused(EfaCq::new(&env.open()?, direct(16)), ErrorKind::Unsupported, &["direct path", "59"]);
    Ok(())
}

test!(a_device_with_sub_cqs_is_refused, Efa, Sim, RdmaCore65);
fn a_device_with_sub_cqs_is_refused(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.profile("no-rdma"))?;
    let cq = EfaCq::new(&Context::open(nic.name())?, direct(16));
    refused(cq, ErrorKind::Unsupported, &["direct path", "0xefa0", "sub-CQs"]);
    Ok(())
}

test!(each_later_generation_works_with_a_channel_or_without, Efa, Sim, RdmaCore65);
fn each_later_generation_works_with_a_channel_or_without(env: &Env) -> Result {
    for profile in ["newest", "no-counters", "no-write"] {
        let nic = env.another_sim(|nic| nic.profile(profile))?;
        let pd = Context::open(nic.name())?.alloc_pd()?;
        for options in [CqOptions::new(4), CqOptions::new(4).no_channel()] {
            let worker = Worker::new(&pd, EfaCq::new(pd.context(), direct(options))?)?;
            assert!(format!("{worker:?}").contains("direct: true"));
            let Pair { mut worker, a, b, .. } = Pair::within(worker, Srd::new().into())?;
            (0..10).try_for_each(|_| ping(&mut worker, a, b))?;
        }
    }
    Ok(())
}

test!(a_late_completion_does_not_finish_a_request_of_the_numbers_next_owner, Efa, Sim, RdmaCore65);
fn a_late_completion_does_not_finish_a_request_of_the_numbers_next_owner(env: &Env) -> Result {
    for profile in ["newest", "no-counters"] {
        let nic = env.another_sim(|nic| nic.profile(profile).stepped())?;
        let pd = Context::open(nic.name())?.alloc_pd()?;
        let mut worker = Worker::new(&pd, EfaCq::new(pd.context(), direct(64))?)?;
        let busy = |worker: &mut Worker, tag| -> Result<_> {
            let (qp, endpoint) = listening(worker, Srd::new())?;
            worker.connect(qp, &endpoint)?;
            worker.recv(qp, pd.alloc_buf(8)?, tag)?;
            worker.post(qp, Op::send_inline(&[tag as u8]), tag + 1)?;
            worker.flush();
            Ok((qp, endpoint.qp_num()))
        };
        let (old, number) = busy(&mut worker, 0)?;
        nic.hold_completions();
        nic.step();
        nic.fail_next("modify_qp", libc::EINVAL);
        worker.close_qp(old)?;
        assert_eq!(tags(&worker.report_list(2)?), [0, 1]);

        assert_eq!(busy(&mut worker, 2)?.1, number);
        nic.release_completions();
        nic.step();
        let [received, _sent] = worker.successes()?;
        assert_eq!((received.tag(), received.data()), (2, &[2][..]));
        worker.stays_quiet()?;
    }
    Ok(())
}

test!(an_arming_outlasts_the_completions_that_were_waiting, Efa, Sim, RdmaCore65);
fn an_arming_outlasts_the_completions_that_were_waiting(env: &Env) -> Result {
    // This device sees only the last write to a doorbell.
    let nic = verbs_sim::Device::builder(verbs_sim::Model::Efa).stepped();
    let nic = nic.fabric(env.sim().fabric()).build()?;
    let pd = Context::open(nic.name())?.alloc_pd()?;
    let worker = Worker::new(&pd, EfaCq::new(pd.context(), direct(64))?)?;
    let Pair { mut worker, a, .. } = Pair::within(worker, Srd::new().send_depth(32).into())?;
    let (near, far) =
        (region_of(&pd, &pattern(1, 64), READ_WRITE)?, pd.alloc_region(64, READ_WRITE)?);
    worker.post_pages(a, rdma_verbs::Pages::write_all(&near, far.remote(), 1), 0)?;
    nic.step();
    assert!(worker.arm()?, "half of the pages are still to land");
    nic.step();
    assert!(readable(worker.channel().expect("it has one"), MOMENT));
    worker.successes::<1>()?;
    assert_same(&far.to_vec(..)?, &pattern(1, 64));
    Ok(())
}
