//! A completion queue on one port.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::Arc;

use verbs_core::provider::{ContextExt, CqVendor, create_cq_with, open_enum};
use verbs_core::{CompletionQueue, Cq, CqOptions, ErrorKind, Result};

use crate::port::{Resource, on_port};
use crate::sys::{self, Roomy};
use crate::{HblPort, Mapping};

open_enum! {
    /// What a CQ reports.
    #[doc(alias = "hbldv_cq_type")]
    pub struct CqType(u32) {
        /// The completions of queue pairs.
        QP = 0 => "QP",
        /// Messages for congestion control. A port has one such queue.
        CONGESTION_CONTROL = 1 => "congestion control",
    }
}

/// A completion queue on one port. libhbl cannot poll or arm it, so those methods of
/// [`CompletionQueue`] are `Unsupported`; read its [`ring`](Self::ring) instead.
#[doc(alias = "hbldv_query_cq", alias = "hbldv_query_cq_attr")]
pub struct HblCq {
    cq: Cq,
    port: HblPort,
    attr: sys::QueryCqAttr,
}

// SAFETY: the addresses in `attr` are only handed out, and using them is `unsafe`.
unsafe impl Send for HblCq {}
// SAFETY: as for `Send`.
unsafe impl Sync for HblCq {}

impl HblPort {
    /// Creates a completion queue, from a number of entries or from [`CqOptions`]. The number is
    /// rounded up to a power of two.
    ///
    /// # Errors
    /// `OutOfMemory` if the port has no more queues of that type, and `Unsupported` for congestion
    /// control on a device without it. `InvalidInput` for an unknown type, or options that a classic CQ
    /// lacks.
    #[doc(alias = "hbldv_create_cq")]
    pub fn create_cq(&self, cq_type: CqType, options: impl Into<CqOptions>) -> Result<HblCq> {
        let (context, port_num) = (self.context(), self.number());
        let functions = context.functions();
        let (create, query) = (functions.hbldv_create_cq.get()?, functions.hbldv_query_cq.get()?);
        let share = self.take(match cq_type {
            CqType::QP => Resource::Cq,
            CqType::CONGESTION_CONTROL => {
                context.require_congestion_control().map(|()| Resource::CongestionCq)?
            }
            other => return Err(context.invalid(format!("the CQ's type is {other}"))),
        })?;
        let vendor = CqVendor { classic: true, keep: Some(Arc::new(share)), ..CqVendor::default() };
        let mut own = Roomy::new(sys::CqAttr { port_num, padding: [0; 3], cq_type: cq_type.raw() });
        // SAFETY: this is the context's own function, and it makes a classic queue.
        let cq = unsafe {
            create_cq_with(context, &options.into(), "hbldv_create_cq", vendor, |attr| {
                let (entries, vector) = (attr.cqe as c_int, attr.comp_vector as c_int);
                create(context.raw(), entries, attr.channel, vector, own.as_mut_ptr())
            })
        }
        .map_err(on_port(port_num))?;

        let (raw, mut attr) = (cq.as_raw().cast(), Roomy::<sys::QueryCqAttr>::default());
        // SAFETY: the queue is live, and `attr` is larger than any release's struct.
        context.status("hbldv_query_cq", || unsafe { query(raw, attr.as_mut_ptr()) })?;
        let attr = attr.value;
        if [attr.mem_cpu_addr, attr.pi_cpu_addr].iter().any(|&at| Mapping::new(at, None).is_none())
        {
            return Err(context.error(ErrorKind::Other, "libhbl made a CQ without mapping it"));
        }
        Ok(HblCq { cq, port: self.clone(), attr })
    }
}

impl HblCq {
    /// The port that it is on.
    pub fn port(&self) -> &HblPort {
        &self.port
    }

    /// The hardware's number for it, among the port's queues of its type.
    #[doc(alias = "cq_num")]
    pub fn number(&self) -> u32 {
        self.attr.cq_num
    }

    /// What it reports.
    pub fn cq_type(&self) -> CqType {
        CqType::from_raw(self.attr.cq_type)
    }

    /// Its entries.
    #[doc(alias = "mem_cpu_addr", alias = "cq_size")]
    pub fn ring(&self) -> Mapping<'_> {
        let size = Some(self.attr.cq_size as usize);
        Mapping::new(self.attr.mem_cpu_addr, size).expect("creating the queue checked this")
    }

    /// The page in which the device keeps its producer index.
    #[doc(alias = "pi_cpu_addr")]
    pub fn producer_index(&self) -> Mapping<'_> {
        Mapping::page(self.attr.pi_cpu_addr, 0).expect("creating the queue checked this")
    }

    /// The page of its registers, if the device lets a process map them.
    #[doc(alias = "regs_cpu_addr")]
    pub fn registers(&self) -> Option<Mapping<'_>> {
        Mapping::page(self.attr.regs_cpu_addr, self.attr.regs_offset)
    }

    /// The `struct ibv_cq *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.cq.as_raw()
    }

    /// Destroys the queue now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a QP uses it; the last of them then destroys it.
    pub fn close(self) -> Result<()> {
        self.cq.close()
    }
}

impl CompletionQueue for HblCq {
    fn as_cq(&self) -> &Cq {
        &self.cq
    }

    fn into_cq(self: Box<Self>) -> Cq {
        self.cq
    }
}

impl fmt::Display for HblCq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, port {}, type {}", self.cq, self.port.number(), self.cq_type())
    }
}

impl fmt::Debug for HblCq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HblCq")
            .field("port", &self.port)
            .field("number", &self.number())
            .field("cq_type", &self.cq_type())
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}
