//! The `verbs` command, and the example that `cargo xtask demo` runs.
//!
//! Memcheck does not watch other programs, and the direct row differs only where a flag asks for
//! the direct path, so most of these tests leave both out.

mod bench;
mod bench_peers;
mod bulk_write;
mod counters;
mod flags;
mod info;
mod pingpong;
mod run;

use crate::capability::Capability;
use crate::harness::{Env, Launch, Process, free_port};
use std::process::Command;

/// The row's device, unless each program gets a simulated one of its own.
fn device(env: &Env) -> Option<&str> {
    env.device().filter(|_| !env.has(Capability::Sim))
}

/// Adds `words`, and the flags that choose the row's device and port.
fn on_row(env: &Env, mut command: Command, words: &str) -> Command {
    command.args(words.split_whitespace());
    command.args(device(env).map(|name| format!("--ib-dev={name}")));
    command.args(env.port().map(|port| format!("--ib-port={port}")));
    command
}

/// `verbs WORDS` on the row's device.
fn verbs(env: &Env, words: &str) -> Command {
    on_row(env, env.verbs(), words)
}

/// `verbs WORDS` as a user's shell runs it, with nothing simulated unless the words say so.
fn bare(env: &Env, words: &str) -> Command {
    let mut command = Command::new(env.verbs().get_program());
    command.args(words.split_whitespace());
    command
}

/// `verbs WORDS` as a server on loopback.
fn server(env: &Env, words: &str) -> Command {
    verbs(env, &format!("{words} --bind 127.0.0.1"))
}

/// Starts a server, and a client once that listens.
fn start_both(mut server: Command, mut client: Command) -> [Process; 2] {
    let port = free_port();
    let server = server.arg(format!("--port={port}")).start();
    server.wait_until_listening(port);
    [server, client.arg(format!("--port={port}")).arg("127.0.0.1").start()]
}

/// Asserts that the program ends with `status` and an error that has `words`. Returns its output.
#[track_caller]
fn fails(program: Process, status: i32, words: &str) -> String {
    let end = program.wait();
    assert_eq!(end.status.code(), Some(status));
    let error = end.stderr.split_once("error: ").expect("an error message").1;
    assert!(error.contains(words), "{words:?} is not in: {error}");
    end.stdout
}

/// The keys of a JSON object, sorted, with spaces between them.
fn keys(object: &serde_json::Value) -> String {
    let keys = object.as_object().expect("an object").keys().map(String::as_str);
    keys.collect::<std::collections::BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(" ")
}
