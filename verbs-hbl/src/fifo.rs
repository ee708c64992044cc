//! User FIFOs, through which a process rings doorbells or answers congestion messages.

use std::ffi::c_void;
use std::fmt;

use verbs_core::provider::{ContextExt, ErrorExt, Handle, open_enum};
use verbs_core::{ErrorKind, Result};

use crate::port::{Resource, Share, on_port};
use crate::sys::{self, Roomy};
use crate::{HblPort, Mapping};

open_enum! {
    /// What a user FIFO carries.
    #[doc(alias = "hbldv_usr_fifo_type")]
    pub struct FifoType(u32) {
        DOORBELL = 0 => "doorbell",
        CONGESTION_CONTROL = 1 => "congestion control",
    }
}

/// The options of a [`UserFifo`]. A plain [`FifoType`] converts into them.
#[doc(alias = "hbldv_usr_fifo_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct FifoOptions {
    fifo_type: FifoType,
    number: Option<u32>,
}

impl FifoOptions {
    /// Any free FIFO, for this use.
    pub fn new(fifo_type: FifoType) -> Self {
        Self { fifo_type, number: None }
    }

    /// Takes the FIFO with exactly this number, from 1, or fails.
    #[doc(alias = "usr_fifo_num_hint")]
    pub fn number(self, number: u32) -> Self {
        Self { number: Some(number), ..self }
    }
}

impl From<FifoType> for FifoOptions {
    fn from(fifo_type: FifoType) -> Self {
        Self::new(fifo_type)
    }
}

/// A hardware FIFO that the process writes to through [registers](Self::registers).
///
/// There is only ever one handle, so it cannot be destroyed twice:
///
/// ```compile_fail,E0382
/// fn twice(fifo: verbs_hbl::UserFifo) {
///     let _ = fifo.close();
///     let _ = fifo.close();
/// }
/// ```
///
/// Nor can a mapping outlive it:
///
/// ```compile_fail,E0505
/// fn stale(fifo: verbs_hbl::UserFifo) -> *mut u8 {
///     let index = fifo.consumer_index();
///     drop(fifo);
///     index.as_ptr()
/// }
/// ```
#[doc(alias = "hbldv_usr_fifo")]
pub struct UserFifo {
    handle: Handle<sys::UsrFifo, Share>,
    fifo_type: FifoType,
}

impl HblPort {
    /// Creates a user FIFO, from a [`FifoType`] or from [`FifoOptions`].
    ///
    /// # Errors
    /// `OutOfMemory` if the port has no more FIFOs, and `Unsupported` for congestion control on a device
    /// without it. `InvalidInput` for an unknown type, or the number 0.
    #[doc(alias = "hbldv_create_usr_fifo")]
    pub fn create_fifo(&self, options: impl Into<FifoOptions>) -> Result<UserFifo> {
        let (context, FifoOptions { fifo_type, number }) = (self.context(), options.into());
        let create = context.functions().hbldv_create_usr_fifo.get()?;
        let destroy = context.functions().hbldv_destroy_usr_fifo.named()?;
        match fifo_type {
            FifoType::DOORBELL => {}
            FifoType::CONGESTION_CONTROL => context.require_congestion_control()?,
            other => return Err(context.invalid(format!("the FIFO's type is {other}"))),
        }
        // libhbl takes 0 as "any".
        if number == Some(0) {
            return Err(context.invalid("there is no FIFO 0; they count from 1"));
        }
        let share = self.take(Resource::Fifo)?;
        let mut attr = Roomy::new(sys::UsrFifoAttr {
            port_num: self.number().into(),
            usr_fifo_num_hint: number.unwrap_or(0),
            usr_fifo_type: fifo_type.raw(),
            ..Default::default()
        });
        // SAFETY: the context is live, and `attr` is larger than any release's struct.
        let raw = context
            .pointer("hbldv_create_usr_fifo", || unsafe {
                create(context.raw(), attr.as_mut_ptr())
            })
            .map_err(|error| match number {
                Some(number) => error.because(format!("FIFO {number} must exist and be free")),
                None => error,
            })
            .map_err(on_port(self.number()))?;
        // SAFETY: the FIFO is new, and this is its library's destructor.
        let fifo = UserFifo { handle: unsafe { context.own(raw, destroy, share) }, fifo_type };
        match Mapping::new(fifo.fields().ci_cpu_addr, None) {
            Some(_) => Ok(fifo),
            None => Err(context.error(ErrorKind::Other, "libhbl made a FIFO without mapping it")),
        }
    }
}

impl UserFifo {
    /// The port that it is on.
    pub fn port(&self) -> &HblPort {
        self.handle.parents().port()
    }

    /// The hardware's number for it, from 1.
    #[doc(alias = "usr_fifo_num")]
    pub fn number(&self) -> u32 {
        self.fields().usr_fifo_num
    }

    /// What it carries.
    pub fn fifo_type(&self) -> FifoType {
        self.fifo_type
    }

    /// The size that the driver gave it.
    pub fn size(&self) -> u32 {
        self.fields().size
    }

    /// How full it may get before it signals back pressure.
    #[doc(alias = "bp_thresh")]
    pub fn back_pressure_threshold(&self) -> u32 {
        self.fields().bp_thresh
    }

    /// The page in which the device keeps its consumer index.
    #[doc(alias = "ci_cpu_addr")]
    pub fn consumer_index(&self) -> Mapping<'_> {
        Mapping::page(self.fields().ci_cpu_addr, 0).expect("creating the FIFO checked this")
    }

    /// The page of its registers, if the device lets a process map them.
    #[doc(alias = "regs_cpu_addr")]
    pub fn registers(&self) -> Option<Mapping<'_>> {
        Mapping::page(self.fields().regs_cpu_addr, self.fields().regs_offset)
    }

    /// The `struct hbldv_usr_fifo *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.raw().cast()
    }

    /// Destroys the FIFO now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// Those [of any verb](verbs_core::Error#errors-of-any-verb).
    #[doc(alias = "hbldv_destroy_usr_fifo")]
    pub fn close(self) -> Result<()> {
        self.handle.close()
    }

    fn fields(&self) -> &sys::UsrFifo {
        // SAFETY: the FIFO is live, and libhbl writes to it only while creating it.
        unsafe { &*self.handle.raw() }
    }
}

impl fmt::Debug for UserFifo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UserFifo")
            .field("port", self.port())
            .field("number", &self.number())
            .field("fifo_type", &self.fifo_type)
            .finish_non_exhaustive()
    }
}
