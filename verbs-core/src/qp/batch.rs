//! Extended posting: batches built with `ibv_wr_*`.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use super::post::{Excess, post_failed};
use super::{Destination, Qp, SendFlags, SendWr, SetAddress, Sge};
use crate::device::Context;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::sys;

/// Requests that are being built straight into a send queue, for one doorbell. Dropping it
/// discards them.
///
/// Only on mlx5, EFA and rxe are those the provider's own calls. On other devices the batch collects
/// its requests, and `complete` gives them to `ibv_post_send`.
///
/// ```
/// # use verbs_doctest::*;
/// # let Rig { ctx, pd, .. } = rig("mlx5");
/// # let cq = ctx.create_cq(16)?;
/// # let qp = rdma_verbs::Qp::builder(&pd, Rc::new(), &cq).build()?;
/// # qp.connect(&qp.endpoint()?)?;
/// # let (from, inbox) = (pd.alloc_region(4 * 4096, Access::empty())?, pd.alloc_region(4 * 4096, Access::REMOTE_WRITE)?);
/// # let to = inbox.remote();
/// use rdma_verbs::raw::{SendFlags, SendWr};
///
/// // SAFETY: `from` stays registered until the last request completes, and the queue has room.
/// unsafe {
///     let mut batch = qp.batch()?;
///     for page in 0..4 {
///         let sge = [from.slice(page * 4096..(page + 1) * 4096)?.sge()?];
///         let write = SendWr::write(0, &sge, to.address() + page as u64 * 4096, to.key());
///         batch.push(if page == 3 { write.flags(SendFlags::SIGNALED) } else { write });
///     }
///     batch.complete()?;
/// }
/// # let mut wc = [rdma_verbs::raw::Wc::default()];
/// # while cq.poll(&mut wc)?.is_empty() {}
/// # assert!(wc[0].status().is_success());
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[doc(alias = "ibv_wr_start", alias = "ibv_wr_abort")]
#[derive(Debug)]
#[must_use = "a batch is discarded unless it is completed"]
pub struct Batch<'qp> {
    raw: *mut sys::ibv_qp_ex,
    qp: &'qp Qp,
    /// A request could not be built, so the batch must not be posted.
    fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Excess(Excess),
    /// The provider would send the wrong length.
    UnequalList,
}

/// Calls a function of the `ibv_qp_ex`. The provider sets those of the operations that were asked
/// for, and all the others.
macro_rules! wr {
    ($qp:expr, $function:ident $(, $argument:expr)*) => {
        (*$qp).$function.unwrap_unchecked()($qp $(, $argument)*)
    };
}

/// A batch with neither a guard nor checks, for a [`Worker`](crate::Worker), which has made them.
/// Each method is the `ibv_wr_*` call of its name, and has that call's preconditions.
#[derive(Clone, Copy)]
pub(crate) struct Builder(*mut sys::ibv_qp_ex);

impl Builder {
    #[inline(always)]
    pub(crate) fn of(qp: *mut sys::ibv_qp_ex) -> Self {
        Self(qp)
    }

    #[inline(always)]
    pub(crate) unsafe fn start(self) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_start) }
    }

    #[inline(always)]
    pub(crate) unsafe fn set_id(self, wr_id: u64) {
        // SAFETY: the caller's promise.
        unsafe { (*self.0).wr_id = wr_id }
    }

    /// They hold for all the requests that follow.
    #[inline(always)]
    pub(crate) unsafe fn set_flags(self, flags: SendFlags) {
        // SAFETY: the caller's promise.
        unsafe { (*self.0).wr_flags = flags.bits() }
    }

    #[inline(always)]
    pub(crate) unsafe fn write(self, (address, key): (u64, u32)) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_rdma_write, key, address) }
    }

    #[inline(always)]
    pub(crate) unsafe fn read(self, (address, key): (u64, u32)) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_rdma_read, key, address) }
    }

    #[inline(always)]
    pub(crate) unsafe fn send(self) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_send) }
    }

    #[inline(always)]
    pub(crate) unsafe fn write_imm(self, (address, key): (u64, u32), imm: u32) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_rdma_write_imm, key, address, imm.to_be()) }
    }

    #[inline(always)]
    pub(crate) unsafe fn send_imm(self, imm: u32) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_send_imm, imm.to_be()) }
    }

    #[inline(always)]
    pub(crate) unsafe fn compare_swap(self, (address, key): (u64, u32), [compare, swap]: [u64; 2]) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_atomic_cmp_swp, key, address, compare, swap) }
    }

    #[inline(always)]
    pub(crate) unsafe fn fetch_add(self, (address, key): (u64, u32), amount: u64) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_atomic_fetch_add, key, address, amount) }
    }

    #[inline(always)]
    pub(crate) unsafe fn set_sge_list(self, sges: &[Sge]) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_set_sge_list, sges.len(), sges.as_ptr().cast()) }
    }

    #[inline(always)]
    pub(crate) unsafe fn set_ud_address(self, to: &Destination) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_set_ud_addr, to.ah, to.qp_num, to.key as u32) }
    }

    #[inline(always)]
    pub(crate) unsafe fn set_sge(self, sge: &Sge) {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_set_sge, sge.lkey(), sge.address(), sge.len()) }
    }

    #[inline(always)]
    pub(crate) unsafe fn set_inline(self, bytes: &[u8]) {
        // SAFETY: the caller's promise. The provider only reads the bytes.
        unsafe { wr!(self.0, wr_set_inline_data, bytes.as_ptr().cast_mut().cast(), bytes.len()) }
    }

    /// Returns 0, or a value for [`Self::failure`].
    #[inline(always)]
    pub(crate) unsafe fn complete(self) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { wr!(self.0, wr_complete) }
    }

    #[cold]
    pub(crate) fn failure(context: &Context, result: c_int) -> Error {
        post_failed("ibv_wr_complete", context, result)
    }
}

