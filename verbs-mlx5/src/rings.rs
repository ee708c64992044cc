//! Where a queue's memory and doorbells are, for code that drives it without libmlx5.
//!
//! Asking is safe, because the answers are only addresses. They are valid while the queue lives.

use std::ffi::c_void;

use verbs_core::provider::ContextExt;
use verbs_core::{CompletionQueue, Context, Cq, ErrorKind, Qp, Result, Srq, Transport};

use crate::sys;

/// A circular array that the CPU and the device share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ring {
    /// The first entry.
    pub start: *mut u8,
    /// How many entries it has: a power of two, or 0 for a queue that is absent.
    pub entries: u32,
    /// Bytes from one entry to the next.
    pub stride: u32,
}

/// The rings and doorbells of a queue pair, valid while it lives.
///
/// libmlx5 keeps its own counters, so a ring that you post to must not be posted to through the
/// library as well, and its completions must be read from a [`CqRing`].
#[doc(alias = "mlx5dv_qp")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpRings {
    /// The send queue, in basic blocks of 64 bytes. A request takes one or more.
    pub send: Ring,
    /// The receive queue.
    pub recv: Ring,
    /// Two big-endian counters: receives posted, then send blocks posted, both modulo 65536.
    pub doorbell_record: *mut u32,
    /// The device register that takes the first 8 bytes of the last request. Queue pairs share
    /// registers, unless they are on different thread domains.
    pub doorbell: *mut c_void,
    /// Bytes in each half of that register, which can take a whole request; 0 without BlueFlame.
    pub blueflame_size: u32,
    /// The offset at which the context's command descriptor maps the register's page.
    pub uar_mmap_offset: Option<i64>,
    /// The number that goes into each request's control segment.
    pub qp_num: u32,
}

/// The ring and doorbells of a completion queue, from [`Mlx5Cq::ring`](crate::Mlx5Cq::ring), valid
/// while it lives.
#[doc(alias = "mlx5dv_cq")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqRing {
    /// The entries. One of 128 bytes has its fields in its second half.
    pub ring: Ring,
    /// Two big-endian words: entries consumed, modulo 2^24, then the arming request.
    pub doorbell_record: *mut u32,
    /// The device page through which the queue is armed.
    pub uar: *mut c_void,
    /// The device's number for the queue.
    pub cq_num: u32,
}

/// The ring and doorbell record of a shared receive queue, valid while it lives. Its free entries
/// form a list, linked through each entry's first segment.
#[doc(alias = "mlx5dv_srq")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqRing {
    /// The first entry.
    pub start: *mut u8,
    /// Bytes from one entry to the next.
    pub stride: u32,
    /// The first free entry, when this was asked for.
    pub head: u32,
    /// The last free entry, when this was asked for.
    pub tail: u32,
    /// A big-endian counter of the receives posted, modulo 65536.
    pub doorbell_record: *mut u32,
    /// The device's number for the queue.
    pub srq_num: Option<u32>,
}

macro_rules! only_addresses {
    ($($name:ty),*) => {$(
        // SAFETY: the type has no methods that follow its pointers.
        unsafe impl Send for $name {}
        // SAFETY: as for `Send`.
        unsafe impl Sync for $name {}
    )*};
}

only_addresses!(Ring, QpRings, CqRing, SrqRing);

/// # Safety
/// The member of `object` that `kind` names has a live object of `context`, and room for the answer.
pub(crate) unsafe fn init_obj(
    context: &Context,
    object: &mut sys::mlx5dv_obj,
    kind: u32,
) -> Result<()> {
    let init = sys::functions_for(context.device())?.mlx5dv_init_obj.get()?;
    // SAFETY: the caller's promise, and the context is an mlx5 one.
    context.status("mlx5dv_init_obj", || unsafe { init(object, kind.into()) })
}

impl QpRings {
    /// The rings of `qp`, which may be any queue pair of an mlx5 device but a DC target.
    ///
    /// # Errors
    /// `Unsupported` on another vendor's device, and `InvalidInput` for a DC target.
    #[doc(alias = "mlx5dv_init_obj")]
    pub fn of(qp: &Qp) -> Result<Self> {
        // libmlx5 would follow a null pointer to the doorbell register.
        if qp.caps().transport == Transport::Dct {
            let cause = "a DC target has no rings; it receives through its SRQ";
            return Err(qp.context().error(ErrorKind::InvalidInput, cause));
        }
        let offset = u64::from(sys::MLX5DV_QP_MASK_UAR_MMAP_OFFSET);
        let mut out = sys::mlx5dv_qp { comp_mask: offset, ..Default::default() };
        let mut object = sys::mlx5dv_obj::default();
        (object.qp.in_, object.qp.out) = (qp.as_raw().cast(), &raw mut out);
        // SAFETY: the queue pair is live, and `out` is a local.
        unsafe { init_obj(qp.context(), &mut object, sys::MLX5DV_OBJ_QP) }?;
        Ok(Self {
            send: Ring { start: out.sq.buf.cast(), entries: out.sq.wqe_cnt, stride: out.sq.stride },
            recv: Ring { start: out.rq.buf.cast(), entries: out.rq.wqe_cnt, stride: out.rq.stride },
            doorbell_record: out.dbrec,
            doorbell: out.bf.reg,
            blueflame_size: out.bf.size,
            uar_mmap_offset: (out.comp_mask & offset != 0).then_some(out.uar_mmap_offset),
            qp_num: qp.qp_num(),
        })
    }
}

impl CqRing {
    /// Takes the ring from libmlx5, which stops purging it when a queue pair is reset or destroyed.
    ///
    /// # Safety
    /// The library never polls `cq` again, and no other thread is polling it now.
    pub(crate) unsafe fn take(cq: &Cq) -> Result<Self> {
        let mut out = sys::mlx5dv_cq::default();
        let mut object = sys::mlx5dv_obj::default();
        (object.cq.in_, object.cq.out) = (cq.as_raw().cast(), &raw mut out);
        // SAFETY: the queue is live, and `out` is a local.
        unsafe { init_obj(cq.context(), &mut object, sys::MLX5DV_OBJ_CQ) }?;
        Ok(Self {
            ring: Ring { start: out.buf.cast(), entries: out.cqe_cnt, stride: out.cqe_size },
            doorbell_record: out.dbrec,
            uar: out.cq_uar,
            cq_num: out.cqn,
        })
    }
}

impl SrqRing {
    /// The ring of `srq`, which may be any shared receive queue of an mlx5 device.
    ///
    /// # Errors
    /// `Unsupported` on another vendor's device.
    #[doc(alias = "mlx5dv_init_obj")]
    pub fn of(srq: &Srq) -> Result<Self> {
        let number = u64::from(sys::MLX5DV_SRQ_MASK_SRQN);
        let mut out = sys::mlx5dv_srq { comp_mask: number, ..Default::default() };
        let mut object = sys::mlx5dv_obj::default();
        (object.srq.in_, object.srq.out) = (srq.as_raw().cast(), &raw mut out);
        // SAFETY: the queue is live, and `out` is a local.
        unsafe { init_obj(srq.context(), &mut object, sys::MLX5DV_OBJ_SRQ) }?;
        Ok(Self {
            start: out.buf.cast(),
            stride: out.stride,
            head: out.head,
            tail: out.tail,
            doorbell_record: out.dbrec,
            srq_num: (out.comp_mask & number != 0).then_some(out.srqn),
        })
    }
}
