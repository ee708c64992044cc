//! The handle that each test gets.

use super::protocol::{PLAN, Plan};
use super::runner::{self, Capabilities};
use super::{Link, Peer, Result, preload};
use crate::capability::Capability;
use anyhow::Context;
use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;
use verbs_sim::{Builder, Fabric};

/// The environment variable that holds what the probe found, as JSON.
pub(super) const FOUND: &str = "VERBS_SUITE_FOUND";

/// The environment variable in which xtask names rdma-core 65's libraries, on a simulated row of its
/// own machine.
pub(super) const RDMA_CORE_65: &str = "VERBS_SUITE_RDMA_CORE_65";

pub(super) fn plan() -> Result<Plan> {
    let plan = std::env::var(PLAN).context("this needs a row: run `cargo xtask test`")?;
    Ok(serde_json::from_str(&plan)?)
}

/// The row that a test or a peer runs on.
pub struct Env {
    plan: Plan,
    found: Capabilities,
    sim: Option<verbs_sim::Device>,
}

impl Env {
    pub(super) fn enter() -> Result<Self> {
        let found = serde_json::from_str(&std::env::var(FOUND).unwrap_or("[]".into()))?;
        let mut plan = plan()?;
        // Here and not in the rows, which also serve a release's own suite.
        plan.simulate = plan.simulate.map(|device| {
            let more = if device.starts_with("mlx5") { ":devx=on:ece=20000001" } else { "" };
            format!("{device}:checks=strict{more}")
        });
        let mut sim = plan.simulate.as_deref().map(str::parse::<Builder>).transpose()?;
        if std::env::var_os(Fabric::ENV).is_some() {
            // This is a peer, and joins its test.
            let fabric = Fabric::from_env()?;
            sim = sim.map(|builder| builder.fabric(&fabric));
        }
        Ok(Self { plan, found, sim: sim.as_ref().map(Builder::build).transpose()? })
    }

    /// The row as xtask described it.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The name of the row's device. `None` leaves the choice to the library.
    pub fn device(&self) -> Option<&str> {
        self.sim.as_ref().map(verbs_sim::Device::name).or(self.plan.device.as_deref())
    }

    /// Opens the row's device.
    pub fn open(&self) -> rdma_verbs::Result<rdma_verbs::Context> {
        self.device().map_or_else(rdma_verbs::Context::open_first, rdma_verbs::Context::open)
    }

    /// The row's simulated device. It and its fabric belong to this test alone.
    #[track_caller]
    pub fn sim(&self) -> &verbs_sim::Device {
        self.sim.as_ref().expect("the test must declare that it needs Sim")
    }

    /// One more device of the row's kind on the same fabric, with any options that `adjust` adds.
    #[track_caller]
    pub fn another_sim(
        &self,
        adjust: impl FnOnce(Builder) -> Builder,
    ) -> Result<verbs_sim::Device> {
        let builder: Builder = self.plan.simulate.as_deref().unwrap_or_default().parse()?;
        Ok(adjust(builder.fabric(self.sim().fabric())).build()?)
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

    /// As [`peer`](Self::peer), on a simulated row, with rdma-core 65 whatever the row's release.
    pub fn newest_peer<F: Fn(&Env, &mut Link) -> R, R>(&self, function: F) -> Result<Peer> {
        let libraries = std::env::var_os(RDMA_CORE_65).context("declare `has_newest_peer()`")?;
        let mut suite = runner::suite(&self.plan, false)?;
        suite.env("LD_LIBRARY_PATH", libraries);
        Peer::start_here(self, std::any::type_name_of_val(&function), suite)
    }

    /// As [`peer`](Self::peer), on this host, by the command that `adjust` makes of the usual one,
    /// such as one that enters a namespace.
    pub fn peer_with<F: Fn(&Env, &mut Link) -> R, R>(
        &self,
        function: F,
        adjust: impl FnOnce(Command) -> Command,
    ) -> Result<Peer> {
        let suite = adjust(runner::suite(&self.plan, false)?);
        Peer::start_here(self, std::any::type_name_of_val(&function), suite)
    }

    /// As [`peer`](Self::peer), on this host and without the row's simulated device, for a peer whose
    /// `variables` give it another.
    pub fn peer_without_device<F: Fn(&Env, &mut Link) -> R, R>(
        &self,
        function: F,
        variables: impl IntoIterator<Item = (&'static str, PathBuf)>,
    ) -> Result<Peer> {
        let mut suite = runner::suite(&Plan { simulate: None, ..self.plan.clone() }, false)?;
        suite.envs(variables);
        Peer::start_here(self, std::any::type_name_of_val(&function), suite)
    }

    /// What a peer must be told beyond its own host's plan.
    pub(super) fn peer_variables(&self) -> Result<Vec<(String, String)>> {
        let found = (FOUND.into(), serde_json::to_string(&self.found)?);
        let fabric = self.sim.iter().map(|sim| (Fabric::ENV.into(), sim.fabric().name().into()));
        Ok(fabric.chain([found]).collect())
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
        let mut command = Command::new(program);
        if let (Some(sim), Some(kind)) = (&self.sim, &self.plan.simulate) {
            let library = self.plan.programs.join(preload::LIBRARY);
            preload::simulate(&mut command, &library, kind, sim.fabric().name());
        }
        command
    }
}
