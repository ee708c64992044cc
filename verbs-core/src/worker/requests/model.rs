//! The table against a model of it, over seeded runs of random calls, with no device.
//!
//! The model is plain collections. The test plays a back end that may complete in any order that its
//! kind allows, repeat or invent completions, refuse receives, and fail to destroy queues.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fastrand::Rng;

use super::{Destroyed, Matched, Payload, PeerAddress, Requests, SendRequest, SendRun, Staged};
use crate::cq::WcStatus;
use crate::handle::ObjectId;
use crate::memory::{Access, Buf, Bufs, Region};
use crate::qp::{QpCaps, SendOps, Transport};
use crate::quirks::{Family, Quirks};
use crate::srq::SrqOptions;
use crate::worker::form::Form;
use crate::worker::id::{Id, PeerId};
use crate::worker::limits::Limits;
use crate::worker::op::Op;
use crate::worker::refusal::Why;
use crate::worker::source::sealed::Local;

pub(super) const KEYS: ObjectId = ObjectId(1);
const CAPACITY: usize = 12;
const REGION_AT: u64 = 0x1000;

/// What a back end must be shown of a send's local side.
#[derive(Clone, Debug, PartialEq)]
enum Shown {
    Addresses(Vec<u64>),
    Inline(Vec<u8>),
}

#[derive(Debug)]
struct Request {
    tag: u64,
    /// Set once it is posted.
    wr_id: u64,
    bufs: Vec<u64>,
    shown: Shown,
    uses_region: bool,
    peer: Option<Id>,
    is_flushed: bool,
}

#[derive(Default)]
struct Queue {
    send_depth: usize,
    recv_depth: usize,
    is_stopped: bool,
    staged: VecDeque<Request>,
    sends: VecDeque<Request>,
    receives: VecDeque<Request>,
    parked: Vec<Request>,
}

struct World<const ORDERED: bool> {
    rng: Rng,
    table: Requests<()>,
    queues: BTreeMap<Id, Queue>,
    /// With whether each still has a slot of the slab.
    ready: VecDeque<(Request, bool)>,
    /// With whether each has been removed.
    peers: BTreeMap<Id, (Arc<()>, bool)>,
    /// What abandoned requests hold for ever.
    leaked: Vec<Request>,
    old_ids: Vec<Id>,
    old_wr_ids: Vec<u64>,
    idle: Vec<Buf>,
    region: Region,
    next_tag: u64,
    reported: usize,
}

pub(super) fn caps(send_depth: u32, recv_depth: u32) -> QpCaps {
    QpCaps {
        transport: Transport::Dci,
        ops: SendOps::all(),
        send_depth,
        recv_depth,
        send_sge: 2,
        write_sge: 2,
        read_sge: 2,
        recv_sge: 2,
        max_inline: 16 << 10,
        inline_write: true,
        max_send_len: 1 << 20,
        max_rdma_len: 1 << 20,
    }
}

fn address(buf: &Buf) -> u64 {
    buf.sge().address()
}

