//! Leads the kernel's paths into the tree, for the preloaded library. It exports the functions that
//! take a path, so this reaches every library of the process, whenever that is loaded.

use std::cell::Cell;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::hooks::uninterrupted;
use super::sysfs::{CM, DEVICES, FILES, PREFIX, Tree};
use super::{is_preloaded, process, start_if_asked};
use crate::sys::lock;

const NODES: &str = "/dev/infiniband";
/// The directories of sysfs that the tree replaces.
const REPLACED: [&str; 3] = [DEVICES, FILES, CM];
/// Those to whose entries it adds its own.
const SHARED: [&str; 3] = ["bus/pci/devices", "bus/pci/drivers", "class/pci_bus"];

thread_local! {
    static SEES_THE_HOST: Cell<bool> = const { Cell::new(false) };
}

/// Runs work of the simulator's own, whose paths mean the host's files.
pub(super) fn on_the_host<T>(work: impl FnOnce() -> T) -> T {
    let before = SEES_THE_HOST.replace(true);
    let outcome = work();
    SEES_THE_HOST.set(before);
    outcome
}

fn contains(path: &Path, word: &str) -> bool {
    path.as_os_str().as_bytes().windows(word.len()).any(|part| part == word.as_bytes())
}

/// Whether the tree may have `path`. Most paths get no further, so this neither locks nor allocates.
fn may_be_ours(path: &Path) -> bool {
    let is_in_sysfs = |inner: &Path| {
        REPLACED.iter().any(|directory| inner.starts_with(directory))
            || SHARED
                .iter()
                .any(|directory| inner.starts_with(directory) && inner != Path::new(directory))
            || inner.as_os_str().as_bytes().starts_with(b"devices/pci")
    };
    path.starts_with(NODES) || path.strip_prefix("/sys").is_ok_and(is_in_sysfs)
}

fn find(tree: &Tree, path: &Path) -> Option<PathBuf> {
    if let Ok(name) = path.strip_prefix(NODES) {
        let node = tree.node(name);
        // The node is a link, which `lstat` would give away.
        return Some(std::fs::read_link(&node).unwrap_or(node));
    }
    let inner = path.strip_prefix("/sys").ok()?;
    let has = |depth| tree.root.join(inner.iter().take(depth).collect::<PathBuf>()).exists();
    let is_ours = REPLACED.iter().any(|directory| inner.starts_with(directory))
        || if inner.starts_with("bus") { has(4) } else { has(3) }
            // A root complex or a driver may be the host's as well.
            && !(inner.starts_with("bus/pci/drivers") && path.exists())
            && !(inner.iter().count() < 3 && path.exists());
    // `strip_prefix` drops a final slash, which decides whether a link is followed.
    let slash = if path.as_os_str().as_bytes().ends_with(b"/") { "/" } else { "" };
    is_ours.then(|| {
        let mut found = tree.root.join(inner).into_os_string();
        found.push(slash);
        found.into()
    })
}

/// The file that stands in for `path`, if one does. It also refreshes counters that are about to be
/// read, by this path or by one in the tree itself.
pub fn translate(path: &CStr) -> Option<CString> {
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    if !is_preloaded() {
        return None;
    }
    let is_kernels = may_be_ours(path);
    let is_in_tree = !is_kernels && contains(path, PREFIX);
    let is_counter = (is_kernels || is_in_tree) && contains(path, "counters");
    let is_gid = is_in_tree && contains(path, "/gids");
    if !(is_kernels || is_counter || is_gid) || SEES_THE_HOST.get() {
        return None;
    }
    let look_up = || {
        start_if_asked();
        let mut sysfs = lock(&process().sysfs);
        let sysfs = sysfs.as_mut()?;
        let is_first = !path.starts_with(NODES) && !std::mem::replace(&mut sysfs.is_complete, true);
        let write = if is_first { Tree::complete } else { Tree::write_counters };
        for (place, device) in sysfs.nics.iter().filter(|_| is_first || is_counter) {
            if let Err(error) = write(&sysfs.tree, place, &device.lock().core) {
                eprintln!("verbs-sim: cannot update the files of {}: {error}", place.name);
            }
        }
        CString::new(find(&sysfs.tree, path)?.into_os_string().into_vec()).ok()
    };
    uninterrupted(|| on_the_host(look_up)).flatten()
}

/// Without the preloaded library, writes the counters if `path` is a directory of them in the tree.
pub(super) fn before_listing_directory(path: &CStr) {
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    if (path.ends_with("counters") || path.ends_with("hw_counters")) && contains(path, PREFIX) {
        uninterrupted(|| {
            let sysfs = lock(&process().sysfs);
            let Some(sysfs) = &*sysfs else { return };
            for (place, device) in &sysfs.nics {
                // The program then fails to read them, most likely for the same reason.
                let _ = sysfs.tree.write_counters(place, &device.lock().core);
            }
        });
    }
}

/// The kernel's path for a file of the tree, which is always the shorter.
pub fn restore(path: &CStr) -> Option<CString> {
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    if !contains(path, PREFIX) || SEES_THE_HOST.get() {
        return None;
    }
    let look_up = || {
        let sysfs = lock(&process().sysfs);
        let tree = &sysfs.as_ref()?.tree;
        let kernels = match path.strip_prefix(tree.node("")) {
            Ok(name) => Path::new(NODES).join(name),
            Err(_) => Path::new("/sys").join(path.strip_prefix(&tree.root).ok()?),
        };
        let leads_back = may_be_ours(&kernels) && find(tree, &kernels).is_some();
        let kernels: PathBuf = kernels.components().collect();
        CString::new(kernels.into_os_string().into_vec()).ok().filter(|_| leads_back)
    };
    uninterrupted(|| on_the_host(look_up)).flatten()
}
