//! `ibv_start_poll` on top of `ibv_poll_cq`, for a provider whose own
//! [misreads receives](crate::quirks::Quirks::misreads_recv_opcodes).
//!
//! A [`Poll`](super::Poll) calls these through an `ibv_cq_ex` of our own, so it needs no test for them.
//! Each has the contract of its namesake in C, and is given what [`ClassicPoll::as_raw`] returned.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::Arc;

use super::PollCq;
use crate::sys::spin::SpinLock;
use crate::sys::{self, ibv_cq_ex};

/// The poll of one CQ.
#[repr(C)]
pub(super) struct ClassicPoll {
    cq_ex: UnsafeCell<ibv_cq_ex>,
    cq: *mut sys::ibv_cq,
    poll_cq: PollCq,
    /// Held from the start of a poll to its end.
    lock: SpinLock,
    current: UnsafeCell<sys::ibv_wc>,
}

// SAFETY: the cells are written only under the lock, and the provider locks its CQ itself.
unsafe impl Send for ClassicPoll {}
// SAFETY: as for `Send`.
unsafe impl Sync for ClassicPoll {}

/// A function that reads a field of the current completion.
macro_rules! reader {
    ($type:ty, $($field:ident).+) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the poll is at a completion, so this thread has the lock.
            unsafe { (*ClassicPoll::of(cq).current.get()).$($field).+ as $type }
        }
        Some(read)
    }};
}

impl ClassicPoll {
    /// `poll_cq` is the `ibv_poll_cq` of `cq`.
    pub(super) fn new(cq: *mut sys::ibv_cq, poll_cq: PollCq) -> Arc<Self> {
        let cq_ex = UnsafeCell::new(ibv_cq_ex {
            start_poll: Some(start),
            next_poll: Some(next),
            end_poll: Some(end),
            read_opcode: reader!(u32, opcode),
            read_vendor_err: reader!(u32, vendor_err),
            read_byte_len: reader!(u32, byte_len),
            read_imm_data: reader!(u32, __bindgen_anon_1.imm_data),
            read_qp_num: reader!(u32, qp_num),
            read_src_qp: reader!(u32, src_qp),
            read_wc_flags: reader!(u32, wc_flags),
            read_slid: reader!(u32, slid),
            read_sl: reader!(u8, sl),
            ..Default::default()
        });
        let (lock, current) = Default::default();
        Arc::new(Self { cq_ex, cq, poll_cq, lock, current })
    }

    pub(super) fn as_raw(self: &Arc<Self>) -> *mut ibv_cq_ex {
        Arc::as_ptr(self).cast_mut().cast()
    }

    /// # Safety
    /// `cq` is the first field of a value that outlives the result.
    unsafe fn of<'a>(cq: *mut ibv_cq_ex) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*cq.cast() }
    }
}

unsafe extern "C" fn start(cq: *mut ibv_cq_ex, _: *mut sys::ibv_poll_cq_attr) -> c_int {
    // SAFETY: the CQ is live, and the poll has started once the lock is taken.
    unsafe {
        ClassicPoll::of(cq).lock.lock();
        let result = next(cq);
        if result != 0 {
            end(cq);
        }
        result
    }
}

unsafe extern "C" fn next(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the poll is started, so this thread has the lock, and `wc` has room for one completion.
    unsafe {
        let poll = ClassicPoll::of(cq);
        let wc = poll.current.get();
        let count = (poll.poll_cq)(poll.cq, 1, wc);
        ((*cq).wr_id, (*cq).status) = ((*wc).wr_id, (*wc).status);
        match count {
            0 => libc::ENOENT,
            1 => 0,
            error => error,
        }
    }
}

unsafe extern "C" fn end(cq: *mut ibv_cq_ex) {
    // SAFETY: the CQ is live.
    unsafe { ClassicPoll::of(cq) }.lock.unlock();
}
