//! The PCI hierarchy: a directory for each function, inside those of its bridges.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{Tree, write};
use crate::Error;
use crate::pci::{Address, Bus, Function};

const FUNCTIONS: &str = "bus/pci/devices";
const DRIVERS: &str = "bus/pci/drivers";
const BUSES: &str = "class/pci_bus";
/// Devices that are given no address fill the root buses from this one on.
const FIRST_BUS: u32 = 0xe0;

/// A function that is in the tree.
pub(super) struct Plugged {
    /// From the root of the tree.
    directory: PathBuf,
    bridge: Option<Address>,
    is_bridge: bool,
    driver: Option<String>,
}

pub(super) type Functions = HashMap<Address, Plugged>;

/// A port of a PCIe switch. A root port is shown as one too.
fn bridge(numa_node: u32) -> Function {
    let driver = Some("pcieport".into());
    Function { vendor: 0x1000, device: 0xc030, class: 0x06_0400, driver, numa_node }
}

fn describe(directory: &Path, address: Address, function: &Function) -> io::Result<()> {
    let Function { vendor, device, class, numa_node, .. } = *function;
    let [_, base, sub, interface] = class.to_be_bytes();
    let alias = format!(
        "pci:v{vendor:08X}d{device:08X}sv{vendor:08X}sd00000000\
         bc{base:02X}sc{sub:02X}i{interface:02X}"
    );
    let driver = function.driver.iter().map(|name| format!("DRIVER={name}\n")).collect::<String>();
    let uevent = format!(
        "{driver}PCI_CLASS={class:X}\nPCI_ID={vendor:04X}:{device:04X}\n\
         PCI_SLOT_NAME={address}\nMODALIAS={alias}"
    );
    for (name, text) in [
        ("modalias", &*alias),
        ("uevent", &uevent),
        ("vendor", &format!("{vendor:#06x}")),
        ("device", &format!("{device:#06x}")),
        ("subsystem_vendor", &format!("{vendor:#06x}")),
        ("subsystem_device", "0x0000"),
        ("class", &format!("{class:#08x}")),
        ("numa_node", &numa_node.to_string()),
        ("current_link_speed", "32.0 GT/s PCIe"),
        ("current_link_width", "16"),
        ("max_link_speed", "32.0 GT/s PCIe"),
        ("max_link_width", "16"),
    ] {
        write(directory, name, text)?;
    }
    // The processors are the host's. A node that it lacks gets those of its first.
    for (name, source) in [("local_cpus", "cpumap"), ("local_cpulist", "cpulist")] {
        let of = |node| fs::read_to_string(format!("/sys/devices/system/node/node{node}/{source}"));
        if let Ok(text) = of(numa_node).or_else(|_| of(0)) {
            write(directory, name, text.trim_end())?;
        }
    }
    Ok(())
}

impl Tree {
    /// Why no function can be plugged in at the end of `path`, if none can.
    fn obstacle(&self, path: &[Address]) -> Option<String> {
        path.iter().enumerate().find_map(|(depth, address)| {
            let bridge = depth.checked_sub(1).map(|above| path[above]);
            let is_taken = |there: &Plugged| !there.is_bridge || depth + 1 == path.len();
            if self.functions.get(address).is_some_and(is_taken) {
                return Some(format!("the PCI address {address} is taken"));
            }
            self.functions.iter().find_map(|(other, there)| match there.bridge {
                theirs if other.bus == address.bus && theirs != bridge => {
                    let place = theirs.map_or("a root complex".into(), |above| above.to_string());
                    Some(format!("the PCI bus {} is already below {place}", address.bus))
                }
                Some(above) if Some(above) == bridge && other.bus != address.bus => {
                    Some(format!("the PCI bridge {above} already leads to the bus {}", other.bus))
                }
                _ => None,
            })
        })
    }

