//! One run: queues come and go, faults strike, and at the end everything is dropped.

use super::Trouble;
use super::books::{Books, Request, SIZE, Totals};
use crate::capability::Capability;
use crate::faults::{Witness, destroys, impatient, watched};
use crate::fixture::{PATIENCE, on_port, pattern, worker_on};
use crate::harness::{Env, Result};
use anyhow::{Context as _, ensure};
use fastrand::Rng;
use rdma_verbs::prelude::*;
use rdma_verbs::{QpCaps, QpSpec, QueueId, RecvRing, ReleaseQueue, Transport};
use std::collections::HashSet;
use std::time::Instant;
use verbs_sim::{Device, Status};

const ACTIONS: usize = 400;
const MOST_ENDS: usize = 8;

/// One end of a connection.
#[derive(Clone, Copy)]
pub struct End {
    pub side: usize,
    pub qp: QpId,
    pub srq: Option<SrqId>,
    pub caps: QpCaps,
    pub number: u32,
    pub far: QpId,
    pub far_endpoint: Endpoint,
}

pub struct World<'a> {
    env: &'a Env,
    trouble: Trouble,
    pub rng: Rng,
    pub workers: Vec<Worker>,
    pub books: Books<'a>,
    pub pd: Pd,
    pub next_tag: u64,
    ends: Vec<End>,
    /// Ends whose ids must now be refused.
    stale: Vec<End>,
    pub closed: HashSet<QpId>,
    /// Those of them that a poll is to destroy, with their sides.
    stopped: Vec<(usize, QpId)>,
    /// With their sides, and whether they are for UD.
    srqs: Vec<(usize, bool, SrqId)>,
    /// With their sides. They stay after their queues and workers have gone.
    pub rings: Vec<(usize, RecvRing)>,
    /// Regions that requests of both workers read.
    pub regions: Vec<(Region, Witness)>,
    pub witnesses: Vec<Witness>,
    pub releases: ReleaseQueue,
    port_down: bool,
    removed: bool,
    destroy_failed: bool,
    nic: Device,
}

impl<'a> World<'a> {
    pub fn new(env: &'a Env, seed: u64, trouble: Trouble, totals: &'a mut Totals) -> Result<Self> {
        let nic = env.another_sim(|nic| match seed % 4 {
            3 => nic.seed(seed),
            _ => nic.seed(seed).stepped(),
        })?;
        let pd = Context::open(nic.name())?.alloc_pd()?;
        let mut world = Self {
            env,
            trouble,
            rng: Rng::with_seed(seed),
            workers: Vec::new(),
            books: Books::new(&pd, env.has(Capability::Atomics), totals)?,
            pd,
            next_tag: 0,
            ends: Vec::new(),
            stale: Vec::new(),
            closed: HashSet::new(),
            stopped: Vec::new(),
            srqs: Vec::new(),
            rings: Vec::new(),
            regions: Vec::new(),
            witnesses: Vec::new(),
            releases: ReleaseQueue::new(),
            port_down: false,
            removed: false,
            destroy_failed: false,
            nic,
        };
        world.workers = vec![world.new_worker()?, world.new_worker()?];
        Ok(world)
    }

    pub fn run(mut self) -> Result {
        for _ in 0..ACTIONS {
            self.act()?;
            self.books.check_regions()?;
        }
        if self.rng.bool() && !self.removed {
            self.settle()?;
        }
        self.finish()
    }

    fn act(&mut self) -> Result {
        let (side, action) = (self.rng.usize(..2), self.rng.u8(..100));
        let from = if self.rng.u8(..30) == 0 { &self.stale } else { &self.ends };
        let Some(&end) = self.rng.choice(from) else { return self.connect() };
        let (burst, polls) = (self.rng.usize(1..=4), self.rng.usize(1..=24));
        match action {
            0..20 => (0..burst).try_for_each(|_| self.receive(end))?,
            20..42 => (0..burst).try_for_each(|_| self.post(end))?,
            42..48 => self.workers[side].flush(),
            48..60 => _ = self.nic.step(),
            60..80 => self.poll(side, polls)?,
            80..84 if self.ends.len() < MOST_ENDS => self.connect()?,
            84..86 => self.close(end)?,
            86..90 => self.replace_what_failed()?,
            90..93 => self.change_regions()?,
            93 if self.rng.u8(..4) == 0 => self.replace_worker(side)?,
            94 if self.rng.bool() => self.close_srq()?,
            94 => self.reserve(end),
            95..98 if self.trouble >= Trouble::Traffic => self.disturb(end),
            98.. => self.heal(),
            _ => {}
        }
        Ok(())
    }

