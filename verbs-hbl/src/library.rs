//! Finding libhbl, and telling its ABIs apart.

use std::ffi::{OsStr, OsString, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::{Mutex, OnceLock};

use verbs_core::provider::{
    ErrorExt, SharedObject, file_of, library_from, library_variable, list_devices, load_once, lock,
};
use verbs_core::sys::descriptors;
use verbs_core::{Device, Error, ErrorKind, Library, Result};

use crate::sys::Functions;

/// Names the libhbl to load, in place of a search.
const OVERRIDE: &str = "VERBS_HBL_LIB";

/// Every library that has been loaded. None is ever unloaded.
static LOADED: Mutex<Vec<&'static HblLibrary>> = Mutex::new(Vec::new());

/// Which of the interfaces that share libhbl's function names a library has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Abi {
    /// Habana's fork of rdma-core: an ordinary provider of libibverbs.
    Public,
    /// Intel's releases 1.16 to 1.18. All of Intel's have their own core verbs, `hlibv_*`.
    Shipped1_16,
    /// Intel's release 1.19.
    Shipped1_19,
    /// Intel's releases from 1.20 on. The latest that is known is 1.21.
    Shipped1_20,
}

impl Abi {
    /// The ABI of a library with these symbols, or why it is none that we know.
    fn of(has: impl Fn(&str) -> bool) -> Result<Self, &'static str> {
        let marks = [
            "hlibv_get_device_list",
            "hbldv_reserve_coll_qps",
            "hbldv_migrate_qp",
            "hbldv_query_device_temp",
        ];
        match marks.map(&has) {
            _ if !has("hbldv_open_device") => Err("it has no hbldv_open_device"),
            [false, false, false, false] => Ok(Self::Public),
            [true, true, false, false] => Ok(Self::Shipped1_16),
            [true, true, true, true] => Ok(Self::Shipped1_19),
            [true, true, true, false] => Ok(Self::Shipped1_20),
            _ => Err("its symbols match neither the public ABI nor any release of Intel's"),
        }
    }
}

impl fmt::Display for Abi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Public => "public",
            Self::Shipped1_16 => "shipped, 1.16 to 1.18",
            Self::Shipped1_19 => "shipped, 1.19",
            Self::Shipped1_20 => "shipped, 1.20 or later",
        })
    }
}

/// A loaded libhbl. [`HblContext::open`](crate::HblContext::open) finds one by itself.
pub struct HblLibrary {
    pub(crate) functions: Functions,
    /// The core verbs that go with it.
    verbs: &'static Library,
    object: SharedObject,
    abi: Abi,
    path: Option<PathBuf>,
    /// The address of one of its functions, which tells it from other copies.
    identity: usize,
}

