//! Giving a receive to the device.
//!
//! **Invariant.** A receive's SGEs are memory of the engine's domain, which its slot holds until
//! the completion or the queue's destruction. Neither the device nor the library writes past them,
//! except into memory that is kept for that.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::sync::atomic::AtomicU8;

use super::queues::Attached;
use super::{Engine, Handler, verbs};
use crate::device::Context;
use crate::error::Error;
use crate::memory::Bufs;
use crate::qp::{PostError, Sge};
use crate::srq::SrqOptions;
use crate::sys::ibv_recv_wr;
use crate::worker::id::Id;
use crate::worker::limits::{GRH_LEN, LONGEST_IN_CQE, Limits, MAX_SGES};
use crate::worker::refusal::Why;
use crate::worker::requests::{NewRecv, RecvToPost, Requests};
use crate::worker::source::sealed::Local;

/// Why a receive was not posted.
pub(in crate::worker) enum NotPosted {
    Checked(Why),
    Provider(Error),
}

/// A pointer that is only ever compared with null.
#[derive(Default)]
pub(super) struct BadRecv(pub(super) *mut ibv_recv_wr);

// SAFETY: nothing follows it.
unsafe impl Send for BadRecv {}

/// When a queue's short receives need one more SGE, because the library
/// [copies past their end](crate::quirks::Quirks::copies_past_recv_list).
///
/// That SGE has the lkey that ends a list for the device, and a length and an address for the copy,
/// which ignores lkeys. So the device judges the message's length as before, and if it lets a long one
/// through, the rest lands in [`OVERFLOW`] and the receive is reported as failed.
#[derive(Clone, Copy)]
pub(super) enum Guard {
    Never,
    /// A queue pair's WQE has room for this many SGEs. The library ends a shorter list with an empty
    /// one, so old SGEs follow only if two or more places are left.
    IfOldSgesFollow(usize),
    /// An SRQ's WQE has room for this many.
    Always(usize),
}

/// `MLX5_INVALID_LKEY`.
const END_OF_LIST: u32 = 0x100;

/// It is never read.
static OVERFLOW: [AtomicU8; LONGEST_IN_CQE as usize] =
    [const { AtomicU8::new(0) }; LONGEST_IN_CQE as usize];

impl Guard {
    /// `granted` counts the SGE for a GRH too.
    pub(super) fn of_qp(needed: bool, granted: u32) -> Self {
        if needed && granted >= 2 { Self::IfOldSgesFollow(granted as usize) } else { Self::Never }
    }

    /// Also returns the options that leave room for the guard, if the device has any to spare.
    pub(super) fn of_srq(
        needed: bool,
        asked: &SrqOptions,
        context: &Context,
    ) -> (Self, SrqOptions) {
        let sges = |options: &SrqOptions| options.sge.saturating_add(options.for_ud.into());
        let has_spare = needed && asked.sge > 0 && sges(asked) < context.attr().max_srq_sge;
        let options = asked.clone().sge(asked.sge + u32::from(has_spare));
        (if needed { Self::Always(sges(&options) as usize) } else { Self::Never }, options)
    }

    /// Keeps the receives that need a guard off the fast path.
    pub(super) fn narrow(self, limits: &mut Limits) {
        // A receive on the fast path has one SGE, so in a WQE of two only the empty one follows it.
        if !matches!(self, Self::Never | Self::IfOldSgesFollow(2)) {
            limits.simple_recvs_from(LONGEST_IN_CQE);
        }
    }

    /// The SGE to put after these, if any.
    #[inline]
    fn after(self, sges: &[Sge]) -> Result<Option<Sge>, Why> {
        let is_short =
            || sges.iter().map(|sge| u64::from(sge.len())).sum::<u64>() < LONGEST_IN_CQE.into();
        match self {
            Self::Never => return Ok(None),
            _ if !is_short() => return Ok(None),
            Self::IfOldSgesFollow(room) if sges.len() + 2 > room => return Ok(None),
            Self::Always(room) if sges.len() >= room => return Err(Why::NoRoomForGuard(room)),
            Self::IfOldSgesFollow(_) | Self::Always(_) => {}
        }
        let address = OVERFLOW.as_ptr().expose_provenance() as u64;
        Ok(Some(Sge::new(address, LONGEST_IN_CQE, END_OF_LIST)))
    }
}

impl<H: Handler> Engine<H> {
    /// Posts a receive that is one buffer as it is, on a queue that has room. Any other is given back
    /// without a reason, for [`Self::recv`].
    #[inline(always)]
    pub(in crate::worker) fn simple_recv(
        &mut self,
        id: Id,
        bufs: Bufs,
        tag: u64,
    ) -> Result<Result<(), (NotPosted, Bufs)>, Bufs> {
        let new = self.tracker.table.accept_simple_recv(id, bufs, tag)?;
        // SAFETY: the function is this engine's, and the receive has just been accepted.
        Ok(unsafe {
            match (self.functions.post_simple_recv)(self, new) {
                0 => Ok(()),
                result => self.simple_recv_failed(new, result),
            }
        })
    }

    /// # Safety
    /// The receive has just been accepted, and this is what its post returned.
    #[cold]
    unsafe fn simple_recv_failed(
        &mut self,
        new: NewRecv,
        result: c_int,
    ) -> Result<(), (NotPosted, Bufs)> {
        let is_refused = !mem::take(&mut self.bad_recv).0.is_null();
        // SAFETY: the caller's promise.
        unsafe {
            let (id, attached) = Requests::<Attached<H>>::at(new.queue());
            self.recv_failed(
                id,
                new,
                attached.post_recv.failure(self.context(), result, is_refused),
            )
        }
    }

