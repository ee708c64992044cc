//! Choosing GIDs and P_Keys, by default and by value, while their tables change.
//!
//! No test here reads an asynchronous event.

use super::{add_address, worker_of};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{AhAttr, GidSelector, Qp, QpAttr, QpSpec, QpState, Sender, defaults};

fn pkey_slot(worker: &Worker, qp: QpId) -> Result<u16> {
    Ok(worker.query_qp(qp)?.pkey_index.unwrap())
}

/// A UD queue pair in a worker of its own.
struct Host(Worker, QpId);

impl Host {
    fn on(env: &Env, nic: &verbs_sim::Device, spec: Ud) -> Result<Self> {
        let mut worker = worker_of(env, nic)?;
        Ok(worker.create_qp(spec).map(|qp| Self(worker, qp))?)
    }

    fn add(&mut self, other: &Self) -> Result<PeerId> {
        Ok(self.0.add_peer(self.1, &other.0.endpoint(other.1)?)?)
    }

    /// Sends a datagram by `peer`, which must arrive at `to`.
    fn tell(&mut self, peer: PeerId, to: &mut Self) -> Result<Sender> {
        to.0.recv(to.1, to.0.pd().alloc_buf(8)?, 0)?;
        self.0.post(self.1, Op::send_inline(b"hello").to(peer), 1)?;
        self.0.successes::<1>()?;
        Ok(to.0.successes::<1>()?[0].sender().unwrap())
    }

    /// Has `server` answer a datagram, and returns the peer that it used.
    fn ask(&mut self, server: &mut Self) -> Result<PeerId> {
        let peer = self.add(server)?;
        let sender = self.tell(peer, server)?;
        let back = server.0.reply_to(&sender)?;
        server.tell(back, self).map(|_| back)
    }
}

test!(a_gid_is_chosen_by_address_subnet_or_interface, Sim, Roce, !Direct);
fn a_gid_is_chosen_by_address_subnet_or_interface(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.interface("lo"))?;
    let mut worker = worker_of(env, &nic)?;
    let (ctx, usual) = (worker.context().clone(), worker.context().default_gid(1)?.gid);
    let (four, six) =
        (add_address(&nic, 1, 8, "198.19.0.0"), add_address(&nic, 1, 9, "2001:db8::"));
    for (selector, expected) in [
        (GidSelector::address(six), six),
        (GidSelector::subnet([198, 19, 0, 0].into(), 16)?, four),
        ("2001:db8::/32".parse()?, six),
        (GidSelector::interface("lo"), usual),
    ] {
        let entry = ctx.find_gid(1, &selector)?;
        let route = AhAttr::resolve(&ctx, 1, Some(&selector), expected)?.grh.unwrap();
        assert_eq!((entry.gid, entry.index), (expected, route.sgid_index.into()));
        for spec in [QpSpec::from(Rc::new()), Uc::new().into(), Ud::new().into()] {
            // The later of the two setters counts.
            let spec = spec.gid_index(200).gid(selector.clone());
            let (a, b) = connect(&mut worker, spec.clone(), spec)?;
            assert_eq!(worker.endpoint(a)?.gid(), expected);
            ping(&mut worker, a, b)?;
        }
    }
    for absent in ["192.0.2.1", "192.0.2.0/24", "eth9"] {
        let qp = worker.create_qp(Rc::new().gid(absent.parse()?))?;
        refused(worker.endpoint(qp), ErrorKind::Unreachable, &[absent, "198.19.", "on lo"]);
    }
    refused(GidSelector::subnet([192, 0, 2, 0].into(), 33), ErrorKind::InvalidInput, &["33"]);
    Ok(())
}

