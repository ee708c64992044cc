//! Extended polling: reading completions in place.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::time::{Duration, SystemTime};

use super::{Cq, NextPoll, StartPoll, WcFlags, WcOpcode, WcStatus};
use crate::error::Result;
use crate::quirks::Quirks;
use crate::sys;
use crate::sys::fd::{Deadline, Naps};

/// How long a poll waits for the kernel to finish an update of the wall clock.
const CLOCK_PATIENCE: Duration = Duration::from_secs(1);

pub(super) unsafe extern "C" fn refuse_poll(
    _: *mut sys::ibv_cq,
    _: c_int,
    _: *mut sys::ibv_wc,
) -> c_int {
    -libc::EOPNOTSUPP
}

unsafe extern "C" fn refuse_start(_: *mut sys::ibv_cq_ex, _: *mut sys::ibv_poll_cq_attr) -> c_int {
    libc::EOPNOTSUPP
}

/// `ibv_next_poll` for [providers whose own is broken](Quirks::next_poll_is_broken). Unlike the
/// real one, it has ended the poll when it fails.
unsafe extern "C" fn restart(cq: *mut sys::ibv_cq_ex) -> c_int {
    // SAFETY: the queue is in a poll, and `functions` checked both pointers.
    unsafe {
        (*cq).end_poll.unwrap_unchecked()(cq);
        (*cq).start_poll.unwrap_unchecked()(cq, &mut sys::ibv_poll_cq_attr::default())
    }
}

/// `ibv_start_poll` for a queue with wall-clock stamps. libmlx5 gives `EBUSY` while the kernel updates
/// the clock, and leaves the completion. Taking that for an empty queue would lose the completion in
/// a destroy, or sleep with it there.
unsafe extern "C" fn start_after_clock_update(
    cq: *mut sys::ibv_cq_ex,
    attr: *mut sys::ibv_poll_cq_attr,
) -> c_int {
    let (mut deadline, mut naps) = (None, Naps::default());
    loop {
        // SAFETY: the arguments are the caller's, and `functions` checked the pointer.
        let result = unsafe { (*cq).start_poll.unwrap_unchecked()(cq, attr) };
        if result != libc::EBUSY
            || !naps.take(*deadline.get_or_insert_with(|| Deadline::after(CLOCK_PATIENCE)))
        {
            return result;
        }
    }
}

/// The functions that start and advance a poll. Unless the queue has everything that a [`Poll`]
/// calls without checking, the start is a refusal.
pub(super) fn functions(
    cq: Option<&sys::ibv_cq_ex>,
    quirks: &Quirks,
    wall_clock: bool,
) -> (StartPoll, NextPoll) {
    let complete = |cq: &sys::ibv_cq_ex| {
        cq.end_poll?;
        cq.read_opcode.and(cq.read_vendor_err).and(cq.read_wc_flags)?;
        cq.read_byte_len.and(cq.read_imm_data).and(cq.read_qp_num).and(cq.read_src_qp)?;
        cq.read_slid.and(cq.read_sl)?;
        let start =
            cq.start_poll.map(|own| if wall_clock { start_after_clock_update } else { own })?;
        Some((start, if quirks.next_poll_is_broken { restart } else { cq.next_poll? }))
    };
    cq.and_then(complete).unwrap_or((refuse_start, restart))
}

/// Gives a queue that was created without source LIDs and service levels readers that say 0. libmlx4
/// leaves those pointers uninitialised.
///
/// # Safety
/// The queue is live and extended, and nothing else uses it yet.
pub(super) unsafe fn blank_source_lid(cq: *mut sys::ibv_cq_ex) {
    extern "C" fn blank<T: Default>(_: *mut sys::ibv_cq_ex) -> T {
        T::default()
    }
    // SAFETY: the caller's promise.
    unsafe {
        (*cq).read_slid = Some(blank);
        (*cq).read_sl = Some(blank);
    }
}

impl Cq {
    /// Has each poll end and restart at every entry, or no longer, on a provider that
    /// [needs that](Quirks::keeps_orphaned_completions) only for some entries.
    pub(crate) fn set_restarts(&mut self, restarts: bool) {
        if self.extended {
            // SAFETY: the queue is live and extended.
            let own = unsafe { (*self.raw.cast::<sys::ibv_cq_ex>()).next_poll };
            self.next_poll = own.filter(|_| !restarts).unwrap_or(restart);
            self.restarts = restarts || own.is_none();
        }
    }
}

/// A poll in progress, standing at one completion. Dropping it ends the poll.
///
/// Fields that a failed completion lacks, or that the queue was not created with, are `None`.
#[doc(alias = "ibv_end_poll")]
#[derive(Debug)]
pub struct Poll<'cq> {
    raw: *mut sys::ibv_cq_ex,
    cq: &'cq Cq,
    /// The lock is this thread's.
    _not_send: PhantomData<*mut ()>,
}

