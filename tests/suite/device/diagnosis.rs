//! What a machine without a usable device is told. Each test makes the throw-away guest look like
//! such a machine, to itself alone, before the real libibverbs is loaded.

use crate::fixture::refused;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Device, Library};
use std::ffi::{CString, OsStr};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr::null;

const NODES: &str = "/dev/infiniband";
const NOBODY: u32 = 65_534;

#[track_caller]
fn check(result: libc::c_int) {
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

fn c_path(path: impl AsRef<Path>) -> CString {
    CString::new(path.as_ref().as_os_str().as_bytes()).unwrap()
}

/// Covers a directory with an empty one, for this process.
fn hide(directory: impl AsRef<Path>) {
    // The mounts of the guest are private, so this one stays in the new namespace.
    // SAFETY: the strings are C strings that outlive the calls.
    unsafe {
        check(libc::unshare(libc::CLONE_NEWNS));
        check(libc::mount(
            c"none".as_ptr(),
            c_path(directory).as_ptr(),
            c"tmpfs".as_ptr(),
            0,
            null(),
        ));
    }
}

fn set_variable(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: a test on a row without the simulator is a process of one thread.
    unsafe { std::env::set_var(name, value) }
}

fn become_nobody() {
    // SAFETY: the call takes no pointers.
    check(unsafe { libc::setuid(NOBODY) });
}

/// Each way to a device gives this diagnosis, with a remedy.
#[track_caller]
fn assert_diagnosis(env: &Env, kind: ErrorKind, words: &[&str]) {
    for result in [Context::open_first(), Context::open(env.device().unwrap_or("any"))] {
        assert!(refused(result, kind, words).remedy().is_some());
    }
}

test!(a_missing_library_is_named, !Sim);
fn a_missing_library_is_named(env: &Env) {
    set_variable("VERBS_IBVERBS_LIB", env.scratch().join("absent.so"));
    assert_diagnosis(env, ErrorKind::NoLibrary, &["absent.so", "VERBS_IBVERBS_LIB"]);
    refused(Library::system(), ErrorKind::NoLibrary, &["absent.so"]);
}

test!(another_library_is_not_taken_for_libibverbs, !Sim);
fn another_library_is_not_taken_for_libibverbs(env: &Env) {
    set_variable("VERBS_IBVERBS_LIB", "libc.so.6");
    assert_diagnosis(env, ErrorKind::NoLibrary, &["not libibverbs"]);
}

test!(a_kernel_without_rdma_is_named, Guest);
fn a_kernel_without_rdma_is_named(env: &Env) {
    hide(NODES);
    hide("/sys/class");
    assert_diagnosis(env, ErrorKind::NoKernelSupport, &["kernel", "modprobe"]);
}

test!(a_kernel_without_a_device_is_named, Guest);
fn a_kernel_without_a_device_is_named(env: &Env) {
    hide(NODES);
    hide("/sys/class/infiniband");
    assert_diagnosis(env, ErrorKind::NoDevice, &["no RDMA device", "rdma link add"]);
}

test!(a_missing_provider_is_named, Guest);
fn a_missing_provider_is_named(env: &Env) -> Result {
    hide(Library::system()?.path().unwrap().with_file_name("libibverbs"));
    // The system's providers, if the row's libibverbs is another.
    hide("/etc/libibverbs.d");
    assert_diagnosis(env, ErrorKind::NoProvider, &["provider", "ibverbs-providers"]);
    Ok(())
}

test!(a_node_that_was_not_passed_into_a_container_is_named, Guest);
fn a_node_that_was_not_passed_into_a_container_is_named(env: &Env) {
    hide(NODES);
    assert_diagnosis(env, ErrorKind::PermissionDenied, &["/dev/infiniband/uverbs", "container"]);
}

test!(a_node_that_is_roots_alone_is_named, Guest);
fn a_node_that_is_roots_alone_is_named(env: &Env) -> Result {
    Device::list()?;
    let node = Path::new(NODES).join("uverbs0");
    let number = fs::metadata(&node)?.rdev();
    hide(NODES);
    // SAFETY: the path is a C string that outlives the call.
    check(unsafe { libc::mknod(c_path(node).as_ptr(), libc::S_IFCHR | 0o600, number) });
    become_nobody();
    assert_diagnosis(env, ErrorKind::PermissionDenied, &["/dev/infiniband", "access"]);
    Ok(())
}

test!(the_locked_memory_limit_is_named_with_the_size_and_the_remedy, Guest);
fn the_locked_memory_limit_is_named_with_the_size_and_the_remedy(env: &Env) -> Result {
    let set_limit = |bytes| {
        let limit = libc::rlimit { rlim_cur: bytes, rlim_max: 1 << 20 };
        // SAFETY: the pointer is to a live local.
        check(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) });
    };
    let pd = env.open()?.alloc_pd()?;
    assert_eq!(Region::locked_memory_limit(), None);
    become_nobody();
    for limit in [0, 32_768] {
        set_limit(limit);
        assert_eq!(Region::locked_memory_limit(), Some(limit));
        let words = ["100000 bytes", &format!("limit is {limit} bytes"), "ulimit -l"];
        refused(pd.alloc_region(100_000, Access::empty()), ErrorKind::MemoryLimit, &words);
        refused(pd.alloc_buf(100_000), ErrorKind::MemoryLimit, &words[1..]);
    }
    // The pool behind a small buffer is usually larger than this limit.
    assert_eq!(pd.alloc_buf(100)?.len(), 100);
    Ok(())
}