test!(a_hint_is_taken_only_if_the_port_has_its_address, Sim, Roce, !Direct);
fn a_hint_is_taken_only_if_the_port_has_its_address(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let usual = worker.context().default_gid(1)?.gid;
    let second = add_address(env.sim(), 1, 8, "198.19.0.0");
    for (address, expected) in [(second, second), ("192.0.2.1".parse()?, usual)] {
        let hint = (std::net::Ipv6Addr::from(address).to_canonical(), 1).into();
        let qp = worker.create_qp(Rc::new().gid_hint(hint))?;
        assert_eq!(worker.endpoint(qp)?.gid(), expected);
    }
    Ok(())
}

test!(a_peer_that_is_refused_does_not_decide_the_gid_for_the_next, Sim, Roce, !Direct);
fn a_peer_that_is_refused_does_not_decide_the_gid_for_the_next(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let six = add_address(env.sim(), 1, 8, "2001:db8::");
    let (a, b) = (worker.create_qp(Rc::new())?, worker.create_qp(Rc::new())?);
    let peer = worker.endpoint(b)?;
    env.sim().fail_next("modify_qp", libc::ETIMEDOUT);
    refused(worker.connect(a, &peer.with_gid(six)), ErrorKind::Unreachable, &[]);
    worker.connect(a, &peer)?;

    // This one has announced its GID, and is told which would have done.
    env.sim().fail_next("modify_qp", libc::ETIMEDOUT);
    let elsewhere = worker.endpoint(a)?.with_gid("198.19.9.9".parse()?);
    add_address(env.sim(), 1, 9, "198.19.0.0");
    let words = ["announced 198.18.", "but 198.19.", "VERBS_GID_SUBNET"];
    refused(worker.connect(b, &elsewhere), ErrorKind::Unreachable, &words);
    worker.connect(b, &worker.endpoint(a)?)?;
    ping(&mut worker, a, b)
}

#[cfg(feature = "mlx5")]
test!(dc_takes_the_same_choices_and_a_target_announces_its_own_gid, Sim, Mlx5);
#[cfg(feature = "mlx5")]
fn dc_takes_the_same_choices_and_a_target_announces_its_own_gid(env: &Env) -> Result {
    use rdma_verbs::mlx5::{Dci, Dct};
    let is_roce = env.has(crate::capability::Capability::Roce);
    let nic = env.another_sim(|nic| if is_roce { nic } else { nic.pkeys(&[0x7fff, 0x8001]) })?;
    let mut worker = worker_of(env, &nic)?;
    let srq = worker.create_srq(&SrqOptions::new(4))?;
    let own = is_roce.then(|| add_address(&nic, 1, 9, "198.19.0.0"));
    let choose = |spec: QpSpec| match is_roce {
        true => spec.gid("10.0.0.0/16,198.19.0.0/16".parse().unwrap()),
        false => spec.pkey(1),
    };
    let dci = worker.create_qp(choose(Dci::new().into()))?;
    let dct = worker.create_qp(choose(Dct::new(7).srq(srq).into()))?;
    if let Some(own) = own {
        // A new choice would take this one, from the earlier subnet.
        add_address(&nic, 1, 8, "10.0.0.0");
        assert_eq!(worker.endpoint(dct)?.gid(), own);
    } else {
        assert_eq!([pkey_slot(&worker, dci)?, pkey_slot(&worker, dct)?], [1, 1]);
    }
    worker.connect(dci, &worker.endpoint(dct)?)?;
    worker.recv(srq, worker.pd().alloc_buf(8)?, 0)?;
    worker.post(dci, Op::send_inline(b"dc"), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"dc");
    Ok(())
}

test!(a_reply_follows_the_local_gid_to_its_new_slot, Sim, Roce);
fn a_reply_follows_the_local_gid_to_its_new_slot(env: &Env) -> Result {
    let (nic, other) = (env.sim(), env.another_sim(|nic| nic)?);
    let (mut server, mut client) =
        (Host::on(env, nic, Ud::new())?, Host::on(env, &other, Ud::new())?);
    let before = client.ask(&mut server)?;
    assert_eq!(client.ask(&mut server)?, before);

    // The old slot gets an address from which nothing reaches an IPv4 peer.
    let slot = server.0.context().default_gid(1)?.index as usize;
    nic.set_gid(1, 9, nic.gid(1, slot));
    add_address(nic, 1, slot, "2001:db8::");
    // A worker trusts its last look at a slot for 100 µs.
    std::thread::sleep(std::time::Duration::from_millis(1));
    let after = client.ask(&mut server)?;
    assert!(after != before && client.ask(&mut server)? == after);
    Ok(server.0.remove_peer(before)?)
}

