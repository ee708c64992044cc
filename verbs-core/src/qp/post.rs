//! Classic posting: `ibv_post_send` and `ibv_post_recv`.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr;
use std::sync::Arc;

use super::classic_batch::ClassicBatch;
use super::{Qp, RecvWr, SendOps, SendWr, SetAddress, Settings, Sge, Transport, amend};
use crate::device::Context;
use crate::error::{Details, Error, ErrorExt, ErrorKind};
use crate::sys::{self, call};

pub(super) type Post<Wr> = unsafe extern "C" fn(*mut sys::ibv_qp, *mut Wr, *mut *mut Wr) -> c_int;

pub(crate) type PostRecv =
    unsafe extern "C" fn(*mut c_void, *mut sys::ibv_recv_wr, *mut *mut sys::ibv_recv_wr) -> c_int;

/// The provider's own `ibv_post_recv` or `ibv_post_srq_recv`, for one queue.
#[derive(Clone, Copy)]
pub(crate) struct RecvCall {
    pub(crate) function: PostRecv,
    pub(crate) queue: *mut c_void,
    pub(crate) verb: &'static str,
}

impl RecvCall {
    /// Posts a list. It returns 0, or else a value for [`Self::failure`], and may then set `bad`.
    ///
    /// # Safety
    /// The queue is alive, and as for [`Qp::post_recv`]. Each request has an SGE, and on EFA none is longer
    /// than a descriptor holds.
    #[inline(always)]
    pub(crate) unsafe fn post(
        &self,
        first: *mut sys::ibv_recv_wr,
        bad: &mut *mut sys::ibv_recv_wr,
    ) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { (self.function)(self.queue, first, bad) }
    }

    /// `is_refused` is whether the provider has named the first request as the one that failed.
    #[cold]
    pub(crate) fn failure(&self, context: &Context, result: c_int, is_refused: bool) -> PostError {
        PostError {
            error: post_failed(self.verb, context, result),
            posted: is_refused.then_some(0),
        }
    }
}

/// A queue pair's ways to post, resolved once so that a post needs no look-up.
pub(super) struct Functions {
    send: Post<sys::ibv_send_wr>,
    recv: Post<sys::ibv_recv_wr>,
    /// Null for a classic queue pair.
    pub(super) extended: *mut sys::ibv_qp_ex,
    /// What `extended` points to, if that is not the provider's.
    _classic_batch: Option<Arc<ClassicBatch>>,
    pub(super) set_address: Option<(SetAddress, *mut c_void)>,
    pub(super) lists_are_broken: bool,
    /// Some requests would crash this provider, or be lost in it.
    screened: bool,
}

unsafe extern "C" fn refuse<Wr>(_: *mut sys::ibv_qp, first: *mut Wr, bad: *mut *mut Wr) -> c_int {
    // SAFETY: `post_list` passes a pointer to a local.
    unsafe { *bad = first };
    libc::EOPNOTSUPP
}

impl Functions {
    /// # Safety
    /// `qp` is a live queue pair of `context`, made from `settings` with the attributes `attr`.
    pub(super) unsafe fn of(
        context: &Context,
        qp: *mut sys::ibv_qp,
        attr: &sys::ibv_qp_init_attr_ex,
        settings: &Settings,
    ) -> Self {
        let (transport, quirks) = (settings.transport, context.quirks());
        // SAFETY: the context is live, and its table never changes.
        let ops = unsafe { &(*context.raw()).ops };
        let (mut send, mut recv) = (ops.post_send, ops.post_recv);
        if !quirks.is_proven {
            let amended = amend::functions(quirks);
            (send, recv) = (send.map(|_| amended.0), recv.map(|_| amended.1));
        }
        // A DC target has no work queues, and a DC initiator's sends need a batch for their address.
        let classic = quirks.has_data_path && !matches!(transport, Transport::Dci | Transport::Dct);
        let send = send.filter(|_| classic).unwrap_or(refuse);

        let is_extended = attr.comp_mask & sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
        // Only the provider can build the operations that we have no name for.
        let needs_own =
            settings.vendor.is_some() || SendOps::from_bits(attr.send_ops_flags).is_none();
        let classic_batch = (is_extended && quirks.batches_classically() && !needs_own)
            .then(|| ClassicBatch::new(qp, send));
        let to_extended = context.verbs().ibv_qp_to_qp_ex.get().ok().filter(|_| is_extended);
        // SAFETY: the caller's promise.
        unsafe {
            let own = to_extended.map_or(ptr::null_mut(), |convert| convert(qp));
            let vendor = settings.vendor.as_ref().filter(|_| !own.is_null());
            Self {
                send,
                recv: recv.filter(|_| classic).unwrap_or(refuse),
                extended: classic_batch.as_ref().map_or(own, ClassicBatch::as_raw),
                _classic_batch: classic_batch,
                set_address: vendor.and_then(|vendor| vendor.address_setter(own)),
                lists_are_broken: quirks.wr_lists_are_broken,
                screened: matches!(transport, Transport::Ud | Transport::Srd),
            }
        }
    }
}

