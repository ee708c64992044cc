//! An open device.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::fmt;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::filler::{self, Filler};
use super::held_events::HeldEvents;
use super::{Device, DeviceAttr, Gid, Presence};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::fork::{self, PerProcess};
use crate::handle::{Destructor, Handle, lock, sole_owner};
use crate::quirks::Quirks;
use crate::sys::library::Verbs;
use crate::sys::loader::file_of;
use crate::sys::{self, call, fd};

/// An open device: the root of all other objects. Clones share the one C context.
///
/// Its [`AsFd`](std::os::fd::AsFd) descriptor is readable while an [`AsyncEvent`](crate::AsyncEvent)
/// is waiting. It is only for waiting on, and need not be the C context's `async_fd`: a
/// [`Worker`](crate::Worker) that closes a queue pair on an SRQ reads the kernel's events, and keeps
/// them for [`Self::poll_event`].
///
/// ```
/// # use verbs_doctest::*;
/// # plug("mlx5");
/// let ctx = Context::open("mlx5_0")?; // or Context::open_first()
/// let port = ctx.default_port()?;
/// println!("port {} is {} on {}, for up to {} QPs", port.port, port.state, port.link_layer, ctx.attr().max_qp);
/// let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(256)?);
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_context")]
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    handle: Handle<sys::ibv_context, Parents>,
    filler: Option<Filler>,
    quirks: Quirks,
    presence: Arc<Presence>,
    held_events: HeldEvents,
    attr: DeviceAttr,
    qp_numbers: Mutex<()>,
    qp_table: Mutex<()>,
    address_numbers: Mutex<HashMap<u16, Gid>>,
}

impl Inner {
    fn close(&mut self) -> Result<()> {
        let _turn = hbl_turn(&self.quirks);
        self.filler = None;
        self.handle.destroy()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // `Context::close` is how a caller learns of a failure.
        let _ = self.close();
    }
}

struct Parents {
    device: Device,
    _vendor: Box<dyn Send + Sync>,
    _claim: Option<HblClaim>,
}

impl Context {
    /// Opens the device called `name`.
    ///
    /// # Errors
    /// Those of [`Device::find`] and [`Device::open`].
    #[doc(alias = "ibv_open_device")]
    pub fn open(name: &str) -> Result<Self> {
        Device::find(name)?.open()
    }

    /// Opens the device that `VERBS_DEVICE` names, or else the first that can move data and has a
    /// port that [can carry this process's traffic](Self::default_port). Failing that, it is the
    /// first with an active port, or the first that opens at all.
    ///
    /// # Errors
    /// Those of [`Device::list`], and if no device opens, the first one's from [`Device::open`].
    /// `InvalidInput` if `VERBS_DEVICE` is malformed or names a port that the device lacks, and
    /// `NoDevice` if it names no device.
    pub fn open_first() -> Result<Self> {
        Ok(crate::defaults::device()?.value)
    }

    /// The device that was opened.
    pub fn device(&self) -> &Device {
        &self.0.handle.parents().device
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        self.device().name()
    }

    /// The device's limits and capabilities, as queried when it was opened.
    #[doc(alias = "ibv_query_device", alias = "ibv_query_device_ex")]
    pub fn attr(&self) -> &DeviceAttr {
        &self.0.attr
    }

    /// How many completion vectors (interrupts) a CQ can choose from.
    pub fn comp_vectors(&self) -> u32 {
        // SAFETY: the context is live, and the field never changes.
        unsafe { (*self.raw()).num_comp_vectors }.max(0) as u32
    }

    /// The device's free-running clock, in the ticks that completion timestamps use.
    ///
    /// # Errors
    /// `Unsupported` if the device has no clock that a program can read.
    #[doc(alias = "ibv_query_rt_values_ex")]
    pub fn read_clock(&self) -> Result<u64> {
        let comp_mask = sys::IBV_VALUES_MASK_RAW_CLOCK;
        let mut values = sys::ibv_values_ex { comp_mask, ..Default::default() };
        // SAFETY: the context is live and `values` is a local.
        self.status("ibv_query_rt_values_ex", || unsafe {
            sys::inline::ibv_query_rt_values_ex(self.raw(), &mut values)
        })?;
        let sys::timespec { tv_sec, tv_nsec } = values.raw_clock;
        Ok((tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(tv_nsec as u64))
    }

    /// The `struct ibv_context *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    /// Closes the device now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a clone or a child is alive; the last of them then closes it.
    #[doc(alias = "ibv_close_device")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "context")?.close()
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_context {
        self.0.handle.raw()
    }

    pub(crate) fn verbs(&self) -> &'static Verbs {
        &self.device().library().verbs
    }

    #[inline]
    pub(crate) fn quirks(&self) -> &Quirks {
        &self.0.quirks
    }

    pub(crate) fn presence(&self) -> &Presence {
        &self.0.presence
    }

    pub(super) fn held_events(&self) -> &HeldEvents {
        &self.0.held_events
    }

