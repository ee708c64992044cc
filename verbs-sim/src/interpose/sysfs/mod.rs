//! The directory that stands in for `/sys`. It holds real files, since programs read them too.
//!
//! The process keeps a lock on its directory and removes it on exit. One that was killed cannot,
//! so each process removes its user's directories that nobody has locked, first and last.

mod nic;
mod pci;
mod port;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

pub(crate) use nic::Place;

use crate::sys::{nonce, user_id};

pub(super) const PREFIX: &str = "verbs-sim-sysfs-";
pub(super) const DEVICES: &str = "class/infiniband";
pub(super) const FILES: &str = "class/infiniband_verbs";
pub(super) const CM: &str = "class/misc/rdma_cm";
/// Stands in for `/dev/infiniband`.
const NODES: &str = "nodes";

pub(crate) struct Tree {
    pub root: PathBuf,
    functions: pci::Functions,
    _lock: File,
}

fn try_lock(directory: &Path) -> Option<File> {
    let file = File::open(directory).ok()?;
    // SAFETY: the descriptor is open.
    (unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } == 0).then_some(file)
}

/// Creates a file, and its directory if that turns out to be missing.
fn in_directory(path: &Path, create: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    create(path).or_else(|error| match path.parent() {
        Some(parent) if error.kind() == io::ErrorKind::NotFound => {
            fs::create_dir_all(parent).and_then(|()| create(path))
        }
        _ => Err(error),
    })
}

fn write(directory: &Path, name: &str, text: &str) -> io::Result<()> {
    in_directory(&directory.join(name), |path| fs::write(path, format!("{text}\n")))
}

/// Changes a file that another thread may be reading, or with `None` removes it.
fn replace(directory: &Path, name: &str, text: Option<&str>) -> io::Result<()> {
    let path = directory.join(name);
    match (text, path.exists()) {
        (None, false) => Ok(()),
        (None, true) => fs::remove_file(path),
        (Some(text), false) => write(directory, name, text),
        (Some(text), true) => {
            write(directory, ".new", text)?;
            fs::rename(directory.join(".new"), path)
        }
    }
}

/// A GUID or a GID, as sysfs shows it.
fn groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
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
        let parent = std::env::temp_dir().canonicalize()?;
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
                fs::create_dir(root.join(NODES))?;
                return Ok(Self { root, functions: Default::default(), _lock: lock });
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

    /// The tree's own links are relative, and those to another tree are not.
    pub fn unlink_foreign_devices(&self) {
        let all = [FILES, DEVICES].into_iter().flat_map(|class| entries(&self.root.join(class)));
        for link in all.filter(|entry| fs::read_link(entry.path()).is_ok_and(|to| to.is_absolute()))
        {
            let _ = fs::remove_file(link.path());
        }
    }

    pub fn has_device(&self, name: &str) -> bool {
        self.root.join(DEVICES).join(name).symlink_metadata().is_ok()
    }

    pub fn has_file(&self, file: &str) -> bool {
        self.root.join(FILES).join(file).symlink_metadata().is_ok()
    }

    /// What stands in for a file of `/dev/infiniband`.
    pub fn node(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(NODES).join(name)
    }

    /// A library that has escaped the hooks gets an error from this device for each command.
    fn add_node(&self, name: &str) -> io::Result<()> {
        let node = self.node(name);
        if node.is_symlink() { Ok(()) } else { symlink("/dev/full", node) }
    }

    /// Makes a relative link, as the kernel's are. Both paths start at the root of the tree.
    fn link(&self, link: &Path, target: &Path) -> io::Result<()> {
        let directory = link.parent().unwrap_or(link);
        let shared = directory.iter().zip(target.parent().unwrap_or(target));
        let shared = shared.take_while(|(ours, theirs)| ours == theirs).count();
        let up = directory.iter().skip(shared).map(|_| "..".as_ref());
        let relative: PathBuf = up.chain(target.iter().skip(shared)).collect();
        in_directory(&self.root.join(link), |link| symlink(&relative, link))
    }
}
