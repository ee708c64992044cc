//! Completion channels: sleeping until a queue has something.

use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::device::Context;
use crate::error::{ErrorExt, Result};
use crate::handle::{Handle, ObjectId, sole_owner};
use crate::sys::{self, fd};

/// Carries the events of [armed](crate::CompletionQueue::arm) completion queues. Clones share the
/// one channel. Its [`AsFd`] descriptor is non-blocking, and readable while an event is waiting.
#[doc(alias = "ibv_comp_channel")]
#[derive(Clone, Debug)]
pub struct CompChannel(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    handle: Handle<sys::ibv_comp_channel, Context>,
    queues: AtomicUsize,
}

impl Context {
    /// Creates a completion channel, for several queues to share.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create_comp_channel(&self) -> Result<CompChannel> {
        let create = self.verbs().ibv_create_comp_channel.get()?;
        let destroy = self.verbs().ibv_destroy_comp_channel.named()?;
        // SAFETY: the context is live.
        let raw = self.pointer("ibv_create_comp_channel", || unsafe { create(self.raw()) })?;
        // SAFETY: the channel is new, and this is its library's destructor.
        let handle = unsafe { self.own(raw, destroy, self.clone()) };
        let channel = CompChannel(Arc::new(Inner { handle, queues: AtomicUsize::new(0) }));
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
    #[doc(alias = "ibv_get_cq_event", alias = "ibv_ack_cq_events")]
    pub fn poll_event(&self) -> Result<Option<ObjectId>> {
        let get = self.context().verbs().ibv_get_cq_event.get()?;
        let ack = self.context().verbs().ibv_ack_cq_events.get()?;
        let (mut cq, mut id) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and the other pointers are to locals.
        let took =
            fd::took_event("ibv_get_cq_event", || unsafe { get(self.raw(), &mut cq, &mut id) });
        Ok(took.map_err(|error| error.with_device(self.context().name()))?.then(|| {
            // SAFETY: a queue cannot finish being destroyed while its event is unacknowledged.
            unsafe { ack(cq, 1) };
            ObjectId::from_context(id)
        }))
    }

    /// Sleeps until the next event, or fails with `TimedOut`.
    pub fn wait_event(&self, timeout: Duration) -> Result<ObjectId> {
        fd::wait_for(self.as_fd(), timeout, || self.poll_event())
    }

    /// The `struct ibv_comp_channel *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    /// Destroys the channel now and reports a failure, which dropping does not. It is `Busy` while
    /// a clone or a queue uses it; the last of them then destroys it.
    #[doc(alias = "ibv_destroy_comp_channel")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "completion channel")?.handle.close()
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_comp_channel {
        self.0.handle.raw()
    }

    /// Whether taking an event might take another queue's.
    pub(crate) fn is_shared(&self) -> bool {
        self.0.queues.load(Ordering::Relaxed) > 1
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
        channel.0.queues.fetch_add(1, Ordering::Relaxed);
        Self(channel)
    }

    pub(super) fn channel(&self) -> &CompChannel {
        &self.0
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.0.queues.fetch_sub(1, Ordering::Relaxed);
    }
}
