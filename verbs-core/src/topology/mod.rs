//! Which NICs are near a GPU, or near any other PCI function.
//!
//! ```
//! # let switch = "10-01.0/11-00.0";
//! # verbs_doctest::plug(&format!("mlx5:pci=90-01.0/91-00.0:numa=1,mlx5:pci={switch}/12-01.0/14-00.0,\
//! #     mlx5:pci=10-02.0/20-00.0,gpu:pci={switch}/12-00.0/13-00.0"));
//! use rdma_verbs::topology::{self, Distance};
//!
//! let gpu = "00000000:13:00.0".parse()?; // from cudaDeviceGetPCIBusId, or topology::accelerators
//! let nics = topology::by_distance(gpu)?;
//! for (device, distance) in nics.iter().take(2) {
//!     let ctx = device.open()?;
//!     println!("{} is {distance} from {gpu}", ctx.name());
//! }
//! assert_eq!((nics[0].1, nics[1].1), (Distance::Pix, Distance::Phb));
//! # Ok::<(), rdma_verbs::Error>(())
//! ```
//!
//! Each call reads the sysfs that libibverbs lists its devices from, and opens no device. So it knows
//! nothing of ports that are down, and in a virtual machine it knows what the hypervisor shows.

mod accelerator;
mod address;
mod distance;
mod place;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use accelerator::Accelerator;
pub use address::PciAddress;
pub use distance::Distance;

use crate::device::Device;
use crate::error::Result;
use place::Place;

/// Every device with its distance from `address`, the nearest first.
///
/// Among equal distances, a path through fewer switches comes first. Then each card's first device
/// comes before any card's second, since the ports of a card share its PCIe link. Otherwise the order is
/// that of [`Device::list`].
///
/// # Errors
/// Those of [`Device::list`] and [`Device::distance_to`].
pub fn by_distance(address: PciAddress) -> Result<Vec<(Device, Distance)>> {
    let (mut ranked, mut earlier) = (Vec::new(), Vec::<Place>::new());
    for device in Device::list()? {
        let place = device.place()?;
        let way = way_between(place.as_ref(), Place::find(device.sysfs_root(), address)?.as_ref())?;
        let on_card =
            |it: &Place| earlier.iter().filter(|other| other.shares_card_with(it)).count();
        ranked.push(((way, place.as_ref().map_or(0, on_card)), device));
        earlier.extend(place);
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    Ok(ranked.into_iter().map(|(((distance, _), _), device)| (device, distance)).collect())
}

/// The devices at the least distance from `address`, in the order of [`by_distance`]. The list is
/// never empty: where no distance is known, it has every device.
///
/// Several GPUs may have the same nearest devices, and in a virtual machine all often do. Spread them:
///
/// ```
/// # verbs_doctest::plug("mlx5:pci=10-01.0,mlx5:pci=10-02.0,gpu:pci=10-03.0,gpu:pci=10-04.0");
/// use rdma_verbs::topology;
///
/// for (index, gpu) in topology::accelerators()?.iter().enumerate() {
///     let nics = topology::nearest(gpu.address)?;
///     println!("{} takes {}", gpu.address, nics[index % nics.len()].name());
///     # assert_eq!(nics.len(), 2);
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
///
/// # Errors
/// Those of [`by_distance`].
pub fn nearest(address: PciAddress) -> Result<Vec<Device>> {
    let all = by_distance(address)?;
    let least = all.first().map(|(_, distance)| *distance);
    let nearest = all.into_iter().take_while(|(_, distance)| Some(*distance) == least);
    Ok(nearest.map(|(device, _)| device).collect())
}

/// The machine's accelerators, in the order of their addresses, which need not be CUDA's.
///
/// They are the PCI functions whose class is a 3D controller or a processing accelerator, and the
/// display controllers of NVIDIA, AMD and Intel. In a container that includes those which it may not use.
///
/// # Errors
/// `DescriptorLimit`, or the kind of another errno, if sysfs cannot be read. A sysfs that hides the
/// PCI bus has no accelerators, which is no error.
pub fn accelerators() -> Result<Vec<Accelerator>> {
    let devices = Device::list().unwrap_or_default();
    accelerator::list(devices.first().map_or(Path::new("/sys"), Device::sysfs_root))
}

fn way_between(a: Option<&Place>, b: Option<&Place>) -> Result<(Distance, usize)> {
    a.zip(b).map_or(Ok((Distance::Unknown, 0)), |(a, b)| a.distance_to(b))
}

/// The device's place in the machine. [`topology`](crate::topology) compares all devices.
impl Device {
    /// The PCI function that the device is on. Software devices have none.
    ///
    /// Unlike [`pci_address`](Self::pci_address) it is parsed, and a subfunction has its parent's.
    pub fn pci_function(&self) -> Option<PciAddress> {
        Some(self.place().ok()??.address)
    }

    /// How far the device is from the PCI function at `address`, such as a GPU or an NVMe drive.
    ///
    /// # Errors
    /// `NoDevice` if sysfs shows PCI functions and none has that address. `DescriptorLimit`, or the
    /// kind of another errno, if sysfs cannot be read.
    pub fn distance_to(&self, address: PciAddress) -> Result<Distance> {
        let other = Place::find(self.sysfs_root(), address)?;
        Ok(way_between(self.place()?.as_ref(), other.as_ref())?.0)
    }

    /// It goes by the device's node, which keeps its name when the device is renamed.
    fn place(&self) -> Result<Option<Place>> {
        Place::of(&self.node_sysfs_path().join("device"))
    }

    /// What is above `class/infiniband/NAME`.
    fn sysfs_root(&self) -> &Path {
        self.sysfs_path().ancestors().nth(3).unwrap_or(Path::new("/sys"))
    }
}
