//! The control connection: one JSON value a line, over TCP or, within a process, a socket pair.
//!
//! ```text
//! client  Hello  (Queues  Stream  Sent)...  Report
//! server  Hello  (Queues  Ready   Ready)...
//! ```
//!
//! The client also sends `Alive` at any time, if the server's `Hello` asks for that.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::report::{End, Report};
use super::shape::Shape;
use super::station::Addresses;
use super::{Operation, untrusted};
use crate::tcp::{Timed, explain};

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
        /// How often a server wants `Alive`. A peer may not know this field.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        heartbeat_ms: Option<u32>,
    },
    /// The client is running, though the server may see nothing of its work.
    Alive,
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
        write!(f, "the peer failed: {}", self.0)
    }
}

impl std::error::Error for Hangup {}

pub struct Control {
    /// Locked while a message is written.
    socket: Arc<Mutex<Socket>>,
    last_heartbeat: Arc<Mutex<Option<Instant>>>,
    /// A thread reads, so that looking for a message is no system call.
    inbox: Receiver<Result<Message>>,
    timeout: Duration,
}

impl Control {
    pub fn new(socket: impl Into<OwnedFd>, timeout: Duration) -> Result<Self> {
        let socket = Socket::from(socket.into());
        let (mut reader, (sender, inbox)) =
            (BufReader::new(socket.try_clone()?), mpsc::sync_channel(1));
        let last_heartbeat = Arc::new(Mutex::new(None));
        let heard = Arc::clone(&last_heartbeat);
        thread::Builder::new().spawn(move || {
            loop {
                match read(&mut reader) {
                    Ok(Message::Alive) => *lock(&heard) = Some(Instant::now()),
                    other => {
                        let Ok(()) = sender.send(other) else { return };
                    }
                }
            }
        })?;
        Ok(Self { socket: Arc::new(Mutex::new(socket)), last_heartbeat, inbox, timeout })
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

    /// Introduces a server, and asks for several heartbeats within its timeout.
    pub fn greet_client(&self, ours: Operation, end: End) -> Result<()> {
        let heartbeat_ms = (self.timeout / 4).as_millis().min(1000) as u32;
        self.greet(ours, end, Some(heartbeat_ms)).map(drop)
    }

    /// Introduces a client, starts the heartbeats that the server asks for, and returns the server.
    pub fn greet_server(&self, ours: Operation, end: End) -> Result<End> {
        let (server, heartbeat_ms) = self.greet(ours, end, None)?;
        if let Some(millis) = heartbeat_ms {
            let (socket, timeout) = (Arc::downgrade(&self.socket), self.timeout);
            let period = Duration::from_millis(millis.max(1).into());
            thread::Builder::new().spawn(move || beat(&socket, period, timeout))?;
        }
        Ok(server)
    }

    fn greet(
        &self,
        ours: Operation,
        end: End,
        heartbeat_ms: Option<u32>,
    ) -> Result<(End, Option<u32>)> {
        self.send(&Message::Hello { protocol: PROTOCOL, operation: ours, end, heartbeat_ms })?;
        let Message::Hello { protocol, operation, end, heartbeat_ms } = self.receive()? else {
            return out_of_turn();
        };
        ensure!(protocol == PROTOCOL, "the two ends are different releases of `verbs`");
        ensure!(operation == ours, "one end measures {ours}, and the other {operation}");
        Ok((end, heartbeat_ms))
    }

    pub fn send(&self, message: &Message) -> Result<()> {
        write(&self.socket, message, self.timeout)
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

    /// A client of the first release sends none.
    pub fn has_had_heartbeat(&self) -> bool {
        lock(&self.last_heartbeat).is_some()
    }

    /// Fails if the timeout has passed since both `seen` and the last heartbeat.
    pub fn expect_life_since(&self, seen: Instant) -> Result<()> {
        let latest = lock(&self.last_heartbeat).map_or(seen, |heartbeat| heartbeat.max(seen));
        let in_time = latest.elapsed() < self.timeout;
        ensure!(in_time, "the peer has been silent for {:?} (see --timeout)", self.timeout);
        Ok(())
    }

    /// Fails if the peer has gone or spoken, while it should do neither.
    pub fn expect_silence(&self) -> Result<()> {
        self.receive_within(Duration::ZERO)?.map_or(Ok(()), |_| out_of_turn())
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // This ends the threads too.
        let _ = lock(&self.socket).shutdown(Shutdown::Both);
    }
}

pub fn out_of_turn<T>() -> Result<T> {
    Err(anyhow!("the peer spoke out of turn"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sends `Alive` until the connection ends.
fn beat(socket: &Weak<Mutex<Socket>>, period: Duration, timeout: Duration) {
    while socket.upgrade().is_some_and(|socket| write(&socket, &Message::Alive, timeout).is_ok()) {
        thread::sleep(period);
    }
}

fn write(socket: &Mutex<Socket>, message: &Message, timeout: Duration) -> Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    Timed::new(&*lock(socket), timeout).write_all(line.as_bytes()).map_err(explain)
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
    ensure!(
        (line.len() as u64) < LONGEST_LINE,
        "the peer's message is longer than the limit of {} MiB",
        LONGEST_LINE >> 20
    );
    match serde_json::from_slice(&line) {
        Ok(Message::Failed(reason)) => Err(Hangup(untrusted::reason(&reason)).into()),
        Ok(message) => Ok(message),
        // The error quotes what the peer sent.
        Err(error) => Err(anyhow!("{STRANGER}: {}", untrusted::reason(&error.to_string()))),
    }
}
