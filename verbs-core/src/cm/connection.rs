//! A connection that has been made, and how it ends.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fmt, thread};

use super::id::{Channel, Id};
use super::stage::Stage;
use super::{ConnectError, sys};
use crate::error::Result;
use crate::handle::lock;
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
/// Its [`AsFd`] descriptor is readable when there may be an event. Poll until there is none.
#[doc(alias = "rdma_cm_id")]
pub struct Connection {
    shared: Arc<Mutex<Shared>>,
    channel: Arc<Channel>,
    private_data: Vec<u8>,
    failure: Option<ConnectError>,
}

/// The part of a connection that [`disconnect_once_confirmed`] uses too.
struct Shared {
    id: Id,
    stage: Stage,
}

impl Connection {
    /// The active side's connection.
    pub(super) fn connected(id: Id, private_data: Vec<u8>) -> Self {
        Self::new(id, Stage::Open, private_data)
    }

    /// The passive side's connection. On iWARP the kernel itself holds a disconnect back until the
    /// connection is established.
    pub(super) fn accepted(id: Id, private_data: Vec<u8>) -> Self {
        let stage = if id.is_iwarp() { Stage::Open } else { Stage::Unconfirmed };
        Self::new(id, stage, private_data)
    }

    fn new(id: Id, stage: Stage, private_data: Vec<u8>) -> Self {
        let channel = Arc::clone(id.channel());
        Self {
            shared: Arc::new(Mutex::new(Shared { id, stage })),
            channel,
            private_data,
            failure: None,
        }
    }

    /// This side's address.
    pub fn local_addr(&self) -> SocketAddr {
        lock(&self.shared).id.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        lock(&self.shared).id.peer_addr()
    }

    /// What the peer sent with its request or its acceptance.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// After [`Disconnected`](ConnectionEvent::Disconnected), why the connection ended, unless either
    /// side disconnected it. It is `ConnectionAborted` if a client gave up after this side had accepted.
    pub fn failure(&self) -> Option<&ConnectError> {
        self.failure.as_ref()
    }

    /// Tells the peer that the connection is over. Both sides then get
    /// [`Disconnected`](ConnectionEvent::Disconnected). Calling it again does nothing.
    ///
    /// On InfiniBand and RoCE, this side gets the event once the peer has taken its own or dropped
    /// its connection. A peer that has yet to confirm an accepted connection is told when it does,
    /// by a thread that lasts until then.
    ///
    /// # Errors
    /// The kind of the errno, if the kernel refuses, as after the device's removal.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&mut self) -> Result<()> {
        let mut shared = lock(&self.shared);
        let Some(next) = shared.stage.after_disconnect() else { return Ok(()) };
        // A confirmation that the kernel has by now is a waiting event. One that comes between this
        // look and the call makes the thread needless, which does no harm.
        let is_early = next == Stage::UnconfirmedEnding && !self.channel.has_event(Duration::ZERO);
        shared.id.disconnect()?;
        shared.stage = next;
        if is_early {
            let (shared, channel) = (Arc::downgrade(&self.shared), Arc::clone(&self.channel));
            // If no thread can be had, `poll_event` tells the peer.
            let _ = thread::Builder::new()
                .name("rdma_cm end".into())
                .spawn(move || disconnect_once_confirmed(&shared, &channel));
        }
        Ok(())
    }

    /// Takes the next event, if one is waiting.
    ///
    /// # Errors
    /// The kind of the errno, if the event channel cannot be read. The end of the connection is an
    /// event, and no error.
    #[doc(alias = "rdma_get_cm_event")]
    pub fn poll_event(&mut self) -> Result<Option<ConnectionEvent>> {
        let Shared { id, stage } = &mut *lock(&self.shared);
        if let Some(event) = stage.take_unreported() {
            return Ok(Some(event));
        }
        while let Some(event) = id.poll_event()? {
            if let Some(step) = stage.advance(event.kind) {
                if step.disconnect {
                    // It fails where there is nothing left to end or to answer.
                    let _ = id.disconnect();
                }
                let is_end = step.report == ConnectionEvent::Disconnected;
                if is_end && event.kind != sys::RDMA_CM_EVENT_DISCONNECTED {
                    self.failure = Some(event.desertion(id.peer_addr()));
                }
                return Ok(Some(step.report));
            }
        }
        Ok(None)
    }

    /// Sleeps until the next event.
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, and those of [`poll_event`](Self::poll_event).
    pub fn wait_event(&mut self, timeout: Duration) -> Result<ConnectionEvent> {
        fd::wait_for(Arc::clone(&self.channel).as_fd(), timeout, || self.poll_event())
    }

    /// The next event. Cancelling the future loses none.
    ///
    /// **Needs the feature `tokio`.**
    ///
    /// # Errors
    /// Those of [`poll_event`](Self::poll_event).
    #[cfg(feature = "tokio")]
    pub async fn next_event(&mut self) -> Result<ConnectionEvent> {
        crate::reactor::wait_for(Arc::clone(&self.channel).as_fd(), || self.poll_event()).await
    }

    /// The `struct rdma_cm_id *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        lock(&self.shared).id.raw().cast()
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { id, stage } = &*lock(&self.shared);
        f.debug_struct("Connection")
            .field("id", id)
            .field("private_data", &self.private_data)
            .field("stage", stage)
            .finish()
    }
}

/// Repeats a disconnect that came before the peer's confirmation, whether or not the user polls.
///
/// `rdma_notify` would let the disconnect go at once. But if either side disconnects before the
/// kernel has acted on it, Linux 6.12 goes on repeating the acceptance (REP), and `rdma_destroy_id`
/// waits for that to end.
fn disconnect_once_confirmed(shared: &Weak<Mutex<Shared>>, channel: &Channel) {
    /// How soon the thread ends after the user has taken the event or dropped the connection.
    const LINGER: Duration = Duration::from_millis(100);
    loop {
        let has_event = channel.has_event(LINGER);
        let Some(shared) = shared.upgrade() else { return };
        let mut shared = lock(&shared);
        if shared.stage != Stage::UnconfirmedEnding {
            return;
        }
        if has_event {
            // If it fails, `poll_event` calls it again for the same event.
            let _ = shared.id.disconnect();
            return;
        }
    }
}
