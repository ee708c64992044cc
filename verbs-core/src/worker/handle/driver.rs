//! The task that flushes and polls a shared worker.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use super::state::{Shared, surviving};
use crate::error::{Error, ErrorKind, Result};
use crate::reactor::{Rest, Sleeper};

/// The most events between two chances for other tasks to run, and to take the lock.
const EVENTS_PER_PASS: usize = 128;

struct Driver {
    shared: Arc<Shared>,
    sleeper: Sleeper,
    /// The CQ has been armed, and its channel has had no event since.
    is_armed: bool,
}

pub(super) fn spawn(shared: Arc<Shared>) {
    let mut driver = Driver { shared, sleeper: Sleeper::default(), is_armed: false };
    tokio::spawn(async move {
        if let Err(cause) = driver.run().await {
            driver.shared.end_with(cause);
        }
    });
}

impl Driver {
    /// It ends only with the cause of the worker's end.
    async fn run(&mut self) -> Result<()> {
        loop {
            let rest = self.pass()?;
            if rest == Rest::None {
                tokio::task::yield_now().await;
                continue;
            }
            let mut sleep = pin!(self.sleeper.sleep(rest));
            let mut work = pin!(self.shared.has_work.notified());
            let has_slept = poll_fn(|cx| match sleep.as_mut().poll(cx) {
                Poll::Ready(slept) => Poll::Ready(slept.map(|()| true)),
                Poll::Pending => work.as_mut().poll(cx).map(|()| Ok(false)),
            });
            self.is_armed &= !has_slept.await?;
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Does what there is to do, and says how to sleep.
    fn pass(&mut self) -> Result<Rest> {
        let mut state = self.shared.lock_running()?;
        let was_armed = !std::mem::take(&mut state.was_lent) && self.is_armed;
        let is_busy = surviving(|| state.deliver(EVENTS_PER_PASS)).unwrap_or(Ok(true))?;
        let rest = match state.worker.as_mut().filter(|_| !is_busy) {
            // Arming again would cost a system call for each doorbell.
            Some(worker) if was_armed => Rest::on_channel(worker),
            Some(worker) => {
                let rest = surviving(|| Rest::prepare(worker)).unwrap_or(Ok(Rest::None))?;
                match self.sleeper.register(worker, rest) {
                    // The next pass tries again.
                    Err(error) if error.kind() == ErrorKind::DescriptorLimit => Rest::Nap,
                    registered => registered.map(|()| rest)?,
                }
            }
            None => Rest::None,
        };
        self.is_armed = matches!(rest, Rest::OnChannel { .. });
        // Last, since arming takes completions too.
        state.offer_room();
        Ok(rest)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let cause =
            "the worker's task has ended: its runtime has shut down, or has no I/O or time driver";
        self.shared.end_with(Error::new(ErrorKind::InvalidState, cause));
    }
}
