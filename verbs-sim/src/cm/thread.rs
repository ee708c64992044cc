//! The thread that hears from peers and ends waits, as the kernel does while the program is busy.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use super::Manager;
use crate::interpose::manager;
use crate::nic::engine::{THREAD_NAME, block_signals, has_outlived_the_program};
use crate::sys::{Reply, errno_of, own};

/// The token of the alarm. Those of sockets are the numbers of their ids.
const ALARM: u32 = 0;
const LONGEST_NAP: Duration = Duration::from_secs(1);

/// What the thread sleeps on. It lasts as long as the process.
pub(super) struct Watcher {
    epoll: OwnedFd,
    alarm: File,
}

impl Watcher {
    pub fn start() -> io::Result<Self> {
        // SAFETY: both descriptors are new.
        let (epoll, alarm) = unsafe {
            let epoll = own(libc::epoll_create1(libc::EPOLL_CLOEXEC))?;
            (epoll, own(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK))?)
        };
        let (fd, watcher) = (epoll.as_raw_fd(), Self { epoll, alarm: alarm.into() });
        watcher.add(ALARM, watcher.alarm.as_raw_fd())?;
        std::thread::Builder::new().name(THREAD_NAME.into()).spawn(move || run(fd))?;
        Ok(watcher)
    }

    fn add(&self, token: u32, fd: RawFd) -> io::Result<()> {
        let events = (libc::EPOLLIN | libc::EPOLLET) as u32;
        let mut event = libc::epoll_event { events, u64: token.into() };
        // SAFETY: the pointer is to a local.
        let mut apply = |op| unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), op, fd, &mut event) };
        // A shared door stays registered under a closed descriptor, whose number may come back.
        if apply(libc::EPOLL_CTL_ADD) == 0 || apply(libc::EPOLL_CTL_MOD) == 0 {
            return Ok(());
        }
        Err(io::Error::last_os_error())
    }
}

fn run(epoll: RawFd) {
    block_signals();
    let (mut ready, mut nap) = ([libc::epoll_event { events: 0, u64: 0 }; 32], LONGEST_NAP);
    loop {
        let millis = nap.as_micros().div_ceil(1000) as i32;
        // SAFETY: the pointer and the count describe `ready`, and the descriptor is never closed.
        let count =
            unsafe { libc::epoll_wait(epoll, ready.as_mut_ptr(), ready.len() as i32, millis) };
        if count <= 0 && has_outlived_the_program() {
            return;
        }
        let mut manager = manager();
        for event in &ready[..count.max(0) as usize] {
            match (event.u64 as u32, &manager.watcher) {
                (ALARM, Some(watcher)) => drop((&watcher.alarm).read(&mut [0; 8])),
                (number, _) => manager.serve(number),
            }
        }
        nap = manager.expire_deadlines();
    }
}

impl Manager {
    /// Has the thread serve an id whenever something comes on the socket.
    pub(super) fn watch(&self, number: u32, socket: &impl AsRawFd) -> Reply {
        self.watcher.as_ref().ok_or(libc::EIO)?.add(number, socket.as_raw_fd()).map_err(errno_of)
    }

    /// Gives an id a deadline, in place of any that it had.
    pub(super) fn wait_for(&mut self, number: u32, span: Duration) {
        let deadline = Instant::now() + span;
        if let (Some(id), Some(watcher)) = (self.ids.get_mut(&number), &self.watcher) {
            id.deadline = Some(deadline);
            self.deadlines.insert((deadline, number));
            if span < LONGEST_NAP {
                let _ = (&watcher.alarm).write(&1_u64.to_ne_bytes());
            }
        }
    }

    /// Ends the waits that are over, and says how long the thread may sleep.
    fn expire_deadlines(&mut self) -> Duration {
        while let Some(&(deadline, number)) = self.deadlines.first() {
            if let Some(left) = deadline.checked_duration_since(Instant::now()) {
                return left.min(LONGEST_NAP);
            }
            self.deadlines.pop_first();
            if self.ids.get(&number).is_some_and(|id| id.deadline == Some(deadline)) {
                self.time_out(number);
            }
        }
        LONGEST_NAP
    }
}
