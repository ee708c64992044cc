//! `wait_for_receives`: a send waits for a late receiver, and a peer without it keeps its timers.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;

/// The specification's codes for 0.64 ms and 82 ms.
pub const SHORT: Option<u8> = Some(12);
pub const LONG: Option<u8> = Some(26);

test!(two_sides_that_wait_retry_soon_and_for_ever, Rc);
fn two_sides_that_wait_retry_soon_and_for_ever(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let spec = on_port(env, Rc::new().wait_for_receives());
    let (a, b) = (worker.create_qp(spec.clone())?, worker.create_qp(spec)?);
    for (qp, peer) in [(a, b), (b, a)] {
        let carried = Endpoint::from_bytes(&worker.endpoint(peer)?.to_bytes())?;
        worker.connect(qp, &carried)?;
        let attr = worker.query_qp(qp)?;
        assert_eq!((attr.min_rnr_timer, attr.rnr_retry), (SHORT, Some(7)));
    }
    // That is ten times as long as six such retries take.
    worker.post(a, Op::send_inline(b"late"), 1)?;
    worker.stays_quiet()?;
    worker.recv(b, worker.pd().alloc_buf(8)?, 0)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"late");
    Ok(())
}

test!(a_peer_with_few_retries_keeps_the_long_delay, Rc);
fn a_peer_with_few_retries_keeps_the_long_delay(env: &Env) -> Result {
    let (mut worker, waiting) = (worker(env)?, on_port(env, Rc::new().wait_for_receives()));
    for hasty in [on_port(env, Rc::new()), waiting.clone().rnr_retries(6)] {
        let (a, b) = connect(&mut worker, waiting.clone(), hasty)?;
        let attr = worker.query_qp(a)?;
        assert_eq!((attr.min_rnr_timer, attr.rnr_retry), (LONG, Some(7)));
        assert_eq!(worker.query_qp(b)?.rnr_retry, Some(6));
    }
    let chosen = waiting.clone().rnr_delay(std::time::Duration::from_micros(10));
    let (a, _) = connect(&mut worker, chosen.wait_for_receives(), waiting)?;
    assert_eq!(worker.query_qp(a)?.min_rnr_timer, Some(1));
    Ok(())
}
