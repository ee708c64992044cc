//! An open mlx5 device.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use verbs_core::provider::{self, ErrorExt, display_flags, open_with};
use verbs_core::{Context, Device, Error, ErrorKind, Result};

use crate::{Mlx5Caps, sys};

bitflags::bitflags! {
    /// How to open a device.
    #[doc(alias = "mlx5dv_context_attr_flags")]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct OpenFlags: u32 {
        /// Fail unless the context can send firmware commands. Without the flag, libmlx5 asks for
        /// that and goes on if it is refused.
        const DEVX = sys::MLX5DV_CONTEXT_FLAGS_DEVX;
    }
}

display_flags!(OpenFlags);

/// A [`Context`] that is known to be on an mlx5 device, with that device's capabilities. It
/// dereferences to the `Context`, and `try_from` makes one from any context on such a device.
///
/// ```
/// # use verbs_doctest::*;
/// # plug("mlx5");
/// use rdma_verbs::mlx5::Mlx5Context;
///
/// let ctx = Context::open_first()?;
/// if Mlx5Context::is_supported(ctx.device()) {
///     println!("{}", Mlx5Context::try_from(ctx.clone())?.caps().flags);
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
pub struct Mlx5Context {
    context: Context,
    caps: Arc<Mlx5Caps>,
}

impl Mlx5Context {
    /// Whether libmlx5 is installed and drives `device`.
    #[doc(alias = "mlx5dv_is_supported")]
    pub fn is_supported(device: &Device) -> bool {
        sys::functions_for(device).is_ok()
    }

    /// Opens the device called `name`.
    ///
    /// # Errors
    /// Those of [`Device::find`] and [`open_with`](Self::open_with).
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(&Device::find(name)?, OpenFlags::empty())
    }

    /// As [`Context::open_first`], among the mlx5 devices.
    ///
    /// # Errors
    /// `NoDevice` if there is none, `NoLibrary` without libmlx5, and those of [`Context::open_first`].
    pub fn open_first() -> Result<Self> {
        let devices = Device::list()?;
        sys::functions()?;
        let open = |device: &Device| Self::open_with(device, OpenFlags::empty());
        let chosen = provider::choose_device(&devices, Self::is_supported, open)?;
        chosen.map(|chosen| chosen.value).ok_or_else(|| {
            let names = devices.iter().map(Device::name).collect::<Vec<_>>().join(", ");
            Error::new(ErrorKind::NoDevice, format!("there is no mlx5 device; found {names}"))
        })
    }

    /// Opens `device` with `flags`.
    ///
    /// # Errors
    /// `Unsupported` for another vendor's device, `NoLibrary` without libmlx5, and those of
    /// [`Device::open`]. A flag that the kernel refuses gives the kind of its errno.
    #[doc(alias = "mlx5dv_open_device")]
    pub fn open_with(device: &Device, flags: OpenFlags) -> Result<Self> {
        let open = sys::functions_for(device)?.mlx5dv_open_device.get()?;
        let mut attr = sys::mlx5dv_context_attr { flags: flags.bits(), ..Default::default() };
        // SAFETY: this is the open of the device's own provider, and `attr` is a local.
        let opened = unsafe {
            open_with(device, "mlx5dv_open_device", Box::new(()), |d| open(d, &mut attr))
        };
        Self::try_from(opened.map_err(|error| match flags.is_empty() {
            true => error,
            false => error.because(format_args!("asked for {flags}")),
        })?)
    }

    /// What the device can do beyond plain verbs, as queried when it was opened.
    #[doc(alias = "mlx5dv_query_device")]
    pub fn caps(&self) -> &Mlx5Caps {
        &self.caps
    }

    /// As [`Context::close`].
    ///
    /// # Errors
    /// `Busy` while a clone or a child is alive; the last of them then closes it.
    pub fn close(self) -> Result<()> {
        self.context.close()
    }
}

impl TryFrom<Context> for Mlx5Context {
    type Error = Error;

    fn try_from(context: Context) -> Result<Self> {
        Ok(Self { caps: Arc::new(Mlx5Caps::query(&context)?), context })
    }
}

impl From<Mlx5Context> for Context {
    fn from(context: Mlx5Context) -> Self {
        context.context
    }
}

impl Deref for Mlx5Context {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl AsRef<Context> for Mlx5Context {
    fn as_ref(&self) -> &Context {
        &self.context
    }
}

impl fmt::Debug for Mlx5Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mlx5Context").field(&self.name()).finish()
    }
}
