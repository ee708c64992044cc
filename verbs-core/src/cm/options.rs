//! The options of a listener or a connector.

use std::ffi::c_int;
use std::time::Duration;

use super::id::Id;
use super::sys;
use crate::defaults::environment;
use crate::error::{Error, ErrorKind, Result};
use crate::qp::timeout_code;

/// Options for [`Listener::bind_with`](super::Listener::bind_with) and
/// [`Connector::resolve_with`](super::Connector::resolve_with). A listener's apply to every
/// connection that it accepts.
#[doc(alias = "rdma_set_option")]
#[derive(Clone, Debug)]
#[must_use]
pub struct CmOptions {
    pub(super) type_of_service: Option<u8>,
    pub(super) ack_timeout: Option<Duration>,
    reuse_address: bool,
    backlog: u32,
}

impl CmOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self { type_of_service: None, ack_timeout: None, reuse_address: false, backlog: 1024 }
    }

    /// On RoCE v2 and iWARP, the DSCP value times four. On InfiniBand, the QoS class by which the
    /// subnet manager chooses a connector's service level. The default is `VERBS_TRAFFIC_CLASS`.
    ///
    /// A spec's `traffic_class` comes before it, but marks only its own queue pair's packets. A
    /// connector's type of service also marks the manager's messages, and the packets of a server
    /// that has chosen none. Linux derives a VLAN's priority from it too.
    #[doc(alias = "RDMA_OPTION_ID_TOS", alias = "tos")]
    pub fn type_of_service(self, type_of_service: u8) -> Self {
        Self { type_of_service: Some(type_of_service), ..self }
    }

    /// Replaces the [`ack_timeout`](crate::Rc::ack_timeout) of this side's queue pairs. On RoCE a
    /// connector's request carries it, for a server that takes its timeout from there.
    #[doc(alias = "RDMA_OPTION_ID_ACK_TIMEOUT")]
    pub fn ack_timeout(self, ack_timeout: Duration) -> Self {
        Self { ack_timeout: Some(ack_timeout), ..self }
    }

    /// Lets connectors that all have this option share a local address and port. A listener never
    /// shares its own. The default is false.
    #[doc(alias = "RDMA_OPTION_ID_REUSEADDR")]
    pub fn reuse_address(self, reuse_address: bool) -> Self {
        Self { reuse_address, ..self }
    }

    /// How many requests may wait for a listener to take them, from 1. The default is 1024, and the
    /// kernel lowers it to `net.rdma_ucm.max_backlog`. A connector ignores it.
    pub fn backlog(self, backlog: u32) -> Self {
        Self { backlog, ..self }
    }

    pub(super) fn checked_backlog(&self) -> Result<c_int> {
        match self.backlog {
            0 => Err(Error::new(ErrorKind::InvalidInput, "the backlog must be at least 1")),
            backlog => Ok(backlog.try_into().unwrap_or(c_int::MAX)),
        }
    }

    /// A new id with these options. The kernel reads them as it binds and as it resolves the route.
    pub(super) fn new_id(&self) -> Result<Id> {
        let class = match self.type_of_service {
            None => environment::traffic_class()?,
            chosen => chosen,
        };
        let mut id = Id::new(self.clone())?;
        if let Some(class) = class {
            id.set_option(sys::RDMA_OPTION_ID_TOS, class)?;
        }
        // The code 0 is for ever, of which the kernel cannot take half as a packet's life time.
        if let Some(code @ 1..) = self.ack_timeout.map(timeout_code) {
            id.set_option(sys::RDMA_OPTION_ID_ACK_TIMEOUT, code)?;
        }
        if self.reuse_address {
            id.set_option(sys::RDMA_OPTION_ID_REUSEADDR, c_int::from(true))?;
        }
        Ok(id)
    }
}

impl Default for CmOptions {
    fn default() -> Self {
        Self::new()
    }
}
