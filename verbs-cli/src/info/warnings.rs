//! What will make a program fail here, although a device opens.

use std::fmt::Display;

use rdma_verbs::{Context, GidEntry, LinkLayer, PkeyEntry, PortAttr, PortState};

use super::section::Value;

/// Programs that move data register more than this. Distributions' defaults are 64 KiB and 8 MiB.
const ENOUGH_LOCKED_MEMORY: u64 = 1 << 30;

#[derive(Default)]
pub struct Warnings(Vec<String>);

impl Warnings {
    /// Adds `text`, unless it is there. One bad variable spoils a default of every port.
    pub fn add(&mut self, text: impl Display) {
        let text = text.to_string();
        if !self.0.contains(&text) {
            self.0.push(text);
        }
    }

    pub fn check_locked_memory(&mut self, limit: Option<u64>) {
        if let Some(limit) = limit.filter(|&limit| limit < ENOUGH_LOCKED_MEMORY) {
            self.add(format_args!(
                "the locked-memory limit is only {} KiB, for all queues and registered memory; \
                 raise it with `ulimit -l`, LimitMEMLOCK= or --ulimit memlock=-1",
                limit >> 10
            ));
        }
    }

    /// `usable` are the port's GIDs that this process can use.
    pub fn check_port(
        &mut self,
        context: &Context,
        port: &PortAttr,
        usable: &[GidEntry],
        pkeys: &[PkeyEntry],
    ) {
        let is_roce = port.link_layer == LinkLayer::ETHERNET && !context.device().is_iwarp();
        let trouble = if port.state != PortState::ACTIVE {
            &format!("is {}", port.state)
        } else if is_roce && usable.is_empty() {
            "has no address in this network namespace; give the namespace an interface on it"
        } else if is_roce && usable.iter().all(|entry| entry.gid.is_link_local()) {
            "has no address in this network namespace but link-local ones, which no router \
             forwards; give its interface an IP address, and bring it up"
        } else if !pkeys.is_empty() && !pkeys.iter().any(|entry| entry.is_full_member()) {
            "has only limited memberships, so it reaches only full members, and not even itself; \
             have the subnet manager make it a full member"
        } else {
            return;
        };
        self.add(format_args!("{}: port {} {trouble}", context.name(), port.port));
    }
}

impl From<Warnings> for Value {
    fn from(warnings: Warnings) -> Self {
        Self::Lines(warnings.0)
    }
}
