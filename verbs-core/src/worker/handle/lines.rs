//! Waiting for room. The requests for one queue stand in a line, and only the first of them is woken.
//!
//! A line waits either for its own queue, and is looked at when that changes, or for the CQ, in turn
//! with the other lines that do. So the cost of a request does not depend on how many others wait.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use tokio::sync::{Mutex, Notify, OwnedMutexGuard};

use crate::worker::Worker;
use crate::worker::id::{Id, IdMap};
use crate::worker::limits::Needs;
use crate::worker::refusal::Why;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Side {
    Send,
    Recv,
}

/// A send queue or a receive queue.
pub(super) type Key = (Id, Side);

#[derive(Default)]
pub(super) struct Line {
    /// The first request holds it. It is fair, so the others are in order.
    head: Arc<Mutex<()>>,
    has_room: Notify,
}

/// A request's place in a line.
struct Place<'a> {
    line: Arc<Line>,
    /// Last, so that the driver no longer counts the request when it looks at the line.
    driver: WakeOnDrop<'a>,
}

/// A line may have been offered room in the CQ. When its last request leaves without using that, even one
/// that never got to the head, the driver must offer it to another line.
struct WakeOnDrop<'a>(&'a Notify);

impl Drop for WakeOnDrop<'_> {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

/// The first place in a line.
pub(super) struct Turn<'a> {
    _head: OwnedMutexGuard<()>,
    place: Place<'a>,
}

impl<'a> Turn<'a> {
    pub(super) async fn take(line: Arc<Line>, driver: &'a Notify) -> Self {
        let place = Place { line, driver: WakeOnDrop(driver) };
        let _head = Arc::clone(&place.line.head).lock_owned().await;
        Self { _head, place }
    }

    pub(super) async fn await_room(&self) {
        self.place.driver.0.notify_one();
        self.place.line.has_room.notified().await;
    }
}

/// What a request is to do.
pub(super) enum Admission {
    /// Be posted. That will not be refused for lack of room.
    Now,
    /// Get to the head of this line, or if it is there, wait for room.
    Wait(Arc<Line>),
}

#[derive(PartialEq)]
enum Room {
    Enough,
    NoneInQueue,
    NoneInCq,
    /// Waiting cannot help, and the post will say why.
    Never,
}

fn room(worker: &Worker, (id, side): Key) -> Room {
    let Some(queue) = worker.engine.queue(id) else { return Room::Never };
    let (is_open, has_place) = match side {
        Side::Send => (queue.limits().send_depth() > 0, queue.has_send_room()),
        Side::Recv => (!queue.limits().denied().contains(Needs::RECV), queue.recv_places() > 0),
    };
    match worker.engine.lacks_slot() {
        _ if !is_open || queue.limits().is_stopped() => Room::Never,
        _ if !has_place => Room::NoneInQueue,
        None => Room::Enough,
        Some(_) if side == Side::Recv && worker.engine.recv_room(id, 1) > 0 => Room::Enough,
        Some(Why::CqFull) => Room::NoneInCq,
        Some(_) => Room::Never,
    }
}

/// How a line stands with the CQ.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    None,
    /// It is in [`Lines::starved`].
    Starved,
    /// It has been woken for a free entry, which others must leave to it.
    Offered,
}

struct Entry {
    line: Arc<Line>,
    claim: Claim,
}

impl Entry {
    /// Requests get their references under the worker's lock, so an empty line stays so meanwhile.
    fn len(&self) -> usize {
        Arc::strong_count(&self.line) - 1
    }
}

#[derive(Default)]
pub(super) struct Lines {
    all: IdMap<Key, Entry>,
    /// The lines that wait for the CQ, in order, and those that have been offered an entry. Some may have
    /// gone on since.
    starved: VecDeque<Key>,
    offered: Vec<Key>,
    /// The SRQs that have lines. A report does not name its SRQ, so they are looked at every time.
    srqs: Vec<Id>,
    /// The receive queues that the provider has found full, although the worker had room in them.
    overfull: Vec<Id>,
}

impl Lines {
    fn room(&self, worker: &Worker, key: Key) -> Room {
        match room(worker, key) {
            Room::Never => Room::Never,
            _ if key.1 == Side::Recv && self.overfull.contains(&key.0) => Room::NoneInQueue,
            room => room,
        }
    }

    /// Has the receives of `queue` wait until [`Self::doubt_fullness`].
    pub(super) fn note_full(&mut self, queue: Id) {
        self.overfull.push(queue);
    }

    /// Lets receives try the provider again, since one has been reported or a queue has stopped.
    pub(super) fn doubt_fullness(&mut self) {
        self.overfull.clear();
    }

