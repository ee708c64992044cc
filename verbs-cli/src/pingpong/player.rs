//! One end of the exchanges: the client sends a message, and the server sends it back.

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::QpSpec;
use rdma_verbs::prelude::*;

use crate::pattern;

/// The C program's server checks that the first byte of each page is 0. No page is smaller.
const PAGE: usize = 4096;

/// What the C program's client sends in all other bytes.
const STOCK_FILL: u8 = 0x7b;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    Server,
}

#[derive(Clone, Copy)]
pub struct Rules {
    pub size: usize,
    pub exchanges: u64,
    pub receives: u32,
    pub check: bool,
}

pub struct Player {
    pub qp: QpId,
    role: Role,
    rules: Rules,
    pool: BufPool,
    /// The message of the exchange under way, if the rules ask for a check.
    expected: Vec<u8>,
    /// What to send once the last send has completed.
    next: Option<Buf>,
    sending: bool,
    sent: u64,
    received: u64,
}

impl Player {
    /// Creates the queue pair, and posts its receives.
    pub fn new(worker: &mut Worker, spec: QpSpec, role: Role, rules: Rules) -> Result<Self> {
        let qp = worker.create_qp(spec.send_depth(1).recv_depth(rules.receives))?;
        let caps = worker.qp_caps(qp)?;
        let (size, most) = (rules.size, caps.max_send_len as usize);
        ensure!(size <= most, "--size is {size}, and {} here sends at most {most}", caps.transport);

        // Two more: the one being sent, and the one that waits for that.
        let pool = worker.pd().alloc_pool(rules.receives as usize + 2, size.max(1))?;
        let expected = pattern::zeroes(if rules.check { size } else { 0 })?;
        let player = Self {
            qp,
            role,
            rules,
            pool,
            expected,
            next: None,
            sending: false,
            sent: 0,
            received: 0,
        };
        (0..rules.receives).try_for_each(|_| player.post_receive(worker))?;
        Ok(player)
    }

    /// Sends the first message, if that is this end's part.
    pub fn start(&mut self, worker: &mut Worker) -> Result<()> {
        if self.role == Role::Client {
            let mut first = self.buffer()?;
            first.set_len(self.rules.size)?;
            message(&mut first, 0);
            self.next = Some(first);
        }
        self.send(worker)
    }

    /// How many exchanges are over at this end.
    pub fn exchanges(&self) -> u64 {
        self.sent.min(self.received)
    }

    /// Takes the report of one of this end's requests.
    pub fn advance(&mut self, worker: &mut Worker, done: Done) -> Result<()> {
        if done.kind() == OpKind::Send {
            (self.sending, self.sent) = (false, self.sent + 1);
            drop(done);
            return self.send(worker);
        }
        ensure!(self.next.is_none(), "the peer sent out of turn");
        let mut buf = done.into_buf().context("a receive lost its buffer")?;
        self.inspect(&buf)?;
        self.received += 1;
        // Without a check the client repeats its first message, which costs no time.
        if self.role == Role::Client && self.rules.check {
            message(&mut buf, self.received);
        }
        // The replacement goes first, so that the answer finds a receive even with a depth of 1.
        self.post_receive(worker)?;
        if self.role == Role::Server || self.received < self.rules.exchanges {
            self.next = Some(buf);
        }
        self.send(worker)
    }

    fn inspect(&mut self, found: &[u8]) -> Result<()> {
        let (theirs, ours) = (found.len(), self.rules.size);
        ensure!(
            theirs == ours,
            "the peer sent {theirs} bytes, not {ours}: give both the same --size"
        );
        if !self.rules.check {
            return Ok(());
        }
        message(&mut self.expected, self.received);
        let compared = pattern::compare(found, &self.expected);
        if compared.is_ok() || self.role == Role::Client {
            return compared;
        }
        if is_stock_message(found) {
            return Ok(());
        }
        message(&mut self.expected, 0);
        ensure!(
            found != self.expected,
            "the first message came again: does the client have --chk?"
        );
        compared
    }

    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        if let Some(buf) = self.next.take_if(|_| !self.sending) {
            worker.post(self.qp, Op::send(buf), 0)?;
            worker.flush();
            self.sending = true;
        }
        Ok(())
    }

    fn post_receive(&self, worker: &mut Worker) -> Result<()> {
        Ok(worker.recv(self.qp, self.buffer()?, 0)?)
    }

    fn buffer(&self) -> Result<Buf> {
        self.pool.get().context("no buffer is free")
    }
}

/// The client's message in an exchange.
fn message(bytes: &mut [u8], exchange: u64) {
    pattern::fill(bytes, exchange);
    bytes.iter_mut().step_by(PAGE).for_each(|byte| *byte = 0);
}

fn is_stock_message(bytes: &[u8]) -> bool {
    bytes.chunks(PAGE).all(|page| {
        matches!(page[0], 0 | STOCK_FILL) && page[1..].iter().all(|&byte| byte == STOCK_FILL)
    })
}
