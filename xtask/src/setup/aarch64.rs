//! A compiler, an emulator and rdma-core for aarch64. All are unpacked into the cache, so the system
//! gains no package, architecture or handler of binaries.

use super::{Unavailable, conda, packages};
use crate::shell::{Run, command};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const TARGET: &str = "aarch64-unknown-linux-gnu";

/// conda-forge must have both the compiler and the standard library of this version.
const RUST: &str = "1.94.0";

/// What the emulated programs load, and the stock programs that ours talk to.
const ARM64: &str = "libc6 libgcc-s1 libnl-3-200 libnl-route-3-200 libibverbs1 ibverbs-providers \
    librdmacm1 ibverbs-utils rdmacm-utils perftest libibumad3 libpci3 libudev1 zlib1g";

pub struct Kit {
    /// The prefix of `cargo` and `rustc`.
    pub rust: PathBuf,
    /// The root of this machine's packages: the linker and the emulator.
    pub tools: PathBuf,
    /// The root of the arm64 packages.
    pub system: PathBuf,
}

pub fn kit() -> Result<Kit> {
    ensure!(
        cfg!(target_arch = "x86_64") && packages::is_debian(),
        Unavailable("emulating aarch64 needs Debian on x86-64".into())
    );
    packages::ensure(&[packages::HEADERS, packages::NAMESPACES].concat())?;
    let rust = super::cached(&format!("rust-{RUST}-aarch64"), |prefix| {
        conda::install(&format!("rust={RUST} rust-std-{TARGET}={RUST}"), prefix)
    })?;
    let debian = super::cached("debian-aarch64", |directory| {
        unpack(directory).context("cannot get Debian's packages for aarch64")
    })?;
    Ok(Kit { rust, tools: debian.join("tools"), system: debian.join("system") })
}

fn unpack(directory: &Path) -> Result<()> {
    eprintln!("xtask: downloading a linker, QEMU and rdma-core for aarch64");
    fs::create_dir(directory)?;
    let lists = tempfile::tempdir_in(directory)?;
    let apt = |words: &str| apt_with_arm64(words, lists.path());
    apt("apt-get -qq update").stdout(std::io::stderr()).run()?;

    // The linker's other dependencies are those of this machine's own gcc.
    let roots = "gcc-aarch64-linux-gnu libc6-dev-arm64-cross";
    let closure = apt(&format!("apt-cache depends --recurse --important {roots}")).read()?;
    let is_cross = |name: &&str| name.contains("aarch64") || name.ends_with("arm64-cross");
    let tools = closure.lines().filter(|line| !line.contains([' ', ':', '<'])).filter(is_cross);
    let tools: Vec<_> = tools.chain(["qemu-user-static"]).collect();
    packages::unpack(apt("apt-get"), &tools, &directory.join("tools"))?;
    let system: Vec<_> = ARM64.split_whitespace().map(|name| format!("{name}:arm64")).collect();
    packages::unpack(apt("apt-get"), &system, &directory.join("system"))
}

/// One of apt's programs, with package lists of its own that include arm64.
fn apt_with_arm64(words: &str, lists: &Path) -> Command {
    let mut apt = command(words);
    apt.arg("-o").arg(format!("Dir::State::Lists={}", lists.display()));
    let options = [
        "APT::Architectures=amd64,arm64",
        "APT::Sandbox::User=root",
        "Dir::Cache::pkgcache=",
        "Dir::Cache::srcpkgcache=",
    ];
    apt.args(options.into_iter().flat_map(|option| ["-o", option]));
    apt
}
