//! Buffers, pools and regions.

mod bufs;
mod device;
mod files;
mod idle_pools;
mod lifetimes;
mod paging;
mod parts;
mod regions;
mod registrations;
mod too_large;

use crate::capability::Capability::Memcheck;
use crate::fixture::Released;
use crate::harness::{Env, Result, eventually};
use rdma_verbs::{Access, Block, ErrorKind, Pd, Region};
use std::ptr::NonNull;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, ThreadId};

/// What a mapping larger than the address space gives. valgrind answers that itself, with EINVAL.
fn unmappable(env: &Env) -> ErrorKind {
    if env.has(Memcheck) { ErrorKind::InvalidInput } else { ErrorKind::OutOfMemory }
}

/// A block that is not zeroed and starts `skew` bytes into a page.
fn dirty_block(skew: usize, len: usize) -> Result<(Block, Released)> {
    let (pages, released) = (Block::pages(skew + len)?, Released::default());
    // SAFETY: the range is within the fresh, fork-safe pages, which go with the new block.
    unsafe {
        let start = NonNull::new(pages.as_ptr().add(skew)).unwrap();
        start.write_bytes(0xee, len);
        Ok((Block::from_raw(start, len, (pages, released.on_drop())), released))
    }
}

/// Makes owners that tell which thread dropped them, or else panic.
#[derive(Clone)]
struct Owner(Option<Sender<ThreadId>>);

impl Owner {
    fn new() -> (Self, Receiver<ThreadId>) {
        let (sender, receiver) = mpsc::channel();
        (Self(Some(sender)), receiver)
    }

    fn that_panics() -> Self {
        Self(None)
    }
}

/// A region of 64 bytes of the heap, with `LOCAL_WRITE` alone.
fn raw_region(pd: &Pd, owner: Owner) -> Result<Region> {
    struct Held(#[expect(dead_code, reason = "it is only held")] Vec<u8>, Owner);
    impl Drop for Held {
        fn drop(&mut self) {
            match &self.1.0 {
                Some(sender) => _ = sender.send(thread::current().id()),
                None => std::panic::resume_unwind(Box::new(())),
            }
        }
    }
    let mut bytes = vec![0; 64];
    let start = bytes.as_mut_ptr();
    // SAFETY: the vector goes with the region, and nothing else points into it.
    Ok(unsafe { Region::from_raw(pd, start, 64, Access::LOCAL_WRITE, Held(bytes, owner)) }?)
}

/// Lowers one of this process's limits, which no other test shares.
fn set_limit(resource: libc::c_int, bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
    // SAFETY: the pointer is to a live local.
    let result = unsafe { libc::setrlimit(resource as _, &limit) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

/// Lets this process map `bytes` more than it has now.
pub fn cap_address_space(bytes: usize) -> Result {
    // A simulated device's thread maps 64 MiB for its heap as it starts.
    eventually("the other threads sleep", || running_threads() == 1);
    let status = std::fs::read_to_string("/proc/self/status")?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")).unwrap();
    let kib: usize = size.trim_end_matches("kB").trim().parse()?;
    set_limit(libc::RLIMIT_AS as _, (kib << 10) + bytes);
    Ok(())
}

fn running_threads() -> usize {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses =
        tasks.filter_map(|task| std::fs::read_to_string(task.path().join("status")).ok());
    statuses.filter(|status| !status.contains("State:\tS")).count()
}
