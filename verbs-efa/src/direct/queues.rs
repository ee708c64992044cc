//! The queue pairs of one CQ, by the numbers that completions name them by.

use std::ptr::NonNull;

use verbs_core::provider::{Arena, ContextExt};
use verbs_core::{ErrorKind, Qp, Result, Transport};

use super::cqe::{self, Cqe};
use super::ids::Ids;
use super::layout::Layout;
use super::recv::RecvRing;
use super::send::SendRing;
use super::wqe::{NARROW, RX_DESC, WIDE};
use crate::QpRings;

/// The rings of a queue pair. A worker's handle points to it, so it does not move.
#[repr(C, align(64))]
pub(super) struct Queue {
    pub(super) send: SendRing,
    pub(super) recv: RecvRing,
    number: u16,
}

#[derive(Clone, Copy, Default)]
struct Numbered {
    /// In the arena.
    queue: Option<NonNull<Queue>>,
    /// How many queue pairs have had the number.
    generation: u16,
}

/// No QP has this number.
const NO_NUMBER: u32 = u32::MAX;

pub(super) struct Queues {
    arena: Arena<Queue>,
    by_number: Vec<Numbered>,
    /// The number and the queue that a completion named last. One QP often serves all peers.
    recent: (u32, NonNull<Queue>),
    /// Whether sends carry their whole `wr_id`. That depends on the device alone.
    wide_ids: bool,
}

impl Queues {
    pub(super) fn new() -> Self {
        Self {
            arena: Arena::default(),
            by_number: Vec::new(),
            recent: (NO_NUMBER, NonNull::dangling()),
            wide_ids: false,
        }
    }

    /// Takes over the rings of a queue pair that has had no request.
    pub(super) fn insert(&mut self, qp: &Qp, rings: &QpRings) -> Result<NonNull<Queue>> {
        let (caps, is_first) = (qp.caps(), self.by_number.is_empty());
        let recv_sges = caps.recv_sge + u32::from(caps.transport == Transport::Ud);
        let (Ok(number), Some(send), Some(recv), true) = (
            u16::try_from(qp.qp_num()),
            Layout::of(&rings.send, &[NARROW, WIDE], caps.send_depth),
            Layout::of(&rings.recv, &[RX_DESC], caps.recv_depth * recv_sges),
            is_first || self.wide_ids == rings.send.wide_ids,
        ) else {
            let cause = format!("the direct path does not know this libefa's rings: {rings:?}");
            return Err(qp.context().error(ErrorKind::Unsupported, cause));
        };
        self.wide_ids = rings.send.wide_ids;
        let index = usize::from(number);
        self.by_number.resize(self.by_number.len().max(index + 1), Numbered::default());
        let generation = self.by_number[index].generation.wrapping_add(1);
        let send_ids = (!self.wide_ids).then(|| Ids::new(caps.send_depth, generation));
        let recv = RecvRing::new(recv, Ids::new(caps.recv_depth, generation));
        let queue = Queue { send: SendRing::new(send, send_ids), recv, number };
        let queue = self.arena.insert(queue);
        // A queue pair that had the number is destroyed, and keeps its `Queue` until it is removed.
        self.by_number[index] = Numbered { queue: Some(queue), generation };
        self.recent.0 = NO_NUMBER;
        Ok(queue)
    }

    /// # Safety
    /// `insert` gave the queue, which has not been removed.
    pub(super) unsafe fn remove(&mut self, queue: NonNull<Queue>) {
        // SAFETY: it is in the arena, and the table forgets it here.
        let removed = unsafe { self.arena.remove(queue) };
        self.by_number[usize::from(removed.number)].queue.take_if(|current| *current == queue);
        self.recent.0 = NO_NUMBER;
    }

    #[inline(always)]
    pub(super) fn of(&mut self, cqe: &Cqe) -> Option<&mut Queue> {
        if self.recent.0 != u32::from(cqe.qp_num) {
            self.look_up(cqe.qp_num)?;
        }
        // SAFETY: `remove` forgets the recent queue, and the data path is borrowed.
        Some(unsafe { self.recent.1.as_mut() })
    }

    #[cold]
    #[inline(always)]
    fn look_up(&mut self, number: u16) -> Option<()> {
        self.recent = (number.into(), self.by_number.get(usize::from(number))?.queue?);
        Some(())
    }

    /// The `wr_id` of a send's completion, unless its queue pair is gone. One of 64 bits has a
    /// generation of the worker's own.
    #[inline(always)]
    pub(super) fn sent(&mut self, cqe: &Cqe) -> Option<u64> {
        match self.wide_ids {
            true => Some(cqe.wide_id()),
            false => self.of(cqe)?.send.ids.as_mut()?.open().give_back(cqe.req_id),
        }
    }

    /// The `wr_id` of a receive's completion, unless its queue pair is gone.
    #[inline(always)]
    pub(super) fn received(&mut self, cqe: &Cqe) -> Option<u64> {
        self.of(cqe)?.recv.ids.open().give_back(cqe.req_id)
    }

    /// The `wr_id` of any completion that has a request.
    pub(super) fn completed(&mut self, cqe: &Cqe) -> Option<u64> {
        match cqe.flags & (cqe::Q_TYPE | cqe::UNSOLICITED) {
            cqe::SEND_QUEUE => self.sent(cqe),
            cqe::RECV_QUEUE => self.received(cqe),
            _ => None,
        }
    }
}

impl Drop for Queues {
    /// Frees the queues of the queue pairs that could not be destroyed.
    fn drop(&mut self) {
        for queue in self.by_number.iter().filter_map(|numbered| numbered.queue) {
            // SAFETY: it is in the arena, and was not removed.
            drop(unsafe { self.arena.remove(queue) });
        }
    }
}
