//! Waiting for events in a tokio runtime.
//!
//! Every future here takes an event and returns it in one step, with no `await` between. So
//! cancelling one loses nothing.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime;

use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::fork::LeakInChild;
use crate::sys::bell::Bell;
use crate::worker::Sleep;
use crate::{AsyncEvent, CompChannel, Context, Event, ObjectId, Worker};

/// A descriptor's place in one runtime's reactor. It is a duplicate, because a descriptor can be
/// registered only once and several tasks may wait on the same one.
pub(crate) struct Registration {
    /// A forked child shares the epoll instance, and would take its parent's entry out of it.
    fd: LeakInChild<AsyncFd<OwnedFd>>,
    original: RawFd,
    runtime: runtime::Id,
}

fn current_runtime() -> Result<runtime::Id> {
    let outside =
        |error| Error::new(ErrorKind::InvalidState, format!("cannot await here: {error}"));
    runtime::Handle::try_current().map(|runtime| runtime.id()).map_err(outside)
}

impl Registration {
    fn new(fd: BorrowedFd<'_>) -> Result<Self> {
        let (runtime, original) = (current_runtime()?, fd.as_raw_fd());
        let fd = fd.try_clone_to_owned().map_err(|error| Error::from_io("dup", &error))?;
        // SAFETY: the registration owns the descriptor, so it stays open and the same.
        let fd = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        let fd = fd.map_err(|error| Error::from_io("epoll_ctl", &error.into()))?;
        Ok(Self { fd: LeakInChild::new(fd), original, runtime })
    }

    /// Waits until the descriptor has become readable since this last returned. The caller must
    /// then read until nothing is left, before it waits again.
    async fn changed(&self) -> Result<()> {
        let ready = self.fd.readable().await;
        ready.map(|mut ready| ready.clear_ready()).map_err(|error| Error::from_io("epoll", &error))
    }
}

/// Calls `take` whenever `fd` may be readable, until it gives something.
pub(crate) async fn wait_for<T>(
    fd: BorrowedFd<'_>,
    mut take: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    tokio::task::coop::consume_budget().await;
    if let Some(found) = take()? {
        return Ok(found);
    }
    // A descriptor that is readable when it is registered counts as having become so.
    let registration = Registration::new(fd)?;
    loop {
        registration.changed().await?;
        if let Some(found) = take()? {
            return Ok(found);
        }
    }
}

impl Worker {
    /// Flushes, and awaits the next event, as [`wait`](Self::wait) does without blocking the thread.
    ///
    /// It is cancel-safe: dropping the future, as `select!` and `timeout` do, loses no event and
    /// leaves all requests as they are. A busy worker yields to other tasks now and then.
    ///
    /// # Panics
    /// If the runtime's I/O driver is not enabled, or, on a CQ without a channel of its own, its
    /// time driver.
    pub async fn next_event(&mut self) -> Result<Event> {
        self.flush();
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(event) = self.poll()? {
                return Ok(event);
            }
            let (runtime, old) = (current_runtime(), self.registration.take());
            // Arming empties the channel and looks at the CQ once more, so no wake-up is lost.
            let fd = match self.prepare_sleep(true)? {
                Sleep::OnChannel(channel, bell) => bell.map_or(channel.as_fd(), Bell::either),
                Sleep::InNaps => {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                    continue;
                }
                Sleep::No => {
                    self.registration = old;
                    continue;
                }
            };
            // The worker may have moved to another runtime, and the old one may be idle.
            let wanted = (fd.as_raw_fd(), runtime?);
            let registration = match old.filter(|old| (old.original, old.runtime) == wanted) {
                Some(old) => old,
                None => Registration::new(fd)?,
            };
            self.registration.insert(registration).changed().await?;
        }
    }
}

impl Context {
    /// Awaits the next asynchronous event. Cancelling the future loses none.
    pub async fn next_event(&self) -> Result<AsyncEvent> {
        wait_for(self.as_fd(), || self.poll_event()).await
    }
}

impl CompChannel {
    /// Awaits the next event. Cancelling the future loses none.
    pub async fn next_event(&self) -> Result<ObjectId> {
        wait_for(self.as_fd(), || self.poll_event()).await
    }
}
