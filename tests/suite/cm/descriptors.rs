//! The manager in a process that has run out of file descriptors.

use super::{Side, listen};
use crate::errors::descriptors::{assert_short, starve, with_descriptors};
use crate::fixture::{PATIENCE, readable};
use crate::harness::{Env, Result, test};
use rdma_verbs::cm::{Connector, Listener};

test!(librdmacm_loads_and_listens_once_there_are_descriptors, IpAddress, !Memcheck);
fn librdmacm_loads_and_listens_once_there_are_descriptors(env: &Env) {
    starve(|| Listener::bind((env.addresses()[0], 0).into()));
}

test!(a_first_resolve_that_cannot_open_its_device_says_why, IpAddress, !Memcheck);
fn a_first_resolve_that_cannot_open_its_device_says_why(env: &Env) {
    starve(|| Connector::resolve((env.addresses()[0], 7471).into(), PATIENCE));
}

test!(a_request_waits_until_there_is_a_descriptor_for_it, IpAddress, !Memcheck);
fn a_request_waits_until_there_is_a_descriptor_for_it(env: &Env) -> Result {
    let (mut listener, address) = listen(env)?;
    let [mut client, mut server] = [Side::new(env)?, Side::new(env)?];
    assert!(with_descriptors(0, || listener.poll_request())?.is_none());
    let connecting = Connector::resolve(address, PATIENCE)?.start(client.target(), &[])?;
    assert!(readable(&listener, PATIENCE));
    assert_short(with_descriptors(0, || listener.wait_request(PATIENCE)));
    let _far = listener.wait_request(PATIENCE)?.accept(server.target(), &[])?;
    let _near = connecting.finish(client.target(), PATIENCE)?;
    client.reach(&mut server)
}
