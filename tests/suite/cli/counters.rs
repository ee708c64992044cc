//! `verbs counters`, and the counters that `verbs bench` shows.

use super::{bare, fails, keys, verbs};
use crate::harness::{Env, Launch, Result, test};
use serde_json::Value;

test!(the_counters_are_listed_as_text_and_as_json, Reliable, !Memcheck, !Direct);
fn the_counters_are_listed_as_text_and_as_json(env: &Env) -> Result {
    let report: Value = serde_json::from_str(&verbs(env, "counters --json").succeed())?;
    let port = &report["ports"][0];
    assert_eq!(keys(port), "bytes_received bytes_sent counters device port unreadable");
    let (text, names) = (verbs(env, "counters").succeed(), keys(&port["counters"]));
    assert!(!names.is_empty() && names.split(' ').all(|name| text.contains(name)), "{names}");
    Ok(())
}

test!(an_idle_port_has_no_errors_and_a_wrong_one_is_refused, Sim, Infiniband, !Memcheck);
fn an_idle_port_has_no_errors_and_a_wrong_one_is_refused(env: &Env) {
    let text = bare(env, "--sim mlx5 counters --errors").succeed();
    assert_eq!(text, "mlx5_0 port 1: 0 bytes sent, 0 received\n");
    fails(bare(env, "--sim mlx5 counters -i 7").start(), 1, "port");
    let text = bare(env, "--sim efa,mlx5:ports=2 counters --errors -i 2").succeed();
    assert_eq!(text, "mlx5_0 port 2: 0 bytes sent, 0 received\n");
}

// The server has one receive, and the client sends many messages with one doorbell.
test!(bench_shows_the_error_counters_that_rose, Sim, Mlx5, !Memcheck, !Direct);
fn bench_shows_the_error_counters_that_rose(env: &Env) -> Result {
    let words = "--sim mlx5 bench send --loopback -s 8 -n 32 -t 32 -l 32 -r 1";
    let report: Value = serde_json::from_str(&bare(env, &format!("{words} --json")).succeed())?;
    assert_eq!(keys(&report["error_counters"]), "out_of_buffer");
    assert!(bare(env, words).succeed().contains("port: out_of_buffer +"));
    Ok(())
}
