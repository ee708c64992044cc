//! One sleep for several workers, their devices' events and a waker.

use std::os::fd::AsFd;
use std::time::Duration;

use super::wait::Watched;
use super::waker::{Alarm, Waker};
use super::{Event, Worker};
use crate::device::AsyncEvent;
use crate::error::{Error, Result};
use crate::sys::fd::{self, Deadline, Naps};

/// How many events of busy workers may pass before their devices are asked, which takes system calls.
const EVENTS_PER_DEVICE_CHECK: u32 = 64;

/// Lets one thread wait for several [`Worker`]s, the [`AsyncEvent`]s of their devices and a [`Waker`].
///
/// It owns no worker. Each [`wait`](Self::wait) borrows a slice of them, so you can post between waits,
/// and add or remove workers at will.
///
/// ```
/// # use verbs_doctest::*;
/// # let nics = plug("mlx5,mlx5");
/// use rdma_verbs::{AsyncEvent, WaitSet, Wakeup};
///
/// let mut workers = Vec::new();
/// for device in rdma_verbs::Device::list()? {
///     let ctx = device.open()?;
///     workers.push(Worker::new(&ctx.alloc_pd()?, ctx.create_cq(1024)?)?);
/// }
/// let mut set = WaitSet::new();
/// # nics[1].remove();
/// loop {
///     match set.wait(&mut workers, Duration::from_secs(30))? {
///         Wakeup::Event(index, event) => println!("worker {index}: {event:?}"),
///         Wakeup::Device(index, AsyncEvent::DeviceFatal) | Wakeup::Failed(index, _) => {
///             workers.remove(index);
/// #           break;
///         }
///         _ => {}
///     }
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct WaitSet {
    alarm: Option<Alarm>,
    leaves_device_events: bool,
    /// The worker that is polled first, so that a busy one cannot hide the others.
    next: usize,
    until_device_check: u32,
    /// What each worker watches, then each device, then the waker.
    entries: Vec<libc::pollfd>,
    /// Those that have a descriptor, once each and in the order of their numbers.
    distinct: Vec<libc::pollfd>,
}

/// What ends a wait of a [`WaitSet`]. A number is the worker's index in the slice.
#[derive(Debug)]
#[non_exhaustive]
pub enum Wakeup {
    /// What [`Worker::wait`] would have returned.
    Event(usize, Event),
    /// An event of the worker's device. Of workers that share a context, any one is named.
    Device(usize, AsyncEvent),
    /// The worker's CQ or its device's events cannot be read, as after a removal. The others go on, but
    /// no wait can sleep until this one is left out.
    Failed(usize, Error),
    /// The set's [waker](WaitSet::waker) was used.
    Woken,
}

impl WaitSet {
    /// A set that takes the devices' events too. It has no descriptor of its own until it has a waker.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves the devices' events to be read elsewhere.
    #[must_use]
    pub fn without_device_events(self) -> Self {
        Self { leaves_device_events: true, ..self }
    }

    /// What another thread ends a wait with. The wait then returns [`Wakeup::Woken`].
    ///
    /// # Errors
    /// `DescriptorLimit`: the first call takes one descriptor.
    pub fn waker(&mut self) -> Result<Waker> {
        Alarm::waker(&mut self.alarm)
    }

    /// Flushes all `workers`, and sleeps until something happens. They take turns, with each other and
    /// with the waker. The slice can hold workers, `&mut Worker`s, or your own type around a worker.
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, which leaves all requests as they are. A worker's own error is a
    /// [`Wakeup::Failed`] instead.
    pub fn wait(
        &mut self,
        workers: &mut [impl AsMut<Worker>],
        timeout: Duration,
    ) -> Result<Wakeup> {
        workers.iter_mut().for_each(|worker| worker.as_mut().flush());
        if let Some(wakeup) = self.poll(workers) {
            return Ok(wakeup);
        }
        let (deadline, mut naps) = (Deadline::after(timeout), Naps::default());
        loop {
            let slept = self.sleep(workers, &mut naps, deadline)?;
            match (self.poll(workers), slept) {
                // A removed device's last event comes before the failure, which the next wait finds again.
                (Some(wakeup), _) | (None, Slept::Failed(wakeup)) => return Ok(wakeup),
                (None, Slept::InTime) => {}
                (None, Slept::TimedOut) => return Err(fd::timed_out()),
            }
        }
    }

