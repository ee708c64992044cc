//! From free to staged: checking a send, write, read or atomic, and giving it a slot.

use super::Requests;
use super::lists::{QueueRef, SendPlace};
use super::slab::{SlotRef, State};
use crate::handle::ObjectId;
use crate::memory::{Access, DeferredDrops, UseCount};
use crate::qp::Sge;
use crate::worker::id::Id;
use crate::worker::limits::{Limits, MAX_SGES, Needs};
use crate::worker::op::sealed::{Entry, Local, Shape};
use crate::worker::op::{Op, Request};
use crate::worker::opcode::Opcode;
use crate::worker::outcome::{FastPath, Flags, Head};
use crate::worker::refusal::Why;

impl<A> Requests<A> {
    /// Checks `op` against the queue's limits and room, and stages it. Nothing changes unless every
    /// check passes.
    ///
    /// A `FAST` attempt merges some checks, so it may give a wrong reason. It also turns down lists
    /// and empty requests, for which the caller tries again without it.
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
                // SAFETY: the slot has just been taken, and the place is the queue's next.
                unsafe {
                    slot.get_mut().hold(op.into_local().into_bufs().unwrap_or_default());
                    self.queues.stage(queue, place, slot);
                }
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
            Shape::Inline([]) | Shape::List if FAST => return Err(Why::NoBuffer),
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
            return Err(Why::Denied(needs));
        }
        let (mut use_count, mut sges) = (None, 0);
        let len = match shape {
            Shape::One(entry) => {
                use_count = domain.check(entry, opcode.fills_local())?;
                entry.len()
            }
            Shape::Inline(bytes) if bytes.len() > limits.max_inline as usize => {
                return Err(Why::InlineTooLong(bytes.len()));
            }
            Shape::Inline(bytes) => bytes.len(),
            Shape::List => {
                let len;
                (len, sges) = domain.check_list(local, opcode, limits)?;
                len
            }
        };
        if !merged && len > limits.max_len(opcode) as usize {
            return Err(Why::TooLong(len, limits.max_len(opcode)));
        }
        check_remote(len, &request)?;
        if merged && !limits.takes(opcode, len) {
            return Err(Why::TooLong(len, limits.max_len(opcode)));
        }
        let len = len as u32;
        if request.peer().is_some_and(|peer| !self.peers.contains(peer.0)) {
            return Err(Why::UnknownPeer);
        }
        let place = queue.next_send().ok_or(Why::SendQueueFull)?;
        if match shape {
            Shape::One(_) => false,
            Shape::Inline(bytes) => !self.staging.bytes.has_room(bytes.len()),
            Shape::List => !self.staging.sges.has_room(sges as usize),
        } {
            return Err(Why::StagingFull);
        }
        let Some(taken) = self.slab.take(State::Staged) else { return Err(self.why_no_slot()) };

        // SAFETY: the slot has just been taken.
        let slot = unsafe { taken.get_mut() };
        let mut flags = Flags::empty();
        (slot.tag, slot.owner) = (tag, id);
        match shape {
            Shape::One(entry) => slot.sge = entry.sge(len),
            Shape::Inline(bytes) => {
                flags |= Flags::INLINE;
                slot.sge = Sge::new(self.staging.bytes.end(), len, 0);
                // SAFETY: there is room.
                unsafe { self.staging.bytes.append(bytes) };
            }
            Shape::List => {
                flags |= Flags::LIST;
                slot.sge = Sge::new(self.staging.sges.end(), len, sges);
                // Providers disagree on what an empty SGE means, so none is passed on.
                local.each(&mut |entry| {
                    if entry.len() == 0 {
                        return;
                    }
                    // SAFETY: there is room for the entries that were counted, which are these. A
                    // count that the domain finds is this worker's.
                    unsafe {
                        self.staging.sges.append(&[entry.sge(entry.len() as u32)]);
                        if let Ok(Some(count)) = domain.check(entry, false) {
                            self.use_lists.push(&mut slot.more_regions, count.acquire());
                        }
                    }
                });
            }
        }
        if let Some(count) = use_count {
            flags |= Flags::IN_REGION;
            // SAFETY: the count is this worker's.
            slot.region = Some(unsafe { count.acquire() });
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
        if let Some(peer) = request.peer() {
            flags |= Flags::ADDRESSED;
            let (destination, reference) = self.peers.acquire(peer.0);
            (slot.to, slot.peer) = (destination, Some(reference));
        }
        flags.set(Flags::FENCE, request.is_fenced());
        let fast_path = match (shape, opcode) {
            _ if !merged || request.is_fenced() => FastPath::empty(),
            (Shape::One(_), Opcode::Write) => FastPath::WRITE,
            (Shape::One(_), Opcode::Read) => FastPath::READ,
            (Shape::One(_), Opcode::Send) => FastPath::SEND,
            (Shape::Inline(_), Opcode::Send) => FastPath::INLINE_SEND,
            _ => FastPath::empty(),
        };
        slot.head = Head::send(opcode, fast_path, flags);
        Ok((at, place, taken))
    }
}

impl Entry<'_> {
    #[inline]
    fn len(self) -> usize {
        match self {
            Self::Buf(buf) => buf.sge().len() as usize,
            Self::Slice(slice) => slice.len(),
        }
    }

    /// `len` is the entry's length, found to fit 32 bits.
    #[inline]
    fn sge(self, len: u32) -> Sge {
        match self {
            Self::Buf(buf) => buf.sge(),
            Self::Slice(slice) => Sge::new(slice.address, len, slice.lkey()),
        }
    }
}

/// The protection domain that a worker's memory must be of.
#[derive(Clone, Copy)]
struct Domain<'t> {
    keys: &'t ObjectId,
    worker: &'t DeferredDrops,
}

impl Domain<'_> {
    /// Checks an entry's domain and rights, and finds the count that is to keep its region alive.
    #[inline(always)]
    fn check<'a>(self, entry: Entry<'a>, filled: bool) -> Result<Option<&'a UseCount>, Why> {
        match entry {
            Entry::Buf(buf) if buf.keys() == *self.keys => Ok(None),
            Entry::Buf(_) => Err(Why::WrongDomain),
            Entry::Slice(slice)
                if filled && !slice.region.access().contains(Access::LOCAL_WRITE) =>
            {
                Err(Why::ReadOnly)
            }
            Entry::Slice(slice) => {
                slice.region.use_count(self.worker, self.keys).map(Some).ok_or(Why::WrongDomain)
            }
        }
    }

    /// Checks every entry, and returns their total length and how many are not empty.
    #[inline(never)]
    fn check_list(
        self,
        local: &dyn Local,
        opcode: Opcode,
        limits: &Limits,
    ) -> Result<(usize, u32), Why> {
        let (mut len, mut count, mut checked) = (0usize, 0usize, Ok(()));
        local.each(&mut |entry| {
            len = len.saturating_add(entry.len());
            count += usize::from(entry.len() > 0);
            checked = checked.and(self.check(entry, opcode.fills_local()).map(drop));
        });
        checked?;
        let most = limits.max_sges(opcode).min(MAX_SGES as u32);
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