impl<const ORDERED: bool> World<ORDERED> {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            table: Requests::new(CAPACITY as u32, KEYS).unwrap(),
            queues: BTreeMap::new(),
            ready: VecDeque::new(),
            peers: BTreeMap::new(),
            leaked: Vec::new(),
            old_ids: Vec::new(),
            old_wr_ids: Vec::new(),
            idle: Vec::new(),
            region: Region::fake(KEYS, REGION_AT, 1 << 10, Access::LOCAL_WRITE),
            next_tag: 0,
            reported: 0,
        }
    }

    fn step(&mut self) {
        let any = self.rng.choice(self.queues.keys()).copied();
        match (self.rng.u8(..40), any) {
            (_, None) => self.add_queue(),
            (0, _) if self.queues.len() < 4 => self.add_queue(),
            (1, Some(id)) => self.close(id),
            (2, _) => self.change_peers(),
            (3, Some(id)) => self.park(id),
            (4, _) => self.complete_stale(),
            (5..14, Some(id)) => self.stage(id),
            (14..19, Some(id)) => self.recv(id),
            (19..23, _) => self.flush(),
            (23..27, Some(id)) => self.complete_send(id),
            (27..31, Some(id)) => self.complete_recv(id),
            _ => _ = self.report(),
        }
        self.check();
    }

    fn add_queue(&mut self) {
        let (send_depth, recv_depth) = (self.rng.u32(1..6), self.rng.u32(1..6));
        let quirks = Quirks::new(Family::Other, None, false);
        let limits = match self.rng.u8(..4) {
            0 => Limits::of_srq(&SrqOptions::new(recv_depth).sge(2), &quirks),
            _ => Limits::of_qp(caps(send_depth, recv_depth), &quirks),
        };
        let (send_depth, recv_depth) = (limits.send_depth() as usize, recv_depth as usize);
        let id = self.table.add_queue(limits, (), Default::default()).unwrap();
        let own_peer =
            self.table.add_peer(PeerAddress::NONE, Default::default(), Box::new(())).unwrap();
        self.table.set_own_peer(id, own_peer);
        self.table.remove_peer(own_peer);
        self.queues.insert(id, Queue { send_depth, recv_depth, ..Queue::default() });
    }

    fn change_peers(&mut self) {
        match self.rng.choice(&mut self.peers).filter(|_| self.next_tag.is_multiple_of(2)) {
            Some((&id, (_, removed))) => {
                self.table.remove_peer(id);
                *removed = true;
            }
            None => {
                let owner = Arc::new(());
                let id = self.table.add_peer(
                    PeerAddress::NONE,
                    Default::default(),
                    Box::new(Arc::clone(&owner)),
                );
                self.peers.insert(id.unwrap(), (owner, false));
            }
        }
    }

    fn buf(&mut self) -> Buf {
        self.idle.pop().unwrap_or_else(|| Buf::fake(KEYS, Box::leak(Box::new([0; 8]))))
    }

    fn request(&mut self, bufs: Vec<u64>, shown: Shown) -> Request {
        self.next_tag += 1;
        let uses_region = matches!(&shown, Shown::Addresses(all) if all.contains(&REGION_AT));
        let (tag, wr_id, peer, is_flushed) = (self.next_tag, 0, None, false);
        Request { tag, wr_id, bufs, shown, uses_region, peer, is_flushed }
    }

    fn stage(&mut self, id: Id) {
        let far = self.region.remote();
        let (region, buf) = (self.region.clone(), self.buf());
        let at = address(&buf);
        match self.rng.u8(..4) {
            0 => self.offer(id, Op::send(buf), vec![at], Shown::Addresses(vec![at])),
            1 => {
                let both = Shown::Addresses(vec![at, REGION_AT]);
                self.offer(id, Op::write((buf, region.slice(..8).unwrap()), far), vec![at], both);
            }
            kind => {
                self.idle.push(buf);
                if kind == 2 {
                    let one = Shown::Addresses(vec![REGION_AT]);
                    return self.offer(id, Op::read(&region, far), Vec::new(), one);
                }
                // The long ones fill the staging area.
                let bytes = vec![self.rng.u8(..); if self.rng.bool() { 5 } else { 7000 }];
                self.offer(id, Op::send_inline(&bytes), Vec::new(), Shown::Inline(bytes.clone()));
            }
        }
    }

    fn offer<L: Local>(&mut self, id: Id, op: Op<L>, bufs: Vec<u64>, shown: Shown) {
        let mut request = self.request(bufs, shown);
        request.peer = self.rng.choice(self.peers.keys()).copied().filter(|_| self.rng.bool());
        let op = request.peer.into_iter().fold(op, |op, peer| op.to(PeerId(peer)));
        let mut result = self.table.stage::<true, L>(id, op, request.tag);
        if let Err((_, op)) = result {
            result = self.table.stage::<false, L>(id, op, request.tag);
        }
        let (has_slot, queue) = (self.slots_in_use() < CAPACITY, &self.queues[&id]);
        let denied = queue.is_stopped || queue.send_depth == 0;
        let has_room = queue.staged.len() + queue.sends.len() < queue.send_depth;
        let has_peer = request.peer.is_none_or(|peer| !self.peers[&peer].1);
        let Err((why, op)) = result else {
            assert!(!denied && has_peer && has_room && has_slot);
            return self.queues.get_mut(&id).unwrap().staged.push_back(request);
        };
        match why {
            Why::Denied(_) => assert!(denied),
            Why::UnknownPeer => assert!(!has_peer),
            Why::SendQueueFull => assert!(!has_room),
            Why::StagingFull => assert!(self.table.has_staged()),
            other => self.check_no_slot(other),
        }
        self.take_back(op.into_local().into_bufs().unwrap_or_default(), &request);
    }

    /// The slab has only as many slots as its queues could use, so unreported requests can fill it
    /// short of its capacity.
    fn check_no_slot(&self, why: Why) {
        let depth: usize = self.queues.values().map(|it| it.send_depth + it.recv_depth).sum();
        let receives: usize = self.queues.values().map(|queue| queue.receives.len()).sum();
        assert!(self.slots_in_use() >= depth.min(CAPACITY), "{why:?}");
        match why {
            Why::CqFull => assert!(receives < CAPACITY),
            Why::CqFullOfReceives(count) => assert_eq!((count, receives), (CAPACITY, CAPACITY)),
            other => panic!("{other:?}"),
        }
    }

    fn flush(&mut self) {
        while let Some((at, ())) = self.table.next_staged() {
            // SAFETY: the queue is the next.
            let (id, doorbell) = unsafe { (Requests::<()>::at(at).0, self.table.commit(at)) };
            let queue = self.queues.get_mut(&id).unwrap();
            // SAFETY: the table does not change while the doorbell is read.
            let (count, mut staged) =
                unsafe { (doorbell.count(), Staged::<{ Form::ANY }>::new(doorbell.mark(), false)) };
            assert_eq!(count, queue.staged.len() as u64);
            while let Some(mut request) = queue.staged.pop_front() {
                let shown = match staged.payload() {
                    Payload::One(sge) | Payload::Empty(sge) => {
                        Shown::Addresses(vec![sge.address()])
                    }
                    Payload::List(all) => {
                        Shown::Addresses(all.iter().map(|it| it.address()).collect())
                    }
                    Payload::Inline(bytes) => Shown::Inline(bytes.to_vec()),
                };
                assert_eq!(shown, request.shown);
                request.wr_id = staged.wr_id();
                queue.sends.push_back(request);
                // SAFETY: as above, and only a request before the last is moved past.
                unsafe {
                    assert_eq!(staged.position().form().is_last(), queue.staged.is_empty());
                    if !queue.staged.is_empty() {
                        staged.advance();
                        staged = Staged::new(staged.position(), false);
                    }
                }
            }
        }
        assert!(self.queues.values().all(|queue| queue.staged.is_empty()));
    }

    fn recv(&mut self, id: Id) {
        let bufs: Bufs = (0..self.rng.u8(1..3)).map(|_| self.buf()).collect();
        let mut request =
            self.request(bufs.iter().map(address).collect(), Shown::Inline(Vec::new()));
        let accepted = self.table.accept_simple_recv(id, bufs, request.tag);
        let accepted = accepted.or_else(|bufs| self.table.accept_recv(id, bufs, request.tag));
        let queue = &self.queues[&id];
        let has_room = queue.receives.len() < queue.recv_depth;
        let bufs = match accepted {
            Ok(new) => {
                assert!(!queue.is_stopped && has_room && self.slots_in_use() < CAPACITY);
                // SAFETY: the receive has just been accepted, and there is no device.
                request.wr_id = unsafe { self.table.recv_to_post(new, None) }.wr_id;
                if self.rng.u8(..8) > 0 {
                    return self.queues.get_mut(&id).unwrap().receives.push_back(request);
                }
                self.old_wr_ids.push(request.wr_id);
                // SAFETY: as above.
                unsafe { self.table.cancel_recv(new) }
            }
            Err((why, bufs)) => {
                match why {
                    Why::Denied(_) => assert!(queue.is_stopped),
                    Why::RecvQueueFull => assert!(!has_room),
                    other => self.check_no_slot(other),
                }
                bufs
            }
        };
        self.take_back(bufs, &request);
    }

    fn park(&mut self, id: Id) {
        let queue = self.queues.get_mut(&id).unwrap();
        if queue.send_depth == 0 {
            // SAFETY: there is no CQ.
            unsafe { self.table.park_oldest_recv(id) };
            queue.parked.extend(queue.receives.pop_front());
        } else if self.rng.u8(..4) == 0 {
            self.table.stop(id);
            queue.is_stopped = true;
        }
    }

    /// Gives the table a completion, and says whether it finished anything.
    fn deliver(&mut self, wr_id: u64) -> bool {
        // SAFETY: there is no device, and the id is of no staged send.
        unsafe {
            let batch = match self.table.complete::<ORDERED>(wr_id) {
                Matched::Recv(batch) | Matched::Sends(batch) => Some(batch),
                Matched::Page(_) => panic!("there are no pages"),
                Matched::Repeat => None,
                Matched::Nothing => self.table.complete_parked(wr_id),
            };
            batch.map(|batch| self.table.make_ready(batch)).is_some()
        }
    }

    fn finish(&mut self, request: Request, has_slot: bool) {
        self.old_wr_ids.push(request.wr_id);
        self.ready.push_back((request, has_slot));
    }

    fn complete_send(&mut self, id: Id) {
        let sends = &mut self.queues.get_mut(&id).unwrap().sends;
        let Some(last) = self.rng.choice(0..sends.len()) else { return };
        let wr_id = sends[last].wr_id;
        let finished: Vec<_> = sends.drain(if ORDERED { 0 } else { last }..=last).collect();
        assert!(self.deliver(wr_id));
        finished.into_iter().for_each(|request| self.finish(request, true));
    }

    fn complete_recv(&mut self, id: Id) {
        let queue = self.queues.get_mut(&id).unwrap();
        let Some(index) = self.rng.choice(0..queue.receives.len() + queue.parked.len()) else {
            return;
        };
        let (request, has_slot) = match index.checked_sub(queue.receives.len()) {
            Some(index) => (queue.parked.swap_remove(index), false),
            None => (queue.receives.remove(index).unwrap(), true),
        };
        assert!(self.deliver(request.wr_id));
        self.finish(request, has_slot);
    }

    fn complete_stale(&mut self) {
        let old = self.rng.choice(&self.old_wr_ids).copied().unwrap_or(0);
        let latest = self.old_wr_ids.last().copied().unwrap_or(0);
        for wr_id in [old, latest, 0, 1, u64::MAX, self.rng.u64(1 << 60..) & !0xffff_fff0] {
            assert!(!self.deliver(wr_id), "{wr_id:#x} finished a request");
        }
        if let Some(&id) = self.rng.choice(&self.old_ids) {
            assert!(matches!(
                self.table.accept_recv(id, Bufs::new(), 0),
                Err((Why::UnknownQueue, _))
            ));
        }
    }

    fn close(&mut self, id: Id) {
        self.flush();
        let Queue { sends, receives, parked, .. } = self.queues.remove(&id).unwrap();
        let count = sends.len() + receives.len();
        assert!(count == 0 || self.table.remove_queue(id).is_none());
        let proven = match self.rng.u8(..8) {
            0 => None,
            1 => self.old_ids.last().copied(),
            _ => Some(id),
        };
        // SAFETY: there is no device.
        let proof = proven.map(|id| unsafe { Destroyed::new(id) });
        assert_eq!(self.table.reclaim(id, proof, WcStatus::SUCCESS), count + parked.len());
        let mut parked: Vec<_> = parked.into_iter().map(|request| (request, false)).collect();
        parked.sort_by_key(|(request, _)| request.tag);
        for (request, has_slot) in
            parked.into_iter().chain(sends.into_iter().chain(receives).map(|it| (it, true)))
        {
            let mut request = Request { is_flushed: true, ..request };
            if proven != Some(id) {
                let (bufs, shown) = (Vec::new(), request.shown.clone());
                let bare = Request { bufs, shown, uses_region: false, peer: None, ..request };
                self.leaked.push(std::mem::replace(&mut request, bare));
            }
            self.finish(request, has_slot);
        }
        assert!(self.table.remove_queue(id).is_some());
        self.old_ids.push(id);
    }

    fn report(&mut self) -> bool {
        let (done, expected) = (self.table.report(), self.ready.pop_front());
        assert_eq!(done.as_ref().map(|done| done.tag()), expected.as_ref().map(|it| it.0.tag));
        let (Some(done), Some((request, _))) = (done, expected) else { return false };
        assert_eq!(done.result().is_err_and(|failure| failure.is_flushed()), request.is_flushed);
        self.take_back(done.into_bufs(), &request);
        self.reported += 1;
        true
    }

    fn take_back(&mut self, bufs: Bufs, request: &Request) {
        assert_eq!(bufs.iter().map(address).collect::<Vec<_>>(), request.bufs);
        self.idle.extend(bufs);
    }

    fn slots_in_use(&self) -> usize {
        let listed =
            self.queues.values().map(|it| it.staged.len() + it.sends.len() + it.receives.len());
        listed.sum::<usize>() + self.ready.iter().filter(|(_, has_slot)| *has_slot).count()
    }

    fn check(&self) {
        for (&id, queue) in &self.queues {
            let real = self.table.queue(id).unwrap();
            assert_eq!(real.sends_outstanding(), queue.staged.len() + queue.sends.len());
            assert_eq!(real.recvs_outstanding(), queue.receives.len());
            assert!(self.table.oldest_recvs(id).eq(queue.receives.iter().map(|it| it.wr_id)));
        }
        let sends = self.queues.values().flat_map(|queue| queue.staged.iter().chain(&queue.sends));
        let holders = sends.chain(self.ready.iter().map(|it| &it.0)).chain(&self.leaked);
        assert_eq!(self.region.is_in_use(), holders.clone().any(|request| request.uses_region));
        for (&id, (owner, removed)) in &self.peers {
            let is_needed = !removed || holders.clone().any(|request| request.peer == Some(id));
            assert_eq!(Arc::strong_count(owner) == 2, is_needed);
        }
    }
}

