//! What libefa can tell about address handles, regions and queues.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use verbs_core::provider::{self, ContextExt, ErrorExt};
use verbs_core::sys::{call, ibv_mr};
use verbs_core::{Ah, CompletionQueue, ErrorKind, Qp, Region, Result};

use crate::{EfaContext, Srd, sys};

/// The interconnect by which each kind of traffic reaches a region, where the device says.
#[doc(alias = "efadv_mr_attr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interconnects {
    /// For receives.
    pub recv: Option<u16>,
    /// For RDMA reads.
    pub rdma_read: Option<u16>,
    /// For incoming RDMA writes.
    pub rdma_recv: Option<u16>,
}

/// The ring of a queue, for code that drives it without libefa, such as a GPU kernel. The pointers
/// are valid as long as the queue is.
#[doc(alias = "efadv_wq_attr", alias = "efadv_cq_attr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ring {
    /// The first entry.
    pub start: Option<NonNull<u8>>,
    /// Bytes from one entry to the next.
    pub stride: u32,
    /// How many entries it has.
    pub entries: u32,
    /// Its doorbell. A CQ may have none.
    pub doorbell: Option<NonNull<u32>>,
    /// The most entries that one doorbell may announce; `None` for a CQ.
    pub max_batch: Option<u32>,
    /// Whether the entries of a send queue carry 64-bit request ids.
    pub wide_ids: bool,
}

// SAFETY: the pointers are only reported, and using one is `unsafe`.
unsafe impl Send for Ring {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ring {}

/// The rings of a queue pair, valid while it lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpRings {
    /// The send queue.
    pub send: Ring,
    /// The receive queue.
    pub recv: Ring,
}

impl Ring {
    fn of_work_queue(raw: &sys::efadv_wq_attr) -> Self {
        Self {
            start: NonNull::new(raw.buffer),
            stride: raw.entry_size,
            entries: raw.num_entries,
            doorbell: NonNull::new(raw.doorbell),
            max_batch: Some(raw.max_batch),
            wide_ids: u32::from(raw.caps) & sys::EFADV_WQ_CAPS_64_BIT_REQ_ID != 0,
        }
    }
}

impl EfaContext {
    /// The largest `send_depth` that goes with the other options of `spec`. Wide entries, for inline
    /// writes or much inline data, halve it.
    ///
    /// # Errors
    /// `Unsupported` before rdma-core 63, and for an option that the device lacks. `InvalidInput` for
    /// more SGEs or inline data than it takes.
    #[doc(alias = "efadv_get_max_sq_depth")]
    pub fn max_send_depth(&self, spec: &Srd) -> Result<u32> {
        let query = self.efadv.efadv_get_max_sq_depth.get()?;
        let settings = provider::settings_of(&spec.spec);
        spec.options.check_entries(self, settings)?;
        let mut attr = sys::efadv_sq_depth_attr {
            flags: if spec.options.inline_writes {
                sys::EFADV_SQ_DEPTH_ATTR_INLINE_WRITE
            } else {
                0
            },
            max_send_sge: settings.send_sge.unwrap_or(1),
            max_inline_data: settings.max_inline.unwrap_or(0),
            ..Default::default()
        };
        let inlen = sys::inlen(&attr);
        // SAFETY: the context is live, and `attr` is a local of that length.
        let depth = unsafe { query(self.as_raw().cast(), &mut attr, inlen) };
        self.depth("efadv_get_max_sq_depth", depth)
    }

    /// The largest `recv_depth` that goes with the `recv_sge` of `spec`.
    ///
    /// # Errors
    /// Those of [`max_send_depth`](Self::max_send_depth).
    #[doc(alias = "efadv_get_max_rq_depth")]
    pub fn max_recv_depth(&self, spec: &Srd) -> Result<u32> {
        let query = self.efadv.efadv_get_max_rq_depth.get()?;
        let settings = provider::settings_of(&spec.spec);
        spec.options.check_entries(self, settings)?;
        let mut attr = sys::efadv_rq_depth_attr { comp_mask: 0, max_recv_sge: settings.recv_sge };
        let inlen = sys::inlen(&attr);
        // SAFETY: the context is live, `attr` is a local of that length, and the count that libefa
        // divides by was found not to be 0.
        let depth = unsafe { query(self.as_raw().cast(), &mut attr, inlen) };
        self.depth("efadv_get_max_rq_depth", depth)
    }

