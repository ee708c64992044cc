//! Answering a sender that the receiver did not know.

use super::*;
use crate::harness::test;
use rdma_verbs::Sender;

/// Has `client` send to the server's `qp`, and returns the sender as the server sees it.
fn ask(client: &mut Worker, from: QpId, server: &mut Worker, qp: QpId) -> Result<Sender> {
    server.recv(qp, server.pd().alloc_buf(8)?, 0)?;
    client.post(from, Op::send_inline(b"ask"), 0)?;
    client.successes::<1>()?;
    Ok(server.successes::<1>()?[0].sender().expect("a datagram has a sender"))
}

test!(a_server_answers_each_stranger_at_its_own_address, Efa, Sim);
fn a_server_answers_each_stranger_at_its_own_address(env: &Env) -> Result {
    let hosts = [env.another_sim(|nic| nic)?, env.another_sim(|nic| nic)?];
    for spec in [QpSpec::from(Srd::new()), Ud::new().into()] {
        let mut server = efa_worker(env, EfaCqOptions::new(16).source_gids())?;
        let (qp, address) = listening(&mut server, spec.clone())?;
        let mut clients = Vec::new();
        // Two queue pairs on each host. The second is new, at a GID that is known by then.
        for host in hosts.iter().chain(&hosts) {
            let mut client = worker_on(env, &Context::open(host.name())?.alloc_pd()?, 16)?;
            let (from, endpoint) = listening(&mut client, spec.clone())?;
            client.connect(from, &address)?;
            clients.push((client, from, endpoint, None));
        }
        for turn in 0..8u8 {
            let (client, from, endpoint, known) = &mut clients[usize::from(turn) % 4];
            let sender = ask(client, *from, &mut server, qp)?;
            assert_eq!(sender.qp_num(), endpoint.qp_num());
            assert_eq!(sender.gid(), (turn < 2).then(|| endpoint.gid()));
            let peer = server.reply_to(&sender)?;
            assert_eq!(*known.get_or_insert(peer), peer, "a sender is added once");

            client.recv(*from, client.pd().alloc_buf(8)?, 0)?;
            server.post(qp, Op::send_inline(&[turn]).to(peer), 0)?;
            server.successes::<1>()?;
            assert_eq!(client.successes::<1>()?[0].data(), [turn]);
        }
    }
    Ok(())
}

test!(a_plain_cq_names_only_the_senders_that_are_known, Efa);
fn a_plain_cq_names_only_the_senders_that_are_known(env: &Env) -> Result {
    let (mut client, mut server) = (worker(env)?, worker(env)?);
    let (from, endpoint) = listening(&mut client, Srd::new())?;
    let (qp, address) = listening(&mut server, Srd::new())?;
    client.connect(from, &address)?;
    let stranger = ask(&mut client, from, &mut server, qp)?;
    refused(server.reply_to(&stranger), ErrorKind::NoDestination, &["EfaCq", "source GIDs"]);

    let added = server.add_peer(qp, &endpoint)?;
    let known = ask(&mut client, from, &mut server, qp)?;
    assert_eq!(server.reply_to(&known)?, added);
    Ok(())
}

test!(a_removed_peer_is_a_stranger_again, Efa);
fn a_removed_peer_is_a_stranger_again(env: &Env) -> Result {
    let mut server = efa_worker(env, EfaCqOptions::new(16).source_gids())?;
    let mut client = worker(env)?;
    let (from, endpoint) = listening(&mut client, Srd::new())?;
    let (qp, address) = listening(&mut server, Srd::new())?;
    client.connect(from, &address)?;
    for _ in 0..2 {
        let sender = ask(&mut client, from, &mut server, qp)?;
        assert_eq!(sender.gid(), Some(endpoint.gid()));
        let peer = server.reply_to(&sender)?;
        server.remove_peer(peer)?;
    }
    Ok(())
}
