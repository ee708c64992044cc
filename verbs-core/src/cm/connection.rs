//! A connection that has been made, and how it ends.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::id::Id;
use super::sys;
use crate::error::Result;
use crate::sys::fd;

/// What happens to a [`Connection`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConnectionEvent {
    /// The peer has confirmed a connection that this side accepted.
    Established,
    /// Either side has disconnected, the peer's process has ended, the peer never confirmed, or the
    /// device is gone. Close the queue pair to get its requests back. This is the last event.
    Disconnected,
}

/// The manager's side of a connected queue pair. Dropping it disconnects, so keep it for as long as
/// the queue pair is in use; the two can be dropped in either order.
///
/// Its [`AsFd`] descriptor is readable when there may be an event.
#[doc(alias = "rdma_cm_id")]
#[derive(Debug)]
pub struct Connection {
    id: Id,
    private_data: Vec<u8>,
    /// `rdma_disconnect` has been called.
    ending: bool,
    /// `Disconnected` has been reported.
    ended: bool,
}

impl Connection {
    pub(super) fn new(id: Id, private_data: Vec<u8>) -> Self {
        Self { id, private_data, ending: false, ended: false }
    }

    /// This side's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.peer_addr()
    }

    /// What the peer sent with its request or its acceptance.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Tells the peer that the connection is over. Both sides then get
    /// [`Disconnected`](ConnectionEvent::Disconnected). Calling it again does nothing.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&mut self) -> Result<()> {
        if !self.ending {
            self.id.disconnect()?;
            self.ending = true;
        }
        Ok(())
    }

    /// Takes the next event, if one is waiting.
    pub fn poll_event(&mut self) -> Result<Option<ConnectionEvent>> {
        while let Some(event) = self.id.poll_event()? {
            match event.kind {
                _ if self.ended => {}
                sys::RDMA_CM_EVENT_ESTABLISHED => return Ok(Some(ConnectionEvent::Established)),
                sys::RDMA_CM_EVENT_DISCONNECTED
                | sys::RDMA_CM_EVENT_REJECTED
                | sys::RDMA_CM_EVENT_UNREACHABLE
                | sys::RDMA_CM_EVENT_CONNECT_ERROR
                | sys::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    // On InfiniBand the peer waits for this as its answer. It fails where there is
                    // nothing left to answer.
                    let _ = self.disconnect();
                    (self.ending, self.ended) = (true, true);
                    return Ok(Some(ConnectionEvent::Disconnected));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Sleeps until the next event, or fails with `TimedOut`.
    pub fn wait_event(&mut self, timeout: Duration) -> Result<ConnectionEvent> {
        fd::wait_for(Arc::clone(self.id.channel()).as_fd(), timeout, || self.poll_event())
    }

    /// The next event. Cancelling the future loses none.
    #[cfg(feature = "tokio")]
    pub async fn next_event(&mut self) -> Result<ConnectionEvent> {
        crate::reactor::wait_for(Arc::clone(self.id.channel()).as_fd(), || self.poll_event()).await
    }

    /// The `struct rdma_cm_id *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.id.raw().cast()
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.channel().as_fd()
    }
}
