//! Running a function in a process whose one device is a vendor's library over the stand-in kernel.

use crate::harness::{Env, Launch, Link, Result};
use anyhow::Context as _;
use rdma_verbs::Library;
use std::ffi::{CStr, c_void};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Declares a function of `&Context` as a test that runs once on each of some [`Nic`]s. The row only
/// lends its rdma-core. The kernel is compiled by the `cc` of the host, and so not for an emulated row.
macro_rules! test_on {
    ($name:ident, $nics:expr $(, $need:expr)*) => {
        const _: () = {
            use crate::harness::{Env, Link, Result, peer, test};
            test!($name, Sim, Mlx5, !Direct, !Memcheck, !Emulated $(, $need)*);
            fn $name(env: &Env) -> Result {
                peer!(inside);
                fn inside(_: &Env, _: &mut Link) -> Result {
                    self::$name(&rdma_verbs::Context::open_first()?)
                }
                super::standin::run(env, &$nics, inside)
            }
        };
    };
}
pub(super) use test_on;

/// A device. `tests/standin-kernel` has a file for each provider.
#[derive(Clone, Copy, Debug)]
pub struct Nic {
    provider: &'static str,
    pci_id: (u16, u16),
    abi_version: u32,
    /// The first rdma-core in which its library has RC, if that is after 44.
    since: u32,
    is_iwarp: bool,
    define: Option<&'static str>,
}

pub const BNXT_RE: Nic = Nic::new("bnxt_re", (0x14e4, 0x1750), 1);
/// The real one is iWARP, which only the connection manager could connect.
pub const CXGB4: Nic = Nic::new("cxgb4", (0x1425, 0x6401), 3);
pub const ERDMA: Nic = Nic::new("erdma", (0x1ded, 0x107f), 1);
pub const HNS: Nic = Nic::new("hns", (0x19e5, 0xa228), 1);
pub const IONIC: Nic = Nic { since: 61, ..Nic::new("ionic", (0x1dd8, 0x1002), 1) };
pub const IRDMA: Nic = Nic::new("irdma", (0x8086, 0x1593), 0);
pub const IRDMA_GEN_3: Nic = Nic { since: 61, define: Some("-DGENERATION=3"), ..IRDMA };
pub const MANA: Nic = Nic { since: 53, ..Nic::new("mana", (0x1414, 0x00ba), 1) };
pub const MLX4: Nic = Nic::new("mlx4", (0x15b3, 0x1003), 4);
pub const ALL: [Nic; 8] = [BNXT_RE, CXGB4, ERDMA, HNS, IONIC, IRDMA, MANA, MLX4];

impl Nic {
    const fn new(provider: &'static str, pci_id: (u16, u16), abi_version: u32) -> Self {
        Self { provider, pci_id, abi_version, since: 0, is_iwarp: false, define: None }
    }

    pub const fn iwarp(self) -> Self {
        Self { is_iwarp: true, ..self }
    }

    /// Compiles the kernel with this driver, and returns the library.
    fn build(&self, directory: &Path) -> PathBuf {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/standin-kernel");
        let (library, (vendor, device)) = (directory.join("kernel.so"), self.pci_id);
        Command::new("cc")
            .args(["-Wall", "-Werror", "-shared", "-fPIC", "-o"])
            .args([&library, &sources.join("kernel.c")])
            .arg(sources.join(self.provider).with_extension("c"))
            .args([format!("-DPCI_VENDOR={vendor}"), format!("-DPCI_DEVICE={device}")])
            .arg(format!("-DPROVIDER=\"{}\"", self.provider))
            .args(self.define)
            .arg("-ldl")
            .succeed();
        library
    }

