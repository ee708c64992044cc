//! A forked child, and what it has inherited.

#[cfg(feature = "cm")]
mod cm;
#[cfg(feature = "mlx5")]
mod devx;
mod memory;
mod objects;
mod protection;

use crate::harness::{Env, Result, eventually};
use rdma_verbs::{Error, ErrorKind};
use std::fmt::Debug;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;

/// Gives a child its copy of `things`, and returns the parent's once the child has succeeded.
#[track_caller]
pub fn in_child<T>(things: T, work: impl FnOnce(T) -> Result) -> T {
    // SAFETY: the child runs `work`, which is what is being tested, and never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let result = catch_unwind(AssertUnwindSafe(|| work(things).unwrap()));
        // SAFETY: it ends the child, and runs nothing that belongs to the parent.
        unsafe { libc::_exit(result.is_err().into()) }
    }
    assert!(child > 0, "cannot fork");
    let mut status = 0;
    // SAFETY: the pointer is to a live local.
    eventually("the child ends", || unsafe {
        libc::waitpid(child, &mut status, libc::WNOHANG) != 0
    });
    assert!(status == 0, "the child failed: {}", ExitStatus::from_raw(status));
    things
}

/// [`in_child`], for a child that only drops its copy.
#[track_caller]
fn dropped_in_child<T>(things: T) -> T {
    in_child(things, |things| {
        drop(things);
        Ok(())
    })
}

/// Asserts that a child's close was refused.
#[track_caller]
fn left_to_the_parent<T: Debug>(result: Result<T, Error>) {
    crate::fixture::refused(result, ErrorKind::InvalidState, &["parent of this fork"]);
}

/// A device for a child, and what keeps a simulated one there.
fn own_device(env: &Env) -> Result<(rdma_verbs::Context, Option<verbs_sim::Device>)> {
    if !env.has(crate::capability::Capability::Sim) {
        return Ok((env.open()?, None));
    }
    let sim = env.plan().simulate.as_deref().unwrap_or_default().parse::<verbs_sim::Builder>()?;
    let sim = sim.build()?;
    Ok((rdma_verbs::Context::open(sim.name())?, Some(sim)))
}
