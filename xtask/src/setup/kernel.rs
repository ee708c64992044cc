//! The guest's kernel: Debian's, unpacked into the cache and never installed.

use super::{Unavailable, packages};
use crate::guest::{Driver, archive, siw};
use crate::shell::{Run, command, which};
use anyhow::{Context, Result, bail};
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// In order of preference. Linux 6.1's rxe lacks the last-WQE event. The cloud flavour lacks rxe.
const IMAGES: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];

/// rxe and siw ask for the CRC algorithms at run time, so no dependency names them.
const MODULES: &str = "virtio_pci virtio_console 9pnet_virtio 9p overlay dummy \
                       crc32_generic crc32c_generic ib_uverbs rdma_ucm";

/// For the suite's networks of Soft-RoCE hosts.
const NETWORK_MODULES: &str = "veth 8021q macvlan";

/// A directory with `vmlinux`, and `base.cpio` with busybox and the modules for `driver`.
pub fn prepare(driver: Driver) -> Result<PathBuf> {
    if !cfg!(target_arch = "x86_64") || !packages::is_debian() {
        bail!(Unavailable("the guest runs Debian's x86-64 kernel and needs such a host".into()));
    }
    packages::ensure(packages::GUEST)?;
    // Clones at other commits share the cache, and may want other modules.
    let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(module_names(driver)) as u32;
    let name = match driver {
        Driver::Rxe => format!("guest-rxe-{key:08x}"),
        Driver::Siw => format!("guest-siw-{}-{key:08x}", siw::REVISION),
    };
    super::cached(&name, |kit| {
        fs::create_dir(kit)?;
        let work = tempfile::tempdir_in(kit)?;
        build(driver, work.path(), kit).context("cannot prepare the guest's kernel")
    })
}

fn build(driver: Driver, work: &Path, kit: &Path) -> Result<()> {
    // Lists that are missing or out of date show only when a download fails.
    let image =
        fetch_image(work).or_else(|_| packages::update().and_then(|()| fetch_image(work)))?;
    let release = image.trim_start_matches("linux-image-");
    let tree = work.join("tree");
    let usr = tree.join("usr");
    let base = if usr.join("lib/modules").join(release).exists() { &usr } else { &tree };

    let config = fs::read_to_string(tree.join(format!("boot/config-{release}")))?;
    if driver == Driver::Siw && !config.contains("\nCONFIG_RDMA_SIW=") {
        let module = build_siw(work, &image, release)?;
        fs::copy(module, base.join(format!("lib/modules/{release}/kernel/siw.ko")))?;
    }
    decompress(&tree.join(format!("boot/vmlinuz-{release}")), work, &kit.join("vmlinux"))?;

    let initramfs = work.join("initramfs");
    fs::create_dir_all(initramfs.join("bin"))?;
    fs::create_dir_all(initramfs.join("modules"))?;
    fs::copy(which("busybox").context("no busybox")?, initramfs.join("bin/busybox"))?;
    for (index, module) in modules(base, release, driver)?.iter().enumerate() {
        // The guest loads them in the order of their names.
        let copy = File::create(initramfs.join(format!("modules/{index:03}.ko")))?;
        command("xz --decompress --stdout --force").arg(module).stdout(copy).run()?;
    }
    Ok(fs::write(kit.join("base.cpio"), archive(&initramfs)?)?)
}

/// Unpacks the kernel, and returns the name of its package.
fn fetch_image(work: &Path) -> Result<String> {
    let image = IMAGES.iter().find_map(|meta| dependencies(meta, &["linux-image-"]).ok()?.pop());
    let image = image.ok_or_else(|| {
        Unavailable(format!("the guest needs Debian's {}, which apt does not know", IMAGES[1]))
    })?;
    unpack(work, std::slice::from_ref(&image))?;
    Ok(image)
}

/// The direct dependencies of `package` whose names start with one of `prefixes`.
fn dependencies(package: &str, prefixes: &[&str]) -> Result<Vec<String>> {
    let mut query = command("apt-cache depends");
    let text = query.arg(package).env("LC_ALL", "C").stderr(Stdio::null()).read()?;
    let names = text.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    let wanted = names.filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)));
    Ok(wanted.map(str::to_owned).collect())
}

