//! CQs, user FIFOs and encapsulations.

use super::rig::{self, Rig, touch};
use super::standin;
use crate::capability::Capability::{HblStandin, Sim};
use crate::fixture::refused;
use crate::harness::{Env, Result, test};
use rdma_verbs::hbl::*;
use rdma_verbs::{CompletionQueue, CqOptions, ErrorKind};
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::net::Ipv4Addr;

/// Creates `limit` objects with different numbers. One more is refused until one of them goes.
fn exhaust<T: Debug>(
    limit: u8,
    create: impl Fn() -> rdma_verbs::Result<T>,
    number: fn(&T) -> u32,
) -> Result {
    let mut all = (0..limit).map(|_| create()).collect::<Result<Vec<_>, _>>()?;
    assert_eq!(all.iter().map(number).collect::<BTreeSet<_>>().len(), all.len());
    let error = refused(create(), ErrorKind::OutOfMemory, &[&format!("its limit is {limit}")]);
    assert_eq!(error.errno(), None, "the library was called");
    all.pop();
    create()?;
    Ok(())
}

test!(a_cq_has_its_number_size_and_mappings, HblModel);
fn a_cq_has_its_number_size_and_mappings(env: &Env) -> Result {
    let rig = Rig::on(rig::open(env)?, 5, &PortOptions::new(2, 16))?;
    for (cq_type, entries, granted, number) in [
        (CqType::QP, 1, 4, 1),
        (CqType::QP, 8192, 8192, 1),
        (CqType::CONGESTION_CONTROL, 100, 128, 0),
    ] {
        let cq = rig.port.create_cq(cq_type, entries)?;
        assert_eq!((cq.cq_type(), cq.number(), cq.port().number()), (cq_type, number, 5));
        assert!(cq.to_string().ends_with(&format!(": {granted} entries, port 5, type {cq_type}")));
        assert_eq!((cq.capacity(), cq.ring().size()), (granted, Some(granted as usize * 16)));
        let all = [cq.ring(), cq.producer_index(), cq.registers().unwrap()];
        assert_eq!(all.map(|mapping| mapping.offset()), [0, 0, 0x180]);
        assert_eq!(BTreeSet::from(all.map(|mapping| mapping.as_ptr())).len(), 3);
        all.into_iter().for_each(touch);
        cq.close()?;
    }
    Ok(())
}

test!(a_cq_can_have_a_channel, HblModel);
fn a_cq_can_have_a_channel(env: &Env) -> Result {
    let port = Rig::new(env)?.port;
    let channel = port.context().create_comp_channel()?;
    let cq = port.create_cq(CqType::QP, CqOptions::new(4).channel(&channel))?;
    assert_eq!(cq.channel().map(|channel| channel.as_raw()), Some(channel.as_raw()));
    drop((port, channel, cq));
    rig::assert_clean(env);
    Ok(())
}

test!(a_bad_cq_is_refused, Hbl);
fn a_bad_cq_is_refused(env: &Env) -> Result {
    let (Rig { port, .. }, invalid) = (Rig::new(env)?, ErrorKind::InvalidInput);
    for entries in [0, port.context().attr().max_cqe + 1, u32::MAX] {
        refused(port.create_cq(CqType::QP, entries), invalid, &["the CQ's size"]);
    }
    refused(port.create_cq(CqType::from_raw(256), 4), invalid, &["type"]);
    refused(port.create_cq(CqType::QP, CqOptions::new(4).single_threaded()), invalid, &["classic"]);
    Ok(())
}

test!(a_port_has_only_so_many_cqs, HblModel);
fn a_port_has_only_so_many_cqs(env: &Env) -> Result {
    let port = rig::open(env)?.set_up_port(1, &PortOptions::new(2, 16))?;
    exhaust(14, || port.create_cq(CqType::QP, 4), HblCq::number)?;
    exhaust(1, || port.create_cq(CqType::CONGESTION_CONTROL, 4), HblCq::number)
}

test!(a_fifo_has_its_number_size_threshold_and_mappings, HblModel);
fn a_fifo_has_its_number_size_threshold_and_mappings(env: &Env) -> Result {
    let Rig { port, .. } = Rig::new(env)?;
    for fifo_type in [FifoType::DOORBELL, FifoType::CONGESTION_CONTROL] {
        let fifo = port.create_fifo(fifo_type)?;
        if env.has(HblStandin) {
            assert_eq!(standin::fields(["usr_fifo_type"]), [u64::from(fifo_type.raw())]);
        }
        assert_eq!((fifo.fifo_type(), fifo.number(), fifo.port().number()), (fifo_type, 1, 1));
        assert_eq!((fifo.size(), fifo.back_pressure_threshold()), (256, 128));
        let (index, registers) = (fifo.consumer_index(), fifo.registers().unwrap());
        assert_eq!((index.offset(), registers.offset()), (0, 0x80));
        assert_ne!(index.as_ptr(), registers.as_ptr());
        [index, registers].into_iter().for_each(touch);
        fifo.close()?;
    }
    Ok(())
}

