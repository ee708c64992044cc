//! libibverbs: finding it, and its function table.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::bindings::*;
use super::loader::{SharedObject, Symbol, file_of, library_variable, load_once};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::quirks::Release;

/// Names the libibverbs to load in place of the system's.
const OVERRIDE: &str = "VERBS_IBVERBS_LIB";

crate::__symbols! {
    /// The exported verbs. Many also exist at `IBVERBS_1.0` with other layouts, hence the versions.
    pub struct Verbs {
        ibv_fork_init: PFN_ibv_fork_init = "IBVERBS_1.1" since 0,
        ibv_is_fork_initialized: PFN_ibv_is_fork_initialized = "IBVERBS_1.13" since 35,
        ibv_get_device_list: PFN_ibv_get_device_list = "IBVERBS_1.1" since 0,
        ibv_free_device_list: PFN_ibv_free_device_list = "IBVERBS_1.1" since 0,
        ibv_get_device_guid: PFN_ibv_get_device_guid = "IBVERBS_1.1" since 0,
        ibv_open_device: PFN_ibv_open_device = "IBVERBS_1.1" since 0,
        ibv_close_device: PFN_ibv_close_device = "IBVERBS_1.1" since 0,
        ibv_query_device: PFN_ibv_query_device = "IBVERBS_1.1" since 0,
        ibv_query_port: PFN_ibv_query_port = "IBVERBS_1.1" since 0,
        ibv_query_port_speed: PFN_ibv_query_port_speed = "IBVERBS_1.16" since 62,
        ibv_query_pkey: PFN_ibv_query_pkey = "IBVERBS_1.1" since 0,
        ibv_query_gid: PFN_ibv_query_gid = "IBVERBS_1.1" since 0,
        _ibv_query_gid_ex: PFN__ibv_query_gid_ex = "IBVERBS_1.11" since 32,
        _ibv_query_gid_table: PFN__ibv_query_gid_table = "IBVERBS_1.11" since 32,
        ibv_get_async_event: PFN_ibv_get_async_event = "IBVERBS_1.1" since 0,
        ibv_ack_async_event: PFN_ibv_ack_async_event = "IBVERBS_1.1" since 0,
        ibv_alloc_pd: PFN_ibv_alloc_pd = "IBVERBS_1.1" since 0,
        ibv_dealloc_pd: PFN_ibv_dealloc_pd = "IBVERBS_1.1" since 0,
        ibv_reg_mr_iova2: PFN_ibv_reg_mr_iova2 = "IBVERBS_1.8" since 28,
        ibv_reg_dmabuf_mr: PFN_ibv_reg_dmabuf_mr = "IBVERBS_1.12" since 34,
        ibv_dereg_mr: PFN_ibv_dereg_mr = "IBVERBS_1.1" since 0,
        ibv_create_comp_channel: PFN_ibv_create_comp_channel = "IBVERBS_1.0" since 0,
        ibv_destroy_comp_channel: PFN_ibv_destroy_comp_channel = "IBVERBS_1.0" since 0,
        ibv_get_cq_event: PFN_ibv_get_cq_event = "IBVERBS_1.1" since 0,
        ibv_ack_cq_events: PFN_ibv_ack_cq_events = "IBVERBS_1.1" since 0,
        ibv_create_cq: PFN_ibv_create_cq = "IBVERBS_1.1" since 0,
        ibv_resize_cq: PFN_ibv_resize_cq = "IBVERBS_1.1" since 0,
        ibv_destroy_cq: PFN_ibv_destroy_cq = "IBVERBS_1.1" since 0,
        ibv_create_qp: PFN_ibv_create_qp = "IBVERBS_1.1" since 0,
        ibv_qp_to_qp_ex: PFN_ibv_qp_to_qp_ex = "IBVERBS_1.6" since 24,
        ibv_modify_qp: PFN_ibv_modify_qp = "IBVERBS_1.1" since 0,
        ibv_query_qp: PFN_ibv_query_qp = "IBVERBS_1.1" since 0,
        ibv_query_ece: PFN_ibv_query_ece = "IBVERBS_1.10" since 31,
        ibv_set_ece: PFN_ibv_set_ece = "IBVERBS_1.10" since 31,
        ibv_destroy_qp: PFN_ibv_destroy_qp = "IBVERBS_1.1" since 0,
        ibv_create_srq: PFN_ibv_create_srq = "IBVERBS_1.1" since 0,
        ibv_modify_srq: PFN_ibv_modify_srq = "IBVERBS_1.1" since 0,
        ibv_query_srq: PFN_ibv_query_srq = "IBVERBS_1.1" since 0,
        ibv_destroy_srq: PFN_ibv_destroy_srq = "IBVERBS_1.1" since 0,
        ibv_create_ah: PFN_ibv_create_ah = "IBVERBS_1.1" since 0,
        ibv_destroy_ah: PFN_ibv_destroy_ah = "IBVERBS_1.1" since 0,
        _ibv_query_comp_cntr_caps: PFN__ibv_query_comp_cntr_caps = "IBVERBS_1.18" since 65,
        ibv_create_comp_cntr: PFN_ibv_create_comp_cntr = "IBVERBS_1.18" since 65,
        ibv_destroy_comp_cntr: PFN_ibv_destroy_comp_cntr = "IBVERBS_1.18" since 65,
        ibv_set_comp_cntr: PFN_ibv_set_comp_cntr = "IBVERBS_1.18" since 65,
        ibv_set_err_comp_cntr: PFN_ibv_set_err_comp_cntr = "IBVERBS_1.18" since 65,
        ibv_inc_comp_cntr: PFN_ibv_inc_comp_cntr = "IBVERBS_1.18" since 65,
        ibv_inc_err_comp_cntr: PFN_ibv_inc_err_comp_cntr = "IBVERBS_1.18" since 65,
        ibv_read_comp_cntr: PFN_ibv_read_comp_cntr = "IBVERBS_1.18" since 65,
        ibv_read_err_comp_cntr: PFN_ibv_read_err_comp_cntr = "IBVERBS_1.18" since 65,
        ibv_qp_attach_comp_cntr: PFN_ibv_qp_attach_comp_cntr = "IBVERBS_1.18" since 65,
    }
}

