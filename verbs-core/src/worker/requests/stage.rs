//! From free to staged: checking a send, write, read or atomic, and giving it a slot.

use std::mem::ManuallyDrop;
use std::rc::Rc;

use super::Requests;
use super::slab::{SlotRef, State};
use super::work_queue::{QueueRef, SendPlace};
use crate::handle::ObjectId;
use crate::memory::{Access, DeferredDrops, UseCount};
use crate::provider::cold;
use crate::qp::Sge;
use crate::worker::form::{Form, Layout};
use crate::worker::id::Id;
use crate::worker::limits::{Limits, Needs};
use crate::worker::op::{Op, Request};
use crate::worker::opcode::Opcode;
use crate::worker::outcome::{Awaits, Flags, Head};
use crate::worker::refusal::Why;
use crate::worker::source::sealed::{Entry, Local, Shape};

impl<A> Requests<A> {
    /// Checks `op` against the queue's limits and room, and stages it. Nothing changes unless every
    /// check passes.
    ///
    /// A `FAST` attempt merges some checks, so it may give a wrong reason. It also turns down
    /// empty requests, and uses no slot that is set aside, so the caller tries again without it.
    #[inline(always)]
    pub(in crate::worker) fn stage<const FAST: bool, L: Local>(
        &mut self,
        id: Id,
        op: Op<L>,
        tag: u64,
    ) -> Result<(), (Why, Op<L>)> {
        let (local, request) = op.parts();
        match self.fill_slot::<FAST>(id, local, request, tag) {
            Ok((queue, place, slot)) => {
                let (bufs, handles) = op.into_local().into_parts();
                // SAFETY: the slot has just been taken, and the place is the queue's next.
                unsafe {
                    slot.get_mut().hold(bufs.unwrap_or_default());
                    self.queues.stage(queue, place, slot);
                }
                drop(handles);
                Ok(())
            }
            Err(why) => Err((why, op)),
        }
    }