/// A list of requests was not posted, or not all of it.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct PostError {
    error: Error,
    posted: Option<usize>,
}

impl PostError {
    /// The class of the reason.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// Why.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// How many requests, from the first, are posted all the same. `None` if the provider does not
    /// say: rxe and siw can fail at the doorbell with everything queued. Treat all as posted then.
    pub fn posted(&self) -> Option<usize> {
        self.posted
    }
}

impl From<PostError> for Error {
    fn from(failure: PostError) -> Self {
        failure.error
    }
}

impl From<PostError> for std::io::Error {
    fn from(failure: PostError) -> Self {
        failure.error.into()
    }
}

/// A request that starts with the C struct `Raw`.
pub(crate) trait Linked {
    type Raw;

    /// Where that struct keeps the pointer to the next.
    const NEXT: usize;
}

impl Linked for SendWr<'_> {
    type Raw = sys::ibv_send_wr;
    const NEXT: usize = std::mem::offset_of!(sys::ibv_send_wr, next);
}

impl Linked for RecvWr<'_> {
    type Raw = sys::ibv_recv_wr;
    const NEXT: usize = std::mem::offset_of!(sys::ibv_recv_wr, next);
}

/// How a request exceeds what its queue was granted. Providers report all of these, and a full
/// queue too, with ENOMEM or EINVAL.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Excess {
    Sges(usize, u32),
    Inline(usize, u32),
    NoReceiveQueue,
}

impl Excess {
    pub(crate) fn of_sges(count: usize, most: u32) -> Option<Self> {
        (count > most as usize).then_some(Self::Sges(count, most))
    }

    pub(super) fn of_inline(sges: &[Sge], most: u32) -> Option<Self> {
        let len = sges.iter().map(|sge| sge.len() as usize).sum();
        (len > most as usize).then_some(Self::Inline(len, most))
    }

    #[cold]
    pub(super) fn error(self, verb: &'static str, context: &Context) -> Error {
        let (kind, cause) = match self {
            Self::Sges(count, most) => (
                ErrorKind::TooManySges,
                format!("a request has {count} SGEs, and the queue takes {most}"),
            ),
            Self::Inline(len, most) => (
                ErrorKind::InlineTooLong,
                format!("{len} inline bytes exceed the QP's max_inline of {most}"),
            ),
            Self::NoReceiveQueue => {
                (ErrorKind::InvalidInput, "this QP has no receive queue, or uses an SRQ".into())
            }
        };
        context.error(kind, cause).with_verb(verb)
    }
}