/// A loaded libibverbs. Every [`Device`](crate::Device) belongs to one.
pub struct Library {
    pub(crate) verbs: Verbs,
    path: Option<PathBuf>,
    /// `None` for the verbs inside another library.
    object: Option<SharedObject>,
    /// It is exported, but no installed header declares it.
    sysfs_path: Symbol<unsafe extern "C" fn() -> *const c_char>,
    /// `ibv_dontfork_range`, of which the same is true.
    pub(crate) dontfork_range: Symbol<unsafe extern "C" fn(*mut c_void, usize) -> c_int>,
    /// `verbs_allow_disassociate_destroy`, which makes a destroy take the kernel's `EIO` for success.
    /// It is exported for providers, and `RDMAV_ALLOW_DISASSOC_DESTROY` sets it for a whole process.
    pub(crate) allow_disassociate_destroy: Option<&'static AtomicBool>,
    /// It has listed a device, and so has loaded its providers.
    has_listed: AtomicBool,
}

impl Library {
    /// Loads `libibverbs.so.1`, or the file that the variable `VERBS_IBVERBS_LIB` names, once.
    ///
    /// # Errors
    /// `NoLibrary` if the file cannot be loaded, or is no libibverbs.
    pub fn system() -> Result<&'static Self> {
        static SYSTEM: OnceLock<Library> = OnceLock::new();
        load_once(&SYSTEM, Self::load_system)
    }

    fn load_system() -> Result<Self> {
        let chosen = library_variable(OVERRIDE);
        let remedy = match chosen {
            Some(_) => format!("correct or unset {OVERRIDE}"),
            None => "install rdma-core (Debian: libibverbs1 ibverbs-providers; Fedora: libibverbs)"
                .to_owned(),
        };
        let no_library = |cause| Error::new(ErrorKind::NoLibrary, cause).with_remedy(&*remedy);
        // SAFETY: the file is libibverbs, by its soname or by the word of whoever runs us.
        let object = unsafe { SharedObject::open(&chosen.unwrap_or("libibverbs.so.1".into())) }
            .map_err(|why| no_library(format!("libibverbs could not be loaded: {why}")))?;
        // SAFETY: a versioned symbol of libibverbs has the type in its header.
        let mut library =
            unsafe { library_from(|name, version| object.address(name, Some(version))) };
        if library.verbs.ibv_get_device_list.get().is_err() {
            return Err(no_library("the loaded library is not libibverbs".to_owned()));
        }
        library.object = Some(object);
        // The symbol's version is private, and changes from release to release.
        let allow = object.address("verbs_allow_disassociate_destroy", None);
        // SAFETY: it is a C `bool`, in a library that is never unloaded.
        library.allow_disassociate_destroy = allow.map(|flag| unsafe { flag.cast().as_ref() });
        Ok(library)
    }

    /// The file that was loaded, with links resolved.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The release of rdma-core, such as 44, as the file's name gives it.
    pub fn release(&self) -> Option<u32> {
        self.exact_release().map(|release| release.major)
    }

    /// The address of anything that libibverbs exports, for a verb that this crate does not wrap.
    /// `version` is one such as `IBVERBS_1.14`, and `None` takes the default. The address stays valid
    /// for ever. Each object's `as_raw` gives the pointer to pass.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { ctx, pd, .. } = rig("mlx5");
    /// # let qp = rdma_verbs::Qp::builder(&pd, Rc::new(), &ctx.create_cq(8)?).build()?;
    /// use std::ffi::{c_int, c_void};
    /// type InOrder = unsafe extern "C" fn(qp: *mut c_void, opcode: u32, flags: u32) -> c_int;
    /// const IBV_WR_RDMA_WRITE: u32 = 0;
    ///
    /// let library = ctx.device().library();
    /// let address = library.symbol("ibv_query_qp_data_in_order", Some("IBVERBS_1.14"))?;
    /// // SAFETY: this is the function's type in verbs.h, and the queue pair is live.
    /// let answer = unsafe {
    ///     let in_order: InOrder = std::mem::transmute(address);
    ///     in_order(qp.as_raw(), IBV_WR_RDMA_WRITE, 0)
    /// };
    /// println!("a write's bytes land in order: {}", answer == 1);
    /// # assert_eq!(answer, 0);
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Unsupported` if the loaded release lacks it, or it is one of the header's inline functions. The
    /// verbs inside Intel's libhbl are found with `HblLibrary::symbol` instead.
    #[doc(alias = "dlsym", alias = "dlvsym")]
    pub fn symbol(&self, name: &str, version: Option<&str>) -> Result<NonNull<c_void>> {
        let Some(object) = self.object else {
            let error = Error::new(ErrorKind::Unsupported, "these verbs are part of libhbl");
            return Err(error.with_remedy("use `HblLibrary::symbol`"));
        };
        object.symbol("libibverbs", name, version)
    }

    pub(crate) fn exact_release(&self) -> Option<Release> {
        Release::of_file(self.path()?.file_name()?.to_str()?)
    }

    /// Refuses a first listing that would leave it without providers for good. It tries only once
    /// to load them, with a directory and a file open.
    pub(crate) fn prepare_listing(&self) -> Result<()> {
        if self.has_listed.load(Relaxed) { Ok(()) } else { super::descriptors::require(2) }
    }

    pub(crate) fn note_listing(&self) {
        self.has_listed.store(true, Relaxed);
    }

    /// Where it looks for devices: `/sys`, unless `SYSFS_PATH` or the simulator has moved that.
    pub(crate) fn sysfs(&self) -> Option<PathBuf> {
        let get = self.sysfs_path.get().ok()?;
        // SAFETY: the function has no preconditions, and its string is never freed.
        let path = unsafe { CStr::from_ptr(NonNull::new(get().cast_mut())?.as_ptr()) };
        Some(OsStr::from_bytes(path.to_bytes()).into())
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Library").field("path", &self.path).finish_non_exhaustive()
    }
}

/// A library whose verbs `find` looks up by name and version.
///
/// # Safety
/// What `find` returns has the type of the verb of that name, and is never unloaded.
pub unsafe fn library_from(find: impl Fn(&str, &str) -> Option<NonNull<c_void>>) -> Library {
    let path = find("ibv_get_device_list", "IBVERBS_1.1").and_then(file_of);
    let name = "ibv_get_sysfs_path";
    // SAFETY: the caller's promise.
    unsafe {
        let sysfs_path = Symbol::new(find(name, "IBVERBS_1.0"), name, 0);
        let name = "ibv_dontfork_range";
        let dontfork_range = Symbol::new(find(name, "IBVERBS_1.1"), name, 0);
        let (allow_disassociate_destroy, has_listed) = Default::default();
        Library {
            verbs: Verbs::load(find),
            path,
            object: None,
            sysfs_path,
            dontfork_range,
            allow_disassociate_destroy,
            has_listed,
        }
    }
}

/// Loads `soname` from the installation that the system's libibverbs came from, because a
/// provider works only with the libibverbs that it was built with.
///
/// # Safety
/// `soname` is one of rdma-core's libraries.
pub unsafe fn load_sibling(soname: &str, package: &str) -> Result<SharedObject> {
    let sibling = Library::system()?.path().map(|path| path.with_file_name(soname));
    let sibling = sibling.filter(|path| path.exists());
    // SAFETY: the caller's promise.
    unsafe { SharedObject::open(sibling.as_deref().map_or(OsStr::new(soname), Path::as_os_str)) }
        .map_err(|why| {
            Error::new(ErrorKind::NoLibrary, format!("{soname} could not be loaded: {why}"))
                .with_remedy(format!("install it with rdma-core (Debian: {package})"))
        })
}
