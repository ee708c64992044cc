//! Reading a work completion: what it says of its request, and of the request's queue pair.

use std::cell::Cell;
use std::collections::VecDeque;

use super::backend::{POLL_BATCH, RecvAids, Verdict};
use super::closing::Flush;
use super::event::{Failure, Unsolicited};
use super::grh;
use super::id::{Id, IdMap};
use super::limits::GRH_LEN;
use super::outcome::{Notes, Outcome};
use super::queue::QueueState;
use super::recv_marker::RecvMarker;
use super::requests::Receipt;
use super::work_completion::WorkCompletion;
use crate::cq::{WcFlags, WcStatus};
use crate::error::Error;
use crate::handle::ObjectId;
use crate::qp::{PeerName, Transport};

/// What a worker knows of its queues, and what their completions have left for it to do.
#[derive(Default)]
pub(super) struct Completions {
    queues: IdMap<Id, QueueState>,
    by_object: IdMap<ObjectId, Id>,
    /// Queue pairs by number, for completions that come through an SRQ or have no request, and
    /// whether each receives datagrams.
    by_number: IdMap<u32, (Id, bool)>,
    /// The latest answer from that.
    recent: Cell<Option<(u32, (Id, bool))>>,
    pub(super) unsolicited: VecDeque<Unsolicited>,
    /// Queue pairs to attend to once the provider's lock is released, oldest first.
    pub(super) failed_qps: VecDeque<FailedQp>,
    /// Queue pairs that polls are to destroy, in the order of their next looks.
    pub(super) flushes: VecDeque<Flush>,
    /// The first of those destroys that has failed, when there was nobody to tell.
    pub(super) late_failure: Option<Error>,
}

/// What has happened to a queue pair.
#[derive(Clone, Copy)]
pub(super) enum FailedQp {
    /// It has had a failed completion, so its state must be looked at.
    Completion(Id),
    /// The provider has refused a post, and nothing says whether it will complete the requests.
    Post(Id),
}

impl Completions {
    /// `unsolicited` is whether the CQ may have completions of no request.
    pub(super) fn new(unsolicited: bool) -> Self {
        Self {
            unsolicited: VecDeque::with_capacity(if unsolicited { POLL_BATCH } else { 0 }),
            failed_qps: VecDeque::with_capacity(POLL_BATCH),
            ..Self::default()
        }
    }

    pub(super) fn add_queue(&mut self, id: Id, state: QueueState) {
        if let Some((transport, number)) = state.qp {
            let datagrams = matches!(transport, Transport::Ud | Transport::Srd);
            self.by_number.insert(number, (id, datagrams));
            self.recent.set(None);
        }
        self.by_object.insert(state.object, id);
        self.queues.insert(id, state);
    }

    /// Forgets the names of a destroyed queue, which the device may give to another.
    pub(super) fn forget_names(&mut self, id: Id) {
        let Some(state) = self.queues.get(&id) else { return };
        self.by_object.remove(&state.object);
        if let Some((_, number)) = state.qp
            && self.by_number.get(&number).is_some_and(|&(owner, _)| owner == id)
        {
            self.by_number.remove(&number);
            self.recent.set(None);
        }
    }

    pub(super) fn remove_queue(&mut self, id: Id) {
        self.forget_names(id);
        self.queues.remove(&id);
    }

    pub(super) fn queue(&self, id: Id) -> Option<&QueueState> {
        self.queues.get(&id)
    }

    pub(super) fn queue_mut(&mut self, id: Id) -> Option<&mut QueueState> {
        self.queues.get_mut(&id)
    }

    /// The queue that an asynchronous event names.
    pub(super) fn find(&self, object: ObjectId) -> Option<Id> {
        self.by_object.get(&object).copied()
    }

    /// The queue pair of that number or [`Id::NONE`], and whether it receives datagrams.
    #[inline(always)]
    pub(super) fn by_number(&self, qp_num: u32) -> (Id, bool) {
        match self.recent.get() {
            Some((number, found)) if number == qp_num => found,
            _ => self.look_up(qp_num),
        }
    }

    #[inline(never)]
    fn look_up(&self, qp_num: u32) -> (Id, bool) {
        let found = self.by_number.get(&qp_num).copied().unwrap_or_default();
        self.recent.set(Some((qp_num, found)));
        found
    }

    /// Reads a receive's completion into its report, and returns how it ended.
    #[inline(always)]
    pub(super) fn read_recv<W: WorkCompletion>(
        &self,
        recv: &mut impl Receipt,
        wc: W,
        aids: &RecvAids,
    ) -> WcStatus {
        if W::ONLY_DATAGRAMS && !recv.has_grh() && wc.status().is_success() {
            let status = fill(recv, wc, 0, &None);
            if status.is_success() && recv.wants_sender() {
                recv.set_sender(wc.source());
                wc.extra().sgid.into_iter().for_each(|sgid| recv.set_sender_gid(sgid));
            }
            status
        } else if W::ONLY_DATAGRAMS || recv.has_origin() {
            self.read_recv_with_origin(recv, wc, aids)
        } else if wc.status().is_success() {
            fill(recv, wc, 0, &aids.marker)
        } else {
            wc.status()
        }
    }