/// Chains `requests`, and calls `post` with the first and a place for the one that failed. Only
/// that one is shown to `excess`, so a good post pays for no check.
#[inline(always)]
pub(crate) fn post_list<W: Linked>(
    verb: &'static str,
    context: &Context,
    requests: &mut [W],
    excess: impl FnOnce(&W) -> Option<Excess>,
    post: impl FnOnce(*mut W::Raw, *mut *mut W::Raw) -> c_int,
) -> Result<(), PostError> {
    let (first, count) = (requests.as_mut_ptr(), requests.len());
    if count == 0 {
        return Ok(());
    }
    // SAFETY: each index is within the slice, and `NEXT` is the offset of a pointer in each element.
    unsafe {
        let link = |index: usize| first.add(index).byte_add(W::NEXT).cast::<*mut W>();
        (1..count).for_each(|index| link(index - 1).write(first.add(index)));
        link(count - 1).write(ptr::null_mut());
    }
    let mut bad = ptr::null_mut();
    match post(first.cast(), &mut bad) {
        0 => Ok(()),
        result => {
            let posted = Some(bad.addr().wrapping_sub(first.addr()) / size_of::<W>());
            let posted = posted.filter(|&posted| posted < count);
            let over =
                excess(&requests[posted.unwrap_or(0)]).filter(|_| result != libc::EOPNOTSUPP);
            let (error, posted) = match (over, posted) {
                (Some(excess), Some(_)) => (excess.error(verb, context), posted),
                // rxe names no request then, but there is no queue that could have taken one.
                (Some(excess @ Excess::NoReceiveQueue), _) => {
                    (excess.error(verb, context), Some(0))
                }
                _ => (post_failed(verb, context, result), posted),
            };
            Err(PostError { error, posted })
        }
    }
}

#[cold]
pub(super) fn post_failed(verb: &'static str, context: &Context, result: c_int) -> Error {
    if let Err(refusal) = context.require_data_path("posting") {
        return refusal;
    }
    let error = call::failure(verb, result).with_device(context.name());
    match error.kind() {
        ErrorKind::OutOfMemory => {
            error.with_kind(ErrorKind::QueueFull).because("the queue is full; poll, then retry")
        }
        _ => error,
    }
}

impl Qp {
    /// Posts sends, writes, reads and atomics, with one doorbell. On EFA only sends can be posted
    /// this way, and on DC nothing: use a [`batch`](Self::batch).
    ///
    /// # Errors
    /// `QueueFull`, `TooManySges` or `InlineTooLong`. On UD and SRD, `NoDestination` for a request
    /// without an address, and `Unsupported` for one that is no send. [`PostError::posted`] says how
    /// many were posted all the same.
    ///
    /// # Safety
    /// For each request that is posted:
    /// - Its SGEs are registered, and stay so, with its address handle, until its completion or
    ///   a later one of an ordered queue is polled, or the queue pair is reset or destroyed.
    /// - Until then nothing writes them, nor reads them if the request does, by a Rust reference.
    ///   Inline SGEs need only be readable during the call.
    /// - On iWARP, a read has an SGE, if only an empty one: siw would use an earlier request's.
    /// - On EFA, its completion is polled before the queue pair is dropped, or never.
    ///
    /// No other thread modifies the queue pair meanwhile, and this one is not inside a batch on it
    /// or a poll of its CQ.
    #[doc(alias = "ibv_post_send")]
    #[inline]
    pub unsafe fn post_send(&self, requests: &mut [SendWr<'_>]) -> Result<(), PostError> {
        if self.posting.screened {
            screen(requests.iter().all(SendWr::is_send), &ONLY_SENDS)?;
            screen(requests.iter().all(|wr| !wr.to.ah.is_null()), &NO_DESTINATION)?;
        }
        let excess = |wr: &SendWr<'_>| {
            let inline = wr.raw.send_flags & sys::IBV_SEND_INLINE != 0;
            Excess::of_sges(wr.local().len(), self.caps.send_sge)
                .or_else(|| Excess::of_inline(wr.local(), self.caps.max_inline).filter(|_| inline))
        };
        // SAFETY: the queue pair is live, and the caller vouches for the requests.
        post_list("ibv_post_send", self.context(), requests, excess, |first, bad| unsafe {
            (self.posting.send)(self.raw(), first, bad)
        })
    }

