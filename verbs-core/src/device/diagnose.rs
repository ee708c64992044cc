//! Finding out why libibverbs lists or opens no device, which it does not say.

use std::path::{Path, PathBuf};

use crate::error::{Error, ErrorExt, ErrorKind};
use crate::sys::library::Library;

const DEVICE_NODES: &str = "/dev/infiniband";

/// The root of sysfs, as libibverbs sees it.
fn sysfs() -> PathBuf {
    Library::system().ok().and_then(Library::sysfs).unwrap_or_else(|| "/sys".into())
}

/// Why the list is empty.
pub(crate) fn no_devices() -> Error {
    explain(&sysfs(), Path::new(DEVICE_NODES))
}

/// Why `name` is not in the list, if the kernel has such a device.
pub(super) fn unlisted(name: &str) -> Option<Error> {
    let known = entries(&sysfs().join("class/infiniband"))?.iter().any(|entry| entry == name);
    known.then(|| explain_device(&sysfs(), Path::new(DEVICE_NODES), name))
}

/// Why `verb` could not open the device at `node`. When the node is forbidden, libibverbs goes on
/// to look for another, and reports the errno of that search.
pub(super) fn unopened(verb: &'static str, device: &super::Device, error: Error) -> Error {
    let error = crate::sys::descriptors::blame(error);
    if error.kind() == ErrorKind::DescriptorLimit {
        return error;
    }
    if error.kind() == ErrorKind::Other && device.sysfs_path().try_exists().is_ok_and(|is| !is) {
        return error.with_kind(ErrorKind::DeviceGone).because("it has gone since it was listed");
    }
    let node = Path::new(DEVICE_NODES).join(device.node());
    let own_attempt = std::fs::File::options().read(true).write(true).open(&node).err();
    match own_attempt.map(|failure| Error::from_io(verb, &failure)) {
        Some(denied) if denied.kind() == ErrorKind::PermissionDenied => denied,
        _ if error.kind() == ErrorKind::PermissionDenied => error,
        _ => return error,
    }
    .with_remedy(format!("give this user read and write access to {}", node.display()))
}

fn entries(directory: &Path) -> Option<Vec<String>> {
    let entries = std::fs::read_dir(directory).ok()?.flatten();
    let mut names: Vec<_> = entries.map(|e| e.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    Some(names)
}

fn explain(sysfs: &Path, nodes: &Path) -> Error {
    match entries(&sysfs.join("class/infiniband")).as_deref() {
        Some([name, ..]) => explain_device(sysfs, nodes, name),
        None if !sysfs.join("class/infiniband_verbs").exists() => {
            Error::new(ErrorKind::NoKernelSupport, "the running kernel has no RDMA support loaded")
                .with_remedy("load the NIC's RDMA driver and ib_uverbs with modprobe")
        }
        _ => Error::new(ErrorKind::NoDevice, "the kernel has RDMA support but no RDMA device")
            .with_remedy(
                "load the NIC's RDMA driver, or add a software device with \
                 `rdma link add rxe0 type rxe netdev INTERFACE`",
            ),
    }
}

fn explain_device(sysfs: &Path, nodes: &Path, name: &str) -> Error {
    let class = sysfs.join("class/infiniband_verbs");
    let serves = |entry: &String| {
        std::fs::read_to_string(class.join(entry).join("ibdev")).is_ok_and(|d| d.trim() == name)
    };
    let error = match entries(&class).unwrap_or_default().into_iter().find(serves) {
        None => {
            Error::new(ErrorKind::NoKernelSupport, "the kernel gives it no user-space interface")
                .with_remedy("run `modprobe ib_uverbs`")
        }
        Some(_) if name.starts_with("hbl") => {
            Error::new(ErrorKind::NoProvider, "rdma-core has no provider for Gaudi").with_remedy(
                "use the `hbl` feature, with Intel's libhbl installed or named by VERBS_HBL_LIB",
            )
        }
        Some(node) if !nodes.join(&node).exists() => {
            let cause = format!("its node {} is missing", nodes.join(node).display());
            Error::new(ErrorKind::PermissionDenied, cause)
                .with_remedy(format!("in a container, pass {} in", nodes.display()))
        }
        Some(_) => Error::new(ErrorKind::NoProvider, "libibverbs has no provider for this device")
            .with_remedy("install the providers of your rdma-core (Debian: ibverbs-providers)"),
    };
    error.with_device(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn each_missing_piece_is_named() {
        let root = tempfile::tempdir().unwrap();
        let (sysfs, nodes) = (root.path().join("sys"), root.path().join("dev"));
        let kind = || explain(&sysfs, &nodes).kind();
        assert_eq!(kind(), ErrorKind::NoKernelSupport);

        fs::create_dir_all(sysfs.join("class/infiniband")).unwrap();
        assert_eq!(kind(), ErrorKind::NoDevice);

        fs::create_dir(sysfs.join("class/infiniband/dev0")).unwrap();
        assert!(explain(&sysfs, &nodes).to_string().contains("modprobe ib_uverbs"));

        fs::create_dir_all(sysfs.join("class/infiniband_verbs/uverbs3")).unwrap();
        fs::write(sysfs.join("class/infiniband_verbs/uverbs3/ibdev"), "dev0\n").unwrap();
        assert_eq!(kind(), ErrorKind::PermissionDenied);

        fs::create_dir(&nodes).unwrap();
        fs::write(nodes.join("uverbs3"), "").unwrap();
        assert_eq!(kind(), ErrorKind::NoProvider);

        fs::write(sysfs.join("class/infiniband_verbs/uverbs3/ibdev"), "hbl_0\n").unwrap();
        assert!(explain_device(&sysfs, &nodes, "hbl_0").to_string().contains("VERBS_HBL_LIB"));
    }
}
