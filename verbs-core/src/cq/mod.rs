//! Completion queues.

mod channel;
mod classic_poll;
mod create;
mod orphans;
mod poll;
mod resize;
mod wc;

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

pub use channel::CompChannel;
pub use create::{CqExtra, CqOptions, CqVendor, create_cq_with, refuse_polling};
pub(crate) use poll::Current;
pub use poll::Poll;
pub use wc::{Wc, WcFlags, WcOpcode, WcStatus};

use crate::device::Context;
use crate::domain::PdCore;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::{Handle, ObjectId, lock, sole_owner};
use crate::sys::{self, call};

/// Anything that stands for a completion queue: a [`Cq`], a provider's, or your own wrapper.
///
/// Only the two accessors are required. The library calls one once for each operation and trusts
/// only the handle that it got, so no implementation can cause unsoundness.
pub trait CompletionQueue {
    /// The core handle.
    fn as_cq(&self) -> &Cq;

    /// Gives the core handle up, as [`Worker::new`](crate::Worker::new) requires.
    fn into_cq(self: Box<Self>) -> Cq;

    /// The device that the queue is on.
    fn context(&self) -> &Context {
        self.as_cq().core.context()
    }

    /// What names this queue in events.
    fn id(&self) -> ObjectId {
        self.as_cq().core.id
    }

    /// How many completions it holds, which can be more than was asked for.
    fn capacity(&self) -> u32 {
        // SAFETY: the queue is live, and only a resize changes the field.
        let reported = unsafe { (*self.as_cq().raw()).cqe }.max(0) as u32;
        reported.min(self.as_cq().most_entries)
    }

    /// Where its events go, if anywhere.
    fn channel(&self) -> Option<&CompChannel> {
        self.as_cq().core.channel()
    }

    /// Whether it has [`start_poll`](Self::start_poll). siw's queues do not.
    fn is_extended(&self) -> bool {
        self.as_cq().extended
    }

    /// Takes up to `into.len()` completions, and returns them.
    ///
    /// # Errors
    /// `Unsupported` if the library must not poll this queue, as on Gaudi or with compressed CQEs.
    /// `Other` if the provider cannot read an entry. A failed work request is a completion, and no
    /// error.
    #[doc(alias = "ibv_poll_cq")]
    #[inline]
    fn poll<'a>(&self, into: &'a mut [Wc]) -> Result<&'a [Wc]> {
        let cq = self.as_cq();
        match &cq.gate {
            // SAFETY: the provider locks this queue itself.
            None => unsafe { cq.poll_unlocked(into) },
            Some(gate) => cq.poll_gated(gate, into),
        }
    }

    /// Starts reading completions in place, at the first one. `None` if the queue is empty.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { ctx, pd, .. } = rig("mlx5");
    /// # let cq = ctx.create_cq(16)?;
    /// # let qp = rdma_verbs::Qp::builder(&pd, Rc::new(), &cq).build()?;
    /// // SAFETY: the loop only reads completions, and no other thread uses the queue.
    /// let mut current = unsafe { cq.start_poll() }?;
    /// while let Some(poll) = current {
    ///     println!("request {} ended with {}", poll.wr_id(), poll.status());
    ///     current = poll.next()?;
    /// }
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `Unsupported` unless the queue [is extended](Self::is_extended), and those of
    /// [`poll`](Self::poll).
    ///
    /// # Safety
    /// The provider holds a spinlock until the [`Poll`] is dropped. Until then this thread must not
    /// poll this queue again, nor post to, modify or drop a QP that uses it. The `Poll` must not be
    /// leaked. If the queue has no lock, no other thread may use it or its QPs meanwhile.
    /// On EFA the queue must hold no unsolicited write to a destroyed QP, and before rdma-core 58 no
    /// completion of one at all.
    #[doc(alias = "ibv_start_poll")]
    #[inline]
    unsafe fn start_poll(&self) -> Result<Option<Poll<'_>>> {
        // SAFETY: the caller's promise.
        unsafe { Poll::start(self.as_cq()) }
    }

    /// Asks for one event on the channel at the next completion. Completions that are already in
    /// the queue may raise none, so poll after arming and before sleeping.
    ///
    /// # Errors
    /// `InvalidState` if the queue has no channel, and `Unsupported` if the device has no events.
    #[doc(alias = "ibv_req_notify_cq")]
    fn arm(&self) -> Result<()> {
        self.as_cq().request_event(false)
    }

    /// As [`arm`](Self::arm), but only for an error or a receive that its sender marked solicited.
    ///
    /// # Errors
    /// Those of [`arm`](Self::arm).
    fn arm_solicited(&self) -> Result<()> {
        self.as_cq().request_event(true)
    }
}

