//! Stands between libibverbs and the kernel.
//!
//! The crate exports no symbol and runs no constructor. When the first device is asked for, it
//! loads libibverbs and redirects a few of that library's own imports, so the rest of the process
//! never meets the simulator (but for the program's own `opendir`, by which it lists a port's
//! counters, and its `open` once there is an hbl device).
//! This works however the library was loaded and the program linked.

mod cm_hooks;
mod hooks;
mod imports;
pub(crate) mod paths;
mod sysfs;

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use crate::cm::Manager;
use crate::nic::Shared;
use crate::nic::port::{Layer, Port};
use crate::pci::{Address, Function};
use crate::sys::{Reply, errno_of, lock};
use crate::{Builder, Devices, Error};
use imports::Library;
use sysfs::{Place, Tree};

const LIBRARY: &CStr = c"libibverbs.so.1";

type SysfsPath = unsafe extern "C" fn() -> *const c_char;

/// `ibv_get_sysfs_path`, once the hooks are in place.
static LIBIBVERBS: OnceLock<SysfsPath> = OnceLock::new();
static START_ON_FIRST_USE: AtomicBool = AtomicBool::new(false);
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());

/// The simulator's state in one process. A forked child has none of its parent's threads and may
/// have inherited held locks, so it starts afresh.
struct Process {
    id: u32,
    /// The devices that `VERBS_SIM` asked of the preloaded library.
    preloaded: OnceLock<Option<Devices>>,
    sysfs: Mutex<Option<Sysfs>>,
    /// Devices by the path of their device files.
    files: Mutex<HashMap<String, DeviceFile>>,
    descriptors: Mutex<HashMap<RawFd, Descriptor>>,
    latest_node: Mutex<Option<u16>>,
    manager: Mutex<Manager>,
}

struct Sysfs {
    tree: Tree,
    root: &'static CStr,
    nics: Vec<(Place, Arc<Shared>)>,
    /// Whether a program has looked at the tree, which has since had counters and empty GIDs.
    is_complete: bool,
    next_file: u32,
    next_name: HashMap<&'static str, u32>,
}

#[derive(Clone)]
enum DeviceFile {
    Verbs(Arc<Shared>),
    /// A file that a provider opens and only passes on.
    Companion,
}

/// A descriptor that libibverbs holds: an open device, or one of its completion channels.
#[derive(Clone)]
struct Descriptor {
    device: Arc<Shared>,
    context: u32,
    channel: Option<u32>,
}

/// Where a device shows.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub place: Place,
    paths: Vec<String>,
    process: u32,
}

fn process() -> &'static Process {
    let id = std::process::id();
    loop {
        let current = PROCESS.load(Ordering::Acquire);
        // SAFETY: the pointer is null or a leaked box.
        if let Some(process) = unsafe { current.as_ref() }.filter(|process| process.id == id) {
            return process;
        }
        let fresh = Box::leak(Box::new(Process {
            id,
            preloaded: OnceLock::new(),
            sysfs: Mutex::default(),
            files: Mutex::default(),
            descriptors: Mutex::default(),
            latest_node: Mutex::default(),
            manager: Mutex::default(),
        }));
        let _ = PROCESS.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

/// Whether this copy of the simulator is the preloaded library, and has been asked for devices.
pub(crate) fn is_preloaded() -> bool {
    START_ON_FIRST_USE.load(Ordering::Acquire)
}

/// The node that this process's newest device has on its fabric.
pub(crate) fn latest_node() -> &'static Mutex<Option<u16>> {
    &process().latest_node
}

/// This process's connection manager. Its lock comes before any device's.
pub(crate) fn manager() -> MutexGuard<'static, Manager> {
    lock(&process().manager)
}

static ATTACHING: Mutex<()> = Mutex::new(());

fn attach(prefix: &str) -> std::io::Result<()> {
    let _one_at_a_time = lock(&ATTACHING);
    Library::loaded(prefix).iter().try_for_each(hooks::attach)
}