    /// Returns a queue, the next place in it, and a slot that lacks only its buffers.
    #[inline(always)]
    fn fill_slot<const FAST: bool>(
        &mut self,
        id: Id,
        local: &impl Local,
        request: Request,
        tag: u64,
    ) -> Result<(QueueRef, SendPlace, SlotRef), Why> {
        let shape = match local.shape() {
            Shape::Inline([]) if FAST => return Err(Why::NoBuffer),
            Shape::Inline([]) => Shape::List,
            shape => shape,
        };
        if !matches!(shape, Shape::One(_)) && !self.has_staged() {
            // SAFETY: nothing is staged.
            unsafe { self.staging.clear() };
        }
        let at = self.queues.find_for_request(id).ok_or(Why::UnknownQueue)?;
        // SAFETY: the table is borrowed, and nothing below changes the queue.
        let queue = unsafe { at.get() };
        let (limits, opcode) = (queue.limits(), request.opcode());
        let domain = Domain { keys: &self.keys, worker: &self.deferred };

        let needs = request.needs(matches!(shape, Shape::Inline(_)));
        let merged = FAST && request.peer().is_none();
        let apart = if merged { needs - (Needs::OPS | Needs::OWN_PEER) } else { needs };
        if apart.intersects(limits.denied()) {
            if FAST {
                return Err(Why::Denied(needs));
            }
            let mut is_remote_writable = true;
            _ = local
                .each(|entry| is_remote_writable &= entry.len() == 0 || entry.is_remote_writable());
            limits.reconsider(needs, is_remote_writable)?;
        }
        let (mut use_count, mut sges, mut lkey) = (None, 0, 0);
        let len = match shape {
            Shape::One(entry) => {
                lkey = entry.lkey();
                use_count = domain.check::<FAST>(entry, opcode.fills_local())?;
                entry.len()
            }
            Shape::Inline(bytes) if bytes.len() > limits.max_inline as usize => {
                return Err(Why::InlineTooLong(bytes.len()));
            }
            Shape::Inline(bytes) => bytes.len(),
            Shape::List => {
                let len;
                (len, sges) = domain.check_list::<FAST>(local, opcode, limits)?;
                len
            }
        };
        if FAST && !merged && len == 0 {
            return Err(Why::NoBuffer);
        }
        if !merged && len > limits.max_len(opcode) as usize {
            return Err(Why::TooLong(len, limits.max_len(opcode)));
        }
        check_remote(len, &request)?;
        if merged && !limits.takes(opcode, len) {
            return Err(Why::TooLong(len, limits.max_len(opcode)));
        }
        let len = len as u32;
        let peer = request.peer().map(|peer| self.peers.get(peer.0).ok_or(Why::UnknownPeer));
        let peer = peer.transpose()?;
        let place = queue.next_send().ok_or(Why::SendQueueFull)?;
        if match shape {
            Shape::One(_) => false,
            Shape::Inline(bytes) => !self.staging.bytes.has_room(bytes.len()),
            Shape::List => !self.staging.sges.has_room(sges as usize),
        } {
            return Err(Why::StagingFull);
        }
        if !FAST {
            self.slab.recall();
        }
        let Some(taken) = self.slab.take(State::Staged) else { return Err(self.why_no_slot()) };

        // SAFETY: the slot has just been taken.
        let slot = unsafe { taken.get_mut() };
        let mut flags = if FAST { Flags::empty() } else { self.watch.mark() };
        let layout = match shape {
            Shape::One(entry) => {
                slot.sge = entry.sge(len, lkey);
                if FAST || len > 0 { Layout::One } else { Layout::Empty }
            }
            Shape::Inline(bytes) => {
                // SAFETY: there is room, which nothing else reaches.
                unsafe {
                    let to = self.staging.bytes.append(bytes.len());
                    slot.sge = Sge::new(to.expose_provenance() as u64, len, 0);
                    to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                }
                Layout::Inline
            }
            Shape::List
                if !FAST && len == 0 && request.remote().is_some() && self.empty_sge.is_some() =>
            {
                slot.sge = self.empty_sge.unwrap_or_default();
                Layout::Empty
            }
            Shape::List => {
                // SAFETY: there is room, and the entries that were counted are those written below.
                let mut to = unsafe { self.staging.sges.append(sges as usize) };
                slot.sge = Sge::new(to.expose_provenance() as u64, len, sges);
                // Providers disagree on what an empty SGE means, so none is passed on.
                _ = local.each(
                    #[inline(always)]
                    |entry| {
                        if entry.len() == 0 {
                            return;
                        }
                        // SAFETY: there is room for the entries that were counted, which are these.
                        unsafe { to.write(entry.sge(entry.len() as u32, entry.lkey())) };
                        to = to.wrapping_add(1);
                        let Ok(Some(count)) = domain.check::<FAST>(entry, false) else { return };
                        // SAFETY: a count that the domain finds is this worker's.
                        let reference = unsafe { count.acquire() };
                        if !flags.contains(Flags::IN_REGION) {
                            slot.regions[0].write(reference);
                            flags |= Flags::IN_REGION;
                        } else if !flags.contains(Flags::IN_SECOND_REGION) {
                            slot.regions[1].write(reference);
                            flags |= Flags::IN_SECOND_REGION;
                        } else {
                            self.use_lists.push(&mut slot.more_regions, reference);
                            flags |= Flags::IN_MORE_REGIONS;
                        }
                    },
                );
                if sges == 2 { Layout::Pair } else { Layout::List }
            }
        };
        (slot.tag, slot.owner) = (tag, id);
        if let Some(count) = use_count {
            flags |= Flags::IN_REGION;
            // SAFETY: the count is this worker's.
            slot.regions[0].write(unsafe { count.acquire() });
        }
        if let Some(remote) = request.remote() {
            (slot.remote_address, slot.rkey) = (remote.address, remote.rkey);
        }
        if let Some(imm) = request.imm() {
            slot.outcome.imm = imm;
        }
        if let Some(operands) = request.operands() {
            slot.operands = operands;
        }
        if let Some(peer) = peer {
            flags |= Flags::ADDRESSED;
            slot.peer = ManuallyDrop::new(Some(Rc::clone(peer)));
        }
        flags.set(Flags::FENCE, request.is_fenced());
        let form = Form::new(opcode, layout, request.is_fenced(), request.is_signaled());
        slot.set_head(Head { form, ..Head::new(Awaits::Send, opcode, flags) });
        Ok((at, place, taken))
    }

