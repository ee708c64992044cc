//! The end that posts and measures.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use rdma_verbs::Transport;

use super::control::{Control, Message, out_of_turn};
use super::inbox::Outcome;
use super::report::{Bandwidth, Latency, Report, Row};
use super::shape::Shape;
use super::site::Site;
use super::station::Station;
use super::{Args, Connection, Operation, errors};
use crate::output::Progress;
use crate::wait;

const SIZES: [u32; 6] = [8, 64, 512, 4 << 10, 64 << 10, 1 << 20];

/// Exchanges that fill the caches before latency counts.
const WARM_UP: u64 = 8;

/// The client has one answer under way, and posts its next receive after that has come.
const RECEIVES: u16 = 2;

/// The flags, found to suit the device.
pub struct Plan<'a> {
    site: &'a Site,
    args: &'a Args,
    shape: Shape,
    sizes: Vec<u32>,
}

impl<'a> Plan<'a> {
    pub fn new(site: &'a Site, args: &'a Args) -> Result<Self> {
        let work = &args.work;
        ensure!(work.post_list <= work.tx_depth, "--post_list is longer than --tx-depth");
        site.check()?;
        let is_srd = site.nic.reliable().transport() == Transport::Srd;
        let usual = if is_srd { Connection::Srd } else { Connection::Rc };
        let shape = Shape {
            operation: args.operation,
            connection: work.connection.unwrap_or(usual),
            size: 0,
            qps: work.qp,
            tx_depth: work.tx_depth,
            rx_depth: work.rx_depth,
            inline_size: work.inline_size,
            pages: work.pages,
            ring: work.ring,
        };
        let longest = site.longest(&shape)?;
        let mut sizes = if work.all { (1..=23).map(|n| 1 << n).collect() } else { SIZES.to_vec() };
        sizes.retain(|&size| size <= longest.min(shape.largest_size()));
        if let Some(&most) = work.size.iter().max() {
            let (name, operation) = (site.nic.context.name(), args.operation);
            ensure!(
                most <= longest,
                "--size is {most}, and on {name} a {operation} has at most {longest} bytes"
            );
            sizes.clone_from(&work.size);
        }
        sizes.iter().try_for_each(|&size| Shape { size, ..shape }.check())?;
        Ok(Self { site, args, shape, sizes })
    }

    pub fn run(&self, control: &Control) -> Result<Report> {
        errors::watch(&self.site.nic, || self.sweep(control))
    }

    fn sweep(&self, control: &Control) -> Result<Report> {
        let (shape, args) = (self.shape, self.args);
        let mut report = Report {
            version: env!("CARGO_PKG_VERSION").into(),
            operation: shape.operation,
            transport: shape.connection,
            loopback: args.peer.loopback,
            client: self.site.end(),
            server: control.greet_server(shape.operation, self.site.end())?,
            mtu: 0,
            qps: shape.qps,
            tx_depth: shape.tx_depth,
            post_list: args.work.post_list,
            pages: shape.pages,
            ring: shape.ring,
            results: Vec::new(),
            error_counters: Default::default(),
        };
        for &size in &self.sizes {
            let row = self.measure(size, control, &mut report);
            let row = row.with_context(|| format!("at {size} bytes"))?;
            if !args.json {
                row.print()?;
            }
            report.results.push(row);
        }
        control.send(&Message::Report(report.clone()))?;
        Ok(report)
    }

    fn measure(&self, size: u32, control: &Control, report: &mut Report) -> Result<Row> {
        let shape = Shape { size, ..self.shape };
        let mut station = Station::new(self.site, shape, RECEIVES)?;
        control.send(&Message::Queues(shape, station.addresses()?))?;
        let Message::Queues(theirs, addresses) = control.receive()? else { return out_of_turn() };
        ensure!(theirs == shape, "the server is a release of `verbs` without --pages and --ring");
        report.mtu = station.connect(&addresses)?;
        if report.results.is_empty() && !self.args.json {
            report.print_heading()?;
        }

        let (step, steps) = (report.results.len() + 1, self.sizes.len());
        let show = |what| Progress::show(format_args!("[{step}/{steps}] {size} bytes: {what}"));
        let mut run = Run { plan: self, control, station };
        let latency = {
            let _progress = show("latency");
            run.latency()?
        };
        let _progress = show("bandwidth");
        run.station.reset()?;
        control.ask(&Message::Stream)?;
        let bandwidth = run.bandwidth()?;
        control.ask(&Message::Sent(bandwidth.messages))?;
        if shape.operation == Operation::Read {
            run.station.verify_target()?;
        }
        Ok(Row { size, inline: run.station.inline, latency, bandwidth })
    }
}