/// Hooks librdmacm, if it has been loaded. It lists the devices before it opens its own file.
fn attach_librdmacm() -> std::io::Result<()> {
    if Library::loaded("librdmacm.so").is_empty() {
        return Ok(());
    }
    // This waits for a thread that is still loading the library, and keeps that from being unloaded.
    // SAFETY: the name is a C string, and nothing new is loaded.
    unsafe { libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    let _one_at_a_time = lock(&ATTACHING);
    Library::loaded("librdmacm.so").iter().try_for_each(cm_hooks::attach)
}

fn attach_program(attach: fn(&Library) -> std::io::Result<()>) -> std::io::Result<()> {
    let _one_at_a_time = lock(&ATTACHING);
    // The loader lists the program first.
    Library::loaded("").first().map_or(Ok(()), attach)
}

fn libibverbs() -> Result<SysfsPath, Error> {
    let load = || {
        // SAFETY: the names are C strings, the library is never closed, and dlerror describes the
        // failure just before it.
        let function = unsafe {
            let handle = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW);
            if handle.is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
            }
            libc::dlsym(handle, c"ibv_get_sysfs_path".as_ptr())
        };
        if function.is_null() {
            return Err("it lacks ibv_get_sysfs_path".into());
        }
        attach("libibverbs.so").map_err(|error| error.to_string())?;
        hooks::wake_earlier_copy();
        // SAFETY: this is the function's type in driver.h.
        Ok(unsafe { transmute::<*mut c_void, SysfsPath>(function) })
    };
    if let Some(&loaded) = LIBIBVERBS.get() {
        return Ok(loaded);
    }
    // A failure is not kept, since it may be for want of descriptors.
    load().map(|loaded| *LIBIBVERBS.get_or_init(|| loaded)).map_err(Error::Library)
}

fn current_root(sysfs_path: SysfsPath) -> &'static CStr {
    // SAFETY: the function has no preconditions, and its string is never freed.
    unsafe { CStr::from_ptr(sysfs_path()) }
}

/// libibverbs reads `SYSFS_PATH` once and keeps the pointer. Replacing that pointer needs no
/// `setenv`, which would race with other threads, and works after the library's first use.
fn move_root(sysfs_path: SysfsPath, root: &'static CStr) -> Result<(), Error> {
    let (old, new) = (current_root(sysfs_path).as_ptr(), root.as_ptr());
    if old != new {
        for library in Library::loaded("libibverbs.so") {
            library.replace_pointer(old.addr(), new.expose_provenance());
        }
    }
    if current_root(sysfs_path) == root {
        return Ok(());
    }
    Err(Error::Library("this build keeps its sysfs path where it cannot be moved".into()))
}

fn with_sysfs<T>(action: impl FnOnce(&mut Sysfs) -> Result<T, Error>) -> Result<T, Error> {
    extern "C" fn at_exit() {
        if let Some(sysfs) = lock(&process().sysfs).take() {
            paths::on_the_host(|| sysfs.tree.destroy());
        }
    }
    static FIRST_ROOT: OnceLock<&CStr> = OnceLock::new();

    let sysfs_path = libibverbs()?;
    let mut sysfs = lock(&process().sysfs);
    if let Some(sysfs) = &mut *sysfs {
        return action(sysfs);
    }
    let first = FIRST_ROOT.get_or_init(|| {
        // SAFETY: the handler is an ordinary function, and libc runs it before unloading us.
        unsafe { libc::atexit(at_exit) };
        current_root(sysfs_path)
    });
    let tree = Tree::create().map_err(Error::system("create a directory under TMPDIR"))?;
    tree.link_devices_of(Path::new(OsStr::from_bytes(first.to_bytes())));
    let root = CString::new(tree.root.as_os_str().as_bytes()).unwrap_or_default();
    let root = Box::leak(root.into_boxed_c_str());
    move_root(sysfs_path, root)?;
    action(sysfs.insert(Sysfs {
        tree,
        root,
        nics: Vec::new(),
        is_complete: false,
        next_file: 1000,
        next_name: HashMap::new(),
    }))
}