/// Calls a reader that [`functions`] has found to be there.
macro_rules! read {
    ($poll:expr, $reader:ident) => {
        // SAFETY: a `Poll` exists only at a completion of a queue that has this reader.
        unsafe { (*$poll.raw).$reader.unwrap_unchecked()($poll.raw) }
    };
}

impl<'cq> Poll<'cq> {
    /// # Safety
    /// As for [`start_poll`](super::CompletionQueue::start_poll).
    #[inline]
    pub(crate) unsafe fn start(cq: &'cq Cq) -> Result<Option<Self>> {
        let raw = cq.in_place;
        // SAFETY: this is the live queue's own function, or a refusal that ignores its arguments.
        match unsafe { (cq.start_poll)(raw, &mut sys::ibv_poll_cq_attr::default()) } {
            0 => Ok(Some(Self { raw, cq, _not_send: PhantomData })),
            // EBUSY: an update of the wall clock has outlasted `CLOCK_PATIENCE`.
            libc::ENOENT | libc::EBUSY => Ok(None),
            error => Err(cq.poll_failed("ibv_start_poll", error)),
        }
    }

    /// # Safety
    /// This thread has started a poll of `cq`, and has forgotten it.
    #[inline]
    pub(crate) unsafe fn resume(cq: &'cq Cq) -> Self {
        Self { raw: cq.in_place, cq, _not_send: PhantomData }
    }

    /// Moves to the next completion. If there is none, the poll has ended.
    ///
    /// # Errors
    /// `Other` if the provider cannot read the entry. The poll has ended then too.
    #[doc(alias = "ibv_next_poll")]
    #[inline]
    pub fn next(self) -> Result<Option<Self>> {
        let function = self.next_function();
        // SAFETY: the function is this poll's.
        unsafe { self.next_by(function) }
    }

    #[inline]
    pub(crate) fn next_function(&self) -> NextPoll {
        self.cq.next_poll
    }

    /// [`Self::next`], for a loop that keeps the function at hand.
    ///
    /// # Safety
    /// It is what [`Self::next_function`] has given in this poll.
    #[inline]
    pub(crate) unsafe fn next_by(self, function: NextPoll) -> Result<Option<Self>> {
        // SAFETY: the caller's promise, and the queue is in a poll.
        let result = unsafe { function(self.raw) };
        if result == 0 {
            return Ok(Some(self));
        }
        let cq = self.cq;
        if cq.restarts {
            std::mem::forget(self);
        } else {
            drop(self);
        }
        match result {
            libc::ENOENT => Ok(None),
            error => Err(cq.poll_failed("ibv_next_poll", error)),
        }
    }

    /// The request's id.
    #[inline]
    pub fn wr_id(&self) -> u64 {
        // SAFETY: the queue is live, and the poll excludes other writers.
        unsafe { (*self.raw).wr_id }
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> WcStatus {
        // SAFETY: as for `wr_id`.
        WcStatus::from_raw(unsafe { (*self.raw).status })
    }

    /// The local QP's number.
    #[doc(alias = "ibv_wc_read_qp_num")]
    #[inline]
    pub fn qp_num(&self) -> u32 {
        read!(self, read_qp_num)
    }

    /// The vendor's code for a failure.
    #[doc(alias = "ibv_wc_read_vendor_err")]
    #[inline]
    pub fn vendor_err(&self) -> u32 {
        read!(self, read_vendor_err)
    }

    /// What completed. On EFA an RDMA read reports `SEND`. On irdma with timestamps, a receive
    /// reports what its sender posted: `SEND` or `RDMA_WRITE`.
    #[doc(alias = "ibv_wc_read_opcode")]
    #[inline]
    pub fn opcode(&self) -> Option<WcOpcode> {
        self.when_ok(|| WcOpcode::from_raw(read!(self, read_opcode)))
    }

    /// The bytes that a receive or a read brought. On UD that includes 40 for the GRH.
    #[doc(alias = "ibv_wc_read_byte_len")]
    #[inline]
    pub fn byte_len(&self) -> Option<u32> {
        self.when_ok(|| read!(self, read_byte_len))
    }

    /// What else the completion has.
    #[doc(alias = "ibv_wc_read_wc_flags")]
    #[inline]
    pub fn flags(&self) -> Option<WcFlags> {
        self.when_ok(|| WcFlags::from_bits_retain(read!(self, read_wc_flags)))
    }

    /// The immediate value, in host byte order.
    #[doc(alias = "ibv_wc_read_imm_data")]
    #[inline]
    pub fn imm(&self) -> Option<u32> {
        self.flags()?.contains(WcFlags::WITH_IMM).then(|| self.imm_unchecked())
    }

    /// The number of the QP that sent a datagram.
    #[doc(alias = "ibv_wc_read_src_qp")]
    #[inline]
    pub fn src_qp(&self) -> Option<u32> {
        self.when_ok(|| read!(self, read_src_qp))
    }

    /// The LID that a datagram came from. On EFA it is the number of the sender's address handle.
    #[doc(alias = "ibv_wc_read_slid")]
    #[inline]
    pub fn slid(&self) -> Option<u16> {
        self.when_ok(|| read!(self, read_slid) as u16).filter(|_| self.cq.has_source_lid)
    }

    /// The service level that a datagram came with, on InfiniBand. On Ethernet mlx5 puts the
    /// packet's type here, so a reply must not copy it.
    #[doc(alias = "ibv_wc_read_sl")]
    #[inline]
    pub fn service_level(&self) -> Option<u8> {
        self.when_ok(|| read!(self, read_sl)).filter(|_| self.cq.has_source_lid)
    }

    /// When the request completed, on the [device's clock](crate::Context::read_clock).
    #[inline]
    pub fn timestamp(&self) -> Option<u64> {
        // SAFETY: the poll is at a completion, and the queue was created with this reader.
        self.when_ok(|| unsafe {
            self.cq.timestamps.then(|| (*self.raw).read_completion_ts.map(|read| read(self.raw)))?
        })?
    }

    /// When the request completed, as a time of day.
    pub fn wall_clock(&self) -> Option<SystemTime> {
        self.wall_clock_nanos().map(|nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos))
    }

