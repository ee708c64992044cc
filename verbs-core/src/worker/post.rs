//! Checking a send, write, read or atomic, and staging it.

use super::Worker;
use super::id::QpId;
use super::lane::{Lane, MAX_PIECES, needs};
use super::op::sealed::{Local, Piece, Shape};
use super::op::{Op, Request, Source};
use super::refusal::{Refused, Why};
use super::slot::{Flags, Head, SlotRef, opcode, plain};
use crate::memory::Access;
use crate::memory::tally::{Keeper, Tally};
use crate::qp::Sge;

impl Worker {
    /// Checks `op` and stages it on `qp`. It starts at the next [`flush`](Self::flush) at the
    /// latest, and is reported by exactly one [`Done`](crate::Done) that carries `tag`.
    ///
    /// A refused request has had no effect, and its buffers are in the error. Only
    /// [`QueueFull`](crate::ErrorKind::QueueFull) is worth retrying, after a poll.
    #[inline(always)]
    pub fn post<L: Source>(&mut self, qp: QpId, op: Op<L>, tag: u64) -> Result<(), Refused> {
        let Op { local, request } = op;
        if !matches!(local.shape(), Shape::List)
            && let Ok(slot) = self.stage::<true>(qp, &local, request, tag)
        {
            self.ledger.slots[slot].hold(local.into_bufs().unwrap_or_default());
            return Ok(());
        }
        self.post_any(qp, local, request.rebuilt(), tag)
    }

    /// Takes lists and empty requests too, and finds the reason for a refusal.
    #[cold]
    #[inline(never)]
    fn post_any(
        &mut self,
        qp: QpId,
        local: impl Local,
        request: Request,
        tag: u64,
    ) -> Result<(), Refused> {
        let staged = self.stage::<false>(qp, &local, request, tag);
        let bufs = local.into_bufs().unwrap_or_default();
        match staged {
            Ok(slot) => {
                self.ledger.slots[slot].hold(bufs);
                Ok(())
            }
            Err(why) => Err(Refused { error: self.explain(qp.0, why), bufs }),
        }
    }

    /// Whether [`post`](Self::post) has room on `qp` now. If this is true and a post is refused,
    /// the reason is not `QueueFull`.
    #[inline]
    pub fn has_room(&self, qp: QpId) -> bool {
        self.ledger.lanes.get(qp.0).is_none_or(|lane| {
            // Where polling cannot make room, the post gets to say why.
            let ledger = &self.ledger;
            match lane.head == lane.limit {
                true => lane.denied() == !0 || lane.send_depth == 0,
                false if ledger.slots.next_free().is_some() => true,
                false => lane.denied() == !0 || ledger.receives >= ledger.slots.limit(),
            }
        })
    }

    /// Nothing changes until every check has passed. A `QUICK` attempt merges some checks, so it may
    /// give a wrong reason, and it turns an empty request down.
    #[inline(always)]
    fn stage<const QUICK: bool>(
        &mut self,
        qp: QpId,
        local: &impl Local,
        request: Request,
        tag: u64,
    ) -> Result<SlotRef, Why> {
        let shape = match local.shape() {
            Shape::Inline([]) if QUICK => return Err(Why::NoBuffer),
            Shape::Inline([]) => Shape::List,
            shape => shape,
        };
        // Before the lane is looked at, since a flush can fail it.
        let staging = &self.ledger.staging;
        if match shape {
            Shape::One(_) => false,
            Shape::Inline(bytes) => staging.bytes.capacity() - staging.bytes.len() < bytes.len(),
            Shape::List => staging.pieces.capacity() - staging.pieces.len() < MAX_PIECES,
        } {
            self.flush();
        }
        if !matches!(shape, Shape::One(_)) && !self.ledger.has_staged() {
            self.ledger.staging.clear();
        }

        let ledger = &mut self.ledger;
        let owner = ledger.lanes.find_for_request(qp.0).ok_or(Why::UnknownQueue)?;
        let lane = &mut ledger.lanes[owner];
        let needs = request.needs(matches!(shape, Shape::Inline(_)));
        let merged = QUICK && request.peer.is_none();
        let apart = if merged { needs & !(needs::OPS | needs::OWN_PEER) } else { needs };
        if apart & lane.denied() != 0 {
            return Err(Why::Denied(needs));
        }
        let (mut tally, mut pieces) = (None, 0);
        let len = match shape {
            Shape::One(piece) => {
                tally = check_piece(piece, request.fills_local(), &ledger.keeper)?;
                piece.len()
            }
            Shape::Inline(bytes) if bytes.len() > lane.max_inline as usize => {
                return Err(Why::InlineTooLong(bytes.len()));
            }
            Shape::Inline(bytes) => bytes.len(),
            Shape::List => {
                let len;
                (len, pieces) = check_list(local, request.opcode, lane, &ledger.keeper)?;
                len
            }
        };
        let most = if request.remote.is_some() { lane.max_rdma_len } else { lane.max_send_len };
        if !merged && len > most as usize {
            return Err(Why::TooLong(len, most));
        }
        check_remote(len, &request)?;
        if merged && !lane.takes(request.opcode, len) {
            return Err(Why::TooLong(len, most));
        }
        let len = len as u32;
        let peer = match request.peer {
            Some(peer) => Some(self.peers.get(peer).ok_or(Why::UnknownPeer)?),
            None => None,
        };
        if lane.head == lane.limit {
            return Err(Why::SendQueueFull);
        }
        let at = ledger.slots.next_free().ok_or(Why::CqFull)?;

        lane.head += 1;
        let sequence = lane.head;
        let slot = ledger.slots.take(at);
        let mut flags = Flags::SENDING;
        (slot.tag, slot.owner, slot.lane, slot.sequence) = (tag, qp.0, Some(owner), sequence);
        match shape {
            Shape::One(piece) => slot.sge = piece.sge(len),
            Shape::Inline(bytes) => {
                flags |= Flags::INLINE;
                slot.sge = Sge::new(end_of(&ledger.staging.bytes), len, 0);
                ledger.staging.bytes.extend_from_slice(bytes);
            }
            Shape::List => {
                flags |= Flags::LIST;
                slot.sge = Sge::new(end_of(&ledger.staging.pieces), len, pieces);
                local.each(&mut |piece| {
                    // Providers disagree on what an empty piece means, so none is passed on.
                    if piece.len() > 0 {
                        ledger.staging.pieces.push(piece.sge(piece.len() as u32));
                        if let Ok(Some(tally)) = check_piece(piece, false, &ledger.keeper) {
                            ledger.list_pins.push(&mut slot.more_pins, tally.pin());
                        }
                    }
                });
            }
        }
        if let Some(tally) = tally {
            flags |= Flags::PINNED;
            slot.pin = Some(tally.pin());
        }
        if let Some(remote) = request.remote {
            (slot.remote_address, slot.rkey) = (remote.address, remote.key as u32);
        }
        if let Some(imm) = request.imm {
            slot.outcome.imm = imm;
        }
        if let Some(operands) = request.operands {
            slot.operands = operands;
        }
        if let Some((destination, tally)) = peer {
            flags |= Flags::ADDRESSED;
            (slot.to, slot.peer_pin) = (destination, Some(tally.pin()));
        }
        flags.set(Flags::FENCE, request.fence);
        let plain = match shape {
            _ if !merged || request.fence => 0,
            Shape::One(_) => plain::of(request.opcode),
            Shape::Inline(_) if request.opcode == opcode::SEND => plain::INLINE_SEND,
            _ => 0,
        };
        slot.head = Head { opcode: request.opcode, plain, flags };
        ledger.lanes.stage(owner, at, &mut ledger.slots);
        Ok(at)
    }
}