    /// Forgets the lines that have gone on. While the CQ stays full, nothing else does.
    fn prune_starved(&mut self) {
        if self.starved.len() > 2 * self.all.len() {
            let (all, mut seen) = (&self.all, HashSet::new());
            let is_starved = |key: &Key| all.get(key).is_some_and(|it| it.claim == Claim::Starved);
            self.starved.retain(|key| is_starved(key) && seen.insert(*key));
        }
    }

    /// Decides on a request, which has the `turn` if it is first in its line.
    pub(super) fn admit(
        &mut self,
        worker: &Worker,
        key: Key,
        turn: Option<&Turn<'_>>,
    ) -> Admission {
        let (room, mut entry) = (self.room(worker, key), self.all.get_mut(&key));
        let waiting = entry.as_deref().map_or(0, Entry::len);
        let offer = entry.as_mut().filter(|entry| turn.is_some() && entry.claim == Claim::Offered);
        let has_offer = offer.map(|entry| entry.claim = Claim::None).is_some();
        // Sends take the CQ's room in turn, or the busiest queue would get all of it.
        let claims = self.starved.len() + self.offered.len();
        let is_fair = key.1 == Side::Recv
            || has_offer
            || claims == 0
            || worker.engine.free_slots(claims + 1) > claims;
        if room == Room::Never
            || room == Room::Enough && is_fair && (turn.is_some() || waiting == 0)
        {
            if entry.is_some() && waiting <= usize::from(turn.is_some()) {
                self.all.remove(&key);
            }
            return Admission::Now;
        }
        let entry = self.all.entry(key).or_insert_with(|| Entry {
            line: turn.map(|turn| Arc::clone(&turn.place.line)).unwrap_or_default(),
            claim: Claim::None,
        });
        if turn.is_some() && room != Room::NoneInQueue && entry.claim == Claim::None {
            entry.claim = Claim::Starved;
            // Receives and pages can take an entry that was offered. The line keeps its place then.
            self.starved.insert(if has_offer { 0 } else { self.starved.len() }, key);
        }
        if worker.engine.srq_view(key.0).is_some() && !self.srqs.contains(&key.0) {
            self.srqs.push(key.0);
        }
        Admission::Wait(Arc::clone(&entry.line))
    }

    /// Wakes the first request of a line whose queue may have changed.
    pub(super) fn review(&mut self, worker: &Worker, key: Key) {
        let Some(entry) = self.all.get(&key) else { return };
        let has_news = match self.room(worker, key) {
            Room::Never => true,
            Room::NoneInQueue => false,
            // A receive may have room of its own. Otherwise a line that waits for the CQ is woken in its turn.
            Room::Enough => entry.claim == Claim::None || key.1 == Side::Recv,
            Room::NoneInCq => entry.claim == Claim::None,
        };
        if has_news {
            entry.line.has_room.notify_one();
        }
        let is_gone = worker.engine.queue(key.0).is_none_or(|queue| queue.limits().is_stopped());
        if is_gone || entry.len() == 0 {
            self.all.remove(&key);
        }
    }

    /// Wakes as many of the lines that wait for the CQ as that has room for, and those of SRQs with room.
    pub(super) fn share_room(&mut self, worker: &Worker) {
        let mut srqs = std::mem::take(&mut self.srqs);
        srqs.iter().for_each(|&srq| self.review(worker, (srq, Side::Recv)));
        srqs.retain(|&srq| self.all.contains_key(&(srq, Side::Recv)));
        self.srqs = srqs;
        self.prune_starved();

        let Self { all, starved, offered, .. } = self;
        // Whether a line has that claim and a request. One without any is forgotten.
        let has_claim = |all: &mut IdMap<Key, Entry>, key: Key, claim| match all.get(&key) {
            Some(entry) if entry.len() == 0 => all.remove(&key).is_none(),
            entry => entry.is_some_and(|entry| entry.claim == claim),
        };
        offered.retain(|&key| has_claim(all, key, Claim::Offered));
        let free = match worker.engine.lacks_slot() {
            Some(Why::CqFull) => 0,
            // Receives have taken all of the CQ, which each request is to be told.
            Some(_) => usize::MAX,
            None => worker.engine.free_slots(starved.len() + offered.len()),
        };
        while offered.len() < free
            && let Some(key) = starved.pop_front()
        {
            if has_claim(all, key, Claim::Starved)
                && let Some(entry) = all.get_mut(&key)
            {
                entry.claim = Claim::Offered;
                entry.line.has_room.notify_one();
                offered.push(key);
            }
        }
    }

    /// Wakes every line and forgets it, since its requests will be refused.
    pub(super) fn dismiss(&mut self) {
        std::mem::take(self).all.values().for_each(|entry| entry.line.has_room.notify_one());
    }
}
