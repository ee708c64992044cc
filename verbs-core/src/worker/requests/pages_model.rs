//! Requests of pages against a device that is a list of WQEs, over seeded runs.
//!
//! The device completes in any order that its kind allows. A failure flushes an ordered queue, with a
//! completion for every WQE, and fails only its own page on any other.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;

use super::model::{KEYS, caps};
use super::{Matched, Payload, PeerAddress, QueueRef, Requests, SendRequest, SendRun};
use crate::cq::WcStatus;
use crate::memory::{Access, Region};
use crate::qp::{QpCaps, Transport};
use crate::quirks::{Family, Quirks};
use crate::worker::event::Failure;
use crate::worker::id::Id;
use crate::worker::limits::Limits;
use crate::worker::opcode::Opcode;
use crate::worker::pages::Pages;
use crate::worker::refusal::Why;

const PAGE: usize = 8;
const MOST_PAGES: u32 = 600;

struct Wqe {
    tag: u64,
    wr_id: u64,
    is_signalled: bool,
}

struct Queue {
    id: Id,
    depth: usize,
    /// The WQEs that have had no completion, or none after them.
    wqes: VecDeque<Wqe>,
    /// The tag of its latest request.
    latest: u64,
    is_flushing: bool,
}

#[derive(Default)]
struct Request {
    /// The remote indices of the pages that are not posted yet.
    unposted: VecDeque<u32>,
    total: usize,
    in_flight: usize,
    has_failed: bool,
}

struct World<const ORDERED: bool> {
    rng: Rng,
    table: Requests<()>,
    queues: Vec<Queue>,
    requests: HashMap<u64, Request>,
    region: Region,
    next_tag: u64,
    succeeded: usize,
}