/// Gives a device a name, and shows it to libibverbs.
pub(crate) fn publish(device: &Arc<Shared>, options: &Builder) -> Result<Entry, Error> {
    const ETHERNET: u32 = 0x02_0000;
    const INFINIBAND: u32 = 0x02_0700;
    let (spec, path) = (device.lock().core.spec.clone(), options.pci_path()?);
    let function = Function {
        vendor: spec.pci_vendor as u16,
        device: spec.pci_device as u16,
        class: if spec.layer == Layer::InfiniBand { INFINIBAND } else { ETHERNET },
        driver: Some(spec.kernel_driver.into()),
        numa_node: options.numa_node,
    };
    if spec.companion.is_some() {
        attach_program(hooks::attach_program).map_err(Error::system("hook the program's open"))?;
    }
    if !is_preloaded() {
        attach_program(hooks::attach_counters)
            .map_err(Error::system("hook the program's opendir"))?;
    }
    if spec.has_cm {
        attach_librdmacm().map_err(Error::system("hook librdmacm"))?;
    }
    with_sysfs(|sysfs| {
        let Sysfs { tree, nics, next_file, next_name, .. } = sysfs;
        let (address, function) = tree.plug(&path, &function)?;
        let index = next_name.entry(spec.name_prefix).or_default();
        while tree.has_device(&format!("{}{index}", spec.name_prefix)) {
            *index += 1;
        }
        while tree.has_file(&format!("uverbs{next_file}")) {
            *next_file += 1;
        }
        let (name, file) = (format!("{}{index}", spec.name_prefix), format!("uverbs{next_file}"));
        let mut files =
            vec![(format!("/dev/infiniband/{file}"), DeviceFile::Verbs(device.clone()))];
        files.extend(spec.companion.map(|c| (format!("{}{index}", c.path), DeviceFile::Companion)));
        *index += 1;
        *next_file += 1;
        let place = Place { name, file, address, function };
        if let Err(cause) = tree.add(&place, &device.lock().core) {
            tree.remove(&place);
            return Err(Error::system("write the device's files")(cause));
        }
        nics.push((place.clone(), device.clone()));
        let paths = files.iter().map(|(path, _)| path.clone()).collect();
        lock(&process().files).extend(files);
        Ok(Entry { place, paths, process: process().id })
    })
}

/// Shows a PCI function that is no NIC, and returns its address and its directory.
pub(crate) fn plug(path: &[Address], function: &Function) -> Result<(Address, PathBuf), Error> {
    with_sysfs(|Sysfs { tree, .. }| {
        tree.plug(path, function).map(|(address, directory)| (address, tree.root.join(directory)))
    })
}

pub(crate) fn unplug(address: Address) {
    if let Some(sysfs) = &mut *lock(&process().sysfs) {
        sysfs.tree.unplug(address);
    }
}

impl Entry {
    /// False in a forked child, which must leave its parent's devices alone.
    pub fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    pub fn withdraw(&self) {
        lock(&process().files).retain(|path, _| !self.paths.contains(path));
        if let Some(sysfs) = &mut *lock(&process().sysfs)
            && let Some(index) = self.index_in(sysfs)
        {
            sysfs.nics.remove(index);
            sysfs.tree.remove(&self.place);
        }
    }

    fn index_in(&self, sysfs: &Sysfs) -> Option<usize> {
        sysfs.nics.iter().position(|(place, _)| place.file == self.place.file)
    }

    /// Rewrites some files of a port that has changed, unless the device has been withdrawn.
    pub fn show(
        &self,
        number: u8,
        write: impl FnOnce(&Tree, &Place, &Port) -> std::io::Result<()>,
    ) {
        if let Some(sysfs) = &*lock(&process().sysfs)
            && let Some(index) = self.index_in(sysfs)
            && let Ok(port) = sysfs.nics[index].1.lock().core.port(number)
            && let Err(error) = write(&sysfs.tree, &self.place, port)
        {
            eprintln!("verbs-sim: cannot update the files of {}: {error}", self.place.name);
        }
    }
}

