//! The kinds of NIC, and of link.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A kind of NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
    /// NVIDIA ConnectX, under libmlx5. Its profiles are `connectx-7` (the default); `connectx-8`,
    /// whose lanes are twice as fast; `connectx-4`,
    /// which neither pads nor compresses 128-byte CQEs; `connect-ib`, which compresses none; and
    /// `no-blueflame`, a ConnectX-7 in a machine without write combining.
    Mlx5,
    /// AWS EFA, under libefa. Its profiles are `newest` (the default), and for ever older devices
    /// `no-counters`, `no-write` and `no-rdma`.
    Efa,
    /// Intel Gaudi's control path, under Habana's public libhbl. Its profiles are `gaudi2` (the
    /// default), and `minimal`, without mappable registers or congestion control.
    Hbl,
}

const MODELS: &[(Model, &str)] = &[(Model::Mlx5, "mlx5"), (Model::Efa, "efa"), (Model::Hbl, "hbl")];

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(MODELS.iter().find(|(model, _)| model == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Model {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        MODELS.iter().find(|(_, name)| *name == text).map(|(model, _)| *model).ok_or_else(|| {
            let names = MODELS.iter().map(|(_, name)| *name).collect::<Vec<_>>().join(", ");
            Error::Options(format!("there is no simulated device `{text}`; there are: {names}"))
        })
    }
}

/// The link layer of an mlx5 device's ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// LIDs, and one GID.
    #[default]
    InfiniBand,
    /// Ethernet, with four GIDs: link-local v1 and v2, then IPv4 v1 and v2.
    Roce,
}
