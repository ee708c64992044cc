//! Completion counters.

mod attach;
mod create;
mod wait;

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use attach::CompCntrOps;
pub use create::{CompCntrCaps, CompCntrType, create_comp_cntr_with};

use crate::device::Context;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::{Handle, sole_owner};
use crate::sys::fd::{Deadline, Naps};
use crate::sys::loader::Symbol;
use crate::sys::{self, call};

/// How long a change may take to show. The bound matters only if traffic undoes the change first.
const SETTLING: Duration = Duration::from_secs(1);

/// A count of completed operations, and one of failed operations, that the device keeps in memory.
///
/// It can count what a CQ never shows: the reads and writes of peers. One counter may sum many
/// queue pairs, and each keeps it alive. Clones share the one counter.
///
/// A count says how many, never which, so it frees no buffer: a [`Worker`](crate::Worker) still
/// reports every request, and must still be polled.
///
#[cfg_attr(rdma_core_65, doc = "```")]
#[cfg_attr(not(rdma_core_65), doc = "```no_run")]
/// # use verbs_doctest::*;
/// # use_rdma_core_65();
/// # let Rig { ctx, pd, mut worker, .. } = rig("efa");
/// # let inbox = pd.alloc_region(4096, Access::REMOTE_WRITE)?;
/// use rdma_verbs::efa::Srd;
/// use rdma_verbs::{CompCntrOps, CompCntrType};
///
/// let writes = ctx.create_comp_cntr(CompCntrType::REQUESTS)?;
/// let qp = worker.create_qp(Srd::new().comp_cntr(&writes, CompCntrOps::REMOTE_WRITE))?;
/// // Connect, and let the peer write 64 pages, in any order.
/// # let peer = worker.create_qp(Srd::new())?;
/// # worker.connect(peer, &worker.endpoint(qp)?)?;
/// # worker.connect(qp, &worker.endpoint(peer)?)?;
/// # for _ in 0..64 { worker.post(peer, Op::write(pd.alloc_buf(4096)?, inbox.remote()), 0)?; }
/// # worker.flush();
/// assert_eq!(writes.wait(64, Duration::from_secs(5))?, 64);
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_comp_cntr")]
#[derive(Clone)]
pub struct CompCntr(Arc<Core>);

type Read = unsafe extern "C" fn(*mut sys::ibv_comp_cntr, *mut u64) -> c_int;
type Change = unsafe extern "C" fn(*mut sys::ibv_comp_cntr, u64) -> c_int;

struct Core {
    /// The second parent holds any memory that a provider crate has put the counts in.
    handle: Handle<sys::ibv_comp_cntr, (Context, Box<dyn Send + Sync>)>,
    /// Resolved once, so that a read needs no look-up.
    read: Read,
    read_err: Read,
    caps: CompCntrCaps,
    /// The error count that was last set, or that a wait last reported.
    errors_seen: AtomicU64,
}

impl CompCntr {
    /// The device that the counter is on.
    pub fn context(&self) -> &Context {
        &self.0.handle.parents().0
    }

    /// The greatest count. One more wraps to 0.
    pub fn max_value(&self) -> u64 {
        self.0.caps.max_value
    }

    /// The count of successes. The data of the operations that it includes is visible afterwards.
    /// It makes no system call.
    ///
    /// # Errors
    /// `Unsupported` if the count is in memory that the CPU cannot read.
    #[doc(alias = "ibv_read_comp_cntr")]
    #[inline]
    pub fn read(&self) -> Result<u64> {
        self.load("ibv_read_comp_cntr", self.0.read)
    }

    /// The count of failures.
    ///
    /// # Errors
    /// Those of [`read`](Self::read).
    #[doc(alias = "ibv_read_err_comp_cntr")]
    #[inline]
    pub fn read_err(&self) -> Result<u64> {
        self.load("ibv_read_err_comp_cntr", self.0.read_err)
    }

