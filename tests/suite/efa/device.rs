//! `EfaContext`: its capabilities and its queries.

use super::*;
use crate::harness::{Launch, test};
use rdma_verbs::efa::{EfaFlags, Interconnects};
use rdma_verbs::{Qp, Transport};

test!(the_limits_are_those_that_libefa_enforces, Efa);
fn the_limits_are_those_that_libefa_enforces(env: &Env) -> Result {
    let efa = EfaContext::open(env.open()?.name())?;
    assert!(EfaContext::is_supported(efa.device()));
    let (caps, pd, cq) = (*efa.caps(), efa.alloc_pd()?, efa.create_cq(8)?);
    let build = |spec: Srd| Qp::builder(&pd, spec, &cq).build();
    type Setter = fn(Srd, u32) -> Srd;
    let limits: [(&str, Setter, u32); 5] = [
        ("send_depth", Srd::send_depth, caps.max_sq_wr),
        ("recv_depth", Srd::recv_depth, caps.max_rq_wr),
        ("send_sge", Srd::send_sge, caps.max_sq_sge),
        ("recv_sge", Srd::recv_sge, caps.max_rq_sge),
        ("max_inline", Srd::max_inline, caps.inline_buf_size_ex),
    ];
    for (name, set, most) in limits {
        build(set(Srd::new(), most))?;
        let beyond = build(set(Srd::new(), most + 1));
        refused(beyond, ErrorKind::InvalidInput, &[name, &most.to_string()]);
    }
    assert_eq!(build(Srd::new())?.caps().max_rdma_len, caps.max_rdma_size);
    assert!(caps.to_string().contains(&caps.flags.to_string()));
    Ok(())
}

test!(a_release_shows_the_capabilities_that_it_knows, Efa, Sim);
fn a_release_shows_the_capabilities_that_it_knows(env: &Env) -> Result {
    let caps = *EfaContext::open_first()?.caps();
    let early = EfaFlags::RDMA_READ | EfaFlags::RNR_RETRY | EfaFlags::CQ_WITH_SGID;
    let expected = match env.has(crate::capability::Capability::RdmaCore65) {
        true => (EfaFlags::all(), 80),
        false => (early, 32),
    };
    assert_eq!((caps.flags, caps.inline_buf_size_ex), expected);
    assert_eq!((caps.inline_buf_size, caps.max_rdma_size), (32, 1 << 30));
    Ok(())
}

test!(another_vendors_device_is_refused_by_name, !Efa);
fn another_vendors_device_is_refused_by_name(env: &Env) -> Result {
    let ctx = env.open()?;
    let words = &["needs an EFA device", ctx.name()];
    assert!(!EfaContext::is_supported(ctx.device()));
    refused(open(env), ErrorKind::Unsupported, words);
    refused(EfaCq::new(&ctx, 8), ErrorKind::Unsupported, words);
    refused(worker(env)?.create_qp(Srd::new()), ErrorKind::Unsupported, words);
    assert_eq!(rdma_verbs::efa::reliable(&ctx).transport(), Transport::Rc);
    Ok(())
}

test!(rc_is_refused_with_the_transport_to_use, Efa);
fn rc_is_refused_with_the_transport_to_use(env: &Env) -> Result {
    let mut worker = worker(env)?;
    refused(worker.create_qp(Rc::new()), ErrorKind::Unsupported, &["no RC", "Srd"]);
    let qp = worker.create_qp(rdma_verbs::efa::reliable(worker.context()))?;
    assert_eq!(worker.qp_caps(qp)?.transport, Transport::Srd);
    Ok(())
}

test!(address_handles_for_one_gid_share_a_number, Efa, Sim);
fn address_handles_for_one_gid_share_a_number(env: &Env) -> Result {
    let (efa, elsewhere) = (open(env)?, env.another_sim(|nic| nic)?);
    let pd = efa.alloc_pd()?;
    let qp = Qp::builder(&pd, Srd::new(), &efa.create_cq(8)?).build()?;
    let here = qp.endpoint()?;
    let there = here.with_gid(Context::open(elsewhere.name())?.default_gid(1)?.gid);
    let handle = |to: &Endpoint| pd.create_ah(&qp.path_to(to)?);
    let (first, second, other) = (handle(&here)?, handle(&here)?, handle(&there)?);
    assert_eq!(efa.address_number(&first)?, efa.address_number(&second)?);
    assert_ne!(efa.address_number(&first)?, efa.address_number(&other)?);
    refused(open(env)?.address_number(&first), ErrorKind::WrongDomain, &["address handle"]);
    Ok(())
}

test!(the_depth_queries_give_depths_that_can_be_created, Efa, RdmaCore65, Sim);
fn the_depth_queries_give_depths_that_can_be_created(env: &Env) -> Result {
    let efa = open(env)?;
    let (pd, cq) = (efa.alloc_pd()?, efa.create_cq(8)?);
    let build = |spec: Srd| Qp::builder(&pd, spec, &cq).build();
    for (spec, expected) in [
        (Srd::new(), (4096, 32768)),
        (Srd::new().inline_writes().recv_sge(2), (2048, 16384)),
        (Srd::new().max_inline(33).recv_sge(3), (2048, 10922)),
    ] {
        let (sends, recvs) = (efa.max_send_depth(&spec)?, efa.max_recv_depth(&spec)?);
        assert_eq!((sends, recvs), expected);
        build(spec.clone().send_depth(sends).recv_depth(recvs))?;
        refused(
            build(spec.clone().send_depth(sends + 1)),
            ErrorKind::InvalidInput,
            &["send_depth"],
        );
        refused(build(spec.recv_depth(recvs + 1)), ErrorKind::InvalidInput, &["recv_depth"]);
    }
    Ok(())
}

