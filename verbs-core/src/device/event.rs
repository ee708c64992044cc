//! Asynchronous events: what happens to a device, a port or a queue outside any request.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::Context;
use crate::error::{ErrorExt, Result};
use crate::handle::ObjectId;
use crate::sys;
use crate::sys::bell::Bell;
use crate::sys::fd::{self, Deadline};

/// An asynchronous event, with the port number or the id of the object that it is about.
///
/// It is already acknowledged, so holding one never delays a destroy.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { nic, ctx, .. } = rig("mlx5");
/// # nic.set_port_up(1, false);
/// use rdma_verbs::AsyncEvent;
///
/// while let Some(event) = ctx.poll_event()? {
///     match event {
///         AsyncEvent::PortDown(port) => println!("port {port} is down: use another NIC"),
///         AsyncEvent::DeviceFatal => break, // and drop everything on the device
///         other => println!("{other:?}"),
///     }
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_async_event")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// A CQ overran or failed.
    CqError(ObjectId),
    /// A QP failed in a way that no completion reports.
    QpFatal(ObjectId),
    /// A QP received an invalid request, and failed.
    QpRequestError(ObjectId),
    /// A QP received a request that its keys or rights forbid, and failed.
    QpAccessError(ObjectId),
    /// A QP in RTR received its first packet.
    CommunicationEstablished(ObjectId),
    /// A QP in SQD has finished the sends that were under way.
    SendQueueDrained(ObjectId),
    /// A QP moved to its alternate path.
    PathMigrated(ObjectId),
    /// A QP could not move to its alternate path.
    PathMigrationFailed(ObjectId),
    /// A failed QP will take no more receives from its SRQ.
    LastWqeReached(ObjectId),
    /// An SRQ failed.
    SrqError(ObjectId),
    /// An SRQ holds fewer receives than its armed limit.
    SrqLimitReached(ObjectId),
    /// A port became active.
    PortActive(u8),
    /// A port lost its link.
    PortDown(u8),
    /// A port's LID changed.
    LidChanged(u8),
    /// A port's partition table changed.
    PkeyChanged(u8),
    /// A port's GID table changed.
    GidChanged(u8),
    /// A port has a new subnet manager.
    SmChanged(u8),
    /// The subnet manager asks clients to register again.
    ClientReregister(u8),
    /// The device failed or was removed. Drop everything that uses it.
    DeviceFatal,
    /// The speed of one of the device's ports changed.
    DeviceSpeedChanged,
    /// Any other `enum ibv_event_type`. Later releases may give it a variant of its own.
    Other(u32),
}

impl AsyncEvent {
    /// The queue pair that the event is about, if any.
    pub(super) fn qp(self) -> Option<ObjectId> {
        match self {
            Self::QpFatal(qp)
            | Self::QpRequestError(qp)
            | Self::QpAccessError(qp)
            | Self::CommunicationEstablished(qp)
            | Self::SendQueueDrained(qp)
            | Self::PathMigrated(qp)
            | Self::PathMigrationFailed(qp)
            | Self::LastWqeReached(qp) => Some(qp),
            _ => None,
        }
    }

    /// # Safety
    /// The event came from `ibv_get_async_event` and is not yet acknowledged.
    unsafe fn from_c(event: &sys::ibv_async_event) -> Self {
        let element = event.element;
        // SAFETY: the event's type says which member is set, and an object cannot finish being
        // destroyed while one of its events is unacknowledged.
        unsafe {
            let cq = || ObjectId::from_context((*element.cq).cq_context);
            let qp = || ObjectId::from_context((*element.qp).qp_context);
            let srq = || ObjectId::from_context((*element.srq).srq_context);
            let port = || element.port_num as u8;
            match event.event_type {
                sys::IBV_EVENT_CQ_ERR => Self::CqError(cq()),
                sys::IBV_EVENT_QP_FATAL => Self::QpFatal(qp()),
                sys::IBV_EVENT_QP_REQ_ERR => Self::QpRequestError(qp()),
                sys::IBV_EVENT_QP_ACCESS_ERR => Self::QpAccessError(qp()),
                sys::IBV_EVENT_COMM_EST => Self::CommunicationEstablished(qp()),
                sys::IBV_EVENT_SQ_DRAINED => Self::SendQueueDrained(qp()),
                sys::IBV_EVENT_PATH_MIG => Self::PathMigrated(qp()),
                sys::IBV_EVENT_PATH_MIG_ERR => Self::PathMigrationFailed(qp()),
                sys::IBV_EVENT_QP_LAST_WQE_REACHED => Self::LastWqeReached(qp()),
                sys::IBV_EVENT_SRQ_ERR => Self::SrqError(srq()),
                sys::IBV_EVENT_SRQ_LIMIT_REACHED => Self::SrqLimitReached(srq()),
                sys::IBV_EVENT_PORT_ACTIVE => Self::PortActive(port()),
                sys::IBV_EVENT_PORT_ERR => Self::PortDown(port()),
                sys::IBV_EVENT_LID_CHANGE => Self::LidChanged(port()),
                sys::IBV_EVENT_PKEY_CHANGE => Self::PkeyChanged(port()),
                sys::IBV_EVENT_GID_CHANGE => Self::GidChanged(port()),
                sys::IBV_EVENT_SM_CHANGE => Self::SmChanged(port()),
                sys::IBV_EVENT_CLIENT_REREGISTER => Self::ClientReregister(port()),
                sys::IBV_EVENT_DEVICE_FATAL => Self::DeviceFatal,
                sys::IBV_EVENT_DEVICE_SPEED_CHANGE => Self::DeviceSpeedChanged,
                other => Self::Other(other),
            }
        }
    }
}

impl Context {
    /// Takes the next asynchronous event, if one is waiting.
    ///
    /// # Errors
    /// `DeviceGone` once the device has been removed and its last event has been taken.
    #[doc(alias = "ibv_ack_async_event")]
    #[doc(alias = "ibv_get_async_event")]
    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        self.held_events().next(|| self.read_event())
    }

    /// Sleeps until the next asynchronous event.
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, and those of [`poll_event`](Self::poll_event).
    pub fn wait_event(&self, timeout: Duration) -> Result<AsyncEvent> {
        let (deadline, bell) = (Deadline::after(timeout), self.held_events().bell());
        loop {
            if let Some(event) = self.poll_event()? {
                return Ok(event);
            }
            if !fd::wait_readable_or_rung(self.kernel_events(), bell, deadline)? {
                return Err(fd::timed_out());
            }
        }
    }

    /// Takes the kernel's next event.
    pub(super) fn read_event(&self) -> Result<Option<AsyncEvent>> {
        let get = self.verbs().ibv_get_async_event.get()?;
        let ack = self.verbs().ibv_ack_async_event.get()?;
        let mut event = sys::ibv_async_event::default();
        let _reading = self.presence().reading_event();
        // SAFETY: the context is live and `event` is a local.
        let took = fd::took_event("ibv_get_async_event", || unsafe { get(self.raw(), &mut event) });
        // SAFETY: the event was just taken, and is acknowledged once, after it is read.
        Ok(took.map_err(|error| error.with_device(self.name()))?.then(|| unsafe {
            let typed = AsyncEvent::from_c(&event);
            ack(&mut event);
            typed
        }))
    }

    fn kernel_events(&self) -> BorrowedFd<'_> {
        // SAFETY: opening checked the descriptor, and the context owns it until it is closed.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.held_events().bell().map_or_else(|| self.kernel_events(), Bell::either)
    }
}
