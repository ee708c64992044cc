//! The public interface: making devices, stepping them, and injecting faults.

pub(crate) mod builder;
pub(crate) mod device;
pub(crate) mod error;
pub(crate) mod fabric;
pub(crate) mod model;
mod outages;
pub(crate) mod pci;
pub(crate) mod process;
pub(crate) mod values;