test!(regions_and_queues_are_described, Efa, RdmaCore65, Sim);
fn regions_and_queues_are_described(env: &Env) -> Result {
    let (efa, stranger) = (open(env)?, open(env)?);
    let (pd, cq) = (efa.alloc_pd()?, EfaCq::new(&efa, 100)?);
    let region = pd.alloc_region(8, READ_WRITE)?;
    let Interconnects { recv, rdma_read, rdma_recv, .. } = efa.interconnects(&region)?;
    assert_eq!([recv, rdma_read, rdma_recv], [Some(0); 3]);

    let spec = Srd::new().send_depth(50).recv_depth(8).recv_sge(2).inline_writes();
    let qp = Qp::builder(&pd, spec, &cq).build()?;
    let (queues, completions) = (efa.qp_rings(&qp)?, efa.cq_ring(&cq)?);
    let rings = [queues.send, queues.recv, completions];
    assert_eq!(rings.map(|ring| (ring.entries, ring.stride)), [(64, 128), (16, 16), (128, 32)]);
    assert_eq!(rings.map(|ring| ring.max_batch), [Some(8), Some(16), None]);
    assert_eq!(rings.map(|ring| ring.wide_ids), [true, false, false]);
    assert!(rings.iter().all(|ring| ring.start.is_some() && ring.doorbell.is_some()));

    refused(stranger.interconnects(&region), ErrorKind::WrongDomain, &["region"]);
    refused(stranger.qp_rings(&qp), ErrorKind::WrongDomain, &["queue pair"]);
    refused(stranger.cq_ring(&cq), ErrorKind::WrongDomain, &["completion queue"]);
    Ok(())
}

#[cfg(feature = "mlx5")]
test!(another_devices_indirect_key_has_no_interconnects, Efa, RdmaCore65, Sim);
#[cfg(feature = "mlx5")]
fn another_devices_indirect_key_has_no_interconnects(env: &Env) -> Result {
    let nic = "mlx5:devx=on".parse::<verbs_sim::Builder>()?.build()?;
    let pd = rdma_verbs::Context::open(nic.name())?.alloc_pd()?;
    let part = pd.alloc_region(8, READ_WRITE)?;
    let key = rdma_verbs::mlx5::KeyMaker::new(&pd)?.list([&part], READ_WRITE)?;
    refused(open(env)?.interconnects(&key), ErrorKind::WrongDomain, &["region"]);
    Ok(())
}

test!(an_efa_cq_prints_its_fields_and_closes, Efa);
fn an_efa_cq_prints_its_fields_and_closes(env: &Env) -> Result {
    let efa = open(env)?;
    let options = EfaCqOptions::new(CqOptions::new(64).no_channel()).source_gids();
    assert_eq!(options.to_string(), "64 entries, source GIDs");
    let cq = EfaCq::new(&efa, options)?;
    assert_eq!(cq.to_string(), format!("CQ on {}: 64 entries, source GIDs", efa.name()));
    refused(EfaCq::new(&efa, 0), ErrorKind::InvalidInput, &["size"]);
    refused(EfaCq::new(&efa, CqOptions::new(8).timestamps()), ErrorKind::Unsupported, &["stamps"]);
    cq.close()?;
    Ok(efa.close()?)
}

test!(failed_creations_name_their_verbs_and_leave_nothing, Efa, Sim);
fn failed_creations_name_their_verbs_and_leave_nothing(env: &Env) -> Result {
    let efa = open(env)?;
    let (pd, cq) = (efa.alloc_pd()?, efa.create_cq(8)?);
    let before = env.sim().live_objects();
    env.sim().fail_next("create_cq", libc::ENOMEM);
    refused(EfaCq::new(&efa, 8), ErrorKind::OutOfMemory, &["efadv_create_cq", "8 entries"]);
    let srd = || Qp::builder(&pd, Srd::new(), &cq);
    for (builder, verb) in [(srd(), "efadv_create_qp_ex"), (srd().classic(), "driver_qp")] {
        env.sim().fail_next("create_qp", libc::ENOMEM);
        refused(builder.build(), ErrorKind::OutOfMemory, &[verb, "SRD"]);
    }
    assert_eq!(env.sim().live_objects(), before);
    Ok(())
}

test!(verbs_info_shows_the_efa_capabilities, Efa);
fn verbs_info_shows_the_efa_capabilities(env: &Env) -> Result {
    let efa = open(env)?;
    let report: serde_json::Value =
        serde_json::from_str(&env.verbs().args(["info", "--json"]).succeed())?;
    let section = &report["devices"][0]["efa"];
    let names: Vec<_> = efa.caps().flags.iter_names().map(|(name, _)| name).collect();
    assert_eq!(section["flags"], serde_json::json!(names));
    assert_eq!(section["max_rdma_size"], efa.caps().max_rdma_size);
    let max_value = efa.comp_cntr_caps().ok().map(|caps| caps.max_value);
    assert_eq!(section["counters"]["max_value"].as_u64(), max_value);
    assert!(env.verbs().arg("info").succeed().contains("CQ_WITH_SGID"));
    Ok(())
}
