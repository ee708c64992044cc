//! The end that answers, and checks what arrived.
//!
//! It cannot know how long a measurement lasts, and sees nothing of a read. So during one, its timeout
//! counts from the client's last message or heartbeat. A client that sends no heartbeats counts as alive
//! while the port has traffic.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rdma_verbs::PortCounters;

use super::Operation;
use super::control::{Control, Message, out_of_turn};
use super::inbox::Outcome;
use super::report::Report;
use super::shape::Shape;
use super::site::Site;
use super::station::Station;
use crate::wait;

/// How often a server with nothing to do looks at the time.
const NAP: Duration = Duration::from_millis(100);

/// Serves one client with at most `max_mib` of memory, and returns its report.
pub fn run(site: &Site, operation: Operation, max_mib: u32, control: &Control) -> Result<Report> {
    control.greet_client(operation, site.end())?;
    loop {
        let (shape, addresses) = match control.receive()? {
            Message::Queues(shape, addresses) if shape.operation == operation => (shape, addresses),
            Message::Report(report) => return Ok(report),
            _ => return out_of_turn(),
        };
        admit(site, &shape, max_mib)?;
        addresses.decode(shape.qps)?;
        let mut station = Station::new(site, shape, shape.rx_depth)?;
        station.connect(&addresses)?;
        let counters = site.nic.counters().ok();
        control.send(&Message::Queues(shape, station.addresses()?))?;

        let mut server =
            Server { station, control, site, answering: false, quiet_since: None, counters };
        let Message::Stream = server.answer()? else { return out_of_turn() };
        server.settle()?;
        server.station.reset()?;
        control.send(&Message::Ready)?;
        server.absorb()?;
        control.send(&Message::Ready)?;
    }
}

/// Holds what a client asks for to the limits, before anything is made for it.
fn admit(site: &Site, shape: &Shape, max_mib: u32) -> Result<()> {
    shape.check()?;
    let name = site.nic.context.name();
    let longest = site.longest(&Shape { tx_depth: 1, inline_size: None, ..*shape })?;
    ensure!(shape.size <= longest, "on {name} a {} has at most {longest} bytes", shape.operation);
    let mib = shape.server_memory().div_ceil(1 << 20);
    ensure!(
        mib <= u64::from(max_mib),
        "this would take {mib} MiB on the server, more than the limit of {max_mib} MiB: \
         raise the server's --max-memory"
    );
    Ok(())
}

struct Server<'a> {
    station: Station,
    control: &'a Control,
    site: &'a Site,
    /// The last answer has not completed.
    answering: bool,
    /// When it was first found with nothing to do, since the client's last message.
    quiet_since: Option<Instant>,
    /// The port's, at the last look.
    counters: Option<PortCounters>,
}

impl Server<'_> {
    /// Answers each message with one of its kind, until the client speaks.
    fn answer(&mut self) -> Result<Message> {
        let mut answered = 0;
        loop {
            match self.station.shape.operation {
                Operation::Read => return self.idle(),
                Operation::Send => {
                    if let Some(outcome) = self.station.next()? {
                        self.answer_send(outcome)?;
                        self.quiet_since = None;
                        continue;
                    }
                }
                Operation::Write => {
                    let changed = || Ok(Some(self.station.mark()?).filter(|&m| m != answered));
                    if let Some(mark) = self.site.waiter.spin(changed)? {
                        self.station.set_mark(mark)?;
                        self.post()?;
                        // The source may change again only once this write is complete.
                        self.settle()?;
                        (answered, self.quiet_since) = (mark, None);
                        continue;
                    }
                    wait::poll(&mut self.station.worker)?;
                }
            }
            if let Some(message) = self.listen(Duration::ZERO)? {
                return Ok(message);
            }
        }
    }

    fn answer_send(&mut self, outcome: Outcome) -> Result<()> {
        if outcome != Outcome::Received {
            self.answering = false;
            return Ok(());
        }
        self.settle()?;
        self.post()
    }

    fn post(&mut self) -> Result<()> {
        self.station.post(0)?;
        self.station.worker.flush();
        self.answering = true;
        Ok(())
    }

    /// Waits for the last answer to complete. The client sends nothing until it has a new one.
    fn settle(&mut self) -> Result<()> {
        if std::mem::take(&mut self.answering) {
            let outcome = self.site.waiter.until(|| self.station.next())?;
            ensure!(outcome != Outcome::Received, "the peer sent out of turn");
        }
        Ok(())
    }

    /// Takes the client's stream of messages, and checks them.
    fn absorb(&mut self) -> Result<()> {
        let operation = self.station.shape.operation;
        if operation != Operation::Send {
            let Message::Sent(_) = self.idle()? else { return out_of_turn() };
            return if operation == Operation::Write {
                self.station.verify_target()
            } else {
                Ok(())
            };
        }
        let mut received = 0;
        let sent = loop {
            if self.station.next()?.is_some() {
                (received, self.quiet_since) = (received + 1, None);
            } else if let Some(message) = self.listen(Duration::ZERO)? {
                let Message::Sent(sent) = message else { return out_of_turn() };
                break sent;
            }
        };
        ensure!(received <= sent, "{received} messages came, and only {sent} were sent");
        for _ in received..sent {
            self.site.waiter.until(|| self.station.next())?;
        }
        self.station.verify_message()
    }

    /// Sleeps until the client speaks.
    fn idle(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = self.listen(NAP)? {
                return Ok(message);
            }
        }
    }

    /// What the client says within `limit`. It is an error if it has shown no life for the timeout.
    fn listen(&mut self, limit: Duration) -> Result<Option<Message>> {
        let since = self.quiet_since.take().unwrap_or_else(Instant::now);
        let message = self.control.receive_within(limit)?;
        if message.is_none() {
            match self.control.expect_life_since(since) {
                Ok(()) => self.quiet_since = Some(since),
                Err(_) if !self.control.has_had_heartbeat() && self.may_have_had_traffic() => {}
                Err(silence) => return Err(silence),
            }
        }
        Ok(message)
    }

    /// Whether the port's counters have risen since the last look, or cannot tell.
    fn may_have_had_traffic(&mut self) -> bool {
        let before = std::mem::replace(&mut self.counters, self.site.nic.counters().ok());
        let Some((before, now)) = before.zip(self.counters.as_ref()) else { return true };
        now.iter().next().is_none() || now.since(&before).iter().any(|(_, rise)| rise > 0)
    }
}