/// The measurements of one size.
struct Run<'a> {
    plan: &'a Plan<'a>,
    control: &'a Control,
    station: Station,
}

impl Run<'_> {
    fn latency(&mut self) -> Result<Latency> {
        for exchange in 0..WARM_UP {
            self.exchange(exchange)?;
        }
        let work = &self.plan.args.work;
        let (mut times, started) = (Histogram::<u64>::new(3)?, Instant::now());
        // A send or a write is answered by one of its kind, so it takes half of the round trip.
        let legs = if self.station.shape.operation == Operation::Read { 1 } else { 2 };
        loop {
            times.record(self.exchange(WARM_UP + times.len())?.as_nanos() as u64 / legs)?;
            if work
                .iters
                .map_or_else(|| started.elapsed() >= work.duration, |n| times.len() == u64::from(n))
            {
                return Ok(Latency::of(&times));
            }
        }
    }

    /// The time from posting a request until its answer is here. Then the queues are left idle.
    fn exchange(&mut self, number: u64) -> Result<Duration> {
        let operation = self.station.shape.operation;
        let mark = (number + 1) as u8;
        if operation == Operation::Write {
            self.station.set_mark(mark)?;
        }
        let started = Instant::now();
        self.station.post(0)?;
        self.station.worker.flush();
        let mut completed = false;
        let elapsed = match operation {
            Operation::Read => return self.next().map(|_| started.elapsed()),
            Operation::Send => loop {
                if self.next()? == Outcome::Received {
                    break started.elapsed();
                }
                completed = true;
            },
            Operation::Write => {
                let (waiter, station) = (self.plan.site.waiter, &mut self.station);
                waiter.until(|| {
                    let seen = waiter.spin(|| Ok((station.mark()? == mark).then_some(())))?;
                    if seen.is_none() {
                        completed |= wait::poll(&mut station.worker)?.is_some();
                        self.control.expect_silence()?;
                    }
                    Ok(seen)
                })?;
                started.elapsed()
            }
        };
        if !completed {
            self.next()?;
        }
        Ok(elapsed)
    }

    /// Keeps each send queue full, and counts from the first post to the last completion.
    fn bandwidth(&mut self) -> Result<Bandwidth> {
        let work = &self.plan.args.work;
        let (size, each) = (self.station.shape.size, self.station.shape.messages_per_request());
        // The library feeds a request that has more pages than the queue holds.
        let (depth, batch) = (u64::from(work.tx_depth / each).max(1), u64::from(work.post_list));
        let is_small = u64::from(size) * u64::from(each) <= 4096;
        let quota = work.iters.map_or(u64::MAX, u64::from);
        let mut queues = vec![Queue { left: quota, room: depth }; self.station.qps.len()];
        let (mut posted, mut completed, mut posting) = (0, 0u64, true);
        let started = Instant::now();
        for (index, queue) in queues.iter_mut().enumerate() {
            posted += queue.fill(&mut self.station, index, batch)?;
        }
        while completed < posted {
            let Outcome::Completed(index) = self.next()? else { return out_of_turn() };
            (completed, queues[index].room) = (completed + 1, queues[index].room + 1);
            // The clock costs as much as a request, so small messages share a reading.
            if work.iters.is_none() && (completed % 64 == 0 || !is_small) {
                posting = started.elapsed() < work.duration;
            }
            if posting {
                posted += queues[index].fill(&mut self.station, index, batch)?;
            }
        }
        Ok(Bandwidth::of(completed * u64::from(each), size, started.elapsed()))
    }

    #[inline]
    fn next(&mut self) -> Result<Outcome> {
        let waiter = self.plan.site.waiter;
        waiter.until(|| match self.station.next()? {
            None => self.control.expect_silence().map(|()| None),
            outcome => Ok(outcome),
        })
    }
}

/// The accounts of one send queue.
#[derive(Clone)]
struct Queue {
    left: u64,
    room: u64,
}

impl Queue {
    /// Posts whole batches, each with its doorbell, while they fit. Returns how many requests.
    #[inline]
    fn fill(&mut self, station: &mut Station, index: usize, batch: u64) -> Result<u64> {
        let before = self.left;
        loop {
            let count = batch.min(self.left);
            if count == 0 || count > self.room || station.is_feeding(index) {
                return Ok(before - self.left);
            }
            (0..count).try_for_each(|_| station.post_request(index))?;
            station.worker.flush();
            (self.left, self.room) = (self.left - count, self.room - count);
        }
    }
}