/// Downloads `packages` and unpacks them into `work/tree`.
fn unpack(work: &Path, packages: &[String]) -> Result<()> {
    eprintln!("xtask: downloading {} for the guest", packages.join(" "));
    packages::unpack(command("apt-get"), packages, &work.join("tree"))
}

/// Debian leaves siw out of its kernels, so this compiles it from the matching source.
fn build_siw(work: &Path, image: &str, release: &str) -> Result<PathBuf> {
    let headers = format!("linux-headers-{release}");
    for compiler in dependencies(&headers, &["gcc-", "linux-compiler-"])? {
        packages::ensure(&[(compiler.leak(), "gcc"), ("make", "make"), ("libelf1", "make")])?;
    }
    let record = command("apt-cache show --no-all-versions").arg(image).read()?;
    let version = record.lines().find_map(|line| line.strip_prefix("Version: "));
    let version = version.with_context(|| format!("{image} has no version"))?;
    let source =
        format!("linux-source-{}", release.split('.').take(2).collect::<Vec<_>>().join("."));
    let mut wanted = dependencies(&headers, &["linux-headers-", "linux-kbuild-"])?;
    wanted.extend([headers.clone(), format!("{source}={version}")]);
    unpack(work, &wanted)?;

    eprintln!("xtask: compiling the siw module");
    let src = work.join("tree/usr/src");
    command("tar --extract --xz --strip-components=4 --file")
        .arg(src.join(format!("{source}.tar.xz")))
        .arg(format!("{source}/drivers/infiniband/sw/siw"))
        .current_dir(work)
        .run()?;
    siw::patch(&work.join("siw"))?;
    // The headers expect to be installed in /usr/src.
    let makefile = src.join(&headers).join("Makefile");
    let moved = fs::read_to_string(&makefile)?.replace("/usr/src/", &format!("{}/", src.display()));
    fs::write(makefile, moved)?;
    command("make --silent --jobs=4 CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules")
        .arg(format!("M={}", work.join("siw").display()))
        .current_dir(src.join(headers))
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .stdout(std::io::stderr())
        .run()?;
    Ok(work.join("siw/siw.ko"))
}

/// Takes the ELF kernel out of a bzImage. QEMU can start either, but a kernel that decompresses
/// itself under emulation adds seconds to every boot.
fn decompress(image: &Path, work: &Path, vmlinux: &Path) -> Result<()> {
    let bytes = fs::read(image)?;
    // The x86 boot protocol: setup_sects, payload_offset and payload_length.
    let word = |at| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let payload = || {
        let start = (usize::from(*bytes.get(0x1f1)?) + 1) * 512 + word(0x248)?;
        // The payload's last word is its unpacked size.
        bytes.get(start..start + word(0x24c)?.checked_sub(4)?)
    };
    let payload = payload().context("the kernel is not a bzImage")?;
    let tool = match payload {
        [0x28, 0xb5, ..] => "zstd",
        [0xfd, b'7', ..] => "xz",
        _ => return Ok(fs::write(vmlinux, &bytes)?),
    };
    fs::write(work.join("payload"), payload)?;
    let input = File::open(work.join("payload"))?;
    Command::new(tool).arg("-dc").stdin(input).stdout(File::create(vmlinux)?).run()
}

fn module_names(driver: Driver) -> Vec<&'static str> {
    let network = if driver == Driver::Rxe { NETWORK_MODULES } else { "" };
    MODULES.split_whitespace().chain(network.split_whitespace()).chain([driver.module()]).collect()
}

/// The files of the modules that the guest needs, each after those that it depends on.
fn modules(base: &Path, release: &str, driver: Driver) -> Result<Vec<String>> {
    command("depmod --basedir").arg(base).arg(release).run()?;
    let mut files = Vec::new();
    for module in module_names(driver) {
        let mut query = command("modprobe --quiet --config /dev/null --show-depends --dirname");
        let plan = match query.arg(base).args(["--set-version", release, module]).read() {
            // Later kernels have the CRCs in their core.
            Err(_) if module.starts_with("crc32") => continue,
            plan => plan?,
        };
        for file in plan.lines().filter_map(|line| line.trim_end().strip_prefix("insmod ")) {
            if !files.iter().any(|known| known == file) {
                files.push(file.to_owned());
            }
        }
    }
    Ok(files)
}
