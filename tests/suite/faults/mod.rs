//! What happens when things go wrong, on simulated devices that fail on demand.

mod buffers;
mod constructors;
mod events;
#[cfg(feature = "mlx5")]
mod keys;
mod memcheck;
mod network;
mod outages;
mod processes;
mod programs;
mod random;
mod removal;
mod requests;
mod sweep;

use crate::fixture::{reliable, worker_on};
use crate::harness::{Env, Result};
use rdma_verbs::prelude::*;
use rdma_verbs::{QpSpec, WcStatus};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::time::Duration;
use verbs_sim::{Device, ObjectKind};

/// A worker on a context and a domain of its own, on a device other than the row's.
fn worker_at(env: &Env, nic: &Device) -> Result<Worker> {
    Ok(worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 256)?)
}

/// The row's reliable transport, with timers that soon give up on a peer.
fn impatient(env: &Env) -> QpSpec {
    let soon = Duration::from_millis(1);
    reliable(env).ack_timeout(soon).retries(2).rnr_delay(soon).rnr_retries(6)
}

/// How many objects of `kind` the device has.
fn live(nic: &Device, kind: ObjectKind) -> usize {
    nic.live_objects().iter().filter(|object| object.kind == kind).count()
}

/// How a request ended.
fn status(done: &Done) -> WcStatus {
    done.result().map_or_else(|failure| failure.status(), |()| WcStatus::SUCCESS)
}

/// Whether the command of this name destroys something. Those of vendors are not told apart.
fn destroys(command: &str) -> bool {
    ["destroy_", "dereg_", "dealloc_", "other"].iter().any(|start| command.starts_with(start))
}

/// Memory on the heap, where memcheck sees any access after it is freed.
struct Heap(NonNull<[u8]>);

// SAFETY: it is a box that nobody else has.
unsafe impl Send for Heap {}
// SAFETY: a shared one gives no access to the bytes.
unsafe impl Sync for Heap {}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Says whether the memory of a [`watched`] region has been freed.
#[derive(Clone)]
struct Witness(Weak<Heap>);

impl Witness {
    fn is_freed(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// A region that holds `bytes`, and takes reads.
fn watched(pd: &Pd, bytes: &[u8]) -> rdma_verbs::Result<(Region, Witness)> {
    let heap = Arc::new(Heap(Box::leak(Box::<[u8]>::from(bytes)).into()));
    let (start, witness) = (heap.0.as_ptr().cast(), Witness(Arc::downgrade(&heap)));
    // SAFETY: the region owns the bytes, and no reference to them is left.
    let region = unsafe { Region::from_raw(pd, start, bytes.len(), Access::LOCAL_WRITE, heap) }?;
    Ok((region, witness))
}
