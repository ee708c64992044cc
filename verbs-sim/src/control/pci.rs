//! PCI devices other than NICs, for programs that choose a NIC by its distance from one.

use std::path::{Path, PathBuf};

use crate::pci::{self, Address, Function, hexadecimal};
use crate::{Error, interpose};

/// A PCI function that only shows in the simulator's sysfs, such as a GPU. Dropping it unplugs it.
///
/// ```
/// use verbs_sim::{Device, Model, PciDevice};
///
/// // A root port, a switch, and two of the switch's ports.
/// let switch = "0000:10:01.0/0000:11:00.0";
/// let gpu = PciDevice::gpu(&format!("{switch}/0000:12:00.0/0000:13:00.0")).build()?;
/// let beside = format!("{switch}/0000:12:01.0/0000:14:00.0");
/// let nic = Device::builder(Model::Mlx5).pci(&beside).build()?;
/// # Ok::<(), verbs_sim::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a device unplugs it"]
pub struct PciDevice {
    address: Address,
    directory: PathBuf,
    process: u32,
}

/// The description of a [`PciDevice`].
///
/// In a list of devices it is `gpu` or `other`, with the options `pci` (its path, which it needs),
/// `numa`, `id` (as in `10de-2330`), `class` and `driver`.
#[derive(Clone, Debug)]
#[must_use]
pub struct PciBuilder {
    path: String,
    function: Function,
}

impl PciDevice {
    /// Starts to describe a function of no class at `path`, which is as for
    /// [`Builder::pci`](crate::Builder::pci).
    pub fn builder(path: &str) -> PciBuilder {
        let function =
            Function { vendor: 0, device: 0, class: 0xff_0000, driver: None, numa_node: 0 };
        PciBuilder { path: path.into(), function }
    }

    /// Starts to describe an NVIDIA H100 at `path`.
    pub fn gpu(path: &str) -> PciBuilder {
        Self::builder(path).id(0x10de, 0x2330).class(0x03_0200).driver("nvidia")
    }

    /// Its own address, such as `0000:13:00.0`.
    pub fn address(&self) -> String {
        self.address.to_string()
    }

    /// Its directory in the simulator's sysfs, inside those of its bridges.
    pub fn sysfs_path(&self) -> &Path {
        &self.directory
    }
}

impl Drop for PciDevice {
    fn drop(&mut self) {
        // A forked child must leave its parent's devices alone.
        if self.process == std::process::id() {
            interpose::unplug(self.address);
        }
    }
}

impl PciBuilder {
    /// The vendor's and the device's numbers.
    pub fn id(mut self, vendor: u16, device: u16) -> Self {
        (self.function.vendor, self.function.device) = (vendor, device);
        self
    }

    /// The 24 bits of the class, such as `0x010802` for NVMe.
    pub fn class(mut self, class: u32) -> Self {
        self.function.class = class;
        self
    }

    /// The name of the kernel driver that is bound to it.
    pub fn driver(mut self, name: &str) -> Self {
        self.function.driver = Some(name.into());
        self
    }

    /// Its NUMA node. The default is 0.
    pub fn numa_node(mut self, node: u32) -> Self {
        self.function.numa_node = node;
        self
    }

    /// Plugs the function in.
    ///
    /// # Errors
    /// [`Error::Options`] if the path is malformed or its address is taken. [`Error::Library`] without
    /// libibverbs, and [`Error::System`] if a file under `TMPDIR` cannot be made.
    pub fn build(&self) -> Result<PciDevice, Error> {
        let (address, directory) = interpose::plug(&self.check()?, &self.function)?;
        Ok(PciDevice { address, directory, process: std::process::id() })
    }

    fn check(&self) -> Result<Vec<Address>, Error> {
        let Function { class, driver, .. } = &self.function;
        if *class >> 24 != 0 {
            return Err(Error::Options(format!("the PCI class {class:#x} has more than 24 bits")));
        }
        driver.iter().try_for_each(|name| super::builder::check_name("driver", name, 64))?;
        pci::parse_path(&self.path)
    }

    /// Reads an entry of a list of devices. `None` if it describes a NIC.
    pub(super) fn parse(text: &str) -> Option<Result<Self, Error>> {
        let mut parts = text.split(':');
        let plain = match parts.next()? {
            "gpu" => PciDevice::gpu(""),
            "other" => PciDevice::builder(""),
            _ => return None,
        };
        let builder = parts.try_fold(plain, |builder, option| {
            builder.option(option).ok_or_else(|| {
                Error::Options(format!(
                    "bad PCI device option `{option}`; the options are pci=PATH, numa=N, \
                     id=VENDOR-DEVICE, class=HEX and driver=NAME"
                ))
            })
        });
        Some(builder.and_then(|builder| match builder.path.is_empty() {
            true => Err(Error::Options(format!("`{text}` needs the option pci=PATH"))),
            false => builder.check().map(|_| builder),
        }))
    }

    fn option(self, option: &str) -> Option<Self> {
        Some(match option.split_once('=')? {
            ("pci", path) => Self { path: path.into(), ..self },
            ("numa", node) => self.numa_node(node.parse().ok()?),
            ("id", both) => {
                let (vendor, device) = both.split_once('-')?;
                self.id(hexadecimal(vendor)?, hexadecimal(device)?)
            }
            ("class", class) => self.class(hexadecimal(class)?),
            ("driver", name) => self.driver(name),
            _ => return None,
        })
    }
}
