//! Paths that the kernel refuses.

use crate::fixture::{refused, worker_on};
use crate::harness::{Env, Result, test};
use crate::network::Network;
use rdma_verbs::prelude::*;
use rdma_verbs::{AhAttr, GlobalRoute, Mtu, Qp, QpAttr, QpState, Transport};

test!(a_refused_path_is_given_by_its_addresses_with_its_flaw, Guest, Rxe; alone());
fn a_refused_path_is_given_by_its_addresses_with_its_flaw(env: &Env) -> Result {
    let network = Network::new(env)?;
    let own = network.cable.near.add_address("198.51.100.1/28");
    let ctx = Context::open("near")?;
    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(8)?);
    let slot =
        |gid| ctx.gids(1).unwrap().iter().find(|entry| entry.gid == gid).unwrap().index as u8;
    let (slot, six) = (slot(own), slot(network.cable.near.add_address("2001:db8:1::1/64")));

    let mut worker = worker_on(env, &pd, 64)?;
    let qp = worker.create_qp(Rc::new())?;
    let nobody = Endpoint::new(Transport::Rc, 77).with_gid("198.51.100.9".parse()?);
    let words = ["from 198.51.100.1 (RoCE v2 on near0", "to 198.51.100.9", "ARP", "ping"];
    let error = refused(worker.connect(qp, &nobody), ErrorKind::Unreachable, &words);
    assert!(!error.to_string().contains('{'), "{error}");

    let to = |gid: &str, slot| AhAttr::to_gid(1, GlobalRoute::new(gid.parse().unwrap(), slot));
    let raw = Qp::builder(&pd, Rc::new(), &cq).build()?;
    raw.start()?;
    let rtr = QpAttr::to(QpState::RTR).dest_qp_num(77).rq_psn(0).max_dest_rd_atomic(1);
    for (path, words) in [
        (to("2001:db8:1::2", slot), "IPv4 and IPv6 do not mix"),
        (to("2001:db8:9::2", six), "no route"),
        (to("198.51.100.1", 200), "GID slot 200 is empty"),
        (AhAttr::to_lid(1, 5), "Ethernet, which has no LIDs"),
    ] {
        let attr = rtr.min_rnr_timer(1).mtu(Mtu::B1024).path(path);
        for error in [raw.modify(&attr).unwrap_err(), pd.create_ah(&path).unwrap_err()] {
            assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
        }
    }
    Ok(())
}

test!(an_mtu_above_the_ports_is_named, Sim, Rc);
fn an_mtu_above_the_ports_is_named(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.mtu(1024))?;
    let ctx = Context::open(nic.name())?;
    let qp = Qp::builder(&ctx.alloc_pd()?, Rc::new(), &ctx.create_cq(8)?).build()?;
    qp.start()?;
    let rtr = QpAttr::to(QpState::RTR).path(qp.path_to(&qp.endpoint()?)?).mtu(Mtu::B4096);
    nic.fail_next("modify_qp", libc::EINVAL);
    refused(qp.modify(&rtr), ErrorKind::InvalidInput, &["MTU is 4096", "port's is 1024"]);
    Ok(())
}

test!(efa_suggests_why_it_refuses_an_address, Sim, Efa);
fn efa_suggests_why_it_refuses_an_address(env: &Env) -> Result {
    let mut worker = worker_on(env, &env.open()?.alloc_pd()?, 64)?;
    let qp = worker.create_qp(Ud::new())?;
    let peer = worker.endpoint(qp)?;
    env.sim().fail_next("create_ah", libc::EINVAL);
    let words = ["availability zone", &peer.gid().to_string()];
    refused(worker.add_peer(qp, &peer), ErrorKind::InvalidInput, &words);
    Ok(())
}
