//! The active side: resolving an address and connecting to it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::failure::abandoned;
use super::id::{Channel, Event, Id};
use super::target::{KEY, Target, agree, bring_up, offer};
use super::{CmOptions, ConnectError, Connection, sys};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::ObjectId;
use crate::sys::{descriptors, fd};

/// A peer whose address is resolved to a local device and a path, ready to be connected to.
///
/// [The module's example](super) connects with one.
#[derive(Debug)]
pub struct Connector {
    id: Id,
    local: Option<SocketAddr>,
    peer: SocketAddr,
}

/// How long the kernel is to wait for a neighbour, before it is asked again. It misses an answer that
/// comes at once, as over a veth, and finds that only when its wait ends.
fn neighbour_wait(timeout: Duration) -> Duration {
    (timeout / 2).min(Duration::from_millis(250))
}

impl Connector {
    /// Finds the device and the path that reach `peer`.
    ///
    /// # Errors
    /// `Unreachable` if no RDMA device has a route or a path to it, and `TimedOut` if nothing answers
    /// for that address. `NoLibrary` without librdmacm, `NoKernelSupport` without `rdma_ucm`, and those
    /// of [`Device::list`](crate::Device::list).
    #[doc(alias = "rdma_resolve_addr", alias = "rdma_resolve_route")]
    pub fn resolve(peer: SocketAddr, timeout: Duration) -> Result<Self> {
        Self::resolve_with(None, peer, &CmOptions::new(), timeout)
    }

    /// As [`resolve`](Self::resolve), from the device that has the address `local`.
    ///
    /// # Errors
    /// `InvalidInput` if the two addresses are of different IP versions, and those of
    /// [`resolve`](Self::resolve).
    pub fn resolve_from(local: IpAddr, peer: SocketAddr, timeout: Duration) -> Result<Self> {
        Self::resolve_with(Some((local, 0).into()), peer, &CmOptions::new(), timeout)
    }

    /// As [`resolve`](Self::resolve), with options, and from `local` if that is given. Its port 0
    /// picks a free one.
    ///
    /// # Errors
    /// `Busy` if the local port is taken, and those of [`resolve_from`](Self::resolve_from).
    pub fn resolve_with(
        local: Option<SocketAddr>,
        peer: SocketAddr,
        options: &CmOptions,
        timeout: Duration,
    ) -> Result<Self> {
        Self::begin(local, peer, options, timeout)?.block_on(timeout)
    }

