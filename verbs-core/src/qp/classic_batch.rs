//! `ibv_wr_*` on top of `ibv_post_send`, for providers that
//! [are not proven](crate::quirks::Quirks::is_proven).
//!
//! A [`Batch`](super::Batch) calls these through an `ibv_qp_ex` of our own, so it needs no test for
//! them. Each has the contract of its namesake in C, and is given what [`ClassicBatch::as_raw`] returned.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use super::post::Post;
use super::{Destination, SendFlags, SendWr, Sge};
use crate::memory::RemoteKey;
use crate::sys::spin::SpinLock;
use crate::sys::{self, ibv_qp_ex};

/// The batch of one queue pair.
#[repr(C)]
pub(super) struct ClassicBatch {
    qp_ex: UnsafeCell<ibv_qp_ex>,
    qp: *mut sys::ibv_qp,
    post: Post<sys::ibv_send_wr>,
    /// Held from the start of a batch to its end.
    lock: SpinLock,
    built: UnsafeCell<Built>,
}

// SAFETY: the cells are used only under the lock, and the provider locks its queue pair itself.
unsafe impl Send for ClassicBatch {}
// SAFETY: as for `Send`.
unsafe impl Sync for ClassicBatch {}

/// The vectors move as they grow, so nothing points into them until the batch is complete.
#[derive(Default)]
struct Built {
    requests: Vec<SendWr<'static>>,
    /// Those of each request in turn. An inline one has an offset into `inline` for its address.
    sges: Vec<Sge>,
    inline: Vec<u8>,
}

impl ClassicBatch {
    /// `post` is the `ibv_post_send` of `qp`.
    pub(super) fn new(qp: *mut sys::ibv_qp, post: Post<sys::ibv_send_wr>) -> Arc<Self> {
        let qp_ex = UnsafeCell::new(ibv_qp_ex {
            wr_start: Some(start),
            wr_send: Some(send),
            wr_send_imm: Some(send_imm),
            wr_rdma_write: Some(write),
            wr_rdma_write_imm: Some(write_imm),
            wr_rdma_read: Some(read),
            wr_atomic_cmp_swp: Some(compare_swap),
            wr_atomic_fetch_add: Some(fetch_add),
            wr_set_ud_addr: Some(set_ud_address),
            wr_set_sge: Some(set_sge),
            wr_set_sge_list: Some(set_sge_list),
            wr_set_inline_data: Some(set_inline),
            wr_complete: Some(complete),
            wr_abort: Some(abort),
            ..Default::default()
        });
        Arc::new(Self { qp_ex, qp, post, lock: SpinLock::default(), built: UnsafeCell::default() })
    }

    pub(super) fn as_raw(self: &Arc<Self>) -> *mut ibv_qp_ex {
        Arc::as_ptr(self).cast_mut().cast()
    }
}

impl Built {
    /// # Safety
    /// This thread has started a batch on `qp`, and the result is dropped before the next call.
    unsafe fn of<'a>(qp: *mut ibv_qp_ex) -> &'a mut Self {
        // SAFETY: the caller's promise, so this thread has the lock.
        unsafe { &mut *(*qp.cast::<ClassicBatch>()).built.get() }
    }

    fn add_sges(&mut self, sges: &[Sge], is_inline: bool) {
        if let Some(SendWr { raw, .. }) = self.requests.last_mut() {
            raw.num_sge = raw.num_sge.saturating_add(sges.len().try_into().unwrap_or(i32::MAX));
            raw.send_flags |= if is_inline { sys::IBV_SEND_INLINE } else { 0 };
            self.sges.extend_from_slice(sges);
        }
    }

    /// Chains the requests, points them to their SGEs, and returns the first.
    fn link(&mut self) -> Option<*mut sys::ibv_send_wr> {
        let bytes = self.inline.as_ptr().expose_provenance() as u64;
        let mut sges = self.sges.as_mut_slice();
        let mut next = ptr::null_mut();
        for SendWr { raw, .. } in self.requests.iter_mut().rev() {
            let own = sges.split_off_mut(sges.len() - raw.num_sge as usize..)?;
            if raw.send_flags & sys::IBV_SEND_INLINE != 0 {
                own.iter_mut().for_each(|sge| *sge = Sge::new(bytes + sge.address(), sge.len(), 0));
            }
            (raw.sg_list, raw.next) = (own.as_mut_ptr().cast(), next);
            next = raw;
        }
        (!next.is_null()).then_some(next)
    }
}