/// Whether libibverbs leaves the device out of its list, as it does if it has no provider for it.
pub(crate) fn is_left_out(name: &str) -> bool {
    type List = unsafe extern "C" fn(*mut c_int) -> *mut *mut c_void;
    type Name = unsafe extern "C" fn(*mut c_void) -> *const c_char;
    type Free = unsafe extern "C" fn(*mut *mut c_void);
    // The preloaded library makes its devices in the middle of a listing.
    if is_preloaded() {
        return false;
    }
    // SAFETY: the library is loaded, and these are the functions' types in verbs.h. The list has
    // `count` devices, which live until it is freed.
    unsafe {
        let library = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let find = |symbol: &CStr| libc::dlsym(library, symbol.as_ptr());
        let (Some(list), Some(name_of), Some(free)) = (
            transmute::<*mut c_void, Option<List>>(find(c"ibv_get_device_list")),
            transmute::<*mut c_void, Option<Name>>(find(c"ibv_get_device_name")),
            transmute::<*mut c_void, Option<Free>>(find(c"ibv_free_device_list")),
        ) else {
            return false;
        };
        let mut count = 0;
        let devices = list(&mut count);
        if devices.is_null() {
            return false;
        }
        let listed = std::slice::from_raw_parts(devices, count as usize)
            .iter()
            .any(|&device| CStr::from_ptr(name_of(device)).to_bytes() == name.as_bytes());
        free(devices);
        !listed
    }
}

/// From now on libibverbs lists simulated devices only.
pub(crate) fn hide_other_devices() -> Result<(), Error> {
    with_sysfs(|sysfs| {
        sysfs.tree.unlink_foreign_devices();
        Ok(())
    })
}

/// Puts the hooks in place, and leaves the devices until libibverbs looks for them.
pub(crate) fn start_on_first_use() -> Result<(), Error> {
    START_ON_FIRST_USE.store(true, Ordering::Release);
    load_libibverbs()
}

pub(crate) fn load_libibverbs() -> Result<(), Error> {
    libibverbs().map(drop)
}

fn start_if_asked() {
    if is_preloaded() {
        process().preloaded.get_or_init(|| {
            paths::on_the_host(crate::start_from_env).map(Some).unwrap_or_else(|error| {
                eprintln!("verbs-sim: {error}");
                // A mistyped option must not send the program to real hardware.
                let _ = paths::on_the_host(hide_other_devices);
                None
            })
        });
    }
}

fn before_listing() {
    start_if_asked();
    if let Err(error) = attach_librdmacm() {
        eprintln!("verbs-sim: cannot hook librdmacm: {error}");
    }
    // A thread that first used libibverbs just as the root moved may have moved it back.
    let root = lock(&process().sysfs).as_ref().map(|sysfs| sysfs.root);
    if let (Some(root), Some(sysfs_path)) = (root, LIBIBVERBS.get()) {
        let _ = move_root(*sysfs_path, root);
    }
}

fn device_file(path: &CStr) -> Option<DeviceFile> {
    let path = path.to_str().ok().filter(|path| path.starts_with("/dev/"))?;
    // A forked child may open a device from its parent's list.
    start_if_asked();
    lock(&process().files).get(path).cloned()
}

fn open(file: DeviceFile) -> Reply<RawFd> {
    let DeviceFile::Verbs(device) = file else {
        let null = std::fs::File::options().read(true).write(true).open("/dev/null");
        return null.map(IntoRawFd::into_raw_fd).map_err(errno_of);
    };
    let companion = device.lock().core.spec.companion;
    if let Some(companion) = companion {
        attach(companion.library).map_err(errno_of)?;
    }
    let (context, fd) = device.lock().core.open_context()?;
    device.wake();
    let fd = fd.into_raw_fd();
    lock(&process().descriptors).insert(fd, Descriptor { device, context, channel: None });
    Ok(fd)
}

fn context_of(fd: RawFd) -> Option<Descriptor> {
    lock(&process().descriptors).get(&fd).filter(|file| file.channel.is_none()).cloned()
}

fn command(file: &Descriptor, header: u64) -> Reply {
    let channel = crate::uverbs::ioctl(&mut file.device.lock(), file.context, header)?;
    if let Some((fd, handle)) = channel {
        lock(&process().descriptors)
            .insert(fd, Descriptor { channel: Some(handle), ..file.clone() });
    }
    Ok(())
}

fn before_close(fd: RawFd) {
    let Some(file) = lock(&process().descriptors).remove(&fd) else { return };
    let mut nic = file.device.lock();
    match file.channel {
        Some(handle) => nic.core.close_channel(handle),
        None => nic.close_context(file.context),
    }
}