    /// `None` for an error that a fault accounts for.
    pub fn tolerate<T>(&self, result: rdma_verbs::Result<T>) -> Result<Option<T>> {
        let explained = self.removed || self.port_down || self.nic.failed_command().is_some();
        match result {
            Err(_) if explained => Ok(None),
            result => Ok(Some(result?)),
        }
    }

    pub fn may_leak(&mut self) -> bool {
        self.destroy_failed |= self.nic.failed_command().is_some_and(|it| destroys(it.name));
        self.destroy_failed || self.removed
    }

    fn new_worker(&mut self) -> rdma_verbs::Result<Worker> {
        let cq = CqOptions::new(self.rng.u32(12..60));
        let classic = self.rng.u8(..4) == 0 && !self.env.has(Capability::Direct);
        worker_on(self.env, &self.pd, if classic { cq.classic() } else { cq })
    }

    fn poll(&mut self, side: usize, most: usize) -> Result {
        for _ in 0..most {
            let Some(event) = self.workers[side].poll()? else { break };
            if let Event::Messages(ring) = event {
                let most = self.rng.usize(..8);
                ensure!(self.read_ring(ring, most)?, "an event of no ring");
                continue;
            }
            let (done, may_leak) = (event.into_done().context("no request's")?, self.may_leak());
            self.books.report(side, done, may_leak)?;
        }
        Ok(())
    }

    fn connect(&mut self) -> Result {
        let spec = match self.rng.u8(..6) {
            0 if self.env.has(Capability::Uc) => on_port(self.env, Uc::new()),
            1 if self.env.has(Capability::Ud) => on_port(self.env, Ud::new()),
            _ => impatient(self.env),
        };
        let sides = [self.rng.usize(..2), self.rng.usize(..2)];
        let mut made = Vec::new();
        let connected = self.try_connect(sides, &spec, &mut made);
        if self.tolerate(connected)?.is_none() {
            made.into_iter().try_for_each(|(side, qp, _)| self.close_qp(side, qp))?;
        }
        Ok(())
    }

    fn try_connect(
        &mut self,
        sides: [usize; 2],
        spec: &QpSpec,
        made: &mut Vec<(usize, QpId, Option<SrqId>)>,
    ) -> rdma_verbs::Result<()> {
        let mut endpoints = Vec::new();
        for side in sides {
            let srq = self.choose_srq(side, spec.transport())?;
            let spec = spec.clone().send_depth(self.rng.u32(1..=16)).recv_sge(2);
            let spec = srq.into_iter().fold(spec.recv_depth(self.rng.u32(1..=12)), QpSpec::srq);
            let qp = self.workers[side].create_qp(spec)?;
            made.push((side, qp, srq));
            if srq.is_none() {
                self.offer_ring(side, qp)?;
            }
            endpoints.push(self.workers[side].endpoint(qp)?);
        }
        let mut ends = Vec::new();
        for (index, &(side, qp, srq)) in made.iter().enumerate() {
            let (far, far_endpoint) = (made[1 - index].1, endpoints[1 - index]);
            self.workers[side].connect(qp, &far_endpoint)?;
            let (caps, number) = (self.workers[side].qp_caps(qp)?, endpoints[index].qp_num());
            self.books.numbers.insert(qp, number);
            ends.push(End { side, qp, srq, caps, number, far, far_endpoint });
        }
        self.ends.extend(ends);
        Ok(())
    }

    fn choose_srq(&mut self, side: usize, kind: Transport) -> rdma_verbs::Result<Option<SrqId>> {
        if !self.env.has(Capability::Srq) || kind == Transport::Uc || self.rng.u8(..3) > 0 {
            return Ok(None);
        }
        let for_ud = kind == Transport::Ud;
        if let Some(&(.., srq)) = self.srqs.iter().find(|it| (it.0, it.1) == (side, for_ud)) {
            return Ok(Some(srq));
        }
        let options = SrqOptions::new(self.rng.u32(1..=12)).sge(2);
        let srq =
            self.workers[side].create_srq(&if for_ud { options.for_ud() } else { options })?;
        self.srqs.push((side, for_ud, srq));
        self.offer_ring(side, srq).map(|()| Some(srq))
    }