// libmlx5 passes on the packet's type as the completion's service level.
test!(a_reply_on_ethernet_has_the_specs_service_level, Sim, Roce, !Direct);
fn a_reply_on_ethernet_has_the_specs_service_level(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.stepped())?;
    let Pair { mut worker, pd, a, b } =
        Pair::within(worker_of(env, &nic)?, Ud::new().service_level(5).into())?;
    nic.start_trace();
    let send = |worker: &mut Worker, from, to, peer| -> Result<_> {
        worker.recv(to, pd.alloc_buf(8)?, 0)?;
        worker.post(from, Op::send_inline(b"x").to(peer), 1)?;
        worker.flush();
        while nic.step() {}
        Ok((worker.successes::<2>()?[0].sender().unwrap(), nic.take_trace()))
    };
    let peer = worker.add_peer(a, &worker.endpoint(b)?)?;
    let (sender, _) = send(&mut worker, a, b, peer)?;
    let peer = worker.reply_to(&sender)?;
    let (_, trace) = send(&mut worker, b, a, peer)?;
    // After the control segment, the address vector has `stat_rate_sl` at 12, with a spare low bit.
    let levels = trace.iter().filter_map(|entry| match entry {
        verbs_sim::Trace::Wqe { bytes, .. } => Some((bytes[16 + 12] & 0xf) >> 1),
        _ => None,
    });
    assert_eq!(levels.collect::<Vec<_>>(), [5]);
    Ok(())
}

test!(a_new_lid_is_announced_and_replied_to, Sim, Infiniband);
fn a_new_lid_is_announced_and_replied_to(env: &Env) -> Result {
    let (nic, other) = (env.sim(), env.another_sim(|nic| nic)?);
    // With a global route, the sender's GID stays the same.
    let global = || Ud::new().gid_index(0);
    let (mut client, mut server) =
        (Host::on(env, nic, global())?, Host::on(env, &other, global())?);
    client.ask(&mut server)?;
    let (near, far) = (client.0.create_qp(Rc::new())?, server.0.create_qp(Rc::new())?);
    client.0.connect(near, &server.0.endpoint(far)?)?;
    let old = client.0.endpoint(near)?.lid();

    nic.change_lid(1);
    client.ask(&mut server)?;
    let endpoint = client.0.endpoint(near)?;
    assert!(endpoint.lid() != old && endpoint.lid() == client.0.context().query_port(1)?.lid);
    server.0.connect(far, &endpoint)?;
    let target = client.0.pd().alloc_region(1, READ_WRITE)?;
    server.0.post(far, Op::write_inline(b"x", target.remote()), 0)?;
    server.0.successes::<1>().map(drop)
}

test!(a_peer_in_another_subnet_is_sent_to_the_lid_that_it_is_given, Sim, Infiniband);
fn a_peer_in_another_subnet_is_sent_to_the_lid_that_it_is_given(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (qp, gid, router) = (worker.create_qp(Rc::new())?, "fec0:0:0:2::1".parse()?, 0x123);
    worker.connect(qp, &worker.endpoint(qp)?.with_gid(gid).with_lid(router))?;
    let path = worker.query_qp(qp)?.path.unwrap();
    assert_eq!((path.dlid, path.grh.map(|route| route.dgid)), (router, Some(gid)));
    Ok(())
}