impl HblLibrary {
    /// Loads the file that the variable `VERBS_HBL_LIB` names, once. Without that it takes the first
    /// of `$RDMA_CORE_LIB/libhbl.so`, `libhbl.so`,
    /// `/opt/habanalabs/rdma-core/src/build/lib/libhbl.so` and `libhbl.so.1`.
    ///
    /// # Errors
    /// `NoLibrary` if none of the files is a libhbl that can be loaded.
    pub fn system() -> Result<&'static Self> {
        static SYSTEM: OnceLock<&'static HblLibrary> = OnceLock::new();
        let load = || {
            let (files, remedy) = match library_variable(OVERRIDE) {
                Some(file) => (vec![file], format!("correct or unset {OVERRIDE}")),
                None => (
                    usual_places(library_variable("RDMA_CORE_LIB")),
                    format!("install Intel's habanalabs-rdma-core, or name the file in {OVERRIDE}"),
                ),
            };
            // SAFETY: each file is libhbl, by its name or by the word of whoever runs us.
            unsafe { Self::first_of(&files) }.map_err(|error| error.with_remedy(remedy))
        };
        load_once(&SYSTEM, load).copied()
    }

    /// Loads the library at `path`, whatever the environment says. Open one of its
    /// [`devices`](Self::devices) with [`HblContext::open_with`](crate::HblContext::open_with).
    ///
    /// # Errors
    /// `NoLibrary` if the file cannot be loaded, or is no libhbl.
    ///
    /// # Safety
    /// Loading runs the file's initialisers, which must be harmless. If it has the symbols of
    /// libhbl, it must be one.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<&'static Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::first_of(&[path.as_ref().into()]) }.map_err(descriptors::blame)
    }

    /// Its interface.
    pub fn abi(&self) -> Abi {
        self.abi
    }

    /// The file that was loaded, with links resolved.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The address of anything that it exports, for a function that this crate does not wrap. Give a
    /// `version` only for the [public ABI](Abi::Public). See [`Library::symbol`].
    ///
    /// # Errors
    /// `Unsupported` if it lacks the symbol.
    #[doc(alias = "dlsym", alias = "dlvsym")]
    pub fn symbol(&self, name: &str, version: Option<&str>) -> Result<NonNull<c_void>> {
        self.object.symbol("libhbl", name, version)
    }

    /// Its devices, sorted by name. The list is never empty. [`Device::list`] does not have those of
    /// Intel's library.
    ///
    /// # Errors
    /// `NoDevice` if it has none.
    #[doc(alias = "hlibv_get_device_list")]
    pub fn devices(&self) -> Result<Vec<Device>> {
        let mut devices = match list_devices(self.verbs) {
            // The kernel has no RDMA support at all.
            Err(error) if error.errno() == Some(libc::ENOSYS) => Vec::new(),
            listed => listed?,
        };
        devices.retain(|device| self.drives(device));
        if devices.is_empty() {
            return Err(Error::new(ErrorKind::NoDevice, "libhbl lists no device")
                .with_remedy("load the kernel modules habanalabs and habanalabs_ib"));
        }
        Ok(devices)
    }

    /// The library that drives `device`.
    pub(crate) fn of(device: &Device) -> Option<&'static Self> {
        let loaded = lock(&LOADED).iter().copied().find(|library| library.drives(device));
        // libibverbs may have loaded the public one as a provider, without our knowing.
        loaded.or_else(|| Self::system().ok().filter(|library| library.drives(device)))
    }

    fn drives(&self, device: &Device) -> bool {
        std::ptr::eq(device.library(), self.verbs)
            && self.functions.hbldv_is_supported.get().is_ok_and(|is_supported| {
                // SAFETY: the device is live, and came from this library's own core verbs.
                unsafe { is_supported(device.as_raw().cast()) }
            })
    }

    /// # Safety
    /// As for [`load`](Self::load), of each file.
    unsafe fn first_of(files: &[OsString]) -> Result<&'static Self> {
        let mut tried = Vec::new();
        for file in files {
            // SAFETY: the caller's promise.
            match unsafe { Self::open(file) } {
                Ok(library) => return Ok(library),
                Err(why) => {
                    let file = file.display();
                    let why = why.strip_prefix(&format!("{file}: ")).unwrap_or(&why);
                    tried.push(format!("{file} ({why})"));
                }
            }
        }
        let cause = format!("libhbl could not be loaded; tried {}", tried.join(", "));
        Err(Error::new(ErrorKind::NoLibrary, cause))
    }

    /// # Safety
    /// As for [`load`](Self::load).
    unsafe fn open(file: &OsStr) -> Result<&'static Self, String> {
        // The loader would take an empty name for the program itself.
        if file.is_empty() {
            return Err("the path is empty".into());
        }
        // SAFETY: the caller's promise.
        let object = unsafe { SharedObject::open(file) }?;
        let unknown = |why: &str| format!("it is no libhbl that we know: {why}");
        let abi = Abi::of(|name| object.address(name, None).is_some()).map_err(unknown)?;
        let (lacking, entry) = (std::cell::RefCell::new(Vec::new()), std::cell::Cell::new(None));
        let find = |name: &str, version: &str| {
            let version = (abi == Abi::Public).then_some(version);
            let address = object.address(name, version);
            match (address, version) {
                (Some(_), _) => entry.set(address),
                (None, Some(version)) => lacking.borrow_mut().push(format!("{name}@{version}")),
                (None, None) => lacking.borrow_mut().push(name.to_owned()),
            }
            address
        };
        // SAFETY: these functions have the same types in every ABI.
        let functions = unsafe { Functions::load(find) };
        let (lacking, entry) = (lacking.into_inner(), entry.get());
        let Some(entry) = entry.filter(|_| lacking.is_empty()) else {
            return Err(unknown(&format!("it lacks {}", lacking.join(", "))));
        };

        let (mut loaded, identity) = (lock(&LOADED), entry.addr().get());
        if let Some(known) = loaded.iter().find(|library| library.identity == identity) {
            return Ok(known);
        }
        let verbs = match abi {
            Abi::Public => system_verbs(object)?,
            // SAFETY: Intel's `hlibv_*` are the verbs of rdma-core 53 under other names.
            _ => Box::leak(Box::new(unsafe {
                library_from(|name, _| object.address(&name.replacen("ibv_", "hlibv_", 1), None))
            })),
        };
        let path = file_of(entry);
        let library = &*Box::leak(Box::new(Self { functions, verbs, object, abi, path, identity }));
        loaded.push(library);
        Ok(library)
    }
}