    /// Held while a QP number is taken, or is freed with completions still in a CQ. Some
    /// providers would give those to a new QP of that number, and libefa 44 crashes then.
    pub(crate) fn lock_qp_numbers(&self) -> Option<std::sync::MutexGuard<'_, ()>> {
        self.quirks().confuses_reused_qp_numbers.then(|| lock(&self.0.qp_numbers))
    }

    /// Held across each call that creates or destroys a QP, and each poll that may meet a destroyed QP's
    /// completions. libefa 65 clears a number's entry in its table after the kernel may have given that
    /// number to a new QP. liberdma and libmana free parts of theirs, which a poll reads without a lock.
    pub(crate) fn lock_qp_table(&self) -> Option<std::sync::MutexGuard<'_, ()>> {
        self.quirks().confuses_reused_qp_numbers.then(|| lock(&self.0.qp_table))
    }

    /// The GIDs behind address handle numbers, by which EFA names the senders that it knows.
    pub(crate) fn address_numbers(&self) -> std::sync::MutexGuard<'_, HashMap<u16, Gid>> {
        lock(&self.0.address_numbers)
    }

    /// An error about this device.
    pub(crate) fn error(&self, kind: ErrorKind, cause: impl Into<String>) -> Error {
        Error::new(kind, cause).with_device(self.name())
    }

    /// [`call::status`], naming this device.
    pub(crate) fn status(
        &self,
        verb: &'static str,
        function: impl FnOnce() -> c_int,
    ) -> Result<()> {
        call::status(verb, function).map_err(|error| self.explain(error))
    }

    /// [`call::pointer`], naming this device, and an allocator that was at fault.
    pub(crate) fn pointer<T>(
        &self,
        verb: &'static str,
        function: impl FnOnce() -> *mut T,
    ) -> Result<NonNull<T>> {
        crate::domain::blaming_allocator(|| call::pointer(verb, function))
            .map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        let error = self.quirks().explain(error).with_device(self.name());
        if self.quirks().has_data_path { crate::memory::diagnose::uncreated(error) } else { error }
    }

    /// [`Handle::new`] for an object of this device.
    ///
    /// # Safety
    /// As for [`Handle::new`].
    pub(crate) unsafe fn own<T, P>(
        &self,
        raw: NonNull<T>,
        destructor: Destructor<T>,
        parents: P,
    ) -> Handle<T, P> {
        // SAFETY: the caller's promise.
        unsafe { Handle::new(raw, destructor, Arc::clone(&self.device().name), parents) }
            .on_device(Arc::clone(&self.0.presence))
    }

    pub(crate) fn require_data_path(&self, what: &str) -> Result<()> {
        if self.quirks().has_data_path {
            return Ok(());
        }
        let cause = format!("{what} is not possible: the hbl provider has a control path only");
        Err(self.error(ErrorKind::Unsupported, cause))
    }

    pub(crate) fn require_same(&self, other: &Self, what: &str) -> Result<()> {
        if self == other {
            return Ok(());
        }
        let cause = format!("the {what} belongs to another context (of {})", other.name());
        Err(self.error(ErrorKind::WrongDomain, cause))
    }

    /// Refuses `asked` unless it lies in `least..=most`.
    pub(crate) fn require_within(
        &self,
        what: &str,
        asked: u32,
        least: u32,
        most: u32,
    ) -> Result<()> {
        if (least..=most).contains(&asked) {
            return Ok(());
        }
        let cause = format!("{what} is {asked}, but this device takes {least} to {most}");
        Err(self.error(ErrorKind::InvalidInput, cause))
    }
}

/// Two contexts are equal if they are clones of each other, not merely of the same device.
impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}

/// So that a function can take this or a provider's context alike.
impl AsRef<Self> for Context {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.name()).finish()
    }
}

impl Device {
    /// Opens the device.
    ///
    /// # Errors
    /// `PermissionDenied` without access to its node in `/dev/infiniband`, and `DeviceGone` if it has
    /// been removed since it was listed. `Unsupported` for mlx5 with `MLX5_SINGLE_THREADED=1`, and
    /// `Busy` for a Gaudi that is open already.
    #[doc(alias = "ibv_open_device")]
    pub fn open(&self) -> Result<Context> {
        let open = self.library().verbs.ibv_open_device.get()?;
        // SAFETY: the function is this library's own open, and the device is live.
        unsafe { open_as(self, true, "ibv_open_device", Box::new(()), |device| open(device)) }
    }
}

/// Opens `device` with a vendor's function. `vendor` is dropped once the context is closed.
///
/// # Errors
/// Those of [`Device::open`].
///
/// # Safety
/// `open` returns null or a new context of the device that it is given, for `ibv_close_device`.
pub unsafe fn open_with(
    device: &Device,
    verb: &'static str,
    vendor: Box<dyn Send + Sync>,
    open: impl FnOnce(*mut sys::ibv_device) -> *mut sys::ibv_context,
) -> Result<Context> {
    // SAFETY: the caller's promise.
    unsafe { open_as(device, false, verb, vendor, open) }
}