    /// Sets the count of successes. Operations that complete meanwhile may go uncounted.
    ///
    /// A device may apply a change late. This method and the next three return once it shows, so
    /// that a [`wait`](Self::wait) never takes the old count for a new one.
    ///
    /// # Errors
    /// `InvalidInput` above [`max_value`](Self::max_value).
    #[doc(alias = "ibv_set_comp_cntr")]
    pub fn set(&self, value: u64) -> Result<()> {
        self.change(&self.context().verbs().ibv_set_comp_cntr, value, Self::read, Some(value))
    }

    /// Sets the count of failures. A wait that starts afterwards does not take that for a failure.
    ///
    /// # Errors
    /// `InvalidInput` above [`max_value`](Self::max_value).
    #[doc(alias = "ibv_set_err_comp_cntr")]
    pub fn set_err(&self, value: u64) -> Result<()> {
        let set = &self.context().verbs().ibv_set_err_comp_cntr;
        self.change(set, value, Self::read_err, Some(value))?;
        self.0.errors_seen.store(value, Ordering::Relaxed);
        Ok(())
    }

    /// Adds to the count of successes.
    ///
    /// # Errors
    /// `InvalidInput` above [`max_value`](Self::max_value).
    #[doc(alias = "ibv_inc_comp_cntr")]
    pub fn inc(&self, amount: u64) -> Result<()> {
        self.change(&self.context().verbs().ibv_inc_comp_cntr, amount, Self::read, None)
    }

    /// Adds to the count of failures, which also ends any [`wait`](Self::wait).
    ///
    /// # Errors
    /// `InvalidInput` above [`max_value`](Self::max_value).
    #[doc(alias = "ibv_inc_err_comp_cntr")]
    pub fn inc_err(&self, amount: u64) -> Result<()> {
        self.change(&self.context().verbs().ibv_inc_err_comp_cntr, amount, Self::read_err, None)
    }

    /// The `struct ibv_comp_cntr *`, valid as long as `self` is.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle.raw().cast()
    }

    /// Destroys the counter now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a clone, a spec or a queue pair has it; the last of them then destroys it.
    #[doc(alias = "ibv_destroy_comp_cntr")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "counter")?.handle.close()
    }

    #[inline]
    fn load(&self, verb: &'static str, read: Read) -> Result<u64> {
        let mut value = 0;
        // SAFETY: the counter is live, this is its library's function, and `value` is a local.
        match unsafe { read(self.0.handle.raw(), &mut value) } {
            0 => {
                // The device writes the data before its count, which the provider loads without a barrier.
                crate::barrier::acquire();
                Ok(value)
            }
            result => Err(self.unreadable(verb, result)),
        }
    }

    #[cold]
    fn unreadable(&self, verb: &'static str, result: c_int) -> Error {
        let error = call::failure(verb, result).with_device(self.context().name());
        match error.kind() {
            ErrorKind::Unsupported => {
                error.because("the count is in memory that the CPU cannot read")
            }
            _ => error,
        }
    }

    /// Calls `verb`, and waits for the count to move. `outcome` is the new count, or `None` for a sum.
    fn change(
        &self,
        verb: &Symbol<Change>,
        argument: u64,
        read: fn(&Self) -> Result<u64>,
        outcome: Option<u64>,
    ) -> Result<()> {
        let (name, function) = verb.named()?;
        self.require_in_range(argument).map_err(|error| error.with_verb(name))?;
        let before = read(self).ok();
        // SAFETY: the counter is live, and this is its library's function.
        self.context().status(name, || unsafe { function(self.0.handle.raw(), argument) })?;
        if before.is_some() && outcome.map_or(argument != 0, |value| Some(value) != before) {
            let (deadline, mut naps) = (Deadline::after(SETTLING), Naps::default());
            while read(self).ok() == before && naps.take(deadline) {}
        }
        Ok(())
    }

    fn require_in_range(&self, value: u64) -> Result<()> {
        if value <= self.max_value() {
            return Ok(());
        }
        let cause = format!("{value} exceeds the counter's maximum of {}", self.max_value());
        Err(self.context().error(ErrorKind::InvalidInput, cause))
    }
}

impl fmt::Debug for CompCntr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompCntr")
            .field("device", &self.context().name())
            .field("count", &self.read().ok())
            .field("errors", &self.read_err().ok())
            .finish()
    }
}
