//! Rows whose programs are built for aarch64, and run under qemu-user with 64 KiB pages.

use super::rows::Host;
use crate::programs::{Programs, target_dir};
use crate::rdma_core::prepend;
use crate::setup::aarch64::{self, Kit, TARGET};
use crate::shell::{cargo_at, quote};
use anyhow::Result;
use std::fs;
use std::os::unix::fs::PermissionsExt;

/// Starts `qemu` for each aarch64 program. A user namespace has a table of handlers to itself from
/// Linux 6.7 on. Before that the mount fails, so the system's table is never reached.
const HANDLER: &str = r#"mount -t binfmt_misc none /proc/sys/fs/binfmt_misc ||
    { echo 'emulation needs binfmt_misc in a user namespace, as Linux 6.7 has' >&2; exit 1; }
magic='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
printf '|aarch64|M||%s|%s|%s|P' "$magic" "$mask" "$0" >/proc/sys/fs/binfmt_misc/register && exec "$@""#;

/// Runs `cargo build SELECTION` for aarch64.
pub fn build(selection: &str) -> Result<Programs> {
    let Kit { rust, tools, .. } = aarch64::kit()?;
    // A directory of its own, since the compiler is another.
    let target = target_dir()?.join("aarch64");
    fs::create_dir_all(&target)?;
    let linker = target.join("linker");
    let (libraries, gcc) =
        (tools.join("usr/lib/x86_64-linux-gnu"), "usr/bin/aarch64-linux-gnu-gcc");
    let [libraries, gcc, root] = [libraries, tools.join(gcc), tools].map(quote);
    let script =
        format!("#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {gcc} --sysroot={root} \"$@\"\n");
    fs::write(&linker, script)?;
    fs::set_permissions(&linker, fs::Permissions::from_mode(0o755))?;

    let bin = rust.join("bin");
    let mut cargo = cargo_at(bin.join("cargo"), &format!("build --target {TARGET} {selection}"));
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", linker);
    // conda-forge's rustc looks for the linker of build scripts on the path.
    cargo.env("RUSTC", bin.join("rustc")).envs([prepend("PATH", &bin)]);
    cargo.arg("--target-dir").arg(target);
    Programs::built_by(cargo)
}

/// Gives `host` the arm64 libraries and programs. Returns the launcher under which those can run.
pub fn set_up(host: &mut Host) -> Result<Vec<String>> {
    let Kit { tools, system, .. } = aarch64::kit()?;
    host.library_path = Some(system.join("usr/lib/aarch64-linux-gnu"));
    host.program_path = Some(system.join("usr/bin"));
    host.env.insert("QEMU_LD_PREFIX".into(), system.display().to_string());
    host.env.insert("QEMU_PAGESIZE".into(), "65536".into());
    // A Graviton2. The default has every extension, and pointer authentication is slow to emulate.
    host.env.insert("QEMU_CPU".into(), "neoverse-n1".into());
    let qemu = tools.join("usr/bin/qemu-aarch64-static").display().to_string();
    let words = ["unshare", "--map-root-user", "--mount", "sh", "-c", HANDLER, &qemu];
    Ok(words.map(String::from).into())
}
