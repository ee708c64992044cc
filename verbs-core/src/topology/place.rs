//! Where a function is in the PCI hierarchy, as sysfs shows it.
//!
//! A function's directory is inside those of its bridges, which are inside that of their host
//! bridge: `devices/pci0000:10/0000:10:01.0/0000:11:00.0`. Below the root port, each switch is two
//! bridges: its upstream port, and one of its downstream ports.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{Distance, PciAddress};
use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// The links to all functions, from the root of sysfs.
const FUNCTIONS: &str = "bus/pci/devices";

/// `None` for a file that is absent or hidden from this process.
fn if_shown<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => {
            Ok(None)
        }
        Err(error) => Err(Error::from_io("open", &error).because(path.display())),
    }
}

/// The contents of a file of sysfs, if it shows.
pub(super) fn attribute(directory: &Path, name: &str) -> Result<Option<String>> {
    let path = directory.join(name);
    Ok(if_shown(&path, fs::read_to_string(&path))?.map(|text| text.trim().to_owned()))
}

/// The kernel writes -1 where the firmware names no node.
pub(super) fn numa_node(function: &Path) -> Result<Option<u32>> {
    Ok(attribute(function, "numa_node")?.and_then(|node| node.parse().ok()))
}

/// The functions that the sysfs at `root` shows, in the order of their addresses.
pub(super) fn functions(root: &Path) -> Result<Vec<(PciAddress, PathBuf)>> {
    let directory = root.join(FUNCTIONS);
    let entries = if_shown(&directory, fs::read_dir(&directory))?.into_iter().flatten().flatten();
    let parse =
        |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()));
    let mut functions: Vec<_> = entries.filter_map(parse).collect();
    functions.sort();
    Ok(functions)
}

#[derive(Debug)]
pub(super) struct Place {
    pub address: PciAddress,
    /// The name of its directory, such as `pci0000:10`.
    host_bridge: String,
    /// From the root port down.
    bridges: Vec<PciAddress>,
    directory: PathBuf,
}

impl Place {
    /// The function at `address` in the sysfs at `root`. `None` if that hides the PCI bus.
    pub fn find(root: &Path, address: PciAddress) -> Result<Option<Self>> {
        let link = root.join(FUNCTIONS).join(address.to_string());
        if link.is_symlink() || link.exists() || functions(root)?.is_empty() {
            return Self::of(&link);
        }
        let cause = format!("no PCI function has the address {address}");
        Err(Error::new(ErrorKind::NoDevice, cause).with_remedy("`lspci -D` lists them"))
    }

    /// The function that `link` leads to, or into, as an mlx5 subfunction's does. `None` if it leads
    /// to none.
    pub fn of(link: &Path) -> Result<Option<Self>> {
        let Some(path) = if_shown(link, link.canonicalize())? else { return Ok(None) };
        let name = |directory: &Path| Some(directory.file_name()?.to_str()?.to_owned());
        let address = |directory: &Path| name(directory)?.parse::<PciAddress>().ok();
        let place = || {
            let directory = path.ancestors().find(|directory| address(directory).is_some())?;
            let mut bridges: Vec<_> = directory.ancestors().skip(1).map_while(address).collect();
            bridges.reverse();
            let host_bridge = name(directory.ancestors().nth(bridges.len() + 1)?)?;
            let host_bridge = Some(host_bridge).filter(|name| name.starts_with("pci"))?;
            let (address, directory) = (address(directory)?, directory.to_owned());
            Some(Self { address, host_bridge, bridges, directory })
        };
        Ok(place())
    }

    /// The distance, and for [`Distance::Pxb`] the number of bridges on the way, which is 0 otherwise.
    pub fn distance_to(&self, other: &Self) -> Result<(Distance, usize)> {
        let shared = self.bridges.iter().zip(&other.bridges).take_while(|(a, b)| a == b).count();
        if shared > 0 || self.address == other.address {
            let (up, down) = (self.bridges.len() - shared, other.bridges.len() - shared);
            let is_one_switch = up <= 1 && down <= 1;
            return Ok(if is_one_switch { (Distance::Pix, 0) } else { (Distance::Pxb, up + down) });
        }
        let nodes = numa_node(&self.directory)?.zip(numa_node(&other.directory)?);
        let distance = match nodes {
            // A virtual machine may put the devices of several nodes on one bus.
            Some((ours, theirs)) if ours != theirs => Distance::Sys,
            _ if self.host_bridge == other.host_bridge => Distance::Phb,
            Some(_) => Distance::Node,
            None => Distance::Sys,
        };
        Ok((distance, 0))
    }

    /// Whether both are functions of one card, and so share its PCIe link. A bridge's link leads to one
    /// card, whose virtual functions may take other slots and buses. On a root bus only the slot tells.
    pub fn shares_card_with(&self, other: &Self) -> bool {
        let slot = |it: &Self| (it.address.domain(), it.address.bus(), it.address.device());
        self.bridges == other.bridges && (!self.bridges.is_empty() || slot(self) == slot(other))
    }
}
