//! The control connection: one JSON value a line, over TCP or, within a process, a socket pair.
//!
//! ```text
//! client  Hello  (Queues  Stream  Sent)...  Report
//! server  Hello  (Queues  Ready   Ready)...
//! ```

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::Operation;
use super::report::{End, Report};
use super::shape::Shape;
use super::station::Addresses;
use crate::tcp::explain;

/// Both ends must have the same. `Hello` keeps this field in every release.
const PROTOCOL: u32 = 1;

/// More than the addresses of the most queue pairs that the flags allow.
const LONGEST_LINE: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
pub enum Message {
    Hello {
        protocol: u32,
        operation: Operation,
        end: End,
    },
    /// New queues for one size. Latency is measured once both ends have sent this.
    Queues(Shape, Addresses),
    /// Latency is over, and bandwidth follows.
    Stream,
    /// Bandwidth is over after this many messages. The server checks its data.
    Sent(u64),
    Ready,
    Report(Report),
    /// Either end gives up, for this reason.
    Failed(String),
}

/// The other end has given up.
#[derive(Debug)]
pub struct Hangup(String);

impl fmt::Display for Hangup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the peer failed: {}", self.0.replace(char::is_control, " "))
    }
}

impl std::error::Error for Hangup {}

pub struct Control {
    socket: Socket,
    /// A thread reads, so that looking for a message is no system call.
    inbox: Receiver<Result<Message>>,
    timeout: Duration,
}

impl Control {
    pub fn new(socket: impl Into<OwnedFd>, timeout: Duration) -> Result<Self> {
        let socket = Socket::from(socket.into());
        socket.set_read_timeout(None)?;
        let (mut reader, (sender, inbox)) =
            (BufReader::new(socket.try_clone()?), mpsc::sync_channel(1));
        thread::spawn(move || while sender.send(read(&mut reader)).is_ok() {});
        Ok(Self { socket, inbox, timeout })
    }

    pub fn pair(timeout: Duration) -> Result<(Self, Self)> {
        let (near, far) = UnixStream::pair()?;
        Ok((Self::new(near, timeout)?, Self::new(far, timeout)?))
    }

    /// Runs one end, and tells the other why if that fails.
    pub fn talk<T>(self, end: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        end(&self).map_err(|error| {
            // A peer that gives up closes its queues, which can fail ours before its word arrives.
            match self.inbox.recv_timeout(Duration::from_millis(50)) {
                Ok(Err(cause)) if cause.is::<Hangup>() => cause,
                _ => {
                    let _ = self.send(&Message::Failed(format!("{error:#}")));
                    error
                }
            }
        })
    }

    /// Introduces this end, and returns the other.
    pub fn greet(&self, ours: Operation, end: End) -> Result<End> {
        self.send(&Message::Hello { protocol: PROTOCOL, operation: ours, end })?;
        let Message::Hello { protocol, operation, end } = self.receive()? else {
            return out_of_turn();
        };
        ensure!(protocol == PROTOCOL, "the two ends are different releases of `verbs`");
        ensure!(operation == ours, "one end measures {ours}, and the other {operation}");
        Ok(end)
    }

    pub fn send(&self, message: &Message) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        (&self.socket).write_all(line.as_bytes()).map_err(explain)
    }

    /// The next message, which is due.
    pub fn receive(&self) -> Result<Message> {
        self.receive_within(self.timeout)?.ok_or_else(|| explain(io::ErrorKind::TimedOut.into()))
    }

    /// The next message, if one comes in time.
    pub fn receive_within(&self, limit: Duration) -> Result<Option<Message>> {
        match self.inbox.recv_timeout(limit) {
            Err(RecvTimeoutError::Timeout) => Ok(None),
            message => message?.map(Some),
        }
    }

    /// Sends `message`, and waits for the server to be ready.
    pub fn ask(&self, message: &Message) -> Result<()> {
        self.send(message)?;
        if matches!(self.receive()?, Message::Ready) { Ok(()) } else { out_of_turn() }
    }

    /// Fails if the peer has gone or spoken, while it should do neither.
    pub fn expect_silence(&self) -> Result<()> {
        self.receive_within(Duration::ZERO)?.map_or(Ok(()), |_| out_of_turn())
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // This ends the thread too.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

pub fn out_of_turn<T>() -> Result<T> {
    Err(anyhow!("the peer spoke out of turn"))
}

fn read(reader: &mut BufReader<Socket>) -> Result<Message> {
    const STRANGER: &str = "the peer is not `verbs bench` of this release";
    // The first byte tells, so a program that never ends its line is not waited for.
    match reader.fill_buf().map_err(explain)?.first() {
        None => return Err(explain(io::ErrorKind::UnexpectedEof.into())),
        Some(first) => ensure!(b"{\"".contains(first), STRANGER),
    }
    let mut line = Vec::new();
    reader.take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(explain)?;
    match serde_json::from_slice(&line).context(STRANGER)? {
        Message::Failed(reason) => Err(Hangup(reason).into()),
        message => Ok(message),
    }
}