test!(the_default_pkey_is_the_first_full_membership, Sim, Infiniband);
fn the_default_pkey_is_the_first_full_membership(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.pkeys(&[0x7fff, 0x8000, 0, 0x0001, 0x8002, 0x8001]))?;
    let mut worker = worker_of(env, &nic)?;
    let ctx = worker.context().clone();
    let table: Vec<_> = ctx.pkeys(1)?.iter().map(|it| (it.index, it.is_full_member())).collect();
    assert_eq!(table, [(0, false), (3, false), (4, true), (5, true)]);
    assert_eq!(defaults::pkey(&ctx, 1)?.value.pkey, 0x8002);
    for spec in [QpSpec::from(Rc::new()), Uc::new().into(), Ud::new().into()] {
        for (spec, slot) in [(spec.clone(), 4), (spec.pkey_index(0).pkey(1), 5)] {
            let (a, b) = connect(&mut worker, spec.clone(), spec)?;
            assert_eq!(pkey_slot(&worker, a)?, slot);
            ping(&mut worker, a, b)?;
        }
    }
    assert_eq!(ctx.find_pkey(1, 0xffff)?.index, 0, "a limited membership is better than none");
    refused(worker.create_qp(Rc::new().pkey(3)), ErrorKind::Unreachable, &["0x0003", "0x8002"]);
    refused(ctx.find_pkey(1, 0x8000), ErrorKind::InvalidInput, &["no partition"]);
    Ok(())
}

test!(a_port_or_device_with_a_full_membership_comes_first, Sim, Infiniband);
fn a_port_or_device_with_a_full_membership_comes_first(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.ports(2).pkeys(&[0x7fff, 0]))?;
    env.sim().set_pkey(1, 0, 0x7fff);
    assert_eq!(Context::open_first()?.name(), env.sim().name());
    nic.set_pkey(2, 1, 0x8001);
    let ctx = Context::open_first()?;
    assert_eq!((ctx.name(), ctx.default_port()?.port), (nic.name(), 2));

    nic.set_pkey(1, 1, 0x8002);
    let mut worker = worker_of(env, &nic)?;
    let qps = [worker.create_qp(Rc::new())?, worker.create_qp(Rc::new().pkey(0x8001))?];
    assert_eq!(qps.map(|qp| worker.query_qp(qp).unwrap().port), [Some(1), Some(2)]);
    Ok(())
}

test!(a_pkey_is_followed_when_it_moves_before_connecting, Sim, Infiniband);
fn a_pkey_is_followed_when_it_moves_before_connecting(env: &Env) -> Result {
    let nic = env.another_sim(|nic| nic.pkeys(&[0x7fff, 0x8001, 0]))?;
    let mut worker = worker_of(env, &nic)?;
    let (a, b) = (worker.create_qp(Rc::new())?, worker.create_qp(Rc::new().pkey(1))?);
    let datagrams = worker.create_qp(Ud::new().pkey(1))?;
    let cq = worker.context().create_cq(8)?;
    let by_hand = Qp::builder(worker.pd(), Rc::new(), &cq).build()?;
    by_hand.start()?;
    by_hand.modify(&QpAttr::to(QpState::INIT).pkey_index(0))?;

    nic.set_pkey(1, 2, 0x8001);
    nic.set_pkey(1, 1, 0x0002);
    worker.connect(a, &worker.endpoint(b)?)?;
    worker.connect(b, &worker.endpoint(a)?)?;
    assert_eq!([pkey_slot(&worker, a)?, pkey_slot(&worker, b)?], [2, 2]);
    by_hand.connect(&by_hand.endpoint()?)?;
    assert_eq!(by_hand.query()?.pkey_index, Some(0));

    // This one can send already, and would do so in the wrong partition.
    let new = worker.create_qp(Ud::new().pkey(1))?;
    refused(worker.endpoint(datagrams), ErrorKind::Unreachable, &["0x0001", "slot 1", "0x0002"]);
    refused(
        worker.add_peer(datagrams, &worker.endpoint(new)?),
        ErrorKind::Unreachable,
        &["slot 1"],
    );
    ping(&mut worker, a, b)
}