    /// The number of an address handle, by which completions name the senders at its GID.
    ///
    /// # Errors
    /// `WrongDomain` if the handle is another context's.
    #[doc(alias = "efadv_query_ah")]
    pub fn address_number(&self, ah: &Ah) -> Result<u16> {
        self.require_same(ah.context(), "address handle")?;
        address_number(ah)
    }

    /// The interconnects by which the device reaches `region`.
    ///
    /// # Errors
    /// `Unsupported` before rdma-core 50 or if the kernel cannot tell, and `WrongDomain` if the region
    /// is another context's.
    #[doc(alias = "efadv_query_mr")]
    pub fn interconnects(&self, region: &Region) -> Result<Interconnects> {
        let query = self.efadv.efadv_query_mr.get()?;
        let (mr, mut raw) = (region.as_raw().cast::<ibv_mr>(), sys::efadv_mr_attr::default());
        // An indirect key has no registration, and is always another vendor's.
        // SAFETY: the registration is live, and the field never changes.
        if mr.is_null() || unsafe { (*mr).context }.cast::<c_void>() != self.as_raw() {
            return Err(self.error(ErrorKind::WrongDomain, "the region belongs to another context"));
        }
        let inlen = sys::inlen(&raw);
        // SAFETY: the registration is live, and `raw` is a local of that length.
        self.status("efadv_query_mr", || unsafe { query(mr, &mut raw, inlen) })?;
        let valid = |bit: u32, id| (u32::from(raw.ic_id_validity) & bit != 0).then_some(id);
        Ok(Interconnects {
            recv: valid(sys::EFADV_MR_ATTR_VALIDITY_RECV_IC_ID, raw.recv_ic_id),
            rdma_read: valid(sys::EFADV_MR_ATTR_VALIDITY_RDMA_READ_IC_ID, raw.rdma_read_ic_id),
            rdma_recv: valid(sys::EFADV_MR_ATTR_VALIDITY_RDMA_RECV_IC_ID, raw.rdma_recv_ic_id),
        })
    }

    /// The send ring and the receive ring of `qp`.
    ///
    /// # Errors
    /// `Unsupported` before rdma-core 59, and `WrongDomain` if the queue pair is another context's.
    #[doc(alias = "efadv_query_qp_wqs")]
    pub fn qp_rings(&self, qp: &Qp) -> Result<QpRings> {
        let query = self.efadv.efadv_query_qp_wqs.get()?;
        self.require_same(qp.context(), "queue pair")?;
        let [mut send, mut recv] = [sys::efadv_wq_attr::default(); 2];
        let inlen = sys::inlen(&send);
        // SAFETY: the queue pair is live, and both structs are locals of that length.
        self.status("efadv_query_qp_wqs", || unsafe {
            query(qp.as_raw().cast(), &mut send, &mut recv, inlen)
        })?;
        Ok(QpRings { send: Ring::of_work_queue(&send), recv: Ring::of_work_queue(&recv) })
    }

    /// The ring of `cq`.
    ///
    /// # Errors
    /// `Unsupported` before rdma-core 59, and `WrongDomain` if the queue is another context's.
    #[doc(alias = "efadv_query_cq")]
    pub fn cq_ring(&self, cq: &(impl CompletionQueue + ?Sized)) -> Result<Ring> {
        let (query, cq) = (self.efadv.efadv_query_cq.get()?, cq.as_cq());
        self.require_same(cq.context(), "completion queue")?;
        let mut raw = sys::efadv_cq_attr::default();
        let inlen = sys::inlen(&raw);
        // SAFETY: the queue is live, and `raw` is a local of that length.
        self.status("efadv_query_cq", || unsafe { query(cq.as_raw().cast(), &mut raw, inlen) })?;
        Ok(Ring {
            start: NonNull::new(raw.buffer),
            stride: raw.entry_size,
            entries: raw.num_entries,
            doorbell: NonNull::new(raw.doorbell),
            max_batch: None,
            wide_ids: false,
        })
    }

    /// Reads a result that is a depth, or a negated errno.
    fn depth(&self, verb: &'static str, result: c_int) -> Result<u32> {
        result.try_into().map_err(|_| call::failure(verb, result).with_device(self.name()))
    }
}

pub(crate) fn address_number(ah: &Ah) -> Result<u16> {
    let context = ah.context();
    let query = sys::efadv(context, "an address handle's number")?.efadv_query_ah.get()?;
    let mut raw = sys::efadv_ah_attr::default();
    let inlen = sys::inlen(&raw);
    // SAFETY: the handle is live, and `raw` is a local of that length.
    context.status("efadv_query_ah", || unsafe { query(ah.as_raw().cast(), &mut raw, inlen) })?;
    Ok(raw.ahn)
}
