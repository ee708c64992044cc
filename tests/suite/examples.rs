//! The examples `kv_read` and `reconnect`, which run on any reliable transport, and the reference programs.

#[cfg(feature = "tokio")]
mod kv_engine;
#[cfg(all(feature = "tokio", feature = "cm"))]
mod rpc_server;

use std::collections::BTreeSet;
use std::net::TcpStream;

use crate::harness::{Env, Launch, Process, eventually, free_port, test};

fn start(env: &Env, example: &str, role: &str, port: u16, rest: &[&str]) -> Process {
    env.example(example).args([role, &format!("127.0.0.1:{port}")]).args(rest).start()
}

fn listen(env: &Env, example: &str, role: &str, port: u16, rest: &[&str]) -> Process {
    let server = start(env, example, role, port, rest);
    server.wait_until_listening(port);
    server
}

/// Waits until a reference program says where it listens, and returns that.
#[cfg(feature = "tokio")]
fn listening_on(server: &Process) -> String {
    let address =
        || Some(server.stdout().split_once("listening on ")?.1.split_once('\n')?.0.to_owned());
    server.wait_for_output("listening on ");
    eventually("the line is whole", || address().is_some());
    address().unwrap_or_default()
}

/// The numbers on the whole lines that a receiver has printed.
fn numbers(printed: &str) -> BTreeSet<u64> {
    let lines = printed.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    lines.map(|line| line.parse().expect("a number")).collect()
}

test!(kv_read_finds_what_the_table_holds, Rdma);
fn kv_read_finds_what_the_table_holds(env: &Env) {
    // Of seven slots, "a", "h" and "o" all start at the last, and "v" does too.
    let (port, long) = (free_port(), "x".repeat(126));
    let server = listen(env, "kv_read", "serve", port, &["a=red", "h=", &format!("o={long}")]);
    drop(TcpStream::connect(("127.0.0.1", port)).expect("the server listens"));
    for _ in 0..2 {
        let printed = start(env, "kv_read", "get", port, &["o", "a", "v", "h"]).succeed();
        assert_eq!(printed, format!("o is {long}\na is red\nv is absent\nh is \n"));
    }
    assert!(server.stderr().contains("a client failed"));
}

test!(kv_read_needs_no_writes, Efa, Sim, !Rdma);
fn kv_read_needs_no_writes(env: &Env) {
    kv_read_finds_what_the_table_holds(env);
}

test!(reconnect_waits_for_its_receiver_and_ends_when_all_is_confirmed, Reliable);
fn reconnect_waits_for_its_receiver_and_ends_when_all_is_confirmed(env: &Env) {
    let port = free_port();
    let sender = start(env, "reconnect", "send", port, &["100"]);
    sender.wait_for_output("starting over");
    let receiver = listen(env, "reconnect", "receive", port, &[]);
    assert_eq!(sender.succeed(), "Every number is confirmed.\n");
    assert_eq!(numbers(&receiver.stdout()), (0..100).collect());
}

test!(reconnect_loses_nothing_when_its_receiver_is_killed, Reliable);
fn reconnect_loses_nothing_when_its_receiver_is_killed(env: &Env) {
    let port = free_port();
    let first = listen(env, "reconnect", "receive", port, &[]);
    let sender = start(env, "reconnect", "send", port, &[&u64::MAX.to_string()]);
    first.wait_for_output("\n40\n");
    let before = numbers(&first.kill().stdout);
    let goal = before.last().expect("it printed some") + 100;

    let second = listen(env, "reconnect", "receive", port, &[]);
    eventually("the two receivers have printed every number between them", || {
        let after = numbers(&second.stdout());
        (0..goal).all(|number| before.contains(&number) || after.contains(&number))
    });
    assert!(sender.kill().stderr.contains("starting over"));
}