    fn close(&mut self, end: End) -> Result {
        if let Some(at) = self.stopped.iter().position(|it| it.1 == end.qp) {
            self.finish_stop(at)?;
        }
        if self.closed.contains(&end.qp) {
            let again = self.workers[end.side].close_qp(end.qp);
            ensure!(again.is_err_and(|error| error.kind() == ErrorKind::UnknownId));
            return Ok(());
        }
        self.ends.retain(|other| other.qp != end.qp);
        self.stale.push(end);
        self.close_qp(end.side, end.qp)
    }

    fn close_qp(&mut self, side: usize, qp: QpId) -> Result {
        // A close waits a tenth of a second for completions that are held.
        if self.rng.u8(..16) > 0 {
            self.nic.release_completions();
        }
        self.closed.insert(qp);
        if self.rng.bool() {
            self.stopped.push((side, qp));
            return Ok(self.workers[side].stop_qp(qp)?);
        }
        let closed = self.workers[side].close_qp(qp);
        ensure!(closed.is_ok() || self.may_leak(), "{closed:?}");
        Ok(())
    }

    /// Closes a queue pair that was stopped, unless a poll has destroyed it.
    fn finish_stop(&mut self, at: usize) -> Result {
        let (side, qp) = self.stopped.swap_remove(at);
        let failure =
            self.workers[side].close_qp(qp).err().filter(|it| it.kind() != ErrorKind::UnknownId);
        ensure!(failure.is_none() || self.may_leak(), "{failure:?}");
        Ok(())
    }

    /// The queue may be shallower than that, or have a ring, or the CQ may be full.
    fn reserve(&mut self, end: End) {
        let queue = end.srq.map_or(end.qp.into(), QueueId::from);
        let _refused = self.workers[end.side].reserve_receives(queue, self.rng.u32(..4));
    }

    /// What a program would do, and what keeps most of a run's requests on healthy queues.
    fn replace_what_failed(&mut self) -> Result {
        for end in self.ends.clone() {
            if self.workers[end.side].qp_error(end.qp).is_some() || self.closed.contains(&end.far) {
                self.close(end)?;
            }
        }
        if self.ends.len() < 4 { self.connect() } else { Ok(()) }
    }

    fn close_srq(&mut self) -> Result {
        let Some(&(side, _, srq)) = self.rng.choice(&self.srqs) else { return Ok(()) };
        let closed = self.workers[side].close_srq(srq);
        if self.ends.iter().any(|end| end.srq == Some(srq)) {
            ensure!(closed.is_err_and(|error| error.kind() == ErrorKind::Busy));
        } else {
            ensure!(closed.is_ok() || self.may_leak(), "{closed:?}");
            self.srqs.retain(|other| other.2 != srq);
        }
        Ok(())
    }

    fn change_regions(&mut self) -> Result {
        if self.regions.len() > self.rng.usize(..4) {
            let (region, witness) = self.regions.swap_remove(self.rng.usize(..self.regions.len()));
            if self.rng.bool() {
                self.revoke(region, witness)?;
            }
        } else {
            let made = watched(&self.pd, &pattern(self.rng.u64(..), SIZE));
            let made = self.tolerate(made)?;
            self.witnesses.extend(made.iter().map(|(_, witness)| witness.clone()));
            if let Some((region, witness)) = made {
                let varied = self.vary(region)?;
                self.regions.extend(varied.map(|region| (region, witness)));
            }
        }
        let drained = self.releases.drain();
        self.tolerate(drained).map(drop)
    }

    /// A region that is busy stays in use.
    fn revoke(&mut self, region: Region, witness: Witness) -> Result {
        let uses =
            |request: &Request| request.region.as_ref().is_some_and(|it| it.0.ptr_eq(&witness.0));
        let is_used = self.books.open.values().any(uses);
        match region.try_close() {
            Ok(()) => ensure!(!is_used, "a region was closed under a request"),
            Err(error) => {
                let is_fair = is_used && error.kind() == ErrorKind::Busy;
                ensure!(is_fair || self.may_leak(), "{error:?}");
                self.regions.extend(error.into_region().map(|region| (region, witness)));
            }
        }
        Ok(())
    }

