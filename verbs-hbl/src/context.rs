//! An open Gaudi.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use verbs_core::provider::{self, ContextExt, ErrorExt, open_with, sole_owner};
use verbs_core::sys::ibv_context;
use verbs_core::{Context, Device, Error, ErrorKind, Result};

use crate::port::PortState;
use crate::sys::{self, Functions, Roomy};
use crate::{HblCaps, HblFlags, HblLibrary, accelerator};

/// The options of [`HblContext::open_with`].
#[doc(alias = "hbldv_ucontext_attr")]
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    ports: Option<Vec<u8>>,
    accelerator: Option<Arc<OwnedFd>>,
}

impl OpenOptions {
    /// Every port, and the device's own node in `/dev/accel`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes only these ports, counted from 1.
    #[doc(alias = "ports_mask")]
    pub fn ports(self, ports: impl IntoIterator<Item = u8>) -> Self {
        Self { ports: Some(ports.into_iter().collect()), ..self }
    }

    /// Uses an accelerator that is already open for reading and writing. The context keeps the
    /// descriptor open; for one that other code owns, pass its
    /// [`try_clone_to_owned`](BorrowedFd::try_clone_to_owned).
    #[doc(alias = "core_fd")]
    pub fn accelerator(self, fd: impl Into<OwnedFd>) -> Self {
        Self { accelerator: Some(Arc::new(fd.into())), ..self }
    }

    /// Bit n is port n, and 0 is every port.
    fn ports_mask(&self) -> Result<u64> {
        let refuse = |cause: &str| Err(Error::new(ErrorKind::InvalidInput, cause));
        match self.ports.as_deref() {
            None => Ok(0),
            Some([]) => refuse("the list of ports is empty"),
            Some(ports) => ports.iter().try_fold(0, |mask, port| match port {
                1..64 => Ok(mask | 1 << port),
                _ => refuse(&format!("there is no port {port}; ports count from 1, up to 63")),
            }),
        }
    }
}

/// An open Gaudi. It derefs to a [`Context`], and clones share the one C context.
///
/// A device takes one context at a time, and a context has one protection domain.
#[derive(Clone)]
pub struct HblContext(Arc<Inner>);

struct Inner {
    context: Context,
    library: &'static HblLibrary,
    caps: HblCaps,
    accelerator: Arc<OwnedFd>,
    ports: Mutex<BTreeMap<u8, Arc<PortState>>>,
}

impl HblContext {
    /// Whether [`open_with`](Self::open_with) takes `device`.
    #[doc(alias = "hbldv_is_supported")]
    pub fn is_supported(device: &Device) -> bool {
        HblLibrary::of(device).is_some()
    }

    /// Opens the device called `name`, such as `hbl_0`, with all its ports.
    ///
    /// # Errors
    /// `NoDevice` if none has that name, and those of [`HblLibrary::system`] and
    /// [`open_with`](Self::open_with).
    pub fn open(name: &str) -> Result<Self> {
        let devices = HblLibrary::system()?.devices()?;
        let Some(device) = devices.iter().find(|device| device.name() == name) else {
            let names = devices.iter().map(Device::name).collect::<Vec<_>>().join(", ");
            let cause = format!("no hbl device is called {name:?}; found {names}");
            return Err(Error::new(ErrorKind::NoDevice, cause));
        };
        Self::open_with(device, &OpenOptions::new())
    }

    /// Opens the hbl device that `VERBS_DEVICE` names, or else the first that opens, which skips those
    /// in use.
    ///
    /// # Errors
    /// Those of [`HblLibrary::system`] and [`HblLibrary::devices`]. If no device opens, the first one's
    /// from [`open_with`](Self::open_with).
    pub fn open_first() -> Result<Self> {
        let devices = HblLibrary::system()?.devices()?;
        let open = |device| Self::open_with(device, &OpenOptions::new());
        let name = provider::operators_device()?;
        if let Some(named) = devices.iter().find(|device| Some(device.name()) == name.as_deref()) {
            return open(named);
        }
        open(&devices[0])
            .or_else(|error| devices[1..].iter().find_map(|d| open(d).ok()).ok_or(error))
    }

