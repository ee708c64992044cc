//! The machine's GPUs and other accelerators.

use std::path::Path;

use super::PciAddress;
use super::place::{self, attribute};
use crate::error::Result;

/// A GPU or another accelerator, from [`accelerators`](super::accelerators).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Accelerator {
    /// Its PCI function.
    pub address: PciAddress,
    /// The PCI vendor, such as `0x10de` for NVIDIA.
    pub vendor_id: u16,
    /// The vendor's number for the model.
    pub device_id: u16,
    /// The kernel driver that is bound to it, such as `nvidia` or `amdgpu`.
    pub driver: Option<String>,
    /// The NUMA node that it is attached to, if the kernel knows.
    pub numa_node: Option<u32>,
}

/// `class` is the base class and the subclass.
fn is_accelerator(class: u32, vendor: u16) -> bool {
    const DISPLAY: u32 = 0x03;
    const CONTROLLER_3D: u32 = 0x0302;
    const PROCESSING_ACCELERATOR: u32 = 0x1200;
    /// NVIDIA, AMD and Intel. The displays of others are a server's console or a hypervisor's.
    const GPU_VENDORS: [u16; 3] = [0x10de, 0x1002, 0x8086];
    matches!(class, CONTROLLER_3D | PROCESSING_ACCELERATOR)
        || (class >> 8 == DISPLAY && GPU_VENDORS.contains(&vendor))
}

/// The accelerators of the sysfs at `root`.
pub(super) fn list(root: &Path) -> Result<Vec<Accelerator>> {
    let mut found = Vec::new();
    for (address, directory) in place::functions(root)? {
        let number = |name| -> Result<u32> {
            let parse = |text: String| u32::from_str_radix(text.strip_prefix("0x")?, 16).ok();
            Ok(attribute(&directory, name)?.and_then(parse).unwrap_or(0))
        };
        let vendor_id = number("vendor")? as u16;
        if is_accelerator(number("class")? >> 8, vendor_id) {
            let driver = directory.join("driver").read_link().ok();
            found.push(Accelerator {
                address,
                vendor_id,
                device_id: number("device")? as u16,
                driver: driver.and_then(|path| Some(path.file_name()?.to_str()?.to_owned())),
                numa_node: place::numa_node(&directory)?,
            });
        }
    }
    Ok(found)
}
