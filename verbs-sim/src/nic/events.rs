//! What the device tells the program: completions, completion events and asynchronous events.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;

use super::Core;
use super::qp::State;
use crate::abi::Plain;
use crate::abi::verbs::ib_uverbs_async_event_desc;
use crate::devices::CqRing;
use crate::transport::Completion;

pub(crate) use crate::abi::verbs::{
    IBV_EVENT_COMM_EST as COMMUNICATION_ESTABLISHED, IBV_EVENT_CQ_ERR as CQ_ERROR,
    IBV_EVENT_DEVICE_FATAL as DEVICE_FATAL, IBV_EVENT_GID_CHANGE as GID_CHANGE,
    IBV_EVENT_LID_CHANGE as LID_CHANGE, IBV_EVENT_PKEY_CHANGE as PKEY_CHANGE,
    IBV_EVENT_PORT_ACTIVE as PORT_ACTIVE, IBV_EVENT_PORT_ERR as PORT_ERROR,
    IBV_EVENT_QP_ACCESS_ERR as QP_ACCESS_ERROR, IBV_EVENT_QP_FATAL as QP_FATAL,
    IBV_EVENT_QP_LAST_WQE_REACHED as LAST_WQE_REACHED, IBV_EVENT_QP_REQ_ERR as QP_REQUEST_ERROR,
    IBV_EVENT_SQ_DRAINED as SQ_DRAINED, IBV_EVENT_SRQ_LIMIT_REACHED as SRQ_LIMIT_REACHED,
};

/// A pipe of fixed-size events, each starting with the name of its object. A completion event is
/// no more than that.
pub(crate) struct EventPipe {
    /// The program's end, by number.
    pub fd: RawFd,
    size: usize,
    writer: File,
    /// A second reader, to take events back. It does not share the program's blocking mode.
    reader: File,
    /// What the pipe had no room for.
    backlog: VecDeque<ib_uverbs_async_event_desc>,
}

impl EventPipe {
    pub fn new(size: usize) -> io::Result<(Self, OwnedFd)> {
        let (theirs, _writer) = io::pipe()?;
        let fd = theirs.as_raw_fd();
        let reopen = |write: bool| {
            let mut options = OpenOptions::new();
            options.read(!write).write(write).custom_flags(libc::O_NONBLOCK);
            options.open(format!("/proc/thread-self/fd/{fd}"))
        };
        let pipe = Self {
            fd,
            size,
            writer: reopen(true)?,
            reader: reopen(false)?,
            backlog: VecDeque::new(),
        };
        Ok((pipe, theirs.into()))
    }

    /// Sends an event, and says whether any are left waiting.
    fn send(&mut self, object: u64, kind: u32) -> bool {
        self.backlog.push_back(ib_uverbs_async_event_desc {
            element: object,
            event_type: kind,
            _reserved: 0,
        });
        self.flush()
    }

    fn flush(&mut self) -> bool {
        while self
            .backlog
            .front()
            .is_some_and(|event| self.writer.write(&event.bytes()[..self.size]).is_ok())
        {
            self.backlog.pop_front();
        }
        !self.backlog.is_empty()
    }

    /// Takes back an object's unread events, and counts them.
    pub fn withdraw(&mut self, object: u64) -> u32 {
        let mut unread = Vec::new();
        // This ends in `WouldBlock`, having kept what it read.
        let _ = self.reader.read_to_end(&mut unread);
        for event in unread.chunks(self.size).rev() {
            self.backlog.push_front(Plain::read(event));
        }
        let before = self.backlog.len();
        self.backlog.retain(|event| event.element != object);
        let withdrawn = before - self.backlog.len();
        self.flush();
        withdrawn as u32
    }
}

pub(crate) struct Cq {
    pub ring: Box<dyn CqRing>,
    pub channel: Option<u32>,
    pub user_handle: u64,
    pub events: u32,
    pub overrun: bool,
}

/// Something to tell the program, in order, about the object with the handle.
pub(crate) enum Report {
    Completion(u32, Completion),
    Event(u32, u32),
}

impl Core {
    /// Raises an asynchronous event on an object, after the completions so far.
    pub fn raise(&mut self, handle: u32, event: u32) {
        self.reports.push_back(Report::Event(handle, event));
    }

    /// Queues a report, for when the device's [late flush](crate::Builder::late_flush) has passed that
    /// many times.
    pub fn report_late(&mut self, report: Report, delays: u32) {
        if delays == 0 || self.faults.late_flush.is_zero() {
            return self.reports.push_back(report);
        }
        let due = self.now() + u64::from(delays) * self.span_of(self.faults.late_flush);
        let place = self.late.partition_point(|(earlier, _)| *earlier <= due);
        self.late.insert(place, (due, report));
    }

    /// Lets the late reports that are due join the others.
    pub fn release_late_reports(&mut self) {
        let due = self.late.partition_point(|(due, _)| *due <= self.now());
        self.reports.extend(self.late.drain(..due).map(|(_, report)| report));
    }

    /// Raises an event of the device, or of a port, in every context.
    pub fn broadcast(&mut self, event: u32, port: u8) {
        for events in self.contexts.values_mut().filter_map(|context| context.events.as_mut()) {
            self.event_backlog |= events.send(port.into(), event);
        }
    }

    /// Sends the CQ's completion event, if it owes one.
    pub fn notify(&mut self, handle: u32) {
        let Some(cq) = self.cqs.get_mut(&handle) else { return };
        if let Some(channel) = cq.channel.and_then(|channel| self.channels.get_mut(&channel))
            && cq.ring.take_event()
        {
            cq.events += 1;
            self.event_backlog |= channel.send(cq.user_handle, 0);
        }
    }

    /// Writes the waiting completions and events.
    pub fn publish(&mut self) {
        if self.event_backlog {
            let pipes = self.contexts.values_mut().filter_map(|context| context.events.as_mut());
            self.event_backlog = pipes
                .chain(self.channels.values_mut())
                .fold(false, |left, pipe| pipe.flush() | left);
        }
        while !self.faults.hold_completions
            && let Some(report) = self.reports.pop_front()
        {
            match report {
                Report::Completion(cq, completion) => self.write_completion(cq, &completion),
                Report::Event(handle, event) => self.write_event(handle, event),
            }
        }
    }

    /// An object that the library did not name, as with those of DEVX, has no events.
    fn write_event(&mut self, handle: u32, event: u32) {
        if let Some(object) = self.objects.find(handle).filter(|object| object.user_handle != 0)
            && let Some(events) =
                self.contexts.get_mut(&object.context).and_then(|c| c.events.as_mut())
        {
            object.async_events += 1;
            self.event_backlog |= events.send(object.user_handle, event);
        }
    }

    /// A CQ that has overrun takes nothing more, and each QP that completes to it fails.
    fn write_completion(&mut self, handle: u32, completion: &Completion) {
        let Some(cq) = self.cqs.get_mut(&handle) else { return };
        if !cq.overrun {
            if cq.ring.push(completion, self.clock).is_ok() {
                if cq.channel.is_some() {
                    self.notify(handle);
                }
                return;
            }
            cq.overrun = true;
            self.write_event(handle, CQ_ERROR);
        }
        self.with_qp(completion.qp, |core, qp| {
            if qp.attr.state != State::Error {
                core.raise(qp.handle, QP_FATAL);
                core.fail(qp);
            }
        });
    }
}