impl<const ORDERED: bool> World<ORDERED> {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut table = Requests::new(rng.choice([1, 2, 7, 40, 1000]).unwrap(), KEYS).unwrap();
        let transport = if ORDERED { Transport::Dci } else { Transport::Srd };
        let add_queue = |_| {
            let depth = rng.choice([1, 2, 5, 33, 200]).unwrap();
            let caps = QpCaps { transport, ..caps(depth, 0) };
            let limits = Limits::of_qp(caps, &Quirks::new(Family::Other, None, false));
            let id = table.add_queue(limits, (), Default::default()).unwrap();
            let peer = table.add_peer(PeerAddress::NONE, Default::default(), Box::new(())).unwrap();
            table.set_own_peer(id, peer);
            Queue {
                id,
                depth: depth as usize,
                wqes: VecDeque::new(),
                latest: 0,
                is_flushing: false,
            }
        };
        let queues = (0..3).map(add_queue).collect();
        let region = Region::fake(KEYS, 0, MOST_PAGES as usize * PAGE, Access::empty());
        Self { rng, table, queues, requests: HashMap::new(), region, next_tag: 0, succeeded: 0 }
    }

    fn post(&mut self, queue: usize) {
        let total = if self.rng.bool() { self.rng.u32(1..8) } else { self.rng.u32(1..MOST_PAGES) };
        let to: Vec<_> = (0..total).map(|_| self.rng.u32(..MOST_PAGES)).collect();
        let pages = Pages::write(&self.region, self.region.remote(), PAGE, 0..total, to.clone());
        self.next_tag += 1;
        match self.table.accept_pages(self.queues[queue].id, &mut pages.with_imm(1), self.next_tag)
        {
            Ok(at) => {
                let request =
                    Request { unposted: to.into(), total: total as usize, ..Request::default() };
                self.requests.insert(self.next_tag, request);
                self.queues[queue].latest = self.next_tag;
                self.feed(at);
            }
            Err(Why::Denied(_)) => assert!(self.queues[queue].is_flushing),
            Err(why) => assert!(matches!(why, Why::SendQueueFull | Why::CqFull), "{why:?}"),
        }
    }

    fn feed(&mut self, at: QueueRef) {
        // SAFETY: the queue is the table's, and the batch is read before the table is used again.
        unsafe {
            let id = Requests::<()>::at(at).0;
            let Some(mut batch) = self.table.commit_pages(at, ORDERED, |_| WcStatus::SUCCESS)
            else {
                return;
            };
            let (last, completions) = (batch.last(), batch.completions());
            let mut signalled = 0;
            while let Some(mut run) = batch.next_run::<false>() {
                signalled += self.write(id, &run);
                while run.advance() {
                    signalled += self.write(id, &run);
                }
            }
            assert_eq!(signalled + self.write(id, &last), completions);
            Requests::<()>::end_feed_if_posted(at);
        }
    }

    /// Returns 1 if the page is signalled.
    fn write(&mut self, id: Id, page: &impl SendRequest) -> u64 {
        let queue = self.queues.iter_mut().find(|queue| queue.id == id).unwrap();
        let request = self.requests.get_mut(&queue.latest).unwrap();
        let position = request.total - request.unposted.len();
        let Payload::One(sge) = page.payload() else { panic!("a page has one SGE") };
        let remote = request.unposted.pop_front().unwrap() as usize;
        assert_eq!(
            (sge.address(), page.remote().0),
            ((position * PAGE) as u64, (remote * PAGE) as u64)
        );
        assert_eq!(page.opcode() == Opcode::WriteImm, request.unposted.is_empty());
        assert!(ORDERED || page.is_signalled());
        assert!(
            ORDERED || !request.unposted.is_empty() || request.in_flight == 0,
            "the value may overtake"
        );
        assert!(!request.has_failed);
        request.in_flight += 1;
        queue.wqes.push_back(Wqe {
            tag: queue.latest,
            wr_id: page.wr_id(),
            is_signalled: page.is_signalled(),
        });
        let unsignalled = queue.wqes.iter().rev().take_while(|wqe| !wqe.is_signalled).count();
        assert!(queue.wqes.len() <= queue.depth && unsignalled < (queue.depth / 4).max(32));
        page.is_signalled().into()
    }

    fn complete(&mut self, queue: usize) {
        let queue = &mut self.queues[queue];
        let Some(chosen) = self.rng.choice(0..queue.wqes.len()) else { return };
        let fails = queue.is_flushing || self.rng.u16(..if ORDERED { 300 } else { 3000 }) == 0;
        let signalled = queue.wqes.iter().position(|wqe| wqe.is_signalled).unwrap();
        let range = match ORDERED {
            false => chosen..=chosen,
            true if queue.is_flushing => 0..=0,
            true => 0..=if fails { chosen.min(signalled) } else { signalled },
        };
        let ended: Vec<_> = queue.wqes.drain(range).collect();
        let wqe = ended.last().unwrap();
        let request = self.requests.get_mut(&wqe.tag).unwrap();
        (request.in_flight, request.has_failed) =
            (request.in_flight - ended.len(), request.has_failed | fails);
        if fails && ORDERED {
            queue.is_flushing = true;
            self.table.stop(queue.id);
        }
        // SAFETY: there is no device, and each reference is fresh.
        unsafe {
            let transfer = match self.table.complete::<ORDERED>(wqe.wr_id) {
                Matched::Page(transfer) if wqe.is_signalled => transfer,
                Matched::Nothing if fails => self.table.find_unsignalled(wqe.wr_id).unwrap(),
                _ => panic!("the completion matched wrongly"),
            };
            if fails {
                let (status, cause) = (WcStatus::REM_ACCESS_ERR, WcStatus::SUCCESS);
                self.table.fail_pages(transfer, Failure { status, vendor_err: 0, cause });
            }
            if wqe.is_signalled
                && let Some(batch) = self.table.complete_page::<ORDERED>(transfer)
            {
                self.table.make_ready(batch);
            }
        }
    }

    /// What a poll does once it has taken completions.
    fn feed_and_report(&mut self) {
        while let Some((at, ())) = self.table.next_hungry() {
            self.feed(at);
        }
        while let Some(done) = self.table.report() {
            let request = self.requests.remove(&done.tag()).expect("it is reported once");
            assert_eq!(request.in_flight, 0, "a page could still run");
            assert!(!done.is_ok() || !request.has_failed && request.unposted.is_empty());
            assert_eq!(done.len(), if done.is_ok() { request.total * PAGE } else { 0 });
            self.succeeded += usize::from(done.is_ok());
        }
        assert!(self.requests.values().all(|request| request.in_flight > 0), "a request is stuck");
    }

    fn run(mut self) -> usize {
        for step in 0.. {
            let queue = self.rng.usize(..self.queues.len());
            match self.rng.u8(..10) {
                _ if step > 2000 && self.requests.is_empty() => break,
                0 if step <= 2000 => self.post(queue),
                1 | 2 => self.feed_and_report(),
                _ => self.complete(queue),
            }
            let in_flight: usize = self.queues.iter().map(|queue| queue.wqes.len()).sum();
            assert!(in_flight <= self.table.capacity(), "a flush would overrun the CQ");
        }
        assert!(!self.region.is_in_use());
        assert!(self.queues.iter().all(|queue| self.table.remove_queue(queue.id).is_some()));
        let slots =
            self.queues.iter().map(|queue| queue.depth).sum::<usize>().min(self.table.capacity());
        assert_eq!(self.table.slab.reserve(usize::MAX / 2), slots, "room was lost");
        self.succeeded
    }
}

#[test]
fn pages_keep_to_the_room_of_ordered_queues() {
    assert!((0..100).map(|seed| World::<true>::new(seed).run()).sum::<usize>() > 1000);
}

#[test]
fn pages_keep_to_the_room_of_unordered_queues() {
    assert!((0..100).map(|seed| World::<false>::new(seed).run()).sum::<usize>() > 500);
}
