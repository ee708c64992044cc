//! The connection manager's ids.

use super::{dropped_in_child, in_child, left_to_the_parent};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::cm::{ConnectionEvent, Connector, Listener};
use rdma_verbs::prelude::*;

test!(a_child_ends_no_listener_request_or_connection, IpAddress, !Memcheck);
fn a_child_ends_no_listener_request_or_connection(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let (a, b) = (worker.create_qp(Rc::new())?, worker.create_qp(Rc::new())?);
    let listener = Listener::bind((env.addresses()[0], 0).into())?;
    let connector = Connector::resolve(listener.local_addr(), PATIENCE)?;
    let (mut listener, connector) = dropped_in_child((listener, connector));

    let connecting = connector.start((&mut worker, a), b"")?;
    let both = dropped_in_child((connecting, listener.wait_request(PATIENCE)?));
    let (connecting, request) = in_child(both, |(_, request)| {
        left_to_the_parent(request.reject(b""));
        Ok(())
    });

    let mut far = request.accept((&mut worker, b), b"")?;
    let near = connecting.finish((&mut worker, a), PATIENCE)?;
    assert_eq!(far.wait_event(PATIENCE)?, ConnectionEvent::Established);
    let (mut near, mut far) = in_child((near, far), |(mut near, _far)| {
        left_to_the_parent(near.disconnect());
        Ok(())
    });
    ping(&mut worker, a, b)?;
    assert_eq!((near.poll_event()?, far.poll_event()?), (None, None));
    Ok(())
}