    /// Checks a receive and posts it.
    #[inline]
    pub(in crate::worker) fn recv(
        &mut self,
        id: Id,
        bufs: Bufs,
        tag: u64,
    ) -> Result<(), (NotPosted, Bufs)> {
        let accepted = self.tracker.table.accept_recv(id, bufs, tag);
        let new = accepted.map_err(|(why, bufs)| (NotPosted::Checked(why), bufs))?;
        // SAFETY: the receive has just been accepted.
        unsafe { self.post_recv(id, new, None) }
    }

    /// [`Self::recv`] for any memory, or none.
    pub(in crate::worker) fn scattered_recv(
        &mut self,
        id: Id,
        local: impl Local,
        tag: u64,
    ) -> Result<(), (NotPosted, Bufs)> {
        let mut is_empty = true;
        _ = local.each(|entry| is_empty &= entry.capacity() == 0);
        let needs_sge = is_empty && self.queue(id).is_some_and(|it| it.limits().needs_recv_sge());
        let filler = match needs_sge.then(|| self.empty_sge()).transpose() {
            Ok(filler) => filler,
            Err(error) => {
                return Err((NotPosted::Provider(error), local.into_bufs().unwrap_or_default()));
            }
        };
        let is_marked = self.tracker.aids.marker.is_some();
        let has_grh = self.queue(id).is_some_and(|it| it.limits().has_grh);
        let room =
            self.context().quirks().most_recv_room - if has_grh { GRH_LEN as u32 } else { 0 };
        let accepted = self.tracker.table.accept_scattered_recv(id, local, tag, room, is_marked);
        let new = accepted.map_err(|(why, bufs)| (NotPosted::Checked(why), bufs))?;
        // SAFETY: the receive has just been accepted. It has a filler only if it has no SGE of its own, and
        // every queue that takes receives has room for one.
        unsafe { self.post_recv(id, new, filler) }
    }

    /// # Safety
    /// The receive has just been accepted for the queue `id`, which has room for `filler` after its SGEs.
    unsafe fn post_recv(
        &mut self,
        id: Id,
        new: NewRecv,
        filler: Option<Sge>,
    ) -> Result<(), (NotPosted, Bufs)> {
        let tracker = &mut self.tracker;
        // SAFETY: the caller's promise.
        let RecvToPost { queue, attached, wr_id, slot_index, bufs, scatter } =
            unsafe { tracker.table.recv_to_post(new, tracker.aids.marker) };

        let grhs = tracker.aids.grhs().filter(|_| queue.limits().has_grh);
        let start = slot_index * GRH_LEN;
        let grh = grhs.and_then(|all| all.slice(start..start + GRH_LEN).ok()?.sge().ok());
        let mut sges = SgeList::new();
        grh.into_iter().for_each(|sge| sges.push(sge));
        match scatter {
            Some(list) => list.sges().chain(filler).for_each(|sge| sges.push(sge)),
            None => bufs
                .iter()
                .filter_map(|buf| queue.limits().recv_sge_for(buf))
                .for_each(|sge| sges.push(sge)),
        }
        match attached.guard.after(sges.as_slice()) {
            Ok(guard) => guard.into_iter().for_each(|guard| sges.push(guard)),
            Err(why) => {
                // SAFETY: the device has not been given the receive.
                let bufs = unsafe { tracker.table.cancel_recv(new) };
                return Err((NotPosted::Checked(why), bufs));
            }
        }
        // SAFETY: the queue has room for the receive and takes that many SGEs, and is alive, since it
        // is stopped before it is destroyed. The module's invariant covers the SGEs.
        unsafe {
            if let Some(path) = &mut self.direct {
                path.recv(attached.handle, wr_id, sges.as_slice());
                return Ok(());
            }
            tracker.expected += 1;
            let posted = verbs::post_recv(&attached.object, wr_id, sges.as_slice());
            posted.or_else(|failure| self.recv_failed(id, new, failure))
        }
    }

    /// # Safety
    /// The receive has just been accepted for the queue `id`, and this is how its post failed.
    #[cold]
    unsafe fn recv_failed(
        &mut self,
        id: Id,
        new: NewRecv,
        failure: PostError,
    ) -> Result<(), (NotPosted, Bufs)> {
        if failure.posted() == Some(0) {
            self.tracker.expected -= 1;
            // SAFETY: the caller's promise, and the provider says that it has not got the receive.
            let bufs = unsafe { self.tracker.table.cancel_recv(new) };
            return Err((NotPosted::Provider(failure.into()), bufs));
        }
        // The device may have the receive, so its buffers come back as any others would.
        self.flush();
        self.post_failed(id, failure.into());
        Ok(())
    }
}

/// The SGEs of one receive: for a GRH, the buffers, and a guard.
struct SgeList {
    sges: [MaybeUninit<Sge>; MAX_SGES + 2],
    len: usize,
}

impl SgeList {
    #[inline]
    fn new() -> Self {
        Self { sges: [MaybeUninit::uninit(); MAX_SGES + 2], len: 0 }
    }

    #[inline]
    fn push(&mut self, sge: Sge) {
        self.sges[self.len].write(sge);
        self.len += 1;
    }

    #[inline]
    fn as_slice(&self) -> &[Sge] {
        // SAFETY: `push` has written that many.
        unsafe { std::slice::from_raw_parts(self.sges.as_ptr().cast(), self.len) }
    }
}
