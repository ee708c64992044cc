//! The handle that each test gets.

use super::protocol::{PLAN, Plan};
use super::runner::Capabilities;
use super::{Link, Peer, Result};
use crate::capability::Capability;
use anyhow::Context;
use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;

/// The environment variable that holds what the probe found, as JSON.
pub(super) const FOUND: &str = "VERBS_SUITE_FOUND";

pub(super) fn plan() -> Result<Plan> {
    let plan = std::env::var(PLAN).context("this needs a row: run `cargo xtask test`")?;
    Ok(serde_json::from_str(&plan)?)
}

/// The row that a test or a peer runs on.
pub struct Env {
    plan: Plan,
    found: Capabilities,
}

impl Env {
    pub(super) fn enter() -> Result<Self> {
        let found = serde_json::from_str(&std::env::var(FOUND).unwrap_or("[]".into()))?;
        Ok(Self { plan: plan()?, found })
    }

    /// The row as xtask described it.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The name of the row's device. `None` leaves the choice to the library.
    pub fn device(&self) -> Option<&str> {
        self.plan.device.as_deref()
    }

    /// The row's port. `None` leaves the choice to the library.
    pub fn port(&self) -> Option<u8> {
        self.plan.port
    }

    /// The IP addresses of the device on this host, on a row with [`Capability::IpAddress`].
    pub fn addresses(&self) -> &[IpAddr] {
        &self.plan.addresses
    }

    /// Whether the row has `capability`, for a test whose right answer depends on it.
    pub fn has(&self, capability: Capability) -> bool {
        self.found.contains(&capability)
    }

    /// `full`, or `reduced` under memcheck, which is some fifty times slower.
    pub fn size<T>(&self, full: T, reduced: T) -> T {
        if self.plan.memcheck { reduced } else { full }
    }

    /// A directory for this test alone, which is removed after it.
    pub fn scratch(&self) -> PathBuf {
        std::env::temp_dir()
    }

    /// Starts `function`, declared with `peer!`, in a second process that can reach this one's
    /// device. The process is on the row's second host if it has one.
    pub fn peer<F: Fn(&Env, &mut Link) -> R, R>(&self, function: F) -> Result<Peer> {
        Peer::start(self, std::any::type_name_of_val(&function))
    }

    /// What a peer must be told beyond its own host's plan.
    pub(super) fn peer_variables(&self) -> Result<Vec<(String, String)>> {
        Ok(vec![(FOUND.into(), serde_json::to_string(&self.found)?)])
    }

    /// The example `name`.
    pub fn example(&self, name: &str) -> Command {
        self.command(self.plan.programs.join("examples").join(name))
    }

    /// The `verbs` binary.
    pub fn verbs(&self) -> Command {
        self.command(self.plan.programs.join("verbs"))
    }

    /// A program of the row's rdma-core, such as `ibv_rc_pingpong`, or of perftest.
    pub fn stock(&self, name: &str) -> Command {
        self.command(name)
    }

    /// Any program, on this host, such that it sees the row's device.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::new(program)
    }
}
