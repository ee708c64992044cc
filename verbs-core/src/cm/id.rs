//! An `rdma_cm_id` with an event channel of its own: all the calls into librdmacm.

use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use super::CmOptions;
use super::address::Address;
use super::sys::{self, Functions};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::handle::Handle;
use crate::qp::{QpAttr, QpState};
use crate::sys::{self as verbs, call, descriptors, fd};

/// Calls a function of the library that returns 0 on success.
macro_rules! cm {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        $library.$function.get().and_then(|function| {
            call::status(stringify!($function), || function($($argument),*))
        })
    };
}

pub(super) struct Channel {
    raw: NonNull<sys::rdma_event_channel>,
    library: &'static Functions,
}

// SAFETY: the struct holds only a descriptor, which never changes.
unsafe impl Send for Channel {}
// SAFETY: as for `Send`.
unsafe impl Sync for Channel {}

impl Channel {
    pub(super) fn new() -> Result<Arc<Self>> {
        let library = sys::functions()?;
        let create = library.rdma_create_event_channel.get()?;
        // librdmacm's first call lists the devices.
        crate::Library::system()?.prepare_listing()?;
        // SAFETY: the function has no preconditions.
        let raw = call::pointer("rdma_create_event_channel", || unsafe { create() });
        let raw = raw.map_err(descriptors::blame).map_err(unopened)?;
        crate::Library::system()?.note_listing();
        let channel = Self { raw, library };
        fd::set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    /// Whether an event is waiting, or comes within `timeout`. It leaves the event where it is.
    pub(super) fn has_event(&self, timeout: Duration) -> bool {
        let fd = self.as_fd().as_raw_fd();
        let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let timeout = timeout.as_millis().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the pointer is to one live local, and the count is 1.
        unsafe { libc::poll(&mut entry, 1, timeout) == 1 }
    }
}

/// Why there is no event channel.
fn unopened(error: Error) -> Error {
    if error.kind() == ErrorKind::DescriptorLimit {
        return error;
    }
    match (crate::Device::list(), error.kind()) {
        (Err(no_device), _) => no_device,
        (_, ErrorKind::PermissionDenied | ErrorKind::OutOfMemory) => error,
        _ => error
            .with_kind(ErrorKind::NoKernelSupport)
            .because("/dev/infiniband/rdma_cm cannot be opened")
            .with_remedy("run `modprobe rdma_ucm`"),
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns its descriptor until it is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if let Ok(destroy) = self.library.rdma_destroy_event_channel.get() {
            // SAFETY: the channel is live, and its id, which held it, is destroyed.
            unsafe { destroy(self.raw.as_ptr()) }
        }
    }
}

/// An event, copied out and acknowledged.
pub(super) struct Event {
    pub(super) kind: sys::rdma_cm_event_type,
    /// A negated errno, or for a rejection on InfiniBand its reason.
    pub(super) status: i32,
    pub(super) private_data: Vec<u8>,
    /// How many reads this side may serve, and have under way.
    pub(super) reads: (u8, u8),
    /// The new id of a connection request.
    pub(super) request: Option<Id>,
}

/// What one side offers the other.
pub(super) struct Offer<'a> {
    pub(super) qp_num: u32,
    pub(super) srq: bool,
    pub(super) reads: (u8, u8),
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
    pub(super) private_data: &'a [u8],
}

impl Offer<'_> {
    fn to_c(&self) -> sys::rdma_conn_param {
        sys::rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: self.private_data.len().min(u8::MAX.into()) as u8,
            responder_resources: self.reads.0,
            initiator_depth: self.reads.1,
            flow_control: 1,
            retry_count: self.retries,
            rnr_retry_count: self.rnr_retries,
            srq: self.srq.into(),
            qp_num: self.qp_num,
        }
    }
}

/// librdmacm changes the struct while it handles events, so all that does takes `&mut self`.
#[derive(Debug)]
pub(super) struct Id(Handle<sys::rdma_cm_id, Arc<Channel>>, CmOptions);

impl Id {
    pub(super) fn new(options: CmOptions) -> Result<Self> {
        let channel = Channel::new()?;
        let (library, mut raw) = (channel.library, ptr::null_mut());
        // SAFETY: the channel is live, and on success `raw` is a new id on it.
        unsafe {
            let space = sys::RDMA_PS_TCP;
            cm!(library, rdma_create_id(channel.raw.as_ptr(), &mut raw, ptr::null_mut(), space))?;
            Self::own(raw, channel, options)
        }
    }

