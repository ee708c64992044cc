//! A throw-away Linux guest with a software RDMA device.
//!
//! It needs neither KVM nor root, and has no network card, so no packet can leave it. Its root is
//! the host's, read-only under an overlay in memory: programs built on the host run unchanged,
//! and whatever they write is discarded.

pub mod siw;

use crate::setup::{kernel, packages};
use crate::shell::{Run, command, join, quote, which};
use anyhow::{Context, Result, bail};
use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

/// The addresses of the device's interface, from the ranges reserved for documentation.
pub const ADDRESSES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];

const QEMU: &str = "qemu-system-x86_64 -accel tcg -cpu max,la57=off -smp 2 -m 2048 \
    -nodefaults -no-user-config -display none -nic none -no-reboot \
    -initrd initrd -serial file:console -device virtio-serial-pci \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";

/// `init.sh` starts the second processor, and says why. With `norandmaps` each process has its code at the
/// same addresses, so QEMU does not translate it again. That takes 40% off a short test.
const KERNEL_LINE: &str = "console=ttyS0 loglevel=5 panic=-1 oops=panic mitigations=off \
    cryptomgr.notests no_timer_check tsc=reliable maxcpus=1 noreplace-smp norandmaps";

/// The kernel driver behind the guest's device.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    /// Soft-RoCE: the device rxe0 on the interface rxenet
    Rxe,
    /// Soft-iWARP: the device siw0 on the interface siwnet
    Siw,
}

impl Driver {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rxe => "rxe",
            Self::Siw => "siw",
        }
    }

    pub fn module(self) -> &'static str {
        match self {
            Self::Rxe => "rdma_rxe",
            Self::Siw => "siw",
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The guest's RDMA device
    #[arg(long, default_value = "rxe")]
    device: Driver,
    #[command(flatten)]
    rdma_core: crate::rdma_core::Choice,
    /// End the guest after this long, with status 124
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u64,
    /// The command. It runs as the guest's root, in this directory, with this environment
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Runs the command in a new guest, and passes on its output and exit status.
pub fn run(args: &Args) -> Result<ExitCode> {
    packages::ensure(&[packages::RDMA, packages::STOCK].concat())?;
    let kit = kernel::prepare(args.device)?;
    let job = tempfile::Builder::new().prefix("verbs-guest").tempdir()?;
    let job = job.path();
    let mut initrd = fs::read(kit.join("base.cpio"))?;
    initrd.extend(job_archive(args, &job.join("initramfs"))?);
    fs::write(job.join("initrd"), initrd)?;

    // `timeout` still ends QEMU if this process is killed.
    let mut qemu = command(&format!("timeout --foreground --kill-after=5 {} {QEMU}", args.timeout));
    qemu.arg("-kernel").arg(kit.join("vmlinux")).args(["-append", KERNEL_LINE]);
    // The ports go to plain files, so that a slow reader cannot stall the guest.
    for port in ["stdout", "stderr", "status"] {
        File::create(job.join(port))?;
        qemu.args(["-chardev", &format!("file,id={port},path={port}")]);
        qemu.args(["-device", &format!("virtserialport,chardev={port},name={port}")]);
    }
    let (mut stdout, mut stderr) =
        (File::open(job.join("stdout"))?, File::open(job.join("stderr"))?);
    let mut qemu = qemu.current_dir(job).stdin(Stdio::null()).start()?;
    let ended = loop {
        let ended = qemu.wait_for(Duration::from_millis(50))?;
        io::copy(&mut stdout, &mut io::stdout())?;
        io::stdout().flush()?;
        io::copy(&mut stderr, &mut io::stderr())?;
        if let Some(ended) = ended {
            break ended;
        }
    };

    let console = fs::read(job.join("console")).unwrap_or_default();
    let console = String::from_utf8_lossy(&console);
    if matches!(ended.code(), Some(124 | 137)) {
        eprintln!("{console}xtask: the guest did not finish in {} s", args.timeout);
        return Ok(ExitCode::from(124));
    }
    let crashed = ["] BUG:", "] Oops", "] Kernel panic"].iter().any(|sign| console.contains(sign));
    match fs::read_to_string(job.join("status"))?.trim().parse::<u8>() {
        Ok(status) if !crashed => {
            for warning in console.lines().filter(|line| line.contains("] WARNING:")) {
                eprintln!("xtask: the guest's kernel said: {warning}");
            }
            Ok(ExitCode::from(status))
        }
        _ => bail!("the guest failed (QEMU: {ended}). Its console:\n{console}"),
    }
}

/// The part of the initramfs that differs from run to run.
fn job_archive(args: &Args, directory: &Path) -> Result<Vec<u8>> {
    fs::create_dir(directory)?;
    fs::write(directory.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(directory.join("init"), fs::Permissions::from_mode(0o755))?;

    let (driver, [ipv4, ipv6]) = (args.device.name(), ADDRESSES);
    let rdma = quote(which("rdma").context("iproute2's `rdma` is missing")?);
    fs::write(
        directory.join("settings"),
        format!("driver={driver} rdma={rdma} ipv4={ipv4} ipv6={ipv6}"),
    )?;

    let inherited =
        env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let chosen =
        args.rdma_core.variables()?.into_iter().map(|(name, value)| format!("{name}={value}"));
    let (variables, cwd) = (join(inherited.chain(chosen)), quote(env::current_dir()?));
    let job = format!("cd {cwd} && exec /usr/bin/env -i {variables} {}\n", join(&args.command));
    fs::write(directory.join("job"), job)?;
    archive(directory)
}

/// `directory` as a cpio archive for an initramfs.
pub fn archive(directory: &Path) -> Result<Vec<u8>> {
    let archive = tempfile::NamedTempFile::new()?;
    command("sh -c")
        .arg("find . -mindepth 1 | cpio --quiet --create --format=newc --owner=0:0")
        .current_dir(directory)
        .stdout(archive.reopen()?)
        .run()?;
    Ok(fs::read(archive.path())?)
}
