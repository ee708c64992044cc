//! Staged sends, as a back end reads them.
//!
//! **Invariant.** The staging area neither moves nor changes while a staged slot points into it. It
//! is only appended to, within its capacity, and is emptied only when nothing is staged.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::lists::SlotList;
use super::send_request::{Payload, PeerAddress, SendRequest, SendRun};
use super::slab::{Slot, SlotRef};
use super::work_queue::QueueRef;
use crate::qp::Sge;
use crate::worker::form::{Form, Layout};
use crate::worker::limits::{LEAST_SIGNAL_INTERVAL, MAX_INLINE, MAX_SGES};
use crate::worker::opcode::Opcode;
use crate::worker::outcome::Flags;

/// Holds inline bytes or lists of SGEs from a post until the flush.
pub(super) struct StagingArea<T>(Vec<MaybeUninit<T>>);

pub(super) struct Staging {
    pub(super) bytes: StagingArea<u8>,
    pub(super) sges: StagingArea<Sge>,
}

impl Staging {
    pub(super) fn new() -> Self {
        Self {
            bytes: StagingArea(Vec::with_capacity(MAX_INLINE)),
            sges: StagingArea(Vec::with_capacity(16 * MAX_SGES)),
        }
    }

    /// # Safety
    /// Nothing is staged.
    #[inline]
    pub(super) unsafe fn clear(&mut self) {
        self.bytes.0.clear();
        self.sges.0.clear();
    }
}

impl<T: Copy> StagingArea<T> {
    #[inline]
    pub(super) fn has_room(&self, count: usize) -> bool {
        self.0.capacity() - self.0.len() >= count
    }

    /// Appends `count` values, and returns where they go.
    ///
    /// # Safety
    /// There is room, and the caller writes them all.
    #[inline(always)]
    pub(super) unsafe fn append(&mut self, count: usize) -> *mut T {
        debug_assert!(self.has_room(count));
        let len = self.0.len();
        // SAFETY: the caller's promise.
        unsafe {
            self.0.set_len(len + count);
            self.0.as_mut_ptr().add(len).cast()
        }
    }
}

/// The sends of one queue pair for one doorbell: one or more, which have just been committed.
///
/// It and all that it gives are good only until their table is next changed, which is the contract of
/// their `unsafe` methods.
#[derive(Clone, Copy, Debug)]
pub(in crate::worker) struct Doorbell(SlotList);

impl Doorbell {
    /// # Safety
    /// The slots have just been committed.
    #[inline(always)]
    pub(super) unsafe fn new(slots: SlotList) -> Self {
        Self(slots)
    }

    /// The request, if there is exactly one.
    #[inline(always)]
    pub(in crate::worker) fn single(self) -> Option<Committed> {
        (self.0.first == self.0.last).then_some(Committed(self.0.first))
    }

    /// How many requests there are.
    ///
    /// # Safety
    /// See the type.
    #[inline(always)]
    pub(in crate::worker) unsafe fn count(self) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { self.0.last.get().sequence - self.0.first.get().sequence + 1 }
    }

    /// Marks the last request, signals one in each of the queue's intervals, and returns the first.
    ///
    /// # Safety
    /// See the type.
    #[inline(always)]
    pub(in crate::worker) unsafe fn mark(self) -> Committed {
        // SAFETY: the caller's promise.
        unsafe {
            self.0.last.get_mut().head.form.make_last();
            if self.count() > LEAST_SIGNAL_INTERVAL.into() {
                self.signal_intervals();
            }
        }
        Committed(self.0.first)
    }

    /// # Safety
    /// See the type.
    #[inline(never)]
    unsafe fn signal_intervals(self) {
        // SAFETY: the caller's promise. No more links are followed than there are requests after the first.
        unsafe {
            let interval = QueueRef::of(self.0.first).get().limits().signal_interval();
            let mut at = self.0.first;
            for _ in 0..(self.count() - 1) / u64::from(interval) {
                (1..interval).for_each(|_| at = at.next());
                at.get_mut().head.form.signal();
                at = at.next();
            }
        }
    }
}

/// One request of a [`Doorbell`].
#[derive(Clone, Copy, Debug)]
pub(in crate::worker) struct Committed(SlotRef);

impl Committed {
    /// # Safety
    /// See [`Doorbell`].
    #[inline(always)]
    pub(in crate::worker) unsafe fn form(self) -> Form {
        // SAFETY: the caller's promise.
        unsafe { self.0.get() }.head.form
    }
}