impl<T: CompletionQueue + ?Sized> CompletionQueue for Box<T> {
    #[inline]
    fn as_cq(&self) -> &Cq {
        T::as_cq(self)
    }

    fn into_cq(self: Box<Self>) -> Cq {
        T::into_cq(*self)
    }
}

type PollCq = unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int;
type StartPoll = unsafe extern "C" fn(*mut sys::ibv_cq_ex, *mut sys::ibv_poll_cq_attr) -> c_int;
pub(crate) type NextPoll = unsafe extern "C" fn(*mut sys::ibv_cq_ex) -> c_int;

/// A completion queue (CQ), where the device reports each work request that has ended. Its verbs are
/// those of [`CompletionQueue`].
///
/// There is only ever one handle, so whoever is given it by value knows that nobody else polls.
///
/// Give it to a [`Worker`](crate::Worker), or in the raw tier to a [`Qp`](crate::Qp), whose example
/// polls one.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, pd, .. } = rig("mlx5");
/// let cq = ctx.create_cq(500)?;
/// assert!(cq.capacity() >= 500);
/// let worker = Worker::new(&pd, cq)?;
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_cq", alias = "ibv_cq_ex")]
pub struct Cq {
    raw: *mut sys::ibv_cq,
    /// What a [`Poll`] reads: `raw`, or else `_classic_poll`.
    in_place: *mut sys::ibv_cq_ex,
    _classic_poll: Option<Arc<classic_poll::ClassicPoll>>,
    /// The provider's functions, or refusals in their place, so that polling needs no check.
    poll_cq: PollCq,
    start_poll: StartPoll,
    next_poll: NextPoll,
    /// `next_poll` ends the poll and starts another, so it has ended when that fails.
    restarts: bool,
    /// Stands in for the provider's lock, on a queue that has none. A queue that may have
    /// [orphans](orphans) has it too, so that other queues' polls pay for one test only.
    gate: Option<Mutex<()>>,
    extended: bool,
    /// How many entries may be used, whatever the provider reports.
    most_entries: u32,
    /// Whether a [`Poll`] can tell a datagram's source LID and service level.
    has_source_lid: bool,
    pub(crate) timestamps: bool,
    pub(crate) wall_clock: bool,
    pub(crate) vendor: CqVendor,
    pub(crate) core: Arc<CqCore>,
}

// SAFETY: the pointers are to what the queue itself holds. The provider's lock or `gate` guards every safe use.
unsafe impl Send for Cq {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cq {}

/// What a queue's QPs keep alive.
pub(crate) struct CqCore {
    handle: Handle<sys::ibv_cq, Parents>,
    id: ObjectId,
    pub(crate) lock_free: bool,
    /// The library cannot copy a read's result out of its entries.
    pub(crate) garbles_reads: bool,
    /// It has had a QP, whose completions rxe, siw and libefa keep when that is destroyed.
    pub(crate) used: AtomicBool,
    /// Set if peers can put entries in it that belong to no request, and so outlive their QP.
    pub(crate) orphans: Option<orphans::Orphans>,
}

struct Parents {
    context: Context,
    channel: Option<channel::Membership>,
    domain: Option<Arc<PdCore>>,
    _vendor: Option<Arc<dyn Send + Sync>>,
}

impl CqCore {
    pub(crate) fn raw(&self) -> *mut sys::ibv_cq {
        self.handle.raw()
    }

