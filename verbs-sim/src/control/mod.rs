//! The public interface: making devices, stepping them, and injecting faults.

pub(crate) mod builder;
pub(crate) mod device;
pub(crate) mod error;
mod outages;
pub(crate) mod pci;
pub(crate) mod process;
pub(crate) mod values;