    /// Opens one of [`HblLibrary::devices`].
    ///
    /// # Errors
    /// `Unsupported` for another vendor's device, and `InvalidInput` for a port that it lacks. `Busy` if
    /// the device or its accelerator is in use. `NoDevice` or `PermissionDenied` if the accelerator's
    /// node cannot be opened.
    #[doc(alias = "hbldv_open_device")]
    pub fn open_with(device: &Device, options: &OpenOptions) -> Result<Self> {
        Self::open_unnamed(device, options).map_err(|error| error.with_device(device.name()))
    }

    fn open_unnamed(device: &Device, options: &OpenOptions) -> Result<Self> {
        let Some(library) = HblLibrary::of(device) else {
            let error = Error::new(ErrorKind::Unsupported, "it is not a device of libhbl's");
            return Err(error.with_remedy("take one from HblLibrary::devices"));
        };
        let (open, query) = (
            library.functions.hbldv_open_device.get()?,
            library.functions.hbldv_query_device.get()?,
        );
        let ports_mask = options.ports_mask()?;
        let accelerator = match &options.accelerator {
            Some(fd) => accelerator::check(fd.as_fd()).map(|()| Arc::clone(fd))?,
            None => Arc::new(accelerator::open(device)?),
        };
        let core_fd = accelerator.as_raw_fd();
        let mut attr = Roomy::new(sys::UcontextAttr { ports_mask, core_fd, padding: 0 });
        let keep = Box::new(Arc::clone(&accelerator));
        // SAFETY: the library drives the device, and with attributes its open makes a new context.
        // `keep` holds the descriptor, which the library borrows, until that is closed.
        let context = unsafe {
            open_with(device, "hbldv_open_device", keep, |device| open(device, attr.as_mut_ptr()))
        }
        .map_err(|error| match (&options.ports, error.errno()) {
            (Some(ports), Some(libc::EINVAL)) => {
                error.because(format!("asked for ports {ports:?}"))
            }
            _ => error,
        })?;

        let mut attr = Roomy::default();
        // SAFETY: the context is live, and `attr` is larger than any release's struct.
        context.status("hbldv_query_device", || unsafe {
            query(context.as_raw().cast(), attr.as_mut_ptr())
        })?;
        let caps = HblCaps::from_c(&attr.value, library.abi(), ports_mask);
        let opened =
            Self(Arc::new(Inner { context, library, caps, accelerator, ports: Mutex::default() }));
        options.ports.iter().flatten().try_for_each(|&port| opened.require_port(port))?;
        Ok(opened)
    }

    /// The device's capabilities and this context's ports, as queried when it was opened.
    #[doc(alias = "hbldv_query_device")]
    pub fn caps(&self) -> &HblCaps {
        &self.0.caps
    }

    /// The libhbl that drives it.
    pub fn library(&self) -> &'static HblLibrary {
        self.0.library
    }

    /// The accelerator's descriptor, for the software that runs it.
    pub fn accelerator(&self) -> BorrowedFd<'_> {
        self.0.accelerator.as_fd()
    }

    /// Closes the device now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a clone, a port or another child is alive; the last of them then closes it.
    pub fn close(self) -> Result<()> {
        sole_owner(self.0, "context")?.context.close()
    }

    pub(crate) fn raw(&self) -> *mut ibv_context {
        self.as_raw().cast()
    }

    pub(crate) fn functions(&self) -> &'static Functions {
        &self.0.library.functions
    }

    /// The ports that are set up.
    pub(crate) fn port_states(&self) -> &Mutex<BTreeMap<u8, Arc<PortState>>> {
        &self.0.ports
    }

    pub(crate) fn invalid(&self, cause: impl Into<String>) -> Error {
        self.error(ErrorKind::InvalidInput, cause)
    }

    pub(crate) fn require_port(&self, port: u8) -> Result<()> {
        let ports = &self.caps().ports;
        if ports.contains(&port) {
            return Ok(());
        }
        Err(self.invalid(format!("the context has no port {port}, only {ports:?}")))
    }

    pub(crate) fn require_congestion_control(&self) -> Result<()> {
        if self.caps().flags.contains(HblFlags::CONGESTION_CONTROL) {
            return Ok(());
        }
        Err(self.error(ErrorKind::Unsupported, "the device has no congestion control"))
    }
}

impl Deref for HblContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0.context
    }
}

impl AsRef<Context> for HblContext {
    fn as_ref(&self) -> &Context {
        self
    }
}

impl From<HblContext> for Context {
    fn from(context: HblContext) -> Self {
        context.0.context.clone()
    }
}

impl fmt::Debug for HblContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HblContext").field(&self.name()).finish()
    }
}