/// # Safety
/// As for [`open_with`].
unsafe fn open_as(
    device: &Device,
    plain: bool,
    verb: &'static str,
    vendor: Box<dyn Send + Sync>,
    open: impl FnOnce(*mut sys::ibv_device) -> *mut sys::ibv_context,
) -> Result<Context> {
    let named = |error: Error| error.with_device(device.name());
    let family = device.guess_family();
    let guess = device.quirks_as(family);
    guess.check_environment().map_err(named)?;
    let claim = guess.one_context.then(|| HblClaim::take(device, plain));
    let claim = claim.transpose().map_err(named)?;
    let verbs = &device.library().verbs;
    let close = verbs.ibv_close_device.named()?;
    fork::before_opening();
    let turn = hbl_turn(&guess);
    let raw = call::pointer(verb, || open(device.raw.as_ptr()))
        .map_err(|error| named(super::diagnose::unopened(verb, device, error)))?;
    let parents = Parents { device: device.clone(), _vendor: vendor, _claim: claim };
    // SAFETY: the context is new, and this is its library's close.
    let handle = unsafe { Handle::new(raw, close, Arc::clone(&device.name), parents) };

    let mut attr = sys::ibv_device_attr_ex::default();
    // SAFETY: the context is live and `attr` is a local.
    call::status("ibv_query_device_ex", || unsafe {
        sys::inline::ibv_query_device_ex(verbs, raw.as_ptr(), &mut attr)
    })
    .map_err(named)?;
    drop(turn);
    let attr = DeviceAttr::from_c(&attr);
    // SAFETY: the context is live, and neither field ever changes.
    let (poll_cq, async_fd) = unsafe { (raw.as_ref().ops.poll_cq, raw.as_ref().async_fd) };
    let library = poll_cq.and_then(|poll| file_of(NonNull::new(poll as *mut c_void)?));
    let library = library.as_ref().and_then(|path| path.file_name()?.to_str());
    let quirks = device.quirks_as(family.refine(device.name(), attr.vendor_id, library));
    quirks.check_environment().map_err(named)?;
    if async_fd < 0 {
        let cause = "the context has no descriptor for events";
        return Err(named(Error::new(ErrorKind::Other, cause)));
    }
    // SAFETY: the context owns the descriptor, and `handle` keeps it open.
    let async_fd = unsafe { BorrowedFd::borrow_raw(async_fd) };
    fd::set_nonblocking(async_fd).map_err(named)?;
    let may_hold = quirks.needs_last_wqe_event && attr.max_srq > 0;
    let held_events = HeldEvents::new(async_fd, may_hold).map_err(named)?;
    let presence = Arc::new(Presence::new(device, raw));
    // SAFETY: the context is new. Without a filler it still works, for fewer queues.
    let cover = |offset| unsafe { filler::cover(offset, device, raw, &presence) }.ok();
    Ok(Context(Arc::new(Inner {
        filler: quirks.cannot_map_offset.and_then(cover),
        held_events,
        presence,
        handle,
        quirks,
        attr,
        qp_numbers: Mutex::default(),
        qp_table: Mutex::default(),
        address_numbers: Mutex::default(),
    })))
}

/// Held while an hbl device is opened or closed. In libhbl every open reads the latest context,
/// of whatever device, through a global that a close frees without a lock.
fn hbl_turn(quirks: &Quirks) -> Option<std::sync::MutexGuard<'static, ()>> {
    static TURN: PerProcess<Mutex<()>> = PerProcess::new();
    quirks.one_context.then(|| lock(TURN.get()))
}

/// The right to have an hbl device open.
///
/// The driver allows one context for each device. The provider also caches the context of a plain
/// open and returns that same pointer for any later plain open, even of another device.
struct HblClaim(Arc<str>);

/// The open hbl devices, and whether each was opened plainly.
static OPEN_HBL: Mutex<Vec<(Arc<str>, bool)>> = Mutex::new(Vec::new());

impl HblClaim {
    fn take(device: &Device, plain: bool) -> Result<Self> {
        let mut open = lock(&OPEN_HBL);
        let conflict = |(name, other): &&(Arc<str>, bool)| *name == device.name || plain && *other;
        match open.iter().find(conflict) {
            Some((name, _)) if *name == device.name => {
                Err(Error::new(ErrorKind::Busy, "an hbl device takes one context, and it is open")
                    .with_remedy("clone that context, or drop it first"))
            }
            Some((name, _)) => {
                let cause = format!("libhbl allows one plain open at a time, and {name} has it");
                Err(Error::new(ErrorKind::Busy, cause).with_remedy("open them as HblContext"))
            }
            None => {
                open.push((Arc::clone(&device.name), plain));
                Ok(Self(Arc::clone(&device.name)))
            }
        }
    }
}

impl Drop for HblClaim {
    fn drop(&mut self) {
        lock(&OPEN_HBL).retain(|(name, _)| *name != self.0);
    }
}
