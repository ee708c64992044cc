//! Addresses as people type them, and hierarchies that the simulator cannot show.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use super::Distance::{Node, Phb, Pix, Pxb, Sys};
use super::{PciAddress, Place, accelerator};
use crate::ErrorKind;

#[test]
fn an_address_is_read_in_every_tools_spelling() {
    for (text, canonical) in [
        ("0000:3b:00.0", "0000:3b:00.0"),
        ("00000000:3B:1F.7", "0000:3b:1f.7"),
        ("3b:00.1", "0000:3b:00.1"),
        ("0:3:0.0", "0000:03:00.0"),
        ("10000:e1:00.0", "10000:e1:00.0"),
        ("FFFFFFFF:FF:00.0", "ffffffff:ff:00.0"),
        (" 0008:01:00.0\r\n", "0008:01:00.0"),
        ("0000:3B:00.0\0\0\0\0", "0000:3b:00.0"),
    ] {
        assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), canonical);
    }
}

#[test]
fn what_is_no_address_is_refused_and_named() {
    let malformed = "|0|mlx5_0|0000:3b:00|3b.0|:3b:00.0|0:0:3b:00.0|100000000:3b:00.0|100:00.0|\
                     +b:00.0|0x3b:00.0|3b: 0.0|3b:00.0.1|3b:00.|３b:00.0|3b:00.0,3c:00.0";
    let named = malformed.split('|').map(|text| (text, format!("{text:?}")));
    for (text, cause) in named.chain([("3b:20.0", "20.0".into()), ("3b:00.8", "00.8".into())]) {
        let error = text.parse::<PciAddress>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(&cause), "{text}: {error}");
    }
}

struct Sysfs(tempfile::TempDir);

impl Sysfs {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Makes the directory `devices/PATH` with these files, and links it as a PCI function.
    fn add(&self, path: &str, files: &[(&str, &str)]) -> PathBuf {
        let directory = self.0.path().join("devices").join(path);
        let links = self.0.path().join("bus/pci/devices");
        [&directory, &links].into_iter().for_each(|path| fs::create_dir_all(path).unwrap());
        for (name, text) in files {
            fs::write(directory.join(name), format!("{text}\n")).unwrap();
        }
        let _ = symlink(&directory, links.join(directory.file_name().unwrap()));
        directory
    }

    fn place(&self, path: &str, node: &str) -> Place {
        Place::of(&self.add(path, &[("numa_node", node)])).unwrap().unwrap()
    }
}

#[test]
fn distances_are_the_same_both_ways_in_every_kind_of_machine() {
    let switch = "pci0000:10/0000:10:01.0/0000:11:00.0";
    let gpu = &*format!("{switch}/0000:12:00.0/0000:13:00.0");
    let deeper = &*format!("{switch}/0000:12:01.0/0000:14:00.0/0000:15:00.0/0000:16:00.0");
    let flat = ["pci0000:00/0000:00:05.0", "pci0000:00/0000:00:06.0"];
    let hyper_v = ["VMBUS:00/a/pci0001:00/0001:00:00.0", "VMBUS:00/b/pci0101:00/0101:00:00.0"];
    let vmd = "pci0000:10/0000:10:00.5/pci10000:e0/10000:e0:06.0/10000:e1:00.0";
    for (paths, nodes, expected) in [
        ([flat[0], flat[0]], ["-1", "-1"], Pix),
        ([gpu, &format!("{switch}/0000:12:00.0/0000:13:00.1")], ["0", "0"], Pix),
        ([gpu, &format!("{switch}/0000:12:01.0/0000:14:00.0")], ["-1", "-1"], Pix),
        ([gpu, deeper], ["0", "0"], Pxb),
        ([gpu, "pci0000:10/0000:10:02.0/0000:20:00.0"], ["0", "0"], Phb),
        ([gpu, vmd], ["0", "0"], Node),
        (flat, ["-1", "-1"], Phb),
        (flat, ["0", "1"], Sys),
        (hyper_v, ["1", "1"], Node),
        (hyper_v, ["1", "-1"], Sys),
        (hyper_v, ["-1", "-1"], Sys),
    ] {
        let sysfs = Sysfs::new();
        let (a, b) = (sysfs.place(paths[0], nodes[0]), sysfs.place(paths[1], nodes[1]));
        let found = [a.distance_to(&b).unwrap().0, b.distance_to(&a).unwrap().0];
        assert_eq!(found, [expected; 2], "{paths:?} on the nodes {nodes:?}");
    }
}

#[test]
fn a_subfunction_is_where_its_parent_is_and_software_is_nowhere() {
    let sysfs = Sysfs::new();
    let subfunction = sysfs.place("pci0000:10/0000:10:01.0/0000:11:00.1/mlx5_core.sf.2", "0");
    assert_eq!(subfunction.address.to_string(), "0000:11:00.1");
    // A virtual function's number can spill into the next slots and buses.
    assert!(
        subfunction.shares_card_with(&sysfs.place("pci0000:10/0000:10:01.0/0000:12:03.0", "0"))
    );
    let flat = sysfs.place("pci0000:00/0000:00:05.0", "0");
    assert!(flat.shares_card_with(&sysfs.place("pci0000:00/0000:00:05.1", "0")));
    assert!(!flat.shares_card_with(&sysfs.place("pci0000:00/0000:00:06.0", "0")));
    assert!(Place::of(&sysfs.add("virtual/infiniband/rxe0", &[])).unwrap().is_none());
}

#[test]
fn an_absent_address_is_an_error_unless_the_bus_is_hidden() {
    let (sysfs, address) = (Sysfs::new(), "3b:00.0".parse().unwrap());
    assert!(Place::find(sysfs.0.path(), address).unwrap().is_none());
    assert_eq!(accelerator::list(sysfs.0.path()).unwrap(), []);
    sysfs.add("pci0000:00/0000:00:05.0", &[]);
    assert_eq!(Place::find(sysfs.0.path(), address).unwrap_err().kind(), ErrorKind::NoDevice);
    // A container may have the links without what they lead to.
    fs::remove_dir(sysfs.add("pci0000:3b/0000:3b:00.0", &[])).unwrap();
    assert!(Place::find(sysfs.0.path(), address).unwrap().is_none());
}

#[test]
fn a_servers_console_and_a_gpus_sound_are_no_accelerators() {
    let sysfs = Sysfs::new();
    for (address, class, vendor) in [
        ("10000:00:01.0", "0x120000", "0x1da3"),
        ("ffff:00:01.0", "0x038000", "0x1002"),
        ("0000:00:02.0", "0x030000", "0x10de"),
        ("0000:00:02.1", "0x040300", "0x10de"),
        ("0000:00:03.0", "0x030000", "0x1a03"),
    ] {
        let files = [("class", class), ("vendor", vendor), ("numa_node", "-1")];
        sysfs.add(&format!("pci0000:00/{address}"), &files);
    }
    let found = accelerator::list(sysfs.0.path()).unwrap();
    let found: Vec<_> = found.iter().map(|it| (it.vendor_id, it.numa_node)).collect();
    assert_eq!(found, [(0x10de, None), (0x1002, None), (0x1da3, None)]);
}
