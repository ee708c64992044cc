//! Fails each command of a listen, rejection, connection and disconnect in turn.

use super::Side;
use crate::fixture::PATIENCE;
use crate::harness::{Env, Result, eventually, test};
use anyhow::{Context as _, ensure};
use rdma_verbs::cm::{ConnectionEvent, Connector, Listener, Request};
use rdma_verbs::{Error, ErrorKind};
use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use verbs_sim::{Builder, Device};

/// The client's request, unless the client hears first that it failed: librdmacm destroys the id of
/// a request that it cannot take in, and reports nothing to the server.
fn next_request(
    listener: &mut Listener,
    client: &impl std::os::fd::AsFd,
) -> Result<Option<Request>> {
    let mut found = Ok(None);
    eventually("the request comes or fails", || {
        found = listener.poll_request();
        !matches!(found, Ok(None)) || crate::fixture::readable(client, Default::default())
    });
    Ok(found?)
}

fn scenario(sides: &mut [Side; 3]) -> Result {
    let [refused, client, server] = sides;
    let mut listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let address = listener.local_addr();

    let connecting = Connector::resolve(address, PATIENCE)?.start(refused.target(), &[])?;
    next_request(&mut listener, &connecting)?.map(|request| request.reject(b"no")).transpose()?;
    let error = connecting.finish(refused.target(), PATIENCE).err().context("it was rejected")?;
    if !error.private_data().starts_with(b"no") {
        return Err(Error::from(error).into());
    }

    let connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
    let request = next_request(&mut listener, &connecting)?;
    let far = request.map(|request| request.accept(server.target(), &[])).transpose()?;
    let mut near = connecting.finish(client.target(), PATIENCE).map_err(Error::from)?;
    let mut far = far.context("it was accepted")?;
    assert_eq!(far.wait_event(PATIENCE)?, ConnectionEvent::Established);
    near.disconnect()?;
    assert_eq!(far.wait_event(PATIENCE)?, ConnectionEvent::Disconnected);
    // This answers the disconnect even if the fault struck the answer.
    drop(far);
    assert_eq!(near.wait_event(PATIENCE)?, ConnectionEvent::Disconnected);
    Ok(())
}

/// The command that was struck, if there was an n-th, and whether that made the scenario fail.
fn fail_one(env: &Env, nic: &Device, n: u64) -> Result<Option<(&'static str, bool)>> {
    let side = || Side::on(env, nic.name());
    let mut sides = [side()?, side()?, side()?];
    let descriptors = || std::fs::read_dir("/proc/self/fd").map(Iterator::count);
    let before = descriptors()?;
    nic.fail_command(n, libc::ENOMEM);
    let outcome = scenario(&mut sides);
    nic.cancel_failures();
    let Some(command) = nic.failed_command().map(|command| command.name) else {
        return outcome.map(|()| None);
    };
    eprintln!("{n} {command}: {:?}", outcome.as_ref().map_err(ToString::to_string));
    if let Err(error) = &outcome {
        let error: &Error = error.downcast_ref().with_context(|| format!("{error:#}"))?;
        ensure!(error.kind() != ErrorKind::TimedOut, "nobody heard of the failure: {error}");
        // librdmacm keeps to itself why it could not take an event in.
        let is_hidden = ["cm_query_route", "alloc_pd"].contains(&command);
        ensure!(error.errno() == Some(libc::ENOMEM) || is_hidden, "the errno is lost: {error}");
    }
    // An id that could not be destroyed stays, with its channel.
    if command == "cm_destroy_id" {
        ensure!(nic.cm_ids() <= 1, "{} ids were leaked", nic.cm_ids());
    } else {
        ensure!(nic.cm_ids() == 0, "{} ids were leaked", nic.cm_ids());
        eventually("the descriptors are closed", || descriptors().is_ok_and(|now| now == before));
    }
    Ok(Some((command, outcome.is_err())))
}

test!(a_connection_survives_the_failure_of_each_command, Sim, Mlx5, !Direct; leaks());
fn a_connection_survives_the_failure_of_each_command(env: &Env) -> Result {
    let builder: Builder = env.plan().simulate.as_deref().unwrap_or_default().parse()?;
    // A thread's own device is the one at 127.0.0.1.
    let on_a_new_device = |n| {
        std::thread::scope(|scope| {
            let run = scope.spawn(|| {
                let nic = builder.build()?;
                // librdmacm opens the device at its first use, and never closes it.
                drop(Listener::bind((Ipv4Addr::LOCALHOST, 0).into())?);
                fail_one(env, &nic, n).with_context(|| format!("{:?}", nic.failed_command()))
            });
            run.join().expect("the scenario does not panic")
        })
    };
    let (mut struck, mut reported) = (BTreeSet::new(), 0);
    for n in (1..).step_by(env.size(1, 7)) {
        let Some((command, failed)) = on_a_new_device(n)? else { break };
        struck.extend(command.strip_prefix("cm_"));
        reported += usize::from(failed);
    }
    let all = "accept bind_addr connect create_id destroy_id disconnect establish get_event \
        init_qp_attr listen migrate_id query_route reject resolve_addr resolve_route";
    assert!(all.split(' ').all(|name| struck.contains(name)) || env.plan().memcheck, "{struck:?}");
    assert!(reported > 0);
    Ok(())
}
