//! The memory behind a region, which several registrations can share, and how each of them ends.
//!
//! **Invariant.** A registration's [`Mr`] holds a reference to its [`Backing`], and leaks it unless the
//! deregistration succeeds in the process that registered. So the owner is dropped once, after the last.

use std::any::Any;
use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::release::{Inbox, Job};
use super::{Access, DmaBuf, Mr};
use crate::domain::PdCore;
use crate::error::{ErrorExt, ErrorKind, Result};
use crate::fork::Origin;

/// What keeps the memory alive.
pub(super) type Owner = Box<dyn Any + Send + Sync>;

/// How the kernel finds the memory.
pub(super) enum Place {
    /// At the address that requests use too, whose provenance is exposed.
    Address,
    /// Wherever a request says, which takes implicit on-demand paging.
    Everywhere,
    /// In a dma-buf, whose descriptor is kept only on request.
    DmaBuf { fd: Option<OwnedFd>, offset: u64 },
}

/// Memory that is or was registered, with its owner.
pub(super) struct Backing {
    /// The address of the first byte, in requests.
    pub(super) iova: u64,
    pub(super) len: usize,
    place: Place,
    /// The most that a registration may ask for.
    allowed: Access,
    pub(super) owner: Owner,
    pub(super) origin: Origin,
    /// Where its registrations and its owner go to be dropped.
    pub(super) inbox: OnceLock<Arc<Inbox>>,
    /// A deregistration has failed, so the owner is never dropped.
    is_leaked: AtomicBool,
}

impl Backing {
    /// What [`Backing::new`] is given for memory that is the library's alone, and writable.
    pub(super) const ANY_ACCESS: Access = Access::from_bits_retain(u32::MAX);

    /// # Safety
    /// Until `owner` is dropped, any device may access the range as `granted` says.
    pub(super) unsafe fn new(
        place: Place,
        (iova, len): (u64, usize),
        granted: Access,
        owner: Owner,
    ) -> Arc<Self> {
        // These two say how a device reaches the memory, and not what it may do there.
        let allowed = granted | Access::RELAXED_ORDERING | Access::ON_DEMAND;
        let (origin, inbox, is_leaked) = (Origin::here(), OnceLock::new(), false.into());
        Arc::new(Self { iova, len, place, allowed, owner, origin, inbox, is_leaked })
    }

    /// `access`, with what it and the memory imply.
    pub(super) fn complete(&self, access: Access) -> Access {
        match self.place {
            Place::Everywhere => access.with_implied() | Access::ON_DEMAND,
            Place::Address | Place::DmaBuf { .. } => access.with_implied(),
        }
    }

    /// Registers the memory once more. `access` is [complete](Self::complete).
    pub(super) fn register(
        self: &Arc<Self>,
        pd: &Arc<PdCore>,
        access: Access,
    ) -> Result<Registration> {
        self.origin.require_here("registering a region again")?;
        if !self.allowed.contains(access) {
            let cause = format!("the memory's owner did not grant {}", access - self.allowed);
            let error = pd.context().error(ErrorKind::PermissionDenied, cause);
            return Err(error.with_remedy("ask for it when the memory is first registered"));
        }
        match &self.place {
            Place::Everywhere if !pd.context().attr().implicit_odp => {
                let cause = "the device has no implicit on-demand paging";
                Err(pd.context().error(ErrorKind::Unsupported, cause))
            }
            Place::Address | Place::Everywhere => {
                let start = std::ptr::with_exposed_provenance_mut(self.iova as usize);
                // SAFETY: the promise of `new`'s caller covers `access`, and the registration holds the owner.
                let mr = unsafe { Mr::by_address(pd, start, self.len, access, self.share()) }?;
                Ok(self.registered(mr))
            }
            Place::DmaBuf { fd: Some(fd), offset } => {
                let part = DmaBuf::new(fd.as_fd(), *offset, self.len).iova(self.iova);
                self.register_dma_buf(pd, &part, access)
            }
            Place::DmaBuf { fd: None, .. } => Err(pd
                .context()
                .error(ErrorKind::InvalidState, "the region has not kept its dma-buf's descriptor")
                .with_remedy("register it with `DmaBuf::keep_descriptor` the first time")),
        }
    }

    /// Registers `part`, which is this memory.
    pub(super) fn register_dma_buf(
        self: &Arc<Self>,
        pd: &Arc<PdCore>,
        part: &DmaBuf<'_>,
        access: Access,
    ) -> Result<Registration> {
        Mr::dma_buf(pd, part, access, self.share()).map(|mr| self.registered(mr))
    }

    fn share(self: &Arc<Self>) -> Box<dyn Send + Sync> {
        Box::new(Arc::clone(self))
    }

    fn registered(self: &Arc<Self>, mr: Mr) -> Registration {
        Registration(Some(Live { mr, backing: Arc::clone(self) }))
    }

    pub(super) fn is_leaked(&self) -> bool {
        self.is_leaked.load(Relaxed)
    }

    /// The owner, if it is a `T` and nothing else refers to the memory.
    pub(super) fn into_owner<T: 'static>(self: Arc<Self>) -> Option<T> {
        let mut backing = Arc::into_inner(self)?;
        backing.inbox.take();
        backing.take_owner().downcast().ok().map(|owner| *owner)
    }

    fn take_owner(&mut self) -> Owner {
        mem::replace(&mut self.owner, Box::new(()))
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if let Some(inbox) = self.inbox.take() {
            inbox.hand_over(Job::Drop(self.take_owner()));
        }
    }
}

/// One registration of a [`Backing`]. Dropping it deregisters, or hands that to the memory's queue.
pub(super) struct Registration(Option<Live>);

/// A [`Registration`] that ends wherever it is dropped.
pub(super) struct Live {
    mr: Mr,
    backing: Arc<Backing>,
}

impl Live {
    pub(super) fn deregister(self) -> Result<Arc<Backing>> {
        let Self { mr, backing } = self;
        mr.close().inspect_err(|_| backing.is_leaked.store(true, Relaxed))?;
        Ok(backing)
    }
}

impl Registration {
    fn live(&self) -> &Live {
        self.0.as_ref().expect("only `deregister` and `drop` take it")
    }

    pub(super) fn mr(&self) -> &Mr {
        &self.live().mr
    }

    pub(super) fn backing(&self) -> &Arc<Backing> {
        &self.live().backing
    }

    /// Whether the memory has no other registration. Only a holder of this one can change that.
    pub(super) fn is_the_only_one(&self) -> bool {
        // One reference is the `Mr`'s.
        Arc::strong_count(self.backing()) == 2
    }

    /// Deregisters on this thread.
    pub(super) fn deregister(mut self) -> Result<Arc<Backing>> {
        self.0.take().expect("only this and `drop` take it").deregister()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Some(live) = self.0.take() else { return };
        match live.backing.inbox.get().cloned() {
            Some(inbox) => inbox.hand_over(Job::Deregister(live)),
            // `close` is how a caller learns of a failure.
            None => drop(live.deregister()),
        }
    }
}
