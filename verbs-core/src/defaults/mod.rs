//! The device, port, GID and P_Key that a program gets when it chooses none, and the reasons.
//!
//! Each is chosen from the tables as they are at that moment, as one that can carry traffic from
//! the calling thread's network namespace. An operator can steer the choice with `VERBS_DEVICE`,
//! `VERBS_GID_SUBNET`, `VERBS_TRAFFIC_CLASS`, `VERBS_SERVICE_LEVEL` and `VERBS_PKEY`, which the manual's
//! page on addresses describes. The program's own choice wins.
//!
//! ```
//! # verbs_doctest::plug("mlx5");
//! let device = rdma_verbs::defaults::device()?;
//! println!("using {}, since {}", device.value.name(), device.reason);
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

mod device;
pub(crate) mod environment;
mod gid;
mod namespace;
mod port;

pub(crate) use environment::Inherited;
#[doc(hidden)] // For the `verbs` command.
pub use environment::{Variable, variables};
pub(crate) use gid::{GidTable, Wanted};
pub(crate) use port::{choose_pkey, settle};

use crate::device::{Context, Device, GidEntry, PkeyEntry, PortAttr, no_devices};
use crate::error::Result;

/// For the provider crates, through `provider`.
pub(crate) mod for_providers {
    pub use super::device::{choose_device, operators_device};
}

/// A default, and why it is the one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chosen<T> {
    /// What was chosen.
    pub value: T,
    /// A clause for people to read, such as "it is the only active port". Its words may change.
    pub reason: String,
}

impl<T> Chosen<T> {
    fn new(value: T, reason: impl Into<String>) -> Self {
        Self { value, reason: reason.into() }
    }
}

/// Opens the device of [`Context::open_first`].
///
/// # Errors
/// Those of [`Context::open_first`].
pub fn device() -> Result<Chosen<Context>> {
    device::choose_device(&Device::list()?, |_| true, Device::open)?.ok_or_else(no_devices)
}

/// The port of [`Context::default_port`].
///
/// # Errors
/// Those of [`Context::default_port`].
pub fn port(context: &Context) -> Result<Chosen<PortAttr>> {
    port::choose_port(context, &port::unchosen())
}

/// The GID of [`Context::default_gid`].
///
/// # Errors
/// Those of [`Context::default_gid`].
pub fn gid(context: &Context, port: u8) -> Result<Chosen<GidEntry>> {
    let port = context.query_port(port)?;
    let inherited = Inherited { gid_subnet: environment::gid_subnet()?, ..Inherited::default() };
    GidTable::read(context, &port)?.explain(Wanted::new(None, &inherited.on(context, &port)))
}

/// The P_Key that queue pairs on `port` use unless told otherwise: that of `VERBS_PKEY`, or else
/// the first full membership, or else the first limited one.
///
/// # Errors
/// `Unreachable` if the port has no P_Key, or not that of `VERBS_PKEY`. `InvalidInput` if the device has
/// no such port, or the variable is malformed.
pub fn pkey(context: &Context, port: u8) -> Result<Chosen<PkeyEntry>> {
    let port = context.query_port(port)?;
    let inherited = Inherited { pkey: environment::pkey()?, ..Inherited::default() };
    choose_pkey(context, &port, None, &inherited.on(context, &port))
}
