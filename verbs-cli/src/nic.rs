//! The device that `pingpong` and `bench` run on.

use std::fmt;

use anyhow::{Result, ensure};
use rdma_verbs::prelude::*;
use rdma_verbs::{Mtu, PortAttr, QpSpec};

use crate::flags;

/// A device that can move data, and the port to use.
pub struct Nic {
    pub context: Context,
    pub port: PortAttr,
}

/// What the flags say about the way to the peer.
pub struct Path {
    pub gid_index: Option<u8>,
    pub mtu: Option<Mtu>,
    pub service_level: u8,
    pub traffic_class: u8,
}

impl Nic {
    pub fn open(flags: &flags::Device) -> Result<Self> {
        let context = flags.ib_dev.as_deref().map_or_else(Context::open_first, Context::open)?;
        ensure!(
            !context.device().is_iwarp(),
            "{} speaks iWARP, which connects only through the connection manager: try rping",
            context.name()
        );
        let port =
            flags.ib_port.map_or_else(|| context.default_port(), |n| context.query_port(n))?;
        Ok(Self { context, port })
    }

    /// SRD on EFA, and otherwise RC.
    pub fn reliable(&self) -> QpSpec {
        rdma_verbs::efa::reliable(&self.context)
    }

    /// `spec` on the port and the path. It waits for the peer's receives as long as it takes, since
    /// the commands have a timeout of their own.
    pub fn on_path(&self, spec: QpSpec, path: &Path) -> Result<QpSpec> {
        let spec = spec.port(self.port.port).rnr_retries(7);
        let spec = spec.service_level(path.service_level).traffic_class(path.traffic_class);
        let spec = path.gid_index.into_iter().fold(spec, QpSpec::gid_index);
        let most = self.port.active_mtu;
        ensure!(
            path.mtu.is_none_or(|mtu| mtu <= most),
            "--mtu is above the {} bytes of {}, port {}",
            most.bytes(),
            self.context.name(),
            self.port.port
        );
        Ok(path.mtu.into_iter().fold(spec, QpSpec::mtu))
    }
}

/// How many of `wanted` receives of `size` bytes to post. Each has a buffer of its own, so large
/// ones are fewer: together they take at most 64 MiB, or a quarter of the locked-memory limit.
pub fn affordable_receives(wanted: u32, size: u64) -> u32 {
    let budget = Region::locked_memory_limit().map_or(u64::MAX, |limit| limit / 4).min(64 << 20);
    wanted.min((budget / size.max(64)).max(2) as u32)
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.context.device().is_simulated() { " (simulated)" } else { "" };
        write!(f, "{}{kind}, port {}", self.context.name(), self.port.port)
    }
}