/// # Safety
/// This thread has started a batch on `qp`.
unsafe fn begin(qp: *mut ibv_qp_ex, request: impl FnOnce(u64) -> SendWr<'static>) {
    // SAFETY: the caller's promise.
    unsafe {
        let flags = SendFlags::from_bits_retain((*qp).wr_flags) - SendFlags::INLINE;
        Built::of(qp).requests.push(request((*qp).wr_id).flags(flags));
    }
}

/// Defines the calls that begin a request.
macro_rules! requests {
    ($($name:ident($($argument:ident: $type:ty),*) = $request:expr;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: the batch is started.
            unsafe { begin(qp, $request) }
        }
    )*};
}

requests! {
    send() = |id| SendWr::send(id, &[]);
    send_imm(imm: u32) = |id| SendWr::send(id, &[]).with_imm(u32::from_be(imm));
    write(key: u32, at: u64) = |id| SendWr::write(id, &[], at, RemoteKey::from_raw(key));
    write_imm(key: u32, at: u64, imm: u32) =
        |id| SendWr::write(id, &[], at, RemoteKey::from_raw(key)).with_imm(u32::from_be(imm));
    read(key: u32, at: u64) = |id| SendWr::read(id, &[], at, RemoteKey::from_raw(key));
    compare_swap(key: u32, at: u64, compare: u64, swap: u64) = |id| {
        let request = SendWr::new(sys::IBV_WR_ATOMIC_CMP_AND_SWP, id, &[]);
        request.atomic(at, RemoteKey::from_raw(key), compare, swap)
    };
    fetch_add(key: u32, at: u64, amount: u64) = |id| {
        let request = SendWr::new(sys::IBV_WR_ATOMIC_FETCH_AND_ADD, id, &[]);
        request.atomic(at, RemoteKey::from_raw(key), amount, 0)
    };
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the `ibv_qp_ex` is the first field of a live `ClassicBatch`.
    unsafe { &(*qp.cast::<ClassicBatch>()).lock }.lock();
}

unsafe extern "C" fn set_ud_address(
    qp: *mut ibv_qp_ex,
    ah: *mut sys::ibv_ah,
    qp_num: u32,
    qkey: u32,
) {
    // SAFETY: the batch is started.
    if let Some(request) = unsafe { Built::of(qp) }.requests.last_mut() {
        *request = request.to_destination(Destination { ah, qp_num, key: qkey.into() });
    }
}

unsafe extern "C" fn set_sge(qp: *mut ibv_qp_ex, lkey: u32, address: u64, len: u32) {
    // SAFETY: the batch is started.
    unsafe { Built::of(qp) }.add_sges(&[Sge::new(address, len, lkey)], false);
}

unsafe extern "C" fn set_sge_list(qp: *mut ibv_qp_ex, count: usize, sges: *const sys::ibv_sge) {
    if count > 0 {
        // SAFETY: the batch is started, and the caller has that many SGEs.
        unsafe { Built::of(qp).add_sges(slice::from_raw_parts(sges.cast(), count), false) }
    }
}

unsafe extern "C" fn set_inline(qp: *mut ibv_qp_ex, bytes: *mut c_void, len: usize) {
    if len > 0 {
        // SAFETY: the batch is started, and the caller has that many bytes.
        let (built, bytes) = unsafe { (Built::of(qp), slice::from_raw_parts(bytes.cast(), len)) };
        built.add_sges(&[Sge::new(built.inline.len() as u64, Sge::inline(bytes).len(), 0)], true);
        built.inline.extend_from_slice(bytes);
    }
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the batch is started, and what the requests point to stays until it ends.
    unsafe {
        let batch = &*qp.cast::<ClassicBatch>();
        let post = |first| (batch.post)(batch.qp, first, &mut ptr::null_mut());
        let result = Built::of(qp).link().map_or(0, post);
        abort(qp);
        result
    }
}

unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the batch is started, and this ends it.
    unsafe {
        let Built { requests, sges, inline } = Built::of(qp);
        requests.clear();
        sges.clear();
        inline.clear();
        (*qp.cast::<ClassicBatch>()).lock.unlock();
    }
}
