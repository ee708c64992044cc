//! Event channels: the opens of the device file, and the events that wait on them.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::os::unix::net::UnixStream;

use super::thread::Watcher;
use super::{Manager, Stage};
use crate::abi::cm::*;
use crate::sys::{Reply, errno_of};

/// The library's descriptor is one end of a socket pair, and holds a byte while events wait.
pub(super) struct Channel {
    our_end: UnixStream,
    is_readable: bool,
    /// Each with the id that it counts against. For a request that is the listener.
    events: VecDeque<(u32, rdma_ucm_event_resp)>,
}

impl Channel {
    /// Changes the events, and makes the library's descriptor show whether any wait.
    fn change<T>(
        &mut self,
        fd: RawFd,
        change: impl FnOnce(&mut VecDeque<(u32, rdma_ucm_event_resp)>) -> T,
    ) -> T {
        let outcome = change(&mut self.events);
        let (mut byte, flags) = (0_u8, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        let was_readable = std::mem::replace(&mut self.is_readable, !self.events.is_empty());
        // SAFETY: the buffer is a local of one byte.
        unsafe {
            match (was_readable, self.is_readable) {
                (false, true) => {
                    libc::send(self.our_end.as_raw_fd(), (&raw const byte).cast(), 1, flags)
                }
                (true, false) => libc::recv(fd, (&raw mut byte).cast(), 1, flags),
                _ => 0,
            }
        };
        outcome
    }
}

impl Manager {
    pub fn has_channel(&self, fd: RawFd) -> bool {
        self.channels.contains_key(&fd)
    }

    pub fn open_channel(&mut self) -> Reply<RawFd> {
        if self.watcher.is_none() {
            self.watcher = Some(Watcher::start().map_err(errno_of)?);
        }
        let (our_end, theirs) = UnixStream::pair().map_err(errno_of)?;
        let fd = theirs.into_raw_fd();
        self.channels.insert(fd, Channel { our_end, is_readable: false, events: VecDeque::new() });
        Ok(fd)
    }

    /// Destroys the channel's ids, as the kernel does. Any other descriptor is left alone.
    pub fn close_channel(&mut self, fd: RawFd) {
        if self.channels.remove(&fd).is_some() {
            let numbers = self.ids.iter().filter(|(_, id)| id.channel == fd).map(|(&n, _)| n);
            numbers.collect::<Vec<_>>().into_iter().for_each(|number| self.destroy(number));
        }
    }

    pub(super) fn report(&mut self, number: u32, event: u32, status: i32) {
        self.queue(number, rdma_ucm_event_resp { id: number, event, status, ..Default::default() });
    }

    /// Queues an event for its owner, unless the library cannot name that id yet.
    pub(super) fn queue(&mut self, owner: u32, event: rdma_ucm_event_resp) {
        if let Some(id) = self.ids.get(&owner).filter(|id| id.uid != 0)
            && let Some(channel) = self.channels.get_mut(&id.channel)
        {
            let event = rdma_ucm_event_resp { uid: id.uid, ..event };
            channel.change(id.channel, |events| events.push_back((owner, event)));
        }
    }

    pub(super) fn next_event(&self, fd: RawFd) -> Option<(u32, rdma_ucm_event_resp)> {
        self.channels.get(&fd)?.events.front().copied()
    }

    /// The library has been given the channel's next event.
    pub(super) fn pop_event(&mut self, fd: RawFd) {
        let popped = self.channels.get_mut(&fd).and_then(|c| c.change(fd, VecDeque::pop_front));
        if let Some(id) = popped.and_then(|(owner, _)| self.ids.get_mut(&owner)) {
            id.events_reported += 1;
        }
    }

    /// Takes back the unread events of an id.
    pub(super) fn withdraw_events(&mut self, fd: RawFd, owner: u32) -> Vec<rdma_ucm_event_resp> {
        self.withdraw(fd, |theirs, _| theirs == owner)
    }

    fn withdraw(
        &mut self,
        fd: RawFd,
        chosen: impl Fn(u32, &rdma_ucm_event_resp) -> bool,
    ) -> Vec<rdma_ucm_event_resp> {
        let Some(channel) = self.channels.get_mut(&fd) else { return Vec::new() };
        channel.change(fd, |events| {
            let taken: VecDeque<_>;
            (taken, *events) = events.drain(..).partition(|(owner, event)| chosen(*owner, event));
            taken.into_iter().map(|(_, event)| event).collect()
        })
    }

    /// Destroys the unread requests that came through a device that has been removed.
    pub(super) fn drop_requests_of_removed_ids(&mut self) {
        let removed = self.ids.iter().filter(|(_, id)| id.stage == Stage::Removed && id.uid == 0);
        for (number, fd) in removed.map(|(&n, id)| (n, id.channel)).collect::<Vec<_>>() {
            if !self.withdraw(fd, |_, event| event.id == number).is_empty() {
                self.destroy(number);
            }
        }
    }

    /// Moves an id to another channel, with its unread events.
    pub(super) fn migrate(&mut self, number: u32, to: RawFd) -> Reply {
        let from = std::mem::replace(&mut self.id(number)?.channel, to);
        for event in self.withdraw_events(from, number) {
            self.id(event.id)?.channel = to;
            self.queue(number, event);
        }
        Ok(())
    }
}