    /// # Safety
    /// `raw` is a live id that nothing else destroys, and `channel` is its channel.
    unsafe fn own(
        raw: *mut sys::rdma_cm_id,
        channel: Arc<Channel>,
        options: CmOptions,
    ) -> Result<Self> {
        let raw = call::pointer("rdma_create_id", || raw)?;
        let destroy = channel.library.rdma_destroy_id.named()?;
        // SAFETY: the caller's promise.
        Ok(Self(unsafe { Handle::new(raw, destroy, "rdma_cm".into(), channel) }, options))
    }

    pub(super) fn raw(&self) -> *mut sys::rdma_cm_id {
        self.0.raw()
    }

    pub(super) fn channel(&self) -> &Arc<Channel> {
        self.0.parents()
    }

    /// Those that it was made with, or its listener's.
    pub(super) fn options(&self) -> &CmOptions {
        &self.1
    }

    fn library(&self) -> &'static Functions {
        self.channel().library
    }

    /// The device that the id is bound to, if any yet.
    fn device(&self) -> Option<&verbs::ibv_device> {
        // SAFETY: the id is live, and holds librdmacm's own context, which holds its device.
        unsafe { (*self.raw()).verbs.as_ref().and_then(|context| context.device.as_ref()) }
    }

    pub(super) fn device_name(&self) -> &str {
        // SAFETY: libibverbs terminates the name, which lives as long as the device.
        let name = self.device().map(|device| unsafe { CStr::from_ptr(device.name.as_ptr()) });
        name.and_then(|name| name.to_str().ok()).unwrap_or_default()
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.device().is_some_and(|device| device.transport_type == verbs::IBV_TRANSPORT_IWARP)
    }

    pub(super) fn local_addr(&self) -> SocketAddr {
        // SAFETY: the id is live, and librdmacm allocates it zeroed.
        unsafe { Address::read(&raw const (*self.raw()).route.addr.__bindgen_anon_1) }
    }

    pub(super) fn peer_addr(&self) -> SocketAddr {
        // SAFETY: as for `local_addr`.
        unsafe { Address::read(&raw const (*self.raw()).route.addr.__bindgen_anon_2) }
    }

    /// Refuses private data that the message has no room for. `limit` is InfiniBand's.
    pub(super) fn check_private_data(&self, data: &[u8], limit: u8) -> Result<()> {
        let limit = if self.is_iwarp() { u8::MAX } else { limit };
        if data.len() <= limit.into() {
            return Ok(());
        }
        let cause = format!("{} bytes of private data exceed this message's {limit}", data.len());
        Err(Error::new(ErrorKind::MessageTooLong, cause).with_device(self.device_name()))
    }

    /// Sets an option of the level `RDMA_OPTION_ID`. `T` is the integer type that it takes.
    pub(super) fn set_option<T: Copy>(&mut self, name: u32, mut value: T) -> Result<()> {
        let (level, name) = (sys::RDMA_OPTION_ID as c_int, name as c_int);
        let (value, len) = ((&raw mut value).cast(), size_of::<T>());
        // SAFETY: the id is live, and `value` points to a local of `len` bytes.
        unsafe { cm!(self.library(), rdma_set_option(self.raw(), level, name, value, len)) }
    }

    pub(super) fn listen(&mut self, address: SocketAddr, backlog: c_int) -> Result<()> {
        let mut address = Address::new(address);
        // SAFETY: the id is live and `address` is a local.
        unsafe {
            cm!(self.library(), rdma_bind_addr(self.raw(), address.as_ptr()))?;
            cm!(self.library(), rdma_listen(self.raw(), backlog))
        }
    }

    pub(super) fn resolve_addr(
        &mut self,
        from: Option<SocketAddr>,
        to: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        let (mut from, mut to) = (from.map(Address::new), Address::new(to));
        let from = from.as_mut().map_or(ptr::null_mut(), Address::as_ptr);
        // SAFETY: the id is live, and the addresses are locals or null.
        unsafe {
            cm!(self.library(), rdma_resolve_addr(self.raw(), from, to.as_ptr(), millis(timeout)))
        }
    }

    pub(super) fn resolve_route(&mut self, timeout: Duration) -> Result<()> {
        // SAFETY: the id is live.
        unsafe { cm!(self.library(), rdma_resolve_route(self.raw(), millis(timeout))) }
    }

    /// The id must be bound to a device, as must that of the next five.
    pub(super) fn connect(&mut self, offer: &Offer<'_>) -> Result<()> {
        // SAFETY: the id is live and bound, and the private data is no shorter than stated.
        unsafe { cm!(self.library(), rdma_connect(self.raw(), &mut offer.to_c())) }
    }

    pub(super) fn accept(&mut self, offer: &Offer<'_>) -> Result<()> {
        // SAFETY: as for `connect`.
        unsafe { cm!(self.library(), rdma_accept(self.raw(), &mut offer.to_c())) }
    }

    pub(super) fn reject(&mut self, data: &[u8]) -> Result<()> {
        self.0.origin().require_here("rdma_reject")?;
        let len = data.len().min(u8::MAX.into()) as u8;
        // SAFETY: as for `connect`.
        unsafe { cm!(self.library(), rdma_reject(self.raw(), data.as_ptr().cast(), len)) }
    }

    pub(super) fn establish(&mut self) -> Result<()> {
        // SAFETY: the id is live.
        unsafe { cm!(self.library(), rdma_establish(self.raw())) }
    }

    pub(super) fn disconnect(&mut self) -> Result<()> {
        self.0.origin().require_here("rdma_disconnect")?;
        // SAFETY: the id is live.
        unsafe { cm!(self.library(), rdma_disconnect(self.raw())) }
    }

    /// The attributes that take this connection's queue pair to `state`.
    pub(super) fn qp_attr(&mut self, state: QpState) -> Result<QpAttr> {
        let mut attr = verbs::ibv_qp_attr { qp_state: state.raw(), ..Default::default() };
        let mut mask = 0;
        // SAFETY: the id is live, and the other pointers are to locals.
        unsafe { cm!(self.library(), rdma_init_qp_attr(self.raw(), &mut attr, &mut mask)) }?;
        Ok(QpAttr::from_c(&attr, mask as u32))
    }

    /// The next event, if one is waiting.
    pub(super) fn poll_event(&mut self) -> Result<Option<Event>> {
        self.poll_event_with(Channel::new)
    }

    /// As [`poll_event`](Self::poll_event), with the channel for a request's id from `home`.
    pub(super) fn poll_event_with(
        &mut self,
        home: impl FnOnce() -> Result<Arc<Channel>>,
    ) -> Result<Option<Event>> {
        let (library, channel) = (self.library(), self.channel().raw.as_ptr());
        let (get, ack) = (library.rdma_get_cm_event.get()?, library.rdma_ack_cm_event.get()?);
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and `raw` is a local.
        if !fd::took_event("rdma_get_cm_event", || unsafe { get(channel, &mut raw) })? {
            return Ok(None);
        }
        // SAFETY: the event is live until it is acknowledged, which happens once, after it is read.
        // An id of the TCP port space has only connection parameters, zeroed where there are none.
        let (mut event, id) = unsafe {
            let sys::rdma_cm_event { id, event: kind, status, param, .. } = *raw;
            let (data, len) = (param.conn.private_data.cast::<u8>(), param.conn.private_data_len);
            let private_data = match data.is_null() {
                true => Vec::new(),
                false => std::slice::from_raw_parts(data, len.into()).to_vec(),
            };
            let reads = (param.conn.responder_resources, param.conn.initiator_depth);
            ack(raw);
            (Event { kind, status, private_data, reads, request: None }, id)
        };
        if event.kind == sys::RDMA_CM_EVENT_CONNECT_REQUEST {
            // SAFETY: the event's id is new, on our channel, and ours to destroy.
            event.request = Some(unsafe { self.adopt(id, home()) }?);
        }
        Ok(Some(event))
    }

    /// Gives a request's id a channel of its own, so that no channel ever has another id's events.
    ///
    /// # Safety
    /// `raw` is a live id on this id's channel, and nothing else destroys it.
    unsafe fn adopt(&self, raw: *mut sys::rdma_cm_id, home: Result<Arc<Channel>>) -> Result<Self> {
        // SAFETY: the caller's promise. After the migration, the id's channel is the new one.
        unsafe {
            let moved = home.and_then(|channel| {
                cm!(self.library(), rdma_migrate_id(raw, channel.raw.as_ptr())).map(|()| channel)
            });
            let id = Self::own(
                raw,
                Arc::clone(moved.as_ref().unwrap_or(self.channel())),
                self.1.clone(),
            );
            moved.and(id)
        }
    }
}

/// The kernel takes 0 as an error, and its timers overflow long before `c_int` does.
fn millis(timeout: Duration) -> c_int {
    timeout.as_millis().clamp(1, 3_600_000) as c_int
}
