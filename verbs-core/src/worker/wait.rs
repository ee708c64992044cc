//! Sleeping until a worker has an event.

use std::os::fd::AsFd;
use std::time::Duration;

use super::{Event, Worker};
use crate::cq::CompChannel;
use crate::error::Result;
use crate::sys::bell::Bell;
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
            let in_time = match self.prepare_sleep(!timeout.is_zero())? {
                Sleep::No => true,
                Sleep::OnChannel(channel, bell) => {
                    fd::wait_readable_or_rung(channel.as_fd(), bell, deadline)?
                }
                Sleep::InNaps => naps.take(deadline),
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
        self.engine.channel()
    }

    /// Flushes, and gets ready to sleep. If it returns true, the [channel](Self::channel) becomes
    /// readable when there may be an event. If it returns false there is one already: poll.
    ///
    /// It takes the channel's old events, unless other CQs share the channel; then that is up to you.
    pub fn arm(&mut self) -> Result<bool> {
        self.flush();
        if self.engine.has_events() {
            return Ok(false);
        }
        self.channel().map_or(Ok(()), CompChannel::discard_events)?;
        self.engine.arm().map(|()| !self.engine.has_events())
    }

    /// Says how to sleep until the next event, and arms the CQ if that takes it and `may_arm`.
    pub(crate) fn prepare_sleep(&mut self, may_arm: bool) -> Result<Sleep<'_>> {
        let is_usable = |channel: &CompChannel| !channel.is_shared() && channel.bell().is_ok();
        if !(may_arm && self.channel().is_some_and(is_usable)) {
            return Ok(Sleep::InNaps);
        }
        let armed = self.arm()?;
        match self.channel().filter(|_| armed) {
            Some(channel) => Ok(Sleep::OnChannel(channel, channel.bell()?)),
            None => Ok(Sleep::No),
        }
    }
}

/// How a worker can sleep until its next event.
pub(crate) enum Sleep<'a> {
    /// There is one already.
    No,
    /// Until the channel is readable, or its bell says that somebody else has taken an event.
    OnChannel(&'a CompChannel, Option<&'a Bell>),
    /// It has no channel, or one whose events may be other CQs', or no descriptors left for a bell.
    InNaps,
}