    /// An address on a root bus that neither the tree nor the host has.
    fn free_address(&self) -> Option<Address> {
        let buses = (FIRST_BUS..1 << 24).map(|n| Bus { domain: (n >> 8) as u16, number: n as u8 });
        let mut all =
            buses.flat_map(|bus| (0..32).map(move |slot| Address { bus, slot, function: 0 }));
        all.find(|address| {
            !self.functions.contains_key(address)
                && self.obstacle(&[*address]).is_none()
                && !Path::new("/sys").join(BUSES).join(address.bus.to_string()).exists()
        })
    }

    /// Adds a function at the end of `path`, or anywhere if that is empty, with the bridges that are
    /// missing. Returns its address and its directory, from the root of the tree.
    pub fn plug(
        &mut self,
        path: &[Address],
        function: &Function,
    ) -> Result<(Address, PathBuf), Error> {
        let free = path.is_empty().then(|| self.free_address()).flatten();
        let path = [path, free.as_slice()].concat();
        if let Some(cause) = self.obstacle(&path) {
            return Err(Error::Options(cause));
        }
        let (&own, bridges) =
            path.split_last().ok_or_else(|| Error::Options("no PCI address is free".into()))?;
        let (mut above, port) = (None, bridge(function.numa_node));
        for &address in &path {
            if !self.functions.contains_key(&address) {
                let is_bridge = bridges.contains(&address);
                let kind = if is_bridge { &port } else { function };
                if let Err(cause) = self.add_function(address, above, kind, is_bridge) {
                    self.unplug(address);
                    return Err(Error::system("write a PCI device's files")(cause));
                }
            }
            above = Some(address);
        }
        Ok((own, self.functions[&own].directory.clone()))
    }

    fn add_function(
        &mut self,
        address: Address,
        bridge: Option<Address>,
        function: &Function,
        is_bridge: bool,
    ) -> io::Result<()> {
        let (name, bus) = (address.to_string(), address.bus.to_string());
        let parent = match bridge {
            Some(bridge) => self.functions[&bridge].directory.clone(),
            None => format!("devices/pci{bus}").into(),
        };
        let (directory, driver) = (parent.join(&name), function.driver.clone());
        let is_new_bus = self.functions.keys().all(|other| other.bus != address.bus);
        let plugged = Plugged { directory: directory.clone(), bridge, is_bridge, driver };
        self.functions.insert(address, plugged);

        describe(&self.root.join(&directory), address, function)?;
        self.link(&Path::new(FUNCTIONS).join(&name), &directory)?;
        self.link(&directory.join("subsystem"), "bus/pci".as_ref())?;
        if let Some(driver) = &function.driver {
            let driver = Path::new(DRIVERS).join(driver);
            self.link(&driver.join(&name), &directory)?;
            self.link(&directory.join("driver"), &driver)?;
        }
        if is_new_bus {
            let own = parent.join("pci_bus").join(&bus);
            fs::create_dir_all(self.root.join(&own))?;
            self.link(&Path::new(BUSES).join(&bus), &own)?;
        }
        Ok(())
    }

    /// Removes a function, and the bridges that lead to no other.
    pub fn unplug(&mut self, address: Address) {
        let Some(gone) = self.functions.remove(&address) else { return };
        let (name, directory) = (address.to_string(), self.root.join(&gone.directory));
        let _ = fs::remove_file(self.root.join(FUNCTIONS).join(&name));
        if let Some(driver) = &gone.driver {
            let _ = fs::remove_file(self.root.join(DRIVERS).join(driver).join(&name));
        }
        let _ = fs::remove_dir_all(&directory);
        if self.functions.keys().all(|other| other.bus != address.bus) {
            let _ = fs::remove_file(self.root.join(BUSES).join(address.bus.to_string()));
            match (gone.bridge, directory.parent()) {
                (Some(bridge), _) => self.unplug(bridge),
                (None, complex) => drop(complex.map(fs::remove_dir_all)),
            }
        }
    }
}
