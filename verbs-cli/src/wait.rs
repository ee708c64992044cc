//! Waiting for the device, in a way that a dead peer cannot make endless.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rdma_verbs::prelude::*;

use crate::flags::Peer;

/// How long a brief wait lasts. Between two of them, the caller can look at other things.
const BRIEF: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub struct Waiter {
    sleeps: bool,
    timeout: Duration,
    /// How long polling keeps the core to itself.
    greed: Duration,
}

impl Waiter {
    pub fn new(peer: &Peer, context: &Context) -> Self {
        // Yielding would show in a NIC's latency. A simulated one is a thread, and needs the core.
        let greed = Duration::from_micros(if context.device().is_simulated() { 0 } else { 200 });
        Self { sleeps: peer.events, timeout: peer.timeout, greed }
    }

    pub fn sleeps(&self) -> bool {
        self.sleeps
    }

    /// The options of a CQ that suits this way of waiting.
    pub fn cq(&self, entries: u32) -> CqOptions {
        if self.sleeps { CqOptions::new(entries) } else { CqOptions::new(entries).no_channel() }
    }

    /// Repeats a brief wait until it gives something, or the timeout has passed.
    #[inline]
    pub fn until<T>(&self, mut briefly: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut since = None;
        loop {
            if let Some(found) = briefly()? {
                return Ok(found);
            }
            if since.get_or_insert_with(Instant::now).elapsed() >= self.timeout {
                bail!("the peer has been silent for {:?} (see --timeout)", self.timeout);
            }
        }
    }

    /// A brief wait for a request to end.
    #[inline]
    pub fn done(&self, worker: &mut Worker) -> Result<Option<Done>> {
        succeeded(self.event(worker)?)
    }

    /// A brief wait for any event.
    #[inline]
    pub fn event(&self, worker: &mut Worker) -> Result<Option<Event>> {
        if !self.sleeps {
            return self.spin(|| Ok(worker.poll()?));
        }
        match worker.wait(BRIEF) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
            event => Ok(Some(event?)),
        }
    }

    /// A brief wait for `attempt` to give something. A short one never reads the clock.
    #[inline]
    pub fn spin<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
        let mut since = None;
        loop {
            for _ in 0..64 {
                if let Some(found) = attempt()? {
                    return Ok(Some(found));
                }
            }
            match since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited >= BRIEF => return Ok(None),
                waited if waited >= self.greed => thread::yield_now(),
                _ => {}
            }
        }
    }
}

/// A request that has ended, if there is one. One that failed is an error.
#[inline]
pub fn poll(worker: &mut Worker) -> Result<Option<Done>> {
    succeeded(worker.poll()?)
}

#[inline]
fn succeeded(event: Option<Event>) -> Result<Option<Done>> {
    let done = event.and_then(Event::into_done);
    done.as_ref().map(Done::result).transpose()?;
    Ok(done)
}