fn run<const ORDERED: bool>() {
    let chosen = std::env::var("VERBS_MODEL_SEED").ok().map(|seed| seed.parse().unwrap());
    let mut reported = 0;
    for seed in chosen.map_or(0..=199, |seed: u64| seed..=seed) {
        // The harness shows this only for a failure, and then the last line has the seed.
        println!("VERBS_MODEL_SEED={seed}");
        let mut world = World::<ORDERED>::new(seed);
        (0..1500).for_each(|_| world.step());
        while let Some(&id) = world.queues.keys().next() {
            world.close(id);
        }
        while world.report() {}
        world.check();
        reported += world.reported;
    }
    assert!(reported > 100, "the runs reported only {reported} requests");
}

#[test]
fn ordered_queues_agree_with_the_model() {
    run::<true>();
}

#[test]
fn unordered_queues_agree_with_the_model() {
    run::<false>();
}

#[test]
#[cfg(debug_assertions)]
#[should_panic = "a slot was to become Finished"]
fn a_debug_build_catches_a_completion_of_a_send_that_was_never_posted() {
    let mut world = World::<false>::new(0);
    while world.queues.values().all(|queue| queue.send_depth == 0) {
        world.add_queue();
    }
    let (&id, _) = world.queues.iter().find(|(_, queue)| queue.send_depth > 0).unwrap();
    assert!(world.table.stage::<true, _>(id, Op::send_inline(b"x"), 0).is_ok());
    // It is the first use of one of the slots.
    (1..=CAPACITY as u64).for_each(|index| _ = world.deliver(1 << 32 | index));
}
