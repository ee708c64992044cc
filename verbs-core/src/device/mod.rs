//! Devices, and what an open one can be asked.

mod attr;
mod context;
mod diagnose;
mod event;
mod filler;
mod gid;
mod held_events;
mod pkey;
mod port;
mod port_counters;
mod removal;
mod selector;
mod speed;

use std::ffi::{CStr, OsStr, c_char};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;

pub use attr::{AtomicCap, DeviceAttr, DeviceCaps, Guid, OdpOps};
pub use context::{Context, open_with};
pub(crate) use diagnose::no_devices;
pub use event::AsyncEvent;
pub use gid::{Gid, GidEntry, GidType};
pub(crate) use held_events::LastWqe;
pub use pkey::PkeyEntry;
pub(crate) use pkey::require_partition;
pub(crate) use port::PORT_REMEDY;
pub use port::{LinkLayer, Mtu, PortAttr, PortState};
pub use port_counters::PortCounters;
pub(crate) use removal::Presence;
pub use selector::GidSelector;
pub(crate) use selector::Subnet;
pub use speed::PortSpeed;

use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::quirks::{Family, Quirks};
use crate::sys::library::Library;
use crate::sys::{self, call, descriptors};

/// An RDMA device that can be opened.
///
/// ```
/// # use verbs_doctest::*;
/// # plug("mlx5,efa");
/// use rdma_verbs::Device;
///
/// for device in Device::list()? {
///     let ctx = device.open()?;
///     println!("{} has {} ports, and is on node {:?}", device.name(), ctx.attr().ports, device.numa_node());
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_device")]
#[derive(Clone)]
pub struct Device {
    raw: NonNull<sys::ibv_device>,
    list: Arc<List>,
    name: Arc<str>,
    sysfs: PathBuf,
}

// SAFETY: an `ibv_device` is read-only once listed, and its list keeps it alive.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

/// The array from `ibv_get_device_list`, which holds a reference to each device in it.
struct List {
    raw: NonNull<*mut sys::ibv_device>,
    library: &'static Library,
}

// SAFETY: the array is only read, and libibverbs counts the references atomically.
unsafe impl Send for List {}
// SAFETY: as for `Send`.
unsafe impl Sync for List {}

impl Drop for List {
    fn drop(&mut self) {
        if let Ok(free) = self.library.verbs.ibv_free_device_list.get() {
            // SAFETY: the array came from this library and is freed once.
            unsafe { free(self.raw.as_ptr()) }
        }
    }
}

impl Device {
    /// This machine's devices, sorted by name. The list is never empty: without a device, the
    /// error says what is missing.
    ///
    /// # Errors
    /// `NoLibrary` without libibverbs, `NoKernelSupport` without the kernel's modules, `NoDevice` if the
    /// kernel has no device, `NoProvider` if libibverbs has no provider for any, and `PermissionDenied`
    /// if their nodes are missing, as in a container.
    #[doc(alias = "ibv_get_device_list")]
    pub fn list() -> Result<Vec<Self>> {
        match list_devices(Library::system()?) {
            Ok(devices) if devices.is_empty() => Err(diagnose::no_devices()),
            Err(error) if error.errno() == Some(libc::ENOSYS) => Err(diagnose::no_devices()),
            other => other,
        }
    }

    /// The device called `name`.
    ///
    /// # Errors
    /// `NoDevice` if none has that name. Otherwise those of [`list`](Self::list), also where only this
    /// device lacks its provider or its node.
    pub fn find(name: &str) -> Result<Self> {
        let devices = Self::list()?;
        devices.iter().find(|device| device.name() == name).cloned().ok_or_else(|| {
            descriptors::shortage().or_else(|| diagnose::unlisted(name)).unwrap_or_else(|| {
                let names = devices.iter().map(Self::name).collect::<Vec<_>>().join(", ");
                Error::new(
                    ErrorKind::NoDevice,
                    format!("no device is called {name:?}; found {names}"),
                )
            })
        })
    }

    /// The kernel's name for the device, such as `mlx5_0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The node GUID, or zero if the library cannot tell without opening the device.
    #[doc(alias = "ibv_get_device_guid")]
    pub fn guid(&self) -> Guid {
        let query = self.library().verbs.ibv_get_device_guid.get();
        // SAFETY: the device is live and belongs to this library.
        Guid::from_big_endian(query.map_or(0, |query| unsafe { query(self.raw.as_ptr()) }))
    }

    /// Whether the device speaks iWARP, and so connects only through the connection manager.
    pub fn is_iwarp(&self) -> bool {
        // SAFETY: the device is live and read-only.
        unsafe { self.raw.as_ref().transport_type == sys::IBV_TRANSPORT_IWARP }
    }

    /// The PCI address, such as `0000:3b:00.0`. Software devices have none.
    pub fn pci_address(&self) -> Option<String> {
        self.uevent("PCI_SLOT_NAME")
    }