impl Qp {
    /// Starts a batch.
    ///
    /// # Errors
    /// `Unsupported` unless the queue pair [is extended](Self::is_extended).
    ///
    /// # Safety
    /// The provider holds a spinlock until the batch is completed or dropped. Until then this thread
    /// must not post to or modify this queue pair in any other way, or poll its CQ, and no other
    /// thread may modify it. The batch must not be leaked.
    #[inline]
    pub unsafe fn batch(&self) -> Result<Batch<'_>> {
        let raw = self.posting.extended;
        if raw.is_null() {
            return Err(self.not_extended());
        }
        // SAFETY: the queue pair is live and extended.
        unsafe { wr!(raw, wr_start) };
        Ok(Batch { raw, qp: self, fault: None })
    }

    /// The `ibv_qp_ex`, unless the provider adds up the lengths of a list wrongly.
    pub(crate) fn for_builder(&self) -> Option<NonNull<sys::ibv_qp_ex>> {
        NonNull::new(self.posting.extended).filter(|_| !self.posting.lists_are_broken)
    }

    /// The vendor's function that addresses a request, if it has one, and its first argument.
    #[inline]
    pub(crate) fn address_setter(&self) -> Option<(SetAddress, *mut c_void)> {
        self.posting.set_address
    }

    #[cold]
    fn not_extended(&self) -> Error {
        self.context().require_data_path("posting").err().unwrap_or_else(|| {
            self.context().error(ErrorKind::Unsupported, "this is a classic QP; use `post_send`")
        })
    }
}

impl Batch<'_> {
    /// Builds one request. A fault in it is reported by [`complete`](Self::complete).
    ///
    /// # Safety
    /// As for [`Qp::post_send`]. Besides:
    /// - The operation is among the queue pair's [`ops`](super::QpCaps::ops).
    /// - The request is [addressed](SendWr::to) if and only if the transport is not connected.
    /// - The send queue has room. On a full one libmlx5 overwrites a request that is in flight.
    #[doc(alias = "ibv_wr_send", alias = "ibv_wr_rdma_write")]
    #[doc(alias = "ibv_wr_rdma_read", alias = "ibv_wr_set_sge")]
    #[inline(always)]
    pub unsafe fn push(&mut self, request: SendWr<'_>) {
        let (qp, wr) = (self.raw, &request.raw);
        // SAFETY: the batch is started, the caller vouches for the request, and the opcode says
        // which members of the unions the request's constructor set.
        unsafe {
            (*qp).wr_id = wr.wr_id;
            (*qp).wr_flags = wr.send_flags;
            let (rdma, atomic, imm) = (&wr.wr.rdma, &wr.wr.atomic, wr.__bindgen_anon_1.imm_data);
            match wr.opcode {
                sys::IBV_WR_RDMA_WRITE => wr!(qp, wr_rdma_write, rdma.rkey, rdma.remote_addr),
                sys::IBV_WR_RDMA_WRITE_WITH_IMM => {
                    wr!(qp, wr_rdma_write_imm, rdma.rkey, rdma.remote_addr, imm);
                }
                sys::IBV_WR_SEND => wr!(qp, wr_send),
                sys::IBV_WR_SEND_WITH_IMM => wr!(qp, wr_send_imm, imm),
                sys::IBV_WR_RDMA_READ => wr!(qp, wr_rdma_read, rdma.rkey, rdma.remote_addr),
                sys::IBV_WR_ATOMIC_CMP_AND_SWP => {
                    let (compare, swap) = (atomic.compare_add, atomic.swap);
                    wr!(qp, wr_atomic_cmp_swp, atomic.rkey, atomic.remote_addr, compare, swap);
                }
                sys::IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    let amount = atomic.compare_add;
                    wr!(qp, wr_atomic_fetch_add, atomic.rkey, atomic.remote_addr, amount);
                }
                _ => unreachable!("no constructor of a request gives another opcode"),
            }
            if !request.to.ah.is_null() {
                let to = request.to;
                match self.qp.posting.set_address {
                    Some(_) => set_vendor_address(self.qp, to.ah, to.qp_num, to.key),
                    None => wr!(qp, wr_set_ud_addr, to.ah, to.qp_num, to.key as u32),
                }
            }
            match (request.local(), wr.send_flags & sys::IBV_SEND_INLINE != 0) {
                (&[one], false) => wr!(qp, wr_set_sge, one.lkey(), one.address(), one.len()),
                (&[one], true) if one.len() <= self.qp.caps.max_inline => {
                    wr!(qp, wr_set_inline_data, pointer(&one), one.len() as usize);
                }
                (list, false) => self.fault = self.fault.or(set_list(self.qp, list)),
                (list, true) => self.fault = self.fault.or(set_inline_list(self.qp, list)),
            }
        }
    }

    /// Posts the batch and rings the doorbell.
    ///
    /// After an error, mlx5 and EFA have posted nothing. rxe can fail at the doorbell with the
    /// requests queued, and other providers may have posted some, so there their memory is free only
    /// once the queue pair is destroyed.
    ///
    /// # Errors
    /// `TooManySges`, `InlineTooLong` or `QueueFull`. `Unsupported` for SGEs of unequal size on rxe
    /// before rdma-core 64.
    #[doc(alias = "ibv_wr_complete")]
    #[inline]
    pub fn complete(self) -> Result<()> {
        let (raw, qp) = (self.raw, self.qp);
        if let Some(fault) = self.fault {
            return Err(fault.error(qp));
        }
        let _completed = ManuallyDrop::new(self);
        // SAFETY: the batch is started, and this ends it.
        match unsafe { wr!(raw, wr_complete) } {
            0 => Ok(()),
            result => Err(Builder::failure(qp.context(), result)),
        }
    }

    /// The `struct ibv_qp_ex *`, for building requests that are not wrapped here. Those must be among
    /// the queue pair's [`send_ops`](super::QpBuilder::send_ops), and then it is the provider's own.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.cast()
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the batch is started, and this ends it.
        unsafe { wr!(self.raw, wr_abort) }
    }
}

