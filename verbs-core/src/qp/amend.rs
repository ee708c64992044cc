//! Classic posts for providers that [are not proven](Quirks::is_proven). These functions take the place
//! of the provider's own and call them, so the other providers pay nothing.
//!
//! libirdma, liberdma and libcxgb4 read the first SGE of a list that has none, and libirdma posts it.
//! libbnxt_re before rdma-core 50 gives an empty request the length of the one before it in the list.
//! libmlx4 reports a full SRQ as -1, and sets no errno. libmana counts a list's receives in a byte, and
//! rings no doorbell for 256.
//!
//! Each function has the contract of its namesake in C, and the provider has that function.

use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};

use super::Sge;
use super::post::Post;
use crate::quirks::Quirks;
use crate::sys::{IBV_SEND_FENCE as FENCE, IBV_SEND_INLINE as INLINE};
use crate::sys::{ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_srq};

/// What a list without SGEs points to. No provider writes to a list.
fn no_sges() -> *mut ibv_sge {
    static EMPTY: Sge = Sge::new(0, 0, 0);
    (&raw const EMPTY).cast_mut().cast()
}

fn as_errno(result: c_int) -> c_int {
    if result == -1 { libc::ENOMEM } else { result }
}

/// A queue pair's `ibv_post_send` and `ibv_post_recv`.
pub(super) fn functions(quirks: &Quirks) -> (Post<ibv_send_wr>, Post<ibv_recv_wr>) {
    let send = if quirks.merges_write_and_send {
        post_send::<{ INLINE | FENCE }, 0>
    } else if quirks.most_inline == 0 {
        post_send::<INLINE, INLINE>
    } else {
        post_send::<0, 0>
    };
    (send, if quirks.empty_recv_needs_sge { post_recv::<1> } else { post_recv::<0> })
}

/// A request that is empty, or has one of the flags `APART`, is posted by itself. If it has data and
/// one of the flags `REFUSED`, it is refused instead.
unsafe extern "C" fn post_send<const APART: u32, const REFUSED: u32>(
    qp: *mut ibv_qp,
    mut first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the queue pair is live, and the list is the caller's to change until this returns.
    unsafe {
        let post = (*(*qp).context).ops.post_send.unwrap_unchecked();
        let is_usual = |wr: *mut ibv_send_wr| {
            !wr.is_null() && (*wr).num_sge > 0 && (*wr).send_flags & APART == 0
        };
        while !first.is_null() {
            let mut last = first;
            let result = if is_usual(first) {
                while is_usual((*last).next) {
                    last = (*last).next;
                }
                let rest = std::mem::replace(&mut (*last).next, null_mut());
                let result = post(qp, first, bad);
                (*last).next = rest;
                result
            } else if (*first).send_flags & REFUSED != 0 && (*first).num_sge > 0 {
                *bad = first;
                libc::EINVAL
            } else {
                let sg_list = if (*first).num_sge == 0 { no_sges() } else { (*first).sg_list };
                let mut copy = ibv_send_wr { next: null_mut(), sg_list, ..*first };
                let mut named = null_mut();
                let result = post(qp, &mut copy, &mut named);
                *bad = if named.is_null() { named } else { first };
                result
            };
            if result != 0 {
                return as_errno(result);
            }
            first = (*last).next;
        }
    }
    0
}

/// A receive without SGEs is posted with `EMPTY` empty ones, which is 0 or 1.
unsafe extern "C" fn post_recv<const EMPTY: c_int>(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue pair is live, and the list is the caller's to change.
    unsafe {
        // libbnxt_re and libcxgb4 would follow a null pointer to the receive queue.
        if !(*qp).srq.is_null() {
            *bad = first;
            return libc::EINVAL;
        }
        fill_empty_lists(first, EMPTY);
        let result = post_in_parts(qp, first, bad);
        if EMPTY > 0 {
            fill_empty_lists(first, 0);
        }
        as_errno(result)
    }
}

/// `ibv_post_recv`, with no more receives in a call than a byte counts.
unsafe fn post_in_parts(
    qp: *mut ibv_qp,
    mut first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    let mut result = 0;
    while result == 0 && !first.is_null() {
        // SAFETY: the queue pair is live, and the list is the caller's to change until this returns.
        unsafe {
            let mut last = first;
            for _ in 1..u8::MAX {
                let Some(next) = NonNull::new((*last).next) else { break };
                last = next.as_ptr();
            }
            let rest = std::mem::replace(&mut (*last).next, null_mut());
            result = (*(*qp).context).ops.post_recv.unwrap_unchecked()(qp, first, bad);
            ((*last).next, first) = (rest, rest);
        }
    }
    result
}

pub(crate) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue is live, and the list is the caller's to change.
    unsafe {
        fill_empty_lists(first, 0);
        as_errno((*(*srq).context).ops.post_srq_recv.unwrap_unchecked()(srq, first, bad))
    }
}

/// Gives `count` empty SGEs to each receive that has none of its own.
///
/// # Safety
/// The receives from `at` on are the caller's to change, and `count` is 0 or 1.
unsafe fn fill_empty_lists(mut at: *mut ibv_recv_wr, count: c_int) {
    while !at.is_null() {
        // SAFETY: the caller's promise.
        unsafe {
            if (*at).num_sge == 0 || (*at).sg_list == no_sges() {
                ((*at).sg_list, (*at).num_sge) = (no_sges(), count);
            }
            at = (*at).next;
        }
    }
}
