//! The accelerator's device node, which the driver wants to see before it opens the NIC.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use verbs_core::provider::ErrorExt;
use verbs_core::{Device, Error, ErrorKind, Result};

const PASS_IT: &str = "pass its descriptor with OpenOptions::accelerator";

/// Opens the node that `device` belongs to.
pub(crate) fn open(device: &Device) -> Result<OwnedFd> {
    let node = node_of(device.name(), device.sysfs_path());
    open_node(&node.map_err(verbs_core::sys::descriptors::blame)?)
}

/// `hbl_N` belongs to `accelN`. A device that was renamed still shares its PCI function.
fn node_of(name: &str, sysfs: &Path) -> Result<PathBuf> {
    let index = |name: &str, prefix| name.strip_prefix(prefix)?.parse::<u32>().ok();
    let siblings = fs::read_dir(sysfs.join("device/accel")).into_iter().flatten().flatten();
    let mut siblings = siblings.filter_map(|entry| index(entry.file_name().to_str()?, "accel"));
    match siblings.next().or_else(|| index(name, "hbl_")) {
        Some(index) => Ok(format!("/dev/accel/accel{index}").into()),
        None => Err(Error::new(ErrorKind::NoDevice, "its accelerator could not be found")
            .with_remedy(PASS_IT)),
    }
}

fn open_node(node: &Path) -> Result<OwnedFd> {
    File::options().read(true).write(true).open(node).map(OwnedFd::from).map_err(|error| {
        let error = Error::from_io("open", &error).because(node.display());
        match error.errno() {
            Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => error
                .with_kind(ErrorKind::NoDevice)
                .with_remedy("load the habanalabs module; in a container, pass /dev/accel in"),
            Some(libc::EBUSY) => error.with_remedy(format!(
                "an accelerator has one user at a time; if that is this process, {PASS_IT}"
            )),
            Some(libc::EACCES) => error.with_remedy("give this user read and write access to it"),
            _ => error,
        }
    })
}

/// Refuses a caller's descriptor that the driver would.
pub(crate) fn check(fd: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: F_GETFL only reads the flags of a descriptor, and this one is open.
    let flags = unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_GETFL) };
    if flags & libc::O_ACCMODE == libc::O_RDWR {
        return Ok(());
    }
    let cause = "the accelerator's descriptor must be open for reading and writing";
    Err(Error::new(ErrorKind::InvalidInput, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_comes_from_sysfs_or_else_from_the_name() {
        let sysfs = tempfile::tempdir().unwrap();
        let node = |name| node_of(name, sysfs.path());
        assert_eq!(node("hbl_3").unwrap(), Path::new("/dev/accel/accel3"));
        assert_eq!(node("renamed").unwrap_err().kind(), ErrorKind::NoDevice);

        for entry in ["accel_controlD5", "accel5"] {
            fs::create_dir_all(sysfs.path().join("device/accel").join(entry)).unwrap();
        }
        assert_eq!(node("renamed").unwrap(), Path::new("/dev/accel/accel5"));
    }

    #[test]
    fn a_missing_node_is_named() {
        let directory = tempfile::tempdir().unwrap();
        let error = open_node(&directory.path().join("accel9")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoDevice);
        assert!(error.to_string().contains("accel9"), "{error}");
    }
}
