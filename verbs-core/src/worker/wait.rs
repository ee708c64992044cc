//! Sleeping until a worker has an event.

use std::os::fd::AsFd;
use std::time::Duration;

use super::{Event, Worker};
use crate::cq::{CompChannel, CompletionQueue};
use crate::error::Result;
use crate::sys::fd::{self, Deadline, Naps};

impl Worker {
    /// Flushes, and sleeps until the next event. After `timeout` it fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut), which leaves all requests as they are.
    ///
    /// It sleeps on the CQ's channel. If the CQ has none, or shares it with other CQs, it polls
    /// between naps of up to a millisecond.
    pub fn wait(&mut self, timeout: Duration) -> Result<Event> {
        self.flush();
        if let Some(event) = self.poll()? {
            return Ok(event);
        }
        let (deadline, mut naps) = (Deadline::after(timeout), Naps::default());
        loop {
            let in_time = match self.own_channel().is_some() && !timeout.is_zero() {
                true if !self.arm()? => true,
                true => match self.own_channel() {
                    Some(channel) => fd::wait_readable(channel.as_fd(), deadline)?,
                    None => true,
                },
                false => naps.take(deadline),
            };
            match self.poll()? {
                Some(event) => return Ok(event),
                None if in_time => {}
                None => return Err(fd::timed_out()),
            }
        }
    }

    /// The CQ's channel, for an event loop of your own. See [`arm`](Self::arm).
    pub fn channel(&self) -> Option<&CompChannel> {
        self.cq.channel()
    }

    /// Flushes, and gets ready to sleep. If it returns true, the [channel](Self::channel) becomes
    /// readable when there may be an event. If it returns false there is one already: poll.
    ///
    /// It takes the channel's old events, unless other CQs share the channel; then that is up to you.
    pub fn arm(&mut self) -> Result<bool> {
        self.flush();
        if self.ledger.has_events() {
            return Ok(false);
        }
        if let Some(channel) = self.own_channel() {
            while channel.poll_event()?.is_some() {}
        }
        match &mut self.ledger.direct {
            Some(path) if self.cq.channel().is_some() => path.arm(),
            _ => self.cq.arm()?,
        }
        // What completed before the arming raises no event.
        self.refill();
        self.ledger.keeper.check_mail();
        self.ledger.unreadable.take().map_or(Ok(!self.ledger.has_events()), Err)
    }

    /// The channel, unless sleeping on it could miss an event that another CQ's user takes.
    pub(crate) fn own_channel(&self) -> Option<&CompChannel> {
        self.cq.channel().filter(|channel| !channel.is_shared())
    }
}
