//! What an older release or an older device lacks is refused, with the reason.

use super::*;
use crate::harness::test;
use rdma_verbs::efa::{EfaCompCntr, EfaCompCntrOptions};
use rdma_verbs::{CompCntrType, Qp, SendOps};

const SENDS: SendOps = SendOps::SEND.union(SendOps::SEND_WITH_IMM);
const WRITES: SendOps = SendOps::WRITE.union(SendOps::WRITE_WITH_IMM);

test!(an_old_release_names_the_one_that_has_the_feature, Efa, Sim, !RdmaCore65);
fn an_old_release_names_the_one_that_has_the_feature(env: &Env) -> Result {
    let efa = open(env)?;
    let (pd, cq) = (efa.alloc_pd()?, efa.create_cq(8)?);
    let build = |spec: Srd| Qp::builder(&pd, spec, &cq).build();
    let (qp, region) = (build(Srd::new())?, pd.alloc_region(8, Access::REMOTE_READ)?);
    let Pair { mut worker, a, .. } = Pair::of(env, Srd::new())?;
    let write = Op::write(worker.pd().alloc_buf(8)?, region.remote());
    for (result, release) in [
        (worker.post(a, write, 0).map_err(Into::into), 46),
        (Qp::builder(&pd, Srd::new(), &cq).send_ops(WRITES).build().map(drop), 46),
        (efa.interconnects(&region).map(drop), 50),
        (EfaCq::new(&efa, EfaCqOptions::new(8).unsolicited_writes()).map(drop), 52),
        (build(Srd::new().unsolicited_writes()).map(drop), 52),
        (build(Srd::new().service_level(1)).map(drop), 55),
        (efa.qp_rings(&qp).map(drop), 59),
        (efa.cq_ring(&cq).map(drop), 59),
        (build(Srd::new().inline_writes()).map(drop), 63),
        (efa.max_send_depth(&Srd::new()).map(drop), 63),
        (efa.max_recv_depth(&Srd::new()).map(drop), 63),
        (EfaCompCntr::new(&efa, EfaCompCntrOptions::new()).map(drop), 65),
    ] {
        refused(result, ErrorKind::Unsupported, &[&format!("needs rdma-core {release} or later")]);
    }
    Ok(())
}

test!(a_queue_pair_gets_only_the_operations_of_its_device, Efa, Sim, RdmaCore65, !Direct);
fn a_queue_pair_gets_only_the_operations_of_its_device(env: &Env) -> Result {
    let (read, write) = (SendOps::READ, WRITES);
    for (profile, ops) in
        [("no-rdma", SENDS), ("no-write", SENDS | read), ("no-counters", SENDS | read | write)]
    {
        let nic = env.another_sim(|nic| nic.profile(profile))?;
        let worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 16)?;
        let Pair { mut worker, pd, a, b } = Pair::within(worker, Srd::new().into())?;
        assert_eq!(worker.qp_caps(a)?.ops, ops, "{profile}");
        ping(&mut worker, a, b)?;

        let region = pd.alloc_region(8, Access::LOCAL_WRITE)?;
        let tries = [
            (Op::read(&region, region.remote()), read),
            (Op::write(&region, region.remote()), SendOps::WRITE),
        ];
        for (op, lacking) in tries.into_iter().filter(|(_, needed)| !ops.contains(*needed)) {
            let words = [&*format!("has no {lacking}"), &format!("capability RDMA_{lacking}")];
            refused(worker.post(a, op, 0), ErrorKind::Unsupported, &words);
        }
    }
    Ok(())
}

test!(an_old_device_names_the_capability_that_it_lacks, Efa, Sim, RdmaCore65);
fn an_old_device_names_the_capability_that_it_lacks(env: &Env) -> Result {
    let old = env.another_sim(|nic| nic.profile("no-write"))?;
    let later = env.another_sim(|nic| nic.profile("no-counters"))?;
    let (old, later) = (EfaContext::open(old.name())?, EfaContext::open(later.name())?);
    let build = |efa: &EfaContext, spec: Srd| {
        Qp::builder(&efa.alloc_pd()?, spec, &efa.create_cq(8)?).build().map(drop)
    };
    let marking = EfaCqOptions::new(8).unsolicited_writes();
    for (result, words) in [
        (EfaCq::new(&old, marking).map(drop), "UNSOLICITED_WRITE_RECV"),
        (build(&old, Srd::new().unsolicited_writes()), "UNSOLICITED_WRITE_RECV"),
        (build(&old, Srd::new().inline_writes()), "RDMA_WRITE"),
        (old.alloc_pd()?.alloc_region(8, Access::REMOTE_WRITE).map(drop), "REMOTE_WRITE"),
        (build(&later, Srd::new().inline_writes()), "wide send queue entries"),
        (EfaCompCntr::new(&later, EfaCompCntrOptions::new()).map(drop), "COMP_CNTR"),
        (later.create_comp_cntr(CompCntrType::REQUESTS).map(drop), "has no completion counters"),
    ] {
        refused(result, ErrorKind::Unsupported, &[words]);
    }
    Ok(())
}
