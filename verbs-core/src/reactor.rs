//! Waiting for events in a tokio runtime.
//!
//! Every future here takes an event and returns it in one step, with no `await` between. So
//! cancelling one loses nothing.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime;

use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::fork::LeakInChild;
use crate::sys::bell::Bell;
use crate::worker::{LOOK_INTERVAL, Sleep};
use crate::{AsyncEvent, CompChannel, Context, Event, ObjectId, Worker};

/// A descriptor's place in one runtime's reactor. It is a duplicate, because a descriptor can be
/// registered only once and several tasks may wait on the same one.
struct Registration {
    /// A forked child shares the epoll instance, and would take its parent's entry out of it.
    fd: LeakInChild<AsyncFd<OwnedFd>>,
    runtime: runtime::Id,
}

fn current_runtime() -> Result<runtime::Id> {
    let outside =
        |error| Error::new(ErrorKind::InvalidState, format!("cannot await here: {error}"));
    runtime::Handle::try_current().map(|runtime| runtime.id()).map_err(outside)
}

impl Registration {
    fn new(fd: BorrowedFd<'_>) -> Result<Self> {
        let runtime = current_runtime()?;
        let fd = fd.try_clone_to_owned().map_err(|error| Error::from_io("dup", &error))?;
        // SAFETY: the registration owns the descriptor, so it stays open and the same.
        let fd = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        let fd = fd.map_err(|error| Error::from_io("epoll_ctl", &error.into()))?;
        Ok(Self { fd: LeakInChild::new(fd), runtime })
    }

    /// Waits until the descriptor has become readable since this last returned. The caller must
    /// then read until nothing is left, before it waits again.
    async fn changed(&self) -> Result<()> {
        // A removed device's channel has an error, and nothing to read.
        let ready = self.fd.ready(Interest::READABLE | Interest::ERROR).await;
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

/// How a worker that has no event sleeps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rest {
    /// It has one after all.
    None,
    /// Until its armed channel is readable, or if it must be polled soon, until then.
    OnChannel {
        is_brief: bool,
    },
    Nap,
}

impl Rest {
    /// Arms the worker. That empties the channel and looks at the CQ once more, so no wake-up is lost.
    pub(crate) fn prepare(worker: &mut Worker) -> Result<Self> {
        Ok(match worker.prepare_sleep(true)? {
            Sleep::OnChannel(..) => Self::on_channel(worker),
            Sleep::InNaps => Self::Nap,
            Sleep::No => Self::None,
        })
    }

    pub(crate) fn on_channel(worker: &Worker) -> Self {
        Self::OnChannel { is_brief: worker.is_flushing() }
    }
}

/// A worker's place in the reactor, from one sleep to the next.
#[derive(Default)]
pub(crate) struct Sleeper {
    /// With the worker and the descriptor that it is a duplicate of.
    registration: Option<(Registration, (ObjectId, RawFd))>,
}

impl Sleeper {
    /// Registers the worker's channel with the current runtime, if it is to rest on that.
    pub(crate) fn register(&mut self, worker: &Worker, rest: Rest) -> Result<()> {
        let (Some(channel), Rest::OnChannel { .. }) = (worker.channel(), rest) else {
            return Ok(());
        };
        let fd = channel.bell()?.map_or(channel.as_fd(), Bell::either);
        // The worker may have moved to another runtime, and the old one may be idle.
        let (runtime, original) = (current_runtime()?, (worker.id(), fd.as_raw_fd()));
        self.registration.take_if(|(old, of)| (old.runtime, *of) != (runtime, original));
        if self.registration.is_none() {
            self.registration = Some((Registration::new(fd)?, original));
        }
        Ok(())
    }

    pub(crate) async fn sleep(&self, rest: Rest) -> Result<()> {
        match (rest, &self.registration) {
            (Rest::None, _) => {}
            (Rest::OnChannel { is_brief: false }, Some((channel, _))) => channel.changed().await?,
            (Rest::OnChannel { is_brief: true }, Some((channel, _))) => {
                tokio::time::timeout(LOOK_INTERVAL, channel.changed()).await.unwrap_or(Ok(()))?
            }
            _ => tokio::time::sleep(LOOK_INTERVAL).await,
        }
        Ok(())
    }
}

impl Worker {
    /// Flushes, and awaits the next event, as [`wait`](Self::wait) does without blocking the thread.
    ///
    /// **Needs the feature `tokio`.**
    ///
    /// It is cancel-safe: dropping the future, as `select!` and `timeout` do, loses no event and
    /// leaves all requests as they are. A busy worker yields to other tasks now and then.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { pd, mut worker, a, .. } = pair();
    /// # let inbox = pd.alloc_region(8, Access::REMOTE_WRITE)?;
    /// # tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
    /// worker.post(a, Op::write_inline(b"ping", inbox.remote()), 0)?;
    /// if let Event::Done(done) = worker.next_event().await? {
    ///     done.result()?;
    /// }
    /// # Ok::<(), rdma_verbs::Error>(()) })?;
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidState` outside a tokio runtime, and those of [`wait`](Self::wait) but `TimedOut`.
    ///
    /// # Panics
    /// If the runtime's I/O driver is not enabled. Its time driver is needed on a CQ without a channel of
    /// its own, and while a [stopped](Self::stop_qp) queue pair is flushed.
    pub async fn next_event(&mut self) -> Result<Event> {
        self.flush();
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(event) = self.poll()? {
                return Ok(event);
            }
            self.await_failed_posts();
            let rest = Rest::prepare(self)?;
            let mut sleeper = std::mem::take(&mut self.sleeper);
            sleeper.register(self, rest)?;
            self.sleeper = sleeper;
            self.sleeper.sleep(rest).await?;
        }
    }
}

impl Context {
    /// Awaits the next asynchronous event. Cancelling the future loses none.
    ///
    /// **Needs the feature `tokio`.**
    ///
    /// # Errors
    /// `InvalidState` outside a tokio runtime, and those of [`poll_event`](Self::poll_event).
    pub async fn next_event(&self) -> Result<AsyncEvent> {
        wait_for(self.as_fd(), || self.poll_event()).await
    }
}

impl CompChannel {
    /// Awaits the next event. Cancelling the future loses none.
    ///
    /// **Needs the feature `tokio`.**
    ///
    /// # Errors
    /// `InvalidState` outside a tokio runtime, and those of [`poll_event`](Self::poll_event).
    pub async fn next_event(&self) -> Result<ObjectId> {
        wait_for(self.as_fd(), || self.poll_event()).await
    }
}