    /// As [`resolve`](Self::resolve), or with `local` as [`resolve_from`](Self::resolve_from).
    ///
    /// **Needs the feature `tokio`.**
    ///
    /// # Errors
    /// Those of [`resolve_from`](Self::resolve_from).
    #[cfg(feature = "tokio")]
    pub async fn resolve_async(
        local: Option<IpAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<Self> {
        let local = local.map(|ip| (ip, 0).into());
        Self::resolve_with_async(local, peer, &CmOptions::new(), timeout).await
    }

    /// As [`resolve_with`](Self::resolve_with).
    ///
    /// **Needs the feature `tokio`.**
    ///
    /// # Errors
    /// Those of [`resolve_with`](Self::resolve_with).
    #[cfg(feature = "tokio")]
    pub async fn resolve_with_async(
        local: Option<SocketAddr>,
        peer: SocketAddr,
        options: &CmOptions,
        timeout: Duration,
    ) -> Result<Self> {
        let mut this = Self::begin(local, peer, options, timeout)?;
        let channel = Arc::clone(this.id.channel());
        let resolved = crate::reactor::wait_for(channel.as_fd(), || this.advance(timeout));
        let resolved = tokio::time::timeout(timeout, resolved).await;
        resolved.unwrap_or_else(|_| Err(fd::timed_out())).map_err(|e| unresolved(e, peer))?;
        Ok(this)
    }

    fn begin(
        local: Option<SocketAddr>,
        peer: SocketAddr,
        options: &CmOptions,
        timeout: Duration,
    ) -> Result<Self> {
        if let Some(local) = local.filter(|local| local.is_ipv4() != peer.is_ipv4()) {
            let cause = format!("cannot reach {peer} from {local}: IPv4 and IPv6 do not mix");
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        let mut id = options.new_id()?;
        id.resolve_addr(local, peer, neighbour_wait(timeout)).map_err(|error| {
            let from = local.map(|local| format!(" from {local}")).unwrap_or_default();
            let error = error.because(format_args!("resolving {peer}{from}"));
            match error.errno() {
                Some(libc::EADDRINUSE) => error.with_kind(ErrorKind::Busy),
                Some(libc::ENODEV | libc::EADDRNOTAVAIL) => {
                    let error = error.with_kind(ErrorKind::Unreachable);
                    descriptors::blame(error.because("no RDMA device reaches it"))
                }
                _ => error,
            }
        })?;
        Ok(Self { id, local, peer })
    }

    fn block_on(mut self, timeout: Duration) -> Result<Self> {
        fd::wait_for(Arc::clone(self.id.channel()).as_fd(), timeout, || self.advance(timeout))
            .map_err(|error| unresolved(error, self.peer))?;
        Ok(self)
    }

    /// Acts on the events so far. `Some` once the route is resolved.
    fn advance(&mut self, timeout: Duration) -> Result<Option<()>> {
        while let Some(event) = self.id.poll_event()? {
            match event.kind {
                sys::RDMA_CM_EVENT_ADDR_RESOLVED => self.id.resolve_route(timeout)?,
                sys::RDMA_CM_EVENT_ADDR_ERROR if event.status == -libc::ETIMEDOUT => {
                    self.id.resolve_addr(self.local, self.peer, neighbour_wait(timeout))?
                }
                sys::RDMA_CM_EVENT_ROUTE_RESOLVED => return Ok(Some(())),
                _ => return Err(event.failure(self.peer).into()),
            }
        }
        Ok(None)
    }

    /// The device that reaches the peer, where the queue pair must be.
    pub fn device_name(&self) -> &str {
        self.id.device_name()
    }

    /// The address that the connection will come from.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.local_addr()
    }

    /// Connects `target`, whose receives should be posted, and waits for the peer to accept. After
    /// a failure, close the queue pair and start again with a new one.
    ///
    /// After a timeout on iWARP, the kernel holds the queue pair until its own attempt ends, so
    /// closing it can block: for up to 10 seconds on siw.
    ///
    /// # Errors
    /// Those of [`start`](Self::start) and [`Connecting::finish`].
    #[doc(alias = "rdma_connect")]
    pub fn connect(
        self,
        mut target: impl Target,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connection, ConnectError> {
        self.request(&target, private_data)?.complete(&mut target, timeout)
    }

    /// Sends the request of [`connect`](Self::connect) and returns, so that the worker can go on
    /// serving others until the answer comes. On siw it blocks for the TCP handshake.
    ///
    /// # Errors
    /// `MessageTooLong` for too much private data. `WrongDomain` if the queue pair is on another device,
    /// `InvalidInput` if it is not RC, `InvalidState` if it is not new, and `UnknownId` if it is not
    /// that worker's.
    pub fn start(self, target: impl Target, private_data: &[u8]) -> Result<Connecting> {
        self.request(&target, private_data)
    }

    fn request(self, target: &impl Target, private_data: &[u8]) -> Result<Connecting> {
        let Self { mut id, peer, .. } = self;
        id.check_private_data(private_data, 56)?;
        let qp = target.qp(KEY)?;
        let offer = offer(&id, qp, private_data)?;
        // On iWARP the kernel connects the queue pair, by the id's options.
        if let Some(class) = qp.spec().0.traffic_class.filter(|_| id.is_iwarp()) {
            id.set_option(sys::RDMA_OPTION_ID_TOS, class)?;
        }
        id.connect(&offer).map_err(|error| error.because(format_args!("connecting to {peer}")))?;
        let channel = Arc::clone(id.channel());
        Ok(Connecting { id: Some(id), channel, peer, qp: qp.id(), answer: None })
    }

    /// The `struct rdma_cm_id *`, valid as long as `self` or its connection is.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.id.raw().cast()
    }
}

/// Says what a wait that timed out was for.
fn late(error: Error, peer: SocketAddr, what: &str) -> Error {
    match (error.kind(), error.verb()) {
        (ErrorKind::TimedOut, None) => {
            Error::new(ErrorKind::TimedOut, format!("{peer} did not {what} in time"))
        }
        _ => error,
    }
}

fn unresolved(error: Error, peer: SocketAddr) -> Error {
    let remedy = "check that it, or a router to it, answers ARP or neighbour discovery";
    match late(error, peer, "resolve") {
        error if error.kind() == ErrorKind::TimedOut => error.with_remedy(remedy),
        error => error,
    }
}

/// A request that awaits its answer. Its [`AsFd`] descriptor is readable when that may have come.
/// Dropping it gives up.
pub struct Connecting {
    /// `None` only once it has become a connection.
    id: Option<Id>,
    channel: Arc<Channel>,
    peer: SocketAddr,
    qp: ObjectId,
    answer: Option<Event>,
}

impl Connecting {
    /// Whether the answer has come, so that [`finish`](Self::finish) will not wait.
    ///
    /// # Errors
    /// The kind of the errno, if the event channel cannot be read. A rejection is an answer, and no
    /// error.
    pub fn is_answered(&mut self) -> Result<bool> {
        if let (Some(id), None) = (&mut self.id, &self.answer) {
            self.answer = id.poll_event()?;
        }
        Ok(self.answer.is_some())
    }