test!(a_fifo_can_be_asked_for_by_number, Hbl);
fn a_fifo_can_be_asked_for_by_number(env: &Env) -> Result {
    let (Rig { port, .. }, invalid) = (Rig::new(env)?, ErrorKind::InvalidInput);
    let create = |number| port.create_fifo(FifoOptions::new(FifoType::DOORBELL).number(number));
    let fifo = create(7)?;
    assert_eq!(fifo.number(), 7);
    for number in [7, 1000] {
        let error = create(number).unwrap_err();
        assert!(error.to_string().contains(&format!("FIFO {number} must exist and be free")));
    }
    refused(create(0), invalid, &["count from 1"]);
    refused(port.create_fifo(FifoType::from_raw(256)), invalid, &["type"]);
    drop(fifo);
    assert_eq!(create(7)?.number(), 7);
    Ok(())
}

test!(a_port_has_only_so_many_fifos_and_encapsulations, HblModel);
fn a_port_has_only_so_many_fifos_and_encapsulations(env: &Env) -> Result {
    let Rig { ctx, port, .. } = Rig::new(env)?;
    // Those of another port do not count, and those of another handle do.
    let other = ctx.set_up_port(2, &PortOptions::new(2, 16))?;
    let _others = (other.create_fifo(FifoType::DOORBELL)?, other.create_encap(&rig::vxlan())?);
    exhaust(30, || port.create_fifo(FifoType::DOORBELL), UserFifo::number)?;
    exhaust(2, || ctx.port(1)?.create_encap(&rig::vxlan()), Encap::number)
}

test!(what_a_device_lacks_is_absent_or_refused, HblModel);
fn what_a_device_lacks_is_absent_or_refused(env: &Env) -> Result {
    let sim = env.has(Sim).then(|| env.another_sim(|sim| sim.profile("minimal"))).transpose()?;
    if env.has(HblStandin) {
        standin::set_capabilities(0);
    }
    let device = rig::find(sim.as_ref().map_or("hbl_0", |sim| sim.name()))?;
    let ctx = HblContext::open_with(&device, &rig::options(env)?)?;
    let Rig { ctx, port, cq, .. } = Rig::on(ctx, 1, &PortOptions::new(2, 16))?;
    assert_eq!(ctx.caps().flags, HblFlags::empty());
    // libhbl gives null for the one, and MAP_FAILED for the other.
    assert_eq!(cq.registers(), None);
    assert_eq!(port.create_fifo(FifoType::DOORBELL)?.registers(), None);
    let (unsupported, words) = (ErrorKind::Unsupported, ["no congestion control"]);
    refused(port.create_cq(CqType::CONGESTION_CONTROL, 4), unsupported, &words);
    refused(port.create_fifo(FifoType::CONGESTION_CONTROL), unsupported, &words);
    Ok(())
}

test!(each_kind_of_encapsulation_can_be_made, Hbl);
fn each_kind_of_encapsulation_can_be_made(env: &Env) -> Result {
    let Rig { port, .. } = Rig::new(env)?;
    for (options, encap_type) in [
        (EncapOptions::none(Ipv4Addr::new(192, 0, 2, 1)), EncapType::NONE),
        (EncapOptions::over_ipv4(47, &[0; 4]), EncapType::OVER_IPV4),
        (EncapOptions::over_udp(4789, &[]), EncapType::OVER_UDP),
        (EncapOptions::over_udp(4789, &[1; 32]), EncapType::OVER_UDP),
    ] {
        let encap = port.create_encap(&options)?;
        assert_eq!((encap.encap_type(), encap.port().number()), (encap_type, port.number()));
        encap.close()?;
    }
    Ok(())
}

test!(the_tunnel_reaches_the_library, HblStandin);
fn the_tunnel_reaches_the_library(env: &Env) -> Result {
    let port = rig::open(env)?.set_up_port(9, &PortOptions::new(2, 16))?;
    let (header, source) = (Vec::from_iter(1..=32), Ipv4Addr::new(192, 0, 2, 1));
    let names = ["port_num", "encap_type", "ipv4_addr", "udp_dst_port", "tnl_hdr_size"];
    port.create_encap(&EncapOptions::over_udp(4789, &header).source(source))?;
    assert_eq!(standin::fields(names), [9, 2, 0xc000_0201, 4789, 32]);
    let words = standin::fields(["tnl_hdr[0]", "tnl_hdr[1]", "tnl_hdr[2]", "tnl_hdr[3]"]);
    assert_eq!(words.map(u64::to_ne_bytes).as_flattened(), header);

    port.create_encap(&EncapOptions::over_ipv4(47, &header[..4]))?;
    assert_eq!(standin::fields(["encap_type", "ip_proto", "tnl_hdr_size"]), [1, 47, 4]);
    port.create_encap(&EncapOptions::none(source))?;
    assert_eq!(standin::fields(names), [9, 0, 0xc000_0201, 0, 0]);
    Ok(())
}

test!(an_oversized_tunnel_header_is_refused, Hbl);
fn an_oversized_tunnel_header_is_refused(env: &Env) -> Result {
    let Rig { port, .. } = Rig::new(env)?;
    for options in [EncapOptions::over_udp(4789, &[0; 33]), EncapOptions::over_ipv4(47, &[0; 33])] {
        refused(port.create_encap(&options), ErrorKind::InvalidInput, &["33 bytes", "32"]);
    }
    Ok(())
}