    /// For a receive of an SRQ, or of datagrams.
    #[inline(always)]
    fn read_recv_with_origin(
        &self,
        recv: &mut impl Receipt,
        wc: impl WorkCompletion,
        aids: &RecvAids,
    ) -> WcStatus {
        let (has_grh, mut is_datagram) = (recv.has_grh(), true);
        if recv.is_of_srq() {
            let owner;
            (owner, is_datagram) = self.by_number(wc.qp_num());
            recv.set_owner(owner);
        }
        if !wc.status().is_success() {
            return wc.status();
        }
        let status = fill(recv, wc, if has_grh { GRH_LEN as u32 } else { 0 }, &aids.marker);
        if !status.is_success() {
            return status;
        }
        if is_datagram && recv.wants_sender() {
            recv.set_sender(wc.source());
            if has_grh && let Some(sgid) = grh::sender_gid(recv, aids.grhs(), wc) {
                recv.set_sender_gid(sgid);
            } else if let Some(sgid) = wc.extra().sgid {
                recv.set_sender_gid(sgid);
            }
        }
        WcStatus::SUCCESS
    }

    /// Reads a completion that belongs to no request.
    pub(super) fn read_unmatched(&mut self, wc: impl WorkCompletion) {
        let extra = wc.extra();
        let qp = extra.unsolicited.then(|| self.by_number.get(&wc.qp_num())).flatten();
        let Some(&(qp, _)) = qp else { return };
        let mut outcome = Outcome { status: wc.status(), ..Outcome::default() };
        let (notes, len) = if outcome.status.is_success() {
            (outcome.imm, (outcome.src_qp, outcome.slid)) = (wc.imm(), wc.source());
            outcome.sgid = extra.sgid.unwrap_or_default();
            let gid = if extra.sgid.is_some() { Notes::SENDER_GID } else { Notes::empty() };
            (Notes::IMM | Notes::SENDER | gid, wc.byte_len())
        } else {
            outcome.vendor_err = wc.vendor_err();
            (Notes::empty(), 0)
        };
        self.unsolicited.push_back(Unsolicited { qp, notes, len, outcome });
    }

    /// Notes what a request's failure says of its queue pair.
    pub(super) fn read_failure(
        &mut self,
        qp: Id,
        peer: Option<PeerName>,
        failure: Failure,
    ) -> Verdict {
        let Some(state) = self.queues.get_mut(&qp) else {
            return Verdict { is_fatal: false, cause: WcStatus::SUCCESS };
        };
        let (is_harmless, is_fatal) = match state.qp.map(|(transport, _)| transport) {
            // SRD outlives its peers' faults, which can be frequent, so the device is not asked.
            Some(Transport::Srd) => (failure.status.is_the_peers_fault(), failure.is_flushed()),
            Some(Transport::Ud) => (false, failure.is_flushed()),
            // A DC target serves many initiators, and fails only the receive that one of them spoils.
            Some(Transport::Dct) => (false, false),
            Some(Transport::Rc | Transport::Uc | Transport::Dci) | None => (false, true),
        };
        if !is_harmless && state.error().is_none() {
            if state.suspected.is_none() {
                self.failed_qps.push_back(FailedQp::Completion(qp));
            }
            // A flush shows that the failure before it, which might have been survived, was fatal.
            state.suspected =
                state.suspected.filter(|_| failure.is_flushed()).or(Some((failure, peer)));
        }
        if is_fatal {
            let (first, peer) =
                state.suspected.filter(|_| failure.is_flushed()).unwrap_or((failure, peer));
            state.fail(Some(first.status), peer, || first.into());
        }
        Verdict { is_fatal, cause: state.cause() }
    }

    /// Notes that the provider has refused a post.
    pub(super) fn note_refusal(&mut self, queue: Id, error: Error) {
        if let Some(state) = self.queues.get_mut(&queue) {
            state.fail(None, None, || error);
            // An SRQ's receives come back when it is closed.
            self.failed_qps.extend(state.qp.map(|_| FailedQp::Post(queue)));
        }
    }
}

/// Reads a successful receive, less a GRH of `skip` bytes. That fails if the device has accepted a
/// message that is too long for the buffers.
#[inline(always)]
pub(super) fn fill(
    recv: &mut impl Receipt,
    wc: impl WorkCompletion,
    skip: u32,
    marker: &Option<RecvMarker>,
) -> WcStatus {
    // The flags come first, so that no value has to be kept across the library's call for them.
    if wc.flags().contains(WcFlags::WITH_IMM) {
        recv.set_imm(wc.imm());
        let len = wc.byte_len().saturating_sub(skip);
        let mut shows_write = |marker: RecvMarker| recv.shows_write(marker, wc.wr_id(), len);
        if wc.is_write() || skip == 0 && marker.is_some_and(&mut shows_write) {
            recv.set_len(len);
            recv.set_written();
            recv.fill_to(0);
            return WcStatus::SUCCESS;
        }
    }
    let filled = wc.byte_len().saturating_sub(skip);
    recv.set_len(filled);
    let fits = match wc.message().and_then(|all| all.get(skip as usize..)).filter(|_| filled > 0) {
        Some(payload) => recv.fill_with(payload),
        None => recv.fill_to(filled),
    };
    if fits { WcStatus::SUCCESS } else { WcStatus::LOC_LEN_ERR }
}