    /// The kernel driver of the PCI function, such as `mlx5_core`.
    pub fn driver(&self) -> Option<String> {
        self.uevent("DRIVER")
    }

    /// The NUMA node that the device is attached to, if the kernel knows.
    pub fn numa_node(&self) -> Option<u32> {
        self.attribute("device/numa_node")?.parse().ok()
    }

    /// The vendor's board identifier. A simulated device's is `verbs-sim`.
    pub fn board_id(&self) -> Option<String> {
        self.attribute("board_id")
    }

    /// Whether this is one of `verbs-sim`'s devices, whose speed says nothing about a NIC.
    pub fn is_simulated(&self) -> bool {
        self.board_id().is_some_and(|board| board == "verbs-sim")
    }

    /// The device's directory in sysfs.
    pub fn sysfs_path(&self) -> &Path {
        &self.sysfs
    }

    /// The libibverbs that listed the device.
    pub fn library(&self) -> &'static Library {
        self.list.library
    }

    /// The `struct ibv_device *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.raw.as_ptr().cast()
    }

    /// The quirks as far as they can be told without opening the device.
    pub(crate) fn guess_quirks(&self) -> Quirks {
        self.quirks_as(self.guess_family())
    }

    fn quirks_as(&self, family: Family) -> Quirks {
        Quirks::new(family, self.library().exact_release(), self.is_iwarp())
    }

    fn guess_family(&self) -> Family {
        let vendor = self.attribute("device/vendor");
        let vendor = vendor.and_then(|id| u32::from_str_radix(id.strip_prefix("0x")?, 16).ok());
        Family::guess(&self.name, self.driver().as_deref(), vendor)
    }

    /// The name of its node in `/dev/infiniband`.
    fn node(&self) -> &OsStr {
        // SAFETY: the device is live and read-only.
        OsStr::from_bytes(c_bytes(&unsafe { self.raw.as_ref() }.dev_name))
    }

    /// That node's directory in sysfs.
    pub(crate) fn node_sysfs_path(&self) -> &Path {
        // SAFETY: the device is live and read-only.
        OsStr::from_bytes(c_bytes(&unsafe { self.raw.as_ref() }.dev_path)).as_ref()
    }

    /// [`Self::sysfs_path`] by the name that the device has now. libibverbs keeps the one that it had
    /// when the process first listed it.
    fn current_sysfs_path(&self) -> Option<PathBuf> {
        let name = std::fs::read(self.node_sysfs_path().join("ibdev")).ok()?;
        Some(self.sysfs.with_file_name(OsStr::from_bytes(name.trim_ascii_end())))
    }

    fn attribute(&self, file: &str) -> Option<String> {
        let text = std::fs::read_to_string(self.sysfs.join(file)).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn uevent(&self, key: &str) -> Option<String> {
        let text = self.attribute("device/uevent")?;
        text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name).finish()
    }
}

/// The devices that `library` knows, sorted by name; there may be none.
///
/// # Errors
/// The kind of libibverbs' errno, which is `Unsupported` on a kernel without RDMA.
pub fn list_devices(library: &'static Library) -> Result<Vec<Device>> {
    let get = library.verbs.ibv_get_device_list.get()?;
    let named = |error: Error| error.with_verb("ibv_get_device_list");
    library.prepare_listing().map_err(named)?;
    let mut count = 0;
    // SAFETY: the pointer is to a live local.
    let raw = call::pointer("ibv_get_device_list", || unsafe { get(&mut count) });
    let raw = raw.map_err(descriptors::blame)?;
    let list = Arc::new(List { raw, library });
    if count > 0 {
        library.note_listing();
    } else if let Some(shortage) = descriptors::shortage() {
        // It leaves out a device whose files it cannot open.
        return Err(named(shortage));
    }
    // SAFETY: the array holds `count` pointers and lives as long as `list`.
    let entries = unsafe { std::slice::from_raw_parts(raw.as_ptr(), count.max(0) as usize) };
    let describe = |raw: NonNull<sys::ibv_device>| {
        // SAFETY: the list keeps the device alive, and it is read-only.
        let device = unsafe { raw.as_ref() };
        let name = String::from_utf8_lossy(c_bytes(&device.name)).into();
        let sysfs = OsStr::from_bytes(c_bytes(&device.ibdev_path)).into();
        Device { raw, list: Arc::clone(&list), name, sysfs }
    };
    let mut devices: Vec<_> =
        entries.iter().filter_map(|&d| NonNull::new(d)).map(describe).collect();
    // Shorter names first, so that mlx5_2 comes before mlx5_10.
    devices.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
    Ok(devices)
}

/// The bytes of a fixed-size C string, up to its terminator if it has one.
fn c_bytes(field: &[c_char]) -> &[u8] {
    // SAFETY: `c_char` and `u8` have the same layout.
    let bytes = unsafe { std::slice::from_raw_parts(field.as_ptr().cast(), field.len()) };
    CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)
}