impl fmt::Debug for HblLibrary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("HblLibrary");
        fields.field("abi", &self.abi).field("path", &self.path).finish_non_exhaustive()
    }
}

/// Where Intel's software looks, and then the public library's soname.
fn usual_places(directory: Option<OsString>) -> Vec<OsString> {
    let chosen = directory.map(|directory| Path::new(&directory).join("libhbl.so").into());
    let fixed = ["libhbl.so", "/opt/habanalabs/rdma-core/src/build/lib/libhbl.so", "libhbl.so.1"];
    chosen.into_iter().chain(fixed.map(OsString::from)).collect()
}

/// The core's libibverbs, if that is the one that the public `libhbl` has registered with.
fn system_verbs(libhbl: SharedObject) -> Result<&'static Library, String> {
    let system = Library::system().map_err(|error| error.to_string())?;
    let its_own = libhbl.address("ibv_get_device_list", Some("IBVERBS_1.1")).and_then(file_of);
    if its_own.as_deref() == system.path() {
        return Ok(system);
    }
    Err(format!("its libibverbs is {its_own:?}, but {:?} is in use", system.path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_sets_of_symbols_are_recognised() {
        let of = |names: &str| Abi::of(|name| names.split(' ').any(|known| known == name)).ok();
        let shipped = "hbldv_open_device hlibv_get_device_list hbldv_reserve_coll_qps";
        assert_eq!(of("hbldv_open_device"), Some(Abi::Public));
        assert_eq!(of(shipped), Some(Abi::Shipped1_16));
        assert_eq!(of(&format!("{shipped} hbldv_migrate_qp")), Some(Abi::Shipped1_20));
        let both = format!("{shipped} hbldv_migrate_qp hbldv_query_device_temp");
        assert_eq!(of(&both), Some(Abi::Shipped1_19));

        assert_eq!(of("ibv_get_device_list"), None);
        assert_eq!(of("hbldv_open_device hbldv_migrate_qp"), None);
        assert_eq!(of("hbldv_open_device hlibv_get_device_list"), None);
        assert_eq!(of(&format!("{shipped} hbldv_query_device_temp")), None);
    }

    #[test]
    fn intels_variable_comes_before_the_fixed_places() {
        let (plain, chosen) = (usual_places(None), usual_places(Some("/lib64".into())));
        assert_eq!(chosen[0], "/lib64/libhbl.so");
        assert_eq!(chosen[1..], plain);
    }
}
