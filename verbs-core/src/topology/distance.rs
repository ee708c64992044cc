//! How far apart two PCI functions are.

use std::fmt;

/// What data crosses between two PCI functions, in the words of NCCL and `nvidia-smi topo -m`.
///
/// The nearer is the lesser. Up to [`Pxb`](Self::Pxb), traffic can stay below the processor, which
/// is where a NIC reaches a GPU's memory fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Distance {
    /// At most one PCIe switch.
    Pix,
    /// Several PCIe switches, and no host bridge.
    Pxb,
    /// One PCIe host bridge, which is part of a processor.
    Phb,
    /// The interconnect between the host bridges of one NUMA node.
    Node,
    /// The interconnect between NUMA nodes, or between host bridges whose nodes are not known.
    Sys,
    /// sysfs does not say: the device is software, such as Soft-RoCE, or the PCI bus is hidden.
    Unknown,
}

/// `PIX`, `PXB`, `PHB`, `NODE`, `SYS` or `unknown`.
impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pix => "PIX",
            Self::Pxb => "PXB",
            Self::Phb => "PHB",
            Self::Node => "NODE",
            Self::Sys => "SYS",
            Self::Unknown => "unknown",
        })
    }
}
