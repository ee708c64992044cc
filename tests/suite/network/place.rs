//! Running a program or a peer on one host of a scene, or in one of its containers.

use crate::harness::Result;
use anyhow::Context;
use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::ptr::null;

/// Has a directory of device nodes for each host. libibverbs lists no device whose node is missing.
const NODES: &str = "/dev/hosts";

/// Where `ip` keeps its namespaces.
const NAMESPACES: &str = "/run/netns";

/// A host, or a container on one.
pub struct Place {
    device: &'static str,
    namespace: Option<String>,
}

impl Place {
    pub(super) fn host(device: &'static str) -> Result<Self> {
        let serves = |entry: &fs::DirEntry| {
            fs::read_to_string(entry.path().join("ibdev")).is_ok_and(|name| name.trim() == device)
        };
        let entry = fs::read_dir("/sys/class/infiniband_verbs")?.flatten().find(serves);
        let own = Path::new(NODES).join(device);
        fs::create_dir_all(&own)?;
        for node in [entry.context("the device has no node")?.file_name(), "rdma_cm".into()] {
            fs::hard_link(Path::new("/dev/infiniband").join(&node), own.join(&node))?;
        }
        Ok(Self { device, namespace: None })
    }

    pub(super) fn container(device: &'static str, name: &str) -> Self {
        Self { device, namespace: Some(name.into()) }
    }

    /// Makes `command` run here. For a peer: `env.peer_with(function, |suite| place.enter(suite))`.
    pub fn enter(&self, mut command: Command) -> Command {
        let nodes = CString::new(format!("{NODES}/{}", self.device)).expect("a plain name");
        let open = |name| File::open(Path::new(NAMESPACES).join(name)).expect("the namespace");
        let namespace = self.namespace.as_ref().map(open);
        // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(move || move_into(&nodes, namespace.as_ref())) };
        command
    }
}

fn move_into(nodes: &CStr, namespace: Option<&File>) -> io::Result<()> {
    let check = |status| if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    let mount = |source: &CStr, target: &CStr, kind: &CStr, flags| {
        // SAFETY: the pointers are to C strings, and the last may be null.
        check(unsafe {
            libc::mount(source.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, null())
        })
    };
    // SAFETY: unshare takes no pointers.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS) })?;
    mount(c"", c"/", c"", libc::MS_REC | libc::MS_PRIVATE)?;
    mount(nodes, c"/dev/infiniband", c"", libc::MS_BIND)?;
    let Some(namespace) = namespace else { return Ok(()) };
    // SAFETY: setns takes no pointers.
    check(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) })?;
    // sysfs shows the interfaces of the namespace that mounted it.
    mount(c"sysfs", c"/sys", c"sysfs", 0)
}

pub(super) fn remove_all() {
    let _ = fs::remove_dir_all(NODES);
    if fs::read_dir(NAMESPACES).is_ok_and(|mut entries| entries.next().is_some()) {
        super::batch("ip -all", "netns delete");
    }
}
