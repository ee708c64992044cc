//! How fast a port is.

use std::fmt;

use super::Context;
use crate::error::{ErrorKind, Result};

/// The bandwidth of a port, in one direction. It prints as in `400 Gb/s`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortSpeed {
    mbps: u64,
}

impl PortSpeed {
    /// A speed of so many megabits a second.
    pub const fn from_mbps(mbps: u64) -> Self {
        Self { mbps }
    }

    /// The speed in megabits a second.
    pub const fn mbps(self) -> u64 {
        self.mbps
    }

    /// The speed in bytes a second, headers included.
    pub const fn bytes_per_second(self) -> u64 {
        self.mbps.saturating_mul(1_000_000 / 8)
    }
}

impl fmt::Display for PortSpeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} Gb/s", self.mbps as f64 / 1e3))
    }
}

impl Context {
    /// The bandwidth that a port has now, which is 0 if it is not known.
    ///
    /// From rdma-core 62 a recent kernel can tell the effective speed, such as that of a bond's working
    /// links, and [`DeviceSpeedChanged`](crate::AsyncEvent::DeviceSpeedChanged) announces a change.
    /// Elsewhere this is the [nominal rate](crate::PortAttr::rate_mbps): the number of lanes times
    /// their speed.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { ctx, .. } = rig("mlx5");
    /// assert_eq!(ctx.query_port_speed(1)?.to_string(), "400 Gb/s");
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the device has no such port, and `DeviceGone` if it has failed.
    #[doc(alias = "ibv_query_port_speed")]
    pub fn query_port_speed(&self, port: u8) -> Result<PortSpeed> {
        self.require_port(port)?;
        let mut hundreds = 0;
        let asked = self.verbs().ibv_query_port_speed.get().and_then(|query| {
            // SAFETY: the context is live, and `hundreds` is a local.
            self.status("ibv_query_port_speed", || unsafe {
                query(self.raw(), port.into(), &mut hundreds)
            })
        });
        Ok(PortSpeed::from_mbps(match asked {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.query_port(port)?.rate_mbps.into()
            }
            asked => asked.map(|()| hundreds.saturating_mul(100))?,
        }))
    }
}