/// A cursor over consecutive requests of a [`Doorbell`] that have the same form, which is of the kind
/// `KIND`. With [`Form::ANY`] it takes any form, and has one request.
pub(in crate::worker) struct Staged<const KIND: usize> {
    at: SlotRef,
    form: Form,
    signalled: bool,
    /// The peer of its queue.
    own: *const PeerAddress,
}

impl<const KIND: usize> Staged<KIND> {
    const KNOWN: Option<(Opcode, Layout)> = Form::specialised(KIND);

    /// `signalled` signals the requests whatever their form says.
    ///
    /// # Safety
    /// The request is good while the result is in use, and is of that kind. The cursor is not advanced
    /// unless the doorbell is [marked](Doorbell::mark), and the request is not its last.
    #[inline(always)]
    pub(in crate::worker) unsafe fn new(first: Committed, signalled: bool) -> Self {
        // SAFETY: the caller's promise.
        let (form, own) = unsafe { (first.form(), QueueRef::of(first.0).get().own_address) };
        debug_assert!(KIND == Form::ANY || KIND == form.kind());
        Self { at: first.0, form, own, signalled: signalled | form.is_signalled() }
    }

    /// The request that it stands at, which is the one after the run once that has ended.
    #[inline(always)]
    pub(in crate::worker) fn position(&self) -> Committed {
        Committed(self.at)
    }

    #[inline(always)]
    fn slot(&self) -> &Slot {
        // SAFETY: the promise of `new`'s caller.
        unsafe { self.at.get() }
    }

    /// # Safety
    /// The post put `count` values in the staging area.
    #[inline(always)]
    unsafe fn staged<T>(&self, count: u32) -> &[T] {
        let start = ptr::with_exposed_provenance::<T>(self.slot().sge.address() as usize);
        // SAFETY: the caller's promise, and the area does not change before the table does.
        unsafe { slice::from_raw_parts(start, count as usize) }
    }
}

impl<const KIND: usize> SendRun for Staged<KIND> {
    #[inline(always)]
    unsafe fn advance(&mut self) -> bool {
        // SAFETY: the request is not the last, whose form is like no other's.
        self.at = unsafe { self.at.next() };
        Self::KNOWN.is_some() && self.slot().head.form == self.form
    }
}

impl<const KIND: usize> SendRequest for Staged<KIND> {
    #[inline(always)]
    fn wr_id(&self) -> u64 {
        self.slot().wr_id()
    }

    #[inline(always)]
    fn opcode(&self) -> Opcode {
        if let Some((opcode, _)) = Self::KNOWN { opcode } else { self.slot().head.opcode }
    }

    #[inline(always)]
    fn payload(&self) -> Payload<'_> {
        let Slot { sge, head, .. } = self.slot();
        // By fields, or a caller that wants those gets two in one load, and takes them apart.
        let sge = Sge::new(sge.address(), sge.len(), sge.lkey());
        // SAFETY: the layout says what the request has in the staging area.
        unsafe {
            match if let Some((_, layout)) = Self::KNOWN { layout } else { head.form.layout() } {
                Layout::One => Payload::One(sge),
                Layout::Empty => Payload::Empty(sge),
                Layout::Inline => Payload::Inline(self.staged(sge.len())),
                Layout::Pair => Payload::List(self.staged(2)),
                Layout::List => Payload::List(self.staged(sge.lkey())),
            }
        }
    }

    #[inline(always)]
    fn remote(&self) -> (u64, u32) {
        (self.slot().remote_address, self.slot().rkey)
    }

    #[inline(always)]
    fn imm(&self) -> u32 {
        self.slot().outcome.imm
    }

    #[inline(always)]
    fn operands(&self) -> [u64; 2] {
        self.slot().operands
    }

    #[inline(always)]
    fn is_fenced(&self) -> bool {
        Self::KNOWN.is_none() && self.slot().head.flags.contains(Flags::FENCE)
    }

    #[inline(always)]
    fn is_signalled(&self) -> bool {
        self.signalled
    }

    #[inline(always)]
    fn peer(&self) -> &PeerAddress {
        // SAFETY: the request is posted, so its queue holds that peer.
        self.slot().named_peer().unwrap_or(unsafe { &*self.own })
    }
}
