//! libc's functions that take a path. Each hands the next library the simulator's file in place of
//! the kernel's. Many are cancellation points, so all of them let a thread unwind.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use verbs_sim::{restore_path, translate_path};

type Path = *const c_char;
/// A pointer to a structure that is only passed on.
type Opaque = *mut c_void;

/// The function of this name that the program would have called without this library, or null.
fn next(name: &CStr, cache: &AtomicPtr<c_void>) -> *mut c_void {
    let mut function = cache.load(Ordering::Relaxed);
    if function.is_null() {
        // SAFETY: the names are C strings.
        unsafe {
            // Before glibc 2.36, `dlsym` finds the old `realpath`, which cannot allocate.
            #[cfg(target_env = "gnu")]
            if name == c"realpath" {
                function = libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), c"GLIBC_2.3".as_ptr());
            }
            if function.is_null() {
                function = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
            }
        }
        cache.store(function, Ordering::Relaxed);
    }
    function
}

/// Fails as a function that libc lacks.
fn missing<T>(failure: T) -> T {
    // SAFETY: the location is this thread's errno.
    unsafe { *libc::__errno_location() = libc::ENOSYS };
    failure
}

/// glibc offers `stat` from 2.33 on, and `__xstat` before. The kernel has the same structure.
unsafe fn status_of(directory: c_int, path: Path, status: Opaque, flags: c_int) -> c_int {
    // SAFETY: the caller keeps the contract of fstatat(2).
    unsafe { libc::syscall(libc::SYS_newfstatat, directory, path, status, flags) as c_int }
}

/// Turns a path that libc has returned into the kernel's, in place.
///
/// # Safety
/// `path` is null or a writable C string.
unsafe fn restored(path: *mut c_char) -> *mut c_char {
    // SAFETY: the caller's promise, and the new string is no longer than the old.
    unsafe {
        if !path.is_null()
            && let Some(kernels) = restore_path(CStr::from_ptr(path))
            && kernels.count_bytes() <= libc::strlen(path)
        {
            libc::strcpy(path, kernels.as_ptr());
        }
    }
    path
}

/// # Safety
/// `found` is what a `glob` that returned `result` has filled in.
unsafe fn restored_matches(result: c_int, found: *mut libc::glob_t) -> c_int {
    if result == 0 {
        // SAFETY: after the reserved slots come `gl_pathc` strings, which libc has allocated.
        unsafe {
            for index in 0..(*found).gl_pathc {
                restored(*(*found).gl_pathv.add((*found).gl_offs + index));
            }
        }
    }
    result
}

/// Exports each name with the signature. `path` names the argument to translate, `else` gives the
/// result where libc lacks the function, and `then` amends the result.
macro_rules! export {
    ($([$($name:ident)+] $signature:tt -> $result:ty, $rest:tt;)+) => {
        $($(export!(@one $name $signature -> $result, $rest);)+)+
    };
    (@one $name:ident($($argument:ident: $type:ty),+) -> $result:ty,
        { $path:ident, else $otherwise:expr $(, then $amend:expr)? }) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),+) -> $result {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
            type Function = unsafe extern "C-unwind" fn($($type),+) -> $result;
            // SAFETY: the caller keeps the contract of libc's function, which has this type. On the
            // 64-bit Linux ABIs a variadic integer, such as a mode, is passed like a named one.
            unsafe {
                let name = concat!(stringify!($name), "\0").as_bytes();
                let function = next(CStr::from_bytes_with_nul_unchecked(name), &NEXT);
                let call = |$path: Path| match function.is_null() {
                    true => $otherwise,
                    false => std::mem::transmute::<*mut c_void, Function>(function)($($argument),+),
                };
                let ours = if $path.is_null() { None } else { translate_path(CStr::from_ptr($path)) };
                let result = match ours {
                    Some(ours) => call(ours.as_ptr()),
                    None => call($path),
                };
                $(let result = $amend(result);)?
                result
            }
        }
    };
}

const HERE: c_int = libc::AT_FDCWD;
const NO_FOLLOW: c_int = libc::AT_SYMLINK_NOFOLLOW;

export! {
    [open open64] (path: Path, flags: c_int, mode: c_uint) -> c_int, { path, else missing(-1) };
    [__open_2 __open64_2 access eaccess euidaccess] (path: Path, flags: c_int) -> c_int,
        { path, else missing(-1) };
    [openat openat64 faccessat] (at: c_int, path: Path, flags: c_int, more: c_uint) -> c_int,
        { path, else missing(-1) };
    [__openat_2 __openat64_2] (at: c_int, path: Path, flags: c_int) -> c_int,
        { path, else missing(-1) };
    [fopen fopen64] (path: Path, mode: Path) -> Opaque, { path, else missing(null_mut()) };
    [chdir] (path: Path) -> c_int, { path, else missing(-1) };

    [stat stat64] (path: Path, status: Opaque) -> c_int,
        { path, else status_of(HERE, path, status, 0) };
    [lstat lstat64] (path: Path, status: Opaque) -> c_int,
        { path, else status_of(HERE, path, status, NO_FOLLOW) };
    [fstatat fstatat64] (at: c_int, path: Path, status: Opaque, flags: c_int) -> c_int,
        { path, else status_of(at, path, status, flags) };
    [__xstat __xstat64] (version: c_int, path: Path, status: Opaque) -> c_int,
        { path, else status_of(HERE, path, status, 0) };
    [__lxstat __lxstat64] (version: c_int, path: Path, status: Opaque) -> c_int,
        { path, else status_of(HERE, path, status, NO_FOLLOW) };
    [__fxstatat __fxstatat64]
        (version: c_int, at: c_int, path: Path, status: Opaque, flags: c_int) -> c_int,
        { path, else status_of(at, path, status, flags) };
    [statx] (at: c_int, path: Path, flags: c_int, mask: c_uint, status: Opaque) -> c_int,
        { path, else missing(-1) };
    [getxattr lgetxattr] (path: Path, name: Path, value: Opaque, len: usize) -> isize,
        { path, else missing(-1) };
    [listxattr llistxattr readlink] (path: Path, out: Opaque, len: usize) -> isize,
        { path, else missing(-1) };

    [opendir] (path: Path) -> Opaque, { path, else missing(null_mut()) };
    [scandir scandir64] (path: Path, list: Opaque, filter: Opaque, order: Opaque) -> c_int,
        { path, else missing(-1) };
    [glob glob64] (path: Path, flags: c_int, on_error: Opaque, found: *mut libc::glob_t) -> c_int,
        { path, else libc::GLOB_ABORTED, then |result| restored_matches(result, found) };

    [readlinkat] (at: c_int, path: Path, out: Opaque, len: usize) -> isize,
        { path, else missing(-1) };
    [__readlink_chk] (path: Path, out: Opaque, len: usize, room: usize) -> isize,
        { path, else missing(-1) };
    [realpath] (path: Path, out: Opaque) -> *mut c_char,
        { path, else missing(null_mut()), then restored };
    [__realpath_chk] (path: Path, out: Opaque, room: usize) -> *mut c_char,
        { path, else missing(null_mut()), then restored };
    [canonicalize_file_name] (path: Path) -> *mut c_char,
        { path, else missing(null_mut()), then restored };
}