/// It takes the destination in parts, so that callers need not keep that in memory. That saves up to
/// 3 instructions for each request on EFA.
///
/// # Safety
/// A request is being built on `qp`, and the handle is alive.
#[inline(never)]
unsafe fn set_vendor_address(qp: &Qp, ah: *mut sys::ibv_ah, qp_num: u32, key: u64) {
    if let Some((set, vendor)) = qp.posting.set_address {
        // SAFETY: the caller's promise.
        unsafe { set(vendor, &Destination { ah, qp_num, key }) }
    }
}

#[inline(always)]
fn pointer(sge: &Sge) -> *mut c_void {
    with_exposed_provenance_mut(sge.address() as usize)
}

/// # Safety
/// A request is being built on `qp`, and the SGEs are as [`Qp::post_send`] requires.
unsafe fn set_list(qp: &Qp, list: &[Sge]) -> Option<Fault> {
    // SAFETY: the caller's promise.
    unsafe { wr!(qp.posting.extended, wr_set_sge_list, list.len(), list.as_ptr().cast()) };
    let unequal = || list.iter().any(|sge| sge.len() != list[0].len());
    let excess = Excess::of_sges(list.len(), qp.caps.send_sge).map(Fault::Excess);
    excess.or((qp.posting.lists_are_broken && unequal()).then_some(Fault::UnequalList))
}

/// Gathers the SGEs here, which gives the same request and avoids rxe's broken
/// `ibv_wr_set_inline_data_list`.
///
/// # Safety
/// A request is being built on `qp`, and the SGEs are readable.
unsafe fn set_inline_list(qp: &Qp, list: &[Sge]) -> Option<Fault> {
    let total: usize = list.iter().map(|sge| sge.len() as usize).sum();
    // One byte too many is enough for the provider to refuse the request.
    let total = total.min(qp.caps.max_inline as usize + 1);
    let (mut small, mut large) = ([0u8; 1024], Vec::new());
    let bytes = small.get_mut(..total).unwrap_or_else(|| {
        large.resize(total, 0);
        &mut large
    });
    let mut filled = 0;
    for sge in list {
        let len = (sge.len() as usize).min(total - filled);
        // SAFETY: the SGE is readable, and `len` bytes are left in `bytes`.
        unsafe { bytes[filled..].as_mut_ptr().copy_from(pointer(sge).cast(), len) };
        filled += len;
    }
    // SAFETY: the caller's promise. The provider copies the bytes before it returns.
    unsafe { wr!(qp.posting.extended, wr_set_inline_data, bytes.as_mut_ptr().cast(), total) };
    Excess::of_inline(list, qp.caps.max_inline).map(Fault::Excess)
}

impl Fault {
    #[cold]
    fn error(self, qp: &Qp) -> Error {
        if let Self::Excess(excess) = self {
            return excess.error("ibv_wr_complete", qp.context());
        }
        let cause = "rxe before rdma-core 64 sends the wrong length for SGEs of unequal size";
        qp.context()
            .error(ErrorKind::Unsupported, cause)
            .with_verb("ibv_wr_set_sge_list")
            .with_remedy("nothing was posted; use `post_send`")
    }
}
