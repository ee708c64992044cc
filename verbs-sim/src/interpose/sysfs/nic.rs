//! A NIC's directories inside that of its PCI function, and the links to them from their classes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{CM, DEVICES, FILES, Tree, entries, groups, replace, write};
use crate::nic::Core;
use crate::pci::Address;

/// Where a NIC is in the tree.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub name: String,
    /// The name of its device node.
    pub file: String,
    pub address: Address,
    /// The directory of its PCI function, from the root of the tree.
    pub function: PathBuf,
}

impl Place {
    pub(super) fn directory(&self) -> PathBuf {
        self.function.join("infiniband").join(&self.name)
    }
}

impl Tree {
    /// Shows a device. It appears whole, as another thread may be listing.
    pub fn add(&self, place: &Place, core: &Core) -> io::Result<()> {
        let (spec, device) = (&core.spec, place.directory());
        let (guid, firmware) = (groups(&core.guid().to_be_bytes()), spec.firmware);
        let firmware =
            format!("{}.{}.{:04}", firmware >> 32, (firmware >> 16) as u16, firmware as u16);
        let kind = if spec.node_type == 1 { "CA" } else { "unspecified" };
        let mut attributes = vec![
            ("board_id", "verbs-sim".into()),
            ("node_type", format!("{}: {kind}", spec.node_type)),
            ("node_desc", place.name.clone()),
            ("node_guid", guid.clone()),
            ("sys_image_guid", guid),
        ];
        if spec.has_cm {
            attributes
                .extend([("fw_ver", firmware), ("hca_type", format!("MT{}", spec.pci_device))]);
            // librdmacm reads this once, and gives up for good if it finds the file empty.
            replace(&self.root.join(CM), "abi_version", Some("4"))?;
            self.add_node("rdma_cm")?;
        }
        for (name, text) in attributes {
            write(&self.root.join(&device), name, &text)?;
        }
        self.link(&device.join("device"), &place.function)?;
        for (number, port) in (1..).zip(&core.ports) {
            self.write_port(place, number, port, spec)?;
        }
        if let Some(interface) = &core.ports[0].interface {
            let directory = self.root.join(&place.function).join("net").join(interface);
            write(&directory, "dev_port", "0")?;
        }

        let node = place.function.join("infiniband_verbs").join(&place.file);
        // With these numbers libibverbs accepts any character device.
        for (name, text) in [("ibdev", &*place.name), ("abi_version", "1"), ("dev", "0:0")] {
            write(&self.root.join(&node), name, text)?;
        }
        self.link(&node.join("device"), &place.function)?;
        self.add_node(&place.file)?;
        self.link(&Path::new(DEVICES).join(&place.name), &device)?;
        self.link(&Path::new(FILES).join(&place.file), &node)
    }

    /// Withdraws the node, then the device, in the kernel's order. If the program has renamed the
    /// device's link, the directory stays for as long as the tree does.
    pub fn remove(&mut self, place: &Place) {
        let _ = fs::remove_file(self.root.join(FILES).join(&place.file));
        let _ = fs::remove_file(self.node(&place.file));
        let _ = fs::remove_dir_all(self.root.join(DEVICES).join(&place.name));
        let directory = place.directory();
        let leads_there = |link: fs::DirEntry| {
            fs::read_link(link.path()).is_ok_and(|target| target.ends_with(&directory))
        };
        if !entries(&self.root.join(DEVICES)).any(leads_there) {
            self.unplug(place.address);
        }
    }
}
