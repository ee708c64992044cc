//! Refusing options that describe no device.

use std::time::Duration;

use super::{Builder, CM_TIMEOUT};
use crate::fabric::PORTS_PER_NODE;
use crate::{Error, Link, Model};

impl Builder {
    pub(super) fn check(&self) -> Result<(), Error> {
        let Self { ports, mtu, .. } = *self;
        if !(1..=PORTS_PER_NODE).contains(&ports.into()) {
            return Err(Error::Options(format!(
                "a device has 1 to {PORTS_PER_NODE} ports, not {ports}"
            )));
        }
        if !(mtu.is_power_of_two() && (256..=4096).contains(&mtu)) {
            return Err(Error::Options(format!(
                "the MTU is 256, 512, 1024, 2048 or 4096, not {mtu}"
            )));
        }
        if self.model != Model::Mlx5 && self.link != Link::default() {
            return Err(Error::Options("link is an option of mlx5 alone".into()));
        }
        if self.model != Model::Mlx5 && self.odp {
            return Err(Error::Options("odp is an option of mlx5 alone".into()));
        }
        if self.model != Model::Mlx5 && self.unchecked_small_receives {
            return Err(Error::Options("small-receives is an option of mlx5 alone".into()));
        }
        if self.model != Model::Mlx5 && self.interface.is_some() {
            return Err(Error::Options("interface is an option of mlx5 alone".into()));
        }
        if self.model != Model::Mlx5 && (self.devx || self.ece != 0 || self.port_speed.is_some()) {
            return Err(Error::Options(
                "devx, ece and port-speed are options of mlx5 alone".into(),
            ));
        }
        if let Some(mbps) = self.port_speed.filter(|mbps| !mbps.is_multiple_of(100)) {
            return Err(Error::Options(format!(
                "port-speed is a multiple of 100 Mb/s, not {mbps}"
            )));
        }
        if self.lag_ports.is_some() && (self.link, ports) != (Link::Roce, 1) {
            return Err(Error::Options("lag is an option of mlx5 with one RoCE port alone".into()));
        }
        if let Some(count) = self.lag_ports.filter(|count| !(2..=4).contains(count)) {
            return Err(Error::Options(format!("a bond has 2 to 4 ports, not {count}")));
        }
        self.interface.iter().try_for_each(|name| check_name("interface", name, 15))?;
        if self.pkeys.is_some() && (self.model, self.link) != (Model::Mlx5, Link::InfiniBand) {
            return Err(Error::Options("pkeys is an option of mlx5 on InfiniBand alone".into()));
        }
        if let Some(count) = self.pkeys.as_ref().map(Vec::len).filter(|n| !(1..=128).contains(n)) {
            return Err(Error::Options(format!("a port has 1 to 128 P_Keys, not {count}")));
        }
        self.pci_path()?;
        if self.model != Model::Mlx5 && self.cm_timeout != CM_TIMEOUT {
            return Err(Error::Options("cm-timeout is an option of mlx5 alone".into()));
        }
        if self.cm_timeout > Duration::from_secs(3600) {
            return Err(Error::Options("cm-timeout must be at most an hour".into()));
        }
        if self.late_flush > Duration::from_secs(60) {
            return Err(Error::Options("late-flush must be at most a minute".into()));
        }
        if self.model != Model::Efa && (self.counter_max.is_some() || self.max_rdma_size.is_some())
        {
            return Err(Error::Options("counter-max and max-rdma are options of efa alone".into()));
        }
        if self.model != Model::Efa && self.trap_doorbells {
            return Err(Error::Options("doorbells is an option of efa alone".into()));
        }
        if self.counter_max == Some(0) || self.max_rdma_size == Some(0) {
            return Err(Error::Options("counter-max and max-rdma must be at least 1".into()));
        }
        let outages = [self.port_down_after, self.remove_after];
        if outages.contains(&Some(0)) {
            return Err(Error::Options(
                "port-down-after and remove-after must be at least 1".into(),
            ));
        }
        if self.model == Model::Hbl && outages != [None; 2] {
            return Err(Error::Options(
                "port-down-after and remove-after count requests, and hbl carries none".into(),
            ));
        }
        match crate::devices::create(self)?.1.ports {
            Some(fixed) if ports != 1 => Err(Error::Options(format!(
                "the ports of {} cannot be chosen; it has {fixed}",
                self.model
            ))),
            _ => Ok(()),
        }
    }
}

/// Refuses a name that could not be that of a file in sysfs.
pub(crate) fn check_name(what: &str, name: &str, most: usize) -> Result<(), Error> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=most).contains(&name.len()) && name.chars().all(is_plain) && !name.starts_with('.') {
        return Ok(());
    }
    Err(Error::Options(format!(
        "the {what} name {name:?} must be 1 to {most} letters, digits, `_`, `-` or inner dots"
    )))
}
