//! The device that `pingpong` and `bench` run on.

use std::fmt;
use std::net::{SocketAddr, TcpStream};

use anyhow::{Result, ensure};
use rdma_verbs::hbl::HblContext;
use rdma_verbs::prelude::*;
use rdma_verbs::{Device, LinkLayer, Mtu, PortAttr, PortState, QpSpec, defaults};

use crate::flags;

/// A device that can move data, and the port to use.
#[derive(Clone)]
pub struct Nic {
    pub context: Context,
    pub port: PortAttr,
    flags: flags::Device,
    /// This end's address on the TCP connection to the peer.
    local: Option<SocketAddr>,
}

/// What a command's own flags say about the way to the peer.
#[derive(Clone, Copy)]
pub struct Path {
    pub gid_index: Option<u8>,
    pub mtu: Option<Mtu>,
    pub service_level: Option<u8>,
}

impl Nic {
    pub fn open(flags: &flags::Device) -> Result<Self> {
        let context = flags.ib_dev.as_deref().map_or_else(Context::open_first, Context::open)?;
        let port =
            flags.ib_port.map_or_else(|| context.default_port(), |n| context.query_port(n))?;
        let mut nic = Self { context, port, flags: flags.clone(), local: None };
        if flags.gid.is_some() || flags.pkey.is_some() {
            nic = nic.or_another(Self::has_what_the_flags_name);
        }
        ensure!(
            !nic.context.device().is_iwarp(),
            "{} speaks iWARP, which connects only through the connection manager: try rping",
            nic.context.name()
        );
        Ok(nic)
    }

    /// On RoCE, the address that reaches the peer over `stream` is the best guess at the GID that
    /// does. This prefers that GID, and the port that has it.
    pub fn towards(&self, stream: &TcpStream, path: &Path) -> Result<Self> {
        let local = stream.local_addr()?;
        if self.port.link_layer != LinkLayer::ETHERNET || local.ip().to_canonical().is_loopback() {
            return Ok(self.clone());
        }
        let nic = Self { local: Some(local), ..self.clone() };
        if path.gid_index.is_some() || self.flags.gid.is_some() {
            return Ok(nic);
        }
        Ok(nic.or_another(|Self { context, port, .. }| {
            let usable = context.usable_gids(port.port).unwrap_or_default();
            // A port outside the operator's subnets has no default.
            usable.iter().any(|entry| entry.has_address(local))
                && context.default_gid(port.port).is_ok()
        }))
    }

    fn has_what_the_flags_name(&self) -> bool {
        let (context, port) = (&self.context, self.port.port);
        let has_gid = |selector| -> rdma_verbs::Result<bool> {
            Ok(context.usable_gids(port)?.contains(&context.find_gid(port, selector)?))
        };
        self.flags.gid.as_ref().is_none_or(|selector| has_gid(selector).unwrap_or(false))
            && self.flags.pkey.is_none_or(|pkey| context.find_pkey(port, pkey).is_ok())
    }

    /// This port if it `suits`. Otherwise the first active one that does, as far as the flags and
    /// the environment leave the choice open.
    fn or_another(self, suits: impl Fn(&Self) -> bool) -> Self {
        if suits(&self) {
            return self;
        }
        let variable = defaults::variables().into_iter().find(|set| set.name == "VERBS_DEVICE");
        let with_port = format!("{}:{}", self.context.name(), self.port.port);
        let contexts = if self.flags.ib_dev.is_some() || variable.is_some() {
            vec![self.context.clone()]
        } else {
            let devices = Device::list().unwrap_or_default().into_iter();
            let devices = devices.filter(|it| !it.is_iwarp() && !HblContext::is_supported(it));
            devices.filter_map(|device| device.open().ok()).collect()
        };
        let keeps_number = self.flags.ib_port.is_some()
            || variable.is_some_and(|set| set.value.is_ok_and(|value| value == with_port));
        let mut others = contexts.iter().flat_map(|context| {
            let ports = context.ports().filter_map(|number| context.query_port(number).ok());
            ports
                .filter(|port| port.state == PortState::ACTIVE)
                .filter(|port| !keeps_number || port.port == self.port.port)
                .map(|port| Self { context: context.clone(), port, ..self.clone() })
        });
        others.find(suits).unwrap_or_else(|| self.clone())
    }

    pub fn counters(&self) -> rdma_verbs::Result<rdma_verbs::PortCounters> {
        self.context.port_counters(self.port.port)
    }

    /// SRD on EFA, and otherwise RC.
    pub fn reliable(&self) -> QpSpec {
        rdma_verbs::efa::reliable(&self.context)
    }

    /// `spec` on the port and the path. It waits for the peer's receives as long as it takes, since
    /// the commands have a timeout of their own.
    pub fn on_path(&self, spec: QpSpec, path: &Path) -> Result<QpSpec> {
        let spec = spec.port(self.port.port).wait_for_receives();
        let spec = path.service_level.into_iter().fold(spec, QpSpec::service_level);
        let spec = self.flags.tclass.into_iter().fold(spec, QpSpec::traffic_class);
        let spec = self.flags.pkey.into_iter().fold(spec, QpSpec::pkey);
        let spec = self.flags.gid.iter().cloned().fold(spec, QpSpec::gid);
        let spec = self.local.into_iter().fold(spec, QpSpec::gid_hint);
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