    fn poll(&mut self, workers: &mut [impl AsMut<Worker>]) -> Option<Wakeup> {
        if self.alarm.as_mut().is_some_and(Alarm::take_in_turn) {
            return Some(Wakeup::Woken);
        }
        let is_devices_turn = self.until_device_check == 0;
        self.until_device_check = self.until_device_check.saturating_sub(1);
        let found = is_devices_turn.then(|| self.poll_devices(workers)).flatten();
        found
            .or_else(|| self.poll_workers(workers))
            .or_else(|| (!is_devices_turn).then(|| self.poll_devices(workers)).flatten())
            .or_else(|| self.alarm.as_mut().is_some_and(Alarm::take).then_some(Wakeup::Woken))
    }

    fn poll_workers(&mut self, workers: &mut [impl AsMut<Worker>]) -> Option<Wakeup> {
        let first = self.next.min(workers.len());
        (first..workers.len()).chain(0..first).find_map(|index| {
            let polled = workers[index].as_mut().poll_or_wake().transpose()?;
            self.next = index + 1;
            Some(polled.map_or_else(|it| Wakeup::Failed(index, it), |it| Wakeup::Event(index, it)))
        })
    }

    /// An event of any device comes before the failure of one.
    fn poll_devices(&mut self, workers: &mut [impl AsMut<Worker>]) -> Option<Wakeup> {
        self.until_device_check = EVENTS_PER_DEVICE_CHECK;
        let mut failure = None;
        for (index, worker) in workers.iter_mut().enumerate().filter(|_| !self.leaves_device_events)
        {
            match worker.as_mut().context().poll_event() {
                Ok(None) => {}
                Ok(Some(event)) => {
                    // One more worker's event, and then the rest of a burst.
                    self.until_device_check = 1;
                    return Some(Wakeup::Device(index, event));
                }
                Err(error) => failure = failure.or(Some(Wakeup::Failed(index, error))),
            }
        }
        failure
    }

    fn sleep(
        &mut self,
        workers: &mut [impl AsMut<Worker>],
        naps: &mut Naps,
        deadline: Deadline,
    ) -> Result<Slept> {
        let (may_arm, mut in_naps) = (!deadline.remaining().is_zero(), false);
        self.entries.clear();
        for (index, worker) in workers.iter_mut().enumerate() {
            match worker.as_mut().watched(may_arm) {
                Ok(Some((watched, needs_naps))) => {
                    in_naps |= needs_naps;
                    self.entries.extend(watched);
                }
                Ok(None) => return Ok(Slept::InTime),
                Err(error) => return Ok(Slept::Failed(Wakeup::Failed(index, error))),
            }
        }
        for worker in workers.iter_mut().filter(|_| !self.leaves_device_events) {
            self.entries.push(fd::entry(Some(worker.as_mut().context().as_fd())));
        }
        self.entries.push(fd::entry(self.alarm.as_ref().map(Alarm::fd)));

        let in_time = self.sleep_on_entries(in_naps.then_some(naps), deadline)?;
        let is_rung = self.entries.last().is_some_and(|alarm| alarm.revents != 0);
        self.alarm.iter().filter(|_| is_rung).for_each(Alarm::silence);
        let found: &[Watched] = self.entries.as_chunks().0;
        for (index, (worker, watched)) in workers.iter_mut().zip(found).enumerate() {
            if let Err(error) = worker.as_mut().after_sleep(watched) {
                return Ok(Slept::Failed(Wakeup::Failed(index, error)));
            }
        }
        Ok(if in_time { Slept::InTime } else { Slept::TimedOut })
    }

    /// The kernel refuses more entries than the process may have descriptors, unused and repeated ones too.
    fn sleep_on_entries(&mut self, naps: Option<&mut Naps>, deadline: Deadline) -> Result<bool> {
        let Self { entries, distinct, .. } = self;
        distinct.clear();
        distinct.extend(entries.iter().filter(|entry| entry.fd >= 0));
        distinct.sort_unstable_by_key(|entry| entry.fd);
        distinct.dedup_by_key(|entry| entry.fd);
        let in_time = fd::sleep_on(distinct, naps, deadline)?;
        for entry in entries {
            let at = distinct.binary_search_by_key(&entry.fd, |it| it.fd);
            entry.revents = at.map_or(0, |at| distinct[at].revents);
        }
        Ok(in_time)
    }
}

enum Slept {
    InTime,
    TimedOut,
    Failed(Wakeup),
}

impl AsMut<Self> for Worker {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}
