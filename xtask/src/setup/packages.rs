//! Debian packages. On other systems a task names the ones that it misses.

use super::Unavailable;
use crate::shell::{Run, command, which};
use anyhow::{Context, Result, bail};
use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

/// A Debian package, and a program or file that shows its counterpart on another system.
pub type Package = (&'static str, &'static str);

/// The system's rdma-core.
pub const RDMA: &[Package] = &[
    ("ibverbs-providers", "/etc/libibverbs.d/mlx5.driver"),
    ("librdmacm1", "/etc/libibverbs.d"),
    ("libibverbs1", "/etc/libibverbs.d"),
];

/// The C programs that ours talk to.
pub const STOCK: &[Package] = &[
    ("ibverbs-utils", "ibv_rc_pingpong"),
    ("perftest", "ib_write_bw"),
    ("rdmacm-utils", "rdma_server"),
];

/// Other people's RDMA software, and what makes a network namespace for it.
pub const CLIENTS: &[Package] = &[
    ("iproute2", "ip"),
    ("libfabric-bin", "fi_pingpong"),
    ("openmpi-bin", "mpirun"),
    ("python3-mpi4py", "/usr/bin/python3"),
    ("ucx-utils", "ucx_perftest"),
    ("util-linux", "nsenter"),
];

/// For C that is compiled against the system's rdma-core.
pub const HEADERS: &[Package] = &[
    ("gcc", "cc"),
    ("libc6-dev", "/usr/include/stdio.h"),
    ("libibverbs-dev", "/usr/include/infiniband/verbs.h"),
    ("librdmacm-dev", "/usr/include/rdma/rdma_cma.h"),
];

pub const GUEST: &[Package] = &[
    ("busybox-static", "busybox"),
    ("cpio", "cpio"),
    ("iproute2", "rdma"),
    ("kmod", "depmod"),
    ("qemu-system-x86", "qemu-system-x86_64"),
    ("xz-utils", "xz"),
    ("zstd", "zstd"),
];

pub const CLANG: &[Package] = &[("libclang-dev", "clang")];
pub const GIT: &[Package] = &[("git", "git")];
pub const BINUTILS: &[Package] = &[("binutils", "readelf")];
pub const NAMESPACES: &[Package] = &[("mount", "mount"), ("util-linux", "unshare")];
pub const SSH: &[Package] = &[("openssh-client", "ssh"), ("openssh-server", "sshd")];
pub const VALGRIND: &[Package] = &[("valgrind", "valgrind")];

pub fn is_debian() -> bool {
    which("dpkg-query").is_some() && which("apt-get").is_some()
}

/// Installs those of `packages` that are missing.
pub fn ensure(packages: &[Package]) -> Result<()> {
    let missing =
        || packages.iter().filter(|package| !is_installed(package)).map(|(name, _)| *name);
    if missing().next().is_none() {
        return Ok(());
    }
    let _lock = super::lock("packages")?;
    let names = missing().collect::<Vec<_>>().join(" ");
    if names.is_empty() {
        return Ok(());
    }
    if !is_debian() {
        bail!(Unavailable(format!("install this system's counterparts of Debian's {names}")));
    }
    eprintln!("xtask: installing the Debian packages {names}");
    update()
        .and_then(|()| apt_get(&format!("install --yes --no-install-recommends {names}"))?.run())
        .with_context(|| format!("as root, run `apt-get install {names}`"))
}

/// Refreshes apt's lists, which a new machine lacks and an old one has out of date.
pub fn update() -> Result<()> {
    apt_get("update")?.run()
}

/// Downloads `packages` with `apt_get`, and unpacks them into `tree`. That installs nothing.
pub fn unpack(mut apt_get: Command, packages: &[impl AsRef<OsStr>], tree: &Path) -> Result<()> {
    fs::create_dir_all(tree)?;
    let downloads = tempfile::tempdir_in(tree)?;
    // apt's own unprivileged user cannot write to our directory.
    apt_get.args(["-qq", "-o", "APT::Sandbox::User=root", "download"]).args(packages);
    apt_get.current_dir(&downloads).stdout(std::io::stderr()).run()?;
    for deb in fs::read_dir(&downloads)? {
        command("dpkg --extract").arg(deb?.path()).arg(tree).run()?;
    }
    Ok(())
}

fn is_installed(&(name, proof): &Package) -> bool {
    if !is_debian() {
        return if proof.starts_with('/') {
            Path::new(proof).exists()
        } else {
            which(proof).is_some()
        };
    }
    let mut query = command("dpkg-query --show --showformat=${db:Status-Status}\\n");
    let status = query.arg(name).stderr(Stdio::null()).read();
    status.is_ok_and(|status| status.lines().any(|line| line == "installed"))
}

fn apt_get(words: &str) -> Result<Command> {
    let sudo = if rustix::process::geteuid().is_root() {
        ""
    } else {
        which("sudo").context("installing packages takes root, and there is no sudo")?;
        "sudo"
    };
    let apt_get = "env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600";
    let mut command = command(&format!("{sudo} {apt_get} {words}"));
    // Our standard output belongs to the task: it may be a command's own, or JSON.
    command.stdout(std::io::stderr());
    Ok(command)
}