    /// Posts receives. On UD, the first 40 bytes of each are for the GRH.
    ///
    /// # Errors
    /// `QueueFull` or `TooManySges`. `InvalidInput` if the queue pair has no receive queue of its own,
    /// and on EFA for a receive without SGEs. [`PostError::posted`] says how many were posted all the
    /// same.
    ///
    /// # Safety
    /// As for [`post_send`](Self::post_send). The SGEs are host memory, since libmlx5 copies
    /// small messages into them with the CPU while polling. That copy ignores the end of the list, so
    /// on mlx5 a receive of under 64 bytes trusts the NIC to refuse a longer message.
    #[doc(alias = "ibv_post_recv")]
    #[inline(always)]
    pub unsafe fn post_recv(&self, requests: &mut [RecvWr<'_>]) -> Result<(), PostError> {
        let awkward = |wr: &RecvWr<'_>| {
            wr.sges() == 0 || wr.local().iter().any(|sge| sge.len() > LONGEST_EFA_SGE)
        };
        // SAFETY: the caller's promise.
        unsafe {
            if self.posting.screened
                && requests.iter().any(awkward)
                && self.context().quirks().narrow_recv_descriptors
            {
                return self.post_recv_shortened(requests);
            }
            self.post_recv_as_given(requests)
        }
    }

    pub(crate) fn recv_call(&self) -> RecvCall {
        // SAFETY: the two types differ only in what a pointer points to.
        let function = unsafe { transmute::<Post<sys::ibv_recv_wr>, PostRecv>(self.posting.recv) };
        RecvCall { function, queue: self.raw().cast(), verb: "ibv_post_recv" }
    }

    /// Cuts each SGE to what an EFA descriptor holds, which is more than any message. From
    /// rdma-core 57 libefa does so itself, and before that it drops the upper bits of the length.
    ///
    /// # Safety
    /// As for [`post_recv`](Self::post_recv).
    #[inline(never)]
    unsafe fn post_recv_shortened(&self, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        screen(requests.iter().all(|wr| wr.sges() > 0), &NO_SGES)?;
        for (index, wr) in requests.iter().enumerate() {
            let mut room = [Sge::default(); 16];
            for (short, sge) in room.iter_mut().zip(wr.local()) {
                *short = Sge::new(sge.address(), sge.len().min(LONGEST_EFA_SGE), sge.lkey());
            }
            // No EFA takes a list that is too long for the room, so libefa refuses that.
            let sges = room.get(..wr.sges()).unwrap_or(wr.local());
            // SAFETY: the caller vouches for the SGEs, and these lie within them.
            unsafe { self.post_recv_as_given(&mut [RecvWr::new(wr.raw.wr_id, sges)]) }.map_err(
                |failure| PostError { posted: failure.posted.map(|_| index), ..failure },
            )?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`post_recv`](Self::post_recv).
    #[inline(always)]
    unsafe fn post_recv_as_given(&self, requests: &mut [RecvWr<'_>]) -> Result<(), PostError> {
        let excess = |wr: &RecvWr<'_>| match self.caps.recv_depth {
            0 => Some(Excess::NoReceiveQueue),
            _ => Excess::of_sges(wr.sges(), self.caps.recv_sge),
        };
        // SAFETY: the queue pair is live, and the caller vouches for the requests.
        post_list("ibv_post_recv", self.context(), requests, excess, |first, bad| unsafe {
            (self.posting.recv)(self.raw(), first, bad)
        })
    }
}

const LONGEST_EFA_SGE: u32 = u16::MAX as u32;

static NO_DESTINATION: Details =
    Details::fixed(ErrorKind::NoDestination, "a request on UD or SRD must be addressed with `to`");
static ONLY_SENDS: Details = Details::fixed(
    ErrorKind::Unsupported,
    "ibv_post_send on UD and SRD takes only sends; SRD reads and writes through a batch",
);
static NO_SGES: Details = Details::fixed(
    ErrorKind::InvalidInput,
    "libefa loses a receive that has no SGE, and so no pieces of memory; give it one",
);

#[inline]
fn screen(passed: bool, otherwise: &'static Details) -> Result<(), PostError> {
    if passed { Ok(()) } else { Err(PostError { error: Error::fixed(otherwise), posted: Some(0) }) }
}