    /// Writes what libibverbs reads of the device below `/sys`. The device has the provider's name.
    fn write_sysfs(&self, root: &Path) -> Result {
        let (name, (vendor, device)) = (self.provider, self.pci_id);
        let own = |file: &str| format!("infiniband/{name}/{file}");
        let modalias = format!("pci:v{vendor:08X}d{device:08X}sv00000000sd00000000bc02sc00i00");
        for (file, text) in [
            ("infiniband_verbs/abi_version".into(), "6"),
            ("infiniband_verbs/uverbs0/abi_version".into(), &self.abi_version.to_string()),
            ("infiniband_verbs/uverbs0/dev".into(), "1:3"),
            ("infiniband_verbs/uverbs0/ibdev".into(), name),
            (own("node_type"), if self.is_iwarp { "4: RNIC" } else { "1: CA" }),
            (own("device/modalias"), &modalias),
            (own("ports/1/gids/0"), "0000:0000:0000:0000:0000:ffff:7f00:0001"),
            (own("ports/1/gid_attrs/types/0"), "RoCE v2"),
            (own("ports/1/pkeys/0"), "0xffff"),
        ] {
            let path = root.join("class").join(file);
            fs::create_dir_all(path.parent().context("a file has a directory")?)?;
            fs::write(path, format!("{text}\n"))?;
        }
        Ok(())
    }
}

/// Runs `peer` on each of `nics` that the row's rdma-core has a library for.
pub fn run(env: &Env, nics: &[Nic], peer: impl Fn(&Env, &mut Link) -> Result + Copy) -> Result {
    let library = Library::system()?;
    let providers = library.path().context("libibverbs has a path")?.with_file_name("libibverbs");
    let nics: Vec<_> = nics.iter().filter(|nic| library.release() >= Some(nic.since)).collect();
    assert!(!nics.is_empty(), "the test must declare that it needs RdmaCore65");
    for nic in nics {
        let directory = tempfile::tempdir()?;
        nic.write_sysfs(directory.path())?;
        let variables = [
            ("LD_PRELOAD", nic.build(directory.path())),
            ("SYSFS_PATH", directory.path().into()),
            ("RDMAV_DRIVERS", providers.join(format!("lib{}", nic.provider))),
        ];
        env.peer_without_device(peer, variables)?.finish().with_context(|| format!("{nic:?}"))?;
    }
    Ok(())
}

/// # Safety
/// The stand-in's function of that name has the type `F`.
pub unsafe fn function<F: Copy>(name: &CStr) -> F {
    // SAFETY: the caller's promise, and a symbol that is there is a function pointer.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        assert!(!address.is_null(), "this driver has no {name:?}");
        std::mem::transmute_copy::<*mut c_void, F>(&address)
    }
}

/// A copy of the first page of a ring.
#[derive(Debug, PartialEq)]
pub struct Ring(pub Vec<u8>);

impl Ring {
    /// # Safety
    /// The queue pair of that number is alive, and has the default depths.
    pub unsafe fn of_sends(qp_num: u32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::read(qp_num, 0) }
    }

    /// # Safety
    /// As for [`Self::of_sends`].
    pub unsafe fn of_receives(qp_num: u32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::read(qp_num, 1) }
    }

    unsafe fn read(qp_num: u32, which: usize) -> Self {
        type Rings = [*const [u8; 4096]; 2];
        // SAFETY: that is the function's type, and the caller keeps the ring mapped.
        unsafe {
            let rings = function::<extern "C" fn(u32) -> *const Rings>(c"standin_rings")(qp_num);
            Self((*rings)[which].as_ref().expect("the driver knows where the ring is").to_vec())
        }
    }

    /// Where it has `bytes`.
    pub fn find(&self, bytes: &[u8]) -> Vec<usize> {
        (0..self.0.len()).filter(|&at| self.0[at..].starts_with(bytes)).collect()
    }

    /// Where it has `address`, in either byte order.
    pub fn find_address(&self, address: u64) -> Vec<usize> {
        [self.find(&address.to_le_bytes()), self.find(&address.to_be_bytes())].concat()
    }
}

/// Completes a queue pair's receive number `index` as a peer's write with an immediate value would.
///
/// # Safety
/// The receive is posted, and its CQ is alive, is the latest to be created, and has room.
pub unsafe fn receive_write(qp_num: u32, index: u32, len: u32, imm: u32) {
    // SAFETY: that is the function's type, and the caller's promise.
    unsafe {
        function::<extern "C" fn(u32, u32, u32, u32)>(c"standin_receive_write")(
            qp_num, index, len, imm,
        );
    }
}
