//! Sleeping until a worker has an event.

use std::os::fd::AsFd;
use std::time::Duration;

use libc::pollfd;

use super::waker::{Alarm, Waker};
use super::{Event, Worker, closing};
use crate::cq::CompChannel;
use crate::error::Result;
use crate::sys::bell::Bell;
use crate::sys::fd::{self, Deadline, Naps};

impl Worker {
    /// Flushes, and sleeps until the next event.
    ///
    /// It sleeps on the CQ's channel. If the CQ has none, or shares it with other CQs, it polls
    /// between naps of up to a millisecond.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Pair { mut worker, .. } = pair();
    /// match worker.wait(Duration::from_millis(10)) {
    ///     Ok(Event::Done(done)) => println!("request {} has ended: {:?}", done.tag(), done.result()),
    ///     Ok(other) => println!("{other:?}"),
    ///     Err(error) if error.kind() == ErrorKind::TimedOut => println!("nothing yet"),
    ///     Err(error) => return Err(error),
    /// }
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, which leaves all requests as they are. `DeviceGone` if the device has
    /// been removed and the CQ has a channel to say so. Those of [`poll`](Self::poll).
    #[doc(alias = "ibv_get_cq_event")]
    pub fn wait(&mut self, timeout: Duration) -> Result<Event> {
        self.flush();
        if let Some(event) = self.poll_or_wake()? {
            return Ok(event);
        }
        let (deadline, mut naps) = (Deadline::after(timeout), Naps::default());
        loop {
            let mut in_time = true;
            if let Some((mut watched, needs_naps)) = self.watched(!timeout.is_zero())? {
                in_time = fd::sleep_on(&mut watched, needs_naps.then_some(&mut naps), deadline)?;
                self.after_sleep(&watched)?;
            }
            match self.poll_or_wake()? {
                Some(event) => return Ok(event),
                None if in_time => {}
                None => return Err(fd::timed_out()),
            }
        }
    }

    /// What another thread ends this worker's [`wait`](Self::wait) with, for instance after it has put
    /// work in a channel. The wait then returns [`Event::Woken`], which a `poll` never does.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { mut worker, .. } = rig("mlx5");
    /// let (waker, (work, inbox)) = (worker.waker()?, std::sync::mpsc::channel());
    /// std::thread::spawn(move || {
    ///     work.send("post this").unwrap();
    ///     waker.wake();
    /// });
    /// if let Event::Woken = worker.wait(Duration::from_secs(30))? {
    ///     assert_eq!(inbox.try_iter().count(), 1);
    /// }
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `DescriptorLimit`: the first call takes one descriptor.
    pub fn waker(&mut self) -> Result<Waker> {
        Alarm::waker(&mut self.alarm)
    }

    /// The CQ's channel, for an event loop of your own. See [`arm`](Self::arm).
    pub fn channel(&self) -> Option<&CompChannel> {
        self.engine.channel()
    }

    /// Flushes, and gets ready to sleep. If it returns true, the [channel](Self::channel) becomes
    /// readable when there may be an event. If it returns false there is one already, or a
    /// [stopped](Self::stop_qp) queue pair is still being flushed: poll.
    ///
    /// It takes the channel's old events, unless other CQs share the channel; then that is up to you.
    ///
    /// # Errors
    /// `InvalidState` if the CQ has no channel, and `DeviceGone` if the device has been removed.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<bool> {
        self.flush();
        self.await_failed_posts();
        Ok(self.arm_cq()? && !self.is_flushing())
    }

    /// Destroys the queue pairs whose posts the provider has failed, for a caller who has not asked to stop
    /// any, and so may have no timer. No event says that their time is up.
    pub(crate) fn await_failed_posts(&mut self) {
        if self.is_flushing() {
            closing::await_flushes(&mut self.engine, |engine, qp| !closing::is_closing(engine, qp));
        }
    }

    fn arm_cq(&mut self) -> Result<bool> {
        self.flush();
        if self.engine.has_events() {
            return Ok(false);
        }
        self.channel().map_or(Ok(()), CompChannel::discard_events)?;
        self.engine.arm().map(|()| !self.engine.has_events())
    }

    /// Whether it must be polled soon even if its channel stays silent, to destroy a stopped queue pair.
    pub(crate) fn is_flushing(&self) -> bool {
        !self.engine.handler().flushes.is_empty()
    }

    /// Says how to sleep until the next event, and arms the CQ if that takes it and `may_arm`.
    pub(crate) fn prepare_sleep(&mut self, may_arm: bool) -> Result<Sleep<'_>> {
        let is_usable = |channel: &CompChannel| !channel.is_shared() && channel.bell().is_ok();
        if !(may_arm && self.channel().is_some_and(is_usable)) {
            return Ok(Sleep::InNaps);
        }
        let armed = self.arm_cq()?;
        match self.channel().filter(|_| armed) {
            Some(channel) => Ok(Sleep::OnChannel(channel, channel.bell()?)),
            None => Ok(Sleep::No),
        }
    }

    /// [`Self::poll`], with the waker's turn.
    #[inline]
    pub(super) fn poll_or_wake(&mut self) -> Result<Option<Event>> {
        if self.alarm.as_mut().is_some_and(Alarm::take_in_turn) {
            return Ok(Some(Event::Woken));
        }
        let polled = self.poll()?;
        Ok(polled.or_else(|| self.alarm.as_mut().is_some_and(Alarm::take).then_some(Event::Woken)))
    }

    /// [`Self::prepare_sleep`] as descriptors, and whether the sleep must be in naps. `None` if there is
    /// an event.
    pub(super) fn watched(&mut self, may_arm: bool) -> Result<Option<(Watched, bool)>> {
        let alarm = fd::entry(self.alarm.as_ref().map(Alarm::fd));
        let (channel, bell) = match self.prepare_sleep(may_arm)? {
            Sleep::No => return Ok(None),
            Sleep::OnChannel(channel, bell) => (Some(channel.as_fd()), bell.map(Bell::rung)),
            Sleep::InNaps => (None, None),
        };
        let (watched, in_naps) = ([fd::entry(channel), fd::entry(bell), alarm], channel.is_none());
        Ok(Some((watched, in_naps || self.is_flushing())))
    }

    /// Reads what a sleep has found. [`Self::poll_or_wake`] must follow.
    pub(super) fn after_sleep(&self, [channel, _, alarm]: &Watched) -> Result<()> {
        self.alarm.iter().filter(|_| alarm.revents != 0).for_each(Alarm::silence);
        fd::require_open(channel)
    }
}

/// What a worker's sleep ends with: its channel, the channel's bell, and its waker.
pub(super) type Watched = [pollfd; 3];

/// How a worker can sleep until its next event.
pub(crate) enum Sleep<'a> {
    /// There is one already.
    No,
    /// Until the channel is readable, or its bell says that somebody else has taken an event.
    OnChannel(&'a CompChannel, Option<&'a Bell>),
    /// It has no channel, or one whose events may be other CQs', or no descriptors left for a bell.
    InNaps,
}
