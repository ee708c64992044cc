//! The end that answers, and checks what arrived.
//!
//! It cannot know how long a measurement lasts, so it has no timeout during one. It learns of a
//! dead client from the control connection.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::Operation;
use super::control::{Control, Message, out_of_turn};
use super::inbox::Outcome;
use super::report::Report;
use super::site::Site;
use super::station::Station;
use crate::wait::{self, Waiter};

/// Serves one client, and returns its report.
pub fn run(site: &Site, operation: Operation, control: &Control) -> Result<Report> {
    control.greet(operation, site.end())?;
    loop {
        let (shape, addresses) = match control.receive()? {
            Message::Queues(shape, addresses) if shape.operation == operation => (shape, addresses),
            Message::Report(report) => return Ok(report),
            _ => return out_of_turn(),
        };
        let mut station = Station::new(site, shape, shape.rx_depth)?;
        station.connect(&addresses)?;
        control.send(&Message::Queues(shape, station.addresses()?))?;

        let mut server = Server { station, control, waiter: site.waiter, answering: false };
        let Message::Stream = server.answer()? else { return out_of_turn() };
        server.settle()?;
        server.station.reset()?;
        control.send(&Message::Ready)?;
        server.absorb()?;
        control.send(&Message::Ready)?;
    }
}

struct Server<'a> {
    station: Station,
    control: &'a Control,
    waiter: Waiter,
    /// The last answer has not completed.
    answering: bool,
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
                        continue;
                    }
                }
                Operation::Write => {
                    let changed = || Ok(Some(self.station.mark()?).filter(|&m| m != answered));
                    if let Some(mark) = self.waiter.spin(changed)? {
                        self.station.set_mark(mark)?;
                        self.post()?;
                        // The source may change again only once this write is complete.
                        self.settle()?;
                        answered = mark;
                        continue;
                    }
                    wait::poll(&mut self.station.worker)?;
                }
            }
            if let Some(message) = self.control.receive_within(Duration::ZERO)? {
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
            let outcome = self.waiter.until(|| self.station.next())?;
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
                received += 1;
            } else if let Some(message) = self.control.receive_within(Duration::ZERO)? {
                let Message::Sent(sent) = message else { return out_of_turn() };
                break sent;
            }
        };
        ensure!(received <= sent, "{received} messages came, and only {sent} were sent");
        for _ in received..sent {
            self.waiter.until(|| self.station.next())?;
        }
        self.station.verify_message()
    }

    /// Sleeps until the client speaks.
    fn idle(&self) -> Result<Message> {
        self.control.receive_within(Duration::MAX)?.map_or_else(out_of_turn, Ok)
    }
}