/// The address of the next value that is pushed.
#[inline(always)]
#[allow(clippy::ptr_arg, reason = "a slice's pointer reaches no further than its length")]
fn end_of<T>(staged: &Vec<T>) -> u64 {
    staged.as_ptr().wrapping_add(staged.len()).expose_provenance() as u64
}

impl Piece<'_> {
    #[inline(always)]
    fn len(self) -> usize {
        match self {
            Self::Buf(buf) => buf.sge().len() as usize,
            Self::Slice(slice) => slice.len(),
        }
    }

    /// `len` is the piece's length, found to fit 32 bits.
    #[inline(always)]
    fn sge(self, len: u32) -> Sge {
        match self {
            Self::Buf(buf) => buf.sge(),
            Self::Slice(slice) => Sge::new(slice.address, len, slice.lkey()),
        }
    }
}

/// Checks a piece's domain and rights, and finds the tally that is to keep its region alive.
#[inline(always)]
fn check_piece<'a>(
    piece: Piece<'a>,
    filled: bool,
    keeper: &Keeper,
) -> Result<Option<&'a Tally>, Why> {
    match piece {
        Piece::Buf(buf) if buf.keys() == keeper.keys => Ok(None),
        Piece::Buf(_) => Err(Why::WrongDomain),
        Piece::Slice(slice) if filled && !slice.region.access().contains(Access::LOCAL_WRITE) => {
            Err(Why::ReadOnly)
        }
        Piece::Slice(slice) => slice.region.tally(keeper).map(Some).ok_or(Why::WrongDomain),
    }
}

/// Checks every piece, and returns their total length and how many are not empty.
#[inline(never)]
fn check_list(
    local: &dyn Local,
    opcode: u8,
    lane: &Lane,
    keeper: &Keeper,
) -> Result<(usize, u32), Why> {
    let (mut len, mut count, mut checked) = (0usize, 0usize, Ok(()));
    local.each(&mut |piece| {
        len = len.saturating_add(piece.len());
        count += usize::from(piece.len() > 0);
        checked = checked.and(check_piece(piece, opcode >= opcode::READ, keeper).map(drop));
    });
    checked?;
    let most = lane.details.caps.map_or(0, |caps| match opcode {
        opcode::SEND | opcode::SEND_IMM => caps.send_sge,
        opcode::WRITE | opcode::WRITE_IMM => caps.write_sge,
        opcode::READ => caps.read_sge,
        _ => 1,
    });
    if count > most as usize {
        return Err(Why::TooManyPieces(count, most));
    }
    Ok((len, count as u32))
}

#[inline(always)]
fn check_remote(len: usize, request: &Request) -> Result<(), Why> {
    if let Some(remote) = request.remote {
        if request.operands.is_some() && (len != 8 || remote.address % 8 != 0) {
            return Err(Why::BadAtomic(len, remote.address));
        }
        if len > remote.len {
            return Err(Why::RemoteTooShort(len, remote.len));
        }
    }
    Ok(())
}