    /// The `struct ibv_cq_ex *`, for readers that are not wrapped here.
    #[inline]
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.raw.cast()
    }

    #[inline(always)]
    pub(crate) fn current(&self) -> Current<'_> {
        Current { raw: self.raw, cq: self.cq }
    }

    pub(crate) fn wall_clock_nanos(&self) -> Option<u64> {
        // SAFETY: the poll is at a completion, and the queue was created with this reader.
        self.when_ok(|| unsafe {
            let reader = self.cq.wall_clock.then(|| (*self.raw).read_completion_wallclock_ns)?;
            reader.map(|read| read(self.raw))
        })?
    }

    /// The immediate field, which means something only if the flags say so.
    #[inline]
    pub(crate) fn imm_unchecked(&self) -> u32 {
        u32::from_be(read!(self, read_imm_data))
    }

    /// The vendor's fields of a receive.
    #[inline]
    pub(crate) fn extra(&self) -> super::CqExtra {
        // SAFETY: the poll is at a completion of the queue that the vendor wrote this reader for.
        self.cq.vendor.read_extra.map(|read| unsafe { read(self.raw) }).unwrap_or_default()
    }

    #[inline]
    fn when_ok<T>(&self, read: impl FnOnce() -> T) -> Option<T> {
        self.status().is_success().then(read)
    }
}

/// The completion that a [`Poll`] stands at, as a value that can be passed in registers.
#[derive(Clone, Copy)]
pub(crate) struct Current<'poll> {
    raw: *mut sys::ibv_cq_ex,
    cq: &'poll Cq,
}

// These readers do not ask whether the request has succeeded. If not, what they give means nothing.
impl<'poll> Current<'poll> {
    #[inline(always)]
    pub(crate) fn byte_len(self) -> u32 {
        read!(self, read_byte_len)
    }

    #[inline(always)]
    pub(crate) fn flags(self) -> WcFlags {
        WcFlags::from_bits_retain(read!(self, read_wc_flags))
    }

    #[inline(always)]
    pub(crate) fn opcode(self) -> WcOpcode {
        WcOpcode::from_raw(read!(self, read_opcode))
    }

    #[inline(always)]
    pub(crate) fn source(self) -> (u32, u16) {
        (read!(self, read_src_qp), read!(self, read_slid) as u16)
    }

    /// Gives access to the other readers.
    #[inline(always)]
    pub(crate) fn poll(self) -> impl std::ops::Deref<Target = Poll<'poll>> {
        std::mem::ManuallyDrop::new(Poll { raw: self.raw, cq: self.cq, _not_send: PhantomData })
    }
}

impl Drop for Poll<'_> {
    #[inline]
    fn drop(&mut self) {
        read!(self, end_poll)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Is busy as many times as the queue's `wr_id` says, and then has a completion.
    unsafe extern "C" fn busy(cq: *mut sys::ibv_cq_ex, _: *mut sys::ibv_poll_cq_attr) -> c_int {
        // SAFETY: the queue is the test's local.
        let left = unsafe { &mut (*cq).wr_id };
        let result = if *left > 0 { libc::EBUSY } else { 0 };
        *left = left.saturating_sub(1);
        result
    }

    #[test]
    fn a_poll_waits_for_an_update_of_the_clock_but_not_for_ever() {
        for (wr_id, expected) in [(0, 0), (3, 0), (u64::MAX, libc::EBUSY)] {
            let mut cq = sys::ibv_cq_ex { start_poll: Some(busy), wr_id, ..Default::default() };
            let mut attr = sys::ibv_poll_cq_attr::default();
            // SAFETY: both are locals, and the queue has a `start_poll`.
            assert_eq!(unsafe { start_after_clock_update(&mut cq, &mut attr) }, expected);
        }
    }
}
