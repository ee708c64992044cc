//! Completion channels: sleeping until a queue has something.

use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crate::device::Context;
use crate::error::{ErrorExt, Result};
use crate::handle::{Handle, ObjectId, lock, sole_owner};
use crate::sys::bell::Bell;
use crate::sys::{self, fd};

/// Carries the events of [armed](crate::CompletionQueue::arm) completion queues. Clones share the
/// one channel. Its [`AsFd`] descriptor is non-blocking, and readable while an event is waiting.
///
/// A [`Worker`](crate::Worker) does all this in its `wait`. In the raw tier:
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, pd, .. } = rig("mlx5");
/// # use rdma_verbs::{Qp, QpAttr, QpState, raw::RecvWr};
/// use rdma_verbs::raw::Wc;
///
/// let channel = ctx.create_comp_channel()?;
/// let cq = ctx.create_cq(CqOptions::new(64).channel(&channel))?;
/// # let qp = Qp::builder(&pd, Rc::new(), &cq).build()?;
/// # qp.start()?;
/// # unsafe { qp.post_recv(&mut [RecvWr::new(1, &[])]) }?;
/// cq.arm()?;
/// // Poll once more before the sleep: what came before the arming raises no event.
/// if cq.poll(&mut [Wc::default()])?.is_empty() {
/// #   qp.modify(&QpAttr::to(QpState::ERROR))?;
///     assert_eq!(channel.wait_event(Duration::from_secs(5))?, cq.id());
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_comp_channel")]
#[derive(Clone, Debug)]
pub struct CompChannel(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    handle: Handle<sys::ibv_comp_channel, Context>,
    /// How many queues have the channel.
    queues: Mutex<usize>,
    /// Wakes a worker that sleeps on the channel, when somebody else takes an event from under it.
    bell: OnceLock<Bell>,
}

impl Context {
    /// Creates a completion channel, for several queues to share.
    ///
    /// # Errors
    /// `DescriptorLimit` if the process has no descriptor to spare.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create_comp_channel(&self) -> Result<CompChannel> {
        let create = self.verbs().ibv_create_comp_channel.get()?;
        let destroy = self.verbs().ibv_destroy_comp_channel.named()?;
        // SAFETY: the context is live.
        let raw = self.pointer("ibv_create_comp_channel", || unsafe { create(self.raw()) })?;
        // SAFETY: the channel is new, and this is its library's destructor.
        let handle = unsafe { self.own(raw, destroy, self.clone()) };
        let (queues, bell) = Default::default();
        let channel = CompChannel(Arc::new(Inner { handle, queues, bell }));
        fd::set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }
}

impl CompChannel {
    /// The device that the channel is on.
    pub fn context(&self) -> &Context {
        self.0.handle.parents()
    }

    /// Takes the next event, if one is waiting, and returns [the id of its
    /// queue](crate::CompletionQueue::id). It is already acknowledged, so it never delays a destroy.
    ///
    /// # Errors
    /// `DeviceGone` once the device has been removed.
    #[doc(alias = "ibv_get_cq_event", alias = "ibv_ack_cq_events")]
    pub fn poll_event(&self) -> Result<Option<ObjectId>> {
        let event = self.read_event()?;
        if let (Some(_), Some(bell)) = (event, self.0.bell.get()) {
            bell.ring();
        }
        Ok(event)
    }

    fn read_event(&self) -> Result<Option<ObjectId>> {
        let get = self.context().verbs().ibv_get_cq_event.get()?;
        let ack = self.context().verbs().ibv_ack_cq_events.get()?;
        let (mut cq, mut id) = (ptr::null_mut(), ptr::null_mut());
        let _reading = self.context().presence().reading_event();
        // SAFETY: the channel is live, and the other pointers are to locals.
        let took =
            fd::took_event("ibv_get_cq_event", || unsafe { get(self.raw(), &mut cq, &mut id) });
        Ok(took.map_err(|error| error.with_device(self.context().name()))?.then(|| {
            // SAFETY: a queue cannot finish being destroyed while its event is unacknowledged.
            unsafe { ack(cq, 1) };
            ObjectId::from_context(id)
        }))
    }

    /// Sleeps until the next event.
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, and those of [`poll_event`](Self::poll_event).
    pub fn wait_event(&self, timeout: Duration) -> Result<ObjectId> {
        fd::wait_for(self.as_fd(), timeout, || self.poll_event())
    }

    /// The `struct ibv_comp_channel *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    /// Destroys the channel now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a clone or a queue uses it; the last of them then destroys it.
    #[doc(alias = "ibv_destroy_comp_channel")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "completion channel")?.handle.close()
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_comp_channel {
        self.0.handle.raw()
    }

    /// Whether taking an event might take another queue's.
    pub(crate) fn is_shared(&self) -> bool {
        *lock(&self.0.queues) > 1
    }

    /// Takes the old events, for the holder of the channel's only queue.
    pub(crate) fn discard_events(&self) -> Result<()> {
        self.0.bell.get().inspect(|bell| bell.silence());
        // While this is locked no other queue can join, and get an event.
        let queues = lock(&self.0.queues);
        while *queues == 1 && self.read_event()?.is_some() {}
        Ok(())
    }

    /// What the holder of the channel's only queue must sleep on beside the channel, asked for before
    /// the queue is armed. There is no need while nobody else has a handle to take events with.
    pub(crate) fn bell(&self) -> Result<Option<&Bell>> {
        if self.0.bell.get().is_none() && Arc::strong_count(&self.0) > 1 {
            let bell = Bell::beside(self.as_fd())?;
            self.0.bell.get_or_init(|| bell);
        }
        Ok(self.0.bell.get())
    }
}

impl AsFd for CompChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns its descriptor until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).fd) }
    }
}

/// A queue's hold on its channel.
pub(super) struct Membership(CompChannel);

impl Membership {
    pub(super) fn new(channel: CompChannel) -> Self {
        *lock(&channel.0.queues) += 1;
        Self(channel)
    }

    pub(super) fn channel(&self) -> &CompChannel {
        &self.0
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        *lock(&self.0.0.queues) -= 1;
    }
}
