//! A port's counters.

use crate::capability::Capability;
use crate::fixture::{Pair, Reports, ping, refused, reliable};
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::prelude::*;
use std::time::Duration;

test!(a_simulated_port_counts_its_bytes, Sim, Reliable);
fn a_simulated_port_counts_its_bytes(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::new(env)?;
    let ctx = worker.context().clone();
    let before = ctx.port_counters(1)?;
    ping(&mut worker, a, b)?;
    let rise = ctx.port_counters(1)?.since(&before);
    assert_eq!((rise.bytes_sent(), rise.bytes_received()), (Some(100), Some(100)));
    assert_eq!(rise.get("port_xmit_data"), env.has(Capability::Mlx5).then_some(25));
    assert_eq!(rise.errors().chain(rise.unreadable().map(|name| (name, 0))).count(), 0);
    refused(ctx.port_counters(9), ErrorKind::InvalidInput, &["port"]);
    Ok(())
}

test!(a_missing_receive_shows_among_the_errors, Sim, Mlx5);
fn a_missing_receive_shows_among_the_errors(env: &Env) -> Result {
    counts_a_missing_receive(env, "out_of_buffer")
}

test!(a_missing_receive_shows_among_a_kernels_errors, Rxe);
fn a_missing_receive_shows_among_a_kernels_errors(env: &Env) -> Result {
    counts_a_missing_receive(env, "rcvd_rnr_err")
}

fn counts_a_missing_receive(env: &Env, counter: &str) -> Result {
    let spec = reliable(env).rnr_retries(1).rnr_delay(Duration::ZERO);
    let Pair { mut worker, pd, a, .. } = Pair::of(env, spec)?;
    let before = pd.context().port_counters(1)?;
    assert_eq!(before.get("lifespan"), None);
    worker.post(a, Op::send(pd.buf_from(b"early")?), 0)?;
    assert!(!worker.report()?.is_ok());
    eventually("the counter rises", || {
        let rise = pd.context().port_counters(1).unwrap().since(&before);
        rise.errors().any(|(name, _)| name == counter)
    });
    Ok(())
}

test!(a_counter_that_cannot_be_read_spoils_no_other, Sim, Mlx5; leaks());
fn a_counter_that_cannot_be_read_spoils_no_other(env: &Env) -> Result {
    let ctx = env.open()?;
    ctx.port_counters(1)?;
    let directory = ctx.device().sysfs_path().join("ports/1/counters");
    std::fs::write(directory.join("symbol_error"), "N/A (no PMA)\n")?;
    std::fs::create_dir(directory.join("port_xmit_wait"))?;
    let counters = ctx.port_counters(1)?;
    assert!(counters.unreadable().eq(["port_xmit_wait", "symbol_error"]));
    assert_eq!(counters.get("port_rcv_packets"), Some(0));
    env.sim().remove();
    assert!(ctx.port_counters(1).is_err());
    Ok(())
}
