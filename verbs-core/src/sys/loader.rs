//! Loading shared libraries at run time. They are never unloaded.

use std::ffi::{CStr, CString, OsStr, OsString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::OnceLock;

use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// A loaded shared library.
#[derive(Clone, Copy, Debug)]
pub struct SharedObject(NonNull<c_void>);

// SAFETY: the dynamic loader is thread-safe, and the handle is never closed.
unsafe impl Send for SharedObject {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedObject {}

impl SharedObject {
    /// Loads a library by path, or by name from the loader's search path. The error is the
    /// loader's own message.
    ///
    /// # Safety
    /// The library's initialisers run, and must be harmless.
    pub unsafe fn open(name: &OsStr) -> Result<Self, String> {
        let name = CString::new(name.as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the name is a C string, and the caller vouches for the library.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        NonNull::new(handle).map(Self).ok_or_else(|| {
            // SAFETY: `dlerror` has no preconditions.
            let message = unsafe { libc::dlerror() };
            if message.is_null() {
                return "the dynamic loader gave no reason".to_owned();
            }
            // SAFETY: the message is a C string, valid until this thread's next loader call.
            unsafe { CStr::from_ptr(message) }.to_string_lossy().into_owned()
        })
    }

    /// The address of a symbol, at the given version or else the default one.
    pub fn address(self, name: &str, version: Option<&str>) -> Option<NonNull<c_void>> {
        let name = CString::new(name).ok()?;
        let version = version.map(CString::new).transpose().ok()?;
        // SAFETY: the handle is open and the strings are C strings.
        NonNull::new(unsafe {
            match version {
                Some(version) => libc::dlvsym(self.0.as_ptr(), name.as_ptr(), version.as_ptr()),
                None => libc::dlsym(self.0.as_ptr(), name.as_ptr()),
            }
        })
    }

    /// [`Self::address`], for a user. The error calls this object `library`.
    pub fn symbol(
        self,
        library: &str,
        name: &str,
        version: Option<&str>,
    ) -> Result<NonNull<c_void>> {
        self.address(name, version).ok_or_else(|| {
            let wanted =
                version.map_or_else(|| name.to_owned(), |version| format!("{name}@{version}"));
            Error::new(
                ErrorKind::Unsupported,
                format!("the loaded {library} has no symbol {wanted:?}"),
            )
            .with_remedy("it may need a later release, or be an inline function of the header")
        })
    }
}

/// What `load` gave when it first succeeded. A failure is not kept, since its cause may pass.
pub fn load_once<T>(cell: &OnceLock<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(loaded) => Ok(loaded),
        // Threads that race here get the same library from the dynamic loader.
        None => load().map(|loaded| cell.get_or_init(|| loaded)).map_err(super::descriptors::blame),
    }
}

/// The file, with links resolved, that the loaded `address` came from.
pub fn file_of(address: NonNull<c_void>) -> Option<PathBuf> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address and fills `info`, for which zeroes are valid too. The
    // name lives as long as the library, which is for ever.
    let name = unsafe {
        libc::dladdr(address.as_ptr(), info.as_mut_ptr());
        CStr::from_ptr(NonNull::new(info.assume_init().dli_fname.cast_mut())?.as_ptr())
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
}

/// A variable that names code to load: ignored when empty, and in a set-id process.
pub fn library_variable(name: &str) -> Option<OsString> {
    // SAFETY: `getauxval` has no preconditions.
    let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    std::env::var_os(name).filter(|value| !privileged && !value.is_empty())
}

/// A function that the loaded release may lack.
#[derive(Clone, Copy, Debug)]
pub struct Symbol<F> {
    function: Option<F>,
    name: &'static str,
    since: u32,
}

impl<F: Copy> Symbol<F> {
    /// Wraps what a look-up found. `since` is the first release of rdma-core that has it.
    ///
    /// # Safety
    /// `F` is the function pointer type of the symbol at `address`.
    pub unsafe fn new(address: Option<NonNull<c_void>>, name: &'static str, since: u32) -> Self {
        const { assert!(size_of::<F>() == size_of::<NonNull<c_void>>()) };
        // SAFETY: the caller vouches for the type, and the sizes agree.
        let function = address.map(|address| unsafe { std::mem::transmute_copy(&address) });
        Self { function, name, since }
    }

    /// The function, or an `Unsupported` error that says which release has it.
    #[inline]
    pub fn get(&self) -> Result<F> {
        self.function.ok_or_else(|| missing(self.name, self.since))
    }

    /// The function with its name, as a [`Handle`](crate::handle::Handle) takes it.
    pub fn named(&self) -> Result<(&'static str, F)> {
        Ok((self.name, self.get()?))
    }
}

#[cold]
fn missing(name: &'static str, since: u32) -> Error {
    let error = Error::new(ErrorKind::Unsupported, "the loaded library lacks this function");
    match since {
        0 => error.with_verb(name),
        _ => error.with_verb(name).with_remedy(format!("it needs rdma-core {since} or later")),
    }
}

/// Defines a table of [`Symbol`]s. A line is `name: Type = "VERSION" since RELEASE`, where release
/// 0 stands for "always there".
#[doc(hidden)]
#[macro_export]
macro_rules! __symbols {
    (
        $(#[$meta:meta])*
        $vis:vis struct $table:ident {
            $($name:ident: $type:ty = $version:literal since $since:literal,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Debug)]
        #[allow(missing_docs)]
        $vis struct $table {
            $(pub $name: $crate::provider::Symbol<$type>,)*
        }

        impl $table {
            /// Looks up each function by its name and version.
            ///
            /// # Safety
            /// What `find` returns has the declared type, and is never unloaded.
            $vis unsafe fn load(
                find: impl Fn(&str, &str) -> Option<::std::ptr::NonNull<::std::ffi::c_void>>,
            ) -> Self {
                Self {$(
                    // SAFETY: the caller vouches for the type.
                    $name: unsafe {
                        let name = stringify!($name);
                        $crate::provider::Symbol::new(find(name, $version), name, $since)
                    },
                )*}
            }
        }
    };
}
