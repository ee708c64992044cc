//! The faults that a test has asked for.

use std::time::Duration;

use crate::fabric::PORTS_PER_NODE;
use crate::sys::{Errno, Reply};
use crate::{FailedCommand, Status};

#[derive(Default)]
pub(crate) struct Faults {
    pub commands: u64,
    pub command: Option<CommandFault>,
    pub failed_command: Option<FailedCommand>,
    /// How many requests to go, and the status of the last of them.
    pub request: Option<(u64, Status)>,
    pub hold_completions: bool,
    pub late_flush: Duration,
    pub unchecked_small_receives: bool,
    pub strict: bool,
    pub paused: bool,
    pub isolated: bool,
    pub lost_nodes: Vec<u16>,
    pub lost_qps: Vec<u32>,
    pub link_local_unreachable: bool,
    pub lose_connect: bool,
    pub outages: Outages,
}

/// The faults that strike after a number of requests. They fall due in the middle of a round, and
/// are carried out after it. Meanwhile the ports that they will take carry nothing.
#[derive(Default)]
pub(crate) struct Outages {
    pub port_down_after: Option<u64>,
    pub remove_after: Option<u64>,
    pub carried: u64,
    /// The number and the address of a port that is about to go down.
    pub due_port: Option<(u8, u16)>,
    pub removal_is_due: bool,
}

impl Outages {
    pub fn is_due(&self) -> bool {
        self.removal_is_due || self.due_port.is_some()
    }

    /// Counts a request that has passed through the port with this number and address.
    pub fn count(&mut self, port: u8, address: u16) {
        self.carried += 1;
        if self.port_down_after == Some(self.carried) {
            self.due_port = Some((port, address));
        }
        self.removal_is_due |= self.remove_after == Some(self.carried);
    }

    /// Whether the port at `address` is about to go down or to vanish.
    pub fn cuts(&self, address: u16) -> bool {
        self.removal_is_due || self.due_port.is_some_and(|(_, due)| due == address)
    }
}

pub(crate) struct CommandFault {
    pub remaining: u64,
    /// Counts only commands of this name.
    pub name: Option<String>,
    pub errno: Errno,
}

impl Faults {
    /// Counts a command, and fails it if its turn has come.
    pub fn command(&mut self, name: &'static str) -> Reply {
        self.vendor_command(name, name)
    }

    /// As [`command`](Self::command), for one that may share its `name` with others.
    pub fn vendor_command(&mut self, name: &'static str, own_name: &'static str) -> Reply {
        self.commands += 1;
        let counted = |fault: &&mut CommandFault| {
            fault.name.as_ref().is_none_or(|only| only == name || only == own_name)
        };
        let Some(fault) = self.command.as_mut().filter(counted) else { return Ok(()) };
        fault.remaining -= 1;
        if fault.remaining > 0 {
            return Ok(());
        }
        let errno = fault.errno;
        let name = if fault.name.as_deref() == Some(own_name) { own_name } else { name };
        self.command = None;
        self.failed_command = Some(FailedCommand { name, own_name, errno });
        Err(errno)
    }

    /// Counts a send request, and gives its status if its turn has come.
    pub fn request(&mut self) -> Option<Status> {
        self.request.as_mut()?.0 -= 1;
        self.request.take_if(|(remaining, _)| *remaining == 0).map(|(_, status)| status)
    }

    /// Whether a local QP and the port at `address` are cut off from each other.
    pub fn separates(&self, qp: u32, address: u16) -> bool {
        self.isolated
            || self.lost_qps.contains(&qp)
            || self.lost_nodes.contains(&(address / PORTS_PER_NODE))
    }
}