    /// Waits until [`is_answered`](Self::is_answered). Cancelling the future loses nothing.
    ///
    /// **Needs the feature `tokio`.**
    ///
    /// # Errors
    /// Those of [`is_answered`](Self::is_answered).
    #[cfg(feature = "tokio")]
    pub async fn answered(&mut self) -> Result<()> {
        let channel = Arc::clone(&self.channel);
        crate::reactor::wait_for(channel.as_fd(), || Ok(self.is_answered()?.then_some(()))).await
    }

    /// Waits up to `timeout` for the answer, and connects `target`, which is the queue pair that
    /// [`Connector::start`] was given.
    ///
    /// # Errors
    /// `ConnectionRefused` if nothing listens or the peer rejects; the error has
    /// [its reason](ConnectError::reject_reason). `TimedOut` without an answer, and `ConnectionAborted`
    /// if the peer gives up after accepting. `InvalidInput` for another queue pair.
    #[doc(alias = "rdma_establish")]
    pub fn finish(
        self,
        mut target: impl Target,
        timeout: Duration,
    ) -> Result<Connection, ConnectError> {
        self.complete(&mut target, timeout)
    }

    fn complete(
        mut self,
        target: &mut impl Target,
        timeout: Duration,
    ) -> Result<Connection, ConnectError> {
        if target.qp(KEY)?.id() != self.qp {
            let cause = "this is not the QP that the request was started with";
            return Err(Error::new(ErrorKind::InvalidInput, cause).into());
        }
        let (channel, peer) = (Arc::clone(&self.channel), self.peer);
        let (mut id, answer) = fd::wait_for(channel.as_fd(), timeout, || {
            Ok(self.is_answered()?.then(|| self.id.take().zip(self.answer.take())).flatten())
        })
        .map_err(|error| late(error, peer, "answer"))?;
        match answer.kind {
            sys::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                let confirmed = target.connect_with(KEY, |qp| {
                    bring_up(&mut id, qp, agree(qp.max_reads(), answer.reads))?;
                    id.establish()
                });
                confirmed.map_err(|error| match abandoned(error, peer) {
                    error if error.kind() == ErrorKind::ConnectionAborted => {
                        last_word(&mut id, error)
                    }
                    error => error.into(),
                })?;
            }
            // On iWARP the kernel has taken the queue pair to RTS.
            sys::RDMA_CM_EVENT_ESTABLISHED => target.connect_with(KEY, |_| Ok(()))?,
            _ => return Err(answer.failure(peer)),
        }
        Ok(Connection::connected(id, answer.private_data))
    }
}

/// The rejection by which a server has taken back its acceptance, or without one `error`.
fn last_word(id: &mut Id, error: Error) -> ConnectError {
    match id.poll_event() {
        Ok(Some(event)) => event.failure(id.peer_addr()),
        _ => error.into(),
    }
}

impl AsFd for Connecting {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        // The kernel does not let go of an iWARP id until its attempt ends, which against a silent
        // peer takes the driver's own timeout. If no thread can be had, the wait happens here.
        if let Some(id) = self.id.take().filter(|id| id.is_iwarp() && self.answer.is_none()) {
            let _ =
                std::thread::Builder::new().name("rdma_cm close".into()).spawn(move || drop(id));
        }
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").field("peer", &self.peer).finish_non_exhaustive()
    }
}
