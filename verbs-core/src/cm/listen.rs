//! The passive side: listening, accepting and rejecting.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::failure::abandoned;
use super::id::{Channel, Id};
use super::target::{KEY, Target, agree, bring_up, offer};
use super::{CmOptions, Connection, sys};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::sys::{descriptors, fd};

/// Listens for connection requests. Its [`AsFd`] descriptor is readable when there may be one.
///
/// [The module's example](super) accepts with one.
#[doc(alias = "rdma_listen")]
#[derive(Debug)]
pub struct Listener(Id);

impl Listener {
    /// Listens on the address of an RDMA device's network interface, or with an unspecified address
    /// on all devices. Port 0 picks a free one.
    ///
    /// # Errors
    /// `Busy` if the port is taken, and `NoDevice` if no RDMA device has the address. `NoLibrary`
    /// without librdmacm, `NoKernelSupport` without `rdma_ucm`, and those of
    /// [`Device::list`](crate::Device::list).
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(address: SocketAddr) -> Result<Self> {
        Self::bind_with(address, &CmOptions::new())
    }

    /// As [`bind`](Self::bind), with options.
    ///
    /// # Errors
    /// `InvalidInput` for a backlog of 0, and those of [`bind`](Self::bind).
    pub fn bind_with(address: SocketAddr, options: &CmOptions) -> Result<Self> {
        let (backlog, mut id) = (options.checked_backlog()?, options.new_id()?);
        id.listen(address, backlog).map_err(|error| {
            let error = error.because(format_args!("listening on {address}"));
            match error.errno() {
                Some(libc::EADDRINUSE) => error.with_kind(ErrorKind::Busy),
                Some(libc::ENODEV | libc::EADDRNOTAVAIL) => {
                    let error = error.with_kind(ErrorKind::NoDevice);
                    descriptors::blame(error.because("no RDMA device has that address"))
                }
                _ => error,
            }
        })?;
        Ok(Self(id))
    }

    /// The address and port that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// Takes the next request, if one is waiting.
    ///
    /// # Errors
    /// `DescriptorLimit` if there is no file descriptor for the request, which goes on waiting.
    /// `DeviceGone` if the listener's device has been removed.
    #[doc(alias = "rdma_get_request")]
    pub fn poll_request(&mut self) -> Result<Option<Request>> {
        while self.0.channel().has_event(Duration::ZERO) {
            let home = match Channel::new() {
                Err(error) if error.kind() == ErrorKind::DescriptorLimit => return Err(error),
                home => home,
            };
            let Some(event) = self.0.poll_event_with(|| home)? else {
                // librdmacm drops a request, and says nothing, if it cannot open its device.
                let shortage = descriptors::shortage();
                return shortage
                    .map_or(Ok(None), |error| Err(error.with_verb("rdma_get_cm_event")));
            };
            if let Some(id) = event.request {
                return Ok(Some(Request {
                    id,
                    private_data: event.private_data,
                    reads: event.reads,
                }));
            }
            if event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL {
                return Err(Error::new(ErrorKind::DeviceGone, "the listener's device was removed"));
            }
        }
        Ok(None)
    }

    /// Sleeps until the next request.
    ///
    /// # Errors
    /// `TimedOut` after `timeout`, and those of [`poll_request`](Self::poll_request).
    pub fn wait_request(&mut self, timeout: Duration) -> Result<Request> {
        fd::wait_for(Arc::clone(self.0.channel()).as_fd(), timeout, || self.poll_request())
    }

    /// The next request. Cancelling the future loses none.
    ///
    /// **Needs the feature `tokio`.**
    ///
    /// # Errors
    /// Those of [`poll_request`](Self::poll_request).
    #[cfg(feature = "tokio")]
    pub async fn next_request(&mut self) -> Result<Request> {
        crate::reactor::wait_for(Arc::clone(self.0.channel()).as_fd(), || self.poll_request()).await
    }

    /// The `struct rdma_cm_id *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.0.raw().cast()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.channel().as_fd()
    }
}

/// A peer's request to connect. Dropping it unanswered rejects it.
#[derive(Debug)]
pub struct Request {
    id: Id,
    private_data: Vec<u8>,
    reads: (u8, u8),
}

impl Request {
    /// The device that it arrived on, where the queue pair must be.
    pub fn device_name(&self) -> &str {
        self.id.device_name()
    }

    /// The address that the peer connected to.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.peer_addr()
    }

    /// What the peer sent with it.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Connects `target`, whose receives should be posted, and answers the peer. It does not wait:
    /// the connection reports when the peer has confirmed. On iWARP, let the peer send first.
    ///
    /// # Errors
    /// `ConnectionAborted` if the peer has given up. Close the queue pair, and take the next request.
    #[doc(alias = "rdma_accept")]
    pub fn accept(self, mut target: impl Target, private_data: &[u8]) -> Result<Connection> {
        let Self { mut id, private_data: theirs, reads } = self;
        id.check_private_data(private_data, 196)?;
        let peer = id.peer_addr();
        let accepted = target.connect_with(KEY, |qp| {
            let mut offer = offer(&id, qp, private_data)?;
            offer.reads = agree(offer.reads, reads);
            bring_up(&mut id, qp, offer.reads)?;
            id.accept(&offer)
        });
        accepted.map_err(|error| abandoned(error, peer))?;
        Ok(Connection::accepted(id, theirs))
    }

    /// Refuses the request. The peer gets `private_data` with its error.
    ///
    /// ```
    /// # use verbs_doctest::*;
    /// # let Rig { nic, mut worker, .. } = rig("mlx5");
    /// # use rdma_verbs::cm::{Connector, Listener};
    /// # let timeout = Duration::from_secs(30);
    /// # let mut listener = Listener::bind((nic.ip_addresses(1)[0], 0).into())?;
    /// # let (connector, qp) = (Connector::resolve(listener.local_addr(), timeout)?, worker.create_qp(Rc::new())?);
    /// let connecting = connector.start((&mut worker, qp), b"version 1")?;
    /// listener.wait_request(timeout)?.reject(b"too old")?;
    ///
    /// let refusal = connecting.finish((&mut worker, qp), timeout).unwrap_err();
    /// assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    /// assert!(refusal.private_data().starts_with(b"too old"));
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    ///
    /// # Errors
    /// `ConnectionAborted` if the peer has given up already, and `MessageTooLong` for too much private
    /// data.
    #[doc(alias = "rdma_reject")]
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        self.id.check_private_data(private_data, 148)?;
        self.id.reject(private_data).map_err(|error| abandoned(error, self.id.peer_addr()))
    }

    /// The `struct rdma_cm_id *`, valid as long as `self` or its connection is.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.id.raw().cast()
    }
}
