//! Resizing a completion queue.

use std::ffi::c_int;
use std::sync::Arc;

use super::{CompletionQueue, Cq, refuse_polling};
use crate::domain::{blaming_allocator, dropping_blocks_after};
use crate::error::{ErrorExt, ErrorKind, Result};

impl Cq {
    /// Makes room for at least `entries` completions, which may be more or fewer than before. Those
    /// in the queue stay, in their order, and its queue pairs can go on meanwhile.
    ///
    /// The exclusive borrow keeps polls out. A [`Worker`](crate::Worker)'s CQ keeps the size that it had
    /// when the worker took it.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { ctx, .. } = rig("mlx5");
    /// let mut cq = ctx.create_cq(16)?;
    /// cq.resize(1000)?;
    /// assert!(cq.capacity() >= 1000);
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// The queue is unchanged, unless rxe cannot map the new ring: then it refuses to be polled.
    /// - `InvalidInput` if `entries` is beyond the device's limit, or the queue holds more than that.
    /// - `Unsupported` on any device but mlx5 and rxe, and for a queue whose ring the provider's library
    ///   does not poll: that of a direct path, or one that was handed over.
    /// - `Busy` if it has both an [`Allocator`](crate::Allocator) and a queue pair.
    /// - `OutOfMemory`; `InvalidState` in a forked child.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, entries: u32) -> Result<()> {
        self.check_resize(entries)?;
        let (context, before) = (self.core.context(), self.capacity());
        // Both providers round like this. Leaving such a call out lets a changed size tell how far one got.
        if (entries + 1).next_power_of_two() - 1 == before {
            return Ok(());
        }
        let (verb, resize) = context.verbs().ibv_resize_cq.named()?;
        // SAFETY: the queue is live and borrowed exclusively. Its queue pairs take its lock, or else were
        // built with the promise that one thread at a time uses it and them.
        let call = || context.status(verb, || unsafe { resize(self.raw, entries as c_int) });
        match dropping_blocks_after(|| blaming_allocator(call)) {
            // libmlx5 skips the entry that ends the old ring, and tells the device only in its next poll.
            // Until then each resize would cost a place, and a full queue would overrun.
            Ok(()) => self.poll(&mut []).map(drop),
            // The kernel has the new ring, and librxe has a null pointer for it.
            Err(error) if self.capacity() != before => {
                const LOST: &str = "the CQ's ring was lost in a failed resize";
                refuse_polling(self, LOST);
                Err(error.because(LOST))
            }
            Err(error) if error.errno() == Some(libc::EINVAL) => {
                Err(error.because(format_args!("it may hold more than {entries} completions")))
            }
            Err(error) => Err(error.because(format_args!("asked for {entries} entries"))),
        }
    }

    fn check_resize(&self, entries: u32) -> Result<()> {
        let context = self.context();
        let refuse = |kind, cause| Err(context.error(kind, cause).with_verb("ibv_resize_cq"));
        self.core.handle.origin().require_here("resizing a CQ")?;
        if !context.quirks().can_resize_cqs {
            let cause = "this provider cannot resize a CQ, or has not been tested at it";
            return refuse(ErrorKind::Unsupported, cause);
        }
        if self.vendor.data_path.is_some() || self.vendor.refusal.is_some() {
            let cause =
                "the CQ's ring cannot move: a direct path or your own code reads it, or it is lost";
            return refuse(ErrorKind::Unsupported, cause);
        }
        // The allocator runs under the CQ's lock, which dropping a queue pair there would take again.
        let domain = self.core.handle.parents().domain.as_ref();
        if domain.is_some_and(|pd| pd.has_allocator()) && Arc::strong_count(&self.core) > 1 {
            let cause = "a CQ with an allocator can be resized only while it has no queue pair";
            return refuse(ErrorKind::Busy, cause);
        }
        context.require_within("the CQ's size", entries, 1, context.attr().max_cqe)
    }
}
