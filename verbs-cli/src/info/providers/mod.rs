//! What only a vendor's library can tell, one file a provider.

mod efa;
mod hbl;
mod mlx5;

use rdma_verbs::{Context, Device, Result};

use super::section::Section;

pub const PROVIDERS: &[&dyn Provider] = &[&mlx5::Mlx5, &efa::Efa, &hbl::Hbl];

pub trait Provider {
    /// The key of its section in a device's report.
    fn key(&self) -> &'static str;

    /// Whether `device` is this provider's.
    fn drives(&self, device: &Device) -> bool;

    /// Opens the device with the vendor's library, and describes what that adds. After a failure
    /// the section holds the error, and the device is opened plainly.
    fn open(&self, device: &Device) -> Result<(Context, Section)>;

    /// Devices that the vendor's library lists by itself. They replace any of the same names.
    fn own_devices(&self) -> Vec<Device> {
        Vec::new()
    }
}
