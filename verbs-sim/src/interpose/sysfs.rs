//! The directory that stands in for `/sys`. It holds real files, since programs read them too.
//!
//! The process keeps a lock on its directory and removes it on exit. One that was killed cannot,
//! so each process removes its user's directories that nobody has locked, first and last.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use crate::devices::Spec;
use crate::nic::port::{Layer, Port};
use crate::sys::{nonce, user_id};

const PREFIX: &str = "verbs-sim-sysfs-";
const DEVICES: &str = "class/infiniband";
const FILES: &str = "class/infiniband_verbs";

pub(super) struct Tree {
    pub root: PathBuf,
    _lock: File,
}

fn try_lock(directory: &Path) -> Option<File> {
    let file = File::open(directory).ok()?;
    // SAFETY: the descriptor is open.
    (unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } == 0).then_some(file)
}

fn write(directory: &Path, name: &str, text: &str) -> io::Result<()> {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap_or(directory))?;
    fs::write(path, format!("{text}\n"))
}

fn entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

/// Removes the trees that this user's killed processes have left.
fn sweep(parent: &Path) {
    for entry in entries(parent).filter(|e| e.file_name().to_string_lossy().starts_with(PREFIX)) {
        let ours = entry.metadata().is_ok_and(|m| m.is_dir() && m.uid() == user_id());
        if ours && let Some(_held) = try_lock(&entry.path()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

impl Tree {
    pub fn create() -> io::Result<Self> {
        let parent = std::path::absolute(std::env::temp_dir())?;
        if parent.as_os_str().len() > 150 {
            return Err(io::Error::other("TMPDIR is too long for libibverbs' 256-byte paths"));
        }
        sweep(&parent);
        for _ in 0..100 {
            let root = parent.join(format!("{PREFIX}{:016x}", nonce()));
            DirBuilder::new().mode(0o700).create(&root)?;
            // Another process may have swept the directory away before we locked it.
            if let Some(lock) = try_lock(&root).filter(|_| root.exists()) {
                fs::create_dir_all(root.join(DEVICES))?;
                write(&root.join(FILES), "abi_version", "6")?;
                return Ok(Self { root, _lock: lock });
            }
        }
        Err(io::Error::other(format!("directories in {} cannot be locked", parent.display())))
    }

    pub fn destroy(self) {
        let _ = fs::remove_dir_all(&self.root);
        self.root.parent().into_iter().for_each(sweep);
    }

    /// Keeps the devices of another tree visible.
    pub fn link_devices_of(&self, other: &Path) {
        for class in [DEVICES, FILES] {
            for entry in entries(&other.join(class)) {
                // Only `abi_version` is there already.
                let _ = symlink(entry.path(), self.root.join(class).join(entry.file_name()));
            }
        }
    }

    pub fn unlink_foreign_devices(&self) {
        let all = [FILES, DEVICES].into_iter().flat_map(|class| entries(&self.root.join(class)));
        for link in all.filter(|entry| entry.path().is_symlink()) {
            let _ = fs::remove_file(link.path());
        }
    }

    pub fn has_device(&self, name: &str) -> bool {
        self.root.join(DEVICES).join(name).symlink_metadata().is_ok()
    }

    pub fn has_file(&self, file: &str) -> bool {
        self.root.join(FILES).join(file).symlink_metadata().is_ok()
    }

    /// Shows a device. It appears whole, as another thread may be listing.
    pub fn add(
        &self,
        name: &str,
        file: &str,
        spec: &Spec,
        ports: &[Port],
        guid: u64,
    ) -> io::Result<()> {
        let device = self.root.join(DEVICES).join(name);
        let words =
            [48, 32, 16, 0].map(|shift| format!("{:04x}", (guid >> shift) as u16)).join(":");
        let (vendor, part) = (spec.pci_vendor, spec.pci_device);
        let alias = format!("pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd00000000bc02sc07i00");
        let slot = format!("0000:{:02x}:{:02x}.0", (guid >> 7) as u8, (guid >> 2) & 0x1f);
        let uevent = format!(
            "DRIVER={}\nPCI_ID={vendor:04X}:{part:04X}\nPCI_SLOT_NAME={slot}\nMODALIAS={alias}",
            spec.kernel_driver
        );
        for (name, text) in [
            ("board_id", "verbs-sim"),
            ("node_type", &spec.node_type.to_string()),
            ("node_guid", &words),
            ("sys_image_guid", &words),
            ("device/modalias", &alias),
            ("device/uevent", &uevent),
            ("device/vendor", &format!("{vendor:#06x}")),
            ("device/device", &format!("{part:#06x}")),
            ("device/numa_node", "0"),
        ] {
            write(&device, name, text)?;
        }
        for (number, port) in (1..).zip(ports) {
            let layer = match port.layer {
                Layer::Unspecified => "Unknown",
                Layer::InfiniBand => "InfiniBand",
                Layer::Ethernet => "Ethernet",
            };
            write(&device, &format!("ports/{number}/link_layer"), layer)?;
            write(&device, &format!("ports/{number}/pkeys/0"), "0xffff")?;
        }
        let hidden = self.root.join(FILES).join(format!(".{file}"));
        write(&hidden, "ibdev", name)?;
        write(&hidden, "abi_version", "1")?;
        // With these numbers libibverbs accepts any character device.
        write(&hidden, "dev", "0:0")?;
        fs::rename(hidden, self.root.join(FILES).join(file))
    }

    pub fn remove(&self, name: &str, file: &str) {
        let _ = fs::remove_dir_all(self.root.join(FILES).join(file));
        let _ = fs::remove_dir_all(self.root.join(DEVICES).join(name));
    }
}
