//! A network namespace, since these programs' servers listen on every address.

use crate::shell::{Run, Running, command};
use anyhow::{Context, Result};
use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

/// libfabric lists a verbs device only for the address of an interface other than loopback.
const SET_UP: &str = "PATH=$PATH:/usr/sbin:/sbin && ip link set lo up \
    && ip link add near type veth peer far && ip address add 192.0.2.1/24 dev near \
    && ip link set near up && ip link set far up && echo ready && exec cat";

/// The namespace lasts as long as a process that waits for its input to end.
pub struct Network(Running);

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl Network {
    pub fn new() -> Result<Self> {
        let user = if is_root() { "" } else { "--map-root-user" };
        let mut unshare = command(&format!("unshare --net {user} sh -c"));
        let mut holder =
            unshare.arg(SET_UP).stdin(Stdio::piped()).stdout(Stdio::piped()).start()?;
        let ready = holder.lines().recv_timeout(Duration::from_secs(60));
        ready.context("cannot make a network namespace: that takes root, or user namespaces")?;
        Ok(Self(holder))
    }

    /// A command from words that spaces separate, to run in the namespace. Variables may come first.
    pub fn command(&self, words: &str) -> Command {
        let user = if is_root() { "" } else { "--user --preserve-credentials" };
        command(&format!("nsenter --target {} --net {user} env {words}", self.0.id()))
    }

    /// Whether a server has `port`, of TCP or of the simulator's connection manager.
    pub fn has_server(&self, port: u16) -> bool {
        const LISTEN: &str = "0A";
        let table = |name| fs::read_to_string(format!("/proc/{}/net/{name}", self.0.id()));
        let tables = ["tcp", "tcp6", "unix"].map(table);
        tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [.., name] if name.starts_with("@verbs-sim/cm") => {
                    name.ends_with(&format!("/{port}"))
                }
                [_, local, _, LISTEN, ..] => local.ends_with(&format!(":{port:04X}")),
                _ => false,
            }
        })
    }
}
