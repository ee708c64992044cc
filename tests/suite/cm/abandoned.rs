//! A peer that leaves at each point of the handshake, and what a rejection says.

use super::{Side, assert_padded, await_end, join, link, listen};
use crate::capability::Capability;
use crate::fixture::{PATIENCE, Reports, readable, refused};
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::cm::{Connector, Listener, RejectReason, Request};
use rdma_verbs::prelude::*;

/// Waits until the kernel has heard that the client of `request` has left, which no event tells.
fn await_departure(request: &Request) {
    type InitQpAttr = unsafe extern "C" fn(*mut libc::c_void, *mut ibv_qp_attr, *mut i32) -> i32;
    use rdma_verbs::sys::{IBV_QPS_INIT, ibv_qp_attr};
    let (mut attr, mut mask) = (ibv_qp_attr { qp_state: IBV_QPS_INIT, ..Default::default() }, 0);
    // SAFETY: the library is loaded, and this is the function's type. The id is live.
    unsafe {
        let library = libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let query: InitQpAttr =
            std::mem::transmute(libc::dlsym(library, c"rdma_init_qp_attr".as_ptr()));
        eventually("the rejection arrives", || query(request.as_raw(), &mut attr, &mut mask) != 0);
    }
}

/// A request whose client has left, before or after the listener took it.
fn abandoned(env: &Env, listener: &mut Listener, before: bool) -> Result<Request> {
    let mut client = Side::new(env)?;
    let connector = Connector::resolve(listener.local_addr(), PATIENCE)?;
    let mut connecting = Some(connector.start(client.target(), &[])?);
    assert!(readable(&*listener, PATIENCE));
    drop(connecting.take_if(|_| before));
    let request = listener.wait_request(PATIENCE)?;
    drop(connecting);
    await_departure(&request);
    Ok(request)
}

test!(answering_a_client_that_has_left_is_aborted, IpAddress, !Iwarp);
fn answering_a_client_that_has_left_is_aborted(env: &Env) -> Result {
    let (mut listener, address) = listen(env)?;
    for before in [true, false] {
        let request = abandoned(env, &mut listener, before)?;
        let words = [&*request.peer_addr().to_string(), "gave up"];
        let accepted = request.accept(Side::new(env)?.target(), &[]);
        let error = refused(accepted, ErrorKind::ConnectionAborted, &words);
        assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::ConnectionAborted);
    }
    refused(abandoned(env, &mut listener, false)?.reject(&[]), ErrorKind::ConnectionAborted, &[]);

    // The server's own mistakes stay its own.
    let mut worker = Side::new(env)?.worker;
    let datagrams = worker.create_qp(Ud::new())?;
    let accepted = abandoned(env, &mut listener, false)?.accept((&mut worker, datagrams), &[]);
    refused(accepted, ErrorKind::InvalidInput, &["UD"]);

    let [mut client, mut server] = [Side::new(env)?, Side::new(env)?];
    let connector = Connector::resolve(address, PATIENCE)?;
    let _ends = join((&mut client, connector), (&mut server, &mut listener))?;
    client.reach(&mut server)
}

test!(accepting_a_closed_socket_is_aborted, Guest, Iwarp);
fn accepting_a_closed_socket_is_aborted(env: &Env) -> Result {
    let ((mut listener, address), mut server) = (listen(env)?, Side::new(env)?);
    let mut client = std::net::TcpStream::connect(address)?;
    std::io::Write::write_all(&mut client, super::races::MPA_REQUEST)?;
    let request = listener.wait_request(PATIENCE)?;
    client.shutdown(std::net::Shutdown::Write)?;
    // siw closes its end in answer.
    assert!(readable(&client, PATIENCE));
    refused(request.accept(server.target(), &[]), ErrorKind::ConnectionAborted, &["gave up"]);
    Ok(())
}

test!(a_client_that_leaves_after_the_acceptance_is_told_from_a_disconnect, IpAddress, !Iwarp);
fn a_client_that_leaves_after_the_acceptance_is_told_from_a_disconnect(env: &Env) -> Result {
    let ((_client, connecting), (_server, mut far)) = super::races::unconfirmed(env)?;
    drop(connecting);
    await_end(&mut far)?;
    let failure = far.failure().expect("it was not disconnected");
    assert_eq!(failure.kind(), ErrorKind::ConnectionAborted);
    assert_eq!(failure.reject_reason(), Some(RejectReason::CONSUMER_DEFINED));

    let [near, (_server, mut far)] = link(env, env.addresses()[0], [b"", b""])?;
    drop(near);
    await_end(&mut far)?;
    assert!(far.failure().is_none());
    Ok(())
}

test!(a_server_that_takes_back_its_acceptance_has_refused, IpAddress, !Iwarp);
fn a_server_that_takes_back_its_acceptance_has_refused(env: &Env) -> Result {
    let ((mut client, connecting), server) = super::races::unconfirmed(env)?;
    drop(server);
    assert!(readable(&connecting, PATIENCE));
    refused(connecting.finish(client.target(), PATIENCE), ErrorKind::ConnectionRefused, &["28"]);
    Ok(())
}

test!(a_rejection_keeps_its_reason, IpAddress);
fn a_rejection_keeps_its_reason(env: &Env) -> Result {
    let given = |reason| (!env.has(Capability::Iwarp)).then_some(reason);
    let ((mut listener, address), mut client) = (listen(env)?, Side::new(env)?);
    let connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
    listener.wait_request(PATIENCE)?.reject(b"full")?;
    let error = connecting.finish(client.target(), PATIENCE).unwrap_err();
    assert_eq!(error.reject_reason(), given(RejectReason::CONSUMER_DEFINED));
    assert_padded(error.private_data(), b"full");

    drop(listener);
    let connector = Connector::resolve(address, PATIENCE)?;
    let error = connector.connect(Side::new(env)?.target(), &[], PATIENCE).unwrap_err();
    assert_eq!(error.reject_reason(), given(RejectReason::INVALID_SERVICE_ID));
    Ok(())
}

test!(a_failed_queue_pair_names_its_peers_socket, IpAddress);
fn a_failed_queue_pair_names_its_peers_socket(env: &Env) -> Result {
    let [(mut client, _near), (mut server, far)] = link(env, env.addresses()[0], [b"", b""])?;
    server.post_recv()?;
    client.post_send(&[1; 1000])?;
    client.worker.flush();
    assert!(!server.worker.report()?.is_ok());
    let error = server.worker.qp_error(server.qp).expect("the receive was too short");
    assert!(error.to_string().contains(&far.peer_addr().to_string()), "{error}");
    Ok(())
}

test!(a_stop_during_the_handshake_reports_every_receive, Sim, IpAddress, !Iwarp);
fn a_stop_during_the_handshake_reports_every_receive(env: &Env) -> Result {
    let (mut listener, address) = listen(env)?;
    for stops_client in [true, false] {
        let [mut client, mut server] = [Side::new(env)?, Side::new(env)?];
        let connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
        let request = listener.wait_request(PATIENCE)?;
        let stopped = if stops_client { &mut client } else { &mut server };
        stopped.post_recv()?;
        stopped.worker.stop_qp(stopped.qp)?;

        let accepted = request.accept(server.target(), &[]);
        assert_eq!(accepted.is_ok(), stops_client);
        assert!(connecting.finish(client.target(), PATIENCE).is_err());
        let stopped = if stops_client { &mut client } else { &mut server };
        assert!(stopped.post_send(b"late").is_err() && stopped.post_recv().is_err());
        let flushed = stopped.worker.report()?;
        assert!(!flushed.is_ok() && flushed.into_buf().is_some());
    }
    Ok(())
}
