//! Destroying the objects of a device that has been removed.
//!
//! The kernel removes a device in four steps: it withdraws the `uverbs` node from sysfs, starts to
//! answer every command with `EIO`, destroys the device's objects, and withdraws the device from
//! sysfs. After that nothing can reach their memory, but a destroy still fails with `EIO`, and so
//! would leak it. An `EIO` alone proves nothing: it comes before the objects are gone, and a sick
//! device gives it too. So libibverbs is told to ignore it only once all four steps are seen.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, SystemTime};

use super::Device;
use crate::error::Result;
use crate::fork::PerProcess;
use crate::sys::fd::{Deadline, Naps};
use crate::sys::library::Library;
use crate::sys::{self, call};

/// How long the destroys of one context wait, all together, for a removal that is under way.
const PATIENCE: Duration = Duration::from_secs(5);

/// Whether an open device is still there.
pub(crate) struct Presence {
    context: NonNull<sys::ibv_context>,
    library: &'static Library,
    node: SysfsEntry,
    device: SysfsEntry,
    /// Set when the kernel is first seen to refuse commands.
    patience: OnceLock<Deadline>,
    /// Shared from the read of an event until it is acknowledged. libibverbs normally makes a
    /// destroy wait for that, but only by a count that a removed device's kernel cannot give.
    events: RwLock<()>,
}

// SAFETY: libibverbs contexts may be used from any thread.
unsafe impl Send for Presence {}
// SAFETY: as for `Send`.
unsafe impl Sync for Presence {}

impl Presence {
    pub(super) fn new(device: &Device, context: NonNull<sys::ibv_context>) -> Self {
        Self {
            context,
            library: device.library(),
            node: SysfsEntry::new(device.node_sysfs_path()),
            device: SysfsEntry::new(
                &device.current_sysfs_path().unwrap_or_else(|| device.sysfs.clone()),
            ),
            patience: OnceLock::new(),
            events: RwLock::default(),
        }
    }

    /// Held from the read of an event until it is acknowledged.
    pub(crate) fn reading_event(&self) -> RwLockReadGuard<'_, ()> {
        self.events.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the destroy of one of the device's objects, so that it succeeds if the kernel has
    /// destroyed the object already. It runs under a lock, so it must call no code of the user's.
    ///
    /// # Safety
    /// The context is open.
    pub(crate) unsafe fn destroy(&self, destroy: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(flag) = self.library.allow_disassociate_destroy else { return destroy() };
        // SAFETY: the caller's promise.
        let has_gone = unsafe { self.has_gone() };
        if has_gone {
            // No event of the object is left to read, so it is enough that earlier readers are done.
            drop(self.events.write());
        }
        match with_flag(flag, has_gone, destroy) {
            // libmlx5 does not look at the flag when it destroys a DEVX object, such as an indirect key.
            Err(error) if has_gone && error.errno() == Some(libc::EIO) => Ok(()),
            result => result,
        }
    }

    /// # Safety
    /// The context is open.
    unsafe fn has_gone(&self) -> bool {
        // SAFETY: the caller's promise.
        if self.patience.get().is_none() && !(self.node.has_gone() && unsafe { self.refuses() }) {
            return false;
        }
        let (deadline, mut naps) =
            (*self.patience.get_or_init(|| Deadline::after(PATIENCE)), Naps::default());
        while !self.device.has_gone() {
            if !naps.take(deadline) {
                return false;
            }
        }
        true
    }

    /// Whether the kernel answers a harmless command with `EIO`. It does not while it waits for the
    /// program to close the device, as it does for drivers that cannot revoke their objects.
    ///
    /// # Safety
    /// The context is open.
    unsafe fn refuses(&self) -> bool {
        let mut attr = sys::ibv_device_attr_ex::default();
        // SAFETY: the caller's promise, and `attr` is a local.
        let answer = call::status("ibv_query_device_ex", || unsafe {
            sys::inline::ibv_query_device_ex(&self.library.verbs, self.context.as_ptr(), &mut attr)
        });
        answer.is_err_and(|error| error.errno() == Some(libc::EIO))
    }
}

/// Runs a destroy with the library's flag set exactly if `wanted`.
///
/// The flag is the whole process's, and must not excuse another device's `EIO`. So a destroy that
/// changes it runs alone. One that finds it set by the environment has to clear it.
fn with_flag<T>(flag: &AtomicBool, wanted: bool, destroy: impl FnOnce() -> T) -> T {
    static DESTROYS: PerProcess<RwLock<()>> = PerProcess::new();
    let shared = DESTROYS.get().read();
    if flag.load(SeqCst) == wanted {
        return destroy();
    }
    drop(shared);
    let _alone = DESTROYS.get().write();
    let before = flag.swap(wanted, SeqCst);
    // It calls C, and so does not unwind.
    let result = destroy();
    flag.store(before, SeqCst);
    result
}

/// A directory of sysfs, told from a later one of the same name, and followed if it is renamed.
struct SysfsEntry {
    path: PathBuf,
    identity: Option<(u64, Option<SystemTime>)>,
}

impl SysfsEntry {
    fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), identity: Self::identify(path).ok() }
    }

    fn identify(path: &Path) -> std::io::Result<(u64, Option<SystemTime>)> {
        path.metadata().map(|entry| (entry.ino(), entry.created().ok()))
    }

    /// False if that cannot be told, as where sysfs is hidden.
    fn has_gone(&self) -> bool {
        let Some(before) = self.identity else { return false };
        let is_not_at = |path: &Path| match Self::identify(path) {
            Ok(now) => now != before,
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        };
        is_not_at(&self.path)
            && self.path.parent().and_then(|class| class.read_dir().ok()).is_some_and(|mut all| {
                all.all(|entry| entry.is_ok_and(|entry| is_not_at(&entry.path())))
            })
    }
}