    pub(crate) fn context(&self) -> &Context {
        &self.handle.parents().context
    }

    fn channel(&self) -> Option<&CompChannel> {
        self.handle.parents().channel.as_ref().map(channel::Membership::channel)
    }
}

impl Cq {
    /// The `struct ibv_cq *`, valid as long as `self` is. If the queue
    /// [is extended](CompletionQueue::is_extended), it is a `struct ibv_cq_ex *` too.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// Destroys the queue now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a QP uses it; the last of them then destroys it.
    #[doc(alias = "ibv_destroy_cq")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.core, "completion queue")?.handle.close()
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw
    }

    /// # Safety
    /// The queue has a lock, or no other thread is using it.
    #[inline]
    pub(crate) unsafe fn poll_unlocked<'a>(&self, into: &'a mut [Wc]) -> Result<&'a [Wc]> {
        let room = into.len().min(c_int::MAX as usize) as c_int;
        // SAFETY: the queue is live, and `into` has room for that many `ibv_wc`.
        let count = unsafe { (self.poll_cq)(self.raw, room, into.as_mut_ptr().cast()) };
        // A negative count becomes too large as well.
        into.get(..count as usize).ok_or_else(|| self.poll_failed("ibv_poll_cq", count))
    }

    #[inline(never)]
    fn poll_gated<'a>(&self, gate: &Mutex<()>, into: &'a mut [Wc]) -> Result<&'a [Wc]> {
        let _held = lock(gate);
        // SAFETY: the gate keeps other safe callers out.
        unsafe {
            match &self.core.orphans {
                Some(orphans) => orphans.poll(self, into),
                None => self.poll_unlocked(into),
            }
        }
    }

    /// Whether the library can poll this queue at all.
    pub(crate) fn require_pollable(&self) -> Result<()> {
        self.context().require_data_path("polling")?;
        self.vendor
            .refusal
            .map_or(Ok(()), |why| Err(self.context().error(ErrorKind::Unsupported, why)))
    }

    #[cold]
    fn poll_failed(&self, verb: &'static str, result: c_int) -> Error {
        if let Err(refusal) = self.require_pollable() {
            return refusal;
        }
        if verb != "ibv_poll_cq" && !self.extended {
            let cause = "this is a classic CQ; poll it with `poll`";
            return self.context().error(ErrorKind::Unsupported, cause);
        }
        match result {
            // libmlx5's codes for an entry that it cannot place are no errnos.
            -2 | -1 => self.context().error(ErrorKind::Other, "an unreadable completion"),
            _ => call::failure(verb, result).with_device(self.context().name()),
        }
        .with_verb(verb)
    }

    fn request_event(&self, solicited_only: bool) -> Result<()> {
        let context = self.context();
        context.require_data_path("arming a CQ")?;
        // libefa writes through a null doorbell in that case.
        if self.channel().is_none() {
            return Err(
                context.error(ErrorKind::InvalidState, "a CQ without a channel cannot be armed")
            );
        }
        let _held = self.gate.as_ref().map(lock);
        // SAFETY: the queue and its context are live, and it has a channel.
        context.status("ibv_req_notify_cq", || unsafe {
            let arm = (*context.raw()).ops.req_notify_cq;
            arm.map_or(libc::EOPNOTSUPP, |arm| arm(self.raw, solicited_only.into()))
        })
    }
}

impl CompletionQueue for Cq {
    #[inline]
    fn as_cq(&self) -> &Cq {
        self
    }

    fn into_cq(self: Box<Self>) -> Cq {
        *self
    }
}

impl fmt::Display for Cq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CQ on {}: {} entries", self.context().name(), self.capacity())
    }
}

impl fmt::Debug for Cq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cq")
            .field("device", &self.context().name())
            .field("capacity", &self.capacity())
            .field("extended", &self.extended)
            .field("channel", &self.channel().is_some())
            .finish_non_exhaustive()
    }
}