    /// Drops or closes a worker, with whatever it has outstanding.
    fn replace_worker(&mut self, side: usize) -> Result {
        let new = self.new_worker();
        let Some(new) = self.tolerate(new)? else { return Ok(()) };
        let old = std::mem::replace(&mut self.workers[side], new);
        if self.rng.bool() {
            let closed = old.close();
            ensure!(closed.is_ok() || self.may_leak(), "{closed:?}");
        } else {
            drop(old);
        }
        self.books.write_off(side);
        for end in self.ends.extract_if(.., |end| end.side == side) {
            self.closed.insert(end.qp);
            self.stale.push(end);
        }
        self.srqs.retain(|srq| srq.0 != side);
        Ok(())
    }

    fn disturb(&mut self, end: End) {
        const STATUSES: [Status; 4] = [
            Status::LocalQpOperation,
            Status::RemoteAccess,
            Status::RetryExceeded,
            Status::RnrRetryExceeded,
        ];
        const ERRNOS: [i32; 4] = [libc::EIO, libc::ENOMEM, libc::EINVAL, libc::EBUSY];
        const COMMANDS: [&str; 4] = ["modify_qp", "query_qp", "destroy_qp", "dereg_mr"];
        // Before a new fault makes the device forget the last.
        self.may_leak();
        let (which, errno) = (self.rng.usize(..4), ERRNOS[self.rng.usize(..4)]);
        match self.rng.u8(..if self.trouble == Trouble::Commands { 16 } else { 9 }) {
            0..3 => self.nic.fail_request(self.rng.u64(1..8), STATUSES[which]),
            3 => _ = self.nic.fail_qp(end.number),
            4 | 5 => self.nic.hold_completions(),
            6 => self.nic.lose_qp(end.number),
            7 => self.nic.pause(),
            8 => {
                self.port_down = true;
                self.nic.set_port_up(1, false);
            }
            9 if self.rng.u8(..4) == 0 => {
                self.removed = true;
                self.nic.remove();
            }
            9..13 => self.nic.fail_command(self.rng.u64(1..12), errno),
            _ => self.nic.fail_next(COMMANDS[which], errno),
        }
    }

    fn heal(&mut self) {
        self.nic.release_completions();
        self.nic.restore_peers();
        self.nic.resume();
        self.nic.set_port_up(1, true);
        self.port_down = false;
    }

    /// On a device that works, only the receives of healthy queues may wait for a close.
    fn settle(&mut self) -> Result {
        self.heal();
        let started = Instant::now();
        loop {
            (0..2).try_for_each(|side| self.poll(side, usize::MAX))?;
            let mut due = self.books.open.iter().filter(|(_, request)| {
                let failed = |qp| self.workers[request.side].qp_error(qp).is_some();
                request.kind != OpKind::Recv
                    || request.qp.is_some_and(|qp| failed(qp) || self.closed.contains(&qp))
            });
            let Some((tag, request)) = due.next() else { return Ok(()) };
            let queue = || request.qp.map(|qp| self.workers[request.side].query_qp(qp));
            ensure!(started.elapsed() < PATIENCE, "request {tag} is stuck on {:?}", queue());
            self.nic.step();
        }
    }

    fn finish(mut self) -> Result {
        let side = self.rng.usize(..6);
        if side < 2 {
            self.replace_worker(side)?;
        }
        while let Some(&end) = self.rng.choice(&self.ends) {
            self.close(end)?;
        }
        while !self.srqs.is_empty() {
            self.close_srq()?;
        }
        self.heal();
        self.nic.step();
        (0..self.stopped.len()).rev().try_for_each(|at| self.finish_stop(at))?;
        (0..2).try_for_each(|side| self.poll(side, usize::MAX))?;

        let may_leak = self.may_leak();
        let Self { mut rng, workers, books, pd, rings, regions, witnesses, releases, nic, .. } =
            self;
        let mut rest = books.close(may_leak)?;
        rest.push(Box::new(pd));
        rest.push(Box::new(releases));
        rest.extend(workers.into_iter().map(|worker| Box::new(worker) as _));
        rest.extend(rings.into_iter().map(|ring| Box::new(ring) as _));
        rest.extend(regions.into_iter().map(|(region, _)| Box::new(region) as _));
        rng.shuffle(&mut rest);
        drop(rest);
        if !may_leak && nic.failed_command().is_none_or(|command| !destroys(command.name)) {
            ensure!(nic.live_objects().is_empty(), "leaked: {:?}", nic.live_objects());
            ensure!(witnesses.iter().all(Witness::is_freed), "a region's memory was leaked");
        }
        Ok(())
    }
}