    #[inline(always)]
    pub(super) fn domain(&self) -> Domain<'_> {
        Domain { keys: &self.keys, worker: &self.deferred }
    }
}

/// Whether `op` is a read or a write that would be posted without any SGE.
pub(in crate::worker) fn is_rdma_without_sge(op: &Op<impl Local>) -> bool {
    let ((local, request), mut is_empty) = (op.parts(), true);
    match local.shape() {
        Shape::One(_) => is_empty = false,
        Shape::Inline(bytes) => is_empty = bytes.is_empty(),
        Shape::List => _ = local.each(|entry| is_empty &= entry.len() == 0),
    }
    is_empty && request.remote().is_some()
}

impl Entry<'_> {
    #[inline]
    fn len(self) -> usize {
        match self {
            Self::Buf(buf) => buf.sge().len() as usize,
            Self::Slice(slice) => slice.len(),
        }
    }

    #[inline]
    pub(super) fn is_remote_writable(self) -> bool {
        matches!(self, Self::Slice(slice) if slice.region.access().contains(Access::REMOTE_WRITE))
    }

    #[inline]
    fn lkey(self) -> u32 {
        match self {
            Self::Buf(buf) => buf.sge().lkey(),
            Self::Slice(slice) => slice.lkey(),
        }
    }

    /// `len` is the entry's length, found to fit 32 bits, and `lkey` its own.
    #[inline]
    fn sge(self, len: u32, lkey: u32) -> Sge {
        match self {
            Self::Buf(buf) => buf.sge(),
            Self::Slice(slice) => Sge::new(slice.address, len, lkey),
        }
    }
}

/// The protection domain that a worker's memory must be of.
#[derive(Clone, Copy)]
pub(super) struct Domain<'t> {
    keys: &'t ObjectId,
    worker: &'t DeferredDrops,
}

impl Domain<'_> {
    /// Checks an entry's domain and rights, and finds the count that is to keep its region alive. A
    /// `FAST` check finds only a count that takes no call, which would cost each request 4 instructions.
    #[inline(always)]
    pub(super) fn check<'a, const FAST: bool>(
        self,
        entry: Entry<'a>,
        filled: bool,
    ) -> Result<Option<&'a UseCount>, Why> {
        match entry {
            Entry::Buf(buf) if buf.keys() == *self.keys => Ok(None),
            Entry::Buf(_) => Err(Why::WrongDomain),
            Entry::Slice(slice)
                if filled && !slice.region.access().contains(Access::LOCAL_WRITE) =>
            {
                Err(Why::ReadOnly)
            }
            Entry::Slice(slice) if FAST => {
                slice.region.known_use_count(self.worker).map(Some).ok_or(Why::WrongDomain)
            }
            Entry::Slice(slice) => {
                slice.region.use_count(self.worker, self.keys).map(Some).ok_or(Why::WrongDomain)
            }
        }
    }

    /// Checks every entry, and returns their total length and how many are not empty.
    #[inline(always)]
    fn check_list<const FAST: bool>(
        self,
        local: &impl Local,
        opcode: Opcode,
        limits: &Limits,
    ) -> Result<(usize, u32), Why> {
        let (mut len, mut count, mut fault) = (0usize, 0usize, None);
        _ = local.each(
            #[inline(always)]
            |entry| {
                len = len.saturating_add(entry.len());
                count += usize::from(entry.len() > 0);
                if let Err(why) = self.check::<FAST>(entry, opcode.fills_local()) {
                    cold();
                    fault.get_or_insert(why);
                }
            },
        );
        fault.map_or(Ok(()), Err)?;
        let most = limits.max_sges(opcode);
        if count > most as usize {
            return Err(Why::TooManySges(count, most));
        }
        Ok((len, count as u32))
    }
}

#[inline(always)]
fn check_remote(len: usize, request: &Request) -> Result<(), Why> {
    if let Some(remote) = request.remote() {
        if request.operands().is_some() && (len != 8 || remote.address % 8 != 0) {
            return Err(Why::BadAtomic(len, remote.address));
        }
        if len > remote.len {
            return Err(Why::RemoteTooShort(len, remote.len));
        }
    }
    Ok(())
}
